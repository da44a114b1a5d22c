//! Sends and receives: each link works through its own queue, so none waits for another.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::slice_from_raw_parts;

use oxccl_plan::Link;

use super::Progress;
use super::code::Place;
use super::copy::{Store, copy, finish};
use super::links::Links;
use super::region::TRANSFER_CHANNEL;
use super::views::{Walk, copy_along};
use crate::error::Result;
use crate::launch::{Direction, Transfer, fingerprint};

struct Queue {
    /// A sender or a receiver, as the transfers' direction says.
    end: Place,
    transfers: VecDeque<Transfer>,
    /// Bytes of the first transfer that have moved.
    moved: usize,
}

pub struct Transfers {
    queues: Vec<Queue>,
    message_bytes: usize,
}

impl Transfers {
    /// # Safety
    /// While the value lives, each transfer's address is valid for its bytes.
    pub unsafe fn new(all: &[Transfer], links: &mut Links, message_bytes: usize) -> Result<Self> {
        let mut by_link: BTreeMap<_, VecDeque<_>> = BTreeMap::new();
        for transfer in all {
            by_link.entry((transfer.direction, transfer.peer)).or_default().push_back(*transfer);
        }
        let queues = by_link.into_iter().map(|((direction, peer), transfers)| {
            let link = Link { peer, channel: TRANSFER_CHANNEL };
            let end = match direction {
                Direction::Send => links.sender(link)?,
                Direction::Receive => links.receiver(link)?,
            };
            Ok(Queue { end, transfers, moved: 0 })
        });
        Ok(Self { queues: queues.collect::<Result<_>>()?, message_bytes })
    }

    /// Moves at most one message on each link.
    pub fn advance(&mut self, links: &mut Links) -> Result<Progress> {
        let mut moved = false;
        for queue in &mut self.queues {
            moved |= queue.advance(links, self.message_bytes)?;
        }
        self.queues.retain(|queue| !queue.transfers.is_empty());
        Ok(Progress { moved, finished: self.queues.is_empty() })
    }
}

impl Queue {
    fn advance(&mut self, links: &mut Links, message_bytes: usize) -> Result<bool> {
        let transfer = self.transfers[0];
        let bytes = message_bytes.min(transfer.bytes - self.moved);
        let (local, fingerprint) =
            ((transfer.address + self.moved) as *mut u8, fingerprint(transfer.bytes));
        // A view that does not lie together is packed straight into a slot, and unpacked from one.
        let walk = transfer.strides.map(|_| Walk::new(transfer.view(), self.moved));
        match (transfer.direction, self.end) {
            (Direction::Send, Place::Link(sender)) => {
                let sender = &mut links.senders[sender];
                if !sender.has_room() {
                    return Ok(false);
                }
                // SAFETY: the slot is free, and the local range is within the transfer.
                unsafe {
                    match walk {
                        Some(walk) => copy_along(Walk::flat(sender.slot(bytes)), walk, bytes),
                        None => copy(sender.store(), sender.slot(bytes), local, bytes),
                    }
                }
                finish(bytes);
                sender.publish(fingerprint);
            }
            (Direction::Receive, Place::Link(receiver)) => {
                if !links.has_message(receiver, fingerprint)? {
                    return Ok(false);
                }
                let receiver = &mut links.receivers[receiver];
                // SAFETY: the message has arrived, and the local range is within the transfer.
                unsafe {
                    match walk {
                        Some(walk) => copy_along(walk, Walk::flat(receiver.message(bytes)), bytes),
                        None => copy(Store::Cached, local, receiver.message(bytes), bytes),
                    }
                }
                receiver.release();
            }
            (Direction::Send, Place::Remote(sender)) => {
                let remote = links.remote_mut();
                if !remote.has_room(sender) {
                    return Ok(false);
                }
                // SAFETY: there is room, and the local range is within the transfer.
                unsafe {
                    let body = walk.map_or(local, |walk| {
                        copy_along(Walk::flat(remote.slot(sender)), walk, bytes);
                        remote.slot(sender)
                    });
                    remote.send(sender, fingerprint, slice_from_raw_parts(body, bytes))?;
                }
            }
            (Direction::Receive, Place::Remote(receiver)) => {
                let remote = links.remote_mut();
                let landing = walk.is_none().then_some(local);
                // SAFETY: the local range is within the transfer, and moves on only once it is filled.
                if !unsafe { remote.has_message(receiver, fingerprint, bytes, landing)? } {
                    return Ok(false);
                }
                if let Some(walk) = walk {
                    // SAFETY: the message has arrived, and the walk is within the transfer.
                    unsafe { copy_along(walk, Walk::flat(remote.message(receiver)), bytes) };
                }
                remote.release(receiver)?;
            }
            (_, Place::Local(_)) => unreachable!("a transfer has a link"),
        }
        self.moved += bytes;
        if self.moved == transfer.bytes {
            self.transfers.pop_front();
            self.moved = 0;
        }
        Ok(true)
    }
}
