//! The unified address space of a process.
//!
//! A device address is reserved but inaccessible, so the host faults on it; its bytes are mapped somewhere
//! else. Addresses have gaps between them, so overruns are caught. So are stale pointers, unless the machine
//! reuses addresses.

mod addresses;
mod multicast;
mod pages;
mod transfer;
mod view;
mod virtual_memory;

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use addresses::Addresses;
use gpusim_ptx::GARBAGE;
use gpusim_ptx::WeakMemory;
use memmap2::{MmapMut, MmapRaw};
pub use multicast::Multicast;
pub use pages::{DeviceMemory, IpcHandle, duplicate};
use parking_lot::Mutex;
pub use transfer::Transfer;
pub(super) use view::View;
pub use virtual_memory::{GRANULARITY, Protection, Retained};

use super::Handle;
use super::context::Context;
use crate::Machine;
use crate::error::{Code, Result, require};
use crate::machine::{Gpu, MAX_GPUS};

#[derive(Clone)]
pub enum Backing {
    Allocated(Arc<DeviceMemory>),
    /// Another process's allocation, and how often this context has opened it.
    Imported(Arc<DeviceMemory>, u32),
    /// Mapped with `cuMemMap`, with each GPU's rights.
    Virtual(Arc<DeviceMemory>, [Protection; MAX_GPUS]),
    Multicast(Arc<Multicast>, [Protection; MAX_GPUS]),
    Pinned(Arc<MmapRaw>),
    Registered {
        writable: bool,
    },
}

pub struct Mapping {
    pub start: u64,
    pub len: u64,
    /// Null for virtual memory, which belongs to no context.
    pub context: Handle,
    pub id: Handle,
    pub backing: Backing,
    /// Neither peer access nor legacy IPC reaches an allocation from a pool.
    pub is_pooled: bool,
}

impl Mapping {
    pub fn device_memory(&self) -> Option<&Arc<DeviceMemory>> {
        match &self.backing {
            Backing::Allocated(memory)
            | Backing::Imported(memory, _)
            | Backing::Virtual(memory, _) => Some(memory),
            Backing::Multicast(..) | Backing::Pinned(_) | Backing::Registered { .. } => None,
        }
    }

    fn bytes(&self) -> *mut u8 {
        match &self.backing {
            Backing::Allocated(memory)
            | Backing::Imported(memory, _)
            | Backing::Virtual(memory, _) => memory.bytes(),
            Backing::Multicast(..) => std::ptr::null_mut(),
            Backing::Pinned(pages) => pages.as_mut_ptr(),
            Backing::Registered { .. } => self.start as *mut u8,
        }
    }

    fn end(&self) -> u64 {
        self.start + self.len
    }

    /// Virtual memory leaves its addresses reserved, and those of host memory were never ours.
    fn vacate(&self, addresses: &mut Addresses) {
        if matches!(self.backing, Backing::Allocated(_) | Backing::Imported(..)) {
            addresses.give_back(self.start, self.len);
        }
    }
}

#[derive(Default)]
pub struct AddressSpace {
    mappings: BTreeMap<u64, Mapping>,
    addresses: Addresses,
    /// The length of each live range from `cuMemAddressReserve`.
    reservations: BTreeMap<u64, u64>,
    /// Pairs of contexts, of which the first may access the second's allocations.
    peers: HashSet<(Handle, Handle)>,
    generation: u64,
    /// The weak memory of each GPU that has run a kernel with it. It points into the mappings.
    pub(in crate::driver) weak: Mutex<BTreeMap<u32, WeakMemory>>,
}

impl AddressSpace {
    pub fn new(machine: &Machine) -> Self {
        Self { addresses: Addresses::new(machine.reuse_addresses), ..Self::default() }
    }

    pub fn find(&self, address: u64) -> Option<&Mapping> {
        self.mappings
            .range(..=address)
            .next_back()
            .map(|(_, mapping)| mapping)
            .filter(|mapping| address < mapping.end())
    }

    fn overlaps(&self, start: u64, len: u64) -> bool {
        self.mappings
            .range(..start + len)
            .next_back()
            .is_some_and(|(_, mapping)| mapping.end() > start)
    }

    /// What is wrong with an unmapped address, if it is in or near a range of device addresses.
    fn diagnose(&self, address: u64) -> Option<String> {
        let (start, len) = self.addresses.near(address)?;
        let range = format!("the {len} bytes of device memory at {start:#x}");
        Some(match address.checked_sub(start) {
            None => format!("out of bounds, {} bytes before {range}", start - address),
            Some(offset) if offset < len && self.reservations.contains_key(&start) => {
                format!("nothing is mapped there in {range}")
            }
            Some(offset) if offset < len => format!("{range} were freed"),
            Some(offset) if offset < len + pages::GUARD => {
                format!("out of bounds, {} bytes after {range}", offset - len)
            }
            Some(_) => return None,
        })
    }

    fn insert(&mut self, start: u64, len: u64, context: Handle, backing: Backing) -> u64 {
        let id = Handle::unique();
        self.mappings.insert(start, Mapping { start, len, context, id, backing, is_pooled: false });
        start
    }

    /// Removes the mapping that starts at `start`, if it is of the expected kind.
    fn remove(&mut self, start: u64, expected: impl Fn(&Backing) -> bool) -> bool {
        let found = self.mappings.get(&start).is_some_and(|mapping| expected(&mapping.backing));
        if found {
            self.before_unmapping();
            self.mappings.remove(&start).inspect(|mapping| mapping.vacate(&mut self.addresses));
        }
        found
    }

    fn before_unmapping(&mut self) {
        self.weak.get_mut().values_mut().for_each(WeakMemory::flush);
        self.generation += 1;
    }

    pub fn forget_context(&mut self, context: Handle) {
        self.before_unmapping();
        let own = self.mappings.values().filter(|mapping| mapping.context == context);
        own.for_each(|mapping| mapping.vacate(&mut self.addresses));
        self.mappings.retain(|_, mapping| mapping.context != context);
        self.peers.retain(|&(from, to)| from != context && to != context);
    }

    pub fn allocate(&mut self, context: &Context, len: u64) -> Result<u64> {
        require(len > 0, "the size is zero")?;
        let memory = Arc::new(DeviceMemory::allocate(context.gpu, len)?);
        let start = self.addresses.issue(len, 0)?;
        Ok(self.insert(start, len, context.handle, Backing::Allocated(memory)))
    }

    pub fn allocate_pooled(&mut self, context: &Context, len: u64) -> Result<u64> {
        let start = self.allocate(context, len)?;
        self.mappings.entry(start).and_modify(|mapping| mapping.is_pooled = true);
        Ok(start)
    }

    pub fn free(&mut self, start: u64) -> Result<()> {
        require(
            self.remove(start, |backing| matches!(backing, Backing::Allocated(_))),
            "not the start of a live device allocation",
        )
    }

    pub fn allocate_pinned(&mut self, context: &Context, len: usize) -> Result<u64> {
        require(len > 0, "the size is zero")?;
        let mut pages = MmapMut::map_anon(len)?;
        pages.fill(GARBAGE);
        Ok(self.insert(
            pages.as_ptr() as u64,
            len as u64,
            context.handle,
            Backing::Pinned(Arc::new(pages.into())),
        ))
    }

    pub fn free_pinned(&mut self, start: u64) -> Result<()> {
        require(
            self.remove(start, |backing| matches!(backing, Backing::Pinned(_))),
            "not the start of a live pinned allocation",
        )
    }

    /// # Safety
    /// The range must stay mapped, and writable if `writable`, until it is unregistered.
    pub unsafe fn register(
        &mut self,
        context: &Context,
        start: u64,
        len: u64,
        writable: bool,
    ) -> Result<()> {
        require(len > 0 && pages::is_mapped(start, len), "the range is empty or not mapped")?;
        require(self.diagnose(start).is_none(), "the range is device memory")?;
        if self.overlaps(start, len) {
            return Err(Code::HostMemoryAlreadyRegistered.into());
        }
        self.insert(start, len, context.handle, Backing::Registered { writable });
        Ok(())
    }

    pub fn unregister(&mut self, start: u64) -> Result<()> {
        let found = self.remove(start, |backing| matches!(backing, Backing::Registered { .. }));
        if found {
            Ok(())
        } else {
            Err(Code::HostMemoryNotRegistered.because("not the start of a registered range"))
        }
    }

    pub fn enable_peer(&mut self, machine: &Machine, from: &Context, to: &Context) -> Result<()> {
        if from.gpu == to.gpu {
            Err(Code::InvalidDevice.because("a device is not its own peer"))
        } else if !machine.can_map(from.gpu, to.gpu) {
            Err(Code::PeerAccessUnsupported.into())
        } else if !self.peers.insert((from.handle, to.handle)) {
            Err(Code::PeerAccessAlreadyEnabled.into())
        } else {
            Ok(())
        }
    }

    pub fn disable_peer(&mut self, from: &Context, to: &Context) -> Result<()> {
        if self.peers.remove(&(from.handle, to.handle)) {
            Ok(())
        } else {
            Err(Code::PeerAccessNotEnabled.into())
        }
    }

    pub fn export(&self, start: u64) -> Result<IpcHandle> {
        match self.mappings.get(&start) {
            Some(Mapping { backing: Backing::Allocated(memory), is_pooled: false, .. }) => {
                Ok(memory.ipc_handle())
            }
            _ => Err(Code::InvalidValue
                .because("an IPC handle needs the start of an allocation from cuMemAlloc")),
        }
    }

    /// Stands for a dma-buf: a file with the range's address and length, for a mock NIC to check.
    pub fn dma_buf(&self, start: u64, len: u64) -> Result<OwnedFd> {
        const PAGE: u64 = 4096;
        require(len > 0 && (start | len).is_multiple_of(PAGE), "the range is not whole pages")?;
        let mapping = self.find(start).filter(|mapping| len <= mapping.end() - start);
        let allows_rdma = mapping.is_some_and(|mapping| match &mapping.backing {
            Backing::Virtual(memory, _) => memory.allows_rdma,
            other => matches!(other, Backing::Allocated(_)),
        });
        require(allows_rdma, "the range is not within an allocation that allows GPUDirect RDMA")?;
        let mut file = pages::anonymous_file()?;
        file.write_all([start, len].map(u64::to_ne_bytes).as_flattened())?;
        Ok(file.into())
    }

    pub fn import(
        &mut self,
        context: &Context,
        handle: &IpcHandle,
        can_reach: impl Fn(Gpu) -> Result<()>,
    ) -> Result<u64> {
        let memory = DeviceMemory::open_ipc(handle)?;
        can_reach(memory.gpu)?;
        for mapping in
            self.mappings.values_mut().filter(|mapping| mapping.context == context.handle)
        {
            if let Backing::Imported(open, count) = &mut mapping.backing
                && open.position == memory.position
            {
                *count += 1;
                return Ok(mapping.start);
            }
        }
        let start = self.addresses.issue(memory.len, 0)?;
        Ok(self.insert(start, memory.len, context.handle, Backing::Imported(Arc::new(memory), 1)))
    }

    pub fn close_import(&mut self, start: u64) -> Result<()> {
        if let Some(Mapping { backing: Backing::Imported(_, count @ 2..), .. }) =
            self.mappings.get_mut(&start)
        {
            *count -= 1;
            return Ok(());
        }
        require(
            self.remove(start, |backing| matches!(backing, Backing::Imported(..))),
            "not an address from cuIpcOpenMemHandle",
        )
    }
}
