//! Finalizing: a communicator refuses further calls, waits for those that it has taken, and then tells
//! the other ranks not to wait for more.

use std::sync::Arc;
use std::thread::JoinHandle;

use super::Communicator;
use super::handle::{Phase, State};
use crate::base::error::{Code, Error, OrSystem, Result, catch};
use crate::control::{Manner, spawn};

impl Communicator {
    /// A non-blocking communicator waits in the background, and is in progress until that has ended.
    pub(super) fn finalize(self: &Arc<Self>) -> Result<()> {
        if self.is_blocking() || self.is_forked_copy() {
            let mut state = self.lock_if(|phase| phase != Phase::Finalized)?;
            return self.finish(&mut state).map_err(|error| self.fail(error));
        }
        let mut finalizer = self.finalizer.lock();
        if finalizer.is_some() {
            return Err(self.refusal(Some(Phase::Finalized)));
        }
        // Another thread's host call may hold the lock for ever.
        if !self.state.is_locked() {
            self.lock_if(|phase| phase != Phase::Finalized)?.phase = Phase::Finalized;
        }
        let own = self.clone();
        let finish = move || {
            let mut state = own.state.lock();
            let state = state.as_deref_mut().filter(|_| own.failure().is_none());
            if let Some(Err(error)) = state.map(|state| catch(|| own.finish(state))) {
                own.fail_unseen(error);
            }
        };
        *finalizer = Some(spawn("oxccl-finalize", finish).or_cannot("start a thread to finalize")?);
        Err(Error::new(Code::InProgress, "the communicator is being finalized"))
    }

    fn finish(&self, state: &mut State) -> Result<()> {
        state.phase = Phase::Finalized;
        state.submitter.drain_unseen()?;
        self.close_requests("finalized")?;
        state.submitter.membership.retire(Manner::Finalized);
        Ok(())
    }

    pub(super) fn is_finalizing(&self) -> bool {
        self.finalizer.lock().as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// The state has gone, so the thread has nothing left to wait for.
    pub(super) fn join_finalizer(&self) {
        let thread = self.finalizer.lock().take();
        let _ = thread.map(JoinHandle::join);
    }
}
