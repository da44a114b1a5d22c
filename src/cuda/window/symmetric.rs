//! Makes a rank's windows on a GPU, which the program's own kernels read and write.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::allocation::Allocation;
use super::layout::{Description, Entry, descriptor_bytes};
use super::placed::Placed;
use super::team::{self, Addresses, Mapped};
use super::worker::Worker;
use crate::base::error::{Result, fail};
use crate::base::log;
use crate::base::settings::Settings;
use crate::base::window::{Placement, Region, SYMMETRIC, TeamMapping, Window};
use crate::control::Peers;
use crate::cuda::abi::Address;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::DeviceMemory;
use crate::cuda::driver::stream::{Capture, PrivateStream};
use crate::cuda::nvls::windows::{Bound, Location, WindowObject};
use crate::cuda::retire::Reference;
use crate::topology::Topology;

/// Dropping it retires all its windows.
pub struct Symmetric {
    device: Device,
    /// The consecutive ranks, this one among them, that can load and store each other's memory.
    pub team: Range<u32>,
    /// Whether there can be windows at all.
    pub is_available: bool,
    /// From the first window on, it ends those whose memory the program has freed.
    watcher: Mutex<Option<Worker<Infallible>>>,
    addresses: Mutex<Addresses>,
    placed: Arc<Placed>,
    /// There is one if the switch may sum windows where they are.
    multicast: OnceLock<WindowObject>,
}

impl Symmetric {
    pub const WHY_UNAVAILABLE: &str =
        "some rank lacks cuMem, or has NCCL_CUMEM_ENABLE=0 or NCCL_WIN_ENABLE=0";

    /// Collective.
    pub(crate) fn new(
        device: Device,
        topology: &Topology,
        settings: &Settings,
        peers: &mut Peers,
    ) -> Result<Arc<Self>> {
        let all = peers.all_gather(&(team::reach(topology), settings.windows_disabled))?;
        let (reaches, are_disabled): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        Ok(Arc::new(Self {
            device,
            team: team::of(topology.rank, &reaches),
            is_available: topology.has_virtual_memory && !are_disabled.contains(&true),
            watcher: Mutex::default(),
            addresses: Mutex::default(),
            placed: Placed::new(device),
            multicast: OnceLock::new(),
        }))
    }

    /// All ranks call this at init, or none does.
    pub(in crate::cuda) fn bind_windows(&self) {
        self.multicast.get_or_init(WindowObject::default);
    }

    /// Collective. The outer error is that of an exchange. The inner one says why this rank has no
    /// window, and other ranks may have one all the same.
    pub fn place(&self, region: Region, peers: &mut Peers) -> Result<Result<Placement>> {
        // The team's mapping keeps the library's memory, which needs no other address afterwards.
        let (_entered, mut made) = (self.device.enter()?, None);
        let own = self.find_memory(region, &mut made);
        let mapped = team::map(self.device, &self.team, &mut self.addresses.lock(), &own, peers)?;
        let own = mapped.and_then(|mapped| Ok((own?.1, mapped)));
        let bound = self.bind(region, own.as_ref().ok().map(|it| &it.0), peers)?;
        Ok(own.and_then(|(allocation, mapped)| {
            self.describe(region, allocation, mapped, bound, peers)
        }))
    }

    /// Collective. Gives nothing if NVLS has to copy the window's contents, as it does a plain buffer's.
    fn bind(
        &self,
        region: Region,
        allocation: Option<&Allocation>,
        peers: &mut Peers,
    ) -> Result<Option<Bound>> {
        let Some((object, address)) = self.multicast.get().zip(region.address) else {
            return Ok(None);
        };
        let allocation = allocation.filter(|_| region.flags & SYMMETRIC != 0);
        let are_fit = !peers.all_gather(&allocation.is_some())?.contains(&false);
        let Some(allocation) = allocation.filter(|_| are_fit) else { return Ok(None) };
        let (start, rank) = (address as Address, peers.rank());
        let pieces = allocation.pieces.iter().map(|it| it.start..it.start + it.bytes as u64);
        let bound = object.bind(self.device, start..start + region.bytes as u64, pieces, peers)?;
        let tell = |cause: &_| {
            tracing::info!("rank {rank}: NVLS stages the window at {start:#x}, since {cause}")
        };
        Ok(bound.inspect_err(|cause| log::scoped(|| tell(cause))).ok())
    }

    /// Gives where the switch finds a buffer, if that is in a bound window. The rank's context is current.
    pub(in crate::cuda) fn locate(
        &self,
        buffer: Range<Address>,
        capture: Option<Capture>,
    ) -> Option<Location> {
        self.placed.locate(buffer, capture)
    }

    /// Gives the region's address and allocation. If it has none, zeroed memory is `made`.
    fn find_memory(
        &self,
        Region { address, bytes, .. }: Region,
        made: &mut Option<DeviceMemory>,
    ) -> Result<(Address, Allocation)> {
        if !self.is_available {
            fail!(InvalidUsage, "{}", Self::WHY_UNAVAILABLE);
        }
        let address = match address {
            Some(address) => address as Address,
            None => made.insert(zeroed(self.device, bytes)?).address,
        };
        let allocation = Allocation::around(address, bytes, self.device)?;
        if !allocation.is_virtual {
            fail!(InvalidArgument, "it is from cudaMalloc, not from ncclMemAlloc or cuMem");
        }
        Ok((address, allocation))
    }

    fn describe(
        &self,
        Region { address, bytes, flags }: Region,
        allocation: Allocation,
        Mapped { memory, base, stride }: Mapped,
        bound: Option<Bound>,
        peers: &Peers,
    ) -> Result<Placement> {
        let (team, rank, ranks) = (self.team.clone(), peers.rank(), peers.ranks());
        let descriptor = DeviceMemory::private(self.device, descriptor_bytes(ranks))?;
        let (handle, stream) = (descriptor.address, PrivateStream::new(self.device)?);
        let description = Description { base, stride, team: team.clone(), rank, ranks, flags };
        // SAFETY: the memory is new, and has the size of a descriptor.
        unsafe { stream.stream.write(handle, &description.encode(handle)) }?;
        let placed = self.placed.clone();
        Worker::watch(&self.watcher, "oxccl-windows", move || {
            placed.release_freed(0..Address::MAX)
        })?;

        let is_own = address.is_none();
        let address = address.unwrap_or(base as usize + (rank - team.start) as usize * stride);
        let entry = Entry { address: address as Address, bytes: bytes as u64, handle };
        self.placed.insert(entry, allocation, is_own, descriptor, memory, bound)?;
        let mapping = Some(TeamMapping { ranks: team, base: base as usize, stride });
        Ok(Placement { handle: handle as usize, address, mapping })
    }

    /// Gives the address of the table in which kernels find windows.
    pub fn publish_table(&self) -> Result<usize> {
        self.placed.table.lock().publish().map(|address| address as usize)
    }

    /// The GPU memory of device communicators, and of what describes windows to kernels.
    pub(crate) fn own_bytes(&self) -> usize {
        self.placed.own_bytes()
    }

    /// Keeps a window mapped for the graph that is being captured.
    pub(crate) fn keep(&self, window: &Window, capture: Capture) -> Result<()> {
        self.placed.keep(window.handle as Address, capture)
    }

    pub(crate) fn reference(&self, window: &Window) -> Option<Reference> {
        self.placed.reference(window.handle as Address)
    }

    pub fn remove(&self, handle: usize) {
        self.placed.remove(handle as Address);
    }
}

fn zeroed(device: Device, bytes: usize) -> Result<DeviceMemory> {
    let memory = DeviceMemory::shareable(device, bytes, false)?;
    let stream = PrivateStream::new(device)?;
    // SAFETY: the memory is new.
    unsafe { stream.stream.zero(memory.address, memory.bytes) }?;
    stream.stream.synchronize().map(|()| memory)
}
