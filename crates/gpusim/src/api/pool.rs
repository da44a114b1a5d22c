//! Memory pools. They keep nothing back: each allocation is fresh, and is gone once its stream frees it.

use super::virtual_memory::{Properties, checked};
use super::{Array, Out, unsupported};
use crate::driver::stream::Stream;
use crate::driver::{Driver, Handle, Task, driver};
use crate::error::{Code, Result, report, require};

/// A graph's nodes that allocate and free are not simulated.
fn uncaptured(driver: &Driver, stream: Handle) -> Result<Stream> {
    let stream = driver.stream(stream)?;
    driver.check_not_capturing(&stream).map(|()| stream)
}

exports! {
    fn cuMemPoolCreate(pool: Out<Handle>, properties: Option<&Properties>) {
        let (driver, (gpu, _)) = (driver()?, checked(properties)?);
        let ordinal = driver.ordinal(|visible| visible == gpu).ok_or(Code::InvalidDevice)?;
        pool.set(driver.pools.add(|_| ordinal).0)
    }

    fn cuMemPoolSetAttribute(pool: Handle, attribute: i32, value: Array<u64>) {
        const RELEASE_THRESHOLD: i32 = 4;
        driver()?.pools.get(pool)?;
        match attribute {
            RELEASE_THRESHOLD => value.get(1).map(drop),
            _ => unsupported(&format!("pool attribute {attribute}")),
        }
    }

    // Its allocations outlive it.
    fn cuMemPoolDestroy(pool: Handle) {
        driver()?.pools.remove(pool).map(drop)
    }

    fn cuMemAllocFromPoolAsync(address: Out<u64>, len: u64, pool: Handle, stream: Handle) {
        let driver = driver()?;
        uncaptured(driver, stream)?;
        let owner = driver.primary(*driver.pools.get(pool)?)?;
        address.set(driver.memory.write().allocate_pooled(owner, len)?)
    }

    fn cuMemFreeAsync(address: u64, stream: Handle) {
        let driver = driver()?;
        let stream = uncaptured(driver, stream)?;
        let is_live = driver.memory.read().find(address).is_some_and(|mapping| mapping.start == address);
        require(is_live, "not the start of a live device allocation")?;
        let free = move || {
            if driver.memory.write().free(address).is_err() {
                report(&format!("cuMemFreeAsync: {address:#x} was no device allocation when its turn came"));
            }
        };
        driver.submit(&stream, Task::HostFunction(Box::new(free)), None);
        Ok(())
    }
}
