//! A GPU, and the context in which a communicator uses it.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUresult, CUstreamCaptureMode, CUuuid,
};

use super::{Status, api};
use crate::base::error::{Result, fail};
use crate::base::settings::DeviceKind;

/// A GPU that this process can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Gpu(pub(super) CUdevice);

impl Gpu {
    /// Starts the driver and lists its GPUs by ordinal. There are none without a driver.
    pub fn all() -> Result<Vec<Self>> {
        if !super::start()? {
            return Ok(Vec::new());
        }
        let mut count = 0;
        // SAFETY: the driver writes one integer.
        unsafe { (api().cuDeviceGetCount)(&mut count) }.or_cannot("count the GPUs")?;
        let get = |ordinal| {
            let mut handle = 0;
            // SAFETY: the driver writes one handle.
            unsafe { (api().cuDeviceGet)(&mut handle, ordinal) }.or_cannot("find a GPU")?;
            Ok(Self(handle))
        };
        (0..count).map(get).collect()
    }

    /// It is the same in every process, whichever GPUs each can see.
    pub fn uuid(self) -> Result<[u8; 16]> {
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: the driver writes one UUID.
        unsafe { (api().cuDeviceGetUuid_v2)(&mut uuid, self.0) }.or_cannot("identify a GPU")?;
        Ok(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
    }

    pub fn name(self) -> Result<String> {
        self.text(api().cuDeviceGetName)
    }

    pub fn bus_id(self) -> Result<String> {
        self.text(api().cuDeviceGetPCIBusId)
    }

    pub fn attribute(self, attribute: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the driver writes one integer.
        unsafe { (api().cuDeviceGetAttribute)(&mut value, attribute, self.0) }
            .or_cannot(format_args!("read {attribute:?}"))?;
        Ok(value)
    }

    pub fn can_access(self, peer: Self) -> Result<bool> {
        let mut can = 1;
        if self != peer {
            // SAFETY: the driver writes one integer.
            unsafe { (api().cuDeviceCanAccessPeer)(&mut can, self.0, peer.0) }
                .or_cannot("ask about peer access")?;
        }
        Ok(can != 0)
    }

    fn text(
        self,
        get: unsafe extern "C" fn(*mut c_char, c_int, CUdevice) -> Status,
    ) -> Result<String> {
        let mut bytes = [0u8; 256];
        // SAFETY: the driver writes at most the length given, which spares the last zero.
        unsafe { get(bytes.as_mut_ptr().cast(), 255, self.0) }.or_cannot("describe a GPU")?;
        Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
    }
}

/// A GPU with a context on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub(crate) gpu: Gpu,
    ordinal: i32,
    context: usize,
    /// `cudaDeviceReset` keeps the context's handle but changes this. All that was made in the
    /// context is then gone, and its addresses and handles may name something of the program's.
    context_id: u64,
}

/// Keeps a device's context current on this thread, then restores the one before it.
pub(crate) struct Entered {
    /// False if the context was current already.
    has_pushed: bool,
    /// The thread's earlier mode, if that must be restored as well.
    capture_mode: Option<c_uint>,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: the driver swaps one integer.
            let _ = unsafe { (api().cuThreadExchangeStreamCaptureMode)(mode) };
        }
        if self.has_pushed {
            // SAFETY: this pops what `enter` pushed, on the same thread.
            let _ = unsafe { (api().cuCtxPopCurrent_v2)(&mut null_mut()) };
        }
    }
}

impl Device {
    /// The device that a communicator of this `kind` gets, or `None` for host memory.
    ///
    /// With no `ordinal` that is the thread's current context, or else the primary context of
    /// device 0, as in the CUDA runtime.
    pub fn find(kind: Option<DeviceKind>, ordinal: Option<i32>) -> Result<Option<Self>> {
        if kind == Some(DeviceKind::Host) {
            return Ok(None);
        }
        let gpus = Gpu::all()?;
        if gpus.is_empty() {
            if kind.is_some() {
                fail!(InvalidUsage, "OXCCL_DEVICE is cuda, but there is no CUDA driver or no GPU");
            }
            return Ok(None);
        }
        if !super::has_kernels() {
            fail!(
                InvalidUsage,
                "this build of oxccl was made without nvcc and cannot use the GPU; \
                 rebuild it, or set OXCCL_DEVICE=host to work on host memory"
            );
        }
        let current = if ordinal.is_none() { Self::current(&gpus)? } else { None };
        current.map_or_else(|| Self::primary(&gpus, ordinal.unwrap_or(0)), Ok).map(Some)
    }

    /// How many GPUs this process can see.
    pub fn count() -> Result<usize> {
        Ok(Gpu::all()?.len())
    }

    pub fn ordinal(&self) -> i32 {
        self.ordinal
    }

    /// Makes this the thread's current device, as `cudaSetDevice` does.
    pub fn select(&self) -> Result<()> {
        // SAFETY: the context is a live one.
        unsafe { (api().cuCtxSetCurrent)(self.context()) }.or_cannot("select a GPU")
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<usize> {
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: the driver writes one address.
        unsafe { (api().cuMemAlloc_v2)(&mut address, bytes) }
            .or_cannot(format_args!("allocate {bytes} bytes on GPU {}", self.ordinal))?;
        Ok(address as usize)
    }

    /// # Safety
    /// `address` came from [`Self::allocate`], and nothing uses the memory afterwards.
    pub unsafe fn free(&self, address: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for it.
        unsafe { (api().cuMemFree_v2)(address as u64) }.or_cannot("free GPU memory")
    }

    /// Makes the context current, and lets this thread allocate, free, query and wait. Otherwise those would spoil a stream
    /// capture that the program has under way, even on another thread.
    pub(crate) fn enter(&self) -> Result<Entered> {
        let mut entered = self.enter_to_launch()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: the driver swaps one integer.
        unsafe { (api().cuThreadExchangeStreamCaptureMode)(&mut mode) }
            .or_cannot("set the capture mode")?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    /// Fails once the context has been reset or destroyed.
    #[inline]
    pub(crate) fn enter_to_launch(&self) -> Result<Entered> {
        let entered =
            |has_pushed| Entered { has_pushed, capture_mode: None, on_this_thread: PhantomData };
        let mut current = 0;
        // SAFETY: null stands for the current context, and the driver writes one integer.
        let status = unsafe { (api().cuCtxGetId)(null_mut(), &mut current) };
        if status.is(CUresult::CUDA_SUCCESS) && current == self.context_id {
            return Ok(entered(false));
        }
        if id_of(self.context())? != self.context_id {
            fail!(Cuda, "GPU {} has been reset since oxccl began to use it", self.ordinal);
        }
        // SAFETY: the context is a live one.
        unsafe { (api().cuCtxPushCurrent_v2)(self.context()) }.or_cannot("enter a CUDA context")?;
        Ok(entered(true))
    }

    /// Lets this device's kernels use what `peer` has allocated.
    pub(crate) fn enable_access_to(&self, peer: &Self) -> Result<()> {
        if self == peer {
            return Ok(());
        }
        let _entered = self.enter()?;
        // SAFETY: both contexts are live, and the flags must be zero.
        let status = unsafe { (api().cuCtxEnablePeerAccess)(peer.context(), 0) };
        if status.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
            return Ok(());
        }
        status.or_cannot(format_args!("give GPU {} access to GPU {}", self.ordinal, peer.ordinal))
    }

    /// How many multiprocessors the context's kernels may use.
    pub(crate) fn multiprocessors(&self) -> Result<u32> {
        // Under MPS the attribute gives the limit of the current context.
        let _entered = self.enter()?;
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let reported = self.gpu.attribute(attribute)?.cast_unsigned();
        Ok(super::multiprocessors_of(self.context()).map_or(reported, |own| own.min(reported)))
    }

    pub(crate) fn context(&self) -> CUcontext {
        self.context as CUcontext
    }

    fn current(gpus: &[Gpu]) -> Result<Option<Self>> {
        let (mut context, mut handle) = (null_mut(), 0);
        // SAFETY: the driver writes one handle.
        unsafe { (api().cuCtxGetCurrent)(&mut context) }.or_cannot("find the current context")?;
        if context.is_null() {
            return Ok(None);
        }
        // SAFETY: as above.
        unsafe { (api().cuCtxGetDevice)(&mut handle) }.or_cannot("find the current GPU")?;
        let Some(ordinal) = gpus.iter().position(|gpu| gpu.0 == handle) else {
            fail!(Cuda, "the current context is on a GPU that the driver does not list");
        };
        Self::new(Gpu(handle), ordinal as i32, context).and_then(Self::if_active).map(Some).or_else(
            |error| {
                // CUDA 11's cudaSetDevice, and cudaDeviceReset, leave the primary one current but not
                // active.
                let primary = Self::primary(gpus, ordinal as i32)?;
                if primary.context() == context { Ok(Some(primary)) } else { Err(error) }
            },
        )
    }

    /// Only making something in a context shows that it is active.
    fn if_active(self) -> Result<Self> {
        let (_entered, mut event) = (self.enter()?, null_mut());
        // SAFETY: the driver writes one handle.
        unsafe { (api().cuEventCreate)(&mut event, 0) }.or_cannot("use the current context")?;
        // SAFETY: the event is ours.
        let _ = unsafe { (api().cuEventDestroy_v2)(event) };
        Ok(self)
    }

    /// The context is retained for good, as the CUDA runtime retains it.
    fn primary(gpus: &[Gpu], ordinal: i32) -> Result<Self> {
        let Some(&gpu) = usize::try_from(ordinal).ok().and_then(|at| gpus.get(at)) else {
            fail!(InvalidArgument, "there is no GPU {ordinal}; this process sees {}", gpus.len());
        };
        let mut context = null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { (api().cuDevicePrimaryCtxRetain)(&mut context, gpu.0) }
            .or_cannot(format_args!("create a context on GPU {ordinal}"))?;
        Self::new(gpu, ordinal, context)
    }

    fn new(gpu: Gpu, ordinal: i32, context: CUcontext) -> Result<Self> {
        Ok(Self { gpu, ordinal, context: context as usize, context_id: id_of(context)? })
    }
}

#[inline]
fn id_of(context: CUcontext) -> Result<u64> {
    let mut id = 0;
    // SAFETY: the driver checks the handle, and writes one integer.
    unsafe { (api().cuCtxGetId)(context, &mut id) }.or_cannot("use the CUDA context")?;
    Ok(id)
}
