//! Rings: a rank only receives from the one before it and sends to the one after.
//!
//! Chunk `c` is the one that rank `c` owns: its reduction ends there and its gathering starts there.

use super::{Seat, input, output, peer};
use crate::{Block, Operand, Step};

/// Passes partial sums round until this rank's own chunk is complete, and puts that in `result`.
fn reduce_round(seat: Seat, result: &[Operand]) -> impl Iterator<Item = Step> {
    let (previous, next) = (peer(seat.behind(1)), peer(seat.ahead(1)));
    let start = Step::new([input(seat.behind(1))], [next]);
    let middle =
        (2..seat.ranks).map(move |hops| Step::new([previous, input(seat.behind(hops))], [next]));
    let finish = Step::new([previous, input(seat.rank)], result.iter().copied());
    [start].into_iter().chain(middle).chain([finish])
}

/// Stores the other ranks' chunks as they come round, forwarding all but the next rank's own.
fn gather_round(seat: Seat) -> impl Iterator<Item = Step> {
    let (previous, next) = (peer(seat.behind(1)), peer(seat.ahead(1)));
    (1..seat.ranks).map(move |hops| {
        let onward = (hops + 1 < seat.ranks).then_some(next);
        Step::new([previous], onward.into_iter().chain([output(seat.behind(hops))]))
    })
}

pub fn all_reduce(seat: Seat) -> Block {
    let result = [peer(seat.ahead(1)), output(seat.rank)];
    reduce_round(seat, &result).chain(gather_round(seat)).collect()
}

pub fn reduce_scatter(seat: Seat) -> Block {
    reduce_round(seat, &[output(0)]).collect()
}

pub fn all_gather(seat: Seat) -> Block {
    let start = Step::new([input(0)], [peer(seat.ahead(1)), output(seat.rank)]);
    [start].into_iter().chain(gather_round(seat)).collect()
}
