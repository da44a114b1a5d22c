//! Runs a job as far as its links allow, without ever blocking.

use std::ptr::slice_from_raw_parts;

use arrayvec::ArrayVec;
use oxccl_plan::lower::Weight;
use oxccl_plan::{Buffer, Chunk, MAX_OPERANDS, Wait};

use super::Progress;
use super::code::Code;
use super::copy::{Store, copy_and_dirty, dirty_lines, finish};
use super::instruction::{Instruction, links_in, remotes_in};
use super::job::Job;
use super::links::{Links, Place};
use super::loans::Lendable;
use super::reducer::{Destination, Reducer, Source};
use super::remote::Remote;
use crate::base::error::Result;

/// The next step of a block.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    pass: usize,
    step: u32,
}

/// A job with what running it takes. Its progress is kept in a [`Cursor`] for each block.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    code: &'a Code,
    job: &'a Job,
    scratch: *mut u8,
    reducer: Reducer,
    passes: usize,
    output_store: Store<'static>,
    /// The input, if it may be lent.
    lendable: Option<&'a Lendable>,
    /// These are the current step's, if it has any.
    weights: Option<&'a [Weight]>,
}

impl<'a> Run<'a> {
    /// # Safety
    /// The job is bound, `code` is its code, and `scratch` is valid for every chunk that it names.
    #[inline]
    pub unsafe fn new(
        code: &'a Code,
        job: &'a Job,
        scratch: *mut u8,
        lendable: Option<&'a Lendable>,
        links: &Links,
    ) -> Self {
        Self {
            code,
            job,
            scratch,
            reducer: Reducer::new(job.arithmetic, job.geometry.slice_bytes),
            passes: job.geometry.passes(),
            output_store: Store::streaming_if(links.result_stores.is_some_and(|it| it.streams)),
            lendable,
            weights: None,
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
                    if let (1, 2.., Some(stores)) =
                        (cursor.pass, self.passes, &mut links.result_stores)
                    {
                        stores.restart();
                    }
                    // A socket holds megabytes, which would leave the caches before they are read.
                    if self.code.is_remote && cursor.pass < self.passes {
                        progress.finished = false;
                        break;
                    }
                }
            }
            cursors[number] = cursor;
        }
        if let (true, Some(_), Some(lending)) =
            (progress.finished, self.lendable, &self.code.lending)
        {
            progress.finished = !lending.has_loans_out(links);
        }
        if let Some(stores) = links.result_stores.take_if(|_| progress.finished) {
            links.streaming.learn(stores);
        }
        Ok(progress)
    }

    /// [`Self::attempt`], compiled apart for the commonest steps so that their loops vanish.
    #[inline(always)]
    fn dispatch(&self, instruction: &Instruction, pass: usize, links: &mut Links) -> Result<bool> {
        let Instruction { sources, destinations, count, .. } = instruction;
        match (sources.len(), destinations.len(), count) {
            _ if instruction.weights.is_some() => self.attempt_weighted(instruction, pass, links),
            _ if instruction.is_remote => self.attempt_remote(instruction, pass, links),
            (0, ..) => Ok(true),
            (1, ..) if self.lendable.is_some() => self.attempt_lending(instruction, pass, links),
            _ if matches!(self.output_store, Store::Streaming { .. }) => {
                self.attempt_streaming(instruction, pass, links)
            }
            (1, 1, 1) => self.attempt(&sources[..1], &destinations[..1], 1, pass, links),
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
        let is_ready = self.is_ready(from, to, links)?;
        if is_ready {
            self.execute(from, to, count, pass, links)?;
        }
        Ok(is_ready)
    }

    /// Attempts a step of a float average that has several sources.
    #[inline(never)]
    fn attempt_weighted(&self, step: &Instruction, pass: usize, links: &mut Links) -> Result<bool> {
        let run = Run { weights: step.weights.as_deref(), ..*self };
        match step.is_remote {
            true => run.attempt_remote(step, pass, links),
            false => run.attempt(&step.sources, &step.destinations, step.count, pass, links),
        }
    }

    /// Attempts a step whose results do not fit the caches.
    #[inline(never)]
    fn attempt_streaming(
        &self,
        step: &Instruction,
        pass: usize,
        links: &mut Links,
    ) -> Result<bool> {
        let ahead = step.ahead.filter(|_| self.lendable.is_none() && pass + 1 < self.passes);
        let output_store =
            Store::Streaming { ahead: ahead.map(|chunk| self.address(chunk, pass + 1).addr()) };
        Self { output_store, ..*self }.attempt(
            &step.sources,
            &step.destinations,
            step.count,
            pass,
            links,
        )
    }

    /// Attempts a step, and lends a chunk of the input to those peers that can reach it.
    #[inline(never)]
    fn attempt_lending(&self, step: &Instruction, pass: usize, links: &mut Links) -> Result<bool> {
        let Instruction { sources: from, destinations: to, count, .. } = step;
        if !self.is_ready(from, to, links)? {
            return Ok(false);
        }
        let mut copied: ArrayVec<_, MAX_OPERANDS> = to.iter().copied().collect();
        if let (Some(chunk), Some(input)) = (step.sent_input(), self.lendable) {
            let (start, bytes) = (self.address(chunk, pass), self.job.geometry.pass_bytes(pass));
            let fingerprint = links.fingerprint;
            copied.retain(|place| match *place {
                Place::Link(sender) => {
                    !links.sender_mut(sender).lend(input, start.addr(), bytes, fingerprint)
                }
                _ => true,
            });
        }
        self.execute(from, &copied, *count, pass, links).map(|()| true)
    }

    /// Attempts a step with network links. A net copies anyway, so where a message is also in
    /// the rank's own memory it goes straight to or from there.
    #[inline(never)]
    fn attempt_remote(&self, step: &Instruction, pass: usize, links: &mut Links) -> Result<bool> {
        let Instruction { sources: from, destinations: to, count, .. } = step;
        let fingerprint = links.fingerprint;
        let bytes = self.job.geometry.pass_bytes(pass) * *count as usize;
        // The slices of several chunks do not lie together.
        let whole = |place: &Place| match *place {
            Place::Local(chunk) if *count == 1 => Some(self.address(chunk, pass)),
            _ => None,
        };
        let result = to.iter().find_map(whole);
        let remote = links.remote_mut();
        for receiver in remotes_in(from) {
            let landing = result.filter(|_| from.len() == 1);
            // SAFETY: the landing is this step's own destination, and its waits are met.
            if !unsafe { remote.has_message(receiver, fingerprint, bytes, landing)? } {
                return Ok(false);
            }
        }
        if !(remotes_in(to).all(|sender| remote.has_room(sender))
            && self.is_ready(from, to, links)?)
        {
            return Ok(false);
        }

        let unchanged = match from[..] {
            [Place::Remote(receiver)] => Some(links.remote().message(receiver)),
            [Place::Local(Chunk { buffer: Buffer::Input, .. })] if self.reducer.scales() => None,
            [source] => whole(&source).map(<*mut u8>::cast_const),
            _ => None,
        };
        let send = |remote: &mut Remote, body: Option<*const u8>| {
            remotes_in(to).try_for_each(|sender| {
                let body = slice_from_raw_parts(body.unwrap_or(remote.slot(sender)), bytes);
                // SAFETY: there is room, and the body is the slot or an operand of this step.
                unsafe { remote.send(sender, fingerprint, body) }
            })
        };
        let needs_slots = unchanged.is_none() && result.is_none();
        let written = to.iter().filter(|place| needs_slots || !matches!(place, Place::Remote(_)));
        let written: ArrayVec<_, MAX_OPERANDS> = written.copied().collect();
        if unchanged.is_some() || remotes_in(to).next().is_none() {
            send(links.remote_mut(), unchanged)?;
            self.execute(from, &written, *count, pass, links)?;
        } else {
            Self { output_store: Store::Cached, ..*self }
                .execute(from, &written, *count, pass, links)?;
            send(links.remote_mut(), result.map(<*mut u8>::cast_const))?;
        }
        remotes_in(from).try_for_each(|receiver| links.remote_mut().release(receiver))?;
        Ok(true)
    }

    /// Whether the links in shared memory are ready.
    #[inline(always)]
    fn is_ready(&self, from: &[Place], to: &[Place], links: &mut Links) -> Result<bool> {
        for receiver in links_in(from) {
            if !links.has_message(receiver, links.fingerprint)? {
                return Ok(false);
            }
        }
        Ok(links_in(to).all(|sender| links.sender_mut(sender).has_room()))
    }

    /// Does a ready step's arithmetic, and hands over its slots in shared memory.
    #[inline(always)]
    fn execute(
        &self,
        from: &[Place],
        to: &[Place],
        count: u32,
        pass: usize,
        links: &mut Links,
    ) -> Result<()> {
        let bytes = self.job.geometry.pass_bytes(pass);
        let message_bytes = bytes * count as usize;
        let is_sole = links_in(to).count() == 1;
        links_in(to).for_each(|sender| _ = links.claim(sender, message_bytes, is_sole));
        for at in 0..count {
            let into_message = at as usize * bytes;
            let mut sources = ArrayVec::<_, MAX_OPERANDS>::new();
            for place in from {
                sources.push(match *place {
                    Place::Local(first) => Source {
                        start: self.address(first.plus(at), pass),
                        is_input: first.buffer == Buffer::Input,
                        is_scratch: first.buffer == Buffer::Scratch,
                    },
                    Place::Link(receiver) => {
                        let message = links.message(receiver, message_bytes);
                        Source {
                            start: message.wrapping_add(into_message),
                            is_input: false,
                            is_scratch: false,
                        }
                    }
                    Place::Remote(receiver) => {
                        let message = links.remote().message(receiver);
                        Source {
                            start: message.wrapping_add(into_message),
                            is_input: false,
                            is_scratch: false,
                        }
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
                        is_scratch: first.buffer == Buffer::Scratch,
                    },
                    Place::Link(sender) => {
                        let sender = links.sender(sender);
                        let start = sender.slot(message_bytes).wrapping_add(into_message);
                        Destination { start, store: sender.store(), is_scratch: false }
                    }
                    Place::Remote(sender) => Destination {
                        start: links.remote().slot(sender).wrapping_add(into_message),
                        store: Store::Cached,
                        is_scratch: false,
                    },
                });
            }
            // SAFETY: local chunks are valid by `new`, the slots are ours because the step is
            // ready, and a schedule's operands never overlap in part.
            unsafe {
                match (self.weights, self.code.mostly_receives) {
                    (Some(rows), _) => {
                        let row = rows.chunks(from.len() + 1).nth(at as usize).unwrap_or(rows);
                        self.reducer.average(row, &sources, &destinations, bytes);
                    }
                    (None, true) => self.reduce_and_dirty(
                        from,
                        &sources,
                        &destinations,
                        [bytes, message_bytes],
                        links,
                    ),
                    (None, false) => self.reducer.reduce(&sources, &destinations, bytes),
                }
            }
        }
        links_in(from).try_for_each(|receiver| links.check_intact(receiver, message_bytes))?;
        for sender in links_in(to) {
            let fingerprint = links.fingerprint;
            links.sender_mut(sender).publish(message_bytes, fingerprint);
        }
        for receiver in links_in(from) {
            let is_dirty = self.code.mostly_receives
                && self.weights.is_none()
                && links.is_worth_dirtying(receiver, message_bytes);
            links.release(receiver, message_bytes, is_dirty);
        }
        Ok(())
    }

    /// Reduces one chunk's `bytes`, and dirties those that were in buffers of messages.
    ///
    /// # Safety
    /// As for [`Reducer::reduce`], where the sources lie in the places `from`.
    #[inline(never)]
    unsafe fn reduce_and_dirty(
        &self,
        from: &[Place],
        sources: &[Source],
        destinations: &[Destination],
        [bytes, message_bytes]: [usize; 2],
        links: &Links,
    ) {
        let mut buffers = from.iter().zip(sources).filter_map(|(place, source)| {
            let Place::Link(receiver) = *place else { return None };
            links.is_worth_dirtying(receiver, message_bytes).then_some(source.start.cast_mut())
        });
        // SAFETY: a buffer is ours until it is released, and the caller vouches for the rest.
        unsafe {
            if let ([_], [to]) = (sources, destinations)
                && let Some(buffer) = buffers.next()
            {
                copy_and_dirty(to.store, to.start, buffer, bytes);
                return finish(to.store, bytes);
            }
            self.reducer.reduce(sources, destinations, bytes);
            buffers.for_each(|buffer| dirty_lines(buffer, bytes));
        }
    }

    #[inline(always)]
    fn address(&self, chunk: Chunk, pass: usize) -> *mut u8 {
        let buffer = match chunk.buffer {
            Buffer::Input => self.job.input as *mut u8,
            Buffer::Output => self.job.output as *mut u8,
            Buffer::Scratch => self.scratch,
        };
        buffer.wrapping_add(self.job.offset(chunk, pass))
    }
}
