//! What a traced program computes: compared with its collective, or written down if it is custom.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::builder::within;
use super::contents::{Content, Origin};
use super::{Builder, Error, Span};
use crate::outcome::{Outcome, Run, Sum};
use crate::verify::limits::MAX_TRAFFIC;
use crate::verify::promised;
use crate::{Collective, Placement};

impl Builder {
    /// The outputs that do not hold what the collective promises, each blamed on the operation
    /// that last wrote it. A custom collective promises nothing.
    pub fn mismatches(&self) -> impl Iterator<Item = Error> {
        // Ranks mostly share their sums, which are long to compare.
        let mut right_sums = FxHashSet::default();
        self.outputs().filter_map(move |output| {
            let (ranks, index) = promised(self.shape(), output.rank, output.index)?;
            let held = self.content(output);
            let right = held.is_some_and(|held| match ranks.len() {
                1 => held == self.contents.of(Origin { rank: ranks.start, index }),
                _ if right_sums.contains(&(held, index)) => true,
                _ => self.is_sum(held, ranks.clone(), index) && right_sums.insert((held, index)),
            });
            (!right).then(|| self.mismatch(output, ranks, index))
        })
    }

    fn is_sum(&self, held: Content, ranks: Range<u32>, index: u32) -> bool {
        self.contents.term_count(held) as usize == ranks.len()
            && self.sorted_terms(held).into_iter().eq(ranks.map(|rank| Origin { rank, index }))
    }

    fn mismatch(&self, output: Span, ranks: Range<u32>, index: u32) -> Error {
        let held = self.content(output);
        let wanted = match ranks.len() {
            1 => Origin { rank: ranks.start, index }.to_string(),
            _ => {
                let flaw = held.and_then(|held| self.flaw(held, ranks, index));
                format!("the sum of every rank's input[{index}]{}", flaw.unwrap_or_default())
            }
        };
        let (name, held) = (self.name(output), self.contents.describe(held));
        let message = format!("{name} ends up holding {held}, but should hold {wanted}");
        Error { operation: self.last_write(output), ..Error::new(message) }
    }

    /// One term that a sum has too often or lacks.
    fn flaw(&self, held: Content, ranks: Range<u32>, index: u32) -> Option<String> {
        let mut seen = vec![false; ranks.len()];
        for term in self.contents.terms(held) {
            if term.index != index {
                return Some(format!(": {term} does not belong"));
            }
            if std::mem::replace(&mut seen[term.rank as usize], true) {
                return Some(format!(": {term} counts more than once"));
            }
        }
        let rank = seen.iter().position(|seen| !seen)? as u32;
        Some(format!(": {} is missing", Origin { rank, index }))
    }

    /// What a custom program leaves in its outputs, with each chunk cut into `instances`.
    pub(super) fn outcome(&self, instances: u32) -> Result<Option<Outcome>, Error> {
        if self.shape().collective != Collective::Custom {
            return Ok(None);
        }
        let mut holders: Vec<(Content, Vec<Origin>)> = Vec::new();
        let mut positions = FxHashMap::default();
        let mut terms = 0;
        for output in self.outputs() {
            let place = Origin { rank: output.rank, index: output.index };
            let in_place = self.placement() == Placement::InPlace;
            let before = in_place.then(|| self.contents.of(place));
            let Some(held) = self.content(output).filter(|&held| Some(held) != before) else {
                continue;
            };
            let position = *positions.entry(held).or_insert_with(|| {
                terms += u64::from(self.contents.term_count(held));
                holders.push((held, Vec::new()));
                holders.len() - 1
            });
            holders[position].1.push(place);
        }
        within(MAX_TRAFFIC, terms.saturating_mul(instances.into()), "terms in its results")?;
        let sums = holders.into_iter().map(|(held, places)| Sum {
            count: instances,
            inputs: runs(self.sorted_terms(held), instances),
            outputs: runs(places, instances),
        });
        Ok(Some(Outcome { sums: sums.collect() }))
    }

    fn sorted_terms(&self, content: Content) -> Vec<Origin> {
        let mut terms: Vec<_> = self.contents.terms(content).collect();
        terms.sort_unstable();
        terms
    }
}

fn runs(mut chunks: Vec<Origin>, instances: u32) -> Vec<Run> {
    chunks.sort_unstable_by_key(|chunk| (chunk.index, chunk.rank));
    let neighbours = chunks.chunk_by(|a, b| a.index == b.index && a.rank + 1 == b.rank);
    let run = |run: &[Origin]| Run {
        ranks: run[0].rank..run[0].rank + run.len() as u32,
        index: run[0].index * instances,
    };
    neighbours.map(run).collect()
}
