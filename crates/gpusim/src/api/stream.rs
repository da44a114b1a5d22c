//! Streams, events and host functions.

use std::cell::Cell;

use parking_lot::Mutex;

use super::{Out, unsupported};
use crate::driver::stream::{Event, Kind, Stream};
use crate::driver::{Handle, Task, driver};
use crate::error::{Code, Result, require};

pub(super) type HostFunction = Option<extern "C" fn(usize)>;

const NOT_CAPTURING: u32 = 0;

fn event_time(handle: Handle) -> Result<std::time::Instant> {
    let event = driver()?.events.get(handle)?;
    let recorded = event.recorded.lock().clone().filter(|_| event.is_timed);
    let recorded = recorded.ok_or_else(|| {
        Code::InvalidHandle.because("the event was never recorded, or has timing disabled")
    })?;
    recorded.time().ok_or(Code::NotReady.into())
}

exports! {
    fn cuStreamCreate(handle: Out<Handle>, flags: u32) {
        require(flags < 2, "unknown flags")?;
        let driver = driver()?;
        let (context, kind) = (driver.current()?, if flags == 0 { Kind::Blocking } else { Kind::NonBlocking });
        handle.set(driver.streams.add(|handle| Stream { handle, context, kind }).0)
    }

    fn cuStreamCreateWithPriority(handle: Out<Handle>, flags: u32, _priority: i32) {
        cuStreamCreate(handle, flags).check()
    }

    fn cuStreamDestroy_v2(handle: Handle) {
        driver()?.streams.remove(handle).map(drop)
    }

    fn cuStreamGetCtx(handle: Handle, context: Out<Handle>) {
        context.set(driver()?.stream(handle)?.context.handle)
    }

    fn cuStreamGetFlags(handle: Handle, flags: Out<u32>) {
        flags.set((driver()?.stream(handle)?.kind == Kind::NonBlocking).into())
    }

    fn cuStreamGetId(handle: Handle, id: Out<u64>) {
        let stream = driver()?.stream(handle)?;
        id.set((stream.context.handle.0 as u64) << 40 | stream.handle.0 as u64)
    }

    fn cuStreamQuery(handle: Handle) {
        // A program that polls must not keep the engine from the CPU.
        driver()?.stream(handle)?.query().inspect_err(|_| std::thread::yield_now())
    }

    fn cuStreamSynchronize(handle: Handle) {
        driver()?.stream(handle)?.synchronize()
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) {
        require(flags == 0, "the flags must be zero outside a capture")?;
        let driver = driver()?;
        let recorded = driver.events.get(event)?.recorded.lock().clone();
        driver.submit(&driver.stream(stream)?, Task::Marker, recorded);
        Ok(())
    }

    fn cuLaunchHostFunc(stream: Handle, function: HostFunction, argument: usize) {
        let driver = driver()?;
        let function = function.ok_or_else(|| Code::InvalidValue.because("the function is null"))?;
        driver.submit(&driver.stream(stream)?, Task::HostFunction(Box::new(move || function(argument))), None);
        Ok(())
    }

    fn cuStreamIsCapturing(handle: Handle, status: Out<u32>) {
        driver()?.stream(handle)?;
        status.set(NOT_CAPTURING)
    }

    // The later arguments are only written during a capture.
    fn cuStreamGetCaptureInfo_v2(handle: Handle, status: Out<u32>) {
        cuStreamIsCapturing(handle, status).check()
    }

    fn cuStreamGetCaptureInfo_v3(handle: Handle, status: Out<u32>) {
        cuStreamIsCapturing(handle, status).check()
    }

    fn cuStreamBeginCapture_v2(_: Handle, _mode: u32) {
        unsupported("stream capture")
    }

    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        thread_local! {
            static MODE: Cell<u32> = const { Cell::new(0) };
        }
        let mode = mode.filter(|mode| **mode < 3).ok_or_else(|| Code::InvalidValue.because("not a capture mode"))?;
        *mode = MODE.replace(*mode);
        Ok(())
    }

    fn cuEventCreate(handle: Out<Handle>, flags: u32) {
        const DISABLE_TIMING: u32 = 2;
        if flags > 3 {
            return unsupported("an event that is shared between processes");
        }
        let driver = driver()?;
        let event = Event { context: driver.current()?, is_timed: flags & DISABLE_TIMING == 0, recorded: Mutex::default() };
        handle.set(driver.events.add(|_| event).0)
    }

    fn cuEventDestroy_v2(handle: Handle) {
        driver()?.events.remove(handle).map(drop)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        let driver = driver()?;
        let (event, stream) = (driver.events.get(event)?, driver.stream(stream)?);
        if event.context.handle != stream.context.handle {
            return Err(Code::InvalidHandle.because("the event and the stream belong to different contexts"));
        }
        *event.recorded.lock() = Some(driver.submit(&stream, Task::Marker, None));
        Ok(())
    }

    fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) {
        require(flags == 0, "the flags must be zero outside a capture")?;
        cuEventRecord(event, stream).check()
    }

    fn cuEventQuery(handle: Handle) {
        let event = driver()?.events.get(handle)?;
        if event.recorded.lock().as_ref().is_none_or(|recorded| recorded.is_done()) {
            return event.context.check();
        }
        std::thread::yield_now();
        Err(Code::NotReady.into())
    }

    fn cuEventSynchronize(handle: Handle) {
        let event = driver()?.events.get(handle)?;
        let recorded = event.recorded.lock().clone();
        recorded.inspect(|recorded| recorded.wait());
        event.context.check()
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        cuEventElapsedTime_v2(milliseconds, start, end).check()
    }

    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) {
        let (start, end) = (event_time(start)?, event_time(end)?);
        // Subtraction saturates, so one of the two terms is zero.
        milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }
}
