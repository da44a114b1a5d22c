//! Compares what the outputs of a custom plan hold with the result that it claims.

use super::Fault;
use super::graph::Graph;
use super::limits::Budget;
use super::memory::Memory;
use super::results::{Output, blame};
use super::values::{Term, Value, Values};
use crate::outcome::{Outcome, Run, Sum};
use crate::{Buffer, Chunk, Collective, Shape};

/// Terms of a claimed sum that a fault spells out.
const TERMS_SHOWN: usize = 6;

pub fn check_bounds(outcome: &Outcome, shape: Shape) -> Result<(), Fault> {
    if shape.collective != Collective::Custom {
        let cause = format!("the plan states a result, but that of {} is fixed", shape.collective);
        return Err(Fault::invalid(cause));
    }
    let Shape { ranks, chunks_per_segment: chunks, .. } = shape;
    for Sum { count, inputs, outputs } in &outcome.sums {
        for Run { ranks: run, index } in inputs.iter().chain(outputs) {
            if run.is_empty() || run.end > ranks || index.saturating_add(*count) > chunks {
                return Err(Fault::invalid(format!(
                    "the stated result names {count} chunks from {index} on, on {} ranks from {} \
                     on, but there are {ranks} ranks of {chunks} chunks",
                    run.len(),
                    run.start
                )));
            }
        }
    }
    Ok(())
}

pub fn check(
    outcome: &Outcome,
    memory: &Memory,
    graph: &Graph,
    values: &Values,
    budget: &mut Budget,
) -> Result<(), Fault> {
    let mut named = vec![false; memory.cell_count() as usize];
    for sum in &outcome.sums {
        let terms: usize = sum.inputs.iter().map(|run| run.ranks.len()).sum();
        for offset in 0..sum.count {
            budget.spend(4 * terms)?;
            let inputs = Run::chunks(&sum.inputs, offset)
                .map(|(rank, index)| memory.cell(rank, 0, Chunk { buffer: Buffer::Input, index }));
            let mut wanted: Vec<_> = inputs.collect();
            wanted.sort_unstable();
            let mut right = None;
            for (rank, index) in Run::chunks(&sum.outputs, offset) {
                let output = Output { rank, pass: 0, index };
                let cell = output.cell(memory);
                if std::mem::replace(&mut named[cell as usize], true) {
                    let cause = format!("the stated result names o[{index}] twice");
                    return Err(Fault::invalid(cause).on_rank(rank));
                }
                let value = values.of(cell);
                if right.replace(value) == Some(value) {
                    continue;
                }
                budget.spend(4 * terms)?;
                let held = values.terms(value).take(terms + 1).map(|term| term.cell);
                let mut held: Vec<_> = held.collect();
                held.sort_unstable();
                if held != wanted {
                    return Err(blame(
                        memory,
                        graph,
                        values,
                        output,
                        &describe(sum, offset, terms),
                    ));
                }
            }
        }
    }
    let changed = Output::all(memory.plan.shape, 0).find(|output| {
        let cell = output.cell(memory);
        !named[cell as usize] && values.of(cell) != Value::from(Term { cell, scaled: false })
    });
    changed
        .map_or(Ok(()), |output| Err(blame(memory, graph, values, output, "what it held before")))
}

fn describe(sum: &Sum, offset: u32, terms: usize) -> String {
    let shown = Run::chunks(&sum.inputs, offset).take(TERMS_SHOWN);
    let shown: Vec<_> = shown.map(|(rank, index)| format!("rank {rank}'s i[{index}]")).collect();
    match terms {
        ..=TERMS_SHOWN => shown.join(" + "),
        _ => format!("{} + ... ({terms} terms)", shown.join(" + ")),
    }
}
