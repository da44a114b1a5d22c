//! The multicast calls. An object is shared, mapped and released by the virtual-memory calls.

use super::Out;
use super::virtual_memory::require_descriptor;
use crate::driver::memory::{GRANULARITY, Multicast};
use crate::driver::{Handle, driver};
use crate::error::{Code, Result, require};

/// A `CUmulticastObjectProp`.
#[repr(C)]
pub(crate) struct Properties {
    devices: u32,
    len: u64,
    handle_types: u64,
    flags: u64,
}

fn checked(properties: Option<&Properties>) -> Result<&Properties> {
    let machine = driver()?.machine();
    if !machine.has_multicast() {
        return Err(Code::NotSupported.because("multicast needs --multicast, NVLink and sm_90"));
    }
    let properties =
        properties.ok_or_else(|| Code::InvalidValue.because("the properties are null"))?;
    require(properties.flags == 0, "the flags must be zero")?;
    if properties.handle_types != 0 {
        require_descriptor(properties.handle_types.try_into().unwrap_or(0))?;
    }
    Ok(properties)
}

exports! {
    fn cuMulticastGetGranularity(granularity: Out<u64>, properties: Option<&Properties>, option: u32) {
        checked(properties)?;
        require(option <= 1, "the option is unknown")?;
        granularity.set(GRANULARITY)
    }

    fn cuMulticastCreate(handle: Out<Handle>, properties: Option<&Properties>) {
        let (driver, &Properties { devices, len, handle_types, .. }) = (driver()?, checked(properties)?);
        require((2..=driver.machine().gpus).contains(&devices), "a team has from two to all of the GPUs")?;
        let object = Multicast::create(crate::driver::session()?, devices, len, handle_types != 0)?;
        handle.set(driver.multicast.add(|_| object).0)
    }

    fn cuMulticastAddDevice(handle: Handle, device: i32) {
        let driver = driver()?;
        driver.multicast.get(handle)?.add(driver.gpu(device)?)
    }

    fn cuMulticastBindMem(handle: Handle, offset: u64, memory: Handle, memory_offset: u64, len: u64, flags: u64) {
        require(flags == 0, "the flags must be zero")?;
        let driver = driver()?;
        driver.multicast.get(handle)?.bind(driver.machine(), offset, driver.physical.get(memory)?, memory_offset, len)
    }

    fn cuMulticastBindAddr(handle: Handle, offset: u64, address: u64, len: u64, flags: u64) {
        require(flags == 0, "the flags must be zero")?;
        let driver = driver()?;
        let found = {
            let space = driver.memory.read();
            space.memory_at(address).zip(space.find(address).map(|mapping| address - mapping.start))
        };
        let (memory, at) = found.ok_or_else(|| Code::InvalidValue.because("the memory is not from cuMemCreate"))?;
        driver.multicast.get(handle)?.bind(driver.machine(), offset, memory, at, len)
    }

    fn cuMulticastUnbind(handle: Handle, device: i32, offset: u64, len: u64) {
        let driver = driver()?;
        driver.multicast.get(handle)?.unbind(&mut driver.memory.write(), driver.gpu(device)?, offset, len)
    }
}
