//! The built-in registry, and the tables that `OXCCL_PLANS` adds to it.

use oxccl_ffi_tests::Collective::{AllReduce, AllToAll};
use oxccl_ffi_tests::*;

use crate::plans::allreduce;

/// Runs a call of floats whose largest buffer has about `bytes`, in place and out of place.
fn served_by(collective: Collective, bytes: usize, rank: &Rank) -> String {
    let segments = if collective == AllToAll { rank.ranks } else { 1 };
    for placement in [Placement::InPlace, Placement::OutOfPlace] {
        Case { count: bytes.div_ceil(4 * segments), placement, ..Case::new(collective) }.run(rank);
    }
    rank.last_algorithm().replace("builtin:", "")
}

fn table(rows: &str) -> String {
    format!(r#"<oxccl_plans version="1">{rows}</oxccl_plans>"#)
}

on_both_executors! {
    fn an_ndv4_gets_the_all_reduces_that_are_named(executor) {
        let names = ["allpairs-2", "allpairs-4", "ring-ll", "ring"].map(|it| format!("ndv4-allreduce-{it}"));
        let job = Job::new(executor, 8).env("OXCCL_PLANS", names.join(":"));
        let job = match executor {
            Executor::Cuda if std::env::var_os("OXCCL_TEST_HARDWARE").is_none() => {
                job.simulator(&["--name", "NVIDIA A100-SXM4-80GB"])
            }
            _ => job.env("OXCCL_MACHINE", "ndv4"),
        };
        job.run(|rank| {
            for (bytes, entry) in [
                (508, "oneshot"),
                (512, "ndv4-allreduce-allpairs-2"),
                (82_944, "ndv4-allreduce-allpairs-4"),
                (458_752, "ndv4-allreduce-ring-ll"),
                (2_129_920, "ndv4-allreduce-ring"),
            ] {
                assert_eq!(served_by(AllReduce, bytes, rank), entry);
            }
        });
    }

    fn a_table_registers_files_and_built_ins_by_priority(executor) {
        let rows = table(
            r#"<plan path="low.xml" priority="-1" minBytes="0"/>
               <plan builtin="tree:1" coll="allreduce" instances="2" minBytes="400" proto="LL"/>
               <plan path="high.xml" minBytes="4000" proto="LL128"/>"#,
        );
        let job = Job::new(executor, 2).file("tables/a.xml", rows).env("OXCCL_PLANS", "tables/a.xml");
        let plan = allreduce(r#"maxBytes="8""#);
        job.file("tables/low.xml", &plan).file("tables/high.xml", &plan).run(|rank| {
            let names = [40, 400, 4000].map(|bytes| served_by(AllReduce, bytes, rank));
            assert_eq!(names, ["low.xml", "tree", "high.xml"]);
        });
    }
}

#[test]
fn an_all_reduce_entry_applies_only_when_it_is_named() {
    for (setting, entry) in
        [("ndv4-allreduce-ring-wide", "ndv4-allreduce-ring-wide"), ("", "twoshot")]
    {
        let job = Job::new(Executor::Host, 8).env("OXCCL_MACHINE", "ndv4");
        job.env("OXCCL_PLANS", setting).run(|rank| {
            assert_eq!(served_by(AllReduce, 256_000, rank), entry);
        });
    }
}

#[test]
fn the_all_to_alls_run_on_two_hosts_of_eight() {
    // Those for 8 hosts and more are scaled down, each to a size of its own.
    let scaled = table(
        r#"<plan registry="ndv4-alltoall-twostep-ll128" hosts="2" minBytes="2000" maxBytes="3000"/>
           <plan registry="ndv4-alltoall-twostep" hosts="2" minBytes="3000" maxBytes="4000"/>
           <plan registry="ndv4-alltoall-threestep" hosts="2" minBytes="4000"/>"#,
    );
    let ndv4 = [
        (1000, "twostep-few"),
        (2000, "twostep-ll128"),
        (3000, "twostep"),
        (3_000_000, "threestep"),
    ];
    for (machine, calls) in [("ndv2", &[(1_000_000, "relay")][..]), ("ndv4", &ndv4)] {
        let job = Job::new(Executor::Host, 16).hosts(&[8, 8]).env("OXCCL_MACHINE", machine);
        job.file("scaled.xml", &scaled).env("OXCCL_PLANS", "scaled.xml").run(|rank| {
            for &(bytes, entry) in calls {
                assert_eq!(served_by(AllToAll, bytes, rank), format!("{machine}-alltoall-{entry}"));
            }
        });
    }
}

#[test]
fn tuning_on_gpus_writes_a_table_that_the_library_then_follows() {
    if !Executor::Cuda.is_available() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.xml"), allreduce("")).unwrap();
    let oxccl = |args: &str, plans: &str, protocols: &str| {
        let mut command = Executor::Cuda.command(&["--gpus=2".into()], &built("oxccl"));
        command.args(args.split(' ')).current_dir(&folder).env("OXCCL_TIMEOUT", "60");
        let output =
            command.env("OXCCL_PLANS", plans).env("NCCL_PROTO", protocols).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let text = String::from_utf8(output.stdout).unwrap();
        let row = text.lines().find(|line| !line.starts_with('#')).unwrap();
        row.split_whitespace().map(str::to_owned).collect::<Vec<_>>()
    };
    let tuned = oxccl("tune -n 2 --plan a.xml -b 16 -e 16 -o t.xml", "", "^LL");
    let ran = oxccl("bench allreduce -n 2 -b 16 -e 16", "t.xml", "");
    let name =
        |text: &str| text.replace("builtin:", "").split([',', ':']).next().map(str::to_owned);
    assert_eq!((name(&ran[13]), ran.last()), (name(&tuned[4]), tuned.last()));
    // Untuned, it would be LL.
    assert_ne!(ran[14], "LL");
}
