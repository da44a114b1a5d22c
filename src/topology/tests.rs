use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use oxccl_plan::cost::Medium;
use oxccl_plan::topology::{BusId, Cluster, Description, Distance, Gpu, Place, Remote};
use tempfile::TempDir;

use super::cores::Cores;
use super::survey::RankInfo;
use super::sysfs::Sysfs;
use super::*;
use crate::base::process::system;
use crate::base::settings::Settings;

/// A sysfs tree, laid out as the kernel's.
struct Tree(TempDir);

impl Tree {
    fn write(&self, file: &str, text: &str) {
        let file = self.0.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{text}\n")).unwrap();
    }

    fn link(&self, link: &str, target: &str) {
        let link = self.0.path().join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(self.0.path().join(target), link).unwrap();
    }

    /// Adds a device at the end of a path of buses from a root port down, and gives its folder.
    fn device(&self, numa_node: i32, buses: &[u32]) -> String {
        let path: Vec<_> = buses.iter().map(|&number| bus(number).to_string()).collect();
        let folder = format!("devices/pci0000:00/{}", path.join("/"));
        self.write(&format!("{folder}/numa_node"), &numa_node.to_string());
        self.link(&format!("bus/pci/devices/{}", path[path.len() - 1]), &folder);
        folder
    }

    fn rdma(&self, name: &str, folder: &str, state: &str) {
        self.link(&format!("class/infiniband/{name}/device"), folder);
        self.write(&format!("class/infiniband/{name}/ports/1/state"), state);
        self.write(&format!("class/infiniband/{name}/ports/1/rate"), "200 Gb/sec (4X HDR)");
    }

    fn ethernet(&self, name: &str, folder: &str, state: &str) {
        self.write(&format!("{folder}/virtio0/vendor"), "0x1af4");
        self.link(&format!("class/net/{name}/device"), &format!("{folder}/virtio0"));
        self.write(&format!("class/net/{name}/operstate"), state);
        self.write(&format!("class/net/{name}/speed"), "-1");
    }

    /// `nvml` has the GPUs that NVML shows, and `visible` those that the driver does.
    fn hardware(&self, file: &str, nvml: Vec<Gpu>, visible: Vec<Gpu>) -> Hardware {
        let file = Description::read(format!("<system>{file}</system>").as_bytes()).unwrap();
        Hardware::new(nvml, visible, &Sysfs::at(self.0.path()), file)
    }

    fn folder(&self, link: &str) -> Option<PathBuf> {
        Some(self.0.path().join(link))
    }
}

fn bus(bus: u32) -> BusId {
    BusId { domain: 0, bus, device: 0 }
}

fn gpus(buses: &[u32]) -> Vec<Gpu> {
    buses.iter().map(|&number| Gpu::new("GPU", bus(number))).collect()
}

/// GPUs 4 and 6 share a switch with two NICs, GPU 11 is a switch further down, GPU 21 hangs on the
/// same processor and GPU 31 on another.
fn server() -> Tree {
    let tree = Tree(TempDir::new().unwrap());
    for (node, buses) in [
        (0, &[1, 2, 3, 4][..]),
        (0, &[1, 2, 5, 6]),
        (0, &[1, 2, 8, 9, 10, 11]),
        (0, &[20, 21]),
        (1, &[30, 31]),
    ] {
        tree.device(node, buses);
    }
    tree.rdma("mlx5_1", &tree.device(0, &[1, 2, 12, 13]), "4: ACTIVE");
    tree.rdma("mlx5_0", &tree.device(0, &[1, 2, 14, 15]), "4: ACTIVE");
    tree.rdma("mlx5_2", &tree.device(1, &[32, 33]), "1: DOWN");
    tree.ethernet("eth0", &tree.device(1, &[34]), "up");
    tree
}

#[test]
fn each_gpu_is_paired_with_the_nearest_active_nic() {
    let machine = server().hardware("", gpus(&[31, 4, 6, 11, 21, 99]), vec![]).machine;
    let nics: Vec<_> = machine.nics.iter().map(|nic| (&*nic.name, nic.megabits)).collect();
    assert_eq!(nics, [("mlx5_1", Some(200_000)), ("mlx5_0", Some(200_000))]);
    let pairs = machine.gpus.iter().map(|gpu| machine.nic_of(gpu).unwrap());
    let pairs: Vec<_> = pairs.map(|(nic, distance)| format!("{nic} {distance}")).collect();
    assert_eq!(pairs, ["0 PIX", "1 PIX", "0 PXB", "1 PHB", "0 SYS", "1 SYS"]);
    assert_eq!(machine.gpus[2].place, Place { numa_node: Some(0), switches: vec![bus(2), bus(9)] });
}

#[test]
fn without_rdma_the_ethernet_devices_count() {
    let tree = Tree(TempDir::new().unwrap());
    tree.ethernet("eth0", &tree.device(-1, &[3]), "up");
    tree.ethernet("eth1", &tree.device(-1, &[4]), "down");
    tree.write("class/net/veth7/operstate", "up");
    tree.write("class/net/enP1/operstate", "up");
    tree.write("class/net/enP1/device/class_id", "on a hypervisor's own bus");
    let nics = tree.hardware("", vec![], vec![]).machine.nics;
    let facts: Vec<_> = nics.iter().map(|nic| (&*nic.name, nic.bus_id, nic.megabits)).collect();
    assert_eq!(facts, [("eth0", Some(bus(3)), None), ("enP1", None, None)]);
    assert_eq!(nics[0].place, Place::default());
}

#[test]
fn a_nets_own_nics_are_ranked_and_a_file_moves_them() {
    let tree = server();
    let nics =
        [None, tree.folder("class/net/eth0/device"), tree.folder("bus/pci/devices/0000:0d:00.0")];
    let nearest =
        |file, gpu| tree.hardware(file, gpus(&[4, 6, 31]), vec![]).nearest_nics(bus(gpu), &nics);
    assert_eq!(nearest("", 4), (vec![2], Distance::Switch));
    assert_eq!(nearest("", 31), (vec![1], Distance::HostBridge));
    let file = r#"<cpu numaid="3"><pci busid="ffff:ff:01.0">
        <pci busid="0000:04:00.0"/> <pci busid="0000:22:00.0"/>
    </pci></cpu>"#;
    assert_eq!(nearest(file, 4), (vec![1], Distance::Switch));
}

/// The survey of one host whose ranks are on these GPUs, which all have peer access.
fn survey(hardware: &Hardware, buses: &[u32], level: Option<Distance>) -> Survey {
    let info = |&number: &u32| DriverInfo {
        ordinal: 0,
        uuid: [number as u8; 16],
        bus_id: bus(number),
        resident_blocks: 1,
        has_virtual_memory: true,
        peers: buses.iter().filter(|&&other| other != number).map(|&other| bus(other)).collect(),
    };
    let settings = Settings { peer_access_level: level, ..Settings::default() };
    let gpus = buses.iter().map(|bus| GpuInfo::new(info(bus), hardware, &settings)).collect();
    Survey::preview(Cluster::one_host(buses.len() as u32), &settings, gpus)
}

#[test]
fn peer_access_over_pcie_stops_where_nccls_does() {
    use Route::{Host, Pcie, SameGpu};
    let (tree, all) = (server(), [4, 6, 11, 21, 31]);
    let known = tree.hardware("", gpus(&all), vec![]);
    assert_eq!(survey(&known, &all, None).routes(0), [SameGpu, Pcie, Pcie, Host, Host]);
    let further = survey(&known, &all, Some(Distance::HostBridge));
    assert_eq!(further.routes(0), [SameGpu, Pcie, Pcie, Pcie, Host]);

    // The exception counts the communicator's GPUs, and neither its ranks nor the host's GPUs.
    let across = if system::is_amd() { Pcie } else { Host };
    assert_eq!(survey(&known, &[4, 31, 4], None).routes(0), [SameGpu, across, SameGpu]);

    // Without NVML, these could be NVLinks.
    let unknown = tree.hardware("", vec![], gpus(&all));
    assert_eq!(survey(&unknown, &all, None).routes(0), [SameGpu, Pcie, Pcie, Pcie, Pcie]);
    assert_eq!(survey(&unknown, &all, None).fabric.local, Medium::NvLink);

    // Without sysfs they could be near. It differs from a tree with no switch or NUMA node.
    let flat = Tree(TempDir::new().unwrap());
    let routes =
        || survey(&flat.hardware("", gpus(&[4, 6, 11]), vec![]), &[4, 6, 11], None).routes(0);
    assert_eq!(routes(), [SameGpu, Pcie, Pcie]);
    [4, 6, 11].into_iter().for_each(|bus| _ = flat.device(-1, &[bus]));
    assert_eq!(routes(), [SameGpu, Host, Host]);
}

#[test]
fn selection_sees_nvlink_only_where_a_ring_keeps_off_pcie() {
    let bridged = [(4, 6), (6, 4), (21, 31), (31, 21)].map(|(own, other)| Gpu {
        links: vec![Remote::Device(bus(other)); 4],
        ..Gpu::new("GPU", bus(own))
    });
    let hardware = server().hardware("", [&bridged[..], &gpus(&[11])].concat(), vec![]);
    let medium = |buses: &[u32]| survey(&hardware, buses, None).fabric.local;
    assert_eq!([&[4, 6][..], &[4, 6, 4, 6], &[11, 11], &[11]].map(medium), [Medium::NvLink; 4]);
    assert_eq!([&[4, 6, 21, 31][..], &[4, 21], &[4, 6, 11]].map(medium), [Medium::Pcie; 3]);
}

/// Two sockets of two nodes, each with two cores and their second threads. Node 4 has only memory.
fn two_sockets() -> Tree {
    let tree = Tree(TempDir::new().unwrap());
    let list = |first: u32, count| {
        format!("{first}-{},{}-{}", first + count - 1, first + 8, first + count + 7)
    };
    tree.write("devices/system/node/online", "0-4");
    tree.write("devices/system/node/node4/cpulist", "");
    for core in 0..16 {
        let (node, socket) = (core % 8 / 2, core % 8 / 4);
        tree.write(&format!("devices/system/node/node{node}/cpulist"), &list(2 * node, 2));
        let folder = format!("devices/system/cpu/cpu{core}/topology");
        tree.write(&format!("{folder}/physical_package_id"), &socket.to_string());
        tree.write(&format!("{folder}/core_siblings_list"), &list(4 * socket, 4));
    }
    tree
}

#[test]
fn ranks_have_a_node_and_a_socket_as_far_as_they_are_bound() {
    let found = |tree: &Tree, lists: &str| {
        let info =
            |list| RankInfo::new(Cores::parse(list).unwrap(), &Sysfs::at(tree.0.path()), None);
        let ranks: Vec<_> = lists.split(' ').map(info).collect();
        let count = ranks.len() as u32;
        let survey = Survey::new(Cluster::one_host(count), ranks, &Settings::default());
        let sockets = survey.cluster.by_socket().map_or(&[][..], Cluster::hosts).iter();
        let sockets: Vec<_> = sockets.map(|socket| socket.ranks()).collect();
        let node = |rank| survey.node_of(rank).map_or("-".into(), |node| node.to_string());
        format!("{} {sockets:?}", String::from_iter((0..count).map(node)))
    };
    let tree = two_sockets();
    for (lists, expected) in [
        ("0-1,8-9 2-3 4 15", "0123 [[0, 1], [2, 3]]"),
        ("0 4 2 6", "0213 [[0, 2], [1, 3]]"),
        ("0-3 0-3 4-7", "--- [[0, 1], [2]]"),
        // With one socket, or one rank on each, there is no level between the ranks and their host.
        ("0 1 2", "001 []"),
        ("0 4", "02 []"),
        ("0 2 4 3-4", "012- []"),
    ] {
        assert_eq!(found(&tree, lists), expected, "{lists}");
    }
    tree.write("devices/system/node/online", "0");
    tree.write("devices/system/cpu/cpu4/topology/physical_package_id", "-1");
    assert_eq!(found(&tree, "0 1 4"), "--- []");
    assert_eq!(found(&Tree(TempDir::new().unwrap()), "0 1 4"), "--- []");
}
