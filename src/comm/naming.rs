//! Finds a new rank's number in the job, from the other communicators of its process or its launcher.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Communicator;
use crate::base::error::Result;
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

static NAMED: Mutex<Vec<Named>> = Mutex::new(Vec::new());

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
    let of_sibling = || {
        let mut named = NAMED.lock();
        named.retain(|it| it.process == process && it.identity.strong_count() > 0);
        let likeness = |it: &&Named| (it.ordinal == ordinal, it.thread == thread, it.ranks);
        let likest = named.iter().rev().max_by_key(likeness)?;
        Some(number(&*likest.identity.upgrade()?, likest.rank))
    };
    let identity = peers.introduce(&Proposal {
        name: communicator.preferences.get().and_then(|it| it.name.clone()),
        inherited: of_parent.or_else(of_sibling),
        from_launcher: LaunchInfo::from_launcher().ok().flatten().map(|it| it.rank),
    })?;
    let (rank, ranks, weak) = (peers.rank(), peers.ranks(), Arc::downgrade(&identity));
    NAMED.lock().push(Named { identity: weak, rank, ranks, thread, ordinal, process });
    Ok(identity)
}
