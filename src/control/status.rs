//! Where every rank of a communicator stands, and what follows from that.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::history::{Entry, Progress};
use super::{Identity, Meeting, RankList, Title};
use oxccl_plan::{Collective, PlanChoice, Signature};

/// No job comes near this. Listing the silent ranks takes memory for each, whatever a message's size.
const MAX_RANKS: u32 = 1 << 20;

/// One rank of one communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub communicator: u64,
    pub rank: u32,
}

/// A rank that has not made the call which would match another's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Need {
    pub rank: u32,
    /// Whether the other's call cannot finish without it.
    pub is_certain: bool,
}

/// A waiting rank of the same process, which keeps a rank from making its call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    pub communicator: Title,
    pub rank: u32,
    /// How many collectives and transfers the waiting rank had started.
    pub started: [u64; 2],
    /// Whether the held rank's thread or stream is known to be the one that waits.
    pub is_certain: bool,
}

impl Hold {
    pub(super) fn place(&self) -> Place {
        Place { communicator: self.communicator.id, rank: self.rank }
    }
}

/// One rank's account of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankStatus {
    pub rank: u32,
    pub host: String,
    pub process: u32,
    /// How many exchanges of set-up it has contributed to.
    pub exchanges: u64,
    pub calls: Progress,
    pub transfers: Progress,
    pub last_call: Option<Signature>,
    /// Some of the ranks with which it has an unfinished send or receive.
    pub partners: Vec<u32>,
    pub meeting: Option<Meeting>,
    /// Whether a thread is stalled on a request. Its peer, if it names one, is among the partners.
    pub awaits_request: bool,
    /// For how long it has neither started nor finished anything.
    pub still_for_seconds: u64,
    /// Whether that has lasted a second, or until a timeout.
    pub is_stalled: bool,
    /// Whether it has enqueued a call that its GPU has not started.
    pub is_queued: bool,
    /// Whether its thread has begun an init that waits for other ranks.
    pub is_joining: bool,
    /// Some of the ranks that its transfers or its meeting lack. Whoever polls works them out.
    pub unmatched: Vec<Need>,
    /// A rank that waits has none.
    pub holds: Vec<Hold>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub identity: Arc<Identity>,
    pub ranks: u32,
    /// The accounts of the ranks that answered, in order.
    pub positions: Vec<RankStatus>,
    /// The ranks that have left or died, in order.
    pub gone: Vec<u32>,
    pub failure: Option<String>,
}

impl Status {
    pub(super) fn makes_sense(&self) -> bool {
        let answered = self.positions.iter().map(|position| &position.rank);
        let needs = self.positions.iter().flat_map(|it| &it.unmatched).map(|need| &need.rank);
        self.ranks <= MAX_RANKS
            && answered.clone().is_sorted()
            && self.gone.is_sorted()
            && answered.chain(needs).chain(&self.gone).all(|&rank| rank < self.ranks)
    }

    pub(super) fn place(&self, rank: u32) -> Place {
        Place { communicator: self.identity.id, rank }
    }

    pub(super) fn position(&self, rank: u32) -> Option<&RankStatus> {
        let at = self.positions.binary_search_by_key(&rank, |position| position.rank).ok()?;
        Some(&self.positions[at])
    }

    /// Gives its size, and its global ranks if they are not its own.
    pub fn members(&self) -> String {
        let global = self.identity.global_ranks().map(|ranks| format!(" (global {ranks})"));
        format!("{} ranks{}", self.ranks, global.unwrap_or_default())
    }

    /// Gives the ranks that are neither gone nor answering, such as stopped processes.
    pub fn silent(&self) -> RankList {
        let answered = self.positions.iter().map(|position| position.rank);
        let missing = RankList::missing(answered, self.ranks);
        missing.iter().filter(|rank| self.gone.binary_search(rank).is_err()).collect()
    }

    /// Gives the ranks that others wait for, and that do not wait in this communicator.
    fn awaited(&self) -> RankList {
        let in_calls = self.positions.iter().filter(|position| position.calls.is_busy());
        let furthest = in_calls.map(|position| position.calls.started).max().unwrap_or(0);
        let needs = self.positions.iter().flat_map(|waiter| &waiter.unmatched);
        let unmatched: BTreeSet<_> = needs.map(|need| need.rank).collect();
        let idle = self.positions.iter().filter(|position| !position.waits());
        let idle = idle.map(|position| (position.rank, position.calls.started));
        let silent = self.silent();
        (idle.chain(silent.iter().map(|rank| (rank, 0))))
            .filter(|(rank, started)| *started < furthest || unmatched.contains(rank))
            .map(|(rank, _)| rank)
            .collect()
    }

    /// Gives the ranks that others wait for, and that wait for nobody in any communicator.
    pub fn stragglers(&self) -> RankList {
        let is_free = |&rank: &u32| self.position(rank).is_none_or(|it| it.holds.is_empty());
        self.awaited().iter().filter(is_free).collect()
    }

    /// Gives what holds the ranks that others wait for.
    pub(super) fn holds(&self) -> Vec<(u32, &Hold)> {
        let awaited = self.awaited();
        let positions = awaited.iter().filter_map(|rank| self.position(rank));
        positions.flat_map(|it| it.holds.iter().map(|hold| (it.rank, hold))).collect()
    }

    /// Gives the ranks that `waiter` waits for.
    pub(super) fn needs(&self, waiter: &RankStatus) -> Vec<Need> {
        let mut needs = waiter.unmatched.clone();
        if waiter.calls.is_busy() {
            let behind = self.positions.iter().filter(|it| it.calls.started < waiter.calls.started);
            let need = |rank| {
                let is_certain = waiter.last_call.is_some_and(|it| reads(it, waiter.rank, rank));
                Need { rank, is_certain }
            };
            needs.extend(behind.map(|it| it.rank).chain(self.silent().iter()).map(need));
        }
        // A call that does not move needs some rank.
        if let [need] = &mut needs[..]
            && waiter.is_stalled
            && waiter.meeting.is_none()
            && !waiter.awaits_request
            && waiter.partners.iter().all(|&partner| partner == need.rank)
        {
            need.is_certain = true;
        }
        needs
    }

    /// Gives the ranks that have not contributed to `exchange`, which counts from 1.
    pub(super) fn absent_from(&self, exchange: u64) -> RankList {
        let present = self.positions.iter().filter(|position| position.exchanges >= exchange);
        RankList::missing(present.map(|position| position.rank), self.ranks)
    }
}

/// Whether the result of a call on `rank` has data of `other`, whatever the algorithm.
fn reads(call: Signature, rank: u32, other: u32) -> bool {
    use Collective::*;

    match call.collective {
        _ if call.plan == PlanChoice::Barrier => true,
        _ if call.count == 0 => false,
        AllReduce | AllGather | ReduceScatter | AllToAll => true,
        Broadcast | Scatter => other == call.root,
        Reduce | Gather => rank == call.root,
        Custom => false,
    }
}

impl RankStatus {
    pub fn waits(&self) -> bool {
        self.calls.is_busy()
            || !self.partners.is_empty()
            || self.meeting.is_some()
            || self.awaits_request
    }

    /// Whether its next call has to wait for an earlier one. Requests run beside the calls.
    pub(super) fn is_blocked(&self) -> bool {
        self.calls.is_busy() || self.transfers.is_busy() || self.meeting.is_some()
    }

    pub(super) fn started(&self) -> [u64; 2] {
        [self.calls.started, self.transfers.started]
    }

    fn last(&self) -> String {
        let signature = self.last_call.map_or(String::new(), |call| format!(" ({call})"));
        format!("call {}{signature}", self.calls.started)
    }

    /// Names what it waits in.
    pub(super) fn work(&self) -> String {
        match self.meeting {
            _ if self.calls.is_busy() => self.last(),
            Some(Meeting::Split) => "a split".into(),
            Some(_) => "a set-up call".into(),
            None => "a transfer".into(),
        }
    }

    /// What it is doing, in words that suit one rank or several.
    pub fn activity(&self) -> String {
        let partners = RankList::from_iter(self.partners.iter().copied());
        let here = match (self.calls.is_busy(), partners.is_empty(), self.meeting) {
            (true, true, _) => format!("in {}", self.last()),
            (true, false, _) => format!("in {} and a transfer with {partners}", self.last()),
            (false, false, _) => format!("in a transfer with {partners}"),
            (false, true, Some(meeting)) => format!("in a call that {meeting}"),
            (false, true, None) if self.awaits_request => "in a receive from any rank".into(),
            (false, true, None) if self.calls.started == 0 => "idle before the first call".into(),
            (false, true, None) => format!("idle after {}", self.last()),
        };
        match self.holds.first() {
            Some(hold) => format!("{here} and waiting in communicator {}", hold.communicator),
            None => here,
        }
    }
}

/// Says who waits for whom.
impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_GROUPS: usize = 8;

        let mut by_activity = BTreeMap::<_, Vec<_>>::new();
        for position in &self.positions {
            by_activity.entry(position.activity()).or_default().push(position.rank);
        }
        let mut groups: Vec<_> = by_activity.into_iter().collect();
        groups.sort_by_key(|(_, ranks)| ranks[0]);
        let (stragglers, silent) = (self.stragglers(), self.silent());
        let gone = RankList::from_iter(self.gone.iter().copied());
        let mut parts = Vec::new();
        parts.extend((!stragglers.is_empty()).then(|| format!("waiting for {stragglers}")));
        parts.extend(groups.iter().take(MAX_GROUPS).map(|(activity, ranks)| {
            format!("{} {activity}", RankList::from_iter(ranks.iter().copied()).with("is", "are"))
        }));
        parts.extend((groups.len() > MAX_GROUPS).then(|| "`oxccl status` shows the rest".into()));
        parts.extend((!silent.is_empty()).then(|| silent.with("does", "do") + " not answer"));
        parts.extend((!gone.is_empty()).then(|| gone.with("is", "are") + " gone"));
        out.write_str(&parts.join("; "))
    }
}

/// Given ranks' entries for one call, names the smallest party whose arguments differ from the
/// largest party's. Ranks that differ only in earlier calls, or in their plans, are no such party.
pub(super) fn disagreement(entries: impl IntoIterator<Item = (u32, Entry)>) -> Option<String> {
    let mut parties: Vec<(Entry, Vec<u32>)> = Vec::new();
    let mut by_digest = BTreeMap::<_, (Entry, Vec<u32>)>::new();
    for (rank, entry) in entries {
        by_digest.entry(entry.digest).or_insert((entry, Vec::new())).1.push(rank);
    }
    for (entry, ranks) in by_digest.into_values() {
        match parties
            .iter_mut()
            .find(|party| party.0.signature.difference(entry.signature).is_none())
        {
            Some(party) => party.1.extend(ranks),
            None => parties.push((entry, ranks)),
        }
    }
    // In a tie, the party with the lowest rank counts as the usual one.
    parties.sort_by_key(|(_, ranks)| (ranks.len(), std::cmp::Reverse(ranks.iter().min().copied())));
    let [(odd, odd_ranks), .., (usual, usual_ranks)] = &parties[..] else { return None };
    let (field, [odd_value, usual_value]) = odd.signature.difference(usual.signature)?;
    let [odd_ranks, usual_ranks] =
        [odd_ranks, usual_ranks].map(|ranks| RankList::from_iter(ranks.iter().copied()));
    Some(format!(
        "ranks disagree on call {} ({}): its {field} is {odd_value} on {odd_ranks}, but \
         {usual_value} on {usual_ranks}",
        usual.number, usual.signature
    ))
}
