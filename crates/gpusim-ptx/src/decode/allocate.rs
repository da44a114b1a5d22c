//! Packs thousands of virtual registers into the few that are live at once, by linear scan.
//!
//! Classes never share storage: divergent lanes are at different points of the code, and a lane's bytes
//! lie at different places in a narrow and a wide register.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::layout::BasicBlock;
use crate::code::{Class, Function, Operand};

#[derive(Clone)]
struct Usage {
    class: Class,
    first: usize,
    last: usize,
    /// Blocks that set the register for certain, and blocks that read it before that.
    defined_in: Vec<usize>,
    needed_in: Vec<usize>,
}

impl Usage {
    fn cover(&mut self, at: usize) {
        (self.first, self.last) = (self.first.min(at), self.last.max(at));
    }
}

fn usages(function: &Function, blocks: &[BasicBlock], count: usize) -> Vec<Usage> {
    let unused = Usage {
        class: Class::Narrow,
        first: usize::MAX,
        last: 0,
        defined_in: Vec::new(),
        needed_in: Vec::new(),
    };
    let mut usages = vec![unused; count];
    for (index, block) in blocks.iter().enumerate() {
        for at in block.range.clone() {
            let insn = &function.code[at];
            let (results, inputs) = insn.operands.split_at(insn.results.into());
            let reads = inputs.iter().chain([&insn.guard]).map(|operand| (operand, false));
            for (operand, writes) in reads.chain(results.iter().map(|operand| (operand, true))) {
                if operand.is_constant() {
                    continue;
                }
                let usage = &mut usages[operand.index()];
                usage.class = operand.class();
                usage.cover(at);
                if usage.defined_in.last() == Some(&index) {
                    continue;
                }
                if !writes {
                    usage.needed_in.push(index);
                } else if !insn.is_guarded() {
                    usage.defined_in.push(index);
                }
            }
        }
    }
    usages
}

/// Widens each register's interval over every block through which its value must survive.
fn extend_over_live_blocks(usages: &mut [Usage], blocks: &[BasicBlock]) {
    let mut live_in = vec![usize::MAX; blocks.len()];
    for (register, usage) in usages.iter_mut().enumerate() {
        while let Some(block) = usage.needed_in.pop() {
            if std::mem::replace(&mut live_in[block], register) == register {
                continue;
            }
            usage.cover(blocks[block].range.start);
            for &predecessor in &blocks[block].predecessors {
                usage.cover(blocks[predecessor].range.end - 1);
                if usage.defined_in.binary_search(&predecessor).is_err() {
                    usage.needed_in.push(predecessor);
                }
            }
        }
    }
}

pub(super) fn registers(function: &mut Function, blocks: &[BasicBlock], count: usize) {
    let mut usages = usages(function, blocks, count);
    extend_over_live_blocks(&mut usages, blocks);
    let mut by_start: Vec<_> =
        (0..count).filter(|&register| usages[register].first != usize::MAX).collect();
    by_start.sort_unstable_by_key(|&register| usages[register].first);

    function.predicates = Operand::FALSE.index() + 1;
    let mut assigned = vec![Operand::TRUE; count];
    let mut active = BinaryHeap::<Reverse<(usize, usize)>>::new();
    let mut free: [Vec<Operand>; 3] = Default::default();
    for register in by_start {
        let Usage { class, first, last, .. } = usages[register];
        while let Some(&Reverse((end, expired))) = active.peek()
            && end < first
        {
            active.pop();
            free[usages[expired].class as usize].push(assigned[expired]);
        }
        assigned[register] = free[class as usize].pop().unwrap_or_else(|| {
            let (used, size) = match class {
                Class::Narrow => (&mut function.rows, 1),
                Class::Wide => (&mut function.rows, 2),
                Class::Predicate => (&mut function.predicates, 1),
            };
            *used += size;
            Operand::register(class, *used - size)
        });
        active.push(Reverse((last, register)));
    }
    for insn in &mut function.code {
        for operand in insn
            .operands
            .iter_mut()
            .chain([&mut insn.guard])
            .filter(|operand| !operand.is_constant())
        {
            *operand = assigned[operand.index()];
        }
    }
}
