//! `oxccl plans explain`.

use std::fs;
use std::process::Command;

const RING: &str = include_str!("../../../examples/plans/allreduce_ring_4.xml");
const TREE: &str = include_str!("../../../examples/plans/reduce_tree_4.xml");

/// The exit code and the output, with these plan files loaded and no other setting but `variables`.
fn explain(args: &str, files: &[(&str, &str)], variables: &[(&str, &str)]) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in files {
        fs::write(directory.path().join(name), content).unwrap();
    }
    let names: Vec<_> = files.iter().map(|(name, _)| *name).collect();
    let output = Command::new(env!("CARGO_BIN_EXE_oxccl"))
        .args(["plans", "explain"])
        .args(args.split(' '))
        .current_dir(&directory)
        .env_clear()
        .envs([("OXCCL_DEVICE", "host"), ("MSCCL_XML_FILES", &names.join(":"))])
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[test]
fn every_file_is_accounted_for() {
    let files = [
        ("small.xml", &*RING.replace(r#"maxBytes="0""#, r#"maxBytes="1024""#)),
        ("ndv4.xml", &RING.replace("<algo", "<algo machine='ndv4'")),
        ("tree.xml", TREE),
        ("ring.xml", RING),
        ("again.xml", RING),
        ("eight.xml", "<algo ngpus='8'/>"),
        ("bad.xml", "<algo ngpus='4'/>"),
    ];
    let expected = "\
call: allreduce of 4100 bytes (count 1025) on 4 ranks, host memory, generic machine
runs: ring.xml, Simple
then: builtin:oneshot, Simple, for a remainder of 4 bytes
passed over: small.xml: it serves 0 to 1024 bytes and the call has 4100
passed over: ndv4.xml: its folder or `machine` attribute keeps it for the machine type ndv4, not generic
passed over: tree.xml: it is for reduce
passed over: again.xml: ring.xml comes first
passed over: eight.xml: it is for 8 ranks
passed over: bad.xml: invalid at line 1: <algo> lacks coll
";
    assert_eq!(explain("all_reduce -n 4 --bytes 4100", &files, &[]), (0, expected.to_owned()));
    let (_, text) = explain("allreduce -n 4 --bytes 4K", &files, &[("OXCCL_MACHINE", "NDv4")]);
    assert!(text.contains("runs: ndv4.xml"), "{text}");
}

#[test]
fn a_miss_falls_to_a_builtin_unless_plans_are_strict() {
    let (args, files) = ("reduce -n 4 --bytes 1M --root 2", [("tree.xml", TREE)]);
    let strict = [("OXCCL_STRICT_PLANS", "1")];
    let (code, text) = explain(args, &files, &[]);
    assert!(code == 0 && text.contains("runs: builtin:"), "{text}");
    assert!(text.ends_with("passed over: tree.xml: it is for root 0\n"), "{text}");
    let (code, text) = explain(args, &files, &strict);
    assert!(code == 1 && text.contains("fails: under OXCCL_STRICT_PLANS"), "{text}");
    assert_eq!(explain("gather -n 4 --bytes 1M", &files, &strict).0, 0);
    assert_eq!(explain("gather -n 4 --bytes 1M", &[("bad.xml", "")], &strict).0, 1);
    assert_eq!(explain("custom -n 4 --bytes 1M", &files, &[]).0, 1);
}

#[test]
fn impossible_calls_are_refused() {
    for (args, cause) in [
        ("allgather -n 4 --bytes 15", "the smallest allgather that moves anything has 16 bytes"),
        ("reduce -n 4 --bytes 16 --root 4", "--root 4 is not one of 4 ranks"),
        ("allreduce -n 4 --bytes 16 --root 1", "allreduce has no root"),
    ] {
        assert_eq!(explain(args, &[], &[]), (1, format!("oxccl: {cause}\n")));
    }
}

#[test]
fn a_fabric_file_shows_what_is_planned_and_why() {
    let host = |host: usize| {
        let port = |side: usize| {
            format!(r#"{{"name": "eth{side}", "network": {}, "megabits": 400}}"#, (host + side) % 4)
        };
        format!(r#"{{"name": "host{host}", "ports": [{}, {}]}}"#, port(0), port(1))
    };
    let (file, hosts) = (tempfile::NamedTempFile::new().unwrap(), [0, 1, 2, 3].map(host).join(","));
    fs::write(&file, format!(r#"{{"version": 1, "net": "Socket", "hosts": [{hosts}]}}"#)).unwrap();
    let on_ring = |args| explain(args, &[], &[("OXCCL_FABRIC", file.path().to_str().unwrap())]);

    let (code, large) = on_ring("allreduce -n 4 --bytes 32M");
    assert!(code == 0 && large.contains("planning: allreduce is limited to 533 Mbit/s"), "{large}");
    assert!(large.contains("runs: builtin:planned"), "{large}");
    let (_, small) = on_ring("allreduce -n 4 --bytes 1K");
    assert!(small.contains("passed over: builtin:planned: it serves"), "{small}");
    let (code, other) = on_ring("allreduce -n 8 --bytes 32M");
    assert!(code != 0 && other.contains("OXCCL_FABRIC describes 4 ranks, not 8"), "{other}");
}
