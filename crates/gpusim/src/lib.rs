//! A stand-in for the CUDA driver, the CUDA runtime and NVML, in one shared object.
//!
//! `api` holds the C entry points, and `driver` the state behind them. Kernels run in `gpusim-ptx`.
//! What is public here is what the launcher shares with the processes it starts.

mod api;
mod driver;
mod error;
mod machine;
mod release;
mod session;

pub use machine::{Links, Machine};
pub use release::Release;
pub use session::Session;
