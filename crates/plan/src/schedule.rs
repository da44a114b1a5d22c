//! What one rank's executor runs for a call.

use std::collections::HashMap;
use std::sync::Arc;

use crate::builtin::Builtin;
use crate::catalog::{Entry, Verified};
use crate::lower::{Usage, revisit_results};
use crate::select::{Origin, Part};
use crate::{Buffer, Form, Program, Protocol, ReduceOp, Signature};

/// A part of a call, with the steps that one rank takes for it.
///
/// Every block repeats its steps once per pass, with no barrier between passes. A schedule never
/// writes [`Buffer::Input`](crate::Buffer::Input) and reads it only for the caller's own values, so
/// an operator that scales its inputs scales exactly the reads of that buffer.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub part: Part,
    /// It is empty for a form that needs no steps.
    pub program: Arc<Program>,
    /// Numbers the program and its protocol from zero, so that an executor compiles each once.
    pub id: usize,
    /// Whether it does the division of an integer average. A shot divides the sums that it forms. Steps
    /// do nothing else, and their input is the call's output as the schedule before has left it.
    pub divides: bool,
    /// Whether every addition rounds to the element type, as it does in steps with two sources. That
    /// binds the zero-copy job that stands for them, and the wider steps that lowering makes of them.
    pub adds_in_pairs: bool,
}

impl Schedule {
    pub fn chunks_per_segment(&self) -> u32 {
        self.part.shape().chunks_per_segment
    }

    /// Whether a thread block may go on from this to `next` of the same call while others still run
    /// this. A tail has bytes of its own, but it may share scratch, links or progress counters.
    pub fn may_overlap(&self, next: &Self) -> bool {
        let (ours, theirs) = (&self.program, &next.program);
        let users = |program: &Program| {
            let ends = (program.steps())
                .flat_map(|(id, step)| step.links().map(move |end| (end, id.block)));
            ends.collect::<HashMap<_, _>>()
        };
        let hands_over_a_link = || {
            let first = users(ours);
            users(theirs).iter().any(|(end, block)| first.get(end).is_some_and(|it| it != block))
        };
        next.part.offset > self.part.offset
            && ours.scratch_chunks.min(theirs.scratch_chunks) == 0
            && !(ours.has_waits() && theirs.has_waits())
            && !(self.part.protocol == next.part.protocol && hands_over_a_link())
    }

    /// Whether it reads or writes that buffer.
    pub fn touches(&self, buffer: Buffer) -> bool {
        !self.part.form.needs_steps() && buffer != Buffer::Scratch || self.program.touches(buffer)
    }

    pub fn uses_links(&self) -> bool {
        !self.part.form.needs_steps() || self.program.links().next().is_some()
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Variant {
    protocol: Protocol,
    usage: Usage,
    is_weighted: bool,
}

#[derive(PartialEq, Eq, Hash)]
enum Source {
    /// A plan is known by its digest.
    Plan([u8; 32], Variant),
    Builtin(Builtin, Variant),
    /// This divides the results of the program with that number.
    Division(usize),
    Nothing,
}

/// Makes one rank's schedules, and lowers each program only once.
#[derive(Default)]
pub struct Scheduler {
    programs: HashMap<Source, (usize, Arc<Program>)>,
}

impl Scheduler {
    /// The schedules run in order: each sees all that the one before it wrote.
    pub fn schedule(
        &mut self,
        call: &Signature,
        parts: impl IntoIterator<Item = Part>,
        rank: u32,
        usage: Usage,
    ) -> Vec<Schedule> {
        let (mut schedules, divides) =
            (Vec::new(), call.op == ReduceOp::Avg && call.data_type.is_integer());
        for part in parts {
            if !part.form.needs_steps() {
                let (id, program) = self.find_or_lower(Source::Nothing, Program::default);
                schedules.push(Schedule { part, program, id, divides, adds_in_pairs: false });
                continue;
            }
            let (is_weighted, adds_in_pairs) = (part.forms_means(call), adds_in_pairs(&part));
            let variant = Variant { protocol: part.protocol, usage, is_weighted };
            let (id, program) = match &part.origin {
                Origin::Plan(Entry { verified, .. }) => {
                    let lower =
                        if is_weighted { Verified::lower_weighted } else { Verified::lower };
                    let source = Source::Plan(verified.digest, variant);
                    self.find_or_lower(source, || lower(verified, rank, usage))
                }
                Origin::Builtin(builtin) => {
                    let lower = if is_weighted { Builtin::lower_weighted } else { Builtin::lower };
                    let source = Source::Builtin(builtin.clone(), variant);
                    self.find_or_lower(source, || lower(builtin, rank, usage))
                }
            };
            let division = divides.then(|| {
                let (id, program) =
                    self.find_or_lower(Source::Division(id), || revisit_results(&program));
                Schedule {
                    part: Part { form: Form::Steps, ..part.clone() },
                    program,
                    id,
                    divides: true,
                    adds_in_pairs,
                }
            });
            schedules.push(Schedule { part, program, id, divides: false, adds_in_pairs });
            schedules.extend(division);
        }
        schedules
    }

    fn find_or_lower(
        &mut self,
        source: Source,
        lower: impl FnOnce() -> Program,
    ) -> (usize, Arc<Program>) {
        let id = self.programs.len();
        self.programs.entry(source).or_insert_with(|| (id, lower().into())).clone()
    }
}

fn adds_in_pairs(part: &Part) -> bool {
    match (&part.origin, &part.form) {
        (Origin::Plan(entry), _) => entry.verified.adds_in_pairs,
        (Origin::Builtin(builtin), Form::ZeroCopy { .. }) => {
            builtin.verified().is_some_and(|verified| verified.adds_in_pairs)
        }
        // Lowering merges none of a built-in's additions.
        (Origin::Builtin(_), _) => false,
    }
}
