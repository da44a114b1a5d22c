//! Runs a root and any number of ranks in one thread, on virtual time and in a seeded order.

pub mod fuzz;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::*;
use crate::control::Proposal;
use crate::control::address::Address;
use crate::control::hosts::HostId;

pub const INIT_TIMEOUT: Duration = Duration::from_secs(100);
pub const HOST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Running,
    Stopped,
    Ended,
    /// Its host has fallen silent.
    CutOff,
}

/// An actor's process, and all that the actor has told it.
#[derive(Default)]
pub struct Process {
    actor: Option<Box<dyn Actor>>,
    pub health: Health,
    inbox: VecDeque<Event>,
    connections: FxHashSet<ConnectionId>,
    pub most_connections: usize,
    pub events: usize,
    pub joined_as: Option<(u32, u32)>,
    pub history: Arc<History>,
    pub refusals: Arc<Refusals>,
    pub children: Arc<Children>,
    pub gathered: Vec<Result<Gathered>>,
    pub mail: Vec<(u32, Mail)>,
    pub failure: Option<Error>,
    pub warnings: Vec<String>,
    pub statuses: Vec<Status>,
}

pub fn mail(byte: u8) -> Mail {
    Mail { topic: "test".into(), bytes: vec![byte], files: Vec::new() }
}

impl Process {
    pub fn failure(&self) -> Option<(crate::base::error::Code, String)> {
        let in_exchange = self.gathered.iter().find_map(|outcome| outcome.as_ref().err());
        in_exchange.or(self.failure.as_ref()).map(|error| (error.code(), error.to_string()))
    }
}

pub struct Simulation {
    /// The ranks, and last the root. An actor's tag is its place here.
    pub processes: Vec<Process>,
    /// The other end of each open connection, and its process.
    ends: FxHashMap<ConnectionId, (ConnectionId, usize)>,
    ready: Vec<usize>,
    /// Connections to silent hosts, each with its process and the time at which that gives up.
    timeouts: VecDeque<(Instant, usize, ConnectionId)>,
    world: World,
    seed: u64,
    ranks_per_host: u32,
    pub root_kind: RootKind,
    /// Whether a rank leaves as soon as an exchange fails, as its own thread would have it.
    pub gives_up: bool,
    /// A process that handles more is taken to spin.
    most_events: usize,
}

impl Simulation {
    /// Starts a root, but no rank yet.
    pub fn new(ranks: u32, ranks_per_host: u32, seed: u64) -> Self {
        let mut processes: Vec<_> = (0..=ranks).map(|_| Process::default()).collect();
        processes[ranks as usize].actor = Some(Box::new(Root::new(0)));
        let (ends, ready, timeouts) = Default::default();
        let (world, seed) = (World::new(Instant::now()), seed << 1 | 1);
        Self {
            processes,
            ends,
            ready,
            timeouts,
            world,
            seed,
            ranks_per_host,
            root_kind: RootKind::Running,
            gives_up: false,
            most_events: usize::MAX,
        }
    }

    /// Starts all ranks, and runs until they are connected.
    pub fn joined(ranks: u32, ranks_per_host: u32, seed: u64) -> Self {
        let mut simulation = Self::new(ranks, ranks_per_host, seed);
        (0..ranks).for_each(|rank| simulation.start(rank, |_| ()));
        simulation.settle();
        assert!(simulation.ranks().all(|(_, rank)| matches!(rank.gathered[..], [Ok(_)])));
        simulation
    }

    pub fn start(&mut self, rank: u32, edit: impl FnOnce(&mut CheckIn)) {
        let ranks = self.processes.len() as u32 - 1;
        let mut check_in = self.check_in(rank, ranks, self.contact(rank));
        edit(&mut check_in);
        self.start_node(self.contact(ranks), check_in);
    }

    fn contact(&self, place: u32) -> Contact {
        let host = HostId(u128::from(place / self.ranks_per_host).to_le_bytes());
        let tcp = Some(([127, 0, 0, 1], 1).into());
        Contact { address: Address { host, process: place.into(), tcp }, tag: place.into() }
    }

    /// The one thread of a process has the process's number.
    fn check_in(&self, rank: u32, ranks: u32, contact: Contact) -> CheckIn {
        let (split, timeout, thread) = (SplitKey::default(), INIT_TIMEOUT, contact.address.process);
        CheckIn { rank, ranks, contact, split, timeout, error: None, thread }
    }

    fn start_node(&mut self, root: Contact, check_in: CheckIn) {
        let (place, process_id) =
            (check_in.contact.tag as usize, check_in.contact.address.process as u32);
        let (root_kind, host_name) = (self.root_kind, "host".into());
        let config = JoinConfig { root, root_kind, check_in, host_name, process_id };
        self.processes[place].actor = Some(Box::new(Node::new(config, self.world.now)));
        self.give(place, Event::Tick);
    }

    /// Makes a further communicator in the processes of these ranks of the first, and gives its members'
    /// places. They come after the first root, so [`Self::ranks`] is of no use afterwards.
    pub fn add_communicator(&mut self, id: u64, global_ranks: &[u32]) -> Vec<u32> {
        let (root, ranks) = (self.processes.len() as u32, global_ranks.len() as u32);
        self.processes.extend((0..=ranks).map(|_| Process::default()));
        self.processes[root as usize].actor = Some(Box::new(Root::new(0)));
        let places: Vec<_> = (root + 1..=root + ranks).collect();
        for (rank, (&place, &global)) in (0..).zip(places.iter().zip(global_ranks)) {
            let contact = Contact { tag: place.into(), ..self.contact(global) };
            self.start_node(self.contact(root), self.check_in(rank, ranks, contact));
        }
        self.settle();
        let proposal = |&rank: &u32| Proposal { from_launcher: Some(rank), ..Proposal::default() };
        let proposals: Vec<_> = global_ranks.iter().map(proposal).collect();
        let identity = Arc::new(Identity::agreed(id, &proposals));
        places.iter().for_each(|&place| self.ask(place, Request::Introduce(identity.clone())));
        self.settle();
        places
    }

    /// Gives the ranks that were started and still run, or have ended by themselves.
    pub fn ranks(&self) -> impl Iterator<Item = (u32, &Process)> {
        let has_run = |process: &Process| process.actor.is_some() || !process.gathered.is_empty();
        let all = (0..).zip(&self.processes[..self.processes.len() - 1]);
        all.filter(move |(_, process)| process.health == Health::Running && has_run(process))
    }

    pub fn ask(&mut self, rank: u32, request: Request) {
        self.give(rank as usize, Event::Asked(request));
    }

    pub fn set_health(&mut self, place: u32, health: Health) {
        let place = place as usize;
        self.processes[place].health = health;
        match health {
            Health::Running => self.ready.push(place),
            Health::Stopped => {}
            Health::Ended => self.end(place),
            Health::CutOff => {
                let others = self.processes[place]
                    .connections
                    .iter()
                    .filter_map(|connection| self.ends.get(connection));
                let at = self.world.after(HOST_TIMEOUT);
                self.timeouts.extend(others.map(|&(connection, other)| (at, other, connection)));
            }
        }
    }

    /// Resets one of the process's connections, losing all that is on its way. Gives the other process.
    pub fn cut_a_connection(&mut self, place: u32) -> u32 {
        let mut connections: Vec<_> =
            self.processes[place as usize].connections.iter().copied().collect();
        connections.retain(|connection| {
            self.ends.get(connection).is_some_and(|(far, _)| self.ends.contains_key(far))
        });
        connections.sort_unstable();
        let connection = connections[self.random(connections.len() as u32) as usize];
        let (far, other) = self.ends[&connection];
        for (place, connection, other_end) in
            [(place as usize, connection, far), (other, far, connection)]
        {
            // Messages that are sent from now on go to no connection.
            self.ends.insert(other_end, (ConnectionId(0), place));
            let is_on_it =
                |event: &Event| matches!(event, Event::Received(on, _) if *on == connection);
            self.processes[place].inbox.retain(|event| !is_on_it(event));
            self.hang_up(place, connection, ClosureKind::Ended);
        }
        other as u32
    }

    pub fn random(&mut self, below: u32) -> u32 {
        self.seed ^= self.seed << 13;
        self.seed ^= self.seed >> 7;
        self.seed ^= self.seed << 17;
        (self.seed >> 32) as u32 % below
    }

    /// Has some process handle one event, and says whether there was any.
    pub fn step(&mut self) -> bool {
        if self.ready.is_empty() {
            return false;
        }
        let chosen = self.random(self.ready.len() as u32) as usize;
        let place = self.ready[chosen];
        let process = &mut self.processes[place];
        match (process.health == Health::Running).then(|| process.inbox.pop_front()).flatten() {
            Some(event) => self.handle(place, event),
            None => drop(self.ready.swap_remove(chosen)),
        }
        true
    }

    /// Runs until only time could change anything.
    pub fn settle(&mut self) {
        while self.step() {}
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.world.after(duration);
        loop {
            self.settle();
            let wakes = |process: &Process| {
                process.actor.as_ref().filter(|_| process.health == Health::Running)?.wake_at()
            };
            let timeout = self.timeouts.front().map(|(at, ..)| *at);
            let Some(next) = self
                .processes
                .iter()
                .filter_map(wakes)
                .chain(timeout)
                .min()
                .filter(|&at| at <= end)
            else {
                self.world.now = end;
                return;
            };
            self.world.now = self.world.now.max(next);
            while let Some(&(_, place, connection)) =
                self.timeouts.front().filter(|(at, ..)| *at <= next)
            {
                self.timeouts.pop_front();
                self.hang_up(place, connection, ClosureKind::Unreachable);
            }
            for place in 0..self.processes.len() {
                if self.world.has_passed(wakes(&self.processes[place])) {
                    self.give(place, Event::Tick);
                }
            }
        }
    }

    fn give(&mut self, place: usize, event: Event) {
        let Some(Process { inbox, .. }) = self.processes.get_mut(place) else { return };
        if inbox.is_empty() {
            self.ready.push(place);
        }
        inbox.push_back(event);
    }

    fn hang_up(&mut self, place: usize, connection: ConnectionId, kind: ClosureKind) {
        self.give(place, Event::Closed(connection, Closure { kind, cause: format!("({kind:?})") }));
    }

    fn handle(&mut self, place: usize, event: Event) {
        let process = &mut self.processes[place];
        let is_wanted = match &event {
            Event::Received(connection, _) | Event::Closed(connection, _) => {
                self.ends.contains_key(connection)
            }
            _ => true,
        };
        let Some(actor) = process.actor.as_mut().filter(|_| is_wanted) else { return };
        // Until now, a new connection was waiting in the kernel's queue.
        match &event {
            Event::Received(connection, _) => drop(process.connections.insert(*connection)),
            Event::Closed(connection, _) => {
                process.connections.remove(connection);
                self.ends.remove(connection);
            }
            _ => {}
        }
        process.events += 1;
        assert!(process.events <= self.most_events, "process {place} spins");
        process.most_connections = process.most_connections.max(process.connections.len());
        actor.handle(event, &mut self.world);
        let is_done = actor.is_done();
        for action in std::mem::take(&mut self.world.actions) {
            self.act(place, action);
        }
        if is_done {
            self.end(place);
        }
    }

    fn act(&mut self, place: usize, action: Action) {
        match action {
            Action::Dial(connection, contact) => self.dial(place, connection, contact.tag as usize),
            Action::Send(connection, message) => {
                if let Some(&(connection, other)) = self.ends.get(&connection) {
                    self.give(other, Event::Received(connection, message));
                }
            }
            Action::Close(connection) => self.close(place, connection),
            Action::Ask(tag, request) => self.ask(tag as u32, request),
            Action::Notify(notice) => {
                if self.gives_up && matches!(notice, Notice::Gathered(Err(_))) {
                    self.ask(place as u32, Request::Leave(Manner::Closed));
                }
                self.processes[place].note(notice);
            }
        }
    }

    fn dial(&mut self, place: usize, connection: ConnectionId, other: usize) {
        let far = self.world.new_connection();
        self.processes[place].connections.insert(connection);
        self.ends.insert(connection, (far, other));
        match self.processes.get(other) {
            Some(Process { health: Health::CutOff, .. }) => {
                self.timeouts.push_back((self.world.after(HOST_TIMEOUT), place, connection));
            }
            Some(Process { actor: None, .. }) => {
                self.hang_up(place, connection, ClosureKind::Refused)
            }
            Some(_) => drop(self.ends.insert(far, (connection, place))),
            // A garbled contact has any tag.
            None => self.hang_up(place, connection, ClosureKind::Unknown),
        }
    }

    fn close(&mut self, place: usize, connection: ConnectionId) {
        self.processes[place].connections.remove(&connection);
        if let Some((connection, other)) = self.ends.remove(&connection) {
            self.hang_up(other, connection, ClosureKind::Ended);
        }
    }

    fn end(&mut self, place: usize) {
        let process = &mut self.processes[place];
        process.actor = None;
        let queued = process.inbox.drain(..).filter_map(|event| match event {
            Event::Received(connection, _) => Some(connection),
            _ => None,
        });
        let connections: Vec<_> = queued.chain(process.connections.drain()).collect();
        connections.into_iter().for_each(|connection| self.close(place, connection));
    }
}

impl Process {
    fn note(&mut self, notice: Notice) {
        if let Notice::Mail(rank, _) | Notice::Gone(rank) | Notice::Retired(rank) = notice {
            assert!(
                self.joined_as.is_some_and(|(_, ranks)| rank < ranks),
                "there is no rank {rank}"
            );
        }
        match notice {
            Notice::Joined { rank, roster, history, refusals, children } => {
                (self.refusals, self.children) = (refusals, children);
                (self.joined_as, self.history) = (Some((rank, roster.ranks())), history);
            }
            Notice::Gathered(outcome) => self.gathered.push(outcome),
            Notice::Mail(from, mail) => self.mail.push((from, mail)),
            Notice::Gone(_) | Notice::Retired(_) | Notice::Report(_) => {}
            Notice::Failed(error) => assert!(self.failure.replace(error).is_none()),
            Notice::Warning(warning) => self.warnings.push(warning),
            Notice::Statuses(statuses) => self.statuses.extend(statuses),
        }
    }
}
