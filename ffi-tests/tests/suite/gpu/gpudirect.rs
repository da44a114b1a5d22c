//! GPUDirect, and a net that fails, against the mock NIC in `c/gpu_net.c`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::faults::assert_halted;
use super::network::{across, assert_logged, random_work};
use super::*;
use crate::transfers::Message;

const INTO: &str = "moved messages into GPU memory";
const OUT_OF: &str = "moved messages out of GPU memory";

pub static PLUGIN: LazyLock<PathBuf> = LazyLock::new(|| {
    let plugin = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libgpu_net.so");
    if !Job::is_inside() {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&plugin);
        run_to_success(
            cc.arg(repository().join("ffi-tests/c/gpu_net.c")),
            Duration::from_secs(120),
        );
    }
    plugin
});

fn with_nic(behaviour: &str) -> Job {
    let job = across(&[1, 1]).env("NCCL_NET_PLUGIN", &*PLUGIN).env("GPU_NET", behaviour);
    // The mock is on no bus, and so as far from the GPU as can be.
    job.env("NCCL_NET_GDR_LEVEL", "SYS").env("NCCL_PROTO", "Simple").env("NCCL_DEBUG", "INFO")
}

#[test]
fn the_nic_reads_and_writes_gpu_memory() {
    if !is_simulated() {
        return;
    }
    let outcome = with_nic("dmabuf peermem late").simulator(&["--weak-memory"]).run(random_work);
    assert_logged(outcome, &["through dma-buf, with a flush", INTO, OUT_OF], &[]);
    let outcome =
        with_nic("peermem late").env("NCCL_PROTO", "LL128").run(|rank| floats(30_001).run(rank));
    assert_logged(outcome, &["through peer memory, with a flush", INTO, OUT_OF], &[]);
}

/// The mock demands the rank's context in every call, here of the thread that carries puts.
#[test]
fn puts_cross_the_nic_from_host_memory() {
    if is_simulated() {
        with_nic("dmabuf peermem").run(crate::one_sided::put_to_all);
    }
}

#[test]
fn settings_and_protocols_limit_it() {
    if !is_simulated() {
        return;
    }
    let run =
        |name, value| with_nic("dmabuf late").env(name, value).run(|rank| floats(5000).run(rank));
    assert_logged(run("NCCL_NET_GDR_READ", "0"), &[INTO], &[OUT_OF]);
    assert_logged(run("NCCL_NET_GDR_LEVEL", ""), &["further from the GPU"], &[INTO, OUT_OF]);
    assert_logged(run("NCCL_DMABUF_ENABLE", "0"), &["takes no GPU memory"], &[INTO, OUT_OF]);
    assert_logged(run("NCCL_PROTO", "LL"), &["by GPUDirect"], &[INTO, OUT_OF]);
}

/// Without the flush, this NIC's messages would never land.
#[test]
fn a_flush_can_be_forced() {
    if is_simulated() {
        let job = with_nic("dmabuf late discreet").env("NCCL_NET_FORCE_FLUSH", "1");
        assert_logged(job.run(|rank| floats(5000).run(rank)), &["with a flush", INTO], &[]);
    }
}

#[test]
fn a_nic_on_the_processor_is_near_enough_over_c2c() {
    if !is_simulated() {
        return;
    }
    let job = with_nic("dmabuf near").file("0000:99:00.0", "").env("NCCL_NET_GDR_LEVEL", "");
    let grace = job.clone().simulator(&["--c2c"]);
    for (job, is_direct) in [
        (job, false),
        (grace.clone(), true),
        (grace.clone().env("NCCL_NET_GDR_C2C", "0"), false),
        (grace.clone().env("NCCL_NET_GDR_LEVEL", "PXB"), false),
        (grace.env("NCCL_NET_GDR_LEVEL", "P2C"), true),
    ] {
        let (direct, staged) =
            (&["without a flush", INTO, OUT_OF][..], &["further from the GPU"][..]);
        let (present, absent) = if is_direct { (direct, staged) } else { (staged, direct) };
        assert_logged(job.run(|rank| floats(5000).run(rank)), present, absent);
    }
}

/// Rank 0 has more messages under way in each direction than a pool has slots, and its peers come one
/// at a time, starting with those whose turn is last.
#[test]
fn sends_and_receives_go_on_while_late_peers_hold_the_whole_pool() {
    const RANKS: usize = 36;
    if !is_simulated() {
        return;
    }
    let job = with_nic("dmabuf late").hosts(&[2]).env("NCCL_DEBUG", "TRACE");
    let job = job.env("NCCL_P2P_DISABLE", "1").env("NCCL_SHM_DISABLE", "1");
    let outcome = job.launch(|worker| {
        if worker.index > 0 {
            return;
        }
        let ranks = init_all(RANKS);
        for sends in [true, false] {
            let message = |rank: usize, peer: usize| {
                let (from, to) = if sends { (0, peer) } else { (peer, 0) };
                Message::new(&ranks[rank], from, to, 30_000, 0)
            };
            let own: Vec<_> = (1..RANKS).map(|peer| message(0, peer)).collect();
            group(|| own.iter().for_each(Message::issue));
            for step in 1..RANKS {
                let peer = if sends { RANKS - step } else { step };
                let theirs = message(peer, peer);
                theirs.issue();
                theirs.check();
            }
            own.iter().for_each(Message::check);
        }
        ranks.into_iter().for_each(Rank::destroy);
    });
    assert_logged(outcome, &["spills a message", INTO, OUT_OF], &[]);
}

#[test]
fn a_link_that_cannot_use_gpu_memory_is_staged() {
    if !is_simulated() {
        return;
    }
    let run = |behaviour| with_nic(behaviour).run(|rank| floats(5000).run(rank));
    assert_logged(run("dmabuf peermem refuses"), &["falls back to staging"], &[INTO, OUT_OF]);
    assert_logged(
        run("dmabuf unplugged"),
        &["by GPUDirect", "falls back to Socket"],
        &[INTO, OUT_OF],
    );
}

/// Collectives, sends and puts each have links of their own, which the mock checks as they close.
#[test]
fn an_ended_rank_leaves_no_thread_and_no_link() {
    if !is_simulated() {
        return;
    }
    with_nic("dmabuf").launch(|worker| {
        for aborts in [false, true] {
            let rank = Rank::join(worker);
            floats(5000).run(&rank);
            let message = Message::new(&rank, 0, 1, 30_000, 0);
            message.issue();
            message.check();
            crate::one_sided::put_to_all(&rank);
            let wires = || fs::read_to_string("/proc/self/maps").unwrap().matches("/wire-").count();
            assert!(wires() >= 5 && network_threads() == 3);
            worker.barrier();
            if aborts {
                ok!(ncclCommAbort(rank.comm))
            } else {
                rank.destroy()
            }
            assert_eq!(wires(), 0);
            // A thread that has been joined may be listed for a moment longer.
            while network_threads() > 0 {
                thread::sleep(Duration::from_millis(5));
            }
        }
    });
}

fn network_threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.flat_map(|task| fs::read_to_string(task.path().join("comm")));
    names
        .filter(|name| ["oxccl-connect", "oxccl-proxy", "oxccl-rma"].contains(&name.trim()))
        .count()
}

/// Unlike TCP, this net holds nothing for a receiver that has yet to make its call.
#[test]
fn destroy_and_exit_wait_for_messages_to_leave() {
    [true, false].into_iter().for_each(send_and_leave);
}

fn send_and_leave(destroys: bool) {
    with_nic("").launch(|worker| {
        let rank = Rank::join(worker);
        let message = Message::new(&rank, 0, 1, 2000, 0);
        if rank.index == 0 {
            message.issue();
            rank.device.synchronize();
        }
        worker.barrier();
        if rank.index == 1 {
            thread::sleep(Duration::from_millis(400));
            message.issue();
        }
        message.check();
        if destroys {
            rank.destroy();
        }
    });
}

/// On host memory a send returns only once the net has its message, for which this net needs a receive.
#[test]
fn ranks_on_host_memory_may_both_send_before_they_receive() {
    let job = Job::new(Executor::Host, 2).hosts(&[1, 1]).env("NCCL_BUFFSIZE", "8192");
    job.env("NCCL_NET_PLUGIN", &*PLUGIN).env("GPU_NET", "host").env("NCCL_NET", "GpuNet").run(
        |rank| {
            let (own, other) = (rank.index, 1 - rank.index);
            for bytes in [100, 4000, 100] {
                let messages = [(own, other), (other, own)]
                    .map(|(from, to)| Message::new(rank, from, to, bytes, 0));
                messages.iter().for_each(Message::issue);
                messages.iter().for_each(Message::check);
            }
        },
    );
}

#[test]
fn a_message_that_is_never_taken_times_out() {
    with_nic("").env("OXCCL_TIMEOUT", "4").launch(|worker| {
        let rank = Rank::join(worker);
        if rank.index == 0 {
            let message = Message::new(&rank, 0, 1, 2000, 0);
            message.issue();
            let code = call!(ncclCommFinalize(rank.comm));
            assert_failure(code, TIMEOUT, &["to rank 1 over GpuNet", "OXCCL_TIMEOUT"]);
        }
        worker.barrier();
        ok!(ncclCommAbort(rank.comm));
    });
}

#[test]
fn a_link_that_breaks_ends_the_kernels_at_both_ends() {
    with_nic("breaks aborted").launch(|worker| {
        let rank = Rank::join(worker);
        // The second is more than its links hold, so that the sender's kernel waits too.
        let [first, second] = [100, 1 << 20].map(|bytes| Message::new(&rank, 0, 1, bytes, 0));
        first.issue();
        first.check();
        worker.barrier();
        fs::write("broken", "").unwrap();
        // The receiver's call comes first, so that it is not refused.
        for turn in [1, 0] {
            if rank.index == turn {
                second.issue();
            }
            worker.barrier();
        }
        assert_halted(
            &rank,
            SYSTEM_ERROR,
            &["the link from rank 0 to rank 1 over GpuNet (gpu_net0)"],
        );
        worker.barrier();
        ok!(ncclCommAbort(rank.comm));
    });
}
