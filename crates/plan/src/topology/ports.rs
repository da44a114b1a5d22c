//! The ports through which hosts reach each other, and which of them a link takes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Cluster;
use crate::MAX_CHANNELS;

/// A port or link that is this many times slower than another is spared, as a management network.
pub const SPARE_RATIO: u64 = 8;
/// Turns repeat after this many, which every count of pairs up to 8 divides.
const TURNS: u32 = 840;

/// One NIC of one host.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub host: u32,
    pub name: String,
    /// What it carries each way. It is never 0.
    pub megabits: u32,
    /// The switch or cable that it is on. Ports reach those of the same network, and no others.
    pub network: u32,
}

/// The ports of a link's sender and receiver, as indexes into [`PortGraph::ports`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortPair {
    pub from: u32,
    pub to: u32,
}

impl PortPair {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }
}

/// How one rank reaches another, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    None,
    /// Only over a network that is far slower than the others.
    Spare,
    /// Only through the NIC of another GPU.
    Borrowed,
    /// Through the ports of both, or within a host.
    Direct,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct RankPorts {
    /// Each NIC's port, by the number that the rank's net gives it.
    pub nics: Vec<u32>,
    /// There is at least one.
    pub own: Vec<u32>,
}

/// The ports of one net in a communicator. All ranks have the same graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PortGraph {
    pub(super) cluster: Cluster,
    pub(super) ports: Vec<Port>,
    pub(super) leads_out: Vec<bool>,
    pub(super) is_spare: Vec<bool>,
    pub(super) ranks: Vec<RankPorts>,
    /// The pairs that carry less than both of their ports. One with 0 is broken.
    pub(super) limits: BTreeMap<PortPair, u32>,
    pub(super) is_measured: bool,
    pub(super) joins_gpus: bool,
}

impl PortGraph {
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    pub fn port(&self, index: u32) -> &Port {
        &self.ports[index as usize]
    }

    /// A rank's own ports: the NICs of its GPU, or on host memory all that are worth using.
    pub fn ports_of(&self, rank: u32) -> &[u32] {
        &self.ranks[rank as usize].own
    }

    /// All ports that a rank can open, in the order in which its net numbers them.
    pub fn nics_of(&self, rank: u32) -> &[u32] {
        &self.ranks[rank as usize].nics
    }

    /// The rank whose own a port is: `rank` if that has it, and else the first of its host that does.
    pub fn owner(&self, rank: u32, port: u32) -> Option<u32> {
        let host = self.cluster.host(self.port(port).host).ranks().iter().copied();
        [rank].into_iter().chain(host).find(|&rank| self.ports_of(rank).contains(&port))
    }

    /// The ports that a rank's links take, though they are not its own.
    pub fn borrowed(&self, rank: u32) -> BTreeSet<u32> {
        let host = self.cluster.host_of(rank);
        let peers = (0..self.cluster.ranks()).filter(|&peer| self.cluster.host_of(peer) != host);
        let ends = |peer| {
            let sending = self.pairs(rank, peer).into_iter().map(|it| it.0.from);
            sending.chain(self.pairs(peer, rank).into_iter().map(|it| it.0.to))
        };
        peers.flat_map(ends).filter(|port| !self.ports_of(rank).contains(port)).collect()
    }

    /// The ports that are some rank's own, on each host.
    pub fn used_ports(&self) -> impl Iterator<Item = BTreeSet<u32>> {
        let own = |ranks: &[u32]| ranks.iter().flat_map(|&it| self.ports_of(it)).copied().collect();
        self.cluster.hosts().iter().map(move |host| own(host.ranks()))
    }

    /// Whether another host has a port on this one's network.
    pub fn leads_out(&self, port: u32) -> bool {
        self.leads_out[port as usize]
    }

    /// Whether links keep off a port, since its host has far faster ones that can do without it.
    pub fn is_spare(&self, port: u32) -> bool {
        self.is_spare[port as usize]
    }

    /// Whether it comes from a fabric file.
    pub fn is_measured(&self) -> bool {
        self.is_measured
    }

    /// What a pair of ports carries, which is 0 if they do not reach each other.
    pub fn megabits(&self, pair: PortPair) -> u32 {
        let (from, to) = (self.port(pair.from), self.port(pair.to));
        let most = if from.network == to.network { from.megabits.min(to.megabits) } else { 0 };
        self.limits.get(&pair).map_or(most, |&limit| limit.min(most))
    }

    pub fn reach(&self, from: u32, to: u32) -> Reach {
        match self.cluster.host_of(from) == self.cluster.host_of(to) {
            true => Reach::Direct,
            false => self.best_pairs(from, to).0,
        }
    }

    /// Whether every rank reaches every other directly.
    pub fn is_complete(&self) -> bool {
        // Ranks on the same networks fare alike, so two of them on different hosts stand for all.
        let mut kinds = BTreeMap::<_, Vec<u32>>::new();
        for rank in 0..self.cluster.ranks() {
            let networks = self.ports_of(rank).iter().map(|&port| self.port(port).network);
            let kind = kinds.entry(BTreeSet::from_iter(networks)).or_default();
            let host_of = |rank| self.cluster.host_of(rank);
            if kind.len() < 2 && kind.iter().all(|&other| host_of(other) != host_of(rank)) {
                kind.push(rank);
            }
        }
        let all_reach = |from: &[u32], to: &[u32]| {
            from.iter().all(|&from| to.iter().all(|&to| self.reach(from, to) == Reach::Direct))
        };
        let ranks_at = |port| self.cluster.host(self.port(port).host).ranks();
        let samples = kinds.into_values().flatten().collect::<Vec<_>>();
        all_reach(&samples, &samples)
            && self.limits.keys().all(|pair| all_reach(ranks_at(pair.from), ranks_at(pair.to)))
    }

    /// Whether it is complete, and all hosts have ports of one speed on the same networks.
    pub fn is_regular(&self) -> bool {
        let describe = |ports: BTreeSet<u32>| {
            let ports = ports.into_iter().map(|port| self.port(port));
            let mut facts: Vec<_> = ports.map(|port| (port.megabits, port.network)).collect();
            facts.sort_unstable();
            facts
        };
        let hosts: Vec<_> = self.used_ports().map(describe).collect();
        self.limits.is_empty()
            && hosts.iter().all(|host| *host == hosts[0])
            && hosts[0].iter().all(|port| port.0 == hosts[0][0].0)
            && self.is_complete()
    }

    /// The pairs that the links from one rank to another are spread over, with each one's Mbit/s.
    pub fn pairs(&self, from: u32, to: u32) -> Vec<(PortPair, u32)> {
        self.best_pairs(from, to).1
    }

    /// The ports that a link takes unless a plan says otherwise. Channels take the pairs in turn, in
    /// proportion to their speeds. Those from [`MAX_CHANNELS`] on carry sends.
    pub fn pair(&self, from: u32, to: u32, channel: u32) -> Option<PortPair> {
        let [hosts, positions] = [Cluster::host_of, Cluster::position_of]
            .map(|of| [from, to].map(|rank| of(&self.cluster, rank)));
        let turn = match channel.checked_sub(MAX_CHANNELS) {
            // A GPU may serve all instances, or only those that its position has among the host's.
            None if self.joins_gpus => {
                let [a, b] = hosts.map(|host| self.cluster.host(host).size());
                channel / a.min(b) + channel % a.min(b)
            }
            // All hops of a ring have the same turn, and so keep to one rail.
            None => channel + positions[0].min(positions[1]),
            Some(stripe) => {
                let place: u32 = hosts.iter().chain(&positions).sum();
                stripe % TURNS + place.saturating_sub(1)
            }
        };
        let pairs = self.pairs(from, to);
        let (mut loads, mut taken) = (vec![1_u64; pairs.len()], None);
        for _ in 0..=turn % TURNS {
            let time = |a: usize, b: usize| loads[a] * u64::from(pairs[b].1);
            let soonest = (0..pairs.len()).min_by(|&a, &b| time(a, b).cmp(&time(b, a)))?;
            loads[soonest] += 1;
            taken = Some(pairs[soonest].0);
        }
        taken
    }

    fn best_pairs(&self, from: u32, to: u32) -> (Reach, Vec<(PortPair, u32)>) {
        let pairs =
            |from: &[u32], to: &[u32]| Some(self.pair_up(from, to)).filter(|it| !it.is_empty());
        let unspared = |rank| {
            Vec::from_iter(self.nics_of(rank).iter().copied().filter(|&it| !self.is_spare(it)))
        };
        let direct = pairs(self.ports_of(from), self.ports_of(to)).map(|it| (Reach::Direct, it));
        let borrowed = || {
            let (near, far) = (unspared(from), unspared(to));
            // The sender borrows where it can, since a GPU stores in a peer's memory faster than it loads.
            (pairs(&near, self.ports_of(to)).or_else(|| pairs(self.ports_of(from), &far)))
                .or_else(|| pairs(&near, &far))
                .map(|it| (Reach::Borrowed, it))
        };
        let spare = || pairs(self.nics_of(from), self.nics_of(to)).map(|it| (Reach::Spare, it));
        let (reach, mut pairs) =
            direct.or_else(borrowed).or_else(spare).unwrap_or((Reach::None, Vec::new()));
        let best = pairs.iter().map(|pair| u64::from(pair.1)).max().unwrap_or(0);
        pairs.retain(|pair| u64::from(pair.1) * SPARE_RATIO > best);
        // Both directions get one order, so that they can share their sockets.
        let (lower, is_sender) = (self.ports_of(from.min(to)), from <= to);
        pairs.sort_by_key(|&(PortPair { from, to }, _)| {
            let ends = if is_sender { (from, to) } else { (to, from) };
            (lower.iter().position(|&port| port == ends.0), ends)
        });
        (reach, pairs)
    }

    /// Gives each port that reaches the other side a partner, and each pair its share of its ports.
    /// Ports of one name are on one rail, and come together first.
    pub fn pair_up(&self, from: &[u32], to: &[u32]) -> Vec<(PortPair, u32)> {
        let all = from.iter().flat_map(|&from| to.iter().map(move |&to| PortPair { from, to }));
        let mut all: Vec<_> = all.filter(|&pair| self.megabits(pair) > 0).collect();
        all.sort_by_key(|&PortPair { from, to }| {
            (self.port(from).name != self.port(to).name, from.min(to), from.max(to))
        });
        let uses = |pairs: &[PortPair], pair: PortPair| {
            let count = |is_same: &dyn Fn(&&PortPair) -> bool| pairs.iter().filter(is_same).count();
            [count(&|it| it.from == pair.from), count(&|it| it.to == pair.to)].map(|it| it as u32)
        };
        let mut pairs = Vec::new();
        for most_uses in 0..from.len().max(to.len()) as u32 {
            for &pair in &all {
                let [sending, receiving] = uses(&pairs, pair);
                if sending.min(receiving) == 0 && sending.max(receiving) <= most_uses {
                    pairs.push(pair);
                }
            }
        }
        let share = |&pair: &PortPair| {
            let [sending, receiving] = uses(&pairs, pair);
            let (from, to) = (self.port(pair.from).megabits, self.port(pair.to).megabits);
            (pair, self.megabits(pair).min(from / sending).min(to / receiving).max(1))
        };
        pairs.iter().map(share).collect()
    }
}
