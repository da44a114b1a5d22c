//! Puts messages on connections, and the ends of connections in blocks.
//!
//! A block cannot begin a pass before it has ended the last, so one that has both early and late
//! messages stalls between them. Each end of a connection therefore gets its own block, and spare
//! blocks split a route's messages into earlier and later ones, on several channels.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use oxccl_plan::{
    Block, Buffer, Collective, Direction, Operand, Plan, Program, Shape, Step, StepId, Wait,
};

use crate::messages::{Message, Traffic};
use crate::routes::Routes;
use crate::{Connection, Limits, Paths};

/// One end of a connection, on its rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct End {
    direction: Direction,
    channel: u32,
    /// How far round the ranks the receiver is from the sender.
    distance: u32,
}

pub fn assign(routes: &Routes, traffic: &Traffic, limits: &Limits) -> (Plan, Paths) {
    let (shape, (connections, paths)) = (traffic.shape, connect(routes, traffic, limits));
    let end = |direction, index: usize| {
        let Connection { sender, receiver, channel } = connections[index];
        let end =
            End { direction, channel, distance: (receiver + shape.ranks - sender) % shape.ranks };
        match direction {
            Direction::Send => (sender as usize, end, Operand::link(receiver, channel)),
            Direction::Receive => (receiver as usize, end, Operand::link(sender, channel)),
        }
    };
    let mut loads = vec![BTreeMap::new(); routes.ranks];
    for &(direction, index) in &traffic.order {
        let (rank, end, _) = end(direction, index);
        *loads[rank].entry(end).or_default() += 1;
    }
    let blocks: Vec<_> = loads.iter().map(|loads| blocks_of_ends(loads, limits)).collect();
    let program = |(blocks, &scratch_chunks): (&BTreeMap<End, usize>, _)| {
        let count = blocks.values().max().map_or(0, |last| last + 1);
        Program { blocks: vec![Block::default(); count], scratch_chunks }
    };
    let mut programs: Vec<_> = blocks.iter().zip(&traffic.scratch_chunks).map(program).collect();
    // For each value, the step that last wrote it.
    let mut writers: Vec<Option<StepId>> = vec![None; traffic.values.len()];
    for &(direction, index) in &traffic.order {
        let (rank, end, link) = end(direction, index);
        let Message { from, to, .. } = traffic.messages[index];
        let at = if direction == Direction::Send { from } else { to };
        let (value, writer) = (&traffic.values[at], writers[at]);
        let held = writer.map(|_| value.place).or(value.own).map(Operand::Local);
        let block = blocks[rank][&end];
        let steps = &mut programs[rank].blocks[block].steps;
        let mut step = match direction {
            Direction::Send => Step::new(held, [link]),
            Direction::Receive => {
                writers[at] = Some(StepId { block: block as u32, step: steps.len() as u32 });
                Step::new([link].into_iter().chain(held), [Operand::Local(value.place)])
            }
        };
        step.waits.extend(writer.filter(|on| on.block != block as u32).map(Wait::this_pass));
        steps.push(step);
    }
    for (rank, program) in (0..).zip(&mut programs) {
        let idlest = program.blocks.iter_mut().min_by_key(|block| block.steps.len());
        idlest.expect("every rank has a link").steps.extend(own_copy(shape, rank));
    }
    (Plan { shape, programs }, paths)
}

/// The step for the segment that a rank sends to itself.
fn own_copy(shape: Shape, rank: u32) -> Option<Step> {
    let (from, to) = match shape.collective {
        Collective::AllGather => (0, rank),
        Collective::AllToAll => (rank, rank),
        _ if rank != shape.root => return None,
        Collective::Broadcast => (0, 0),
        Collective::Gather => (0, rank),
        Collective::Scatter => (rank, 0),
        _ => return None,
    };
    let count = shape.chunks_per_segment;
    let from = Operand::local(Buffer::Input, from * count);
    Some(Step { count, ..Step::new([from], [Operand::local(Buffer::Output, to * count)]) })
}

/// The connection of each message, and the path of each connection.
fn connect(routes: &Routes, traffic: &Traffic, limits: &Limits) -> (Vec<Connection>, Paths) {
    let mut queues = vec![Vec::new(); routes.ends.len()];
    for &(_, index) in traffic.order.iter().filter(|(end, _)| *end == Direction::Send) {
        queues[traffic.messages[index].route].push(index);
    }
    let unset = Connection { sender: 0, receiver: 0, channel: 0 };
    let (mut connections, mut paths) = (vec![unset; traffic.messages.len()], Paths::new());
    let mut next_channels = BTreeMap::new();
    for (route, messages) in split(routes, traffic, &queues, limits) {
        let (sender, receiver) = routes.ends[route];
        let channel = next_channels.entry((sender, receiver)).or_insert(0);
        let connection =
            Connection { sender: sender as u32, receiver: receiver as u32, channel: *channel };
        *channel += 1;
        messages.iter().for_each(|&index| connections[index] = connection);
        paths.insert(connection, routes.path(route));
    }
    (connections, paths)
}

/// Cuts the messages of each route into runs, each for one connection. While blocks are left, the
/// run that lasts the longest is halved, since a pass can follow no sooner than that.
fn split<'a>(
    routes: &Routes,
    traffic: &Traffic,
    queues: &'a [Vec<usize>],
    limits: &Limits,
) -> Vec<(usize, &'a [usize])> {
    let span = |run: &[usize]| traffic.times[run[run.len() - 1]].1 - traffic.times[run[0]].0;
    let (mut ends, mut channels) = (vec![0; routes.ranks], BTreeMap::new());
    let mut open = |route: usize, is_needed: bool| {
        let (sender, receiver) = routes.ends[route];
        let channels = channels.entry((sender, receiver)).or_insert(0);
        let fits = ends[sender].max(ends[receiver]) < limits.blocks && *channels < limits.channels;
        if is_needed || fits {
            ends[sender] += 1;
            ends[receiver] += 1;
            *channels += 1;
        }
        fits
    };
    let (mut longest, mut runs) = (BinaryHeap::new(), Vec::new());
    for (route, queue) in queues.iter().enumerate().filter(|(_, queue)| !queue.is_empty()) {
        open(route, true);
        longest.push((span(queue), Reverse(route), &queue[..]));
    }
    while let Some((_, Reverse(route), run)) = longest.pop() {
        let halves = (1..run.len()).map(|at| run.split_at(at));
        match halves.min_by_key(|&(early, late)| span(early).max(span(late))) {
            Some((early, late)) if open(route, false) => {
                longest.extend([early, late].map(|run| (span(run), Reverse(route), run)));
            }
            _ => runs.push((route, run)),
        }
    }
    runs.sort_unstable_by_key(|&(route, run)| (route, traffic.times[run[0]]));
    runs
}

/// The block of each of a rank's ends. If there are too many, those with the fewest messages share.
fn blocks_of_ends(loads: &BTreeMap<End, usize>, limits: &Limits) -> BTreeMap<End, usize> {
    let mut ends: Vec<_> = loads.keys().copied().collect();
    ends.sort_by_key(|end| (Reverse(loads[end]), end.distance));
    let most = limits.blocks.max(1) as usize;
    let (mut blocks, mut totals) = (BTreeMap::new(), Vec::new());
    if limits.msccl_blocks {
        let mut surplus = ends.len().saturating_sub(most);
        while let Some(end) = ends.pop() {
            let fits =
                |other: &End| other.channel == end.channel && other.direction != end.direction;
            if let Some(partner) = ends.iter().rposition(fits).filter(|_| surplus > 0) {
                blocks.insert(ends.remove(partner), totals.len());
                surplus -= 1;
            }
            blocks.insert(end, totals.len());
            totals.push(0);
        }
    } else {
        totals.resize(most.min(ends.len()), 0);
        for end in ends {
            let idlest = (0..totals.len()).min_by_key(|&block| totals[block]).unwrap_or(0);
            totals[idlest] += loads[&end];
            blocks.insert(end, idlest);
        }
    }
    blocks
}
