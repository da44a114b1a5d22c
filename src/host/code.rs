//! A schedule with its links opened and numbered.

use oxccl_plan::{Buffer, Chunk, Link, Operand, Schedule, Step, Wait};

use super::links::Links;
use crate::error::Result;

#[derive(Clone, Copy)]
pub enum Place {
    Local(Chunk),
    /// A number in [`Links::receivers`] or [`Links::senders`], as the side of the step says.
    Link(u32),
    /// Likewise, among the ends of [`Links::remote`].
    Remote(u32),
}

pub struct Instruction {
    pub sources: Box<[Place]>,
    pub destinations: Box<[Place]>,
    pub count: u32,
    pub waits: Box<[Wait]>,
    pub is_remote: bool,
}

pub struct Code {
    pub blocks: Vec<Vec<Instruction>>,
    pub chunks_per_segment: u32,
    pub scratch_chunks: usize,
    pub reads_input: bool,
    pub reads_output: bool,
    pub is_remote: bool,
}

impl Code {
    pub fn compile(schedule: &Schedule, links: &mut Links) -> Result<Self> {
        let program = &schedule.program;
        let mut compile_step = |step: &Step| {
            let sources = places(&step.sources, |link| links.receiver(link))?;
            let destinations = places(&step.destinations, |link| links.sender(link))?;
            let is_remote = remotes_in(&sources).chain(remotes_in(&destinations)).next().is_some();
            let (count, waits) = (step.count, step.waits[..].into());
            Ok(Instruction { sources, destinations, count, waits, is_remote })
        };
        let blocks =
            program.blocks.iter().map(|block| block.steps.iter().map(&mut compile_step).collect());
        let reads = |buffer| {
            program.steps().any(|(_, step)| step.reads().any(|chunk| chunk.buffer == buffer))
        };
        let blocks: Vec<Vec<_>> = blocks.collect::<Result<_>>()?;
        Ok(Self {
            is_remote: blocks.iter().flatten().any(|instruction| instruction.is_remote),
            blocks,
            chunks_per_segment: schedule.chunks_per_segment,
            scratch_chunks: program.scratch_chunks as usize,
            reads_input: reads(Buffer::Input),
            reads_output: reads(Buffer::Output),
        })
    }
}

fn places(
    operands: &[Operand],
    mut open: impl FnMut(Link) -> Result<Place>,
) -> Result<Box<[Place]>> {
    let place = |operand: &Operand| match *operand {
        Operand::Local(chunk) => Ok(Place::Local(chunk)),
        Operand::Link(link) => open(link),
    };
    operands.iter().map(place).collect()
}

#[inline]
pub fn links_in(places: &[Place]) -> impl Iterator<Item = u32> {
    places.iter().filter_map(|place| match *place {
        Place::Link(number) => Some(number),
        _ => None,
    })
}

pub fn remotes_in(places: &[Place]) -> impl Iterator<Item = u32> {
    places.iter().filter_map(|place| match *place {
        Place::Remote(number) => Some(number),
        _ => None,
    })
}
