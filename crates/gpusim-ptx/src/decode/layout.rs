//! Orders basic blocks so that every branch goes forward unless it closes a loop, and every loop is
//! contiguous. A warp that always runs its lowest address first then reconverges as early as it can.

use std::ops::Range;

use crate::code::{Edge, Function, Insn, Op};

pub(super) struct BasicBlock {
    pub range: Range<usize>,
    pub predecessors: Vec<usize>,
    /// The block that control falls into comes last.
    successors: Vec<usize>,
}

fn ends_block(insn: &Insn) -> bool {
    matches!(insn.op, Op::Branch(_) | Op::Switch | Op::Return | Op::Exit)
}

fn falls_through(insn: &Insn) -> bool {
    !ends_block(insn) || insn.is_guarded()
}

fn targets(function: &Function, insn: &Insn) -> Vec<usize> {
    match insn.op {
        Op::Branch(_) => vec![insn.immediate as usize],
        Op::Switch => function.jump_tables[insn.immediate as usize].clone(),
        _ => Vec::new(),
    }
}

fn basic_blocks(function: &Function) -> Vec<BasicBlock> {
    let code = &function.code;
    let mut starts = vec![0, code.len()];
    for (at, insn) in code.iter().enumerate().filter(|(_, insn)| ends_block(insn)) {
        starts.push(at + 1);
        starts.extend(targets(function, insn));
    }
    starts.sort_unstable();
    starts.dedup();
    let block = |range: Range<usize>| {
        let last = &code[range.end - 1];
        let successors =
            targets(function, last).into_iter().chain(falls_through(last).then_some(range.end));
        let successors =
            successors.map(|target| starts.partition_point(|&start| start < target)).collect();
        BasicBlock { range, predecessors: Vec::new(), successors }
    };
    let mut blocks: Vec<_> = starts.windows(2).map(|pair| block(pair[0]..pair[1])).collect();
    for index in 0..blocks.len() {
        for successor in blocks[index].successors.clone() {
            blocks[successor].predecessors.push(index);
        }
    }
    blocks
}

/// The reachable blocks, each before its successors except along back edges.
fn reverse_postorder(blocks: &[BasicBlock]) -> Vec<usize> {
    let mut seen = vec![false; blocks.len()];
    let mut order = Vec::with_capacity(blocks.len());
    let mut stack = vec![(0, blocks[0].successors.iter())];
    seen[0] = true;
    while let Some((block, successors)) = stack.last_mut() {
        match successors.find(|&&successor| !seen[successor]) {
            Some(&successor) => {
                seen[successor] = true;
                stack.push((successor, blocks[successor].successors.iter()));
            }
            None => {
                order.push(*block);
                stack.pop();
            }
        }
    }
    order.reverse();
    order
}

/// For each block: the ranks of the loop headers around it, outermost first, and the kind of edge that
/// closes the loop it heads.
fn loops(
    function: &Function,
    blocks: &[BasicBlock],
    rank: &[Option<usize>],
    order: &[usize],
) -> (Vec<Vec<usize>>, Vec<Edge>) {
    let latches = |header: usize| {
        blocks[header]
            .predecessors
            .iter()
            .copied()
            .filter(move |&latch| rank[latch] >= rank[header])
    };
    let mut nests = vec![Vec::new(); blocks.len()];
    let mut edges = vec![Edge::WorkLoop; blocks.len()];
    for (header_rank, &header) in order.iter().enumerate() {
        let mut pending: Vec<_> = latches(header).collect();
        let (mut synchronises, mut publishes, mut has_inner_loop) = (false, false, false);
        while let Some(block) = pending.pop() {
            if nests[block].last() == Some(&header_rank) || rank[block] < Some(header_rank) {
                continue;
            }
            nests[block].push(header_rank);
            for insn in &function.code[blocks[block].range.clone()] {
                synchronises |= matches!(insn.op, Op::Barrier(_));
                publishes |= insn.publishes;
            }
            if block != header {
                has_inner_loop |= latches(block).next().is_some();
                pending.extend(&blocks[block].predecessors);
            }
        }
        // An innermost loop may well store on a rare path, as when it gives up waiting.
        if !(synchronises || publishes && has_inner_loop) {
            edges[header] = Edge::WaitLoop;
        }
    }
    (nests, edges)
}

/// Reorders the function's code, drops what is unreachable, and returns its new basic blocks.
pub(super) fn arrange(function: &mut Function) -> Vec<BasicBlock> {
    let blocks = basic_blocks(function);
    let mut order = reverse_postorder(&blocks);
    let mut rank = vec![None; blocks.len()];
    for (position, &block) in order.iter().enumerate() {
        rank[block] = Some(position);
    }
    let (mut nests, loop_edges) = loops(function, &blocks, &rank, &order);
    for (nest, &rank) in nests.iter_mut().zip(&rank) {
        nest.extend(rank);
    }
    order.sort_by_key(|&block| &nests[block]);

    // Indexed by the old position of a block's first instruction.
    let mut moved = vec![(0, Edge::WorkLoop); function.code.len()];
    let mut code = Vec::with_capacity(function.code.len());
    for (position, &block) in order.iter().enumerate() {
        let range = blocks[block].range.clone();
        let next_start = order.get(position + 1).map(|&next| blocks[next].range.start);
        let last = function.code[range.end - 1];
        moved[range.start] = (code.len(), loop_edges[block]);
        code.extend_from_slice(&function.code[range.clone()]);
        if matches!(last.op, Op::Branch(_)) && next_start == Some(last.immediate as usize) {
            code.pop();
            if last.is_guarded() {
                code.push(Insn {
                    immediate: range.end as u64,
                    guard_negated: !last.guard_negated,
                    ..last
                });
            }
        } else if falls_through(&last) && next_start != Some(range.end) {
            code.push(Insn {
                immediate: range.end as u64,
                ..Insn::new(Op::Branch(Edge::Forward), &[], &[], last.line)
            });
        }
    }
    for (at, insn) in code.iter_mut().enumerate() {
        if let Op::Branch(edge) = &mut insn.op {
            let (target, loop_edge) = moved[insn.immediate as usize];
            *edge = if target <= at { loop_edge } else { Edge::Forward };
            insn.immediate = target as u64;
        }
    }
    for target in function.jump_tables.iter_mut().flatten() {
        *target = moved[*target].0;
    }
    function.code = code;
    basic_blocks(function)
}
