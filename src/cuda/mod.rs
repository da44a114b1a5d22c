//! The CUDA executor: schedules and transfers as kernels on the caller's stream.
//!
//! `docs/cuda.md` gives the design. The kernels themselves are in `kernels/`.

mod abi;
mod arena;
mod code;
mod device;
mod driver;
mod enqueue;
mod executor;
mod guests;
mod host_memory;
mod kernels;
mod layout;
mod links;
mod machine;
mod memory;
mod neighbours;
mod nvml;
mod paths;
mod registrar;
mod remote;
mod retire;
mod sequence;
mod signals;
mod stopwatch;
mod stream;
mod survey;
mod topology;
mod views;
mod work;

pub(crate) use arena::MemoryUse;
pub use device::Device;
pub(crate) use enqueue::{Share, accept};
pub(crate) use executor::Executor;
pub use executor::preview;
pub(crate) use machine::gpus;
pub(crate) use registrar::{Exposure, Registrar};
pub use signals::AbortHandle;
pub(crate) use stopwatch::{Lap, Stopwatch};
pub(crate) use stream::PrivateStream;
pub use survey::{Survey, SurveyedGpu, survey};
pub use topology::Route;
