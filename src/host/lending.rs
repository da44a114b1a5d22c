//! Which launches may [lend](super::loans) their input rather than copy it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use oxccl_plan::{Buffer, Chunk, Program};

use super::code::{Instruction, links_in};
use super::copy::UNCACHEABLE_BYTES;
use super::links::Links;
use super::loans::{Lendable, heap};
use crate::arithmetic::Scale;
use crate::launch::Launch;

/// A lender waits for its loans to come back, which must cost less than copying a chunk.
pub const SHORTEST_LOAN: usize = 8 << 10;
/// With more ranks than cores, that wait is a switch of processes.
const SHORTEST_CROWDED_LOAN: usize = 64 << 10;

/// What a schedule would lend.
pub struct Lending {
    /// From the first input chunk that it only sends to the last.
    chunks: RangeInclusive<Chunk>,
    senders: Vec<u32>,
    /// Whether this rank reduces one of those chunks as well.
    is_contended: bool,
    results: Vec<Chunk>,
}

impl Lending {
    pub fn of<'a>(program: &Program, code: impl Iterator<Item = &'a Instruction>) -> Option<Self> {
        let (mut lent, mut senders) = (BTreeSet::new(), BTreeSet::new());
        for instruction in code {
            if let Some(chunk) = instruction.sent_input() {
                lent.insert(chunk);
                senders.extend(links_in(&instruction.destinations));
            }
        }
        let steps = || program.steps().map(|(_, step)| step);
        let mut reduced =
            steps().filter(|step| step.sources.len() > 1).flat_map(|step| step.reads());
        let written = steps().flat_map(|step| step.writes());
        Some(Self {
            chunks: *lent.first()?..=*lent.last()?,
            senders: senders.into_iter().collect(),
            is_contended: reduced.any(|chunk| lent.contains(&chunk)),
            results: written.filter(|chunk| chunk.buffer == Buffer::Output).collect(),
        })
    }

    /// Where the launch's input lies, if lending it is possible and pays.
    #[inline]
    pub fn locate(&self, launch: &Launch, crowded: bool) -> Option<Lendable> {
        let shortest = match (self.is_contended, crowded) {
            // Two cores that read the same fresh lines at once take them from each other.
            (true, _) => UNCACHEABLE_BYTES,
            (_, true) => SHORTEST_CROWDED_LOAN,
            _ => SHORTEST_LOAN,
        };
        let is_worthwhile = launch.geometry.chunk_bytes >= shortest;
        (is_worthwhile && launch.arithmetic.scale == Scale::None)
            .then(|| self.if_unchanging(launch))?
    }

    fn if_unchanging(&self, launch: &Launch) -> Option<Lendable> {
        let (geometry, chunks) = (launch.geometry, launch.routine.schedule.chunks_per_segment);
        let offset = |chunk: &Chunk| geometry.offset(*chunk, chunks, 0);
        let start = launch.input + offset(self.chunks.start());
        let end = launch.input + offset(self.chunks.end()) + geometry.chunk_bytes;
        let mut results = self.results.iter().map(|chunk| launch.output + offset(chunk));
        heap::locate(start, end - start).filter(|_| {
            results.all(|result| end <= result || result + geometry.chunk_bytes <= start)
        })
    }

    /// A launch is not over until this says no.
    pub fn has_loans_out(&self, links: &mut Links) -> bool {
        self.senders.iter().any(|&sender| links.sender_mut(sender).has_loans_out())
    }
}
