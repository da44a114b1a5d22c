//! The one exchange at init in which ranks tell each other where they run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use oxccl_plan::cost::{Fabric, Medium};
use oxccl_plan::topology::{Cluster, Distance, Host, Path, PortGraph};
use oxccl_planner::NvLinks;
use serde::{Deserialize, Serialize};

use super::cores::{Cores, crowding};
use super::gpu::{GpuInfo, Route};
use super::locality::Locality;
use super::sysfs::Sysfs;
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::control::Peers;
use crate::transport;

const GENERIC: &str = "generic";

/// What each rank tells the others about itself.
#[derive(Serialize, Deserialize)]
pub(super) struct RankInfo {
    cores: Cores,
    locality: Locality,
    gpu: Option<Arc<GpuInfo>>,
}

impl RankInfo {
    pub(super) fn new(cores: Cores, sysfs: &Sysfs, gpu: Option<GpuInfo>) -> Self {
        Self { locality: Locality::of(&cores, sysfs), cores, gpu: gpu.map(Arc::new) }
    }
}

/// Where a communicator's ranks are, and what joins them. Selection and routing both follow from it.
///
/// But for `is_crowded` it is the same on all ranks. It is dropped after init.
pub struct Survey {
    pub cluster: Cluster,
    pub fabric: Fabric,
    /// There are some if any link crosses a network.
    pub ports: Option<Arc<PortGraph>>,
    /// The machine type that was detected.
    pub machine: String,
    /// Whether the host ranks under this rank's kernel cannot all have a core at once.
    pub is_crowded: bool,
    /// The route between ranks of one host that cannot map each other's GPU memory.
    pub(super) detour: Route,
    ranks: Vec<RankInfo>,
}

impl Survey {
    /// Collective. Either all ranks have a `gpu`, or all work on host memory.
    pub fn exchange(peers: &mut Peers, settings: &Settings, gpu: Option<GpuInfo>) -> Result<Self> {
        let ranks = peers.all_gather(&RankInfo::new(Cores::allowed(), &Sysfs::at("/sys"), gpu))?;
        let mut survey = Self::new(peers.hosts().clone(), ranks, settings);
        // Containers count as hosts of their own, yet share the cores of one kernel.
        let (kernel_of, mut kernels) = (|rank| peers.address(rank).host.kernel(), BTreeMap::new());
        for (rank, info) in (0..).zip(&survey.ranks).filter(|(_, info)| info.gpu.is_none()) {
            kernels.entry(kernel_of(rank)).or_insert_with(Vec::new).push(&info.cores);
        }
        for (kernel, cores) in kernels {
            let crowding = crowding(&cores);
            survey.fabric.crowding = survey.fabric.crowding.max(crowding);
            survey.is_crowded |= crowding > 1.0 && kernel == kernel_of(peers.rank());
        }
        survey.log_rings(peers.rank());
        Ok(survey)
    }

    /// What the ranks of `cluster` would find if every host were like this one, with a core for each
    /// rank. The ranks of a host take the `gpus` in turn, or work on host memory if there are none.
    pub fn preview(cluster: Cluster, settings: &Settings, gpus: Vec<GpuInfo>) -> Self {
        let gpus: Vec<_> = gpus.into_iter().map(Arc::new).collect();
        let info = |rank| {
            let turn = (cluster.position_of(rank) as usize).checked_rem(gpus.len());
            let (cores, locality) = Default::default();
            RankInfo { cores, locality, gpu: turn.map(|turn| gpus[turn].clone()) }
        };
        let ranks = (0..cluster.ranks()).map(info).collect();
        Self::new(cluster, ranks, settings)
    }

    pub(super) fn new(cluster: Cluster, ranks: Vec<RankInfo>, settings: &Settings) -> Self {
        let (detour, medium) = match settings.shared_memory_disabled {
            true => (Route::Network, Medium::Loopback),
            false => (Route::Host, Medium::SharedMemory),
        };
        let (fabric, machine) = (Fabric::new(medium), GENERIC.into());
        let mut survey =
            Self { cluster, fabric, ports: None, machine, is_crowded: false, detour, ranks };
        if let Some(first) = &survey.ranks[0].gpu {
            if (0..survey.cluster.ranks()).all(|rank| survey.gpu(rank).machine == first.machine) {
                survey.machine = first.machine.clone();
            }
            survey.cluster = survey.cluster.clone().wired(|host| survey.paths(host));
            let is_linked = survey.cluster.hosts().iter().all(|host| survey.avoids_pcie(host));
            survey.fabric = Fabric::new(if is_linked { Medium::NvLink } else { Medium::Pcie });
            let nvlinks = (0..survey.cluster.ranks()).map(|rank| survey.gpu(rank).nvlinks);
            // Ranks that share a GPU need none, and without NVML none is known.
            if let Some(fewest @ 1..) = nvlinks.min() {
                survey.fabric.nvlinks = fewest;
            }
        } else {
            let socket_of = |rank: u32| survey.ranks[rank as usize].locality.socket;
            survey.cluster = survey.cluster.without_rails().with_sockets(socket_of);
        }
        survey
    }

    /// The NUMA node that a rank is bound to, if its machine has several.
    pub fn node_of(&self, rank: u32) -> Option<u32> {
        self.ranks[rank as usize].locality.node
    }

    /// The route that a rank on a GPU tries first to each rank. Both ends must allow it.
    pub fn routes(&self, rank: u32) -> Vec<Route> {
        let host = self.cluster.host(self.cluster.host_of(rank));
        let (own, gpus) = (self.gpu(rank), self.gpu_count(host));
        let mut routes = vec![Route::Network; self.ranks.len()];
        for &peer in host.ranks() {
            let other = self.gpu(peer);
            let route = own.way_to(other, gpus).0.min(other.way_to(own, gpus).0);
            routes[peer as usize] = if route == Route::Host { self.detour } else { route };
        }
        routes
    }

    /// Adds the ports that the ranks use, which are known only once a net is open.
    pub fn add_network(&mut self, graph: &Arc<PortGraph>, net: &str) {
        let used: Vec<_> = graph.used_ports().collect();
        self.fabric.nics = used.iter().map(|ports| ports.len() as u32).min().unwrap_or(1);
        if let Some(megabits) = used.iter().flatten().map(|&port| graph.port(port).megabits).min() {
            self.fabric.nic_rate = f64::from(megabits) / 8.0;
        }
        self.fabric.network = if transport::is_tcp(net) { Medium::Tcp } else { Medium::Rdma };
        self.ports = Some(graph.clone());
    }

    pub(super) fn gpu(&self, rank: u32) -> &GpuInfo {
        self.ranks[rank as usize].gpu.as_ref().expect("ranks have agreed on their kind")
    }

    fn gpu_count(&self, host: &Host) -> usize {
        BTreeSet::from_iter(host.ranks().iter().map(|&rank| self.gpu(rank).driver.uuid)).len()
    }

    /// The path between each pair of a host's ranks.
    fn paths(&self, host: &Host) -> Vec<Vec<Path>> {
        let (gpus, count) = (host.ranks().iter().map(|&rank| self.gpu(rank)), self.gpu_count(host));
        let row = |from: &GpuInfo| {
            let mut row: Vec<_> = gpus.clone().map(|to| from.way_to(to, count).1).collect();
            // Ranks on one GPU are joined as well as any.
            let most = row.iter().map(|path| path.nvlinks).max().unwrap_or(0);
            let local = row.iter_mut().filter(|path| path.distance == Distance::Local);
            local.for_each(|path| path.nvlinks = most);
            row
        };
        gpus.clone().map(row).collect()
    }

    /// The NVLinks of each host. There are none for ranks on host memory.
    pub fn nvlinks(&self) -> Vec<NvLinks> {
        let of_host = |host: &Host| {
            let paths = self.paths(host);
            let switched = |(&rank, row): (&u32, &Vec<Path>)| {
                let most = row.iter().map(|path| path.nvlinks).max().unwrap_or(0);
                self.gpu(rank).switch_links.min(most)
            };
            let switched: Vec<_> = host.ranks().iter().zip(&paths).map(switched).collect();
            let direct = |(from, row): (usize, &Vec<Path>)| {
                let unswitched = |(to, path): (usize, &Path)| match from == to {
                    true => 0,
                    false => path.nvlinks.saturating_sub(switched[from].min(switched[to])),
                };
                row.iter().enumerate().map(unswitched).collect()
            };
            NvLinks { direct: paths.iter().enumerate().map(direct).collect(), switched }
        };
        self.cluster.hosts().iter().filter(|_| self.ranks[0].gpu.is_some()).map(of_host).collect()
    }

    /// Whether a ring can pass through all ranks of the host without crossing PCIe.
    fn avoids_pcie(&self, host: &Host) -> bool {
        let (ring, gpus) = (host.ring(0, 0), self.gpu_count(host));
        ring.iter().zip(ring.iter().cycle().skip(1)).all(|(&from, &to)| {
            let (route, path) = self.gpu(from).way_to(self.gpu(to), gpus);
            // Without NVML, peer access may well be over NVLink.
            let is_unknown = route == Route::Pcie && !self.gpu(from).is_in_nvml;
            from == to || route == Route::SameGpu || path.nvlinks > 0 || is_unknown
        })
    }

    /// Only the first rank of a host logs them.
    fn log_rings(&self, rank: u32) {
        let host = self.cluster.host(self.cluster.host_of(rank));
        if host.rank_at(0) == rank && host.ring_count() > 1 {
            let rings: Vec<_> = (0..host.ring_count()).map(|number| host.ring(number, 0)).collect();
            tracing::info!("rings follow the links through ranks {rings:?}");
        }
    }
}
