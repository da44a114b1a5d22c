//! Copies and fills, which block the host exactly when CUDA's do.

use super::Array;
use crate::driver::graph::Operation;
use crate::driver::memory::Transfer;
use crate::driver::{Driver, Handle, Task, driver};
use crate::error::{Result, require};

/// Whether the target and the source must be device memory (`true`), host memory, or may be either.
pub(super) type Direction = [Option<bool>; 2];

pub(super) const ANY: Direction = [None, None];
pub(super) const TO_DEVICE: Direction = [Some(true), Some(false)];
pub(super) const TO_HOST: Direction = [Some(false), Some(true)];
pub(super) const ON_DEVICE: Direction = [Some(true), Some(true)];

/// Without a stream, this is one of the synchronous calls.
pub(super) fn copy(
    target: u64,
    source: u64,
    len: usize,
    direction: Direction,
    stream: Option<Handle>,
) -> Result<()> {
    let driver = driver()?;
    let queue = driver.stream(stream.unwrap_or(Handle::NULL))?;
    if len == 0 {
        return Ok(());
    }
    let space = driver.memory.read();
    for (address, expected) in [target, source].into_iter().zip(direction) {
        require(
            expected != Some(true) || !space.is_pageable(address),
            "a pageable host pointer was given as a device pointer",
        )?;
        require(
            expected != Some(false) || !space.is_on_device(address),
            "a device pointer was given as a host pointer",
        )?;
    }
    let blocks = match stream {
        Some(_) => space.is_pageable(target),
        None => !(space.is_on_device(target) && space.is_on_device(source)),
    };
    let transfer = if !blocks && space.is_pageable(source) {
        Transfer::from_bytes(&space, target, Array(source as *const u8).get(len)?.to_vec())?
    } else {
        // SAFETY: by CUDA's contract the ranges are valid during the call, and if one is pageable it blocks.
        unsafe { Transfer::copy(&space, target, source, len)? }
    };
    drop(space);
    let replay = move |driver: &Driver| {
        // SAFETY: by CUDA's contract the ranges of a captured copy are valid whenever the graph runs.
        unsafe { Transfer::copy(&driver.memory.read(), target, source, len) }.map(Task::Transfer)
    };
    if driver.capture(&queue, || Operation::task(replay))? {
        return Ok(());
    }
    if stream.is_none() {
        driver.check_uncapturable_call()?;
    }
    let done = driver.submit(&queue, Task::Transfer(transfer), None);
    if blocks {
        done.wait();
    }
    queue.context.check()
}

/// Even the synchronous calls only block for host memory.
pub(super) fn fill(
    target: u64,
    element: &[u8],
    count: usize,
    stream: Option<Handle>,
) -> Result<()> {
    let driver = driver()?;
    let queue = driver.stream(stream.unwrap_or(Handle::NULL))?;
    require(
        target.is_multiple_of(element.len() as u64),
        "the address is not aligned for the element",
    )?;
    if stream.is_none() {
        driver.check_not_capturing(&queue)?;
        driver.check_uncapturable_call()?;
    }
    let pattern = std::array::from_fn(|at| element[at % element.len()]);
    let len = count.saturating_mul(element.len());
    let blocks = stream.is_none() && !driver.memory.read().is_on_device(target);
    let recipe = move |driver: &Driver| {
        Transfer::fill(&driver.memory.read(), target, len, pattern).map(Task::Transfer)
    };
    if let Some(done) = driver.issue(&queue, recipe)?
        && blocks
    {
        done.wait();
    }
    Ok(())
}

macro_rules! copies {
    ($($blocking:ident, $queued:ident: $direction:expr;)*) => {$(
        exports! {
            fn $blocking(target: u64, source: u64, len: usize) {
                copy(target, source, len, $direction, None)
            }

            fn $queued(target: u64, source: u64, len: usize, stream: Handle) {
                copy(target, source, len, $direction, Some(stream))
            }
        }
    )*};
}

copies! {
    cuMemcpy, cuMemcpyAsync: ANY;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: TO_DEVICE;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: TO_HOST;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: ON_DEVICE;
}

macro_rules! fills {
    ($($blocking:ident, $queued:ident: $element:ty;)*) => {$(
        exports! {
            fn $blocking(target: u64, value: $element, count: usize) {
                fill(target, &value.to_ne_bytes(), count, None)
            }

            fn $queued(target: u64, value: $element, count: usize, stream: Handle) {
                fill(target, &value.to_ne_bytes(), count, Some(stream))
            }
        }
    )*};
}

fills! {
    cuMemsetD8_v2, cuMemsetD8Async: u8;
    cuMemsetD16_v2, cuMemsetD16Async: u16;
    cuMemsetD32_v2, cuMemsetD32Async: u32;
}
