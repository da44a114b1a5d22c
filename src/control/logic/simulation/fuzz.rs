//! The fuzz target of the control messages. Its input is a script that runs a small job, and on the
//! way garbles, misdirects and forges frames.
//!
//! Whatever they hear, actors must neither panic nor spin, must answer each exchange in time, and
//! must end when they leave.

use std::time::Duration;

use oxccl_plan::{Collective, DataType, Signature};

use super::{Health, INIT_TIMEOUT, Simulation};
use crate::base::error::{Code, Error};
use crate::base::transfer::Direction::{Receive, Send};
use crate::control::logic::{
    ClosureKind, ConnectionId, Event, Files, Manner, Message, Request, RootKind, SplitKey,
};
use crate::control::{Diagnosis, frame};

const MAX_ORDERS: usize = 100;
/// How long all of a script's waits may take together.
const MAX_WAIT: Duration = Duration::from_secs(150);
/// This is several times what a process needs in that time.
const MAX_EVENTS: usize = 50_000;
const SECOND: Duration = Duration::from_secs(1);

struct Job<'a> {
    script: &'a [u8],
    simulation: Simulation,
    ranks: u32,
    timeout: Duration,
    wait_left: Duration,
    /// For each rank that has started, how many exchanges it has begun; 0 once it has given up.
    exchanges: Vec<Option<usize>>,
}

/// Gives the same scripts each time.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut noise = blake3::Hasher::new().finalize_xof();
    let script = |length| {
        let mut script = vec![0; length];
        noise.fill(&mut script);
        script
    };
    (4..300).map(script).collect()
}

/// Panics on a fault.
pub fn play(script: &[u8]) -> Simulation {
    let (&[size, seed, mode], script) = script.split_first_chunk().unwrap_or((&[0; 3], &[]));
    let (ranks, per_host) = (1 + u32::from(size % 8), 1 + u32::from(size / 8 % 8));
    let mut simulation = Simulation::new(ranks, per_host, seed.into());
    simulation.most_events = MAX_EVENTS;
    simulation.root_kind = [RootKind::Running, RootKind::InKnownProcess, RootKind::AtFixedAddress]
        [usize::from(mode % 3)];
    let timeout = if mode / 4 % 4 == 0 { INIT_TIMEOUT } else { 3 * SECOND };
    let exchanges = vec![None; ranks as usize];
    let mut job = Job { script, simulation, ranks, timeout, wait_left: MAX_WAIT, exchanges };
    // Most scripts begin with all ranks started, and half with init over.
    if mode >= 32 {
        (0..ranks).for_each(|rank| job.start(rank, 0));
    }
    if mode >= 128 {
        job.simulation.settle();
    }
    for _ in 0..MAX_ORDERS {
        if !job.script.is_empty() {
            job.execute();
        }
    }
    job.finish()
}

impl<'a> Job<'a> {
    fn take(&mut self, count: usize) -> &'a [u8] {
        let taken;
        (taken, self.script) = self.script.split_at(count.min(self.script.len()));
        taken
    }

    fn byte(&mut self) -> u8 {
        self.take(1).first().copied().unwrap_or(0)
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[usize::from(self.byte()) % options.len()]
    }

    fn execute(&mut self) {
        let (order, who) = (self.byte(), u32::from(self.byte()));
        let (rank, place) = (who % self.ranks, (who % (self.ranks + 1)) as usize);
        match order % 32 {
            0..4 => (0..=who % 32).for_each(|_| _ = self.simulation.step()),
            4..7 => {
                let wait = Duration::from_millis(u64::from(who * who * who) / 256);
                let wait = wait.min(self.wait_left);
                self.wait_left -= wait;
                self.simulation.run_for(wait);
            }
            // Leaves what the ranks say of their own accord in flight.
            7 => {
                self.simulation.world.now += SECOND;
                self.simulation.give(place, Event::Tick);
            }
            8 => {
                let oddity = self.byte();
                self.start(rank, oddity);
            }
            9 => (0..self.ranks).for_each(|rank| self.contribute(rank)),
            10 => self.contribute(rank),
            11..13 => self.ask(rank, place),
            13 => (0..self.ranks).for_each(|rank| self.call(rank, who as u8)),
            14..16 => {
                let call = self.byte();
                self.call(rank, call);
            }
            16 => {
                use Health::*;
                let health = self.pick(&[Running, Stopped, Ended, CutOff]);
                if matches!(self.simulation.processes[place].health, Running | Stopped) {
                    self.simulation.set_health(place as u32, health);
                }
            }
            17 => {
                use ClosureKind::*;
                let (connection, kinds) = (
                    self.connection(place),
                    [Ended, Refused, Unknown, Unreachable, Denied, Starved],
                );
                let kind = self.pick(&kinds);
                self.simulation.hang_up(place, connection, kind);
            }
            18 => {
                let (connection, length) = (self.connection(place), self.byte());
                let stream = self.take(length.into());
                self.deliver(place, connection, stream);
            }
            19..22 => {
                let (connection, length) = (self.connection(place), self.byte());
                let body = self.take(length.into());
                self.deliver(place, connection, &framed(body));
            }
            22 => {
                if let Some(status) = self.simulation.processes[place].statuses.last() {
                    let stream = self.garble(Message::Statuses(vec![status.clone()]));
                    self.deliver(place, ConnectionId(0), &stream);
                }
            }
            23..26 => {
                if let Some((_, _, message)) = self.in_flight(false) {
                    let (connection, stream) = (self.connection(place), self.garble(message));
                    self.deliver(place, connection, &stream);
                }
            }
            _ => {
                if let Some((place, connection, message)) = self.in_flight(true) {
                    let stream = self.garble(message);
                    self.deliver(place, connection, &stream);
                }
            }
        }
    }

    fn start(&mut self, rank: u32, oddity: u8) {
        let (timeout, process) = (self.timeout, &self.simulation.processes[rank as usize]);
        if process.health != Health::Running || self.exchanges[rank as usize].is_some() {
            return;
        }
        self.exchanges[rank as usize] = Some(1);
        self.simulation.start(rank, |check_in| {
            check_in.timeout = timeout;
            check_in.split =
                SplitKey { color: Some((oddity % 2).into()), key: (oddity / 64).into() };
        });
    }

    /// Contributes only once the last exchange has succeeded, as a rank's own thread does.
    fn contribute(&mut self, rank: u32) {
        let gathered = &self.simulation.processes[rank as usize].gathered;
        if let Some(begun) = &mut self.exchanges[rank as usize]
            && *begun == gathered.len()
            && gathered.last().is_some_and(Result::is_ok)
        {
            *begun += 1;
            self.simulation.ask(rank, Request::Contribute(vec![rank as u8], Files::new()));
        }
    }

    fn ask(&mut self, rank: u32, place: usize) {
        let error = Error::new(self.pick(&[Code::Remote, Code::Timeout, Code::InvalidUsage]), "it");
        let request = match self.byte() % 10 {
            0..2 => Request::Post(u32::from(self.byte()) % self.ranks, super::mail(1)),
            2..4 => Request::Status,
            4 => Request::Fail(error),
            5 => Request::Investigate(error),
            6 => Request::GiveUp(error),
            7 => Request::Leave(self.pick(&[Manner::Closed, Manner::Exited])),
            8 => return self.simulation.give(place, Event::Starved("no descriptors".into())),
            _ => return self.simulation.ask(self.ranks, Request::Leave(Manner::Exited)),
        };
        if matches!(request, Request::GiveUp(_) | Request::Leave(_)) {
            self.exchanges[rank as usize] = Some(0);
        }
        self.simulation.ask(rank, request);
    }

    fn call(&mut self, rank: u32, call: u8) {
        let process = &self.simulation.processes[rank as usize];
        let (Some((_, ranks)), history) = (process.joined_as, &process.history) else { return };
        let detail = u32::from(call / 8);
        match call % 8 {
            0..4 => {
                let collective = Collective::ALL[detail as usize % Collective::ALL.len()];
                let call = Signature::new(collective, 1, DataType::F32);
                history.start(&Signature { root: detail / 16, ..call }, detail);
            }
            4 => history.start_transfer(if detail < 16 { Send } else { Receive }, detail % ranks),
            5 if detail == 1 => history.interrupt(),
            _ => history.finish(),
        }
    }

    /// One of the process's connections, or a new one from a caller that reads nothing.
    fn connection(&mut self, place: usize) -> ConnectionId {
        let choice = usize::from(self.byte());
        let simulation = &mut self.simulation;
        let mut connections: Vec<_> =
            simulation.processes[place].connections.iter().copied().collect();
        connections.sort_unstable();
        connections.get(choice % (connections.len() + 1)).copied().unwrap_or_else(|| {
            let [connection, far] = [(); 2].map(|()| simulation.world.new_connection());
            simulation.ends.insert(connection, (far, place));
            connection
        })
    }

    /// Some message that has yet to be read, with its process and connection.
    fn in_flight(&mut self, is_taken: bool) -> Option<(usize, ConnectionId, Message)> {
        let choice = usize::from(self.byte());
        let mut all = Vec::new();
        for (place, process) in self.simulation.processes.iter().enumerate() {
            for (index, event) in process.inbox.iter().enumerate() {
                if let Event::Received(connection, message) = event {
                    all.push((place, index, *connection, message));
                }
            }
        }
        let (place, index, connection, message) = all[choice.checked_rem(all.len())?];
        let message = message.clone();
        if is_taken {
            self.simulation.processes[place].inbox.remove(index);
        }
        Some((place, connection, message))
    }

    /// Integers take as many bytes as they need, so one can grow by replacing a single byte.
    fn garble(&mut self, message: Message) -> Vec<u8> {
        let mut body = frame::encode(message).0.split_off(frame::LENGTH_BYTES);
        for _ in 0..self.byte() % 4 {
            let at = usize::from(self.byte()) % body.len();
            let new = match self.byte() {
                0xf0..0xf4 => &[0xff, 0xff, 0xff, 0xff, 0x0f][..],
                0xf4..0xf8 => &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
                more @ 0xf8.. => &[self.take(usize::from(more - 0xf7)), &[0]].concat(),
                small @ 0x80.. => &[small % 8],
                byte => &[byte],
            };
            body.splice(at..=at, new.iter().copied());
        }
        framed(&body)
    }

    fn deliver(&mut self, place: usize, connection: ConnectionId, mut stream: &[u8]) {
        loop {
            match frame::take(&mut stream, &mut Vec::new()) {
                // This reads them as `oxccl status` does.
                Ok(Some(Message::Statuses(statuses))) => statuses.iter().for_each(|status| {
                    assert!(status.stragglers().len() <= status.ranks as usize, "{status}");
                    assert!(Diagnosis::new(vec![status.clone()]).report().len() < 1 << 20);
                }),
                Ok(Some(message)) => {
                    self.simulation.give(place, Event::Received(connection, message))
                }
                Ok(None) => return,
                Err(_) => return self.simulation.hang_up(place, connection, ClosureKind::Denied),
            }
        }
    }

    fn finish(self) -> Simulation {
        let Self { mut simulation, exchanges, timeout, .. } = self;
        for place in 0..=self.ranks {
            if simulation.processes[place as usize].health == Health::Stopped {
                simulation.set_health(place, Health::Running);
            }
        }
        // A rank has one timeout to reach the root, one for the others to come, and one to exchange.
        let deadline = simulation.world.after(3 * timeout + 10 * SECOND);
        let waiting = |simulation: &Simulation| {
            simulation.processes.iter().zip(&exchanges).position(|(process, begun)| {
                process.health == Health::Running && process.gathered.len() < begun.unwrap_or(0)
            })
        };
        simulation.run_for(2 * SECOND);
        while let Some(rank) = waiting(&simulation) {
            assert!(simulation.world.now < deadline, "rank {rank} waits for ever");
            simulation.run_for(timeout / 3);
        }
        (0..=self.ranks).for_each(|place| simulation.ask(place, Request::Leave(Manner::Exited)));
        simulation.run_for(SECOND);
        for (place, process) in simulation.processes.iter().enumerate() {
            assert!(process.health != Health::Running || process.actor.is_none(), "{place} stays");
        }
        simulation
    }
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

#[test]
fn the_seeds_lead_to_exchanges_mail_statuses_and_failures() {
    let played: Vec<_> = seeds().iter().map(|seed| play(seed)).collect();
    let any = |has: fn(&super::Process) -> bool| {
        played.iter().flat_map(|simulation| &simulation.processes).any(has)
    };
    assert!(any(|process| matches!(process.gathered[..], [Ok(_), Ok(_), ..])));
    assert!(any(|process| matches!(process.gathered[..], [Err(_)])));
    assert!(any(|process| !process.mail.is_empty()));
    assert!(any(|process| !process.statuses.is_empty()));
    assert!(any(|process| process.failure().is_some_and(|(_, why)| why.contains("disagree"))));
}

#[cfg(test)]
mod finds {
    use super::*;

    /// Two ranks, each with its connection to the other.
    fn pair(seed: u64) -> (Simulation, [ConnectionId; 2]) {
        let mut simulation = Simulation::joined(2, 1, seed);
        simulation.most_events = 1000;
        let connections =
            [0, 1].map(|rank| *simulation.processes[rank].connections.iter().min().unwrap());
        (simulation, connections)
    }

    #[test]
    fn ranks_that_suspect_different_calls_do_not_poll_for_ever() {
        for seed in 0..20 {
            let (mut simulation, connections) = pair(seed);
            for (rank, connection) in connections.into_iter().enumerate() {
                let call = Signature::new(Collective::AllReduce, 1, DataType::F32);
                (0..2).for_each(|_| simulation.processes[rank].history.start(&call, 1));
                let digests = Message::Digests { first: 1 + rank as u64, digests: vec![0] };
                simulation.give(rank, Event::Received(connection, digests));
            }
            simulation.run_for(3 * SECOND);
            for (_, process) in simulation.ranks() {
                assert!(process.failure().is_some_and(|(_, why)| why.contains("differ in")));
            }
        }
    }

    #[test]
    fn a_rank_that_says_goodbye_is_not_dialled_again_whatever_it_said() {
        let (mut simulation, connections) = pair(0);
        simulation.set_health(1, Health::Stopped);
        let opened = simulation.world.connections;
        simulation.give(0, Event::Received(connections[0], Message::Goodbye(Vec::new())));
        simulation.run_for(SECOND);
        assert_eq!(simulation.world.connections, opened);
    }
}
