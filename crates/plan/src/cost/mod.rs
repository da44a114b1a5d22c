//! A latency and bandwidth model. Times are in microseconds, and rates in bytes per microsecond.
//!
//! It uses only addition, multiplication, division and comparison, which every machine rounds
//! alike, so that all ranks find the same algorithm cheapest.

mod fabric;
mod plan;

pub(crate) use fabric::{CROSSING_BYTES, FENCE_BYTES};
pub use fabric::{Fabric, Medium};

use crate::{Geometry, Protocol};

/// The messages of one pass over one kind of link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic {
    /// Messages on the longest chain in which each has to wait for the one before.
    pub hops: f64,
    /// The most that one rank sends, or receives.
    pub busiest: f64,
    /// What a rank sends on average.
    pub mean: f64,
    /// Chunks in a message, on average.
    pub length: f64,
}

/// What one pass of one instance of an algorithm asks of the links.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub local: Traffic,
    pub network: Traffic,
    /// The most chunks that one host sends over the network, or receives.
    pub crossing_chunks: f64,
    /// How many of that host's ranks share them.
    pub crossing_ranks: u32,
    /// Whether a pass starts before the one before it has come back.
    pub overlaps: bool,
    /// Copies of all this that run side by side.
    pub instances: u32,
}

impl Load {
    /// How long the passes take, not counting the start of the call.
    pub fn time(&self, fabric: &Fabric, protocol: Protocol, geometry: &Geometry) -> f64 {
        let (passes, instances) = (geometry.passes() as f64, f64::from(self.instances));
        let slice = geometry.chunk_bytes as f64 / passes;
        let nic_rate = fabric.nic_rate * fabric.efficiency(protocol);
        let (mut latency, mut forwarding, mut busiest, mut mean) = (0.0, 0.0, 0.0, 0.0);
        for (traffic, medium, limit) in
            [(self.local, fabric.local, f64::MAX), (self.network, fabric.network, nic_rate)]
        {
            let (cost, bytes) = (fabric.cost(medium, protocol), traffic.length * slice);
            let rate = cost.rank_rate.min(instances * cost.block_rate);
            let message = cost.overhead + instances * bytes / rate;
            latency += traffic.hops * cost.latency;
            forwarding += traffic.hops * (cost.overhead + bytes / cost.block_rate.min(limit));
            busiest += traffic.busiest * message;
            mean += traffic.mean * message;
        }
        let nics = f64::from(fabric.nics.min(self.crossing_ranks * self.instances).max(1));
        let crossing = self.crossing_chunks * instances * slice / (nics * nic_rate);
        // The narrowest place sets the pace, but the others never hide behind it entirely.
        let limits = [busiest, mean * fabric.crowding, crossing];
        let pace = limits.into_iter().fold(0.0, f64::max) + limits.iter().sum::<f64>() / 16.0;
        let first = latency * fabric.crowding + pace.max(forwarding);
        first + (passes - 1.0) * if self.overlaps { pace } else { first }
    }
}
