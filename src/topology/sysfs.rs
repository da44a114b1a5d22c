//! The PCIe tree, NUMA nodes and NICs, as Linux shows them.

use std::fs;
use std::path::{Path, PathBuf};

use oxccl_plan::topology::{BusId, Nic, Place};

pub struct Sysfs(PathBuf);

impl Sysfs {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self(root.into())
    }

    /// The NUMA nodes, as the kernel lists them.
    pub fn nodes(&self) -> String {
        text(&self.0.join("devices/system/node/online"))
    }

    /// The number of a core's socket, and the list of all cores there.
    pub fn socket_of(&self, core: usize) -> Option<(u32, String)> {
        let folder = self.0.join(format!("devices/system/cpu/cpu{core}/topology"));
        let number = text(&folder.join("physical_package_id")).parse().ok()?;
        Some((number, text(&folder.join("core_siblings_list"))))
    }

    /// The cores of a NUMA node, as the kernel lists them.
    pub fn cores_of(&self, node: u32) -> String {
        text(&self.0.join(format!("devices/system/node/node{node}/cpulist")))
    }

    /// Gives `None` if the device is not there, as in a sandbox.
    pub fn place_of(&self, device: BusId) -> Option<Place> {
        Some(locate(&self.0.join("bus/pci/devices").join(device.to_string()))?.1)
    }

    /// The RDMA devices with an active port or, failing those, the Ethernet devices that are up.
    pub fn nics(&self) -> Vec<Nic> {
        let rdma = self.of_class("infiniband", |folder| {
            let is_active = |port: &PathBuf| text(&port.join("state")).ends_with(": ACTIVE");
            let port = children(&folder.join("ports")).into_iter().find(is_active)?;
            // As in "200 Gb/sec (4X HDR)".
            let gigabits = text(&port.join("rate")).split(' ').next()?.parse::<f64>();
            Some(gigabits.ok().map(|gigabits| (gigabits * 1000.0) as u32))
        });
        if !rdma.is_empty() {
            return rdma;
        }
        self.of_class("net", |folder| {
            // Bridges and the ends of a veth pair have no device, and carry no traffic of their own.
            let is_up = text(&folder.join("operstate")) == "up" && folder.join("device").exists();
            is_up.then(|| text(&folder.join("speed")).parse().ok())
        })
    }

    /// `speed` gives nothing for a device that is out of use, and otherwise its speed, if known.
    fn of_class(&self, class: &str, speed: impl Fn(&Path) -> Option<Option<u32>>) -> Vec<Nic> {
        let nic = |folder: PathBuf| {
            let (bus_id, place) = locate(&folder.join("device")).unzip();
            let name = folder.file_name()?.to_string_lossy().into_owned();
            Some(Nic { name, bus_id, place: place.unwrap_or_default(), megabits: speed(&folder)? })
        };
        let folders = children(&self.0.join("class").join(class));
        let mut nics: Vec<_> = folders.into_iter().filter_map(nic).collect();
        nics.sort_by_key(Nic::order);
        nics
    }
}

/// The PCI device that a folder is, or is inside.
pub fn locate(folder: &Path) -> Option<(BusId, Place)> {
    let folder = folder.canonicalize().ok()?;
    let address = |path: &Path| BusId::parse(path.file_name()?.to_str()?);
    let device = folder.ancestors().find(|path| address(path).is_some())?;
    // Above a device come pairs of a switch's ports, downstream and upstream, and last a root port.
    let ports: Vec<_> = device.ancestors().skip(1).map_while(address).collect();
    let switches = ports.chunks_exact(2).rev().map(|pair| pair[1]).collect();
    let numa_node = text(&device.join("numa_node")).parse().ok();
    Some((address(device)?, Place { numa_node, switches }))
}

/// A file that cannot be read counts as empty. The speed of a link that is down is one.
fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// The entries of a folder, sorted by name.
fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
