//! Ranks that make different calls, or come with different settings.

use std::time::Duration;
use std::{mem, thread};

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

use crate::failures::{attempt, job};
use crate::startup::{set, try_init};

/// Gives each case a communicator that has made one call, and a thread. A verdict can take
/// seconds, so they wait side by side. `body` must free no GPU memory, which waits for the others.
fn side_by_side<T: Sync>(
    executor: Executor,
    worker: &Worker,
    cases: &[T],
    body: impl Fn(&Rank, &T) + Sync,
) {
    let join = |_| {
        let rank = Rank::join(worker);
        Case::new(Collective::AllReduce).run(&rank);
        rank.comm as usize
    };
    let comms: Vec<_> = cases.iter().map(join).collect();
    let (index, ranks, body) = (worker.index, worker.ranks, &body);
    worker.barrier();
    thread::scope(|scope| {
        for (case, comm) in cases.iter().zip(comms) {
            scope.spawn(move || {
                let device = Device::open(executor, index, ranks);
                body(&Rank { index, ranks, comm: comm as Comm, device }, case);
            });
        }
    });
    worker.barrier();
}

/// What two ranks exchange. The first only sends, and the second only receives.
enum Pair {
    Bytes([usize; 2]),
    /// The bottom row of a tensor of each shape.
    Halo([[usize; 4]; 2]),
    /// Each splits its shape along the last dimension. Here both send and receive.
    ByDimension([[usize; 2]; 2]),
    /// The same with one shape, whose parts lie together or not, and with types of equal size.
    Types([usize; 2]),
    /// An all-to-allv in which the first sends nothing where the second expects 8 bytes.
    Nothing,
    /// Eight bytes, with each rank's label.
    Labels([u32; 2]),
}

impl Pair {
    fn issue(&self, rank: &Rank, from: Address, to: Address) -> Code {
        let (kind, comm, stream) = (Type::U8 as i32, rank.comm, rank.device.stream);
        match (self, rank.index) {
            (Self::Bytes([sent, _]), 0) => call!(ncclSend(from, *sent, kind, 1, comm, stream)),
            (Self::Bytes([_, room]), _) => call!(ncclRecv(to, *room, kind, 0, comm, stream)),
            (Self::Halo(shapes), index) => {
                let (mut below, mut above) = ([-1; 8], [-1; 8]);
                if index == 0 {
                    below[4] = 1;
                } else {
                    above[0] = 0;
                }
                let [shape, bottom, top] = [&shapes[index], &[0, 1, 0, 0], &[1, 0, 0, 0]];
                call!(oxcclHaloExchange(
                    from,
                    to,
                    shape.as_ptr(),
                    kind,
                    below.as_ptr(),
                    above.as_ptr(),
                    bottom.as_ptr(),
                    top.as_ptr(),
                    comm,
                    stream
                ))
            }
            (Self::Types(shape), index) => {
                let kind = [Type::I32, Type::F32][index] as i32;
                call!(oxcclAlltoAllByDim(from, to, 2, shape.as_ptr(), 1, 0, kind, comm, stream))
            }
            (Self::Nothing, index) => {
                let (zeros, room) = ([0; 2], [8 * index, 0]);
                let (zeros, room) = (zeros.as_ptr(), room.as_ptr());
                call!(ncclAllToAllv(from, zeros, zeros, to, room, zeros, kind, comm, stream))
            }
            (Self::Labels(labels), index) => {
                ok!(oxcclCommSetLabel(comm, labels[index]));
                Self::Bytes([8, 8]).issue(rank, from, to)
            }
            (Self::ByDimension(shapes), index) => {
                call!(oxcclAlltoAllByDim(
                    from,
                    to,
                    2,
                    shapes[index].as_ptr(),
                    1,
                    0,
                    kind,
                    comm,
                    stream
                ))
            }
        }
    }
}

on_both_executors! {
    fn a_mismatched_call_is_named_on_every_rank(executor) {
        let (sum, broadcast) = (Case::new(Collective::AllReduce), Case::new(Collective::Broadcast));
        // The usual call, and rank 2's. No call stands for a barrier.
        let cases = [
            (sum, Some(Case { count: 1000, ..sum }), "count is 1000 on rank 2, but 1024"),
            (sum, Some(Case { data_type: Type::I32, ..sum }), "type is i32 on rank 2, but f32"),
            (sum, Some(Case { op: Op::Max, ..sum }), "operator is max on rank 2, but sum"),
            (broadcast, Some(Case { root: 1, ..broadcast }), "root is 1 on rank 2, but 0"),
            (sum, Some(Case::new(Collective::AllGather)), "collective is allgather on rank 2, but allreduce"),
            (sum, None, "collective is barrier on rank 2, but allreduce"),
        ];
        // Simulated kernels that wait take whole cores, so there the layouts share the cases.
        for (hosts, share) in [&[4][..], &[2, 1, 1]].into_iter().zip(cases.chunks(3)) {
            job(executor, hosts).env("NCCL_BUFFSIZE", "32768").launch(|worker| {
                side_by_side(executor, worker, executor.choose(&cases[..], share), |rank, &(usual, odd, words)| {
                    let calls = (usual.prepare(rank), odd.map(|odd| odd.prepare(rank)));
                    // The usual call is the majority's only once two ranks have made it.
                    thread::sleep(Duration::from_millis(if rank.index == 2 { 300 } else { 0 }));
                    let code = match (rank.index, &calls.1) {
                        (2, Some(odd)) => odd.try_issue(),
                        (2, None) => call!(oxcclBarrier(rank.comm, rank.device.stream)),
                        _ => calls.0.try_issue(),
                    };
                    let needs_the_odd_rank = rank.index == 2 || usual.collective.reduces();
                    assert!(code != SUCCESS || !needs_the_odd_rank || !rank.device.is_host());
                    assert_failure(rank.await_failure(), INVALID_USAGE, &["call 2", words]);
                    assert_failure(calls.0.try_issue(), INVALID_USAGE, &["call 2", words]);
                    mem::forget(calls);
                });
            });
        }
    }

    fn two_roots_that_never_stall_are_found(executor) {
        let outcome = job(executor, &[2]).launch(|worker| {
            let rank = Rank::join(worker);
            let case = Case { count: 4, root: worker.index, ..Case::new(Collective::Broadcast) };
            assert_failure(attempt(&rank, case), INVALID_USAGE, &["call 1", "root is 1 on rank 1, but 0 on rank 0"]);
            ok!(ncclCommAbort(rank.comm));
        });
        // A GPU's program may never ask.
        let Some(outcome) = outcome else { return };
        let warnings = outcome.output.matches("cannot trust its results on the GPU: ranks disagree");
        assert_eq!(warnings.count(), executor.choose(0, 2), "{}", outcome.output);
    }

    fn what_a_mismatched_call_left_in_a_link_is_no_result_of_the_next(executor) {
        for (hosts, counts) in [(&[2][..], &[4, 10_000][..]), (&[1, 1], &[4])] {
            job(executor, hosts).launch(|worker| {
                side_by_side(executor, worker, counts, |rank, &count| {
                    let usual = Case { count, ..Case::new(Collective::Broadcast) };
                    let calls = [0, 1, rank.index, 0].map(|root| Case { root, ..usual }.prepare(rank));
                    let output = || calls[3].buffers().last().unwrap().read();
                    let before = output();
                    // The first two open the links both ways.
                    let codes = calls.each_ref().map(Call::try_issue);
                    assert!(codes[3] != SUCCESS || rank.index == 0 || !rank.device.is_host());
                    assert_failure(rank.await_failure(), INVALID_USAGE, &["call 4", "root is 1 on rank 1"]);
                    assert!(rank.index == 0 || rank.device.is_host() || output() == before);
                    mem::forget(calls);
                });
            });
        }
    }

    /// The next call of the odd rank has the arguments that the other waits for.
    fn a_call_that_is_empty_on_one_rank_is_named(executor) {
        job(executor, &[2]).launch(|worker| {
            side_by_side(executor, worker, &[false, true], |rank, &is_grouped| {
                let sum = |count| Case { count, ..Case::new(Collective::AllReduce) }.prepare(rank);
                let (agreed, calls) = ([sum(0), sum(256), sum(0)], [sum([256, 0][rank.index]), sum(256)]);
                let issue = |calls: &[Call]| {
                    let is_grouped = is_grouped && rank.index == 1;
                    is_grouped.then(|| ok!(ncclGroupStart()));
                    let codes: Vec<_> = calls.iter().map(Call::try_issue).collect();
                    if is_grouped { call!(ncclGroupEnd()) } else { *codes.last().unwrap() }
                };
                assert_success(issue(&agreed), "calls that are empty on all ranks");
                assert_eq!(rank.wait(), SUCCESS);
                let output = || calls[0].buffers().last().unwrap().read();
                let before = output();
                assert!(issue(&calls) != SUCCESS || !rank.device.is_host());
                let words = ["call 5", "count is 0 on rank 1, but 256 on rank 0"];
                assert_failure(rank.await_failure(), INVALID_USAGE, &words);
                assert!(output() == before);
                mem::forget((agreed, calls));
            });
        });
    }

    fn destroy_gives_an_error_only_if_nobody_has_seen_it(executor) {
        job(executor, &[2]).losing(1).launch(|worker| {
            let [unseen, seen] = [(); 2].map(|()| Rank::join(worker));
            worker.barrier();
            if worker.index == 1 {
                Worker::die();
            }
            unseen.await_sentence("rank 1 has died");
            assert_failure(call!(ncclCommDestroy(unseen.comm)), REMOTE_ERROR, &["rank 1 has died"]);
            seen.await_failure();
            ok!(ncclCommDestroy(seen.comm));
        });
    }

    fn a_receive_of_another_size_or_shape_is_named_on_both_ranks(executor) {
        let cases = [
            (Pair::Bytes([100, 101]), "rank 0 sent 100 bytes, but the matching receive is for 101 bytes"),
            (Pair::Bytes([90_000, 8]), "sent 90000 bytes, but the matching receive is for 8 bytes"),
            (Pair::Bytes([8, 3 << 30]), "sent 8 bytes, but the matching receive is for 2 GiB or more"),
            (Pair::Halo([[1, 2, 3, 4], [1, 4, 3, 2]]), "rank 0 sent typed data, but the matching receive is for another size, shape or type"),
            (Pair::ByDimension([[2, 8], [4, 4]]), "another size, shape or type"),
            (Pair::Types([2, 8]), "another size, shape or type"),
            (Pair::Types([1, 8]), "differ"),
            (Pair::Bytes([0, 1]), "rank 0 sent 0 bytes, but the matching receive is for 1 byte"),
            (Pair::Nothing, "rank 0 sent 0 bytes, but the matching receive is for 8 bytes"),
            (Pair::Labels([0, 1]), "rank 0 sent 8 bytes, but the matching receive is for typed data"),
        ];
        for hosts in [&[2][..], &[1, 1]] {
            job(executor, hosts).env("NCCL_BUFFSIZE", "32768").launch(|worker| {
                side_by_side(executor, worker, &cases, |rank, (pair, words)| {
                    let buffers = [(); 2].map(|()| Buffer::new(&rank.device, &[0; 90_000]));
                    let code = pair.issue(rank, buffers[0].at(0), buffers[1].at(0));
                    assert!(code != SUCCESS || rank.index == 0 || !rank.device.is_host());
                    let code = rank.await_failure();
                    assert_failure(code, if code == REMOTE_ERROR { code } else { INVALID_USAGE }, &[words]);
                    mem::forget(buffers);
                });
            });
        }
    }

    /// On a GPU the two ends take other protocols, or other stripes. The next send fits the receive's.
    fn ends_that_would_cut_a_message_differently_are_named_too(executor) {
        let cases = [[8, 400_000], [400_000, 8], [9000, 100_000], [100_000, 9000], [300_000, 1_200_000]];
        for hosts in [&[2][..], &[1, 1]] {
            job(executor, hosts).launch(|worker| {
                side_by_side(executor, worker, &cases, |rank, &[sent, room]| {
                    let buffer = Buffer::new(&rank.device, &vec![0; 2 * sent.max(room)]);
                    let (at, kind, comm, stream) = (buffer.at(0), Type::U8 as i32, rank.comm, rank.device.stream);
                    ok!(ncclGroupStart());
                    match rank.index {
                        0 => [sent, room + 1].into_iter().for_each(|bytes| ok!(ncclSend(at, bytes, kind, 1, comm, stream))),
                        _ => ok!(ncclRecv(at, room, kind, 0, comm, stream)),
                    }
                    call!(ncclGroupEnd());
                    let words = format!("rank 0 sent {sent} bytes, but the matching receive is for {room} bytes");
                    let code = rank.await_failure();
                    assert_failure(code, if code == REMOTE_ERROR { code } else { INVALID_USAGE }, &[&words]);
                    mem::forget(buffer);
                });
            });
        }
    }

    fn a_setting_that_all_calls_use_must_be_the_same(executor) {
        job(executor, &[2, 1]).launch(|worker| {
            set("OXCCL_MACHINE", if worker.index == 2 { "ndv4" } else { "" });
            let words = ["ranks differ in OXCCL_MACHINE", "unset on rank 0", "ndv4", "on rank 2"];
            assert_failure(try_init(worker, worker.unique_id()), INVALID_USAGE, &words);
        });
    }

    /// Across hosts the cost model chooses, from what each rank has found of its cores and links.
    fn ranks_that_differ_in_what_may_differ_choose_alike(executor) {
        job(executor, &[2, 1]).launch(|worker| {
            if worker.index == 1 {
                keep_to_one_core();
                set("NCCL_P2P_DISABLE", "1");
                set("NCCL_CUMEM_ENABLE", "0");
                set("NCCL_NSOCKS_PERTHREAD", "3");
            }
            let (rank, mut chosen) = (Rank::join(worker), String::new());
            for power in 0..=executor.choose(10, 8) {
                for collective in [Collective::AllReduce, Collective::AllGather] {
                    Case { count: 1 << (2 * power), ..Case::new(collective) }.run(&rank);
                    chosen += &rank.last_algorithm();
                }
            }
            assert!(worker.exchange(chosen.as_bytes()).iter().all(|theirs| theirs == chosen.as_bytes()));
            rank.destroy();
        });
    }
}

fn keep_to_one_core() {
    // SAFETY: the set is plain data, and the core is one that this thread is allowed.
    unsafe {
        let mut cores: libc::cpu_set_t = mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
    }
}
