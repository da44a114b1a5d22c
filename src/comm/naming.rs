//! Finds a new rank's number in the job, from the other communicators of its process or its launcher.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Communicator;
use crate::base::error::Result;
use crate::base::process::forks;
use crate::control::{Identity, LaunchInfo, Peers, Proposal};

struct Named {
    identity: Weak<Identity>,
    rank: u32,
    ranks: u32,
    /// The thread that made it, and its GPU.
    thread: u64,
    ordinal: Option<i32>,
    /// A fork's child has a copy of the list.
    process: u32,
}

/// Gives access to the ranks that this process still has.
fn with_named<T>(access: impl FnOnce(&mut Vec<Named>) -> T) -> T {
    static NAMED: Mutex<Vec<Named>> = Mutex::new(Vec::new());
    let _no_fork = forks::postpone();
    let (mut named, process) = (NAMED.lock(), std::process::id());
    named.retain(|it| it.process == process && it.identity.strong_count() > 0);
    access(&mut named)
}

/// Collective. `thread` has asked for the communicator.
pub fn introduce(
    communicator: &Communicator,
    parent: Option<&Communicator>,
    thread: u64,
    peers: &mut Peers,
) -> Result<Arc<Identity>> {
    let (ordinal, process) = (communicator.device.map(|it| it.ordinal()), std::process::id());
    let number = |identity: &Identity, rank| (identity.numbering, identity.global_rank(rank));
    let of_parent = parent.and_then(|it| Some(number(&it.lineage.get()?.identity, it.rank())));
    // A process with several ranks gives each a GPU or a thread. The largest communicator is the job.
    let of_sibling = |named: &mut Vec<Named>| {
        let likeness = |it: &&Named| (it.ordinal == ordinal, it.thread == thread, it.ranks);
        let likest = named.iter().rev().max_by_key(likeness)?;
        Some(number(&*likest.identity.upgrade()?, likest.rank))
    };
    let identity = peers.introduce(&Proposal {
        name: communicator.preferences.get().and_then(|it| it.name.clone()),
        inherited: of_parent.or_else(|| with_named(of_sibling)),
        from_launcher: LaunchInfo::from_launcher().ok().flatten().map(|it| it.rank),
    })?;
    let (rank, ranks, weak) = (peers.rank(), peers.ranks(), Arc::downgrade(&identity));
    with_named(|named| named.push(Named { identity: weak, rank, ranks, thread, ordinal, process }));
    Ok(identity)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_forgotten_once_its_communicator_has_gone() {
        let (kept, process) = (Arc::default(), std::process::id());
        let (identity, thread) = (Arc::downgrade(&kept), u64::MAX);
        let own = Named { identity, rank: 0, ranks: 1, thread, ordinal: Some(-1), process };
        with_named(|named| named.push(own));
        let is_listed = || with_named(|named| named.iter().any(|it| it.thread == thread));
        assert!(is_listed());
        drop(kept);
        assert!(!is_listed());
    }
}
