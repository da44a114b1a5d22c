//! Keeps a rank that relays for others in its communicator until they have ended too.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::submit::Submitter;
use crate::base::process::exit::{self, Outstanding};
use crate::base::{interrupt, log};
use crate::control::{Manner, RankList, spawn};
use crate::transport::{Network, Traffic};

const PAUSE: Duration = Duration::from_millis(1);
/// A destroy waits no longer, since the other ranks may in turn be waiting for it to return.
const LONGEST_DESTROY: Duration = Duration::from_secs(5);
const WARN_AFTER: Duration = Duration::from_secs(60);

/// A rank that has outlasted its destroy.
struct Staying {
    /// Relaxed: the flag is the whole message.
    has_ended: AtomicBool,
    traffic: Arc<Traffic>,
}

impl Outstanding for Staying {
    /// The others may in turn be waiting for this process to end, so it stays only while they use it.
    fn is_settled(&self, waited: Duration) -> bool {
        self.has_ended.load(Ordering::Relaxed)
            || self.traffic.has_paused(self.traffic.patience, waited)
    }

    fn timeout(&self) -> Duration {
        Duration::MAX
    }
}

impl Submitter {
    /// Drops itself once no rank needs it as a relay. If that takes long, a thread does so, for which
    /// the process's exit waits.
    pub(super) fn relay_to_the_end(mut self) {
        let Some(traffic) = self.executor.network().and_then(Network::relayed) else { return };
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
        let staying = Arc::new(Staying { has_ended: false.into(), traffic });
        exit::wait_for(Arc::<Staying>::downgrade(&staying));
        let stay = move || {
            let has_failed = |_| self.communicator.failure().is_some();
            if let Some(others) = self.await_others(WARN_AFTER, has_failed) {
                let (own, patience) = (self.communicator.rank(), staying.traffic.patience);
                log::scoped(|| {
                    tracing::warn!(
                        "rank {own} relays for others, so it stays until {others} end too; its process \
                         exits sooner only once nothing has passed for {patience:?} (OXCCL_TIMEOUT)"
                    )
                });
                self.await_others(Duration::MAX, has_failed);
            }
            drop(self);
            staying.has_ended.store(true, Ordering::Relaxed);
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
