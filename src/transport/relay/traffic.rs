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
/// Without `OXCCL_TIMEOUT`, the others get as long between two calls as PyTorch gives them.
const USUAL_PATIENCE: Duration = Duration::from_secs(600);

pub struct Traffic {
    /// When this rank last relayed anything, and when it was last seen to hold a message.
    moved_at: Mutex<Option<Instant>>,
    held_at: Mutex<Option<Instant>>,
    /// After an orderly end, the process's exit waits for a gap of this length.
    pub patience: Duration,
    /// Whether someone waits for quiet. Relaxed: the flag is the whole message.
    is_watched: AtomicBool,
}

impl Traffic {
    /// The exit of a rank that `may_relay` waits for quiet.
    pub fn new(may_relay: bool, timeout: Option<Duration>) -> Arc<Self> {
        let (moved_at, held_at, is_watched) = Default::default();
        let patience = timeout.unwrap_or(USUAL_PATIENCE);
        let traffic = Arc::new(Self { moved_at, held_at, patience, is_watched });
        if may_relay {
            exit::wait_for(Arc::<Self>::downgrade(&traffic));
        }
        traffic
    }

    pub(super) fn note_move(&self) {
        *self.moved_at.lock() = Some(Instant::now());
    }

    pub(super) fn note_held(&self) {
        *self.held_at.lock() = Some(Instant::now());
    }

    /// Whether nothing has moved in the last `gap` of a wait that has lasted so long.
    pub fn has_paused(&self, gap: Duration, waited: Duration) -> bool {
        waited >= gap && self.moved_at.lock().is_none_or(|at| at.elapsed() >= gap)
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
        self.has_paused(QUIET, waited) && self.held_at.lock().is_none_or(|at| at.elapsed() >= QUIET)
    }
}
