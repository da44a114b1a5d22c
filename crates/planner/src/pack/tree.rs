//! Cheap, shallow spanning trees.

use super::market::{Market, UNIT};
use super::{Kind, Trip};
use crate::routes::Routes;

/// What a route costs more for each hop between its parent and the root.
const LEVEL: u64 = UNIT / 4;
/// An offer is taken without another look at its rivals if it has risen by no more than this.
const STALENESS: u64 = UNIT / 4;

/// The routes as a tree sees them: from parent to child, whichever way its data flows.
#[derive(Clone, Copy)]
struct Edges<'a> {
    routes: &'a Routes,
    outwards: bool,
}

impl<'a> Edges<'a> {
    fn new(routes: &'a Routes, trip: &Trip) -> Self {
        Self { routes, outwards: trip.kind == Kind::Broadcast }
    }

    fn parent(self, route: usize) -> usize {
        let (sender, receiver) = self.routes.ends[route];
        if self.outwards { sender } else { receiver }
    }

    fn child(self, route: usize) -> usize {
        let (sender, receiver) = self.routes.ends[route];
        if self.outwards { receiver } else { sender }
    }

    fn to_children(self, rank: usize) -> &'a [usize] {
        if self.outwards { &self.routes.out_of[rank] } else { &self.routes.into[rank] }
    }

    fn to_parents(self, rank: usize) -> &'a [usize] {
        if self.outwards { &self.routes.into[rank] } else { &self.routes.out_of[rank] }
    }
}

/// Takes a new tree by Prim's method, and gives it with its cost.
pub fn grow(market: &mut Market, trip: &Trip) -> (Vec<usize>, u64) {
    let (edges, ranks) = (Edges::new(market.routes, trip), market.routes.ranks);
    let mut depths = vec![None; ranks];
    // For each rank, the best offer that it has had. Taking a route may since have raised it.
    let mut offers = vec![(u64::MAX, 0); ranks];
    let mut waiting: Vec<_> = (1..ranks).map(|distance| (trip.root + distance) % ranks).collect();
    let (mut tree, mut cost) = (Vec::with_capacity(ranks), 0);
    let (mut newest, mut depth) = (trip.root, 0);
    while !waiting.is_empty() {
        depths[newest] = Some(depth);
        let offer = |market: &Market, route| {
            Some((market.cost(route) + LEVEL * depths[edges.parent(route)]?, route))
        };
        market.work += edges.to_children(newest).len() as u64;
        for &route in edges.to_children(newest) {
            let child = edges.child(route);
            if depths[child].is_none() {
                offers[child] = offers[child].min((market.cost(route) + LEVEL * depth, route));
            }
        }
        let at = loop {
            market.work += waiting.len() as u64 / 2;
            let at = (0..waiting.len()).min_by_key(|&at| offers[waiting[at]].0).unwrap_or(0);
            let (rank, (known, route)) = (waiting[at], offers[waiting[at]]);
            if offer(market, route).is_some_and(|(now, _)| now <= known + STALENESS) {
                break at;
            }
            market.work += edges.to_parents(rank).len() as u64;
            let best = edges.to_parents(rank).iter().filter_map(|&r| offer(market, r)).min();
            offers[rank] = best.expect("the root reaches every rank");
        };
        newest = waiting.remove(at);
        let route = offers[newest].1;
        depth = depths[edges.parent(route)].map_or(0, |depth| depth + 1);
        cost += market.cost(route);
        market.take(route);
        tree.push(route);
    }
    (tree, cost)
}

/// Moves each subtree that hangs from an overfull route to its cheapest parent.
pub fn regraft(market: &mut Market, trip: &mut Trip) {
    let edges = Edges::new(market.routes, trip);
    let mut parents = vec![trip.root; market.routes.ranks];
    trip.routes.iter().for_each(|&route| parents[edges.child(route)] = edges.parent(route));
    for held in &mut trip.routes {
        if !market.crosses_excess(&[*held]) {
            continue;
        }
        let child = edges.child(*held);
        // A rank below the child has no depth, since it cannot become its parent.
        let depth = |mut rank| {
            let mut depth = 0;
            while rank != trip.root && rank != child {
                (rank, depth) = (parents[rank], depth + 1);
            }
            (rank != child).then_some(depth)
        };
        market.release(&[*held]);
        market.work += 2 * edges.to_parents(child).len() as u64;
        let mut least = u64::MAX;
        for &route in edges.to_parents(child) {
            let cost = market.cost(route);
            if cost < least
                && let Some(depth) = depth(edges.parent(route))
                && cost + LEVEL * depth < least
            {
                (least, *held) = (cost + LEVEL * depth, route);
            }
        }
        market.take(*held);
        parents[child] = edges.parent(*held);
    }
}
