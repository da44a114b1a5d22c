//! Every kind of link, under every protocol.

use super::*;
use crate::properties::seeded;
use crate::transfers::Message;

/// Runs random calls and a ring of messages, and looks in the log for how the ranks were linked.
fn exercise(job: Job, expected: &[&str]) {
    if !is_simulated() {
        return;
    }
    for protocol in PROTOCOLS {
        let job = job.clone().env("NCCL_PROTO", protocol).env("NCCL_BUFFSIZE", "8192");
        let outcome = job.env("NCCL_DEBUG", "INFO").run(|rank| {
            let mut rng = seeded(20);
            for _ in 0..8 {
                Case::random(&mut rng, rank.ranks, 128 << 10).run(rank);
            }
            floats(50_001).run(rank);
            let ring = |from| Message::new(rank, from, (from + 1) % rank.ranks, 200_000, 0);
            let messages: Vec<_> = (0..rank.ranks).map(ring).collect();
            group(|| messages.iter().for_each(Message::issue));
            messages.iter().for_each(Message::check);
        });
        let Some(Outcome { output, .. }) = outcome else { continue };
        for ending in expected {
            assert!(output.lines().any(|line| line.ends_with(ending)), "{ending:?}:\n{output}");
        }
    }
}

const HOST_MEMORY: &str = "host memory (LL128 runs with Simple's counters)";

#[test]
fn nvlink_between_processes_by_cumem() {
    exercise(on_gpus(3), &["[1, 2] through peer memory over NVLink, mapped by cuMem"]);
}

#[test]
fn nvlink_between_processes_by_legacy_ipc() {
    exercise(on_gpus(3).env("NCCL_CUMEM_ENABLE", "0"), &["NVLink, mapped by legacy IPC"]);
}

#[test]
fn nvlink_between_threads() {
    exercise(on_gpus(3).threads(true), &["[1, 2] through peer memory over NVLink"]);
}

#[test]
fn pcie_never_trusts_a_line_to_arrive_whole() {
    let job = on_gpus(3).simulator(&["--links", "pcie"]).env("NCCL_P2P_LEVEL", "SYS");
    exercise(job, &["PCIe (LL128 runs with Simple's counters), mapped by cuMem"]);
}

#[test]
fn host_memory_on_request() {
    exercise(on_gpus(3).threads(true).env("NCCL_P2P_DISABLE", "1"), &[HOST_MEMORY]);
}

#[test]
fn one_gpu_shared_by_threads() {
    exercise(on_gpus(3).gpus(1).threads(true), &["[1, 2] through memory of the same GPU"]);
}

#[test]
fn pairs_share_gpus_that_have_no_peer_access() {
    let job = on_gpus(4).gpus(2).simulator(&["--links", "none"]);
    let across = format!("[1, 3] through {HOST_MEMORY}");
    exercise(job, &["[2] through memory of the same GPU, mapped by cuMem", &across]);
}

#[test]
fn gpus_hidden_from_each_other_still_use_peer_memory() {
    let job = on_gpus(2).hide_other_gpus();
    exercise(job.clone(), &["[1] through peer memory over NVLink, mapped by cuMem"]);
    exercise(job.simulator(&["--links", "none"]), &[HOST_MEMORY]);
}

#[test]
fn pairs_that_cannot_map_each_other_fall_back_to_host_memory() {
    if !is_simulated() {
        return;
    }
    let job = on_gpus(3).gpus(2).simulator(&["--links", "refused"]).env("NCCL_DEBUG", "INFO");
    let job = job.env("NCCL_P2P_LEVEL", "SYS");
    let legacy = job.clone().env("NCCL_CUMEM_ENABLE", "0");
    for job in [job.clone().hide_other_gpus(), legacy, job.threads(true)] {
        let Some(Outcome { output, .. }) = job.run(|rank| floats(50_001).run(rank)) else {
            continue;
        };
        for expected in [
            "rank 1 falls back to slower host memory for [0, 2]: cannot",
            "rank 0 on GPU 0 reaches [1] through host memory",
            "rank 0 on GPU 0 reaches [2] through memory of the same GPU",
        ] {
            assert!(output.contains(expected), "{expected:?}:\n{output}");
        }
    }
}

#[test]
fn pairs_whose_stores_never_land_fall_back_to_host_memory() {
    if !is_simulated() {
        return;
    }
    for as_threads in [false, true] {
        let job = on_gpus(2).threads(as_threads).simulator(&["--links", "lossy"]);
        let job = job.env("NCCL_P2P_LEVEL", "SYS");
        let Some(Outcome { output, .. }) = job.run(|rank| floats(50_001).run(rank)) else {
            continue;
        };
        let warning = "WARN rank 0 falls back to slower host memory for [1]: what rank 1's GPU \
                       stores never reaches rank 0; check the IOMMU and PCIe ACS";
        assert!(output.contains(warning), "{output}");
    }
}

/// A link's 16th LL message has the flag 0, as has memory that no message has reached yet.
#[test]
fn ll_flags_wrap_without_passing_off_stale_lines() {
    on_gpus(2).env("NCCL_PROTO", "LL").launch(|worker| {
        let rank = Rank::join(worker);
        for message in 1..=20 {
            // Each is longer than all before it, and rank 0 is polling before it is sent.
            let call = floats(16 * message).prepare(&rank);
            if worker.index == 1 {
                worker.barrier();
                thread::sleep(Duration::from_millis(20));
            }
            call.issue();
            if worker.index == 0 {
                worker.barrier();
            }
            call.check();
        }
        rank.destroy();
    });
}

#[test]
fn eight_h100s_are_recognised_and_take_under_128_mib_each() {
    if !is_simulated() {
        return;
    }
    let job = on_gpus(8).simulator(&["--name", "NVIDIA H100 80GB HBM3"]).env("NCCL_DEBUG", "INFO");
    let Some(Outcome { output, .. }) = job.run(|rank| floats(100).run(rank)) else { return };
    assert_eq!(output.matches("ndv5 machine").count(), 8, "{output}");
    let taken = output.lines().filter_map(|line| line.split_once(" KiB of GPU memory"));
    let kib: Vec<usize> =
        taken.map(|(text, _)| text.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert!(kib.len() == 8 && kib.iter().all(|&kib| kib <= 126 << 10), "{output}");
}

#[test]
fn init_refuses_a_missing_gpu_and_ranks_of_both_kinds() {
    on_gpus(1).launch(|_| {
        let (mut comms, ordinals) = ([std::ptr::null_mut(); 2], [0, 99]);
        let code = call!(ncclCommInitAll(comms.as_mut_ptr(), 2, ordinals.as_ptr()));
        assert_failure(code, INVALID_ARGUMENT, &["GPU 99"]);
    });
    on_gpus(2).launch(|worker| {
        if worker.index == 1 {
            // SAFETY: no other thread of this process reads the environment now.
            unsafe { std::env::set_var("OXCCL_DEVICE", "host") };
        }
        let (id, mut comm) = (worker.unique_id(), std::ptr::null_mut());
        let code = call!(ncclCommInitRank(&mut comm, 2, id, worker.index as i32));
        assert_failure(code, INVALID_USAGE, &["OXCCL_DEVICE", "cuda on rank 0", "host on rank 1"]);
    });
}
