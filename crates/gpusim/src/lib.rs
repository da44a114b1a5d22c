//! A stand-in for the CUDA driver, the CUDA runtime and NVML, in one shared object.
//!
//! `api` holds the C entry points, and `driver` the state behind them. Kernels run in `gpusim-ptx`.
//! What is public here is what the launcher shares with the processes it starts.
//!
//! | Area | Simulated |
//! |---|---|
//! | Contexts | Primary, created and green contexts, and peer access |
//! | Memory | Device, pinned and registered memory, legacy IPC, cuMem, multicast, and created pools |
//! | Streams | Every kind, with events, host functions and waits on words. Priorities are ignored |
//! | Graphs | Capture in all modes, added event nodes and dependencies, and user objects |
//! | Modules | Fatbins, PTX text and relocatable code. Occupancy assumes 64 registers for a thread |
//! | Launches | Programmatic dependent launches too. Memory synchronisation domains are ignored |
//! | NVML | Names, UUIDs, PCI data, peer status, NVLinks and C2C |
//! | PTX | Arithmetic from fp8 to f64, atomics, calls, barriers and warp-wide operations |
//!
//! These are not simulated:
//!
//! - Other ways to build or edit a graph, allocating in one, and updating an executable graph.
//! - MPS limits, and the calls that CUDA 12's runtime names or declares otherwise than 13's.
//! - Looking up the form of a call for per-thread streams.
//! - Cubins, the static runtime, `cuLibrary*`, managed memory, default pools, cuMem host memory and IPC
//!   events.
//! - In kernels: `printf`, recursion, clusters, 128-bit scalars, asynchronous copies, and tensor and
//!   texture instructions.
//! - Sharing a GPU between processes. Each has all of its blocks and memory, and under weak memory
//!   counts as another GPU.
//!
//! A dma-buf is a file with its range's address and length, for a mock NIC to check.

mod api;
mod driver;
mod error;
mod machine;
mod release;
mod session;

pub use machine::{Links, Machine};
pub use release::Release;
pub use session::Session;
