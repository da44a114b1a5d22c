//! The virtual-memory calls.

use std::os::fd::IntoRawFd;

use super::{Array, Out, unsupported};
use crate::driver::memory::{DeviceMemory, GRANULARITY, Multicast, Protection, duplicate};
use crate::driver::{Handle, driver};
use crate::error::{Code, Result, require};
use crate::machine::Gpu;

const POSIX_DESCRIPTOR: u32 = 1;
const PINNED: u32 = 1;
const DEVICE: u32 = 1;

#[repr(C)]
pub(crate) struct Location {
    kind: u32,
    ordinal: i32,
}

impl Location {
    fn gpu(&self) -> Result<Gpu> {
        if self.kind != DEVICE {
            unsupported("a location other than a device")?;
        }
        driver()?.gpu(self.ordinal)
    }
}

/// The start of a `CUmemAllocationProp`, and of a `CUmemPoolProps`.
#[repr(C)]
pub(crate) struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

/// A `CUmemAllocationProp` with its flags.
#[repr(C)]
pub(crate) struct WholeProperties {
    start: Properties,
    win32_handle: u64,
    compression: u8,
    allows_rdma: u8,
    rest: [u8; 6],
}

#[repr(C)]
pub(crate) struct AccessDescription {
    location: Location,
    flags: u32,
}

pub(super) fn checked(properties: Option<&Properties>) -> Result<(Gpu, bool)> {
    let properties = properties.filter(|properties| properties.kind == PINNED);
    let properties = properties
        .ok_or_else(|| Code::InvalidValue.because("the allocation type must be pinned"))?;
    if properties.handle_types != 0 {
        require_descriptor(properties.handle_types)?;
    }
    Ok((properties.location.gpu()?, properties.handle_types != 0))
}

pub(super) fn require_descriptor(handle_type: u32) -> Result<()> {
    if handle_type == POSIX_DESCRIPTOR {
        Ok(())
    } else {
        unsupported("a handle type other than a file descriptor")
    }
}

exports! {
    fn cuMemGetAllocationGranularity(granularity: Out<u64>, properties: Option<&Properties>, _option: u32) {
        const HOST_NUMA: u32 = 3;
        // Programs ask this before they learn from cuMemCreate that such memory is not to be had.
        if properties.is_none_or(|properties| properties.location.kind != HOST_NUMA) {
            checked(properties)?;
        }
        granularity.set(GRANULARITY)
    }

    fn cuMemCreate(handle: Out<Handle>, len: u64, properties: Option<&WholeProperties>, flags: u64) {
        let (gpu, exportable) = checked(properties.map(|it| &it.start))?;
        require(flags == 0, "the flags must be zero")?;
        require(len > 0 && len.is_multiple_of(GRANULARITY), "the size is not a multiple of the granularity")?;
        let mut memory = DeviceMemory::create(gpu, len, exportable)?;
        memory.allows_rdma = properties.is_some_and(|it| it.allows_rdma != 0);
        handle.set(driver()?.physical.retain(memory.into()))
    }

    // Programs ask this of any address, to learn whether it is cuMem memory.
    fn cuMemRetainAllocationHandle(handle: Out<Handle>, address: u64) {
        let driver = driver()?;
        let memory = driver.memory.read().memory_at(address).ok_or(Code::InvalidValue)?;
        handle.set(driver.physical.retain(memory))
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<WholeProperties>, handle: Handle) {
        let driver = driver()?;
        let memory = driver.physical.get(handle)?;
        let ordinal = driver.ordinal(|gpu| gpu == memory.gpu).ok_or(Code::InvalidDevice)?;
        let handle_types = if memory.is_shareable() { POSIX_DESCRIPTOR } else { 0 };
        let location = Location { kind: DEVICE, ordinal };
        let (start, allows_rdma) = (Properties { kind: PINNED, handle_types, location }, memory.allows_rdma.into());
        properties.set(WholeProperties { start, win32_handle: 0, compression: 0, allows_rdma, rest: [0; 6] })
    }

    fn cuMemRelease(handle: Handle) {
        let driver = driver()?;
        driver.multicast.remove(handle).map(drop).or_else(|_| driver.physical.release(handle))
    }

    fn cuMemExportToShareableHandle(descriptor: Out<i32>, handle: Handle, handle_type: u32, flags: u64) {
        require_descriptor(handle_type)?;
        require(flags == 0, "the flags must be zero")?;
        let driver = driver()?;
        let exported = match driver.multicast.get(handle) {
            Ok(object) => object.export_descriptor(),
            Err(_) => driver.physical.get(handle)?.export_descriptor(),
        };
        descriptor.set(exported?.into_raw_fd())
    }

    fn cuMemImportFromShareableHandle(handle: Out<Handle>, descriptor: usize, handle_type: u32) {
        require_descriptor(handle_type)?;
        let driver = driver()?;
        let file = duplicate(descriptor.try_into().unwrap_or(-1))?;
        if Multicast::is_in(&file) {
            let object = Multicast::open(file)?;
            return handle.set(driver.multicast.add(|_| object).0);
        }
        let memory = DeviceMemory::import(&file)?;
        handle.set(driver.physical.retain(memory.into()))
    }

    fn cuMemGetHandleForAddressRange(descriptor: Out<i32>, address: u64, len: u64, handle_type: u32, flags: u64) {
        const DMA_BUF: u32 = 1;
        require(handle_type == DMA_BUF && flags == 0, "the type must be dma-buf, and the flags zero")?;
        descriptor.set(driver()?.memory.read().dma_buf(address, len)?.into_raw_fd())
    }

    fn cuMemAddressReserve(address: Out<u64>, len: u64, alignment: u64, _hint: u64, flags: u64) {
        require(flags == 0, "the flags must be zero")?;
        address.set(driver()?.memory.write().reserve(len, alignment)?)
    }

    fn cuMemAddressFree(address: u64, len: u64) {
        driver()?.memory.write().unreserve(address, len)
    }

    fn cuMemMap(address: u64, len: u64, offset: u64, handle: Handle, flags: u64) {
        require(offset == 0 && flags == 0, "the offset and the flags must be zero")?;
        let driver = driver()?;
        if let Ok(object) = driver.multicast.get(handle) {
            object.wait_for_team();
            return driver.memory.write().map_multicast(address, len, object);
        }
        driver.memory.write().map(address, len, driver.physical.get(handle)?)
    }

    fn cuMemUnmap(address: u64, len: u64) {
        driver()?.memory.write().unmap(address, len)
    }

    fn cuMemSetAccess(address: u64, len: u64, descriptions: Array<AccessDescription>, count: usize) {
        let driver = driver()?;
        descriptions.get(count)?.iter().try_for_each(|description| {
            let protection = match description.flags {
                0 => Protection::None,
                1 => Protection::Read,
                3 => Protection::ReadWrite,
                _ => return Err(Code::InvalidValue.because("unknown access flags")),
            };
            driver.memory.write().protect(driver.machine(), address, len, description.location.gpu()?, protection)
        })
    }
}
