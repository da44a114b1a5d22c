//! Works out who waited for whom. Ranks go by their places in the summary, and times are in microseconds.

use std::collections::HashMap;
use std::ops::Range;

use super::timeline::{Match, Outcome, Slice};

/// Bounds the search where threads of a rank wait side by side, and so can form cycles.
const MAX_DEPTH: usize = 64;
/// It is a share of a call's time, so that a long wait is not lost to a small error.
const CLOCK_SLACK: f64 = 0.1;

/// When each rank came to each call of one communicator, the earliest first.
pub struct Arrivals(HashMap<Match, Vec<(f64, usize)>>);

impl Arrivals {
    pub fn new<'a>(slices: impl Iterator<Item = (usize, &'a Slice)>) -> Self {
        let mut all = HashMap::<_, Vec<_>>::new();
        let has_time = |it: &Slice| matches!(it.outcome, Outcome::Finished | Outcome::Unfinished);
        for (rank, slice) in slices.filter(|(_, slice)| has_time(slice)) {
            for &found in &slice.matches {
                all.entry(found).or_default().push((slice.time.start, rank));
            }
        }
        all.values_mut().for_each(|times| times.sort_by(|a, b| a.0.total_cmp(&b.0)));
        Self(all)
    }

    /// A call waited for the last rank that it needed. One that came after its end was not needed, unless
    /// it must have been, or came so soon after that clocks may be to blame.
    pub fn wait_of(&self, slice: &Slice) -> Option<Wait> {
        let Range { start, end } = slice.time;
        let latest =
            if needs_all(slice) { f64::INFINITY } else { end + (end - start) * CLOCK_SLACK };
        let last_needed = |found| {
            let times = self.0.get(found)?;
            times[..times.partition_point(|(time, _)| *time <= latest)].last()
        };
        let last = slice.matches.iter().filter_map(last_needed).max_by(|a, b| a.0.total_cmp(&b.0));
        let &(arrival, awaited) = last.filter(|(time, _)| *time > start)?;
        Some(Wait { time: start..arrival.min(end), awaited })
    }

    /// Gives by how much a call ended before a rank came that it needs, which only clocks explain.
    pub fn skew(&self, slice: &Slice) -> f64 {
        let needed = slice.matches.iter().filter(|_| needs_all(slice));
        let last = needed.filter_map(|found| self.0.get(found)?.last());
        last.map(|(time, _)| time - slice.time.end).fold(0.0, f64::max)
    }
}

/// Whether a call cannot end before all its ranks have come. A group may hold empty calls, which can.
fn needs_all(slice: &Slice) -> bool {
    let names = ["allreduce", "allgather", "reducescatter", "alltoall", "recv"];
    slice.name == "barrier" || slice.bytes > 0 && names.contains(&&*slice.name)
}

pub struct Wait {
    pub time: Range<f64>,
    awaited: usize,
}

/// Given each rank's waits, gives how long all others waited for each. While the awaited rank was itself
/// waiting, on any communicator, the time goes to the rank that it waited for.
pub fn blame(mut waits: Vec<Vec<Wait>>) -> Vec<f64> {
    waits.iter_mut().for_each(|own| own.sort_by(|a, b| a.time.end.total_cmp(&b.time.end)));
    let mut totals = vec![0.0; waits.len()];
    for (waiter, own) in waits.iter().enumerate() {
        own.iter().for_each(|wait| pass_on(wait, &waits, &mut vec![waiter], &mut totals));
    }
    totals
}

fn pass_on(wait: &Wait, all: &[Vec<Wait>], chain: &mut Vec<usize>, totals: &mut [f64]) {
    let (Range { mut start, end }, theirs) = (wait.time.clone(), &all[wait.awaited]);
    let later = &theirs[theirs.partition_point(|it| it.time.end <= start)..];
    chain.push(wait.awaited);
    for further in later.iter().take_while(|it| it.time.start < end) {
        let time = further.time.start.max(start)..further.time.end.min(end);
        if !time.is_empty() && chain.len() < MAX_DEPTH && !chain.contains(&further.awaited) {
            totals[wait.awaited] += time.start - start;
            start = time.end;
            pass_on(&Wait { time, awaited: further.awaited }, all, chain, totals);
        }
    }
    chain.pop();
    totals[wait.awaited] += end - start;
}
