//! The members of one process, each of which may keep another from making its call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::control::status::Place;
use crate::control::{History, Identity};

/// Ranks time out one after another. For this long, the first still explain what the others meet.
const TIMEOUT_LASTS: Duration = Duration::from_secs(10);

pub struct Sibling {
    pub tag: u64,
    pub identity: Arc<Identity>,
    pub history: Arc<History>,
    /// Whether it is the only rank of its communicator in the process.
    pub is_alone: bool,
    pub is_at_meeting: bool,
    pub timed_out_at: Option<Instant>,
}

impl Sibling {
    pub fn has_just_timed_out(&self, now: Instant) -> bool {
        self.timed_out_at.is_some_and(|at| now - at < TIMEOUT_LASTS)
    }
}

/// The keys name the process, since a simulation has one world for many.
#[derive(Default)]
pub struct Siblings {
    pub members: BTreeMap<(u64, Place), Sibling>,
    /// The thread and the tag of each rank that waits for the others to check in.
    pub joiners: BTreeSet<(u64, u64)>,
    /// The latest timeout outlasts its member, since a program often ends after one.
    pub timeouts: BTreeMap<u64, (Instant, Arc<str>)>,
}

impl Siblings {
    pub fn of(&self, process: u64) -> impl Iterator<Item = (Place, &Sibling)> {
        let later = self.members.range((process, Place::default())..);
        later.take_while(move |(key, _)| key.0 == process).map(|(key, sibling)| (key.1, sibling))
    }

    pub fn recent_timeout(&self, process: u64, now: Instant) -> Option<Arc<str>> {
        let (at, sentence) = self.timeouts.get(&process)?;
        (now - *at < TIMEOUT_LASTS).then(|| sentence.clone())
    }

    pub fn is_joining(&self, thread: u64) -> bool {
        self.joiners.range((thread, 0)..=(thread, u64::MAX)).next().is_some()
    }
}
