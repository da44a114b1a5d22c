//! Notices that a warp is spinning, and what it is waiting for.
//!
//! A warp spins if it repeats a volatile load of the same address, within a loop that can be a wait, with
//! no store, barrier or call in between. Its next turn records what it reads. If none of that has changed
//! by the turn after, the warp is parked until it does. A spin may also be counting its turns, or watching
//! a clock, so the scheduler still lets parked warps take some turns now and then.

use std::sync::atomic::{Ordering, fence};

use super::Stop;
use crate::memory::PageLock;

const LONGEST_CYCLE: usize = 64;

/// Something that a spinning warp has read.
pub(super) enum Watch {
    /// A page of device memory that several lanes read: one number is cheaper to check than their data.
    Page {
        lock: *const PageLock,
        version: u32,
    },
    Bytes {
        bytes: *const u8,
        len: usize,
        digest: u64,
    },
    /// A value that weak memory gave in place of the one in memory.
    Outdated,
}

impl Watch {
    /// # Safety
    /// The bytes must stay readable until the [`Poll`] that gets this watch is reset.
    pub unsafe fn bytes(bytes: *const u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        let digest = unsafe { digest(bytes, len) };
        // The digest must not be newer than the load that follows, or a change would be missed.
        fence(Ordering::Acquire);
        Self::Bytes { bytes, len, digest }
    }

    fn has_changed(&self) -> bool {
        // SAFETY: a block resets its polls before using them if any span has gone away.
        unsafe {
            match *self {
                Self::Page { lock, version } => (*lock).version() != version,
                Self::Bytes { bytes, len, digest: before } => digest(bytes, len) != before,
                Self::Outdated => true,
            }
        }
    }
}

/// # Safety
/// The bytes must be readable.
unsafe fn digest(bytes: *const u8, len: usize) -> u64 {
    let mix = |digest: u64, word: u32| {
        (digest.rotate_left(23) ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    // SAFETY: the caller's promise; words are only read where they are aligned.
    unsafe {
        if (bytes as usize | len).is_multiple_of(4) {
            (0..len / 4).map(|at| bytes.cast::<u32>().add(at).read_volatile()).fold(0, mix)
        } else {
            (0..len).map(|at| bytes.add(at).read_volatile().into()).fold(0, mix)
        }
    }
}

#[derive(Default)]
pub(super) struct Poll {
    /// For each volatile load since the warp last did real work: a key, and `instructions` by then.
    loads: Vec<(u64, u64)>,
    /// What the warp has issued. Each repeat of a wait is taken back, so that timing has no say.
    pub instructions: u64,
    recording: bool,
    watches: Vec<Watch>,
    /// The [`crate::Home`] bits of the watches.
    pub homes: u32,
    /// Changes when the watches are dropped, which wakes the lanes that were parked on them.
    pub epoch: u32,
    /// Turns that a spin may still take although nothing has changed.
    pub free_turns: u32,
    /// The address on which the warp was last parked.
    pub address: u64,
}

impl Poll {
    #[inline(always)]
    pub fn reset(&mut self) {
        self.loads.clear();
        if self.recording {
            self.watches.clear();
            (self.recording, self.homes, self.epoch) = (false, 0, self.epoch.wrapping_add(1));
        }
    }

    /// Makes the parked lanes try again.
    pub fn wake(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
    }

    /// Announces a volatile load, and returns whether to [`Self::watch`] what it reads.
    pub fn before_load(&mut self, line: u32, address: u64, mask: u32) -> Result<bool, Stop> {
        let key =
            address ^ (u64::from(line) << 32 | u64::from(mask)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if let Some(&(_, instructions)) = self.loads.iter().find(|load| load.0 == key) {
            self.instructions = instructions;
            if self.recording && !self.has_changed() {
                self.address = address;
                self.free_turns = self.free_turns.checked_sub(1).ok_or(Stop::Park)?;
                return Ok(false);
            }
            self.reset();
            self.recording = true;
        } else if self.loads.len() == LONGEST_CYCLE {
            self.reset();
        }
        self.loads.push((key, self.instructions));
        Ok(self.recording)
    }

    pub fn watch(&mut self, watch: Watch, home_bit: u32) {
        self.watches.push(watch);
        self.homes |= home_bit;
    }

    /// A load gave something other than what memory holds, so the next may differ though memory does not.
    pub fn distrust_watches(&mut self) {
        if self.recording {
            self.watches.push(Watch::Outdated);
        }
    }

    pub fn has_changed(&self) -> bool {
        self.watches.iter().any(Watch::has_changed)
    }
}
