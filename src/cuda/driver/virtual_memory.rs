//! The two halves of cuMem memory: physical memory, and reserved addresses at which to map it.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as FILE_HANDLES,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as VIRTUAL_MEMORY,
};
use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1,
    CUmemAllocationType, CUmemLocation, CUmemLocationType,
};
use rustix::io::{FdFlags, fcntl_setfd};

use super::device::{Device, Gpu};
use crate::base::error::{OrSystem, Result, fail};
use crate::base::settings::Settings;
use crate::cuda::abi::Address;
use crate::cuda::driver::{self, VirtualMemoryApi};

pub(super) const FILE_HANDLE: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Whether memory of `gpu` can be made and shared by cuMem, and the settings allow that.
pub fn is_usable(gpu: Gpu, settings: &Settings) -> bool {
    let has = |attribute| gpu.attribute(attribute).is_ok_and(|value| value != 0);
    !settings.virtual_memory_disabled
        && driver::virtual_memory().is_some()
        && has(VIRTUAL_MEMORY)
        && has(FILE_HANDLES)
}

/// A reference to physical memory, or to a multicast object. A mapping holds one of its own.
pub struct Physical {
    api: &'static VirtualMemoryApi,
    handle: u64,
}

impl Physical {
    /// NICs can register the memory only if it `allows_rdma`.
    pub fn create(device: Device, bytes: usize, allows_rdma: bool) -> Result<Self> {
        let (api, mut handle, mut properties) = (api()?, 0, properties(device));
        properties.allocFlags.gpuDirectRDMACapable = allows_rdma.into();
        // SAFETY: the driver writes one handle.
        unsafe { (api.cuMemCreate)(&mut handle, bytes, &properties, 0) }
            .or_cannot(format_args!("allocate {bytes} bytes on GPU {}", device.ordinal()))?;
        Ok(Self { api, handle })
    }

    /// Gives the memory that is mapped at `address`.
    pub fn behind(address: Address) -> Result<Self> {
        let (api, mut handle) = (api()?, 0);
        // SAFETY: the driver checks the address, and writes one handle.
        unsafe { (api.cuMemRetainAllocationHandle)(&mut handle, address as *mut c_void) }
            .or_cannot("find cuMem memory at the address")?;
        Ok(Self { api, handle })
    }

    /// # Safety
    /// The handle is a reference that nothing else will release.
    pub(super) unsafe fn adopt(handle: u64) -> Result<Self> {
        Ok(Self { api: api()?, handle })
    }

    pub(super) fn handle(&self) -> u64 {
        self.handle
    }

    pub fn import(file: &OwnedFd) -> Result<Self> {
        let (api, mut handle) = (api()?, 0);
        let descriptor = file.as_raw_fd() as usize as *mut c_void;
        // SAFETY: for this handle type the pointer is the descriptor itself.
        unsafe { (api.cuMemImportFromShareableHandle)(&mut handle, descriptor, FILE_HANDLE) }
            .or_cannot("import a peer's GPU memory; NCCL_CUMEM_ENABLE=0 takes another way")?;
        Ok(Self { api, handle })
    }

    pub fn export(&self) -> Result<OwnedFd> {
        let mut descriptor = -1 as c_int;
        // SAFETY: for this handle type the driver writes a descriptor, which is then ours.
        let file = unsafe {
            let place = (&raw mut descriptor).cast();
            (self.api.cuMemExportToShareableHandle)(place, self.handle, FILE_HANDLE, 0).or_cannot(
                "share GPU memory as a file descriptor; NCCL_CUMEM_ENABLE=0 takes another way",
            )?;
            OwnedFd::from_raw_fd(descriptor)
        };
        fcntl_setfd(&file, FdFlags::CLOEXEC).or_cannot("keep GPU memory from child programs")?;
        Ok(file)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        let _ = unsafe { (self.api.cuMemRelease)(self.handle) };
    }
}

/// A range of addresses. Whoever maps memory in it unmaps that before letting go of this.
pub struct Reservation {
    api: &'static VirtualMemoryApi,
    pub device: Device,
    pub address: Address,
    bytes: usize,
}

impl Reservation {
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        let (api, mut address) = (api()?, 0);
        // SAFETY: the driver writes one address.
        unsafe { (api.cuMemAddressReserve)(&mut address, bytes, granule(device)?, 0, 0) }
            .or_cannot("reserve GPU addresses")?;
        Ok(Self { api, device, address, bytes })
    }

    /// Maps all of `memory`, which has so many `bytes`.
    pub fn map(&self, address: Address, bytes: usize, memory: &Physical) -> Result<()> {
        // SAFETY: the driver refuses a range that is not reserved, or is mapped.
        unsafe { (self.api.cuMemMap)(address, bytes, 0, memory.handle, 0) }
            .or_cannot("map GPU memory")
    }

    /// No kernel may be using the memory.
    pub fn unmap(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the range is ours, and the host holds no reference into it.
        unsafe { (self.api.cuMemUnmap)(address, bytes) }.or_cannot("unmap GPU memory")
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: the range is ours, and nothing is mapped in it any more.
            let _ = unsafe { (self.api.cuMemAddressFree)(self.address, self.bytes) };
        }
    }
}

/// Lets kernels on the GPU with this `ordinal` use a range of whole mappings.
pub fn allow_access(ordinal: i32, address: Address, bytes: usize) -> Result<()> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = CUmemAccessDesc { location: location(ordinal), flags };
    // SAFETY: the driver checks the range, and there is one description.
    unsafe { (api()?.cuMemSetAccess)(address, bytes, &access, 1) }
        .or_cannot("open GPU memory to kernels")
}

/// The size and address of every mapping are multiples of this.
pub fn granule(device: Device) -> Result<usize> {
    let (api, mut granule) = (api()?, 0);
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the driver writes one size.
    unsafe { (api.cuMemGetAllocationGranularity)(&mut granule, &properties(device), least) }
        .or_cannot("find the size of a GPU page")?;
    Ok(granule)
}

fn properties(device: Device) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: FILE_HANDLE,
        location: location(device.ordinal()),
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    }
}

fn location(ordinal: i32) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal }
}

fn api() -> Result<&'static VirtualMemoryApi> {
    match driver::virtual_memory() {
        Some(api) => Ok(api),
        None => fail!(Cuda, "this CUDA driver lacks cuMem"),
    }
}
