//! The chunks that each rank sends to each other, as a matrix.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use oxccl_plan::Plan;

use super::overview::{Axis, LEFT};
use super::svg::{Canvas, LINE, MARGIN, SHADES, shade};

const SIDE: usize = 640;
const LARGEST_CELL: usize = 32;
/// A smaller cell has neither a number nor a hint.
const LABELLED_CELL: usize = 20;

pub fn draw(canvas: &mut Canvas, plan: &Plan) {
    let ranks = plan.programs.len();
    let mut loads = BTreeMap::<_, u64>::new();
    for (from, program) in plan.programs.iter().enumerate() {
        for (_, step) in program.steps().filter(|(_, step)| step.count > 0) {
            for link in step.outgoing().filter(|link| (link.peer as usize) < ranks) {
                *loads.entry((from, link.peer as usize)).or_default() += u64::from(step.count);
            }
        }
    }
    let Some((&(from, to), &most)) = loads.iter().min_by_key(|(_, load)| Reverse(**load)) else {
        return;
    };
    let axis = Axis::new(ranks, SIDE, LARGEST_CELL);
    canvas.bottom += LINE;
    canvas.heading("Link loads: chunks from the rank of a row to the rank of a column");
    let grouped = match axis.per_cell {
        1 => String::new(),
        ranks => format!(" A cell shows the busiest of {ranks} by {ranks} links."),
    };
    let note = format!(
        "Links in use: {}. The busiest, from rank {from} to rank {to}, carries {most}.{grouped}",
        loads.len()
    );
    canvas.text("", (MARGIN, canvas.bottom + 10), &note);

    let top = canvas.bottom + 2 * LINE;
    for rank in axis.ticks(LABELLED_CELL.max(8 * ranks.to_string().len())) {
        canvas.text("small middle", (LEFT + axis.middle(rank), top - 6), &rank.to_string());
        canvas.text("small end", (LEFT - 6, top + axis.middle(rank) + 4), &format!("rank {rank}"));
    }
    let mut cells = BTreeMap::<_, u64>::new();
    for (&(from, to), &load) in &loads {
        let cell = cells.entry((from / axis.per_cell, to / axis.per_cell)).or_default();
        *cell = load.max(*cell);
    }
    for (&(row, column), &load) in &cells {
        let (side, shade) = (axis.pixels, shade(load, most));
        let (x, y) = (LEFT + column * side, top + row * side);
        if side < LABELLED_CELL {
            canvas.tile(shade, (x, y), (side, side), "");
            continue;
        }
        canvas.tile(
            shade,
            (x + 1, y + 1),
            (side - 2, side - 2),
            &format!("rank {row} to rank {column}: {load}"),
        );
        let class = if shade + 2 >= SHADES.len() { "label light" } else { "label" };
        if load.to_string().len() * 7 <= side {
            canvas.text(class, (x + side / 2, y + side / 2 + 4), &load.to_string());
        }
    }
    canvas.rectangle("frame", (LEFT, top), (axis.extent(), axis.extent()), "");
    canvas.bottom = top + axis.extent();
}
