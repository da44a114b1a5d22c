//! C and C++ programs, built as a user would against an installed prefix.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use oxccl_ffi_tests::*;
use tempfile::TempDir;

const DEADLINE: Duration = Duration::from_secs(180);

pub fn make(arguments: &[&str]) -> String {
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

pub fn install() -> TempDir {
    let prefix = TempDir::new().unwrap();
    make(&["install", &format!("PREFIX={}", prefix.path().display())]);
    assert!(prefix.path().join("lib/liboxccl_net_ib.so").is_file());
    prefix
}

/// Prefixes with our header, and with NVIDIA's in its place.
fn install_with_either_header() -> Vec<TempDir> {
    let with_nvidias = tool("OXCCL_TEST_NVIDIA_HEADERS").map(|headers| {
        let prefix = install();
        fs::copy(headers.join("nccl.h"), prefix.path().join("include/nccl.h")).unwrap();
        prefix
    });
    [install()].into_iter().chain(with_nvidias).collect()
}

fn cuda_headers() -> Option<String> {
    let headers = cuda_toolkit().map(|toolkit| format!("{}/include", toolkit.display()));
    if headers.is_none() {
        skip("there is no nvcc, and so no CUDA headers");
    }
    headers
}

fn pkg_config(prefix: &Path, package: &str) -> String {
    let mut query = Command::new("pkg-config");
    query.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
    run_to_success(query.args(["--cflags", "--libs", package]), DEADLINE)
}

/// `flags` are the compiler and its arguments. pkg-config gives the rest.
pub fn compile(prefix: &Path, source: &str, flags: &[&str]) -> PathBuf {
    let program = prefix.join("program");
    let mut command = Command::new(flags[0]);
    command.args([
        "-Wall",
        "-Wextra",
        "-Werror",
        "-x",
        if flags[0] == "c++" { "c++" } else { "c" },
    ]);
    command.arg(repository().join(source)).args(&flags[1..]).arg("-o").arg(&program);
    command.args(pkg_config(prefix, "nccl").split_whitespace());
    run_to_success(command.arg(format!("-Wl,-rpath,{}/lib", prefix.display())), DEADLINE);
    program
}

fn run_client(program: &Path) {
    let output = run_to_success(&mut Executor::Host.command(&[], program), DEADLINE);
    assert!(output.starts_with("4 6 by builtin:"), "{output}");
}

fn build_and_run_client(prefix: &Path, flag: &str) {
    for [compiler, standard] in [["cc", "-std=c99"], ["c++", "-std=c++17"]] {
        run_client(&compile(
            prefix,
            "ffi-tests/c/client.c",
            &[compiler, standard, "-pedantic", flag],
        ));
    }
}

#[test]
fn our_header_serves_c_and_cpp_without_cuda() {
    build_and_run_client(install().path(), "-DOXCCL_NO_CUDA_HEADERS");
}

#[test]
fn pkg_config_builds_c_and_cpp_with_either_header() {
    let Some(cuda) = cuda_headers() else { return };
    for prefix in install_with_either_header() {
        build_and_run_client(prefix.path(), &format!("-isystem{cuda}"));
    }
}

#[test]
fn cmake_builds_c_and_cpp_with_either_header() {
    let Some((cmake, cuda)) = tool("OXCCL_TEST_CMAKE").zip(cuda_headers()) else { return };
    for prefix in install_with_either_header() {
        let build = TempDir::new().unwrap();
        let run = |arguments: &[&str]| {
            let mut command = Command::new(&cmake);
            command
                .current_dir(&build)
                .env_remove("MAKEFLAGS")
                .env("CMAKE_PREFIX_PATH", prefix.path());
            run_to_success(command.args(arguments), DEADLINE)
        };
        let project = repository().join("ffi-tests/c");
        run(&[project.to_str().unwrap(), &format!("-DCUDA_HEADERS={cuda}")]);
        run(&["--build", "."]);
        for client in ["client-c", "client-c++"] {
            run_client(&build.path().join(client));
        }
    }
}

#[test]
fn the_prefix_describes_itself() {
    let prefix = install();
    let path = |relative| prefix.path().join(relative);
    let version = run_to_success(Command::new(path("bin/oxccl")).arg("--version"), DEADLINE);
    assert!(version.contains(env!("CARGO_PKG_VERSION")), "{version}");
    let expected = format!("-I{} -L{} -lnccl", path("include").display(), path("lib").display());
    assert_eq!(pkg_config(prefix.path(), "nccl >= 2.32").trim(), expected);
}

pub fn compile_example(prefix: &Path) -> PathBuf {
    let toolkit = cuda_toolkit().unwrap();
    // The wheels have no unversioned name for the runtime.
    let libraries =
        ["lib64", "lib"].iter().flat_map(|folder| toolkit.join(folder).read_dir()).flatten();
    let is_runtime = |path: &PathBuf| path.to_string_lossy().contains("/libcudart.so.");
    let runtime = libraries.map(|entry| entry.unwrap().path()).find(is_runtime).unwrap();
    let include = format!("-isystem{}/include", toolkit.display());
    let link = format!("-Wl,-rpath,{},{}", runtime.parent().unwrap().display(), runtime.display());
    compile(prefix, "examples/allreduce.c", &["cc", &include, &link])
}

#[test]
fn the_example_runs_on_gpusim_with_either_header() {
    if !Executor::Cuda.is_available() {
        return;
    }
    for prefix in install_with_either_header() {
        let program = compile_example(prefix.path());
        let mut command = Executor::Cuda.command(&["--gpus".into(), "3".into()], &program);
        // The library must find the GPUs by itself.
        let output = run_to_success(command.env_remove("OXCCL_DEVICE"), DEADLINE);
        assert!(output.contains("all sums are right"), "{output}");
    }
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
