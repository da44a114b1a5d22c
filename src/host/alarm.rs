//! The word by which a rank whose call has failed recalls its loans.

use std::sync::atomic::{AtomicU32, Ordering, fence};

/// One more than that rank, or zero.
#[derive(Default)]
#[repr(transparent)]
pub struct Alarm(AtomicU32);

impl Alarm {
    pub fn raise(&self, rank: u32) {
        // Relaxed: the word is the whole message.
        let _ = self.0.compare_exchange(0, rank + 1, Ordering::Relaxed, Ordering::Relaxed);
        // Release: the word precedes whatever the program now does to buffers that are still lent.
        fence(Ordering::Release);
    }

    /// If there is none, all loans read so far were intact.
    #[inline]
    pub fn raised_by(&self) -> Option<u32> {
        // Acquire: our loads from a loan precede that of the word.
        fence(Ordering::Acquire);
        // Relaxed: as above.
        self.0.load(Ordering::Relaxed).checked_sub(1)
    }
}
