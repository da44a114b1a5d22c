//! Advances a rank's requests, and fails those that no peer can complete. Nothing here blocks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::ending::Ending;
use super::ends::{Channel, Incoming, Outgoing};
use super::matching::{Outcomes, Request, Unexpected, Unmatched};
use super::refusals::Refusals;
use crate::base::error::{Code, Error, Result};
use crate::base::transfer::Direction;
use crate::control::Mailbox;

/// A doubted link may stand still for so long if it crosses a network, or if its peer still drives it.
const LONGEST_LAG: Duration = Duration::from_secs(2);

/// An end, with what tells whether its link will move again.
#[derive(Default)]
struct Watched<End> {
    end: End,
    last_move: Option<Instant>,
    /// Since then the link has stood still, although no more could be expected of its peer.
    doubted_since: Option<Instant>,
    lost: Option<Error>,
}

impl<End> Watched<End> {
    /// The `doubt` was found before the attempt that `moved` or not.
    fn note(&mut self, moved: bool, doubt: Option<Error>, may_lag: bool) -> Result<bool> {
        if moved {
            (self.last_move, self.doubted_since) = (Some(Instant::now()), None);
        } else if let Some(doubt) = doubt {
            let waited = self.doubted_since.get_or_insert_with(Instant::now).elapsed();
            if !may_lag || waited >= LONGEST_LAG {
                return Err(doubt);
            }
        }
        Ok(moved)
    }
}

pub struct Engine {
    rank: u32,
    ranks: u32,
    /// The ends are opened on first use, and kept by their peers.
    outgoing: BTreeMap<u32, Watched<Outgoing>>,
    incoming: BTreeMap<u32, Watched<Incoming>>,
    unmatched: Unmatched,
    doubts: Doubts,
    ending: Ending,
    pub refusals: Refusals,
    pub channel: Channel,
}

struct Doubts {
    mailbox: Mailbox,
    /// The communicator's. A network link that has yet to connect may then never do so.
    failure: Option<Error>,
}

impl Doubts {
    fn of_peer(&self, peer: u32) -> Option<Error> {
        let has_left = self.mailbox.has_retired(peer);
        has_left.then(|| Error::new(Code::Remote, format!("rank {peer} has left or died")))
    }

    fn of_link<End>(&self, peer: u32, link: &Watched<End>, is_remote: bool) -> Option<Error> {
        let failure = self.failure.as_ref().filter(|_| is_remote && link.last_move.is_none());
        self.of_peer(peer).or_else(|| failure.cloned())
    }
}

impl Engine {
    pub fn new(rank: u32, ranks: u32, channel: Channel, mailbox: Mailbox) -> Self {
        let (outgoing, incoming, unmatched) = Default::default();
        let refusals = Refusals::subscribe(mailbox.clone());
        let ending = Ending::subscribe(mailbox.clone());
        let doubts = Doubts { mailbox, failure: None };
        Self { rank, ranks, outgoing, incoming, unmatched, doubts, ending, refusals, channel }
    }

    pub fn note_failure(&mut self, failure: Error) {
        self.doubts.failure = Some(failure);
    }

    pub fn announce_end(&mut self) {
        self.ending.tell((0..self.ranks).filter(|&peer| peer != self.rank));
    }

    pub fn post(&mut self, request: Request, outcomes: &mut Outcomes) {
        self.refusals.note_post(&request.post);
        match (request.post.direction, request.post.peer) {
            (Direction::Send, Some(peer)) if peer != self.rank => {
                let link = self.outgoing.entry(peer).or_default();
                match self.doubts.of_peer(peer).or_else(|| link.lost.clone()) {
                    Some(reason) => outcomes.settle(&request, Err(reason)),
                    None => link.end.sends.push_back(request),
                }
            }
            (Direction::Send, _) => match Unexpected::copy_of(self.rank, &request.post) {
                Ok(message) => {
                    outcomes.settle(&request, Ok(message.completion()));
                    self.unmatched.add_message(message, outcomes);
                }
                Err(error) => outcomes.settle(&request, Err(error)),
            },
            (Direction::Receive, _) => {
                self.senders_of(&request)
                    .for_each(|peer| _ = self.incoming.entry(peer).or_default());
                self.unmatched.add_receive(request, outcomes);
            }
        }
    }

    /// Whether anything that this rank has sent still depends on it or on its host.
    pub fn is_sending(&self) -> bool {
        let links = &self.channel.links;
        let may_read =
            |peer| !self.doubts.mailbox.has_retired(peer) && !self.ending.is_shared_with(peer);
        self.outgoing.values().any(|link| !link.end.sends.is_empty())
            || links.network().is_some() && links.remote().lingering_peers().any(may_read)
    }

    /// Makes one attempt on each link that has work, and says whether any moved.
    pub fn advance(&mut self, outcomes: &mut Outcomes) -> bool {
        let moved = self.advance_sends(outcomes) | self.advance_receives(outcomes);
        if self.refusals.has_heard_any() || self.incoming.values().any(|it| it.lost.is_some()) {
            self.fail_hopeless_receives(outcomes);
        }
        moved
    }

    fn advance_sends(&mut self, outcomes: &mut Outcomes) -> bool {
        let mut any_moved = false;
        for (&peer, link) in self.outgoing.iter_mut().filter(|(_, it)| !it.end.sends.is_empty()) {
            let is_remote = self.channel.is_remote(peer);
            let both_end = self.ending.is_shared_with(peer);
            let unreceived =
                || Error::new(Code::Remote, format!("rank {peer} is ending without a receive"));
            let doubt =
                self.doubts.of_link(peer, link, is_remote).or_else(|| both_end.then(unreceived));
            let attempt = link.end.advance(peer, &mut self.channel, outcomes);
            let attempt = attempt.and_then(|moved| link.note(moved, doubt, is_remote || both_end));
            let verdict = |send| self.refusals.verdict(send, peer, link.last_move);
            match attempt
                .and_then(|moved| link.end.sends.front().and_then(verdict).map_or(Ok(moved), Err))
            {
                Ok(moved) => any_moved |= moved,
                // Part of a message may be in the link, which can then carry no other.
                Err(reason) => link.end.fail(link.lost.insert(reason), outcomes),
            }
        }
        any_moved
    }

    /// A link is read only while a receive is open to it, so until then its sender is held back.
    fn advance_receives(&mut self, outcomes: &mut Outcomes) -> bool {
        let mut any_moved = false;
        for (&peer, link) in self.incoming.iter_mut().filter(|(_, it)| it.lost.is_none()) {
            if !link.end.is_within_message() && !self.unmatched.is_open_to(peer) {
                continue;
            }
            let is_remote = self.channel.is_remote(peer);
            let doubt = self.doubts.of_link(peer, link, is_remote);
            let attempt = link.end.advance(peer, &mut self.channel, &mut self.unmatched, outcomes);
            match attempt.and_then(|moved| link.note(moved, doubt, is_remote)) {
                Ok(moved) => any_moved |= moved,
                Err(reason) => link.end.fail(link.lost.insert(reason), outcomes),
            }
        }
        any_moved
    }

    fn fail_hopeless_receives(&mut self, outcomes: &mut Outcomes) {
        let mut receives = std::mem::take(&mut self.unmatched.receives);
        receives.retain(|receive| {
            let Some(reason) = self.why_hopeless(receive) else { return true };
            self.refusals.forget_those_of(receive);
            outcomes.settle(receive, Err(reason));
            false
        });
        self.unmatched.receives = receives;
    }

    /// Gives the first sender's reason, if all have one.
    fn why_hopeless(&self, receive: &Request) -> Option<Error> {
        let mut reasons = self.senders_of(receive).map(|peer| {
            let link = &self.incoming[&peer];
            link.lost.clone().or_else(|| self.refusals.verdict(receive, peer, link.last_move))
        });
        reasons.next()?.filter(|_| reasons.all(|reason| reason.is_some()))
    }

    /// The other ranks whose messages a receive can take.
    fn senders_of(&self, receive: &Request) -> impl Iterator<Item = u32> + use<> {
        let (own, peers) = (self.rank, receive.post.peer.map_or(0..self.ranks, |it| it..it + 1));
        peers.filter(move |&peer| peer != own)
    }
}
