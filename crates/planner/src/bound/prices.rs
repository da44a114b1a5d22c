//! The bounds that maximum flows do not settle: for all-to-all, and where links share a bus.
//!
//! Give each limit any price. A segment pays at least its cheapest path or tree, and in a unit of
//! time the limits can take in no more than price times capacity. So all prices prove a bound. The
//! best are approached by raising the prices of busy limits. A plain cut has prices of 0 and 1, so
//! those that stand out are also tried in that form, which makes it exact.

use std::cmp::Reverse;

use oxccl_plan::{Collective, Shape};

use super::{Cut, Sides, transfers};
use crate::Graph;
use crate::graph::ShortestPaths;

/// The highest price between sweeps.
const TOP_PRICE: u64 = 1 << 40;
/// From any lower, a price would take too long to catch up when its limit turns out to matter.
const LEAST_PRICE: u64 = TOP_PRICE >> 10;
/// Prices in a cut have this many bits fewer, so that its rate stays small enough to compare.
const DROPPED_BITS: u32 = 26;
const MAX_SWEEPS: usize = 4096;
/// So many of the widest gaps between prices are tried as the line between 0 and 1.
const GAPS: usize = 3;

struct Metric<'a> {
    graph: &'a Graph,
    shape: Shape,
    /// For each node, the links that leave it with their ends and binding limits.
    arcs: Vec<Vec<(usize, usize, &'a [usize])>>,
}

/// The prices of `guesses` are tried first, since one of them is often the best. The sweeps look
/// at about `work` links.
pub fn cut(graph: &Graph, shape: Shape, guesses: &[Cut], work: usize) -> Cut {
    let arc = |link: usize| (link, graph.links[link].to, graph.binding_limits(link));
    let arcs = (0..graph.nodes()).map(|node| graph.links_from(node).map(arc).collect()).collect();
    let (metric, capacities) = (Metric { graph, shape, arcs }, &graph.capacities[..]);
    let mut used: Vec<_> = metric.arcs.iter().flatten().flat_map(|arc| arc.2).copied().collect();
    used.sort_unstable();
    used.dedup();

    let mut prices = vec![0; capacities.len()];
    used.iter().for_each(|&limit| prices[limit] = TOP_PRICE / capacities[limit]);
    normalise(&mut prices, &used);
    let mut best = metric.cut(&prices.iter().map(|&p| p.min(1)).collect::<Vec<_>>());
    for guess in guesses {
        let mut prices = vec![0; capacities.len()];
        guess.prices.iter().for_each(|&(limit, price)| prices[limit] += price);
        best = best.or_narrower(metric.cut(&prices), capacities);
    }
    // A tree looks at every pair of ranks several times.
    let work_of_trees = match shape.collective {
        Collective::AllGather | Collective::ReduceScatter => 8 * graph.ranks.pow(2),
        _ => 0,
    };
    let work_of_sweep = graph.ranks * (graph.links.len() + work_of_trees);
    let sweeps = (work / work_of_sweep).clamp(4, MAX_SWEEPS);
    let mut done = 0;
    // Each stage is twice as long as the one before, and moves the prices in smaller steps.
    while done < sweeps {
        let length = done.max(4).min(sweeps - done);
        let (mut loads, mut mean) = (vec![0; prices.len()], vec![0; prices.len()]);
        for _ in 0..length {
            metric.sweep(&mut prices, &mut loads, &best, (2 + done as u64 / 32).min(16));
            normalise(&mut prices, &used);
            used.iter().for_each(|&limit| mean[limit] += prices[limit] / length as u64);
        }
        done += length;
        for prices in candidates(&mean, &used) {
            best = best.or_narrower(metric.cut(&prices), capacities);
        }
        // The paths of this stage are a flow. If it all but reaches the bound, none is lower.
        let (capacity, demand) = (best.capacity(capacities), u128::from(best.demand));
        let has_room = |&limit: &usize| {
            995 * u128::from(loads[limit]) * capacity
                <= 1000 * u128::from(capacities[limit]) * demand * length as u128
        };
        if used.iter().all(has_room) {
            break;
        }
    }
    best
}

fn normalise(prices: &mut [u64], used: &[usize]) {
    let top = u128::from(used.iter().map(|&limit| prices[limit]).fold(1, u64::max));
    for &limit in used {
        let price = u128::from(prices[limit]) * u128::from(TOP_PRICE) / top;
        prices[limit] = (price as u64).max(LEAST_PRICE);
    }
}

/// The prices cut to 0 and 1 at their widest gaps, and as they are.
fn candidates(prices: &[u64], used: &[usize]) -> Vec<Vec<u64>> {
    let mut sorted: Vec<_> = used.iter().map(|&limit| prices[limit]).collect();
    sorted.sort_unstable();
    let mut gaps: Vec<_> = sorted.windows(2).map(|pair| (pair[1] - pair[0], pair[1])).collect();
    gaps.sort_unstable_by_key(|&gap| Reverse(gap));
    let above = |&(_, line): &(u64, u64)| prices.iter().map(|&p| u64::from(p >= line)).collect();
    let whole =
        prices.iter().map(|price| price.saturating_sub(LEAST_PRICE) >> DROPPED_BITS).collect();
    gaps.iter().take(GAPS).map(above).chain([whole]).collect()
}

impl Metric<'_> {
    fn paths(&self, origin: usize, prices: &[u64]) -> ShortestPaths {
        let length = |limits: &[usize]| limits.iter().map(|&limit| prices[limit]).sum();
        ShortestPaths::new(self.arcs.len(), origin, None, |node| {
            self.arcs[node].iter().map(|&(link, to, limits)| (link, to, length(limits)))
        })
    }

    fn cut(&self, prices: &[u64]) -> Cut {
        let ranks = self.graph.ranks;
        let distances: Vec<_> = (0..ranks).map(|rank| self.paths(rank, prices).distances).collect();
        let cost = |from: usize, to: usize| distances[from][to];
        let demand = transfers::cheapest(self.shape, cost).iter().map(|&(a, b)| cost(a, b)).sum();
        let is_free = |a, b| cost(a, b) == 0 && cost(b, a) == 0;
        let groups = (0..ranks).map(|a| (0..a).find(|&b| is_free(a, b)).unwrap_or(a)).collect();
        let prices = prices.iter().copied().enumerate().filter(|&(_, price)| price > 0).collect();
        Cut { prices, demand, sides: Sides::Groups(groups) }
    }

    /// Sends all segments along their cheapest ways. A limit that they keep as busy as
    /// `known` allows becomes dearer by about one part in `damping`.
    fn sweep(&self, prices: &mut [u64], loads: &mut [u64], known: &Cut, damping: u64) {
        let Graph { ranks, links, capacities, .. } = self.graph;
        let rate = (known.capacity(capacities) << 16) / u128::from(known.demand * damping);
        let mut carry = |paths: &ShortestPaths, mut segments: Vec<u64>, prices: &mut [u64]| {
            for &(node, link) in paths.arrivals.iter().rev() {
                let load = segments[node];
                segments[links[link].from] += load;
                for &limit in self.graph.binding_limits(link) {
                    loads[limit] += load;
                    let growth = u128::from(load) * rate / u128::from(capacities[limit]);
                    let rise = (u128::from(prices[limit]) * growth.min(1 << 20)) >> 16;
                    prices[limit] = (prices[limit] + rise as u64).min(TOP_PRICE << 10);
                }
            }
        };
        let nodes = self.arcs.len();
        if self.shape.collective == Collective::AllToAll {
            // Each rank sees the prices that those before it have raised, which takes fewer sweeps.
            for origin in 0..*ranks {
                let segments = (0..nodes).map(|node| u64::from(node < *ranks)).collect();
                carry(&self.paths(origin, prices), segments, prices);
            }
            return;
        }
        let paths: Vec<_> = (0..*ranks).map(|rank| self.paths(rank, prices)).collect();
        let mut segments = vec![vec![0; nodes]; *ranks];
        for (from, to) in transfers::cheapest(self.shape, |from, to| paths[from].distances[to]) {
            segments[from][to] += 1;
        }
        paths.iter().zip(segments).for_each(|(paths, segments)| carry(paths, segments, prices));
    }
}
