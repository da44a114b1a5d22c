//! A summary as tables for a terminal.

use oxccl::inspect::control::{RankList, Title};

use super::summary::{CallRow, CommunicatorRow, RankRow, Summary, Unfinished};
use crate::columns::{align, heading};
use crate::printable;

const MAX_ROWS: usize = 40;
/// Less than this is within the error of a GPU's times.
const NOTABLE_SKEW_SECONDS: f64 = 100e-6;

pub fn render(summary: &Summary) -> String {
    let communicators = table(
        &["communicator", "size", "global ranks"],
        &summary.communicators,
        |row| row.size.into(),
        |row| vec![title(row), row.size.to_string(), ranks(&row.global_ranks).to_string()],
    );
    let calls = table(
        &[
            "collective",
            "bytes",
            "ranks",
            "device",
            "calls",
            "time",
            "mean",
            "waiting",
            "algbw GB/s",
            "busbw GB/s",
        ],
        &summary.calls,
        |row| row.seconds,
        call_cells,
    );
    let by_rank = table(
        &["global rank", "host", "process", "calls", "time", "waiting", "others waited for it"],
        &summary.ranks,
        |row| row.others_waited_seconds,
        rank_cells,
    );
    let notes = notes(summary).iter().map(|note| printable(note) + "\n").collect();
    let parts = [communicators, calls, by_rank, notes];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
}

/// Of many rows, it shows those with the most `weight`, in their order.
fn table<T>(
    names: &[&str],
    rows: &[T],
    weight: impl Fn(&T) -> f64,
    cells: impl Fn(&T) -> Vec<String>,
) -> String {
    let mut shown: Vec<_> = (0..rows.len()).collect();
    shown.sort_by(|&a, &b| weight(&rows[b]).total_cmp(&weight(&rows[a])));
    shown.truncate(MAX_ROWS);
    shown.sort_unstable();
    let lines = [heading(names)].into_iter().chain(shown.iter().map(|&at| cells(&rows[at])));
    let text = align(&Vec::from_iter(lines));
    match rows.len() - shown.len() {
        _ if rows.is_empty() => String::new(),
        0 => text,
        rest => format!("{text}... and {rest} lesser rows, which --json has\n"),
    }
}

fn title(row: &CommunicatorRow) -> String {
    Title { id: row.id, name: row.name.clone() }.to_string()
}

fn ranks(ranks: &[u32]) -> RankList {
    ranks.iter().copied().collect()
}

fn time(seconds: f64) -> String {
    match seconds {
        0.0 => "0".into(),
        ..1e-3 => format!("{:.1} us", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

fn call_cells(row: &CallRow) -> Vec<String> {
    let bandwidth = |rate: Option<f64>| rate.map_or("-".into(), |it| format!("{:.3}", it / 1e9));
    vec![
        row.collective.clone(),
        row.bytes.to_string(),
        row.ranks.to_string(),
        row.device.into(),
        row.calls.to_string(),
        time(row.seconds),
        time(row.mean_seconds),
        time(row.waiting_seconds),
        bandwidth(row.algorithm_bytes_per_second),
        bandwidth(row.bus_bytes_per_second),
    ]
}

fn rank_cells(row: &RankRow) -> Vec<String> {
    vec![
        row.global_rank.to_string(),
        row.host.clone(),
        row.process.to_string(),
        row.calls.to_string(),
        time(row.seconds),
        time(row.waiting_seconds),
        time(row.others_waited_seconds),
    ]
}

fn unfinished(summary: &Summary, row: &Unfinished) -> String {
    let communicator = summary.communicators.iter().find(|it| it.id == row.communicator);
    let what = match row.call {
        Some(call) => format!("call {call} ({})", row.collective),
        None => format!("a transfer ({})", row.collective),
    };
    let (who, title) = (ranks(&row.global_ranks), communicator.map(title).unwrap_or_default());
    let how = if row.error.is_some() { "failed in" } else { "did not return from" };
    let absent = match ranks(&row.absent_global_ranks) {
        absent if absent.is_empty() => String::new(),
        absent => format!(", which global {absent} had not begun"),
    };
    let error = row.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    format!("Global {who} {how} {what} of communicator {title}{absent}{error}.")
}

/// Says what the tables leave out.
fn notes(summary: &Summary) -> Vec<String> {
    let Summary { captured_calls, untimed_calls, clock_skew_seconds, .. } = *summary;
    let mut notes: Vec<_> =
        summary.unfinished.iter().take(MAX_ROWS).map(|row| unfinished(summary, row)).collect();
    let is_partial = |row: &CommunicatorRow| row.global_ranks.len() < row.size as usize;
    let conditional = [
        (summary.unfinished.len() > MAX_ROWS, "--json has the other unfinished calls.".into()),
        (summary.calls.is_empty(), "No call has finished.".into()),
        (
            summary.communicators.iter().any(is_partial),
            "Some ranks are not in these files, so waits for them are not counted.".into(),
        ),
        (
            captured_calls > 0,
            format!("Calls captured in CUDA graphs have no times: {captured_calls}."),
        ),
        (
            untimed_calls > 0,
            format!("Calls whose end on the GPU was not recorded: {untimed_calls}."),
        ),
        (
            clock_skew_seconds > NOTABLE_SKEW_SECONDS,
            format!(
                "The ranks' clocks differ by at least {}, and each wait may be wrong by as much.",
                time(clock_skew_seconds)
            ),
        ),
    ];
    notes.extend(conditional.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note));
    let cut = |file| format!("{file} ends within an event, which is left out.");
    notes.extend(summary.cut_files.iter().map(cut));
    notes
}
