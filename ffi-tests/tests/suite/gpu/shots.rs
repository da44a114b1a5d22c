//! Small collectives that run as shots, with no step interpreter and no credits.

use Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};

use super::counts::report::Report;
use super::graphs::{Graph, THREAD_LOCAL};
use super::ordering::weak;
use super::registered::register;
use super::*;
use crate::properties::seeded;
use crate::transfers::Message;

/// Those in which every rank hears from every other.
pub const ALL_PAIRS: [Collective; 4] = [AllReduce, AllGather, ReduceScatter, AllToAll];

/// Calls of each of those in turn, the same on all ranks.
pub fn random_cases(seed: usize, ranks: usize, max_bytes: usize) -> impl Iterator<Item = Case> {
    let mut rng = seeded(seed);
    ALL_PAIRS.into_iter().cycle().map(move |it| Case::random_of(it, &mut rng, ranks, max_bytes))
}

/// With no wait between the calls, so that a rank runs as far ahead as it can. Rooted calls, which
/// let it run further, come in between.
pub fn back_to_back(rank: &Rank) {
    let mut cases: Vec<_> = random_cases(40, rank.ranks, 12 << 10).take(24).collect();
    for at in [3, 11, 12] {
        cases.insert(at, Case { root: at % rank.ranks, ..Case::new(Collective::Broadcast) });
    }
    let calls: Vec<_> = cases.iter().map(|case| case.prepare(rank)).collect();
    calls.iter().for_each(Call::issue);
    calls.into_iter().for_each(Call::check);
}

#[test]
fn a_rank_that_runs_ahead_overwrites_nothing_under_weak_memory() {
    if !is_simulated() {
        return;
    }
    let three = on_gpus(3).threads(true);
    let jobs = [
        three.clone().simulator(&["--links", "pcie"]).env("NCCL_P2P_LEVEL", "SYS"),
        three.gpus(1),
        on_gpus(2),
    ];
    for (job, algorithm) in jobs.into_iter().zip(["twoshot", "oneshot", "twoshot"]) {
        weak(job.env("OXCCL_ALGO", algorithm), "LL", seeded(41).u64(..)).run(back_to_back);
    }
}

/// With 6 ranks a thread takes its peers in two batches, and the small counts leave pieces empty.
#[test]
fn pieces_of_any_length_take_any_number_of_rounds() {
    let job = on_gpus(6).threads(true).env("NCCL_BUFFSIZE", "8192").env("OXCCL_ALGO", "twoshot");
    job.env("NCCL_MAX_NCHANNELS", "2").run(|rank| {
        for count in [6, 7, 25, 97, 6 * 16_384 + 1, 110_003] {
            let case = Case { data_type: Type::U8, aligned: false, op: Op::Avg, ..floats(count) };
            Case { placement: Placement::Mixed, ..case }.run(rank);
            assert_eq!(rank.last_algorithm(), "builtin:twoshot");
        }
        for collective in [AllGather, ReduceScatter, AllToAll] {
            Case { collective, op: Op::DevicePreMulSum, ..floats(4099) }.run(rank);
        }
    });
}

/// The 16th round's flag is zero, which is what lines hold that no message has reached.
#[test]
fn a_long_message_is_not_taken_for_arrived_when_its_flag_has_wrapped() {
    if !is_simulated() {
        return;
    }
    let job = on_gpus(2).threads(true).env("NCCL_MAX_NCHANNELS", "1");
    weak(job, "LL", seeded(42).u64(..)).run(|rank| {
        (0..15).for_each(|_| floats(1).run(rank));
        (0..2).for_each(|seed| Case { seed, ..floats(2048) }.run(rank));
    });
}

#[test]
fn one_rank_calls_alone_what_another_groups_and_a_third_replays() {
    on_gpus(3).threads(true).env("NCCL_BUFFSIZE", "8192").run(|rank| {
        let cases = random_cases(43, 3, 200 << 10).take(8).chain([floats(20_001)]);
        let calls: Vec<_> =
            cases.map(|case| Case { placement: Placement::OutOfPlace, ..case }).collect();
        let calls: Vec<_> = calls.iter().map(|case| case.prepare(rank)).collect();
        let (message, stream) = (Message::new(rank, 1, 0, 100, 0), rank.device.stream);
        let issue = || {
            calls.iter().for_each(Call::issue);
            message.issue();
        };
        let graph = (rank.index == 2).then(|| Graph::capture(stream, THREAD_LOCAL, issue));
        for _ in 0..3 {
            match &graph {
                Some(graph) => graph.replay(stream),
                None if rank.index == 1 => group(issue),
                None => issue(),
            }
            // Another result in between, so that no replay can live on what the last one left.
            floats(300).run(rank);
        }
        calls.into_iter().for_each(Call::check);
        message.check();
    });
}

/// Even a communicator's first call, as there are no steps to store, and at a count that leaves a tail.
#[test]
fn a_shot_is_one_launch_and_crosses_a_link_once_for_each_hop() {
    if !is_simulated() {
        return;
    }
    on_gpus(1).gpus(4).threads(true).launch(|_| {
        let ranks = init_all(4);
        let others = [AllGather, ReduceScatter, AllToAll].map(|it| (it, 3001, 1));
        for (collective, count, hops) in
            [(AllReduce, 5001, 1), (AllReduce, 100_001, 2)].into_iter().chain(others)
        {
            let calls: Vec<_> = ranks
                .iter()
                .map(|rank| Case { collective, ..floats(count) }.prepare(rank))
                .collect();
            let report = Report::of(|| {
                calls.iter().for_each(Call::issue);
                ranks.iter().for_each(|rank| rank.device.synchronize());
            });
            calls.into_iter().for_each(Call::check);
            let launches =
                report.lines("call").find(|line| line.text("name") == "cuLaunchKernelEx");
            let [crossings, fences] =
                ["crossings", "system_fences"].map(|name| report.of_each_gpu(name).max().unwrap());
            let found = (launches.unwrap().number("times"), crossings, fences);
            assert_eq!(found, (4, hops, 0), "{collective:?} of {count}");
        }
        ranks.into_iter().for_each(Rank::destroy);
    });
}

/// The values are such that the order of a sum shows. Under Simple, the step interpreter runs it
/// on the first buffer. A ring would take another order, and `OXCCL_REPRODUCIBLE` passes it over.
#[test]
fn shots_zero_copy_jobs_and_steps_all_add_in_rank_order() {
    const COUNT: usize = 3001;
    let value =
        |rank: usize, at: usize| ((at * 7 + rank * 131) % 1009) as f32 / 3_f32.powi(rank as i32);
    let sum = |order: [usize; 4]| -> Vec<u8> {
        let total = |at| order.iter().map(|&rank| value(rank, at)).sum::<f32>();
        (0..COUNT).flat_map(|at| total(at).to_le_bytes()).collect()
    };
    assert!(sum([0, 1, 2, 3]) != sum([1, 2, 3, 0]));
    let ways = [("oneshot", "LL"), ("twoshot", "LL"), ("twoshot", "Simple"), ("ring", "Simple")];
    for (algorithm, protocol) in ways {
        let job = on_gpus(4).threads(true).env("NCCL_BUFFSIZE", "8192");
        let job = job.env("OXCCL_REPRODUCIBLE", u8::from(algorithm == "ring").to_string());
        job.env("OXCCL_ALGO", algorithm).env("NCCL_PROTO", protocol).run(|rank| {
            let input: Vec<_> =
                (0..COUNT).flat_map(|at| value(rank.index, at).to_le_bytes()).collect();
            let buffers = [(); 2].map(|()| Buffer::new(&rank.device, &input));
            register(rank, buffers[1].at(0), input.len());
            for buffer in &buffers {
                let (at, kind) = (buffer.at(0), Type::F32 as i32);
                ok!(ncclAllReduce(at, at, COUNT, kind, 0, rank.comm, rank.device.stream));
                assert!(buffer.read() == sum([0, 1, 2, 3]));
            }
        });
    }
}

/// The calls that have kernels of their own, with pieces that are empty, short, ragged or misaligned.
/// They are enough to pass the rounds in which flags wrap.
fn quick_cases(ranks: usize) -> impl Iterator<Item = Case> {
    let mut rng = seeded(44);
    let types = [Type::F32, Type::Bf16, Type::F16].into_iter().cycle();
    let counts = [2, 64, 3, 301, 1024, 7, 136, ranks * 8 + 1].into_iter();
    let shapes = counts.flat_map(|count| ALL_PAIRS.map(|collective| (collective, count)));
    shapes.zip(types).map(move |((collective, count), data_type)| Case {
        data_type,
        aligned: rng.u8(..3) > 0,
        placement: rng.choice(Placement::ALL).unwrap(),
        seed: rng.u64(..),
        count,
        ..Case::new(collective)
    })
}

/// The last rank makes its calls in a group, where they run the general code.
#[test]
fn quick_shots_work_with_each_other_and_with_the_general_code() {
    if !is_simulated() {
        return;
    }
    for (ranks, algorithm) in [
        (2, "oneshot"),
        (2, "twoshot"),
        (3, "twoshot"),
        (4, "oneshot"),
        (5, "oneshot"),
        (8, "twoshot"),
    ] {
        let job = on_gpus(ranks).threads(true).env("OXCCL_ALGO", algorithm);
        weak(job, "LL", seeded(45).u64(..)).run(|rank| {
            let calls: Vec<_> = quick_cases(ranks).map(|case| case.prepare(rank)).collect();
            let issue = || calls.iter().for_each(Call::issue);
            if rank.index == ranks - 1 {
                group(issue)
            } else {
                issue()
            }
            calls.into_iter().for_each(Call::check);
        });
    }
}

/// Each call reads what the one before has written. All are enqueued before the first can finish.
pub fn chained_sums(rank: &Rank) {
    let buffer = Buffer::new(&rank.device, &Type::F32.pack([1_f32.to_bits().into(); 256]));
    let (at, stream) = (buffer.at(0), rank.device.stream);
    let sum = |_| ok!(ncclAllReduce(at, at, 256, Type::F32 as i32, 0, rank.comm, stream));
    Graph::capture(stream, THREAD_LOCAL, || (0..6).for_each(sum)).replay(stream);
    let expected = Type::F32.pack([(rank.ranks as f32).powi(6).to_bits().into(); 256]);
    assert!(rank.wait() == SUCCESS && buffer.read() == expected, "elements are wrong");
}

#[test]
fn a_shot_that_starts_early_waits_for_the_one_before() {
    if is_simulated() {
        weak(on_gpus(2).threads(true), "LL", seeded(46).u64(..)).run(chained_sums);
    }
}
