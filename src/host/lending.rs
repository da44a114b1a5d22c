//! Which jobs may [lend](super::loans) their input rather than copy it.
//!
//! A chunk is still copied if the call overwrites or scales it, since the peer would read other values.
//! A step that sends several chunks, or that also uses the network, is not worth the code.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use oxccl_plan::{Chunk, Program};

use super::instruction::{Instruction, links_in};
use super::job::Job;
use super::links::Links;
use super::loans::{Lendable, heap};
use crate::base::arithmetic::Scale;

/// A lender waits for its loans to come back, which must cost less than copying a chunk.
pub const SHORTEST_LOAN: usize = 8 << 10;
/// With more ranks than cores, that wait is a switch of processes.
const SHORTEST_CROWDED_LOAN: usize = 64 << 10;

/// What a schedule would lend.
pub struct Lending {
    /// The input chunks that it only sends, in runs. There is at least one.
    runs: Vec<RangeInclusive<Chunk>>,
    senders: Vec<u32>,
    /// A chunk is worth lending from this size on.
    least_bytes: usize,
    results: BTreeSet<Chunk>,
}

impl Lending {
    /// `results` are the chunks of the output that it writes.
    pub fn of<'a>(
        program: &Program,
        code: impl Iterator<Item = &'a Instruction>,
        results: BTreeSet<Chunk>,
        uncacheable_chunk_bytes: usize,
    ) -> Option<Self> {
        let (mut lent, mut senders) = (BTreeSet::new(), BTreeSet::new());
        for instruction in code {
            if let Some(chunk) = instruction.sent_input() {
                lent.insert(chunk);
                senders.extend(links_in(&instruction.destinations));
            }
        }
        let reductions =
            program.steps().map(|(_, step)| step).filter(|step| step.sources.len() > 1);
        // Two cores that read the same cached lines at once take them from each other.
        let is_contended =
            reductions.flat_map(|step| step.reads()).any(|chunk| lent.contains(&chunk));
        let lent = Vec::from_iter(lent);
        let runs = lent.chunk_by(|a, b| a.plus(1) == *b).map(|run| run[0]..=run[run.len() - 1]);
        (!lent.is_empty()).then(|| Self {
            runs: runs.collect(),
            senders: senders.into_iter().collect(),
            least_bytes: if is_contended { uncacheable_chunk_bytes } else { 0 },
            results,
        })
    }

    /// Gives where the job's input lies, if lending it is possible and pays.
    #[inline]
    pub fn locate(&self, job: &Job, crowded: bool) -> Option<Lendable> {
        let shortest = if crowded { SHORTEST_CROWDED_LOAN } else { SHORTEST_LOAN };
        let is_worthwhile = job.geometry.chunk_bytes >= shortest.max(self.least_bytes);
        (is_worthwhile && job.arithmetic.scale == Scale::None).then(|| self.if_unchanging(job))?
    }

    fn if_unchanging(&self, job: &Job) -> Option<Lendable> {
        let (geometry, offset) = (job.geometry, |chunk: &Chunk| job.offset(*chunk, 0));
        let spans = self.runs.iter().map(|run| {
            job.input + offset(run.start())..job.input + offset(run.end()) + geometry.chunk_bytes
        });
        let whole = spans.clone().next()?.start..spans.clone().next_back()?.end;
        let overlaps =
            |lent: &Range<usize>, at| at < lent.end && lent.start < at + geometry.chunk_bytes;
        let is_overwritten = |at| overlaps(&whole, at) && spans.clone().any(|it| overlaps(&it, at));
        let mut results = self.results.iter().map(|chunk| job.output + offset(chunk));
        heap::locate(whole.start, whole.len()).filter(|_| !results.any(is_overwritten))
    }

    /// A job is not over until this says no.
    pub fn has_loans_out(&self, links: &mut Links) -> bool {
        self.senders.iter().any(|&sender| links.sender_mut(sender).has_loans_out())
    }
}
