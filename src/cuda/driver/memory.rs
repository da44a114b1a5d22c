//! Device memory that other ranks map.
//!
//! A rank may end while its peers still write to it, so its memory lasts as long as any mapping
//! does: cuMem counts references itself, ranks of one process share an `Arc`, and a mapping by
//! legacy IPC holds a *lease*, the writing end of a pipe whose other end the owner watches.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle};
use parking_lot::Mutex;
use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};

use super::api;
use super::device::Device;
use super::virtual_memory::{Physical, Reservation, allow_access, granule};
use crate::base::error::{OrSystem, Result, fail};
use crate::cuda::abi::Address;

/// The driver packs smaller allocations together, and a legacy handle would expose them all.
const LEGACY_GRANULE: usize = 2 << 20;

/// This process's allocations, by address, for its other ranks to find.
static OWN: Mutex<BTreeMap<Address, Weak<DeviceMemory>>> = Mutex::new(BTreeMap::new());

/// How an allocation is made, and who will map it.
#[derive(Clone, Copy, Default)]
pub struct Sharing {
    /// By cuMem.
    pub is_virtual: bool,
    /// To other processes.
    pub is_exported: bool,
    /// To NICs. Plain memory always allows that.
    pub allows_rdma: bool,
}

/// What a peer needs to map an allocation, besides the file that may come with it.
#[derive(Serialize, Deserialize)]
pub struct Ticket {
    address: Address,
    bytes: usize,
    ipc_handle: Option<IpcHandle>,
}

/// Names a plain allocation to other processes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct IpcHandle([[u8; 32]; 2]);

impl IpcHandle {
    /// The allocation's context is current.
    pub fn of(address: Address) -> Result<Self> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the driver checks the address, and writes one handle.
        unsafe { (api().cuIpcGetMemHandle)(&mut handle, address) }
            .or_cannot("share GPU memory; NCCL_P2P_DISABLE=1 avoids that")?;
        Ok(Self(bytemuck::cast(handle.reserved)))
    }
}

enum Kind {
    Plain { leases: Option<OwnedFd> },
    Opened { _lease: Option<OwnedFd> },
    Virtual { reservation: Arc<Reservation>, mapped: Mutex<Vec<(Address, usize)>> },
}

/// An allocation, or a mapping of one in another process.
pub struct DeviceMemory {
    pub device: Device,
    pub address: Address,
    pub bytes: usize,
    kind: Kind,
}

impl DeviceMemory {
    pub fn create(
        device: Device,
        bytes: usize,
        sharing: Sharing,
    ) -> Result<(Arc<Self>, Ticket, Option<OwnedFd>)> {
        let _entered = device.enter()?;
        let (memory, ipc_handle, file) = if sharing.is_virtual {
            let memory = Self::reserve(device, bytes.next_multiple_of(granule(device)?))?;
            let file = memory.commit(sharing)?;
            (memory, None, file)
        } else {
            let (memory, lease) = Self::create_plain(device, bytes, sharing.is_exported)?;
            let ipc_handle =
                sharing.is_exported.then(|| IpcHandle::of(memory.address)).transpose()?;
            (memory, ipc_handle, lease)
        };
        let ticket = Ticket { address: memory.address, bytes: memory.bytes, ipc_handle };
        let memory = Arc::new(memory);
        OWN.lock().insert(memory.address, Arc::downgrade(&memory));
        Ok((memory, ticket, file))
    }

    /// Allocates plain memory that no other process maps.
    pub fn private(device: Device, bytes: usize) -> Result<Self> {
        let address = device.allocate(bytes)? as Address;
        Ok(Self { device, address, bytes, kind: Kind::Plain { leases: None } })
    }

    /// Allocates cuMem memory, which can be exported later. The device's context is current.
    pub fn shareable(device: Device, bytes: usize, allows_rdma: bool) -> Result<Self> {
        let Some(bytes) = bytes.checked_next_multiple_of(granule(device)?) else {
            fail!(Cuda, "cannot allocate {bytes} bytes on GPU {}", device.ordinal());
        };
        let physical = Physical::create(device, bytes, allows_rdma)?;
        let memory = Self::reserve(device, bytes)?;
        memory.attach(0, bytes, &physical).map(|()| memory)
    }

    /// Gives addresses with no memory behind them yet.
    pub fn reserve(device: Device, bytes: usize) -> Result<Self> {
        Ok(Self::within(Arc::new(Reservation::new(device, bytes)?), 0, bytes))
    }

    /// The same from `offset` on in a reservation that others share.
    pub fn within(reservation: Arc<Reservation>, offset: usize, bytes: usize) -> Self {
        let (device, address) = (reservation.device, reservation.address + offset as u64);
        Self {
            device,
            address,
            bytes,
            kind: Kind::Virtual { reservation, mapped: Mutex::default() },
        }
    }

    /// Maps on `device` what a peer has created.
    pub fn map(
        device: Device,
        ticket: &Ticket,
        file: Option<OwnedFd>,
        in_this_process: bool,
    ) -> Result<Arc<Self>> {
        let (_entered, bytes) = (device.enter()?, ticket.bytes);
        match (ticket.ipc_handle, file) {
            _ if in_this_process => {
                let Some(memory) = OWN.lock().get(&ticket.address).and_then(Weak::upgrade) else {
                    fail!(
                        Remote,
                        "a rank of this process failed while its memory was being mapped"
                    );
                };
                memory.open_to(device).map(|()| memory)
            }
            (None, Some(file)) => {
                let memory = Self::reserve(device, bytes)?;
                memory.import(&file).map(|()| Arc::new(memory))
            }
            (Some(handle), lease @ Some(_)) => Self::open(device, handle, bytes, lease),
            (_, None) => fail!(Internal, "a peer sent no handle for its GPU memory"),
        }
    }

    /// Maps on `device` a plain allocation of another process.
    pub fn open(
        device: Device,
        handle: IpcHandle,
        bytes: usize,
        lease: Option<OwnedFd>,
    ) -> Result<Arc<Self>> {
        let (_entered, mut address) = (device.enter()?, 0);
        let handle = CUipcMemHandle { reserved: bytemuck::cast(handle.0) };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as _;
        // SAFETY: the driver checks the handle, and writes one address.
        unsafe { (api().cuIpcOpenMemHandle_v2)(&mut address, handle, flags) }
            .or_cannot("map a peer's GPU memory")?;
        Ok(Arc::new(Self { device, address, bytes, kind: Kind::Opened { _lease: lease } }))
    }

    /// Whether it can give up its memory and keep its addresses.
    pub fn is_virtual(&self) -> bool {
        matches!(self.kind, Kind::Virtual { .. })
    }

    /// Whether another process would be left writing to freed memory if this were dropped.
    pub fn is_leased(&self) -> bool {
        let Kind::Plain { leases: Some(pipe) } = &self.kind else { return false };
        rustix::io::read(pipe, &mut [0]) != Ok(0)
    }

    /// Lets the kernels of `device`, which is current, use it.
    pub fn open_to(&self, device: Device) -> Result<()> {
        match self.is_virtual() {
            true => allow_access(device.ordinal(), self.address, self.bytes),
            false => device.enable_access_to(&self.device),
        }
    }

    /// Puts new memory behind virtual addresses that have none. The file is for [`Self::import`].
    pub fn commit(&self, sharing: Sharing) -> Result<Option<OwnedFd>> {
        let physical = Physical::create(self.device, self.bytes, sharing.allows_rdma)?;
        self.attach(0, self.bytes, &physical)?;
        sharing.is_exported.then(|| physical.export()).transpose()
    }

    /// Puts another process's memory behind virtual addresses that have none.
    pub fn import(&self, file: &OwnedFd) -> Result<()> {
        self.attach(0, self.bytes, &Physical::import(file)?)
    }

    /// Puts `memory`, which has so many `bytes`, behind the virtual addresses from `offset` on.
    pub fn attach(&self, offset: usize, bytes: usize, memory: &Physical) -> Result<()> {
        let Kind::Virtual { reservation, mapped } = &self.kind else {
            fail!(Internal, "only cuMem can map memory at given addresses");
        };
        let address = self.address + offset as u64;
        reservation.map(address, bytes, memory)?;
        mapped.lock().push((address, bytes));
        allow_access(self.device.ordinal(), address, bytes)
    }

    /// Leaves virtual addresses with no memory behind them. No kernel may be using it.
    pub fn detach(&self) -> Result<()> {
        let Kind::Virtual { reservation, mapped } = &self.kind else { return Ok(()) };
        let mapped = std::mem::take(&mut *mapped.lock());
        mapped.into_iter().try_for_each(|(address, bytes)| reservation.unmap(address, bytes))
    }

    /// With a lease, if it is to be exported.
    fn create_plain(
        device: Device,
        bytes: usize,
        is_exported: bool,
    ) -> Result<(Self, Option<OwnedFd>)> {
        let pipe = is_exported.then(|| pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK));
        let (leases, lease) = pipe.transpose().or_cannot("create a pipe")?.unzip();
        let bytes = bytes.next_multiple_of(LEGACY_GRANULE);
        let address = device.allocate(bytes)? as Address;
        Ok((Self { device, address, bytes, kind: Kind::Plain { leases } }, lease))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Entry::Occupied(known) = OWN.lock().entry(self.address)
            && known.get().strong_count() == 0
        {
            known.remove();
        }
        let Ok(_entered) = self.device.enter() else { return };
        let _ = self.detach();
        // SAFETY: each undoes what made this kind, and no kernel uses the memory any more.
        let _ = unsafe {
            match self.kind {
                Kind::Plain { .. } => (api().cuMemFree_v2)(self.address),
                Kind::Opened { .. } => (api().cuIpcCloseMemHandle)(self.address),
                Kind::Virtual { .. } => return,
            }
        };
    }
}
