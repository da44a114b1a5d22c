//! Reductions in rank order for any number of ranks. Inputs go straight to the rank that adds them,
//! so no partial result ever crosses a link.

use super::direct::{collect, contributions, deal};
use super::{MAX_ARITY, Seat, input, output, peer, scratch, tree};
use crate::{Block, Collective, MAX_OPERANDS, Operand, Step};

/// Scratch for a partial result: enough to hold one-byte elements as `f32`.
pub const PARTIAL_CHUNKS: u32 = 4;

/// Reduces every rank's contribution into `result`. Where one step cannot take them all, each of
/// several goes on from the partial result of the one before.
fn gather_up(seat: Seat, own: Operand, result: impl IntoIterator<Item = Operand>) -> Vec<Step> {
    let (mut steps, mut sources) = (Vec::new(), Vec::new());
    for contribution in contributions(seat, own) {
        if sources.len() == MAX_OPERANDS {
            steps.push(Step::new(sources, [scratch(0)]));
            sources = vec![scratch(0)];
        }
        sources.push(contribution);
    }
    steps.push(Step::new(sources, result));
    steps
}

/// Each rank reduces one share of the data, and sends it to those that need it.
pub fn in_shares(collective: Collective, seat: Seat) -> Block {
    let (own, result) = (input(seat.rank), output(seat.rank));
    let mut steps: Vec<_> = deal(seat).collect();
    match collective {
        Collective::ReduceScatter => steps.extend(gather_up(seat, own, [output(0)])),
        Collective::Reduce if seat.rank != seat.root => {
            steps.extend(gather_up(seat, own, [peer(seat.root)]));
        }
        Collective::Reduce => {
            steps.extend(gather_up(seat, own, [result]).into_iter().chain(collect(seat)));
        }
        _ => {
            let others: Vec<_> = seat.others().map(peer).collect();
            let (first, rest) = others.split_at(others.len().min(MAX_OPERANDS - 1));
            steps.extend(gather_up(seat, own, first.iter().copied().chain([result])));
            steps.extend(rest.chunks(MAX_OPERANDS).map(|to| Step::new([result], to.to_vec())));
            steps.extend(collect(seat));
        }
    }
    Block { steps }
}

/// The root reduces everything. For an all-reduce, the result then goes down a tree.
pub fn at_root(collective: Collective, seat: Seat) -> Block {
    let down = (collective == Collective::AllReduce)
        .then(|| tree::single(Collective::Broadcast, seat, MAX_ARITY).steps.remove(0));
    if seat.rank != seat.root {
        return [Step::new([input(0)], [peer(seat.root)])].into_iter().chain(down).collect();
    }
    let recipients = down.map_or(vec![output(0)], |step| step.destinations.into_vec());
    Block { steps: gather_up(seat, input(0), recipients) }
}
