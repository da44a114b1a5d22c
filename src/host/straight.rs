//! A short cut for small calls, whose time goes in bookkeeping: one block of simple steps, in one
//! pass, on a thread with nothing else to do. It sends what [`super::run`] would, so peers cannot tell.

use arrayvec::ArrayVec;
use oxccl_plan::{Buffer, MAX_OPERANDS};

use super::code::{Instruction, Place};
use super::copy::{Store, copy, finish};
use super::fold::{Destination, Folder, Source};
use super::lending::SHORTEST_LOAN;
use super::links::Links;
use super::watch::Watch;
use crate::arithmetic::Scale;
use crate::error::Result;
use crate::launch::Launch;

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

    #[inline(always)]
    fn address(self, launch: &Launch) -> *mut u8 {
        let buffer = if self.is_input { launch.input } else { launch.output };
        (buffer + self.index as usize * launch.geometry.segment_stride) as *mut u8
    }
}

#[derive(Clone, Copy)]
enum Term {
    Own(Segment),
    Message(u32),
}

enum Move {
    Send { from: Segment, sender: u32 },
    Keep { from: Segment, to: Segment },
    Receive { receiver: u32, to: Segment },
    Combine { terms: [Term; 2], to: Segment },
    Reduce { terms: Box<[Term]>, to: Segment },
}

pub struct Straight(Box<[Move]>);

impl Straight {
    /// For a schedule with one block, and one chunk to a segment.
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
                    for place in destinations {
                        moves.push(match *place {
                            Place::Link(sender) => Move::Send { from, sender },
                            _ => Move::Keep { from, to: Segment::of(place)? },
                        });
                    }
                }
                (&[Term::Message(receiver)], [to]) => {
                    moves.push(Move::Receive { receiver, to: Segment::of(to)? })
                }
                (&[a, b], [to]) => {
                    moves.push(Move::Combine { terms: [a, b], to: Segment::of(to)? })
                }
                (_, [to]) => moves.push(Move::Reduce { terms, to: Segment::of(to)? }),
                _ => return None,
            }
        }
        Some(Self(moves.into()))
    }

    /// Longer messages are worth the general executor's choices of how to move them.
    #[inline]
    pub fn suits(launch: &Launch) -> bool {
        let geometry = &launch.geometry;
        geometry.chunk_bytes <= geometry.slice_bytes.min(SHORTEST_LOAN - 1)
            && launch.arithmetic.scale == Scale::None
    }

    /// # Safety
    /// It was made from the schedule of a launch that it suits, and whose addresses are valid.
    #[inline(always)]
    pub unsafe fn run(&self, launch: &Launch, links: &mut Links, watch: &Watch) -> Result<()> {
        links.take_turn(launch);
        let (bytes, fingerprint) = (launch.geometry.chunk_bytes, links.fingerprint);
        for next in &self.0 {
            // SAFETY: the caller vouches for the segments, a slot is ours once its link is ready,
            // and a schedule's operands never overlap in part.
            unsafe {
                match *next {
                    Move::Send { from, sender } => {
                        if !links.sender_mut(sender).has_room() {
                            watch.until(links, |links| Ok(links.sender_mut(sender).has_room()))?;
                        }
                        let sender = links.claim(sender, bytes, false);
                        copy(sender.store(), sender.slot(bytes), from.address(launch), bytes);
                        finish(bytes);
                        sender.publish(bytes, fingerprint);
                    }
                    Move::Keep { from, to } => {
                        copy(Store::Cached, to.address(launch), from.address(launch), bytes);
                    }
                    Move::Receive { receiver, to } => {
                        watch
                            .until(links, |links| links.has_message(receiver, links.fingerprint))?;
                        copy(
                            Store::Cached,
                            to.address(launch),
                            links.message(receiver, bytes),
                            bytes,
                        );
                        links.release(receiver, bytes, false);
                    }
                    Move::Combine { ref terms, to } => reduce(terms, to, launch, links, watch)?,
                    Move::Reduce { ref terms, to } => reduce(terms, to, launch, links, watch)?,
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for [`Straight::run`].
#[inline(always)]
unsafe fn reduce(
    terms: &[Term],
    to: Segment,
    launch: &Launch,
    links: &mut Links,
    watch: &Watch,
) -> Result<()> {
    let bytes = launch.geometry.chunk_bytes;
    // SAFETY: the launch has no scalar to read.
    let folder = unsafe { Folder::new(launch.arithmetic) };
    let mut sources = ArrayVec::<_, MAX_OPERANDS>::new();
    for term in terms {
        sources.push(match *term {
            Term::Own(own) => {
                Source { start: own.address(launch), is_input: own.is_input, is_scratch: false }
            }
            Term::Message(receiver) => {
                watch.until(links, |links| links.has_message(receiver, links.fingerprint))?;
                Source { start: links.message(receiver, bytes), is_input: false, is_scratch: false }
            }
        });
    }
    // SAFETY: the messages have arrived, and the caller vouches for the rest.
    unsafe {
        folder.fold(
            &sources,
            &[Destination { start: to.address(launch), store: Store::Cached, is_scratch: false }],
            bytes,
        )
    };
    for term in terms {
        if let Term::Message(receiver) = *term {
            links.release(receiver, bytes, false);
        }
    }
    Ok(())
}
