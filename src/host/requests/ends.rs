//! The two ends of a link that carries requests. A message is its envelope, and then its data.

use std::collections::VecDeque;

use oxccl_plan::{DataType, Link};

use super::matching::{Envelope, Outcomes, Request, Unexpected, Unmatched};
use crate::base::buffer::Buffer;
use crate::base::error::{Error, Result};
use crate::base::label::Label;
use crate::base::request::Completion;
use crate::base::transfer::{Direction, Transfer};
use crate::base::view::View;
use crate::host::Progress;
use crate::host::link::Layout;
use crate::host::links::Links;
use crate::host::region::REQUEST_CHANNEL;
use crate::host::transfer::Queue;
use crate::host::watch::Watch;

/// The links that only requests use.
pub struct Channel {
    pub links: Links,
    pub layout: Layout,
    pub watch: Watch,
}

impl Channel {
    pub fn is_remote(&self, peer: u32) -> bool {
        self.links.region().local_rank_of(peer).is_none()
    }

    /// The `parts` stay valid for as long as the result is advanced.
    fn start(&mut self, direction: Direction, peer: u32, parts: &[View]) -> Result<Queue> {
        let transfer = |&view| Transfer::new(direction, peer, view, DataType::U8, Label::NONE);
        let transfers = parts.iter().filter(|part| part.bytes > 0).map(transfer).collect();
        let link = Link { peer, channel: REQUEST_CHANNEL };
        // A loan could be recalled only by failing the collectives too.
        Queue::open(link, direction, transfers, &mut self.links).map(Queue::without_loans)
    }

    fn advance(&mut self, queue: &mut Queue) -> Result<Progress> {
        queue.advance_alone(&mut self.links, self.layout)
    }
}

fn view_of<T: ?Sized>(value: &mut T) -> View {
    let bytes = size_of_val(value);
    // SAFETY: the ends keep such a value on the heap, and untouched, beside the queue that moves it.
    View::flat(unsafe { Buffer::new(std::ptr::from_mut(value).cast::<u8>() as usize) }, bytes)
}

#[derive(Default)]
pub struct Outgoing {
    pub sends: VecDeque<Request>,
    /// These two belong to the first send, once that has begun.
    queue: Option<Queue>,
    envelope: Box<Envelope>,
}

impl Outgoing {
    /// Says whether anything moved.
    pub fn advance(
        &mut self,
        peer: u32,
        channel: &mut Channel,
        outcomes: &mut Outcomes,
    ) -> Result<bool> {
        let Some(send @ Request { post, .. }) = self.sends.front() else { return Ok(false) };
        let queue = match &mut self.queue {
            Some(queue) => queue,
            place => {
                *self.envelope = Envelope::of(post);
                let parts = [view_of(&mut *self.envelope), View::flat(post.buffer, post.bytes)];
                place.insert(channel.start(Direction::Send, peer, &parts)?)
            }
        };
        let Progress { moved, finished } = channel.advance(queue)?;
        if finished {
            outcomes.settle(send, Ok(Completion { peer, bytes: post.bytes }));
            self.queue = None;
            self.sends.pop_front();
        }
        Ok(moved || finished)
    }

    pub fn fail(&mut self, reason: &Error, outcomes: &mut Outcomes) {
        self.queue = None;
        self.sends.drain(..).for_each(|send| outcomes.settle(&send, Err(reason.clone())));
    }
}

/// Where the bytes that come next belong.
enum Landing {
    Envelope,
    Receive(Request),
    Unexpected(Unexpected),
}

#[derive(Default)]
pub struct Incoming {
    reading: Option<(Queue, Landing)>,
    envelope: Box<Envelope>,
}

impl Incoming {
    pub fn is_within_message(&self) -> bool {
        !matches!(self.reading, None | Some((_, Landing::Envelope)))
    }

    /// Says whether anything moved.
    pub fn advance(
        &mut self,
        peer: u32,
        channel: &mut Channel,
        unmatched: &mut Unmatched,
        outcomes: &mut Outcomes,
    ) -> Result<bool> {
        let (queue, _) = match &mut self.reading {
            Some(reading) => reading,
            place => {
                let envelope = view_of(&mut *self.envelope);
                let queue = channel.start(Direction::Receive, peer, &[envelope])?;
                place.insert((queue, Landing::Envelope))
            }
        };
        let Progress { moved, finished } = channel.advance(queue)?;
        let Some((_, landing)) = self.reading.take_if(|_| finished) else { return Ok(moved) };
        let bytes = self.envelope.bytes;
        match landing {
            Landing::Envelope => {
                let (room, landing) = match unmatched.claim(peer, &self.envelope) {
                    Some(own) => (View::flat(own.post.buffer, bytes), Landing::Receive(own)),
                    None => {
                        let mut message = Unexpected::allocate(peer, *self.envelope)?;
                        (view_of(&mut message.data[..]), Landing::Unexpected(message))
                    }
                };
                let queue = channel.start(Direction::Receive, peer, &[room]);
                self.reading = Some((queue.expect("the link has carried the envelope"), landing));
            }
            Landing::Receive(receive) => outcomes.settle(&receive, Ok(Completion { peer, bytes })),
            Landing::Unexpected(message) => unmatched.add_message(message, outcomes),
        }
        Ok(true)
    }

    pub fn fail(&mut self, reason: &Error, outcomes: &mut Outcomes) {
        if let Some((_, Landing::Receive(receive))) = self.reading.take() {
            outcomes.settle(&receive, Err(reason.clone()));
        }
    }
}
