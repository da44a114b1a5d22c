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

#[warn(missing_docs)]
mod api;
mod base;
mod comm;
mod control;
mod cuda;
mod ffi;
mod host;
#[doc(hidden)]
pub mod inspect;
mod memory;
mod operations;
mod plans;
mod rma;
mod topology;
mod trace;
mod transport;

pub use api::{
    AbortHandle, Communicator, Cuda, DeviceBuffer, Element, Halo, Host, LaunchInfo, Memory, Op,
    Request, UniqueId,
};
#[doc(inline)]
pub use base::error::{Code, Error, Result};
pub use operations::chunked::Progress;

/// The NCCL release whose interface the library exports.
const NCCL_VERSION: i32 = ffi::abi::NCCL_VERSION_CODE.cast_signed();
