//! What a rank says of itself in a poll, and the status that all answers make.

use std::sync::Arc;

use super::Member;
use crate::base::error::Error;
use crate::control::Identity;
use crate::control::history::Progress;
use crate::control::logic::World;
use crate::control::logic::message::{Answer, Departure, Meeting, Question};
use crate::control::logic::per_rank::PerRank;
use crate::control::logic::siblings::Sibling;
use crate::control::status::{Hold, Need, Place, RankStatus, Status};

/// An account lists no more partners, holds or needs than this.
const MAX_LISTED: usize = 8;

impl Member {
    pub(super) fn place(&self) -> Place {
        Place { communicator: self.identity.id, rank: self.rank }
    }

    pub(super) fn process(&self) -> u64 {
        self.roster.contact(self.rank).address.process
    }

    pub(super) fn introduce(&mut self, identity: Arc<Identity>, world: &mut World) {
        self.identity = identity.clone();
        let is_here = |&rank: &u32| self.roster.contact(rank).address.process == self.process();
        let sibling = Sibling {
            tag: self.config.check_in.contact.tag,
            identity,
            history: self.history.clone(),
            is_alone: (0..self.roster.ranks()).filter(is_here).count() == 1,
            is_at_meeting: false,
            timed_out_at: None,
        };
        world.siblings.members.insert((self.process(), self.place()), sibling);
    }

    pub(super) fn as_sibling<'a>(&self, world: &'a mut World) -> Option<&'a mut Sibling> {
        world.siblings.members.get_mut(&(self.process(), self.place()))
    }

    pub(super) fn note_timeout(&self, error: &Error, world: &mut World) {
        let now = world.now;
        self.as_sibling(world).into_iter().for_each(|own| own.timed_out_at = Some(now));
        world.siblings.timeouts.insert(self.process(), (now, error.to_string().into()));
    }

    pub(super) fn account(&mut self, question: Question, world: &World) -> Answer {
        // These are read first. A call that this rank lacks afterwards then comes later than theirs.
        let waiting = self.waiting_siblings(world);
        let (progress @ [calls, transfers], still_for) = self.observe(world);
        let peers = if transfers.started > 0 { 0..self.roster.ranks() } else { 0..0 };
        let open_peers = if transfers.is_busy() { peers.clone() } else { 0..0 };
        let partners = open_peers.clone().filter(|&peer| self.history.has_partner(peer));
        let request = self.history.callers.request(world.now);
        let partners = request.and_then(|it| it.peer).into_iter().chain(partners);
        let has_timed_out = self.watch.has_timed_out();
        let mut position = RankStatus {
            rank: self.rank,
            host: self.config.host_name.clone(),
            process: self.config.process_id,
            exchanges: self.exchange.contributed,
            calls,
            transfers,
            last_call: self.history.entry(calls.started).map(|entry| entry.signature),
            partners: partners.take(MAX_LISTED).collect(),
            meeting: self.waits_at(),
            awaits_request: request.is_some(),
            still_for_seconds: still_for.as_secs(),
            is_stalled: still_for.as_secs() > 0 || has_timed_out || self.watch.wants_report,
            is_queued: self.history.callers.is_queued(progress),
            is_joining: world.siblings.is_joining(self.config.check_in.thread),
            unmatched: Vec::new(),
            holds: Vec::new(),
        };
        if !position.waits() {
            position.holds = self.holds(&waiting, progress, world);
        }
        let counts = |peer| {
            let ([sends, receives], [to, from]) =
                (self.history.progress_with(peer), self.history.signals_with(peer));
            let open = |it: Progress| if it.is_busy() { it.started } else { 0 };
            ([receives, sends, to].map(|it| it.started), [sends, receives, from].map(open))
        };
        Answer {
            question,
            position,
            offered: PerRank::new(peers.map(|peer| counts(peer).0)),
            awaited: PerRank::new(open_peers.map(|peer| counts(peer).1)),
            entry: question.call.and_then(|call| self.history.entry(call)),
            wants_warning: self.watch.wants_warning,
            has_timed_out,
            children: self.children.attendance(),
            request: request.map(|it| it.peer),
            split: self.children.blocking_split(),
        }
    }

    fn waiting_siblings(&self, world: &World) -> Vec<(Place, [Progress; 2])> {
        let others = world.siblings.of(self.process()).filter(|(place, _)| *place != self.place());
        let waiting = others.filter_map(|(place, other)| {
            let is_current = !other.history.is_interrupted() || other.has_just_timed_out(world.now);
            let progress = other.history.progress();
            let waits = other.is_at_meeting
                || other.history.callers.request(world.now).is_some()
                || progress.iter().any(|it| it.is_busy());
            (is_current && waits).then_some((place, progress))
        });
        waiting.collect()
    }

    /// A hold is certain if the rank's next call needs a blocked thread or stream. Without one, any wait
    /// of the same global rank may be what holds it.
    fn holds(
        &self,
        waiting: &[(Place, [Progress; 2])],
        own_progress: [Progress; 2],
        world: &World,
    ) -> Vec<Hold> {
        let sibling = |place| world.siblings.members.get(&(self.process(), place));
        let (callers, creator) = (&self.history.callers, self.config.check_in.thread);
        let stream = callers.stream(own_progress).filter(|_| callers.is_queued(own_progress));
        let is_alone = sibling(self.place()).is_some_and(|own| own.is_alone);
        let hold = |&(place, progress): &(Place, [Progress; 2])| {
            let Sibling { identity, history, is_alone: is_other_alone, .. } = sibling(place)?;
            let has_thread = history.callers.blocked_thread(progress) == Some(creator);
            let has_stream = stream.is_some() && history.callers.stream(progress) == stream;
            let is_certain = progress.iter().any(|it| it.is_busy())
                && (has_stream || has_thread && callers.depends_on(creator));
            let is_same_rank = is_alone && *is_other_alone
                || identity.global_rank(place.rank) == self.identity.global_rank(self.rank);
            (is_certain || is_same_rank).then(|| Hold {
                communicator: identity.title(),
                rank: place.rank,
                started: progress.map(|it| it.started),
                is_certain,
            })
        };
        let (certain, possible): (Vec<_>, _) =
            waiting.iter().filter_map(hold).partition(|hold| hold.is_certain);
        let holds = if certain.is_empty() { possible } else { certain };
        holds.into_iter().take(MAX_LISTED).collect()
    }

    pub(super) fn status(&self) -> Status {
        let answers = &self.watch.poll.answers;
        let is_gone = |(rank, _): &(&u32, &Departure)| !answers.contains_key(rank);
        let position = |answer: &Arc<Answer>| RankStatus {
            unmatched: self.unmatched(answer),
            ..answer.position.clone()
        };
        Status {
            identity: self.identity.clone(),
            ranks: self.roster.ranks(),
            positions: answers.values().map(position).collect(),
            gone: self.mesh.gone.iter().filter(is_gone).map(|(&rank, _)| rank).collect(),
            failure: self.failure.as_ref().map(Error::to_string),
        }
    }

    /// Gives the ranks that have not started their halves of a rank's transfers or request, or come to
    /// its meeting.
    fn unmatched(&self, answer: &Answer) -> Vec<Need> {
        let (own, ranks) = (&answer.position, self.roster.ranks());
        let answer_of = |rank| self.watch.poll.answers.get(&rank);
        let open = answer.awaited.runs(ranks).filter(|(_, awaited)| *awaited != [0; 3]);
        let open = open.flat_map(|(peers, awaited)| peers.map(move |peer| (peer, awaited)));
        let in_transfers = open.filter_map(|(rank, awaited)| {
            let offered = answer_of(rank).map(|it| it.offered.get(own.rank)).unwrap_or_default();
            let [send, receive, signal] = [0, 1, 2].map(|kind| awaited[kind] > offered[kind]);
            // A send that fits its link finishes without its receive.
            (send || receive || signal).then_some(Need { rank, is_certain: receive || signal })
        });
        let has_come = |other: &Arc<Answer>| match (own.meeting, answer.split) {
            (Some(Meeting::Split), Some(child)) => other.children.joined.contains(&child),
            _ => other.position.exchanges >= own.exchanges,
        };
        let invited = if own.meeting.is_some() { 0..ranks } else { 0..0 };
        let absent = invited.filter(|&rank| !answer_of(rank).is_some_and(has_come));
        // A request may be matched from any thread, whatever else its peer is doing.
        let peers = answer
            .request
            .map_or(0..0, |peer| peer.map_or(0..ranks, |it| it..ranks.min(it.saturating_add(1))));
        (in_transfers.chain(absent.chain(peers).map(|rank| Need { rank, is_certain: false })))
            .filter(|need| need.rank != own.rank && !self.mesh.gone.contains_key(&need.rank))
            .take(MAX_LISTED)
            .collect()
    }
}
