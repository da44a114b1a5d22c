//! Communicators made from others: split, shrunk or grown.
//!
//! Relatives meet through ids that each rank derives for itself, so the parent's links play no part
//! and it may have failed or lost a rank.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::{Communicator, Init};
use crate::control::UniqueId;
use crate::error::{Result, fail};

const GROW: &str = "grow";

/// The source of ids for one communicator's children. The same on all its ranks.
pub struct Lineage {
    secret: UniqueId,
    /// How many ids each purpose has had. Only the ranks that take part in a purpose count it.
    issued: Mutex<HashMap<String, u64>>,
}

impl Lineage {
    pub fn new(secret: UniqueId) -> Self {
        Self { secret, issued: Mutex::default() }
    }

    /// Tells this communicator from all others.
    pub fn hash(&self) -> u64 {
        self.secret.public_hash()
    }

    fn upcoming(&self, purpose: &str) -> UniqueId {
        let number = self.issued.lock().get(purpose).copied().unwrap_or(0);
        self.secret.derive(&format!("{purpose} {number}"))
    }

    fn issue(&self, purpose: &str) -> UniqueId {
        let id = self.upcoming(purpose);
        *self.issued.lock().entry(purpose.into()).or_default() += 1;
        id
    }
}

/// A rank's wish in a split. With no colour it joins no child.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Ballot {
    pub color: Option<i32>,
    pub key: i32,
}

/// The new rank of `rank`, and the size of its child, given the ballots of all ranks.
pub(super) fn seat_after_split(ballots: &[Ballot], rank: u32) -> (u32, u32) {
    let own = ballots[rank as usize];
    let mates = (0..).zip(ballots).filter(|(_, other)| other.color == own.color);
    let ahead =
        mates.clone().filter(|(other_rank, other)| (other.key, *other_rank) < (own.key, rank));
    (ahead.count() as u32, mates.count() as u32)
}

impl Communicator {
    pub fn split(&self, ballot: Ballot) -> Result<Init> {
        let id = self.lineage()?.issue("split");
        Ok(Init::beside(self, id, self.rank(), self.ranks()).after_vote(ballot))
    }

    /// `excluded` are ranks of this communicator.
    pub fn shrink(&self, mut excluded: Vec<u32>) -> Result<Init> {
        excluded.sort_unstable();
        excluded.dedup();
        let Err(excluded_before) = excluded.binary_search(&self.rank()) else {
            fail!(
                InvalidArgument,
                "rank {} excludes itself; only those that stay call",
                self.rank()
            );
        };
        let id = self.lineage()?.issue(&format!("shrink without {excluded:?}"));
        let (rank, ranks) =
            (self.rank() - excluded_before as u32, self.ranks() - excluded.len() as u32);
        Ok(Init::beside(self, id, rank, ranks))
    }

    /// The id with which new ranks join the next [`Self::grow`].
    pub fn id_for_growing(&self) -> Result<UniqueId> {
        Ok(self.lineage()?.upcoming(GROW))
    }

    pub fn grow(&self, ranks: u32) -> Result<Init> {
        if ranks <= self.ranks() {
            fail!(
                InvalidArgument,
                "a communicator of {} ranks cannot grow to {ranks}",
                self.ranks()
            );
        }
        Ok(Init::beside(self, self.lineage()?.issue(GROW), self.rank(), ranks))
    }
}
