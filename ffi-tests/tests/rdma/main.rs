//! Tests of the InfiniBand plugin. Those marked `ignore` need RDMA devices, and one test runs them
//! all in one boot of the Soft-RoCE guest. To run a few, after `make build`:
//!
//! ```sh
//! CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=$PWD/ffi-tests/softroce/run \
//!   cargo test --workspace --release --test rdma -- --ignored --test-threads=1 --nocapture collectives
//! ```
//!
//! The first run unpacks Debian's kernel, QEMU and the verbs libraries into `~/.cache/oxccl`, and needs
//! no root. Off x86-64 Debian the test is skipped.
//!
//! Only unit tests cover InfiniBand's addressing and the merging of a card's ports. The flush is tested
//! on host memory, and dma-buf only as far as Soft-RoCE refuses it. Fatal events, service levels and
//! partitions are not tested.

mod client;
mod collectives;
mod failures;
mod limits;
mod links;
mod machine;
mod options;
mod setup;

use std::process::Command;
use std::time::Duration;

use oxccl_ffi_tests::*;
use oxccl_net_abi::INTERNAL_ERROR;

#[test]
fn rdma_works_in_the_soft_roce_guest() {
    let Some(mut guest) = softroce::guest() else { return };
    // One at a time, since they break and count the same link.
    guest.arg(std::env::current_exe().unwrap()).args(["--ignored", "--test-threads=1"]);
    let output = run_to_success(guest.env("SOFTROCE_TIMEOUT", "900"), Duration::from_secs(960));
    assert!(output.contains("test result: ok.") && !output.contains(" 0 passed"), "{output}");
    for line in output.lines().filter_map(|line| line.split_once("skipped ")) {
        skip(line.1);
    }
}

#[test]
fn the_plugin_exports_only_its_tables_and_does_not_link_to_verbs() {
    let inspect = |tool, arguments: &[&str]| {
        let mut command = Command::new(tool);
        run_to_success(command.args(arguments).arg(built(client::FILE)), Duration::from_secs(60))
    };
    let exports = inspect("nm", &["--dynamic", "--defined-only", "-j"]);
    assert_eq!(exports, "ncclNetPlugin_v10\nncclNetPlugin_v8\n");
    let needs = inspect("readelf", &["--dynamic"]);
    assert!(needs.contains("libc.so.6") && !needs.contains("verbs"), "{needs}");
}

#[test]
fn without_rdma_the_plugin_says_what_is_missing() {
    if std::fs::read_dir("/sys/class/infiniband").is_ok_and(|devices| devices.count() > 0) {
        return skip("this machine has RDMA devices");
    }
    Job::new(Executor::Host, 1).threads(true).launch(|_| {
        let refusal = client::init().unwrap_err();
        let missing =
            if refusal.sentence.contains("load") { "libibverbs.so.1" } else { "no InfiniBand" };
        refusal.assert(INTERNAL_ERROR, &[missing]);
    });
}
