//! Where ranks are, and what joins them.

mod cluster;
mod wiring;

pub use cluster::{Cluster, Host};
pub use wiring::Wiring;
