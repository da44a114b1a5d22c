//! The narrowest cuts for collectives whose chunks are copied or added along trees.

use super::flow::{Network, UNLIMITED};
use super::{Cut, Sides};

/// The narrowest cut if each of `origins` sends a segment to all of `targets`.
///
/// By Edmonds' theorem on branchings, a rate is possible if a source that gives it to every origin
/// can bring it all to each target alone. A flow that falls short shows a cut with a lower rate.
pub fn broadcast_cut(
    network: &mut Network,
    capacities: &[u64],
    ranks: usize,
    is_origin: impl Fn(usize) -> bool,
    is_target: impl Fn(usize) -> bool,
) -> Cut {
    let origins = (0..ranks).filter(|&rank| is_origin(rank)).count() as i64;
    let mut narrowest: Option<Cut> = None;
    for target in (0..ranks).filter(|&rank| is_target(rank)) {
        loop {
            let (capacity, demand) = match &narrowest {
                Some(cut) => (cut.capacity(capacities) as i64, cut.demand),
                None => (UNLIMITED, 1),
            };
            let terminals = |rank| match rank {
                _ if rank == target => (0, UNLIMITED),
                // Every cut that has an earlier target beyond it has been tried.
                _ if rank < target && is_target(rank) => (UNLIMITED, 0),
                _ => (capacity * i64::from(is_origin(rank)), 0),
            };
            let flow = network.flow(capacities, demand, terminals);
            if flow >= capacity.saturating_mul(origins - i64::from(is_origin(target))) {
                break;
            }
            let beyond: Vec<_> = (0..ranks).map(|rank| network.is_beyond_cut(rank)).collect();
            let demand = (0..ranks).filter(|&rank| is_origin(rank) && !beyond[rank]).count() as u64;
            let prices = network.cut_limits().map(|limit| (limit, 1)).collect();
            narrowest = Some(Cut { prices, demand, sides: Sides::Into(beyond) });
        }
    }
    narrowest.expect("some rank needs the data of another")
}

/// The narrowest partition for an all-reduce.
///
/// Between `p` groups of ranks each chunk must cross `2 (p - 1)` times, as rumours must, and a group
/// receives no more than the minimum cut into it.
pub fn partition_cut(network: &mut Network, capacities: &[u64], ranks: usize) -> Cut {
    let mut narrowest = cut_of_groups(network, capacities, (0..ranks).collect());
    while let Some(groups) = narrower_groups(network, capacities, ranks, &narrowest) {
        let cut = cut_of_groups(network, capacities, groups);
        if !cut.is_narrower(&narrowest, capacities) {
            break;
        }
        narrowest = cut;
    }
    narrowest
}

/// `groups` names, for each rank, one rank of its group.
fn cut_of_groups(network: &mut Network, capacities: &[u64], groups: Vec<usize>) -> Cut {
    let (mut prices, mut count) = (Vec::new(), 0);
    for group in (0..groups.len()).filter(|&rank| groups[rank] == rank) {
        let terminals = |rank| if groups[rank] == group { (0, UNLIMITED) } else { (UNLIMITED, 0) };
        network.flow(capacities, 1, terminals);
        prices.extend(network.cut_limits().map(|limit| (limit, 1)));
        count += 1;
    }
    Cut { prices, demand: 2 * (count - 1), sides: Sides::Groups(groups) }
}

/// The partition with the least sum, over its groups, of the capacity into the group less twice the
/// rate of `known`. That is the Dilworth truncation of a submodular function, so adding the ranks
/// greedily finds it, with one minimum cut for each. It is narrower if it beats the single group.
fn narrower_groups(
    network: &mut Network,
    capacities: &[u64],
    ranks: usize,
    known: &Cut,
) -> Option<Vec<usize>> {
    let twice_rate = 2 * known.capacity(capacities) as i64;
    let mut groups: Vec<_> = (0..ranks).collect();
    let mut shares: Vec<i64> = Vec::new();
    for newest in 0..ranks {
        let terminals = |rank| match shares.get(rank) {
            Some(&share) => (-i64::min(share, 0), i64::max(share, 0)),
            None if rank == newest => (0, UNLIMITED),
            None => (UNLIMITED, 0),
        };
        let flow = network.flow(capacities, known.demand, terminals);
        shares.push(flow - twice_rate - shares.iter().map(|&share| share.max(0)).sum::<i64>());
        let mut joins = vec![false; ranks];
        (0..newest).filter(|&r| network.is_beyond_cut(r)).for_each(|r| joins[groups[r]] = true);
        groups.iter_mut().filter(|group| joins[**group]).for_each(|group| *group = newest);
    }
    (shares.iter().sum::<i64>() < -twice_rate).then_some(groups)
}
