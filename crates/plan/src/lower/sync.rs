//! Adds the waits that passes need, and drops those that cost a poll and order nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{Buffer, Program, StepId, Wait};

/// Makes the first write to each scratch chunk wait until other blocks have finished with it in the
/// pass before; the later ones follow the first. Running one pass after another still satisfies all
/// waits, so no deadlock is added.
pub fn order_scratch_reuse(program: &mut Program) {
    // By scratch chunk: for each block that touches it, its last step that does.
    let mut last_uses = vec![BTreeMap::new(); program.scratch_chunks as usize];
    for (id, step) in program.steps() {
        for chunk in step.reads().chain(step.writes()).filter(|c| c.buffer == Buffer::Scratch) {
            last_uses[chunk.index as usize].insert(id.block, id.step);
        }
    }
    for id in program.order() {
        let step = program.step_mut(id);
        let written = step.writes().filter(|chunk| chunk.buffer == Buffer::Scratch);
        let waits: Vec<_> = written
            .flat_map(|chunk| std::mem::take(&mut last_uses[chunk.index as usize]))
            .map(|(block, step)| Wait { on: StepId { block, step }, previous_pass: true })
            .collect();
        step.waits.extend(waits);
    }
}

/// Keeps a wait only if it reaches further into another block than this block has waited before.
pub fn drop_implied_waits(program: &mut Program) {
    let reach = |wait: &Wait| Some((!wait.previous_pass, wait.on.step));
    for (own, block) in (0..).zip(&mut program.blocks) {
        let mut reached = BTreeMap::new();
        for step in &mut block.steps {
            step.waits.sort_by_key(|wait| (wait.on.block, Reverse(reach(wait))));
            step.waits.retain(|wait| {
                let reached = reached.entry(wait.on.block).or_default();
                let is_news = wait.on.block != own && reach(wait) > *reached;
                *reached = reach(wait).max(*reached);
                is_news
            });
        }
    }
}
