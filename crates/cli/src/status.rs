//! `oxccl status`: where the ranks of running jobs stand.

use std::io::{self, Write};
use std::process::ExitCode;

use oxccl::inspect::control::{self, Cause, RankList, RankStatus, Status, Wait};
use serde_json::{Value, json};

use crate::{Outcome, printable};

const JSON_VERSION: u32 = 1;

/// Show each rank's last started and finished call, and the root cause of a stall
///
/// Covers every communicator with a rank in one of your own processes on this host, with its ranks on
/// all hosts, and the communicators that those wait for. Exits with 1 if there is none.
#[derive(clap::Args)]
pub struct Args {
    /// Ask only these processes
    #[arg(value_name = "PID")]
    processes: Vec<u32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let (diagnosis, silent) = control::statuses(&args.processes)
        .map_err(|cause| format!("cannot list this host's sockets: {cause}"))?;
    let (statuses, mut out) = (diagnosis.statuses(), io::stdout().lock());
    if args.json {
        let communicators: Vec<_> =
            statuses.iter().map(|it| to_json(it, diagnosis.cause(it))).collect();
        let all = json!({"version": JSON_VERSION, "communicators": communicators, "silent_processes": silent});
        writeln!(out, "{all}")?;
    } else {
        statuses.iter().try_for_each(|status| write_table(&mut out, status))?;
        for cause in diagnosis.causes() {
            let sentence = printable(&cause.to_string());
            writeln!(out, "{}{}.", sentence[..1].to_uppercase(), &sentence[1..])?;
        }
        for process in &silent {
            writeln!(out, "Process {process} does not answer; it may be stopped.")?;
        }
    }
    if statuses.is_empty() {
        return Err("found no communicator of yours on this host".into());
    }
    Ok(ExitCode::SUCCESS)
}

fn last_call(position: &RankStatus) -> Option<String> {
    position.last_call.map(|call| call.to_string())
}

fn write_table(out: &mut impl Write, status: &Status) -> io::Result<()> {
    writeln!(out, "Communicator {} of {}: {status}", status.identity.title(), status.members())?;
    if let Some(failure) = &status.failure {
        writeln!(out, "It has failed: {}", printable(failure))?;
    }
    let width = status.positions.iter().map(|position| position.host.len()).fold(4, usize::max);
    let mut row = |[rank, host, process, started, finished, still, global, state]: [&str; 8]| {
        writeln!(
            out,
            "{rank:>6}  {host:width$}  {process:>8} {started:>9} {finished:>9} {still:>6} {global:>7}  {state}"
        )
    };
    row(["rank", "host", "process", "started", "finished", "still", "global", "state"])?;
    let stragglers = status.stragglers();
    for position in &status.positions {
        let state = match RankList::from_iter(position.partners.iter().copied()) {
            _ if stragglers.iter().any(|rank| rank == position.rank) => "straggler".into(),
            partners if !partners.is_empty() => format!("in a transfer with {partners}"),
            _ if position.calls.is_busy() => {
                format!("in {}", last_call(position).unwrap_or("a call".into()))
            }
            _ if position.waits() => position.activity(),
            _ => position.holds.first().map_or("idle".into(), |hold| {
                format!("waiting in communicator {}", hold.communicator)
            }),
        };
        row([
            &position.rank.to_string(),
            &printable(&position.host),
            &position.process.to_string(),
            &position.calls.started.to_string(),
            &position.calls.finished.to_string(),
            &format!("{}s", position.still_for_seconds),
            &status.identity.global_rank(position.rank).to_string(),
            &state,
        ])?;
    }
    writeln!(out)
}

fn id(communicator: u64) -> String {
    format!("{communicator:016x}")
}

fn cause_to_json(cause: Cause) -> Value {
    let wait = |wait: &Wait| json!({"communicator": id(wait.communicator), "waiter": wait.waiter, "awaited": wait.awaited});
    json!({
        "kind": cause.kind.name(),
        "global_ranks": cause.global_ranks,
        "waits": cause.waits.iter().map(wait).collect::<Vec<_>>(),
        "text": cause.to_string(),
    })
}

fn to_json(status: &Status, cause: Option<Cause>) -> Value {
    let global = |rank| status.identity.global_rank(rank);
    let rank = |position: &RankStatus| {
        json!({
            "rank": position.rank,
            "global_rank": global(position.rank),
            "host": position.host,
            "process": position.process,
            "started": position.calls.started,
            "finished": position.calls.finished,
            "last_call": last_call(position),
            "transfers_with": position.partners,
            "waits_in": position.holds.iter().map(|hold| id(hold.communicator.id)).collect::<Vec<_>>(),
            "still_for_seconds": position.still_for_seconds,
        })
    };
    json!({
        "id": id(status.identity.id),
        "name": status.identity.name,
        "size": status.ranks,
        "global_ranks": (0..status.ranks).map(global).collect::<Vec<_>>(),
        "cause": cause.map(cause_to_json),
        "failure": status.failure,
        "stragglers": status.stragglers().iter().collect::<Vec<_>>(),
        "silent": status.silent().iter().collect::<Vec<_>>(),
        "gone": status.gone,
        "ranks": status.positions.iter().map(rank).collect::<Vec<_>>(),
    })
}
