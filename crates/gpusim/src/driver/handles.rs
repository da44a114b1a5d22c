//! The opaque handles that programs hold. None is ever reused, so a stale one is always noticed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::error::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn unique() -> Self {
        // Only uniqueness matters, so the counter is relaxed.
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        Self(NEXT.fetch_add(0x10, Ordering::Relaxed))
    }
}

pub struct Handles<T> {
    kind: &'static str,
    objects: Mutex<HashMap<Handle, Arc<T>>>,
}

impl<T> Handles<T> {
    pub fn new(kind: &'static str) -> Self {
        Self { kind, objects: Mutex::default() }
    }

    pub fn add(&self, make: impl FnOnce(Handle) -> T) -> (Handle, Arc<T>) {
        let handle = Handle::unique();
        let object = Arc::new(make(handle));
        self.objects.lock().insert(handle, object.clone());
        (handle, object)
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        self.objects.lock().get(&handle).cloned().ok_or_else(|| self.invalid(handle))
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        self.objects.lock().remove(&handle).ok_or_else(|| self.invalid(handle))
    }

    pub fn remove_where(&self, doomed: impl Fn(&T) -> bool) {
        self.objects.lock().retain(|_, object| !doomed(object));
    }

    fn invalid(&self, handle: Handle) -> Error {
        Code::InvalidHandle.because(format!("{:#x} is not a live {}", handle.0, self.kind))
    }
}
