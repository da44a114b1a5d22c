//! The sums over a timeline, in the form that `--json` prints.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::timeline::{Communicator, Member, Outcome, Slice, Timeline};
use super::waits::{self, Arrivals};
use crate::bench::Operation;

const VERSION: u32 = 1;
const MICROSECOND: f64 = 1e-6;

#[derive(Default, Serialize)]
pub struct Summary {
    version: u32,
    pub communicators: Vec<CommunicatorRow>,
    pub calls: Vec<CallRow>,
    pub ranks: Vec<RankRow>,
    /// The calls that failed or had not returned.
    pub unfinished: Vec<Unfinished>,
    pub captured_calls: u64,
    /// The calls that were enqueued on a GPU, and have no time there.
    pub untimed_calls: u64,
    /// The ranks' clocks differ by at least this.
    pub clock_skew_seconds: f64,
    pub cut_files: Vec<String>,
}

#[derive(Serialize)]
pub struct CommunicatorRow {
    #[serde(serialize_with = "hexadecimal")]
    pub id: u64,
    pub name: Option<String>,
    pub size: u32,
    /// It has only the ranks that are in the files, in their order in the communicator.
    pub global_ranks: Vec<u32>,
}

#[derive(Serialize)]
pub struct CallRow {
    pub collective: String,
    pub bytes: u64,
    pub ranks: u32,
    pub device: &'static str,
    /// A collective counts once, however many ranks make it.
    pub calls: u64,
    /// These are means over the ranks.
    pub seconds: f64,
    pub mean_seconds: f64,
    pub waiting_seconds: f64,
    pub algorithm_bytes_per_second: Option<f64>,
    pub bus_bytes_per_second: Option<f64>,
}

#[derive(Default, Serialize)]
pub struct RankRow {
    pub global_rank: u32,
    pub host: String,
    pub process: u32,
    pub calls: u64,
    pub seconds: f64,
    pub waiting_seconds: f64,
    /// It is the sum over the other ranks.
    pub others_waited_seconds: f64,
}

#[derive(Serialize)]
pub struct Unfinished {
    #[serde(serialize_with = "hexadecimal")]
    pub communicator: u64,
    pub collective: String,
    pub call: Option<u64>,
    pub error: Option<String>,
    pub global_ranks: Vec<u32>,
    /// The traced ranks that had not begun the collective.
    pub absent_global_ranks: Vec<u32>,
}

fn hexadecimal<S: serde::Serializer>(id: &u64, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{id:016x}"))
}

/// The calls of one kind and size, on communicators of one size.
#[derive(Default)]
struct Tally {
    collectives: BTreeSet<(u64, u64)>,
    transfers: u64,
    slices: u64,
    seconds: f64,
    waiting_seconds: f64,
}

/// A rank of the job is its global rank, host and process.
type JobRank<'a> = (u32, &'a str, u32);

/// Gives each communicator's ranks as ranks of the job. Without a launcher, two communicators may number
/// a process differently. So its largest one decides, unless the process has several ranks of one.
fn job_ranks(timeline: &Timeline) -> Vec<Vec<JobRank<'_>>> {
    let mut largest = BTreeMap::<_, Option<(u32, u32)>>::new();
    for communicator in timeline.communicators.values() {
        let mut seen = BTreeSet::new();
        for (&rank, Member { host, process, global_rank, .. }) in &communicator.members {
            let own = (communicator.size, global_rank.unwrap_or(rank));
            let known = largest.entry((host, process)).or_insert(Some(own));
            let best = known.map(|known| if own.0 > known.0 { own } else { known });
            *known = best.filter(|_| seen.insert((host, process)));
        }
    }
    let of_all = timeline.communicators.values().map(|communicator| {
        let of_each = communicator.members.iter().map(|(&rank, member)| {
            let of_process = largest[&(&member.host, &member.process)].map(|(_, rank)| rank);
            (of_process.or(member.global_rank).unwrap_or(rank), &*member.host, member.process)
        });
        of_each.collect()
    });
    of_all.collect()
}

impl Summary {
    pub fn new(timeline: &Timeline, cut_files: Vec<String>) -> Self {
        let members = job_ranks(timeline);
        let all = Vec::from_iter(BTreeSet::from_iter(members.iter().flatten().copied()));
        let row = |&(global_rank, host, process): &JobRank<'_>| RankRow {
            global_rank,
            host: host.into(),
            process,
            ..RankRow::default()
        };
        let ranks = all.iter().map(row).collect();
        let mut summary = Self { version: VERSION, ranks, cut_files, ..Self::default() };
        let mut tallies = BTreeMap::<_, Tally>::new();
        let mut waits: Vec<_> = all.iter().map(|_| Vec::new()).collect();
        for ((&id, communicator), members) in timeline.communicators.iter().zip(&members) {
            let (name, size) = (communicator.name.clone(), communicator.size);
            let global_ranks: Vec<_> = members.iter().map(|member| member.0).collect();
            summary.add_unfinished(id, communicator, &global_ranks);
            summary.communicators.push(CommunicatorRow { id, name, size, global_ranks });

            let places = members.iter().map(|member| all.partition_point(|it| it < member));
            let slices = places.zip(communicator.members.values()).flat_map(|(place, member)| {
                member.slices.iter().map(move |slice| (place, member.is_on_gpu, slice))
            });
            let arrivals = Arrivals::new(slices.clone().map(|(place, _, slice)| (place, slice)));
            for (place, is_on_gpu, slice) in slices {
                summary.captured_calls += u64::from(slice.outcome == Outcome::Captured);
                summary.untimed_calls += u64::from(slice.outcome == Outcome::Untimed);
                if slice.outcome != Outcome::Finished {
                    continue;
                }
                let wait = arrivals.wait_of(slice);
                let [seconds, waited] = [Some(&slice.time), wait.as_ref().map(|wait| &wait.time)]
                    .map(|time| time.map_or(0.0, |time| (time.end - time.start) * MICROSECOND));
                let key = (slice.title(), size, is_on_gpu, slice.bytes);
                tallies.entry(key).or_default().add(id, slice, seconds, waited);
                let rank = &mut summary.ranks[place];
                rank.calls += 1;
                rank.seconds += seconds;
                rank.waiting_seconds += waited;
                waits[place].extend(wait);
                let skew = arrivals.skew(slice) * MICROSECOND;
                summary.clock_skew_seconds = summary.clock_skew_seconds.max(skew);
            }
        }
        for (rank, total) in summary.ranks.iter_mut().zip(waits::blame(waits)) {
            rank.others_waited_seconds = total * MICROSECOND;
        }
        summary
            .communicators
            .sort_by_cached_key(|it| (u32::MAX - it.size, it.global_ranks.clone()));
        summary.calls = tallies.into_iter().map(|(key, tally)| tally.row(key)).collect();
        summary
    }

    fn add_unfinished(&mut self, id: u64, communicator: &Communicator, global_ranks: &[u32]) {
        let members = || communicator.members.values().zip(global_ranks.iter().copied());
        let mut by_call = BTreeMap::<_, (Option<String>, Vec<u32>)>::new();
        for (member, global_rank) in members() {
            for slice in &member.slices {
                let error = match &slice.outcome {
                    Outcome::Failed(error) => Some(error),
                    Outcome::Unfinished => None,
                    _ => continue,
                };
                let key = (slice.call(), slice.title(), error.is_some());
                by_call.entry(key).or_insert_with(|| (error.cloned(), vec![])).1.push(global_rank);
            }
        }
        for ((call, collective, _), (error, global_ranks)) in by_call {
            let last_call = |member: &Member| member.slices.iter().rev().find_map(Slice::call);
            let absent = members().filter(|(member, _)| last_call(member) < call);
            let absent_global_ranks = absent.map(|(_, global_rank)| global_rank).collect();
            self.unfinished.push(Unfinished {
                communicator: id,
                collective,
                call,
                error,
                global_ranks,
                absent_global_ranks,
            });
        }
    }
}

impl Tally {
    fn add(&mut self, communicator: u64, slice: &Slice, seconds: f64, waited: f64) {
        match slice.call() {
            Some(call) => _ = self.collectives.insert((communicator, call)),
            None => self.transfers += 1,
        }
        self.slices += 1;
        self.seconds += seconds;
        self.waiting_seconds += waited;
    }

    fn row(self, (collective, ranks, is_on_gpu, bytes): (String, u32, bool, u64)) -> CallRow {
        let calls = self.collectives.len() as u64 + self.transfers;
        let [mean_seconds, mean_wait] =
            [self.seconds, self.waiting_seconds].map(|sum| sum / self.slices as f64);
        let bandwidth = (bytes > 0 && mean_seconds > 0.0).then(|| bytes as f64 / mean_seconds);
        let operation = match collective.trim_start_matches("group of ") {
            "send" | "recv" => Some(Operation::SendRecv),
            name => name.parse().ok(),
        };
        let factor = operation.filter(|_| ranks > 0).map(|it| it.bus_factor(ranks));
        CallRow {
            collective,
            bytes,
            ranks,
            device: if is_on_gpu { "gpu" } else { "host" },
            calls,
            seconds: mean_seconds * calls as f64,
            mean_seconds,
            waiting_seconds: mean_wait * calls as f64,
            algorithm_bytes_per_second: bandwidth,
            bus_bytes_per_second: bandwidth.zip(factor).map(|(bandwidth, it)| bandwidth * it),
        }
    }
}
