//! The library over the plugin, through the C ABI, between two hosts.

use std::process::Command;
use std::time::{Duration, Instant};

use fastrand::Rng;
use oxccl_ffi_tests::api::{self, group};
use oxccl_ffi_tests::*;

use crate::machine::*;

/// With this a silent path is given up after 0.5 s, and a lost packet costs 67 ms.
const SHORT_TIMEOUT: &str = "14";
/// Both ends should then fail within 0.7 s. The rest is room for emulation on a busy machine.
const ERROR_BOUND: Duration = Duration::from_secs(10);

macro_rules! in_the_guest {
    ($($name:ident),+) => {$(
        mod $name {
            #[test]
            #[ignore = "needs the guest"]
            fn host() {
                super::show(super::$name(super::Executor::Host));
            }
            #[test]
            #[ignore = "needs the guest"]
            fn gpusim() {
                super::show(super::$name(super::Executor::Cuda));
            }
        }
    )+};
}
in_the_guest!(
    calls_are_exact_and_go_by_rdma,
    calls_are_exact_with_loss,
    a_rank_uses_two_nics,
    a_link_taken_down_fails_both_hosts
);

/// The ranks' figures, for `--nocapture`.
fn show(outcome: Option<Outcome>) {
    outcome.inspect(|outcome| println!("{}", outcome.output));
}

/// Rank `r` is on host `r % 2`.
pub fn job(executor: Executor, ranks: usize) -> Job {
    let hosts: Vec<_> = (0..ranks).map(|rank| rank % 2).collect();
    Job::new(executor, ranks).hosts_by_rank(&hosts).env("NCCL_NET", "IB")
}

pub fn join(worker: &Worker) -> Rank {
    set("NCCL_IB_HCA", &format!("=rxe{}", worker.index % 2));
    Rank::join(worker)
}

/// Sends `bytes` to the next rank, which is on the other host.
fn pass_along(rank: &Rank, bytes: usize) {
    let payload = |from: usize| {
        let mut payload = vec![0; bytes];
        Rng::with_seed(from as u64).fill(&mut payload);
        payload
    };
    let (next, previous) =
        ((rank.index + 1) % rank.ranks, (rank.index + rank.ranks - 1) % rank.ranks);
    let [from, to] =
        [payload(rank.index), vec![0; bytes]].map(|contents| Buffer::new(&rank.device, &contents));
    let (kind, stream) = (Type::U8 as i32, rank.device.stream);
    group(|| {
        ok!(ncclSend(from.at(0), bytes, kind, next as i32, rank.comm, stream));
        ok!(ncclRecv(to.at(0), bytes, kind, previous as i32, rank.comm, stream));
    });
    rank.device.synchronize();
    assert!(to.read() == payload(previous), "rank {} received other bytes", rank.index);
}

fn make_every_call(rank: &Rank, counts: &[usize]) {
    for &count in counts {
        for (turn, collective) in Collective::STANDARD.into_iter().enumerate() {
            let (root, placement) = (turn % rank.ranks, Placement::ALL[turn % 3]);
            Case { count, root, placement, seed: turn as u64, ..Case::new(collective) }.run(rank);
        }
        pass_along(rank, 4 * count);
    }
}

fn calls_are_exact_and_go_by_rdma(executor: Executor) -> Option<Outcome> {
    job(executor, executor.choose(4, 2)).launch(|worker| {
        let rank = join(worker);
        make_every_call(&rank, executor.choose(&[3, 20_001], &[3, 2_001]));

        let bytes = executor.choose(1 << 20, 256 << 10);
        let counters = || {
            worker.barrier();
            let packets = counter(worker.index % 2, "rcvd_pkts");
            let counts = [
                bytes_received(["roce0", "roce1"][worker.index % 2]),
                packets,
                bytes_received("lo"),
            ];
            worker.barrier();
            counts
        };
        let before = counters();
        pass_along(&rank, bytes);
        let after = counters();
        let [by_rdma, packets, by_tcp] =
            [0, 1, 2].map(|index| (after[index] - before[index]) as usize);
        let to_this_host = bytes * rank.ranks / 2;
        println!(
            "{to_this_host} bytes sent: {by_rdma} by RDMA in {packets} packets, {by_tcp} by TCP"
        );
        assert!(by_rdma >= to_this_host && packets >= to_this_host / 4096 && by_tcp < bytes / 20);
        rank.destroy();
    })
}

/// Each host has one end of two cables. No device has the same name on both, so only their subnets
/// pair them.
fn a_rank_uses_two_nics(executor: Executor) -> Option<Outcome> {
    // A device cannot be deleted until the processes that have opened it have ended.
    let _cable = (!Job::is_inside()).then(Change::second_cable);
    job(executor, 2).launch(|worker| {
        let (devices, ports) = [("=rxe0,rxe3", [0, 3]), ("=rxe1,rxe2", [1, 2])][worker.index];
        set("NCCL_IB_HCA", devices);
        set("NCCL_IB_MERGE_NICS", "0");
        let (rank, bytes) = (Rank::join(worker), 1 << 20);
        let received = || {
            worker.barrier();
            let counts = ports.map(|port| bytes_received(&format!("roce{port}")) as usize);
            worker.barrier();
            counts
        };
        let before = received();
        Case { count: bytes / 4, ..Case::new(Collective::AllReduce) }.run(&rank);
        let after = received();
        let shares = [0, 1].map(|port| after[port] - before[port]);
        println!("rank {} received {shares:?} of {bytes} bytes on {devices}", worker.index);
        assert!(shares.iter().all(|&share| share >= bytes * 4 / 10));
        rank.destroy();
    })
}

/// Stated speeds mean nothing to an emulated machine, so only the proofs count.
#[test]
#[ignore = "needs the guest"]
fn the_check_proves_and_times_rdma_links() {
    show(job(Executor::Host, 2).launch(|worker| {
        let mut command = Command::new(built("oxccl"));
        command.arg("check").env("NCCL_IB_HCA", format!("=rxe{}", worker.index));
        command.envs([("NCCL_COMM_ID", "127.0.0.1:29600"), ("OXCCL_SECRET", "of the test")]);
        command.envs([
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", "29500"),
            ("OXCCL_TIMEOUT", "60"),
        ]);
        command.envs([("WORLD_SIZE", "2"), ("LOCAL_RANK", "0"), ("LOCAL_WORLD_SIZE", "1")]);
        let ended = command.env("RANK", worker.index.to_string()).output().unwrap();
        let output = String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap();
        println!("{output}");
        let words = ["2 hosts over IB", "rxe1", "Checked 2 links: 0 broken"];
        assert!(worker.index > 0 || words.iter().all(|words| output.contains(words)));
    }));
}

fn calls_are_exact_with_loss(executor: Executor) -> Option<Outcome> {
    job(executor, 2).env("NCCL_IB_TIMEOUT", "15").launch(|worker| {
        let _loss = Change::loss(worker.index, 1);
        let rank = join(worker);
        make_every_call(&rank, executor.choose(&[3, 50_001], &[2_001]));
        // The ranks go on until the loss has surely struck in both directions.
        let has_dropped =
            || !sh(&format!("tc -s qdisc show dev roce{}", worker.index)).contains("dropped 0,");
        while worker.exchange(&[has_dropped().into()]) != [[1], [1]] {
            pass_along(&rank, 256 << 10);
        }
        rank.destroy();
        worker.barrier();
    })
}

fn a_link_taken_down_fails_both_hosts(executor: Executor) -> Option<Outcome> {
    job(executor, 2).env("NCCL_IB_TIMEOUT", SHORT_TIMEOUT).launch(|worker| {
        let rank = join(worker);
        // Rank 1 only waits, so verbs tells it nothing.
        let broadcast = Case { count: 5000, ..Case::new(Collective::Broadcast) };
        broadcast.run(&rank);
        let call = broadcast.prepare(&rank);
        worker.barrier();
        // The receiver's end of the wire, or the sender's.
        let down = (worker.index == 0).then(|| Change::link_down(executor.choose(1, 0)));
        worker.barrier();

        let started = Instant::now();
        // A root's call may end once its data is queued, and a GPU's errors are asynchronous.
        let code = eventually(|| {
            [call.try_issue(), rank.wait()].into_iter().find(|&code| code != api::SUCCESS)
        });
        let (took, sentence) = (started.elapsed(), api::last_error());
        println!("rank {} failed after {took:?}: {sentence}", worker.index);
        assert!([api::SYSTEM_ERROR, api::REMOTE_ERROR].contains(&code), "code {code}");
        assert!(
            took < ERROR_BOUND && sentence.contains("rxe0 port 1") && sentence.contains("is down")
        );
        worker.barrier();
        ok!(ncclCommAbort(rank.comm));
        drop(down);
    })
}
