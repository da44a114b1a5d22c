//! Algorithms in which data goes straight to the rank that needs it.
//!
//! Reductions run in rank order, so that every rank computes the same bits.

use super::{Seat, input, output, peer};
use crate::{Block, Operand, Step};

/// Every rank's contribution in rank order, this rank's being `own`.
pub(super) fn contributions(seat: Seat, own: Operand) -> impl Iterator<Item = Operand> {
    (0..seat.ranks).map(move |rank| if rank == seat.rank { own } else { peer(rank) })
}

/// Sends each other rank the input chunk that bears its number.
pub(super) fn deal(seat: Seat) -> impl Iterator<Item = Step> {
    seat.others().map(|rank| Step::new([input(rank)], [peer(rank)]))
}

/// Receives from each other rank the output chunk that bears its number.
pub(super) fn collect(seat: Seat) -> impl Iterator<Item = Step> {
    seat.others().rev().map(|rank| Step::new([peer(rank)], [output(rank)]))
}

pub fn all_reduce(seat: Seat) -> Block {
    let share = (seat.ranks > 1).then(|| Step::new([input(0)], seat.others().map(peer)));
    share.into_iter().chain([Step::new(contributions(seat, input(0)), [output(0)])]).collect()
}

pub fn two_shot_all_reduce(seat: Seat) -> Block {
    let everywhere = seat.others().map(peer).chain([output(seat.rank)]);
    let reduce = Step::new(contributions(seat, input(seat.rank)), everywhere);
    deal(seat).chain([reduce]).chain(collect(seat)).collect()
}

pub fn all_gather(seat: Seat) -> Block {
    let share = Step::new([input(0)], seat.others().map(peer).chain([output(seat.rank)]));
    [share].into_iter().chain(collect(seat)).collect()
}

pub fn reduce_scatter(seat: Seat) -> Block {
    deal(seat).chain([Step::new(contributions(seat, input(seat.rank)), [output(0)])]).collect()
}

pub fn gather(seat: Seat) -> Block {
    if seat.rank != seat.root {
        return [Step::new([input(0)], [peer(seat.root)])].into_iter().collect();
    }
    [Step::new([input(0)], [output(seat.rank)])].into_iter().chain(collect(seat)).collect()
}

pub fn scatter(seat: Seat) -> Block {
    if seat.rank != seat.root {
        return [Step::new([peer(seat.root)], [output(0)])].into_iter().collect();
    }
    deal(seat).chain([Step::new([input(seat.rank)], [output(0)])]).collect()
}

/// In round `r`, the ranks whose numbers add up to `r` exchange. All rounds' sends go first, so
/// that no round waits for another, and the local copy fills the time until the first arrival.
pub fn all_to_all(seat: Seat) -> Block {
    let rounds = (0..seat.ranks).map(|round| (round + seat.ranks - seat.rank) % seat.ranks);
    let partners = rounds.filter(|&partner| partner != seat.rank);
    let sends = partners.clone().map(|partner| Step::new([input(partner)], [peer(partner)]));
    let receives = partners.map(|partner| Step::new([peer(partner)], [output(partner)]));
    sends.chain([Step::new([input(seat.rank)], [output(seat.rank)])]).chain(receives).collect()
}
