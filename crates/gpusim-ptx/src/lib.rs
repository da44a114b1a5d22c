//! A PTX interpreter that runs the 32 lanes of a warp together and checks every memory access.
//!
//! [`Module::parse`] only indexes a module; a function is decoded when it first runs. The caller
//! describes a [`Launch`], creates its [`Block`]s, and calls [`Block::run`] on each in turn until all
//! have finished. A block never waits: it returns when its warps are blocked or have had their share.
//! Global memory is the caller's, and is reached through [`GlobalMemory`].

#[macro_use]
mod lanes;

mod clock;
mod code;
mod decode;
mod exec;
mod fault;
mod memory;
mod minifloat;
mod module;
mod parse;
mod tally;
mod types;
mod weak;

pub use clock::set_clock_rate;
pub use exec::{Activity, Block, Launch, Overlap, Pool, Port};
pub use fault::{Fault, FaultKind, PtxError};
pub use lanes::host_is_supported;
pub use memory::{GARBAGE, GlobalMemory, Home, PageLocks, Span, Team};
pub use module::{Global, Kernel, Module, Param};
pub use tally::{Counts, Moved, Switched, Tally, Traffic};
pub use weak::{BlockId, WeakMemory};
