//! Messages whose kernels have finished, and which have yet to leave.
//!
//! The program takes them for sent, so it may exit without ending its communicator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::base::process::exit::{self, Outstanding};
use crate::cuda::signals::Signals;

pub struct Backlog {
    signals: Arc<Signals>,
    /// Launches whose messages have all left, or never will. Relaxed: it is the whole message.
    cleared: AtomicU64,
    /// The launches whose messages someone waits for. Relaxed: the proxy is woken afterwards.
    awaited: AtomicU64,
}

impl Backlog {
    pub fn new(signals: Arc<Signals>) -> Arc<Self> {
        let backlog = Arc::new(Self { signals, cleared: 0.into(), awaited: 0.into() });
        exit::wait_for(Arc::<Self>::downgrade(&backlog));
        backlog
    }

    pub fn is_awaited(&self) -> bool {
        self.cleared.load(Ordering::Relaxed) < self.awaited.load(Ordering::Relaxed)
    }

    pub fn clear(&self, launches: u64) {
        self.cleared.store(launches, Ordering::Relaxed);
    }

    /// If the backlog is not empty, this has the proxy look again.
    pub fn is_empty(&self) -> bool {
        self.awaited.fetch_max(self.signals.finished(), Ordering::Relaxed);
        let is_empty = !self.is_awaited();
        if !is_empty {
            self.signals.wake_proxy();
        }
        is_empty
    }
}

impl Outstanding for Backlog {
    fn is_settled(&self, _: Duration) -> bool {
        self.is_empty() || self.signals.is_halted()
    }
}
