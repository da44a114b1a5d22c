//! A rank's place in the control plane, from the end of its join until it leaves.

use std::sync::Arc;

use super::address::Roster;
use super::{History, Key, Mailbox, RankList, UniqueId};

/// Leaves in good order when it is dropped.
pub(super) struct Presence(pub Mailbox);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub struct Membership {
    pub(super) presence: Presence,
    pub(super) roster: Arc<Roster>,
    pub(super) history: Arc<History>,
    /// The same on all ranks, and on no other communicator. It never crosses a connection.
    pub(super) key: Key,
}

impl Membership {
    pub fn mailbox(&self) -> &Mailbox {
        &self.presence.0
    }

    #[inline]
    pub fn history(&self) -> &Arc<History> {
        &self.history
    }

    /// Tells this communicator from all others.
    pub fn hash(&self) -> u64 {
        self.key.tag()
    }

    /// An id that all ranks of this communicator can work out, and nobody else. Its rank 0 must be
    /// this communicator's rank `first`.
    pub fn child_id(&self, purpose: &str, first: u32) -> UniqueId {
        let secret = self.key.derive(format!("id for {purpose}").as_bytes());
        UniqueId::hosted_by(self.roster.contact(first).address, secret)
    }

    /// The ranks known to have died or been lost, other than the ascending `excused`.
    pub fn dead_besides(&self, excused: &[u32]) -> RankList {
        let dead = self.mailbox().dead().into_iter();
        dead.filter(|rank| excused.binary_search(rank).is_err()).collect()
    }
}
