//! Frees what executors leave behind, once that is safe.
//!
//! Freeing GPU memory may wait for every kernel on the device. One of those may be waiting for a
//! call that the process has yet to make, so nothing is freed while any of its communicators has work
//! in flight. A graph may be launched at any moment all the same, so a thread does the freeing, and
//! nobody waits long for that. The thread lasts while anything but a graph puts off its work.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard};

use super::driver::device::Device;
use super::driver::host_memory::HostMemory;
use super::driver::kernels::Kernels;
use super::driver::memory::DeviceMemory;
use super::driver::multicast::Binding;
use super::driver::stream::{Capture, Event};
use crate::base::error::Result;
use crate::base::process::signals::Blocked;

/// How long launches, and callers that want their memory back, wait for one pass of the thread.
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// A busy process may never be idle by itself. After this long, and then at doubling intervals, its
/// launches are held back so that the work in flight can end.
const FIRST_DRAIN: Duration = Duration::from_secs(1);
/// That work may be waiting for one of those launches, so they are held no longer than this.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);

static RETIRED: Mutex<Retired> = Mutex::new(Retired {
    contents: Vec::new(),
    has_thread: false,
    asked: 0,
    answered: 0,
    overdue_at: None,
});
/// Tells of a change to [`Retired::asked`] or [`Retired::answered`].
static CHANGED: Condvar = Condvar::new();
/// The event after the last launch of each executor, live or retired.
static LAST_LAUNCHES: Mutex<Vec<Weak<Event>>> = Mutex::new(Vec::new());
/// Launches share this, and the thread holds it alone while it frees.
static LAUNCHING: RwLock<()> = RwLock::new(());

struct Retired {
    contents: Vec<Contents>,
    has_thread: bool,
    /// So many sweeps have been asked for, and the thread has made a pass for so many.
    asked: u64,
    answered: u64,
    /// When patience with the pass that is under way ends.
    overdue_at: Option<Instant>,
}

impl Retired {
    fn deadline(&self) -> Instant {
        self.overdue_at.unwrap_or_else(|| Instant::now() + PATIENCE)
    }

    /// Whether graphs keep all that is left.
    fn is_all_kept(&self) -> bool {
        self.contents.iter().all(|contents| contents.graphs.exist())
    }

    /// Has the thread make a pass, if there is work for it. Without a thread, the next request tries again.
    fn ask(&mut self) {
        if !self.has_thread && !self.is_all_kept() {
            let _blocked = Blocked::all();
            self.has_thread = thread::Builder::new().name("oxccl-free".into()).spawn(serve).is_ok();
        }
        self.asked += u64::from(self.has_thread);
        CHANGED.notify_all();
    }
}

/// Puts off freeing. A caller holds the guard from before a launch until the event after it has been
/// recorded. It gets none if freeing is overdue, as that may be waiting for this very launch.
#[inline]
pub fn postpone() -> Option<RwLockReadGuard<'static, ()>> {
    LAUNCHING.try_read().or_else(|| {
        let deadline = RETIRED.lock().deadline();
        LAUNCHING.try_read_until(deadline)
    })
}

/// The graphs that use something. The program may replay one at any moment without our knowing, even
/// after its communicator has ended.
#[derive(Default)]
pub struct Graphs {
    /// Each has a reference.
    count: Arc<()>,
    latest: Mutex<Option<Capture>>,
}

/// What a graph drops at its end. A put that waits for a kernel to land it has one too.
pub struct Reference(Option<Arc<()>>);

impl Drop for Reference {
    fn drop(&mut self) {
        drop(self.0.take());
        RETIRED.lock().ask();
    }
}

impl Graphs {
    /// Adds the graph that is being captured, with its copies and executables.
    pub fn add(&self, capture: Capture) -> Result<()> {
        let mut latest = self.latest.lock();
        if *latest != Some(capture) {
            capture.keep(Arc::new(self.reference()))?;
            *latest = Some(capture);
        }
        Ok(())
    }

    pub fn reference(&self) -> Reference {
        Reference(Some(self.count.clone()))
    }

    pub fn exist(&self) -> bool {
        Arc::strong_count(&self.count) > 1
    }
}

#[derive(Default)]
pub struct Contents {
    pub bound: Vec<Arc<Binding>>,
    pub owned: Vec<Arc<DeviceMemory>>,
    pub mapped: Vec<Arc<DeviceMemory>>,
    pub pinned: Vec<HostMemory>,
    /// Those that have launches of the executor.
    pub graphs: Graphs,
    kernels: Option<Arc<Kernels>>,
    events: Vec<Arc<Event>>,
}

impl Contents {
    fn has_more_than_owned(&self) -> bool {
        self.kernels.is_some()
            || !self.bound.is_empty()
            || !self.mapped.is_empty()
            || !self.pinned.is_empty()
    }

    /// Whether a pass would free any of it.
    fn is_due(&self) -> bool {
        !self.graphs.exist()
            && (self.has_more_than_owned() || self.owned.iter().any(|memory| !memory.is_leased()))
    }
}

/// All that an executor's kernels use. Dropping it retires it.
#[derive(Default)]
pub struct Holdings(pub Contents);

impl Holdings {
    pub fn new(kernels: Arc<Kernels>, last_launch: Arc<Event>) -> Self {
        sweep();
        let mut holdings = Self(Contents { kernels: Some(kernels), ..Contents::default() });
        holdings.outlast(last_launch);
        holdings
    }

    /// Puts off all freeing while the work before `event` is in flight.
    pub fn outlast(&mut self, event: Arc<Event>) {
        LAST_LAUNCHES.lock().push(Arc::downgrade(&event));
        self.0.events.push(event);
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
        if self.0.has_more_than_owned() || !self.0.owned.is_empty() {
            RETIRED.lock().contents.push(std::mem::take(&mut self.0));
            sweep();
        }
    }
}

/// Allocates memory for the program, after freeing what communicators have left behind.
pub fn allocate(device: Device, bytes: usize) -> Result<usize> {
    sweep();
    device.allocate(bytes)
}

/// Returns once all that has been retired, and can be freed now, is free.
pub fn sweep() {
    let mut retired = RETIRED.lock();
    retired.ask();
    let (asked, deadline) = (retired.asked, retired.deadline());
    CHANGED.wait_while_until(&mut retired, |retired| retired.answered < asked, deadline);
}

fn serve() {
    let (mut retired, mut since, mut next_drain) = (RETIRED.lock(), Instant::now(), FIRST_DRAIN);
    loop {
        let asked = retired.asked;
        let mut due: Vec<_> = retired.contents.extract_if(.., |it| it.is_due()).collect();
        let drains = since.elapsed() >= next_drain;
        let held = if drains { DRAIN_TIMEOUT } else { Duration::ZERO };
        retired.overdue_at = Some(Instant::now() + PATIENCE);
        if due.is_empty() || MutexGuard::unlocked(&mut retired, || free_if_idle(&mut due, held)) {
            (since, next_drain) = (Instant::now(), FIRST_DRAIN);
        } else if drains {
            next_drain = since.elapsed() * 2;
        }
        retired.contents.append(&mut due);
        (retired.answered, retired.overdue_at) = (asked, None);
        CHANGED.notify_all();
        if retired.asked == asked {
            if retired.is_all_kept() {
                retired.has_thread = false;
                return;
            }
            CHANGED.wait_for(&mut retired, RETRY_INTERVAL);
        }
    }
}

/// Holds launches back for as long as `held` while work is in flight. Leaves only leased memory, or
/// everything if it gives false.
fn free_if_idle(due: &mut Vec<Contents>, held: Duration) -> bool {
    let deadline = Instant::now() + held;
    let Some(_no_launches) = LAUNCHING.try_write_until(deadline) else { return false };
    while has_work_in_flight() {
        if Instant::now() >= deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    due.iter_mut().for_each(|contents| contents.bound.clear());
    // Mappings go first, as they may hold the last leases on memory that is owned here.
    due.iter_mut().for_each(|contents| contents.mapped.clear());
    for contents in due.iter_mut() {
        contents.owned.retain(|memory| memory.is_leased());
        *contents = Contents { owned: std::mem::take(&mut contents.owned), ..Contents::default() };
    }
    due.retain(|contents| !contents.owned.is_empty());
    true
}

/// Whether the process has no work on its way to a GPU or in flight.
pub fn is_idle() -> bool {
    LAUNCHING.try_write().is_some_and(|_no_launches| !has_work_in_flight())
}

/// Waits for the launches that the process has made on `device` so far.
pub fn await_launches(device: Device) {
    // A context that has failed runs nothing any more.
    last_launches()
        .iter()
        .filter(|event| event.device == device)
        .for_each(|it| _ = it.synchronize());
}

fn last_launches() -> Vec<Arc<Event>> {
    let mut events = Vec::new();
    LAST_LAUNCHES.lock().retain(|event| event.upgrade().map(|it| events.push(it)).is_some());
    events
}

fn has_work_in_flight() -> bool {
    // A context that has failed runs nothing any more.
    !last_launches().iter().all(|event| event.is_done().unwrap_or(true))
}
