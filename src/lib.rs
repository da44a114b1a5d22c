//! Collectives on host memory and GPUs, between threads, processes and hosts.
//!
//! The crate is both a replacement for NCCL's shared library and this safe interface to the same code.
//! Start with [`Communicator`]. This program runs as it is, and under `mpirun`, `torchrun` or `srun`:
//!
//! ```
//! use oxccl::{Communicator, Op};
//!
//! let mut comm = Communicator::from_env()?;
//! let mut gradient = vec![comm.rank() as f32; 1024];
//! comm.all_reduce_in_place(&mut gradient, Op::Avg)?;
//! assert!((gradient[0] - (comm.size() - 1) as f32 / 2.0).abs() < 1e-3);
//! # Ok::<(), oxccl::Error>(())
//! ```
//!
//! On a GPU, a `Communicator<`[`Cuda`]`>` has the same methods over [`DeviceBuffer`]s. The examples of
//! single methods are the bodies of [`Communicator::in_threads`].
//!
//! The hidden modules serve the `oxccl` command, and may change in any release.

#[warn(missing_docs)]
mod api;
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
mod guest;
#[doc(hidden)]
pub mod host;
mod interrupt;
mod launch;
mod log;
mod memory;
mod operations;
#[doc(hidden)]
pub mod plans;
mod shared_file;
#[doc(hidden)]
pub mod topology;
mod trace;
#[doc(hidden)]
pub mod transport;
mod view;

pub use api::{
    AbortHandle, Communicator, Cuda, DeviceBuffer, Element, Halo, Host, LaunchInfo, Memory, Op,
    UniqueId,
};
#[doc(inline)]
pub use error::{Code, Error, Result};
pub use operations::chunked::Progress;

/// The NCCL release whose interface the library exports.
const NCCL_VERSION: i32 = ffi::abi::NCCL_VERSION_CODE.cast_signed();
