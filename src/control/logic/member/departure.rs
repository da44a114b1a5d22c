//! Leaving in good order or retiring, which fails only the ranks that wait for more than the rank did.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Member, after_timeout};
use crate::base::error::{Code, Error};
use crate::control::Status;
use crate::control::history::Progress;
use crate::control::logic::message::{Departure, News, Record};
use crate::control::logic::per_rank::PerRank;
use crate::control::logic::{Event, Manner, Message, Notice, World};

/// How long a leaver waits for its last words to be taken.
const TIMEOUT: Duration = Duration::from_millis(300);
/// How long it waits for silent ranks before it tries one more.
const PATIENCE: Duration = Duration::from_millis(25);
/// How long the record of a rank that has vanished may take to come by another way.
const RECORD_TIMEOUT: Duration = Duration::from_secs(1);

/// A leaver goes round the ring until a rank that stays has its record. Otherwise that would be lost
/// whenever all its neighbours left at the same moment.
pub struct Leaving {
    end_at: Instant,
    /// When to try one more rank, unless none is left or one that stays has answered.
    pass_on_at: Option<Instant>,
}

impl Leaving {
    pub fn wake_at(&self) -> Instant {
        self.pass_on_at.map_or(self.end_at, |at| at.min(self.end_at))
    }
}

#[derive(Default)]
pub struct Departures {
    pub retired: BTreeMap<u32, Arc<Record>>,
    /// How this rank has retired, until the others are told.
    untold: Option<Manner>,
    /// No rank that has vanished is blamed before this.
    blame_at: Option<Instant>,
}

impl Member {
    pub(super) fn leave(&mut self, manner: Manner, world: &mut World) {
        if let Some(error) = self.watch.take_open_investigation() {
            self.fail_everywhere(error, world);
        }
        world.siblings.members.remove(&(self.process(), self.place()));
        self.end_exchange(Err(gone(self.rank, manner, "during set-up")), world);
        let departure = Departure::Left(self.record(manner, world).into());
        self.mesh.mark_gone(self.rank, &departure);
        self.mesh.spread(News::Gone(self.rank, departure), None);
        self.mesh.say_goodbye(world);
        let pass_on_at = (self.exchange.completed > 0).then(|| world.after(PATIENCE));
        self.leaving = Some(Leaving { end_at: world.after(TIMEOUT), pass_on_at });
        self.wind_down(Event::Tick, world);
    }

    pub(super) fn wind_down(&mut self, event: Event, world: &mut World) {
        let Some(leaving) = &mut self.leaving else { return };
        if let Event::Received(_, Message::Goodbye(news)) = &event {
            leaving.pass_on_at.take_if(|_| news.is_empty());
            for news in news {
                if let News::Gone(rank, departure) = news
                    && *rank < self.roster.ranks()
                {
                    self.mesh.mark_gone(*rank, departure);
                }
            }
        }
        match event {
            Event::Received(connection, Message::Hello { rank })
                if rank < self.roster.ranks() && self.mesh.find(connection).is_none() =>
            {
                self.mesh.repeat_goodbye(rank, Some(connection), world);
            }
            Event::Received(connection, message)
                if self.mesh.find(connection).is_none()
                    || matches!(message, Message::Goodbye(_)) =>
            {
                self.mesh.remove(connection);
                self.outbox.delivered(connection);
                world.close(connection);
            }
            Event::Closed(connection, closure) => {
                // If the connection was cut, its other end would take this departure for a death.
                if let Some(neighbour) =
                    self.mesh.remove(connection).filter(|other| other.has_spoken)
                {
                    self.mesh.repeat_goodbye(neighbour.rank, None, world);
                }
                self.outbox.lost(connection, &closure, world);
            }
            _ => {}
        }
        if leaving.pass_on_at.is_some_and(|at| at <= world.now || self.mesh.neighbours.is_empty()) {
            leaving.pass_on_at = self.mesh.pass_goodbye_on(world).then(|| world.after(PATIENCE));
        }
        self.outbox.advance(self.rank, &self.roster, world);
        let is_heard = self.mesh.neighbours.is_empty() && self.outbox.is_idle();
        self.is_done = is_heard || leaving.end_at <= world.now;
    }

    /// The others hear of it at the next look, so a rank that is about to leave sends only one record.
    pub(super) fn retire(&mut self, manner: Manner, world: &World) {
        self.departures.untold.get_or_insert(manner);
        self.watch.look_soon(world);
    }

    pub(super) fn tell_retirement(&mut self, world: &mut World) {
        if let Some(manner) = self.departures.untold.take() {
            self.hear(News::Retired(self.rank, self.record(manner, world).into()), None, world);
        }
    }

    pub(super) fn hear_of_retirement(
        &mut self,
        rank: u32,
        record: &Arc<Record>,
        world: &mut World,
    ) -> bool {
        if rank >= self.roster.ranks() || self.departures.retired.contains_key(&rank) {
            return false;
        }
        self.departures.retired.insert(rank, record.clone());
        world.notify(Notice::Retired(rank));
        self.limit_exchanges(record.exchanges, || gone(rank, record.manner, "during set-up"));
        self.watch.look_soon(world);
        true
    }

    fn record(&self, manner: Manner, world: &World) -> Record {
        let [calls, transfers] = self.history.progress();
        let peers = if transfers.started == 0 { 0..0 } else { 0..self.roster.ranks() };
        let finished = |peer| self.history.progress_with(peer).map(|progress| progress.finished);
        Record {
            manner,
            exchanges: self.exchange.completed,
            calls: calls.finished,
            last_call: self.history.last(),
            transfers: PerRank::new(peers.clone().map(finished)),
            signals: PerRank::new(peers.map(|peer| self.history.signals_with(peer)[0].finished)),
            children: self.children.attendance().joined,
            timeout: world
                .siblings
                .recent_timeout(self.process(), world.now)
                .filter(|_| self.failure.is_none()),
        }
    }

    pub(super) fn note_departure(&mut self, rank: u32, record: &Record, world: &World) {
        self.limit_exchanges(record.exchanges, || gone(rank, record.manner, "during set-up"));
        self.watch.look_soon(world);
        self.check_last_call(rank, record);
    }

    /// The error of a rank whose work needs one that has left or retired.
    pub(super) fn abandonment(&self) -> Option<Error> {
        let [calls, transfers] = self.history.progress();
        if !calls.is_busy() && !transfers.is_busy() {
            return None;
        }
        let left = self.mesh.gone.iter().filter_map(|(rank, departure)| match departure {
            Departure::Left(record) => Some((rank, record)),
            Departure::Vanished | Departure::Dead(_) => None,
        });
        self.departures.retired.iter().chain(left).find_map(|(&rank, record)| {
            let own = self.rank;
            let when = if calls.is_busy() && calls.started > record.calls {
                format!("without finishing call {}, which rank {own} needs", record.calls + 1)
            } else if lacks_match(self.history.progress_with(rank), record, own) {
                format!("without matching a send or receive of rank {own}")
            } else if let [_, signals] = self.history.signals_with(rank)
                && signals.is_busy()
                && signals.started > record.signals.get(own)
            {
                format!("without sending a signal that rank {own} waits for")
            } else {
                return None;
            };
            Some(after_timeout(gone(rank, record.manner, &when), record.timeout.clone()))
        })
    }

    pub(super) fn note_vanishing(&mut self, world: &World) {
        self.departures.blame_at = Some(world.after(RECORD_TIMEOUT));
        self.watch.look_soon(world);
    }

    /// A rank that has vanished and has a part in this one's work, with whether that is a transfer.
    pub(super) fn needed_but_vanished(&self, world: &World) -> Option<(u32, bool)> {
        let is_in_call = self.history.progress()[0].is_busy();
        let is_unexplained = |&(rank, departure): &(&u32, &Departure)| {
            matches!(departure, Departure::Vanished) && !self.departures.retired.contains_key(rank)
        };
        let vanished = self
            .mesh
            .gone
            .iter()
            .filter(is_unexplained)
            .map(|(&rank, _)| (rank, self.history.has_partner(rank)));
        let needed = vanished.filter(|&(_, is_partner)| is_partner || is_in_call);
        needed
            .max_by_key(|&(_, is_partner)| is_partner)
            .filter(|_| world.has_passed(self.departures.blame_at))
    }

    /// A leaver's record is hardly ever lost, so a rank without one has most likely died. Still, a
    /// collective is not failed while `status` shows that it also waits for a rank that is late.
    pub(super) fn blame_vanished(&mut self, status: &Status, world: &World) -> Option<Error> {
        let (rank, is_partner) = self.needed_but_vanished(world)?;
        self.departures.blame_at = Some(world.after(RECORD_TIMEOUT));
        let started = self.history.progress()[0].started;
        let is_late = status.positions.iter().any(|position| position.calls.started < started);
        let own = self.rank;
        let sentence =
            format!("rank {rank} has died or left without a word, and rank {own} needs it");
        (is_partner || !is_late).then(|| Error::new(Code::Remote, sentence))
    }
}

/// Whether `rank` is in a send or receive whose other half the leaver never finished.
fn lacks_match([sends, receives]: [Progress; 2], record: &Record, rank: u32) -> bool {
    if !sends.is_busy() && !receives.is_busy() {
        return false;
    }
    let [sent, received] = record.transfers.get(rank);
    sends.is_busy() && sends.started > received || receives.is_busy() && receives.started > sent
}

fn gone(rank: u32, manner: Manner, when: &str) -> Error {
    let how = match manner {
        Manner::Closed => "destroyed or aborted its communicator",
        Manner::Exited => "exited",
        Manner::Revoked => "revoked its communicator",
        Manner::Finalized => "finalized its communicator",
    };
    Error::new(Code::Remote, format!("rank {rank} {how} {when}"))
}
