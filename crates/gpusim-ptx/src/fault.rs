//! What can go wrong, in a module's text and in a running kernel.

use std::fmt;

/// PTX that is malformed, or that the interpreter does not implement.
#[derive(Clone, Debug)]
pub struct PtxError {
    pub line: u32,
    pub message: String,
}

impl fmt::Display for PtxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PTX line {}: {}", self.line, self.message)
    }
}

impl std::error::Error for PtxError {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    IllegalAddress,
    MisalignedAddress,
    /// Misuse of a barrier or a warp-wide operation, or a branch or call to nowhere.
    IllegalInstruction,
    Trap,
    /// A wait that only ends if memory is stronger than PTX promises.
    EndlessPoll,
    Assert,
    /// The kernel may be right, but the interpreter cannot run it.
    Unsupported,
}

/// Why a kernel was stopped. The message names the kernel, PTX line, block and thread.
#[derive(Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

/// A fault as an instruction sees it. The warp adds the line, and the block the rest.
#[derive(Debug)]
pub(crate) struct LaneFault {
    pub kind: FaultKind,
    pub lane: usize,
    pub line: u32,
    pub cause: String,
}

impl LaneFault {
    #[cold]
    pub fn new(kind: FaultKind, lane: usize, cause: impl Into<String>) -> Box<Self> {
        Box::new(Self { kind, lane, line: 0, cause: cause.into() })
    }

    /// Sets the PTX line, unless a more exact one is known already.
    pub fn at(mut self: Box<Self>, line: u32) -> Box<Self> {
        if self.line == 0 {
            self.line = line;
        }
        self
    }
}

impl From<PtxError> for Box<LaneFault> {
    fn from(error: PtxError) -> Self {
        LaneFault::new(FaultKind::Unsupported, 0, error.message).at(error.line)
    }
}
