//! Finds the route of a sound plan's data, and the order of its sums, in the values that it sends.

use rustc_hash::FxHashMap;

use super::memory::Memory;
use super::results::Output;
use super::values::{Sent, Values};
use crate::{
    Buffer, Chunk, Collective, Dataflow, Operand, Order, Owners, Plan, Program, Route, Step,
};

/// The results of the plan have been checked.
pub fn find(memory: &Memory, values: &Values, ranks_differ: bool) -> Option<Dataflow> {
    let shape = memory.plan.shape;
    if memory.uses_windows {
        let route = (!ranks_differ && is_switched(memory.plan)).then_some(Route::Switch)?;
        return Some(Dataflow { route, orders: None, shot_orders: None });
    }
    let sent =
        values.sent().filter(|sent| sent.iter().all(|it| it.chunk.buffer == Buffer::Input))?;
    let later: Vec<_> = sent.iter().filter(|it| (it.terms, it.origin) != (1, it.from)).collect();
    let owners = (shape.collective == Collective::AllReduce && !ranks_differ)
        .then(|| owners(&later, shape.ranks, shape.chunks_per_segment))
        .flatten();
    let route = match owners {
        _ if later.is_empty() => Route::OneHop,
        Some(_) => Route::TwoHops,
        None if is_ring(sent, shape.collective) => Route::Ring,
        None => return None,
    };

    let orders_of = |rank| -> Option<Vec<_>> {
        let order = |output: Output| values.order(values.of(output.cell(memory)));
        match shape.collective.reduces() {
            true => Output::of_rank(shape, rank, 0).map(order).collect(),
            false => Some(vec![Order::BY_RANK]),
        }
    };
    let by_chunk: Option<Vec<_>> = (0..shape.ranks).map(orders_of).collect();
    // Narrow floats round where a step ends, and a kernel does so after every input or after the last.
    let is_regular = [2, shape.ranks as usize].iter().any(|&it| memory.plan.reduces_only_by(it));
    let agreed = by_chunk.as_ref().filter(|_| !ranks_differ && is_regular);
    let orders = agreed.map(|rows| rows.iter().map(|row| in_pieces(row)).collect());
    let shot_orders = by_chunk.and_then(|rows| match (route, owners) {
        (Route::TwoHops, Some(owners)) => Some(by_owner(&rows[0], &owners)),
        (Route::OneHop, _) => Some(rows),
        _ => None,
    });
    let single = |row: &Vec<Order>| Some(in_pieces(row)).filter(|pieces| pieces.len() == 1);
    let shot_orders = shot_orders.and_then(|rows| rows.iter().map(single).collect());
    Some(Dataflow { route, orders, shot_orders })
}

/// The owner of each chunk of an all-reduce, if `later`, which is all that ranks send besides their
/// own inputs, is what [`Route::TwoHops`] sends.
fn owners(later: &[&Sent], ranks: u32, chunks: u32) -> Option<Vec<u32>> {
    let mut owners = vec![None; chunks as usize];
    for &&Sent { from, terms, chunk, .. } in later {
        if terms != ranks || *owners[chunk.index as usize].get_or_insert(from) != from {
            return None;
        }
    }
    let owners: Vec<_> = owners.into_iter().collect::<Option<_>>()?;
    let share = |rank| owners.iter().filter(|&&owner| owner == rank).count();
    (1..ranks).all(|rank| share(rank) == share(0)).then_some(owners)
}

fn is_switched(plan: &Plan) -> bool {
    use Operand::{Link, Local, Window};
    let is_signal = |step: &&Step| match (&step.sources[..], &step.destinations[..]) {
        ([Local(Chunk { buffer: Buffer::Scratch, .. })], to) => {
            to.iter().all(|it| matches!(it, Link(_)))
        }
        (from, to) => to.is_empty() && matches!(from, [] | [Link(_)]),
    };
    let passes_switch =
        |step: &Step| match (plan.shape.collective, &step.sources[..], &step.destinations[..]) {
            (Collective::AllReduce, [Window(Owners::All, from)], [Window(Owners::All, to)])
            | (Collective::AllGather, [Local(from)], [Window(Owners::All, to)])
            | (Collective::ReduceScatter, [Window(Owners::All, from)], [Local(to)]) => {
                (from.buffer, to.buffer) == (Buffer::Input, Buffer::Output)
            }
            _ => false,
        };
    let share = |program: &Program| -> Option<u32> {
        let moves = program.steps().map(|(_, step)| step).filter(|step| !is_signal(step));
        moves.map(|step| passes_switch(step).then_some(step.count)).sum()
    };
    let first = share(&plan.programs[0]);
    plan.shape.has_fast_kernels()
        && first.is_some()
        && plan.programs.iter().all(|it| share(it) == first)
}

fn is_ring(sent: &[Sent], collective: Collective) -> bool {
    let (mut next, mut previous) = (FxHashMap::default(), FxHashMap::default());
    let keeps_to_its_ring = |&Sent { from, to, origin, chunk, .. }: &Sent| {
        // A sum gathers one chunk of all ranks, whereas copies of different ranks' chunks stay apart.
        let data = (chunk.index, if collective.reduces() { 0 } else { origin });
        *next.entry((data, from)).or_insert(to) == to
            && *previous.entry((data, to)).or_insert(from) == from
    };
    // A chunk of an all-to-all has one destination, so any relay would pass for a ring.
    collective != Collective::AllToAll && sent.iter().all(keeps_to_its_ring)
}

/// One order for each of the fewest equal pieces in which the chunks' orders agree.
fn in_pieces(orders: &[Order]) -> Vec<Order> {
    let gcd = |mut a: usize, mut b: usize| {
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    };
    let length = orders.chunk_by(PartialEq::eq).map(<[_]>::len).fold(0, gcd);
    orders.iter().step_by(length).copied().collect()
}

/// The orders of each owner's chunks, with the owners as they first appear.
fn by_owner(orders: &[Order], owners: &[u32]) -> Vec<Vec<Order>> {
    let mut rows = Vec::<(u32, Vec<_>)>::new();
    for (&order, &owner) in orders.iter().zip(owners) {
        match rows.iter_mut().find(|row| row.0 == owner) {
            Some((_, row)) => row.push(order),
            None => rows.push((owner, vec![order])),
        }
    }
    rows.into_iter().map(|(_, row)| row).collect()
}
