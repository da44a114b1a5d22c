//! Sends and receives that are posted, and then tested or waited for.
//!
//! They have links and a lock of their own, so they neither hold up a blocking call nor wait for one.
//! A thread that waits for a request *drives* all of them. While none does, the *progress thread* takes
//! over. It starts with the first request that its post cannot finish.

mod ending;
mod ends;
mod engine;
mod matching;
mod refusals;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use self::ends::Channel;
use self::engine::Engine;
use self::matching::Outcomes;
use super::link::Layout;
use super::links::Links;
use super::region::KeptDoorbell;
use super::wait::Backoff;
use super::watch::Watch;
use crate::base::error::{Code, Error, OrSystem, Result, catch};
use crate::base::request::{Completion, Post, RequestId};
use crate::base::transfer::Direction;
use crate::base::{interrupt, log};
use crate::control::{self, Mailbox, Peers, RequestWait};

/// The progress thread looks this often whether a busy driver has gone. Waking it would slow every wait.
const HAND_OVER: Duration = Duration::from_millis(1);
/// Bounds how long a thread that does not drive overlooks an interruption.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// A wait that is stalled for this long shows in `oxccl status`.
const STALL: Duration = Duration::from_millis(10);
/// An ending rank whose sends take longer tells all others, which may be waiting for it in turn.
const ANNOUNCE_END_AFTER: Duration = Duration::from_secs(1);
/// A short message takes one round for its envelope and one for its data.
const ROUNDS_PER_POST: usize = 2;

struct State {
    /// Once requests have ended, it gives way to the reason.
    engine: Result<Box<Engine>>,
    outcomes: Outcomes,
    /// It counts posts and rounds that moved, so that a thread can tell whether there is news.
    events: u64,
    has_driver: bool,
    /// Whether the control thread has been told of a stalled wait.
    shows_wait: bool,
    thread: Option<JoinHandle<()>>,
    is_thread_idle: bool,
}

/// One rank's requests. Any thread may use them at any moment.
pub struct Requests {
    state: Mutex<State>,
    /// It wakes the threads that wait but do not drive.
    settled: Condvar,
    /// It wakes the progress thread.
    has_work: Condvar,
    mailbox: Mailbox,
}

/// Ends the requests when it is dropped, and with them their links and their thread.
pub struct Owner(pub Arc<Requests>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.end(Error::new(Code::InvalidUsage, "the communicator was destroyed"));
        let thread = self.0.state.lock().thread.take();
        let _ = thread.map(JoinHandle::join);
    }
}

impl Requests {
    pub(super) fn open(peers: &Peers, links: Links, layout: Layout, watch: Watch) -> Owner {
        let channel = Channel { links, layout, watch };
        let state = Mutex::new(State {
            engine: Ok(Engine::new(peers.rank(), peers.ranks(), channel, peers.mailbox()).into()),
            outcomes: Outcomes::default(),
            events: 0,
            has_driver: false,
            shows_wait: false,
            thread: None,
            is_thread_idle: false,
        });
        Owner(Arc::new(Self {
            state,
            settled: Condvar::new(),
            has_work: Condvar::new(),
            mailbox: peers.mailbox(),
        }))
    }

    pub fn post(self: &Arc<Self>, post: Post) -> Result<RequestId> {
        let state = &mut *self.state.lock();
        let engine = state.engine.as_mut().map_err(|reason| reason.clone())?;
        let request = state.outcomes.open(post);
        engine.post(request, &mut state.outcomes);
        state.events += 1;
        (0..ROUNDS_PER_POST).for_each(|_| self.advance(state));
        // A send to this rank itself may have completed another thread's receive.
        self.settled.notify_all();
        if state.outcomes.under_way() > 0 {
            self.employ_thread(state).unwrap_or_else(|error| self.end_locked(state, error));
        }
        self.ring(state);
        Ok(request.id)
    }

    /// Has `peer`'s other half fail with `reason`, unless this rank soon repeats the post.
    pub fn report_refusal(&self, direction: Direction, peer: u32, tag: i64, reason: &Error) {
        if let Ok(engine) = &mut self.state.lock().engine {
            engine.refusals.tell(direction, peer, tag, reason);
        }
    }

    /// Gives how the request went, and forgets it. It stays posted if the `limit` passes, which gives
    /// `None`, or if the wait itself fails.
    pub fn wait(
        &self,
        id: RequestId,
        limit: Option<Duration>,
    ) -> Result<Option<Result<Completion>>> {
        self.until(Some(id), limit, |state| state.outcomes.collect(id))
    }

    pub fn detach(&self, id: RequestId, memory: Box<dyn Send>) {
        self.state.lock().outcomes.detach(id, memory);
    }

    /// Returns once no send depends on this rank or its host any more, or the communicator has failed.
    pub fn drain(&self) -> Result<()> {
        let is_over = |state: &mut State| match &state.engine {
            Ok(engine) if engine.is_sending() => engine.channel.watch.check_abort().err().map(Err),
            _ => Some(Ok(())),
        };
        if let Some(outcome) = self.until(None, Some(ANNOUNCE_END_AFTER), is_over)? {
            return outcome;
        }
        if let Ok(engine) = &mut self.state.lock().engine {
            engine.announce_end();
        }
        self.until(None, None, is_over)?.unwrap_or(Ok(()))
    }

    /// Requests outlive a failure of the communicator, since their links stay in step.
    pub fn note_failure(&self, failure: Error) {
        if let Ok(engine) = &mut self.state.lock().engine {
            engine.note_failure(failure);
        }
    }

    /// Fails the requests that are under way, and all later ones. No buffer is touched afterwards.
    pub fn end(&self, reason: Error) {
        self.end_locked(&mut self.state.lock(), reason);
    }

    fn end_locked(&self, state: &mut State, reason: Error) {
        if state.engine.is_ok() {
            self.ring(state);
            state.outcomes.fail_all(&reason);
            log::scoped(|| state.engine = Err(reason));
            self.settled.notify_all();
            self.has_work.notify_one();
        }
    }

    /// Wakes the thread that sleeps on the doorbell, if any does.
    fn ring(&self, state: &State) {
        if let Ok(engine) = &state.engine {
            engine.channel.links.region().doorbell().ring();
        }
    }

    fn advance(&self, state: &mut State) {
        let State { engine: Ok(engine), outcomes, .. } = state else { return };
        let under_way = outcomes.under_way();
        match catch(|| Ok(engine.advance(outcomes))) {
            Ok(moved) => state.events += u64::from(moved),
            Err(bug) => self.end_locked(state, bug),
        }
        if state.outcomes.under_way() < under_way {
            self.settled.notify_all();
        }
    }

    fn until<T>(
        &self,
        request: Option<RequestId>,
        limit: Option<Duration>,
        outcome: impl Fn(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let (mut state, started) = (self.state.lock(), Instant::now());
        let (mut pace, mut drives) = (Pace::new(&state, true), false);
        let result = loop {
            if let Some(outcome) = outcome(&mut state) {
                break Ok(Some(outcome));
            }
            self.advance(&mut state);
            let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(started.elapsed()));
            if let outcome @ Some(_) = outcome(&mut state) {
                break Ok(outcome);
            } else if left.is_zero() {
                break Ok(None);
            }
            if !state.has_driver {
                (state.has_driver, drives) = (true, true);
                // A ring wakes one sleeper, so the progress thread has to leave the doorbell.
                self.ring(&state);
            }
            let stalled = if drives {
                pace.pause(&mut state)
            } else {
                self.settled.wait_for(&mut state, left.min(LONGEST_WAIT));
                Some(pace.stalled(&state))
            };
            if stalled >= Some(STALL) {
                state.show_wait(request);
            }
            // A wait that is about to return runs no interrupt check, so a short one never does.
            let waited = started.elapsed();
            let stalled = stalled.filter(|_| limit.is_none_or(|limit| waited < limit));
            if let Some(Err(error)) = stalled.map(|stalled| check(&mut state, stalled, waited)) {
                break Err(error);
            }
        };
        if drives {
            state.has_driver = false;
            self.settled.notify_all();
            self.wake_thread(&mut state);
        }
        if state.shows_wait && matches!(result, Ok(Some(_))) {
            state.show_wait(None);
        }
        drop(state);
        result.map_err(|error| match error.code() {
            Code::Timeout if request.is_some() => self.mailbox.explain(error),
            _ => error,
        })
    }

    fn employ_thread(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if state.thread.is_none() {
            let own = self.clone();
            let thread = control::spawn("oxccl-requests", move || log::scoped(|| own.serve()));
            state.thread = Some(thread.or_cannot("start the thread that advances requests")?);
        }
        self.wake_thread(state);
        Ok(())
    }

    fn wake_thread(&self, state: &mut State) {
        if state.outcomes.under_way() > 0 && std::mem::take(&mut state.is_thread_idle) {
            self.has_work.notify_one();
        }
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        let mut pace = Pace::new(&state, false);
        while state.engine.is_ok() {
            let is_driver_stalled = state.has_driver && pace.stalled(&state) >= HAND_OVER;
            if state.outcomes.under_way() == 0 || is_driver_stalled {
                state.is_thread_idle = true;
                self.has_work.wait(&mut state);
            } else if state.has_driver {
                self.has_work.wait_for(&mut state, HAND_OVER);
            } else {
                self.advance(&mut state);
                pace.pause(&mut state);
            }
        }
    }
}

impl State {
    #[cold]
    fn show_wait(&mut self, request: Option<RequestId>) {
        let peer = request.and_then(|id| self.outcomes.peer_of(id));
        let wait =
            peer.map(|peer| RequestWait { peer, events: self.events, seen_at: Instant::now() });
        self.shows_wait = wait.is_some();
        if let Ok(engine) = &self.engine {
            engine.channel.watch.history.callers.note_request(wait);
        }
    }
}

/// Fails if a wait that has lasted for `waited` is to end.
fn check(state: &mut MutexGuard<'_, State>, stalled: Duration, waited: Duration) -> Result<()> {
    MutexGuard::unlocked(state, || interrupt::poll(waited))?;
    state.engine.as_ref().map_or(Ok(()), |engine| engine.channel.watch.check_timeout(stalled))
}

/// How one thread waits between rounds.
struct Pace {
    /// There is none once requests have ended.
    doorbell: Option<KeptDoorbell>,
    yields_at_once: bool,
    must_poll: bool,
    backoff: Backoff,
    /// The count of events, and when it was first seen.
    seen: (u64, Instant),
}

impl Pace {
    /// The progress thread never `spins`, since the program is busy on the rank's core.
    fn new(state: &State, spins: bool) -> Self {
        let channel = state.engine.as_ref().ok().map(|engine| &engine.channel);
        let yields_at_once = !spins || channel.is_some_and(|it| it.watch.crowded);
        let must_poll = channel.is_some_and(|it| it.watch.uses_network);
        Self {
            doorbell: channel.map(|it| it.links.region().keep_doorbell()),
            yields_at_once,
            must_poll,
            backoff: Backoff::new(yields_at_once, must_poll),
            seen: (state.events, Instant::now()),
        }
    }

    /// Says whether there have been events since the last look.
    fn catch_up(&mut self, state: &State) -> bool {
        let has_news = self.seen.0 != state.events;
        if has_news {
            self.seen = (state.events, Instant::now());
            self.backoff = Backoff::new(self.yields_at_once, self.must_poll);
        }
        has_news
    }

    fn stalled(&mut self, state: &State) -> Duration {
        self.catch_up(state);
        self.seen.1.elapsed()
    }

    /// Lets other threads have the lock. Gives how long nothing has moved, once that is past spinning.
    fn pause(&mut self, state: &mut MutexGuard<'_, State>) -> Option<Duration> {
        if self.catch_up(state) {
            MutexGuard::bump(state);
            return None;
        }
        let doorbell = self.doorbell.as_deref()?;
        MutexGuard::unlocked(state, || self.backoff.pause(|| doorbell))
    }
}
