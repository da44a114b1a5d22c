//! Looks at the rank's calls about once a second: do they match its neighbours', and do they move?

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Member;
use super::inquiry::{self, Purpose};
use crate::base::error::{Code, Error};
use crate::control::history::{Entry, Progress};
use crate::control::logic::message::{Answer, News, Question, Record};
use crate::control::logic::poll::{Poll, digests_up_to, first_difference};
use crate::control::logic::{
    ConnectionId, Message, REPORT_TIMEOUT, STALL_WARNING, World, earliest,
};
use crate::control::status::disagreement;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Once a rank has left, any call may be one that waits for it in vain.
const LOOK_OFTEN: Duration = Duration::from_millis(250);
/// A rank whose call has not moved for this long has the ring closed past silent ranks, in case one
/// of those alone has seen a death or a departure. It does so again at this interval.
const STALL: Duration = Duration::from_secs(1);
/// How long a failed call waits for a better account than its own.
const INVESTIGATION_TIMEOUT: Duration = Duration::from_secs(2);
/// How long an echo of another rank's failure waits for that rank's account.
const ECHO_TIMEOUT: Duration = INVESTIGATION_TIMEOUT.saturating_add(Duration::from_millis(250));
/// How often a poll is repeated if one of two ranks that are known to differ did not show its call.
const MAX_REPEATS: u8 = 2;
/// Two ranks that suspect different calls can each cut the other's poll short, without end.
const MAX_OTHER_POLLS: u8 = 8;
/// The rank that follows a timeout to its cause ends this much sooner than those that wait for it.
const REPORTERS_LEAD: Duration = Duration::from_millis(250);

pub struct Watch {
    look_at: Instant,
    /// The progress last seen, and since when it has been so.
    seen: ([Progress; 2], Instant),
    /// How far its requests had moved, if it was stalled on one and in no call.
    seen_request: Option<u64>,
    has_warned: bool,
    /// The latest round of news of a stall, and when it came.
    stall: Option<(u64, Instant)>,
    pub poll: Poll,
    pub wants_warning: bool,
    wants_status: bool,
    pub wants_report: bool,
    /// Whether a poll is to show if the rank waits for one that has vanished.
    misses_vanished: bool,
    /// Whether a poll is to show if a stalled rank is kept from this one's meeting.
    doubts_meeting: bool,
    is_exchange_overdue: bool,
    /// The first call known to differ from another rank's, and that rank.
    suspect: Option<(u64, u32)>,
    repeats: u8,
    other_polls: u8,
    investigation: Option<Investigation>,
}

/// An error of this rank, whose cause may lie elsewhere.
struct Investigation {
    error: Error,
    needs_poll: bool,
    closes_at: Instant,
}

impl Watch {
    pub fn new(now: Instant) -> Self {
        Self {
            look_at: now + LOOK_EVERY,
            seen: (Default::default(), now),
            seen_request: None,
            has_warned: false,
            stall: None,
            poll: Poll::default(),
            wants_warning: false,
            wants_status: false,
            wants_report: false,
            misses_vanished: false,
            doubts_meeting: false,
            is_exchange_overdue: false,
            suspect: None,
            repeats: 0,
            other_polls: 0,
            investigation: None,
        }
    }

    pub fn is_polling(&self) -> bool {
        self.poll.closes_at.is_some()
    }

    pub fn has_heard_of_stall(&self, world: &World) -> bool {
        self.stall.is_some_and(|(_, at)| world.now - at < STALL)
    }

    pub fn look_soon(&mut self, world: &World) {
        self.look_at = self.look_at.min(world.after(LOOK_OFTEN));
    }

    pub fn want_status(&mut self) {
        self.wants_status = true;
    }

    pub fn investigate(&mut self, error: Error, world: &World) {
        // The rank that a remote error comes from has the account, and needs no asking.
        let needs_poll = error.code() != Code::Remote;
        let closes_at = world.after(match needs_poll {
            true => INVESTIGATION_TIMEOUT,
            false if error.is_echo() => ECHO_TIMEOUT,
            false => INVESTIGATION_TIMEOUT / 2,
        });
        self.investigation.get_or_insert(Investigation { error, needs_poll, closes_at });
        self.look_at = world.now;
    }

    pub fn has_timed_out(&self) -> bool {
        self.investigation.as_ref().is_some_and(|it| it.error.code() == Code::Timeout)
    }

    pub fn take_open_investigation(&mut self) -> Option<Error> {
        self.investigation
            .take()
            .map(|investigation| investigation.error)
            .filter(|error| !error.is_echo())
    }

    fn suspect(&mut self, call: u64, rank: u32) {
        self.suspect = self.suspect.into_iter().chain([(call, rank)]).min();
    }
}

impl Member {
    pub(super) fn watch_wakes_at(&self) -> Option<Instant> {
        let Watch { look_at, poll, investigation, is_exchange_overdue, .. } = &self.watch;
        let look_at = self.failure.is_none().then_some(*look_at);
        let exchange_ends = self.exchange.deadline.filter(|_| !is_exchange_overdue);
        earliest([
            look_at,
            poll.closes_at,
            investigation.as_ref().map(|investigation| investigation.closes_at),
            exchange_ends,
        ])
    }

    pub(super) fn keep_watch(&mut self, world: &mut World) {
        self.watch.is_exchange_overdue = world.has_passed(self.exchange.deadline);
        if self.failure.is_none() && self.watch.look_at <= world.now {
            self.look(world);
        }
        // It takes two rounds, since a poll that closes may leave a question, and a lone rank's
        // closes at once.
        for _ in 0..2 {
            if !self.watch.is_polling() {
                self.ask(world);
            }
            if self.watch.poll.close(self.roster.ranks(), &self.mesh.gone, world) {
                self.conclude(world);
            }
        }
        self.close_inquiries(world);
        let is_over = |investigation: &mut Investigation| {
            investigation.closes_at <= world.now || self.failure.is_some()
        };
        if let Some(investigation) =
            self.watch.investigation.take_if(is_over).filter(|_| self.failure.is_none())
        {
            self.fail_everywhere(investigation.error, world);
        }
    }

    fn look(&mut self, world: &mut World) {
        self.tell_retirement(world);
        let all_take_part = self.mesh.gone.is_empty() && self.departures.retired.is_empty();
        self.watch.look_at = world.after(if all_take_part { LOOK_EVERY } else { LOOK_OFTEN });
        let (progress, still_for) = self.observe(world);
        self.offer_digest(world);
        let is_at_meeting = self.waits_at().is_some();
        self.as_sibling(world).into_iter().for_each(|own| own.is_at_meeting = is_at_meeting);
        if self.history.is_interrupted() {
            return;
        }
        if let Some(error) = self.abandonment() {
            return self.announce(error, world);
        }
        let is_busy = progress.iter().any(|progress| progress.is_busy());
        let waits = is_busy || self.watch.seen_request.is_some();
        self.watch.wants_warning |= waits && still_for >= STALL_WARNING && !self.watch.has_warned;
        let is_stalled = is_busy && still_for >= STALL;
        self.watch.misses_vanished = is_stalled && self.needed_but_vanished(world).is_some();
        if is_stalled && !self.watch.has_heard_of_stall(world) {
            let round = self.watch.stall.map_or(0, |(round, _)| round.saturating_add(1));
            self.hear(News::Stall(round), None, world);
        }
    }

    pub(super) fn hear_of_stall(&mut self, round: u64, world: &World) -> bool {
        let is_new = self.watch.stall.is_none_or(|(latest, _)| round > latest);
        if is_new {
            self.watch.stall = Some((round, world.now));
            self.watch.doubts_meeting |=
                !self.history.is_interrupted() && self.waits_at().is_some();
            self.mesh.forget(|news| matches!(news, News::Stall(_)));
        }
        is_new
    }

    /// The rank's progress, and for how long that has not changed.
    pub(super) fn observe(&mut self, world: &World) -> ([Progress; 2], Duration) {
        let progress = self.history.progress();
        let request = self.history.callers.request(world.now).map(|wait| wait.events);
        let request = request.filter(|_| !progress.iter().any(|it| it.is_busy()));
        if (progress, request) != (self.watch.seen.0, self.watch.seen_request) {
            self.watch.seen_request = request;
            (self.watch.seen, self.watch.has_warned) = ((progress, world.now), false);
            (self.watch.wants_warning, self.watch.misses_vanished) = (false, false);
        }
        (progress, world.now - self.watch.seen.1)
    }

    /// Of two ranks, the one that is ahead can check the other's last call.
    fn offer_digest(&mut self, world: &mut World) {
        let Some(last) = self.history.last() else {
            return;
        };
        for neighbour in &mut self.mesh.neighbours {
            if let (compared, false) = neighbour.compared
                && compared < last.number
            {
                world.send(neighbour.connection, Message::Compare(last.number, last.digest));
                neighbour.compared = (last.number, true);
            }
        }
    }

    pub(super) fn compare(
        &mut self,
        connection: ConnectionId,
        call: u64,
        digest: u64,
        world: &mut World,
    ) {
        let differs = self.history.entry(call).is_some_and(|own| own.digest != digest);
        let (first, digests) =
            if differs { digests_up_to(&self.history, call) } else { (0, vec![]) };
        world.send(connection, Message::Digests { first, digests });
    }

    pub(super) fn compared(&mut self, connection: ConnectionId, first: u64, digests: &[u64]) {
        let Some(neighbour) = self.mesh.find(connection) else { return };
        neighbour.compared.1 = false;
        // Ranks that make a million calls a second may have forgotten those calls by now.
        let offered = (first > 0).then_some(neighbour.compared.0);
        if let Some(call) = first_difference(&self.history, first, digests).or(offered) {
            self.watch.suspect(call, neighbour.rank);
        }
    }

    pub(super) fn check_last_call(&mut self, rank: u32, record: &Record) {
        let Some(theirs) = record.last_call else { return };
        if let Some(call) = first_difference(&self.history, theirs.number, &[theirs.digest]) {
            self.watch.suspect(call, rank);
        }
    }

    fn ask(&mut self, world: &mut World) {
        let watch = &self.watch;
        let is_sound = self.failure.is_none();
        let call = match watch.suspect {
            Some((call, _)) if is_sound => Some(call),
            _ if is_sound
                && watch
                    .investigation
                    .as_ref()
                    .is_some_and(|investigation| investigation.needs_poll) =>
            {
                Some(self.history.progress()[0].finished + 1)
            }
            _ if watch.wants_status
                || watch.wants_report
                || !self.inquiries.arrived.is_empty()
                || is_sound
                    && (watch.wants_warning
                        || watch.is_exchange_overdue
                        || watch.doubts_meeting
                        || watch.misses_vanished) =>
            {
                None
            }
            _ => return,
        };
        self.answer(Question { round: watch.poll.question.round.saturating_add(1), call }, world);
    }

    /// Opens a poll with this rank's answer.
    fn answer(&mut self, question: Question, world: &mut World) {
        let answer = Arc::new(self.account(question, world));
        self.watch.poll = Poll::open(question, world);
        self.watch.poll.answers.insert(self.rank, answer.clone());
        self.mesh.forget(|news| matches!(news, News::Answer(_)));
        self.mesh.spread(News::Answer(answer), None);
        self.offer_digest(world);
    }

    pub(super) fn hear_answer(&mut self, answer: &Arc<Answer>, world: &mut World) -> bool {
        if answer.question.supersedes(self.watch.poll.question) {
            self.answer(answer.question, world);
        }
        let (poll, rank) = (&mut self.watch.poll, answer.position.rank);
        answer.question == poll.question
            && rank < self.roster.ranks()
            && poll.answers.insert(rank, answer.clone()).is_none()
    }

    fn conclude(&mut self, world: &mut World) {
        if std::mem::take(&mut self.watch.wants_status) {
            self.inquire(Purpose::Status, &self.status(), world.after(inquiry::TIMEOUT), world);
        }
        if std::mem::take(&mut self.watch.wants_report) {
            // The poll may have taken a second of the time.
            self.inquire(Purpose::Report, &self.status(), world.after(REPORT_TIMEOUT / 2), world);
        }
        self.return_errands(world);
        // Another rank may have concluded first, but its failure ends no split.
        if std::mem::take(&mut self.watch.doubts_meeting)
            && let Some(error) = self.blame_absentee(&self.watch.poll)
        {
            self.children.blocking_split().inspect(|&child| self.children.fail_wait(child, &error));
            return self.announce(error, world);
        }
        if self.failure.is_some() {
            return;
        }
        let entries = self.watch.poll.entries(&self.mesh.gone);
        if let Some(mismatch) = self.mismatch(&entries) {
            return self.announce(Error::new(Code::InvalidUsage, mismatch), world);
        }
        if std::mem::take(&mut self.watch.misses_vanished)
            && let Some(error) = self.blame_vanished(&self.status(), world)
        {
            return self.announce(error, world);
        }
        if let Some(reporter) = self.watch.poll.reporter(|answer| answer.wants_warning) {
            if reporter == self.rank {
                self.inquire(
                    Purpose::Warning,
                    &self.status(),
                    world.after(inquiry::TIMEOUT),
                    world,
                );
            }
            (self.watch.wants_warning, self.watch.has_warned) = (false, true);
        }
        if self.watch.is_exchange_overdue {
            let absent = self.status().absent_from(self.exchange.contributed);
            let absent = if absent.is_empty() { "a rank".into() } else { absent.to_string() };
            let timeout = self.config.check_in.timeout;
            let message = format!("{absent} did not answer within {timeout:?} (OXCCL_TIMEOUT)");
            return self.announce(Error::new(Code::Timeout, message), world);
        }
        let mut digests = entries.values().map(|entry| entry.digest);
        let differ_earlier =
            digests.next().is_some_and(|first| digests.any(|other| other != first));
        self.close_investigation(differ_earlier, world);
    }

    fn mismatch(&mut self, entries: &BTreeMap<u32, Entry>) -> Option<String> {
        let asked = self.watch.poll.question.call;
        disagreement(entries.iter().map(|(rank, entry)| (*rank, *entry))).or_else(|| {
            let (call, rank) = self.watch.suspect?;
            if Some(call) != asked && self.watch.other_polls < MAX_OTHER_POLLS {
                self.watch.other_polls += 1;
                return None;
            }
            let own = self.rank;
            let has_both = [own, rank].iter().all(|rank| entries.contains_key(rank));
            if !has_both && self.watch.repeats < MAX_REPEATS {
                self.watch.repeats += 1;
                return None;
            }
            Some(format!("ranks {own} and {rank} differ in the arguments or plan of call {call} or an earlier one"))
        })
    }

    /// If ranks differ in another call than the one in question, neighbours are about to find which.
    /// And a link may have broken because of a rank that has answered, but is about to leave.
    fn close_investigation(&mut self, differ_earlier: bool, world: &mut World) {
        let was_asked = self.watch.poll.question.call.is_some();
        let Some(investigation) = self
            .watch
            .investigation
            .as_mut()
            .filter(|investigation| investigation.needs_poll && was_asked)
        else {
            return;
        };
        investigation.needs_poll = false;
        if differ_earlier || matches!(investigation.error.code(), Code::InvalidUsage | Code::System)
        {
            investigation.closes_at =
                investigation.closes_at.min(world.after(INVESTIGATION_TIMEOUT / 2));
            return;
        }
        let (error, closes_at) = (investigation.error.clone(), investigation.closes_at);
        if error.code() != Code::Timeout {
            return self.fail_everywhere(error, world);
        }
        // If there are waits to follow, one rank does so for all that have timed out.
        let (status, reporter) = (self.status(), self.watch.poll.reporter(|it| it.has_timed_out));
        if reporter.is_none_or(|rank| rank == self.rank) || status.holds().is_empty() {
            self.inquire(
                Purpose::Timeout(error.clone()),
                &status,
                closes_at - REPORTERS_LEAD,
                world,
            );
        }
        if let Some(investigation) = &mut self.watch.investigation {
            investigation.error = inquiry::explained(&error, vec![status]);
        }
    }
}
