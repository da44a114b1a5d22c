//! The copy of a rank's halt word that kernels read in GPU memory.
//!
//! The transfer that updates it may be queued behind a kernel that never ends, so nothing depends on it
//! alone. A long wait reads the host's word, and so does the first kernel after [`abi::IDLE_SECONDS`] without one.

use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use parking_lot::Mutex;

use super::abi::{self, Address};
use super::driver::stream::{Event, PrivateStream};
use crate::base::error::Result;

pub struct HaltCopy {
    /// The rank's `RankState`, while that is mapped.
    state: Mutex<Option<Address>>,
    /// It follows the transfer.
    pub landed: Arc<Event>,
    /// Its stream calls can block, so the monitor's thread makes them.
    pub sender: OnceLock<Thread>,
    is_sent: AtomicBool,
    // Relaxed, for both: the communicator's lock, an event or waking the sender orders each.
    may_start_late: AtomicBool,
    pub has_exited: AtomicBool,
}

impl HaltCopy {
    pub fn new(landed: Event) -> Self {
        let (state, sender, is_sent, may_start_late, has_exited) = Default::default();
        Self { state, landed: Arc::new(landed), sender, is_sent, may_start_late, has_exited }
    }

    /// After `None`, no more transfers are enqueued.
    pub fn set_state(&self, state: Option<Address>) {
        *self.state.lock() = state;
    }

    /// From now on, a kernel may start at any time.
    pub fn expect_late_starts(&self) {
        self.may_start_late.store(true, Ordering::Relaxed);
    }

    pub fn wake_sender(&self) {
        self.sender.get().inspect(|thread| thread.unpark());
    }

    /// Whether no kernel runs, and none can start without a call.
    pub fn is_idle(&self, last_launch: &Event) -> Result<bool> {
        let is_unmapped = self.state.try_lock().is_some_and(|state| state.is_none());
        Ok(last_launch.is_done()? && (is_unmapped || !self.may_start_late.load(Ordering::Relaxed)))
    }

    /// Enqueues the transfer for a halted rank, once, if any kernel could need it.
    pub fn send(&self, halt_word: &AtomicU64, last_launch: &Event) -> Result<()> {
        // Relaxed: only the sender's thread sets it.
        if self.is_sent.load(Ordering::Relaxed) || self.is_idle(last_launch)? {
            return Ok(());
        }
        let (device, state) = (last_launch.device, self.state.lock());
        let Some(state) = *state else { return Ok(()) };
        let (_entered, own) = (device.enter()?, PrivateStream::new(device)?);
        let gate = state + (offset_of!(abi::RankState, gate) + offset_of!(abi::Gate, halt)) as u64;
        // SAFETY: the low half of the word is its cause, and neither end is freed before the event.
        unsafe { own.stream.write_later(gate, halt_word.as_ptr().cast(), size_of::<u32>()) }?;
        own.stream.record(&self.landed)?;
        // Release: the event is recorded before anyone asks it, as one that is not counts as done.
        self.is_sent.store(true, Ordering::Release);
        Ok(())
    }

    pub fn has_landed(&self) -> Result<bool> {
        // Acquire: pairs with `send`.
        Ok(self.is_sent.load(Ordering::Acquire) && self.landed.is_done()?)
    }
}
