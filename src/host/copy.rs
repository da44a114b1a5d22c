//! Copies that suit where the bytes are going.

/// Below this, the set-up of a special copy costs more than it saves.
const SPECIAL_FROM_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// To memory that this core will use again.
    Cached,
    /// To a link, whose lines another core read last.
    Shared,
    /// To a result too large for the caches.
    Streaming,
}

/// # Safety
/// Both pointers are valid for `bytes`, and the ranges are the same or apart.
#[inline]
pub unsafe fn copy(store: Store, to: *mut u8, from: *const u8, bytes: usize) {
    if std::ptr::eq(to, from) {
        return;
    }
    // SAFETY: the caller vouches for the ranges, which are now known to be apart.
    unsafe {
        match store {
            #[cfg(target_arch = "x86_64")]
            Store::Shared if bytes >= SPECIAL_FROM_BYTES => x86::whole_lines(to, from, bytes),
            #[cfg(target_arch = "x86_64")]
            Store::Streaming if bytes >= SPECIAL_FROM_BYTES => x86::streaming(to, from, bytes),
            _ => to.copy_from_nonoverlapping(from, bytes),
        }
    }
}

#[inline]
pub fn prefetch_for_write(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and is a no-op on processors that lack it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    const LINE_BYTES: usize = 64;

    /// The string instruction overwrites whole lines without first fetching them from the core
    /// that holds them, as vector stores do. Later stores are ordered after it.
    pub unsafe fn whole_lines(to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: it moves exactly the caller's ranges; the ABI keeps the direction flag clear.
        unsafe {
            asm!("rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") bytes => _,
                options(nostack, preserves_flags));
        }
    }

    /// `bytes` is at least a line.
    pub unsafe fn streaming(to: *mut u8, from: *const u8, bytes: usize) {
        let head = to.align_offset(LINE_BYTES);
        let tail = bytes - (bytes - head) % LINE_BYTES;
        // SAFETY: all offsets are below `bytes`, and the streamed ones are aligned.
        unsafe {
            to.copy_from_nonoverlapping(from, head);
            for at in (head..tail).step_by(size_of::<__m128i>()) {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
            to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
            // Orders the streaming stores before whatever announces them.
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_copy_moves_exactly_its_range() {
        let from: Vec<u8> = (0..5000).map(|at| (at % 251) as u8).collect();
        for store in [Store::Cached, Store::Shared, Store::Streaming] {
            for (offset, bytes) in (0..70).flat_map(|at| [1, 2048, 4099].map(|bytes| (at, bytes))) {
                let mut to = vec![255; 5000];
                let mut expected = to.clone();
                expected[offset..][..bytes].copy_from_slice(&from[3..][..bytes]);
                // SAFETY: both ranges lie inside separate vectors.
                unsafe { copy(store, to[offset..].as_mut_ptr(), from[3..].as_ptr(), bytes) };
                assert_eq!(to, expected, "{store:?}, {bytes} bytes at {offset}");
            }
        }
    }
}
