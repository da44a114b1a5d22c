//! Which ranks pass on the messages between hosts that have no direct path.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Cluster, PortGraph, PortPair};

/// The hosts that each host reaches directly, not counting spared networks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Relays {
    cluster: Cluster,
    neighbours: Vec<BTreeSet<u32>>,
}

impl Relays {
    /// Gives `None` if no pair of hosts needs a relay and has one.
    pub fn new(graph: &PortGraph) -> Option<Self> {
        let (cluster, mut networks) = (graph.cluster().clone(), BTreeMap::<_, Vec<u32>>::new());
        for port in (0..graph.ports().len() as u32).filter(|&port| !graph.is_spare(port)) {
            networks.entry(graph.port(port).network).or_default().push(port);
        }
        let host_of = |port: u32| graph.port(port).host;
        let joins_all = |ports: &Vec<u32>| {
            BTreeSet::from_iter(ports.iter().copied().map(host_of)).len() == cluster.hosts().len()
        };
        if graph.limits.values().all(|&limit| limit > 0) && networks.values().any(joins_all) {
            return None;
        }
        let mut neighbours = vec![BTreeSet::new(); cluster.hosts().len()];
        let works = |from, to| graph.megabits(PortPair { from, to }) > 0;
        for ports in networks.values() {
            for (&from, &to) in ports.iter().flat_map(|a| ports.iter().map(move |b| (a, b))) {
                if host_of(from) != host_of(to) && works(from, to) && works(to, from) {
                    neighbours[host_of(from) as usize].insert(host_of(to));
                }
            }
        }
        let relays = Self { cluster, neighbours };
        (0..relays.cluster.host_count()).any(|host| relays.joins_others(host)).then_some(relays)
    }

    /// Whether `rank` may have to relay for others.
    pub fn may_relay(&self, rank: u32) -> bool {
        self.joins_others(self.cluster.host_of(rank))
    }

    /// A shortest path can only pass through a host with two neighbours that do not reach each other.
    fn joins_others(&self, host: u32) -> bool {
        let near = &self.neighbours[host as usize];
        near.iter().any(|&other| {
            near.intersection(&self.neighbours[other as usize]).count() + 1 < near.len()
        })
    }

    /// The ranks between a link's two ends, in order. There are none if it needs no relay, or has none.
    ///
    /// Links take the equally short ways in turn. On each host, the rank at the receiver's position
    /// relays, since its NIC is on the receiver's rail.
    pub fn between(&self, sender: u32, receiver: u32, channel: u32) -> Vec<u32> {
        let [mut at, goal] = [sender, receiver].map(|rank| self.cluster.host_of(rank));
        let (hops, position) = (self.hops_to(goal), self.cluster.position_of(receiver));
        let (turn, mut relays) = (sender as usize + channel as usize, Vec::new());
        while let Some(left @ 2..) = hops[at as usize] {
            let mut nearer = Vec::from_iter(self.neighbours[at as usize].iter().copied());
            nearer.retain(|&host| hops[host as usize] == Some(left - 1));
            at = nearer[turn % nearer.len()];
            relays.push(self.cluster.host(at).rank_at(position));
        }
        relays
    }

    fn hops_to(&self, goal: u32) -> Vec<Option<u32>> {
        let (mut hops, mut queue) =
            (vec![None; self.neighbours.len()], VecDeque::from([(goal, 0)]));
        hops[goal as usize] = Some(0);
        while let Some((host, distance)) = queue.pop_front() {
            for &next in &self.neighbours[host as usize] {
                if hops[next as usize].is_none() {
                    hops[next as usize] = Some(distance + 1);
                    queue.push_back((next, distance + 1));
                }
            }
        }
        hops
    }
}
