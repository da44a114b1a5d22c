//! A rank that knows all addresses: it exchanges, carries mail, and hears of every departure, death
//! and failure.

mod account;
mod departure;
mod inquiry;
mod meetings;
mod refusals;
mod watch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::exchange::{self, Branch, Exchange};
use super::mesh::Mesh;
use super::message::{Departure, Failure, News};
use super::outbox::Outbox;
use super::{
    Closure, ClosureKind, ConnectionId, Event, Files, Gathered, JoinConfig, Meeting, Message,
    Notice, Request, World, earliest,
};
use crate::base::error::{Code, Error};
use crate::control::address::Roster;
use crate::control::{Children, History, Identity, RankList, Refusals};
use departure::{Departures, Leaving};
use inquiry::Inquiries;
use refusals::RefusalWatch;
use watch::Watch;

/// A rank may end abruptly once its part is done. This lets the others finish theirs.
const GRACE: Duration = Duration::from_millis(500);

pub struct Member {
    rank: u32,
    roster: Arc<Roster>,
    identity: Arc<Identity>,
    history: Arc<History>,
    refusals: Arc<Refusals>,
    children: Arc<Children>,
    config: JoinConfig,
    /// Rank 0 keeps its connection to the root until all ranks are connected.
    root: Option<ConnectionId>,
    mesh: Mesh,
    exchange: Exchange,
    /// What the latest exchange opens, if the rank has waited long for it.
    meeting: Option<Meeting>,
    outbox: Outbox,
    watch: Watch,
    inquiries: Inquiries,
    refusal_watch: RefusalWatch,
    departures: Departures,
    /// How many exchanges can ever complete, and why no more.
    last_exchange: Option<(u64, Error)>,
    has_spread_failure: bool,
    /// The failure to come, once its grace is over.
    pending_failure: Option<(Instant, Error)>,
    /// A rank that init cannot reach is blamed then, unless a cause has been heard of.
    unreached: Option<(Instant, Error)>,
    failure: Option<Error>,
    leaving: Option<Leaving>,
    is_done: bool,
}

impl Member {
    /// The welcome came on `connection`.
    pub fn new(
        config: &JoinConfig,
        rank: u32,
        roster: Arc<Roster>,
        connection: ConnectionId,
        world: &mut World,
    ) -> Self {
        let (hosts, history) = (roster.hosts(), Arc::new(History::new(roster.ranks())));
        let (refusals, own_children) = (Arc::new(Refusals::new(history.clone())), Arc::default());
        world.notify(Notice::Joined {
            rank,
            roster: roster.clone(),
            history: history.clone(),
            refusals: refusals.clone(),
            children: Arc::clone(&own_children),
        });
        let mut mesh = Mesh::new(rank, roster.clone());
        let branch = |connection, other| Branch {
            connection,
            is_on_this_host: hosts.host_of(other) == hosts.host_of(rank),
        };
        let parent = exchange::parent(hosts, rank).map(|parent| {
            mesh.answer(connection, parent, world);
            branch(connection, parent)
        });
        let children = exchange::children(hosts, rank).into_iter().map(|child| {
            let welcome = Message::Welcome { rank: child, roster: roster.clone() };
            branch(mesh.dial(child, welcome, world), child)
        });
        let exchange = Exchange::new(parent, children.collect());
        let mut member = Self {
            rank,
            roster,
            identity: Arc::default(),
            history,
            refusals,
            children: own_children,
            config: config.clone(),
            root: parent.is_none().then_some(connection),
            mesh,
            exchange,
            meeting: None,
            outbox: Outbox::default(),
            watch: Watch::new(world.now),
            inquiries: Inquiries::default(),
            refusal_watch: RefusalWatch::default(),
            departures: Departures::default(),
            last_exchange: None,
            has_spread_failure: false,
            pending_failure: None,
            unreached: None,
            failure: None,
            leaving: None,
            is_done: false,
        };
        member.handle(Event::Asked(Request::Contribute(Vec::new(), Files::new())), world);
        member
    }

    pub fn handle(&mut self, event: Event, world: &mut World) {
        if self.leaving.is_some() {
            return self.wind_down(event, world);
        }
        match event {
            Event::Received(connection, message) => self.receive(connection, message, world),
            Event::Closed(connection, closure) => self.lose(connection, &closure, world),
            Event::Asked(Request::Leave(manner)) => return self.leave(manner, world),
            Event::Asked(request) => self.serve(request, world),
            Event::Starved(cause) if self.exchange.completed == 0 => {
                self.fail_everywhere(Error::new(Code::System, cause), world);
            }
            Event::Starved(_) | Event::Tick => {}
        }
        while let Some(silent) = self.mesh.take_overdue(world) {
            world.close(silent.connection);
            self.hear(News::Gone(silent.rank, death(silent.rank)), None, world);
        }
        if let Some((_, error)) = self.unreached.take_if(|(at, _)| *at <= world.now)
            && self.pending_failure.is_none()
            && self.last_exchange.is_none()
        {
            let failure = Failure { error, after_exchanges: Some(0) };
            self.hear(News::Failure(failure.into()), None, world);
        }
        if let Some((_, error)) = self.pending_failure.take_if(|(at, _)| *at <= world.now) {
            self.fail(error, world);
        }
        self.advance_mail(world);
        self.watch_refusals(world);
        self.keep_watch(world);
        let is_urgent = self.pending_failure.is_some()
            || self.failure.is_some()
            || self.watch.is_polling()
            || self.watch.has_heard_of_stall(world);
        self.mesh.advance(is_urgent, world);
        self.advance_exchange(world);
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let graces =
            [&self.pending_failure, &self.unreached].map(|grace| grace.as_ref().map(|(at, _)| *at));
        let parts = [
            self.mesh.wake_at(),
            self.outbox.wake_at(),
            self.watch_wakes_at(),
            self.inquiries.wake_at(),
        ];
        let staying =
            earliest(parts.into_iter().chain(graces).chain([self.refusal_watch.check_at]));
        self.leaving.as_ref().map(Leaving::wake_at).or(staying)
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    fn serve(&mut self, request: Request, world: &mut World) {
        match request {
            Request::Contribute(value, files) => {
                self.exchange.add(vec![(self.rank, value)], files);
                self.exchange.contributed += 1;
                self.meeting = None;
                self.refusals.count_exchange();
                self.exchange.deadline = Some(world.after(self.config.check_in.timeout));
            }
            Request::Post(to, mail) if to < self.roster.ranks() => self.outbox.post(to, mail),
            Request::Fail(error) => self.fail_everywhere(error, world),
            Request::GiveUp(error) => {
                let after_exchanges = Some(self.exchange.completed);
                let failure = Failure { error: self.quoted(&error), after_exchanges };
                self.hear(News::Failure(failure.into()), None, world);
            }
            Request::Investigate(error) => self.watch.investigate(error, world),
            Request::Introduce(identity) => self.introduce(identity, world),
            Request::Status => self.watch.want_status(),
            Request::Report => self.watch.wants_report = true,
            Request::Carry(errand) => self.carry(errand, world),
            Request::CheckRefusals => self.refusal_watch.check_soon(world),
            Request::Wait(meeting) => self.meeting = Some(meeting),
            Request::Retire(manner) => self.retire(manner, world),
            Request::Post(..) | Request::Leave(_) => {}
        }
    }

    fn receive(&mut self, connection: ConnectionId, message: Message, world: &mut World) {
        let (ranks, sender) =
            (self.roster.ranks(), self.mesh.find(connection).map(|other| other.rank));
        match (message, sender) {
            (Message::Received, Some(_)) => {
                if let Some(rank) = self.mesh.acknowledged(connection) {
                    self.announce(cut(self.rank, rank), world);
                }
            }
            (Message::Up(values, files), Some(_)) => self.exchange.add(values, files),
            (Message::Down(all), Some(_)) => {
                let all = self.exchange.complete(all, world);
                self.end_exchange(Ok(all), world);
            }
            (Message::News(news), Some(_)) => {
                world.send(connection, Message::Received);
                news.into_iter().for_each(|news| self.hear(news, Some(connection), world));
            }
            (Message::Goodbye(news), Some(rank)) => {
                self.mesh.remove(connection);
                world.send_and_close(connection, Message::Goodbye(Vec::new()));
                // Unless it counts as gone whatever it said, it is dialled again and again.
                let gone = News::Gone(rank, Departure::Vanished);
                news.into_iter().chain([gone]).for_each(|news| self.hear(news, None, world));
            }
            (Message::Compare(call, digest), Some(_)) => {
                self.compare(connection, call, digest, world)
            }
            (Message::Digests { first, digests }, Some(_)) => {
                self.compared(connection, first, &digests)
            }
            (_, Some(_)) => {}
            (Message::Hello { rank }, None) if rank < ranks => {
                self.mesh.answer(connection, rank, world)
            }
            (Message::Mail { from, mut batch, files }, None) if from < ranks => {
                for (at, file) in files {
                    if let Some(mail) = batch.get_mut(at as usize) {
                        mail.files.push(file);
                    }
                }
                batch.into_iter().for_each(|mail| world.notify(Notice::Mail(from, mail)));
                world.send_and_close(connection, Message::Received);
            }
            (Message::Errand(errand), None) => {
                world.send_and_close(connection, Message::Received);
                self.carry(errand, world);
            }
            (Message::Refusal(error), None) => {
                world.close(connection);
                self.announce(error, world);
            }
            (_, None) => {
                self.outbox.delivered(connection);
                world.close(connection);
            }
        }
    }

    fn lose(&mut self, connection: ConnectionId, closure: &Closure, world: &mut World) {
        self.outbox.lost(connection, closure, world);
        let Some(neighbour) = self.mesh.remove(connection) else { return };
        let (own, rank) = (self.rank, neighbour.rank);
        let dead = |sentence: String| Departure::Dead(sentence.into());
        let unreached = || closure.unreached(format_args!("rank {rank}"));
        let departure = match (neighbour.has_spoken, closure.kind) {
            (true, ClosureKind::Ended) if self.mesh.gone.contains_key(&rank) => death(rank),
            (true, ClosureKind::Ended) => return self.mesh.probe(rank, world),
            _ if neighbour.probed_until.is_some() => death(rank),
            (_, ClosureKind::Starved) => {
                // Dialling it again would only spin.
                self.mesh.mark_gone(rank, &Departure::Vanished);
                return self.fail_everywhere(Error::new(Code::System, unreached()), world);
            }
            (true, _) => dead(format!(
                "rank {rank} is lost: rank {own} no longer reaches it {} (OXCCL_HOST_TIMEOUT)",
                closure.cause
            )),
            (false, ClosureKind::Ended | ClosureKind::Refused | ClosureKind::Unknown) => {
                // Nobody leaves in good order before all are connected. But it may only have given
                // up, for a cause that is still on its way here.
                if self.exchange.completed == 0 {
                    let error = Error::new(Code::Remote, format!("rank {own} {}", unreached()));
                    self.unreached.get_or_insert((world.after(GRACE), error));
                }
                Departure::Vanished
            }
            (false, _) => dead(format!("rank {own} {}", unreached())),
        };
        self.hear(News::Gone(rank, departure), None, world);
    }

    /// Acts on news and passes it on, unless it is old.
    fn hear(&mut self, news: News, source: Option<ConnectionId>, world: &mut World) {
        let is_new = match &news {
            News::Gone(rank, departure) => self.hear_of_departure(*rank, departure, world),
            News::Failure(failure) => self.hear_of_failure(failure, world),
            News::Answer(answer) => self.hear_answer(answer, world),
            News::Retired(rank, record) => self.hear_of_retirement(*rank, record, world),
            News::Refused(word) => self.hear_of_refusals(word, world),
            News::Claim(claim) => self.hear_claim(*claim, world),
            News::Stall(round) => self.hear_of_stall(*round, world),
        };
        if is_new {
            self.mesh.spread(news, source);
        }
    }

    fn hear_of_departure(&mut self, rank: u32, departure: &Departure, world: &mut World) -> bool {
        if rank >= self.roster.ranks() || !self.mesh.mark_gone(rank, departure) {
            return false;
        }
        world.notify(Notice::Gone(rank));
        match departure {
            Departure::Vanished => self.note_vanishing(world),
            Departure::Left(record) => self.note_departure(rank, record, world),
            Departure::Dead(sentence) => {
                self.fail_after_grace(Error::new(Code::Remote, &**sentence), world);
            }
        }
        true
    }

    fn hear_of_failure(&mut self, failure: &Failure, world: &mut World) -> bool {
        match failure.after_exchanges {
            Some(count) => {
                self.limit_exchanges(count, || failure.error.clone());
                self.fail_after_grace(failure.error.clone(), world);
            }
            None => self.fail(failure.error.clone(), world),
        }
        !std::mem::replace(&mut self.has_spread_failure, true)
    }

    fn limit_exchanges(&mut self, count: u64, reason: impl FnOnce() -> Error) {
        if self.last_exchange.as_ref().is_none_or(|(earlier, _)| count < *earlier) {
            self.last_exchange = Some((count, reason()));
        }
    }

    fn fail_after_grace(&mut self, error: Error, world: &World) {
        if self.failure.is_none() {
            self.pending_failure.get_or_insert((world.after(GRACE), error));
        }
    }

    /// This rank's own error, as the others report it.
    fn quoted(&self, error: &Error) -> Error {
        let code = if error.code() == Code::Timeout { Code::Timeout } else { Code::Remote };
        Error::new(code, format!("rank {} failed: {error}", self.rank))
    }

    fn fail_everywhere(&mut self, error: Error, world: &mut World) {
        let quoted = self.quoted(&error);
        self.fail(error, world);
        self.announce(quoted, world);
    }

    /// Fails all ranks that have not failed yet with the very same error.
    fn announce(&mut self, error: Error, world: &mut World) {
        self.hear(News::Failure(Failure { error, after_exchanges: None }.into()), None, world);
    }

    fn fail(&mut self, error: Error, world: &mut World) {
        if self.failure.is_some() {
            return;
        }
        // What goes wrong just after a death is likely to follow from it.
        let mut error = self.pending_failure.take().map_or(error, |(_, cause)| cause);
        let dead =
            self.mesh.gone.iter().filter(|(_, departure)| matches!(departure, Departure::Dead(_)));
        let dead: RankList = dead.map(|(&rank, _)| rank).collect();
        if dead.len() > 1 {
            error = Error::new(error.code(), format!("{error}; in all, {dead} are dead or lost"));
        }
        match error.code() {
            Code::Timeout => self.note_timeout(&error, world),
            Code::Remote => {
                error =
                    after_timeout(error, world.siblings.recent_timeout(self.process(), world.now))
            }
            _ => {}
        }
        self.last_exchange = Some((0, error.clone()));
        world.notify(Notice::Failed(error.clone()));
        self.failure = Some(error);
    }

    fn advance_mail(&mut self, world: &mut World) {
        self.outbox.advance(self.rank, &self.roster, world);
        while let Some((rank, closure)) = self.outbox.next_undelivered(world) {
            if !self.mesh.gone.contains_key(&rank) {
                let message = closure.unreached(format_args!("rank {rank}"));
                self.fail_everywhere(Error::new(Code::System, message), world);
            }
        }
    }

    fn advance_exchange(&mut self, world: &mut World) {
        // The first exchange shows that every rank's death would be seen.
        let is_sound = self.pending_failure.is_none() && self.unreached.is_none();
        if (self.exchange.completed > 0 || self.mesh.is_connected() && is_sound)
            && let Some(all) = self.exchange.advance(world)
        {
            self.end_exchange(Ok(all), world);
        }
        if let Some((count, reason)) = &self.last_exchange
            && self.exchange.completed >= *count
        {
            // A rank that gives up and leaves is not the cause.
            let cause = self.pending_failure.as_ref().map_or(reason, |(_, cause)| cause);
            self.end_exchange(Err(cause.clone()), world);
        }
    }

    fn end_exchange(&mut self, outcome: Result<Gathered, Error>, world: &mut World) {
        if self.exchange.deadline.take().is_none() {
            return;
        }
        if let Some(root) = self.root.take() {
            let report =
                outcome.as_ref().err().cloned().map_or(Message::Received, Message::Refusal);
            world.send_and_close(root, report);
        }
        world.notify(Notice::Gathered(outcome));
    }
}

/// A rank that dies or leaves just after a timeout has most likely done so because of it.
fn after_timeout(error: Error, timeout: Option<Arc<str>>) -> Error {
    const LEAD: &str = "; before that, another communicator had timed out: ";

    match timeout.filter(|_| !error.to_string().contains(LEAD)) {
        Some(timeout) => Error::new(error.code(), format!("{error}{LEAD}{timeout}")),
        None => error,
    }
}

fn death(rank: u32) -> Departure {
    let how = "its process ended without closing the communicator";
    Departure::Dead(format!("rank {rank} has died: {how}").into())
}

/// What was under way on the connection is lost, so the new one cannot take its place.
fn cut(one: u32, other: u32) -> Error {
    let (low, high) = (one.min(other), one.max(other));
    let sentence = format!(
        "the connection between ranks {low} and {high} was cut, although both are running: a \
         firewall has reset it, or the program has closed a descriptor that is not its own"
    );
    Error::new(Code::Remote, sentence)
}
