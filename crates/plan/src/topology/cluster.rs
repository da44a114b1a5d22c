//! A communicator's ranks, host by host.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Path, Wiring};

/// The ranks of one host. A rank's *position* is its index among them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    ranks: Vec<u32>,
    /// It is indexed by position, and is `None` if every pair is joined alike.
    wiring: Option<Arc<Wiring>>,
    /// The socket of each position. It is empty unless all are known.
    sockets: Vec<u32>,
}

impl Host {
    /// The ranks are in ascending order, and there is at least one.
    pub fn ranks(&self) -> &[u32] {
        &self.ranks
    }

    pub fn size(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// The rank at `position`, counting round and round.
    pub fn rank_at(&self, position: u32) -> u32 {
        self.ranks[(position % self.size()) as usize]
    }

    /// Whether data should keep to the links, since they reach all ranks but do not join all pairs.
    pub fn is_sparse(&self) -> bool {
        self.wiring.as_ref().is_some_and(|wiring| wiring.is_sparse())
    }

    /// Whether every pair of its ranks is joined alike.
    pub fn is_even(&self) -> bool {
        self.wiring.is_none()
    }

    /// How many of its rings differ.
    pub fn ring_count(&self) -> u32 {
        self.wiring.as_ref().map_or(1, |wiring| wiring.rings().len() as u32)
    }

    /// All ranks in the order of the ring with this `number`, from the one at position `first`.
    pub fn ring(&self, number: u32, first: u32) -> Vec<u32> {
        let mut ring = match &self.wiring {
            Some(wiring) => wiring.ring(number).iter().map(|&at| self.rank_at(at)).collect(),
            None => {
                // A ring enters and leaves each socket once.
                let mut positions = Vec::from_iter(0..self.ranks.len());
                positions.sort_by_key(|&at| self.sockets.get(at));
                Vec::from_iter(positions.into_iter().map(|at| self.ranks[at]))
            }
        };
        let start = ring.iter().position(|&rank| rank == self.rank_at(first));
        ring.rotate_left(start.expect("a ring has every rank"));
        ring
    }

    /// The (parent, child) pairs of a tree over all ranks, level by level from position `root`.
    /// Trees of different `number` use different links, where there is a choice.
    pub fn tree(&self, number: u32, root: u32, arity: u32) -> Vec<(u32, u32)> {
        let sparse = self.wiring.as_ref().filter(|wiring| wiring.is_sparse());
        let branching = sparse.filter(|_| arity > 1);
        if let Some(edges) = branching.and_then(|wiring| wiring.tree(root % self.size(), arity)) {
            return edges.into_iter().map(|(a, b)| (self.rank_at(a), self.rank_at(b))).collect();
        }
        let arity = if sparse.is_some() { 1 } else { arity as usize };
        let order = self.ring(number, root);
        (1..order.len()).map(|child| (order[(child - 1) / arity], order[child])).collect()
    }
}

/// Which ranks share a host. Hosts may differ in size, and a host's ranks need not be consecutive.
/// It is cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster(Arc<Placement>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Placement {
    /// The hosts are in the order of their first ranks.
    hosts: Vec<Host>,
    /// Each rank's host, and its position there.
    places: Vec<(u32, u32)>,
    /// Whether each position has a NIC of its own, as GPUs do, or all ranks of a host use all.
    has_rails: bool,
    by_socket: Option<Cluster>,
}

impl Cluster {
    /// Takes a label for each rank, equal for the ranks of one host. There is at least one rank.
    pub fn new<Label: Eq + Hash>(labels: impl IntoIterator<Item = Label>) -> Self {
        let (mut hosts, mut places) = (Vec::<Host>::new(), Vec::new());
        let mut numbers = HashMap::new();
        for (rank, label) in (0..).zip(labels) {
            let number = *numbers.entry(label).or_insert_with(|| {
                hosts.push(Host { ranks: Vec::new(), wiring: None, sockets: Vec::new() });
                hosts.len() - 1
            });
            places.push((number as u32, hosts[number].size()));
            hosts[number].ranks.push(rank);
        }
        assert!(!places.is_empty(), "a cluster has a rank");
        Self(Arc::new(Placement { hosts, places, has_rails: true, by_socket: None }))
    }

    pub fn one_host(ranks: u32) -> Self {
        Self::regular(1, ranks)
    }

    /// Hosts of equal size, with ranks numbered host by host.
    pub fn regular(hosts: u32, ranks_per_host: u32) -> Self {
        Self::new((0..hosts * ranks_per_host).map(|rank| rank / ranks_per_host))
    }

    /// Gives each host the `paths` between each pair of its positions.
    pub fn wired(mut self, mut paths: impl FnMut(&Host) -> Vec<Vec<Path>>) -> Self {
        // Hosts are mostly alike, and finding rings is a search.
        let mut known = HashMap::new();
        for host in &mut Arc::make_mut(&mut self.0).hosts {
            let wiring = |paths: &Vec<_>| Wiring::new(paths.clone()).map(Arc::new);
            host.wiring = known.entry(paths(host)).or_insert_with_key(wiring).clone();
        }
        self
    }

    /// The same ranks on host memory, where all that share a host share its NICs.
    pub fn without_rails(mut self) -> Self {
        Arc::make_mut(&mut self.0).has_rails = false;
        self
    }

    /// Notes the socket of each rank, on the hosts where all ranks have one.
    pub fn with_sockets(mut self, socket_of: impl Fn(u32) -> Option<u32>) -> Self {
        let Placement { hosts, by_socket, .. } = Arc::make_mut(&mut self.0);
        for host in hosts.iter_mut() {
            let sockets = host.ranks.iter().map(|&rank| socket_of(rank));
            host.sockets = sockets.collect::<Option<_>>().unwrap_or_default();
        }
        let is_a_level = |it: &Self| it.host_count() > 1 && it.largest_host() > 1;
        *by_socket = match &hosts[..] {
            [host] if !host.sockets.is_empty() => {
                Some(Self::new(&host.sockets).without_rails()).filter(is_a_level)
            }
            _ => None,
        };
        self
    }

    /// The ranks of a lone host as if each socket were a host, if that groups some and parts others.
    pub fn by_socket(&self) -> Option<&Self> {
        self.0.by_socket.as_ref()
    }

    /// Whether it matters at which position data enters and leaves a host.
    pub fn has_rails(&self) -> bool {
        self.0.has_rails && self.host_count() > 1
    }

    /// All ranks, host by host from `first_host`, along each one's ring of this `number`. It starts at
    /// position `first`. Each host is entered where the one before was left, so that no hop between
    /// hosts that are alike changes rail, nor the one that closes the ring if that can be helped.
    pub fn ring(&self, number: u32, first_host: u32, first: u32) -> Vec<u32> {
        let hosts = self.host_count();
        // With an odd count, the last hop but one takes a third rail.
        let takes_third =
            hosts % 2 == 1 && self.hosts().iter().all(|it| it.size() > 2 && it.wiring.is_none());
        let through = |at: u32| {
            let mut ring = self.host(first_host + at).ring(number, first);
            match (hosts - at, ring.len()) {
                _ if !self.has_rails() => {}
                (1, _) if takes_third => ring.rotate_left(1),
                (2, size) if takes_third => {
                    ring.reverse();
                    ring.swap(size - 2, size - 1);
                }
                _ if at % 2 == 1 => ring.reverse(),
                _ => {}
            }
            ring
        };
        (0..hosts).flat_map(through).collect()
    }

    pub fn ranks(&self) -> u32 {
        self.0.places.len() as u32
    }

    pub fn hosts(&self) -> &[Host] {
        &self.0.hosts
    }

    pub fn host_count(&self) -> u32 {
        self.0.hosts.len() as u32
    }

    /// The host with this number, counting round and round.
    pub fn host(&self, number: u32) -> &Host {
        &self.0.hosts[(number % self.host_count()) as usize]
    }

    /// The number of a rank's host.
    pub fn host_of(&self, rank: u32) -> u32 {
        self.0.places[rank as usize].0
    }

    pub fn position_of(&self, rank: u32) -> u32 {
        self.0.places[rank as usize].1
    }

    /// The most ranks on one host.
    pub fn largest_host(&self) -> u32 {
        self.hosts().iter().map(Host::size).max().unwrap_or(1)
    }

    pub fn smallest_host(&self) -> u32 {
        self.hosts().iter().map(Host::size).min().unwrap_or(1)
    }

    pub fn is_sparse(&self) -> bool {
        self.hosts().iter().any(Host::is_sparse)
    }

    /// Whether it is one host on which any rank may as well talk to any other.
    pub fn is_flat(&self) -> bool {
        self.host_count() == 1 && !self.is_sparse()
    }
}

impl Hash for Cluster {
    /// The hash is coarse, as the clusters that meet in one table are nearly always the same one.
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.ranks(), self.host_count()).hash(state);
    }
}
