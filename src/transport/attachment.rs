//! Where a NIC leads, as far as this host can tell without sending anything.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use oxccl_plan::topology::Attachment;
use oxccl_socket::LocalAddress;

/// A RoCE port's table is long, but the kernel fills it from the start.
const GIDS_READ: u32 = 16;

pub fn of_address(address: IpAddr, all: &[LocalAddress]) -> Attachment {
    match all.iter().find(|local| local.address == address) {
        Some(&LocalAddress { prefix_bits, is_routed, .. }) => {
            Attachment::Subnet { address, prefix_bits, is_routed }
        }
        None => Attachment::Unknown,
    }
}

/// A plugin names a NIC after its verbs device, or joins the names of several with `+`.
pub fn of_verbs_device(name: &str, all: &[LocalAddress]) -> Attachment {
    let devices = name.split('+').map(|device| Path::new("/sys/class/infiniband").join(device));
    let ports = devices.flat_map(|device| fs::read_dir(device.join("ports")).into_iter().flatten());
    let mut addresses = BTreeSet::new();
    for port in ports.flatten().map(|port| port.path()) {
        let text = |file: &str| fs::read_to_string(port.join(file)).unwrap_or_default();
        if text("link_layer").trim() == "InfiniBand" {
            return Attachment::InfiniBand;
        }
        let gids = (0..GIDS_READ).filter_map(|it| text(&format!("gids/{it}")).trim().parse().ok());
        let gids = gids.filter(|it: &Ipv6Addr| !it.is_unspecified() && !it.is_unicast_link_local());
        addresses.extend(gids.map(|gid| gid.to_canonical()));
    }
    // IPv4 sorts first, and plugins prefer it. Among several addresses, which one a link takes is open.
    let is_ipv4 = addresses.first().is_some_and(IpAddr::is_ipv4);
    addresses.retain(|address| address.is_ipv4() == is_ipv4);
    match addresses.pop_first() {
        Some(address) if addresses.is_empty() => of_address(address, all),
        _ => Attachment::Unknown,
    }
}
