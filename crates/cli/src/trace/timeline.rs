//! Puts the events of all files together as each rank's calls.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use super::events::Event;

#[derive(Default)]
pub struct Communicator {
    pub name: Option<String>,
    pub size: u32,
    pub members: BTreeMap<u32, Member>,
}

/// One rank of one communicator.
#[derive(Default)]
pub struct Member {
    pub host: String,
    pub process: u32,
    /// Traces of oxccl's first release do not have it.
    pub global_rank: Option<u32>,
    pub is_on_gpu: bool,
    pub slices: Vec<Slice>,
    file: String,
    /// The places of the slices that have yet to get their times from the GPU.
    enqueued: VecDeque<usize>,
    /// How many sends to and receives from each peer there have been.
    transfers: HashMap<(bool, u32), u64>,
}

/// A call, or a group of calls.
pub struct Slice {
    pub name: String,
    /// The names of a group's calls.
    pub parts: BTreeSet<String>,
    pub bytes: u64,
    /// It is in microseconds, and on a GPU is when the call ran there.
    pub time: Range<f64>,
    pub matches: Vec<Match>,
    pub outcome: Outcome,
}

/// What the ranks that take part in one call have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Match {
    Collective(u64),
    Transfer { from: u32, to: u32, number: u64 },
}

#[derive(PartialEq, Eq)]
pub enum Outcome {
    Unfinished,
    Finished,
    Failed(String),
    Captured,
    /// It was enqueued, and the trace does not say when it ran.
    Untimed,
}

#[derive(Clone, Copy)]
struct Row {
    communicator: u64,
    rank: u32,
    is_gpus: bool,
}

#[derive(Default)]
pub struct Timeline {
    pub communicators: BTreeMap<u64, Communicator>,
    file: String,
    /// The communicator of each `pid`, and the row of each `pid` and `tid`, in the file at hand.
    groups: HashMap<u64, u64>,
    rows: HashMap<(u64, u64), Row>,
}

impl Timeline {
    pub fn begin_file(&mut self, name: &str) {
        (self.file, self.groups, self.rows) = (name.into(), HashMap::new(), HashMap::new());
    }

    pub fn add(&mut self, event: Event) -> Result<(), String> {
        let label = event.args.name.as_deref().unwrap_or_default();
        let unreadable = || format!("{label:?} is no {} that oxccl writes", event.name);
        match (event.phase, &*event.name) {
            ('M', "process_name") => {
                return self.name_group(event.pid, label).ok_or_else(unreadable);
            }
            ('M', "thread_name") => return self.name_row(&event, label).ok_or_else(unreadable)?,
            ('M', "oxccl_rank") | ('B' | 'E' | 'i' | 'X', _) => {}
            _ => return Ok(()),
        }
        let unnamed = || format!("no earlier line names the row {}", event.tid);
        let row = *self.rows.get(&(event.pid, event.tid)).ok_or_else(unnamed)?;
        let communicator = self.communicators.entry(row.communicator).or_default();
        let member = communicator.members.entry(row.rank).or_default();
        if event.phase != 'M' {
            return member.add(row, event);
        }
        member.global_rank = event.args.global_rank;
        communicator.name = event.args.name;
        communicator.size = event.args.ranks.unwrap_or(communicator.size);
        Ok(())
    }

    /// Reads `communicator ID (NAME) of N ranks`, whose end a long name may have displaced.
    fn name_group(&mut self, pid: u64, label: &str) -> Option<()> {
        let (id, rest) = label.strip_prefix("communicator ")?.split_once(' ')?;
        let id = u64::from_str_radix(id, 16).ok()?;
        let size = rest.strip_suffix(" ranks").and_then(|it| it.rsplit(' ').next()?.parse().ok());
        let communicator = self.communicators.entry(id).or_default();
        communicator.size = size.unwrap_or(communicator.size);
        self.groups.insert(pid, id);
        Some(())
    }

    /// Reads `rank R, process P on HOST` or `rank R, GPU N`.
    fn name_row(&mut self, event: &Event, label: &str) -> Option<Result<(), String>> {
        let label = label.rsplit_once(" (global rank ").map_or(label, |(label, _)| label);
        let (rank, rest) = label.strip_prefix("rank ")?.split_once(", ")?;
        let (rank, is_gpus) = (rank.parse().ok()?, rest.starts_with("GPU "));
        let Some(&id) = self.groups.get(&event.pid) else {
            return Some(Err(format!("no earlier line names the communicator of rank {rank}")));
        };
        self.rows.insert((event.pid, event.tid), Row { communicator: id, rank, is_gpus });
        let member = self.communicators.get_mut(&id)?.members.entry(rank).or_default();
        if is_gpus {
            member.is_on_gpu = true;
            return Some(Ok(()));
        }
        if !member.file.is_empty() {
            return Some(Err(format!(
                "rank {rank} of communicator {id:016x} is also in {}, so its calls would count twice",
                member.file
            )));
        }
        let (process, host) = rest.strip_prefix("process ")?.split_once(" on ")?;
        (member.process, member.host) = (process.parse().ok()?, host.into());
        member.file = self.file.clone();
        Some(Ok(()))
    }
}

impl Member {
    fn add(&mut self, row: Row, event: Event) -> Result<(), String> {
        let lacks = |field| format!("the event {:?} has no {field}", event.name);
        let time = event.ts.ok_or_else(|| lacks("ts"))?;
        let is_open = self.slices.last().is_some_and(|it| it.outcome == Outcome::Unfinished);
        let place = self.slices.len().wrapping_sub(1);
        match (event.phase, row.is_gpus, is_open) {
            ('B', false, false) => {
                let bytes = event.args.bytes.ok_or_else(|| lacks("bytes"))?;
                let matches = self.match_of(row.rank, &event).into_iter().collect();
                let (name, parts, outcome) = (event.name, BTreeSet::new(), Outcome::Unfinished);
                self.slices.push(Slice { name, parts, bytes, time: time..time, matches, outcome });
            }
            ('i', false, true) => {
                let found = self.match_of(row.rank, &event);
                self.slices[place].matches.extend(found);
                self.slices[place].parts.insert(event.name);
            }
            ('E', false, true) if time >= self.slices[place].time.start => {
                self.slices[place].time.end = time;
                self.slices[place].outcome = match event.args.error {
                    Some(error) => Outcome::Failed(error),
                    None if event.args.captured => Outcome::Captured,
                    None if self.is_on_gpu => Outcome::Untimed,
                    None => Outcome::Finished,
                };
                self.enqueued
                    .extend((self.slices[place].outcome == Outcome::Untimed).then_some(place));
            }
            ('X', true, _) => {
                let duration =
                    event.dur.filter(|&it| it >= 0.0).ok_or_else(|| lacks("valid dur"))?;
                // A GPU runs a rank's calls in order, but may not have timed all.
                while let Some(place) = self.enqueued.pop_front() {
                    let slice = &mut self.slices[place];
                    let has_call = |call| slice.matches.contains(&Match::Collective(call));
                    if (&slice.name, Some(slice.bytes)) == (&event.name, event.args.bytes)
                        && event.args.call.is_none_or(has_call)
                    {
                        (slice.time, slice.outcome) = (time..time + duration, Outcome::Finished);
                        break;
                    }
                }
            }
            _ => {
                let (name, rank) = (&event.name, row.rank);
                return Err(format!(
                    "the event {name:?} of rank {rank} is out of order, or a line is missing"
                ));
            }
        }
        Ok(())
    }

    fn match_of(&mut self, rank: u32, event: &Event) -> Option<Match> {
        let Some(peer) = event.args.peer else { return event.args.call.map(Match::Collective) };
        let is_send = event.name == "send";
        let number = self.transfers.entry((is_send, peer)).or_default();
        *number += 1;
        let (from, to) = if is_send { (rank, peer) } else { (peer, rank) };
        Some(Match::Transfer { from, to, number: *number })
    }
}

impl Slice {
    /// Gives the number of its last collective.
    pub fn call(&self) -> Option<u64> {
        self.matches.iter().rev().find_map(|found| match *found {
            Match::Collective(call) => Some(call),
            Match::Transfer { .. } => None,
        })
    }

    /// A group goes by the kinds of call in it.
    pub fn title(&self) -> String {
        match self.parts.is_empty() {
            true => self.name.clone(),
            false => format!("group of {}", Vec::from_iter(self.parts.iter().cloned()).join("+")),
        }
    }
}
