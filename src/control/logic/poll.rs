//! Polls: every member floods one answer, and each draws its own conclusions from all of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::World;
use super::message::{Answer, Departure, Question};
use crate::control::history::{Entry, History, WINDOW};

/// How long a poll waits for ranks that do not answer.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The latest poll.
#[derive(Default)]
pub struct Poll {
    pub question: Question,
    pub answers: BTreeMap<u32, Arc<Answer>>,
    /// The poll is open while it has this deadline.
    pub closes_at: Option<Instant>,
}

impl Poll {
    pub fn open(question: Question, world: &World) -> Self {
        Self { question, answers: BTreeMap::new(), closes_at: Some(world.after(TIMEOUT)) }
    }

    /// Closes the poll if all have answered or time is up, and says whether it just did.
    pub fn close(&mut self, ranks: u32, gone: &BTreeMap<u32, Departure>, world: &World) -> bool {
        let (answered, ranks) = (self.answers.len(), ranks as usize);
        let excused = || gone.keys().filter(|rank| !self.answers.contains_key(rank)).count();
        let is_complete = || answered + gone.len() >= ranks && answered + excused() >= ranks;
        let is_over = self.closes_at.is_some_and(|at| at <= world.now || is_complete());
        self.closes_at.take_if(|_| is_over).is_some()
    }

    /// The call in question, on each rank that has made it or left right after it.
    pub fn entries(&self, gone: &BTreeMap<u32, Departure>) -> BTreeMap<u32, Entry> {
        let left = gone.iter().filter_map(|(&rank, departure)| match departure {
            Departure::Left(record) => Some((rank, record.last_call?)),
            _ => None,
        });
        let answered =
            self.answers.iter().filter_map(|(&rank, answer)| Some((rank, answer.entry?)));
        left.chain(answered).filter(|(_, entry)| Some(entry.number) == self.question.call).collect()
    }

    /// Of all ranks that have something to report, only this one does.
    pub fn reporter(&self, has_report: fn(&Answer) -> bool) -> Option<u32> {
        self.answers.values().find(|answer| has_report(answer)).map(|answer| answer.position.rank)
    }
}

/// The number of the first, and the digests, of the calls up to `last` that are still known.
pub fn digests_up_to(history: &History, last: u64) -> (u64, Vec<u64>) {
    let calls = (last.saturating_sub(WINDOW) + 1..=last).rev();
    let mut digests: Vec<_> = calls.map_while(|call| Some(history.entry(call)?.digest)).collect();
    digests.reverse();
    (last + 1 - digests.len() as u64, digests)
}

pub fn first_difference(history: &History, first: u64, digests: &[u64]) -> Option<u64> {
    let differs = |(call, digest): (u64, &u64)| {
        history.entry(call).filter(|own| own.digest != *digest).map(|own| own.number)
    };
    (first..u64::MAX).zip(digests).find_map(differs)
}
