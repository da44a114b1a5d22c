//! Ending kernels that wait or work.

use std::sync::Barrier;

use super::faults::assert_halted;
use super::graphs::{GLOBAL, Graph};
use super::*;
use crate::transfers::Message;

#[test]
fn abort_ends_a_waiting_kernel_and_those_queued_behind_it() {
    for protocol in PROTOCOLS {
        on_gpus(2).env("NCCL_PROTO", protocol).env("NCCL_BUFFSIZE", "8192").launch(|worker| {
            let rank = Rank::join(worker);
            if worker.index == 0 {
                let calls = [100_000, 10, 1000].map(|count| floats(count).prepare(&rank));
                group(|| calls[..2].iter().for_each(Call::issue));
                calls[2].issue();
                assert_waits(rank.device.stream);
                ok!(ncclCommAbort(rank.comm));
                rank.device.synchronize();
            }
            worker.barrier();
            if worker.index == 1 {
                rank.destroy();
            }
        });
    }
}

#[test]
fn abort_releases_a_thread_that_waits_in_finalize() {
    on_gpus(2).launch(|worker| {
        let rank = Rank::join(worker);
        if worker.index == 0 {
            let (call, comm) = (floats(10).prepare(&rank), rank.comm as usize);
            call.issue();
            let aborter = thread::spawn(move || {
                thread::sleep(Duration::from_millis(200));
                ok!(ncclCommAbort(comm as Comm));
            });
            assert_ne!(call!(ncclCommFinalize(rank.comm)), SUCCESS);
            aborter.join().unwrap();
            rank.device.synchronize();
        }
        worker.barrier();
    });
}

#[test]
fn a_peer_of_an_aborted_rank_neither_faults_nor_gets_a_result() {
    let jobs = [
        on_gpus(2),
        on_gpus(2).threads(true),
        on_gpus(2).env("NCCL_CUMEM_ENABLE", "0"),
        on_gpus(2).env("NCCL_P2P_DISABLE", "1"),
    ];
    for job in jobs {
        job.launch(|worker| {
            let rank = Rank::join(worker);
            let (there, back) =
                (Message::new(&rank, 1, 0, 100, 0), Message::new(&rank, 0, 1, 100, 0));
            if worker.index == 0 {
                // The answer is queued behind a receive that never ends.
                there.issue();
                back.issue();
                ok!(ncclCommAbort(rank.comm));
                rank.device.synchronize();
            }
            worker.barrier();
            if worker.index == 1 {
                // The first stores into memory that rank 0 has given up.
                group(|| [&there, &back].map(Message::issue));
                assert_halted(&rank, REMOTE_ERROR, &["rank 0"]);
                ok!(ncclCommAbort(rank.comm));
            }
            worker.barrier();
        });
    }
}

#[test]
fn abort_does_not_wait_for_another_communicators_kernel() {
    on_gpus(2).launch(|worker| {
        let ranks = [Rank::join(worker), Rank::join(worker)];
        if worker.index == 0 {
            let calls = ranks.each_ref().map(|rank| floats(10).prepare(rank));
            calls.iter().for_each(Call::issue);
            // The second kernel cannot even start until the first is aborted.
            ranks.iter().rev().for_each(|rank| ok!(ncclCommAbort(rank.comm)));
            worker.device.synchronize();
        }
        worker.barrier();
    });
}

#[test]
fn a_kernel_that_starts_after_abort_leaves_the_buffers_alone() {
    on_gpus(2).launch(|worker| {
        let (gate, rank) = (Rank::join(worker), Rank::join(worker));
        let [first, second] = [1, 1].map(|value| Buffer::new(&worker.device, &integers(value)));
        if worker.index == 0 {
            double(&first, gate.comm, worker.device.stream);
            double(&second, rank.comm, worker.device.stream);
            ok!(ncclCommAbort(rank.comm));
            worker.barrier();
            assert!(first.read() == integers(2) && second.read() == integers(1));
        } else {
            // Rank 0's kernel will find its message there, and have no need to wait.
            let stream = new_stream();
            double(&second, rank.comm, stream);
            worker.barrier();
            assert_waits(stream);
            double(&first, gate.comm, worker.device.stream);
            worker.device.synchronize();
            ok!(ncclCommAbort(rank.comm));
        }
        gate.destroy();
    });
}

/// A lone rank's kernels never wait, so they do not notice that they should end. The first is held up
/// for longer than an abort waits for one that is queued, and no event follows the replay.
#[test]
fn a_running_kernel_has_left_the_buffers_when_its_rank_has_been_stopped() {
    if !is_simulated() {
        return;
    }
    let job = on_gpus(1).env("NCCL_GRAPH_MIXING_SUPPORT", "0").env("NCCL_MAX_NCHANNELS", "1");
    job.simulator(&["--seed", "1"]).launch(|worker| {
        let mut aside = worker.device;
        aside.stream = new_stream();
        for (way, bytes) in [("call", 32 << 20), ("replay", 8 << 20), ("revoked copy", 8 << 20)] {
            let (rank, stream) = (Rank::join(worker), worker.device.stream);
            let [input, output] = [1, 0].map(|it| Buffer::new(&aside, &vec![it; bytes + 1]));
            let (send, recv, kind) = (input.at(1), output.at(0), Type::U8 as i32);
            let call = || ok!(ncclAllReduce(send, recv, bytes, kind, 0, rank.comm, stream));
            let graph = (way == "replay").then(|| Graph::capture(stream, GLOBAL, call));
            match &graph {
                Some(graph) => graph.replay(stream),
                None if way == "call" => call(),
                None => group(|| {
                    ok!(ncclSend(send, bytes, kind, 0, rank.comm, stream));
                    ok!(ncclRecv(recv, bytes, kind, 0, rank.comm, stream));
                }),
            }
            // SAFETY: within the buffer.
            while unsafe { aside.read(recv, 1) } == [0] {}
            let pause = (way == "call").then(|| {
                let script = "kill -STOP $PPID; sleep 0.6; kill -CONT $PPID";
                std::process::Command::new("sh").args(["-c", script]).spawn().unwrap()
            });
            let is_revoked = way == "revoked copy";
            if is_revoked {
                ok!(ncclCommRevoke(rank.comm, 0));
            } else {
                ok!(ncclCommAbort(rank.comm));
            }
            // The kernel comes to the end of the buffer last.
            let (last, reused) = (output.at(bytes - 4096), [9; 4096]);
            // SAFETY: within the buffer.
            unsafe { aside.write(last, &reused) };
            rank.device.synchronize();
            // SAFETY: as above.
            assert!(unsafe { aside.read(last, 4096) } == reused, "{way}");
            is_revoked.then(|| rank.destroy());
            assert!(pause.is_none_or(|mut child| child.wait().unwrap().success()));
        }
    });
}

/// A rank that has just run a kernel does not read the host's halt word as the next one starts. With
/// one hardware queue, the word's copy is stuck behind that kernel.
#[test]
fn a_queued_kernel_of_a_busy_rank_leaves_the_buffers_alone() {
    static GATE: Barrier = Barrier::new(2);
    extern "C" fn wait_at_gate(_: usize) {
        GATE.wait();
    }
    if !is_simulated() {
        return;
    }
    for queues in ["1", "32"] {
        on_gpus(1).simulator(&["--queues", queues]).launch(|worker| {
            let (rank, stream) = (Rank::join(worker), worker.device.stream);
            let [input, first, second, third] =
                [1, 0, 0, 0].map(|value| Buffer::new(&rank.device, &integers(value)));
            let (send, kind) = (input.at(0), Type::U32 as i32);
            let sum =
                |to: &Buffer| ok!(ncclAllReduce(send, to.at(0), 256, kind, 0, rank.comm, stream));
            sum(&first);
            assert!(first.read() == integers(1));
            cuda!(cuLaunchHostFunc(stream, wait_at_gate, 0));
            sum(&second);
            group(|| {
                ok!(ncclSend(send, 256, kind, 0, rank.comm, stream));
                ok!(ncclRecv(third.at(0), 256, kind, 0, rank.comm, stream));
            });
            ok!(ncclCommAbort(rank.comm));
            GATE.wait();
            assert!(second.read() == integers(0) && third.read() == integers(0), "{queues}");
        });
    }
}

#[test]
fn abort_ends_a_wait_that_holds_up_the_only_hardware_queue() {
    if !is_simulated() {
        return;
    }
    on_gpus(2).simulator(&["--queues", "1"]).launch(|worker| {
        let rank = Rank::join(worker);
        floats(10).run(&rank);
        if worker.index == 0 {
            let call = floats(10).prepare(&rank);
            call.issue();
            assert_waits(rank.device.stream);
            ok!(ncclCommAbort(rank.comm));
            rank.device.synchronize();
        }
        worker.barrier();
    });
}

#[test]
fn a_replay_right_after_the_end_of_a_busy_rank_does_nothing() {
    for mixing in ["0", "1"] {
        on_gpus(1).env("NCCL_GRAPH_MIXING_SUPPORT", mixing).launch(|worker| {
            let (rank, stream) = (Rank::join(worker), worker.device.stream);
            let [input, output] = [1, 0].map(|value| Buffer::new(&rank.device, &integers(value)));
            let (send, recv, kind) = (input.at(0), output.at(0), Type::U32 as i32);
            let sum = || ok!(ncclAllReduce(send, recv, 256, kind, 0, rank.comm, stream));
            let graph = Graph::capture(stream, GLOBAL, sum);
            graph.replay(stream);
            assert!(output.read() == integers(1));
            output.write(&integers(0));
            rank.destroy();
            graph.replay(stream);
            assert!(output.read() == integers(0));
        });
    }
}
