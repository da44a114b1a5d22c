//! Stream memory operations: a stream writes a word, or waits for one.

use super::{Array, unsupported};
use crate::driver::memory::Transfer;
use crate::driver::{Driver, Handle, Task, driver};
use crate::error::{Result, require};

/// A `CUstreamBatchMemOpParams`.
#[repr(C)]
pub(crate) struct Operation {
    kind: u32,
    address: u64,
    value: u64,
    flags: u32,
    rest: [u32; 5],
}

fn issue(
    stream: Handle,
    address: u64,
    size: usize,
    recipe: impl Fn(&Driver) -> Result<Task> + Send + Sync + 'static,
) -> Result<()> {
    require(address.is_multiple_of(size as u64), "the address is not aligned for the word")?;
    let driver = driver()?;
    driver.issue(&driver.stream(stream)?, recipe).map(drop)
}

fn write(stream: Handle, address: u64, size: usize, value: u64, flags: u32) -> Result<()> {
    const NO_MEMORY_BARRIER: u32 = 1;
    require(flags <= NO_MEMORY_BARRIER, "unknown flags")?;
    issue(stream, address, size, move |driver| {
        let bytes = value.to_le_bytes()[..size].to_vec();
        Transfer::from_bytes(&driver.memory.read(), address, bytes).map(Task::Transfer)
    })
}

fn wait(stream: Handle, address: u64, size: usize, value: u64, flags: u32) -> Result<()> {
    // Both words are at the top of 64 bits, so that a difference wraps around as theirs would.
    let holds: fn(u64, u64, u64) -> bool = match flags {
        0 => |word, value, _| word.wrapping_sub(value) as i64 >= 0,
        1 => |word, value, _| word == value,
        2 => |word, value, _| word & value != 0,
        3 => |word, value, all| word | value != all,
        _ => return unsupported(&format!("a wait with the flags {flags:#x}")),
    };
    let shift = 64 - 8 * size;
    issue(stream, address, size, move |driver| {
        let read = driver.memory.read().word_reader(address, size)?;
        Ok(Task::Wait(Box::new(move || holds(read() << shift, value << shift, !0 << shift))))
    })
}

exports! {
    fn cuStreamWriteValue32_v2(stream: Handle, address: u64, value: u32, flags: u32) {
        write(stream, address, 4, value.into(), flags)
    }

    fn cuStreamWriteValue64_v2(stream: Handle, address: u64, value: u64, flags: u32) {
        write(stream, address, 8, value, flags)
    }

    fn cuStreamWaitValue32_v2(stream: Handle, address: u64, value: u32, flags: u32) {
        wait(stream, address, 4, value.into(), flags)
    }

    fn cuStreamWaitValue64_v2(stream: Handle, address: u64, value: u64, flags: u32) {
        wait(stream, address, 8, value, flags)
    }

    fn cuStreamBatchMemOp_v2(stream: Handle, count: u32, operations: Array<Operation>, flags: u32) {
        require(count < 256 && flags == 0, "a batch has under 256 operations, and no flags")?;
        operations.get(count as usize)?.iter().try_for_each(|&Operation { kind, address, value, flags, .. }| match kind {
            1 => wait(stream, address, 4, value, flags),
            2 => write(stream, address, 4, value, flags),
            4 => wait(stream, address, 8, value, flags),
            5 => write(stream, address, 8, value, flags),
            _ => unsupported(&format!("stream memory operation {kind}")),
        })
    }
}
