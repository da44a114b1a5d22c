//! Looks for the fewest chunks with which a packing comes close to the bound.

use oxccl_plan::{Collective, MAX_CHANNELS, Placement, Plan, Shape};

use crate::bound::{Cut, Cutter};
use crate::messages::Traffic;
use crate::pack::{Kind, Packing, Trip, trips};
use crate::routes::{MAX_ROUTES_PER_PAIR, Routes};
use crate::{Bound, Graph, Paths, Rate, blocks};

/// A packing is given up after so many sweeps that did not lower its excess.
const PATIENCE: u32 = 40;
/// Turning a message into steps takes about as long as looking at so many routes.
const MESSAGE_WORK: u64 = 256;

/// What a plan may take. A limit of 0 counts as 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limits {
    /// The most chunks to a segment.
    pub chunks: u32,
    /// The most blocks on a rank.
    pub blocks: u32,
    /// The most connections from one rank to another.
    pub channels: u32,
    /// How far below the bound a plan may stay, to save chunks.
    pub tolerance_per_mille: u32,
    /// The search ends after looking at about so many routes, if it has any plan by then.
    pub work: u64,
    /// Gives a block at most one link each way, both on one channel, as a plan file must. A rank with
    /// many peers may then need more than `blocks`.
    pub msccl_blocks: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            chunks: 64,
            blocks: 32,
            channels: 32,
            tolerance_per_mille: 10,
            work: 100_000_000,
            msccl_blocks: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Planned {
    pub plan: Plan,
    pub paths: Paths,
    pub rate: Rate,
    /// Hops in the longest chain of messages.
    pub depth: u32,
}

impl Planned {
    /// The placements for which the plan can be verified.
    pub fn placements(&self) -> &'static [Placement] {
        match self.plan.shape.collective {
            Collective::AllToAll => &[Placement::OutOfPlace],
            _ => &[Placement::OutOfPlace, Placement::InPlace],
        }
    }
}

/// Plans the collective that `bound` was found for on this graph: within the tolerance if the limits
/// allow, and otherwise as well as they do.
pub fn plan(graph: &Graph, bound: &Bound, limits: &Limits) -> Planned {
    plan_until(graph, bound, limits, &|| false)
}

/// The same, but once it `should_stop` the search ends with the best plan that it has or the first that it finds.
pub fn plan_until(
    graph: &Graph,
    bound: &Bound,
    limits: &Limits,
    should_stop: &dyn Fn() -> bool,
) -> Planned {
    let channels = limits.channels.clamp(1, MAX_CHANNELS);
    let limits = Limits { chunks: limits.chunks.max(1), channels, ..*limits };
    let routes = Routes::new(graph, MAX_ROUTES_PER_PAIR.min(channels as usize));
    let mut search = Search {
        graph,
        bound,
        routes: &routes,
        cutter: Cutter::new(graph),
        cuts: vec![bound.proof.clone()],
        most_chunks: affordable_chunks(&routes, bound.shape, &limits),
        work: 0,
        should_stop,
        best: None,
    };
    // A share that cannot be had is given up for one halfway to the best so far.
    let mut share = 1000 - u64::from(limits.tolerance_per_mille.min(999));
    let mut missed = share;
    loop {
        let deadline = search.work + limits.work.saturating_sub(search.work) / 3 * 2;
        if !search.reach(share, deadline) {
            missed = share;
        }
        let reached = search.best.as_ref().map(|best| best.rate.per_mille_of(bound.rate));
        share = match reached {
            Some(reached) if reached + 4 > missed || search.is_past(limits.work / 10 * 9) => break,
            Some(reached) => (reached + missed).div_ceil(2),
            None => missed.saturating_sub(1000 - missed).clamp(missed / 2, missed.max(1) - 1),
        };
    }
    let Found { shape, trips, rate } = search.best.expect("the loop ends with a plan");
    let traffic = Traffic::new(&routes, &graph.capacities, shape, &trips);
    let (plan, paths) = blocks::assign(&routes, &traffic, &limits);
    Planned { plan, paths, rate, depth: traffic.depth }
}

/// A first packing and the plan's steps cannot be cut short, so their work limits the chunks.
fn affordable_chunks(routes: &Routes, shape: Shape, limits: &Limits) -> u32 {
    let (ranks, routes) = (routes.ranks as u64, routes.ends.len() as u64);
    let work = |trip: Trip| match trip.kind {
        Kind::Path(_) => 2 * routes / ranks + 4 * MESSAGE_WORK,
        Kind::Broadcast | Kind::Reduce => routes + ranks * (ranks + MESSAGE_WORK),
    };
    let for_each_chunk: u64 = trips(shape).into_iter().map(work).sum();
    (limits.work / 2 / for_each_chunk).clamp(1, limits.chunks.into()) as u32
}

struct Found {
    shape: Shape,
    trips: Vec<Trip>,
    rate: Rate,
}

struct Search<'a> {
    graph: &'a Graph,
    bound: &'a Bound,
    routes: &'a Routes,
    cutter: Cutter,
    /// Cuts that have ruled out some number of chunks, and are quick to try on the next.
    cuts: Vec<Cut>,
    most_chunks: u32,
    work: u64,
    should_stop: &'a dyn Fn() -> bool,
    best: Option<Found>,
}

impl Search<'_> {
    fn is_past(&self, deadline: u64) -> bool {
        self.work >= deadline || (self.should_stop)()
    }

    /// Tries ever more chunks for a share of the bound, in thousandths, until its work is at `deadline`.
    fn reach(&mut self, share: u64, deadline: u64) -> bool {
        let mut chunks = 1;
        while chunks <= self.most_chunks && (!self.is_past(deadline) || self.best.is_none()) {
            let shape = Shape { chunks_per_segment: chunks, ..self.bound.shape };
            let slots = self.slots(shape, share);
            if !self.admits(&slots, chunks) {
                chunks += 1;
            } else if self.pack(shape, slots, self.work.midpoint(deadline)) {
                return true;
            } else {
                chunks += chunks.div_ceil(2);
            }
        }
        false
    }

    /// The chunks that each limit can carry without holding a plan below a share of the bound.
    fn slots(&mut self, shape: Shape, share: u64) -> Vec<u64> {
        self.work += 4 * self.graph.capacities.len() as u64;
        let slots = |&capacity: &u64| {
            let alone = Rate::of_load(shape, capacity, 1).per_mille_of(self.bound.rate);
            alone.checked_div(share).unwrap_or(u64::MAX).min(1 << 24)
        };
        self.graph.capacities.iter().map(slots).collect()
    }

    fn admits(&mut self, slots: &[u64], chunks: u32) -> bool {
        if !self.cuts.iter().all(|cut| cut.admits(slots, chunks)) {
            return false;
        }
        let cut =
            self.cutter.narrowest(self.bound.shape, slots).filter(|cut| !cut.admits(slots, chunks));
        self.work += self.cutter.take_work();
        cut.map(|cut| self.cuts.push(cut)).is_none()
    }

    /// Says whether all trips found slots. A packing that fails may still be the best so far.
    fn pack(&mut self, shape: Shape, slots: Vec<u64>, deadline: u64) -> bool {
        let mut packing = Packing::new(self.routes, shape, slots, &self.bound.proof);
        let (mut least, mut idle) = (u64::MAX, 0);
        loop {
            self.work += packing.take_work();
            let rate = Rate::of_loads(shape, &self.graph.capacities, packing.loads());
            let rate = rate.expect("some rank sends to another");
            if self.best.as_ref().is_none_or(|best| rate > best.rate) {
                self.best = Some(Found { shape, trips: packing.trips.clone(), rate });
            }
            let excess = packing.excess();
            (least, idle) = if excess < least { (excess, 0) } else { (least, idle + 1) };
            if excess == 0 || idle >= PATIENCE || self.is_past(deadline) {
                return excess == 0;
            }
            packing.sweep();
        }
    }
}
