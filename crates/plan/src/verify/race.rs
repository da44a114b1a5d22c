//! Finds conflicting accesses that nothing orders.
//!
//! Going through a rank's steps in one possible order gives the pairs that every order must keep: a
//! write and each read of it, and each of those and the next write. A pair is kept if a path leads
//! from its first step to its second. One search serves all pairs that start in the same block, so
//! memory stays linear in the plan, where vector clocks would take steps times blocks.

use std::cmp::Reverse;

use super::graph::{Cause, Graph, Node};
use super::limits::Budget;
use super::memory::{Cell, Memory};
use super::{Fault, FaultKind};
use crate::Chunk;

/// Steps in two blocks of one rank, which touch `cell` in this order, at least one by writing.
#[derive(Clone, Copy)]
pub struct Conflict {
    pub earlier: Node,
    pub later: Node,
    cell: Cell,
}

/// Returns the conflicts that only a path through other ranks orders.
pub fn check(memory: &Memory, graph: &Graph, budget: &mut Budget) -> Result<Vec<Conflict>, Fault> {
    let mut ordered_by_messages = Vec::new();
    let mut search = Search { graph, budget, marks: vec![0; graph.node_count()], mark: 0 };
    for (rank, order) in (0..).zip(graph.orders_by_rank()) {
        let mut conflicts = conflicts(memory, graph, rank, &order);
        conflicts.sort_by_key(|conflict| Reverse(conflict.earlier));
        for from_block in conflicts.chunk_by(|a, b| graph.same_block(a.earlier, b.earlier)) {
            // Nearly all pairs are ordered within their rank, which is much less to search.
            let doubtful = search.unordered(from_block, |cause| cause == Cause::Wait)?;
            let races = search.unordered(&doubtful, |c| !matches!(c, Cause::Room { .. }))?;
            if let Some(&race) = races.iter().min_by_key(|race| graph.position(race.later)) {
                return Err(explain(memory, graph, race));
            }
            ordered_by_messages.extend(doubtful);
        }
    }
    Ok(ordered_by_messages)
}

fn conflicts(memory: &Memory, graph: &Graph, rank: u32, order: &[Node]) -> Vec<Conflict> {
    const NONE: u32 = u32::MAX;
    let cells = memory.cells_of(rank);
    // For each cell: its last writer, and the head of a list in `reads` of its readers since.
    let mut history = vec![(NONE, NONE); cells.len()];
    let mut reads: Vec<(Node, u32)> = Vec::new();
    let mut found: Vec<Conflict> = Vec::new();
    for &later in order {
        let site = graph.site(later);
        let step = site.step(memory.plan);
        let range = |first: Chunk| {
            let first = memory.cell(rank, site.pass, first);
            first..first + step.count
        };
        let mut follows = |earlier: Node, cell: Cell| {
            let repeated = found.last().is_some_and(|c| (c.earlier, c.later) == (earlier, later));
            if earlier != NONE && !graph.same_block(earlier, later) && !repeated {
                found.push(Conflict { earlier, later, cell });
            }
        };
        for cell in memory.read(rank, step).flat_map(range) {
            let (writer, readers) = &mut history[(cell - cells.start) as usize];
            follows(*writer, cell);
            reads.push((later, *readers));
            *readers = reads.len() as u32 - 1;
        }
        for cell in memory.written(rank, step).flat_map(range) {
            let entry = &mut history[(cell - cells.start) as usize];
            let (writer, mut readers) = std::mem::replace(entry, (later, NONE));
            follows(writer, cell);
            while let Some(&(reader, rest)) = reads.get(readers as usize) {
                follows(reader, cell);
                readers = rest;
            }
        }
    }
    found
}

struct Search<'a> {
    graph: &'a Graph,
    budget: &'a mut Budget,
    /// Equal to `mark` for the nodes that the current search has reached.
    marks: Vec<u32>,
    mark: u32,
}

impl Search<'_> {
    /// Those of `conflicts` that no path of `usable` edges orders.
    ///
    /// They all start in one block, latest first. A step reaches all that later steps of its block
    /// reach, so the search goes on from where it was and visits each node once.
    fn unordered(
        &mut self,
        conflicts: &[Conflict],
        usable: impl Fn(Cause) -> bool,
    ) -> Result<Vec<Conflict>, Fault> {
        let graph = self.graph;
        // Paths only lead forward in the order, so none to a conflict passes beyond the last.
        let horizon = conflicts.iter().map(|c| graph.position(c.later)).max().unwrap_or(0);
        self.mark += 1;
        let (mut pending, mut unordered) = (Vec::new(), Vec::new());
        for conflict in conflicts {
            pending.push(conflict.earlier);
            while let Some(node) = pending.pop() {
                let mark = &mut self.marks[node as usize];
                if *mark == self.mark || graph.position(node) > horizon {
                    continue;
                }
                *mark = self.mark;
                let edges = graph.edges_from(node);
                self.budget.spend(1 + edges.len())?;
                pending.extend(edges.iter().filter(|edge| usable(edge.cause)).map(|edge| edge.to));
                pending.extend(graph.next_in_block(node));
            }
            if self.marks[conflict.later as usize] != self.mark {
                unordered.push(*conflict);
            }
        }
        Ok(unordered)
    }
}

fn explain(memory: &Memory, graph: &Graph, Conflict { earlier, later, cell }: Conflict) -> Fault {
    let access = |node: Node| {
        let site = graph.site(node);
        let step = site.step(memory.plan);
        let writes = memory.written(site.rank, step).map(|first| ("writes", first));
        let reads = memory.read(site.rank, step).map(|first| ("reads", first));
        let touching = writes.chain(reads).find_map(|(verb, first)| {
            let offset = cell.checked_sub(memory.cell(site.rank, site.pass, first))?;
            let chunk = Chunk { index: first.index + offset, ..first };
            (offset < step.count).then(|| format!("{verb} {chunk}"))
        });
        touching.expect("both steps of a conflict touch its cell")
    };
    let cause = format!(
        "{} while {} {}, and nothing orders the two",
        access(later),
        graph.name(earlier),
        access(earlier)
    );
    graph.fault(FaultKind::Race, later, cause)
}
