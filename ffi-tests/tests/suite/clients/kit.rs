//! The hardware kit, unpacked as a user would and run on gpusim.
//!
//! A copy of oxccl stands in for NVIDIA's NCCL, and mocks for CuPy's arrays and for the sanitizer. The
//! scripts for PyTorch and JAX run on the CPU, and the experiments have only three ranks.

use std::fs;

use super::*;

struct Kit(TempDir);

impl Kit {
    fn unpack() -> Option<Self> {
        let archive = build_clients().then(|| built("oxccl-gpu-kit.tar.gz"))?;
        assert!(archive.metadata().unwrap().len() < 40_000_000);
        let folder = TempDir::new().unwrap();
        run_to_success(Command::new("tar").arg("-xzf").arg(archive).current_dir(&folder), DEADLINE);
        Some(Self(folder))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, simulator: &str, parts: &str) -> Command {
        let mut command = on_simulator(simulator, self.path("oxccl-gpu-kit/run"));
        command.args(["--small", "-o", "report.md"]);
        // The kit's own limits suit a GPU, and not a busy simulator.
        command.args(parts.split(' ').map(|part| format!("--limit={part}=900")));
        command.args(parts.split(' '));
        // Cargo's search path would lead to the build's libraries.
        command.current_dir(&self.0).env_remove("LD_LIBRARY_PATH");
        command
    }

    /// Gives the report, and after it what the command printed.
    fn run(&self, command: &mut Command) -> String {
        let output = run_to_success(command, DEADLINE);
        fs::read_to_string(self.path("report.md")).expect(&output) + &output
    }
}

#[test]
fn the_librarys_own_parts_pass_on_one_gpu_with_a_cuda_12_driver() {
    let Some(kit) = Kit::unpack() else { return };
    let parts = "matrix timings sharing host graphs processes training jax experiments abort";
    let report = kit.run(kit.command("--gpus 1 --driver-version 12.2", parts).args(["-n", "2"]));
    assert_has(
        &report,
        &[
            "CUDA driver: 12.2. Runtime of the kit's clients: ",
            "| matrix | ok: 24 of 24 runs |",
            "| timings | ok: 3 of 3 runs |",
            "| All-pairs plan, us |",
            "| sharing | ok: 3 of 3 runs |",
            "| 4 | staged | 524288 |",
            "| host | ok: 5 of 5 runs |",
            "| graphs | ok: 3 of 3 runs |",
            "| processes | ok: 6 of 6 runs |",
            "| training | skipped |",
            "| jax | skipped |",
            "| experiments | ok: 10 of 10 runs |",
            "| In a graph without event nodes | 8 |",
            "| abort | ok: 3 of 3 runs |",
            "These GPUs are simulated",
            "  CUDA_DEVICE_MAX_CONNECTIONS=32\n",
            "### reduce_scatter",
            "NCCL was not timed",
            "exit status 0",
        ],
    );
}

/// On gpusim a program starts whichever runtime it names, but on a GPU it needs the kit's.
#[test]
fn the_programs_find_their_runtimes_in_the_kit() {
    let Some(kit) = Kit::unpack() else { return };
    for (program, runtime) in [
        ("nccl-client", "bin/libcudart.so.12"),
        ("scenarios", "bin/libcudart.so.12"),
        ("gpusim-tests/api", "bin/gpusim-tests/../libcudart.so."),
    ] {
        let mut ldd = Command::new("ldd");
        ldd.arg(kit.path("oxccl-gpu-kit/bin").join(program)).env_remove("LD_LIBRARY_PATH");
        assert_has(&run_to_success(&mut ldd, DEADLINE), &[&format!("oxccl-gpu-kit/{runtime}")]);
    }
}

#[test]
fn gpusims_programs_are_not_run_on_a_driver_that_is_too_old_for_them() {
    let Some(kit) = Kit::unpack() else { return };
    fs::write(kit.path("oxccl-gpu-kit/bin/libcudart.so.14"), "").unwrap();
    let report = kit.run(&mut kit.command("--gpus 1 --driver-version 12.8", "driver"));
    assert_has(&report, &["| skipped | built with nvcc 14, but the driver is for CUDA 12 |"]);
}

/// Without its options for them, gpusim answers some of its own cases otherwise.
#[test]
fn every_answer_of_the_driver_that_differs_is_listed() {
    let Some(kit) = Kit::unpack() else { return };
    let programs = kit.path("oxccl-gpu-kit/bin/gpusim-tests");
    for slow in ["concurrency", "graphs"] {
        fs::remove_file(programs.join(slow)).unwrap();
    }
    // The language's cases then find a wrong sum in every thread.
    let simulator = "--gpus 1 --rewrite-ptx mul.lo.s64=add.s64";
    let report = kit.run(&mut kit.command(simulator, "driver"));
    assert_has(
        &report,
        &[
            "| driver | ok: 6 of 6 runs | agrees: ",
            "api stream_order: agrees",
            "api events_join_devices: needs more GPUs",
            "language integers: differs\n      language.cu:",
            " more\n      exit status 1",
            "ordering lanes_only_meet_where_they_synchronise: differs\n      ordering.cu:",
            "exit status 0",
        ],
    );
    assert!(!report.contains("a_plain_poll_never_ends"), "{report}");
}

#[test]
fn a_case_that_hangs_on_the_driver_costs_only_its_share() {
    let Some(kit) = Kit::unpack() else { return };
    let programs = kit.path("oxccl-gpu-kit/bin/gpusim-tests");
    fs::remove_dir_all(&programs).and_then(|()| fs::create_dir(&programs)).unwrap();
    let script = "case $* in --list) echo hangs ends;; *hangs) echo a.cu:1: odd; sleep 600;; esac";
    write_script(&programs.join("mock"), script);
    let report = kit.run(kit.command("--gpus 1", "driver").arg("--limit=driver=90"));
    let hang = "mock hangs: differs\n      a.cu:1: odd\n      timed out after 3 s";
    assert_has(&report, &[hang, "| agrees: 1; differs: 1 |"]);
}

/// The real tool needs a real GPU. The mock takes its options, and prints what it would.
#[test]
fn the_sanitizers_verdict_decides() {
    let Some(kit) = Kit::unpack() else { return };
    fs::create_dir(kit.path("tools")).unwrap();
    let path = format!("{}:{}", kit.path("tools").display(), std::env::var("PATH").unwrap());
    for (script, verdict) in [
        (r#"shift 6; "$@" && echo '========= ERROR SUMMARY: 0 errors'"#, "ok: 9 of 9 runs |"),
        ("echo '========= ERROR SUMMARY: 2 errors'; exit $4", "FAILED: 9 of 9 runs |"),
        ("echo '========= Error: Device not supported'; exit 1", "skipped | it does not support"),
    ] {
        write_script(&kit.path("tools/compute-sanitizer"), script);
        let mut command = kit.command("--gpus 1", "sanitizer");
        let report = kit.run(command.args(["-n", "2"]).env("PATH", &path));
        assert_has(&report, &[&format!("| sanitizer | {verdict}")]);
    }
}

#[test]
fn the_cupy_client_passes_over_cupys_own_binding() {
    let Some((kit, cupy)) = Kit::unpack().zip(tool("OXCCL_TEST_CUPY")) else { return };
    fs::copy(repository().join("ffi-tests/python/cupy_mock.py"), kit.path("cupy.py")).unwrap();
    let mut command = kit.command("--gpus 2", "cupy");
    command
        .args(["-n", "3"])
        .env("PYTHONPATH", std::env::join_paths([kit.path(""), cupy]).unwrap());
    assert_has(&kit.run(&mut command), &["| cupy | ok: 2 of 2 runs |", "3 ranks: all results"]);

    command.env("LD_PRELOAD", plant("SHORT_ALL_REDUCE", kit.0.path()));
    assert_has(&kit.run(&mut command), &["| cupy | FAILED: 2 of 2 runs |", "allReduce on rank 0"]);
}

/// gpusim cannot run JAX's kernels, so this shows only that the script itself is sound.
#[test]
fn the_jax_client_passes_on_the_cpu() {
    let Some(jax) = tool("OXCCL_TEST_JAX").filter(|_| namespaces::are_available()) else { return };
    // JAX's CPU collectives listen on the address of the host's name.
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--uts", "sh", "-ec"]);
    command.args([r#"hostname localhost; ip link set lo up; exec "$@""#, "sh"]).arg(python());
    command.arg(repository().join("nccl-tests-compat/kit/jax_client.py"));
    command.args(["2", "--platform=cpu"]).env("PYTHONPATH", jax);
    assert_has(&run_to_success(&mut command, DEADLINE), &["2 ranks: all results were right"]);
}

#[test]
fn several_gpus_are_timed_beside_the_library_named() {
    let Some(kit) = Kit::unpack() else { return };
    // NVIDIA's library does not run on the simulator.
    fs::copy(kit.path("oxccl-gpu-kit/lib/libnccl.so.2"), kit.path("other.so")).unwrap();
    let report = kit.run(kit.command("--gpus 2", "timings").args(["--nccl", "other.so"]));
    assert_has(&report, &["GPUs: 2. Ranks: 2.", "version code is 23207", "exit status 0"]);
    let rows: Vec<_> = report.lines().filter(|line| line.starts_with("| 4096 |")).collect();
    assert_eq!(rows.len(), 10, "{report}");
    assert!(rows.iter().all(|row| !row.contains("| - |")), "{report}");
}

/// The kit leaves this out on one GPU.
#[test]
fn threads_register_buffers_while_their_peers_wait() {
    let Some(kit) = Kit::unpack() else { return };
    let mut command = on_gpusim(2, kit.path("oxccl-gpu-kit/bin/oxccl"));
    command.args(["run", "--"]).arg(kit.path("oxccl-gpu-kit/bin/scenarios"));
    let output = run_to_success(command.args(["registered", "2"]), DEADLINE);
    assert_has(&output, &["threads: all sums", "exit status 0"]);
}

#[test]
fn a_hang_costs_only_its_own_part() {
    let Some(kit) = Kit::unpack() else { return };
    let mut command = kit.command("--gpus 2", "abort graphs");
    command.arg("--limit=abort=2");
    let report = kit.run(command.env("LD_PRELOAD", plant("ABORT_HANGS", kit.0.path())));
    let verdicts = ["| abort | FAILED: 3 of 3 runs |", "| graphs | ok: 3 of 3 runs |"];
    assert_has(&report, &verdicts);
    assert_has(&report, &["timed out after 1 s", "exit status 1"]);
}

#[test]
fn a_machine_without_a_gpu_fails() {
    let Some(kit) = Kit::unpack() else { return };
    assert_has(
        &kit.run(&mut kit.command("--gpus 0", "matrix")),
        &["no usable GPU", "exit status 1"],
    );
}
