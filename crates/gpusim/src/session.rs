//! What all processes under one launcher share: the machine's description, the locks on simulated
//! memory, and a doorbell that wakes sleeping engines.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use gpusim_ptx::PageLocks;
use memmap2::MmapRaw;

use crate::Machine;

#[repr(C)]
struct SharedState {
    locks: PageLocks,
    doorbell: Doorbell,
}

pub struct Session {
    pub(crate) machine: Machine,
    state: MmapRaw,
    folder: PathBuf,
}

impl Session {
    /// Names the session's folder to the processes in it.
    pub const VARIABLE: &str = "GPUSIM_SESSION";

    pub fn create(folder: &Path, machine: &Machine) -> io::Result<()> {
        fs::write(folder.join("machine"), machine.encode())?;
        File::create(folder.join("state"))?.set_len(size_of::<SharedState>() as u64)
    }

    pub(crate) fn join() -> io::Result<Self> {
        let folder = std::env::var_os(Self::VARIABLE)
            .ok_or_else(|| io::Error::other("not started by `gpusim`"))?;
        let folder = Path::new(&folder);
        let machine = Machine::decode(&fs::read_to_string(folder.join("machine"))?)
            .map_err(io::Error::other)?;
        let state =
            MmapRaw::map_raw(&File::options().read(true).write(true).open(folder.join("state"))?)?;
        if state.len() != size_of::<SharedState>() {
            return Err(io::Error::other("the launcher is of another version"));
        }
        Ok(Self { machine, state, folder: folder.into() })
    }

    /// The lowest group of the switch that no process refers to, and its file, now locked.
    pub(crate) fn free_multicast_group(&self) -> io::Result<(u64, File)> {
        let mut group = 0;
        loop {
            let path = self.folder.join(format!("multicast-{group}"));
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            match file.try_lock() {
                Ok(()) => return Ok((group, file)),
                Err(TryLockError::WouldBlock) => group += 1,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    fn state(&self) -> &SharedState {
        // SAFETY: the mapping is page-aligned and of this size, and the state is all atomic integers.
        unsafe { &*self.state.as_ptr().cast() }
    }

    pub(crate) fn locks(&self) -> &PageLocks {
        &self.state().locks
    }

    pub(crate) fn doorbell(&self) -> &Doorbell {
        &self.state().doorbell
    }
}

/// Thirty-two topics, any set of which can be rung or slept on. Every access is sequentially consistent:
/// a sleeper either sees a ring's count, or is woken by the change of `any` that follows it.
#[repr(C)]
pub(crate) struct Doorbell {
    any: AtomicU32,
    rings: [AtomicU32; 32],
}

/// How often each topic had been rung at some moment.
pub(crate) struct Rings([u32; 32]);

fn members(topics: u32) -> impl Iterator<Item = usize> {
    (0..32).filter(move |topic| topics >> topic & 1 != 0)
}

impl Doorbell {
    pub fn rings(&self) -> Rings {
        Rings(self.rings.each_ref().map(|count| count.load(Ordering::SeqCst)))
    }

    pub fn ring(&self, topics: u32) {
        for topic in members(topics) {
            self.rings[topic].fetch_add(1, Ordering::SeqCst);
        }
        self.any.fetch_add(1, Ordering::SeqCst);
        self.futex(libc::FUTEX_WAKE_BITSET, i32::MAX as u32, None, topics);
    }

    /// Sleeps until one of `topics` has been rung since `seen`, or for `timeout`.
    pub fn sleep(&self, topics: u32, seen: &Rings, timeout: Option<Duration>) {
        let deadline = timeout.map(monotonic_time_after);
        loop {
            let any = self.any.load(Ordering::SeqCst);
            if members(topics)
                .any(|topic| self.rings[topic].load(Ordering::SeqCst) != seen.0[topic])
                || self.futex(libc::FUTEX_WAIT_BITSET, any, deadline.as_ref(), topics)
                    == Some(libc::ETIMEDOUT)
            {
                return;
            }
        }
    }

    /// Returns the error number, if any.
    fn futex(
        &self,
        operation: i32,
        value: u32,
        deadline: Option<&libc::timespec>,
        topics: u32,
    ) -> Option<i32> {
        let deadline = deadline.map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the word and the deadline outlive the call, and these operations use no second word.
        let result = unsafe {
            libc::syscall(
                libc::SYS_futex,
                self.any.as_ptr(),
                operation,
                value,
                deadline,
                0_usize,
                topics,
            )
        };
        if result < 0 { io::Error::last_os_error().raw_os_error() } else { None }
    }
}

fn monotonic_time_after(delay: Duration) -> libc::timespec {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    let then = Duration::new(now.tv_sec as u64, now.tv_nsec as u32) + delay;
    libc::timespec { tv_sec: then.as_secs() as _, tv_nsec: then.subsec_nanos().into() }
}
