//! The topology of a fabric file.

use std::collections::BTreeSet;

use oxccl_plan::topology::{FabricFile, FabricLink, HostLayout, PortGraph, Reach};

use super::{MAX_BANDWIDTH, Switch, Topology, check_ranks};
use crate::Invalid;

/// Speeds become whole bandwidths, which are within so many percent of them if the slowest can be
/// cut into at most so many parts.
const TOLERANCE: u64 = 3;
const MAX_PARTS: u32 = 16;
/// A host's memory is taken to be this many times faster than all its ports, so that it sets no bound.
const MEMORY_OVER_PORTS: u32 = 4;

impl Topology {
    /// Ranks are numbered host by host. Ports that the library would spare are left out.
    pub(super) fn of_fabric(name: &str, file: &FabricFile) -> Result<Self, Invalid> {
        check_ranks(file.hosts.iter().map(|host| host.ranks as usize).sum())?;
        let graph = file.graph();
        let (cluster, hosts) = (graph.cluster(), graph.cluster().hosts());
        let pairs_between = |from: usize, to: usize| {
            let [from, to] = [from, to].map(|host| hosts[host].rank_at(0));
            let is_direct = from != to && graph.reach(from, to) == Reach::Direct;
            if is_direct { graph.pairs(from, to) } else { Vec::new() }
        };
        let row = |from| Vec::from_iter((0..hosts.len()).map(|to| pairs_between(from, to)));
        let pairs: Vec<_> = (0..hosts.len()).map(row).collect();
        let unit = unit(&pairs.iter().flatten().flatten().map(|pair| pair.1).collect());
        let scale =
            |megabits: u64| ((megabits + unit / 2) / unit).clamp(1, MAX_BANDWIDTH.into()) as u32;
        let between = |from: usize, to: usize| match &pairs[from][to][..] {
            [] => 0,
            pairs => scale(pairs.iter().map(|pair| u64::from(pair.1)).sum()),
        };
        let ranks = |host: usize| hosts[host].ranks().iter().map(|&rank| rank as usize);

        let mut switches = Vec::<Switch>::new();
        for (own, host) in file.hosts.iter().enumerate() {
            for (way, sends) in [("out", true), ("in", false)] {
                let ports_for = |peer: usize| match sends {
                    true => pairs[own][peer].iter().map(|pair| pair.0.from).collect(),
                    false => pairs[peer][own].iter().map(|pair| pair.0.to).collect(),
                };
                for (ports, peers) in shared_ports((0..hosts.len()).map(ports_for).collect()) {
                    let (near, far) =
                        (ranks(own).collect(), peers.into_iter().flat_map(ranks).collect());
                    let (from, to) = if sends { (near, far) } else { (far, near) };
                    let (name, megabits) = describe(&graph, &ports);
                    let name = format!("{} {name} {way}", host.name);
                    switches.push(Switch { name, from, to, bandwidth: scale(megabits) });
                }
            }
        }
        for FabricLink { from, to, .. } in &file.links {
            let number = |name: &String| file.hosts.iter().position(|host| host.name == *name);
            let [a, b] = [&from.0, &to.0].map(|it| number(it).expect("a link's hosts are listed"));
            let (name, bandwidth) = (format!("{} to {}", from.0, to.0), between(a, b));
            switches.push(Switch {
                name,
                from: ranks(a).collect(),
                to: ranks(b).collect(),
                bandwidth,
            });
        }
        // A limit on one link is that link's own.
        switches.retain(|it| it.bandwidth > 0 && it.from.len() * it.to.len() > 1);

        let all_ports = graph.used_ports().map(|ports| describe(&graph, &ports).1).max();
        let memory = scale(all_ports.unwrap_or(0) * u64::from(MEMORY_OVER_PORTS));
        let bandwidth =
            |from: usize, to: usize| match [from, to].map(|it| cluster.host_of(it as u32)) {
                [from, to] if from == to => memory,
                [from, to] => between(from as usize, to as usize),
            };
        let sizes = hosts.iter().map(|host| host.size()).collect();
        Ok(Self {
            hosts: Some(HostLayout { sizes, whole_hosts: true }),
            megabits: (hosts.len() > 1).then_some(unit as u32),
            ..Self::new(name, cluster.ranks() as usize, bandwidth, switches)?
        })
    }
}

/// Takes the ports that lead to each host. Gives each such set, and all of them together, with the
/// hosts that no other port leads to.
fn shared_ports(of_host: Vec<BTreeSet<u32>>) -> Vec<(BTreeSet<u32>, Vec<usize>)> {
    let all = of_host.iter().flatten().copied().collect();
    let sets = BTreeSet::from_iter(of_host.iter().cloned().chain([all]));
    let with_hosts = |set: BTreeSet<u32>| {
        let is_behind = |&host: &usize| !of_host[host].is_empty() && of_host[host].is_subset(&set);
        let hosts = (0..of_host.len()).filter(is_behind).collect();
        (set, hosts)
    };
    sets.into_iter().map(with_hosts).collect()
}

/// Their names, and their Mbit/s together.
fn describe(graph: &PortGraph, ports: &BTreeSet<u32>) -> (String, u64) {
    let ports = ports.iter().map(|&port| graph.port(port));
    let names: Vec<_> = ports.clone().map(|port| port.name.as_str()).collect();
    (names.join("+"), ports.map(|port| u64::from(port.megabits)).sum())
}

/// The Mbit/s that a bandwidth of 1 stands for.
fn unit(speeds: &BTreeSet<u32>) -> u64 {
    let slowest = speeds.first().copied().unwrap_or(1);
    let fits = |unit: &u64| {
        let error = |speed: u64| (speed % unit).min(unit - speed % unit);
        speeds.iter().all(|&speed| error(speed.into()) * 100 <= u64::from(speed) * TOLERANCE)
    };
    let unit = |parts: u32| u64::from((slowest / parts).max(1));
    (1..MAX_PARTS).map(unit).find(fits).unwrap_or(unit(MAX_PARTS))
}
