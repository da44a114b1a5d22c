//! Makes a communicator's selector from what its ranks tell one another.

use std::collections::BTreeSet;

use oxccl_plan::Protocol;
use oxccl_plan::catalog::Entry;
use oxccl_plan::cost::{Fabric, Medium};
use oxccl_plan::select::{Selector, Target};
use oxccl_plan::topology::Cluster;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::control::Peers;
use crate::error::Result;

/// Where a communicator runs.
pub struct Site {
    pub target: Target,
    /// The detected machine type.
    pub machine: String,
    pub cluster: Cluster,
    /// Ranks for each core, on the host where that is most.
    pub crowding: f64,
}

/// The cores that a rank may run on. Sets of the same start and size are taken to be the same, and all
/// others to be apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Cores {
    first: u16,
    count: u16,
}

impl Cores {
    fn own() -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let first = (0..CpuSet::MAX_CPU).find(|&core| allowed.is_set(core)).unwrap_or(0);
        Self { first: first as u16, count: allowed.count().max(1) as u16 }
    }
}

impl Site {
    /// Collective.
    pub fn survey(peers: &mut Peers, target: Target, machine: String) -> Result<Self> {
        let cluster = Cluster::new((0..peers.ranks()).map(|rank| peers.hosts().of(rank)));
        let cores = peers.all_gather(&Cores::own())?;
        let crowding = cluster.hosts().iter().map(|host| {
            let sets: BTreeSet<_> = host.ranks().iter().map(|&rank| cores[rank as usize]).collect();
            f64::from(host.size()) / sets.iter().map(|set| f64::from(set.count)).sum::<f64>()
        });
        Ok(Self { target, machine, crowding: crowding.fold(1.0, f64::max), cluster })
    }

    fn fabric(&self, settings: &Settings) -> Fabric {
        let local = match self.target {
            Target::Cuda { .. } => return Fabric::new(Medium::NvLink),
            Target::Host { .. } if settings.shared_memory_disabled => Medium::Loopback,
            Target::Host { .. } => Medium::SharedMemory,
        };
        Fabric { crowding: self.crowding, ..Fabric::new(local) }
    }

    pub fn selector(self, settings: &Settings, entries: Vec<Entry>) -> Selector {
        Selector {
            fabric: self.fabric(settings),
            cluster: self.cluster,
            target: self.target,
            machine: settings.machine.clone().unwrap_or(self.machine),
            entries,
            algorithm: settings.algorithm,
            strict: settings.strict_plans,
            protocols: settings.protocols.clone().unwrap_or(Protocol::ALL.into()),
        }
    }
}
