//! Contexts and peer access.

use super::{Out, unsupported};
use crate::driver::context::{self, Context};
use crate::driver::{Handle, driver};
use crate::error::{Code, require};

exports! {
    fn cuDevicePrimaryCtxRetain(handle: Out<Handle>, device: i32) {
        let context = driver()?.primary(device)?;
        handle.set(context.handle)?;
        context.retain();
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let driver = driver()?;
        driver.release(driver.primary(device)?)
    }

    fn cuDevicePrimaryCtxReset_v2(device: i32) {
        let driver = driver()?;
        driver.reset(driver.primary(device)?);
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) {
        active.set(driver()?.primary(device)?.is_active().into())?;
        flags.set(0)
    }

    fn cuCtxCreate_v2(handle: Out<Handle>, _flags: u32, device: i32) {
        let driver = driver()?;
        let gpu = driver.gpu(device)?;
        let (created, context) = driver.contexts.add(|handle| Context::new(handle, gpu, device));
        context.retain();
        handle.set(created)?;
        context::push(created)
    }

    fn cuCtxCreate_v4(handle: Out<Handle>, parameters: usize, flags: u32, device: i32) {
        if parameters != 0 {
            return unsupported("a context with execution affinity");
        }
        cuCtxCreate_v2(handle, flags, device).check()
    }

    fn cuCtxDestroy_v2(handle: Handle) {
        let driver = driver()?;
        let context = driver.context(handle)?;
        if driver.primary(context.ordinal)?.handle == context.handle {
            return Err(Code::InvalidContext.because("a primary context is released, not destroyed"));
        }
        if context::top() == Some(handle) {
            context::pop();
        }
        driver.release(&context)
    }

    fn cuCtxGetCurrent(handle: Out<Handle>) {
        driver()?;
        handle.set(context::top().unwrap_or(Handle::NULL))
    }

    fn cuCtxSetCurrent(handle: Handle) {
        let driver = driver()?;
        let context = (handle != Handle::NULL).then(|| driver.context(handle)).transpose()?;
        context::pop();
        context.map_or(Ok(()), |_| context::push(handle))
    }

    fn cuCtxPushCurrent_v2(handle: Handle) {
        driver()?.context(handle)?;
        context::push(handle)
    }

    fn cuCtxPopCurrent_v2(handle: Out<Handle>) {
        driver()?;
        handle.set_if_wanted(context::pop().ok_or_else(|| Code::InvalidContext.because("the thread has no current context"))?);
        Ok(())
    }

    fn cuCtxGetId(handle: Handle, id: Out<u64>) {
        let driver = driver()?;
        // A program may ask in order to learn whether it has a context, so that is no mistake.
        let handle = if handle == Handle::NULL { context::top() } else { Some(handle) };
        let handle = handle.ok_or(Code::InvalidContext)?;
        id.set((handle.0 as u64) << 24 | u64::from(driver.context(handle)?.resets()?))
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        let driver = driver()?;
        device.set(driver.context(context::top().ok_or(Code::InvalidContext)?)?.ordinal)
    }

    fn cuCtxGetDevice_v2(device: Out<i32>, handle: Handle) {
        match handle {
            Handle::NULL => cuCtxGetDevice(device).check(),
            _ => device.set(driver()?.context(handle)?.ordinal),
        }
    }

    fn cuCtxSynchronize() {
        cuCtxSynchronize_v2(Handle::NULL).check()
    }

    fn cuCtxSynchronize_v2(handle: Handle) {
        let driver = driver()?;
        let context = if handle == Handle::NULL { driver.current()? } else { driver.context(handle)? };
        driver.check_none_capturing(&context)?;
        context.synchronize();
        context.check()
    }

    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        driver()?.current()?;
        least.set_if_wanted(0);
        greatest.set_if_wanted(-5);
        Ok(())
    }

    // Each call in a kernel gets the local memory that it declares, so any stack is large enough.
    fn cuCtxSetLimit(limit: u32, _bytes: usize) {
        const STACK_SIZE: u32 = 0;
        if limit != STACK_SIZE {
            return unsupported(&format!("limit {limit}"));
        }
        cuCtxSynchronize().check()
    }

    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) {
        require(flags == 0, "the flags must be zero")?;
        let driver = driver()?;
        let (context, peer) = (driver.current()?, driver.context(peer)?);
        peer.check()?;
        driver.memory.write().enable_peer(driver.machine(), &context, &peer)
    }

    fn cuCtxDisablePeerAccess(peer: Handle) {
        let driver = driver()?;
        let (context, peer) = (driver.current()?, driver.context(peer)?);
        driver.memory.write().disable_peer(&context, &peer)
    }
}
