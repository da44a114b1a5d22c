//! Keeps a rank that relays for others in its communicator until they have ended too.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Communicator;
use super::submit::Submitter;
use crate::base::{interrupt, log};
use crate::control::{Manner, RankList};

const PAUSE: Duration = Duration::from_millis(1);
const WARN_AFTER: Duration = Duration::from_secs(60);

impl Communicator {
    /// An abort, an interrupt or a failure ends the wait.
    pub(super) fn relay_to_the_end(&self, submitter: &Submitter) {
        let network = submitter.executor.network().filter(|network| network.may_relay());
        let (Some(network), Some(peers)) = (network, &submitter.peers) else { return };
        // A rank that waits for a call of this one has to learn that it will not come.
        submitter.membership.retire(Manner::Closed);
        let (mailbox, own) = (submitter.membership.mailbox(), peers.rank());
        let process_of = |rank| peers.address(rank).process;
        let mut awaited: Vec<_> = (0..peers.ranks()).filter(|&rank| rank != own).collect();
        // A thread with several ranks ends them in turn, so two such threads would wait for each other.
        let has_siblings = awaited.iter().any(|&rank| process_of(rank) == process_of(own));
        let mut ending = HashSet::from([process_of(own)]);
        let (started, mut has_warned) = (Instant::now(), false);
        loop {
            ending
                .extend(awaited.extract_if(.., |rank| mailbox.has_retired(*rank)).map(process_of));
            if awaited.is_empty() {
                return network.stop_relaying();
            }
            // Relaxed: the flag is the whole message.
            if has_siblings && awaited.iter().all(|&rank| ending.contains(&process_of(rank)))
                || self.aborted.load(Ordering::Relaxed)
                || interrupt::poll(started.elapsed()).is_err()
            {
                return;
            }
            if started.elapsed() >= WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
                let others = RankList::from_iter(awaited.iter().copied());
                log::scoped(|| {
                    tracing::warn!(
                        "rank {own} relays for others, so its destroy waits for {others} to end too"
                    )
                });
            }
            std::thread::sleep(PAUSE);
        }
    }
}
