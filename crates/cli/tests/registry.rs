//! `oxccl plans list` and `oxccl tune`.

use std::fs;
use std::path::Path;
use std::process::Command;

const RING: &str = include_str!("../../../examples/plans/allreduce_ring_4.xml");

/// The exit code, and the output and errors with single spaces between words.
fn oxccl(folder: &Path, args: &str, plans: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_oxccl"))
        .args(args.split(' '))
        .current_dir(folder)
        .env_clear()
        .envs([("OXCCL_DEVICE", "host"), ("OXCCL_TIMEOUT", "60"), ("NCCL_SOCKET_IFNAME", "lo")])
        .env("OXCCL_PLANS", plans)
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let line = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n";
    (output.status.code().unwrap(), text.lines().map(line).collect())
}

#[test]
fn the_list_has_the_registry_and_what_the_environment_adds() {
    let folder = tempfile::tempdir().unwrap();
    let table = r#"<oxccl_plans version="1"><plan path="a.xml" priority="7" maxBytes="4096"/></oxccl_plans>"#;
    fs::write(folder.path().join("a.xml"), RING).unwrap();
    fs::write(folder.path().join("table.xml"), table).unwrap();
    let (code, text) = oxccl(folder.path(), "plans list", "table.xml:ndv4-allreduce-ring-ll");
    assert_eq!((code, text.lines().count()), (0, 12), "{text}");
    for line in [
        "Machine Collective Hosts Ranks From Below Protocol Priority Name",
        "any allreduce any 4 0 4096 Simple 7 a.xml",
        "ndv2 alltoall 2- 8 each 1 MB - Simple 0 ndv2-alltoall-relay",
        "ndv4 allreduce 1 8 each 256 KB 20 MB LL128 off ndv4-allreduce-ring-wide",
        "ndv4 allreduce 1 8 each 458752 2129920 LL chosen ndv4-allreduce-ring-ll",
        "ndv4 alltoall 8,16,32,64 8 each 1 MB 32 MB LL128 0 ndv4-alltoall-twostep-ll128",
    ] {
        assert!(text.lines().any(|found| found == line), "no {line:?} in {text}");
    }
    let (code, text) = oxccl(folder.path(), "plans list", "none:ring");
    assert!(code == 1 && text.contains("ring: invalid: it is neither a file nor a name"), "{text}");
    assert_eq!(text.matches(" off ndv").count(), 10, "{text}");
}

#[test]
fn the_library_selects_what_tuning_found_and_only_where_it_looked() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.xml"), RING).unwrap();
    let (code, report) =
        oxccl(folder.path(), "tune -n 4 --plan a.xml -b 64 -e 64K -f 32 -o t.xml", "");
    let rows: Vec<Vec<_>> = report
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|l| l.split(' ').collect())
        .collect();
    assert!(code == 0 && rows.len() == 3, "{report}");
    for candidate in ["a.xml", "ring", "twoshot", "doubletree"] {
        let shows =
            |line: &&str| line.contains("spread") && line.contains(&format!(" {candidate},"));
        assert_eq!(report.lines().filter(shows).count(), 3, "{report}");
    }

    // Every row now names the plan, which nothing else would choose.
    let table = fs::read_to_string(folder.path().join("t.xml")).unwrap();
    let mark = |line: &str| match line.split_once(" proto=") {
        Some((_, terms)) => format!("<plan path='a.xml' proto={terms}"),
        None => line.to_owned(),
    };
    let marked: String = table.lines().map(mark).collect();
    fs::write(folder.path().join("marked.xml"), marked).unwrap();
    let runs = |call: &str, table: &str| {
        let (_, text) = oxccl(folder.path(), &format!("plans explain allreduce {call}"), table);
        let line = text.lines().find_map(|line| line.strip_prefix("runs: ")).expect(&text);
        line.trim_start_matches("builtin:").split(',').next().unwrap().to_owned()
    };
    for row in rows {
        let (call, winner) = (format!("-n 4 --bytes {}", row[1]), row[4].split([',', ':']).next());
        assert_eq!(Some(&*runs(&call, "t.xml")), winner, "{report}{table}");
        assert_eq!(runs(&call, "marked.xml"), "a.xml");
    }
    for call in ["-n 4 --bytes 32", "-n 4 --bytes 128K", "-n 4 --hosts 2 --bytes 64"] {
        assert_ne!(runs(call, "marked.xml"), "a.xml", "{call}");
    }
}

#[test]
fn tuning_refuses_at_once_what_cannot_work() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.xml"), RING).unwrap();
    for (args, cause) in [
        ("-n 2 --plan a.xml -o t.xml", "a.xml is for 4 ranks, not 2"),
        ("reduce -n 4 --plan a.xml -o t.xml", "is for allreduce, which is not tuned"),
        ("-n 4 --plan a.xml -o a.xml", "it is an input of this command"),
        ("-n 2 -o nowhere/t.xml", "cannot write nowhere/t.xml"),
    ] {
        let (code, text) = oxccl(folder.path(), &format!("tune {args}"), "");
        assert!(code == 1 && text.contains(cause), "{text}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
