//! Reductions in rank order for any number of ranks. Inputs go straight to the rank that adds them,
//! so no partial result ever crosses a link.

use super::all_pairs::{contributions, receive_shares, send_shares};
use super::descriptor::*;
use super::load::Model;
use super::{
    Algorithm, MAX_ARITY, RankView, holding, input, one_block, output, peer, scratch, tree,
};
use crate::Collective::*;
use crate::cost::{Load, Traffic};
use crate::{Block, MAX_OPERANDS, Operand, Step};

/// So many scratch chunks hold a partial result of one-byte elements as `f32`.
pub const PARTIAL_CHUNKS: u32 = 4;

/// Each rank reduces one share of the data, and sends it to those that need it.
pub static ORDERED: Descriptor = Descriptor {
    name: "ordered",
    serves: &[
        (AllReduce, ANY_RANKS, all_reduce),
        (ReduceScatter, ANY_RANKS, reduce_scatter),
        (Reduce, ANY_RANKS, reduce),
    ],
    in_rank_order: &[AllReduce, ReduceScatter, Reduce],
    family: Family::Other,
    chosen: Chosen::ForItsOrder,
    peers: Peers::All,
    layout: |it| {
        let chunks = if it.collective == ReduceScatter { 1 } else { it.cluster.ranks() };
        Layout { chunks, blocks: 1, channels: 1, scratch: Scratch::Partial }
    },
    max_instances: None,
    merges: None,
    load,
};

/// The root reduces everything. The result of an all-reduce then goes down a tree.
pub static STAR: Descriptor = Descriptor {
    name: "star",
    serves: &[(AllReduce, ANY_RANKS, at_root), (Reduce, ANY_RANKS, at_root)],
    in_rank_order: &[AllReduce, Reduce],
    family: Family::Other,
    chosen: Chosen::ForItsOrder,
    peers: Peers::All,
    layout: |_| Layout { chunks: 1, blocks: 1, channels: 1, scratch: Scratch::Partial },
    max_instances: None,
    merges: None,
    load: star_load,
};

fn load(model: &Model) -> Load {
    let shares = model.load_of(Algorithm::OneShot, ReduceScatter);
    match model.builtin.collective {
        AllReduce => model.load_of(Algorithm::TwoShot, AllReduce),
        Reduce => shares.then(model.load_of(Algorithm::OneShot, Gather)),
        _ => shares,
    }
}

fn star_load(model: &Model) -> Load {
    let up = model.load_of(Algorithm::OneShot, Reduce);
    if model.builtin.collective == Reduce {
        return up;
    }
    // The root receives on the way up, and sends less than that on the way down.
    let both = up.then(model.load_of(Algorithm::Tree { arity: MAX_ARITY }, Broadcast));
    let local = Traffic { busiest: up.local.busiest, ..both.local };
    let network = Traffic { busiest: up.network.busiest, ..both.network };
    Load { local, network, crossing_chunks: up.crossing_chunks, ..both }
}

/// Reduces every rank's contribution into `result`.
fn sum(view: RankView, own: Operand, result: impl IntoIterator<Item = Operand>) -> Vec<Step> {
    sum_of(contributions(view, own).map(|contribution| (contribution, 1)), result)
}

/// Reduces `terms`, each of which holds so many ranks, into `result`. Where one step cannot take them
/// all, each of several goes on from the partial result of the one before.
pub fn sum_of(
    terms: impl Iterator<Item = (Operand, u32)>,
    result: impl IntoIterator<Item = Operand>,
) -> Vec<Step> {
    let (mut steps, mut sources, mut added) = (Vec::new(), Vec::new(), 0);
    for term in terms {
        if sources.len() == MAX_OPERANDS {
            steps.push(holding(sources, [scratch(0)]));
            sources = vec![(scratch(0), added)];
        }
        sources.push(term);
        added += term.1;
    }
    steps.push(holding(sources, result));
    steps
}

fn reduce_scatter(view: RankView) -> Vec<Block> {
    one_block(send_shares(view).chain(sum(view, input(view.rank), [output(0)])))
}

fn reduce(view: RankView) -> Vec<Block> {
    let is_root = view.rank == view.root;
    let result = if is_root { output(view.rank) } else { peer(view.root) };
    let receives = receive_shares(view).filter(|_| is_root);
    one_block(send_shares(view).chain(sum(view, input(view.rank), [result])).chain(receives))
}

fn all_reduce(view: RankView) -> Vec<Block> {
    let (result, others) = (output(view.rank), Vec::from_iter(view.others().map(peer)));
    let (first, rest) = others.split_at(others.len().min(MAX_OPERANDS - 1));
    let sum = sum(view, input(view.rank), first.iter().copied().chain([result]));
    let sends = rest.chunks(MAX_OPERANDS).map(|to| Step::new([result], to.to_vec()));
    one_block(send_shares(view).chain(sum).chain(sends).chain(receive_shares(view)))
}

fn at_root(view: RankView) -> Vec<Block> {
    let broadcast = RankView { collective: Broadcast, ..view };
    let down = (view.collective == AllReduce).then(|| tree::steps(broadcast, MAX_ARITY).remove(0));
    if view.rank != view.root {
        return one_block([Step::new([input(0)], [peer(view.root)])].into_iter().chain(down));
    }
    let recipients = down.map_or(vec![output(0)], |step| step.destinations.into_vec());
    one_block(sum(view, input(0), recipients))
}
