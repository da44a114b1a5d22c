//! Rings: a rank only receives from the one before it and sends to the one after.
//!
//! Each member *owns* at most one chunk: its reduction ends there and its gathering starts there.

use super::{Seat, input, output};
use crate::{Block, Operand, Step};

/// One rank's view of a ring of at least two.
pub struct Ring {
    /// From this rank on.
    members: Vec<u32>,
    channel: u32,
}

impl Ring {
    pub fn new(members: Vec<u32>, channel: u32) -> Self {
        Self { members, channel }
    }

    /// Through all ranks, entering and leaving each host once. Instances do so at different ranks,
    /// and so through different NICs.
    fn of_all(seat: Seat) -> Self {
        let hosts = seat.cluster.hosts().iter();
        let mut members: Vec<_> =
            hosts.flat_map(|host| host.ring(seat.instance, seat.rail())).collect();
        let own = members.iter().position(|&rank| rank == seat.rank);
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
            let sources = (hops > 0).then(|| self.previous()).into_iter();
            let sources = sources.chain([input(chunk_of(owner)?)]);
            Some(match owner == self.members[0] {
                true => Step::new(sources, result.iter().copied()),
                false => Step::new(sources, [self.next()]),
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

pub fn all_reduce(seat: Seat) -> Block {
    let ring = Ring::of_all(seat);
    let result = [ring.next(), output(seat.rank)];
    ring.reduce(Some, &result).into_iter().chain(ring.gather(Some)).collect()
}

pub fn reduce_scatter(seat: Seat) -> Block {
    Block { steps: Ring::of_all(seat).reduce(Some, &[output(0)]) }
}

pub fn all_gather(seat: Seat) -> Block {
    let ring = Ring::of_all(seat);
    let start = Step::new([input(0)], [ring.next(), output(seat.rank)]);
    [start].into_iter().chain(ring.gather(Some)).collect()
}
