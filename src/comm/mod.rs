//! Communicators: their life, and the way from a checked call to the executor that runs it.

mod agreement;
mod cache;
mod calls;
mod estimate;
mod executor;
mod family;
mod finalize;
pub mod group;
mod handle;
mod init;
mod lifecycle;
pub mod loaded;
mod naming;
mod operators;
mod overlaps;
mod planning;
mod prepare;
mod refusals;
mod registrations;
mod relay;
mod requests;
mod rma;
mod selection;
mod submit;
pub mod table;
mod threads;
mod windows;

pub use handle::Communicator;
pub use init::{DeviceChoice, Init};
pub use planning::{Unplanned, plan};
pub use refusals::Intent;
pub use rma::SignalName;
pub use selection::selector;
pub use windows::Resources;
