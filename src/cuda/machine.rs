//! What kind of machine a set of GPUs and links makes.

use serde::{Deserialize, Serialize};

/// NVLinks between the GPUs of a DGX-1, as (GPU, GPU, links).
#[rustfmt::skip]
const DGX1: [(usize, usize, usize); 16] = [
    (0, 1, 2), (1, 3, 2), (3, 2, 2), (2, 6, 2), (6, 7, 2), (7, 5, 2), (5, 4, 2), (4, 0, 2),
    (0, 2, 1), (0, 3, 1), (1, 2, 1), (1, 5, 1), (3, 7, 1), (4, 6, 1), (4, 7, 1), (5, 6, 1),
];

/// A PCI address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BusId {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
}

impl BusId {
    /// From `domain:bus:device.function`, in hexadecimal.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split([':', '.']).map(|field| u32::from_str_radix(field, 16).ok());
        Some(Self { domain: fields.next()??, bus: fields.next()??, device: fields.next()?? })
    }
}

/// The far end of an NVLink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remote {
    Switch,
    Device(BusId),
}

#[derive(Clone, Debug)]
pub struct GpuFacts {
    pub name: String,
    pub bus_id: BusId,
    pub links: Vec<Remote>,
    /// The GPUs in whose memory it can store, by any path.
    pub peers: Vec<BusId>,
}

impl GpuFacts {
    fn links_to(&self, remote: Remote) -> usize {
        self.links.iter().filter(|&&link| link == remote).count()
    }
}

/// All GPUs of a host, not only those of one communicator.
#[derive(Debug)]
pub struct Machine {
    pub gpus: Vec<GpuFacts>,
}

impl Machine {
    /// The name that MSCCL's plan folders use for it.
    pub fn kind(&self) -> &'static str {
        let all = |model: &str| {
            let has_model = |gpu: &GpuFacts| gpu.name.split([' ', '-']).any(|word| word == model);
            !self.gpus.is_empty() && self.gpus.iter().all(has_model)
        };
        let eight = self.gpus.len() == 8;
        let switched = self.gpus.iter().all(|gpu| gpu.links_to(Remote::Switch) > 0);
        if eight && switched && all("H100") {
            "ndv5"
        } else if eight && switched && all("A100") {
            "ndv4"
        } else if all("A100") && (all("PCIe") || all("PCIE")) {
            "ncv4"
        } else if eight && all("V100") && self.extends_to_dgx1(&mut Vec::new()) {
            "ndv2"
        } else {
            "generic"
        }
    }

    pub fn can_store(&self, from: BusId, to: BusId) -> bool {
        self.gpus.iter().any(|gpu| gpu.bus_id == from && gpu.peers.contains(&to))
    }

    /// Whether two GPUs are joined by NVLink, directly or through switches.
    pub fn has_nvlink(&self, a: BusId, b: BusId) -> bool {
        let find = |bus_id| self.gpus.iter().find(|gpu| gpu.bus_id == bus_id);
        let Some((from, to)) = find(a).zip(find(b)) else { return false };
        from.links_to(Remote::Device(b)) > 0
            || (from.links_to(Remote::Switch) > 0 && to.links_to(Remote::Switch) > 0)
    }

    /// Whether the GPUs can be numbered as a DGX-1's, starting with those in `order`.
    fn extends_to_dgx1(&self, order: &mut Vec<usize>) -> bool {
        let place = order.len();
        let wanted = |other: usize| {
            let joins = |&&(a, b, _): &&_| (a, b) == (place, other) || (b, a) == (place, other);
            DGX1.iter().find(joins).map_or(0, |&(_, _, links)| links)
        };
        place == self.gpus.len()
            || self.gpus.iter().enumerate().any(|(index, gpu)| {
                let links = |other: usize| gpu.links_to(Remote::Device(self.gpus[other].bus_id));
                let differs = |(at, &other)| other == index || links(other) != wanted(at);
                if order.iter().enumerate().any(differs) {
                    return false;
                }
                order.push(index);
                let extends = self.extends_to_dgx1(order);
                order.pop();
                extends
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bus(number: usize) -> BusId {
        BusId { domain: 0, bus: number as u32, device: 0 }
    }

    fn machine(name: &str, count: usize, switch_links: usize) -> Machine {
        let links = vec![Remote::Switch; switch_links];
        let gpu = |at| GpuFacts {
            name: name.into(),
            bus_id: bus(at),
            links: links.clone(),
            peers: Vec::new(),
        };
        Machine { gpus: (0..count).map(gpu).collect() }
    }

    fn wired(name: &str, wires: impl IntoIterator<Item = (usize, usize, usize)>) -> Machine {
        let mut machine = machine(name, 8, 0);
        for (a, b, links) in wires {
            machine.gpus[a].links.extend(vec![Remote::Device(bus(b)); links]);
            machine.gpus[b].links.extend(vec![Remote::Device(bus(a)); links]);
        }
        machine
    }

    #[test]
    fn kinds_follow_model_count_and_links() {
        for (name, count, switch_links, kind) in [
            ("NVIDIA H100 80GB HBM3", 8, 18, "ndv5"),
            ("NVIDIA H100 80GB HBM3", 4, 18, "generic"),
            ("NVIDIA H100 PCIe", 8, 0, "generic"),
            ("NVIDIA A100-SXM4-80GB", 8, 12, "ndv4"),
            ("NVIDIA A100-SXM4-40GB", 16, 12, "generic"),
            ("NVIDIA A100 80GB PCIe", 4, 0, "ncv4"),
            ("NVIDIA A100-PCIE-40GB", 2, 0, "ncv4"),
            ("NVIDIA RTX A1000 PCIe", 4, 0, "generic"),
            ("Tesla V100-SXM3-32GB", 8, 6, "generic"),
            ("none", 0, 0, "generic"),
        ] {
            assert_eq!(machine(name, count, switch_links).kind(), kind, "{count} x {name}");
        }
    }

    #[test]
    fn a_dgx1_is_known_under_any_numbering() {
        let renumbered = DGX1.map(|(a, b, links)| ((a * 3 + 1) % 8, (b * 3 + 1) % 8, links));
        assert_eq!(wired("Tesla V100-SXM2-32GB", renumbered).kind(), "ndv2");
        // As many links at every GPU, but in other places.
        let ring = (0..8).flat_map(|a| [(a, (a + 1) % 8, 2), (a, (a + 2) % 8, 1)]);
        assert_eq!(wired("Tesla V100-SXM2-32GB", ring).kind(), "generic");
    }

    #[test]
    fn nvlink_is_direct_or_switched() {
        let dgx1 = wired("Tesla V100-SXM2-32GB", DGX1);
        assert!(dgx1.has_nvlink(bus(0), bus(4)));
        assert!(!dgx1.has_nvlink(bus(0), bus(7)));
        let switched = machine("NVIDIA H100 80GB HBM3", 8, 18);
        assert!(switched.has_nvlink(bus(0), bus(7)));
        assert!(!switched.has_nvlink(bus(0), bus(8)));
    }

    #[test]
    fn bus_ids_are_hexadecimal() {
        let expected = BusId { domain: 1, bus: 0xb1, device: 0x1f };
        assert_eq!(BusId::parse("0001:B1:1f.0"), Some(expected));
        assert_eq!(BusId::parse("b1"), None);
    }
}
