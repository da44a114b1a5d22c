//! Finds an order in which all moves can run while no link holds more than two messages.
//!
//! If every block keeps to such an order, the plan cannot deadlock, whichever steps share a block.
//! The order comes in rounds: everything that is ready is sent, then everything is received. A
//! message is ready only once nothing keeps its receiver from taking it, so every round gets
//! further. A paired link carries one message a round, which leaves room for the fused step that
//! sends the next. A receive whose forward is not ready in time simply stays unfused.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::hazards::{Half, Hazards};
use super::routes::Routes;

/// A step, by the numbers of its moves.
#[derive(Clone, Copy)]
pub enum Action {
    Local(u32),
    Send(u32),
    Receive { message: u32, forward: Option<u32> },
}

#[derive(Clone, Copy)]
pub struct Event {
    pub round: u32,
    pub action: Action,
}

#[derive(Default)]
struct Queue {
    /// Ready messages, the highest first. Those that have since left in a fused step are skipped.
    ready: BinaryHeap<(u32, Reverse<u32>)>,
    listed: bool,
    /// The last round for which a fused step has filled the link.
    filled_for: Option<u32>,
}

struct Scheduler<'a> {
    hazards: &'a Hazards,
    routes: &'a Routes,
    /// For each move, the halves that it still waits for.
    unmet: Vec<u32>,
    sent: Vec<bool>,
    queues: Vec<Queue>,
    busy_links: Vec<u32>,
    ready_locals: Vec<u32>,
    in_flight: Vec<u32>,
    round: u32,
    events: Vec<Event>,
}

pub fn schedule(hazards: &Hazards, routes: &Routes) -> Vec<Event> {
    let moves = 0..routes.link_of.len() as u32;
    let awaited = |half| hazards.before(half).len() as u32;
    let unmet = |number| awaited(Half::reading(number)) + awaited(Half::writing(number));
    let mut scheduler = Scheduler {
        hazards,
        routes,
        unmet: moves.clone().map(unmet).collect(),
        sent: vec![false; moves.len()],
        queues: routes.links.iter().map(|_| Queue::default()).collect(),
        busy_links: Vec::new(),
        ready_locals: Vec::new(),
        in_flight: Vec::new(),
        round: 0,
        events: Vec::with_capacity(2 * moves.len()),
    };
    moves.filter(|&number| unmet(number) == 0).for_each(|number| scheduler.offer(number));
    while [&scheduler.busy_links, &scheduler.ready_locals, &scheduler.in_flight]
        .iter()
        .any(|work| !work.is_empty())
    {
        scheduler.run_round();
    }
    scheduler.events
}

impl Scheduler<'_> {
    fn run_round(&mut self) {
        let mut locals = std::mem::take(&mut self.ready_locals);
        for link in std::mem::take(&mut self.busy_links) {
            self.send_on(link);
        }
        locals.sort_unstable();
        for number in locals {
            self.record(Action::Local(number));
            self.finish(Half::reading(number));
            self.finish(Half::writing(number));
        }
        let arrivals = std::mem::take(&mut self.in_flight);
        arrivals.iter().for_each(|&message| self.finish(Half::writing(message)));
        for message in arrivals {
            let forward = self.routes.forward[message as usize].filter(|&next| self.fuse(next));
            self.record(Action::Receive { message, forward });
        }
        self.round += 1;
    }

    fn send_on(&mut self, link: u32) {
        let route = &self.routes.links[link as usize];
        let mut room = match route.sending.pair.or(route.receiving.pair) {
            Some(_) => u32::from(self.queues[link as usize].filled_for != Some(self.round)),
            None => 2,
        };
        while room > 0
            && let Some((_, Reverse(message))) = self.queues[link as usize].ready.pop()
        {
            if !self.sent[message as usize] {
                room -= 1;
                self.record(Action::Send(message));
                self.depart(message);
            }
        }
        let queue = &mut self.queues[link as usize];
        queue.listed = !queue.ready.is_empty();
        self.busy_links.extend(queue.listed.then_some(link));
    }

    /// Sends `message` as part of the receive that delivers its chunks, if it is ready.
    fn fuse(&mut self, message: u32) -> bool {
        if self.unmet[message as usize] > 0 {
            return false;
        }
        let link = self.routes.link_of[message as usize].expect("it is a message");
        self.queues[link as usize].filled_for = Some(self.round + 1);
        self.depart(message);
        true
    }

    fn depart(&mut self, message: u32) {
        self.sent[message as usize] = true;
        self.in_flight.push(message);
        self.finish(Half::reading(message));
    }

    fn finish(&mut self, half: Half) {
        for &number in self.hazards.after(half) {
            self.unmet[number as usize] -= 1;
            if self.unmet[number as usize] == 0 {
                self.offer(number);
            }
        }
    }

    fn offer(&mut self, number: u32) {
        let Some(link) = self.routes.link_of[number as usize] else {
            return self.ready_locals.push(number);
        };
        let queue = &mut self.queues[link as usize];
        queue.ready.push((self.hazards.heights[number as usize], Reverse(number)));
        if !std::mem::replace(&mut queue.listed, true) {
            self.busy_links.push(link);
        }
    }

    fn record(&mut self, action: Action) {
        self.events.push(Event { round: self.round, action });
    }
}
