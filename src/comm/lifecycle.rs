//! A communicator from when it is ready: how it fails, is suspended and ends.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::MappedMutexGuard;

use super::family::Lineage;
use super::handle::{Communicator, Phase, State, destroyed};
use super::submit::Submitter;
use super::windows::OnGpu;
use crate::base::error::{Code, Error, Result, fail};
use crate::base::log;
use crate::control::{Manner, Meeting, Membership, Series};
use crate::cuda::{AbortHandle, MemoryUse};

/// This is a little longer than the control plane looks for the cause of a failure.
const VERDICT_TIMEOUT: Duration = Duration::from_millis(2500);

pub(super) fn in_progress() -> Error {
    Error::new(Code::InProgress, "the communicator is still being set up")
}

impl Communicator {
    pub(super) fn start(&self, mut state: State, lineage: Lineage) -> Result<()> {
        let mut place = self.state.lock();
        // After marking it, `destroy` takes the lock that we hold.
        if self.is_destroyed() {
            return Err(destroyed());
        }
        let Submitter { executor, membership, .. } = &mut state.submitter;
        if let Some(gpu) = executor.gpu() {
            self.kernel_abort.get_or_init(|| gpu.abort_handle());
            self.on_gpu.get_or_init(|| OnGpu::new(gpu));
            membership.history().follow(gpu.history());
            if let Some(exporter) = gpu.exporter() {
                self.registrations.export_through(exporter);
            }
        }
        if let Some(host) = executor.host() {
            self.requests.get_or_init(|| host.requests().clone());
        }
        self.history.get_or_init(|| Arc::downgrade(membership.history()));
        *place = Some(Box::new(state));
        self.lineage.get_or_init(|| lineage);
        Ok(())
    }

    /// Gives what `ncclCommGetAsyncError` reports.
    pub fn status(&self) -> Result<()> {
        if let Some(fault) = self.kernels().and_then(AbortHandle::fault) {
            self.fail_all_ranks(fault);
        }
        // This comes first, so that an init that fails meanwhile is not taken for one that has succeeded.
        let in_background = |child: &Arc<Self>| child.is_pending() && !child.is_blocking();
        let is_waiting = self.is_pending()
            || self.is_finalizing()
            || self.is_registering()
            || self.children.lock().iter().any(in_background);
        match self.failure() {
            // Relaxed: `failure` orders it, as `revoke` sets that afterwards.
            Some(failure) if !self.revoked.load(Ordering::Relaxed) => {
                Err(self.fail(failure.clone()))
            }
            _ if is_waiting => Err(in_progress()),
            _ => Ok(()),
        }
    }

    /// Whether its init has yet to end.
    fn is_pending(&self) -> bool {
        self.lineage.get().is_none() && self.failure().is_none()
    }

    /// Until `child` is ready, aborting this one ends its init.
    pub(super) fn adopt(&self, child: Arc<Self>) {
        let mut children = self.children.lock();
        children.retain(|earlier| earlier.is_pending());
        children.push(child);
    }

    pub(crate) fn is_forked_copy(&self) -> bool {
        self.owner != std::process::id()
    }

    pub(super) fn kernels(&self) -> Option<&AbortHandle> {
        self.kernel_abort.get().filter(|_| !self.is_forked_copy())
    }

    /// Fails all ranks with the `error` of this one's call, or with its deeper cause.
    #[cold]
    pub(super) fn fail_all_ranks(&self, error: Error) -> Error {
        self.fail(self.fail_all_ranks_unseen(error))
    }

    /// The same for an error that the program has yet to ask for.
    #[cold]
    pub(super) fn fail_all_ranks_unseen(&self, error: Error) -> Error {
        if let Some(membership) = self.membership().filter(|_| self.failure().is_none()) {
            membership.mailbox().fail(error.clone());
            drop(membership);
            let started = Instant::now();
            while self.failure().is_none() && started.elapsed() < VERDICT_TIMEOUT {
                std::thread::sleep(Duration::from_micros(500));
            }
        }
        self.fail_unseen(error).clone()
    }

    pub(super) fn membership(&self) -> Option<Arc<Membership>> {
        self.lineage.get().filter(|_| !self.is_forked_copy())?.membership().ok()
    }

    /// Whether `rank` is known to have left or died.
    pub fn has_left(&self, rank: u32) -> Result<bool> {
        let Some(membership) = self.membership() else {
            fail!(InvalidUsage, "the communicator has ended, or belongs to another process");
        };
        Ok(membership.mailbox().has_gone(rank))
    }

    /// Waits for outstanding work, then frees the state. Gives any failure that nobody has seen.
    pub(super) fn destroy(&self) -> Result<()> {
        if self.is_forked_copy() {
            return Ok(());
        }
        // The handle stays live while this waits, so that an abort can end the wait.
        let state = self.state.lock().take().filter(|_| self.failure().is_none());
        let drained = state.map_or(Ok(()), |mut state| {
            state.submitter.drain()?;
            self.close_requests("destroyed").map_err(|error| self.fail(error))?;
            let State { cache, submitter, .. } = *state;
            drop(cache);
            submitter.relay_to_the_end();
            Ok(())
        });
        let drained = self.unseen_failure().map_or(drained, |it| Err(self.fail(it.clone())));
        self.mark_destroyed();
        // A non-blocking init may still be running, or have just finished.
        self.interrupt();
        drop(self.state.lock().take());
        self.join_finalizer();
        self.registrations.clear();
        self.disown_windows();
        drained
    }

    /// Ends this rank's waits for others, during init or in a host call.
    fn interrupt(&self) {
        // Relaxed: the flag is the whole message.
        self.aborted.store(true, Ordering::Relaxed);
    }

    /// Ends outstanding work, whichever thread waits for it, and refuses more with `reason`. The program
    /// has asked for this, or is about to be given the reason.
    pub fn stop(&self, reason: Error) {
        self.retire(reason, Manner::Closed);
    }

    fn retire(&self, reason: Error, manner: Manner) {
        self.halt(self.fail(reason.clone()));
        self.own_requests().inspect(|requests| requests.end(reason));
        self.membership().inspect(|membership| membership.retire(manner));
        if let Some(kernels) = self.kernels() {
            // Whoever takes the lock after this finds the failure. One that has it may yet launch.
            if self.state.try_lock().is_none() {
                kernels.expect_late_starts();
            }
            kernels.await_exit();
        }
    }

    fn halt(&self, failure: Error) {
        self.history
            .get()
            .and_then(Weak::upgrade)
            .filter(|_| !self.is_forked_copy())
            .inspect(|history| history.interrupt());
        self.interrupt();
        self.kernels().inspect(|kernels| kernels.halt(failure));
    }

    /// Stops the communicator for a failure that the control thread has found or heard of.
    pub(super) fn on_failure(&self, failure: Error) {
        // Calls that differ can finish, and so hold no stream.
        let loses_results = self.device.is_some()
            && self.failure().is_none()
            && failure.code() == Code::InvalidUsage;
        self.halt(self.fail_unseen(failure.clone()).clone());
        self.own_requests().inspect(|requests| requests.note_failure(failure.clone()));
        if loses_results {
            let rank = self.rank();
            log::scoped(|| {
                tracing::warn!("rank {rank} cannot trust its results on the GPU: {failure}")
            });
        }
    }

    /// Stops the communicator with no error to report, leaving it fit to split, shrink or destroy.
    pub fn revoke(&self) {
        // Relaxed: the failure set below publishes it.
        self.revoked.store(true, Ordering::Relaxed);
        let reason = Error::new(Code::InvalidUsage, "the communicator has been revoked");
        self.retire(reason, Manner::Revoked);
        // A host call on another thread has left the caller's buffers once it has let go of this.
        drop(self.state.lock());
    }

    pub fn abort(&self) -> Result<()> {
        self.stop(Error::new(Code::InvalidUsage, "the communicator was aborted"));
        for child in self.children.lock().iter().filter(|child| child.is_pending()) {
            child.stop(Error::new(Code::InvalidUsage, "the parent communicator was aborted"));
        }
        self.destroy()
    }

    /// Collective on GPUs, where it gives up or takes back memory. A suspended communicator refuses calls.
    pub(super) fn set_suspended(&self, is_suspended: bool) -> Result<()> {
        let mut state = self.lock_to_change(is_suspended)?;
        if self.device.is_some() {
            state.submitter.membership.refusals().note_enqueued(&[Series::Collectives]);
            let meeting = if is_suspended { Meeting::Suspend } else { Meeting::Resume };
            let changed = state.submitter.with_peers(meeting, |executor, peers| {
                executor.gpu().map_or(Ok(()), |gpu| gpu.set_suspended(is_suspended, peers))
            });
            changed.map_err(|error| self.fail(error))?;
        }
        state.phase = if is_suspended { Phase::Suspended } else { Phase::Active };
        Ok(())
    }

    /// Fails unless the communicator can be suspended, or else resumed.
    pub(super) fn lock_to_change(&self, suspends: bool) -> Result<MappedMutexGuard<'_, State>> {
        self.lock_if(|phase| phase == if suspends { Phase::Active } else { Phase::Suspended })
    }

    pub fn is_suspended(&self) -> Result<bool> {
        Ok(self.lock_if(|_| true)?.phase == Phase::Suspended)
    }

    /// The answer is the same whether it is suspended or not.
    pub(crate) fn memory_use(&self) -> Result<MemoryUse> {
        let mut state = self.lock_if(|_| true)?;
        Ok(state.submitter.executor.gpu().map(|gpu| gpu.memory_use()).unwrap_or_default())
    }
}
