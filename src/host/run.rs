//! Runs a launch as far as its links allow, without ever blocking.

use arrayvec::ArrayVec;
use oxccl_plan::{Buffer, Chunk, MAX_OPERANDS, Wait};

use super::Progress;
use super::code::{Code, Instruction, Place, links_in};
use super::copy::Store;
use super::fold::{Destination, Folder, Source};
use super::links::Links;
use crate::error::Result;
use crate::launch::Launch;

/// Results this large would only push the links out of the caches.
const UNCACHEABLE_RESULT_BYTES: usize = 4 << 20;

/// The next step of a block.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    pass: usize,
    step: u32,
}

/// A launch with what running it takes. Its progress is kept in a [`Cursor`] for each block.
pub struct Run<'a> {
    code: &'a Code,
    launch: &'a Launch,
    scratch: *mut u8,
    folder: Folder,
    passes: usize,
    output_store: Store<'static>,
}

impl<'a> Run<'a> {
    /// # Safety
    /// `code` is the launch's schedule. While the run lives, the launch's addresses and `scratch`
    /// are valid for every chunk that it names.
    #[inline]
    pub unsafe fn new(code: &'a Code, launch: &'a Launch, scratch: *mut u8) -> Self {
        // In place, the lines that a result overwrites have just been read into the cache.
        let streams = launch.geometry.segment_stride >= UNCACHEABLE_RESULT_BYTES
            && !code.reads_output
            && (launch.input != launch.output || !code.reads_input);
        Self {
            code,
            launch,
            scratch,
            // SAFETY: a scalar's address is one of the launch's.
            folder: unsafe { Folder::new(launch.arithmetic) },
            passes: launch.geometry.passes(),
            output_store: if streams { Store::Streaming } else { Store::Cached },
        }
    }

    /// Takes each block as far as it can go.
    #[inline]
    pub fn advance(&self, cursors: &mut [Cursor], links: &mut Links) -> Result<Progress> {
        let mut progress = Progress::FINISHED;
        for (number, block) in self.code.blocks.iter().enumerate() {
            let mut cursor = cursors[number];
            while cursor.pass < self.passes
                && let Some(instruction) = block.get(cursor.step as usize)
            {
                let is_met = |&Wait { on, previous_pass }: &Wait| {
                    let awaited = cursor.pass.checked_sub(previous_pass.into());
                    awaited.is_none_or(|pass| {
                        cursors[on.block as usize] > Cursor { pass, step: on.step }
                    })
                };
                if !(instruction.waits.iter().all(is_met)
                    && self.dispatch(instruction, cursor.pass, links)?)
                {
                    progress.finished = false;
                    break;
                }
                progress.moved = true;
                cursor.step += 1;
                if cursor.step as usize == block.len() {
                    cursor = Cursor { pass: cursor.pass + 1, step: 0 };
                }
            }
            cursors[number] = cursor;
        }
        Ok(progress)
    }

    /// [`Self::attempt`], compiled apart for the commonest steps so that their loops vanish.
    #[inline(always)]
    fn dispatch(&self, instruction: &Instruction, pass: usize, links: &mut Links) -> Result<bool> {
        let Instruction { sources, destinations, count, .. } = instruction;
        match (sources.len(), destinations.len(), count) {
            (0, ..) => Ok(true),
            (1, 1, 1) => self.attempt(&sources[..1], &destinations[..1], 1, pass, links),
            (1, 2, 1) => self.attempt(&sources[..1], &destinations[..2], 1, pass, links),
            (2, 1, 1) => self.attempt(&sources[..2], &destinations[..1], 1, pass, links),
            _ => self.attempt(sources, destinations, *count, pass, links),
        }
    }

    /// Runs a step if its links are ready, and says whether they were.
    #[inline(always)]
    fn attempt(
        &self,
        from: &[Place],
        to: &[Place],
        count: u32,
        pass: usize,
        links: &mut Links,
    ) -> Result<bool> {
        for receiver in links_in(from) {
            if !links.has_message(receiver, self.launch.fingerprint)? {
                return Ok(false);
            }
        }
        if !links_in(to).all(|sender| links.senders[sender as usize].has_room()) {
            return Ok(false);
        }
        let bytes = self.launch.geometry.pass_bytes(pass);
        let message_bytes = bytes * count as usize;
        for at in 0..count {
            let into_message = at as usize * bytes;
            let mut sources = ArrayVec::<_, MAX_OPERANDS>::new();
            for place in from {
                sources.push(match *place {
                    Place::Local(first) => Source {
                        start: self.address(first.plus(at), pass),
                        is_input: first.buffer == Buffer::Input,
                    },
                    Place::Link(receiver) => {
                        let message = links.receivers[receiver as usize].message(message_bytes);
                        Source { start: message.wrapping_add(into_message), is_input: false }
                    }
                });
            }
            let mut destinations = ArrayVec::<_, MAX_OPERANDS>::new();
            for place in to {
                destinations.push(match *place {
                    Place::Local(first) => Destination {
                        start: self.address(first.plus(at), pass),
                        store: match first.buffer {
                            Buffer::Output => self.output_store,
                            _ => Store::Cached,
                        },
                    },
                    Place::Link(sender) => {
                        let sender = &links.senders[sender as usize];
                        let start = sender.slot(message_bytes).wrapping_add(into_message);
                        Destination { start, store: sender.store() }
                    }
                });
            }
            // SAFETY: local chunks are valid by `new`, the slots are ours because the step is
            // ready, and a schedule's operands never overlap in part.
            unsafe { self.folder.fold(&sources, &destinations, bytes) };
        }
        for sender in links_in(to) {
            links.senders[sender as usize].publish(self.launch.fingerprint);
        }
        for receiver in links_in(from) {
            links.receivers[receiver as usize].release();
        }
        Ok(true)
    }

    #[inline(always)]
    fn address(&self, chunk: Chunk, pass: usize) -> *mut u8 {
        let buffer = match chunk.buffer {
            Buffer::Input => self.launch.input as *mut u8,
            Buffer::Output => self.launch.output as *mut u8,
            Buffer::Scratch => self.scratch,
        };
        buffer.wrapping_add(self.launch.geometry.offset(chunk, self.code.chunks_per_segment, pass))
    }
}
