//! An NCCL-compatible collective library. Its interface is the C one in `include/`.
//!
//! The modules that are public serve the `oxccl` command, and may change in any release.

#[doc(hidden)]
pub mod arithmetic;
#[doc(hidden)]
pub mod comm;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod control;
#[doc(hidden)]
pub mod cuda;
mod descriptor;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod ffi;
#[doc(hidden)]
pub mod host;
mod launch;
mod log;
mod memory;
#[doc(hidden)]
pub mod plans;
#[doc(hidden)]
pub mod topology;
#[doc(hidden)]
pub mod transport;

/// The NCCL release whose interface the library exports.
const NCCL_VERSION: i32 = ffi::abi::NCCL_VERSION_CODE.cast_signed();
