//! A file that a trial's ranks share, apart from the library. Its accesses are sequentially
//! consistent, so that what one rank sees of a fault never precedes the note of it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

pub const FILE: &str = "board";

#[repr(transparent)]
pub struct Count(AtomicU64);

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, SeqCst);
    }

    pub fn raise_to(&self, value: u64) {
        self.0.fetch_max(value, SeqCst);
    }

    pub fn wait_for(&self, count: usize) {
        until(|| self.get() >= count as u64);
    }
}

#[repr(C)]
pub struct Board {
    /// Ranks that have come to the target step; survivors past their calls; and past everything.
    pub ready: Count,
    pub stopped_calling: Count,
    pub closed: Count,
    /// By [`microseconds`]. Zero until the fault, and if a cut finds no connection.
    pub struck_at: Count,
    /// One if the victim was then in the library, or waiting for its init or its kernels.
    pub struck_inside: Count,
    pub survivors_with_errors: Count,
    /// The most microseconds from the fault to a survivor's error.
    pub latest_error: Count,
    pub checked_calls: Count,
}

impl Board {
    pub fn map() -> &'static Self {
        let file = File::options().read(true).write(true).open(FILE).unwrap();
        let (bytes, access) = (size_of::<Self>(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the file has this size, any bytes are a board, and it is never unmapped.
        unsafe {
            let at = std::ptr::null_mut();
            let start = libc::mmap(at, bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
            assert_ne!(start, libc::MAP_FAILED);
            &*start.cast()
        }
    }

    pub fn read(bytes: &[u8]) -> Self {
        assert_eq!(bytes.len(), size_of::<Self>());
        // SAFETY: any bytes are a board.
        unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() }
    }

    pub fn note_fault(&self, is_inside: bool) {
        self.struck_inside.add(is_inside.into());
        self.struck_at.raise_to(microseconds());
    }
}

/// On a clock that all processes share.
pub fn microseconds() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000
}

/// Polls often at first, and then less.
pub fn until(mut is_over: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_over() {
        let pause = started.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_micros(100), Duration::from_millis(20)));
    }
}
