//! What links cost.
//!
//! The figures for host memory and loopback TCP are round numbers from a small virtual machine.
//! Those for NVLink come from published timings of NCCL on H100s, and the rest are round numbers that
//! follow published latencies and rates. None comes from timing oxccl on a GPU.

use crate::Protocol;

/// A gigabyte per second.
const GB: f64 = 1000.0;

// These four are a fit of gpusim's counts of NCCL to 25 timings of it on 2 to 8 H100s, from the tables of
// NVIDIA's aiconfigurator (github.com/ai-dynamo/aiconfigurator). Rows that were held out erred by up to 24%.
const LAUNCH_TIME: f64 = 5.1;
const CROSSING_TIME: f64 = 0.78;
const FENCE_TIME: f64 = 3.3;
const NVLINK_RATE: f64 = 312.0 * GB;
/// NCCL's own tuning gives a hop 1.9 µs under LL128, and 0.6 under LL.
const LL128_HOP_SURCHARGE: f64 = 1.3;

/// The rate above is that of so many links.
const H100_NVLINKS: u32 = 18;

/// What the links between two sockets carry each way.
const SOCKET_RATE: f64 = 40.0 * GB;

/// What NVLink carries in the time of one crossing.
pub const CROSSING_BYTES: usize = (CROSSING_TIME * NVLINK_RATE) as usize;
/// What NVLink carries in the time of one fence.
pub const FENCE_BYTES: usize = (FENCE_TIME * NVLINK_RATE) as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    SharedMemory,
    /// TCP within a host.
    Loopback,
    Tcp,
    Rdma,
    NvLink,
    Pcie,
}

/// What joins a communicator's ranks. All of them agree on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fabric {
    /// The medium between the ranks of a host.
    pub local: Medium,
    /// The medium between hosts.
    pub network: Medium,
    /// The number of NICs on the host that has the fewest.
    pub nics: u32,
    /// What one NIC carries each way, in bytes per microsecond.
    pub nic_rate: f64,
    /// The NVLinks of the GPU that has the fewest.
    pub nvlinks: u32,
    /// Ranks for each core, where processors move the data; at least 1.
    pub crowding: f64,
}

pub(super) struct LinkCost {
    /// The time from a message's leaving to its arrival, during which both ends are free.
    pub latency: f64,
    /// What a message takes of a rank's own time, whatever its size.
    pub overhead: f64,
    pub rank_rate: f64,
    pub block_rate: f64,
}

impl Fabric {
    /// Assumes a core for every rank, and one NIC of 10 Gbit/s that carries TCP.
    pub fn new(local: Medium) -> Self {
        Self {
            local,
            network: Medium::Tcp,
            nics: 1,
            nic_rate: 1.25 * GB,
            nvlinks: H100_NVLINKS,
            crowding: 1.0,
        }
    }

    /// What joins the ranks of one host, if its sockets count as hosts.
    pub(crate) fn between_sockets(&self) -> Self {
        Self { network: self.local, nics: 1, nic_rate: SOCKET_RATE, ..*self }
    }

    fn joins_gpus(&self) -> bool {
        matches!(self.local, Medium::NvLink | Medium::Pcie)
    }

    /// What any call costs.
    pub fn start_up(&self) -> f64 {
        if self.joins_gpus() { LAUNCH_TIME } else { 0.1 }
    }

    /// How long a rank takes to copy `bytes` within its own memory.
    pub fn copy_time(&self, bytes: usize) -> f64 {
        bytes as f64 / if self.joins_gpus() { 500.0 * GB } else { 10.0 * GB }
    }

    /// How long `messages` messages of `bytes` in all take between this rank and others.
    pub fn transfer_time(&self, medium: Medium, messages: usize, bytes: usize) -> f64 {
        let cost = self.cost(medium, Protocol::Simple);
        let limit = if medium == self.local { f64::MAX } else { self.nic_rate };
        cost.latency + messages as f64 * cost.overhead + bytes as f64 / cost.rank_rate.min(limit)
    }

    /// The share of a link's bytes that are not flags.
    pub(super) fn efficiency(&self, protocol: Protocol) -> f64 {
        match protocol {
            Protocol::LL if self.joins_gpus() => 0.5,
            Protocol::LL128 if self.joins_gpus() => 120.0 / 128.0,
            _ => 1.0,
        }
    }

    pub(super) fn cost(&self, medium: Medium, protocol: Protocol) -> LinkCost {
        let (latency, overhead, rate) = match medium {
            Medium::SharedMemory => (0.2, 0.05, 6.0 * GB),
            Medium::Loopback => (1.0, 5.0, 3.0 * GB),
            Medium::Tcp => (20.0, 5.0, 3.0 * GB),
            Medium::Rdma => (3.0, 0.5, 50.0 * GB),
            Medium::NvLink => (
                CROSSING_TIME - 0.1,
                0.1,
                NVLINK_RATE * f64::from(self.nvlinks) / f64::from(H100_NVLINKS),
            ),
            Medium::Pcie => (1.0, 0.1, 12.0 * GB),
        };
        if !self.joins_gpus() {
            return LinkCost { latency, overhead, rank_rate: rate, block_rate: rate };
        }
        // A flag that travels with the data spares a fence and a second store.
        let signalling = match protocol {
            Protocol::LL => 0.0,
            Protocol::LL128 => LL128_HOP_SURCHARGE,
            Protocol::Simple => FENCE_TIME,
        };
        let efficiency = self.efficiency(protocol);
        LinkCost {
            latency: latency + signalling,
            overhead,
            rank_rate: rate * efficiency,
            block_rate: rate.min(20.0 * GB) * efficiency,
        }
    }
}
