//! Waits until a halted rank's kernels have left the program's buffers. `kernels/lifecycle.cuh` is the
//! kernels' half.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::abi::IDLE_SECONDS;
use super::driver;
use super::driver::stream::Event;
use super::history::KernelHistory;
use super::signals::{Signals, poll_until};
use crate::base::error::Error;

/// Far longer than a kernel's stores take to land. Blocks spend no fence on saying that they run.
const LANDING_TIME: Duration = Duration::from_micros(100);
/// Far longer than a block takes from reading the copy to saying that it runs.
const STARTING_TIME: Duration = Duration::from_millis(10);
/// How long a halted rank waits for a kernel that has yet to start. It may be queued behind one that
/// is stuck, and will touch no buffer.
const QUEUED_TIMEOUT: Duration = Duration::from_millis(500);
/// Without the copy, that holds only for a kernel that starts after this.
const UNCOPIED_TIMEOUT: Duration =
    Duration::from_secs(IDLE_SECONDS as u64).saturating_add(QUEUED_TIMEOUT);

/// Returns once no kernel of a halted rank can touch a buffer any more. A call that another thread is
/// making meanwhile is covered only after [`AbortHandle::expect_late_starts`].
pub fn await_exit(signals: &Arc<Signals>, last_launch: &Event) {
    let (copy, history) = (&signals.halt_copy, KernelHistory::new(signals));
    if copy.has_exited.load(Ordering::Relaxed) {
        return;
    }
    copy.wake_sender();
    let (mut seen, mut since) = (None, Instant::now());
    // A context that has failed runs nothing any more.
    let _ = poll_until(|| {
        let quiet = since.elapsed();
        // A kernel that has failed has copied the halt itself.
        let is_copied = signals.has_held_a_stream() || copy.has_landed()?;
        let is_idle = copy.is_idle(last_launch)?;
        let wait = match () {
            () if is_idle => LANDING_TIME,
            () if !is_copied => UNCOPIED_TIMEOUT,
            // The event alone would not do, since without graph mixing it follows no replay.
            () if last_launch.is_done()? => STARTING_TIME,
            () => QUEUED_TIMEOUT,
        };
        let tracks = history.tracks();
        let is_running = signals.is_landing() || tracks.iter().any(|it| it.is_busy());
        if seen.replace((tracks, is_copied)) != Some((tracks, is_copied)) || is_running {
            since = Instant::now();
        } else if quiet >= wait {
            copy.has_exited.store(!is_idle, Ordering::Relaxed);
            return Ok(true);
        }
        Ok(driver::has_shut_down())
    });
}

/// Lets any thread watch and end an executor's kernels, without the executor.
pub struct AbortHandle {
    signals: Weak<Signals>,
    last_launch: Weak<Event>,
}

impl AbortHandle {
    pub(super) fn new(signals: &Arc<Signals>, last_launch: &Arc<Event>) -> Self {
        Self { signals: Arc::downgrade(signals), last_launch: Arc::downgrade(last_launch) }
    }

    /// Ends the kernels' work for a `cause` that the other ranks need not be told. They hold their
    /// streams until they are released.
    pub fn halt(&self, cause: Error) {
        if let Some(signals) = self.signals.upgrade() {
            signals.halt_for(cause);
        }
    }

    /// Lets streams pass failed calls, since the program knows of the failure.
    pub fn release(&self) {
        self.signals.upgrade().inspect(|signals| signals.release());
    }

    /// Makes [`Self::await_exit`] cover a kernel that has yet to be launched.
    pub fn expect_late_starts(&self) {
        self.signals.upgrade().inspect(|signals| signals.halt_copy.expect_late_starts());
    }

    /// Returns once the kernels, which are halted and released, have left the program's buffers.
    pub fn await_exit(&self) {
        if let Some((signals, last_launch)) = self.signals.upgrade().zip(self.last_launch.upgrade())
        {
            await_exit(&signals, &last_launch);
        }
    }

    /// Why the rank is halted, if it is.
    pub fn fault(&self) -> Option<Error> {
        self.signals.upgrade()?.check().err()
    }
}
