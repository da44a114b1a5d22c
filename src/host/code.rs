//! A schedule with its links opened and numbered.

use std::collections::BTreeSet;

use oxccl_plan::lower::fuse_links;
use oxccl_plan::{Block, Buffer, Chunk, Program, Schedule, StepId};

use super::instruction::{Instruction, links_in};
use super::job::Job;
use super::lending::{Lending, SHORTEST_LOAN};
use super::links::{Links, Place};
use super::small::SmallCall;
use crate::base::arithmetic::Scale;
use crate::base::error::Result;

pub struct Code {
    pub blocks: Vec<Vec<Instruction>>,
    pub scratch_chunks: usize,
    /// The first chunk of the output that it writes, and the last of the input that it reads.
    result_and_input: Option<(Chunk, Chunk)>,
    reads_output: bool,
    pub is_remote: bool,
    /// Whether it receives more through shared memory than it sends, so that buffers go unused.
    pub mostly_receives: bool,
    /// From this size of a chunk on, its results do not fit the caches.
    pub uncacheable_chunk_bytes: usize,
    pub lending: Option<Lending>,
    pub small: Option<SmallCall>,
}

impl Code {
    pub fn compile(schedule: &Schedule, links: &mut Links) -> Result<Self> {
        let mut program = Program::clone(&schedule.program);
        fuse_links(&mut program, |link| links.region().local_rank_of(link.peer).is_some());
        let program = &program;
        let mut compile_block = |block: &Block| {
            let steps =
                block.steps.iter().map(|step| Ok(Instruction::compile(step, links)?.split()));
            steps.collect::<Result<Vec<_>>>()
        };
        let mut blocks =
            join(program.blocks.iter().map(&mut compile_block).collect::<Result<_>>()?);
        look_ahead(&mut blocks);
        let last_read = |buffer| {
            let read = program.steps().flat_map(|(_, step)| step.reads());
            read.filter(|chunk| chunk.buffer == buffer).max()
        };
        let messages = |side: fn(&Instruction) -> &[Place]| {
            blocks.iter().flatten().map(|step| links_in(side(step)).count()).sum::<usize>()
        };
        let written = program.steps().flat_map(|(_, step)| step.writes());
        let results: BTreeSet<_> = written.filter(|chunk| chunk.buffer == Buffer::Output).collect();
        let uncacheable_chunk_bytes = links.uncacheable_bytes / results.len().max(1);
        Ok(Self {
            uncacheable_chunk_bytes,
            result_and_input: results.first().copied().zip(last_read(Buffer::Input)),
            mostly_receives: messages(|step| &step.sources) > messages(|step| &step.destinations),
            small: match &blocks[..] {
                // Only the general loop takes weights.
                [block] if block.iter().any(|step| step.weights.is_some()) => None,
                [block] if schedule.chunks_per_segment() == 1 => SmallCall::of(block),
                _ => None,
            },
            is_remote: blocks.iter().flatten().any(|instruction| instruction.is_remote),
            lending: Lending::of(
                program,
                blocks.iter().flatten(),
                results,
                uncacheable_chunk_bytes,
            ),
            blocks,
            scratch_chunks: program.scratch_chunks as usize,
            reads_output: last_read(Buffer::Output).is_some(),
        })
    }

    /// Whether a job of this code can run as a [`SmallCall`].
    pub fn is_small(&self, job: &Job) -> bool {
        let bytes = job.geometry.chunk_bytes;
        self.small.is_some()
            && bytes <= job.geometry.slice_bytes
            && job.arithmetic.scale == Scale::None
            // Only the general loop dirties buffers and streams results.
            && (bytes < SHORTEST_LOAN || !self.mostly_receives && bytes < self.uncacheable_chunk_bytes)
    }

    /// Whether a job's results may be written past the caches.
    #[inline]
    pub fn may_stream(&self, job: &Job) -> bool {
        let offset = |chunk| job.offset(chunk, 0);
        // Then the lines that a result overwrites have just been read into the cache.
        let replaces_input = |(result, input)| {
            (job.input..=job.input + offset(input)).contains(&(job.output + offset(result)))
        };
        job.geometry.chunk_bytes >= self.uncacheable_chunk_bytes
            && !self.reads_output
            && !self.result_and_input.is_some_and(replaces_input)
            // Streamed pieces end with a cache line, which must not split an element.
            && job.output.is_multiple_of(job.arithmetic.data_type.bytes())
    }
}

/// Pairs the steps that turn messages into results with the input chunks that are sent.
fn look_ahead(blocks: &mut [Vec<Instruction>]) {
    let sent: Vec<_> = blocks.iter().flatten().filter_map(Instruction::sent_input).collect();
    let stores_message = |step: &&mut Instruction| {
        matches!(*step.destinations, [Place::Local(Chunk { buffer: Buffer::Output, .. })])
            && links_in(&step.sources).next().is_some()
    };
    for (step, chunk) in blocks.iter_mut().flatten().filter(stores_message).zip(sent) {
        step.ahead = Some(chunk);
    }
}

/// Lays each block's steps end to end. A wait for a step becomes one for its last instruction.
fn join(blocks: Vec<Vec<Vec<Instruction>>>) -> Vec<Vec<Instruction>> {
    let ends_of = |steps: &Vec<Vec<Instruction>>| {
        let ends = steps.iter().scan(0, |end, step| {
            *end += step.len() as u32;
            Some(*end)
        });
        ends.collect::<Vec<_>>()
    };
    let ends: Vec<_> = blocks.iter().map(ends_of).collect();
    let mut blocks: Vec<_> = blocks.iter().map(|steps| steps.concat()).collect();
    for wait in blocks.iter_mut().flatten().flat_map(|instruction| &mut instruction.waits) {
        let StepId { block, step } = wait.on;
        wait.on.step = ends[block as usize][step as usize] - 1;
    }
    blocks
}
