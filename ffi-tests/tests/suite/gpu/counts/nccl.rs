//! Holds each call in `nccl.tsv` against what NCCL's kernels do for it on the same simulator.
//!
//! The table is of NCCL 2.28.9, built with CUDA 13.0 as PTX for `compute_90` and with the shared
//! runtime. One thread drove all ranks in a group, out of place, and the second call was counted and
//! checked. NCCL chose its algorithm and protocol, except that the `multicast` rows set
//! `NCCL_ALGO=NVLS`.
//!
//! The `plain` rows had no multicast. They needed `NCCL_CUMEM_ENABLE=0`, because NCCL does not zero the
//! counters that it puts in cuMem memory. An all-to-all of 8 ranks maps about 20 GB, and gpusim needs
//! host memory for all that is zeroed, so some runs left NCCL's data buffers unzeroed.

use std::collections::BTreeSet;
use std::ptr::null_mut;

use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};

use super::*;

/// Up to this size, a call may spend stores to save crossings.
const SMALL_BYTES: usize = 32 * KIB;

/// Calls of 4 MiB on 8 ranks that miss a target, with the instructions over NCCL's and the crossings
/// that they may not pass. The ignored test holds them to the targets.
const BEHIND: [(&str, f64, usize); 2] = [("broadcast", 1.2, 8), ("send", 1.0, 4)];

/// What a rank does on average, and the longest chain of crossings.
#[derive(Clone, Copy)]
struct Counts {
    instructions: usize,
    crossings: usize,
    link_bytes: usize,
    host_loads: usize,
}

/// A line of the table, or one in its form.
#[derive(Clone, Copy)]
struct Row<'t> {
    call: &'t str,
    data_type: &'t str,
    buffers: &'t str,
    ranks: usize,
    /// Of a rank's larger buffer.
    bytes: usize,
    counts: Counts,
}

impl<'t> Row<'t> {
    fn parse(line: &'t str) -> Self {
        let cells: Vec<_> = line.split('\t').collect();
        let [ranks, bytes, instructions, _fences, crossings, link_bytes, host_loads] =
            std::array::from_fn(|at| cells[3 + at].parse().unwrap());
        let counts = Counts { instructions, crossings, link_bytes, host_loads };
        Self { call: cells[0], data_type: cells[1], buffers: cells[2], ranks, bytes, counts }
    }

    /// Whether it is one of the 21 rows of which the mean is taken.
    fn is_in_the_mean(&self) -> bool {
        (self.call, self.data_type, self.buffers) == ("all_reduce", "f32", "plain")
            && self.bytes <= 16 * MIB
    }

    /// Whether it is left to the ignored test.
    fn is_dear(&self) -> bool {
        !self.is_in_the_mean() && self.ranks * self.bytes > 32 * MIB
    }

    fn limits_if_behind(&self) -> Option<(f64, usize)> {
        let is_that_size = (self.buffers, self.ranks, self.bytes) == ("plain", 8, 4 * MIB);
        BEHIND.iter().find(|it| is_that_size && it.0 == self.call).map(|it| (it.1, it.2))
    }

    fn case(&self) -> Case {
        let (collective, segments) = match self.call {
            "all_reduce" | "send" => (AllReduce, 1),
            "broadcast" => (Broadcast, 1),
            "all_gather" => (AllGather, self.ranks),
            "reduce_scatter" => (ReduceScatter, self.ranks),
            "all_to_all" => (AllToAll, self.ranks),
            other => panic!("the table has the call {other}"),
        };
        let data_type = if self.data_type == "bf16" { Type::Bf16 } else { Type::F32 };
        Case { collective, data_type, ..floats(self.bytes / segments / data_type.bytes()) }
    }

    /// Makes the call twice, counts the second, and checks the result.
    fn count(&self, ranks: &[Rank]) -> Report {
        let (case, sends) = (self.case(), self.call == "send");
        let neighbour = |rank: &Rank, step: usize| (rank.index + step) % self.ranks;
        let before = |rank: &Rank| neighbour(rank, self.ranks - 1);
        let prepare = |rank| match sends {
            true => case.prepare_expecting(rank, &[Piece::from_rank(before(rank), 0, case.count)]),
            false => case.prepare(rank),
        };
        let calls: Vec<_> = ranks.iter().map(prepare).collect();
        let issue = |(rank, call): (&Rank, &Call)| {
            if !sends {
                return call.issue();
            }
            let (kind, comm, stream) = (case.data_type as i32, rank.comm, rank.device.stream);
            ok!(ncclSend(call.send, case.count, kind, neighbour(rank, 1) as i32, comm, stream));
            ok!(ncclRecv(call.recv, case.count, kind, before(rank) as i32, comm, stream));
        };
        let run = || {
            group(|| ranks.iter().zip(&calls).for_each(issue));
            ranks.iter().for_each(|rank| rank.device.synchronize());
        };
        let windows =
            if self.buffers.ends_with("windows") { windows(ranks, &calls) } else { Vec::new() };
        report::slow_the_clock();
        run();
        let report = Report::of(run);
        windows.into_iter().for_each(|(comm, window)| ok!(ncclCommWindowDeregister(comm, window)));
        calls.into_iter().for_each(Call::check);
        report
    }
}

/// Makes a window of each call's input and of its output.
fn windows(ranks: &[Rank], calls: &[Call]) -> Vec<(Comm, Address)> {
    const SYMMETRIC: i32 = 1;
    let of_buffer = |which: usize| {
        let mut windows: Vec<_> = ranks.iter().map(|rank| (rank.comm, null_mut())).collect();
        group(|| {
            for ((comm, window), call) in windows.iter_mut().zip(calls) {
                let buffer = &call.buffers()[which];
                ok!(ncclCommWindowRegister(*comm, buffer.at(0), buffer.bytes(), window, SYMMETRIC));
            }
        });
        assert!(windows.iter().all(|(_, window)| !window.is_null()));
        windows
    };
    [0, 1].into_iter().flat_map(of_buffer).collect()
}

/// The table's five columns of counts.
fn cells(report: &Report, ranks: usize) -> String {
    let mean = |name| report.of_each_gpu(name).sum::<usize>() / ranks;
    let total = |lines: &str, home: fn(&report::Line) -> bool, names: &[&str]| -> usize {
        let moved = |line: report::Line| names.iter().map(|name| line.number(name)).sum::<usize>();
        report.lines(lines).filter(home).map(moved).sum()
    };
    let is_peers = |line: &report::Line| !["host", line.text("gpu")].contains(&line.text("home"));
    let linked =
        total("memory", is_peers, &["loaded", "stored"]) + total("switch", |_| true, &["sent"]);
    let host_loads = total("memory", |line| line.text("home") == "host", &["loaded"]);
    let crossings = report.of_each_gpu("crossings").max().unwrap();
    [
        mean("instructions"),
        mean("system_fences"),
        crossings,
        linked / ranks,
        host_loads.div_ceil(ranks),
    ]
    .map(|count| count.to_string())
    .join("\t")
}

/// Gives the chosen rows, each with our counts. Inside a job, or without a simulator, there are none.
fn measure(is_chosen: impl Fn(&Row) -> bool) -> Vec<(Row<'static>, Counts)> {
    measure_with(&[], is_chosen)
}

fn measure_with(
    settings: &[(&str, &str)],
    is_chosen: impl Fn(&Row) -> bool,
) -> Vec<(Row<'static>, Counts)> {
    let table = include_str!("nccl.tsv").lines().skip(1).map(Row::parse);
    let rows: Vec<_> = table.filter(is_chosen).collect();
    assert!(!rows.is_empty());
    let machines: BTreeSet<_> = rows.iter().map(|row| (row.ranks, row.buffers)).collect();
    let mut measured = Vec::new();
    for (gpus, buffers) in machines.into_iter().filter(|_| is_simulated()) {
        let rows = || rows.iter().filter(|row| (row.ranks, row.buffers) == (gpus, buffers));
        let options: &[_] = if buffers.starts_with("multicast") { &["--multicast"] } else { &[] };
        let job = on_gpus(1).gpus(gpus).threads(true).simulator(options);
        // NCCL had this setting too.
        let job = if buffers == "multicast" { job.env("NCCL_ALGO", "NVLS") } else { job };
        let job = settings.iter().fold(job, |job, (name, value)| job.env(name, value));
        let outcome = job.deadline(Duration::from_secs(1200)).launch(|_| {
            let mut ranks = init_all(gpus);
            for rank in &mut ranks {
                rank.device.uses_library_memory = buffers.ends_with("windows");
            }
            for row @ Row { call, data_type, bytes, .. } in rows() {
                let cells = cells(&row.count(&ranks), gpus);
                println!("found {call}\t{data_type}\t{buffers}\t{gpus}\t{bytes}\t{cells}");
            }
            ranks.into_iter().for_each(Rank::destroy);
        });
        let Some(Outcome { output, .. }) = outcome else { continue };
        let found: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("found ")).collect();
        assert_eq!(found.len(), rows().count(), "{output}");
        measured.extend(rows().copied().zip(found.into_iter().map(|line| Row::parse(line).counts)));
    }
    measured
}

fn ratio((row, ours): &(Row, Counts)) -> f64 {
    ours.instructions as f64 / row.counts.instructions as f64
}

/// Prints each row, and gives those that miss a target.
fn misses(measured: &[(Row, Counts)]) -> Vec<String> {
    let mut misses = Vec::new();
    for pair @ (Row { call, data_type, buffers, ranks, bytes, counts: theirs }, ours) in measured {
        let ratio = ratio(pair);
        let link_ratio = ours.link_bytes as f64 / theirs.link_bytes as f64;
        let found = format!(
            "{call} of {bytes} bytes of {data_type}, {buffers}, {ranks} ranks: {ratio:.2} times NCCL's \
             instructions, {link_ratio:.2} times its link bytes, {} crossings against {}, {} bytes \
             loaded from the host",
            ours.crossings, theirs.crossings, ours.host_loads
        );
        println!("counted: {found}");
        let holds_link_bytes = (*buffers, *ranks, *bytes) == ("windows", 8, MIB);
        if ratio > if *bytes <= SMALL_BYTES { 1.5 } else { 1.0 }
            || ours.crossings > theirs.crossings
            || ours.host_loads > 0
            || holds_link_bytes && link_ratio > 1.05
        {
            misses.push(found);
        }
    }
    misses
}

#[track_caller]
fn assert_none(misses: Vec<String>) {
    assert!(misses.is_empty(), "these miss a target:\n{}", misses.join("\n"));
}

#[test]
fn f32_all_reduces_take_seven_tenths_of_nccls_instructions_and_none_is_behind() {
    let measured = measure(|row| row.is_in_the_mean());
    if measured.is_empty() {
        return;
    }
    assert_eq!(measured.len(), 21);
    let mut misses = misses(&measured);
    let mean = measured.iter().map(ratio).product::<f64>().powf(1.0 / 21.0);
    let found = format!("the geometric mean of the instructions is {mean:.3} times NCCL's");
    println!("counted: {found}");
    misses.extend((mean > 0.7).then_some(found));
    assert_none(misses);
}

#[test]
fn no_other_call_on_plain_buffers_is_behind() {
    let is_chosen = |row: &Row| row.buffers == "plain" && !row.is_in_the_mean() && !row.is_dear();
    assert_none(misses(&measure(|row| is_chosen(row) && row.limits_if_behind().is_none())));
}

#[test]
fn the_calls_that_miss_a_target_fall_no_further_behind() {
    let measured = measure(|row| row.limits_if_behind().is_some());
    let found = misses(&measured);
    for pair @ (row, ours) in &measured {
        let (most, crossings) = row.limits_if_behind().unwrap();
        assert!(
            ratio(pair) <= most && ours.crossings <= crossings && ours.host_loads == 0,
            "{found:#?}"
        );
    }
}

#[test]
fn no_call_on_windows_or_through_the_switch_is_behind() {
    assert_none(misses(&measure(|row| row.buffers != "plain" && !row.is_dear())));
}

/// The ring takes LL128 at 4 MiB and Simple at 16.
#[test]
fn a_large_ring_is_not_behind() {
    let is_chosen = |row: &Row| {
        row.is_in_the_mean() && [(2, 16), (4, 4)].contains(&(row.ranks, row.bytes / MIB))
    };
    assert_none(misses(&measure_with(&[("OXCCL_ALGO", "ring")], is_chosen)));
}

#[test]
fn a_large_all_reduce_through_the_switch_sends_within_five_percent_of_nccls_bytes() {
    let measured = measure(|row| {
        (row.call, row.data_type) == ("all_reduce", "f32") && row.buffers.starts_with("multicast")
    });
    // This prints the other counts, which the ignored test holds.
    misses(&measured);
    for (row, ours) in measured {
        let theirs = row.counts.link_bytes;
        assert!(
            ours.link_bytes.abs_diff(theirs) <= theirs / 20,
            "{}: {}",
            row.buffers,
            ours.link_bytes
        );
    }
}

#[test]
#[ignore = "takes minutes, and fails for the calls that docs/reference/performance.md lists"]
fn none_of_the_largest_calls_is_behind() {
    assert_none(misses(&measure(|row| row.is_dear() || row.limits_if_behind().is_some())));
}
