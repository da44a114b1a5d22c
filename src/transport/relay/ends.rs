//! What the ends of a hop do besides those of any link.

use std::time::{Duration, Instant};

use super::Chain;
use crate::base::error::Result;
use crate::control::Mailbox;
use crate::transport::net::{Endpoint, Memory, RecvComm, Region, SendComm, Span};

/// What a relay sent before it left has arrived after this long.
const GRACE: Duration = Duration::from_secs(2);

/// A relay cannot know which messages will come, so each is announced.
struct Sender {
    comm: Box<dyn SendComm>,
    posted: u64,
}

pub fn sender(comm: Box<dyn SendComm>) -> Box<dyn SendComm> {
    Box::new(Sender { comm, posted: 0 })
}

impl Endpoint for Sender {
    unsafe fn register(&mut self, at: usize, bytes: usize, kind: Memory<'_>) -> Result<Region> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.comm.register(at, bytes, kind) }
    }

    fn deregister(&mut self, region: Region) {
        self.comm.deregister(region);
    }

    unsafe fn post(&mut self, span: Span) -> Result<bool> {
        // A net may refuse a message until its room is there.
        self.comm.announce(self.posted + 1);
        // SAFETY: the caller vouches for the span.
        unsafe { self.comm.post(span) }.inspect(|&is_posted| self.posted += u64::from(is_posted))
    }
}

impl SendComm for Sender {
    fn poll(&mut self) -> Result<bool> {
        self.comm.poll()
    }

    fn lingers(&self) -> bool {
        self.comm.lingers()
    }
}

/// The last hop's net may never notice that a relay has left, so this end asks the control thread.
struct Receiver {
    comm: Box<dyn RecvComm>,
    chain: Chain,
    mailbox: Mailbox,
    /// Since when a relay has been gone and nothing has come.
    abandoned_at: Option<Instant>,
}

pub fn receiver(comm: Box<dyn RecvComm>, chain: Chain, mailbox: Mailbox) -> Box<dyn RecvComm> {
    Box::new(Receiver { comm, chain, mailbox, abandoned_at: None })
}

impl Receiver {
    fn watch(&mut self, arrived: Option<usize>) -> Result<Option<usize>> {
        if arrived.is_some() {
            self.abandoned_at = None;
        } else if let Err(cause) = self.chain.check(&self.mailbox)
            && self.abandoned_at.get_or_insert_with(Instant::now).elapsed() >= GRACE
        {
            return Err(cause);
        }
        Ok(arrived)
    }
}

impl Endpoint for Receiver {
    unsafe fn register(&mut self, at: usize, bytes: usize, kind: Memory<'_>) -> Result<Region> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.comm.register(at, bytes, kind) }
    }

    fn deregister(&mut self, region: Region) {
        self.comm.deregister(region);
    }

    unsafe fn post(&mut self, span: Span) -> Result<bool> {
        // SAFETY: the caller vouches for the span.
        unsafe { self.comm.post(span) }
    }
}

impl RecvComm for Receiver {
    fn expect(&mut self, messages: u64) {
        self.comm.expect(messages);
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        self.comm.poll().and_then(|arrived| self.watch(arrived))
    }

    unsafe fn poll_into(
        &mut self,
        oldest: Span,
        head: usize,
        body: *mut [u8],
    ) -> Result<Option<usize>> {
        // SAFETY: the caller vouches for both parts.
        unsafe { self.comm.poll_into(oldest, head, body) }.and_then(|arrived| self.watch(arrived))
    }

    fn flush(&mut self, arrived: Span) -> Result<bool> {
        self.comm.flush(arrived)
    }

    fn holds_messages(&self) -> bool {
        self.comm.holds_messages()
    }
}
