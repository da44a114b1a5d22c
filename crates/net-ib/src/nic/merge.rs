//! Which ports form which NICs, and in what order.

use std::fmt;
use std::path::PathBuf;

use super::PortList;
use crate::error::{Result, fail};

pub const MAX_RAILS: usize = 4;

/// What never changes about a port.
#[derive(Clone, Debug)]
pub struct Facts {
    pub device: String,
    pub number: u8,
    pub pci_path: Option<PathBuf>,
    pub card_guid: u64,
    pub is_infiniband: bool,
    pub megabits_per_second: u32,
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}

impl Facts {
    /// `0000:3b:00.1`
    fn pci_address(&self) -> Option<&str> {
        self.pci_path.as_ref()?.file_name()?.to_str()
    }

    fn is_on_card_of(&self, other: &Self) -> bool {
        let slots = [self, other].map(|port| Some(port.pci_address()?.rsplit_once('.')?.0));
        let is_alike =
            self.card_guid == other.card_guid && self.is_infiniband == other.is_infiniband;
        is_alike && slots[0].is_some() && slots[0] == slots[1]
    }
}

pub struct Policy<'a> {
    /// Otherwise only the fabric with more bandwidth is used: the other is there for storage or
    /// management, and a link cannot join the two.
    pub keeps_both_fabrics: bool,
    pub merges_cards: bool,
    pub forced: &'a [PortList],
}

/// The positions in `ports` of each NIC's rails. They go by PCI address, so that like hosts number
/// their NICs alike.
pub fn groups(ports: &[Facts], policy: &Policy) -> Result<Vec<Vec<usize>>> {
    let bandwidth = |is_infiniband| -> u64 {
        let on_fabric = ports.iter().filter(|port| port.is_infiniband == is_infiniband);
        on_fabric.map(|port| u64::from(port.megabits_per_second)).sum()
    };
    let infiniband_leads = bandwidth(true) >= bandwidth(false);
    let mut order: Vec<usize> = (0..ports.len())
        .filter(|&port| policy.keeps_both_fabrics || ports[port].is_infiniband == infiniband_leads)
        .collect();
    order.sort_by_key(|&port| {
        let port = &ports[port];
        (port.pci_path.is_none(), port.pci_address(), &port.device, port.number)
    });

    let forced =
        |port: &Facts| policy.forced.iter().position(|list| list.allows(&port.device, port.number));
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for position in order {
        let port = &ports[position];
        let takes_it = |group: &&mut Vec<usize>| match (forced(&ports[group[0]]), forced(port)) {
            (None, None) => {
                policy.merges_cards
                    && group.len() < MAX_RAILS
                    && port.is_on_card_of(&ports[group[0]])
            }
            (theirs, ours) => theirs == ours,
        };
        match groups.iter_mut().find(takes_it) {
            Some(group) if group.len() == MAX_RAILS => {
                fail!(INVALID_USAGE, "NCCL_NET_FORCE_MERGE joins more than {MAX_RAILS} ports");
            }
            Some(group) if ports[group[0]].is_infiniband != port.is_infiniband => {
                let first = &ports[group[0]];
                fail!(
                    INVALID_USAGE,
                    "NCCL_NET_FORCE_MERGE joins InfiniBand and RoCE: {first} and {port}"
                );
            }
            Some(group) => group.push(position),
            None => groups.push(vec![position]),
        }
    }
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Policy = Policy { keeps_both_fabrics: false, merges_cards: true, forced: &[] };

    fn port(device: &str, pci_address: &str, card_guid: u64, is_infiniband: bool) -> Facts {
        let pci_path = (!pci_address.is_empty()).then(|| format!("/sys/pci/{pci_address}").into());
        let megabits_per_second = 100_000;
        Facts {
            device: device.into(),
            number: 1,
            pci_path,
            card_guid,
            is_infiniband,
            megabits_per_second,
        }
    }

    fn host() -> Vec<Facts> {
        vec![
            port("soft", "", 0, false),
            port("b1", "0000:86:00.1", 2, true),
            port("a", "0000:3b:00.0", 1, true),
            port("b0", "0000:86:00.0", 2, true),
            port("storage", "0000:3b:00.1", 1, false),
        ]
    }

    fn nics(ports: &[Facts], policy: Policy) -> String {
        let name = |group: &Vec<usize>| {
            group.iter().map(|&port| ports[port].device.as_str()).collect::<Vec<_>>().join("+")
        };
        let groups = groups(ports, &policy);
        groups.map_or_else(
            |error| error.message,
            |groups| groups.iter().map(name).collect::<Vec<_>>().join(" "),
        )
    }

    #[test]
    fn a_cards_ports_merge_and_nics_go_by_pci_address() {
        assert_eq!(nics(&host(), USUAL), "a b0+b1");
        assert_eq!(nics(&host(), Policy { merges_cards: false, ..USUAL }), "a b0 b1");
        assert_eq!(
            nics(&host(), Policy { keeps_both_fabrics: true, ..USUAL }),
            "a storage b0+b1 soft"
        );
        assert_eq!(nics(&[port("x", "", 0, false), port("y", "", 0, false)], USUAL), "x y");
    }

    #[test]
    fn the_fabric_with_more_bandwidth_is_used() {
        let mut ports = host();
        ports[4].megabits_per_second = 400_000;
        assert_eq!(nics(&ports, USUAL), "storage soft");
    }

    #[test]
    fn forced_merges_come_first_and_are_checked() {
        let forced = |ports: &[Facts], text| {
            let forced = &PortList::groups(text).unwrap();
            nics(ports, Policy { keeps_both_fabrics: true, forced, ..USUAL })
        };
        assert_eq!(forced(&host(), "a,b1; soft,storage"), "a+b1 storage+soft b0");
        assert!(forced(&host(), "a,storage").ends_with("RoCE: a port 1 and storage port 1"));
        assert!(forced(&vec![port("a", "", 0, true); 5], "a").contains("more than 4"));
    }
}
