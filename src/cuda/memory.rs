//! Device memory that other ranks map.
//!
//! A rank may end while its peers still write to it, so its memory lasts as long as any mapping
//! does: cuMem counts references itself, ranks of one process share an `Arc`, and a mapping by
//! legacy IPC holds a *lease*, the writing end of a pipe whose other end the owner watches.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{
    CUipcMem_flags, CUipcMemHandle, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationProp_st__bindgen_ty_1, CUmemAllocationType, CUmemLocation, CUmemLocationType,
};
use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};

use super::abi::Address;
use super::device::Device;
use super::driver::{self, VirtualMemoryApi, api};
use crate::error::{OrSystem, Result, fail};

const FILE_HANDLE: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// The driver packs smaller allocations together, and a legacy handle would expose them all.
const LEGACY_GRANULE: usize = 2 << 20;

/// This process's plain allocations, by address, for its other ranks to find.
static PLAIN: Mutex<BTreeMap<Address, Weak<DeviceMemory>>> = Mutex::new(BTreeMap::new());

/// Who will map an allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    ThisProcess,
    /// Any process, through cuMem.
    File,
    /// Any process, on a driver without cuMem.
    LegacyIpc,
}

/// What a peer needs to map an allocation, besides the file that may come with it.
#[derive(Serialize, Deserialize)]
pub enum Ticket {
    Plain { address: Address, ipc_handle: Option<[[u8; 32]; 2]> },
    File { bytes: usize },
}

enum Kind {
    Plain { leases: Option<OwnedFd> },
    Opened { _lease: OwnedFd },
    Virtual { api: &'static VirtualMemoryApi, bytes: usize, mapped: bool },
}

/// An allocation, or a mapping of a peer's.
pub struct DeviceMemory {
    device: Device,
    pub address: Address,
    kind: Kind,
}

impl DeviceMemory {
    pub fn create(
        device: Device,
        bytes: usize,
        sharing: Sharing,
    ) -> Result<(Arc<Self>, Ticket, Option<OwnedFd>)> {
        let _entered = device.enter()?;
        match sharing {
            Sharing::File => Self::create_virtual(device, bytes),
            _ => Self::create_plain(device, bytes, sharing == Sharing::LegacyIpc),
        }
    }

    /// Maps on `device` what a peer has created.
    pub fn map(
        device: Device,
        ticket: &Ticket,
        file: Option<OwnedFd>,
        in_this_process: bool,
    ) -> Result<Arc<Self>> {
        let _entered = device.enter()?;
        match (ticket, file) {
            (&Ticket::File { bytes }, Some(file)) => {
                Self::import(device, &file, bytes).map(Arc::new)
            }
            (&Ticket::Plain { address, .. }, _) if in_this_process => Self::find(device, address),
            (&Ticket::Plain { ipc_handle: Some(handle), .. }, Some(lease)) => {
                let (handle, mut address) =
                    (CUipcMemHandle { reserved: bytemuck::cast(handle) }, 0);
                let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as _;
                // SAFETY: the driver checks the handle, and writes one address.
                unsafe { (api().cuIpcOpenMemHandle_v2)(&mut address, handle, flags) }
                    .or_cannot("map a peer's GPU memory")?;
                Ok(Arc::new(Self { device, address, kind: Kind::Opened { _lease: lease } }))
            }
            _ => fail!(Internal, "a peer sent no handle for its GPU memory"),
        }
    }

    /// Whether another process would be left writing to freed memory if this were dropped.
    pub fn is_leased(&self) -> bool {
        let Kind::Plain { leases: Some(pipe) } = &self.kind else { return false };
        rustix::io::read(pipe, &mut [0]) != Ok(0)
    }

    fn create_plain(
        device: Device,
        bytes: usize,
        exported: bool,
    ) -> Result<(Arc<Self>, Ticket, Option<OwnedFd>)> {
        let pipe = exported.then(|| pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK));
        let (leases, lease) = pipe.transpose().or_cannot("create a pipe")?.unzip();
        let address = device.allocate_at_once(bytes.next_multiple_of(LEGACY_GRANULE))? as Address;
        let memory = Arc::new(Self { device, address, kind: Kind::Plain { leases } });
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        if exported {
            // SAFETY: the driver writes one handle.
            unsafe { (api().cuIpcGetMemHandle)(&mut handle, address) }
                .or_cannot("share GPU memory; NCCL_P2P_DISABLE=1 avoids that")?;
        }
        let mut plain = PLAIN.lock();
        plain.retain(|_, known| known.strong_count() > 0);
        plain.insert(address, Arc::downgrade(&memory));
        let ipc_handle = exported.then(|| bytemuck::cast(handle.reserved));
        Ok((memory, Ticket::Plain { address, ipc_handle }, lease))
    }

    fn find(device: Device, address: Address) -> Result<Arc<Self>> {
        let found = PLAIN.lock().get(&address).and_then(Weak::upgrade);
        let Some(memory) = found else {
            fail!(Remote, "a rank of this process failed while its memory was being mapped");
        };
        device.enable_access_to(&memory.device)?;
        Ok(memory)
    }

    fn create_virtual(
        device: Device,
        bytes: usize,
    ) -> Result<(Arc<Self>, Ticket, Option<OwnedFd>)> {
        let api = virtual_memory()?;
        let properties = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: FILE_HANDLE,
            location: location(device),
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: 0,
                usage: 0,
                reserved: [0; 4],
            },
        };
        let (mut granule, mut handle, mut descriptor) = (0, 0, -1 as c_int);
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the driver writes one size.
        unsafe { (api.cuMemGetAllocationGranularity)(&mut granule, &properties, least) }
            .or_cannot("find the size of a GPU page")?;
        let bytes = bytes.next_multiple_of(granule);
        // SAFETY: the driver writes one handle.
        unsafe { (api.cuMemCreate)(&mut handle, bytes, &properties, 0) }
            .or_cannot(format_args!("allocate {bytes} bytes on GPU {}", device.ordinal()))?;
        let handle = Handle { api, handle };
        // SAFETY: for this handle type the driver writes a descriptor, which is then ours.
        let file = unsafe {
            let place = (&raw mut descriptor).cast();
            (api.cuMemExportToShareableHandle)(place, handle.handle, FILE_HANDLE, 0)
                .or_cannot("share GPU memory; NCCL_CUMEM_ENABLE=0 takes another way")?;
            OwnedFd::from_raw_fd(descriptor)
        };
        fcntl_setfd(&file, FdFlags::CLOEXEC).or_cannot("keep GPU memory from child programs")?;
        Ok((Arc::new(handle.map(device, bytes)?), Ticket::File { bytes }, Some(file)))
    }

    fn import(device: Device, file: &OwnedFd, bytes: usize) -> Result<Self> {
        let (api, mut handle) = (virtual_memory()?, 0);
        let descriptor = file.as_raw_fd() as usize as *mut c_void;
        // SAFETY: for this handle type the pointer is the descriptor itself.
        unsafe { (api.cuMemImportFromShareableHandle)(&mut handle, descriptor, FILE_HANDLE) }
            .or_cannot("import a peer's GPU memory; NCCL_CUMEM_ENABLE=0 takes another way")?;
        Handle { api, handle }.map(device, bytes)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let Ok(_entered) = self.device.enter() else { return };
        // SAFETY: each undoes what made this kind, and no kernel uses the memory any more.
        let _ = unsafe {
            match self.kind {
                Kind::Plain { .. } => (api().cuMemFree_v2)(self.address),
                Kind::Opened { .. } => (api().cuIpcCloseMemHandle)(self.address),
                Kind::Virtual { api, bytes, mapped } => {
                    let _ = mapped.then(|| (api.cuMemUnmap)(self.address, bytes));
                    (api.cuMemAddressFree)(self.address, bytes)
                }
            }
        };
    }
}

/// A reference to physical memory. A mapping holds one of its own.
struct Handle {
    api: &'static VirtualMemoryApi,
    handle: u64,
}

impl Handle {
    fn map(&self, device: Device, bytes: usize) -> Result<DeviceMemory> {
        let (api, mut address) = (self.api, 0);
        // SAFETY: the driver writes one address.
        unsafe { (api.cuMemAddressReserve)(&mut address, bytes, 0, 0, 0) }
            .or_cannot("reserve GPU addresses")?;
        let mut memory =
            DeviceMemory { device, address, kind: Kind::Virtual { api, bytes, mapped: false } };
        // SAFETY: the range was just reserved.
        unsafe { (api.cuMemMap)(address, bytes, 0, self.handle, 0) }.or_cannot("map GPU memory")?;
        memory.kind = Kind::Virtual { api, bytes, mapped: true };
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: location(device), flags };
        // SAFETY: the range was just mapped, and there is one description.
        unsafe { (api.cuMemSetAccess)(address, bytes, &access, 1) }
            .or_cannot("open GPU memory to kernels")?;
        Ok(memory)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        let _ = unsafe { (self.api.cuMemRelease)(self.handle) };
    }
}

fn virtual_memory() -> Result<&'static VirtualMemoryApi> {
    match driver::virtual_memory() {
        Some(api) => Ok(api),
        None => fail!(Internal, "cuMem was chosen, but this driver lacks it"),
    }
}

fn location(device: Device) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device.ordinal() }
}
