//! Rings: a rank only receives from the one before it and sends to the one after.
//!
//! Each member *owns* at most one chunk: its reduction ends there and its gathering starts there.

use super::descriptor::*;
use super::load::Model;
use super::{RankView, holding, input, one_block, output, tree};
use crate::Collective::*;
use crate::cost::{Load, Traffic};
use crate::{Block, Operand, Step};

/// A rooted collective runs along a chain, which is a ring cut open at the root.
pub static RING: Descriptor = Descriptor {
    name: "ring",
    serves: &[
        (AllReduce, TWO_OR_MORE, all_reduce),
        (AllGather, TWO_OR_MORE, all_gather),
        (ReduceScatter, TWO_OR_MORE, reduce_scatter),
        (Broadcast, TWO_OR_MORE, tree::chain),
        (Reduce, TWO_OR_MORE, tree::chain),
    ],
    in_rank_order: &[],
    family: Family::Ring,
    chosen: Chosen::Anywhere,
    peers: Peers::Next,
    layout: |it| Layout { chunks: it.shares(), blocks: 1, channels: 1, scratch: Scratch::None },
    max_instances: None,
    merges: None,
    load,
};

fn load(model: &Model) -> Load {
    let &Model { ranks, hosts, smallest, phases, .. } = model;
    // A rank has the network link of only some instances.
    let exits = smallest.min(model.builtin.instances.into()) as f64;
    let shared = |network: Traffic| Traffic { busiest: network.busiest / exits, ..network };
    if model.builtin.collective.is_rooted() {
        let chain = |hops| model.traffic(hops, 1, hops);
        return model.load(chain(ranks - hosts), shared(chain(hosts - 1)), (1, 1), true);
    }
    let (steps, crossings) = (phases * (ranks - 1), if hosts > 1 { hosts } else { 0 });
    let far_hops = (steps * crossings).div_ceil(ranks);
    let local = model.traffic(steps - far_hops, steps, steps * (ranks - crossings));
    model.load(local, shared(model.traffic(far_hops, steps, steps * crossings)), (steps, 1), false)
}

/// One rank's view of a ring of at least two.
pub struct Ring {
    /// The ranks in the ring's order, from this rank on.
    members: Vec<u32>,
    channel: u32,
}

impl Ring {
    pub fn new(members: Vec<u32>, channel: u32) -> Self {
        Self { members, channel }
    }

    /// Makes a ring of all ranks that enters and leaves each host once. Instances do so at different
    /// ranks, and so through different NICs.
    fn of_all(view: RankView) -> Self {
        let mut members = view.cluster.ring(view.instance, 0, view.rail());
        let own = members.iter().position(|&rank| rank == view.rank);
        members.rotate_left(own.expect("a ring has every rank"));
        Self::new(members, 0)
    }

    pub fn next(&self) -> Operand {
        Operand::link(self.members[1], self.channel)
    }

    fn previous(&self) -> Operand {
        Operand::link(self.members[self.members.len() - 1], self.channel)
    }

    /// Passes partial sums round until this rank's own chunk is complete, and puts that in `result`.
    pub fn reduce(&self, chunk_of: impl Fn(u32) -> Option<u32>, result: &[Operand]) -> Vec<Step> {
        let step = |(hops, &owner): (usize, &u32)| {
            let sources = (hops > 0).then(|| (self.previous(), hops as u32)).into_iter();
            let sources = sources.chain([(input(chunk_of(owner)?), 1)]);
            Some(match owner == self.members[0] {
                true => holding(sources, result.iter().copied()),
                false => holding(sources, [self.next()]),
            })
        };
        self.members.iter().rev().enumerate().filter_map(step).collect()
    }

    /// Stores the other members' chunks as they come round, forwarding all but the next one's own.
    pub fn gather(&self, chunk_of: impl Fn(u32) -> Option<u32>) -> Vec<Step> {
        let step = |&owner: &u32| {
            let onward = (owner != self.members[1]).then(|| self.next());
            Some(Step::new([self.previous()], onward.into_iter().chain([output(chunk_of(owner)?)])))
        };
        self.members[1..].iter().rev().filter_map(step).collect()
    }
}

fn all_reduce(view: RankView) -> Vec<Block> {
    let ring = Ring::of_all(view);
    let result = [ring.next(), output(view.rank)];
    one_block(ring.reduce(Some, &result).into_iter().chain(ring.gather(Some)))
}

fn reduce_scatter(view: RankView) -> Vec<Block> {
    one_block(Ring::of_all(view).reduce(Some, &[output(0)]))
}

fn all_gather(view: RankView) -> Vec<Block> {
    let ring = Ring::of_all(view);
    let start = Step::new([input(0)], [ring.next(), output(view.rank)]);
    one_block([start].into_iter().chain(ring.gather(Some)))
}
