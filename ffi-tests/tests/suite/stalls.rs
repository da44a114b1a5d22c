//! The root cause of a stall, in `oxccl status` and in a timeout. Warnings take a minute, so the
//! library's own tests check them on virtual time.

use std::ffi::CStr;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;
use serde_json::{Value, json};

use crate::failures::{job, process_ids};
use crate::settings::NamedConfig;

const NO_COLOR: i32 = -1;

fn all_reduce() -> Case {
    Case { count: 8, ..Case::new(Collective::AllReduce) }
}

fn oxccl(arguments: &[&str]) -> String {
    run_to_success(Command::new(built("oxccl")).args(arguments), Duration::from_secs(60))
}

/// Asks one process until it gives a cause of this kind, and gives the communicators that have it.
fn await_cause(process: u32, kind: &str, count: usize) -> Vec<Value> {
    loop {
        let status = oxccl(&["status", "--json", &process.to_string()]);
        let status: Value = serde_json::from_str(&status).unwrap();
        let mut all = status["communicators"].as_array().unwrap().clone();
        assert!(kind == "deadlock" || all.iter().all(|it| it["cause"]["kind"] != "deadlock"));
        all.retain(|it| it["cause"]["kind"] == kind);
        if all.len() == count {
            all.sort_by_key(|it| it["name"].to_string());
            return all;
        }
        thread::sleep(Duration::from_millis(100));
    }
}

/// Gives ranks 1 and 2 a communicator, in which they have changed places and made one call.
fn pair(worker: &Worker, world: &Rank, name: &CStr) -> Option<Rank> {
    let (mut comm, config) = (null_mut(), NamedConfig::new(1, name));
    let (color, key) = (if worker.index == 0 { NO_COLOR } else { 0 }, -(worker.index as i32));
    ok!(ncclCommSplit(world.comm, color, key, &mut comm, (&raw const config).cast()));
    let rank = || Rank { index: 2 - worker.index, ranks: 2, comm, device: worker.device };
    (worker.index > 0).then(rank).inspect(|rank| all_reduce().run(rank))
}

/// Rank 1 begins with the first communicator, and rank 2 with the second. `then` gets that one.
fn call_in_opposite_orders(worker: &Worker, pairs: &[Rank; 2], then: impl FnOnce(&Rank)) {
    let [first, second] = [worker.index - 1, 2 - worker.index].map(|at| &pairs[at]);
    let calls = [first, second].map(|rank| all_reduce().prepare(rank));
    worker.barrier();
    if calls[0].try_issue() == SUCCESS {
        calls[1].issue();
    }
    then(first);
}

on_both_executors! {
    fn status_names_a_deadlock_across_two_communicators(executor) {
        job(executor, &[2, 1]).launch(|worker| {
            let (handles, to_abort) = mpsc::channel::<usize>();
            let watchdog = thread::spawn(move || {
                crate::failures::await_file("seen");
                to_abort.iter().for_each(|comm| ok!(ncclCommAbort(comm as Comm)));
            });
            let (world, processes) = (Rank::join(worker), process_ids(worker));
            let [Some(a), Some(b)] = [c"a", c"b\n\"\x1b"].map(|name| pair(worker, &world, name)) else {
                worker.barrier();
                let found = await_cause(processes[1], "deadlock", 2);
                let waits = json!([
                    {"communicator": found[0]["id"], "waiter": 1, "awaited": 2},
                    {"communicator": found[1]["id"], "waiter": 2, "awaited": 1},
                ]);
                for (it, name) in found.iter().zip(["a", "b\n\"\x1b"]) {
                    assert_eq!((&it["name"], &it["global_ranks"]), (&json!(name), &json!([2, 1])));
                    assert_eq!((&it["cause"]["waits"], &it["stragglers"]), (&waits, &json!([])));
                }
                let text = oxccl(&["status", &processes[2].to_string()]);
                assert_eq!(text.matches("The root cause is a deadlock of global ranks [1, 2]").count(), 1, "{text}");
                assert!(text.contains(r#" "b\n\"\u{1b}" of 2 ranks (global ranks [1, 2]):"#), "{text}");
                return std::fs::write("seen", "").unwrap();
            };
            [&a, &b].into_iter().for_each(|rank| handles.send(rank.comm as usize).unwrap());
            drop(handles);
            call_in_opposite_orders(worker, &[a, b], |_| watchdog.join().unwrap());
        });
    }

    fn both_timeouts_of_a_deadlock_name_it(executor) {
        job(executor, &[2, 1]).launch(|worker| {
            let world = Rank::join(worker);
            crate::startup::set("OXCCL_TIMEOUT", "4");
            let [Some(a), Some(b)] = [c"a", c"b"].map(|name| pair(worker, &world, name)) else {
                return (0..2).for_each(|_| worker.barrier());
            };
            let pairs = [a, b];
            call_in_opposite_orders(worker, &pairs, |first| {
                first.await_sentence("(OXCCL_TIMEOUT): the root cause is a deadlock of global ranks [1, 2]");
                worker.barrier();
                while pairs.iter().filter(|rank| rank.async_error() == SUCCESS).count() > 0 {
                    thread::sleep(Duration::from_millis(2));
                }
                assert_eq!(pairs.each_ref().map(Rank::async_error), [TIMEOUT; 2]);
            });
        });
    }

    /// Rank 0 is not in the subgroup, so all that it knows of that has come through rank 1.
    fn the_slow_rank_behind_a_subgroup_is_named_alike_by_status_and_the_trace(executor) {
        let outcome = job(executor, &[1, 2]).env("OXCCL_TRACE", "%p.trace").launch(|worker| {
            let (world, processes) = (Rank::join(worker), process_ids(worker));
            all_reduce().run(&world);
            let subgroup = pair(worker, &world, c"tp");
            if worker.index == 2 {
                let [tp, all] = &await_cause(processes[0], "straggler", 2)[..] else { unreachable!() };
                assert_eq!([&tp["cause"]["global_ranks"], &all["cause"]["global_ranks"]], [&json!([2]); 2]);
                assert_eq!((&all["stragglers"], &all["ranks"][1]["waits_in"]), (&json!([2]), &json!([tp["id"]])));
                std::fs::write("ids", json!([all["id"], tp["id"]]).to_string()).unwrap();
            }
            subgroup.iter().chain([&world]).for_each(|rank| all_reduce().run(rank));
            subgroup.into_iter().chain([world]).for_each(Rank::destroy);
            worker.barrier();
            if worker.index == 0 {
                let [a, b, c] = [0, 1, 2].map(|rank| format!("{}.trace", processes[rank]));
                std::fs::write("summary", oxccl(&["trace", "--json", &a, &b, &c])).unwrap();
            }
        });
        let Some(Outcome { folder, .. }) = outcome else { return };
        let [ids, summary]: [Value; 2] = ["ids", "summary"]
            .map(|name| serde_json::from_slice(&std::fs::read(folder.path().join(name)).unwrap()).unwrap());
        let communicators = json!([
            {"id": ids[0], "name": null, "size": 3, "global_ranks": [0, 1, 2]},
            {"id": ids[1], "name": "tp", "size": 2, "global_ranks": [2, 1]},
        ]);
        assert_eq!(summary["communicators"], communicators);
        // Both others had stalled for a second before rank 2 went on.
        assert!(summary["ranks"][2]["others_waited_seconds"].as_f64().unwrap() > 1.5, "{summary}");
    }

    fn a_timeout_names_the_slow_rank_behind_a_subgroup(executor) {
        job(executor, &[1, 2]).env("OXCCL_TIMEOUT", "4").launch(|worker| {
            let world = Rank::join(worker);
            let subgroup = pair(worker, &world, c"tp");
            let rank = subgroup.as_ref().unwrap_or(&world);
            let call = all_reduce().prepare(rank);
            worker.barrier();
            if worker.index < 2 {
                call.try_issue();
                rank.await_sentence("(OXCCL_TIMEOUT): the root cause is global rank 2 (process");
                rank.await_sentence("which has not made its call");
            }
            worker.barrier();
            rank.await_failure();
        });
    }

    /// The other threads wait, but none of them holds it.
    fn a_plain_straggler_is_named_among_the_ranks_of_its_process(executor) {
        Job::new(executor, 3).threads(true).run(|rank| {
            let call = all_reduce().prepare(rank);
            if rank.index == 1 {
                let found = await_cause(std::process::id(), "straggler", 1);
                assert_eq!([&found[0]["cause"]["global_ranks"], &found[0]["stragglers"]], [&json!([1]); 2]);
            }
            call.run();
        });
    }
}

#[test]
fn opposite_orders_are_no_deadlock_if_a_new_thread_makes_the_other_call() {
    job(Executor::Host, &[2]).launch(|worker| {
        let ranks = [Rank::join(worker), Rank::join(worker)];
        if worker.index == 0 {
            return ranks.iter().for_each(|rank| all_reduce().run(rank));
        }
        let first = ranks[0].comm as usize;
        let late = thread::spawn(move || {
            let text = await_cause(std::process::id(), "cycle", 2)[0]["cause"]["text"].to_string();
            assert!(
                text.contains("unless global rank 1 can still make the missing call"),
                "{text}"
            );
            let device = Device::open(Executor::Host, 1, 2);
            all_reduce().run(&Rank { index: 1, ranks: 2, comm: first as Comm, device });
        });
        all_reduce().run(&ranks[1]);
        late.join().unwrap();
    });
}

/// Rank 0 waits for a message of rank 1, which waits in short turns for one of rank 2.
#[test]
fn waits_for_requests_are_followed_too() {
    job(Executor::Host, &[2, 1]).env("OXCCL_TIMEOUT", "3").launch(|worker| {
        let (Rank { index, comm, .. }, mut request, mut room) = (Rank::join(worker), 0, [0_u8]);
        if index < 2 {
            ok!(oxcclPostRecv(room.as_mut_ptr(), 1, 0, index as i32 + 1, 0, comm, &mut request));
        }
        let mut wait =
            |seconds| call!(oxcclRequestWait(comm, &mut request, seconds, null_mut(), null_mut()));
        while index == 1 && !std::fs::exists("named").unwrap() {
            assert_eq!(wait(0.04), IN_PROGRESS);
        }
        if index == 0 {
            let words = [
                "(OXCCL_TIMEOUT): the root cause is global rank 2 (",
                "rank 1 is in a transfer with rank 2",
            ];
            assert_failure(wait(-1.0), TIMEOUT, &words);
            std::fs::write("named", "").unwrap();
        }
        worker.barrier();
        ok!(ncclCommAbort(comm));
    });
}

#[test]
fn global_ranks_are_the_launchers() {
    job(Executor::Host, &[2]).env("WORLD_SIZE", "8").launch(|worker| {
        crate::startup::set("RANK", ["6", "3"][worker.index]);
        let rank = Rank::join(worker);
        let text = oxccl(&["status", &std::process::id().to_string()]);
        assert!(text.contains(" of 2 ranks (global ranks [3, 6]):"), "{text}");
        worker.barrier();
        rank.destroy();
    });
}
