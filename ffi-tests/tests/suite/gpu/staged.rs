//! Large collectives on plain buffers, which the zero-copy kernel stages through the ranks' areas.

use Collective::{AllGather, AllReduce, ReduceScatter};
use oxccl_ffi_tests::machine_code::{Instruction, basic_blocks, disassemble, loads_in_flight};

use super::counts::report::Report;
use super::faults::assert_halted;
use super::forms::{Algorithm, Way, downwards};
use super::graphs::{Graph, THREAD_LOCAL};
use super::ordering::weak;
use super::registered::{Registered, await_stop, register, simple};
use super::shots::{ALL_PAIRS, random_cases};
use super::*;
use crate::failures::{process_ids, signal};
use crate::properties::seeded;

/// No shorter call is staged.
const LEAST_BYTES: usize = (256 << 10) + 1;

/// Gives the call at least `bytes` in its larger buffer.
fn lengthened(case: Case, ranks: usize, bytes: usize) -> Case {
    let segments = if case.collective == AllReduce { 1 } else { ranks };
    Case { count: bytes.div_ceil(segments * case.data_type.bytes()), ..case }
}

/// One group, so that no kernel's start or end orders anything. Each half of the areas is used twice.
pub fn staged_calls(rank: &Rank) {
    let case = |seed| {
        let case = Case { collective: AllGather, seed, ..floats(0) };
        // This leaves no tail, whose fences would stand in for missing ones.
        lengthened(case, rank.ranks, 288 << 10).prepare(rank)
    };
    let calls: Vec<_> = (0..4).map(case).collect();
    group(|| calls.iter().for_each(Call::issue));
    calls.into_iter().for_each(Call::check);
}

/// One rank groups its calls and has registered their buffers, one replays them, and one runs ahead.
#[test]
fn any_calls_follow_each_other_under_weak_memory() {
    if !is_simulated() {
        return;
    }
    let job = on_gpus(3).threads(true).env("NCCL_MAX_NCHANNELS", "3");
    weak(job, "Simple", seeded(60).u64(..)).run(|rank| {
        let cases: Vec<_> = (random_cases(61, 3, 1 << 10).take(8))
            .map(|case| lengthened(case, 3, LEAST_BYTES + 40 * case.count))
            .collect();
        let calls: Vec<_> = cases.iter().map(|case| case.prepare(rank)).collect();
        let each = cases.iter().zip(&calls).filter(|_| rank.index == 0);
        let registered: Vec<_> =
            each.map(|(case, call)| Registered::new(rank, case, call)).collect();
        let (issue, stream) = (|| calls.iter().for_each(Call::issue), rank.device.stream);
        match rank.index {
            0 => group(issue),
            1 => Graph::capture(stream, THREAD_LOCAL, issue).replay(stream),
            _ => issue(),
        }
        rank.device.synchronize();
        drop(registered);
        calls.into_iter().for_each(Call::check);
    });
}

/// One block's part of the area holds less than half of each call. Ranks have scalars of their own.
#[test]
fn a_call_that_outgrows_the_area_takes_passes() {
    if !is_simulated() {
        return;
    }
    on_gpus(2).env("NCCL_MAX_NCHANNELS", "1").run(|rank| {
        for collective in ALL_PAIRS {
            let (op, placement) = (Op::DevicePreMulSum, Placement::Mixed);
            let case = Case { collective, op, placement, data_type: Type::F64, ..floats(0) };
            lengthened(case, 2, (2 << 20) + 5000).run(rank);
        }
    });
}

/// Sums of these types have a loop for buffers that are not aligned.
#[test]
fn sums_take_buffers_at_any_offset() {
    on_gpus(3).threads(true).run(|rank| {
        for (data_type, collective) in
            [(Type::F32, AllReduce), (Type::Bf16, ReduceScatter), (Type::F16, AllReduce)]
        {
            let case = Case { data_type, collective, aligned: false, ..floats(0) };
            lengthened(case, 3, 400_001).run(rank);
        }
    });
}

#[test]
fn a_call_crosses_a_link_once_for_each_hop() {
    if !is_simulated() {
        return;
    }
    on_gpus(1).gpus(4).threads(true).launch(|_| {
        let ranks = init_all(4);
        for collective in ALL_PAIRS {
            let case = lengthened(Case { collective, ..floats(0) }, 4, 1 << 20);
            let calls: Vec<_> = ranks.iter().map(|rank| case.prepare(rank)).collect();
            let report = Report::of(|| {
                group(|| calls.iter().for_each(Call::issue));
                ranks.iter().for_each(|rank| rank.device.synchronize());
            });
            calls.into_iter().for_each(Call::check);
            let hops = if collective == AllReduce { 2 } else { 1 };
            assert_eq!(report.of_each_gpu("crossings").max(), Some(hops), "{collective:?}");
            let least = hops * (3 << 18);
            assert!((0..4).all(|gpu| (least..least + least / 100).contains(&report.sent_by(gpu))));
        }
        ranks.into_iter().for_each(Rank::destroy);
    });
}

/// Gives each rank's sums of floats whose order and rounding show. The inputs have all kinds of bits,
/// NaNs among them, and start with zeros of both signs.
fn sums(ranks: &[Rank], case: Case, registers: bool) -> Vec<Vec<u8>> {
    let (bytes, width) = (case.count * case.data_type.bytes(), 8 * case.data_type.bytes());
    let segments = if case.collective == AllReduce { 1 } else { ranks.len() };
    let prepare = |rank: &Rank| {
        let mut rng = seeded(62 + rank.index);
        let bits = |at| match at {
            0..64 => u64::from(at % 2 == 0 || rank.index > 0) << (width - 1),
            64..4096 => rng.u64(..) >> (64 - width),
            // Their exponents are close.
            _ => rng.u64(..) >> (70 - width) | 1 << (width - 2),
        };
        let input = case.data_type.pack((0..segments * case.count).map(bits));
        [input, vec![0; bytes]].map(|it| Buffer::new(&rank.device, &it))
    };
    let buffers: Vec<_> = ranks.iter().map(prepare).collect();
    let each = || ranks.iter().zip(&buffers);
    let handles: Vec<_> = (each().filter(|_| registers))
        .flat_map(|(rank, pair)| {
            pair.each_ref().map(|it| (rank, register(rank, it.at(0), it.bytes())))
        })
        .collect();
    let issue = |(rank, [send, recv]): (&Rank, &[Buffer; 2])| {
        let (send, recv, stream) = (send.at(0), recv.at(0), rank.device.stream);
        let (count, kind, op) = (case.count, case.data_type as i32, case.op as i32);
        match case.collective {
            AllReduce => ok!(ncclAllReduce(send, recv, count, kind, op, rank.comm, stream)),
            _ => ok!(ncclReduceScatter(send, recv, count, kind, op, rank.comm, stream)),
        }
    };
    group(|| each().for_each(issue));
    let outputs = buffers.iter().map(|[_, recv]| recv.read()).collect();
    handles.into_iter().for_each(|(rank, handle)| ok!(ncclCommDeregister(rank.comm, handle)));
    outputs
}

/// Runs the sums under Simple, which stages them, and under LL128, which takes the steps.
fn assert_same_bits(job: Job, ranks: usize, cases: &[Case]) {
    let found = [("Simple", "else staged"), ("LL128", "else steps")].map(|(protocol, form)| {
        let job = job.clone().gpus(ranks).threads(true).env("NCCL_DEBUG", "TRACE");
        let outcome =
            job.env("NCCL_PROTO", protocol).env("NCCL_MAX_NCHANNELS", "4").launch(|_| {
                let ranks = init_all(ranks);
                for &case in cases {
                    let case = lengthened(case, ranks.len(), 270 << 10);
                    let plain = sums(&ranks, case, false);
                    assert!(protocol == "LL128" || plain == sums(&ranks, case, true), "{case:?}");
                    let mut hasher = std::hash::DefaultHasher::new();
                    std::hash::Hash::hash(&plain, &mut hasher);
                    println!("sum {:x}", std::hash::Hasher::finish(&hasher));
                }
                ranks.into_iter().for_each(Rank::destroy);
            })?;
        assert!(outcome.output.contains(form), "{}", outcome.output);
        let lines = outcome.output.lines().filter(|line| line.starts_with("sum "));
        Some(lines.map(str::to_owned).collect::<Vec<_>>())
    });
    let [Some(staged), Some(steps)] = found else { return };
    assert_eq!((staged.len(), &staged), (cases.len(), &steps), "{ranks} ranks");
}

/// Each number of ranks has loops of its own, and the larger two leave some of their sources out.
#[test]
fn sums_have_the_bits_of_the_steps() {
    if !is_simulated() {
        return;
    }
    let cases = [
        Case { data_type: Type::Bf16, ..floats(0) },
        Case { data_type: Type::F16, collective: ReduceScatter, ..floats(0) },
        Case { collective: ReduceScatter, ..floats(0) },
    ];
    for ranks in [2, 3, 5] {
        assert_same_bits(on_gpus(1), ranks, &cases);
    }
}

/// Each of the plan's chunks has another order, and its halves round at every addition.
#[test]
fn a_plan_between_all_pairs_is_staged_in_its_own_order() {
    if !is_simulated() {
        return;
    }
    let plan = Algorithm { collective: AllReduce, way: Way::TwoHops, sum: downwards };
    let job = on_gpus(1).gpus(3).threads(true).file_with("owners.xml", || plan.xml(3, "LL128"));
    let outcome = job.env("NCCL_DEBUG", "TRACE").launch(|_| {
        let (ranks, handle) = (init_all(3), load_plan("owners.xml"));
        const COUNT: usize = 6 * 17_000;
        let value = |rank, at| ((at * 7 + rank * 131) % 1009) as f32 / 3_f32.powi(rank as i32);
        let input = |rank: &Rank| {
            let values = (0..COUNT).flat_map(|at| value(rank.index, at).to_le_bytes());
            Buffer::new(&rank.device, &values.collect::<Vec<_>>())
        };
        let buffers: Vec<_> = ranks.iter().map(|rank| [input(rank), input(rank)]).collect();
        group(|| {
            for (rank, [send, recv]) in ranks.iter().zip(&buffers) {
                let code = run_plan_on(handle, [send.at(0), recv.at(0)], COUNT, rank);
                assert_success(code, "the plan");
            }
        });
        let sum = |at: usize| -> f32 {
            let order = downwards(3, 0, (at * 6 / COUNT % 3) as u32).concat();
            order.into_iter().map(|rank| value(rank as usize, at)).sum()
        };
        let expected: Vec<_> = (0..COUNT).flat_map(|at| sum(at).to_le_bytes()).collect();
        assert!(buffers.iter().all(|[_, recv]| recv.read() == expected));
        ranks.into_iter().for_each(Rank::destroy);
    });
    assert!(outcome.is_none_or(|it| {
        it.output.contains("owners.xml, LL128, zero-copy kernel if registered, else staged")
    }));
}

#[test]
fn a_different_call_writes_no_output() {
    simple(on_gpus(2).threads(true)).launch(|worker| {
        let (rank, contents) = (Rank::join(worker), vec![1; 1 << 19]);
        let buffer = Buffer::new(&rank.device, &contents);
        let (at, count) = (buffer.at(0), [1 << 19, 3 << 17][rank.index]);
        worker.barrier();
        ok!(ncclAllReduce(at, at, count, Type::U8 as i32, 0, rank.comm, rank.device.stream));
        assert_halted(&rank, INVALID_USAGE, &["ranks disagree on call 1"]);
        assert!(buffer.read() == contents);
        worker.barrier();
        ok!(ncclCommAbort(rank.comm));
    });
}

#[test]
fn an_abort_ends_the_wait_for_a_peer() {
    on_gpus(2).threads(true).launch(|worker| {
        let rank = Rank::join(worker);
        let call = floats(1 << 17).prepare(&rank);
        if rank.index == 0 {
            call.issue();
            assert_waits(rank.device.stream);
        }
        worker.barrier();
        ok!(ncclCommAbort(rank.comm));
        rank.device.synchronize();
    });
}

/// Returns once the process's kernels do nothing but wait for a peer.
pub fn await_polling() {
    assert_soon(|| {
        let report = Report::of(|| thread::sleep(Duration::from_millis(50)));
        let total = |name| report.lines("memory").map(|it| it.number(name)).sum::<usize>();
        total("loaded") > 512 && total("stored") == 0 && total("loaded_wide") == 0
    });
}

/// A peer reads the area after its owner's call has ended.
#[test]
fn a_rank_may_end_its_communicator_while_a_peer_still_reads() {
    if !is_simulated() {
        return;
    }
    for cumem in ["0", "1"] {
        let job = on_gpus(2).env("NCCL_CUMEM_ENABLE", cumem).env("NCCL_MAX_NCHANNELS", "1");
        job.launch(|worker| {
            let rank = Rank::join(worker);
            let call = Case { collective: AllGather, ..floats(1 << 16) }.prepare(&rank);
            let processes = process_ids(worker);
            if rank.index == 1 {
                call.issue();
                // It has then done all that rank 0 needs.
                await_polling();
                signal(processes[1], libc::SIGSTOP);
            } else {
                await_stop(processes[1]);
                call.issue();
            }
            call.check();
            rank.destroy();
            (worker.index == 0).then(|| signal(processes[1], libc::SIGCONT));
        });
    }
}

#[test]
fn sums_and_copies_have_at_least_eight_loads_in_flight() {
    for architecture in [90, 100] {
        let Some(code) = disassemble("oxccl_run", architecture) else { continue };
        let count =
            |block: &[Instruction], pattern| block.iter().filter(|it| it.is(pattern)).count();
        // A tile of a sum has 16 loads, and a store for each of its rows.
        let sums = basic_blocks(&code).into_iter().filter(|it| count(it, "LDG.128") == 16);
        let mut sums: Vec<_> = sums.map(|it| (count(it, "STG.128"), loads_in_flight(it))).collect();
        sums.sort_unstable();
        println!("counted: rows and loads in flight on sm_{architecture}: {sums:?}");
        // There is a loop for each of three types on 8, 4 and 2 ranks.
        assert_eq!(sums.iter().map(|it| it.0).collect::<Vec<_>>(), [2, 2, 2, 4, 4, 4, 8, 8, 8]);
        assert!(sums.iter().all(|it| it.1 >= 8), "{sums:?}");

        let is_copy = |it: &&[Instruction]| count(it, "LDG.128") == 8 && count(it, "STG.128") == 8;
        let copies: Vec<_> = basic_blocks(&code).into_iter().filter(is_copy).collect();
        assert!(!copies.is_empty() && copies.iter().all(|it| loads_in_flight(it) == 8));
    }
}
