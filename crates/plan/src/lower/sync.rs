//! Adds the waits that passes need, and drops those that cost a poll and order nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{Buffer, Chunk, Program, StepId, Wait};

/// Makes the first write to each scratch chunk wait until other blocks have finished with it in the
/// pass before; the later ones follow the first. A plan may read the chunk even earlier, if it drops
/// the value, and such a read waits for that pass's last write. Running one pass after another still
/// satisfies all waits, so no deadlock is added.
pub fn order_scratch_reuse(program: &mut Program) {
    let in_scratch =
        |chunk: Chunk| (chunk.buffer == Buffer::Scratch).then_some(chunk.index as usize);
    let order = program.order();
    // By scratch chunk, until its first write: for each block that touches it, its last step that
    // does; and the last step that writes it.
    let mut last_uses = vec![(BTreeMap::new(), None); program.scratch_chunks as usize];
    for &id in &order {
        let step = program.step(id);
        for index in step.reads().chain(step.writes()).filter_map(in_scratch) {
            last_uses[index].0.insert(id.block, id.step);
        }
        step.writes().filter_map(in_scratch).for_each(|index| last_uses[index].1 = Some(id));
    }
    for id in order {
        let step = program.step_mut(id);
        let mut awaited: Vec<_> = (step.writes().filter_map(in_scratch))
            .flat_map(|index| std::mem::take(&mut last_uses[index]).0)
            .map(|(block, step)| StepId { block, step })
            .collect();
        awaited.extend(step.reads().filter_map(in_scratch).filter_map(|index| last_uses[index].1));
        step.waits.extend(awaited.into_iter().map(|on| Wait { on, previous_pass: true }));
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
