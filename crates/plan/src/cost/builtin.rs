//! The loads of the built-ins, by formula: counting them would take every rank's program.

use super::{Load, Traffic};
use crate::Collective::{AllReduce, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use crate::MAX_OPERANDS;
use crate::builtin::{Algorithm, Builtin, MAX_ARITY, MAX_LOCAL_ARITY, MAX_NETWORK_ARITY};
use crate::topology::Host;

/// `total` messages of one chunk among `ranks`.
fn traffic(hops: u32, busiest: u32, total: u64, ranks: u32) -> Traffic {
    let mean = total as f64 / f64::from(ranks);
    let hops = if total == 0 { 0.0 } else { hops.into() };
    Traffic { hops, busiest: if total == 0 { 0.0 } else { busiest.into() }, mean, length: 1.0 }
}

/// The levels below the root in a tree that is filled level by level.
fn depth(nodes: u32, arity: u32) -> u32 {
    std::iter::successors(Some(nodes - 1), |&node| Some(node.checked_sub(1)? / arity)).count()
        as u32
        - 1
}

impl Load {
    /// This and then `next` in every pass, both with messages of one chunk.
    fn then(self, next: Self) -> Self {
        let add = |a: Traffic, b: Traffic| Traffic {
            hops: a.hops + b.hops,
            busiest: a.busiest + b.busiest,
            mean: a.mean + b.mean,
            ..a
        };
        Self {
            local: add(self.local, next.local),
            network: add(self.network, next.network),
            crossing_chunks: self.crossing_chunks + next.crossing_chunks,
            overlaps: false,
            ..self
        }
    }
}

impl Builtin {
    pub fn load(&self) -> Load {
        let cluster = &self.cluster;
        let (ranks, hosts) = (cluster.ranks(), cluster.host_count());
        let (largest, smallest) = (cluster.largest_host(), cluster.smallest_host());
        let sizes = || cluster.hosts().iter().map(|host| u64::from(Host::size(host)));
        let (n, h) = (u64::from(ranks), u64::from(hosts));
        let most = |each: &dyn Fn(u64) -> u64| sizes().map(each).max().unwrap_or(0);
        let pairs: u64 = sizes().map(|size| size * (size - 1)).sum();
        let traffic = |hops, busiest, total| traffic(hops, busiest, total, ranks);
        // An all-reduce is a reduction and then a distribution, which cost the same.
        let twice = 1 + u32::from(self.collective == AllReduce);
        let both = u64::from(twice);
        let load = |local, network, crossing_chunks: u64, crossing_ranks, overlaps| Load {
            local,
            network,
            crossing_chunks: if hosts > 1 { crossing_chunks as f64 } else { 0.0 },
            crossing_ranks,
            overlaps,
            instances: self.instances,
        };
        // The most owners on other hosts that one rank is the agent of.
        let waves = || (hosts - 1) * largest.div_ceil(smallest);

        match (self.algorithm, self.collective) {
            (Algorithm::OneShot, Broadcast | Reduce | Gather | Scatter) => {
                let near = cluster.host(cluster.host_of(self.root)).size();
                let local = traffic(u32::from(hosts == 1), near - 1, (near - 1).into());
                let far = ranks - near;
                load(local, traffic(1, far, far.into()), far.into(), 1, true)
            }
            (Algorithm::OneShot | Algorithm::TwoShot | Algorithm::Pairwise, _) => {
                let shots = 1 + u32::from(self.algorithm == Algorithm::TwoShot);
                let all = u64::from(shots);
                let local_hops = if hosts == 1 { shots } else { 0 };
                let local = traffic(local_hops, shots * (largest - 1), all * pairs);
                let network =
                    traffic(shots, shots * (ranks - smallest), all * (n * (n - 1) - pairs));
                load(local, network, all * most(&|size| size * (n - size)), largest, false)
            }
            (Algorithm::Ordered, _) => {
                let shots = Self { algorithm: Algorithm::TwoShot, ..self.clone() };
                let one_shot = |collective| {
                    Self { algorithm: Algorithm::OneShot, collective, ..self.clone() }.load()
                };
                match self.collective {
                    AllReduce => shots.load(),
                    Reduce => one_shot(ReduceScatter).then(one_shot(Gather)),
                    collective => one_shot(collective),
                }
            }
            (Algorithm::Star, collective) => {
                let way =
                    |algorithm, collective| Self { algorithm, collective, ..self.clone() }.load();
                let up = way(Algorithm::OneShot, Reduce);
                if collective == Reduce {
                    return up;
                }
                // The root receives on the way up, and sends less than that on the way down.
                let both = up.then(way(Algorithm::Tree { arity: MAX_ARITY }, Broadcast));
                let local = Traffic { busiest: up.local.busiest, ..both.local };
                let network = Traffic { busiest: up.network.busiest, ..both.network };
                Load { local, network, crossing_chunks: up.crossing_chunks, ..both }
            }
            (Algorithm::Ring, Broadcast | Reduce) => {
                load(traffic(ranks - hosts, 1, n - h), traffic(hosts - 1, 1, h - 1), 1, 1, true)
            }
            (Algorithm::Ring, _) => {
                let steps = twice * (ranks - 1);
                let crossings = if hosts > 1 { h } else { 0 };
                let far_hops = (u64::from(steps) * crossings).div_ceil(n) as u32;
                let local = traffic(steps - far_hops, steps, u64::from(steps) * (n - crossings));
                let network = traffic(far_hops, steps, u64::from(steps) * crossings);
                load(local, network, steps.into(), 1, false)
            }
            (Algorithm::Tree { arity }, _) => {
                let tree = |nodes: u32, arity: u32, edges: u64| {
                    let degree = arity.min(nodes - 1);
                    let inner = twice - 1 + arity.min(nodes.saturating_sub(arity + 1));
                    traffic(twice * depth(nodes, arity), degree.max(inner), both * edges)
                };
                let local_arity = if hosts > 1 { arity.min(MAX_LOCAL_ARITY) } else { arity };
                // A GPU of a sparse host has about four neighbours.
                let local_arity =
                    if cluster.is_sparse() { local_arity.min(4) } else { local_arity };
                let network = tree(hosts, arity.min(MAX_NETWORK_ARITY), h - 1);
                let local = tree(largest, local_arity, n - h);
                load(local, network, network.busiest as u64, 1, self.collective != AllReduce)
            }
            (Algorithm::DoubleTree, _) => {
                let trees = |nodes: u32| {
                    let edges = u64::from(nodes - 1);
                    traffic(2 * nodes.ilog2(), nodes.min(4), 4 * edges)
                };
                if cluster.is_flat() {
                    return load(trees(ranks), Traffic::default(), 0, 1, false);
                }
                let chains = traffic(2 * (largest - 1), largest.min(4), 4 * (n - h));
                // The trees have different leaders, where a host has two ranks.
                let busiest = if largest > 1 { (hosts - 1).min(3) } else { hosts.min(4) };
                let network = Traffic { busiest: busiest.into(), ..trees(hosts) };
                load(chains, network, hosts.min(4).into(), largest.min(2), true)
            }
            (Algorithm::Doubling, _) => {
                let swaps = |nodes: u32| {
                    let (rounds, extra) = (nodes.ilog2(), nodes - (1 << nodes.ilog2()));
                    let (adopts, total) = (extra.min(1), (rounds << rounds) + 2 * extra);
                    traffic(rounds + 2 * adopts, rounds + adopts, total.into())
                };
                if cluster.is_flat() {
                    return load(swaps(ranks), Traffic::default(), 0, 1, false);
                }
                let arity = if cluster.is_sparse() { 4 } else { MAX_ARITY - 1 };
                let local = traffic(2 * depth(largest, arity), arity.min(largest - 1), 2 * (n - h));
                load(local, swaps(hosts), swaps(hosts).busiest as u64, 1, false)
            }
            (Algorithm::Hierarchical, _) => {
                let by_ring = cluster.is_sparse() || largest as usize > MAX_OPERANDS;
                let hops = twice * hosts * if by_ring { largest - 1 } else { 1 };
                let local = traffic(hops, twice * (ranks - ranks / largest), both * n * (n - h));
                let network = traffic(twice, twice * waves(), both * n * (h - 1));
                let crossing = most(&|size| match twice {
                    1 => (n - size).max(size * (h - 1)),
                    _ => n - size + size * (h - 1),
                });
                load(local, network, crossing, largest, true)
            }
            (Algorithm::ThreeStep | Algorithm::Relay, _) => {
                let gateways = if self.algorithm == Algorithm::Relay { 1 } else { hosts - 1 };
                let gateways = gateways.clamp(1, largest);
                let bundles = (ranks - smallest).div_ceil(gateways);
                let local = traffic(ranks, bundles * largest + ranks, 2 * n * (n - h));
                let length = f64::from(ranks) / f64::from(hosts);
                let network = Traffic { length, ..traffic(1, bundles, n * (h - 1)) };
                load(local, network, most(&|size| size * (n - size)), gateways, true)
            }
            (Algorithm::TwoStep, _) => {
                let local = traffic(hosts, ranks - ranks / largest, n * (n - h));
                let length = f64::from(ranks) / f64::from(hosts);
                let network = Traffic { length, ..traffic(1, waves(), n * (h - 1)) };
                load(local, network, most(&|size| size * (n - size)), largest, true)
            }
        }
    }
}
