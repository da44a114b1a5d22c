//! The receiving end.

use super::requests::Request;
use super::{ADVERTS, Advert, Link, Role, SEND_DEPTH, Slot, Span};
use crate::error::{OrSystem, Result, fail};
use crate::verbs::{Local, Operation, Work};

/// Only one advert in so many has a completion, which frees the places of all before it.
const ADVERTS_PER_COMPLETION: u64 = SEND_DEPTH as u64 / 4;

impl Link {
    /// `None` asks for another call, as a queue is full.
    ///
    /// A failed link still takes receives, and reports when one is tested. A caller that posts
    /// ahead may have all that it wanted from a sender that has since closed.
    pub fn receive(&mut self, span: Span) -> Result<Option<Slot>> {
        if self.role != Role::Receiver {
            fail!(INVALID_USAGE, "irecv was given the sending end of a connection");
        }
        if self.is_ring_full() {
            self.advance();
        }
        let Some(slot) = self.requests.free_slot().filter(|_| !self.is_ring_full()) else {
            return Ok(None);
        };
        if !self.health.has_failed()
            && let Err(error) = self.advertise(span, slot)
        {
            self.fail(error);
        }
        let (message, completions_due) = (Some(self.messages), self.lanes.width);
        self.requests.start(slot, Request { message, completions_due, bytes: 0 });
        self.messages += 1;
        Ok(Some(slot))
    }

    fn is_ring_full(&self) -> bool {
        self.messages - self.adverts_delivered >= SEND_DEPTH as u64 && !self.health.has_failed()
    }

    fn advertise(&self, span: Span, slot: Slot) -> Result<()> {
        for lane in self.lanes.of(self.messages) {
            (lane.pair.post_receive(slot as u64, Local::default()))
                .or_cannot(format_args!("post a receive on the link {}", lane.name))?;
        }
        let keys = std::array::from_fn(|rail| span.remote_key(rail));
        let advert = Advert { address: span.address as u64, room: span.bytes.into(), keys };
        let (lane, local, count) =
            (self.lanes.for_adverts(), self.adverts.local(self.messages), self.messages + 1);
        let id = count.is_multiple_of(ADVERTS_PER_COMPLETION).then_some(ADVERTS | count);
        let is_inline = local.bytes <= lane.pair.inline_bytes;
        // SAFETY: the ring is host memory, and is not full, so the device is done with this place.
        let posted = unsafe {
            self.adverts.pointer(self.messages).write_volatile(advert);
            lane.pair.post([Work { operation: Operation::Send, local, id, is_inline }])
        };
        posted.or_cannot(format_args!("advertise a buffer on the link {}", lane.name))
    }
}
