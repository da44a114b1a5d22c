//! Sends and receives: each link works through its own queue, so none waits for another.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::slice_from_raw_parts;

use oxccl_plan::Link;

use super::Progress;
use super::copy::{Store, copy, copy_and_dirty, finish};
use super::link::Layout;
use super::links::{Links, Place};
use super::loans::heap;
use super::region::TRANSFER_CHANNEL;
use super::streaming::{Choice, Writer};
use super::views::{Walk, copy_along};
use crate::base::error::Result;
use crate::base::transfer::{Direction, Transfer};

/// The transfers of one link.
pub struct Queue {
    /// A sender or a receiver, as the transfers' direction says.
    end: Place,
    direction: Direction,
    transfers: VecDeque<Transfer>,
    /// So many bytes of the first transfer have moved.
    moved: usize,
    lends: bool,
    /// How the first transfer stores what it receives, if that may be streamed.
    stores: Option<Choice>,
}

pub struct Transfers {
    queues: Vec<Queue>,
    layout: Layout,
}

impl Transfers {
    pub fn new(all: &[Transfer], links: &mut Links, layout: Layout) -> Result<Self> {
        let mut by_link: BTreeMap<_, VecDeque<_>> = BTreeMap::new();
        for transfer in all {
            let queue = by_link.entry((transfer.direction, transfer.peer)).or_default();
            queue.push_back(*transfer);
        }
        let queues = by_link.into_iter().map(|((direction, peer), transfers)| {
            Queue::open(Link { peer, channel: TRANSFER_CHANNEL }, direction, transfers, links)
        });
        Ok(Self { queues: queues.collect::<Result<_>>()?, layout })
    }

    /// Moves at most one message on each link.
    pub fn advance(&mut self, links: &mut Links) -> Result<Progress> {
        let mut moved = false;
        let mostly_receives = self.queues.iter().all(|queue| queue.direction == Direction::Receive);
        for queue in self.queues.iter_mut().filter(|queue| !queue.transfers.is_empty()) {
            moved |= queue.advance(links, self.layout, mostly_receives)?;
        }
        self.queues.retain(|queue| !queue.is_over(links));
        Ok(Progress { moved, finished: self.queues.is_empty() })
    }
}

/// A send that fits the link returns without its receiver, which a loan could not.
fn may_lend(send: &Transfer, layout: Layout) -> bool {
    send.direction == Direction::Send
        && send.view.strides.is_none()
        && send.view.bytes > layout.buffered_bytes()
}

impl Queue {
    #[inline]
    pub fn open(
        link: Link,
        direction: Direction,
        transfers: VecDeque<Transfer>,
        links: &mut Links,
    ) -> Result<Self> {
        let end = match direction {
            Direction::Send => links.open_sender(link)?,
            Direction::Receive => links.open_receiver(link)?,
        };
        Ok(Self { end, direction, transfers, moved: 0, stores: None, lends: true })
    }

    pub fn without_loans(self) -> Self {
        Self { lends: false, ..self }
    }

    /// Moves at most one message, and drives this link alone, so that a failure is its own.
    pub fn advance_alone(&mut self, links: &mut Links, layout: Layout) -> Result<Progress> {
        let moved = !self.transfers.is_empty() && self.advance(links, layout, false)?;
        let own = Progress { moved, finished: self.is_over(links) };
        match (self.direction, self.end) {
            (Direction::Send, Place::Remote(sender)) => {
                Ok(own.and(links.remote_mut().drive_one(sender)?))
            }
            _ => Ok(own),
        }
    }

    fn is_over(&self, links: &mut Links) -> bool {
        match (self.direction, self.end) {
            _ if !self.transfers.is_empty() => false,
            (Direction::Send, Place::Link(sender)) => !links.sender_mut(sender).has_loans_out(),
            _ => true,
        }
    }

    /// A rank that `mostly_receives` has no use for the buffers that it receives.
    fn advance(
        &mut self,
        links: &mut Links,
        layout: Layout,
        mostly_receives: bool,
    ) -> Result<bool> {
        let transfer = self.transfers[0];
        let bytes = layout.message_bytes.min(transfer.view.bytes - self.moved);
        let (local, fingerprint) =
            ((transfer.view.start.address() + self.moved) as *mut u8, transfer.fingerprint);
        // A view that does not lie together is packed straight into a slot, and unpacked from one.
        let walk = transfer.view.strides.map(|_| Walk::new(transfer.view, self.moved));
        match (transfer.direction, self.end) {
            (Direction::Send, Place::Link(sender)) => {
                if !links.sender_mut(sender).has_room() {
                    return Ok(false);
                }
                let lendable = (self.lends && may_lend(&transfer, layout))
                    .then(|| heap::locate(local.addr(), bytes))
                    .flatten();
                let lend =
                    |from| links.sender_mut(sender).lend(&from, local.addr(), bytes, fingerprint);
                if !lendable.is_some_and(lend) {
                    let sender = links.claim(sender, bytes, true);
                    // SAFETY: the slot is free, and the local range is within the transfer.
                    unsafe {
                        match walk {
                            Some(walk) => copy_along(Walk::flat(sender.slot(bytes)), walk, bytes),
                            None => copy(sender.store(), sender.slot(bytes), local, bytes),
                        }
                    }
                    finish(sender.store(), bytes);
                    sender.publish(bytes, fingerprint);
                }
            }
            (Direction::Receive, Place::Link(receiver)) => {
                if !links.has_message(receiver, fingerprint)? {
                    return Ok(false);
                }
                let message = links.message(receiver, bytes);
                if self.moved == 0 && transfer.view.bytes >= links.uncacheable_bytes {
                    let writer = Writer::Receiver(receiver);
                    self.stores = Some(links.streaming.choose(writer, transfer.view.bytes));
                }
                let store = Store::streaming_if(self.stores.is_some_and(|it| it.streams));
                let dirties =
                    mostly_receives && walk.is_none() && links.is_worth_dirtying(receiver, bytes);
                // SAFETY: the message has arrived, and the local range is within the transfer.
                unsafe {
                    match walk {
                        Some(walk) => copy_along(walk, Walk::flat(message), bytes),
                        None if dirties => {
                            copy_and_dirty(store, local, message.cast_mut(), bytes);
                        }
                        None => copy(store, local, message, bytes),
                    }
                }
                finish(store, bytes);
                links.check_intact(receiver, bytes)?;
                links.release(receiver, bytes, dirties);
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
        if self.moved == transfer.view.bytes {
            self.transfers.pop_front();
            self.moved = 0;
            if let Some(stores) = self.stores.take() {
                links.streaming.learn(stores);
            }
        }
        Ok(true)
    }
}
