//! The hardware kit, unpacked as a user would and run on gpusim.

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

    fn command(&self, gpus: usize, arguments: &str) -> Command {
        let mut command = on_gpusim(gpus, self.path("oxccl-gpu-kit/run"));
        command.args(["--small", "-o", "report.md"]).args(arguments.split(' '));
        // Cargo's would lead to the build's libraries.
        command.current_dir(&self.0).env_remove("LD_LIBRARY_PATH");
        command
    }

    /// The report, and after it what the command printed.
    fn run(&self, command: &mut Command) -> String {
        let output = run_to_success(command, DEADLINE);
        fs::read_to_string(self.path("report.md")).expect(&output) + &output
    }
}

#[test]
fn all_but_the_training_passes_with_ranks_that_share_a_gpu() {
    let Some(kit) = Kit::unpack() else { return };
    let parts = ["matrix", "timings", "sharing", "graphs", "processes", "training", "abort"];
    // The kit's own limits suit a GPU, and not a busy simulator.
    let limits = parts.map(|part| format!("--limit {part}=600")).join(" ");
    let report = kit.run(&mut kit.command(1, &format!("-n 2 {limits} {}", parts.join(" "))));
    assert_has(
        &report,
        &[
            "| matrix | ok: 18 of 18 runs |",
            "| timings | ok: 2 of 2 runs |",
            "| sharing | ok: 3 of 3 runs |",
            "| 4 | staged | 524288 |",
            "| graphs | ok: 3 of 3 runs |",
            "| processes | ok: 5 of 5 runs |",
            "| training | skipped |",
            "| abort | ok: 3 of 3 runs |",
            "These GPUs are simulated",
            "  CUDA_DEVICE_MAX_CONNECTIONS=32\n",
            "### reduce_scatter",
            "NCCL was not timed",
            "exit status 0",
        ],
    );
}

#[test]
fn several_gpus_are_timed_beside_the_library_named() {
    let Some(kit) = Kit::unpack() else { return };
    // NVIDIA's does not run on the simulator.
    fs::copy(kit.path("oxccl-gpu-kit/lib/libnccl.so.2"), kit.path("other.so")).unwrap();
    let report = kit.run(&mut kit.command(2, "--nccl other.so timings"));
    assert_has(&report, &["GPUs: 2. Ranks: 2.", "version code is 23203", "exit status 0"]);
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
    let mut command = kit.command(2, "--limit abort=2 abort graphs");
    let report = kit.run(command.env("LD_PRELOAD", plant("ABORT_HANGS", kit.0.path())));
    let verdicts = ["| abort | FAILED: 3 of 3 runs |", "| graphs | ok: 3 of 3 runs |"];
    assert_has(&report, &verdicts);
    assert_has(&report, &["timed out after 1 s", "exit status 1"]);
}

#[test]
fn a_machine_without_a_gpu_fails() {
    let Some(kit) = Kit::unpack() else { return };
    assert_has(&kit.run(&mut kit.command(0, "matrix")), &["no usable GPU", "exit status 1"]);
}
