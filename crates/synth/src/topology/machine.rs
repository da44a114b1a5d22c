//! The topology of real GPUs.

use std::collections::HashMap;

use oxccl_plan::topology::{Gpu, Remote};

use super::{FAR, Switch, Topology, check_ranks};
use crate::bounds::common_divisor;
use crate::{Invalid, ensure};

impl Topology {
    /// Each GPU is a rank. Only NVLink counts if it joins them all. Otherwise the pairs that it
    /// does not join share each GPU's PCIe port, which counts as one NVLink.
    pub fn of_gpus(name: &str, gpus: &[Gpu]) -> Result<Self, Invalid> {
        let over_nvlink = build(name, gpus, false)?;
        match over_nvlink.distances_from(0).contains(&FAR) {
            true => build(name, gpus, true).map(Self::on_one_host),
            false => Ok(over_nvlink.on_one_host()),
        }
    }

    /// The GPUs of one NVLink domain, tray by tray.
    pub(super) fn of_trays(name: &str, trays: Vec<Vec<Gpu>>) -> Result<Self, Invalid> {
        if let [gpus] = &trays[..] {
            return Self::of_gpus(name, gpus);
        }
        // Trays repeat each other's bus ids, so each gets PCI domains of its own.
        let mut domains = HashMap::new();
        let mut all = Vec::new();
        for (tray, mut gpus) in trays.into_iter().enumerate() {
            for Gpu { bus_id, links, .. } in &mut gpus {
                let targets = links.iter_mut().filter_map(|link| match link {
                    Remote::Device(target) => Some(target),
                    Remote::Switch => None,
                });
                for address in targets.chain([bus_id]) {
                    let unused = domains.len() as u32;
                    address.domain = *domains.entry((tray, address.domain)).or_insert(unused);
                }
            }
            all.extend(gpus);
        }
        let topology = build(name, &all, false)?;
        ensure!(
            !topology.distances_from(0).contains(&FAR),
            "the file has several trays, and NVLink does not join all their GPUs"
        );
        Ok(topology)
    }
}

fn build(name: &str, gpus: &[Gpu], with_pcie: bool) -> Result<Topology, Invalid> {
    let ranks = gpus.len();
    // What follows goes through all pairs.
    check_ranks(ranks)?;
    let nvlinks = |from: usize, to: usize| gpus[from].path_to(&gpus[to]).nvlinks;
    let bandwidth = |from, to| nvlinks(from, to).max(with_pcie.into());
    let mut switches = Vec::new();
    for (rank, gpu) in gpus.iter().enumerate() {
        let is_switched = |&peer: &usize| {
            nvlinks(rank, peer) > 0 && gpu.links_to(Remote::Device(gpus[peer].bus_id)) == 0
        };
        let is_on_pcie = |&peer: &usize| with_pcie && peer != rank && nvlinks(rank, peer) == 0;
        let ports: [(_, Vec<_>, _); 2] = [
            ("NVSwitch", (0..ranks).filter(is_switched).collect(), gpu.switch_links()),
            ("PCIe", (0..ranks).filter(is_on_pcie).collect(), 1),
        ];
        for (kind, peers, bandwidth) in ports.into_iter().filter(|port| !port.1.is_empty()) {
            switches.extend(Switch::port(
                &format!("rank {rank} {kind}"),
                vec![rank],
                peers,
                bandwidth,
            ));
        }
    }
    // Bandwidths are reduced to lowest terms, so that few chunks fill the links.
    let all = super::pairs(ranks).map(|(from, to)| bandwidth(from, to));
    let unit = all
        .chain(switches.iter().map(|switch| switch.bandwidth))
        .map(u64::from)
        .fold(0, common_divisor)
        .max(1) as u32;
    switches.iter_mut().for_each(|switch| switch.bandwidth /= unit);
    Topology::new(name, ranks, |from, to| bandwidth(from, to) / unit, switches)
}
