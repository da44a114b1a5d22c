//! The algorithm that leaves reducing and broadcasting to the NVLink switch.

use super::descriptor::*;
use super::load::Model;
use super::{RankView, input, one_block, output, peer, scratch};
use crate::Collective::*;
use crate::cost::Load;
use crate::{Block, Buffer, Chunk, MAX_FAST_RANKS, Operand, Owners, Step};

/// Between two barriers, each rank sums its share of all inputs, or stores it in all outputs, or both.
pub static NVLS: Descriptor = Descriptor {
    name: "nvls",
    serves: &[
        (AllReduce, 2..=MAX_FAST_RANKS, all_reduce),
        (AllGather, 2..=MAX_FAST_RANKS, all_gather),
        (ReduceScatter, 2..=MAX_FAST_RANKS, reduce_scatter),
    ],
    in_rank_order: &[],
    family: Family::Switch,
    chosen: Chosen::OnSwitch,
    peers: Peers::All,
    layout: |it| Layout { chunks: it.shares(), blocks: 1, channels: 1, scratch: Scratch::None },
    max_instances: Some(|_| 1),
    merges: None,
    load,
};

/// A rank's own share passes the switch too. In an all-reduce, a link then carries one more each way.
fn load(model: &Model) -> Load {
    let chunks = model.ranks + model.phases - 1;
    let local = model.traffic(2, chunks, chunks * model.ranks);
    model.load(local, model.traffic(0, 0, 0), (0, model.largest), false)
}

fn of_all(buffer: Buffer, index: u32) -> Operand {
    Operand::Window(Owners::All, Chunk { buffer, index })
}

fn between_barriers(view: RankView, source: Operand, destination: Operand) -> Vec<Block> {
    let barrier = || {
        let waits = view.others().map(|rank| Step::new([peer(rank)], []));
        [Step::new([scratch(0)], view.others().map(peer))].into_iter().chain(waits)
    };
    one_block(barrier().chain([Step::new([source], [destination])]).chain(barrier()))
}

fn all_reduce(view: RankView) -> Vec<Block> {
    between_barriers(view, of_all(Buffer::Input, view.rank), of_all(Buffer::Output, view.rank))
}

fn all_gather(view: RankView) -> Vec<Block> {
    between_barriers(view, input(0), of_all(Buffer::Output, view.rank))
}

fn reduce_scatter(view: RankView) -> Vec<Block> {
    between_barriers(view, of_all(Buffer::Input, view.rank), output(0))
}
