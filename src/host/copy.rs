//! Copies that suit where the bytes are going.

use std::cell::Cell;
use std::time::Instant;

pub const LINE_BYTES: usize = 64;
/// Below this, streaming stores cost more to finish than they save.
pub const STREAM_FROM_BYTES: usize = 2048;
/// Too short for `memcpy` to use `rep movsb`.
const PIECE_BYTES: usize = 1024;
/// Copies from one probe to the next, once two probes have agreed.
const PROBE_PERIOD: u32 = 256;
/// Copies before the first probe, which would otherwise time page faults.
const WARM_UP: u32 = 16;

#[derive(Clone, Copy)]
pub enum Store<'a> {
    /// To memory that this core will use again.
    Cached,
    /// Past the caches, to a result too large for them. Memory is otherwise idle for reads meanwhile,
    /// so as many bytes from `ahead` on are fetched, which may be any address.
    Streaming { ahead: Option<usize> },
    /// To a link, in whichever way has proved faster for it.
    Link(&'a Tuner),
}

impl Store<'_> {
    #[inline]
    pub fn streaming_if(is_uncacheable: bool) -> Self {
        if is_uncacheable { Self::Streaming { ahead: None } } else { Self::Cached }
    }

    /// A tuner changes its mind only in a probe, which waits for all earlier stores.
    #[inline]
    pub fn may_have_streamed(self) -> bool {
        match self {
            Self::Cached => false,
            Self::Streaming { .. } => true,
            Self::Link(tuner) => tuner.streams.get(),
        }
    }
}

/// The size from which results would only push the links out of the last-level cache, which the
/// inputs and results of so many `ranks` share.
pub fn uncacheable_bytes(ranks: usize) -> usize {
    (arch::last_level_cache_bytes().unwrap_or(32 << 20) / (2 * ranks)).clamp(2 << 20, 16 << 20)
}

/// Learns how best to write those buffers of one link that its reader had last.
///
/// An ordinary store first fetches its line from the reader's cache. Between cores that share a
/// cache this is cheap; between those that do not, streaming through memory is twice as fast. Threads
/// and virtual cores move, so now and then one copy is done half each way, and timed.
pub struct Tuner {
    streams: Cell<bool>,
    /// What the last probe found.
    verdict: Cell<bool>,
    until_probe: Cell<u32>,
}

impl Default for Tuner {
    fn default() -> Self {
        Self { streams: false.into(), verdict: false.into(), until_probe: WARM_UP.into() }
    }
}

impl Tuner {
    /// Whether ordinary stores are in use, or will be tried within so many `copies`.
    #[inline]
    pub fn will_store_plainly(&self, copies: u32) -> bool {
        !self.streams.get() || self.until_probe.get() <= copies
    }

    /// One probe may have met an interrupt, so it takes two in a row to settle anything.
    fn record(&self, streams: bool) {
        if self.verdict.replace(streams) == streams {
            self.streams.set(streams);
            self.until_probe.set(PROBE_PERIOD);
        }
    }

    /// # Safety
    /// As for [`copy`], with ranges that are apart.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: every piece is within the caller's ranges.
        unsafe {
            if let Some(left) = self.until_probe.get().checked_sub(1) {
                self.until_probe.set(left);
                return copy(Store::streaming_if(self.streams.get()), to, from, bytes);
            }
            let half = bytes / 2;
            let cached = timed(|| plainly(to, from, half));
            let streamed = timed(|| stream(to.add(half), from.add(half), bytes - half, None));
            // The margin is for the reader, who has to fetch streamed lines from memory.
            self.record(cached > streamed + streamed / 2);
        }
    }
}

fn timed(stores: impl FnOnce()) -> std::time::Duration {
    arch::drain_stores();
    let start = Instant::now();
    stores();
    arch::drain_stores();
    start.elapsed()
}

/// # Safety
/// Both pointers are valid for `bytes`, and the ranges are the same or apart. [`finish`] is called
/// before anything else touches the destination.
#[inline]
pub unsafe fn copy(store: Store<'_>, to: *mut u8, from: *const u8, bytes: usize) {
    if std::ptr::eq(to, from) {
        return;
    }
    // SAFETY: the caller vouches for the ranges, which are now known to be apart.
    unsafe {
        match store {
            Store::Streaming { ahead } if bytes >= STREAM_FROM_BYTES => {
                stream(to, from, bytes, ahead)
            }
            Store::Link(tuner) if bytes >= STREAM_FROM_BYTES => tuner.copy(to, from, bytes),
            _ => plainly(to, from, bytes),
        }
    }
}

/// A copy with ordinary stores.
///
/// # Safety
/// Both pointers are valid for `bytes`, and the ranges are apart.
#[inline(always)]
pub unsafe fn plainly(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the contract is the caller's.
    unsafe {
        match bytes > PIECE_BYTES && defeats_string_copy(to.addr(), from.addr()) {
            true => in_pieces(to, from, bytes),
            false => to.copy_from_nonoverlapping(from, bytes),
        }
    }
}

/// From about 2 KiB, `memcpy` uses `rep movsb`. AMD's Zen 3 takes up to 30 times as long over that if
/// the destination lies just after the source within their pages, as `malloc`'s large blocks do
/// after anything aligned.
#[inline(always)]
fn defeats_string_copy(to: usize, from: usize) -> bool {
    (1..LINE_BYTES).contains(&(to.wrapping_sub(from) % 4096))
}

#[inline(never)]
unsafe fn in_pieces(to: *mut u8, from: *const u8, bytes: usize) {
    for at in (0..bytes).step_by(PIECE_BYTES) {
        // SAFETY: the piece is within the ranges, for which the caller vouches.
        unsafe { to.add(at).copy_from_nonoverlapping(from.add(at), PIECE_BYTES.min(bytes - at)) };
    }
}

/// AMD's older cores store quickly to a line that another core has written, and several times more slowly
/// to one that they share with it. Elsewhere a [`dirty_lines`] would only add traffic.
#[inline]
pub fn dirtying_pays(bytes: usize) -> bool {
    bytes >= STREAM_FROM_BYTES && arch::dislikes_shared_lines()
}

/// Writes to every line of a buffer that has been read, and that its writer will get back.
///
/// # Safety
/// The range is valid, and its content is no longer needed.
#[inline]
pub unsafe fn dirty_lines(buffer: *mut u8, bytes: usize) {
    // SAFETY: the offsets are within the range.
    (0..bytes).step_by(LINE_BYTES).for_each(|at| unsafe { buffer.add(at).write_volatile(0) });
}

/// A [`copy`] that dirties its source as it goes, while that is still in the first-level cache.
///
/// # Safety
/// As for both, with ranges that are apart.
pub unsafe fn copy_and_dirty(store: Store<'_>, to: *mut u8, from: *mut u8, bytes: usize) {
    let streams = matches!(store, Store::Streaming { .. }) && bytes >= STREAM_FROM_BYTES;
    // SAFETY: the caller vouches for the ranges, and each line is read before it is dirtied.
    unsafe {
        by_lines(to, from, bytes, |at| {
            match streams {
                true => arch::stream_line(to.add(at), from.add(at)),
                false => to.add(at).copy_from_nonoverlapping(from.add(at), LINE_BYTES),
            }
            from.add(at).write_volatile(0);
        });
    }
}

/// A [`copy`] past the caches, however short. [`finish`] must hear of a long enough one.
///
/// # Safety
/// As for that, with ranges that are apart.
#[inline]
pub unsafe fn stream(to: *mut u8, from: *const u8, bytes: usize, ahead: Option<usize>) {
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        by_lines(to, from, bytes, |at| {
            ahead.inspect(|ahead| arch::prefetch(ahead + at));
            arch::stream_line(to.add(at), from.add(at));
        });
    }
}

/// Leaves each whole line of the destination to `line`, which gets its offset, and copies the rest.
#[inline(always)]
unsafe fn by_lines(to: *mut u8, from: *const u8, bytes: usize, line: impl Fn(usize)) {
    let head = (to.addr().wrapping_neg() % LINE_BYTES).min(bytes);
    let tail = bytes - (bytes - head) % LINE_BYTES;
    (head..tail).step_by(LINE_BYTES).for_each(line);
    for rest in [0..head, tail..bytes].into_iter().filter(|rest| !rest.is_empty()) {
        // SAFETY: it is within the ranges, for which the caller vouches.
        unsafe { to.add(rest.start).copy_from_nonoverlapping(from.add(rest.start), rest.len()) };
    }
}

/// Orders copies of up to `bytes` each before later stores, such as the one that announces them.
#[inline]
pub fn finish(store: Store<'_>, bytes: usize) {
    if bytes >= STREAM_FROM_BYTES && store.may_have_streamed() {
        arch::order_streamed_stores();
    }
}

/// Asks for the first lines of a message all at once. A loop with much work to do for each line would
/// wait for them one after another, until the processor has caught on.
#[inline(always)]
pub fn fetch_start(message: *const u8, bytes: usize) {
    const LINES: usize = 32;
    let offsets = (0..bytes.div_ceil(LINE_BYTES).min(LINES)).map(|line| line * LINE_BYTES);
    offsets.for_each(|at| arch::prefetch(message.addr() + at));
}

pub use arch::prefetch_for_write;

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_mfence, _mm_sfence, _mm_stream_si128};
    use std::sync::LazyLock;

    use super::LINE_BYTES;

    pub fn last_level_cache_bytes() -> Option<usize> {
        // SAFETY: a plain query.
        let bytes = unsafe { libc::sysconf(libc::_SC_LEVEL3_CACHE_SIZE) };
        usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)
    }

    pub fn dislikes_shared_lines() -> bool {
        static DOES: LazyLock<bool> = LazyLock::new(|| {
            // Zen 5, the first with this extension, replaces a shared line quickly in `rep movsb`.
            crate::base::process::system::is_amd()
                && !is_x86_feature_detected!("avx512vp2intersect")
        });
        *DOES
    }

    /// `to` is a whole line.
    #[inline(always)]
    pub unsafe fn stream_line(to: *mut u8, from: *const u8) {
        let (to, from) = (to.cast::<__m128i>(), from.cast::<__m128i>());
        for part in 0..LINE_BYTES / size_of::<__m128i>() {
            // SAFETY: the caller vouches for both lines.
            unsafe { _mm_stream_si128(to.add(part), _mm_loadu_si128(from.add(part))) };
        }
    }

    #[inline]
    pub fn order_streamed_stores() {
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { _mm_sfence() }
    }

    /// Returns once all earlier stores are visible to other cores.
    pub fn drain_stores() {
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { _mm_mfence() }
    }

    /// Into the second-level cache.
    #[inline(always)]
    pub fn prefetch(address: usize) {
        // SAFETY: a prefetch never faults.
        unsafe {
            asm!("prefetcht1 [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }

    #[inline]
    pub fn prefetch_for_write(line: *const u8) {
        // SAFETY: a prefetch never faults, and does nothing on processors that lack it.
        unsafe { asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags)) }
    }
}

/// Ordinary stores throughout.
#[cfg(not(target_arch = "x86_64"))]
mod arch {
    pub unsafe fn stream_line(to: *mut u8, from: *const u8) {
        // SAFETY: the caller vouches for both lines.
        unsafe { to.copy_from_nonoverlapping(from, super::LINE_BYTES) }
    }

    pub fn last_level_cache_bytes() -> Option<usize> {
        None
    }

    pub fn dislikes_shared_lines() -> bool {
        false
    }

    pub fn order_streamed_stores() {}

    pub fn drain_stores() {}

    pub fn prefetch(_address: usize) {}

    pub fn prefetch_for_write(_line: *const u8) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_copy_moves_exactly_its_range() {
        let from: Vec<u8> = (0..5000).map(|at| (at % 251) as u8).collect();
        let probing = Tuner::default();
        for store in [Store::Cached, Store::Streaming { ahead: Some(8) }, Store::Link(&probing)] {
            for (offset, bytes) in (0..70).flat_map(|at| [1, 2048, 4099].map(|bytes| (at, bytes))) {
                let mut to = vec![255; 5000];
                let mut expected = to.clone();
                expected[offset..][..bytes].copy_from_slice(&from[3..][..bytes]);
                probing.until_probe.set(0);
                // SAFETY: both ranges lie inside separate vectors.
                unsafe { copy(store, to[offset..].as_mut_ptr(), from[3..].as_ptr(), bytes) };
                finish(store, bytes);
                assert_eq!(to, expected, "{bytes} bytes at {offset}");

                let (mut to, mut spent) = (vec![255; 5000], from.clone());
                // SAFETY: as above.
                unsafe {
                    copy_and_dirty(store, to[offset..].as_mut_ptr(), spent[3..].as_mut_ptr(), bytes)
                };
                finish(store, bytes);
                assert_eq!(to, expected, "{bytes} bytes at {offset}, dirtying");
                assert!(spent[..3] == from[..3] && spent[3 + bytes..] == from[3 + bytes..]);
            }
        }
    }

    #[test]
    fn one_odd_probe_changes_nothing() {
        let tuner = Tuner::default();
        let modes = [true, false, true, true, false, true].map(|verdict| {
            tuner.record(verdict);
            tuner.streams.get()
        });
        assert_eq!(modes, [false, false, false, true, true, true]);
    }
}
