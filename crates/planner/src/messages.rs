//! Turns trips into messages, and puts all sends and receives in one order.
//!
//! The order is that of a simulated pass, in which a route has one message in flight at a time. Any
//! blocks that keep to it are free of deadlock, since the earliest step that is left can always run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use oxccl_plan::{Buffer, Chunk, Collective, Direction, Shape};

use crate::pack::{Kind, Trip};
use crate::routes::Routes;

/// The ticks that a chunk takes on a limit of capacity 1.
const TICKS: u64 = 1 << 36;

/// What one rank makes of one chunk: its own part, if it has one, plus all that it receives.
pub struct Value {
    pub own: Option<Chunk>,
    /// Where the value lies once the rank has received any of it.
    pub place: Chunk,
}

pub struct Message {
    pub route: usize,
    /// The sender's value, which is complete, and the receiver's, which it becomes part of.
    pub from: usize,
    pub to: usize,
}

pub struct Traffic {
    pub shape: Shape,
    pub values: Vec<Value>,
    pub messages: Vec<Message>,
    /// Both ends of every message.
    pub order: Vec<(Direction, usize)>,
    /// When each message left and arrived.
    pub times: Vec<(u64, u64)>,
    pub scratch_chunks: Vec<u32>,
    pub depth: u32,
}

impl Traffic {
    pub fn new(routes: &Routes, capacities: &[u64], shape: Shape, trips: &[Trip]) -> Self {
        let mut traffic = Self {
            shape,
            values: Vec::new(),
            messages: Vec::new(),
            order: Vec::new(),
            times: Vec::new(),
            scratch_chunks: vec![0; routes.ranks],
            depth: 0,
        };
        let mut latest_root = 0;
        for trip in trips {
            let is_result = shape.collective == Collective::AllReduce && trip.kind != Kind::Reduce;
            latest_root = traffic.add(routes, trip, is_result.then_some(latest_root));
        }
        traffic.simulate(routes, capacities);
        traffic
    }

    /// Adds a trip's values and messages, and gives its root's value, which may exist already.
    fn add(&mut self, routes: &Routes, trip: &Trip, at_root: Option<usize>) -> usize {
        let mut values = vec![None; routes.ranks];
        values[trip.root] = at_root;
        for &route in &trip.routes {
            let (sender, receiver) = routes.ends[route];
            let [from, to] = [sender, receiver].map(|rank| {
                *values[rank].get_or_insert_with(|| {
                    let is_leaf = trip.routes.iter().all(|&route| routes.ends[route].1 != rank);
                    let value = self.value(trip, rank, is_leaf);
                    self.values.push(value);
                    self.values.len() - 1
                })
            });
            self.messages.push(Message { route, from, to });
        }
        values[trip.root].expect("a trip passes its root")
    }

    fn value(&mut self, trip: &Trip, rank: usize, receives_nothing: bool) -> Value {
        let Shape { collective, chunks_per_segment, .. } = self.shape;
        let (origin, goal) = match trip.kind {
            Kind::Path(goal) => (trip.root, goal),
            Kind::Broadcast | Kind::Reduce => (trip.root, trip.root),
        };
        // A buffer with a segment for each rank is cut by where its data goes or comes from.
        let (inputs, outputs) = self.shape.segments(self.shape.root);
        let chunk = |buffer, segments, segment: usize| {
            let first = if segments > 1 { segment as u32 * chunks_per_segment } else { 0 };
            Chunk { buffer, index: first + trip.chunk }
        };
        let input = chunk(Buffer::Input, inputs, goal);
        let keeps = rank == goal
            || trip.kind == Kind::Broadcast
            || collective == Collective::AllReduce
            || receives_nothing;
        let place = if keeps {
            chunk(Buffer::Output, outputs, origin)
        } else {
            self.scratch_chunks[rank] += 1;
            Chunk { buffer: Buffer::Scratch, index: self.scratch_chunks[rank] - 1 }
        };
        Value { own: (trip.kind == Kind::Reduce || rank == origin).then_some(input), place }
    }

    /// Messages take their limits in turn, first those with few hops behind them and many ahead.
    fn simulate(&mut self, routes: &Routes, capacities: &[u64]) {
        let mut sent = vec![Vec::new(); self.values.len()];
        let mut awaited = vec![0; self.values.len()];
        for (index, message) in self.messages.iter().enumerate() {
            sent[message.from].push(index);
            awaited[message.to] += 1;
        }
        let (behind, ahead) = self.chains(&sent, awaited.clone());
        self.depth = ahead.iter().copied().max().unwrap_or(0);
        let entry = |index: usize| {
            let Message { from, to, .. } = self.messages[index];
            (i64::from(ahead[to]) - i64::from(behind[from]), ahead[to], Reverse(index))
        };
        let first = (0..self.messages.len()).filter(|&m| awaited[self.messages[m].from] == 0);
        let mut ready: BinaryHeap<_> = first.map(entry).collect();
        let (mut free, mut complete) = (vec![0; capacities.len()], vec![0; self.values.len()]);
        let (mut events, mut times) = (Vec::new(), vec![(0, 0); self.messages.len()]);
        while let Some((_, _, Reverse(index))) = ready.pop() {
            let Message { route, from, to } = self.messages[index];
            let time = complete[from];
            let start = routes.limits(route).iter().map(|&limit| free[limit]).fold(time, u64::max);
            let mut end = start;
            for &limit in routes.limits(route) {
                free[limit] = start + TICKS / capacities[limit];
                end = end.max(free[limit]);
            }
            events.push((start, Reverse(Direction::Send), index));
            events.push((end, Reverse(Direction::Receive), index));
            times[index] = (start, end);
            complete[to] = end.max(complete[to]);
            awaited[to] -= 1;
            if awaited[to] == 0 {
                ready.extend(sent[to].iter().copied().map(entry));
            }
        }
        events.sort_unstable();
        self.times = times;
        self.order = events.into_iter().map(|(_, Reverse(end), index)| (end, index)).collect();
    }

    /// For each value, the longest chain of messages that ends in it, and that starts from it.
    fn chains(&self, sent: &[Vec<usize>], mut awaited: Vec<u32>) -> (Vec<u32>, Vec<u32>) {
        let receivers = |value: usize| sent[value].iter().map(|&index| self.messages[index].to);
        let mut order: Vec<_> = (0..sent.len()).filter(|&value| awaited[value] == 0).collect();
        let (mut behind, mut ahead) = (vec![0; sent.len()], vec![0; sent.len()]);
        for at in 0..sent.len() {
            for to in receivers(order[at]) {
                behind[to] = u32::max(behind[to], behind[order[at]] + 1);
                awaited[to] -= 1;
                order.extend((awaited[to] == 0).then_some(to));
            }
        }
        for &value in order.iter().rev() {
            ahead[value] = receivers(value).map(|to| ahead[to] + 1).max().unwrap_or(0);
        }
        (behind, ahead)
    }
}
