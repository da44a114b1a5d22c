//! The threads and streams that a rank's calls come from. They show whether a call that has not been
//! made has to wait for another rank of the process.
//!
//! A host call writes here only once it sleeps, so a quick one pays nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;

use super::history::Progress;
use super::{History, Key};

/// Ranks in containers may have equal ids, and a fork's child has its parent's random numbers.
pub fn thread_name() -> u64 {
    thread_local!(static RANDOM: u64 = Key::random().map_or(0, |key| key.tag()));
    RANDOM.with(|random| random ^ u64::from(std::process::id()))
}

/// Counts of collectives, and of sends and receives.
type Counts = [u64; 2];

#[derive(Default)]
struct State {
    /// The thread that last slept in a call, and what the rank had started by then.
    sleeper: Option<(u64, Counts)>,
    has_several_threads: bool,
    /// The ids of the process's threads at the end of init. It is empty if they could not be listed.
    threads_at_init: Option<BTreeSet<u32>>,
    enqueued: Counts,
    /// The stream of the last launch, and what had been enqueued before the rank changed to it.
    stream: Option<(u64, Counts)>,
    /// Replays add to the history, but not to what is counted here.
    has_graphs: bool,
    /// The peer of each request that a thread is stalled on, by the number of that wait.
    requests: BTreeMap<u64, Option<u32>>,
    request_waits: u64,
}

#[derive(Default)]
pub struct Callers(Mutex<State>);

/// While it lives, the rank counts as waiting for a request. The history does not have those.
pub struct RequestWait(Arc<History>, u64);

impl RequestWait {
    /// With no `peer`, any rank can end the wait.
    pub fn begin(history: Arc<History>, peer: Option<u32>) -> Self {
        let mut state = history.callers.0.lock();
        state.request_waits += 1;
        let number = state.request_waits;
        state.requests.insert(number, peer);
        drop(state);
        Self(history, number)
    }
}

impl Drop for RequestWait {
    fn drop(&mut self) {
        self.0.callers.0.lock().requests.remove(&self.1);
    }
}

impl Callers {
    /// Gives the number and the peer of the oldest wait for a request.
    pub(super) fn request(&self) -> Option<(u64, Option<u32>)> {
        self.0.lock().requests.first_key_value().map(|(&number, &peer)| (number, peer))
    }

    pub(super) fn note_end_of_init(&self) {
        self.0.lock().threads_at_init = Some(thread_ids().unwrap_or_default());
    }

    pub(super) fn note_sleep(&self, thread: u64, progress: [Progress; 2]) {
        let mut state = self.0.lock();
        let earlier = state.sleeper.replace((thread, progress.map(|it| it.started)));
        state.has_several_threads |= earlier.is_some_and(|(other, _)| other != thread);
    }

    /// Counts a launch on the stream with this id. A captured one has none.
    pub fn note_launch(&self, stream: Option<u64>, counts: Counts) {
        let state = &mut *self.0.lock();
        state.has_graphs |= stream.is_none();
        if stream != state.stream.map(|(last, _)| last) {
            state.stream = stream.map(|stream| (stream, state.enqueued));
        }
        state.enqueued = [0, 1].map(|kind| state.enqueued[kind] + counts[kind]);
    }

    /// Gives the thread that is blocked in the host call at which the rank stands.
    pub(super) fn blocked_thread(&self, progress: [Progress; 2]) -> Option<u64> {
        let (thread, started) = self.0.lock().sleeper?;
        (started == progress.map(|it| it.started)).then_some(thread)
    }

    /// Whether the rank's next call can only be expected of `thread`: no other has been seen in a call,
    /// and the program has started none since init.
    pub(super) fn depends_on(&self, thread: u64) -> bool {
        let state = self.0.lock();
        let is_alone =
            !state.has_several_threads && state.sleeper.is_none_or(|(seen, _)| seen == thread);
        let at_init = state.threads_at_init.clone();
        drop(state);
        is_alone
            && at_init.is_none_or(|at_init| {
                thread_ids().is_some_and(|now| now.difference(&at_init).all(is_our_thread))
            })
    }

    /// Whether the rank has a launch that has not started.
    pub(super) fn is_queued(&self, progress: [Progress; 2]) -> bool {
        let state = self.0.lock();
        !state.has_graphs && (0..2).any(|kind| state.enqueued[kind] > progress[kind].started)
    }

    /// Gives the stream that has all of the rank's unfinished launches, if one is known to.
    pub(super) fn stream(&self, progress: [Progress; 2]) -> Option<u64> {
        let state = self.0.lock();
        let (stream, before) = state.stream.filter(|_| !state.has_graphs)?;
        let is_on_it = |kind: usize| {
            let Progress { started, finished } = progress[kind];
            finished >= before[kind] && started <= state.enqueued[kind]
        };
        (0..2).all(is_on_it).then_some(stream)
    }
}

fn thread_ids() -> Option<BTreeSet<u32>> {
    let id = |task: std::io::Result<fs::DirEntry>| task.ok()?.file_name().to_str()?.parse().ok();
    fs::read_dir("/proc/self/task").ok()?.map(id).collect()
}

fn is_our_thread(id: &u32) -> bool {
    fs::read(format!("/proc/self/task/{id}/comm")).is_ok_and(|name| name.starts_with(b"oxccl-"))
}
