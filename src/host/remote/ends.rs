//! The ends of one network link. A message is its call's fingerprint and then its body.

use std::ptr::slice_from_raw_parts_mut;
use std::time::{Duration, Instant};

use crate::base::error::Result;
use crate::base::fingerprint::mismatch;
use crate::transport::{Endpoint, Memory, Pages, RecvComm, Ring, SendComm, Slots, Span};

const SLOTS: usize = 4;
pub const HEAD_BYTES: usize = size_of::<u32>();
/// A head ends one cache line, so that its body starts the next.
const LINE_BYTES: usize = 64;
/// A message that has not left after this long may be waiting for its receiver's call.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(1);

/// Which end knows that a message will come. A vendor's net is given room for no other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KnownTo {
    Both,
    /// The receiver looks for messages that may never be sent.
    Sender,
}

/// Makes a ring of `count` slots, each for a head and `body_bytes`.
fn ring<End: Endpoint + ?Sized>(
    end: Box<End>,
    name: String,
    count: usize,
    body_bytes: usize,
) -> Result<Ring<End, Pages>> {
    let stride = LINE_BYTES + body_bytes;
    // SAFETY: the slots lie in the pages, which are host memory and which the ring keeps.
    unsafe {
        Ring::new(end, Pages::new(count * stride)?, name, |end, pages| {
            let region = end.register(pages.address(), count * stride, Memory::Host)?;
            let address = pages.address() + LINE_BYTES - HEAD_BYTES;
            Ok(Slots {
                region,
                address,
                stride,
                bytes: HEAD_BYTES + body_bytes,
                count: count as u64,
            })
        })
    }
}

fn head_of(span: Span) -> *mut u32 {
    span.address as *mut u32
}

fn body_of(span: Span) -> *mut u8 {
    (span.address + HEAD_BYTES) as *mut u8
}

pub struct Sender {
    pub ring: Ring<dyn SendComm, Pages>,
    stuck_since: Option<Instant>,
    known_to: KnownTo,
}

impl Sender {
    pub fn new(
        comm: Box<dyn SendComm>,
        name: String,
        message_bytes: usize,
        known_to: KnownTo,
    ) -> Result<Self> {
        Ok(Self { ring: ring(comm, name, SLOTS, message_bytes)?, stuck_since: None, known_to })
    }

    pub fn slot(&self) -> *mut u8 {
        body_of(self.ring.span(self.ring.sent(), 0))
    }

    /// `body` is not read after this returns.
    ///
    /// # Safety
    /// `body` is valid, and is either [`Self::slot`] or apart from it.
    pub unsafe fn send(&mut self, fingerprint: u32, body: *const [u8]) -> Result<()> {
        assert!(self.ring.has_room());
        let span = self.ring.span(self.ring.sent(), HEAD_BYTES + body.len());
        let (was_idle, body) = (self.ring.is_idle(), body.cast::<u8>());
        // SAFETY: the slot is free until this message has left, and the caller vouches for the body.
        unsafe {
            head_of(span).write(fingerprint);
            self.ring.send(span, (body != body_of(span)).then_some((HEAD_BYTES, body)))?;
        }
        if self.known_to == KnownTo::Sender {
            self.ring.announce();
        }
        if was_idle { self.drive().map(drop) } else { Ok(()) }
    }

    /// Says whether a message has left.
    pub fn drive(&mut self) -> Result<bool> {
        let has_left = self.ring.drive()?;
        self.ring.rewind();
        if has_left {
            self.stuck_since = None;
        } else if self.stuck_since.get_or_insert_with(Instant::now).elapsed() >= ANNOUNCE_AFTER {
            self.ring.announce();
        }
        Ok(has_left)
    }
}

pub struct Receiver {
    ring: Ring<dyn RecvComm, Pages>,
    /// The address of the next message's body, once that is there.
    arrived: Option<usize>,
    peer: u32,
    known_to: KnownTo,
}

impl Receiver {
    pub fn new(
        comm: Box<dyn RecvComm>,
        name: String,
        peer: u32,
        message_bytes: usize,
        known_to: KnownTo,
    ) -> Result<Self> {
        let count = if comm.holds_messages() { 1 } else { SLOTS };
        let ring = ring(comm, name, count, message_bytes)?;
        let mut receiver = Self { ring, arrived: None, peer, known_to };
        receiver.release()?;
        Ok(receiver)
    }

    /// Whether the next message, of `bytes`, is there: at `landing`, if that is given. One that
    /// belongs to a different call is an error.
    ///
    /// # Safety
    /// `landing` is valid for `bytes`. The arguments stay the same until the message is there.
    pub unsafe fn poll(
        &mut self,
        fingerprint: u32,
        bytes: usize,
        landing: Option<*mut u8>,
    ) -> Result<bool> {
        if self.arrived.is_some() {
            return Ok(true);
        }
        if self.known_to == KnownTo::Both {
            self.ring.expect(self.ring.completed() + 1);
        }
        // The net may have refused a slot before.
        self.release()?;
        let slot = self.ring.span(self.ring.completed(), HEAD_BYTES + bytes);
        let body = slice_from_raw_parts_mut(landing.unwrap_or(body_of(slot)), bytes);
        // SAFETY: the slot is the next message's, and the caller vouches for the landing.
        let Some(length) = (unsafe { self.ring.poll_into(slot, HEAD_BYTES, body)? }) else {
            return Ok(false);
        };
        // SAFETY: the slot is ours, and a message has put its head there.
        let found = unsafe { head_of(slot).read() };
        if length != slot.bytes || found != fingerprint {
            return Err(mismatch(self.peer, found, fingerprint));
        }
        self.arrived = Some(body.cast::<u8>() as usize);
        Ok(true)
    }

    pub fn message(&self) -> *const u8 {
        self.arrived.expect("a message has arrived") as *const u8
    }

    /// Gives up the message that has arrived, if any, and posts the free slots.
    #[inline]
    pub fn release(&mut self) -> Result<()> {
        self.arrived = None;
        // SAFETY: no message is being read, and a slot is read only once its next has arrived.
        unsafe { self.ring.post_free_slots(self.ring.completed()) }
    }
}
