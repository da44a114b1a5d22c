//! Windows: buffers that all ranks of a communicator have registered together.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::error::{Result, fail};

/// This is `NCCL_WIN_COLL_SYMMETRIC`.
pub const SYMMETRIC: u32 = 1;

pub struct Window {
    /// It is the same on all ranks, and no other window of the communicator ever has it.
    pub id: u64,
    /// What the program names it by. On a GPU, kernels read the window's description there.
    pub handle: usize,
    pub address: usize,
    pub bytes: usize,
    pub flags: u32,
    /// Its bytes on each rank.
    pub sizes: Box<[usize]>,
    /// Host memory has none.
    pub mapping: Option<TeamMapping>,
}

/// Where a rank's GPU finds the windows of its *team*: the consecutive ranks that can load and store
/// each other's memory.
pub struct TeamMapping {
    pub ranks: Range<u32>,
    /// The first member's window is here, and each next one is `stride` further on.
    pub base: usize,
    pub stride: usize,
}

/// What a rank asks to have as a window.
#[derive(Clone, Copy)]
pub struct Region {
    /// Without one, the library supplies zeroed memory.
    pub address: Option<usize>,
    pub bytes: usize,
    pub flags: u32,
}

/// Where an executor has put a window.
pub struct Placement {
    pub handle: usize,
    pub address: usize,
    pub mapping: Option<TeamMapping>,
}

impl Window {
    pub fn is_symmetric(&self) -> bool {
        self.flags & SYMMETRIC != 0
    }

    /// Where this rank's GPU finds the window of `rank`, if that is in its team.
    pub fn address_of(&self, rank: u32) -> Option<usize> {
        let TeamMapping { ranks, base, stride, .. } = self.mapping.as_ref()?;
        ranks.contains(&rank).then(|| base + (rank - ranks.start) as usize * stride)
    }

    fn contains(&self, address: usize, bytes: usize) -> bool {
        let room = address.checked_sub(self.address).and_then(|at| self.bytes.checked_sub(at));
        room.is_some_and(|room| bytes <= room)
    }
}

/// One rank's windows.
#[derive(Default)]
pub struct Windows {
    /// The lock is never held for long.
    by_handle: Mutex<BTreeMap<usize, Arc<Window>>>,
    last_id: AtomicU64,
}

impl Windows {
    /// All ranks take one for each registration, whether or not that succeeds.
    pub fn new_id(&self) -> u64 {
        // Relaxed: registrations hold the communicator's lock.
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn get(&self, handle: usize) -> Result<Arc<Window>> {
        let Some(window) = self.by_handle.lock().get(&handle).cloned() else {
            fail!(InvalidArgument, "{handle:#x} is not a window of this communicator");
        };
        Ok(window)
    }

    pub fn with_id(&self, id: u64) -> Option<Arc<Window>> {
        self.by_handle.lock().values().find(|window| window.id == id).cloned()
    }

    /// Gives a window that has all these bytes, and a symmetric one if there is a choice.
    pub fn containing(&self, address: usize, bytes: usize) -> Option<Arc<Window>> {
        let windows = self.by_handle.lock();
        let around = windows.values().filter(|window| window.contains(address, bytes));
        around.max_by_key(|window| window.is_symmetric()).cloned()
    }

    pub fn insert(&self, window: Arc<Window>) {
        self.by_handle.lock().insert(window.handle, window);
    }

    pub fn remove(&self, handle: usize) -> Option<Arc<Window>> {
        self.by_handle.lock().remove(&handle)
    }

    pub fn take_all(&self) -> Vec<Arc<Window>> {
        std::mem::take(&mut *self.by_handle.lock()).into_values().collect()
    }
}
