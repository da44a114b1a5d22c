//! The threads and streams that a rank's calls come from. They show whether a call that has not been
//! made has to wait for another rank of the process.
//!
//! A host call writes here only once it sleeps, so a quick one pays nothing.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Key;
use super::history::Progress;

/// Ranks in containers may have equal ids, and a fork's child has its parent's random numbers.
pub fn thread_name() -> u64 {
    thread_local!(static RANDOM: u64 = Key::random().map_or(0, |key| key.tag()));
    RANDOM.with(|random| random ^ u64::from(std::process::id()))
}

/// A program may wait for a request in short turns, so a wait outlasts its last sign by this.
const REQUEST_WAIT_LASTS: Duration = Duration::from_millis(500);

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
    request: Option<RequestWait>,
}

#[derive(Default)]
pub struct Callers(Mutex<State>);

/// A thread that is stalled on a request. The history does not have those.
#[derive(Clone, Copy)]
pub struct RequestWait {
    /// With none, any rank can end the wait.
    pub peer: Option<u32>,
    /// It changes whenever one of the rank's requests moves.
    pub events: u64,
    pub seen_at: Instant,
}

impl Callers {
    pub fn note_request(&self, wait: Option<RequestWait>) {
        self.0.lock().request = wait;
    }

    pub(super) fn request(&self, now: Instant) -> Option<RequestWait> {
        self.0.lock().request.filter(|wait| now < wait.seen_at + REQUEST_WAIT_LASTS)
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

/// Only threads that run none of the program's code have such a name.
fn is_our_thread(id: &u32) -> bool {
    fs::read(format!("/proc/self/task/{id}/comm")).is_ok_and(|name| name.starts_with(b"oxccl-"))
}
