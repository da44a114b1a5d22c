//! Answers `oxccl status`, by having one member of each communicator poll the others.

use super::Reactor;
use crate::control::Survey;
use crate::control::logic::{Event, Line, Message, Request};

pub struct Enquiry {
    line: Line,
    /// The members that have yet to report.
    awaited: Vec<u64>,
    surveys: Vec<Survey>,
}

impl Reactor {
    pub(super) fn enquire(&mut self, line: Line, mut known: Vec<u64>) {
        let mut awaited = Vec::new();
        for (&tag, resident) in &self.residents {
            if let Some(communicator) = resident.communicator.filter(|own| !known.contains(own)) {
                known.push(communicator);
                awaited.push(tag);
                self.events.push_back((tag, Event::Asked(Request::Survey)));
            }
        }
        self.enquiries.push(Enquiry { line, awaited, surveys: Vec::new() });
        self.answer_enquiries();
    }

    /// With no survey, the member has ended.
    pub(super) fn end_survey(&mut self, tag: u64, survey: Option<Survey>) {
        for Enquiry { awaited, surveys, .. } in &mut self.enquiries {
            if awaited.extract_if(.., |other| *other == tag).count() > 0 {
                surveys.extend(survey.clone());
            }
        }
        self.answer_enquiries();
    }

    fn answer_enquiries(&mut self) {
        let ready: Vec<_> =
            self.enquiries.extract_if(.., |enquiry| enquiry.awaited.is_empty()).collect();
        for Enquiry { line, surveys, .. } in ready {
            self.send(line, Message::Surveys(surveys));
        }
    }
}
