//! Ranks that die, stop, leave or abort. The time bounds are tested on virtual time, in the
//! library's own tests; here the job's deadline is what a hang runs into.

use std::process::Command;
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};
use std::{fs, thread};

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::namespaces::ip;
use oxccl_ffi_tests::*;

const SHRINK_ABORT: i32 = 1;
/// The promised second, and as much again for a busy machine.
const ABORT_BOUND: Duration = Duration::from_secs(2);

pub fn job(executor: Executor, hosts: &[usize]) -> Job {
    Job::new(executor, hosts.iter().sum()).hosts(hosts).deadline(Duration::from_secs(90))
}

/// Makes a call that cannot finish, waits for it to end, and gives the communicator's error.
pub fn attempt(rank: &Rank, case: Case) -> Code {
    let call = case.prepare(rank);
    let code = call.try_issue();
    let error = rank.await_failure();
    assert!(code == error || code == SUCCESS, "{code}, then {error}");
    error
}

fn all_reduce() -> Case {
    Case::new(Collective::AllReduce)
}

pub fn signal(process: u32, signal: i32) {
    // SAFETY: the process is a rank of this job.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

pub fn process_ids(worker: &Worker) -> Vec<u32> {
    let all = worker.exchange(&std::process::id().to_ne_bytes());
    all.into_iter().map(|bytes| u32::from_ne_bytes(bytes.try_into().unwrap())).collect()
}

pub fn await_file(name: &str) {
    while !fs::exists(name).unwrap() {
        thread::sleep(Duration::from_millis(5));
    }
}

/// Makes right calls until one fails, and gives the communicator's error.
fn loop_until_failure(rank: &Rank) -> Code {
    loop {
        let call = all_reduce().prepare(rank);
        let code = call.try_issue();
        match rank.wait() {
            SUCCESS if code == SUCCESS => call.check(),
            error => return error,
        }
    }
}

/// The victim dies while all ranks loop, or else between two calls.
fn lose_a_rank_and_shrink(job: Job, victim: usize, all_loop: bool) {
    let outcome = job.losing(victim).launch(|worker| {
        let rank = Rank::join(worker);
        all_reduce().run(&rank);
        worker.barrier();
        if worker.index == victim {
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(if all_loop { 50 } else { 0 }));
                Worker::die()
            });
        }
        let started = Instant::now();
        let code = if all_loop {
            loop_until_failure(&rank)
        } else if worker.index != victim && worker.index + 1 < worker.ranks {
            attempt(&rank, all_reduce())
        } else {
            // The last rank makes no call, and hears of it all the same.
            rank.await_failure()
        };
        assert_failure(code, REMOTE_ERROR, &[&format!("rank {victim} has died")]);
        println!("heard after {:?}", started.elapsed());

        let mut comm = null_mut();
        assert_failure(call!(ncclCommSplit(rank.comm, 0, 0, &mut comm, null())), REMOTE_ERROR, &[]);
        ok!(ncclCommShrink(rank.comm, &(victim as i32), 1, &mut comm, null(), SHRINK_ABORT));
        ok!(ncclCommAbort(rank.comm));
        let index = worker.index - usize::from(worker.index > victim);
        let survivor = Rank { index, ranks: worker.ranks - 1, comm, device: worker.device };
        all_reduce().run(&survivor);
        survivor.destroy();
    });
    let lines = outcome.iter().flat_map(|outcome| outcome.output.lines());
    lines.filter(|line| line.starts_with("heard")).for_each(|line| println!("{line}"));
}

on_both_executors! {
    fn survivors_hear_of_a_killed_rank_and_shrink(executor) {
        lose_a_rank_and_shrink(job(executor, &[4]), 2, true);
        lose_a_rank_and_shrink(job(executor, &[1; 4]), 2, true);
    }

    fn a_rank_that_leaves_fails_only_those_that_wait_for_it(executor) {
        for exits in [false, true] {
            job(executor, &[3]).launch(|worker| {
                let rank = Rank::join(worker);
                Case { count: 4, ..Case::new(Collective::Broadcast) }.run(&rank);
                if worker.index == 0 {
                    if !exits {
                        rank.destroy();
                    }
                    return;
                }
                thread::sleep(Duration::from_millis(800));
                let (buffer, other) = (Buffer::new(&rank.device, &[0; 2]), 3 - worker.index as i32);
                group(|| {
                    ok!(ncclSend(buffer.at(0), 1, Type::U8 as i32, other, rank.comm, rank.device.stream));
                    ok!(ncclRecv(buffer.at(1), 1, Type::U8 as i32, other, rank.comm, rank.device.stream));
                });
                rank.device.synchronize();
                assert_eq!(rank.async_error(), SUCCESS);
                fs::write(format!("fine {}", worker.index), "").unwrap();
                await_file(&format!("fine {other}"));
                let how = if exits { "rank 0 exited" } else { "rank 0 destroyed" };
                assert_failure(attempt(&rank, all_reduce()), REMOTE_ERROR, &[how, "call 2"]);
            });
        }
    }

    fn an_abort_in_mid_call_fails_only_those_that_wait_for_it(executor) {
        // More than the links to one peer hold.
        let bytes = executor.choose(1 << 20, 32 << 20);
        job(executor, &[3]).env("NCCL_BUFFSIZE", "32768").launch(|worker| {
            let (rank, buffer) = (Rank::join(worker), Buffer::new(&worker.device, &vec![0; bytes]));
            let (at, kind, comm, stream) = (buffer.at(0), Type::U8 as i32, rank.comm, worker.device.stream);
            worker.barrier();
            if worker.index == 0 {
                let handle = comm as usize;
                ok!(ncclGroupStart());
                (0..2).for_each(|_| ok!(ncclSend(at, bytes, kind, 1, comm, stream)));
                let watchdog = thread::spawn(move || {
                    thread::sleep(Duration::from_millis(200));
                    ok!(ncclCommAbort(handle as Comm));
                });
                call!(ncclGroupEnd());
                watchdog.join().unwrap();
            }
            worker.barrier();
            if worker.index == 1 {
                ok!(ncclRecv(at, 1, kind, 2, comm, stream));
            } else if worker.index == 2 {
                thread::sleep(Duration::from_millis(400));
                ok!(ncclSend(at, 1, kind, 1, comm, stream));
            }
            worker.device.synchronize();
            assert!(worker.index == 0 || rank.async_error() == SUCCESS);
            worker.barrier();
            if worker.index == 1 {
                call!(ncclRecv(at, bytes, kind, 0, comm, stream));
                assert_failure(rank.await_failure(), REMOTE_ERROR, &["rank 0 destroyed or aborted"]);
            }
        });
    }

    fn a_timeout_names_the_idle_rank_and_the_stopped_one(executor) {
        job(executor, &[3, 2]).launch(|worker| {
            let (id, processes) = (worker.unique_id(), process_ids(worker));
            crate::startup::set("OXCCL_TIMEOUT", "3");
            let mut comm = null_mut();
            ok!(ncclCommInitRank(&mut comm, 5, id, worker.index as i32));
            let rank = Rank::at(worker, comm);
            all_reduce().run(&rank);
            worker.barrier();
            if worker.index == 4 {
                signal(processes[4], libc::SIGSTOP);
            }
            let code = if [1, 4].contains(&worker.index) { rank.await_failure() } else { attempt(&rank, all_reduce()) };
            let words = ["OXCCL_TIMEOUT", "waiting for ranks [1, 4]", "rank 1 is idle", "rank 4 does not answer"];
            assert_failure(code, TIMEOUT, &words);
            if worker.index == 0 {
                signal(processes[4], libc::SIGCONT);
            }
            worker.barrier();
        });
    }

    /// Rank 2 is stopped meanwhile, so an abort that needed an answer from it would not return.
    fn ranks_abort_stalled_communicators_in_opposite_orders(executor) {
        for hosts in [&[3][..], &[1; 3]] {
            job(executor, hosts).launch(|worker| {
                let (mut ranks, processes) = ([Rank::join(worker), Rank::join(worker)], process_ids(worker));
                ranks.iter().for_each(|rank| all_reduce().run(rank));
                worker.barrier();
                if worker.index == 2 {
                    signal(processes[2], libc::SIGSTOP);
                    for rank in &ranks {
                        let code = attempt(rank, all_reduce());
                        assert_failure(code, REMOTE_ERROR, &["rank"]);
                    }
                    return;
                }
                ranks.rotate_left(worker.index);
                let (call, comms) = (all_reduce().prepare(&ranks[1]), ranks.each_ref().map(|rank| rank.comm as usize));
                let watchdog = thread::spawn(move || {
                    thread::sleep(Duration::from_millis(200));
                    for comm in comms {
                        let started = Instant::now();
                        ok!(ncclCommAbort(comm as Comm));
                        assert!(started.elapsed() < ABORT_BOUND, "abort took {:?}", started.elapsed());
                    }
                });
                assert!(call.try_issue() != SUCCESS || !worker.device.is_host());
                worker.device.synchronize();
                watchdog.join().unwrap();
                fs::write(format!("aborted {}", worker.index), "").unwrap();
                if worker.index == 0 {
                    await_file("aborted 1");
                    signal(processes[2], libc::SIGCONT);
                }
            });
        }
    }

    fn status_singles_out_the_rank_that_skipped_a_call(executor) {
        job(executor, &[4, 4]).launch(|worker| {
            let (rank, processes) = (Rank::join(worker), process_ids(worker));
            (0..49).for_each(|_| Case { count: 8, ..all_reduce() }.run(&rank));
            if worker.index == 7 {
                let status = |extra: &[&str]| {
                    let mut command = Command::new(built("oxccl"));
                    let output = command.args(["status", &processes[0].to_string()]).args(extra).output();
                    String::from_utf8(output.unwrap().stdout).unwrap()
                };
                while !status(&[]).contains("waiting for rank 7; ranks [0-6] are in call 50 (allreduce of 1024 f32)") {
                    thread::sleep(Duration::from_millis(20));
                }
                let (table, json) = (status(&[]), status(&["--json"]));
                for (index, row) in table.lines().skip(2).take(8).enumerate() {
                    let start = format!("{index} host{} {} {} 49", index / 4, processes[index], 50 - index / 7);
                    assert!(row.split_whitespace().take(5).eq(start.split(' ')), "{table}");
                    assert_eq!(row.contains("straggler"), index == 7, "{table}");
                }
                assert!(table.contains("straggler") && json.contains(r#""stragglers":[7]"#), "{json}");
                assert!(json.contains(r#""started":50"#), "{json}");
            }
            all_reduce().run(&rank);
            rank.destroy();
        });
    }
}

#[test]
fn survivors_on_other_hosts_hear_of_a_killed_rank_zero() {
    lose_a_rank_and_shrink(job(Executor::Host, &[2, 1, 3]), 0, false);
}

#[test]
fn a_forked_child_neither_hides_a_death_nor_is_one() {
    job(Executor::Host, &[1, 1]).losing(1).launch(|worker| {
        let rank = Rank::join(worker);
        // SAFETY: one child exits and is waited for. The other sleeps until the job's group is ended.
        unsafe {
            match libc::fork() {
                0 => libc::exit(0),
                child => libc::waitpid(child, &mut 0, 0),
            };
            if worker.index == 1 && libc::fork() == 0 {
                libc::sleep(100);
                libc::_exit(0);
            }
        }
        thread::sleep(Duration::from_millis(700));
        all_reduce().run(&rank);
        worker.barrier();
        if worker.index == 1 {
            Worker::die();
        }
        assert_failure(rank.await_failure(), REMOTE_ERROR, &["rank 1 has died"]);
    });
}

#[test]
fn a_stopped_rank_is_not_dead() {
    job(Executor::Host, &[1, 2]).env("OXCCL_HOST_TIMEOUT", "1").launch(|worker| {
        let (rank, processes) = (Rank::join(worker), process_ids(worker));
        if worker.index == 1 {
            signal(processes[0], libc::SIGSTOP);
            thread::sleep(Duration::from_secs(4));
            signal(processes[0], libc::SIGCONT);
        }
        all_reduce().run(&rank);
        rank.destroy();
    });
}

#[test]
fn a_host_that_falls_silent_is_lost_on_both_sides() {
    job(Executor::Host, &[2, 2]).in_namespaces().env("OXCCL_HOST_TIMEOUT", "2").launch(|worker| {
        let rank = Rank::join(worker);
        worker.barrier();
        if worker.index == 3 {
            assert!(ip("link set cable0 down").status().unwrap().success());
        }
        assert_failure(
            rank.await_failure(),
            REMOTE_ERROR,
            &["is lost", "10.0.0.", "OXCCL_HOST_TIMEOUT"],
        );
        worker.barrier();
    });
}
