//! `oxccl info`.

use std::fs;

use super::*;

fn info(simulator: &str, variables: &[(&str, &str)]) -> String {
    let ring =
        fs::read_to_string(repository().join("examples/plans/allreduce_ring_4.xml")).unwrap();
    let small = ring.replace(r#"maxBytes="0""#, r#"maxBytes="1024" machine="ndv4""#);
    let folder = TempDir::new().unwrap();
    for (name, plan) in
        [("ring.xml", &*ring), ("small\n.xml", &small), ("bad.xml", "<algo ngpus='8'/>")]
    {
        fs::write(folder.path().join(name), plan).unwrap();
    }
    let mut command = on_simulator(simulator, built("oxccl"));
    command.arg("info").current_dir(&folder).envs(variables.iter().copied());
    run_to_success(&mut command, DEADLINE)
}

#[test]
fn it_shows_the_gpus_and_how_each_reaches_the_others() {
    if !Executor::Cuda.is_available() {
        return;
    }
    let output = info("--gpus 3 --sms 20 --compute-capability 8.6", &[]);
    let gpu = "  GPU 2: gpusim, sm_86, 20 multiprocessors, at 0000:";
    assert_has(&output, &[gpu, "on GPU memory", "GPU 1 to 0, 2: NVLink", "exit status 0"]);
    assert_has(&info("--gpus 2 --links pcie", &[]), &["GPU 0 to 1: PCIe"]);
    assert_has(&info("--gpus 2", &[("NCCL_P2P_DISABLE", "1")]), &["GPU 0 to 1: host memory"]);
    assert_has(&info("--gpus 8 --name H100", &[]), &["on GPU memory, ndv5 machine"]);
    assert_has(&info("--gpus 2", &[("OXCCL_DEVICE", "host")]), &["on host memory"]);
}

#[test]
fn it_shows_the_plans_and_tells_settings_from_misspellings() {
    let variables = [("MSCCL_ALGO_DIR", "."), ("NCCL_DEBUG", "NONE"), ("NCCL_PORTO", "LL")];
    assert_has(
        &info("--gpus 0", &variables),
        &[
            "on host memory, generic machine",
            "interface lo: 127.0.0.1",
            "net Socket: lo, ",
            "  ring.xml: allreduce on 4 ranks, Simple, any size, any machine\n",
            "  small\\n.xml: allreduce on 4 ranks, Simple, 0 to 1024 bytes, ndv4 machine\n",
            "  skipped ./bad.xml: invalid",
            "Settings\n  MSCCL_ALGO_DIR=.\n  NCCL_DEBUG=NONE\n  NCCL_SOCKET_IFNAME=lo\nIgnored",
            "reads them\n  NCCL_PORTO=LL\n",
            "exit status 0",
        ],
    );
}

#[test]
fn what_would_fail_init_fails_it_too() {
    for (variables, cause) in [
        (&[("NCCL_PROTO", "fast")][..], "error: bad setting NCCL_PROTO"),
        (&[("OXCCL_DEVICE", "cuda")], "error: OXCCL_DEVICE is cuda, but"),
        (&[("MSCCL_XML_FILES", "bad.xml"), ("OXCCL_STRICT_PLANS", "1")], "error: bad.xml: invalid"),
    ] {
        assert_has(&info("--gpus 0", variables), &["  host: ", cause, "exit status 1"]);
    }
}
