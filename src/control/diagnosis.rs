//! Follows waits across communicators to their root cause.
//!
//! A rank in a call *needs* the ranks that have not made theirs. One of those may be *held*: by an
//! earlier call of its own, or by a call of another rank of its process. Needs and holds form a graph,
//! whose cycles and ends are the causes. A cycle is a deadlock only if all its edges are certain.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use super::RankList;
use super::status::{Hold, Place, RankStatus, Status};

/// Longer chains and lists are cut, to keep a message readable.
const MAX_WAITS: usize = 8;
const MAX_NAMED: usize = 3;
/// If half of a job waits for the other half, the edges grow with the square of its size. So beyond
/// this many, only the first rank in each call is followed to all that it needs.
const MANY_EDGES: usize = 1 << 14;
const FEW_NEEDS: usize = 8;

/// The statuses of communicators that may wait for each other.
pub struct Diagnosis {
    statuses: Vec<Status>,
    by_id: BTreeMap<u64, usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CauseKind {
    Deadlock,
    /// Ranks wait for each other, but another thread or stream could still release them.
    Cycle,
    Straggler,
    /// No rank is missing from a call that does not finish.
    Link,
}

#[derive(Clone, Debug)]
pub struct Cause {
    pub kind: CauseKind,
    /// The ranks at fault, in ascending order.
    pub global_ranks: Vec<u32>,
    /// The cycle, or a chain from the stalled communicator to the cause.
    pub waits: Vec<Wait>,
    pub summary: String,
    chain: String,
}

/// One edge of the graph, between global ranks.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub communicator: u64,
    pub waiter: u32,
    pub awaited: u32,
}

#[derive(Clone, Copy)]
struct Edge {
    waiter: Place,
    awaited: Place,
    /// The rank whose call holds the awaited one. A straggler has none.
    holder: Option<Place>,
    is_surely_needed: bool,
    is_surely_held: bool,
}

/// What can be reached from the stalled ranks of one communicator.
#[derive(Default)]
struct Graph {
    /// Each waiting rank, with the edge by which it was first reached.
    reached: BTreeMap<Place, Option<Edge>>,
    holds: Vec<Edge>,
    /// The first edge to each straggler, the nearest first.
    ends: Vec<Edge>,
    /// A stalled rank that needs no other.
    unexplained: Option<Place>,
}

impl Diagnosis {
    /// Of two statuses of one communicator, the first counts.
    pub fn new(all: Vec<Status>) -> Self {
        let (mut statuses, mut by_id) = (Vec::new(), BTreeMap::new());
        for status in all {
            by_id.entry(status.identity.id).or_insert_with(|| {
                statuses.push(status);
                statuses.len() - 1
            });
        }
        let mut diagnosis = Self { statuses, by_id };
        // Statuses are taken at different times. A hold counts only if both saw the same call.
        for index in 0..diagnosis.statuses.len() {
            for at in 0..diagnosis.statuses[index].positions.len() {
                let mut holds = std::mem::take(&mut diagnosis.statuses[index].positions[at].holds);
                holds.retain(|hold| !diagnosis.is_outdated(hold));
                diagnosis.statuses[index].positions[at].holds = holds;
            }
        }
        diagnosis
    }

    pub fn statuses(&self) -> &[Status] {
        &self.statuses
    }

    fn status(&self, place: Place) -> Option<&Status> {
        self.by_id.get(&place.communicator).map(|&index| &self.statuses[index])
    }

    fn position(&self, place: Place) -> Option<&RankStatus> {
        self.status(place)?.position(place.rank)
    }

    fn global_rank(&self, place: Place) -> u32 {
        self.status(place).map_or(place.rank, |status| status.identity.global_rank(place.rank))
    }

    fn is_outdated(&self, hold: &Hold) -> bool {
        self.position(hold.place()).is_some_and(|it| !it.waits() || it.started() != hold.started)
    }

    /// Gives nothing unless a rank of the communicator is stalled, and its waits could be followed.
    pub fn cause(&self, status: &Status) -> Option<Cause> {
        let graph = self.explore(status);
        let cycle = |admits: fn(&Edge) -> bool| self.find_cycle(&graph.holds, admits);
        if let Some(edges) = cycle(|edge| edge.is_surely_needed && edge.is_surely_held) {
            return Some(self.blame_cycle(CauseKind::Deadlock, &edges));
        }
        // A rank that is only late explains a stall better than a need that may be none.
        let doubtful = cycle(|edge| edge.is_surely_needed)
            .or_else(|| graph.ends.is_empty().then(|| cycle(|_| true))?);
        match (doubtful, graph.ends.is_empty()) {
            (Some(edges), true) => Some(self.blame_cycle(CauseKind::Cycle, &edges)),
            (Some(edges), false) => {
                let mut cause = self.blame_cycle(CauseKind::Cycle, &edges);
                cause.summary += &format!("; also late: {}", self.stragglers(&graph.ends).1);
                Some(cause)
            }
            (None, false) => Some(self.blame_stragglers(&graph)),
            (None, true) => graph.unexplained.and_then(|place| self.blame_links(&graph, place)),
        }
    }

    /// Gives each cause once, as the communicator with the longest chain to it sees it.
    pub fn causes(&self) -> Vec<Cause> {
        // The cycles of two jobs may have the same ranks.
        let key = |cause: &Cause| {
            let cycle = cause.waits.iter().filter(|_| cause.kind.is_cycle());
            (cause.summary.clone(), Vec::from_iter(cycle.map(|wait| wait.communicator)))
        };
        let mut causes: Vec<_> = self.statuses.iter().filter_map(|it| self.cause(it)).collect();
        causes.sort_by_cached_key(|cause| (key(cause), Reverse(cause.waits.len())));
        causes.dedup_by_key(|cause| key(cause));
        causes
    }

    /// Gives the cause, and then where the ranks of the first communicator stand.
    pub(super) fn report(&self) -> String {
        let status = &self.statuses[0];
        let (title, members) = (status.identity.title(), status.members());
        match self.cause(status) {
            Some(cause) => format!("{cause}. In communicator {title} of {members}: {status}"),
            None => format!("in communicator {title} of {members}: {status}"),
        }
    }

    fn explore(&self, start: &Status) -> Graph {
        // Ranks that wait in one collective need the same ranks, so one stands for all.
        let mut calls = BTreeSet::new();
        let stalled = start.positions.iter().filter(|it| it.waits() && it.is_stalled);
        let first = stalled.filter(|it| !it.unmatched.is_empty() || calls.insert(it.calls.started));
        let mut queue: VecDeque<_> = first.map(|it| start.place(it.rank)).collect();
        let reached = queue.iter().map(|&place| (place, None)).collect();
        let (mut graph, mut ends) = (Graph { reached, ..Graph::default() }, BTreeSet::new());
        let mut followed = BTreeSet::new();
        while let Some(waiter) = queue.pop_front() {
            let Some((status, position)) = self.status(waiter).zip(self.position(waiter)) else {
                continue;
            };
            let mut needs = status.needs(position);
            let is_first = followed.insert((waiter.communicator, position.calls.started));
            if !is_first && graph.holds.len() > MANY_EDGES {
                needs.sort_by_key(|need| !need.is_certain);
                needs.truncate(FEW_NEEDS);
            }
            if needs.is_empty() && position.is_stalled {
                graph.unexplained.get_or_insert(waiter);
            }
            for need in needs {
                let (awaited, is_surely_needed) = (status.place(need.rank), need.is_certain);
                let edge =
                    Edge { waiter, awaited, holder: None, is_surely_needed, is_surely_held: true };
                let holders: Vec<_> = match status.position(need.rank) {
                    Some(other) if other.waits() => vec![(awaited, other.is_blocked())],
                    Some(other) => {
                        other.holds.iter().map(|it| (it.place(), it.is_certain)).collect()
                    }
                    None => Vec::new(),
                };
                if holders.is_empty() && ends.insert(awaited) {
                    graph.ends.push(edge);
                }
                for (holder, is_surely_held) in holders {
                    let edge = Edge { holder: Some(holder), is_surely_held, ..edge };
                    graph.holds.push(edge);
                    graph.reached.entry(holder).or_insert_with(|| {
                        queue.push_back(holder);
                        Some(edge)
                    });
                }
            }
        }
        graph
    }

    /// Always takes the lowest rank, so that communicators which reach one cycle give it alike.
    fn find_cycle(&self, edges: &[Edge], admits: fn(&Edge) -> bool) -> Option<Vec<Edge>> {
        let mut edges: Vec<_> = edges.iter().copied().filter(admits).collect();
        loop {
            let waiters: BTreeSet<_> = edges.iter().map(|edge| Some(edge.waiter)).collect();
            let before = edges.len();
            edges.retain(|edge| waiters.contains(&edge.holder));
            if edges.len() == before {
                break;
            }
        }
        let order = |edge: &Edge| {
            (self.global_rank(edge.waiter), edge.waiter, self.global_rank(edge.awaited))
        };
        edges.sort_by_cached_key(order);
        let next: BTreeMap<_, _> = edges.iter().rev().map(|edge| (edge.waiter, *edge)).collect();
        let (mut path, mut edge) = (Vec::<Edge>::new(), *edges.first()?);
        let mut cycle = loop {
            match path.iter().position(|earlier| earlier.waiter == edge.waiter) {
                Some(start) => break path.split_off(start),
                None => path.push(edge),
            }
            edge = next[&edge.holder?];
        };
        let lowest = (0..cycle.len()).min_by_key(|&at| order(&cycle[at]))?;
        cycle.rotate_left(lowest);
        Some(cycle)
    }

    fn global_ranks(&self, places: impl Iterator<Item = Place>) -> RankList {
        places.map(|place| self.global_rank(place)).collect()
    }

    fn doubtfully_held(&self, edges: &[Edge]) -> RankList {
        self.global_ranks(edges.iter().filter(|it| !it.is_surely_held).map(|edge| edge.awaited))
    }

    fn blame_cycle(&self, kind: CauseKind, edges: &[Edge]) -> Cause {
        let ranks = self.global_ranks(edges.iter().flat_map(|edge| [edge.waiter, edge.awaited]));
        let doubtful = self.doubtfully_held(edges);
        let summary = match (kind, doubtful.is_empty()) {
            (CauseKind::Deadlock, _) => format!("the root cause is a deadlock of global {ranks}"),
            (_, true) => format!(
                "global {ranks} wait in a cycle, which is a deadlock unless one of the calls can \
                 finish without the rank that it lacks"
            ),
            (_, false) => format!(
                "global {ranks} wait in a cycle, which is a deadlock unless global {doubtful} can \
                 still make the missing call from another thread or stream"
            ),
        };
        self.conclude(kind, ranks, summary, edges)
    }

    fn blame_stragglers(&self, graph: &Graph) -> Cause {
        // A rank in an init may itself be waiting there for one of the others.
        let is_joining = |edge: &Edge| self.position(edge.awaited).is_some_and(|it| it.is_joining);
        let (joining, late): (Vec<_>, Vec<_>) = graph.ends.iter().copied().partition(is_joining);
        let ends = if late.is_empty() { joining } else { late };
        let (ranks, names) = self.stragglers(&ends);
        // The longest way to the nearest straggler shows the ranks that only pass its delay on.
        let is_nearest =
            |edge: &&Edge| self.global_rank(edge.awaited) == self.global_rank(ends[0].awaited);
        let last = *ends.iter().rfind(is_nearest).unwrap_or(&ends[0]);
        let edges = [graph.way_to(last.waiter), vec![last]].concat();
        self.conclude(CauseKind::Straggler, ranks, format!("the root cause is {names}"), &edges)
    }

    /// Gives their global ranks, and says what they are doing.
    fn stragglers(&self, ends: &[Edge]) -> (RankList, String) {
        let mut by_state = BTreeMap::<_, BTreeMap<_, _>>::new();
        for &Edge { awaited, .. } in ends {
            let state = match self.position(awaited) {
                None => ["which does not answer", "which do not answer"],
                Some(it) if it.is_queued => [
                    "whose call is queued behind other work on its GPU",
                    "whose calls are queued behind other work on their GPUs",
                ],
                Some(it) if it.is_joining => [
                    "which is in the init of another communicator",
                    "which are in the init of another communicator",
                ],
                Some(_) => ["which has not made its call", "which have not made their calls"],
            };
            by_state.entry(state).or_default().insert(self.global_rank(awaited), awaited);
        }
        let describe = |(state, places): (&[&str; 2], &BTreeMap<u32, Place>)| {
            let names = match places.len() {
                ..=MAX_NAMED => {
                    let each = places.values().map(|&place| self.name(place, true));
                    each.collect::<Vec<_>>().join(" and ")
                }
                _ => format!("global {}", RankList::from_iter(places.keys().copied())),
            };
            format!("{names}, {}", state[usize::from(places.len() > 1)])
        };
        let names = by_state.iter().map(describe).collect::<Vec<_>>().join(", and ");
        (self.global_ranks(ends.iter().map(|edge| edge.awaited)), names)
    }

    fn blame_links(&self, graph: &Graph, place: Place) -> Option<Cause> {
        let status = self.status(place).filter(|it| it.gone.is_empty())?;
        let summary = format!(
            "no rank is missing in communicator {}, so its data moves slowly or not at all",
            status.identity.title()
        );
        Some(self.conclude(CauseKind::Link, RankList::default(), summary, &graph.way_to(place)))
    }

    fn conclude(&self, kind: CauseKind, ranks: RankList, summary: String, edges: &[Edge]) -> Cause {
        let wait = |edge: &Edge| Wait {
            communicator: edge.waiter.communicator,
            waiter: self.global_rank(edge.waiter),
            awaited: self.global_rank(edge.awaited),
        };
        let (waits, global_ranks) = (edges.iter().map(wait).collect(), ranks.iter().collect());
        let chain = self.chain(edges, kind.is_cycle());
        Cause { kind, global_ranks, waits, summary, chain }
    }

    fn name(&self, place: Place, with_process: bool) -> String {
        let rank = self.global_rank(place);
        match self.position(place).filter(|_| with_process) {
            Some(RankStatus { process, host, .. }) => {
                format!("global rank {rank} (process {process} on {})", host.escape_debug())
            }
            None => format!("global rank {rank}"),
        }
    }

    fn chain(&self, edges: &[Edge], is_cycle: bool) -> String {
        // Unrelated communicators of a job with no launcher number their ranks differently.
        let statuses = edges.iter().filter_map(|edge| self.status(edge.waiter));
        let is_ambiguous = BTreeSet::from_iter(statuses.map(|it| it.identity.numbering)).len() > 1;
        let (mut text, mut before) = (String::new(), None::<&Edge>);
        for edge in edges.iter().take(MAX_WAITS) {
            let Some((status, position)) = self.status(edge.waiter).zip(self.position(edge.waiter))
            else {
                continue;
            };
            let is_same = |it: &Edge| self.global_rank(it.awaited) == self.global_rank(edge.waiter);
            let subject = match before.replace(edge) {
                None => self.name(edge.waiter, is_ambiguous),
                Some(before) if is_same(before) => ", which".into(),
                Some(_) => ", whose process".into(),
            };
            let (work, title) = (position.work(), status.identity.title());
            let awaited = self.name(edge.awaited, is_ambiguous);
            text += &format!("{subject} waits in {work} of communicator {title} for {awaited}");
        }
        if edges.len() > MAX_WAITS {
            text += &format!(", and so on through {} more waits", edges.len() - MAX_WAITS);
        }
        let doubtful = self.doubtfully_held(edges);
        if !is_cycle && !doubtful.is_empty() {
            text += &format!("; another thread or stream of global {doubtful} could also be late");
        }
        text
    }
}

impl Graph {
    fn way_to(&self, place: Place) -> Vec<Edge> {
        let edge_to = |place| self.reached.get(&place).copied().flatten();
        let mut way: Vec<_> =
            std::iter::successors(edge_to(place), |edge| edge_to(edge.waiter)).collect();
        way.reverse();
        way
    }
}

impl CauseKind {
    fn is_cycle(self) -> bool {
        matches!(self, Self::Deadlock | Self::Cycle)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Deadlock => "deadlock",
            Self::Cycle => "cycle",
            Self::Straggler => "straggler",
            Self::Link => "link",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { summary, chain, .. } = self;
        if chain.is_empty() { out.write_str(summary) } else { write!(out, "{summary}: {chain}") }
    }
}

#[cfg(test)]
mod tests {
    use oxccl_plan::{Collective, DataType, Signature};

    use super::*;
    use crate::control::history::Progress;
    use crate::control::{Identity, Title};

    /// The even ranks are in the first communicator's call, and the odd ones in the second's.
    fn opposite_orders(ids: [u64; 2], ranks: u32) -> Vec<Status> {
        let position = |side: usize, rank: u32| {
            let waits = rank as usize % 2 == side;
            let communicator = Title { id: ids[1 - side], name: None };
            let hold = Hold { communicator, rank, started: [1, 0], is_certain: true };
            RankStatus {
                rank,
                host: String::new(),
                process: rank,
                exchanges: 0,
                calls: Progress { started: waits.into(), finished: 0 },
                transfers: Progress::default(),
                last_call: waits.then(|| Signature::new(Collective::AllReduce, 8, DataType::F32)),
                partners: Vec::new(),
                meeting: None,
                awaits_request: false,
                still_for_seconds: 1,
                is_stalled: true,
                is_queued: false,
                is_joining: false,
                unmatched: Vec::new(),
                holds: Vec::from_iter((!waits).then_some(hold)),
            }
        };
        let status = |side: usize| Status {
            identity: Identity::plain(ids[side]).into(),
            ranks,
            positions: (0..ranks).map(|rank| position(side, rank)).collect(),
            gone: Vec::new(),
            failure: None,
        };
        vec![status(0), status(1)]
    }

    #[test]
    fn a_deadlock_of_two_halves_is_found_without_an_edge_for_each_pair() {
        let diagnosis = Diagnosis::new(opposite_orders([1, 2], 512));
        let edges = diagnosis.explore(&diagnosis.statuses[0]).holds.len();
        assert!(edges < 2 * MANY_EDGES, "{edges}");
        let [cause] = &diagnosis.causes()[..] else { panic!("both have the same cause") };
        assert_eq!((cause.kind, &cause.global_ranks[..]), (CauseKind::Deadlock, &[0, 1][..]));
    }

    #[test]
    fn two_jobs_with_the_same_ranks_each_get_their_deadlock() {
        let jobs = [[1, 2], [3, 4]].map(|ids| opposite_orders(ids, 2));
        let causes = Diagnosis::new(jobs.concat()).causes();
        assert_eq!(Vec::from_iter(causes.iter().map(|it| it.waits[0].communicator)), [1, 3]);
    }
}
