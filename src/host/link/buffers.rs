//! The buffers that carry long messages, and how they pass from link to link.
//!
//! A store to a line that another core read last is several times slower than one to a line that
//! this core has just read. So a rank keeps the buffer of a message that it receives, gives the
//! sender a spare one in exchange, and writes its own next message, on whichever link of the same
//! [`Pool`], in the kept one. A link always has [`SLOTS`] buffers, so no exchange can make it wait.

use std::ptr::NonNull;
// The crate in `tools/loom` has no prelude.
use std::vec::Vec;

use super::ring::{Ring, SLOTS};

/// A link brings its reader so many. A two-shot all-reduce takes two messages from each peer before it has used any.
const SPARES_PER_LINK: u32 = 2;
const BUFFERS_PER_LINK: u32 = SLOTS + SPARES_PER_LINK;
/// A buffer's number is its link's times this, plus its place there.
const NUMBERS_PER_LINK: u32 = BUFFERS_PER_LINK.next_power_of_two();
const PAGE_BYTES: usize = 4096;
const _: () = assert!(size_of::<Ring>() <= PAGE_BYTES);

/// Long enough to hide the wait for each message, and short enough for a second-level cache.
const USUAL_BUFFER_BYTES: usize = 1 << 20;
/// The links of a host grow with the square of its ranks, so above this many they are smaller.
const FEW_RANKS: u32 = 16;
const MANY_RANKS_BUFFER_BYTES: usize = 256 << 10;
/// A message over a network costs system calls or a round trip, so it should be longer; the more so
/// if no message of that length has to stay in a cache.
const MIXED_BUFFER_BYTES: usize = 2 << 20;
const NETWORK_BUFFER_BYTES: usize = 8 << 20;
const LINE_PAIR_BYTES: usize = 128;

/// The sizes of every link of a communicator: a page for its ring, and then its first buffers.
#[derive(Clone, Copy)]
pub struct Layout {
    pub message_bytes: usize,
}

impl Layout {
    /// The `ranks` fall into so many `regions` of shared memory.
    pub fn new(buffer_bytes: Option<usize>, ranks: u32, regions: u32) -> Self {
        let usual = match (regions, ranks) {
            (1, ..=FEW_RANKS) => USUAL_BUFFER_BYTES,
            (1, _) => MANY_RANKS_BUFFER_BYTES,
            (_, ..=FEW_RANKS) if regions == ranks => NETWORK_BUFFER_BYTES,
            _ => MIXED_BUFFER_BYTES,
        };
        let slot_bytes = buffer_bytes.unwrap_or(usual) / SLOTS as usize;
        Self { message_bytes: slot_bytes - slot_bytes % LINE_PAIR_BYTES }
    }

    /// What a link holds before its sender has to wait.
    pub fn buffered_bytes(self) -> usize {
        SLOTS as usize * self.message_bytes
    }

    #[inline]
    pub fn bytes(self) -> usize {
        (PAGE_BYTES + BUFFERS_PER_LINK as usize * self.message_bytes).next_multiple_of(PAGE_BYTES)
    }
}

/// Links laid end to end, which share their buffers.
#[derive(Clone, Copy)]
pub struct Pool {
    start: NonNull<u8>,
    links: u32,
    link_bytes: usize,
    message_bytes: usize,
}

// SAFETY: it is only an address in shared memory.
unsafe impl Send for Pool {}

impl Pool {
    /// # Safety
    /// `start` is page-aligned memory for so many `links`, which outlives all that is made from it.
    pub unsafe fn new(start: NonNull<u8>, links: u32, layout: Layout) -> Self {
        Self { start, links, link_bytes: layout.bytes(), message_bytes: layout.message_bytes }
    }

    #[inline]
    pub(super) fn ring(&self, link: u32) -> NonNull<Ring> {
        assert!(link < self.links);
        // SAFETY: the link is within the pool.
        unsafe { self.start.add(link as usize * self.link_bytes).cast() }
    }

    /// Where a message of `bytes` lies in that buffer.
    #[inline]
    pub(super) fn buffer(&self, number: u32, bytes: usize) -> *mut u8 {
        let (link, place) = (number / NUMBERS_PER_LINK, number % NUMBERS_PER_LINK);
        assert!(bytes <= self.message_bytes && place < BUFFERS_PER_LINK);
        let within = PAGE_BYTES + place as usize * self.message_bytes;
        self.ring(link).as_ptr().cast::<u8>().wrapping_add(within)
    }
}

/// A buffer, and how much of it is quick for this rank to write.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub number: u32,
    pub warm_bytes: usize,
}

impl Held {
    pub fn cold(number: u32) -> Self {
        Self { number, warm_bytes: 0 }
    }

    /// Those that a link's sender starts with.
    pub fn first(link: u32) -> [Self; SLOTS as usize] {
        std::array::from_fn(|slot| Self::cold(link * NUMBERS_PER_LINK + slot as u32))
    }
}

/// The buffers of one pool that a rank holds outside any link: a circle, from coldest to warmest.
#[derive(Default)]
pub struct Spares {
    circle: Vec<Held>,
    warmest: usize,
}

impl Spares {
    /// Takes those that come with a link, once, as its reader.
    pub(super) fn adopt(&mut self, link: u32) {
        let new =
            (SLOTS..BUFFERS_PER_LINK).map(|spare| Held::cold(link * NUMBERS_PER_LINK + spare));
        let coldest = self.circle.len().min(self.warmest + 1);
        self.circle.splice(coldest..coldest, new);
    }

    /// Keeps a buffer that has just been read, and gives the coldest in exchange. With no spares,
    /// it gives the same one back.
    #[inline(always)]
    pub(super) fn keep(&mut self, read: Held) -> u32 {
        self.warmest = if self.warmest + 1 < self.circle.len() { self.warmest + 1 } else { 0 };
        self.circle
            .get_mut(self.warmest)
            .map_or(read, |coldest| std::mem::replace(coldest, read))
            .number
    }

    /// Exchanges a sender's buffer for the last one kept, if that is still unused.
    #[inline(always)]
    pub(super) fn warm_up(&mut self, own: &mut Held) {
        if let Some(warmest) = self.circle.get_mut(self.warmest).filter(|it| it.warm_bytes > 0) {
            *own = std::mem::replace(warmest, Held::cold(own.number));
            self.warmest = self.warmest.checked_sub(1).unwrap_or(self.circle.len() - 1);
        }
    }
}
