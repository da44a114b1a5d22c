//! Host memory that a GPU maps.

use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cudarc::driver::sys::CU_MEMHOSTREGISTER_DEVICEMAP;
use rustix::mm::ProtFlags;

use super::api;
use super::device::Device;
use crate::base::error::Result;
use crate::base::mapping::{MAP_ALIGNMENT, Mapping};
use crate::base::shared_file::{back_unused, create_file};
use crate::cuda::abi::Address;

/// Part of a nameless file, mapped into this process. Dropping it never calls the driver.
pub struct Pages(Mapping);

impl Pages {
    pub fn address(&self) -> usize {
        self.0.address()
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words(offset, 1)[0]
    }

    pub fn words(&self, offset: usize, count: usize) -> &[AtomicU64] {
        let word = size_of::<AtomicU64>();
        assert!(offset + count * word <= self.0.bytes() && offset.is_multiple_of(word));
        // SAFETY: the words are aligned and within the mapping, and any bits are a valid one.
        unsafe { std::slice::from_raw_parts((self.address() + offset) as *const AtomicU64, count) }
    }
}

/// Pinned pages, with their address on one GPU. They last until every process has unmapped them.
pub struct HostMemory {
    device: Device,
    pub pages: Arc<Pages>,
    pub address: Address,
}

impl HostMemory {
    /// Makes zeroed memory, and the file through which others can map it. It lies on the NUMA `node`
    /// if that has room.
    pub fn create(device: Device, bytes: usize, node: Option<u32>) -> Result<(Self, OwnedFd)> {
        let file = create_file("oxccl")?;
        let mapping = map(file.as_fd(), 0, bytes)?;
        node.inspect(|&node| mapping.prefer_node(0..mapping.bytes(), node as usize));
        back_unused(&file, 0, mapping.bytes())?;
        Ok((Self::pin(device, mapping)?, file))
    }

    /// `offset` is a multiple of [`MAP_ALIGNMENT`].
    pub fn map(device: Device, file: BorrowedFd<'_>, offset: u64, bytes: usize) -> Result<Self> {
        Self::pin(device, map(file, offset as usize, bytes)?)
    }

    fn pin(device: Device, mapping: Mapping) -> Result<Self> {
        let (start, bytes) = (mapping.address() as *mut c_void, mapping.bytes());
        let _entered = device.enter()?;
        // SAFETY: the pages stay mapped until they are unregistered.
        unsafe { (api().cuMemHostRegister_v2)(start, bytes, CU_MEMHOSTREGISTER_DEVICEMAP) }
            .or_cannot(format_args!("pin {bytes} bytes of host memory"))?;
        let mut memory = Self { device, pages: Arc::new(Pages(mapping)), address: 0 };
        // SAFETY: the driver writes one address.
        unsafe { (api().cuMemHostGetDevicePointer_v2)(&mut memory.address, start, 0) }
            .or_cannot("map host memory on the GPU")?;
        Ok(memory)
    }
}

fn map(file: BorrowedFd<'_>, offset: usize, bytes: usize) -> Result<Mapping> {
    let bytes = bytes.next_multiple_of(MAP_ALIGNMENT);
    Mapping::new(file, offset, bytes, ProtFlags::READ | ProtFlags::WRITE)
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: the kernels that used these pages have ended.
            let _ = unsafe { (api().cuMemHostUnregister)(self.pages.address() as *mut c_void) };
        }
    }
}
