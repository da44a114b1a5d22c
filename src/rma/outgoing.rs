//! Takes the messages of a rank's outbox to their peers.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::board::{Board, Path};
use super::queue::{Head, QUEUE_BYTES, Queue, SLOT_BYTES, SLOTS, ticket};
use super::{FirstPut, Rank};
use crate::base::error::{Error, Result};
use crate::transport::{Memory, Ring, SendComm, Slots};

/// A link also breaks when its peer leaves, and the news of that may take this long to follow.
const NEWS_TIME: Duration = Duration::from_millis(2500);

#[derive(Default)]
enum Link {
    /// The peer is on this host, or its link is being connected.
    #[default]
    None,
    /// Its slots are the outbox's.
    Open(Ring<dyn SendComm, ()>),
    Broken(Error, Instant),
}

#[derive(Default)]
struct Receiver {
    link: Link,
    /// It has been given so many messages.
    sent: u64,
}

#[derive(Default)]
pub struct Outgoing {
    receivers: FxHashMap<u32, Receiver>,
    /// The outbox's oldest messages, which are on their way. Each has its number among its peer's.
    underway: VecDeque<u64>,
    /// The peers whose links have messages that have yet to leave.
    busy: Vec<u32>,
}

impl Outgoing {
    /// # Safety
    /// This is dropped before the board.
    pub unsafe fn add_link(
        &mut self,
        board: &Board,
        peer: u32,
        end: Box<dyn SendComm>,
        name: String,
    ) -> Result<()> {
        let start = board.outbox()?.address();
        // SAFETY: the slots lie in the outbox, which is host memory and outlives the ring.
        let ring = unsafe {
            Ring::new(end, (), name, |end, ()| {
                let region = end.register(start, QUEUE_BYTES, Memory::Host)?;
                let address = start + Queue::offset_of(0);
                Ok(Slots { region, address, stride: SLOT_BYTES, bytes: SLOT_BYTES, count: SLOTS })
            })
        }?;
        self.receivers.entry(peer).or_default().link = Link::Open(ring);
        Ok(())
    }

    /// Whether messages that have left the outbox would still end with this host.
    pub fn lingers(&self, rank: &Rank) -> bool {
        self.receivers.iter().any(|(&peer, Receiver { link, .. })| {
            matches!(link, Link::Open(ring) if ring.lingers()) && !rank.mailbox.has_gone(peer)
        })
    }

    /// Says whether anything moved.
    pub fn advance(&mut self, rank: &Rank) -> Result<bool> {
        let Some(outbox) = rank.board.used_outbox() else { return Ok(false) };
        let (pending, mut moved) = (outbox.pending(), false);
        for message in pending.start + self.underway.len() as u64..pending.end {
            let Some(number) = self.dispatch(rank, outbox, message)? else { break };
            self.underway.push_back(number);
            moved = true;
        }
        self.busy.retain(|peer| {
            let link = &mut self.receivers.get_mut(peer).expect("it has been sent to").link;
            link.with_ring(|ring| ring.drive().map(|_| !ring.is_idle())).unwrap_or(false)
        });
        for message in pending {
            let (head, Some(&number)) = (outbox.head(message), self.underway.front()) else {
                break;
            };
            if !self.has_left(rank, head, number)? {
                break;
            }
            let done = head.message();
            // Relaxed: the count of freed slots publishes it.
            head.ticket.store(0, Relaxed);
            let tally = rank.board.sections()?.tally(done.peer);
            // Release: the signal was counted as posted before.
            tally.delivered.fetch_add((done.signal != 0).into(), Release);
            // Release: nothing reads the slot any more.
            outbox.counts().freed.store(message + 1, Release);
            self.underway.pop_front();
            moved = true;
        }
        Ok(moved)
    }

    /// Gives the message's number among its peer's, unless it has to wait for its link.
    fn dispatch(&mut self, rank: &Rank, outbox: &Queue, message: u64) -> Result<Option<u64>> {
        let (head, sections) = (outbox.head(message), rank.board.sections()?);
        let content = head.message();
        let peer = content.peer;
        let Receiver { link, sent } = self.receivers.entry(peer).or_default();
        if rank.board.path(peer) == Path::Shared {
            if *sent == 0 {
                rank.mailbox.post(peer, &FirstPut);
            }
            // Release: the message precedes its ticket.
            head.ticket.store(ticket(peer, *sent), Release);
            sections.header(peer).doorbell.ring();
        } else if matches!(link, Link::None) && !rank.mailbox.has_gone(peer) {
            return Ok(None);
        } else {
            link.with_ring(|ring| {
                let span = ring.span(message, size_of::<Head>() + content.bytes as usize);
                // SAFETY: the ring has no more messages than the outbox, which frees a slot only
                // once its message has left or the ring is gone.
                unsafe { ring.send(span, None) }.map(|()| ring.announce())
            });
            if !self.busy.contains(&peer) {
                self.busy.push(peer);
            }
        }
        // Relaxed: the count is the whole message.
        sections.tally(peer).posted.fetch_add((content.signal != 0).into(), Relaxed);
        *sent += 1;
        Ok(Some(*sent - 1))
    }

    /// A message for a rank that has gone is dropped, as that has no window left.
    fn has_left(&mut self, rank: &Rank, head: &Head, number: u64) -> Result<bool> {
        let peer = head.message().peer;
        let link = &mut self.receivers.get_mut(&peer).expect("it has been sent to").link;
        let is_taken = match link {
            Link::Open(ring) => ring.completed() > number,
            // Acquire: the peer has read the slot before it cleared the ticket.
            _ => rank.board.path(peer) == Path::Shared && head.ticket.load(Acquire) == 0,
        };
        match link {
            _ if is_taken => Ok(true),
            _ if rank.mailbox.has_gone(peer) => {
                *link = Link::None;
                Ok(true)
            }
            Link::Broken(cause, since) if since.elapsed() >= NEWS_TIME => Err(cause.clone()),
            _ => Ok(false),
        }
    }
}

impl Link {
    /// A failure breaks the link.
    fn with_ring<T>(
        &mut self,
        work: impl FnOnce(&mut Ring<dyn SendComm, ()>) -> Result<T>,
    ) -> Option<T> {
        let Self::Open(ring) = self else { return None };
        work(ring).map_err(|cause| *self = Self::Broken(cause, Instant::now())).ok()
    }
}
