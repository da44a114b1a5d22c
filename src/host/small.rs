//! The loop for small calls, whose time goes in bookkeeping: one block of simple steps, in one pass,
//! on a thread with nothing else to do. It sends what [`super::run`] would, so peers cannot tell.

use arrayvec::ArrayVec;
use oxccl_plan::{Buffer, Geometry, MAX_OPERANDS};

use super::copy::{STREAM_FROM_BYTES, Store, copy, fetch_start, finish, plainly};
use super::instruction::{Instruction, links_in};
use super::job::Job;
use super::link::is_long;
use super::links::{Links, Place};
use super::reducer::{Destination, Reducer, Source};
use super::watch::Watch;
use crate::base::error::Result;

/// A segment of the caller's input or output.
#[derive(Clone, Copy)]
struct Segment {
    is_input: bool,
    index: u32,
}

impl Segment {
    fn of(place: &Place) -> Option<Self> {
        match *place {
            Place::Local(chunk) if chunk.buffer != Buffer::Scratch => {
                Some(Self { is_input: chunk.buffer == Buffer::Input, index: chunk.index })
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
enum Term {
    Own(Segment),
    Message(u32),
}

enum Move {
    Send {
        from: Segment,
        sender: u32,
        is_sole: bool,
    },
    Keep {
        from: Segment,
        to: Segment,
    },
    Receive {
        receiver: u32,
        to: Segment,
    },
    /// Two terms commute.
    Combine {
        own: Segment,
        receiver: u32,
        to: Segment,
    },
    Reduce {
        terms: Box<[Term]>,
        to: Segment,
    },
}

pub struct SmallCall(Box<[Move]>);

impl SmallCall {
    /// The schedule has one block, and one chunk to a segment.
    pub fn of(block: &[Instruction]) -> Option<Self> {
        let mut moves = Vec::new();
        for step in block {
            let terms = step.sources.iter().map(|place| match *place {
                Place::Link(receiver) => Some(Term::Message(receiver)),
                _ => Segment::of(place).map(Term::Own),
            });
            let terms: Box<[_]> = terms.collect::<Option<_>>().filter(|_| step.count == 1)?;
            match (&*terms, &*step.destinations) {
                ([], _) => {}
                (&[Term::Own(from)], destinations) => {
                    let is_sole = links_in(destinations).count() == 1;
                    for place in destinations {
                        moves.push(match *place {
                            Place::Link(sender) => Move::Send { from, sender, is_sole },
                            _ => Move::Keep { from, to: Segment::of(place)? },
                        });
                    }
                }
                (&[Term::Message(receiver)], [to]) => {
                    moves.push(Move::Receive { receiver, to: Segment::of(to)? })
                }
                (
                    &[Term::Own(own), Term::Message(receiver)]
                    | &[Term::Message(receiver), Term::Own(own)],
                    [to],
                ) => moves.push(Move::Combine { own, receiver, to: Segment::of(to)? }),
                (_, [to]) => moves.push(Move::Reduce { terms, to: Segment::of(to)? }),
                _ => return None,
            }
        }
        Some(Self(moves.into()))
    }

    /// # Safety
    /// This is the code of the job, and the addresses are the job's in a call.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        job: &Job,
        reducer: &Reducer,
        [input, output]: [usize; 2],
        links: &mut Links,
        watch: &Watch,
    ) -> Result<()> {
        links.take_turn(job.fingerprint);
        let Geometry { chunk_bytes: bytes, segment_stride, .. } = job.geometry;
        let call = Pass { reducer, bytes, segment_stride, input, output, watch };
        // SAFETY: the contract is the caller's.
        unsafe {
            // The same code twice, so that each copy has tests for only its own kind of message.
            #[expect(clippy::if_same_then_else)]
            if is_long(call.bytes) { call.make(&self.0, links) } else { call.make(&self.0, links) }
        }
    }
}

#[derive(Clone, Copy)]
struct Pass<'a> {
    reducer: &'a Reducer,
    bytes: usize,
    segment_stride: usize,
    input: usize,
    output: usize,
    watch: &'a Watch,
}

impl Pass<'_> {
    /// # Safety
    /// As for [`SmallCall::run`].
    #[inline(always)]
    unsafe fn make(self, moves: &[Move], links: &mut Links) -> Result<()> {
        let Self { reducer, bytes, watch, .. } = self;
        for next in moves {
            // SAFETY: the caller vouches for the segments, a slot is ours once its link is ready,
            // and a schedule's operands never overlap in part.
            unsafe {
                match *next {
                    Move::Send { from, sender, is_sole } => {
                        if !links.sender_mut(sender).has_room() {
                            watch.until(links, |links| Ok(links.sender_mut(sender).has_room()))?;
                        }
                        let fingerprint = links.fingerprint;
                        let sender = links.claim(sender, bytes, is_sole);
                        let (slot, from) = (sender.slot(bytes), self.address(from));
                        if bytes < STREAM_FROM_BYTES {
                            slot.copy_from_nonoverlapping(from, bytes);
                        } else {
                            copy(sender.store(), slot, from, bytes);
                            finish(sender.store(), bytes);
                        }
                        sender.publish(bytes, fingerprint);
                    }
                    Move::Keep { from, to } => {
                        let (to, from) = (self.address(to), self.address(from));
                        if to != from {
                            plainly(to, from, bytes);
                        }
                    }
                    Move::Receive { receiver, to } => {
                        let to = self.address(to);
                        plainly(to, self.message(receiver, links)?, bytes);
                        self.release(receiver, links)?;
                    }
                    Move::Combine { own, receiver, to } => {
                        let (own, to) = (self.address(own), self.address(to));
                        let sources = [own, self.message(receiver, links)?].map(source);
                        reducer.reduce(&sources, &[destination(to)], bytes);
                        self.release(receiver, links)?;
                    }
                    Move::Reduce { ref terms, to } => self.reduce(terms, to, links)?,
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`SmallCall::run`].
    #[inline(never)]
    unsafe fn reduce(self, terms: &[Term], to: Segment, links: &mut Links) -> Result<()> {
        let mut sources = ArrayVec::<_, MAX_OPERANDS>::new();
        for term in terms {
            sources.push(source(match *term {
                Term::Own(own) => self.address(own),
                Term::Message(receiver) => self.message(receiver, links)?,
            }));
        }
        // SAFETY: the messages have arrived, and the caller vouches for the rest.
        unsafe { self.reducer.reduce(&sources, &[destination(self.address(to))], self.bytes) };
        terms.iter().try_for_each(|term| match *term {
            Term::Own(_) => Ok(()),
            Term::Message(receiver) => self.release(receiver, links),
        })
    }

    #[inline(always)]
    fn address(self, Segment { is_input, index }: Segment) -> *mut u8 {
        let buffer = if is_input { self.input } else { self.output };
        (buffer + index as usize * self.segment_stride) as *mut u8
    }

    /// Waits for the next message.
    #[inline(always)]
    fn message(self, receiver: u32, links: &mut Links) -> Result<*const u8> {
        let fingerprint = links.fingerprint;
        self.watch.until(links, |links| links.has_message(receiver, fingerprint))?;
        let message = links.message(receiver, self.bytes);
        if is_long(self.bytes) {
            fetch_start(message, self.bytes);
        }
        Ok(message)
    }

    /// The peer may have lent the message, whatever this rank does.
    #[inline(always)]
    fn release(self, receiver: u32, links: &mut Links) -> Result<()> {
        links.check_intact(receiver, self.bytes)?;
        links.release(receiver, self.bytes, false);
        Ok(())
    }
}

/// Nothing is scaled, so it does not matter which are the caller's input.
#[inline(always)]
fn source(start: *const u8) -> Source {
    Source { start, is_input: false, is_scratch: false }
}

#[inline(always)]
fn destination(start: *mut u8) -> Destination<'static> {
    Destination { start, store: Store::Cached, is_scratch: false }
}
