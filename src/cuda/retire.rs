//! Frees what executors leave behind, once that is safe.
//!
//! Freeing GPU memory may wait for every kernel on the device. One of those may be waiting for a
//! call that this very thread has yet to make, so nothing is freed while any communicator of the
//! process has work in flight. What must wait is tried again whenever one is made, is finalized or
//! ends, and by `ncclMemAlloc`.

use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::host_memory::HostMemory;
use super::kernels::Kernels;
use super::memory::DeviceMemory;
use super::stream::Event;

static RETIRED: Mutex<Vec<Contents>> = Mutex::new(Vec::new());
/// For each executor, live or retired, the event after its last launch.
static LAST_LAUNCHES: Mutex<Vec<Weak<Event>>> = Mutex::new(Vec::new());
/// Shared by launches, and held alone by a sweep. A sweep never waits for it: a launch may itself be
/// waiting, for room in a stream, and must not hold up the launch that would make that room.
static LAUNCHING: RwLock<()> = RwLock::new(());

/// Keeps sweeps away. Held from before a launch until the event after it has been recorded.
#[inline]
pub fn postpone() -> RwLockReadGuard<'static, ()> {
    LAUNCHING.read()
}

#[derive(Default)]
pub struct Contents {
    pub owned: Vec<Arc<DeviceMemory>>,
    pub mapped: Vec<Arc<DeviceMemory>>,
    pub pinned: Vec<HostMemory>,
    _kernels: Option<Arc<Kernels>>,
    _last_launch: Option<Arc<Event>>,
}

/// All that an executor's kernels use. Dropping it retires it.
#[derive(Default)]
pub struct Holdings(pub Contents);

impl Holdings {
    pub fn new(kernels: Arc<Kernels>, last_launch: Arc<Event>) -> Self {
        sweep();
        let mut events = LAST_LAUNCHES.lock();
        events.retain(|event| event.strong_count() > 0);
        events.push(Arc::downgrade(&last_launch));
        let (_kernels, _last_launch) = (Some(kernels), Some(last_launch));
        Self(Contents { _kernels, _last_launch, ..Contents::default() })
    }

    /// Takes over the memory of `other`.
    pub fn absorb(&mut self, mut other: Self) {
        self.0.owned.append(&mut other.0.owned);
        self.0.mapped.append(&mut other.0.mapped);
        self.0.pinned.append(&mut other.0.pinned);
    }
}

impl Drop for Holdings {
    fn drop(&mut self) {
        RETIRED.lock().push(std::mem::take(&mut self.0));
        sweep();
    }
}

/// Frees what has been retired, unless the process has work in flight.
pub fn sweep() {
    let mut retired = RETIRED.lock();
    if retired.is_empty() {
        return;
    }
    let Some(_no_launches) = LAUNCHING.try_write().filter(|_| is_idle()) else { return };
    // Mappings go first, as they may hold the last leases on memory that is owned here.
    retired.iter_mut().for_each(|contents| contents.mapped.clear());
    for contents in retired.iter_mut() {
        contents.owned.retain(|memory| memory.is_leased());
        *contents = Contents { owned: std::mem::take(&mut contents.owned), ..Contents::default() };
    }
    retired.retain(|contents| !contents.owned.is_empty());
}

fn is_idle() -> bool {
    let events: Vec<_> = LAST_LAUNCHES.lock().iter().filter_map(Weak::upgrade).collect();
    // A context that has failed runs nothing any more.
    events.iter().all(|event| event.is_done().unwrap_or(true))
}
