//! The C clients under Valgrind, which checks the library's accesses and leaks along with theirs.
//!
//! Valgrind calls any live Rust hash table "possibly lost", so such blocks do not count.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use oxccl_ffi_tests::*;

use crate::programs::{compile, compile_example, install};

const DEADLINE: Duration = Duration::from_secs(300);
/// Threads take turns, so one that spins must not keep the others from theirs.
const OPTIONS: &str = "--leak-check=full --show-leak-kinds=definite,indirect \
                       --errors-for-leak-kinds=definite,indirect --fair-sched=yes \
                       --read-inline-info=no";
pub const HOST_FLAGS: &[&str] = &["cc", "-g", "-DOXCCL_NO_CUDA_HEADERS"];

pub fn has_valgrind() -> bool {
    let is_installed = Command::new("valgrind").arg("--version").output().is_ok();
    if !is_installed {
        skip("Valgrind is not installed");
    }
    is_installed
}

fn valgrind(executor: Executor, program: &Path) -> Command {
    let mut command = executor.command(&["--gpus".into(), "2".into()], Path::new("valgrind"));
    command.args(OPTIONS.split_whitespace()).arg(program);
    command
}

/// All that the program and Valgrind printed, and how many of its processes were clean.
fn run(command: &mut Command) -> (String, usize) {
    let output = run_to_success(command, DEADLINE);
    let clean = output.matches("ERROR SUMMARY: 0 errors").count();
    (output, clean)
}

#[test]
fn four_processes_are_clean_over_shared_memory_and_tcp() {
    if !has_valgrind() {
        return;
    }
    let prefix = install();
    let mut tour =
        valgrind(Executor::Host, &compile(prefix.path(), "ffi-tests/c/tour.c", HOST_FLAGS));
    let plan = repository().join("examples/plans/alltoall_pairs_4.xml");
    let (output, clean) = run(tour.env("MSCCL_XML_FILES", plan).env("NCCL_DEBUG", "INFO"));
    assert_eq!(clean, 4, "{output}");
    for expected in ["the tour is over", "1 plans", "reaches other hosts through"] {
        assert!(output.contains(expected), "{output}");
    }
}

#[test]
fn two_ranks_of_one_thread_are_clean() {
    if has_valgrind() {
        let prefix = install();
        let client = compile(prefix.path(), "ffi-tests/c/client.c", HOST_FLAGS);
        let (output, clean) = run(&mut valgrind(Executor::Host, &client));
        assert!(clean == 1 && output.contains("4 6 by"), "{output}");
    }
}

#[test]
fn the_example_is_clean_on_gpusim() {
    if has_valgrind() && Executor::Cuda.is_available() {
        let prefix = install();
        let (output, clean) = run(&mut valgrind(Executor::Cuda, &compile_example(prefix.path())));
        assert!(clean == 1 && output.contains("all sums are right"), "{output}");
    }
}

#[test]
fn an_overrun_inside_the_library_and_a_leak_are_found() {
    if has_valgrind() {
        let prefix = install();
        let tour = compile(prefix.path(), "ffi-tests/c/tour.c", HOST_FLAGS);
        let (output, clean) = run(valgrind(Executor::Host, &tour).arg("err"));
        assert_eq!(clean, 0, "{output}");
        for expected in ["Invalid write", "ncclAllGather", "definitely lost: 252 bytes"] {
            assert!(output.contains(expected), "{output}");
        }
    }
}
