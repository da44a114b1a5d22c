//! A stock CUDA wheel of PyTorch, with the library preloaded.
//!
//! PyTorch's own kernels come without PTX, so gpusim cannot run them, and no model is trained here.

use std::fs;
use std::net::TcpListener;

use super::*;

/// The folder with the wheels. If there is none, says that the test is skipped.
fn torch() -> Option<PathBuf> {
    tool("OXCCL_TEST_TORCH")
}

fn use_torch(command: &mut Command, torch: &Path) {
    // Only the modules in use get compiled, and keeping them halves the time of later runs.
    command.env("PYTHONPATH", torch).env_remove("PYTHONDONTWRITEBYTECODE");
    command.env("OMP_NUM_THREADS", "1");
}

fn torchrun(torch: &Path, ranks: usize, script: &str) -> Command {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // torchrun's ranks leave its process group. Only gpusim ends them, so it must outlast a hang.
    let mut command = on_gpusim(ranks, "timeout");
    command.args(["--signal=KILL", &(DEADLINE.as_secs() - 30).to_string()]);
    command.arg(built("oxccl")).args(["run", "--"]).arg(python());
    command.args(["-m", "torch.distributed.run", "--nnodes=1", "--master-addr=127.0.0.1"]);
    command.args([format!("--nproc-per-node={ranks}"), format!("--master-port={port}")]);
    command.arg(repository().join("ffi-tests/python").join(script));
    use_torch(&mut command, torch);
    command
}

/// `algorithm` names the plan of `plans.py` that must serve the all-reduce.
fn smoke_test(ranks: usize, algorithm: &str, flags: &[&str], switches: &[&str]) {
    let Some(torch) = torch().filter(|_| Executor::Cuda.is_available()) else { return };
    let folder = TempDir::new().unwrap();
    let mut generate = Command::new(python());
    generate.arg(repository().join("nccl-tests-compat/plans.py"));
    let protocol = if algorithm == "ring" { "Simple" } else { "LL" };
    // A ring of two ranks is all-pairs too.
    let form =
        if algorithm == "ring" && ranks > 2 { "Simple, steps" } else { "LL, two-shot kernel" };
    let plan = run_to_success(generate.args([algorithm, &ranks.to_string(), protocol]), DEADLINE);
    fs::write(folder.path().join("plan.xml"), plan).unwrap();

    let mut command = torchrun(&torch, ranks, "torch_nccl_smoke.py");
    command.args(flags);
    command.current_dir(&folder).env("MSCCL_XML_FILES", "plan.xml");
    command.envs([("NCCL_DEBUG", "TRACE"), ("NCCL_DEBUG_FILE", "log")]);
    command.envs(switches.iter().map(|name| (name, "1")));
    let output = run_to_success(&mut command, DEADLINE);

    assert_has(&output, &["exit status 0"]);
    let log = fs::read_to_string(folder.path().join("log")).unwrap();
    for rank in 0..ranks {
        assert_has(&output, &[&format!("rank {rank}: ok")]);
        // The script's 1,021 floats.
        assert_has(&log, &[&format!("rank {rank}: allreduce of 4084 bytes runs plan.xml, {form}")]);
    }
}

#[test]
fn two_ranks() {
    smoke_test(2, "ring", &[], &[]);
}

#[test]
fn two_eager_ranks() {
    smoke_test(2, "allpairs", &["--eager"], &[]);
}

#[test]
fn four_ranks() {
    smoke_test(4, "allpairs", &[], &[]);
}

#[test]
fn four_eager_ranks() {
    smoke_test(4, "ring", &["--eager"], &[]);
}

/// These make the classic backend poll, use `ncclCommInitRankScalable`, and register its memory.
#[test]
fn two_ranks_with_the_optional_calls() {
    let switches = [
        "TORCH_NCCL_USE_COMM_NONBLOCKING",
        "TORCH_NCCL_RANKS_PER_ROOT",
        "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    ];
    smoke_test(2, "ring", &["--eager"], &switches);
}

#[test]
fn symmetric_memory_reads_and_writes_its_peers() {
    let torch = tool("OXCCL_TEST_NEWER_TORCH").filter(|_| Executor::Cuda.is_available());
    let Some(torch) = torch else { return };
    let mut command = torchrun(&torch, 2, "torch_symmetric_memory.py");
    command.env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True");
    let output = run_to_success(command.env("NCCL_DEBUG", "WARN"), DEADLINE);
    assert_has(&output, &["rank 0: ok", "rank 1: ok", "exit status 0"]);
    assert!(!output.contains("oxccl WARN"), "{output}");
}

/// gpusim cannot run PyTorch's kernels, so this shows only that the script itself is sound.
#[test]
fn the_kits_training_script_passes_on_gloo() {
    let Some(torch) = torch() else { return };
    let mut command = Command::new(python());
    command.arg(repository().join("nccl-tests-compat/kit/train_ddp.py")).args([
        "2",
        "--backend",
        "gloo",
    ]);
    use_torch(command.env("GLOO_SOCKET_IFNAME", "lo"), &torch);
    assert_has(&run_to_success(&mut command, DEADLINE), &["the weights match one process's"]);
}
