//! The CUDA driver, loaded on first use.
//!
//! The types are cudarc's, but not its functions: those panic on a missing symbol, prefer a
//! toolkit's stub to the real driver, and return an enum that a newer driver's codes would break.

pub mod device;
pub mod host_memory;
pub mod kernels;
mod launch;
pub mod memory;
pub mod multicast;
pub mod nvml;
pub mod stopwatch;
pub mod stream;
pub mod virtual_memory;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUfunction_attribute, CUgraph, CUgraphNode, CUipcMemHandle, CUlaunchConfig, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemGenericAllocationHandle, CUmemRangeHandleType, CUmodule, CUpointer_attribute, CUresult,
    CUstream, CUuserObject, CUuuid,
};
use libloading::Library;
use once_cell::sync::OnceCell;

use crate::base::error::{Code, Error, Result, fail};

/// A release of CUDA, numbered as `cuDriverGetVersion` does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Release(u32);

impl Release {
    /// Every function of [`Api`] exists from this one on.
    const OLDEST: Self = Self(12_000);
    /// The toolkit that compiled the kernels, or zero if there was none.
    const OF_KERNELS: Self = match u32::from_str_radix(env!("OXCCL_BUILT_WITH_CUDA"), 10) {
        Ok(number) => Self(number),
        Err(_) => panic!("build.rs gives a number"),
    };
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CUDA {}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

pub fn has_kernels() -> bool {
    Release::OF_KERNELS != Release(0)
}

/// A `CUresult`, of any driver version.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Status(c_uint);

impl Status {
    pub fn is(self, result: CUresult) -> bool {
        self.0 == result as c_uint
    }

    /// Fails with "cannot ACTION: CAUSE".
    #[inline]
    pub fn or_cannot(self, action: impl std::fmt::Display) -> Result<()> {
        if self.is(CUresult::CUDA_SUCCESS) { Ok(()) } else { Err(self.error(&action)) }
    }

    #[cold]
    fn error(self, action: &dyn std::fmt::Display) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: the driver stores null or a string that lasts as long as it is loaded.
        let cause = unsafe {
            let _ = (api().cuGetErrorString)(self, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let (cause, code) = (cause.to_string_lossy(), self.0);
        Error::new(Code::Cuda, format!("cannot {action}: {cause} (CUDA error {code})"))
    }
}

/// Declares a table of functions that a library has either all of, or is taken to lack.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident -> $status:ty { $($name:ident($($argument:ty),*);)+ }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $status,)+
        }

        impl $table {
            /// Fails with the name of a missing function.
            fn resolve(
                library: &std::mem::ManuallyDrop<Library>,
            ) -> std::result::Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: the declared type is the one in the library's header.
                    $name: *unsafe { library.get(concat!(stringify!($name), "\0").as_bytes()) }
                        .map_err(|_| stringify!($name))?,
                )+})
            }
        }
    };
}
pub(crate) use functions;

functions! {
    /// What the executor cannot do without.
    Api -> Status {
        cuGetErrorString(Status, *mut *const c_char);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
        cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuCtxGetCurrent(*mut CUcontext);
        cuCtxSetCurrent(CUcontext);
        cuCtxGetDevice(*mut CUdevice);
        cuCtxGetId(CUcontext, *mut u64);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuCtxEnablePeerAccess(CUcontext, c_uint);
        cuModuleLoadData(*mut CUmodule, *const c_void);
        cuModuleUnload(CUmodule);
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize);
        cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
        cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
        cuLaunchHostFunc(CUstream, unsafe extern "C" fn(*mut c_void), *mut c_void);
        cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cuMemFree_v2(CUdeviceptr);
        cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
        cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, u64);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
        cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
        cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
        cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
        cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr);
        cuPointerGetAttributes(c_uint, *const CUpointer_attribute, *const *mut c_void, CUdeviceptr);
        cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
        cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
        cuIpcCloseMemHandle(CUdeviceptr);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamDestroy_v2(CUstream);
        cuStreamSynchronize(CUstream);
        cuStreamWaitEvent(CUstream, CUevent, c_uint);
        cuStreamGetCtx(CUstream, *mut CUcontext);
        cuStreamGetId(CUstream, *mut u64);
        cuStreamGetFlags(CUstream, *mut c_uint);
        cuStreamGetCaptureInfo_v2(
            CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const CUgraphNode, *mut usize
        );
        cuStreamUpdateCaptureDependencies(CUstream, *const CUgraphNode, usize, c_uint);
        cuGraphAddEventRecordNode(*mut CUgraphNode, CUgraph, *const CUgraphNode, usize, CUevent);
        cuGraphAddEventWaitNode(*mut CUgraphNode, CUgraph, *const CUgraphNode, usize, CUevent);
        cuThreadExchangeStreamCaptureMode(*mut c_uint);
        cuUserObjectCreate(
            *mut CUuserObject, *mut c_void, unsafe extern "C" fn(*mut c_void), c_uint, c_uint
        );
        cuUserObjectRelease(CUuserObject, c_uint);
        cuGraphRetainUserObject(CUgraph, CUuserObject, c_uint, c_uint);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventDestroy_v2(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);
        cuEventElapsedTime(*mut f32, CUevent, CUevent);
    }
}

functions! {
    /// Virtual memory management ("cuMem").
    VirtualMemoryApi -> Status {
        cuMemGetAllocationGranularity(
            *mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags
        );
        cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, u64);
        cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void);
        cuMemRelease(CUmemGenericAllocationHandle);
        cuMemExportToShareableHandle(
            *mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, u64
        );
        cuMemImportFromShareableHandle(
            *mut CUmemGenericAllocationHandle, *mut c_void, CUmemAllocationHandleType
        );
        cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
        cuMemAddressFree(CUdeviceptr, usize);
        cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, u64);
        cuMemUnmap(CUdeviceptr, usize);
        cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    }
}

functions! {
    /// Multicast objects, from CUDA 12.1 on.
    MulticastApi -> Status {
        cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
        cuMulticastGetGranularity(*mut usize, *const multicast::Properties, c_uint);
        cuMulticastCreate(*mut CUmemGenericAllocationHandle, *const multicast::Properties);
        cuMulticastAddDevice(CUmemGenericAllocationHandle, CUdevice);
        cuMulticastBindAddr(CUmemGenericAllocationHandle, usize, CUdeviceptr, usize, u64);
        cuMulticastUnbind(CUmemGenericAllocationHandle, CUdevice, usize, usize);
    }
}

/// A `CUdevResource` of multiprocessors, which cudarc lacks for CUDA 12.0.
#[repr(C, align(8))]
pub struct SmResource {
    header: [u8; 96],
    count: u32,
    rest: [u8; 44],
}

functions! {
    /// Green contexts, from CUDA 12.4 on.
    GreenContextApi -> Status {
        cuCtxGetDevResource(CUcontext, *mut SmResource, c_uint);
    }
}

functions! {
    /// This is resolved apart, so that a driver that lacks some of [`Api`] can say how old it is.
    Version -> Status {
        cuDriverGetVersion(*mut Release);
    }
}

functions! {
    /// This is resolved apart, since a stub need have nothing else.
    Start -> Status {
        cuInit(c_uint);
    }
}

struct Driver {
    api: Api,
    virtual_memory: Option<VirtualMemoryApi>,
    multicast: Option<MulticastApi>,
    green_contexts: Option<GreenContextApi>,
    release: Release,
    started: Status,
}

static DRIVER: OnceCell<Option<Driver>> = OnceCell::new();

/// Loads and starts the driver. False if there is none, only a stub, or no device.
pub fn start() -> Result<bool> {
    let Some(driver) = DRIVER.get_or_try_init(load)? else { return Ok(false) };
    driver.started.or_cannot("start the CUDA driver").map(|()| true)
}

/// This is only for code that holds proof of a [`start`], such as a `Device`.
#[inline]
pub fn api() -> &'static Api {
    &driver().api
}

/// Whether the driver has ended, as it has when an exit handler that is older than its start runs.
pub fn has_shut_down() -> bool {
    // SAFETY: the driver writes one handle.
    unsafe { (api().cuCtxGetCurrent)(&mut std::ptr::null_mut()) }
        .is(CUresult::CUDA_ERROR_DEINITIALIZED)
}

pub fn virtual_memory() -> Option<&'static VirtualMemoryApi> {
    driver().virtual_memory.as_ref()
}

/// The multiprocessors of a context, which for a green context are fewer than its GPU has. None if
/// the driver cannot tell.
fn multiprocessors_of(context: CUcontext) -> Option<u32> {
    const CU_DEV_RESOURCE_TYPE_SM: c_uint = 1;
    let get = driver().green_contexts.as_ref()?.cuCtxGetDevResource;
    let mut resource = SmResource { header: [0; _], count: 0, rest: [0; _] };
    // SAFETY: the driver checks the handle, and writes one `CUdevResource`.
    let status = unsafe { get(context, &mut resource, CU_DEV_RESOURCE_TYPE_SM) };
    status.is(CUresult::CUDA_SUCCESS).then_some(resource.count)
}

#[inline]
fn driver() -> &'static Driver {
    match DRIVER.get() {
        Some(Some(driver)) => driver,
        _ => unreachable!("a Device exists only once the driver has started"),
    }
}

/// Opens a library for good, since it runs threads of its own.
pub(crate) fn open(name: &str) -> Option<std::mem::ManuallyDrop<Library>> {
    // SAFETY: NVIDIA's libraries may be loaded at any time.
    unsafe { Library::new(name) }.ok().map(std::mem::ManuallyDrop::new)
}

fn load() -> Result<Option<Driver>> {
    let Some(library) = &open("libcuda.so.1") else { return Ok(None) };
    let lacks = |name| Error::new(Code::Cuda, format!("the CUDA driver lacks {name}"));
    // SAFETY: the flags must be zero.
    let started = unsafe { (Start::resolve(library).map_err(lacks)?.cuInit)(0) };
    if started.is(CUresult::CUDA_ERROR_STUB_LIBRARY) || started.is(CUresult::CUDA_ERROR_NO_DEVICE) {
        return Ok(None);
    }
    let mut release = Release(0);
    // SAFETY: the driver writes one integer, and fails only for a null pointer.
    let _ = unsafe { (Version::resolve(library).map_err(lacks)?.cuDriverGetVersion)(&mut release) };
    // Machine code loads on any driver of its toolkit's major version, and on later ones.
    let needed = Release::OLDEST.max(Release(Release::OF_KERNELS.0 / 1000 * 1000));
    if release < needed {
        fail!(
            Cuda,
            "the CUDA driver is too old: it is for {release}, and this build of oxccl needs {needed}"
        );
    }
    Ok(Some(Driver {
        api: Api::resolve(library).map_err(lacks)?,
        virtual_memory: VirtualMemoryApi::resolve(library).ok(),
        multicast: MulticastApi::resolve(library).ok(),
        green_contexts: GreenContextApi::resolve(library).ok(),
        release,
        started,
    }))
}
