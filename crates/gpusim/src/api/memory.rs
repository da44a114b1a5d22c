//! Allocation, pinned host memory and legacy IPC.

use super::Out;
use crate::Machine;
use crate::driver::driver;
use crate::driver::memory::{AddressSpace, DeviceMemory, IpcHandle};
use crate::error::{Code, Result, require};

/// Like NVIDIA's driver, waits for the owning context's work before it takes memory away. A kernel that
/// waits for the caller therefore deadlocks here too.
fn release(address: u64, remove: fn(&mut AddressSpace, u64) -> Result<()>) -> Result<()> {
    let driver = driver()?;
    driver.check_uncapturable_call()?;
    let owner = driver.memory.read().find(address).map(|mapping| mapping.context);
    let owner = owner.and_then(|owner| driver.contexts.get(owner).ok());
    owner.iter().for_each(|owner| owner.synchronize());
    remove(&mut driver.memory.write(), address)?;
    owner.map_or(Ok(()), |owner| owner.check())
}

exports! {
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        free.set_if_wanted(Machine::MEMORY_BYTES - DeviceMemory::used_bytes(driver()?.current()?.gpu));
        total.set_if_wanted(Machine::MEMORY_BYTES);
        Ok(())
    }

    fn cuMemAlloc_v2(address: Out<u64>, len: u64) {
        let driver = driver()?;
        let context = driver.current()?;
        driver.check_uncapturable_call()?;
        address.set(driver.memory.write().allocate(&context, len)?)
    }

    fn cuMemFree_v2(address: u64) {
        if address == 0 { Ok(()) } else { release(address, AddressSpace::free) }
    }

    fn cuMemGetAddressRange_v2(start: Out<u64>, len: Out<u64>, address: u64) {
        let driver = driver()?;
        driver.current()?;
        let space = driver.memory.read();
        let mapping = space.find(address).ok_or(Code::NotFound)?;
        start.set_if_wanted(mapping.start);
        len.set_if_wanted(mapping.len);
        Ok(())
    }

    fn cuMemHostAlloc(address: Out<u64>, len: usize, flags: u32) {
        require(flags < 8, "unknown flags")?;
        let driver = driver()?;
        let context = driver.current()?;
        driver.check_uncapturable_call()?;
        address.set(driver.memory.write().allocate_pinned(&context, len)?)
    }

    fn cuMemAllocHost_v2(address: Out<u64>, len: usize) {
        cuMemHostAlloc(address, len, 0).check()
    }

    fn cuMemFreeHost(address: u64) {
        if address == 0 { Ok(()) } else { release(address, AddressSpace::free_pinned) }
    }

    fn cuMemHostRegister_v2(address: u64, len: u64, flags: u32) {
        const READ_ONLY: u32 = 8;
        require(flags < 16, "unknown flags")?;
        let driver = driver()?;
        let context = driver.current()?;
        driver.check_uncapturable_call()?;
        // SAFETY: by CUDA's contract the range stays mapped while it is registered.
        unsafe { driver.memory.write().register(&context, address, len, flags & READ_ONLY == 0) }
    }

    fn cuMemHostUnregister(address: u64) {
        release(address, AddressSpace::unregister)
    }

    fn cuMemHostGetDevicePointer_v2(device_address: Out<u64>, address: u64, flags: u32) {
        require(flags == 0, "the flags must be zero")?;
        let driver = driver()?;
        driver.current()?;
        let is_pinned = driver.memory.read().find(address).is_some_and(|mapping| mapping.device_memory().is_none());
        if is_pinned { device_address.set(address) } else { Err(Code::InvalidValue.into()) }
    }

    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) {
        let driver = driver()?;
        driver.current()?;
        handle.set(driver.memory.read().export(address)?)
    }

    fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: IpcHandle, flags: u32) {
        const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
        require(flags == LAZY_ENABLE_PEER_ACCESS, "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS")?;
        let driver = driver()?;
        let context = driver.current()?;
        driver.check_uncapturable_call()?;
        let can_reach = |gpu| match gpu == context.gpu || driver.machine().can_map(context.gpu, gpu) {
            true => Ok(()),
            false => Err(Code::PeerAccessUnsupported.into()),
        };
        address.set(driver.memory.write().import(&context, &handle, can_reach)?)
    }

    fn cuIpcCloseMemHandle(address: u64) {
        release(address, AddressSpace::close_import)
    }
}
