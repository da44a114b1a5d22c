//! What the interpreter needs from the owner of global memory.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::{Duration, Instant};

/// The byte that uninitialised memory holds. As any float it is huge, so that it shows in a sum.
///
/// Device memory is stored XORed with it: untouched pages then read as garbage and cost nothing.
pub const GARBAGE: u8 = 0x7b;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// Shared, local or parameter memory, which only one block sees.
    Block,
    Host,
    /// `position` names the span's first byte, the same in every process, and has its offset in a page.
    Device {
        gpu: u32,
        position: u64,
    },
}

impl Home {
    /// The bit of [`crate::Port::written`] and [`crate::Port::watched`] for host memory.
    /// Those below it stand for GPUs.
    pub const HOST_BIT: u32 = 1 << 16;

    pub(crate) fn bit(self) -> u32 {
        match self {
            Self::Block => 0,
            Self::Host => Self::HOST_BIT,
            Self::Device { gpu, .. } => 1 << (gpu % 16),
        }
    }
}

/// A range of addresses that a kernel may use, and the bytes behind it.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: u64,
    pub len: u64,
    pub bytes: *mut u8,
    pub home: Home,
    pub writable: bool,
    /// Whether the link to this memory carries atomic operations.
    pub atomics: bool,
    /// Whether that link delivers a strong store to a 128-byte line in one piece.
    pub whole_lines: bool,
    /// Whether that link is broken, so that stores never arrive.
    pub loses_stores: bool,
}

impl Span {
    #[inline(always)]
    pub(crate) fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.len
    }

    /// What a stored word differs by from its value.
    #[inline(always)]
    pub(crate) fn scramble(&self) -> u64 {
        if matches!(self.home, Home::Device { .. }) { u64::from_ne_bytes([GARBAGE; 8]) } else { 0 }
    }
}

/// What a range of multicast addresses leads to.
pub struct Team {
    /// The same addresses, once for each GPU's memory.
    pub members: Vec<Span>,
    /// How many of them a reducing load reads. Only a broken switch leaves any out.
    pub reduced: usize,
}

/// Global memory as one GPU sees it.
///
/// # Safety
/// A span's bytes must be valid for reads and writes, be aligned as its start is (up to 32 bytes), and
/// stay so while the implementor is borrowed. They must still be readable whenever a later borrow
/// reports the same generation.
pub unsafe trait GlobalMemory {
    /// The span that holds `address`, or why there is none.
    fn resolve(&self, address: u64) -> Result<Span, String>;

    /// Whether any address may be a multicast address.
    fn has_multicast(&self) -> bool {
        false
    }

    fn is_multicast(&self, _address: u64) -> bool {
        false
    }

    /// The team that `address` leads to, or why there is none.
    fn team(&self, _address: u64) -> Result<Team, String> {
        Err("not a multicast address".into())
    }

    /// A number that changes when a span goes away.
    fn generation(&self) -> u64;

    fn locks(&self) -> &PageLocks;
}

/// Sequence locks that make a warp's volatile access to a page indivisible. All processes share them;
/// all zeros is their initial state.
#[repr(C)]
pub struct PageLocks([PageLock; 4096]);

impl PageLocks {
    pub(crate) const PAGE: u64 = 4096;

    #[inline(always)]
    pub(crate) fn of(&self, span: &Span, address: u64) -> &PageLock {
        // Host memory has no name that processes agree on, so one lock covers it all.
        let page = match span.home {
            Home::Device { position, .. } => {
                position.wrapping_add(address - span.start) / Self::PAGE
            }
            _ => 0,
        };
        &self.0[(page.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52) as usize]
    }
}

/// A version number, odd while a writer is at work.
#[repr(C, align(64))]
pub(crate) struct PageLock(AtomicU32);

impl PageLock {
    /// After this long, the holder is taken to have been killed or stopped.
    const TIMEOUT: Duration = Duration::from_secs(2);

    /// Acquires what was written before this version.
    #[inline(always)]
    pub fn version(&self) -> u32 {
        self.0.load(Ordering::Acquire)
    }

    /// Waits until no writer is at work, and returns the version.
    #[inline(always)]
    pub fn settled(&self) -> u32 {
        let version = self.version();
        if version.is_multiple_of(2) { version } else { self.wait_for_writer() }
    }

    #[cold]
    fn wait_for_writer(&self) -> u32 {
        let (mut held, mut since, mut attempts) = (0, Instant::now(), 0_u64);
        loop {
            let version = self.version();
            attempts += 1;
            if version.is_multiple_of(2) {
                return version;
            } else if version != held {
                (held, since) = (version, Instant::now());
            } else if attempts < 100 {
                std::hint::spin_loop();
            } else if since.elapsed() < Self::TIMEOUT {
                std::thread::yield_now();
            } else {
                self.unlock();
            }
        }
    }

    /// Whether nothing was written since [`Self::settled`] returned `version`.
    #[inline(always)]
    pub fn still_at(&self, version: u32) -> bool {
        // Keeps the reads of the data before the second read of the version.
        fence(Ordering::Acquire);
        self.0.load(Ordering::Relaxed) == version
    }

    #[inline(always)]
    pub fn lock(&self) {
        loop {
            let version = self.settled();
            // Acquires the last writer's data; the fence keeps our writes after the odd version.
            if self
                .0
                .compare_exchange(
                    version,
                    version.wrapping_add(1),
                    Ordering::Acquire,
                    Ordering::Relaxed,
                )
                .is_ok()
            {
                return fence(Ordering::Release);
            }
        }
    }

    /// Releases the writes. The version ends even, also if the lock was taken from us meanwhile.
    #[inline(always)]
    pub fn unlock(&self) {
        self.0.store((self.0.load(Ordering::Relaxed) | 1).wrapping_add(1), Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_whose_holder_stopped_is_taken_over() {
        let lock = PageLock(AtomicU32::new(0));
        lock.lock();
        let version = lock.settled();
        assert!(lock.still_at(version));
        // The holder comes back.
        lock.unlock();
        assert!(!lock.still_at(version) && lock.version().is_multiple_of(2));
    }
}
