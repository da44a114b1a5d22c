//! The link ends that a rank has opened.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use oxccl_plan::Link;

use super::link::{Receiver, Sender};
use super::region::Region;
use crate::error::{Code, Error, Result};

pub struct Links {
    pub senders: Vec<Sender>,
    pub receivers: Vec<Receiver>,
    sender_numbers: HashMap<Link, u32>,
    receiver_numbers: HashMap<Link, u32>,
    region: Region,
}

impl Links {
    pub fn new(region: Region) -> Self {
        let (sender_numbers, receiver_numbers) = Default::default();
        Self { senders: vec![], receivers: vec![], sender_numbers, receiver_numbers, region }
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The link's place in `senders`.
    pub fn sender(&mut self, link: Link) -> Result<u32> {
        // SAFETY: the map opens each end once, and the ends are dropped with the region.
        let open = || unsafe { self.region.open_sender(link.peer, link.channel) };
        find_or_open(self.sender_numbers.entry(link), &mut self.senders, open)
    }

    /// The link's place in `receivers`.
    pub fn receiver(&mut self, link: Link) -> Result<u32> {
        // SAFETY: as above.
        let open = || unsafe { self.region.open_receiver(link.peer, link.channel) };
        find_or_open(self.receiver_numbers.entry(link), &mut self.receivers, open)
    }

    /// Whether the receiver has a message. One that belongs to a different call is an error.
    #[inline]
    pub fn has_message(&self, receiver: u32, fingerprint: u32) -> Result<bool> {
        let receiver = &self.receivers[receiver as usize];
        match receiver.poll() {
            Some(found) if found != fingerprint => Err(mismatch(receiver.peer)),
            found => Ok(found.is_some()),
        }
    }
}

fn find_or_open<T>(
    entry: Entry<'_, Link, u32>,
    ends: &mut Vec<T>,
    open: impl FnOnce() -> Result<T>,
) -> Result<u32> {
    match entry {
        Entry::Occupied(known) => Ok(*known.get()),
        Entry::Vacant(unknown) => {
            ends.push(open()?);
            Ok(*unknown.insert(ends.len() as u32 - 1))
        }
    }
}

#[cold]
fn mismatch(peer: u32) -> Error {
    let message = format!(
        "rank {peer} made a different call: its collective, count, type, operator, root or plan \
         is not this rank's"
    );
    Error::new(Code::InvalidUsage, message)
}
