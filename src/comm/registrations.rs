//! The buffers and windows that the program has registered with a communicator.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::error::{Result, fail};

/// Handles look like aligned pointers, and are never reused in a process.
const HANDLE_STEP: usize = 16;
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(HANDLE_STEP);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Registration {
    Buffer,
    Window,
}

/// Addresses, by kind and handle.
#[derive(Default)]
pub struct Registrations(Mutex<BTreeMap<(Registration, usize), usize>>);

impl Registrations {
    pub fn add(&self, kind: Registration, address: usize, bytes: usize) -> Result<usize> {
        if address == 0 || bytes == 0 || address.checked_add(bytes).is_none() {
            fail!(InvalidArgument, "{bytes} bytes at {address:#x} are not a buffer");
        }
        // Relaxed: the number only has to be unique.
        let handle = NEXT_HANDLE.fetch_add(HANDLE_STEP, Ordering::Relaxed);
        self.0.lock().insert((kind, handle), address);
        Ok(handle)
    }

    pub fn address(&self, kind: Registration, handle: usize) -> Result<usize> {
        known(self.0.lock().get(&(kind, handle)).copied(), kind, handle)
    }

    pub fn remove(&self, kind: Registration, handle: usize) -> Result<()> {
        known(self.0.lock().remove(&(kind, handle)), kind, handle).map(drop)
    }

    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }
}

fn known(address: Option<usize>, kind: Registration, handle: usize) -> Result<usize> {
    let Some(address) = address else {
        let kind = if kind == Registration::Window { "window" } else { "buffer" };
        fail!(
            InvalidUsage,
            "{handle:#x} is not a {kind} that is registered with this communicator"
        );
    };
    Ok(address)
}
