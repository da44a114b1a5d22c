//! The link ends that a rank has opened.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::ops::{Index, IndexMut};

use oxccl_plan::{Chunk, Link};

use super::Progress;
use super::copy;
use super::link::{Receiver, SLOTS, Sender, Spares, is_long};
use super::loans::Borrowed;
use super::region::Region;
use super::remote::Remote;
use super::streaming::{Choice, Streaming};
use crate::base::error::{Error, Result};
use crate::base::fingerprint::{in_turn, is_of_collective, mismatch};
use crate::transport::Network;

const _: () = assert!(SLOTS >= oxccl_plan::lower::FUSED_LINK_MESSAGES);

#[derive(Clone, Copy)]
pub enum Place {
    Local(Chunk),
    /// The number of a receiver or of a sender in [`Links`], as the side of the step says.
    Link(u32),
    /// The same kind of number, among the ends of [`Links::remote`].
    Remote(u32),
}

/// Ends of one kind, numbered as they are opened.
pub struct Numbered<T, Key = Link> {
    ends: Vec<T>,
    numbers: HashMap<Key, u32>,
}

impl<T, Key> Default for Numbered<T, Key> {
    fn default() -> Self {
        Self { ends: Vec::new(), numbers: HashMap::new() }
    }
}

impl<T, Key: Eq + Hash> Numbered<T, Key> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.ends.iter()
    }

    pub fn find_or_open(&mut self, key: Key, open: impl FnOnce() -> Result<T>) -> Result<u32> {
        match self.numbers.entry(key) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(unknown) => {
                self.ends.push(open()?);
                Ok(*unknown.insert(self.ends.len() as u32 - 1))
            }
        }
    }
}

impl<T, Key> Index<u32> for Numbered<T, Key> {
    type Output = T;

    #[inline]
    fn index(&self, number: u32) -> &T {
        &self.ends[number as usize]
    }
}

impl<T, Key> IndexMut<u32> for Numbered<T, Key> {
    #[inline]
    fn index_mut(&mut self, number: u32) -> &mut T {
        &mut self.ends[number as usize]
    }
}

/// An end in shared memory, with the number of its pool's spares.
type Local<End> = Numbered<(End, u32)>;

pub struct Links {
    senders: Local<Sender>,
    receivers: Local<Receiver>,
    /// The key names a pool. Links that keep their buffers have no spares, under no name.
    spares: Numbered<Spares, Option<usize>>,
    borrowed: Borrowed,
    region: Region,
    /// How many jobs have begun that all ranks make. It wraps.
    turn: u32,
    /// What the messages of the job under way carry.
    pub fingerprint: u32,
    /// A call's results from this size on may be streamed.
    pub uncacheable_bytes: usize,
    pub streaming: Streaming,
    /// How the job under way stores its results, if they may be streamed.
    pub result_stores: Option<Choice>,
    /// It is there unless all ranks are in the region.
    remote: Option<Box<Remote>>,
}

impl Links {
    pub fn new(region: Region, remote: Option<Remote>) -> Self {
        let (senders, receivers, spares, borrowed) = Default::default();
        let uncacheable_bytes = copy::uncacheable_bytes(region.local_ranks());
        Self {
            senders,
            receivers,
            spares,
            borrowed,
            region,
            turn: 0,
            fingerprint: 0,
            uncacheable_bytes,
            streaming: Streaming::default(),
            result_stores: None,
            remote: remote.map(Box::new),
        }
    }

    /// Comes once, before a job moves anything. A message that a mismatched call has left in a link
    /// then passes for none of a later call, even one with the same arguments.
    #[inline]
    pub fn take_turn(&mut self, fingerprint: u32) {
        self.turn = self.turn.wrapping_add(is_of_collective(fingerprint).into());
        self.fingerprint = in_turn(fingerprint, self.turn);
    }

    pub fn network(&self) -> Option<&Network> {
        self.remote.as_ref().map(|remote| &*remote.network)
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn remote(&self) -> &Remote {
        self.remote.as_ref().expect("a rank is outside the region")
    }

    pub fn remote_mut(&mut self) -> &mut Remote {
        self.remote.as_mut().expect("a rank is outside the region")
    }

    pub fn open_sender(&mut self, link: Link) -> Result<Place> {
        let Some(local_rank) = self.region.local_rank_of(link.peer) else {
            return self.remote_mut().open_sender(link).map(Place::Remote);
        };
        let spares = self.spares_for(local_rank, link.channel)?;
        // SAFETY: each end is opened once, and the ends are dropped with the region.
        let open = || Ok((unsafe { self.region.open_sender(local_rank, link.channel) }?, spares));
        self.senders.find_or_open(link, open).map(Place::Link)
    }

    pub fn open_receiver(&mut self, link: Link) -> Result<Place> {
        let Some(local_rank) = self.region.local_rank_of(link.peer) else {
            return self.remote_mut().open_receiver(link).map(Place::Remote);
        };
        let spares = self.spares_for(local_rank, link.channel)?;
        let open = || {
            // SAFETY: as above.
            let receiver = unsafe { self.region.open_receiver(local_rank, link.channel) }?;
            if self.region.exchanges_with(local_rank, link.channel).is_some() {
                receiver.contribute_to(&mut self.spares[spares]);
            }
            Ok((receiver, spares))
        };
        self.receivers.find_or_open(link, open).map(Place::Link)
    }

    fn spares_for(&mut self, local_rank: usize, channel: u32) -> Result<u32> {
        let pool = self.region.exchanges_with(local_rank, channel);
        self.spares.find_or_open(pool, || Ok(Spares::default()))
    }

    #[inline]
    pub fn sender(&self, number: u32) -> &Sender {
        &self.senders[number].0
    }

    #[inline]
    pub fn sender_mut(&mut self, number: u32) -> &mut Sender {
        &mut self.senders[number].0
    }

    /// Gets a sender that has room ready for a message of `bytes`. It `is_sole` if no other link gets
    /// the same.
    #[inline(always)]
    pub fn claim(&mut self, sender: u32, bytes: usize, is_sole: bool) -> &mut Sender {
        let (sender, spares) = &mut self.senders[sender];
        if is_long(bytes) {
            sender.claim(bytes, is_sole, &mut self.spares[*spares]);
        }
        sender
    }

    /// Whether the receiver has a message. One that belongs to a different call is an error.
    #[inline]
    pub fn has_message(&self, receiver: u32, fingerprint: u32) -> Result<bool> {
        let (receiver, _) = &self.receivers[receiver];
        match receiver.poll() {
            Some(found) if found != fingerprint => Err(mismatch(receiver.peer, found, fingerprint)),
            found => Ok(found.is_some()),
        }
    }

    /// Gives where the message of `bytes` that has arrived lies.
    #[inline(always)]
    pub fn message(&self, receiver: u32, bytes: usize) -> *const u8 {
        self.receivers[receiver].0.message(bytes, &self.borrowed)
    }

    /// See [`Receiver::is_worth_dirtying`].
    pub fn is_worth_dirtying(&self, receiver: u32, bytes: usize) -> bool {
        self.receivers[receiver].0.is_worth_dirtying(bytes)
    }

    /// Checks a message that has been read. A lender whose call fails goes back to its program, which
    /// may change the bytes, so nothing made from them may be passed on before this.
    #[inline]
    pub fn check_intact(&self, receiver: u32, bytes: usize) -> Result<()> {
        let (receiver, _) = &self.receivers[receiver];
        match receiver.is_loan(bytes) && self.region.has_recalled_loans(receiver.peer) {
            true => Err(Error::echo(receiver.peer)),
            false => Ok(()),
        }
    }

    #[inline(always)]
    pub fn release(&mut self, receiver: u32, bytes: usize, is_dirty: bool) {
        let (receiver, spares) = &mut self.receivers[receiver];
        receiver.release(bytes, is_dirty, &mut self.spares[*spares], &mut self.borrowed);
    }

    /// See [`Remote::drive`].
    #[inline]
    pub fn drive(&mut self) -> Result<Progress> {
        self.remote.as_mut().map_or(Ok(Progress::FINISHED), |remote| remote.drive())
    }
}
