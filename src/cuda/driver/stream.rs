//! Streams and events. Methods need the context that they belong to to be current.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{
    CUcontext, CUevent, CUevent_flags, CUgraph, CUgraphNode, CUresult, CUstream, CUstream_flags,
    CUstreamCaptureStatus, CUuserObject_flags,
};

use super::device::Device;
use crate::base::error::{Result, fail};
use crate::cuda::abi::Address;
use crate::cuda::driver::{self, api};

/// A stream capture that is under way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capture {
    /// A process never uses one twice.
    id: u64,
    graph: usize,
}

impl Capture {
    /// Keeps `value` for as long as the graph, a copy or an executable of it exists. It is dropped on
    /// a thread of the driver's, where it may neither call the driver nor wait for it.
    pub fn keep<T: Send + Sync + 'static>(self, value: Arc<T>) -> Result<()> {
        unsafe extern "C" fn release<T>(value: *mut c_void) {
            // SAFETY: this is the pointer from `into_raw` below, and it is released once.
            drop(unsafe { Arc::from_raw(value.cast::<T>()) });
        }

        let raw = Arc::into_raw(value).cast_mut().cast();
        let flags = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as _;
        let (mut object, action) = (null_mut(), "tie the communicator to the graph");
        // SAFETY: the object owns `raw` if it is created. The graph is live while it is captured,
        // and takes a reference of its own.
        unsafe {
            let created = (api().cuUserObjectCreate)(&mut object, raw, release::<T>, 1, flags);
            created.or_cannot(action).inspect_err(|_| release::<T>(raw))?;
            let retained = (api().cuGraphRetainUserObject)(self.graph as CUgraph, object, 1, 0);
            let _ = (api().cuUserObjectRelease)(object, 1);
            retained.or_cannot(action)
        }
    }
}

/// A node of a graph that is being captured.
#[derive(Clone, Copy)]
pub struct Node(usize);

/// Where an event node goes. The program's own nodes do not wait for a side branch, but a graph that has
/// one needs more streams to run on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Branch {
    Main,
    Side,
}

/// CUDA takes null for an empty list of nodes.
fn array(nodes: &[CUgraphNode]) -> *const CUgraphNode {
    nodes.first().map_or(null(), |_| nodes.as_ptr())
}

/// A stream that someone else owns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub usize);

impl Stream {
    pub const DEFAULT: Self = Self(0);
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    pub fn handle(self) -> CUstream {
        self.0 as CUstream
    }

    #[inline]
    pub(super) fn context(self) -> Result<CUcontext> {
        let mut context = null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { (api().cuStreamGetCtx)(self.handle(), &mut context) }
            .or_cannot("use the stream")?;
        Ok(context)
    }

    /// Unlike its handle, this is never that of another stream in the process.
    #[inline]
    pub fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the driver writes one integer.
        unsafe { (api().cuStreamGetId)(self.handle(), &mut id) }.or_cannot("use the stream")?;
        Ok(id)
    }

    /// Whether it takes turns with the default stream.
    pub fn is_blocking(self) -> Result<bool> {
        let mut flags = 0;
        // SAFETY: the driver writes one integer.
        unsafe { (api().cuStreamGetFlags)(self.handle(), &mut flags) }
            .or_cannot("use the stream")?;
        Ok(flags & CUstream_flags::CU_STREAM_NON_BLOCKING as u32 == 0)
    }

    /// The capture that the stream is part of, if any.
    #[inline]
    pub fn capture(self) -> Result<Option<Capture>> {
        const NONE: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
        const ACTIVE: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;
        let (get, stream) = (api().cuStreamGetCaptureInfo_v2, self.handle());
        let (mut status, mut id, mut graph) = (0, 0, null_mut());
        // SAFETY: the driver writes one value through each pointer that is not null.
        unsafe { get(stream, &mut status, &mut id, &mut graph, null_mut(), null_mut()) }
            .or_cannot("use the stream")?;
        match status {
            NONE => Ok(None),
            ACTIVE => Ok(Some(Capture { id, graph: graph as usize })),
            _ => fail!(InvalidUsage, "an earlier error has invalidated the stream's capture"),
        }
    }

    /// Makes the next node that the stream captures wait, in each replay, for the event as it is
    /// when the replay is launched.
    pub fn wait_in_replays(self, event: &Event, branch: Branch) -> Result<()> {
        let (graph, mut after) = self.frontier()?;
        if branch == Branch::Side {
            after.clear();
        }
        let (add, mut node) = (api().cuGraphAddEventWaitNode, null_mut());
        // SAFETY: the nodes are in the graph, and the driver writes one handle.
        unsafe { add(&mut node, graph, array(&after), after.len(), event.handle()) }
            .or_cannot("add an event node to the graph, as NCCL_GRAPH_MIXING_SUPPORT asks")?;
        self.depend_on(node, branch)
    }

    /// Makes each replay record the event after what the stream has captured. A node on a side branch
    /// also follows `earlier`, and is given.
    pub fn record_in_replays(
        self,
        event: &Event,
        branch: Branch,
        earlier: Option<Node>,
    ) -> Result<Option<Node>> {
        let (graph, mut after) = self.frontier()?;
        after.extend(earlier.map(|node| node.0 as CUgraphNode));
        let (add, mut node) = (api().cuGraphAddEventRecordNode, null_mut());
        // SAFETY: the nodes are in the graph, and the driver writes one handle.
        unsafe { add(&mut node, graph, array(&after), after.len(), event.handle()) }
            .or_cannot("make the graph record an event")?;
        match branch {
            Branch::Main => self.depend_on(node, branch).map(|()| None),
            Branch::Side => Ok(Some(Node(node as usize))),
        }
    }

    /// Gives the graph that is being captured, and the nodes that the stream's next would follow.
    fn frontier(self) -> Result<(CUgraph, Vec<CUgraphNode>)> {
        let (get, mut graph, mut nodes, mut count) =
            (api().cuStreamGetCaptureInfo_v2, null_mut(), null(), 0);
        // SAFETY: the driver writes one value through each pointer that is not null.
        unsafe { get(self.handle(), &mut 0, null_mut(), &mut graph, &mut nodes, &mut count) }
            .or_cannot("use the stream")?;
        // SAFETY: the array has that many nodes, and lasts until the next call on the stream.
        Ok((graph, (0..count).map(|at| unsafe { *nodes.add(at) }).collect()))
    }

    /// Makes the stream's next node follow `node`. On the main branch, that is all that it need follow.
    fn depend_on(self, node: CUgraphNode, branch: Branch) -> Result<()> {
        let replaces = u32::from(branch == Branch::Main);
        // SAFETY: the driver reads one handle.
        unsafe { (api().cuStreamUpdateCaptureDependencies)(self.handle(), &node, 1, replaces) }
            .or_cannot("make the graph wait for an event")
    }

    #[inline]
    pub fn wait_for(self, event: &Event) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { (api().cuStreamWaitEvent)(self.handle(), event.handle(), 0) }
            .or_cannot("make the stream wait for an event")
    }

    #[inline]
    pub fn record(self, event: &Event) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { (api().cuEventRecord)(event.handle(), self.handle()) }
            .or_cannot("record an event on the stream")
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: this touches no memory of ours.
        unsafe { (api().cuStreamSynchronize)(self.handle()) }.or_cannot("wait for a stream")
    }

    /// # Safety
    /// The caller may overwrite that much device memory.
    pub unsafe fn zero(self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { (api().cuMemsetD8Async)(address, 0, bytes, self.handle()) }
            .or_cannot("clear GPU memory")
    }

    /// Returns once the copy is done.
    ///
    /// # Safety
    /// The caller may overwrite that much device memory.
    pub unsafe fn write(self, address: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: `bytes` outlives the wait below, and the caller vouches for the rest.
        unsafe { self.write_later(address, bytes.as_ptr(), bytes.len()) }?;
        self.synchronize()
    }

    /// # Safety
    /// As for [`Self::write`], and both ends last until the stream has passed the copy.
    pub unsafe fn write_later(self, address: Address, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { (api().cuMemcpyHtoDAsync_v2)(address, from.cast(), bytes, self.handle()) }
            .or_cannot("copy to the GPU")
    }

    /// Returns once the copy is done.
    pub fn read(self, address: Address, bytes: &mut [u8]) -> Result<()> {
        let (to, length) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: `bytes` outlives the wait below, and the driver checks the source.
        unsafe { (api().cuMemcpyDtoHAsync_v2)(to, address, length, self.handle()) }
            .or_cannot("copy from the GPU")?;
        self.synchronize()
    }
}

/// What a program does with its own buffers, events and streams.
impl Device {
    /// Copies on the default stream, and waits for it.
    ///
    /// # Safety
    /// The caller may overwrite that much device memory at `address`.
    pub unsafe fn write(&self, address: usize, bytes: &[u8]) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the address.
        unsafe { Stream::DEFAULT.write(address as u64, bytes) }
    }

    /// Copies on the default stream, and waits for it.
    pub fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        let _entered = self.enter()?;
        Stream::DEFAULT.read(address as u64, bytes)
    }

    /// Records a caller's event on a caller's stream.
    ///
    /// # Safety
    /// Both are live handles of this context.
    pub unsafe fn record(&self, event: usize, stream: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the handles.
        unsafe { (api().cuEventRecord)(event as _, Stream(stream).handle()) }
            .or_cannot("record the caller's event")
    }

    pub fn is_capturing(&self, stream: usize) -> Result<bool> {
        let _entered = self.enter_to_launch()?;
        Ok(Stream(stream).capture()?.is_some())
    }

    /// Waits for the default stream.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        Stream::DEFAULT.synchronize()
    }
}

/// A stream of the library's own, which waits for no other, not even the default one.
pub struct PrivateStream {
    device: Device,
    pub stream: Stream,
}

impl PrivateStream {
    pub fn new(device: Device) -> Result<Self> {
        let (_entered, mut handle) = (device.enter()?, null_mut());
        // SAFETY: the driver writes one handle.
        unsafe { (api().cuStreamCreate)(&mut handle, CUstream_flags::CU_STREAM_NON_BLOCKING as _) }
            .or_cannot("create a stream")?;
        Ok(Self { device, stream: Stream(handle as usize) })
    }
}

impl Drop for PrivateStream {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: the stream is ours, and the driver lets its work finish.
            let _ = unsafe { (api().cuStreamDestroy_v2)(self.stream.handle()) };
        }
    }
}

pub struct Event {
    pub device: Device,
    handle: usize,
}

impl Event {
    pub fn new(device: Device) -> Result<Self> {
        Self::with_flags(device, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub fn timed(device: Device) -> Result<Self> {
        Self::with_flags(device, CUevent_flags::CU_EVENT_DEFAULT)
    }

    /// Both are timed and done. Any context may be current.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let (_entered, mut milliseconds) = (self.device.enter()?, 0.0);
        // SAFETY: the events are live, and the driver writes one float.
        unsafe { (api().cuEventElapsedTime)(&mut milliseconds, earlier.handle(), self.handle()) }
            .or_cannot("read the time of an event")?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn with_flags(device: Device, flags: CUevent_flags) -> Result<Self> {
        let (_entered, mut handle) = (device.enter()?, null_mut());
        // SAFETY: the driver writes one handle.
        unsafe { (api().cuEventCreate)(&mut handle, flags as _) }.or_cannot("create an event")?;
        Ok(Self { device, handle: handle as usize })
    }

    /// Whether the work before its last recording has run, or never will as the process is ending.
    /// Any context may be current.
    pub fn is_done(&self) -> Result<bool> {
        let _entered = match self.device.enter() {
            Err(_) if driver::has_shut_down() => return Ok(true),
            entered => entered?,
        };
        // SAFETY: the event is live.
        let status = unsafe { (api().cuEventQuery)(self.handle()) };
        if status.is(CUresult::CUDA_ERROR_NOT_READY) {
            return Ok(false);
        }
        status.or_cannot("finish the work on the GPU").map(|()| true)
    }

    /// Waits for the work before its last recording.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.device.enter()?;
        // SAFETY: the event is live.
        unsafe { (api().cuEventSynchronize)(self.handle()) }.or_cannot("finish the work on the GPU")
    }

    fn handle(&self) -> CUevent {
        self.handle as CUevent
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: the event is ours, and the driver keeps it for streams that wait for it.
            let _ = unsafe { (api().cuEventDestroy_v2)(self.handle()) };
        }
    }
}
