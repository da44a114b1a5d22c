//! An NCCL-compatible collective library.

pub mod arithmetic;
pub mod config;
pub mod control;
pub mod error;
pub mod host;
pub mod launch;
pub mod log;
#[doc(hidden)]
pub mod plans;

/// The NCCL release whose interface the library exports.
pub const NCCL_VERSION: i32 = 23203;
