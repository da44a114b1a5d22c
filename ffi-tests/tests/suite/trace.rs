//! `OXCCL_TRACE`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;
use serde_json::{Value, json};

use crate::gpu::graphs::{Graph, THREAD_LOCAL};

const FILE: &str = "trace.json";

fn traced(executor: Executor, ranks: usize) -> Job {
    Job::new(executor, ranks).env("OXCCL_TRACE", FILE)
}

/// The events, once the array is closed as a viewer would close it.
fn read(path: impl AsRef<Path>) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.lines().all(|line| line.len() == 255), "a line could straddle two pages");
    serde_json::from_str(&format!("{}]", text.trim_end().strip_suffix(',').unwrap())).unwrap()
}

/// For each row whose name starts so, its events.
fn rows(events: &[Value], name: &str) -> Vec<Vec<Value>> {
    let is_named = |event: &&Value| {
        event["name"] == "thread_name" && event["args"]["name"].as_str().unwrap().starts_with(name)
    };
    let row = |label: &Value| {
        let is_on_it = |event: &&Value| event["tid"] == label["tid"] && event["ph"] != "M";
        events.iter().filter(is_on_it).cloned().collect()
    };
    events.iter().filter(is_named).map(row).collect()
}

fn calls_of(events: &[Value], rank: usize) -> Vec<Value> {
    rows(events, &format!("rank {rank}, process ")).remove(0)
}

/// Each event's phase and name.
fn outline(row: &[Value]) -> String {
    let each =
        row.iter().map(|event| ["ph", "name"].map(|key| event[key].as_str().unwrap()).join(":"));
    each.collect::<Vec<_>>().join(" ")
}

/// In microseconds.
fn time(event: &Value) -> f64 {
    event["ts"].as_f64().unwrap()
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1e6
}

fn floats(count: usize) -> Case {
    Case { count, ..Case::new(Collective::AllReduce) }
}

on_both_executors! {
    fn all_processes_share_one_file_and_replace_an_old_one(executor) {
        const LATE: Duration = Duration::from_millis(200);
        let before = now();
        let outcome = traced(executor, 3).file(FILE, "an earlier trace").launch(|worker| {
            let rank = Rank::join(worker);
            let call = floats(100).prepare(&rank);
            if rank.index == 0 {
                call.issue();
            }
            // The others come once rank 0 has begun.
            while rank.index != 0 && rows(&read(FILE), "rank 0, process ").concat().is_empty() {
                std::thread::sleep(Duration::from_millis(5));
            }
            if rank.index != 0 {
                std::thread::sleep(LATE);
                call.issue();
            }
            call.check();
            let gather = Case { count: 5, data_type: Type::U8, root: 2, ..Case::new(Collective::Gather) };
            let (gather, next) = (gather.prepare(&rank), (rank.index + 1) % 3);
            let (ends, comm, stream) = (Buffer::new(&rank.device, &[0; 128]), rank.comm, rank.device.stream);
            group(|| {
                gather.issue();
                ok!(ncclSend(ends.at(0), 16, Type::I32 as i32, next as i32, comm, stream));
                ok!(ncclRecv(ends.at(64), 16, Type::I32 as i32, (next as i32 + 1) % 3, comm, stream));
            });
            ok!(oxcclBarrier(comm, stream));
            gather.check();
            rank.destroy();
        });
        let Some(Outcome { folder, .. }) = outcome else { return };
        let events = read(folder.path().join(FILE));
        assert_eq!(events[0]["args"], json!({ "version": 1 }));
        assert_eq!(BTreeSet::from_iter(events[1..].iter().map(|event| event["pid"].as_u64())).len(), 1);
        for rank in 0..3 {
            let calls = calls_of(&events, rank);
            assert_eq!(outline(&calls), "B:allreduce E:allreduce B:group i:gather i:send i:recv E:group B:barrier E:barrier");
            let all_reduce = json!({
                "call": 1, "bytes": 400, "type": "f32", "op": "sum",
                "proto": executor.choose("Simple", "LL"), "algorithm": "builtin:oneshot",
            });
            assert_eq!(calls[0]["args"], all_reduce);
            assert_eq!(calls[2]["args"], json!({ "calls": 3, "bytes": 15 + 2 * 64 }));
            assert_eq!([&calls[3]["args"]["call"], &calls[3]["args"]["root"], &calls[7]["args"]["call"]], [2, 2, 3]);
            assert_eq!(calls[4]["args"], json!({ "bytes": 64, "peer": (rank + 1) % 3, "algorithm": "builtin:sendrecv" }));
            assert!([before].into_iter().chain(calls.iter().map(time)).chain([now()]).is_sorted());

            let mut waited = time(&calls[1]) - time(&calls[0]);
            if executor == Executor::Cuda {
                let on_gpu = rows(&events, &format!("rank {rank}, GPU ")).remove(0);
                assert_eq!(outline(&on_gpu), "X:allreduce X:group X:barrier");
                assert_eq!(on_gpu[0]["args"], all_reduce);
                assert!(time(&on_gpu[1]) + 1.0 >= time(&calls[2]));
                let edges = on_gpu.iter().flat_map(|it| [time(it), time(it) + it["dur"].as_f64().unwrap()]);
                assert!(edges.clone().all(|edge| edge.fract() == 0.0) && edges.chain([now()]).is_sorted());
                // It cannot end before the last rank has made its call.
                waited = time(&on_gpu[0]) + on_gpu[0]["dur"].as_f64().unwrap() - time(&calls[0]);
            }
            assert!(rank != 0 || waited > 0.9 * LATE.as_micros() as f64, "{waited}");
        }
    }
}

#[test]
fn a_captured_call_says_so_and_has_no_time_on_the_gpu() {
    traced(Executor::Cuda, 1).run(|rank| {
        let call = floats(100).prepare(rank);
        Graph::capture(rank.device.stream, THREAD_LOCAL, || call.issue())
            .replay(rank.device.stream);
        call.check();
        floats(7).run(rank);
        ok!(oxcclCommSynchronize(rank.comm));
        let events = read(FILE);
        assert_eq!(calls_of(&events, 0)[1]["args"], json!({ "captured": true }));
        let on_gpu = rows(&events, "rank 0, GPU ").remove(0);
        assert!(on_gpu.len() == 1 && on_gpu[0]["args"]["bytes"] == 28, "{on_gpu:?}");
    });
}

#[test]
fn a_hang_shows_while_it_lasts_and_a_kill_loses_nothing() {
    let outcome = traced(Executor::Host, 2).losing(1).launch(|worker| {
        let rank = Rank::join(worker);
        floats(10).run(&rank);
        if rank.index == 1 {
            while outline(&calls_of(&read(FILE), 0)) != "B:allreduce E:allreduce B:barrier" {
                std::thread::sleep(Duration::from_millis(5));
            }
            Worker::die();
        }
        assert_eq!(call!(oxcclBarrier(rank.comm, rank.device.stream)), REMOTE_ERROR);
    });
    let events = read(outcome.unwrap().folder.path().join(FILE));
    assert_eq!(outline(&calls_of(&events, 1)), "B:allreduce E:allreduce");
    let end = &calls_of(&events, 0)[3];
    assert!(end["args"]["error"].as_str().unwrap().contains("rank 1"), "{end}");
}

#[test]
fn each_process_can_have_a_file_for_all_its_communicators() {
    let name = "a \"b\\\n<c>é.xml";
    let job = Job::new(Executor::Host, 2).env("OXCCL_TRACE", "%h.%p.json");
    job.file(name, crate::plans::allreduce("")).env("MSCCL_XML_FILES", name).launch(|worker| {
        for _ in 0..2 {
            let rank = Rank::join(worker);
            floats(64).run(&rank);
            rank.destroy();
        }
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let (host, process) = (host.trim(), std::process::id());
        let events = read(format!("{host}.{process}.json"));
        let own = rows(&events, &format!("rank {}, process {process} on {host}", worker.index));
        assert_eq!((own.len(), rows(&events, "").len()), (2, 2));
        assert!(own.iter().all(|row| row[0]["args"]["algorithm"] == name), "{own:?}");
    });
}

#[test]
fn a_file_that_cannot_be_written_draws_a_warning_and_stops_nothing() {
    for (path, cause) in [("absent/trace", "No such file"), ("/dev/null", "not a regular file")] {
        let job = Job::new(Executor::Host, 2).threads(true).env("OXCCL_TRACE", path);
        let Some(Outcome { output, .. }) = job.run(|rank| floats(1).run(rank)) else { continue };
        let warning = format!("cannot open OXCCL_TRACE {path:?}");
        assert!(output.matches(&warning).count() == 1 && output.contains(cause), "{output}");
    }
    let outcome = traced(Executor::Host, 1).run(|rank| {
        let limit = libc::rlimit { rlim_cur: 8192, rlim_max: 8192 };
        // SAFETY: a plain call, after which a longer file is an error as a full disk would be.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        (0..40).for_each(|_| floats(1).run(rank));
        assert_eq!(read(FILE).len(), 32);
    });
    assert_eq!(outcome.unwrap().output.matches("so the trace ends here").count(), 1);
}
