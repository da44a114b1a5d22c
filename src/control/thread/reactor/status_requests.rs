//! Answers `oxccl status`, by having one member of each communicator poll the others.

use super::Reactor;
use crate::control::Status;
use crate::control::logic::{ConnectionId, Event, Message, Request};

pub struct StatusRequest {
    id: ConnectionId,
    /// The members that have yet to report.
    awaited: Vec<u64>,
    statuses: Vec<Status>,
}

impl Reactor {
    pub(super) fn request_status(&mut self, id: ConnectionId, mut known: Vec<u64>) {
        let mut awaited = Vec::new();
        for (&tag, hosted) in &self.actors {
            if let Some(communicator) = hosted.communicator.filter(|own| !known.contains(own)) {
                known.push(communicator);
                awaited.push(tag);
                self.events.push_back((tag, Event::Asked(Request::Status)));
            }
        }
        self.status_requests.push(StatusRequest { id, awaited, statuses: Vec::new() });
        self.answer_status_requests();
    }

    /// Takes a member's report, which is empty if the member has ended.
    pub(super) fn take_statuses(&mut self, tag: u64, report: &[Status]) {
        for StatusRequest { awaited, statuses, .. } in &mut self.status_requests {
            if awaited.extract_if(.., |other| *other == tag).count() > 0 {
                for status in report {
                    if statuses.iter().all(|known| known.identity.id != status.identity.id) {
                        statuses.push(status.clone());
                    }
                }
            }
        }
        self.answer_status_requests();
    }

    fn answer_status_requests(&mut self) {
        let ready: Vec<_> =
            self.status_requests.extract_if(.., |request| request.awaited.is_empty()).collect();
        for StatusRequest { id, statuses, .. } in ready {
            self.send(id, Message::Statuses(statuses));
        }
    }
}
