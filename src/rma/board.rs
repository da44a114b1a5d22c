//! The *board*: memory that the ranks of one host share, with their counters of signals and their queues.
//!
//! It is one sparse, nameless file, which a rank maps only once it has a use for it. A *section* for each
//! rank comes first, and then the outbox and the inbox of each.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use once_cell::sync::OnceCell;
use rustix::mm::ProtFlags;
use rustix::thread::futex;

use super::queue::{QUEUE_BYTES, Queue};
use crate::base::error::Result;
use crate::base::mapping::{MAP_ALIGNMENT, Mapping};
use crate::base::shared_file::{back, create_file};
use crate::control::Peers;
use crate::control::history::{Progress, SignalJournal};

/// A GPU rank can have so many windows at once.
pub const LISTINGS: usize = 4096;
/// So many blocks of a kernel can store into a peer's window at once.
pub const MARKS: usize = 32;

/// A section starts with this, and goes on with a [`Tally`] and the counters for each rank.
#[repr(C, align(128))]
pub struct Header {
    pub doorbell: Doorbell,
    /// The rank's kernels are to write so many messages in all. Relaxed: the doorbell orders it.
    pub announced: AtomicU64,
    /// Each block that stores into a peer's window has the offset of its listing here.
    pub marks: [AtomicU64; MARKS],
    /// The ids of the windows that are open to peers' kernels, and zeros.
    pub listings: [AtomicU64; LISTINGS],
}

/// The signals for one peer that have entered the outbox, and that have left it.
#[repr(C)]
pub struct Tally {
    pub posted: AtomicU64,
    pub delivered: AtomicU64,
}

/// The signals from one peer that have come, and that waits have asked for.
#[repr(C)]
pub struct Counter {
    pub arrived: AtomicU64,
    pub awaited: AtomicU64,
}

impl Counter {
    /// One writer at a time may call this.
    pub fn signal(&self) {
        // Release: the data precedes its signal.
        self.arrived.fetch_add(1, Release);
    }

    pub fn is_awaited(&self) -> bool {
        // Acquire: pairs with the above, or with a kernel's fence. Relaxed: it is the whole message.
        self.awaited.load(Relaxed) > self.arrived.load(Acquire)
    }
}

/// It counts the times that a rank's proxy has been given news.
#[repr(transparent)]
pub struct Doorbell(AtomicU32);

impl Doorbell {
    pub fn ring(&self) {
        // Release: the news precedes the count.
        self.0.fetch_add(1, Release);
        let _ = futex::wake(&self.0, futex::Flags::empty(), 1);
    }

    pub fn rings(&self) -> u32 {
        // Acquire: pairs with the above.
        self.0.load(Acquire)
    }

    /// Returns at once if it has rung since it gave `rings`.
    pub fn sleep(&self, rings: u32, nap: Option<Duration>) {
        let nap = nap.and_then(|nap| futex::Timespec::try_from(nap).ok());
        let _ = futex::wait(&self.0, futex::Flags::empty(), rings, nap.as_ref());
    }
}

/// How a rank's puts and signals reach a peer. It never changes, which keeps them in order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    /// The rank itself stores into the peer's window and counter.
    Direct,
    /// The peer's proxy reads the rank's outbox.
    Shared,
    Network,
}

pub struct Board {
    file: OwnedFd,
    pub rank: u32,
    pub ranks: u32,
    /// The ranks that share the file, in ascending order.
    local_ranks: Box<[u32]>,
    /// The peers on the direct path, the rank among them.
    pub team: Range<u32>,
    /// Whether peers on this host take the network too.
    keeps_apart: bool,
    /// A rank has so many for each peer.
    counters: u32,
    sections: OnceCell<Mapping>,
    outbox: OnceCell<Queue>,
    inbox: OnceCell<Queue>,
}

impl Board {
    /// Collective.
    pub fn share(
        peers: &mut Peers,
        counters: u32,
        team: Range<u32>,
        keeps_apart: bool,
    ) -> Result<Self> {
        let (rank, ranks) = (peers.rank(), peers.ranks());
        let local_ranks: Box<[u32]> = peers.local_ranks().into();
        let created = (local_ranks[0] == rank).then(|| create_file("oxccl")).transpose()?;
        let file = peers.share_fd(created.as_ref().map(AsFd::as_fd))?;
        let (sections, outbox, inbox) = Default::default();
        Ok(Self {
            file,
            rank,
            ranks,
            local_ranks,
            team,
            keeps_apart,
            counters,
            sections,
            outbox,
            inbox,
        })
    }

    pub fn path(&self, peer: u32) -> Path {
        if self.team.contains(&peer) {
            Path::Direct
        } else if self.keeps_apart || self.local_ranks.binary_search(&peer).is_err() {
            Path::Network
        } else {
            Path::Shared
        }
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The sections, once they are mapped.
    pub fn mapped(&self) -> Option<Sections<'_>> {
        self.sections.get().map(|mapping| Sections { board: self, mapping })
    }

    pub fn sections(&self) -> Result<Sections<'_>> {
        let mapping = self.sections.get_or_try_init(|| self.map(0, self.sections_bytes()))?;
        Ok(Sections { board: self, mapping })
    }

    pub fn sections_bytes(&self) -> usize {
        (self.local_ranks.len() * self.section_bytes()).next_multiple_of(MAP_ALIGNMENT)
    }

    pub fn outbox(&self) -> Result<&Queue> {
        self.outbox.get_or_try_init(|| self.map_outbox(self.rank))
    }

    pub fn used_outbox(&self) -> Option<&Queue> {
        self.outbox.get()
    }

    pub fn inbox(&self) -> Result<&Queue> {
        let offset = self.outbox_offset(self.rank) + QUEUE_BYTES;
        self.inbox.get_or_try_init(|| self.map(offset, QUEUE_BYTES).map(Queue::new))
    }

    pub fn used_inbox(&self) -> Option<&Queue> {
        self.inbox.get()
    }

    pub fn map_outbox(&self, owner: u32) -> Result<Queue> {
        self.map(self.outbox_offset(owner), QUEUE_BYTES).map(Queue::new)
    }

    /// The owner's inbox follows.
    pub fn outbox_offset(&self, owner: u32) -> usize {
        self.sections_bytes() + self.place_of(owner) * 2 * QUEUE_BYTES
    }

    fn map(&self, offset: usize, bytes: usize) -> Result<Mapping> {
        back(&self.file, offset, bytes)?;
        let mapping = Mapping::new(&self.file, offset, bytes, ProtFlags::READ | ProtFlags::WRITE)?;
        Ok(mapping.left_out_of_dumps())
    }

    fn place_of(&self, owner: u32) -> usize {
        self.local_ranks.binary_search(&owner).expect("the rank is on this host")
    }

    fn pair_bytes(&self) -> usize {
        size_of::<Tally>() + self.counters as usize * size_of::<Counter>()
    }

    fn section_bytes(&self) -> usize {
        let pairs = self.ranks as usize * self.pair_bytes();
        size_of::<Header>() + pairs.next_multiple_of(align_of::<Header>())
    }
}

#[derive(Clone, Copy)]
pub struct Sections<'a> {
    board: &'a Board,
    mapping: &'a Mapping,
}

impl<'a> Sections<'a> {
    pub fn header(self, owner: u32) -> &'a Header {
        let offset = self.board.place_of(owner) * self.board.section_bytes();
        // SAFETY: each section starts with an aligned header, and any bits are valid.
        unsafe { self.mapping.at(offset).cast().as_ref() }
    }

    pub fn own(self) -> &'a Header {
        self.header(self.board.rank)
    }

    pub fn tally(self, peer: u32) -> &'a Tally {
        // SAFETY: each pair starts with a tally, and any bits are valid.
        unsafe { self.mapping.at(self.pair_offset(self.board.rank, peer)).cast().as_ref() }
    }

    /// The counters of the signals that `owner` gets from `sender`.
    pub fn counters(self, owner: u32, sender: u32) -> &'a [Counter] {
        let first = self.mapping.at(self.pair_offset(owner, sender) + size_of::<Tally>());
        // SAFETY: so many follow the tally, and any bits are valid.
        unsafe { std::slice::from_raw_parts(first.cast().as_ptr(), self.board.counters as usize) }
    }

    /// Where a word of the sections is in the file.
    pub fn offset_of(self, word: &AtomicU64) -> u64 {
        (word.as_ptr().addr() - self.mapping.address()) as u64
    }

    /// Finds `id` among the listings of `owner`, starting at the place that `window` prefers.
    pub fn find_listing(self, owner: u32, window: u64, id: u64) -> Option<&'a AtomicU64> {
        let (before, after) = self.header(owner).listings.split_at(window as usize % LISTINGS);
        // Relaxed: registration ends with a barrier, and a kernel looks again before it stores.
        after.iter().chain(before).find(|listing| listing.load(Relaxed) == id)
    }

    fn pair_offset(self, owner: u32, peer: u32) -> usize {
        assert!(peer < self.board.ranks);
        let section = self.board.place_of(owner) * self.board.section_bytes();
        section + size_of::<Header>() + peer as usize * self.board.pair_bytes()
    }

    fn arrivals(self, owner: u32, sender: u32) -> u64 {
        // Acquire: the caller's next look at a counter finds no less.
        self.counters(owner, sender).iter().map(|counter| counter.arrived.load(Acquire)).sum()
    }
}

impl SignalJournal for Board {
    fn signals_with(&self, peer: u32) -> [Progress; 2] {
        let Some(sections) = self.mapped().filter(|_| peer < self.ranks) else {
            return Default::default();
        };
        let [finished, started] = match self.path(peer) {
            Path::Direct => [sections.arrivals(peer, self.rank); 2],
            // Acquire: a signal that counts as delivered also counts as posted.
            _ => [&sections.tally(peer).delivered, &sections.tally(peer).posted]
                .map(|count| count.load(Acquire)),
        };
        let arrived = sections.arrivals(self.rank, peer);
        let waits = sections.counters(self.rank, peer).iter().any(Counter::is_awaited);
        let incoming = Progress { started: arrived + u64::from(waits), finished: arrived };
        [Progress { started, finished }, incoming]
    }
}
