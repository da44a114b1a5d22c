//! What an older driver lacks.

use std::fmt;
use std::str::FromStr;

/// Exports of the simulated driver that came after CUDA 11.0.
const INTRODUCED: &[(Release, &[&str])] = &[
    (
        Release(11, 1),
        &[
            "cuEventRecordWithFlags",
            "cuGraphAddEventRecordNode",
            "cuGraphAddEventWaitNode",
            "cuGraphUpload",
        ],
    ),
    (
        Release(11, 2),
        &[
            "cuMemAllocFromPoolAsync",
            "cuMemFreeAsync",
            "cuMemPoolCreate",
            "cuMemPoolDestroy",
            "cuMemPoolSetAttribute",
        ],
    ),
    (
        Release(11, 3),
        &[
            "cuGraphReleaseUserObject",
            "cuGraphRetainUserObject",
            "cuStreamGetCaptureInfo_v2",
            "cuStreamUpdateCaptureDependencies",
            "cuUserObjectCreate",
            "cuUserObjectRelease",
            "cuUserObjectRetain",
        ],
    ),
    (Release(11, 4), &["cuDeviceGetUuid_v2", "cuGraphInstantiateWithFlags"]),
    (
        Release(11, 7),
        &[
            "cuMemGetHandleForAddressRange",
            "cuStreamBatchMemOp_v2",
            "cuStreamWaitValue32_v2",
            "cuStreamWaitValue64_v2",
            "cuStreamWriteValue32_v2",
            "cuStreamWriteValue64_v2",
        ],
    ),
    (Release(11, 8), &["cuLaunchKernelEx"]),
    (Release(12, 0), &["cuCtxGetId", "cuGetProcAddress_v2", "cuStreamGetId"]),
    (
        Release(12, 1),
        &[
            "cuMulticastAddDevice",
            "cuMulticastBindAddr",
            "cuMulticastBindMem",
            "cuMulticastCreate",
            "cuMulticastGetGranularity",
            "cuMulticastUnbind",
        ],
    ),
    (
        Release(12, 3),
        &[
            "cuGraphAddDependencies_v2",
            "cuStreamGetCaptureInfo_v3",
            "cuStreamUpdateCaptureDependencies_v2",
        ],
    ),
    (
        Release(12, 4),
        &[
            "cuCtxFromGreenCtx",
            "cuCtxGetDevResource",
            "cuDevResourceGenerateDesc",
            "cuDevSmResourceSplitByCount",
            "cuDeviceGetDevResource",
            "cuFuncLoad",
            "cuGreenCtxCreate",
            "cuGreenCtxDestroy",
        ],
    ),
    (Release(12, 5), &["cuCtxCreate_v4", "cuGreenCtxStreamCreate"]),
    (Release(12, 8), &["cuEventElapsedTime_v2"]),
    (Release(13, 0), &["cuCtxGetDevice_v2", "cuCtxSynchronize_v2"]),
];

/// The major and minor version of CUDA that a driver came with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(u32, u32);

impl Release {
    /// The one whose interface is simulated.
    pub(crate) const NEWEST: Self = Self(13, 0);

    /// As `cuDriverGetVersion` gives it.
    pub(crate) fn number(self) -> u32 {
        1000 * self.0 + 10 * self.1
    }

    /// The newest version of PTX that the driver compiles.
    pub(crate) fn ptx_version(self) -> (u32, u32) {
        match self {
            // CUDA 12.6 brought no new one.
            Self(12, minor @ 6..) => (8, minor - 1),
            Self(major, minor) => (major - 4, minor),
        }
    }

    /// Gives nothing for an export that is older than CUDA 11.1.
    pub(crate) fn that_introduced(export: &str) -> Option<Self> {
        INTRODUCED.iter().find(|(_, names)| names.contains(&export)).map(|(release, _)| *release)
    }

    /// Renames, in the bytes of the shared object, each export that this release lacks.
    pub fn hide_later_exports(self, shared_object: &mut [u8]) {
        let later = INTRODUCED.iter().filter(|(release, _)| *release > self);
        let names: Vec<_> =
            later.flat_map(|(_, names)| *names).map(|name| name.as_bytes()).collect();
        for string in shared_object.split_mut(|&byte| byte == 0) {
            if names.contains(&&*string) {
                string[0] = b'_';
            }
        }
    }
}

impl FromStr for Release {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(major, minor): (&str, &str)| major.parse().ok().zip(minor.parse().ok());
        match text.split_once('.').and_then(parse) {
            Some((major @ 11..=99, minor @ 0..=9)) => Ok(Self(major, minor)),
            _ => Err("expected a CUDA version from 11.0 on, such as 12.4".into()),
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
