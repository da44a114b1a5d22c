//! Where ranks run, and what joins them.
//!
//! Each rank reads its host's [`Hardware`]. One exchange then gives all ranks the same [`Survey`],
//! from which algorithms are selected and links are routed. The caller supplies what only the CUDA
//! driver and NVML know.

mod cores;
mod gpu;
mod hardware;
mod locality;
mod routing;
mod survey;
mod sysfs;
#[cfg(test)]
mod tests;

pub use cores::run_on_node;
pub use gpu::{DriverInfo, GpuInfo, Route};
pub use hardware::{Hardware, Loaded, load};
pub use routing::Topology;
pub use survey::Survey;
