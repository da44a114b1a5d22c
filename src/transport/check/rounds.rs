//! Which links are checked, and which of them at the same time.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use oxccl_plan::topology::{PortGraph, PortPair};

/// On each network, a host is tried with at most so many others.
const MAX_PEERS: usize = 32;
/// All pairs of ports are tried where a port has at most so many that are not on its rail.
const MAX_CROSSINGS: usize = 16;
/// A port takes in from at most so many others at once.
const MAX_FAN: usize = 4;

/// The links that the stated facts promise.
#[derive(Default)]
pub struct Candidates {
    /// Those that hosts take by default.
    pub rails: Vec<PortPair>,
    /// Those from one rail to another, which GPUs with different NICs take.
    pub crossings: Vec<PortPair>,
    pub is_sample: bool,
}

pub fn candidates(graph: &PortGraph) -> Candidates {
    let mut networks = BTreeMap::<_, BTreeMap<_, Vec<u32>>>::new();
    for (index, port) in (0..).zip(graph.ports()) {
        networks.entry(port.network).or_default().entry(port.host).or_default().push(index);
    }
    let mut found = Candidates::default();
    for hosts in networks.into_values() {
        let hosts: Vec<_> = hosts.into_values().collect();
        let (others, most_ports) = (hosts.len() - 1, hosts.iter().map(Vec::len).max().unwrap_or(1));
        let peers = others.min(MAX_PEERS);
        found.is_sample |= peers < others;
        // The distances run evenly from the next host to the one before.
        for distance in (0..peers).map(|peer| 1 + peer * (others - 1) / (peers - 1).max(1)) {
            for (place, from) in hosts.iter().enumerate() {
                let to = &hosts[(place + distance) % hosts.len()];
                let rails: Vec<_> = graph.pair_up(from, to).into_iter().map(|it| it.0).collect();
                let crossings = rails.iter().flat_map(|rail| {
                    let next = to.iter().cycle().skip_while(|&&port| port != rail.to).skip(1);
                    let all = others * (most_ports - 1) <= MAX_CROSSINGS;
                    let count = if all { to.len() } else { usize::from(distance == 1) };
                    next.take(count).map(|&to| PortPair { to, ..*rail })
                });
                found
                    .crossings
                    .extend(BTreeSet::from_iter(crossings.filter(|it| !rails.contains(it))));
                found.rails.extend(rails);
            }
        }
    }
    found
}

/// What the links of one round may have in common.
#[derive(Clone, Copy)]
pub enum Sharing {
    /// A port sends on one and receives on another.
    Duplex,
    /// A host has several, but a port only one.
    OneWay,
    None,
}

/// Puts each link in the first round that has room for it.
pub fn arrange(graph: &PortGraph, links: &[PortPair], sharing: Sharing) -> Vec<Vec<PortPair>> {
    let (mut rounds, mut taken) = (Vec::new(), HashSet::new());
    for &link in links {
        let needs = match sharing {
            Sharing::Duplex => [(link.from, true), (link.to, false)],
            Sharing::OneWay => [link.from, link.to].map(|port| (port, true)),
            Sharing::None => [link.from, link.to].map(|port| (graph.port(port).host, true)),
        };
        let has_room = |&round: &usize| needs.iter().all(|&it| !taken.contains(&(round, it)));
        let round = (0..rounds.len()).find(has_room).unwrap_or(rounds.len());
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        rounds[round].push(link);
        taken.extend(needs.map(|need| (round, need)));
    }
    rounds
}

/// Rounds in which all networks are busy, if need be with the same links again. Interfaces that share
/// a wire then show their shares of it, as they would in a collective.
pub fn side_by_side(graph: &PortGraph, links: &[PortPair]) -> Vec<Vec<PortPair>> {
    let mut networks = BTreeMap::<_, Vec<_>>::new();
    links.iter().for_each(|&it| networks.entry(graph.port(it.from).network).or_default().push(it));
    let each: Vec<_> = networks.values().map(|it| arrange(graph, it, Sharing::Duplex)).collect();
    let round = |number: usize| each.iter().flat_map(|it| it[number % it.len()].clone()).collect();
    (0..each.iter().map(Vec::len).max().unwrap_or(0)).map(round).collect()
}

/// Rounds in which each port that several of the `links` lead to takes in from some of them at once.
/// A link alone shows only the slower of its ports.
pub fn fans(links: &[PortPair]) -> Vec<Vec<PortPair>> {
    let mut fans = BTreeMap::<_, Vec<_>>::new();
    links.iter().for_each(|&link| fans.entry(link.to).or_default().push(link));
    let (mut rounds, mut taken) = (Vec::<Vec<_>>::new(), HashSet::new());
    for (port, fan) in fans.into_iter().filter(|(_, fan)| fan.len() > 1) {
        let width = fan.len().min(MAX_FAN);
        let place = (0..).find_map(|round| {
            let is_free = |port| !taken.contains(&(round, port));
            let free = fan.iter().copied().filter(|link| is_free(link.from)).take(width);
            Some((round, Vec::from_iter(free))).filter(|it| is_free(port) && it.1.len() == width)
        });
        let (round, fan) = place.expect("a new round is free");
        taken.extend(fan.iter().map(|link| link.from).chain([port]).map(|port| (round, port)));
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        rounds[round].extend(fan);
    }
    rounds
}
