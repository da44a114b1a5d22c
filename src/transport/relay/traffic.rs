//! Lets a rank that ends abruptly first pass on the messages that are under way.
//!
//! A relay may finish a collective before the ranks that it relays for, and its program may then abort or exit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::process::exit::{self, Outstanding};

/// No more messages are expected after a gap of this length.
const QUIET: Duration = Duration::from_millis(500);
/// An abort has to return, however much the others still send.
const LONGEST_WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Traffic {
    /// When this rank last relayed anything.
    last: Mutex<Option<Instant>>,
    /// Whether someone waits for quiet. Relaxed: the flag is the whole message.
    is_watched: AtomicBool,
}

impl Traffic {
    /// The exit of a rank that `may_relay` waits for quiet.
    pub fn new(may_relay: bool) -> Arc<Self> {
        let traffic = Arc::<Self>::default();
        if may_relay {
            exit::wait_for(Arc::<Self>::downgrade(&traffic));
        }
        traffic
    }

    pub(super) fn note(&self) {
        *self.last.lock() = Some(Instant::now());
    }

    pub(super) fn is_watched(&self) -> bool {
        self.is_watched.load(Ordering::Relaxed)
    }

    pub fn await_quiet(&self) {
        let started = Instant::now();
        while !self.is_settled(started.elapsed()) && started.elapsed() < LONGEST_WAIT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Outstanding for Traffic {
    fn is_settled(&self, waited: Duration) -> bool {
        self.is_watched.store(true, Ordering::Relaxed);
        waited >= QUIET && self.last.lock().is_none_or(|last| last.elapsed() >= QUIET)
    }
}
