//! Moves a program's local operands so that it writes only real output chunks and scratch.
//!
//! A *cell* is a chunk of the input or output as the plan sees it; in an in-place plan, aliases are
//! one cell. A cell's *home* is where writes to it go.

use std::collections::HashMap;

use super::aliasing::Aliases;
use super::{Source, Usage};
use crate::{Block, Buffer, Chunk, Operand, Placement, Program, Step, StepId, Wait};

/// From cheapest to most general.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// No extra copy: a cell is read from the caller's input until it is first written.
    Rename,
    /// The input is copied to its cells' homes first.
    StageInput,
    /// As well, every home is in scratch, and results are copied out last.
    StageBoth,
}

/// `None` if the strategy would split an operand, or overwrite input that is still needed.
pub fn relocate(source: &Source<'_>, usage: Usage, strategy: Strategy) -> Option<Program> {
    let mut relocation = Relocation::new(source, usage, strategy);
    for &id in source.order {
        relocation.rewrite(id)?;
    }
    relocation.finish()
}

#[derive(Clone, Copy, Default)]
struct Cell {
    /// The block that copies the caller's value into the home.
    staged_by: Option<u32>,
    last_writer: Option<u32>,
}

/// Copies of single chunks, as source and destination, for each block.
type Copies = Vec<Vec<(Chunk, Chunk)>>;

struct Relocation<'a> {
    source: &'a Source<'a>,
    usage: Usage,
    strategy: Strategy,
    aliases: Aliases,
    first_input_cell: u32,
    first_output_cell: u32,
    first_spare_scratch: u32,
    cells: Vec<Cell>,
    program: Program,
}

impl<'a> Relocation<'a> {
    fn new(source: &'a Source<'a>, usage: Usage, strategy: Strategy) -> Self {
        let Source { shape, rank, .. } = *source;
        let widest = shape.widest_segments() * shape.chunks_per_segment;
        let (first_input_cell, first_output_cell) = match source.written_for {
            Placement::OutOfPlace => (0, widest),
            Placement::InPlace => {
                let (input, output) = shape.in_place_offsets(rank);
                (input * shape.chunks_per_segment, output * shape.chunks_per_segment)
            }
        };
        let mut program = source.program.clone();
        if program.blocks.is_empty() {
            program.blocks.push(Block::default());
        }
        Self {
            source,
            usage,
            strategy,
            aliases: Aliases::new(&shape, rank, usage.placement),
            first_input_cell,
            first_output_cell,
            first_spare_scratch: program.scratch_in_use(),
            cells: vec![Cell::default(); 2 * widest as usize],
            program,
        }
    }

    fn cell_of(&self, chunk: Chunk) -> Option<u32> {
        match chunk.buffer {
            Buffer::Input => Some(self.first_input_cell + chunk.index),
            Buffer::Output => Some(self.first_output_cell + chunk.index),
            Buffer::Scratch => None,
        }
    }

    /// The caller's input chunk whose value the cell starts with.
    fn origin(&self, cell: u32) -> Option<Chunk> {
        let (inputs, _) = self.source.shape.chunks(self.source.rank);
        let index = cell.checked_sub(self.first_input_cell).filter(|&index| index < inputs)?;
        Some(Chunk { buffer: Buffer::Input, index })
    }

    /// The caller's output chunk that must end with the cell's value.
    fn result(&self, cell: u32) -> Option<Chunk> {
        let (_, outputs) = self.source.shape.chunks(self.source.rank);
        let index = cell.checked_sub(self.first_output_cell).filter(|&index| index < outputs)?;
        Some(Chunk { buffer: Buffer::Output, index })
    }

    fn home(&self, cell: u32) -> Chunk {
        let index = self.first_spare_scratch + cell;
        let direct = self.result(cell).filter(|_| self.strategy != Strategy::StageBoth);
        direct.unwrap_or(Chunk { buffer: Buffer::Scratch, index })
    }

    /// The cell's origin, while nothing has overwritten its value.
    fn unwritten_origin(&self, cell: u32) -> Option<Chunk> {
        self.origin(cell).filter(|_| self.cells[cell as usize].last_writer.is_none())
    }

    fn rewrite(&mut self, id: StepId) -> Option<()> {
        let mut step = std::mem::take(self.program.step_mut(id));
        step.drop_self_copies(|from, to| {
            from == to || self.cell_of(from).is_some_and(|cell| Some(cell) == self.cell_of(to))
        });
        for operand in &mut step.sources {
            if let Some(first) = operand.as_local().and_then(|chunk| self.cell_of(chunk)) {
                *operand = Operand::Local(self.read(first..first + step.count, id.block)?);
            }
        }
        for operand in &mut step.destinations {
            if let Some(first) = operand.as_local().and_then(|chunk| self.cell_of(chunk)) {
                let cells = first..first + step.count;
                *operand = Operand::Local(contiguous(cells.clone().map(|cell| self.home(cell)))?);
                cells.for_each(|cell| self.cells[cell as usize].last_writer = Some(id.block));
            }
        }
        *self.program.step_mut(id) = step;
        Some(())
    }

    fn read(&mut self, cells: std::ops::Range<u32>, block: u32) -> Option<Chunk> {
        if self.strategy != Strategy::Rename {
            for cell in cells.clone() {
                if self.unwritten_origin(cell).is_some() {
                    self.cells[cell as usize].staged_by.get_or_insert(block);
                }
            }
            return contiguous(cells.map(|cell| self.home(cell)));
        }
        let current = |cell| self.unwritten_origin(cell).unwrap_or_else(|| self.home(cell));
        let through_home = |cell| {
            let (current, home) = (current(cell), self.home(cell));
            if self.is_needless_copy(current, home) { home } else { current }
        };
        contiguous(cells.clone().map(current)).or_else(|| contiguous(cells.map(through_home)))
    }

    fn is_needless_copy(&self, from: Chunk, to: Chunk) -> bool {
        !self.usage.scaled && self.aliases.output_of(from) == Some(to)
    }

    fn finish(mut self) -> Option<Program> {
        let (before, after) = self.copies()?;
        if self.strategy == Strategy::Rename
            && self.source.written_for == Placement::OutOfPlace
            && !self.aliases.reads_precede_writes(&self.program, self.source.order, self.usage)
        {
            return None;
        }
        let mut program = std::mem::take(&mut self.program);
        for (block, copies) in program.blocks.iter_mut().zip(after) {
            block.steps.extend(coalesce(&copies));
        }
        self.prepend_staging(&mut program, &before);
        for step in program.blocks.iter_mut().flat_map(|block| &mut block.steps) {
            step.drop_self_copies(|from, to| self.is_needless_copy(from, to));
        }
        program.scratch_chunks = program.scratch_in_use();
        Some(program)
    }

    /// What each block copies before its own steps, and after them.
    fn copies(&self) -> Option<(Copies, Copies)> {
        let blocks = self.program.blocks.len();
        let (mut before, mut after) = (vec![Vec::new(); blocks], vec![Vec::new(); blocks]);
        for (cell, &Cell { mut staged_by, last_writer }) in (0..).zip(&self.cells) {
            let (home, result) = (self.home(cell), self.result(cell));
            // An in-place plan leaves some results where they are, as an all-gather does its own.
            if let (Some(origin), Some(result)) = (self.unwritten_origin(cell), result) {
                let block = cell % blocks as u32;
                if self.strategy != Strategy::Rename {
                    staged_by.get_or_insert(block);
                } else if self.usage.scaled && self.aliases.output_of(origin).is_some() {
                    // Scaling it where it lies would race with the blocks that read it.
                    return None;
                } else {
                    after[block as usize].push((origin, result));
                }
            }
            if let (Some(block), Some(origin)) = (staged_by, self.origin(cell)) {
                before[block as usize].push((origin, home));
            }
            if let (Some(block), Some(result)) = (last_writer.or(staged_by), result)
                && home != result
            {
                after[block as usize].push((home, result));
            }
        }
        Some((before, after))
    }

    /// Starts each block with its staging copies. Whatever touches a copy's destination, or
    /// overwrites its source, waits for it; the copies wait for nothing, so no deadlock is added.
    fn prepend_staging(&self, program: &mut Program, copies: &Copies) {
        let prologues: Vec<_> = copies.iter().map(|copies| coalesce(copies)).collect();
        let mut guards: HashMap<Chunk, StepId> = HashMap::new();
        for (block, prologue) in (0..).zip(&prologues) {
            for (step, copy) in (0..).zip(prologue) {
                let overwritable = copy.reads().filter_map(|chunk| self.aliases.output_of(chunk));
                guards
                    .extend(copy.writes().chain(overwritable).map(|c| (c, StepId { block, step })));
            }
        }
        for (block, prologue) in program.blocks.iter_mut().zip(&prologues) {
            for step in &mut block.steps {
                for wait in &mut step.waits {
                    wait.on.step += prologues[wait.on.block as usize].len() as u32;
                }
                let touched = step.reads().chain(step.writes());
                let copies: Vec<_> = touched.filter_map(|chunk| guards.get(&chunk)).collect();
                step.waits.extend(copies.into_iter().map(|&copy| Wait::this_pass(copy)));
            }
            block.steps.splice(..0, prologue.iter().cloned());
        }
    }
}

/// The first of `chunks`, if they follow one another in one buffer.
fn contiguous(mut chunks: impl Iterator<Item = Chunk>) -> Option<Chunk> {
    let first = chunks.next()?;
    chunks.zip(1..).all(|(chunk, distance)| chunk == first.plus(distance)).then_some(first)
}

/// One step for each run of copies whose sources and destinations both follow on.
fn coalesce(copies: &[(Chunk, Chunk)]) -> Vec<Step> {
    let runs = copies.chunk_by(|a, b| (a.0.plus(1), a.1.plus(1)) == *b);
    runs.map(|run| Step {
        count: run.len() as u32,
        ..Step::new([Operand::Local(run[0].0)], [Operand::Local(run[0].1)])
    })
    .collect()
}
