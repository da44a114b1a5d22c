//! Fits a rank's program to the buffers of its call.
//!
//! Ranks of one call may place their buffers differently from the plan and from each other, so
//! lowering changes only local operands and waits: what crosses a link stays as the plan has it.

mod aliasing;
mod fuse;
mod readings;
mod relocate;
mod sync;
mod tidy;
mod weights;

use crate::builtin::Builtin;
use crate::catalog::Verified;
use crate::{Buffer, Chunk, Collective, Operand, Placement, Program, Shape, Step, StepId};
pub use fuse::{FUSED_LINK_MESSAGES, fuse_links};
use relocate::Strategy;
pub use weights::Weight;
pub(crate) use weights::{Forms, Weighted};

/// One rank's part of a sound plan.
struct Source<'a> {
    shape: Shape,
    rank: u32,
    program: &'a Program,
    /// All steps are listed in an order in which they can run.
    order: &'a [StepId],
    written_for: Placement,
}

/// How a call uses its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Usage {
    pub placement: Placement,
    /// Whether reading the input changes the value, as for a pre-multiplied sum.
    pub scaled: bool,
}

impl Verified {
    /// The program of `rank`, keeping the promises of a [`Schedule`](crate::Schedule).
    pub fn lower(&self, rank: u32, usage: Usage) -> Program {
        self.lower_from(|_| &self.plan.programs, rank, usage)
    }

    /// Does as [`Self::lower`] for a float average, whose steps have weights.
    pub fn lower_weighted(&self, rank: u32, usage: Usage) -> Program {
        self.lower_from(|proof| &self.weighted().programs[proof], rank, usage)
    }

    /// Whether every result takes in all ranks, and so can be their mean.
    pub(crate) fn gives_means(&self) -> bool {
        self.plan.shape.collective != Collective::Custom || self.weighted().is_complete
    }

    fn weighted(&self) -> &Weighted {
        self.weighted.get_or_init(|| Weighted::new(self))
    }

    /// `programs` gives those for the proof with some index.
    fn lower_from<'a>(
        &self,
        programs: impl FnOnce(usize) -> &'a [Program],
        rank: u32,
        usage: Usage,
    ) -> Program {
        let may_mix = *self.may_mix.get_or_init(|| readings::send_alike(&self.plan, &self.proofs));
        let reading = if may_mix { usage.placement } else { Placement::OutOfPlace };
        let index = self.proofs.iter().position(|proof| proof.placement == reading).unwrap_or(0);
        let proof = &self.proofs[index];
        let (program, order) = (&programs(index)[rank as usize], &proof.orders[rank as usize]);
        let (shape, written_for) = (self.plan.shape, proof.placement);
        lower(&Source { shape, rank, program, order, written_for }, usage)
    }

    /// The most code that one call gives any rank, however its buffers are used, counting two words
    /// for a step, one for each block, operand and wait, and half for a weight. The first use lowers
    /// all ranks.
    pub fn code_words(&self, is_weighted: bool) -> usize {
        let Shape { collective, ranks, .. } = self.plan.shape;
        let may_scale = collective.reduces() && !is_weighted;
        let scalings: &[bool] = if may_scale { &[false, true] } else { &[false] };
        let words = |(rank, usage)| {
            if is_weighted {
                return code_words(&self.lower_weighted(rank, usage));
            }
            let program = self.lower(rank, usage);
            let division = collective.reduces().then(|| revisit_results(&program));
            code_words(&program) + division.as_ref().map_or(0, code_words)
        };
        let usages = [Placement::InPlace, Placement::OutOfPlace]
            .into_iter()
            .flat_map(|placement| scalings.iter().map(move |&scaled| Usage { placement, scaled }));
        let cases = usages.flat_map(|usage| (0..ranks).map(move |rank| (rank, usage)));
        *self.code_words[usize::from(is_weighted)]
            .get_or_init(|| cases.map(words).max().unwrap_or(0))
    }
}

fn code_words(program: &Program) -> usize {
    let words = |step: &Step| {
        let weights = step.weights.as_ref().map_or(0, |weights| weights.len().div_ceil(2));
        2 + step.sources.len() + step.destinations.len() + step.waits.len() + weights
    };
    program.blocks.len() + program.steps().map(|(_, step)| words(step)).sum::<usize>()
}

impl Builtin {
    /// The program of `rank`, keeping the promises of a [`Schedule`](crate::Schedule).
    pub fn lower(&self, rank: u32, usage: Usage) -> Program {
        self.lower_from(&self.program(rank), rank, usage)
    }

    /// Does as [`Self::lower`] for a float average, whose steps have weights.
    pub fn lower_weighted(&self, rank: u32, usage: Usage) -> Program {
        self.lower_from(&self.weighted_program(rank), rank, usage)
    }

    fn lower_from(&self, program: &Program, rank: u32, usage: Usage) -> Program {
        let order = &program.order();
        let (shape, written_for) = (self.shape(), Placement::OutOfPlace);
        let mut lowered = lower(&Source { shape, rank, program, order, written_for }, usage);
        self.widen_partials(&mut lowered);
        lowered
    }
}

fn lower(source: &Source<'_>, usage: Usage) -> Program {
    let mut program = [Strategy::Rename, Strategy::StageInput, Strategy::StageBoth]
        .into_iter()
        .find_map(|strategy| relocate::relocate(source, usage, strategy))
        .expect("a program fits any buffers once both are staged");
    tidy::merge_steps(&mut program);
    sync::order_scratch_reuse(&mut program);
    sync::drop_implied_waits(&mut program);
    program
}

/// Copies each output chunk that `lowered` writes from the input buffer to the output buffer. Run
/// with the call's output as both, it scales the results: the division of an integer average.
pub fn revisit_results(lowered: &Program) -> Program {
    let mut program = Program::default();
    let mut seen = std::collections::HashSet::new();
    for block in &lowered.blocks {
        let written = block.steps.iter().flat_map(Step::writes);
        let results = written.filter(|chunk| chunk.buffer == Buffer::Output && seen.insert(*chunk));
        let copies = results.map(|chunk| {
            let source = Chunk { buffer: Buffer::Input, ..chunk };
            Step::new([Operand::Local(source)], [Operand::Local(chunk)])
        });
        program.blocks.push(copies.collect());
    }
    program
}
