//! The machine types that plans are written for, and how a machine's GPUs map onto theirs.

use super::{BusId, Gpu, Machine, Nic, Pattern, Place, Remote};

const GPUS: u32 = 8;

fn dgx1_links(a: u32, b: u32) -> u32 {
    Pattern::Dgx1.bandwidth(GPUS as usize, a as usize, b as usize)
}

impl Machine {
    pub const REFERENCES: [&str; 3] = ["ndv2", "ndv4", "ndv5"];

    /// One of [`Self::REFERENCES`], with made-up bus ids.
    pub fn reference(kind: &str) -> Option<Self> {
        let (model, switch_links, gpus_per_switch, gpus_per_node, nics, gigabits) = match kind {
            "ndv2" => ("V100", 0, 2, 4, 1, 100),
            "ndv4" => ("A100", 12, 2, 2, GPUS, 200),
            "ndv5" => ("H100", 18, 1, 4, GPUS, 400),
            _ => return None,
        };
        let address = |bus| BusId { domain: 0, bus, device: 0 };
        let gpu_address = |number: u32| address(0x11 + 0x10 * number);
        let place = |number: u32| Place {
            numa_node: Some(number / gpus_per_node),
            switches: vec![address(0x10 + 0x10 * (number - number % gpus_per_switch))],
        };
        let gpu = |number| {
            let others = (0..GPUS).filter(|&other| other != number);
            let direct = |other| {
                let links = if switch_links == 0 { dgx1_links(number, other) } else { 0 };
                vec![Remote::Device(gpu_address(other)); links as usize]
            };
            let links = others.flat_map(direct).chain(vec![Remote::Switch; switch_links]).collect();
            Gpu { place: place(number), links, ..Gpu::new(model, gpu_address(number)) }
        };
        let nic = |number: u32| Nic {
            name: format!("mlx5_{number}"),
            bus_id: Some(address(0x12 + 0x10 * number)),
            place: place(number),
            megabits: Some(1000 * gigabits),
        };
        Some(Self { gpus: (0..GPUS).map(gpu).collect(), nics: (0..nics).map(nic).collect() })
    }

    /// The name that MSCCL's plan folders use for it.
    pub fn kind(&self) -> &'static str {
        let all = |model: &str| {
            let has_model = |gpu: &Gpu| gpu.name.split([' ', '-']).any(|word| word == model);
            !self.gpus.is_empty() && self.gpus.iter().all(has_model)
        };
        let eight = self.gpus.len() == GPUS as usize;
        let switched = self.gpus.iter().all(|gpu| gpu.switch_links() > 0);
        if eight && switched && all("H100") {
            "ndv5"
        } else if eight && switched && all("A100") {
            "ndv4"
        } else if all("A100") && (all("PCIe") || all("PCIE")) {
            "ncv4"
        } else if all("V100") && !self.numberings_as_dgx1().is_empty() {
            "ndv2"
        } else {
            "generic"
        }
    }

    /// The GPUs in the order of the reference machine, from the one nearest a NIC. Where the links
    /// leave the order free, GPUs follow that of their NICs.
    ///
    /// Several orders, if nothing that is known tells them apart.
    pub fn orders(&self) -> Vec<Vec<usize>> {
        let nic = |gpu: usize| self.nic_of(&self.gpus[gpu]);
        let mut orders = self.numberings_as_dgx1();
        if orders.is_empty() {
            let mut order: Vec<_> = (0..self.gpus.len()).collect();
            order.sort_by_key(|&gpu| nic(gpu));
            return vec![order];
        }
        let distance = |order: &Vec<usize>| nic(order[0]).map(|(_, distance)| distance);
        let least = orders.iter().map(distance).min().flatten();
        orders.retain(|order| distance(order) == least);
        // Two GPUs under the NIC's switch may swap places, and nothing is left to choose.
        if least.is_some_and(|least| least < super::Distance::HostBridge) {
            orders.truncate(1);
        }
        orders
    }

    /// Every order of the GPUs in which their links are those of a DGX-1.
    fn numberings_as_dgx1(&self) -> Vec<Vec<usize>> {
        if self.gpus.len() != GPUS as usize {
            return Vec::new();
        }
        let links = self.nvlinks();
        (0..GPUS).fold(vec![Vec::new()], |starts, place| {
            let extend = |start: Vec<usize>| {
                let fits = |&gpu: &usize| {
                    let agrees = |(at, &other): (u32, &usize)| {
                        other != gpu && links[gpu][other] == dgx1_links(place, at)
                    };
                    (0..).zip(&start).all(agrees)
                };
                let longer = (0..links.len()).filter(fits).map(|gpu| [&start[..], &[gpu]].concat());
                longer.collect::<Vec<_>>()
            };
            starts.into_iter().flat_map(extend).collect()
        })
    }
}
