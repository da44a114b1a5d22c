//! Asks for a source's lines before a loop needs them.
//!
//! They may lie in another core's cache. Left to itself, a processor has only as many on their way as
//! the loop's instructions leave room for, which is few for narrow floats.

use std::arch::asm;
use std::ops::Range;

/// A loop asks for so many bytes beyond the one that it is at.
pub const AHEAD_BYTES: usize = 4096;
pub const LINE_BYTES: usize = 64;

/// Fetches that range of `source` into the first-level cache.
#[inline(always)]
pub fn fetch(source: *const u8, Range { start: mut at, end }: Range<usize>) {
    while at < end {
        let line = source.wrapping_add(at);
        // SAFETY: a prefetch never faults.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        at += LINE_BYTES;
    }
}
