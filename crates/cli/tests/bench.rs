//! `oxccl bench`, on host memory. `ffi-tests` runs it on simulated GPUs.

use std::process::{Child, Command, Stdio};

fn start(args: &str, variables: &[(&str, &str)]) -> Child {
    Command::new(env!("CARGO_BIN_EXE_oxccl"))
        .arg("bench")
        .args(args.split(' '))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/plans"))
        .env_clear()
        .envs([("OXCCL_DEVICE", "host"), ("OXCCL_TIMEOUT", "60"), ("NCCL_SOCKET_IFNAME", "lo")])
        .envs(variables.iter().copied())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// The exit code, each row without its timings, and the standard error.
fn finish(bench: Child) -> (i32, Vec<String>, String) {
    let output = bench.wait_with_output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let rows = table.lines().filter(|line| !line.starts_with('#')).map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        assert!([5, 9].iter().all(|&time| fields[time].parse::<f64>().unwrap() > 0.0), "{line}");
        [&fields[..5], &fields[8..9], &fields[12..]].concat().join(" ")
    });
    (output.status.code().unwrap(), rows.collect(), String::from_utf8(output.stderr).unwrap())
}

fn bench(args: &str) -> (i32, Vec<String>, String) {
    finish(start(args, &[]))
}

#[test]
fn every_collective_gives_a_checked_row() {
    let cases = [
        ("all_reduce -d f8e5m2", "12000 12000 f8e5m2 sum -1"),
        ("AllGather -d half", "12000 2000 half none -1"),
        ("reduce-scatter -d bfloat16", "12000 2000 bfloat16 sum -1"),
        ("alltoall -d int64", "12000 500 int64 none -1"),
        ("broadcast -d uint8", "12000 12000 uint8 none 0"),
        ("reduce -d int8", "12000 12000 int8 sum 0"),
        ("gather -d double", "12000 500 double none 0"),
        ("scatter", "12000 1000 float none 0"),
        ("send_recv", "12000 3000 float none -1"),
    ];
    for (args, start) in cases {
        let (code, rows, errors) = bench(&format!("{args} -n 3 -b 12000 -e 12000"));
        assert_eq!((code, rows.len()), (0, 1), "{args}: {errors}");
        assert!(rows[0].starts_with(&format!("{start} 0 0 builtin:")), "{rows:?}");
    }
}

#[test]
fn a_plan_runs_at_every_size_that_fills_its_chunks() {
    let (code, rows, _) = bench("allreduce -n 4 --plan allreduce_ring_4.xml -b 1 -e 100 -f 3");
    assert_eq!(code, 0);
    assert!(rows[0].starts_with("4 1 float sum -1 0 0 builtin:"), "{rows:?}");
    let by_plan = ["24 6", "80 20"]
        .map(|size| format!("{size} float sum -1 0 0 allreduce_ring_4.xml Simple"));
    assert_eq!(rows[2..], by_plan);
}

#[test]
fn a_plan_that_does_not_run_is_a_failure() {
    let cases = [
        ("allreduce -n 4 -e 8", "did not run"),
        ("allreduce -n 3", "over 4 ranks, not allreduce over 3"),
        ("allgather -n 4", "not allgather"),
    ];
    for (args, cause) in cases {
        let (code, _, errors) = bench(&format!("{args} --plan allreduce_ring_4.xml"));
        assert!(code == 1 && errors.matches(cause).count() == 1, "{args}: {errors}");
    }
    assert_eq!(bench("allreduce -n 4 --plan absent.xml").0, 1);
}

#[test]
fn bad_usage_exits_with_2() {
    for args in ["allreduce", "custom -n 2", "allreduce -n 0", "allreduce -n 2 -b 2K -e 1K"] {
        assert_eq!(bench(args).0, 2, "{args}");
    }
}

#[test]
fn under_a_launcher_each_process_is_one_rank() {
    let job = format!("test-{}", std::process::id());
    let ranks = ["1", "0"].map(|rank| {
        let variables =
            [("RANK", rank), ("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2"), ("MASTER_PORT", &job)];
        start("allgather -b 1K -e 1K", &variables)
    });
    let [other, first] = ranks.map(finish);
    assert_eq!(other, (0, vec![], String::new()));
    assert!(first.0 == 0 && first.1[0].starts_with("1024 128 float"), "{first:?}");
}

#[test]
fn ranks_on_two_hosts_meet_beside_torchruns_store() {
    let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let store = (free - 1).to_string();
    let ranks = [("2", "b", "1"), ("1", "a", "2"), ("0", "a", "2")].map(|(rank, host, local)| {
        let variables = [
            ("RANK", rank),
            ("WORLD_SIZE", "3"),
            ("LOCAL_WORLD_SIZE", local),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &store),
            ("NCCL_HOSTID", host),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("OXCCL_SECRET", "sesame"),
        ];
        start("allreduce -b 1K -e 1K", &variables)
    });
    let [far, _, first] = ranks.map(finish);
    assert_eq!(far, (0, vec![], String::new()));
    assert!(first.0 == 0 && first.1[0].starts_with("1024 256 float"), "{first:?}");
}

#[test]
fn a_plan_that_only_one_rank_could_read_is_refused() {
    let (code, _, errors) = bench("allreduce -n 4 --plan /dev/null");
    assert!(code == 1 && errors.contains("not a regular file"), "{errors}");
}
