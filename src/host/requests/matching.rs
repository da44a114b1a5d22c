//! Which receive takes which message, and what has become of each request.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use crate::base::error::{Code, Error, Result, fail};
use crate::base::request::{Completion, Post, RequestId};

/// What a link carries ahead of each message.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Envelope {
    pub bytes: usize,
    pub tag: i64,
    label: u64,
}

impl Envelope {
    pub fn of(send: &Post) -> Self {
        Self { bytes: send.bytes, tag: send.tag, label: send.label.0.into() }
    }
}

#[derive(Clone, Copy)]
pub struct Request {
    pub id: RequestId,
    pub post: Post,
    pub posted_at: Instant,
}

impl Request {
    pub fn is_open_to(&self, sender: u32) -> bool {
        self.post.peer.is_none_or(|peer| peer == sender)
    }

    fn takes(&self, sender: u32, envelope: &Envelope) -> bool {
        self.is_open_to(sender) && self.post.tag == envelope.tag
    }

    fn check_fit(&self, sender: u32, &Envelope { bytes, tag, label }: &Envelope) -> Result<()> {
        let room = self.post.bytes;
        if label != u64::from(self.post.label.0) {
            fail!(
                InvalidArgument,
                "rank {sender} sent another type or label with tag {tag} than the receive has"
            );
        }
        if bytes > room {
            fail!(
                InvalidArgument,
                "rank {sender} sent {bytes} bytes with tag {tag}, but the receive has room for {room}"
            );
        }
        Ok(())
    }
}

/// A message that is held in the library's memory, since no receive could take it when it came.
pub struct Unexpected {
    sender: u32,
    envelope: Envelope,
    pub data: Vec<u8>,
}

impl Unexpected {
    pub fn allocate(sender: u32, envelope: Envelope) -> Result<Self> {
        let (mut data, bytes) = (Vec::new(), envelope.bytes);
        if data.try_reserve_exact(bytes).is_err() {
            fail!(System, "cannot allocate {bytes} bytes for a message ahead of its receive");
        }
        data.resize(bytes, 0);
        Ok(Self { sender, envelope, data })
    }

    /// Makes the message of a `rank`'s send to itself.
    pub fn copy_of(rank: u32, send: &Post) -> Result<Self> {
        let mut message = Self::allocate(rank, Envelope::of(send))?;
        let from = send.buffer.address() as *const u8;
        // SAFETY: both have the send's bytes, and its buffer is valid until it is settled.
        unsafe { message.data.as_mut_ptr().copy_from_nonoverlapping(from, send.bytes) };
        Ok(message)
    }

    pub fn completion(&self) -> Completion {
        Completion { peer: self.sender, bytes: self.data.len() }
    }
}

/// Every request that the program has yet to collect. One that is under way has no outcome.
#[derive(Default)]
pub struct Outcomes {
    by_id: HashMap<RequestId, Outcome>,
    /// The memory of those that nobody will collect.
    detached: HashMap<RequestId, Box<dyn Send>>,
    last_id: u64,
    under_way: usize,
}

impl Outcomes {
    pub fn open(&mut self, post: Post) -> Request {
        (self.last_id, self.under_way) = (self.last_id + 1, self.under_way + 1);
        self.by_id.insert(RequestId(self.last_id), Outcome::UnderWay(post.peer));
        Request { id: RequestId(self.last_id), post, posted_at: Instant::now() }
    }

    pub fn under_way(&self) -> usize {
        self.under_way
    }

    pub fn settle(&mut self, request: &Request, outcome: Result<Completion>) {
        if self.detached.remove(&request.id).is_none() {
            self.by_id.insert(request.id, Outcome::Over(outcome));
        }
        self.under_way -= 1;
    }

    pub fn fail_all(&mut self, reason: &Error) {
        let under_way = self.by_id.values_mut().filter(|it| matches!(it, Outcome::UnderWay(_)));
        under_way.for_each(|it| *it = Outcome::Over(Err(reason.clone())));
        self.detached.clear();
        self.under_way = 0;
    }

    pub fn detach(&mut self, id: RequestId, memory: Box<dyn Send>) {
        if let Some(Outcome::UnderWay(_)) = self.by_id.remove(&id) {
            self.detached.insert(id, memory);
        }
    }

    /// Gives the peer of a request that is under way, which is none for a receive from any rank.
    pub fn peer_of(&self, id: RequestId) -> Option<Option<u32>> {
        if let Some(&Outcome::UnderWay(peer)) = self.by_id.get(&id) { Some(peer) } else { None }
    }

    /// Gives the outcome of a request that is over, and forgets the request.
    pub fn collect(&mut self, id: RequestId) -> Option<Result<Completion>> {
        if self.peer_of(id).is_some() {
            return None;
        }
        let Some(Outcome::Over(outcome)) = self.by_id.remove(&id) else {
            let what = format!("the communicator has no request {}, or that is over", id.0);
            return Some(Err(Error::new(Code::InvalidArgument, what)));
        };
        Some(outcome)
    }
}

enum Outcome {
    /// It holds the request's peer.
    UnderWay(Option<u32>),
    Over(Result<Completion>),
}

/// The receives that have no message, and the messages that have no receive. Both are in order.
#[derive(Default)]
pub struct Unmatched {
    pub receives: VecDeque<Request>,
    messages: VecDeque<Unexpected>,
}

impl Unmatched {
    pub fn add_receive(&mut self, receive: Request, outcomes: &mut Outcomes) {
        let place = self.messages.iter().position(|it| receive.takes(it.sender, &it.envelope));
        match place.and_then(|place| self.messages.remove(place)) {
            Some(message) => deliver(&message, &receive, outcomes),
            None => self.receives.push_back(receive),
        }
    }

    pub fn add_message(&mut self, message: Unexpected, outcomes: &mut Outcomes) {
        let place = self.place_of(message.sender, &message.envelope);
        match place.and_then(|place| self.receives.remove(place)) {
            Some(receive) => deliver(&message, &receive, outcomes),
            None => self.messages.push_back(message),
        }
    }

    /// Gives the receive of a message that is about to come, if it can go straight there.
    pub fn claim(&mut self, sender: u32, envelope: &Envelope) -> Option<Request> {
        let place = self.place_of(sender, envelope)?;
        self.receives[place].check_fit(sender, envelope).ok()?;
        self.receives.remove(place)
    }

    pub fn is_open_to(&self, sender: u32) -> bool {
        self.receives.iter().any(|receive| receive.is_open_to(sender))
    }

    fn place_of(&self, sender: u32, envelope: &Envelope) -> Option<usize> {
        self.receives.iter().position(|receive| receive.takes(sender, envelope))
    }
}

fn deliver(message: &Unexpected, receive: &Request, outcomes: &mut Outcomes) {
    let outcome = receive.check_fit(message.sender, &message.envelope).map(|()| {
        let room = receive.post.buffer.address() as *mut u8;
        // SAFETY: the message fits the buffer, which is valid until its request is settled.
        unsafe { room.copy_from_nonoverlapping(message.data.as_ptr(), message.data.len()) };
        message.completion()
    });
    outcomes.settle(receive, outcome);
}
