//! The link ends that a rank has opened.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::{Index, IndexMut};

use oxccl_plan::Link;

use super::Progress;
use super::code::Place;
use super::link::{Receiver, Sender};
use super::region::Region;
use super::remote::Remote;
use crate::error::Result;
use crate::launch::mismatch;
use crate::transport::Network;

/// Ends of one kind, numbered as they are opened.
pub struct Numbered<T> {
    ends: Vec<T>,
    numbers: HashMap<Link, u32>,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { ends: Vec::new(), numbers: HashMap::new() }
    }
}

impl<T> Numbered<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.ends.iter()
    }

    pub fn find_or_open(&mut self, link: Link, open: impl FnOnce() -> Result<T>) -> Result<u32> {
        match self.numbers.entry(link) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(unknown) => {
                self.ends.push(open()?);
                Ok(*unknown.insert(self.ends.len() as u32 - 1))
            }
        }
    }
}

impl<T> Index<u32> for Numbered<T> {
    type Output = T;

    #[inline]
    fn index(&self, number: u32) -> &T {
        &self.ends[number as usize]
    }
}

impl<T> IndexMut<u32> for Numbered<T> {
    #[inline]
    fn index_mut(&mut self, number: u32) -> &mut T {
        &mut self.ends[number as usize]
    }
}

pub struct Links {
    pub senders: Numbered<Sender>,
    pub receivers: Numbered<Receiver>,
    region: Region,
    /// Present unless all ranks are in the region.
    remote: Option<Box<Remote>>,
}

impl Links {
    pub fn new(region: Region, remote: Option<Remote>) -> Self {
        let (senders, receivers) = Default::default();
        Self { senders, receivers, region, remote: remote.map(Box::new) }
    }

    pub fn network(&self) -> Option<&Network> {
        self.remote.as_ref().map(|remote| &remote.network)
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

    pub fn sender(&mut self, link: Link) -> Result<Place> {
        let Some(seat) = self.region.seat_of(link.peer) else {
            return self.remote_mut().open_sender(link).map(Place::Remote);
        };
        // SAFETY: each end is opened once, and the ends are dropped with the region.
        let open = || unsafe { self.region.open_sender(seat, link.channel) };
        self.senders.find_or_open(link, open).map(Place::Link)
    }

    pub fn receiver(&mut self, link: Link) -> Result<Place> {
        let Some(seat) = self.region.seat_of(link.peer) else {
            return self.remote_mut().open_receiver(link).map(Place::Remote);
        };
        // SAFETY: as above.
        let open = || unsafe { self.region.open_receiver(seat, link.channel) };
        self.receivers.find_or_open(link, open).map(Place::Link)
    }

    /// Whether the receiver has a message. One that belongs to a different call is an error.
    #[inline]
    pub fn has_message(&self, receiver: u32, fingerprint: u32) -> Result<bool> {
        let receiver = &self.receivers[receiver];
        match receiver.poll() {
            Some(found) if found != fingerprint => Err(mismatch(receiver.peer)),
            found => Ok(found.is_some()),
        }
    }

    /// See [`Remote::drive`].
    #[inline]
    pub fn drive(&mut self) -> Result<Progress> {
        self.remote.as_mut().map_or(Ok(Progress::FINISHED), |remote| remote.drive())
    }
}
