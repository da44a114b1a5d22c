//! The word by which a rank whose call has failed recalls its loans.

use std::sync::atomic::{AtomicU32, Ordering, fence};

/// Each rank has its own. Zero until it is raised.
#[derive(Default)]
#[repr(transparent)]
pub struct Alarm(AtomicU32);

impl Alarm {
    pub fn raise(&self) {
        // Relaxed: the word is the whole message.
        self.0.store(1, Ordering::Relaxed);
        // Release: the word precedes whatever the program now does to buffers that are still lent.
        fence(Ordering::Release);
    }

    /// If not, all loans read so far were intact.
    #[inline]
    pub fn is_raised(&self) -> bool {
        // Acquire: our loads from a loan precede that of the word.
        fence(Ordering::Acquire);
        // Relaxed: as above.
        self.0.load(Ordering::Relaxed) != 0
    }
}
