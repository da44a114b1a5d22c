//! Launching a kernel, with the attributes that its GPU and the driver allow.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUlaunchAttributeID, CUlaunchConfig};

use super::kernels::Grid;
use super::stream::Stream;
use super::{Release, api, driver};
use crate::base::error::Result;

/// From this driver on, a programmatic dependent launch can also be captured.
const CAPTURES_EARLY_STARTS: Release = Release(12_030);
const REMOTE_DOMAIN: u32 = 1;

/// When a kernel's blocks may start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    InOrder,
    /// The kernel waits for the one before it by itself.
    Early,
}

/// A `CUlaunchAttribute` whose value is one integer.
#[repr(C, align(8))]
struct Attribute {
    id: CUlaunchAttributeID,
    padding: u32,
    value: [u32; 16],
}

impl Attribute {
    const fn new(id: CUlaunchAttributeID, value: u32) -> Self {
        let mut attribute = Self { id, padding: 0, value: [0; _] };
        attribute.value[0] = value;
        attribute
    }
}

/// In the remote domain, the fences of the program's kernels do not wait for our stores to peers.
static ATTRIBUTES: [Attribute; 2] = [
    Attribute::new(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, REMOTE_DOMAIN),
    Attribute::new(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1),
];

/// It holds how many of the attributes a module's kernels can take.
#[derive(Clone, Copy, Default)]
pub struct Launcher(u32);

impl Launcher {
    /// Both attributes came with sm_90. Code that was written for an older GPU also runs there, but
    /// lacks the instruction that waits for the kernel before.
    pub fn for_module_of(function: usize) -> Result<Self> {
        let (mut ptx, asked) = (0, CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION);
        // SAFETY: the driver writes one integer.
        unsafe { (api().cuFuncGetAttribute)(&mut ptx, asked, function as CUfunction) }
            .or_cannot("describe a kernel")?;
        Ok(Self(if ptx < 90 {
            0
        } else {
            1 + u32::from(driver().release >= CAPTURES_EARLY_STARTS)
        }))
    }

    /// # Safety
    /// `function` reads no more of its argument than the `bytes` given, and may do what those say.
    #[inline]
    pub unsafe fn launch(
        self,
        function: usize,
        grid: Grid,
        stream: Stream,
        start: Start,
        bytes: &[u8],
    ) -> Result<()> {
        const BUFFER_POINTER: usize = 1;
        const BUFFER_SIZE: usize = 2;
        let config = CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream.handle(),
            attrs: ATTRIBUTES.as_ptr().cast_mut().cast(),
            numAttrs: self.0.min(1 + u32::from(start == Start::Early)),
        };
        let size = bytes.len();
        let mut extra: [*const c_void; 5] = [
            BUFFER_POINTER as _,
            bytes.as_ptr().cast(),
            BUFFER_SIZE as _,
            (&raw const size).cast(),
            null(),
        ];
        // SAFETY: the driver only reads all of these, and copies the argument before it returns.
        unsafe {
            (api().cuLaunchKernelEx)(&config, function as _, null_mut(), extra.as_mut_ptr().cast())
        }
        .or_cannot("launch a kernel")
    }
}
