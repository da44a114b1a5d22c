//! Holds the process's exit until the library's threads have sent what other ranks count on.

use std::sync::{Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A net may hold a message back until its receiver makes the matching call.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Each is paired with its process, since a fork's copy has no thread behind it.
static ALL: Mutex<Vec<(u32, Weak<dyn Outstanding>)>> = Mutex::new(Vec::new());

/// Messages that a thread has yet to send.
pub trait Outstanding: Send + Sync {
    /// Whether the process need not wait for them any longer.
    fn is_settled(&self, waited: Duration) -> bool;

    /// The process waits no longer than this.
    fn timeout(&self) -> Duration {
        TIMEOUT
    }
}

/// The exit waits for `messages`, if they still exist then.
pub fn wait_for(messages: Weak<dyn Outstanding>) {
    static HOOK: Once = Once::new();
    // SAFETY: registers a plain function.
    HOOK.call_once(|| _ = unsafe { libc::atexit(wait_at_exit) });
    let mut all = ALL.lock();
    // Those that have ended are dropped only when the list is full, to spread that work thinly.
    if all.len() == all.capacity() {
        all.retain(|(_, known)| known.strong_count() > 0);
        let live = all.len();
        all.reserve(live);
    }
    all.push((std::process::id(), messages));
}

extern "C" fn wait_at_exit() {
    // The exit may come from a signal handler, while this very thread holds the lock.
    let Some(all) = ALL.try_lock_for(Duration::from_millis(100)) else { return };
    let (started, process) = (Instant::now(), std::process::id());
    for messages in all.iter().filter(|own| own.0 == process).filter_map(|own| own.1.upgrade()) {
        while !messages.is_settled(started.elapsed()) && started.elapsed() < messages.timeout() {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
