//! Frees what executors leave behind, once that is safe.
//!
//! Freeing GPU memory may wait for every kernel on the device. One of those may be waiting for a
//! call that this very thread has yet to make, so nothing is freed while any communicator of the
//! process has work in flight. What must wait is tried again whenever one is made or ends.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::host_memory::HostMemory;
use super::kernels::Kernels;
use super::memory::DeviceMemory;
use super::stream::Event;

static RETIRED: Mutex<Vec<Contents>> = Mutex::new(Vec::new());
/// For each executor, live or retired, the event after its last launch.
static LAST_LAUNCHES: Mutex<Vec<Weak<Event>>> = Mutex::new(Vec::new());

#[derive(Default)]
pub struct Contents {
    pub owned: Vec<Arc<DeviceMemory>>,
    pub mapped: Vec<Arc<DeviceMemory>>,
    pub pinned: Vec<HostMemory>,
    _kernels: Option<Arc<Kernels>>,
    _last_launch: Option<Arc<Event>>,
}

/// All that an executor's kernels use. Dropping it retires it.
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
}

impl Drop for Holdings {
    fn drop(&mut self) {
        RETIRED.lock().push(std::mem::take(&mut self.0));
        sweep();
    }
}

fn sweep() {
    // Taken out first: whatever is retired after the check below has not been checked.
    let mut retired = std::mem::take(&mut *RETIRED.lock());
    if !retired.is_empty() && is_idle() {
        // Mappings go first, as they may hold the last leases on memory that is owned here.
        retired.iter_mut().for_each(|contents| contents.mapped.clear());
        for contents in &mut retired {
            contents.owned.retain(|memory| memory.is_leased());
            *contents =
                Contents { owned: std::mem::take(&mut contents.owned), ..Contents::default() };
        }
        retired.retain(|contents| !contents.owned.is_empty());
    }
    RETIRED.lock().append(&mut retired);
}

fn is_idle() -> bool {
    let events: Vec<_> = LAST_LAUNCHES.lock().iter().filter_map(Weak::upgrade).collect();
    // A context that has failed runs nothing any more.
    events.iter().all(|event| event.is_done().unwrap_or(true))
}
