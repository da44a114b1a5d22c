//! The command, the preload library and the InfiniBand plugin.

use std::process::Command;
use std::time::Duration;

use oxccl_ffi_tests::*;
use tempfile::TempDir;

const DEADLINE: Duration = Duration::from_secs(120);

#[test]
fn the_command_verifies_a_plan_and_reports_neon() {
    let oxccl = || Executor::Host.command(&[], &built("oxccl"));
    let plan = repository().join("examples/plans/allreduce_ring_4.xml");
    run_to_success(oxccl().arg("verify").arg(plan), DEADLINE);
    let info = run_to_success(oxccl().arg("info"), DEADLINE);
    assert!(info.contains("NEON reductions"), "{info}");
}

/// The last way finds its library only if the wrapper has kept the caller's return address.
#[test]
fn the_wrappers_of_dlopen_lead_to_oxccl_and_leave_other_calls_alone() {
    let folder = TempDir::new().unwrap();
    let script = r#"set -e
        mkdir nvidia
        build() { aarch64-linux-gnu-gcc -Wall -Werror "$0" "$@"; }
        library() { build -shared -fPIC "$@"; }
        library -DOTHER_NCCL -Wl,-soname,libnccl.so.2 -o nvidia/libnccl.so.2
        library -DOTHER_NCCL -o nvidia/libplain.so
        library -DCLIENT -Lnvidia -l:libnccl.so.2 -Wl,-rpath,'$ORIGIN/nvidia' -o client.so
        build -o program"#;
    let mut build = Command::new("sh");
    build.args(["-c", script]).arg(repository().join("ffi-tests/c/loading.c"));
    run_to_success(build.current_dir(&folder), DEADLINE);

    let preloads = ["liboxccl_preload.so", "liboxccl.so"].map(|it| built(it).display().to_string());
    for (words, expected) in [
        ("dlopen ./nvidia/libnccl.so.2", "oxccl"),
        ("dlmopen ./nvidia/libnccl.so.2", "oxccl"),
        ("dlmopen ./client.so", "oxccl"),
        ("through ./client.so libplain.so", "other"),
    ] {
        let mut program = Executor::Host.command(&[], &folder.path().join("program"));
        // The emulator's own loader must not see it.
        program.env("QEMU_SET_ENV", format!("LD_PRELOAD={}", preloads.join(":")));
        // With larger pages, qemu 7 leaves out some of the memory in which the loader keeps their names.
        program.env_remove("QEMU_PAGESIZE");
        let printed = run_to_success(program.args(words.split(' ')).current_dir(&folder), DEADLINE);
        assert_eq!(printed.trim(), expected, "{words}");
    }
}

/// There is no libibverbs for aarch64 here. The plugin says so through the variadic logger.
#[test]
fn the_plugin_starts_and_gives_way_to_tcp() {
    let job = Job::new(Executor::Host, 2).hosts(&[1, 1]).env("NCCL_DEBUG", "INFO");
    let job = job.env("NCCL_NET_PLUGIN", built("liboxccl_net_ib.so"));
    if let Some(outcome) = job.run(|rank| Case::new(Collective::AllReduce).run(rank)) {
        assert!(outcome.output.contains("libibverbs"), "{}", outcome.output);
    }
}
