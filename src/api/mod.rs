//! The Rust interface. Like the C one, it only checks and converts its arguments.

mod collectives;
mod communicator;
mod device_buffer;
mod element;
mod launch;
mod memory;
mod operations;
mod requests;

pub use communicator::{AbortHandle, Communicator};
pub use device_buffer::DeviceBuffer;
pub use element::{Element, Op};
pub use launch::{LaunchInfo, UniqueId};
pub use memory::{Cuda, Host, Memory};
pub use operations::Halo;
pub use requests::Request;
