//! What a rank tells the others of its GPU, and the route between two GPUs that follows from it.

use oxccl_plan::topology::{BusId, Distance, Gpu, Path};
use serde::{Deserialize, Serialize};

use super::hardware::Hardware;
use crate::base::process::system;
use crate::base::settings::Settings;

/// This is NCCL's default, since most processors forward stores between GPUs slowly.
const DEFAULT_PEER_LEVEL: Distance = Distance::Switches;
const UNKNOWN_PATH: Path = Path { nvlinks: 0, distance: Distance::System };

/// How the links between two ranks run, in order from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    /// Through each rank's proxy thread and a net.
    Network,
    /// Through host memory that both GPUs map.
    Host,
    /// Into the receiver's GPU, by a path that may split a line of 128 bytes.
    Pcie,
    NvLink,
    SameGpu,
}

impl Route {
    pub fn keeps_lines_whole(self) -> bool {
        matches!(self, Self::NvLink | Self::SameGpu)
    }
}

/// What only the CUDA driver knows of a GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DriverInfo {
    /// The GPU's number in its rank's process.
    pub ordinal: i32,
    pub uuid: [u8; 16],
    pub bus_id: BusId,
    /// How many blocks of the largest size it holds at once.
    pub resident_blocks: u32,
    /// Whether its memory can be made and shared by cuMem.
    pub has_virtual_memory: bool,
    /// The other GPUs in whose memory it can store.
    pub peers: Vec<BusId>,
}

/// A rank cannot know yet which GPUs the others have, so it describes its way to all of its host.
#[derive(Serialize, Deserialize)]
pub struct GpuInfo {
    pub driver: DriverInfo,
    /// The host's machine type.
    pub machine: String,
    /// The path to each GPU, which a topology file may have changed, and whether NVML shows an NVLink.
    paths: Vec<(BusId, Path, bool)>,
    pub nvlinks: u32,
    /// Those of them that lead to switches, and so serve all its peers.
    pub switch_links: u32,
    pub is_in_nvml: bool,
    is_placed: bool,
    is_amd_host: bool,
    peer_access_disabled: bool,
    peer_access_level: Option<Distance>,
}

impl GpuInfo {
    pub fn new(driver: DriverInfo, hardware: &Hardware, settings: &Settings) -> Self {
        let (machine, own) = (&hardware.machine, driver.bus_id);
        let path = |to: &Gpu| {
            let path = machine.gpu(own).map_or(UNKNOWN_PATH, |from| from.path_to(to));
            (to.bus_id, path, hardware.nvml.has_nvlink(own, to.bus_id))
        };
        Self {
            machine: machine.kind().into(),
            paths: machine.gpus.iter().map(path).collect(),
            nvlinks: machine.gpu(own).map_or(0, |gpu| gpu.links.len() as u32),
            switch_links: machine.gpu(own).map_or(0, Gpu::switch_links),
            is_in_nvml: hardware.nvml.gpu(own).is_some(),
            is_placed: !hardware.unplaced.contains(&own),
            is_amd_host: system::is_amd(),
            peer_access_disabled: settings.peer_access_disabled,
            peer_access_level: settings.peer_access_level,
            driver,
        }
    }

    /// The best route that this rank allows to a GPU of its host, and the path that algorithms
    /// should count on. The communicator has `gpus` GPUs on that host.
    pub fn way_to(&self, other: &Self, gpus: usize) -> (Route, Path) {
        let (ours, theirs) = (&self.driver, &other.driver);
        let found = self.paths.iter().find(|path| path.0 == theirs.bus_id);
        let (path, is_nvlink) = found.map_or((UNKNOWN_PATH, false), |to| (to.1, to.2));
        // A path that is not known may be short, or an NVLink. The exception for AMD is NCCL's.
        let is_known = [self, other].iter().all(|end| end.is_in_nvml && end.is_placed);
        let is_unlimited = !is_known || self.is_amd_host && gpus <= 2;
        let usual_level = if is_unlimited { Distance::System } else { DEFAULT_PEER_LEVEL };
        let route = if self.peer_access_disabled {
            Route::Host
        } else if ours.uuid == theirs.uuid {
            Route::SameGpu
        } else if !ours.peers.contains(&theirs.bus_id) {
            Route::Host
        } else if path.nvlinks > 0 {
            // LL128 gives wrong results over PCIe, so a file's word is not enough.
            if is_nvlink { Route::NvLink } else { Route::Pcie }
        } else if path.distance <= self.peer_access_level.unwrap_or(usual_level) {
            Route::Pcie
        } else {
            Route::Host
        };
        (route, if route == Route::Host { Path { nvlinks: 0, ..path } } else { path })
    }
}
