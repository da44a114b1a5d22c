//! Where ranks are, and what joins them.
//!
//! A [`Machine`] is a host's hardware. A [`Cluster`] is what algorithms see of it: a communicator's
//! ranks by host, with the [`Wiring`] between the GPUs that they are on. A [`PortGraph`] joins the
//! hosts.

mod cluster;
mod fabric_file;
mod file;
mod layout;
mod machine;
mod named;
mod pci;
mod ports;
mod reference;
mod relays;
mod stated;
mod wiring;

pub use cluster::{Cluster, Host};
pub use fabric_file::{FabricError, FabricFile, FabricHost, FabricLink, FabricPort};
pub use file::Description;
pub use layout::HostLayout;
pub use machine::{Gpu, Machine, Nic, Remote};
pub use named::Pattern;
pub use pci::{BusId, Distance, Place};
pub use ports::{Port, PortGraph, PortPair, Reach, SPARE_RATIO};
pub use relays::Relays;
pub use stated::{Attachment, Routing, StatedNic, StatedPorts, Statement};
pub use wiring::{Path, Wiring};
