//! Communicators made from others: split, shrunk or grown.
//!
//! Relatives meet through ids that each rank derives for itself, so the parent's links play no part
//! and it may have failed or lost a rank.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Communicator, Init};
use crate::base::error::{Code, Error, Result, fail};
use crate::control::{Identity, JoinRequest, Membership, SplitKey, UniqueId};
use crate::cuda;

const GROW: &str = "grow";
const SPLIT: &str = "split";

/// The source of ids for one communicator's children. It is the same on all its ranks.
pub struct Lineage {
    pub identity: Arc<Identity>,
    /// It is weak, since this may outlive the state.
    membership: Weak<Membership>,
    /// How many ids each purpose has had. Only the ranks that take part in a purpose count it.
    issued: Mutex<HashMap<String, u64>>,
}

impl Lineage {
    pub fn new(membership: &Arc<Membership>, identity: Arc<Identity>) -> Self {
        Self { identity, membership: Arc::downgrade(membership), issued: Mutex::default() }
    }

    /// The hash tells this communicator from all others.
    pub fn hash(&self) -> u64 {
        self.identity.id
    }

    pub(super) fn membership(&self) -> Result<Arc<Membership>> {
        let ended =
            || Error::new(Code::InvalidArgument, "the communicator has been destroyed or aborted");
        self.membership.upgrade().ok_or_else(ended)
    }

    /// Gives the next id for a child whose ranks meet at this communicator's rank `first`.
    fn upcoming(&self, purpose: &str, first: u32) -> Result<UniqueId> {
        let number = self.issued.lock().get(purpose).copied().unwrap_or(0);
        Ok(self.membership()?.child_id(&format!("{purpose} {number}"), first))
    }

    fn issue(&self, purpose: &str, first: u32) -> Result<UniqueId> {
        let id = self.upcoming(purpose, first)?;
        *self.issued.lock().entry(purpose.into()).or_default() += 1;
        Ok(id)
    }
}

/// The ranks of a parent that its child waits for.
pub(super) struct Relatives {
    pub parent: Arc<Communicator>,
    purpose: String,
    /// They are in ascending order.
    excluded: Vec<u32>,
}

impl Relatives {
    /// Gives a check that all can still come, to be made at intervals. It gives nothing if the parent
    /// has ended, since nothing is then heard of its ranks.
    pub fn wait(self, id: &UniqueId, is_blocking: bool) -> Option<impl Fn() -> Result<()> + use<>> {
        let Self { parent, purpose, excluded } = self;
        let wait = parent.membership()?.wait_for_child(id, excluded);
        Some(move || {
            // The ranks of a shrink may be late because they are still in a call that has failed.
            if is_blocking && purpose == SPLIT && parent.is_idle(cuda::Executor::is_surely_idle) {
                wait.note_blocking_split();
            }
            wait.can_all_come()
        })
    }

    /// The child was never joined, so its id is the one that the other ranks still use.
    pub fn return_id(&self) {
        if let Some(lineage) = self.parent.lineage.get() {
            lineage.issued.lock().entry(self.purpose.clone()).and_modify(|number| *number -= 1);
        }
    }
}

impl Communicator {
    /// The child's ranks meet at the first that is not `excluded`.
    fn child(
        self: &Arc<Self>,
        purpose: String,
        excluded: Vec<u32>,
        request: impl FnOnce(UniqueId) -> JoinRequest,
    ) -> Result<Init> {
        let first = (0..).zip(&excluded).take_while(|(place, rank)| place == *rank).count() as u32;
        let id = self.lineage()?.issue(&purpose, first)?;
        Ok(Init::beside(request(id), Relatives { parent: self.clone(), purpose, excluded }))
    }

    pub fn split(self: &Arc<Self>, split: SplitKey) -> Result<Init> {
        let request = |id| JoinRequest { split, ..JoinRequest::new(id, self.rank(), self.ranks()) };
        self.child(SPLIT.into(), vec![], request)
    }

    /// `excluded` are ranks of this communicator.
    pub fn shrink(self: &Arc<Self>, mut excluded: Vec<u32>) -> Result<Init> {
        excluded.sort_unstable();
        excluded.dedup();
        let Err(excluded_before) = excluded.binary_search(&self.rank()) else {
            fail!(
                InvalidArgument,
                "rank {} excludes itself; only those that stay call",
                self.rank()
            );
        };
        let purpose = format!("shrink without {excluded:?}");
        let (rank, ranks) =
            (self.rank() - excluded_before as u32, self.ranks() - excluded.len() as u32);
        self.child(purpose, excluded, |id| JoinRequest::new(id, rank, ranks))
    }

    /// The id with which new ranks join the next [`Self::grow`].
    pub fn id_for_growing(&self) -> Result<UniqueId> {
        self.lineage()?.upcoming(GROW, 0)
    }

    pub fn grow(self: &Arc<Self>, ranks: u32) -> Result<Init> {
        if ranks <= self.ranks() {
            fail!(
                InvalidArgument,
                "a communicator of {} ranks cannot grow to {ranks}",
                self.ranks()
            );
        }
        self.child(GROW.into(), vec![], |id| JoinRequest::new(id, self.rank(), ranks))
    }
}
