//! Reducing and broadcasting in the NVLink switch.

use std::ptr::null_mut;
use std::time::Instant;

use super::counts::report::Report;
use super::freed::{await_mappings, mappings};
use super::graphs::{Graph, THREAD_LOCAL};
use super::network::assert_logged;
use super::registered::await_stop;
use super::staged::await_polling;
use super::*;
use crate::failures::{process_ids, signal};
use crate::memory::{SUSPEND_MEMORY, statistics};
use crate::properties::seeded;
use crate::windows::{library_buffer, window};

const NVLS: &str = "builtin:nvls";
const COLLECTIVES: [Collective; 3] =
    [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter];

/// A job whose calls all take the switch if they can.
pub fn forced(job: Job, switch: &str) -> Job {
    job.simulator(&[switch]).env("NCCL_ALGO", "NVLS")
}

fn on_switch(ranks: usize) -> Job {
    forced(on_gpus(ranks), "--multicast")
}

/// Runs a case, on a window in each rank for which `has_window` holds.
fn run(case: Case, rank: &Rank, has_window: impl Fn(usize) -> bool) {
    let mut rank = Rank { ..*rank };
    rank.device.uses_library_memory = true;
    let call = case.prepare(&rank);
    let input = &call.buffers()[0];
    let window = window(&rank, input.at(0), input.bytes());
    assert!(!window.is_null());
    if !has_window(rank.index) {
        ok!(ncclCommWindowDeregister(rank.comm, window));
    }
    call.run();
    assert_eq!(rank.last_algorithm(), NVLS, "{case:?}");
}

pub fn dependent_switched_calls(rank: &Rank) {
    calls_around(Collective::AllReduce, rank);
}

/// Calls follow each other with no pause, and take several passes. The `second` may be staged.
fn calls_around(second: Collective, rank: &Rank) {
    let cases = (0..).zip([Collective::AllReduce, second].into_iter().chain(COLLECTIVES));
    let case =
        |(seed, collective)| Case { seed, count: 140_000 / rank.ranks, ..Case::new(collective) };
    let calls: Vec<_> = cases.map(|it| case(it).prepare(rank)).collect();
    calls.iter().for_each(Call::issue);
    assert_eq!(rank.last_algorithm(), NVLS);
    calls.into_iter().for_each(Call::check);
    run(floats(140_000), rank, |_| true);
}

#[test]
fn any_length_alignment_and_placement_is_right_with_and_without_windows() {
    if !is_simulated() {
        return;
    }
    let narrow = on_switch(3).env("NCCL_MAX_CTAS", "1").hide_other_gpus();
    for (job, bytes) in [(narrow, 1 << 20), (on_switch(5).threads(true), 200 << 10)] {
        job.run(|rank| {
            let mut rng = seeded(70);
            for turn in 0..18 {
                let collective = COLLECTIVES[turn % 3];
                let mut case = Case::random_of(collective, &mut rng, rank.ranks, bytes);
                case.op = Op::Sum;
                case.count = case.count.max(1);
                if collective.reduces() {
                    case.data_type = [Type::F32, Type::F16, Type::Bf16][turn / 3 % 3];
                }
                case.run(rank);
                assert_eq!(rank.last_algorithm(), NVLS, "{case:?}");
                let placement =
                    [Placement::Mixed, Placement::InPlace, Placement::OutOfPlace][turn / 6];
                let count = if turn < 9 { case.count.next_multiple_of(8) } else { bytes / 16 };
                run(Case { count, placement, aligned: true, ..case }, rank, |at| {
                    at > 0 || turn % 4 > 0
                });
            }
        });
    }
}

#[test]
fn calls_are_right_under_weak_memory() {
    for job in [on_switch(3).threads(true), on_switch(2)].iter().filter(|_| is_simulated()) {
        let job = super::ordering::weak(job.clone(), "Simple", seeded(71).u64(..));
        job.env("NCCL_MAX_CTAS", "1").run(|rank| calls_around(Collective::AllToAll, rank));
    }
}

/// One rank groups its calls, one replays them, and one runs ahead and lacks some windows.
#[test]
fn ranks_may_differ_in_grouping_and_in_windows() {
    if !is_simulated() {
        return;
    }
    let job = on_switch(3).threads(true).env("NCCL_MAX_CTAS", "2");
    super::ordering::weak(job, "Simple", seeded(73).u64(..)).run(|rank| {
        let mut rank = Rank { ..*rank };
        rank.device.uses_library_memory = true;
        let cases = COLLECTIVES.into_iter().flat_map(|collective| {
            [6000, 0, 5000].map(|count| Case { collective, aligned: true, ..floats(count) })
        });
        let prepare = |case: Case| {
            let call = case.prepare(&rank);
            if case.count > 0 {
                let input = &call.buffers()[0];
                let window = window(&rank, input.at(0), input.bytes());
                if rank.index == 2 && case.count == 6000 {
                    ok!(ncclCommWindowDeregister(rank.comm, window));
                }
            }
            call
        };
        let calls: Vec<_> = cases.map(prepare).collect();
        let (issue, stream) = (|| calls.iter().for_each(Call::issue), rank.device.stream);
        match rank.index {
            0 => group(issue),
            1 => Graph::capture(stream, THREAD_LOCAL, issue).replay(stream),
            _ => issue(),
        }
        assert_eq!(rank.last_algorithm(), NVLS);
        calls.into_iter().for_each(Call::check);
    });
}

/// Gives the rank's input to a sum whose bits depend on its order.
fn uneven(rank: &Rank, count: usize) -> Vec<u8> {
    let mut rng = seeded(72 + rank.index);
    Type::F32.pack((0..count).map(|_| Type::F32.encode(rng.f64() * 10_f64.powi(rng.i32(-4..4)))))
}

fn sum(rank: &Rank, [from, to]: [&Buffer; 2]) -> Code {
    let (count, kind) = (from.bytes() / 4, Type::F32 as i32);
    call!(ncclAllReduce(from.at(0), to.at(0), count, kind, 0, rank.comm, rank.device.stream))
}

#[test]
fn all_ranks_get_the_same_bits_whatever_is_registered_and_wherever_it_lies() {
    const COUNT: usize = 10_000;
    if !is_simulated() {
        return;
    }
    on_switch(4).launch(|worker| {
        let rank = Rank::join(worker);
        let (input, memory) = (uneven(&rank, COUNT), library_buffer(&rank, &[0; 9 * COUNT]));
        let bits = |[from, to]: [usize; 2]| {
            let (from, to, kind) = (memory.at(from), memory.at(to), Type::F32 as i32);
            // SAFETY: the memory reaches past both buffers.
            unsafe { rank.device.write(from, &input) };
            ok!(ncclAllReduce(from, to, COUNT, kind, 0, rank.comm, rank.device.stream));
            assert_eq!(rank.last_algorithm(), NVLS);
            // SAFETY: as above.
            unsafe { rank.device.read(to, input.len()) }
        };
        let (apart, own) = (4 * COUNT + 64, rank.index);
        let first = bits([0, apart]);
        assert!(worker.exchange(&first).iter().all(|theirs| *theirs == first));
        for has_window in [false, true] {
            has_window.then(|| window(&rank, memory.at(0), memory.bytes()));
            for offsets in [[0, apart], [0, 0], [4, 4], [16 * own, apart], [0, own % 2 * apart]] {
                assert!(bits(offsets) == first, "{offsets:?}");
            }
        }
        rank.destroy();
    });
}

#[test]
fn by_default_only_large_plain_sums_among_over_four_ranks_take_the_switch() {
    if !is_simulated() {
        return;
    }
    let large = floats(200_000);
    let takes = |rank: &Rank, case: Case| {
        case.run(rank);
        rank.last_algorithm() == NVLS
    };
    let job = |ranks| on_gpus(ranks).threads(true).simulator(&["--multicast"]);
    job(5).run(|rank| {
        assert!(takes(rank, large));
        for case in [
            floats(1000),
            Case { op: Op::Max, ..large },
            Case { op: Op::Avg, ..large },
            Case { data_type: Type::I32, ..large },
            Case { count: 40_000, ..Case::new(Collective::AllGather) },
            Case { count: 40_000, ..Case::new(Collective::ReduceScatter) },
        ] {
            assert!(!takes(rank, case), "{case:?}");
        }
    });
    let by_name = job(2).env("OXCCL_ALGO", "nvls");
    by_name.run(|rank| {
        assert!(takes(rank, floats(10)) && !takes(rank, Case { op: Op::Max, ..floats(10) }))
    });
    // With no group to be had, any attempt at NVLS would warn.
    let none = |job: Job| job.simulator(&["--multicast-groups", "0"]).env("NCCL_DEBUG", "WARN");
    for job in [
        job(4),
        job(5).gpus(4),
        job(5).env("NCCL_NVLS_ENABLE", "0"),
        job(5).env("NCCL_ALGO", "^NVLS"),
        job(5).env("NCCL_ALGO", "allreduce:tree"),
        job(5).env("OXCCL_REPRODUCIBLE", "1"),
        on_switch(2).env("OXCCL_REPRODUCIBLE", "1"),
        on_switch(2).env("NCCL_CUMEM_ENABLE", "0"),
        on_switch(2).simulator(&["--driver-version", "12.0"]),
    ] {
        assert_logged(none(job).run(|rank| assert!(!takes(rank, floats(10)))), &[], &["NVLS"]);
    }
}

#[test]
fn all_ranks_fall_back_if_one_finds_a_fault_unless_nvls_is_required() {
    if !is_simulated() {
        return;
    }
    let no_groups = on_switch(3).simulator(&["--multicast-groups", "0"]);
    for (job, cause) in [
        (forced(on_gpus(3), "--multicast=unbindable"), "on rank 2, cannot bind memory"),
        (forced(on_gpus(3), "--multicast=wrong-sums"), "wrong data for what rank 2 summed"),
        (forced(on_gpus(3), "--multicast=lossy"), "on rank 2, the switch gave wrong data"),
        (no_groups, "on rank 0, cannot bind memory"),
    ] {
        let outcome = job.clone().env("NCCL_DEBUG", "WARN").run(|rank| {
            floats(10_000).run(rank);
            assert_ne!(rank.last_algorithm(), NVLS);
        });
        assert_logged(outcome, &["goes without NVLS", cause], &[]);
        job.env("NCCL_NVLS_ENABLE", "1").launch(|worker| assert_init_fails(worker, cause));
    }
    // As in NCCL, a machine that has no multicast is no error, but ranks that share a GPU are.
    on_gpus(2).env("NCCL_NVLS_ENABLE", "1").run(|rank| floats(10).run(rank));
    let sharing = on_switch(2).gpus(1).env("NCCL_NVLS_ENABLE", "1");
    sharing.launch(|worker| assert_init_fails(worker, "shares its GPU"));
}

fn assert_init_fails(worker: &Worker, cause: &str) {
    let (id, mut comm) = (worker.unique_id(), null_mut());
    let code = call!(ncclCommInitRank(&mut comm, worker.ranks as i32, id, worker.index as i32));
    assert_ne!(code, SUCCESS);
    assert_failure(code, code, &["NCCL_NVLS_ENABLE=1", cause]);
}

/// Whether the kernel itself reads the input, rather than have the switch sum it where it is.
fn copies_input(rank: &Rank, input: &Buffer, call: impl FnOnce()) -> bool {
    let report = Report::of(|| (call(), rank.device.synchronize()).0);
    assert!(report.lines("switch").count() > 0, "{}", report.text);
    report.lines("memory").any(|memory| memory.holds(input.at(0)))
}

#[test]
fn windows_share_one_group_and_nothing_outlasts_its_communicator() {
    if !is_simulated() {
        return;
    }
    for groups in [1, 2] {
        on_switch(2).simulator(&["--multicast-groups", &groups.to_string()]).launch(|worker| {
            let (at_first, free) = (mappings(), free_bytes());
            for aborts in [false, true, false] {
                let rank = Rank::join(worker);
                let ones = Type::F32.pack([Type::F32.encode(1.0); 1000]);
                let [first, second, output] = [(); 3].map(|()| library_buffer(&rank, &ones));
                for input in [&first, &second] {
                    window(&rank, input.at(0), input.bytes());
                    let call = || assert_success(sum(&rank, [input, &output]), "a sum");
                    assert_eq!(copies_input(&rank, input, call), groups == 1);
                    assert!(output.read() == Type::F32.pack([Type::F32.encode(2.0); 1000]));
                }
                worker.barrier();
                if aborts {
                    ok!(ncclCommAbort(rank.comm))
                } else {
                    rank.destroy()
                }
                drop((first, second, output));
                await_mappings(at_first);
                assert_eq!(free_bytes(), free);
                worker.barrier();
            }
        });
    }
}

/// Makes a communicator whose config has that `nvlsHostMode`.
fn join_with_mode(worker: &Worker, mode: i32) -> Rank {
    const UNSET: u64 = 0x8000_0000_8000_0000;
    // This is NCCL 2.32's `ncclConfig_t`. Its other fields are unset, and its two pointers null.
    let mut config = [UNSET; 15];
    (config[0], config[1]) = (120, 23200 << 32 | 0xcafe_beef);
    (config[4], config[6], config[14]) = (0, 0, mode.cast_unsigned().into());
    let (mut comm, id, index) = (null_mut(), worker.unique_id(), worker.index as i32);
    ok!(ncclCommInitRankConfig(&mut comm, 2, id, index, (&raw const config).cast()));
    Rank::at(worker, comm)
}

#[test]
fn one_ranks_config_turns_off_the_switch_or_its_use_of_windows() {
    if !is_simulated() {
        return;
    }
    on_switch(2).launch(|worker| {
        for (mode, copies) in [(0, Some(false)), (1, None), (2, Some(true)), (i32::MAX, None)] {
            let rank = join_with_mode(worker, [i32::MIN, mode][worker.index]);
            let [input, output] = [(); 2].map(|()| library_buffer(&rank, &[0; 4000]));
            window(&rank, input.at(0), input.bytes());
            let call = || assert_success(sum(&rank, [&input, &output]), "a sum");
            call();
            rank.device.synchronize();
            let found = (rank.last_algorithm() == NVLS).then(|| copies_input(&rank, &input, call));
            assert_eq!(found, copies, "mode {mode}");
            rank.destroy();
        }
    });
}

#[test]
fn a_window_whose_memory_was_replaced_is_not_read() {
    if !is_simulated() {
        return;
    }
    on_switch(2).run(|rank| {
        let (memory, count) = (Segments::new(&rank.device, 2, true), 2048);
        let (at, output) = (memory.at(Segments::PIECE - 4096), library_buffer(rank, &[0; 8192]));
        window(rank, at, 4 * count);
        for value in [1.0, 3.0] {
            let all = |value| Type::F32.pack(vec![Type::F32.encode(value); count]);
            // SAFETY: the range is in the segments.
            unsafe { rank.device.write(at, &all(value)) };
            ok!(ncclAllReduce(
                at,
                output.at(0),
                count,
                Type::F32 as i32,
                0,
                rank.comm,
                rank.device.stream
            ));
            assert!(output.read() == all(2.0 * value));
            memory.renew(1);
        }
    });
}

#[test]
fn graphs_outlast_suspending_and_deregistering() {
    for job in [on_switch(2), on_switch(2).threads(true)].iter().filter(|_| is_simulated()) {
        job.launch(|worker| {
            let (rank, stream) = (Rank::join(worker), worker.device.stream);
            let all = |value| Type::F32.pack([Type::F32.encode(value); 5000]);
            let [plain, windowed] = [(); 2].map(|()| library_buffer(&rank, &all(1.0)));
            let window = window(&rank, windowed.at(0), windowed.bytes());
            let graph = Graph::capture(stream, THREAD_LOCAL, || {
                [&plain, &windowed]
                    .into_iter()
                    .for_each(|it| assert_success(sum(&rank, [it; 2]), "a sum"));
            });
            ok!(ncclCommWindowDeregister(rank.comm, window));
            for value in [2.0, 4.0, 8.0] {
                graph.replay(stream);
                assert!(plain.read() == all(value) && windowed.read() == all(value));
                worker.barrier();
                let (free, [suspendable, ..]) = (free_bytes(), statistics(&rank));
                ok!(ncclCommSuspend(rank.comm, SUSPEND_MEMORY));
                assert_eq!(free_bytes() - free, suspendable);
                ok!(ncclCommResume(rank.comm));
            }
            assert_eq!(rank.last_algorithm(), NVLS);
            drop(graph);
            rank.destroy();
        });
    }
}

/// Rank 1 is stopped at the first barrier. Rank 0 passes that, sums, aborts, and reuses its input. Rank 1
/// then finds the stamps of both barriers, so only the revocation keeps it from the switch.
fn go_on_after_a_peers_abort(has_window: bool) {
    on_switch(2).env("NCCL_MAX_CTAS", "1").launch(|worker| {
        let (at_first, rank) = (mappings(), Rank::join(worker));
        let all = |value, count| Type::F32.pack(vec![Type::F32.encode(value); count]);
        let [input, output] = [2000, 1000].map(|count| library_buffer(&rank, &all(1.0, count)));
        has_window.then(|| window(&rank, input.at(0), input.bytes()));
        let (late, kind, stream) = (process_ids(worker)[1], Type::F32 as i32, rank.device.stream);
        let call =
            || ok!(ncclReduceScatter(input.at(0), output.at(0), 1000, kind, 0, rank.comm, stream));
        if rank.index == 0 {
            await_stop(late);
            call();
            let mut aside = rank.device;
            aside.stream = new_stream();
            // SAFETY: this is the whole buffer.
            assert_soon(|| unsafe { aside.read(output.at(0), output.bytes()) } == all(2.0, 1000));
            let started = Instant::now();
            ok!(ncclCommAbort(rank.comm));
            let waited = started.elapsed();
            await_mappings(at_first + 2);
            input.write(&all(9.0, 2000));
            signal(late, libc::SIGCONT);
            assert!(waited.as_millis() > 400, "the peer had no time to leave the switch");
        } else {
            call();
            await_polling();
            signal(late, libc::SIGSTOP);
            assert_eq!(rank.await_failure(), REMOTE_ERROR);
            ok!(ncclCommAbort(rank.comm));
            assert!(output.read() == all(1.0, 1000), "it has summed a revoked input");
        }
        worker.barrier();
    });
}

#[test]
fn a_slow_peer_leaves_the_switch_alone_once_a_rank_has_aborted() {
    [false, true].into_iter().filter(|_| is_simulated()).for_each(go_on_after_a_peers_abort);
}

#[test]
fn calls_that_differ_fail() {
    if !is_simulated() {
        return;
    }
    on_switch(2).launch(|worker| {
        let rank = Rank::join(worker);
        let call = floats(1000 + rank.index).prepare(&rank);
        let _ = call.try_issue();
        assert_eq!(rank.await_failure(), INVALID_USAGE);
        worker.barrier();
        ok!(ncclCommAbort(rank.comm));
    });
}
