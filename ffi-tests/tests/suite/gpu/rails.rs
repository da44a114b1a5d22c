//! Hosts with two NICs of a vendor's plugin, on rails that do not meet.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::counts::report::{Line, Report};
use super::gpudirect::PLUGIN;
use super::*;
use crate::transfers::Message;

const BYTES: usize = 128 << 10;

/// Two hosts of so many ranks, and the Mbit/s of each rail.
fn on_rails(executor: Executor, ranks: usize, speeds: [u32; 2], behaviour: &str) -> Job {
    let port = |rail: usize| {
        format!(r#"{{"name": "gpu_net{rail}", "network": {rail}, "megabits": {}}}"#, speeds[rail])
    };
    let host = |host| format!(r#"{{"name": "host{host}", "ports": [{}, {}]}}"#, port(0), port(1));
    let file = format!(r#"{{"version": 1, "net": "GpuNet", "hosts": [{}, {}]}}"#, host(0), host(1));
    let settings = [
        ("OXCCL_FABRIC", "fabric.json"),
        ("GPU_NET", &format!("rails {behaviour}")),
        ("NCCL_NET", "GpuNet"),
        ("NCCL_NET_GDR_LEVEL", "SYS"),
        ("NCCL_PROTO", "Simple"),
        ("NCCL_BUFFSIZE", "32768"),
    ];
    let job = Job::new(executor, 2 * ranks).hosts(&[ranks; 2]).file("fabric.json", file);
    let job = job.env("NCCL_NET_PLUGIN", &*PLUGIN);
    settings.into_iter().fold(job, |job, (name, value)| job.env(name, value))
}

/// What this process has each NIC send during `work`: bytes from host memory, and from a GPU's.
fn sent_during(worker: &Worker, work: impl FnOnce()) -> [[usize; 2]; 2] {
    // SAFETY: the plugin has no constructor and stays loaded, and this is the type of its counters.
    let counters = unsafe {
        let plugin = std::mem::ManuallyDrop::new(libloading::Library::new(&*PLUGIN).unwrap());
        &**plugin.get::<*const [[AtomicUsize; 2]; 2]>("gpu_net_sent").unwrap()
    };
    // Relaxed: the counts are the whole message.
    let take =
        || counters.each_ref().map(|nic| nic.each_ref().map(|it| it.swap(0, Ordering::Relaxed)));
    take();
    work();
    // The peers have all that was sent.
    worker.barrier();
    take()
}

/// Also gives the bytes that this process's kernels store on other GPUs.
fn counted(worker: &Worker, work: impl FnOnce()) -> ([[usize; 2]; 2], usize) {
    let (mut stored, own) = (0, worker.index.to_string());
    let is_on_peer = |line: &Line| !["host", &own].contains(&line.text("home"));
    let sent = sent_during(worker, || {
        let report = Report::of(work);
        stored = report.lines("memory").filter(is_on_peer).map(|it| it.number("stored")).sum();
    });
    (sent, stored)
}

/// Each rank sends at least `BYTES` to the other host's rank on the other rail.
fn cross_rails(rank: &Rank) {
    let (own, peer) = (rank.index, 3 - rank.index);
    let messages =
        [(own, peer), (peer, own)].map(|(from, to)| Message::new(rank, from, to, 2 * BYTES, 1));
    group(|| messages.iter().for_each(Message::issue));
    messages.iter().for_each(Message::check);
}

on_both_executors! {
    fn a_rank_uses_both_nics(executor) {
        if executor == Executor::Cuda && !is_simulated() {
            return;
        }
        on_rails(executor, 1, [400; 2], executor.choose("host", "dmabuf")).launch(|worker| {
            let (rank, bytes) = (Rank::join(worker), executor.choose(8 << 20, 1 << 20));
            let sent = sent_during(worker, || floats(bytes / 4).run(&rank));
            assert!(sent.iter().all(|[host, gpu]| host + gpu >= bytes * 4 / 10), "{sent:?}");
            rank.destroy();
        });
    }
}

#[test]
fn sends_and_an_all_to_all_go_through_the_gpu_on_the_peers_rail() {
    if !is_simulated() {
        return;
    }
    let job = on_rails(Executor::Cuda, 2, [400; 2], "dmabuf").env("OXCCL_ALGO", "pairwise");
    job.simulator(&["--weak-memory"]).launch(|worker| {
        let (rank, own) = (Rank::join(worker), worker.index % 2);
        let (sent, stored) = counted(worker, || cross_rails(&rank));
        assert!(sent[own] == [0; 2] && sent[1 - own][1] >= BYTES && stored >= BYTES, "{sent:?}");

        let case = Case { count: BYTES / 4, ..Case::new(Collective::AllToAll) };
        let (sent, stored) = counted(worker, || case.run(&rank));
        assert!(sent.iter().all(|nic| nic[1] >= BYTES) && stored >= 2 * BYTES, "{sent:?}");
        rank.destroy();
    });
}

#[test]
fn the_gpu_in_between_serves_after_its_process_has_ended() {
    if !is_simulated() {
        return;
    }
    on_rails(Executor::Cuda, 2, [400; 2], "dmabuf").launch(|worker| {
        let rank = Rank::join(worker);
        let processes = worker.exchange(std::process::id().to_string().as_bytes());
        if [0, 3].contains(&rank.index) {
            crate::network::await_exit(&processes[rank.index ^ 1]);
            cross_rails(&rank);
        }
        rank.destroy();
    });
}

#[test]
fn without_a_dma_buf_another_process_borrows_the_nic_through_host_memory() {
    if !is_simulated() {
        return;
    }
    on_rails(Executor::Cuda, 2, [400; 2], "peermem").launch(|worker| {
        let (rank, other) = (Rank::join(worker), 1 - worker.index % 2);
        let (sent, stored) = counted(worker, || cross_rails(&rank));
        assert!(sent[other][0] >= BYTES && sent[other][1] == 0 && stored == 0, "{sent:?}");
        rank.destroy();
    });
}

#[test]
fn ranks_of_one_process_need_neither_a_dma_buf_nor_cumem() {
    if !is_simulated() {
        return;
    }
    let job = on_rails(Executor::Cuda, 1, [400; 2], "peermem").gpus(4);
    job.env("NCCL_CUMEM_ENABLE", "0").launch(|worker| {
        let (id, host) = (worker.unique_id(), worker.index);
        let run = |index: usize| {
            let (device, mut comm) = (Device::open(Executor::Cuda, index, 4), std::ptr::null_mut());
            ok!(ncclCommInitRank(&mut comm, 4, id, index as i32));
            let rank = Rank { index, ranks: 4, comm, device };
            if [0, 3].contains(&index) {
                cross_rails(&rank);
            }
            rank.destroy();
        };
        let sent = sent_during(worker, || {
            thread::scope(|scope| {
                scope.spawn(|| run(2 * host));
                run(2 * host + 1);
            });
        });
        assert!(sent[host] == [0; 2] && sent[1 - host][1] >= BYTES, "{sent:?}");
    });
}

/// One rail is four times as fast, so it should carry most of what the other rail's GPUs send.
#[test]
fn planned_collectives_reach_another_rail_through_its_gpu() {
    use Collective::{AllGather, AllReduce, AllToAll};
    if !is_simulated() {
        return;
    }
    on_rails(Executor::Cuda, 2, [400, 100], "dmabuf").launch(|worker| {
        let (rank, own) = (Rank::join(worker), worker.index % 2);
        for collective in [AllReduce, AllGather, AllToAll] {
            let case = Case { count: BYTES / 2, ..Case::new(collective) };
            let sent = sent_during(worker, || case.run(&rank));
            assert_eq!(rank.last_algorithm(), "builtin:planned", "{collective:?}");
            // A built-in takes the few elements that the plan's chunks leave over.
            assert!(sent[1 - own][1] < 1024, "{collective:?}: {sent:?}");
            let all = worker.exchange(&sent[own][1].to_ne_bytes());
            let [fast, slow] =
                [0, 1].map(|it| usize::from_ne_bytes(all[it][..].try_into().unwrap()));
            assert!(slow > 0 && fast >= 3 * slow, "{collective:?}: {fast} and {slow}");
        }
        rank.destroy();
    });
}
