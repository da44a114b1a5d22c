//! Fits trees and paths into links that each have room for a whole number of chunks.
//!
//! This is negotiated congestion, as in the routers of circuits. Every chunk takes its cheapest way,
//! even over a full link. After each sweep the overfull links become dearer, and their chunks
//! choose again, until those that have another way have taken it.
//!
//! On buses that overlap, this can miss the tolerance.

mod market;
mod tree;

use oxccl_plan::{Collective, Shape};

use crate::bound::Cut;
use crate::graph::ShortestPaths;
use crate::routes::Routes;
use market::Market;

/// The way of one chunk.
#[derive(Clone, Debug)]
pub struct Trip {
    pub kind: Kind,
    /// The chunk's number within its segment.
    pub chunk: u32,
    pub root: usize,
    /// A path's routes are in order.
    pub routes: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A tree from the root to all ranks.
    Broadcast,
    /// A tree from all ranks to the root.
    Reduce,
    /// A path from the root to this rank.
    Path(usize),
}

/// What has to travel. An all-reduce's broadcast follows the reduce of the same chunk.
pub fn trips(shape: Shape) -> Vec<Trip> {
    let (ranks, root) = (shape.ranks as usize, shape.root as usize);
    let mut trips = Vec::new();
    for chunk in 0..shape.chunks_per_segment {
        let mut add = |kind, root| trips.push(Trip { kind, chunk, root, routes: Vec::new() });
        let others = (1..ranks).map(|distance| (root + distance) % ranks);
        match shape.collective {
            Collective::AllGather => (0..ranks).for_each(|rank| add(Kind::Broadcast, rank)),
            Collective::ReduceScatter => (0..ranks).for_each(|rank| add(Kind::Reduce, rank)),
            Collective::Broadcast => add(Kind::Broadcast, root),
            Collective::Reduce => add(Kind::Reduce, root),
            Collective::AllReduce => {
                let root = chunk as usize * ranks / shape.chunks_per_segment as usize;
                add(Kind::Reduce, root);
                add(Kind::Broadcast, root);
            }
            Collective::Gather => others.for_each(|rank| add(Kind::Path(root), rank)),
            Collective::Scatter => others.for_each(|rank| add(Kind::Path(rank), root)),
            Collective::AllToAll => others.for_each(|distance| {
                (0..ranks).for_each(|rank| add(Kind::Path((rank + distance) % ranks), rank));
            }),
            Collective::Custom => unreachable!("a custom collective has no bound"),
        }
    }
    trips
}

pub struct Packing<'a> {
    pub trips: Vec<Trip>,
    market: Market<'a>,
    sweeps: usize,
}

impl<'a> Packing<'a> {
    /// Gives every trip a first way. `slots` is the room on each limit.
    pub fn new(routes: &'a Routes, shape: Shape, slots: Vec<u64>, cut: &Cut) -> Self {
        let (mut trips, mut market) = (trips(shape), Market::new(routes, slots, cut));
        for index in scattered(trips.len(), 0) {
            trips[index].routes = take_cheapest(&mut market, &trips[index]).0;
        }
        Self { trips, market, sweeps: 0 }
    }

    pub fn loads(&self) -> &[u64] {
        &self.market.loads
    }

    /// The chunks that have no slot.
    pub fn excess(&self) -> u64 {
        self.market.excess()
    }

    /// The routes looked at since the last call.
    pub fn take_work(&mut self) -> u64 {
        std::mem::take(&mut self.market.work)
    }

    /// Raises the prices of overfull limits, and lets the trips that cross one choose again.
    pub fn sweep(&mut self) {
        let Self { trips, market, sweeps } = self;
        *sweeps += 1;
        market.adjust_prices();
        for index in scattered(trips.len(), *sweeps) {
            let trip = &mut trips[index];
            market.work += trip.routes.len() as u64;
            if !market.crosses_excess(&trip.routes) {
                continue;
            }
            if !matches!(trip.kind, Kind::Path(_)) {
                tree::regraft(market, trip);
                if !market.crosses_excess(&trip.routes) {
                    continue;
                }
            }
            let held = market.release(&trip.routes);
            let (routes, cost) = take_cheapest(market, trip);
            if cost <= held {
                trip.routes = routes;
            } else {
                market.release(&routes);
                trip.routes.iter().for_each(|&route| market.take(route));
            }
        }
    }
}

/// Takes a way for a trip that holds none, and gives it with its cost.
fn take_cheapest(market: &mut Market, trip: &Trip) -> (Vec<usize>, u64) {
    let Kind::Path(goal) = trip.kind else { return tree::grow(market, trip) };
    let (routes, mut work) = (market.routes, 0);
    let paths = ShortestPaths::new(routes.ranks, trip.root, Some(goal), |rank| {
        work += routes.out_of[rank].len() as u64 + 32;
        routes.out_of[rank].iter().map(|&route| (route, routes.ends[route].1, market.cost(route)))
    });
    market.work += work;
    let (mut path, mut at) = (Vec::new(), goal);
    for &(rank, route) in paths.arrivals.iter().rev() {
        if rank == at {
            market.take(route);
            path.push(route);
            at = routes.ends[route].0;
        }
    }
    path.reverse();
    (path, paths.distances[goal])
}

/// The numbers below `count`, in an order that differs from sweep to sweep.
fn scattered(count: usize, sweep: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    if sweep > 0 {
        order.sort_by_cached_key(|&index| hash((index as u64) << 32 | sweep as u64));
    }
    order
}

fn hash(value: u64) -> u64 {
    let mixed = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
