//! The CUDA executor: schedules and transfers as kernels on the caller's stream.
//!
//! `docs/internals/cuda.md` gives the design. The kernels themselves are in `kernels/`.

mod abi;
mod abort;
mod driver;
mod executor;
mod halt_copy;
mod history;
mod launch;
mod monitor;
mod neighbours;
mod nvls;
mod proxy;
mod retire;
mod rma;
mod sequence;
mod setup;
mod signals;
mod staging;
mod window;

pub use abort::AbortHandle;
pub use driver::device::Device;
pub use driver::has_kernels;
pub use driver::stopwatch::{Lap, Stopwatch};
pub use driver::stream::PrivateStream;
pub use executor::{Executor, preview};
pub use launch::enqueue::enqueue;
pub use retire::allocate;
pub use setup::arena::MemoryUse;
pub use setup::gpus::{VisibleGpu, hardware, nvml_index, preview_survey, visible_gpus};
pub use window::exporter::Exporter;
pub use window::exports::Export;
pub use window::library_memory::LibraryMemory;
pub use window::symmetric::Symmetric;
