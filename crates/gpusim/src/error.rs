//! CUDA's error codes. The driver and the runtime agree on the numbers of all that are used here.

use std::ffi::CStr;

use gpusim_ptx::FaultKind;

macro_rules! codes {
    ($($name:ident = $number:literal, $driver:literal, $runtime:literal, $text:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub(crate) enum Code {
            $($name = $number,)*
        }

        /// The driver's name for a code, the runtime's name, and a description.
        pub(crate) fn describe(number: u32) -> Option<[&'static CStr; 3]> {
            match number {
                $($number => Some([$driver, $runtime, $text]),)*
                _ => None,
            }
        }
    };
}

codes! {
    Success = 0, c"CUDA_SUCCESS", c"cudaSuccess", c"no error";
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"cudaErrorInvalidValue", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"cudaErrorMemoryAllocation", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"cudaErrorInitializationError", c"the driver is not initialised";
    Deinitialized = 4, c"CUDA_ERROR_DEINITIALIZED", c"cudaErrorCudartUnloading", c"driver shutting down";
    InvalidDeviceFunction = 98, c"CUDA_ERROR_UNKNOWN", c"cudaErrorInvalidDeviceFunction", c"not a registered kernel";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"cudaErrorNoDevice", c"no device is visible";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"cudaErrorInvalidDevice", c"no device has this ordinal";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"cudaErrorInvalidKernelImage", c"the module image is damaged";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"cudaErrorDeviceUninitialized", c"no valid context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"cudaErrorNoKernelImageForDevice", c"the module has no code for this device";
    PeerAccessUnsupported = 217, c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", c"cudaErrorPeerAccessUnsupported", c"these devices are not peers";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"cudaErrorInvalidPtx", c"the PTX cannot be run";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"cudaErrorUnsupportedPtxVersion", c"the PTX is too new for the driver";
    FileNotFound = 301, c"CUDA_ERROR_FILE_NOT_FOUND", c"cudaErrorFileNotFound", c"file not found";
    OperatingSystem = 304, c"CUDA_ERROR_OPERATING_SYSTEM", c"cudaErrorOperatingSystem", c"a system call failed";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"cudaErrorInvalidResourceHandle", c"invalid handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"cudaErrorIllegalState", c"the object is not in a state for this call";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"cudaErrorSymbolNotFound", c"no symbol has this name";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"cudaErrorNotReady", c"the work has not finished";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"cudaErrorIllegalAddress", c"a kernel made an illegal memory access";
    LaunchTimeout = 702, c"CUDA_ERROR_LAUNCH_TIMEOUT", c"cudaErrorLaunchTimeout", c"a kernel would never end";
    PeerAccessAlreadyEnabled = 704, c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", c"cudaErrorPeerAccessAlreadyEnabled", c"peer access is already enabled";
    PeerAccessNotEnabled = 705, c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED", c"cudaErrorPeerAccessNotEnabled", c"peer access is not enabled";
    ContextIsDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"cudaErrorContextIsDestroyed", c"the context was destroyed";
    Assert = 710, c"CUDA_ERROR_ASSERT", c"cudaErrorAssert", c"an assertion failed in a kernel";
    HostMemoryAlreadyRegistered = 712, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", c"cudaErrorHostMemoryAlreadyRegistered", c"the host memory is already registered";
    HostMemoryNotRegistered = 713, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", c"cudaErrorHostMemoryNotRegistered", c"the host memory is not registered";
    IllegalInstruction = 715, c"CUDA_ERROR_ILLEGAL_INSTRUCTION", c"cudaErrorIllegalInstruction", c"a kernel ran an illegal instruction";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"cudaErrorMisalignedAddress", c"a kernel used a misaligned address";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"cudaErrorLaunchFailure", c"a kernel trapped";
    NotPermitted = 800, c"CUDA_ERROR_NOT_PERMITTED", c"cudaErrorNotPermitted", c"the call is not permitted here";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"cudaErrorNotSupported", c"gpusim does not support this";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"cudaErrorStreamCaptureUnsupported", c"the call is not permitted during a capture";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"cudaErrorStreamCaptureInvalidated", c"an earlier error invalidated the capture";
    CaptureMerge = 902, c"CUDA_ERROR_STREAM_CAPTURE_MERGE", c"cudaErrorStreamCaptureMerge", c"two captures would merge";
    CaptureUnmatched = 903, c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", c"cudaErrorStreamCaptureUnmatched", c"another stream began the capture";
    CaptureUnjoined = 904, c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED", c"cudaErrorStreamCaptureUnjoined", c"a fork of the capture was not joined";
    CaptureIsolation = 905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION", c"cudaErrorStreamCaptureIsolation", c"a dependency would cross the edge of a capture";
    CaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", c"cudaErrorStreamCaptureImplicit", c"the legacy stream would depend on a capture";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT", c"cudaErrorCapturedEvent", c"the event was last recorded in a capture";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"cudaErrorStreamCaptureWrongThread", c"another thread began the capture";
}

impl Code {
    pub fn because(self, cause: impl Into<String>) -> Error {
        Error { code: self, cause: Some(cause.into()) }
    }

    pub fn check(self) -> Result<()> {
        if self == Self::Success { Ok(()) } else { Err(self.into()) }
    }
}

impl From<FaultKind> for Code {
    fn from(kind: FaultKind) -> Self {
        match kind {
            FaultKind::IllegalAddress => Self::IllegalAddress,
            FaultKind::MisalignedAddress => Self::MisalignedAddress,
            FaultKind::IllegalInstruction => Self::IllegalInstruction,
            FaultKind::Trap => Self::LaunchFailed,
            FaultKind::EndlessPoll => Self::LaunchTimeout,
            FaultKind::Assert => Self::Assert,
            FaultKind::Unsupported => Self::InvalidPtx,
        }
    }
}

/// A failed call. A mistake has a cause, which is printed; an answer that programs probe for has none.
#[derive(Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub cause: Option<String>,
}

impl From<Code> for Error {
    fn from(code: Code) -> Self {
        Self { code, cause: None }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let is_memory = error.kind() == std::io::ErrorKind::OutOfMemory;
        if is_memory { Code::OutOfMemory } else { Code::OperatingSystem }.because(error.to_string())
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Refuses an argument with [`Code::InvalidValue`] unless `condition` holds.
pub(crate) fn require(condition: bool, otherwise: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Code::InvalidValue.because(otherwise)) }
}

/// Writes to standard error in one piece, since several processes may share it.
pub(crate) fn report(message: &str) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("gpusim: {message}\n").as_bytes());
}
