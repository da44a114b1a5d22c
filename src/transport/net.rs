//! The one interface to every kind of network, shaped like NCCL's net plugins.
//!
//! A connection is one-way, and nothing blocks. Messages match in the order posted and are polled
//! in that order, so there are no tags or requests.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use oxccl_plan::Link;
use oxccl_plan::topology::Attachment;
use serde::{Deserialize, Serialize};

use crate::base::error::Result;

/// What a listener gives out, and a connection to it needs.
pub type Handle = [u8; oxccl_net_abi::HANDLE_SIZE];

/// A network device.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    pub name: String,
    /// The device's folder in sysfs, unless it is virtual.
    pub pci_path: Option<PathBuf>,
    pub megabits_per_second: u32,
    pub attachment: Attachment,
    /// Whether it was found without being asked for, and so may lead nowhere.
    pub is_optional: bool,
    /// Whether it takes [`Memory::Cuda`].
    pub takes_cuda: bool,
    /// Whether it takes [`Memory::DmaBuf`].
    pub takes_dma_buf: bool,
    /// Whether GPU memory needs [`RecvComm::flush`] on every kind of GPU.
    pub forces_flush: bool,
}

/// The NICs of a link's two ends, by the numbers that each end's net gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NicPair {
    pub own: usize,
    pub peer: usize,
}

impl NicPair {
    /// The same pair, as the peer sees it.
    pub fn reversed(self) -> Self {
        Self { own: self.peer, peer: self.own }
    }
}

#[derive(Clone, Copy)]
pub enum Memory<'a> {
    Host,
    Cuda,
    /// GPU memory that starts at `offset` in `file`.
    DmaBuf {
        file: BorrowedFd<'a>,
        offset: u64,
    },
}

/// Memory that one end has registered. Dropping the end deregisters it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Region(pub(super) usize);

/// A range within a region.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub region: Region,
    pub address: usize,
    pub bytes: usize,
}

impl Span {
    pub(super) fn start(self) -> *mut u8 {
        self.address as *mut u8
    }
}

pub trait Net: Send + Sync {
    /// What `NCCL_NET` calls it.
    fn name(&self) -> &str;
    /// A net has at least one NIC.
    fn nics(&self) -> &[Nic];
    /// What a user can do about a link that will not connect.
    fn advice(&self) -> &str;
    /// Whether it was written for NCCL alone, and may rely on how NCCL calls it.
    fn is_vendors(&self) -> bool {
        false
    }
    fn listen(&self, nics: NicPair, link: Link) -> Result<(Handle, Pending<dyn RecvComm>)>;
    fn connect(&self, nics: NicPair, link: Link, handle: &Handle) -> Result<Pending<dyn SendComm>>;
    /// Says that neither direction of a link will be connected again, so that it closes with its ends.
    fn forget(&self, _link: Link) {}
}

/// A connection in the making: call it until it gives its end.
pub type Pending<End> = Box<dyn FnMut() -> Result<Option<Box<End>>> + Send>;

/// What both ends of a connection do. After an error, an end is only dropped.
pub trait Endpoint: Send {
    /// # Safety
    /// The memory is of that kind, and outlives this end or else its registration.
    unsafe fn register(&mut self, address: usize, bytes: usize, kind: Memory<'_>)
    -> Result<Region>;

    /// Nothing in the region is posted.
    fn deregister(&mut self, region: Region);

    /// Queues a message to send, or room for one to arrive. `false` means "try again later".
    /// At most 8 may be queued, and a message may be shorter than its room but not longer.
    ///
    /// # Safety
    /// The span is within its region, and is left alone until polling says that it is done.
    unsafe fn post(&mut self, span: Span) -> Result<bool>;
}

pub trait SendComm: Endpoint {
    /// Advances the queue, and says whether its oldest message has now left it.
    fn poll(&mut self) -> Result<bool>;

    /// Says that the link's first `messages` have been queued, so that the receiving rank makes room
    /// for them even if it does not [expect](RecvComm::expect) them yet.
    fn announce(&mut self, _messages: u64) {}

    /// Whether messages that have left the queue are still in this host, and would end with it.
    fn lingers(&self) -> bool {
        false
    }

    /// As [`Endpoint::post`], for a message of which only the first `head` bytes are in the span so
    /// far. The rest are at `body`. Whatever the result, they are not read there again, and after
    /// `false` the span is complete.
    ///
    /// # Safety
    /// As for `post`, with host memory; `body` is valid for the rest and apart from the span.
    unsafe fn post_from(&mut self, span: Span, head: usize, body: *const u8) -> Result<bool> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            span.start().add(head).copy_from_nonoverlapping(body, span.bytes - head);
            self.post(span)
        }
    }
}

pub trait RecvComm: Endpoint {
    /// Says that the link's first `messages` are sure to come. A net may leave the rooms for later
    /// ones unused until they are expected or [announced](SendComm::announce).
    fn expect(&mut self, _messages: u64) {}

    /// The length of the message in the oldest posted span, once it is all there.
    fn poll(&mut self) -> Result<Option<usize>>;

    /// As [`Self::poll`], for a message of `head` bytes, which land in `oldest`, and then exactly
    /// `body`. Any other length counts as an error: it spoils `body` and this end.
    ///
    /// # Safety
    /// `oldest` starts the oldest posted span, in host memory. `body` is valid, and either apart from
    /// the span or directly after its head. Until the message is there, it is polled only so.
    unsafe fn poll_into(
        &mut self,
        oldest: Span,
        head: usize,
        body: *mut [u8],
    ) -> Result<Option<usize>> {
        let arrived = self.poll()?;
        let rest = oldest.start().wrapping_add(head);
        if arrived == Some(head + body.len()) && rest != body.cast() {
            // SAFETY: the message is in the span, and the caller vouches for the body.
            unsafe { rest.copy_to_nonoverlapping(body.cast(), body.len()) };
        }
        Ok(arrived)
    }

    /// Makes a message that has arrived in GPU memory visible to the GPU. Call it with the same
    /// span until it says that this is so.
    fn flush(&mut self, _arrived: Span) -> Result<bool> {
        Ok(true)
    }

    /// Whether messages can wait in the net itself, so that posting ahead gains nothing.
    fn holds_messages(&self) -> bool {
        false
    }
}
