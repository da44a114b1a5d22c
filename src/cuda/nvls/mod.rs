//! Sets up NVLS: reducing and broadcasting in the NVLink switch, which `kernels/nvls.cuh` does.
//!
//! A communicator has one multicast object for its ranks' areas, and from its first window on another
//! for all windows. Each takes one of the switch's few groups. The ranks vote after every step that can
//! fail, so they all have an object or none has.

mod proof;
pub mod windows;

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::abi::Address;
use super::driver::device::{Device, Gpu};
use super::driver::kernels::Kernels;
use super::driver::multicast::{self, Binding, Multicast};
use super::driver::virtual_memory::Physical;
use crate::base::error::{Code, Error, Result, fail};
use crate::base::settings::Settings;
use crate::control::Peers;
use crate::topology::Topology;

/// The ranks' areas, bound to one object.
pub struct Nvls {
    pub binding: Arc<Binding>,
    /// Whether windows are to be bound too.
    pub serves_windows: bool,
    /// These are the pages around the rank's own area.
    pages: Range<Address>,
    area: Address,
}

/// Whether a rank on `gpu` would take part, among so many `ranks` that can all stage calls.
pub fn is_wanted(gpu: Gpu, ranks: u32, settings: &Settings) -> bool {
    !settings.nvls.is_disabled
        && settings.restrictions().may_use_switch(ranks, settings.algorithm)
        && multicast::is_supported(gpu)
}

impl Nvls {
    /// Collective. Gives the same kind of result on all ranks. A rank that stages no calls has no `area`.
    pub fn connect(
        device: Device,
        topology: &Topology,
        kernels: &Kernels,
        area: Option<Range<Address>>,
        peers: &mut Peers,
        settings: &Settings,
    ) -> Result<Option<Self>> {
        let (rank, is_alone) = (topology.rank, topology.sharers == 1);
        let is_able = area.is_some()
            && topology.has_virtual_memory
            && is_wanted(device.gpu, peers.ranks(), settings);
        let all = peers.all_gather(&(is_able, is_alone, settings.nvls))?;
        let is_required = all.iter().any(|it| it.2.is_required);
        if is_required && let Some(rank) = all.iter().position(|it| !it.1) {
            fail!(InvalidUsage, "NCCL_NVLS_ENABLE=1, but rank {rank} shares its GPU with another");
        }
        let Some(area) = area.filter(|_| all.iter().all(|it| it.0 && it.1)) else {
            return Ok(None);
        };
        match Self::bind(device, kernels, area, peers)? {
            Ok(nvls) => {
                tracing::info!("rank {rank} has proved NVLS");
                Ok(Some(Self { serves_windows: !all.iter().any(|it| it.2.skips_windows), ..nvls }))
            }
            Err(cause) if is_required => {
                Err(Error::new(cause.code(), format!("NCCL_NVLS_ENABLE=1, but {cause}")))
            }
            Err(cause) => {
                if rank == 0 {
                    tracing::warn!("the communicator goes without NVLS, since {cause}");
                }
                Ok(None)
            }
        }
    }

    fn bind(
        device: Device,
        kernels: &Kernels,
        area: Range<Address>,
        peers: &mut Peers,
    ) -> Voted<Self> {
        let _entered = device.enter()?;
        let pages = pages_around(&area, peers.ranks());
        let pages = passed!(vote(peers, pages));
        let bytes = (pages.end - pages.start) as usize;
        let binding = Binding::new(passed!(share(device, bytes, peers)), 0..bytes).into();
        let nvls = Self { binding, serves_windows: false, pages, area: area.start };
        Ok(nvls.attach(kernels, peers)?.map(|()| nvls))
    }

    /// Collective. Binds the areas, whose contents no job needs, and proves the switch on them.
    fn attach(&self, kernels: &Kernels, peers: &mut Peers) -> Voted<()> {
        passed!(vote(peers, self.binding.bind([self.pages.clone()])));
        let device = self.binding.multicast.mapping.device;
        proof::prove(device, kernels, [self.area, self.address()], peers)
    }

    /// The multicast address of the areas.
    pub fn address(&self) -> Address {
        self.binding.multicast.mapping.address + (self.area - self.pages.start)
    }

    /// Lets go of the area's memory. The object and its addresses stay, for graphs.
    pub fn suspend(&self) -> Result<()> {
        self.binding.unbind()
    }

    /// Collective. It is too late to fall back, since graphs may hold jobs that use the switch.
    pub fn resume(&self, kernels: &Kernels, peers: &mut Peers) -> Result<()> {
        let _entered = self.binding.multicast.mapping.device.enter()?;
        self.attach(kernels, peers)?
    }
}

/// The outer error is that of an exchange. The inner one is the same on all ranks.
type Voted<T> = Result<Result<T>>;

/// Does as `?` does, with both errors of a [`Voted`].
macro_rules! passed {
    ($voted:expr) => {
        match $voted? {
            Ok(value) => value,
            Err(cause) => return Ok(Err(cause)),
        }
    };
}
use passed;

/// Collective. Gives this rank's value if all have one, and otherwise the first rank's error.
fn vote<T>(peers: &mut Peers, own: Result<T>) -> Voted<T> {
    let faults = peers.all_gather(&own.as_ref().err().cloned())?;
    let first = faults.into_iter().enumerate().find_map(|(rank, fault)| Some((rank, fault?)));
    Ok(first.map_or(own, |(rank, it)| Err(Error::new(it.code(), format!("on rank {rank}, {it}")))))
}

fn pages_around(range: &Range<Address>, ranks: u32) -> Result<Range<Address>> {
    let granule = multicast::granule(ranks)? as u64;
    Ok(range.start - range.start % granule..range.end.next_multiple_of(granule))
}

/// Collective. Makes an object for the GPUs of all ranks, and maps it.
fn share(device: Device, bytes: usize, peers: &mut Peers) -> Voted<Arc<Multicast>> {
    let create = || {
        let object = multicast::create(peers.ranks(), bytes)?;
        Ok((object.export()?, object))
    };
    let created = (peers.rank() == 0).then(create).transpose();
    let (file, created) = passed!(vote(peers, created)).unzip();
    let file = peers.all_gather_fds(file.as_ref().map(OwnedFd::as_fd))?.swap_remove(0);
    let object = match (created, file) {
        (Some(object), _) => Ok(object),
        (None, Some(file)) => Physical::import(&file),
        (None, None) => Err(Error::new(Code::Internal, "no multicast object has come")),
    };
    let joined = object.and_then(|object| multicast::join(&object, device).map(|()| object));
    let object = passed!(vote(peers, joined));
    vote(peers, Multicast::map(device, object, bytes))
}
