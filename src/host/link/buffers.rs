//! The buffers that carry long messages, and how they pass from link to link.
//!
//! A store to a line that another core read last is several times slower than one to a line that
//! this core has just read. So a rank keeps the buffer of a message that it receives, gives the
//! sender a spare one in exchange, and writes its own next message, to whichever peer, in the kept
//! one. Every link and every rank always has [`SLOTS`] buffers, so no exchange can make one wait.

use std::ptr::NonNull;

use super::ring::{Ring, SLOTS};

const PAGE_BYTES: usize = 4096;
const _: () = assert!(size_of::<Ring>() <= PAGE_BYTES);

/// Long enough to hide the wait for each message, and short enough for a second-level cache.
const USUAL_BUFFER_BYTES: usize = 1 << 20;
/// The links of a host grow with the square of its ranks, so above this many they are smaller.
const FEW_RANKS: u32 = 16;
const MANY_RANKS_BUFFER_BYTES: usize = 256 << 10;
/// A message over a network costs system calls or a round trip, so it should be longer.
const NETWORK_BUFFER_BYTES: usize = 2 << 20;
const LINE_PAIR_BYTES: usize = 128;

/// The sizes of every link of a communicator: a page for its ring, and then its first buffers.
#[derive(Clone, Copy)]
pub struct Layout {
    pub message_bytes: usize,
}

impl Layout {
    pub fn new(buffer_bytes: Option<usize>, ranks: u32, uses_network: bool) -> Self {
        let usual = match ranks {
            _ if uses_network => NETWORK_BUFFER_BYTES,
            ..=FEW_RANKS => USUAL_BUFFER_BYTES,
            _ => MANY_RANKS_BUFFER_BYTES,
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
        (PAGE_BYTES + self.buffered_bytes()).next_multiple_of(PAGE_BYTES)
    }
}

/// Links laid end to end, which share their buffers. A buffer's number counts through all of them.
#[derive(Clone, Copy)]
pub struct Plane {
    start: NonNull<u8>,
    links: u32,
    layout: Layout,
}

// SAFETY: it is only an address in shared memory.
unsafe impl Send for Plane {}

impl Plane {
    /// # Safety
    /// `start` is page-aligned memory for so many `links`, which outlives all that is made from it.
    pub unsafe fn new(start: NonNull<u8>, links: u32, layout: Layout) -> Self {
        Self { start, links, layout }
    }

    #[inline]
    pub(super) fn ring(&self, link: u32) -> NonNull<Ring> {
        assert!(link < self.links);
        // SAFETY: the link is within the plane.
        unsafe { self.start.add(link as usize * self.layout.bytes()).cast() }
    }

    /// Where a message of `bytes` lies in that buffer.
    #[inline]
    pub(super) fn buffer(&self, number: u32, bytes: usize) -> *mut u8 {
        assert!(bytes <= self.layout.message_bytes);
        let within = PAGE_BYTES + (number % SLOTS) as usize * self.layout.message_bytes;
        self.ring(number / SLOTS).as_ptr().cast::<u8>().wrapping_add(within)
    }
}

/// The buffers that a link starts with.
pub(super) fn first_buffers(link: u32) -> [u32; SLOTS as usize] {
    std::array::from_fn(|slot| link * SLOTS + slot as u32)
}

/// A buffer, and how much of it this rank was the last to touch.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub number: u32,
    pub warm_bytes: usize,
}

/// The buffers of one plane that a rank holds outside any link: a stack whose bottom drops out.
pub struct Spares {
    held: [Held; SLOTS as usize],
    top: usize,
}

impl Spares {
    /// Takes the buffers of `link`, which nothing else may use.
    pub fn new(link: u32) -> Self {
        Self { held: first_buffers(link).map(|number| Held { number, warm_bytes: 0 }), top: 0 }
    }

    /// Keeps a buffer that has just been read, and gives the coldest in exchange.
    #[inline]
    pub(super) fn keep(&mut self, read: Held) -> u32 {
        self.top = (self.top + 1) % self.held.len();
        std::mem::replace(&mut self.held[self.top], read).number
    }

    /// The best buffer to write: the last one kept, in exchange for `cold`, or else `cold` itself.
    #[inline]
    pub(super) fn warmest(&mut self, cold: u32) -> Held {
        let mut best = Held { number: cold, warm_bytes: 0 };
        let top = self.top % self.held.len();
        if self.held[top].warm_bytes > 0 {
            std::mem::swap(&mut self.held[top], &mut best);
            self.top = (top + self.held.len() - 1) % self.held.len();
        }
        best
    }
}
