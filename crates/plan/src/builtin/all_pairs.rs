//! Algorithms in which data goes straight to the rank that needs it.
//!
//! Reductions run in rank order, so that every rank computes the same bits.

use super::descriptor::*;
use super::load::Model;
use super::{RankView, input, one_block, output, peer, tree};
use crate::Collective::*;
use crate::cost::Load;
use crate::{Block, Operand, Program, Step};

/// Every rank sends straight to all that need its data, in one hop.
pub static ONE_SHOT: Descriptor = Descriptor {
    name: "oneshot",
    serves: &[
        (AllReduce, ONE_STEP, all_reduce),
        (AllGather, ONE_STEP, all_gather),
        (ReduceScatter, ONE_STEP, reduce_scatter),
        (Broadcast, ONE_STEP, tree::star),
        (Reduce, ONE_STEP, tree::star),
        (Gather, ANY_RANKS, gather),
        (Scatter, ANY_RANKS, scatter),
    ],
    // A reduce starts with the root's input.
    in_rank_order: &[AllReduce, ReduceScatter],
    family: Family::Other,
    chosen: Chosen::OnFullMesh,
    peers: Peers::All,
    layout: |_| Layout { chunks: 1, blocks: 1, channels: 1, scratch: Scratch::None },
    max_instances: None,
    merges: None,
    load: |model| {
        if model.builtin.collective.is_rooted() { rooted_load(model) } else { load(model, 1) }
    },
};

/// A one-shot reduce-scatter is followed by a one-shot all-gather.
pub static TWO_SHOT: Descriptor = Descriptor {
    name: "twoshot",
    serves: &[(AllReduce, ONE_STEP, two_shot_all_reduce)],
    in_rank_order: &[AllReduce],
    family: Family::Other,
    chosen: Chosen::OnFullMesh,
    peers: Peers::All,
    layout: |it| Layout { chunks: it.shares(), blocks: 1, channels: 1, scratch: Scratch::None },
    max_instances: None,
    merges: None,
    load: |model| load(model, 2),
};

/// Pairs of ranks exchange, round after round.
pub static PAIRWISE: Descriptor = Descriptor {
    name: "pairwise",
    serves: &[(AllToAll, ANY_RANKS, all_to_all)],
    in_rank_order: &[],
    family: Family::Other,
    chosen: Chosen::Anywhere,
    peers: Peers::All,
    layout: |_| Layout { chunks: 1, blocks: 1, channels: 1, scratch: Scratch::None },
    max_instances: None,
    merges: None,
    load: |model| load(model, 1),
};

/// In each of `shots`, every rank sends a chunk to every other.
fn load(model: &Model, shots: u64) -> Load {
    let &Model { ranks, hosts, largest, smallest, .. } = model;
    let local_pairs: u64 = model.host_sizes().map(|size| size * (size - 1)).sum();
    let remote_pairs = ranks * (ranks - 1) - local_pairs;
    let local_hops = if hosts == 1 { shots } else { 0 };
    let local = model.traffic(local_hops, shots * (largest - 1), shots * local_pairs);
    let network = model.traffic(shots, shots * (ranks - smallest), shots * remote_pairs);
    model.load(local, network, (shots * model.crossing_pairs(), largest), false)
}

fn rooted_load(model: &Model) -> Load {
    let cluster = &model.builtin.cluster;
    let near = u64::from(cluster.host(cluster.host_of(model.builtin.root)).size());
    let (local, far) =
        (model.traffic((model.hosts == 1).into(), near - 1, near - 1), model.ranks - near);
    model.load(local, model.traffic(1, far, far), (far, 1), true)
}

/// Every rank's contribution in rank order, this rank's being `own`.
pub fn contributions(view: RankView, own: Operand) -> impl Iterator<Item = Operand> {
    (0..view.ranks).map(move |rank| if rank == view.rank { own } else { peer(rank) })
}

/// Sends each other rank the input chunk that bears its number.
pub fn send_shares(view: RankView) -> impl Iterator<Item = Step> {
    view.others().map(|rank| Step::new([input(rank)], [peer(rank)]))
}

/// Receives from each other rank the output chunk that bears its number.
pub fn receive_shares(view: RankView) -> impl Iterator<Item = Step> {
    view.others().rev().map(|rank| Step::new([peer(rank)], [output(rank)]))
}

fn all_reduce(view: RankView) -> Vec<Block> {
    let send = (view.ranks > 1).then(|| Step::new([input(0)], view.others().map(peer)));
    one_block(send.into_iter().chain([Step::new(contributions(view, input(0)), [output(0)])]))
}

fn two_shot_all_reduce(view: RankView) -> Vec<Block> {
    let everywhere = view.others().map(peer).chain([output(view.rank)]);
    let reduce = Step::new(contributions(view, input(view.rank)), everywhere);
    one_block(send_shares(view).chain([reduce]).chain(receive_shares(view)))
}

fn all_gather(view: RankView) -> Vec<Block> {
    let send = Step::new([input(0)], view.others().map(peer).chain([output(view.rank)]));
    one_block([send].into_iter().chain(receive_shares(view)))
}

fn reduce_scatter(view: RankView) -> Vec<Block> {
    let reduce = Step::new(contributions(view, input(view.rank)), [output(0)]);
    one_block(send_shares(view).chain([reduce]))
}

fn gather(view: RankView) -> Vec<Block> {
    if view.rank != view.root {
        return one_block([Step::new([input(0)], [peer(view.root)])]);
    }
    one_block([Step::new([input(0)], [output(view.rank)])].into_iter().chain(receive_shares(view)))
}

fn scatter(view: RankView) -> Vec<Block> {
    if view.rank != view.root {
        return one_block([Step::new([peer(view.root)], [output(0)])]);
    }
    one_block(send_shares(view).chain([Step::new([input(view.rank)], [output(0)])]))
}

/// In round `r`, the ranks whose numbers add up to `r` exchange. All rounds' sends go first, so
/// that no round waits for another, and the local copy fills the time until the first arrival.
fn all_to_all(view: RankView) -> Vec<Block> {
    let rounds = (0..view.ranks).map(|round| (round + view.ranks - view.rank) % view.ranks);
    let partners = rounds.filter(|&partner| partner != view.rank);
    let sends = partners.clone().map(|partner| Step::new([input(partner)], [peer(partner)]));
    let receives = partners.map(|partner| Step::new([peer(partner)], [output(partner)]));
    one_block(sends.chain([Step::new([input(view.rank)], [output(view.rank)])]).chain(receives))
}

/// Deals the steps of an all-to-all out to `blocks` by round, where they had a block for each instance.
/// With a multiple of `ranks`, each peer has blocks of its own. Every block still sends first.
pub fn deal_by_round(program: &mut Program, rank: u32, ranks: u32, blocks: u32) {
    let instances = std::mem::replace(&mut program.blocks, vec![Block::default(); blocks as usize]);
    let count = instances.len();
    for (instance, block) in instances.into_iter().enumerate() {
        for step in block.steps {
            let partner = step.links().next().map_or(rank, |(_, link)| link.peer);
            let place = ((rank + partner) % ranks) as usize * count + instance;
            program.blocks[place * blocks as usize / (ranks as usize * count)].steps.push(step);
        }
    }
    for block in &mut program.blocks {
        block.steps.sort_by_key(|step| (step.incoming().count(), step.outgoing().count() == 0));
    }
}
