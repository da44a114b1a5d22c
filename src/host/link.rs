//! A one-way ring of messages in shared memory, with one writer and one reader.
//!
//! Each slot has a header line and a payload area. A short message travels in the header, so that
//! flag and data cross between cores as one cache line. The reader counts what it has consumed in a
//! line of its own, which the writer looks at only when the ring seems full.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use super::copy::{self, Store, Tuner};
use super::wait::Doorbell;

const SLOTS: u32 = 8;
const INLINE_BYTES: usize = 56;
const PAGE_BYTES: usize = 4096;
const DEFAULT_BUFFER_BYTES: usize = 256 << 10;
/// A message over a network costs system calls or a round trip, so it should be longer.
const NETWORK_BUFFER_BYTES: usize = 2 << 20;

/// Two cache lines apart, because processors fetch lines in pairs.
#[repr(C, align(128))]
struct Header {
    /// The count of messages sent up to and including this one. It wraps.
    number: AtomicU32,
    fingerprint: UnsafeCell<u32>,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

/// The first page of a link. All zeroes is an empty ring.
#[repr(C)]
struct Control {
    headers: [Header; SLOTS as usize],
    consumed: AtomicU32,
}

const _: () = assert!(size_of::<Control>() <= PAGE_BYTES && SLOTS.is_power_of_two());

/// The sizes of every link of a communicator.
#[derive(Clone, Copy)]
pub struct Layout {
    pub message_bytes: usize,
}

impl Layout {
    pub fn new(buffer_bytes: Option<usize>, uses_network: bool) -> Self {
        let usual = if uses_network { NETWORK_BUFFER_BYTES } else { DEFAULT_BUFFER_BYTES };
        let slot_bytes = buffer_bytes.unwrap_or(usual) / SLOTS as usize;
        Self { message_bytes: slot_bytes / align_of::<Header>() * align_of::<Header>() }
    }

    pub fn bytes(self) -> usize {
        (PAGE_BYTES + SLOTS as usize * self.message_bytes).next_multiple_of(PAGE_BYTES)
    }
}

/// What both ends know.
struct End {
    start: NonNull<u8>,
    layout: Layout,
    other_end: NonNull<Doorbell>,
    /// Messages that this end has finished with.
    done: u32,
}

// SAFETY: an end is used by one thread at a time, and reaches shared memory by the ring's protocol.
unsafe impl Send for End {}

impl End {
    #[inline]
    fn control(&self) -> &Control {
        // SAFETY: a link starts with its control page, which outlives its ends.
        unsafe { self.start.cast().as_ref() }
    }

    /// Of the next message.
    #[inline]
    fn header(&self) -> &Header {
        &self.control().headers[(self.done % SLOTS) as usize]
    }

    /// Where the next message lies if it is `bytes` long.
    #[inline]
    fn payload(&self, bytes: usize) -> *mut u8 {
        if bytes <= INLINE_BYTES {
            return self.header().inline.get().cast();
        }
        assert!(bytes <= self.layout.message_bytes);
        let slot = (self.done % SLOTS) as usize;
        self.start.as_ptr().wrapping_add(PAGE_BYTES + slot * self.layout.message_bytes)
    }

    #[inline]
    fn wake_other_end(&self) {
        // SAFETY: doorbells live as long as links.
        unsafe { self.other_end.as_ref() }.ring();
    }
}

pub struct Sender {
    end: End,
    /// The reader's count, as last seen.
    consumed: u32,
    tuner: Tuner,
}

impl Sender {
    /// # Safety
    /// `start` is a page-aligned link of `layout` that has had no other sender. It and the reader's
    /// doorbell outlive this value.
    pub unsafe fn new(start: NonNull<u8>, layout: Layout, reader: NonNull<Doorbell>) -> Self {
        Self {
            end: End { start, layout, other_end: reader, done: 0 },
            consumed: 0,
            tuner: Tuner::default(),
        }
    }

    #[inline]
    pub fn has_room(&mut self) -> bool {
        if self.end.done.wrapping_sub(self.consumed) == SLOTS {
            // Acquire: the reader's loads from the slots it has freed precede our stores to them.
            self.consumed = self.end.control().consumed.load(Ordering::Acquire);
        }
        self.end.done.wrapping_sub(self.consumed) < SLOTS
    }

    /// Where to write a message of `bytes`, once there is room.
    #[inline]
    pub fn slot(&self, bytes: usize) -> *mut u8 {
        self.end.payload(bytes)
    }

    /// How to write to a slot.
    #[inline]
    pub fn store(&self) -> Store<'_> {
        Store::Link(&self.tuner)
    }

    /// Hands over the message written to [`Self::slot`].
    #[inline]
    pub fn publish(&mut self, fingerprint: u32) {
        assert!(self.end.done.wrapping_sub(self.consumed) < SLOTS);
        let header = self.end.header();
        // SAFETY: there is room, so the reader has left this slot and waits for its number.
        unsafe { *header.fingerprint.get() = fingerprint };
        // Release: the payload and the fingerprint precede the number.
        header.number.store(self.end.done.wrapping_add(1), Ordering::Release);
        self.end.done = self.end.done.wrapping_add(1);
        self.end.wake_other_end();
        // Take the next header from its last reader now, rather than at the start of the next call.
        copy::prefetch_for_write(std::ptr::from_ref(self.end.header()).cast());
    }
}

pub struct Receiver {
    end: End,
    pub peer: u32,
}

impl Receiver {
    /// # Safety
    /// As for [`Sender::new`], with the roles exchanged.
    pub unsafe fn new(
        start: NonNull<u8>,
        layout: Layout,
        writer: NonNull<Doorbell>,
        peer: u32,
    ) -> Self {
        Self { end: End { start, layout, other_end: writer, done: 0 }, peer }
    }

    /// The fingerprint of the next message, if that has arrived.
    #[inline]
    pub fn poll(&self) -> Option<u32> {
        let header = self.end.header();
        // Acquire: pairs with `publish`, so that the payload is read after the number.
        let arrived = header.number.load(Ordering::Acquire) == self.end.done.wrapping_add(1);
        // SAFETY: the writer leaves a published slot alone until it is released.
        arrived.then(|| unsafe { *header.fingerprint.get() })
    }

    /// Where the message that has arrived lies, given its length.
    #[inline]
    pub fn message(&self, bytes: usize) -> *const u8 {
        self.end.payload(bytes)
    }

    #[inline]
    pub fn release(&mut self) {
        self.end.done = self.end.done.wrapping_add(1);
        // Release: our loads from the slot precede the writer's next stores to it.
        self.end.control().consumed.store(self.end.done, Ordering::Release);
        self.end.wake_other_end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[repr(align(4096))]
    struct Memory([u8; 3 * PAGE_BYTES]);

    #[test]
    fn the_ring_fills_drains_and_survives_its_counters_wrapping() {
        let layout = Layout::new(Some(2 * PAGE_BYTES), false);
        let mut memory = Box::new(Memory([0; _]));
        assert_eq!(layout.bytes(), memory.0.len());
        let (start, bell) = (NonNull::from(&mut memory.0).cast(), Doorbell::default());
        // SAFETY: the memory is a zeroed link that, like the doorbell, outlives both ends.
        let (mut sender, mut receiver) = unsafe {
            let bell = NonNull::from(&bell);
            (Sender::new(start, layout, bell), Receiver::new(start, layout, bell, 0))
        };
        let near_wrap = u32::MAX - 2 * SLOTS + 1;
        (sender.end.done, sender.consumed, receiver.end.done) = (near_wrap, near_wrap, near_wrap);
        sender.end.control().consumed.store(near_wrap, Ordering::Relaxed);

        for (round, bytes) in (0..).zip([1, INLINE_BYTES, INLINE_BYTES + 1, layout.message_bytes]) {
            let marks = round * SLOTS..(round + 1) * SLOTS;
            for mark in marks.clone() {
                assert!(sender.has_room());
                // SAFETY: there is room for a message of `bytes`.
                unsafe { sender.slot(bytes).write_bytes(mark as u8, bytes) };
                sender.publish(mark);
            }
            assert!(!sender.has_room());
            for mark in marks {
                assert_eq!(receiver.poll(), Some(mark));
                // SAFETY: a message of `bytes` has arrived.
                let message = unsafe { std::slice::from_raw_parts(receiver.message(bytes), bytes) };
                assert_eq!(message, vec![mark as u8; bytes]);
                receiver.release();
            }
            assert_eq!(receiver.poll(), None);
        }
    }
}
