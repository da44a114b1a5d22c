//! Where ranks are, and what joins them.
//!
//! A [`Machine`] is a host's hardware. A [`Cluster`] is what algorithms see of it: a communicator's
//! ranks by host, with the [`Wiring`] between the GPUs that they are on.

mod cluster;
mod file;
mod machine;
mod pci;
mod reference;
mod wiring;

pub use cluster::{Cluster, Host};
pub use file::Description;
pub use machine::{Gpu, Machine, Nic, Remote};
pub use pci::{BusId, Distance, Place};
pub use wiring::{Path, Wiring};
