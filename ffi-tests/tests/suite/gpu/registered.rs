//! Collectives that read and write registered buffers directly.

use std::ptr::null_mut;

use super::counts::report::Report;
use super::faults::assert_halted;
use super::graphs::{GLOBAL, Graph, THREAD_LOCAL};
use super::ordering::weak;
use super::shots::{ALL_PAIRS, random_cases};
use super::*;
use crate::properties::seeded;

/// Simple has no shots, so that a call of any size may go direct.
fn simple(job: Job) -> Job {
    job.env("NCCL_PROTO", "Simple").env("NCCL_BUFFSIZE", "8192")
}

pub fn register(rank: &Rank, address: Address, bytes: usize) -> Address {
    let mut handle = null_mut();
    ok!(ncclCommRegister(rank.comm, address, bytes, &mut handle));
    handle
}

/// A call's buffers, registered until this is dropped.
struct Registered<'a>(&'a Rank, Vec<Address>);

impl<'a> Registered<'a> {
    fn new(rank: &'a Rank, case: &Case, call: &Call) -> Self {
        let (wide_input, wide_output) = case.collective.wide_buffers();
        let bytes = |wide| case.count * case.data_type.bytes() * if wide { rank.ranks } else { 1 };
        let buffers = [(call.send, bytes(wide_input)), (call.recv, bytes(wide_output))];
        Self(rank, buffers.map(|(address, bytes)| register(rank, address, bytes)).into())
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.1.iter().for_each(|&handle| ok!(ncclCommDeregister(self.0.comm, handle)));
        }
    }
}

/// Whether `work` puts payload into the library's memory, which is larger than any buffer here. No
/// other rank of the process may be at work before or after.
fn stages(rank: &Rank, work: impl FnOnce()) -> bool {
    let report = Report::of(|| {
        work();
        rank.device.synchronize();
    });
    let ours = report.lines("memory").filter(|line| line.number("len") >= 4 << 20);
    ours.map(|line| line.number("stored_wide")).sum::<usize>() > 0
}

/// One group, in which each call reads what the peers wrote in the one before.
pub fn dependent_direct_calls(rank: &Rank) {
    let buffer = Buffer::new(&rank.device, &Type::U32.pack([1; 4096]));
    let handle = register(rank, buffer.at(0), 4 * 4096);
    let (at, kind, ranks) = (buffer.at(0), Type::U32 as i32, rank.ranks as u64);
    group(|| {
        // Each length cuts the buffer into other pieces.
        for count in [4096, 1024, 4096, 2048, 4096] {
            ok!(ncclAllReduce(at, at, count, kind, 0, rank.comm, rank.device.stream));
        }
    });
    let sums = (0..4096).map(|at| ranks.pow(3 + u32::from(at < 1024) + u32::from(at < 2048)));
    assert!(buffer.read() == Type::U32.pack(sums), "some elements are wrong");
    ok!(ncclCommDeregister(rank.comm, handle));
}

/// Every third call has a rank that does not register, and all then stage it.
fn random_calls(rank: &Rank) {
    let cases: Vec<_> = random_cases(50, rank.ranks, 24 << 10).take(16).collect();
    let calls: Vec<_> = cases.iter().map(|case| case.prepare(rank)).collect();
    let registers = |at: &usize| at % 3 != 2 || at / 3 % rank.ranks != rank.index;
    let used = (0..cases.len()).filter(|&at| cases[at].count > 0).filter(registers);
    let registered: Vec<_> = used.map(|at| Registered::new(rank, &cases[at], &calls[at])).collect();
    let issue = || calls.iter().for_each(Call::issue);
    if rank.index == 1 {
        group(issue)
    } else {
        issue()
    }
    rank.device.synchronize();
    drop(registered);
    calls.into_iter().for_each(Call::check);
}

#[test]
fn any_ranks_may_register_under_weak_memory() {
    if !is_simulated() {
        return;
    }
    for job in [on_gpus(3), on_gpus(3).threads(true), on_gpus(3).threads(true).gpus(1)] {
        weak(job, "Simple", seeded(51).u64(..)).run(|rank| {
            random_calls(rank);
            dependent_direct_calls(rank);
        });
    }
}

#[test]
fn nothing_is_staged_while_every_rank_has_registered() {
    if !is_simulated() {
        return;
    }
    for job in [on_gpus(3), on_gpus(2).hide_other_gpus().env("NCCL_CUMEM_ENABLE", "0")] {
        simple(job).run(|rank| {
            for collective in ALL_PAIRS {
                let case =
                    Case { collective, op: Op::DevicePreMulSum, aligned: false, ..floats(6144) };
                let call = case.prepare(rank);
                let registered = Registered::new(rank, &case, &call);
                assert!(!stages(rank, || call.issue()), "{collective:?}");
                call.check();
                drop(registered);

                let call = case.prepare(rank);
                let registered = (rank.index != 1).then(|| Registered::new(rank, &case, &call));
                assert!(stages(rank, || call.issue()), "{collective:?}");
                drop(registered);
                call.check();
            }
        });
    }
}

/// With no setting, and at a size where that matters.
#[test]
fn a_window_of_library_memory_is_direct_until_its_last_handle_goes() {
    if !is_simulated() {
        return;
    }
    on_gpus(2).run(|rank| {
        const COUNT: usize = 1 << 17;
        let (mut memory, mut window) = (null_mut(), null_mut());
        ok!(ncclMemAlloc(&mut memory, 4 * COUNT + 4096));
        // Ranks need not use the same part.
        let at = memory.wrapping_add(1024 * rank.index);
        group(|| ok!(ncclCommWindowRegister(rank.comm, at, 4 * COUNT, &mut window, 1)));
        let handle = register(rank, at, 4 * COUNT);
        // SAFETY: within the allocation.
        unsafe { rank.device.write(at, &Type::U32.pack(vec![1; COUNT])) };
        let (kind, stream) = (Type::U32 as i32, rank.device.stream);
        let double = || ok!(ncclAllReduce(at, at, COUNT, kind, 0, rank.comm, stream));
        assert!(!stages(rank, double));
        ok!(ncclCommDeregister(rank.comm, handle));
        assert!(!stages(rank, double));
        ok!(ncclCommWindowDeregister(rank.comm, window));
        assert!(stages(rank, double));
        // SAFETY: as above.
        assert!(unsafe { rank.device.read(at, 4 * COUNT) } == Type::U32.pack(vec![8; COUNT]));
        ok!(ncclMemFree(memory));
    });
}

#[test]
fn ranks_in_one_context_need_not_register() {
    if !is_simulated() {
        return;
    }
    on_gpus(1).threads(true).launch(|_| {
        let ranks = init_all(2);
        let calls: Vec<_> = ranks.iter().map(|rank| floats(1 << 17).prepare(rank)).collect();
        assert!(!stages(&ranks[0], || group(|| calls.iter().for_each(Call::issue))));
        calls.into_iter().for_each(Call::check);
        ranks.into_iter().for_each(Rank::destroy);
    });
}

#[test]
fn a_graph_and_a_queued_call_outlive_their_registration() {
    simple(on_gpus(2)).launch(|seat| {
        let (rank, stream) = (Rank::join(seat), seat.device.stream);
        let buffer = Buffer::new(&rank.device, &integers(1));
        for is_captured in [false, true] {
            let handle = register(&rank, buffer.at(0), 1024);
            let call = || double(&buffer, rank.comm, stream);
            let graph = is_captured.then(|| Graph::capture(stream, GLOBAL, call));
            // Rank 0 has deregistered before rank 1 makes its call.
            for turn in 0..2 {
                if rank.index == turn {
                    graph.is_none().then(call);
                    ok!(ncclCommDeregister(rank.comm, handle));
                }
                seat.barrier();
            }
            graph.iter().for_each(|graph| (0..3).for_each(|_| graph.replay(stream)));
            rank.device.synchronize();
        }
        assert!(buffer.read() == integers(16));
        rank.destroy();
    });
}

#[test]
fn memory_that_peers_cannot_map_and_a_peer_that_has_left_only_mean_staging() {
    simple(on_gpus(2)).launch(|seat| {
        let (rank, mut on_host) = (Rank::join(seat), [0; 64]);
        let buffers = [(); 2].map(|()| Buffer::new(&rank.device, &integers(1)));
        let mut handles = vec![register(&rank, on_host.as_mut_ptr(), 64)];
        handles.push(register(&rank, buffers[0].at(0), 1024));
        double(&buffers[0], rank.comm, rank.device.stream);
        assert!(buffers[0].read() == integers(2));
        if seat.index == 1 {
            rank.destroy();
            return seat.barrier();
        }
        seat.barrier();
        handles.push(register(&rank, buffers[1].at(0), 1024));
        handles.into_iter().for_each(|handle| ok!(ncclCommDeregister(rank.comm, handle)));
        rank.destroy();
    });
}

#[test]
fn a_different_call_touches_no_buffer() {
    simple(on_gpus(2).threads(true)).launch(|seat| {
        let rank = Rank::join(seat);
        let buffer = Buffer::new(&rank.device, &integers(1));
        register(&rank, buffer.at(0), 1024);
        let (at, count) = (buffer.at(0), [256, 128][rank.index]);
        seat.barrier();
        ok!(ncclAllReduce(at, at, count, Type::U32 as i32, 0, rank.comm, rank.device.stream));
        assert_halted(&rank, INVALID_USAGE, &["ranks disagree on call 1"]);
        assert!(buffer.read() == integers(1));
        seat.barrier();
        ok!(ncclCommAbort(rank.comm));
    });
}

/// Rank 1 replays a graph, as a call would be refused once it has heard of the abort.
#[test]
fn a_peer_that_comes_after_an_abort_leaves_the_buffers_alone() {
    simple(on_gpus(2).threads(true)).launch(|seat| {
        let (rank, stream) = (Rank::join(seat), seat.device.stream);
        let buffer = Buffer::new(&rank.device, &integers(1));
        register(&rank, buffer.at(0), 1024);
        let graph = Graph::capture(stream, THREAD_LOCAL, || double(&buffer, rank.comm, stream));
        if seat.index == 0 {
            graph.replay(stream);
            assert_waits(stream);
            ok!(ncclCommAbort(rank.comm));
            rank.device.synchronize();
        }
        seat.barrier();
        if seat.index == 1 {
            graph.replay(stream);
            thread::sleep(Duration::from_millis(150));
            ok!(ncclCommAbort(rank.comm));
        }
        seat.barrier();
        assert!(buffer.read() == integers(1));
    });
}
