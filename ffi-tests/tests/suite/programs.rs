//! C and C++ programs, built as a user would against an installed prefix.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use oxccl_ffi_tests::*;
use tempfile::TempDir;

const DEADLINE: Duration = Duration::from_secs(180);

fn make(arguments: &[&str]) -> String {
    let mut make = Command::new("make");
    // Building again could replace the library under the other tests.
    make.current_dir(repository()).env_remove("MAKEFLAGS").arg("--assume-old=build");
    run_to_success(make.args(arguments), DEADLINE)
}

#[test]
fn a_prefix_may_have_spaces_or_a_tilde() {
    let commands =
        make(&["--dry-run", "install", "HOME=/home/a b", "TOOLS=/x", "PREFIX=~/my prefix"]);
    assert!(commands.contains("'/home/a b/my prefix/lib/libnccl.so.2'"), "{commands}");
}

fn install() -> TempDir {
    let prefix = TempDir::new().unwrap();
    make(&["install", &format!("PREFIX={}", prefix.path().display())]);
    prefix
}

/// `flags` are the compiler and its arguments.
fn compile(prefix: &Path, source: &str, flags: &[&str]) -> PathBuf {
    let program = prefix.join("program");
    let mut command = Command::new(flags[0]);
    command.args(["-Wall", "-Wextra", "-Werror", "-I"]).arg(prefix.join("include"));
    command.args(if flags[0] == "c++" { ["-x", "c++"] } else { ["-x", "c"] });
    command.arg(repository().join(source)).args(&flags[1..]).arg("-o").arg(&program);
    let libraries = prefix.join("lib").display().to_string();
    command.args([format!("-L{libraries}"), format!("-Wl,-rpath,{libraries}")]).arg("-lnccl");
    run_to_success(&mut command, DEADLINE);
    program
}

#[test]
fn the_headers_serve_c_and_cpp_with_and_without_cuda() {
    let prefix = install();
    let mut variants = vec!["-DOXCCL_NO_CUDA_HEADERS".to_owned()];
    match cuda_toolkit() {
        Some(toolkit) => variants.push(format!("-isystem{}/include", toolkit.display())),
        None => skip("the half with CUDA's headers, as there is no nvcc"),
    }
    for variant in &variants {
        for [compiler, standard] in [["cc", "-std=c99"], ["c++", "-std=c++17"]] {
            let flags = [compiler, standard, "-pedantic", variant];
            let program = compile(prefix.path(), "ffi-tests/c/client.c", &flags);
            let output = run_to_success(&mut Executor::Host.command(&[], &program), DEADLINE);
            assert!(output.starts_with("4 6 by builtin:"), "{output}");
        }
    }
}

#[test]
fn the_prefix_describes_itself() {
    let prefix = install();
    let path = |relative| prefix.path().join(relative);
    let version = run_to_success(Command::new(path("bin/oxccl")).arg("--version"), DEADLINE);
    assert!(version.contains(env!("CARGO_PKG_VERSION")), "{version}");
    assert!(path("lib/cmake/NCCL/NCCLConfig.cmake").is_file());

    if Command::new("pkg-config").arg("--version").output().is_err() {
        return skip("there is no pkg-config");
    }
    let mut query = Command::new("pkg-config");
    query.env("PKG_CONFIG_PATH", path("lib/pkgconfig")).args([
        "--cflags",
        "--libs",
        "nccl >= 2.32",
    ]);
    let expected = format!("-I{} -L{} -lnccl", path("include").display(), path("lib").display());
    assert_eq!(run_to_success(&mut query, DEADLINE).trim(), expected);
}

#[test]
fn the_example_runs_on_gpusim() {
    let Some(toolkit) = Executor::Cuda.is_available().then(cuda_toolkit).flatten() else { return };
    let prefix = install();
    // The wheels have no unversioned name for the runtime.
    let libraries =
        ["lib64", "lib"].iter().flat_map(|folder| toolkit.join(folder).read_dir()).flatten();
    let is_runtime = |path: &PathBuf| path.to_string_lossy().contains("/libcudart.so.");
    let runtime = libraries.map(|entry| entry.unwrap().path()).find(is_runtime).unwrap();
    symlink(&runtime, prefix.path().join("lib/libcudart.so")).unwrap();

    let include = format!("-isystem{}/include", toolkit.display());
    let search = format!("-Wl,-rpath,{}", runtime.parent().unwrap().display());
    let program =
        compile(prefix.path(), "examples/allreduce.c", &["cc", &include, &search, "-lcudart"]);
    let mut command = Executor::Cuda.command(&["--gpus".into(), "3".into()], &program);
    // The library must find the GPUs by itself.
    let output = run_to_success(command.env_remove("OXCCL_DEVICE"), DEADLINE);
    assert!(output.contains("all sums are right"), "{output}");
}

#[test]
fn the_bench_command_runs_a_plan_on_gpusim() {
    if !Executor::Cuda.is_available() {
        return;
    }
    let mut command = Executor::Cuda.command(&["--gpus".into(), "2".into()], &built("oxccl"));
    command.args("bench reduce -n 4 -b 10K -e 10K -d bfloat16 --plan".split(' '));
    let output = run_to_success(
        command.arg(repository().join("examples/plans/reduce_tree_4.xml")),
        DEADLINE,
    );
    for expected in ["on GPU memory", "reduce_tree_4.xml", "# Wrong elements: 0"] {
        assert!(output.contains(expected), "{output}");
    }
}

#[test]
fn the_demo_prints_a_checked_table_for_the_host_and_for_gpusim() {
    if Executor::Cuda.is_available() {
        let output = make(&["demo"]);
        assert_eq!(output.matches("# Wrong elements: 0").count(), 2, "{output}");
        assert!(output.contains("ranks, on GPU memory"), "{output}");
    }
}
