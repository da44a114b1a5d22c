//! What decides the speed of a GPU and can be counted without one. `--nocapture` shows the figures.
//!
//! Spills are held by a unit test in `src/cuda/driver/kernels.rs`, which has ptxas's log.

mod nccl;
mod plans;
pub mod report;
mod sends;
mod small;

use super::registered::{Registered, register};
use super::*;
use report::Report;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Shows the figures that a job printed.
fn show(outcome: Option<Outcome>) {
    let output = outcome.map(|outcome| outcome.output).unwrap_or_default();
    output.lines().filter(|line| line.starts_with("counted:")).for_each(|line| println!("{line}"));
}

/// Gives one thread all the ranks, each on a GPU of its own, so that one report covers them.
fn with_ranks(ranks: usize, settings: &[(&str, &str)], body: impl Fn(&[Rank]) + Sync) {
    if is_simulated() {
        let job = on_gpus(1).gpus(ranks).threads(true);
        show(settings.iter().fold(job, |job, (name, value)| job.env(name, value)).launch(|_| {
            let ranks = init_all(ranks);
            body(&ranks);
            ranks.into_iter().for_each(Rank::destroy);
        }));
    }
}

/// An out-of-place sum, with both buffers at a chosen distance from the start of their allocations.
struct Sum<'r> {
    ranks: &'r [Rank],
    data_type: Type,
    bytes: usize,
    offset: usize,
    /// Whether an all-gather, which gives the same with no arithmetic, stands in for it.
    gathers: bool,
    buffers: Vec<[Buffer; 2]>,
}

impl<'r> Sum<'r> {
    /// Each rank's input is zero outside its own segment, so the sum is `total` in every type.
    fn new(ranks: &'r [Rank], data_type: Type, bytes: usize, offset: usize) -> Self {
        let buffers = |rank: &Rank| {
            let element = data_type.bytes();
            let is_ours = |at: usize| (at - at % element) * ranks.len() / bytes == rank.index;
            let share = (0..bytes).map(|at| if is_ours(at) { Self::total(at) } else { 0 });
            let input: Vec<_> = std::iter::repeat_n(0, offset).chain(share).collect();
            [input, vec![0; offset + bytes]].map(|contents| Buffer::new(&rank.device, &contents))
        };
        let buffers = ranks.iter().map(buffers).collect();
        Self { ranks, data_type, bytes, offset, gathers: false, buffers }
    }

    fn total(at: usize) -> u8 {
        0x30 + (at % 13) as u8
    }

    /// Makes the call on all ranks, and checks it.
    fn count(&self) -> Report {
        let (count, kind) = (self.bytes / self.data_type.bytes(), self.data_type as i32);
        let issue = |(rank, buffers): (&Rank, &[Buffer; 2])| {
            let [send, recv] = buffers.each_ref().map(|buffer| buffer.at(self.offset));
            let (comm, stream) = (rank.comm, rank.device.stream);
            if self.gathers {
                let own = send.wrapping_add(rank.index * self.bytes / rank.ranks);
                ok!(ncclAllGather(own, recv, count / rank.ranks, kind, comm, stream));
            } else {
                ok!(ncclAllReduce(send, recv, count, kind, 0, comm, stream));
            }
        };
        self.buffers.iter().for_each(|[_, recv]| recv.write(&vec![0; self.offset + self.bytes]));
        let report = Report::of(|| {
            group(|| self.ranks.iter().zip(&self.buffers).for_each(issue));
            self.ranks.iter().for_each(|rank| rank.device.synchronize());
        });
        let expected: Vec<_> = (0..self.bytes).map(Self::total).collect();
        assert!(self.buffers.iter().all(|[_, recv]| recv.read()[self.offset..] == expected));
        report
    }

    fn count_registered(&self) -> Report {
        let ranks = self.ranks.iter().zip(&self.buffers);
        let buffers =
            ranks.flat_map(|(rank, buffers)| buffers.iter().map(move |it| (rank, it.at(0))));
        let handles: Vec<_> = buffers
            .map(|(rank, start)| (rank.comm, register(rank, start, self.offset + self.bytes)))
            .collect();
        let report = self.count();
        handles.into_iter().for_each(|(comm, handle)| ok!(ncclCommDeregister(comm, handle)));
        report
    }

    /// The first call of an algorithm also stores its steps.
    fn count_repeated(&self) -> Report {
        self.count();
        self.count()
    }

    fn is_a_buffer(&self, memory: &report::Line) -> bool {
        self.buffers.iter().flatten().any(|buffer| memory.holds(buffer.at(0)))
    }

    /// The bytes stored outside the buffers, as a share of the outputs.
    fn staged_share(&self, report: &Report) -> f64 {
        let elsewhere = report.lines("memory").filter(|memory| !self.is_a_buffer(memory));
        let stored: usize = elsewhere.map(|memory| memory.number("stored")).sum();
        stored as f64 / (self.bytes * self.ranks.len()) as f64
    }

    /// Of all bytes stored anywhere or loaded from the buffers, those that moved 16 at a time. Other
    /// loads are left out, since they include every turn of a wait.
    fn wide_share(&self, report: &Report) -> f64 {
        let total = |suffix: &str| -> usize {
            let moved = |memory: report::Line| {
                let of = |direction: &str| memory.number(&format!("{direction}{suffix}"));
                of("stored") + if self.is_a_buffer(&memory) { of("loaded") } else { 0 }
            };
            report.lines("memory").map(moved).sum()
        };
        assert!(total("") > self.bytes * self.ranks.len(), "{}", report.text);
        total("_wide") as f64 / total("") as f64
    }
}

#[test]
fn a_repeated_call_is_one_launch_and_at_most_five_cheap_driver_calls() {
    /// None of them allocates, waits, or reaches the GPU with more than a marker.
    const CHEAP: [&str; 8] = [
        "cuCtxGetCurrent",
        "cuCtxGetId",
        "cuEventRecord",
        "cuStreamGetCaptureInfo",
        "cuStreamGetCtx",
        "cuStreamGetId",
        "cuStreamIsCapturing",
        "cuStreamWaitEvent",
    ];
    if !is_simulated() {
        return;
    }
    show(on_gpus(2).run(|rank| {
        let cases = Collective::STANDARD.map(Case::new).into_iter().chain([floats(100_000)]);
        for case in cases {
            let call = case.prepare(rank);
            call.issue();
            let report = Report::of(|| call.issue());
            call.check();
            let times =
                |line: report::Line| vec![line.text("name").to_owned(); line.number("times")];
            let (launches, others): (Vec<_>, Vec<_>) =
                report.lines("call").flat_map(times).partition(|name| name == "cuLaunchKernelEx");
            let Case { collective, count, .. } = case;
            let found = format!("{collective:?} of {count}: {launches:?} and {others:?}");
            if rank.index == 0 {
                println!("counted: {found}");
            }
            let is_cheap = |name: &String| CHEAP.iter().any(|cheap| name.starts_with(cheap));
            assert!(launches.len() == 1 && others.len() <= 5, "{found}");
            assert!(others.iter().all(is_cheap), "{found}");
        }
    }));
}

fn crossings(ranks: &[Rank], bytes: usize) -> (usize, usize) {
    let report = Sum::new(ranks, Type::F32, bytes, 0).count_repeated();
    let [crossings, fences, instructions] = ["crossings", "system_fences", "instructions"]
        .map(|name| report.of_each_gpu(name).max().unwrap());
    println!(
        "counted: {bytes} bytes on {} ranks by {}: {crossings} crossings, {fences} system fences and \
         {instructions} instructions a rank",
        ranks.len(),
        ranks[0].last_algorithm(),
    );
    (crossings, fences)
}

#[test]
fn a_small_all_reduce_crosses_a_link_once_and_has_no_fence() {
    for ranks in [2, 8] {
        with_ranks(ranks, &[], |ranks| {
            for bytes in [8, 2 * KIB] {
                assert_eq!(crossings(ranks, bytes), (1, 0));
            }
        });
    }
}

/// There may be more, when a rank sees a later count than the one that it waits for.
#[test]
fn a_ring_crosses_links_at_least_twice_for_each_other_rank() {
    with_ranks(4, &[("OXCCL_ALGO", "ring"), ("NCCL_PROTO", "Simple")], |ranks| {
        let (crossings, fences) = crossings(ranks, KIB);
        assert!(crossings >= 6 && fences > 0);
    });
}

#[test]
fn a_large_all_reduce_sends_the_fewest_bytes_16_at_a_time_and_stages_none_if_registered() {
    with_ranks(4, &[], |ranks| {
        let sum = Sum::new(ranks, Type::F32, 8 * MIB, 0);
        let least = 2 * (ranks.len() - 1) * sum.bytes / ranks.len();
        for (is_registered, report) in [(false, sum.count()), (true, sum.count_registered())] {
            let sent: Vec<_> = (0..ranks.len()).map(|gpu| report.sent_by(gpu)).collect();
            let (wide, staged) = (sum.wide_share(&report), sum.staged_share(&report));
            println!(
                "counted: registered {is_registered}: sent {sent:?} for a bound of {least}; \
                 wide share {wide:.5}; staged share {staged:.5}"
            );
            assert!(sent.iter().all(|sent| (least..=least + least / 50).contains(sent)));
            assert!(wide >= 0.99);
            assert!(if is_registered { staged < 0.001 } else { (0.99..1.01).contains(&staged) });
        }
    });
}

/// Gives the instructions of three sums and an all-gather, each with aligned and with offset buffers.
fn count_offsets(ranks: &[Rank], way: &str, bytes: usize) -> [[usize; 2]; 4] {
    let calls = [(false, Type::F32), (false, Type::Bf16), (false, Type::U8), (true, Type::U8)];
    calls.map(|(gathers, data_type)| {
        let sums = [0, data_type.bytes()]
            .map(|offset| Sum { gathers, ..Sum::new(ranks, data_type, bytes, offset) });
        // The first call of each collective also stores its steps.
        (gathers || data_type == Type::F32).then(|| sums[0].count());
        let count = if way == "zero-copy" { Sum::count_registered } else { Sum::count };
        let reports = sums.each_ref().map(count);
        let wide = sums[0].wide_share(&reports[0]);
        let [aligned, offset] = reports.map(|it| it.of_each_gpu("instructions").sum::<usize>());
        println!(
            "counted: {way}, {} of {bytes} bytes of {data_type:?}: {aligned} instructions, and \
             {offset} or {:.2} times as many when offset; wide share {wide:.5}",
            if gathers { "all-gather" } else { "sum" },
            offset as f64 / aligned as f64
        );
        assert!(wide >= 0.99);
        [aligned, offset]
    })
}

#[test]
fn a_buffer_offset_by_one_element_takes_under_twice_the_instructions() {
    let compare = |ranks: &[Rank], way, bytes| {
        for [aligned, offset] in count_offsets(ranks, way, bytes) {
            assert!(offset < 2 * aligned, "{way}: {offset} against {aligned}");
        }
    };
    with_ranks(2, &[], |ranks| {
        compare(ranks, "shot", 16 * KIB);
        compare(ranks, "staged", 512 * KIB);
        compare(ranks, "zero-copy", 512 * KIB);
    });
    with_ranks(2, &[("NCCL_PROTO", "LL128")], |ranks| compare(ranks, "LL128", 512 * KIB));
}

/// Two of these miss the target above: an aligned pack takes one access, and an offset one up to seven.
/// So each is held within about a tenth of its count, which a faster aligned loop cannot hide.
#[test]
fn simple_steps_on_offset_buffers_keep_their_counts() {
    const LIMITS: [usize; 4] = [66_000, 76_000, 170_000, 50_000];
    // One block, so that its messages are as full as those of a large call.
    let simple = [("NCCL_PROTO", "Simple"), ("NCCL_MAX_NCHANNELS", "1")];
    with_ranks(2, &simple, |ranks| {
        let counts = count_offsets(ranks, "Simple", 256 * KIB);
        for ([_, offset], limit) in counts.into_iter().zip(LIMITS) {
            assert!(offset <= limit, "{offset} against {limit}");
        }
    });
}

/// As the driver sees it, whatever the library logs.
#[test]
fn eight_ranks_that_run_built_ins_take_under_128_mib_each() {
    if !is_simulated() {
        return;
    }
    show(on_gpus(8).threads(true).launch(|worker| {
        let before = free_bytes();
        let rank = Rank::join(worker);
        for collective in Collective::STANDARD {
            Case::new(collective).run(&rank);
        }
        floats(64 * KIB).run(&rank);
        let taken = before - free_bytes();
        if rank.index == 0 {
            println!("counted: {:.1} MiB of device memory", taken as f64 / MIB as f64);
        }
        assert!((1..128 * MIB).contains(&taken), "{taken} bytes");
        rank.destroy();
    }));
}

/// As `make install` ships it, with its compressed line tables. The wheel's copy is stripped of them.
#[test]
fn the_library_is_under_40_mb() {
    let bytes = built("liboxccl.so").metadata().unwrap().len();
    println!("counted: the library has {bytes} bytes");
    assert!(bytes < 40_000_000, "{bytes} bytes");
}
