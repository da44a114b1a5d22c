//! An NCCL-compatible collective library.

pub mod arithmetic;
pub mod error;
pub mod host;
pub mod launch;
