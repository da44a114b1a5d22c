//! Plans run pass after pass in simulated time, on connections that hold two messages.

use std::collections::BTreeMap;

use oxccl_plan::Collective::*;
use oxccl_planner::{Connection, Graph, Limits, Planned, bound};

use crate::checked;
use crate::graphs::*;

/// When each message of a connection arrived, and when each was received.
#[derive(Default)]
struct Fifo {
    arrived: Vec<f64>,
    received: Vec<f64>,
}

/// The time of so many passes over chunks of size 1. A send holds its block until it has arrived,
/// and each link of the graph carries one message at a time.
fn time(graph: &Graph, planned: &Planned, passes: usize) -> f64 {
    let programs = &planned.plan.programs;
    let mut fifos: BTreeMap<_, _> = planned.paths.keys().map(|&c| (c, Fifo::default())).collect();
    // For each rank and block, when each step that has run ended.
    let mut ends: Vec<_> = programs.iter().map(|it| vec![Vec::new(); it.blocks.len()]).collect();
    let mut free = BTreeMap::new();
    loop {
        let next = |(rank, block): (usize, usize)| {
            let (blocks, ends): (_, &Vec<Vec<f64>>) = (&programs[rank].blocks, &ends[rank]);
            let (steps, done) = (&blocks[block].steps, ends[block].len());
            let pass = Some(done / steps.len()).filter(|&pass| pass < passes)?;
            let (step, me) = (&steps[done % steps.len()], rank as u32);
            let mut start = ends[block].last().copied().unwrap_or(0.0);
            for on in step.waits.iter().map(|wait| wait.on) {
                let at = pass * blocks[on.block as usize].steps.len() + on.step as usize;
                start = start.max(*ends[on.block as usize].get(at)?);
            }
            let connection = |sender, receiver, channel| Connection { sender, receiver, channel };
            let from = step.incoming().next().map(|link| connection(link.peer, me, link.channel));
            let to = step.outgoing().next().map(|link| connection(me, link.peer, link.channel));
            if let Some(fifo) = from.map(|from| &fifos[&from]) {
                start = start.max(*fifo.arrived.get(fifo.received.len())?);
            }
            if let Some(fifo) = to.map(|to| &fifos[&to]).filter(|fifo| fifo.arrived.len() >= 2) {
                start = start.max(*fifo.received.get(fifo.arrived.len() - 2)?);
            }
            Some((start, rank, block, from, to))
        };
        let blocks = (0..ends.len()).flat_map(|r| (0..ends[r].len()).map(move |block| (r, block)));
        let earliest = blocks.filter_map(next).min_by(|a, b| a.0.total_cmp(&b.0));
        let Some((mut end, rank, block, from, to)) = earliest else { break };
        if let Some(from) = from {
            fifos.get_mut(&from).unwrap().received.push(end);
        }
        if let Some(to) = to {
            let start = end;
            for &link in &planned.paths[&to] {
                let free: &mut f64 = free.entry(link).or_default();
                *free = free.max(start) + 1.0 / f64::from(graph.capacity(link));
                end = end.max(*free);
            }
            fifos.get_mut(&to).unwrap().arrived.push(end);
        }
        ends[rank][block].push(end);
    }
    let steps: usize = programs.iter().map(|program| program.steps().count()).sum();
    assert_eq!(ends.iter().flatten().flatten().count(), passes * steps, "a deadlock");
    ends.into_iter().flatten().flatten().fold(0.0, f64::max)
}

#[test]
fn passes_overlap() {
    // The first three have a block for each end of each message, and the others do not.
    let graphs = [
        (cabled_ring(), 0.97),
        (unequal_ports(), 0.97),
        (missing_nic(), 0.97),
        (dgx1(8, 1), 0.85),
        (cluster(&[4, 4, 3], 300, 25, &[1]), 0.85),
        (torus(4, 50, 1), 0.85),
    ];
    let limits = Limits { tolerance_per_mille: 50, ..Limits::default() };
    let mut misses = Vec::new();
    for (index, (graph, least)) in graphs.iter().enumerate() {
        for collective in [AllGather, ReduceScatter, AllReduce, AllToAll, Broadcast] {
            let (planned, _) = checked(graph, collective, 0, &limits);
            let shape = planned.plan.shape;
            let chunks = (shape.widest_segments() * shape.chunks_per_segment) as usize;
            let passes = (256 / chunks).max(8);
            let rate = (passes * chunks) as f64 / time(graph, &planned, passes);
            let share = rate / bound(graph, collective, 0).unwrap().rate.to_f64();
            if !(*least..1.0001).contains(&share) {
                misses.push((index, collective, share));
            }
        }
    }
    assert_eq!(misses, []);
}
