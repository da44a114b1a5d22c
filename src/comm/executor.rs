//! The executor behind a communicator, of either kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use oxccl_plan::catalog::Entry;
use oxccl_plan::select::Target;

use crate::base::buffer::Buffer;
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::control::Peers;
use crate::cuda::{self, Device};
use crate::host;
use crate::topology::Survey;
use crate::transport::Network;

const WORKSPACE_WORDS: usize = 128;

#[expect(clippy::large_enum_variant, reason = "a host call is spared a pointer to follow")]
pub enum Executor {
    /// It comes with its workspace.
    Host(host::Executor, Box<[AtomicU64; WORKSPACE_WORDS]>),
    Cuda(Box<cuda::Executor>),
}

impl Executor {
    /// Collective. Also gives the survey that it was set up by. With no device, the executor works on
    /// host memory.
    pub fn connect(
        device: Option<Device>,
        peers: &mut Peers,
        settings: &Settings,
        entries: &[Entry],
        aborted: Arc<AtomicBool>,
    ) -> Result<(Self, Survey)> {
        let (executor, mut survey) = match device {
            Some(device) => {
                let (executor, survey) = cuda::Executor::connect(device, peers, settings, entries)?;
                (Self::Cuda(executor.into()), survey)
            }
            None => {
                let survey = Survey::exchange(peers, settings, None)?;
                let executor = host::Executor::connect(peers, &survey, settings, aborted)?;
                (Self::Host(executor, Box::new([const { AtomicU64::new(0) }; _])), survey)
            }
        };
        if let Some(network) = executor.network() {
            survey.add_network(network.graph(), network.name());
        }
        Ok((executor, survey))
    }

    #[inline]
    pub fn host(&mut self) -> Option<&mut host::Executor> {
        if let Self::Host(executor, _) = self { Some(executor) } else { None }
    }

    #[inline]
    pub fn gpu(&mut self) -> Option<&mut cuda::Executor> {
        if let Self::Cuda(executor) = self { Some(executor) } else { None }
    }

    pub fn target(&self) -> Target {
        match self {
            Self::Host(executor, _) => Target::Host { capacity: executor.capacity() },
            Self::Cuda(executor) => executor.target(),
        }
    }

    /// There is one if any of the executor's links cross it.
    pub fn network(&self) -> Option<&Network> {
        match self {
            Self::Host(executor, _) => executor.network(),
            Self::Cuda(executor) => executor.network(),
        }
    }

    /// The *workspace* is memory for the library's own collectives, which both the calling thread
    /// and the executor can reach. This gives it as each of them sees it.
    pub fn workspace(&self) -> (&[AtomicU64], Buffer) {
        let (words, address) = match self {
            Self::Host(_, words) => (&words[..], words.as_ptr() as usize),
            Self::Cuda(executor) => executor.workspace(WORKSPACE_WORDS),
        };
        // SAFETY: the words last for as long as the executor can run anything.
        (words, unsafe { Buffer::new(address) })
    }

    /// Returns once all submitted work has run.
    pub fn drain(&mut self) -> Result<()> {
        match self {
            Self::Host(executor, _) => executor.drain(),
            Self::Cuda(executor) => executor.drain(),
        }
    }
}
