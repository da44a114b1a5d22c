//! The control plane's decisions, as state machines with no sockets and no clock of their own.
//!
//! A [`Root`] introduces the ranks to each other. A [`Node`] is one rank: it first joins through
//! the root, and is then a member that keeps a few connections to other members. Whoever runs an
//! [`Actor`] gives it each [`Event`] with a [`World`], and then carries out the [`Action`]s left
//! there.

mod exchange;
mod joining;
mod member;
mod mesh;
mod message;
mod outbox;
mod per_rank;
mod poll;
mod refused_init;
mod root;
mod siblings;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code, reason = "tests use the rest"))]
mod simulation;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use joining::{JoinConfig, Node, RootKind};
pub use message::{
    CheckIn, Errand, Files, Gathered, Mail, Manner, Meeting, Message, RefusedInit, SplitKey,
};
pub use refused_init::Reporter;
pub use root::Root;
#[cfg(fuzzing)]
pub use simulation::fuzz;

use super::address::{Contact, Roster};
use super::{Children, History, Identity, Refusals, Status};
use crate::base::error::{Error, Result};
use siblings::Siblings;

/// How long a wait lasts before it draws a warning.
const STALL_WARNING: Duration = Duration::from_secs(60);
/// A [`Request::Report`] is answered within this.
pub const REPORT_TIMEOUT: Duration = Duration::from_millis(2500);
/// How long a rank has to repeat a refused call, from when another has made it.
const REFUSAL_GRACE: Duration = Duration::from_secs(3);

/// A connection between two actors. Messages arrive in order, and only after both ends are proved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

pub enum Event {
    /// A message came on a connection that the actor dialled, or is the first sign of one that
    /// another did.
    Received(ConnectionId, Message),
    Closed(ConnectionId, Closure),
    Asked(Request),
    /// The process cannot take connections, for want of descriptors or memory.
    Starved(String),
    /// The time that [`Actor::wake_at`] gave has come.
    Tick,
}

#[derive(Clone, Debug)]
pub struct Closure {
    pub kind: ClosureKind,
    /// The address and the system's error.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClosureKind {
    /// The other end closed a connection that worked, or its process ended.
    Ended,
    /// Nothing listens at the address.
    Refused,
    /// The process is there, but has no such actor.
    Unknown,
    /// The host does not answer.
    Unreachable,
    /// The other end has another secret, version or user.
    Denied,
    /// This process lacks what a connection takes.
    Starved,
}

/// What the rank's other threads ask of its actor.
pub enum Request {
    /// Adds to an exchange, which [`Notice::Gathered`] then answers.
    Contribute(Vec<u8>, Files),
    Post(u32, Mail),
    /// Fails the communicator on all ranks at once.
    Fail(Error),
    /// Fails it after asking the other ranks, which may show the deeper cause.
    Investigate(Error),
    /// Fails the exchanges that this rank will now miss. The other ranks get a moment to come to
    /// the same error by themselves.
    GiveUp(Error),
    /// Says what the communicator and its ranks are called.
    Introduce(Arc<Identity>),
    /// Polls all ranks and follows their waits, which [`Notice::Statuses`] then answers.
    Status,
    /// The same for a wait that has timed out, which [`Notice::Report`] then answers.
    Report,
    /// Another member of the process hands this on.
    Carry(Errand),
    /// The rank was refused a call, or has begun to wait for a child.
    CheckRefusals,
    /// The rank is still waiting for a meeting to open, and its history shows all its calls.
    Wait(Meeting),
    /// The rank will make no more calls, although it stays a member.
    Retire(Manner),
    Leave(Manner),
}

/// What an actor tells the rank's other threads.
pub enum Notice {
    /// A first [`Notice::Gathered`] follows this, once all ranks are connected.
    Joined {
        rank: u32,
        roster: Arc<Roster>,
        history: Arc<History>,
        refusals: Arc<Refusals>,
        children: Arc<Children>,
    },
    Gathered(Result<Gathered>),
    Mail(u32, Mail),
    /// A rank is out of the communicator, for whatever cause.
    Gone(u32),
    /// A rank will make no more calls.
    Retired(u32),
    Failed(Error),
    Warning(String),
    Report(String),
    /// The rank's own communicator comes first, and then those that it waits for.
    Statuses(Vec<Status>),
}

pub enum Action {
    Dial(ConnectionId, Contact),
    /// Does nothing on a connection that is closed.
    Send(ConnectionId, Message),
    Close(ConnectionId),
    Notify(Notice),
    /// Goes to the actor of this process that has this tag.
    Ask(u64, Request),
}

pub trait Actor: Send {
    fn handle(&mut self, event: Event, world: &mut World);
    fn wake_at(&self) -> Option<Instant>;
    /// Once an actor is done, its connections are closed and it gets no more events.
    fn is_done(&self) -> bool;
}

pub struct World {
    pub now: Instant,
    pub actions: Vec<Action>,
    connections: u64,
    siblings: Siblings,
}

impl World {
    pub fn new(now: Instant) -> Self {
        Self { now, actions: Vec::new(), connections: 0, siblings: Siblings::default() }
    }

    pub fn new_connection(&mut self) -> ConnectionId {
        self.connections += 1;
        ConnectionId(self.connections)
    }

    fn after(&self, delay: Duration) -> Instant {
        self.now + delay
    }

    fn has_passed(&self, time: Option<Instant>) -> bool {
        time.is_some_and(|time| time <= self.now)
    }

    fn dial(&mut self, contact: Contact, first: Message) -> ConnectionId {
        let connection = self.new_connection();
        self.actions.push(Action::Dial(connection, contact));
        self.send(connection, first);
        connection
    }

    fn send(&mut self, connection: ConnectionId, message: Message) {
        self.actions.push(Action::Send(connection, message));
    }

    fn close(&mut self, connection: ConnectionId) {
        self.actions.push(Action::Close(connection));
    }

    fn send_and_close(&mut self, connection: ConnectionId, last: Message) {
        self.send(connection, last);
        self.close(connection);
    }

    fn notify(&mut self, notice: Notice) {
        self.actions.push(Action::Notify(notice));
    }
}

fn earliest(times: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    times.into_iter().flatten().min()
}

impl Closure {
    /// Explains a connection to `whom` that never worked.
    fn unreached(&self, whom: impl std::fmt::Display) -> String {
        let advice = match self.kind {
            ClosureKind::Ended => "it has exited or given up, or the connection was cut",
            ClosureKind::Unknown => "it has exited or given up",
            ClosureKind::Refused => {
                "it has exited, or a firewall is in the way (see NCCL_SOCKET_IFNAME and \
                 OXCCL_PORT_RANGE)"
            }
            ClosureKind::Unreachable => {
                "NCCL_SOCKET_IFNAME chooses the interface, and OXCCL_PORT_RANGE the ports"
            }
            ClosureKind::Denied => "ranks need one version of oxccl, one user and one OXCCL_SECRET",
            ClosureKind::Starved => "see `ulimit -n`",
        };
        format!("cannot reach {whom} {}; {advice}", self.cause)
    }
}
