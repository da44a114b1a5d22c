//! Verified plans, with the calls that each is meant for.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use crate::lower::Weighted;
use crate::outcome::Outcome;
use crate::topology::HostLayout;
use crate::verify::{Fault, ImpliedWait, Remark, Summation, verify_outcome};
use crate::{
    Dataflow, Footprint, Operand, Owners, Placement, Plan, Protocol, Shape, Step, StepId, Wait,
};

/// The verifier's record that it passed a plan for one placement.
#[derive(Clone, Debug)]
pub struct Proof {
    pub placement: Placement,
    /// Each rank's steps are listed in an order in which they can run.
    pub orders: Vec<Vec<StepId>>,
}

/// A plan that is safe to run. Waits alone order the conflicting accesses of a rank's blocks.
#[derive(Debug)]
pub struct Verified {
    pub plan: Plan,
    /// There is one for each placement that the plan was written for, and so at least one.
    pub proofs: Vec<Proof>,
    pub footprint: Footprint,
    /// Equal plans have equal digests in every process.
    pub digest: [u8; 32],
    /// It is false for a custom plan that states no result to compare.
    pub checked: bool,
    /// The result that a custom plan states, and has been proved to give.
    pub outcome: Option<Outcome>,
    pub remarks: Vec<Remark>,
    pub summation: Summation,
    /// Whether no step has more than two sources, as in any plan file.
    pub(crate) adds_in_pairs: bool,
    /// A plan that has none runs only as steps.
    pub dataflow: Option<Dataflow>,
    /// These are for other calls, and for a float average.
    pub(crate) code_words: [OnceLock<usize>; 2],
    pub(crate) weighted: OnceLock<Weighted>,
    /// Whether ranks may be lowered from different proofs.
    pub(crate) may_mix: OnceLock<bool>,
    pub(crate) coarsened: OnceLock<Option<Arc<Self>>>,
}

impl Verified {
    /// Proves a plan for each of `placements`, or gives the fault of the earliest kind.
    pub fn new(plan: Plan, placements: &[Placement]) -> Result<Self, Fault> {
        Self::with_outcome(plan, placements, None)
    }

    /// Does as [`Self::new`], and holds a custom plan to `outcome`.
    pub fn with_outcome(
        plan: Plan,
        placements: &[Placement],
        outcome: Option<Outcome>,
    ) -> Result<Self, Fault> {
        Self::prove(plan, placements, outcome, false)
    }

    /// Only a built-in may have steps that no executor interprets, as selection knows where it runs.
    pub(crate) fn prove(
        mut plan: Plan,
        placements: &[Placement],
        outcome: Option<Outcome>,
        is_builtin: bool,
    ) -> Result<Self, Fault> {
        assert!(!placements.is_empty(), "a plan is written for some placement");
        let (mut reports, mut faults) = (Vec::new(), Vec::new());
        for &placement in placements {
            match verify_outcome(&plan, placement, outcome.as_ref()) {
                Ok(report) => reports.push(report),
                Err(fault) => faults.push((fault, placement)),
            }
        }
        if let Some((mut fault, placement)) = faults.into_iter().min_by_key(|(f, _)| f.kind) {
            if !reports.is_empty() {
                fault.cause += match placement {
                    Placement::InPlace => " (only in place)",
                    Placement::OutOfPlace => " (only out of place)",
                };
            }
            return Err(fault);
        }
        // Selection, lowering and the XML writer take only this type, so this one check guards them.
        if reports[0].uses_windows && !(is_builtin && reports[0].dataflow.is_some()) {
            return Err(Fault::invalid(
                "the plan is sound, but no executor interprets steps that use a peer's window or multicast",
            ));
        }
        let mut remarks: Vec<_> = reports.iter().flat_map(|r| &r.remarks).copied().collect();
        remarks.sort_unstable();
        remarks.dedup();
        add_waits(&mut plan, reports.iter().flat_map(|r| &r.implied_waits).copied().collect());
        Ok(Self {
            footprint: Footprint::of(&plan),
            digest: digest(&plan),
            checked: reports.iter().all(|report| report.checked),
            summation: reports.iter().map(|r| r.summation).fold(Summation::None, Ord::max),
            adds_in_pairs: plan.reduces_only_by(2),
            // A call's ranks may mix the placements, so the proofs must agree.
            dataflow: (reports[0].dataflow.clone())
                .filter(|first| reports.iter().all(|r| r.dataflow.as_ref() == Some(first))),
            proofs: reports.into_iter().map(|report| report.proof).collect(),
            outcome,
            remarks,
            code_words: Default::default(),
            weighted: OnceLock::new(),
            may_mix: OnceLock::new(),
            coarsened: OnceLock::new(),
            plan,
        })
    }
}

/// A plan on offer to selection.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The base name of its file.
    pub name: String,
    pub verified: Arc<Verified>,
    pub protocol: Protocol,
    /// It serves calls whose largest buffer has one of these sizes.
    pub bytes: RangeInclusive<u64>,
    /// The only machine type that it serves, if it names one.
    pub machine: Option<String>,
    /// The only hosts that it serves, if it says what it was made for.
    pub layout: Option<Arc<HostLayout>>,
}

impl Entry {
    /// Whether both put the same messages on the same links.
    pub fn runs_as(&self, other: &Self) -> bool {
        (self.verified.digest, self.protocol) == (other.verified.digest, other.protocol)
    }
}

/// Under LL and LL128 a peer can see a message before the sending step has finished with its local
/// chunks. The plan already implies these waits, so they cannot add a deadlock.
fn add_waits(plan: &mut Plan, mut waits: Vec<ImpliedWait>) {
    // Of a step's waits for one block, the furthest covers the others.
    waits.sort_unstable_by(|a, b| b.cmp(a));
    waits.dedup_by_key(|wait| (wait.rank, wait.step, wait.on.block));
    for ImpliedWait { rank, step, on } in waits {
        plan.programs[rank as usize].step_mut(step).waits.push(Wait::this_pass(on));
    }
}

/// Hashes an encoding in which every list has its length, so that no two plans share one.
fn digest(plan: &Plan) -> [u8; 32] {
    let Shape { collective, ranks, chunks_per_segment, root } = plan.shape;
    let mut hasher = blake3::Hasher::new();
    let mut words = vec![collective as u32, ranks, chunks_per_segment, root];
    for program in &plan.programs {
        words.extend([program.scratch_chunks, program.blocks.len() as u32]);
        for block in &program.blocks {
            words.push(block.steps.len() as u32);
            block.steps.iter().for_each(|step| encode(step, &mut words));
        }
        hasher.update(&words.drain(..).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    }
    hasher.finalize().into()
}

fn encode(step: &Step, words: &mut Vec<u32>) {
    let Step { sources, destinations, count, waits, weights: _ } = step;
    words.extend([*count, sources.len() as u32, destinations.len() as u32, waits.len() as u32]);
    words.extend(sources.iter().chain(destinations).flat_map(|operand| match *operand {
        Operand::Local(chunk) => [0, chunk.buffer as u32, chunk.index],
        Operand::Link(link) => [1, link.peer, link.channel],
        Operand::Window(Owners::All, chunk) => [2, chunk.buffer as u32, chunk.index],
        Operand::Window(Owners::Peer(_), _) => {
            unreachable!("a verified plan uses no peer's window")
        }
    }));
    words.extend(waits.iter().flat_map(|w| [w.on.block, w.on.step, w.previous_pass.into()]));
}
