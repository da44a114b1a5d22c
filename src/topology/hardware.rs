//! This host's GPUs and NICs, from the driver, sysfs and a topology file.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use oxccl_plan::text;
use oxccl_plan::topology::{BusId, Description, Distance, FabricFile, Gpu, Machine, Place};

use super::sysfs::{self, Sysfs};
use crate::base::error::{Code, Error, Result};
use crate::base::log;
use crate::base::settings::Settings;

/// Where NVIDIA's topology daemon writes the file for a virtual machine.
const USUAL_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";
const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct Hardware {
    /// This host or, if it has no GPU, the machine that the topology file describes.
    pub machine: Machine,
    /// The GPUs as NVML shows them, which no file changes.
    pub(super) nvml: Machine,
    /// The GPUs whose place neither sysfs nor the file gives.
    pub(super) unplaced: Vec<BusId>,
    /// The description is empty if there is no file.
    file: Description,
}

impl Hardware {
    /// `nvml` has the GPUs that NVML shows, with their NVLinks. `visible` has the driver's, which
    /// count only if there are none.
    pub fn detect(nvml: Vec<Gpu>, visible: Vec<Gpu>, settings: &Settings) -> Result<Self> {
        Ok(Self::new(nvml, visible, &Sysfs::at("/sys"), topology_file(settings)?))
    }

    pub(super) fn new(
        nvml: Vec<Gpu>,
        visible: Vec<Gpu>,
        sysfs: &Sysfs,
        trays: Vec<Description>,
    ) -> Self {
        let mut gpus = if nvml.is_empty() { visible } else { nvml.clone() };
        let file = Description::closest(trays, &gpus);
        gpus.sort_by_key(|gpu| gpu.bus_id);
        gpus.iter_mut().for_each(|gpu| gpu.place = sysfs.place_of(gpu.bus_id).unwrap_or_default());
        let mut machine = Machine { gpus, nics: sysfs.nics() };
        file.apply(&mut machine);
        if machine.gpus.is_empty() && !file.machine.gpus.is_empty() {
            machine = file.machine.clone();
        }
        let blank = machine.gpus.iter().filter(|gpu| gpu.place == Place::default());
        let unplaced =
            blank.map(|gpu| gpu.bus_id).filter(|&gpu| sysfs.place_of(gpu).is_none()).collect();
        Self { machine, nvml: Machine { gpus: nvml, nics: Vec::new() }, unplaced, file }
    }

    /// Which of the NICs with these folders in sysfs are nearest to a GPU, and how near. GPUs that
    /// have the same ones get them in rotation, so that their first ones differ.
    pub fn nearest_nics(&self, gpu: BusId, nics: &[Option<PathBuf>]) -> (Vec<usize>, Distance) {
        let place = |folder: &Option<PathBuf>| {
            let (bus_id, seen) = sysfs::locate(folder.as_ref()?)?;
            Some(self.file.correct(bus_id, seen))
        };
        let unlisted = Gpu::new("GPU", gpu);
        let gpu = self.machine.gpu(gpu).unwrap_or(&unlisted);
        self.machine.nearest(gpu, &Vec::from_iter(nics.iter().map(place)))
    }
}

pub enum Loaded {
    /// Those of a topology file. There is at least one.
    Trays(Vec<Machine>),
    Fabric(FabricFile),
}

pub fn load(path: &Path) -> Result<Loaded> {
    let bytes = contents(path).map_err(|cause| refusal(path, cause))?;
    let is_json = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json"));
    if is_json || text::decode(&bytes).is_ok_and(|text| text.trim_start().starts_with('{')) {
        return FabricFile::read(&bytes).map(Loaded::Fabric).map_err(|cause| refusal(path, cause));
    }
    Ok(Loaded::Trays(parse(path, &bytes)?.into_iter().map(|tray| tray.machine).collect()))
}

fn topology_file(settings: &Settings) -> Result<Vec<Description>> {
    let path = settings.topology_file.as_deref().unwrap_or(Path::new(USUAL_FILE));
    // A missing file is no error in NCCL either, since containers inherit the variable from hosts.
    let bytes = contents(path).unwrap_or_else(|cause| {
        if settings.topology_file.is_some() || cause.kind() != ErrorKind::NotFound {
            let source = settings.topology_file.as_ref().map_or("", |_| "NCCL_TOPO_FILE: ");
            let warning = format!("ignoring {source}{}: {cause}", path.display());
            log::scoped(|| log::warn_once(warning));
        }
        Vec::new()
    });
    let is_blank = text::decode(&bytes).is_ok_and(|text| text.trim().is_empty());
    if is_blank { Ok(Vec::new()) } else { parse(path, &bytes) }
}

/// Reads up to one byte past the limit.
fn contents(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn parse(path: &Path, bytes: &[u8]) -> Result<Vec<Description>> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return Err(refusal(path, format!("it is larger than the limit of {limit} MiB")));
    }
    Description::read(bytes).map_err(|fault| refusal(path, fault))
}

fn refusal(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(Code::InvalidUsage, format!("topology file {}: {cause}", path.display()))
}
