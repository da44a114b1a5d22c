//! Finding a driver call by its base name and a CUDA version.

use std::ffi::CString;

use super::{Out, Text, unsupported};
use crate::Release;
use crate::driver;
use crate::error::{Code, require};

/// The calls that each CUDA version gave a new signature, and with it the next `_vN` name. A test
/// holds this against `cudaTypedefs.h`, for every call that is exported.
#[rustfmt::skip]
const REVISED: &[(u32, &[&str])] = &[
    (3020, &[
        "cuCtxCreate", "cuDeviceTotalMem", "cuMemAlloc", "cuMemAllocHost", "cuMemFree",
        "cuMemGetAddressRange", "cuMemGetInfo", "cuMemHostGetDevicePointer", "cuMemcpyDtoD",
        "cuMemcpyDtoDAsync", "cuMemcpyDtoH", "cuMemcpyDtoHAsync", "cuMemcpyHtoD", "cuMemcpyHtoDAsync",
        "cuMemsetD16", "cuMemsetD32", "cuMemsetD8", "cuModuleGetGlobal",
    ]),
    (4000, &["cuCtxDestroy", "cuCtxPopCurrent", "cuCtxPushCurrent", "cuEventDestroy", "cuStreamDestroy"]),
    (6050, &["cuMemHostRegister"]),
    (10010, &["cuStreamBeginCapture"]),
    (11000, &["cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset", "cuIpcOpenMemHandle"]),
    (11030, &["cuStreamGetCaptureInfo"]),
    (11040, &["cuCtxCreate", "cuDeviceGetUuid"]),
    (11070, &[
        "cuStreamBatchMemOp", "cuStreamWaitValue32", "cuStreamWaitValue64", "cuStreamWriteValue32",
        "cuStreamWriteValue64",
    ]),
    (12000, &["cuGetProcAddress"]),
    (12030, &[
        "cuGraphAddDependencies", "cuGraphNodeGetDependencies", "cuStreamGetCaptureInfo",
        "cuStreamUpdateCaptureDependencies",
    ]),
    (12050, &["cuCtxCreate", "cuStreamGetCtx"]),
    (12080, &["cuEventElapsedTime"]),
    (13000, &["cuCtxGetDevice", "cuCtxSynchronize"]),
];

/// Declares calls that a look-up finds, and that fail whatever their arguments are.
macro_rules! not_simulated {
    ($($name:ident)*) => {
        const NOT_SIMULATED: &[(&str, extern "C" fn() -> Code)] = &[$((stringify!($name), {
            extern "C" fn $name() -> Code {
                super::finish(stringify!($name), || unsupported("this call"))
            }
            $name
        })),*];
    };
}

// NVIDIA's `cuda.core` and PyTorch's expandable segments make no call unless the driver has these.
not_simulated! {
    cuArray3DCreate cuArrayDestroy cuDeviceGetMemPool cuGraphChildGraphNodeGetGraph cuGraphExecUpdate
    cuGraphInstantiateWithParams cuGraphNodeFindInClone cuGraphNodeSetParams cuGraphicsUnmapResources
    cuGraphicsUnregisterResource cuIpcOpenEventHandle cuLibraryGetKernel cuLibraryLoadData
    cuLibraryLoadFromFile cuLibraryUnload cuLinkDestroy cuMemAllocAsync cuMemPoolImportFromShareableHandle
    cuMemPoolImportPointer cuMemPoolSetAccess cuMipmappedArrayCreate cuMipmappedArrayDestroy
    cuMipmappedArrayGetLevel cuSurfObjectCreate cuSurfObjectDestroy cuTexObjectCreate
    cuTexObjectDestroy
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Status {
    Success,
    SymbolNotFound,
    VersionNotSufficient,
}

pub(super) fn driver_release() -> Release {
    let chosen = driver::session().ok().and_then(|session| session.machine.driver_version);
    chosen.unwrap_or(Release::NEWEST)
}

fn find(base: &str, version: u32) -> (usize, Status) {
    let revisions =
        REVISED.iter().filter(|(since, calls)| *since <= version && calls.contains(&base));
    let name = match revisions.count() {
        0 => base.into(),
        count => format!("{base}_v{}", count + 1),
    };
    let is_base_name = base.starts_with("cu") && !base.starts_with("cuda") && !base.contains('_');
    match export(&name).filter(|_| is_base_name) {
        None => match NOT_SIMULATED.iter().find(|(name, _)| *name == base) {
            Some(&(_, refusal)) => (refusal as usize, Status::Success),
            None => (0, Status::SymbolNotFound),
        },
        // Its signature dates from CUDA 11.6, and programs ask for it so, but 11.8 first had the call.
        Some(address) if base == "cuLaunchKernelEx" && version >= 11060 => {
            (address, Status::Success)
        }
        Some(_) if Release::that_introduced(&name).is_some_and(|it| it.number() > version) => {
            (0, Status::VersionNotSufficient)
        }
        Some(address) => (address, Status::Success),
    }
}

/// Asks the loader, so that what `--driver-version` hides is not found.
fn export(name: &str) -> Option<usize> {
    let name = CString::new(name).ok()?;
    // SAFETY: both names are terminated. The first is this object's soname, so it is loaded.
    let address = unsafe {
        let own = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let address = libc::dlsym(own, name.as_ptr());
        libc::dlerror();
        address as usize
    };
    (address != 0).then_some(address)
}

exports! {
    fn cuGetProcAddress_v2(name: Text, address: Out<usize>, version: u32, flags: u64, status: Out<Status>) {
        const PER_THREAD_DEFAULT_STREAM: u64 = 2;
        require(flags <= PER_THREAD_DEFAULT_STREAM, "the flags are unknown")?;
        // Bindings ask for every call that they know, so neither of these is reported.
        if flags == PER_THREAD_DEFAULT_STREAM {
            return Err(Code::NotSupported.into());
        }
        if version > driver_release().number() {
            return Err(Code::InvalidValue.into());
        }
        let found = find(name.get()?, version);
        status.set_if_wanted(found.1);
        address.set(found.0)
    }

    fn cuGetExportTable(_table: usize, _id: usize) {
        let cause = "NVIDIA's own runtime needs undocumented calls, and cannot run: link with `-cudart shared`";
        Err(Code::NotSupported.because(cause))
    }
}
