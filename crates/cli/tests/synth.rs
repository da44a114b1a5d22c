//! `oxccl synth`, and its plans on host memory.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// A search that takes far longer than any test.
const ENDLESS: &str = "synth hubandspoke broadcast -n 64 -c 20 -s 25 -o plan.xml";

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
        command.args(args.split(' ')).current_dir(&self.0).env_clear();
        command.envs([
            ("OXCCL_DEVICE", "host"),
            ("OXCCL_TIMEOUT", "60"),
            ("NCCL_SOCKET_IFNAME", "lo"),
        ]);
        command
    }

    /// Checks the exit code, and gives the standard output followed by the standard error.
    fn run(&self, args: &str, code: i32) -> String {
        finished(self.command(args).output().unwrap(), code)
    }

    /// What `plans explain` says of a call, with the plans of a file or a directory.
    fn explain(&self, (variable, plans): (&str, &str), call: &str) -> String {
        let mut command = self.command(&format!("plans explain {call}"));
        finished(command.env(variable, plans).output().unwrap(), 0)
    }

    fn files(&self, directory: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.path().join(directory)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

fn finished(output: Output, code: i32) -> String {
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{text}");
    text
}

#[test]
fn one_command_gives_a_plan_that_runs() {
    let cases = [
        ("dgx1 allgather --chunks 6 --steps 3 --rounds 7", "allgather -n 8"),
        ("DGX-1 all_to_all -c 3 -s 2 -r 8", "alltoall -n 8"),
        ("ring allreduce -n 5 --instances 2 --protocol ll", "allreduce -n 5"),
        ("ring allreduce -n 4", "allreduce -n 4"),
        ("hubandspoke allreduce -n 4 -c 1 -s 2", "allreduce -n 4"),
        ("amd4 reducescatter -c 2 --dialect rccl", "reducescatter -n 4"),
        ("line broadcast -n 4 -c 3 --root 1", "broadcast -n 4"),
        ("star reduce -n 4 -c 2 --root 3", "reduce -n 4"),
        ("line gather -n 3 --root 2", "gather -n 3"),
        ("ring scatter -n 4 -c 2 --root 1", "scatter -n 4"),
        ("line alltoall -n 3 --hosts 2", "alltoall -n 6"),
        ("line allreduce -n 2 --hosts 2 --network hubandspoke", "allreduce -n 4"),
        ("dgx1 allgather --hosts 3 --network hubandspoke", "allgather -n 24"),
        ("dgx1 allgather --bandwidth --blocks 6", "allgather -n 8"),
        ("ring allreduce -n 4 --bandwidth --dialect msccl", "allreduce -n 4"),
        ("amd4 reducescatter --bandwidth --dialect rccl", "reducescatter -n 4"),
        ("line alltoall -n 2 --hosts 2 --bandwidth", "alltoall -n 4"),
        ("ring broadcast -n 4 --root 1 --bandwidth", "broadcast -n 4"),
        ("ring reduce -n 4 --root 3 --bandwidth", "reduce -n 4"),
    ];
    for (synth, bench) in cases {
        let folder = Folder::new();
        folder.run(&format!("synth {synth} --timeout 60 -o plan.xml"), 0);
        assert!(folder.run("verify plan.xml", 0).starts_with("plan.xml: ok"), "{synth}");
        let table = folder.run(&format!("bench {bench} --plan plan.xml -b 60K -e 60K"), 0);
        assert!(table.contains("plan.xml") && table.contains("Wrong elements: 0"), "{table}");
    }
}

#[test]
fn a_refuted_instance_exits_with_1_and_leaves_the_file_alone() {
    let folder = Folder::new();
    let path = folder.0.path().join("plan.xml");
    std::fs::write(&path, "before").unwrap();
    let report = folder.run("synth dgx1 allgather -c 3 -s 2 -r 4 -o plan.xml", 1);
    assert!(report.contains("no plan exists with 3 chunks, 2 steps, 4 rounds"), "{report}");
    assert_eq!(std::fs::read_to_string(path).unwrap(), "before");
    assert_eq!(folder.files("."), ["plan.xml"]);
}

#[test]
fn the_front_goes_into_a_directory() {
    let folder = Folder::new();
    folder.run("synth dgx1 allgather --pareto --timeout 60 -o front", 0);
    assert_eq!(
        folder.files("front"),
        ["allgather_dgx1_c2_s2_r3.xml", "allgather_dgx1_c6_s3_r7.xml"]
    );
    for (bytes, plan) in [("4K", "c2_s2_r3"), ("1G", "c6_s3_r7")] {
        let call = format!("allgather -n 8 --bytes {bytes}");
        let text = folder.explain(("MSCCL_ALGO_DIR", "front"), &call);
        assert!(text.contains(&format!("runs: allgather_dgx1_{plan}.xml")), "{text}");
    }
}

#[test]
fn every_plan_gets_its_share_of_the_optimum() {
    let folder = Folder::new();
    let report = folder.run("synth dgx1 allgather -q -o plan.xml", 0);
    assert!(report.contains("58.3% of the optimum, set by the links into rank 0"), "{report}");
    assert!(report.contains("--bandwidth would reach 100.0%"), "{report}");
    // The built-in ring is faster for large calls.
    let text = folder.explain(("MSCCL_XML_FILES", "plan.xml"), "allgather -n 8 --bytes 1G");
    assert!(text.contains("passed over: plan.xml: it serves 0 to "), "{text}");

    for goal in ["--bandwidth", "-c 6 -s 3 -r 7"] {
        let report = folder.run(&format!("synth dgx1 allgather -q {goal}"), 0);
        assert!(
            report.contains("  100.0% of the optimum") && !report.contains("would"),
            "{report}"
        );
    }
    let report = folder.run("synth dgx1 allgather --bandwidth -c 1", 0);
    assert!(report.contains("no plan within the tolerance was found; more --chunks"), "{report}");
    assert!(folder.run("synth ring scan -n 4 -q", 0).contains("% of the bound"));
}

#[test]
fn a_timeout_ends_planning_for_bandwidth_with_a_valid_plan() {
    let folder = Folder::new();
    let report = folder.run("synth dgx1 allgather --bandwidth --timeout 0.000001 -o plan.xml", 3);
    assert!(report.contains("time ran out; that is the best plan so far"), "{report}");
    folder.run("verify plan.xml", 0);
}

#[test]
fn an_all_reduce_of_many_ranks_gets_the_chunks_that_it_needs() {
    let report = Folder::new().run("synth ndv4 allreduce --hosts 64 --bandwidth", 0);
    assert!(!report.contains("no plan within the tolerance"), "{report}");
}

#[test]
fn a_plan_is_passed_over_on_other_hosts_and_at_other_sizes() {
    let folder = Folder::new();
    let report = folder.run("synth ndv4 allgather --hosts 2 --bandwidth -o plan.xml", 0);
    // In NICs of 25 GB/s, which takes all eight.
    assert!(report.contains("a bandwidth of at most 13.867"), "{report}");
    let explain = |call: &str| {
        folder.explain(("MSCCL_XML_FILES", "plan.xml"), &format!("allgather -n 16 {call}"))
    };
    assert!(explain("--hosts 2 --bytes 1G").contains("runs: plan.xml"));
    assert!(explain("--hosts 2 --bytes 4K").contains("plan.xml: it serves "));
    for hosts in [1, 16] {
        let text = explain(&format!("--hosts {hosts} --bytes 1G"));
        let reason = "plan.xml: it was made for 2 hosts of 8 consecutive ranks";
        assert!(text.contains(reason) && text.contains("runs: builtin:"), "{text}");
    }
}

#[test]
fn a_topology_file_states_its_hosts_or_shows_its_islands() {
    let folder = Folder::new();
    let links = r#""links": [{"between": [0, 1], "bandwidth": 4}, {"between": [1, 2]}],
        "switches": [{"from": [1], "to": [2], "bandwidth": 1}, {"from": [2], "to": [1], "bandwidth": 1}]"#;
    let explain = |hosts: &str, call: &str| {
        let file = format!(r#"{{"version": 1, "ranks": 3, {hosts} {links}}}"#);
        std::fs::write(folder.0.path().join("t.json"), file).unwrap();
        folder.run("synth t.json allreduce --bandwidth -o plan.xml", 0);
        folder
            .explain(("MSCCL_XML_FILES", "plan.xml"), &format!("allreduce -n 3 --bytes 1G {call}"))
    };
    assert!(explain("", "--hosts 1").contains("runs: plan.xml"));
    assert!(explain("", "--hosts 3").contains("made for 2 islands of 2, 1 consecutive ranks"));
    assert!(explain(r#""hosts": [1, 1, 1],"#, "--hosts 3").contains("runs: plan.xml"));
    assert!(explain(r#""hosts": [2, 1],"#, "--hosts 1").contains("made for 2 hosts of 2, 1"));
}

#[test]
fn verify_judges_a_plan_on_a_topology() {
    let folder = Folder::new();
    folder.run("synth ring allreduce -n 4 --bandwidth -o plan.xml", 0);
    let verdict = |topology: &str, code| {
        let line = folder.run(&format!("verify plan.xml --topology {topology}"), code);
        line.trim_end().trim_start_matches("plan.xml: ").to_owned()
    };
    assert_eq!(
        verdict("fullyconnected -n 4", 0),
        "ok (allreduce, 4 ranks, in and out of place, Simple); 66.6% of the optimum on \
         fullyconnected4, set by all links together; the best built-in, twoshot, has 100.0%"
    );
    assert_eq!(
        verdict("line -n 4", 1),
        "unfit (it sends from rank 0 to rank 3, which no link joins)"
    );
    assert_eq!(verdict("dgx1", 1), "unfit (it is for 4 ranks, but the topology has 8)");
    folder.run("synth star alltoall -n 4 --bandwidth -o plan.xml", 0);
    assert!(verdict("star -n 4", 0).ends_with("; no built-in keeps to its links"));
}

#[test]
fn bounds_are_printed_without_a_search() {
    assert_eq!(
        Folder::new().run("synth dgx1 allgather --bounds", 0),
        "allgather on dgx1 needs at least 2 steps and 7/6 rounds per chunk (the links into rank 0); with 1 chunk, 2 rounds\n"
    );
}

#[test]
fn a_timeout_writes_the_best_plan_so_far() {
    let folder = Folder::new();
    let report = folder.run(&format!("{ENDLESS} --timeout 0.2"), 3);
    assert!(report.contains("time ran out") && report.contains("above the bounds by"), "{report}");
    folder.run("verify plan.xml", 0);
}

#[test]
fn so_does_ctrl_c() {
    let folder = Folder::new();
    let mut command = folder.command(&format!("{ENDLESS} --timeout 60"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut progress).unwrap();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert!(finished(child.wait_with_output().unwrap(), 3).contains("interrupted"), "{progress}");
    folder.run("verify plan.xml", 0);
}

#[test]
fn no_mistake_passes_for_a_refutation() {
    let folder = Folder::new();
    std::fs::write(
        folder.0.path().join("two.json"),
        r#"{"version": 1, "ranks": 2, "links": [{"from": 0, "to": 1}]}"#,
    )
    .unwrap();
    let cases = [
        ("dgx9 allgather", "unknown topology \"dgx9\""),
        ("dgx1 gossip", "unknown collective \"gossip\""),
        ("ring allgather", "give -n"),
        ("dgx1 allgather -n 4", "dgx1 has 8 ranks"),
        ("dgx1 allgather --root 1", "has no root"),
        ("dgx1 broadcast --root 8", "there are 8 ranks"),
        ("dgx1 multirootgather", "--roots"),
        ("dgx1 allgather -s 3 -r 2", "fewer rounds than steps"),
        ("dgx1 allgather -c 0", "at least 1 chunk"),
        ("dgx1 allgather --timeout soon", "seconds"),
        ("dgx1 alltoall --hosts 2 --gateways 8:1", "a host has 8 ranks"),
        ("dgx1 alltoall --hosts 65", "2 to 512 ranks"),
        ("dgx1 scan --bandwidth", "--bandwidth plans NCCL's collectives, not scan"),
        ("ring alltoall -n 257 --bandwidth", "an alltoall for at most 256 ranks"),
        ("dgx1 allgather --bandwidth -c 0", "at least 1 chunk"),
        ("dgx1 allgather --bandwidth --steps 3", "cannot be used with"),
        ("dgx1 allgather --bandwidth --tolerance 100", "a percentage below 100"),
        ("dgx1 gather --dialect msccl", "has no gather plans"),
        ("two.json broadcast -o two.json", "an input of this command"),
    ];
    for (args, cause) in cases {
        let errors = folder.run(&format!("synth {args}"), 2);
        assert!(errors.contains(cause), "{args}: {errors}");
    }
    assert!(folder.run("synth two.json reduce", 1).contains("no path leads from rank 1 to rank 0"));
}

#[test]
fn bash_completes_commands_and_names() {
    let script = Folder::new().run("completions bash", 0);
    let complete = |words: &str| {
        let call = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _oxccl oxccl ${COMP_WORDS[-1]} ${COMP_WORDS[-2]}";
        let folder = Folder::new();
        let path = folder.0.path().join("complete.sh");
        std::fs::write(
            &path,
            format!("{script}\nCOMP_WORDS=({words}); {call}; echo ${{COMPREPLY[@]}}"),
        )
        .unwrap();
        finished(Command::new("bash").arg(path).output().unwrap(), 0)
    };
    assert_eq!(complete("oxccl syn"), "synth\n");
    assert_eq!(complete("oxccl synth dg"), "dgx1 dgx2\n");
    assert_eq!(complete("oxccl synth dgx1 allgather --protocol LL1"), "LL128\n");
}

#[test]
fn a_saved_machine_serves_as_a_file_and_as_the_local_one() {
    let folder = Folder::new();
    std::fs::write(folder.0.path().join("saved.xml"), folder.run("topo ndv2 --xml", 0)).unwrap();
    assert!(folder.run("synth saved.xml allgather --bounds", 0).contains("2 steps and 7/6 rounds"));
    // GPUs would be used in place of the file.
    if folder.command("synth local allgather --bounds").output().unwrap().status.success() {
        return oxccl_testing::skip("this machine has GPUs");
    }
    let mut local = folder.command("synth local allgather --bounds");
    let report = finished(local.env("NCCL_TOPO_FILE", "saved.xml").output().unwrap(), 0);
    assert!(
        report.starts_with("allgather on local needs at least 2 steps and 7/6 rounds"),
        "{report}"
    );
    assert!(folder.run("synth local allgather -n 5 --bounds", 0).contains("1 step and 4 rounds"));
}

#[test]
fn custom_plans_run_and_are_held_to_their_stated_results() {
    let folder = Folder::new();
    for (problem, ranks) in [("scan -c 2 --instances 3", 3), ("multirootgather --roots 2,0", 4)] {
        folder.run(&format!("synth ring {problem} -n {ranks} -o plan.xml"), 0);
        let bench = format!("bench custom -n {ranks} --plan plan.xml -b 1 -e 50K -f 50001 -d half");
        let table = folder.run(&bench, 0);
        assert_eq!(table.matches("plan.xml").count(), 2, "{table}");
    }

    folder.run("synth line scan -n 9 -o plan.xml", 0);
    let refusal = folder.run("bench custom -n 9 --plan plan.xml -d f8e5m2", 1);
    assert!(refusal.contains("sums 9 chunks, which needs a wider type"), "{refusal}");
    let path = folder.0.path().join("plan.xml");
    let text = std::fs::read_to_string(&path).unwrap();
    std::fs::write(path, text.replace("oxccl_result", "remark")).unwrap();
    let refusal = folder.run("bench custom -n 9 --plan plan.xml", 1);
    assert!(refusal.contains("plan.xml states no result"), "{refusal}");
    folder.run("tune custom -n 2 -o table.xml", 2);
}

#[test]
fn what_could_not_be_written_is_refused_before_the_search() {
    for (options, cause) in [
        ("--dialect msccl", "the msccl dialect has no gather plans"),
        ("-o absent/plan.xml", "cannot write absent/plan.xml: its directory does not exist"),
    ] {
        let output = Folder::new().run(&format!("synth dgx1 gather {options}"), 2);
        assert_eq!(output, format!("oxccl: {cause}\n"));
    }
}

#[test]
fn a_link_to_a_file_that_does_not_exist_yet_stays_a_link() {
    let folder = Folder::new();
    std::fs::create_dir(folder.0.path().join("plans")).unwrap();
    for (target, link) in [("../new.xml", "plans/current.xml"), ("loop.xml", "loop.xml")] {
        std::os::unix::fs::symlink(target, folder.0.path().join(link)).unwrap();
    }
    folder.run("synth dgx1 gather -o plans/current.xml", 0);
    folder.run("verify new.xml", 0);
    assert!(folder.0.path().join("plans/current.xml").is_symlink());
    folder.run("synth dgx1 gather -o loop.xml", 2);
}

/// The optima are those of a ring of four cables, of two unequal cables, and of two switches of which
/// one lacks a host. The slow network that joins all hosts plays no part.
#[test]
fn a_fabric_file_is_planned_for_at_its_speeds() {
    let ring: Vec<_> = (0..4).map(|host| (vec![host, (host + 1) % 4], 400)).collect();
    let cases = [
        (4, ring, 533),
        (2, vec![(vec![0, 1], 400), (vec![0, 1], 100)], 500),
        (4, vec![(vec![0, 1, 2, 3], 300), (vec![1, 2, 3], 300)], 300),
    ];
    for (hosts, mut networks, optimum) in cases {
        networks.push(((0..hosts).collect(), 20));
        let host = |host: u32| {
            let ports = networks.iter().enumerate().filter(|(_, it)| it.0.contains(&host));
            let port = |(n, it): (usize, &(_, u32))| serde_json::json!({"name": format!("eth{n}"), "network": n, "megabits": it.1});
            serde_json::json!({"name": format!("h{host}"), "ports": Vec::from_iter(ports.map(port))})
        };
        let hosts = Vec::from_iter((0..hosts).map(host));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            serde_json::json!({"version": 1, "net": "Socket", "hosts": hosts}).to_string(),
        )
        .unwrap();
        let mut synth = Command::new(env!("CARGO_BIN_EXE_oxccl"));
        let output =
            synth.arg("synth").arg(file.path()).args(["allreduce", "--bandwidth"]).output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(text.contains(&format!("at most {optimum} Mbit/s")), "{text}");
    }
}
