//! Zero-copy collectives, which read the peers' registered buffers.

use std::ptr::null_mut;
use std::time::Instant;

use super::counts::report::{Line, Report};
use super::faults::assert_halted;
use super::graphs::{GLOBAL, Graph, THREAD_LOCAL};
use super::network::{across, assert_logged};
use super::ordering::weak;
use super::shots::{ALL_PAIRS, random_cases};
use super::*;
use crate::failures::{process_ids, signal};
use crate::properties::seeded;

/// Simple has no shots, so that a call of any size may go zero-copy.
pub fn simple(job: Job) -> Job {
    job.env("NCCL_PROTO", "Simple").env("NCCL_BUFFSIZE", "8192")
}

pub fn register(rank: &Rank, address: Address, bytes: usize) -> Address {
    let mut handle = null_mut();
    ok!(ncclCommRegister(rank.comm, address, bytes, &mut handle));
    handle
}

/// A call's buffers, registered until this is dropped.
pub struct Registered<'a>(&'a Rank, Vec<Address>);

impl<'a> Registered<'a> {
    pub fn new(rank: &'a Rank, case: &Case, call: &Call) -> Self {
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
///
/// A store to a buffer on another GPU fails the test, since it could land after an abort there.
pub fn stages(rank: &Rank, work: impl FnOnce()) -> bool {
    let report = Report::of(|| {
        work();
        rank.device.synchronize();
    });
    let (ours, others): (Vec<_>, Vec<_>) =
        report.lines("memory").partition(|line| line.number("len") >= 4 << 20);
    let is_local = |line: &&Line| [line.text("gpu"), "host"].contains(&line.text("home"));
    let mut remote = others.iter().filter(|line| !is_local(line));
    assert!(remote.all(|line| line.number("stored") == 0), "{}", report.text);
    ours.iter().map(|line| line.number("stored_wide")).sum::<usize>() > 0
}

const MAP: &str = "cuIpcOpenMemHandle";
const UNMAP: &str = "cuIpcCloseMemHandle";

/// Counts this process's calls of the driver's function `name`, while rank `caller` does `work`.
fn driver_calls(worker: &Worker, name: &str, caller: usize, work: impl FnOnce()) -> usize {
    let report = Report::of(|| {
        worker.barrier();
        (worker.index == caller).then(work);
        worker.barrier();
    });
    // What a peer does next must not reach a process that is still counting.
    worker.barrier();
    let calls = report.lines("call").filter(|line| line.text("name").starts_with(name));
    calls.map(|line| line.number("times")).sum()
}

/// One group, in which each call reads what the peers wrote in the one before.
pub fn dependent_zero_copy_calls(rank: &Rank) {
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

/// One group of all-gathers, each of the part of the last one's output that came from the next rank.
/// The handshake alone orders their reads.
pub fn gathers_of_a_changing_input(rank: &Rank) {
    const COUNT: usize = 1024;
    let (ranks, next) = (rank.ranks, (rank.index + 1) % rank.ranks);
    let first = Type::U32.pack(vec![rank.index as u64; ranks * COUNT]);
    let buffers = [(); 3].map(|()| Buffer::new(&rank.device, &first));
    let handles = buffers.each_ref().map(|it| register(rank, it.at(0), it.bytes()));
    group(|| {
        for turn in 0..4 {
            let (send, recv) =
                (buffers[turn % 3].at(4 * next * COUNT), buffers[(turn + 1) % 3].at(0));
            ok!(ncclAllGather(send, recv, COUNT, Type::U32 as i32, rank.comm, rank.device.stream));
        }
    });
    let expected = (0..ranks * COUNT).map(|at| ((at / COUNT + 3) % ranks) as u64);
    assert!(buffers[1].read() == Type::U32.pack(expected), "some elements are wrong");
    handles.into_iter().for_each(|handle| ok!(ncclCommDeregister(rank.comm, handle)));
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
            dependent_zero_copy_calls(rank);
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
fn a_window_of_library_memory_is_zero_copy_until_its_last_handle_goes() {
    if !is_simulated() {
        return;
    }
    on_gpus(2).run(|rank| {
        const COUNT: usize = 1 << 17;
        let (mut memory, mut window) = (null_mut(), null_mut());
        ok!(ncclMemAlloc(&mut memory, 4 * COUNT + 4096));
        let at = memory.wrapping_add(4096);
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
fn only_a_call_that_could_go_zero_copy_asks_the_driver_about_its_allocations() {
    if !is_simulated() {
        return;
    }
    // Ranks of one process start no thread that would ask as well.
    simple(on_gpus(1).gpus(2).threads(true)).launch(|_| {
        let ranks = init_all(2);
        let buffers = |rank: &Rank| [1, 1, 1].map(|it| Buffer::new(&rank.device, &integers(it)));
        let buffers: Vec<_> = ranks.iter().map(buffers).collect();
        let each = || ranks.iter().zip(&buffers);
        each().for_each(|(rank, own)| _ = [0, 1].map(|at| register(rank, own[at].at(0), 1024)));
        for (from, to, expected) in [(0, 0, 1), (0, 1, 2), (0, 2, 0), (2, 2, 0)] {
            let issue = |(rank, own): (&Rank, &[Buffer; 3])| {
                let (send, recv, kind) = (own[from].at(0), own[to].at(0), Type::U32 as i32);
                ok!(ncclAllReduce(send, recv, 256, kind, 0, rank.comm, rank.device.stream));
            };
            let report = Report::of(|| group(|| each().for_each(issue)));
            let queries =
                report.lines("call").filter(|it| it.text("name").starts_with("cuPointer"));
            assert_eq!(queries.map(|line| line.number("times")).sum::<usize>(), 2 * expected);
        }
        ranks.into_iter().for_each(Rank::destroy);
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
    simple(on_gpus(2)).launch(|worker| {
        let (rank, stream) = (Rank::join(worker), worker.device.stream);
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
                worker.barrier();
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
    simple(on_gpus(2)).launch(|worker| {
        let (rank, mut on_host) = (Rank::join(worker), [0; 64]);
        let buffers = [(); 2].map(|()| Buffer::new(&rank.device, &integers(1)));
        let mut handles = vec![register(&rank, on_host.as_mut_ptr(), 64)];
        handles.push(register(&rank, buffers[0].at(0), 1024));
        double(&buffers[0], rank.comm, rank.device.stream);
        assert!(buffers[0].read() == integers(2));
        if worker.index == 1 {
            rank.destroy();
            return worker.barrier();
        }
        worker.barrier();
        handles.push(register(&rank, buffers[1].at(0), 1024));
        handles.into_iter().for_each(|handle| ok!(ncclCommDeregister(rank.comm, handle)));
        rank.destroy();
    });
}

/// Rank 1 has never heard of a registration when it leaves.
#[test]
fn registering_does_not_wait_for_a_peer_that_has_left() {
    let outcome = on_gpus(2).env("NCCL_DEBUG", "WARN").launch(|worker| {
        let rank = Rank::join(worker);
        if worker.index == 1 {
            rank.destroy();
            return worker.barrier();
        }
        worker.barrier();
        let buffer = Buffer::new(&rank.device, &integers(1));
        ok!(ncclCommDeregister(rank.comm, register(&rank, buffer.at(0), 1024)));
        rank.destroy();
    });
    assert_logged(outcome, &["is staged: rank 1 has left"], &["does not answer"]);
}

pub fn await_stop(process: u32) {
    let state = || std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    while !state().contains("T (stopped)") {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Rank 1 is stopped, so that it cannot answer first.
#[test]
fn registering_ends_when_a_peer_dies_or_the_rank_aborts() {
    for is_aborted in [false, true] {
        let outcome = on_gpus(2).losing(1).env("NCCL_DEBUG", "WARN").launch(|worker| {
            let (rank, peer) = (Rank::join(worker), process_ids(worker)[1]);
            if worker.index == 1 {
                // SAFETY: this only sends a signal, which stops the calling thread before it returns.
                unsafe { libc::raise(libc::SIGSTOP) };
                Worker::die();
            }
            await_stop(peer);
            let (buffer, comm) = (Buffer::new(&rank.device, &integers(1)), rank.comm as usize);
            let ender = thread::spawn(move || {
                // The registration starts this thread just before it asks its peers.
                let is_ours = |task: std::fs::DirEntry| {
                    std::fs::read(task.path().join("comm")).is_ok_and(|it| it == b"oxccl-export\n")
                };
                while !std::fs::read_dir("/proc/self/task").unwrap().flatten().any(is_ours) {
                    thread::sleep(Duration::from_millis(1));
                }
                is_aborted.then(|| ok!(ncclCommAbort(comm as Comm)));
                signal(peer, libc::SIGKILL);
            });
            register(&rank, buffer.at(0), 1024);
            ender.join().unwrap();
            (!is_aborted).then(|| ok!(ncclCommAbort(rank.comm)));
        });
        assert_logged(outcome, &["is staged"], &["does not answer"]);
    }
}

#[test]
fn a_different_call_touches_no_buffer() {
    simple(on_gpus(2).threads(true)).launch(|worker| {
        let rank = Rank::join(worker);
        let buffer = Buffer::new(&rank.device, &integers(1));
        register(&rank, buffer.at(0), 1024);
        let (at, count) = (buffer.at(0), [256, 128][rank.index]);
        worker.barrier();
        ok!(ncclAllReduce(at, at, count, Type::U32 as i32, 0, rank.comm, rank.device.stream));
        assert_halted(&rank, INVALID_USAGE, &["ranks disagree on call 1"]);
        assert!(buffer.read() == integers(1));
        worker.barrier();
        ok!(ncclCommAbort(rank.comm));
    });
}

/// Rank 1 has seen rank 0's pointers before the abort, and rank 2 comes after it. They replay graphs, as
/// their calls would be ended once they had heard of the abort.
#[test]
fn peers_that_had_not_begun_leave_the_buffers_of_an_aborted_rank_alone() {
    simple(on_gpus(3).threads(true)).launch(|worker| {
        let (rank, stream) = (Rank::join(worker), worker.device.stream);
        let buffer = Buffer::new(&rank.device, &integers(1));
        register(&rank, buffer.at(0), 1024);
        let graph = Graph::capture(stream, THREAD_LOCAL, || double(&buffer, rank.comm, stream));
        for turn in [1, 0, 2] {
            if worker.index == turn {
                graph.replay(stream);
                assert_waits(stream);
                if turn == 0 {
                    ok!(ncclCommAbort(rank.comm));
                    rank.device.synchronize();
                }
            }
            worker.barrier();
        }
        if worker.index != 0 {
            ok!(ncclCommAbort(rank.comm));
        }
        worker.barrier();
        assert!(buffer.read() == integers(1));
    });
}

/// Rank 1 stops half way through reading a buffer of rank 0, which finishes its own part, aborts and
/// reuses its buffers. In a reduce-scatter that is the input, and in an all-reduce the output.
#[test]
fn a_slow_peer_neither_writes_to_an_aborted_rank_nor_takes_its_new_data_for_a_result() {
    const BYTES: usize = 4 << 20;
    if !is_simulated() {
        return;
    }
    // One block with short turns, so that the host can look in between.
    let job = simple(on_gpus(2)).env("NCCL_MAX_NCHANNELS", "1").simulator(&["--seed", "1"]);
    job.launch(|worker| {
        for is_scattered in [true, false] {
            let (rank, processes) = (Rank::join(worker), process_ids(worker));
            let buffers =
                [vec![1; 2 * BYTES], vec![0; if is_scattered { BYTES } else { 2 * BYTES }]]
                    .map(|contents| Buffer::new(&rank.device, &contents));
            let [input, output] = &buffers;
            buffers.iter().for_each(|buffer| _ = register(&rank, buffer.at(0), buffer.bytes()));
            let mut aside = rank.device;
            aside.stream = new_stream();
            // SAFETY: within the buffer.
            let peek = |bytes| unsafe { aside.read(output.at(0), bytes) };
            let await_output = |bytes| {
                while peek(bytes).contains(&0) {
                    thread::sleep(Duration::from_millis(1));
                }
            };
            let (send, recv, kind) = (input.at(0), output.at(0), Type::U8 as i32);
            let (count, stream) = (output.bytes(), rank.device.stream);
            if is_scattered {
                ok!(ncclReduceScatter(send, recv, count, kind, 0, rank.comm, stream));
            } else {
                ok!(ncclAllReduce(send, recv, count, kind, 0, rank.comm, stream));
            }
            let waited_or_had_no_need = if worker.index == 0 {
                await_stop(processes[1]);
                await_output(count);
                let started = Instant::now();
                ok!(ncclCommAbort(rank.comm));
                let has_waited = started.elapsed().as_millis() > 400;
                buffers.iter().for_each(|buffer| buffer.write(&vec![9; buffer.bytes()]));
                signal(processes[1], libc::SIGCONT);
                has_waited
            } else {
                await_output(1);
                signal(processes[1], libc::SIGSTOP);
                // SAFETY: a live stream.
                let waits = || unsafe { (cuda::driver().cuStreamQuery)(stream) } == cuda::NOT_READY;
                while waits() && rank.async_error() == SUCCESS {
                    thread::sleep(Duration::from_millis(1));
                }
                // On a busy machine it may have read all before it stopped.
                let has_succeeded = rank.async_error() == SUCCESS;
                ok!(ncclCommAbort(rank.comm));
                assert!(!has_succeeded || output.read() == vec![2; count], "a wrong sum passed");
                // Each of 16 warps looks for a revocation once in 32 tiles, which makes 1 MiB in all.
                let late = output.read().into_iter().filter(|&byte| byte > 2).count();
                assert!(late <= BYTES / 2, "it read {late} bytes after the abort");
                has_succeeded
            };
            let either = worker.exchange(&[waited_or_had_no_need.into()]);
            assert!(either.contains(&vec![1]), "the abort gave a reader no time to finish");
            let is_reused = |buffer: &Buffer| buffer.read() == vec![9; buffer.bytes()];
            assert!(worker.index == 1 || buffers.iter().all(is_reused));
        }
    });
}

/// Four GPUs that are all joined, those at opposite ends twice, so that rings take several orders.
fn uneven_machine() -> String {
    let bus_id = |gpu: usize| format!("0000:{:02x}:00.0", 0x1a + 2 * gpu);
    let gpu = |gpu: usize| {
        let link = |to: usize| {
            let count = if gpu + to == 3 { 2 } else { 1 };
            format!(r#"<nvlink target="{}" count="{count}"/>"#, bus_id(to))
        };
        let links: String = (0..4).filter(|&to| to != gpu).map(link).collect();
        format!(r#"<pci busid="{}"><gpu>{links}</gpu></pci>"#, bus_id(gpu))
    };
    let gpus: String = (0..4).map(gpu).collect();
    format!(r#"<system version="1"><cpu numaid="0">{gpus}</cpu></system>"#)
}

/// Gives the ranks' outputs, and whether the call was staged. The order of a sum shows in them.
fn reduce_by_ring(ranks: &[Rank], case: Case, registers: bool) -> (Vec<Vec<u8>>, bool) {
    let bytes = 4 * case.count;
    let value = |rank: usize, at| ((at * 7 + rank * 131) % 1009) as f32 / 3_f32.powi(rank as i32);
    let prepare = |rank: &Rank| {
        let input =
            (0..ranks.len() * case.count).flat_map(|at| value(rank.index, at).to_le_bytes());
        let buffers = [input.collect(), vec![0; bytes]].map(|it| Buffer::new(&rank.device, &it));
        let registered = buffers.iter().filter(|_| registers);
        (registered.map(|it| register(rank, it.at(0), it.bytes())).collect::<Vec<_>>(), buffers)
    };
    let prepared: Vec<_> = ranks.iter().map(prepare).collect();
    let issue = |(rank, (_, [send, recv])): (&Rank, &(_, [Buffer; 2]))| {
        let (send, recv, stream) = (send.at(0), recv.at(0), rank.device.stream);
        let (count, kind, op) = (case.count, case.data_type as i32, case.op as i32);
        match case.collective {
            Collective::AllReduce => {
                ok!(ncclAllReduce(send, recv, count, kind, op, rank.comm, stream))
            }
            _ => ok!(ncclReduceScatter(send, recv, count, kind, op, rank.comm, stream)),
        }
    };
    let is_staged = stages(&ranks[0], || {
        group(|| ranks.iter().zip(&prepared).for_each(issue));
        ranks.iter().for_each(|rank| rank.device.synchronize());
    });
    assert_eq!(ranks[0].last_algorithm(), "builtin:ring");
    let finish = |(rank, (handles, [_, recv])): (&Rank, &(Vec<_>, [Buffer; 2]))| {
        handles.iter().for_each(|&handle| ok!(ncclCommDeregister(rank.comm, handle)));
        recv.read()
    };
    (ranks.iter().zip(&prepared).map(finish).collect(), is_staged)
}

/// On the uneven machine, each instance's ring has an order of its own.
#[test]
fn registering_changes_no_bit_of_what_a_ring_gives() {
    if !is_simulated() {
        return;
    }
    let even = simple(on_gpus(1).gpus(4).threads(true)).env("OXCCL_ALGO", "ring");
    let even = even.env("NCCL_MIN_NCHANNELS", "2");
    let uneven = even.clone().file("uneven.xml", uneven_machine());
    for job in [even, uneven.env("NCCL_TOPO_FILE", "uneven.xml")] {
        job.launch(|_| {
            let ranks = init_all(4);
            // The first has chunks that are no multiple of 16 bytes.
            for case in [
                floats(8 * 99),
                Case { op: Op::Avg, ..floats(4096) },
                Case { collective: Collective::ReduceScatter, ..floats(1024) },
                Case { data_type: Type::U32, ..floats(4096) },
            ] {
                let [staged, registered] = [false, true].map(|it| reduce_by_ring(&ranks, case, it));
                assert!(staged.0 == registered.0, "{case:?}");
                assert_eq!((staged.1, registered.1), (true, false), "{case:?}");
            }
            ranks.into_iter().for_each(Rank::destroy);
        });
    }
}

/// The hosts' ranks alternate, so that a rank's place on its host is not its number. The first
/// buffer is registered before any network link has connected, and the second after.
#[test]
fn across_hosts_only_the_peers_of_its_own_host_map_a_buffer() {
    if !is_simulated() {
        return;
    }
    across(&[4]).hosts_by_rank(&[0, 1, 0, 1]).launch(|worker| {
        let rank = Rank::join(worker);
        for (owner, peer) in [(0, 2), (1, 3), (3, 1)] {
            let (buffer, mut handle) = (Buffer::new(&rank.device, &integers(1)), null_mut());
            let expected = usize::from(rank.index == peer);
            let add = || handle = register(&rank, buffer.at(0), 1024);
            assert_eq!(driver_calls(worker, MAP, owner, add), expected);
            double(&buffer, rank.comm, rank.device.stream);
            assert!(buffer.read() == integers(4));
            let remove = || ok!(ncclCommDeregister(rank.comm, handle));
            assert_eq!(driver_calls(worker, UNMAP, owner, remove), expected);
        }
        rank.destroy();
    });
}

/// Runs `work` while this thread cannot open other ranks' `/proc/PID/fd`, where gpusim finds the
/// memory behind an IPC handle.
fn without_ipc(work: impl FnOnce()) {
    const NOBODY: u32 = 65_534;
    let set = |user, is_dumpable: bool| {
        // SAFETY: these change only who may look at this process, and what this thread may open.
        // Root's rights would override the first. Only root can change its user.
        unsafe {
            libc::setfsuid(user);
            libc::prctl(libc::PR_SET_DUMPABLE, libc::c_ulong::from(is_dumpable));
        }
    };
    set(NOBODY, false);
    work();
    // SAFETY: a plain query.
    set(unsafe { libc::geteuid() }, true);
}

/// The links of a later plan cannot be mapped, and their detour is the network.
#[test]
fn registration_goes_on_after_one_host_has_opened_the_network() {
    if !is_simulated() {
        return;
    }
    let job = simple(on_gpus(2)).env("NCCL_CUMEM_ENABLE", "0").env("NCCL_SHM_DISABLE", "1");
    let job = job.env("NCCL_DEBUG", "WARN").file("wide.xml", all_to_all_plan("Simple", 40, 1));
    let outcome = job.launch(|worker| {
        let (rank, case) = (Rank::join(worker), floats(6144));
        let [early, late] = [(); 2].map(|()| case.prepare(&rank));
        let registered_early = Registered::new(&rank, &case, &early);
        let (plan, call) = (load_plan("wide.xml"), all_to_all(8000).prepare(&rank));
        without_ipc(|| assert_success(run_plan(plan, &call, 8000, &rank), "wide.xml"));
        call.check();

        let registered_late = Registered::new(&rank, &case, &late);
        assert!(!stages(&rank, || [&early, &late].into_iter().for_each(Call::issue)));
        for (owner, registered) in [(0, registered_early), (1, registered_late)] {
            let mut registered = Some(registered);
            let unmapped = driver_calls(worker, UNMAP, owner, || drop(registered.take()));
            assert_eq!(unmapped, if rank.index == owner { 0 } else { 2 });
            drop(registered);
            worker.barrier();
        }
        [early, late].into_iter().for_each(Call::check);
        rank.destroy();
    });
    assert_logged(outcome, &["falls back to the network"], &["is staged"]);
}
