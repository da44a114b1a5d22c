//! The memory behind `ncclMemAlloc`: of the kind that a communicator made now would use.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::error::{Result, fail};

const HOST_ALIGNMENT: usize = 4096;

/// By address.
static HOST_BLOCKS: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());

pub fn allocate(bytes: usize) -> Result<usize> {
    let layout = Layout::from_size_align(bytes.max(1), HOST_ALIGNMENT).ok();
    // SAFETY: the size is not zero.
    match layout.map(|layout| (unsafe { alloc(layout) } as usize, layout)) {
        Some((address @ 1.., layout)) => {
            HOST_BLOCKS.lock().insert(address, layout);
            Ok(address)
        }
        _ => fail!(System, "cannot allocate {bytes} bytes of host memory"),
    }
}

/// # Safety
/// Nothing uses the memory afterwards.
pub unsafe fn free(address: usize) -> Result<()> {
    let Some(layout) = HOST_BLOCKS.lock().remove(&address) else {
        fail!(InvalidArgument, "{address:#x} is not a live allocation of ncclMemAlloc");
    };
    // SAFETY: `allocate` made it with this layout, and it has just left the table.
    unsafe { dealloc(address as *mut u8, layout) };
    Ok(())
}
