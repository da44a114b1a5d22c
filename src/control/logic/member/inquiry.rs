//! Collects the statuses of the communicators in which the ranks that others wait for are held.
//!
//! The asker has neither the addresses nor the secrets of those. So its errand goes from member to member:
//! over a connection within a communicator, and within the process from one to the next.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Member;
use crate::base::error::{Code, Error};
use crate::control::logic::message::Errand;
use crate::control::logic::{Action, Message, Notice, Request, STALL_WARNING, World, earliest};
use crate::control::status::Place;
use crate::control::{Diagnosis, Status};

/// This allows for a stopped rank in each of several polls.
pub const TIMEOUT: Duration = Duration::from_secs(3);
/// Any one chain leads to a root cause, so only some of a large job's are followed.
const MAX_BRANCHES: usize = 16;
const MAX_COMMUNICATORS: usize = 256;

pub enum Purpose {
    Status,
    Report,
    Warning,
    Timeout(Error),
}

struct Inquiry {
    purpose: Purpose,
    /// That of the asker's own communicator is the first.
    statuses: Vec<Status>,
    /// The communicators that have yet to report.
    awaited: BTreeSet<u64>,
    ends_at: Instant,
}

#[derive(Default)]
pub struct Inquiries {
    open: Vec<Inquiry>,
    /// The errands that have arrived, and wait for this rank's poll.
    pub arrived: Vec<Errand>,
}

impl Inquiries {
    pub fn wake_at(&self) -> Option<Instant> {
        earliest(self.open.iter().map(|inquiry| Some(inquiry.ends_at)))
    }
}

impl Inquiry {
    /// Adds a status, and gives the errands that it calls for. `way` leads back from its sender.
    fn add(&mut self, status: &Status, way: &[Place]) -> Vec<Errand> {
        self.statuses.push(status.clone());
        let mut errands = Vec::new();
        for (rank, hold) in status.holds() {
            let id = hold.communicator.id;
            if errands.len() < MAX_BRANCHES
                && self.statuses.len() + self.awaited.len() < MAX_COMMUNICATORS
                && self.statuses.iter().all(|known| known.identity.id != id)
                && self.awaited.insert(id)
            {
                let mut ahead = [&[hold.place(), status.place(rank)], way].concat();
                ahead.dedup();
                // The last is the asker itself.
                ahead.pop();
                errands.push(Errand { ahead, behind: Vec::new(), status: None });
            }
        }
        errands
    }
}

impl Member {
    /// Starts from the `status` of the poll that has just closed.
    pub(super) fn inquire(
        &mut self,
        purpose: Purpose,
        status: &Status,
        ends_at: Instant,
        world: &mut World,
    ) {
        let mut inquiry = Inquiry { purpose, statuses: vec![], awaited: BTreeSet::new(), ends_at };
        let errands = inquiry.add(status, &[self.place()]);
        self.inquiries.open.push(inquiry);
        errands.into_iter().for_each(|errand| self.carry(errand, world));
    }

    pub(super) fn carry(&mut self, mut errand: Errand, world: &mut World) {
        errand.behind.push(self.place());
        match (errand.ahead.pop(), &errand.status) {
            (Some(next), _) if next.communicator != self.identity.id => {
                let sibling = world.siblings.members.get(&(self.process(), next));
                let ask = sibling.map(|it| Action::Ask(it.tag, Request::Carry(errand)));
                world.actions.extend(ask);
            }
            (Some(next), _) if next.rank < self.roster.ranks() => {
                world.dial(self.roster.contact(next.rank), Message::Errand(errand));
            }
            (Some(_), _) => {}
            (None, None) => self.inquiries.arrived.push(errand),
            (None, Some(status)) => {
                let mut errands = Vec::new();
                for inquiry in &mut self.inquiries.open {
                    if inquiry.awaited.remove(&status.identity.id) {
                        errands.extend(inquiry.add(status, &errand.behind));
                    }
                }
                errands.into_iter().for_each(|errand| self.carry(errand, world));
            }
        }
    }

    /// Sends the status of the poll that has just closed back the way that each errand came.
    pub(super) fn return_errands(&mut self, world: &mut World) {
        let mut status = None;
        for Errand { behind: mut ahead, .. } in std::mem::take(&mut self.inquiries.arrived) {
            ahead.pop();
            let status = Some(status.get_or_insert_with(|| Box::new(self.status())).clone());
            self.carry(Errand { ahead, behind: Vec::new(), status }, world);
        }
    }

    pub(super) fn close_inquiries(&mut self, world: &mut World) {
        let is_over = |it: &mut Inquiry| it.awaited.is_empty() || it.ends_at <= world.now;
        let over: Vec<_> = self.inquiries.open.extract_if(.., is_over).collect();
        for Inquiry { purpose, statuses, .. } in over {
            match purpose {
                Purpose::Status => world.notify(Notice::Statuses(statuses)),
                Purpose::Report => world.notify(Notice::Report(Diagnosis::new(statuses).report())),
                _ if self.failure.is_some() => {}
                Purpose::Warning => {
                    let report = Diagnosis::new(statuses).report();
                    let warning = format!("nothing has finished for {STALL_WARNING:?}: {report}");
                    world.notify(Notice::Warning(warning));
                }
                Purpose::Timeout(error) => self.fail_everywhere(explained(&error, statuses), world),
            }
        }
    }
}

pub fn explained(timeout: &Error, statuses: Vec<Status>) -> Error {
    Error::new(Code::Timeout, format!("{timeout}: {}", Diagnosis::new(statuses).report()))
}
