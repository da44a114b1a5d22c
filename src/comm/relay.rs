//! Keeps a rank that relays for others in its communicator until they have ended too.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::submit::Submitter;
use crate::base::process::exit::{self, Outstanding};
use crate::base::{interrupt, log};
use crate::control::{Manner, RankList, spawn};

const PAUSE: Duration = Duration::from_millis(1);
/// A destroy waits no longer, since the other ranks may in turn be waiting for it to return.
const LONGEST_DESTROY: Duration = Duration::from_secs(5);
const WARN_AFTER: Duration = Duration::from_secs(60);

/// Whether a rank that has outlasted its destroy has ended. Relaxed: the flag is the whole message.
struct Ended(AtomicBool);

impl Outstanding for Ended {
    fn is_settled(&self, _: Duration) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    fn timeout(&self) -> Duration {
        Duration::MAX
    }
}

impl Submitter {
    /// Drops itself once no rank needs it as a relay. If that takes long, a thread does so, for which
    /// the process's exit waits.
    pub(super) fn relay_to_the_end(mut self) {
        if !self.executor.network().is_some_and(|network| network.may_relay()) {
            return;
        }
        // A rank that waits for a call of this one has to learn that it will not come.
        self.membership.retire(Manner::Closed);
        // Relaxed: the flag is the whole message.
        let is_stopped = |waited| {
            self.communicator.aborted.load(Ordering::Relaxed) || interrupt::poll(waited).is_err()
        };
        if self.await_others(LONGEST_DESTROY, is_stopped).is_none() {
            return;
        }
        // No put may land in a window once the destroy has returned.
        self.rma = None;
        let ended = Arc::new(Ended(false.into()));
        exit::wait_for(Arc::<Ended>::downgrade(&ended));
        let stay = move || {
            let has_failed = |_| self.communicator.failure().is_some();
            if let Some(others) = self.await_others(WARN_AFTER, has_failed) {
                let own = self.communicator.rank();
                log::scoped(|| {
                    tracing::warn!(
                        "rank {own} relays for others, so it stays until {others} end too"
                    )
                });
                self.await_others(Duration::MAX, has_failed);
            }
            drop(self);
            ended.0.store(true, Ordering::Relaxed);
        };
        // Without a thread the rank leaves now, and a call that needs it says so.
        let _ = spawn("oxccl-relay", stay);
    }

    /// Gives the ranks that have yet to end, if the `timeout` ends the wait.
    fn await_others(
        &self,
        timeout: Duration,
        is_stopped: impl Fn(Duration) -> bool,
    ) -> Option<RankList> {
        let (network, peers) = (self.executor.network()?, self.peers.as_ref()?);
        let (mailbox, own) = (self.membership.mailbox(), peers.rank());
        let process_of = |rank| peers.address(rank).process;
        let mut awaited: Vec<_> = (0..peers.ranks()).filter(|&rank| rank != own).collect();
        // A thread with several ranks ends them in turn, so two such threads would wait for each other.
        let has_siblings = awaited.iter().any(|&rank| process_of(rank) == process_of(own));
        let (mut ending, started) = (HashSet::from([process_of(own)]), Instant::now());
        loop {
            ending
                .extend(awaited.extract_if(.., |rank| mailbox.has_retired(*rank)).map(process_of));
            if awaited.is_empty() {
                network.stop_relaying();
                return None;
            } else if has_siblings && awaited.iter().all(|&rank| ending.contains(&process_of(rank)))
                || is_stopped(started.elapsed())
            {
                return None;
            } else if started.elapsed() >= timeout {
                return Some(RankList::from_iter(awaited));
            }
            std::thread::sleep(PAUSE);
        }
    }
}
