//! The executor behind a communicator, of either kind.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use oxccl_plan::select::Target;

use crate::config::{DeviceKind, Settings};
use crate::control::Peers;
use crate::error::{Result, fail};
use crate::host;
use crate::launch::{Batch, Launch};

pub enum Engine {
    Host(host::Executor),
}

impl Engine {
    /// Collective.
    pub fn connect(
        peers: &mut Peers,
        settings: &Settings,
        aborted: Arc<AtomicBool>,
    ) -> Result<Self> {
        if settings.device == Some(DeviceKind::Cuda) {
            fail!(InvalidUsage, "this build of oxccl has no CUDA executor");
        }
        Ok(Self::Host(host::Executor::connect(peers, settings, aborted)?))
    }

    pub fn target(&self) -> Target {
        match self {
            Self::Host(executor) => Target::Host { capacity: executor.capacity() },
        }
    }

    /// The detected machine type.
    pub fn machine(&self) -> String {
        match self {
            Self::Host(_) => "generic".into(),
        }
    }

    /// Runs, or puts on `_stream`, the launches of a call made outside any group.
    ///
    /// # Safety
    /// The launches' addresses are valid until they have run.
    #[inline]
    pub unsafe fn submit(&mut self, launches: &[Launch], _stream: usize) -> Result<()> {
        match self {
            Self::Host(executor) => {
                // SAFETY: the caller vouches for the addresses.
                unsafe { executor.run(launches) }.inspect_err(|_| executor.abandon())
            }
        }
    }

    /// Runs or enqueues the batches of a group, and gives the outcome of each.
    ///
    /// # Safety
    /// The batches' addresses are valid until they have run.
    pub unsafe fn submit_group(group: Vec<(&mut Self, &Batch)>) -> Vec<Result<()>> {
        let on_host = group.into_iter().map(|(Self::Host(executor), batch)| (executor, batch));
        // SAFETY: the caller vouches for the addresses.
        unsafe { host::run_group(on_host.collect()) }
    }

    /// Returns once all submitted work has run.
    pub fn drain(&mut self) -> Result<()> {
        match self {
            // A host call has run by the time it returns.
            Self::Host(_) => Ok(()),
        }
    }
}
