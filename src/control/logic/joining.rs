//! A rank from its first word with the root until it knows all addresses.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::member::Member;
use super::{
    Actor, CheckIn, Closure, ClosureKind, ConnectionId, Event, Message, Notice, Request,
    STALL_WARNING, World, earliest,
};
use crate::base::error::{Code, Error};
use crate::control::address::Contact;

/// Ranks outwait the root by this, so that its account of who is missing reaches them.
const ROOT_GRACE: Duration = Duration::from_secs(4);
/// How long a rank that gives up tries to say so.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RootKind {
    /// It has been there since the id was made.
    Running,
    /// Rank 0 starts it, in a process that is known to have been listening.
    InKnownProcess,
    /// Rank 0 starts it at an agreed address, and may itself not have started yet.
    AtFixedAddress,
}

#[derive(Clone)]
pub struct JoinConfig {
    pub root: Contact,
    pub root_kind: RootKind,
    pub check_in: CheckIn,
    /// How `oxccl status` shows the rank.
    pub host_name: String,
    pub process_id: u32,
}

/// One rank of one communicator. It starts with its first event.
pub struct Node(Stage);

enum Stage {
    Joiner(Box<Joiner>),
    Member(Box<Member>),
}

impl Node {
    pub fn new(config: JoinConfig, now: Instant) -> Self {
        Self(Stage::Joiner(Box::new(Joiner {
            deadline: now + config.check_in.timeout,
            config,
            since: now,
            has_warned: false,
            connection: None,
            dial_at: Some(now),
            is_checked_in: false,
            last_closure: None,
            early: Vec::new(),
            is_withdrawing: false,
            is_done: false,
        })))
    }
}

impl Actor for Node {
    fn handle(&mut self, event: Event, world: &mut World) {
        if let Stage::Joiner(joiner) = &self.0 {
            world.siblings.joiners.remove(&joiner.key());
        }
        match (&mut self.0, event) {
            (Stage::Member(member), event) => member.handle(event, world),
            (
                Stage::Joiner(joiner),
                Event::Received(connection, Message::Welcome { rank, roster }),
            ) if rank < roster.ranks() && !joiner.is_withdrawing => {
                joiner.connection.into_iter().for_each(|connection| world.close(connection));
                let mut member = Member::new(&joiner.config, rank, roster, connection, world);
                joiner.early.drain(..).for_each(|event| member.handle(event, world));
                self.0 = Stage::Member(Box::new(member));
            }
            (Stage::Joiner(joiner), event) => {
                joiner.handle(event, world);
                world.siblings.joiners.extend((!joiner.is_done).then(|| joiner.key()));
            }
        }
    }

    fn wake_at(&self) -> Option<Instant> {
        match &self.0 {
            Stage::Joiner(joiner) => earliest([joiner.dial_at, Some(joiner.deadline)]),
            Stage::Member(member) => member.wake_at(),
        }
    }

    fn is_done(&self) -> bool {
        match &self.0 {
            Stage::Joiner(joiner) => joiner.is_done,
            Stage::Member(member) => member.is_done(),
        }
    }
}

struct Joiner {
    config: JoinConfig,
    since: Instant,
    has_warned: bool,
    deadline: Instant,
    /// The connection to the root, while one is open.
    connection: Option<ConnectionId>,
    dial_at: Option<Instant>,
    is_checked_in: bool,
    last_closure: Option<Closure>,
    /// The events from members that were welcomed sooner.
    early: Vec<Event>,
    is_withdrawing: bool,
    is_done: bool,
}

impl Joiner {
    fn key(&self) -> (u64, u64) {
        (self.config.check_in.thread, self.config.check_in.contact.tag)
    }

    fn handle(&mut self, event: Event, world: &mut World) {
        match event {
            Event::Received(connection, Message::Refusal(error)) => {
                world.close(connection);
                self.fail(error, world);
            }
            Event::Received(connection, _) if self.connection == Some(connection) => {
                world.close(connection);
                self.acknowledged(world);
            }
            Event::Received(connection, Message::Welcome { .. }) => world.close(connection),
            Event::Closed(connection, closure) if self.connection == Some(connection) => {
                self.lost_root(closure, world)
            }
            Event::Received(..) | Event::Closed(..) => self.early.push(event),
            Event::Asked(Request::GiveUp(error)) => self.withdraw(error, world),
            Event::Asked(Request::Leave(_)) => {
                self.withdraw(Error::new(Code::Remote, "it has exited or given up"), world);
            }
            Event::Starved(cause) => self.fail(Error::new(Code::System, cause), world),
            Event::Asked(_) | Event::Tick => {}
        }
        if self.deadline <= world.now {
            self.fail(self.overdue(), world);
        }
        if !self.is_done && self.dial_at.take_if(|at| *at <= world.now).is_some() {
            let message = match self.is_checked_in {
                true => Message::Ping,
                false => Message::CheckIn(self.config.check_in.clone()),
            };
            self.connection = Some(world.dial(self.config.root, message));
        }
    }

    fn acknowledged(&mut self, world: &World) {
        self.is_done |= self.is_withdrawing;
        if !std::mem::replace(&mut self.is_checked_in, true) {
            self.deadline = world.after(self.config.check_in.timeout + ROOT_GRACE);
        }
        (self.connection, self.dial_at) = (None, Some(world.after(self.longest_pause())));
    }

    /// Keeps the root's load under a thousand connections a second.
    fn longest_pause(&self) -> Duration {
        Duration::from_millis(500 + u64::from(self.config.check_in.ranks.min(10_000)))
    }

    fn lost_root(&mut self, closure: Closure, world: &mut World) {
        use {ClosureKind::*, RootKind::*};

        self.connection = None;
        let may_yet_come = match (self.config.root_kind, closure.kind) {
            _ if self.is_withdrawing => false,
            // The next attempt shows what has become of it.
            (_, Ended) => true,
            _ if self.is_checked_in => false,
            (InKnownProcess, Unknown) | (AtFixedAddress, Unknown | Refused | Unreachable) => true,
            _ => false,
        };
        if may_yet_come {
            // There is no root to say who is missing.
            if world.now - self.since >= STALL_WARNING
                && !std::mem::replace(&mut self.has_warned, true)
            {
                let (root, cause) = (self.root_name(), &closure.cause);
                world.notify(Notice::Warning(format!(
                    "init has waited {STALL_WARNING:?} for {root} {cause}"
                )));
            }
            let pause = ((world.now - self.since) / 8)
                .clamp(Duration::from_millis(1), self.longest_pause());
            (self.dial_at, self.last_closure) = (Some(world.after(pause)), Some(closure));
            return;
        }
        let code = match closure.kind {
            Denied => Code::InvalidUsage,
            Starved | Unreachable => Code::System,
            Ended | Refused | Unknown => Code::Remote,
        };
        let mut message = closure.unreached(self.root_name());
        if self.config.root_kind == Running && code == Code::Remote && !self.is_checked_in {
            message += "; an id serves one init, and only while that process lives";
        }
        self.fail(Error::new(code, message), world);
    }

    fn root_name(&self) -> &'static str {
        match self.config.root_kind {
            RootKind::Running => "the process that made the unique id",
            RootKind::InKnownProcess | RootKind::AtFixedAddress => "rank 0",
        }
    }

    fn overdue(&self) -> Error {
        let (timeout, root) = (self.config.check_in.timeout, self.root_name());
        let message = match &self.last_closure {
            _ if self.is_checked_in => {
                format!("not all ranks joined within {timeout:?} (OXCCL_TIMEOUT)")
            }
            Some(Closure { cause, .. }) => {
                format!(
                    "{root} did not join within {timeout:?} (OXCCL_TIMEOUT); it was sought {cause}"
                )
            }
            None => format!("{root} did not answer within {timeout:?} (OXCCL_TIMEOUT)"),
        };
        Error::new(Code::Timeout, message)
    }

    fn fail(&mut self, error: Error, world: &mut World) {
        if !std::mem::replace(&mut self.is_done, true) {
            world.notify(Notice::Gathered(Err(error)));
        }
    }

    /// Checks in once more, with the error.
    fn withdraw(&mut self, error: Error, world: &mut World) {
        if std::mem::replace(&mut self.is_withdrawing, true) {
            return;
        }
        let check_in = &mut self.config.check_in;
        let error = Error::new(Code::Remote, format!("rank {} failed: {error}", check_in.rank));
        check_in.error.get_or_insert(error);
        self.connection.take().into_iter().for_each(|connection| world.close(connection));
        (self.is_checked_in, self.dial_at) = (false, Some(world.now));
        self.deadline = world.after(WITHDRAWAL_TIMEOUT);
    }
}
