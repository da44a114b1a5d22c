//! Which ports links take, on hosts that have several.

use std::collections::BTreeMap;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::namespaces::{Networks, Traffic, traffic_of};
use oxccl_ffi_tests::*;

use super::across;
use super::namespaces::configure;
use crate::startup::set;
use crate::transfers::Message;

const BYTES: usize = 1 << 20;

/// The networks on which this host sent at least `bytes`.
fn senders(traffic: &BTreeMap<usize, Traffic>, bytes: usize) -> Vec<usize> {
    traffic.iter().filter(|it| it.1.sent >= bytes as u64).map(|it| *it.0).collect()
}

/// Sends a message to the next rank, and gives the networks that it left on.
fn pass_along(worker: &Worker, rank: &Rank) -> Vec<usize> {
    let (own, ranks) = (rank.index, rank.ranks);
    let hops = [(own, (own + 1) % ranks), ((own + ranks - 1) % ranks, own)];
    let messages = hops.map(|(from, to)| Message::new(rank, from, to, BYTES, 1));
    let traffic = traffic_of(worker, || {
        group(|| messages.iter().for_each(Message::issue));
        messages.iter().for_each(Message::check);
    });
    senders(&traffic, BYTES / 4)
}

on_both_executors! {
    fn a_rank_uses_all_ports_but_a_far_slower_one(executor) {
        let networks = Networks::new(2, 20).and(&[0, 1], 400).and(&[0, 1], 400);
        Job::new(executor, 2).hosts(&[1, 1]).on_fabric(&networks).launch(|worker| {
            let (rank, bytes) = (Rank::join(worker), executor.choose(8 << 20, 1 << 20));
            let case = Case { count: bytes / 4, ..Case::new(Collective::AllReduce) };
            let traffic = traffic_of(worker, || case.run(&rank));
            assert_eq!(senders(&traffic, bytes / 20), [1, 2], "{traffic:?}");
            assert_eq!(senders(&traffic, bytes * 4 / 10), [1, 2], "{traffic:?}");
            rank.destroy();
        });
    }
}

#[test]
fn neighbours_in_a_ring_take_their_cable() {
    across(&[1; 4]).on_fabric(&Networks::ring(4)).launch(|worker| {
        let rank = Rank::join(worker);
        assert_eq!(pass_along(worker, &rank), [worker.index + 1]);
        rank.destroy();
    });
}

#[test]
fn a_slow_port_has_one_stream_within_its_subnet() {
    for (megabits, streams) in [(400, 1), (25_000, 4)] {
        across(&[1, 1]).on_fabric(&Networks::new(2, megabits)).launch(|worker| {
            let rank = Rank::join(worker);
            worker.barrier();
            let before = super::sockets();
            pass_along(worker, &rank);
            assert_eq!(super::sockets() - before, streams);
            worker.barrier();
            rank.destroy();
        });
    }
}

/// Network 0 has a route to everywhere, but the cables have none.
#[test]
fn without_a_file_links_take_ports_that_share_a_subnet() {
    across(&[1; 4]).on_networks(&Networks::ring(4)).launch(|worker| {
        configure("route add default via 10.0.0.200");
        let rank = Rank::join(worker);
        super::random_work(&rank, 10, 100_000);
        rank.destroy();
    });
}

/// Each port has a subnet to itself, and a table of its own that leads to the same rail of the other host.
#[test]
fn ports_that_are_routed_keep_to_their_rail() {
    let networks = Networks::new(2, 20).and(&[0, 1], 400).and(&[0, 1], 400);
    across(&[1, 1]).on_networks(&networks).launch(|worker| {
        for rail in [1, 2] {
            let own = format!("10.{rail}.{}.1", worker.index + 1);
            configure(&format!("address flush dev cable{rail}"));
            configure(&format!("address add {own}/24 dev cable{rail}"));
            configure(&format!("route add 10.{rail}.0.0/16 dev cable{rail} table {rail}"));
            configure(&format!("rule add from {own} table {rail}"));
        }
        let (rank, bytes) = (Rank::join(worker), 12 << 20);
        let case = Case { count: bytes / 4, ..Case::new(Collective::AllReduce) };
        assert_eq!(senders(&traffic_of(worker, || case.run(&rank)), bytes / 5), [0, 1, 2]);
        rank.destroy();
    });
}

/// Network 2 has one address on both hosts, as a bridge for containers has, and network 3 is cut.
#[test]
fn unnamed_interfaces_are_used_where_they_work() {
    let networks = (0..3).fold(Networks::new(2, 400), |all, _| all.and(&[0, 1], 400));
    let outcome = across(&[1, 1]).on_networks(&networks).launch(|worker| {
        set("NCCL_SOCKET_IFNAME", "");
        configure("address flush dev cable2");
        configure("address add 172.18.0.1/16 dev cable2");
        configure(&format!("route add unreachable 10.3.0.{}", 2 - worker.index));
        let (rank, bytes) = (Rank::join(worker), 12 << 20);
        let case = Case { count: bytes / 4, ..Case::new(Collective::AllReduce) };
        assert_eq!(senders(&traffic_of(worker, || case.run(&rank)), bytes / 5), [0, 1]);
        rank.destroy();
    });
    if let Some(Outcome { output, .. }) = outcome {
        assert!(output.contains("10.3.0.1") && output.contains("falls back to Socket (cable0)"));
        assert!(!output.contains("cable2"), "{output}");
    }
}

#[test]
fn a_fabric_file_serves_a_communicator_on_some_of_its_hosts() {
    across(&[1; 4]).on_fabric(&Networks::ring(4)).launch(|worker| {
        let rank = Rank::join(worker);
        let mut comm = std::ptr::null_mut();
        ok!(ncclCommSplit(rank.comm, worker.index as i32 / 2, 0, &mut comm, std::ptr::null()));
        let half = Rank { index: worker.index % 2, ranks: 2, ..Rank::at(worker, comm) };
        assert_eq!(pass_along(worker, &half), [1 + worker.index / 2 * 2]);
        half.destroy();
        rank.destroy();
    });
}

#[test]
fn a_bad_fabric_file_fails_init_on_all_ranks() {
    let good = Networks::new(2, 400).fabric_file().replace("cable0", "lo");
    let cases = [
        ("missing.json", "OXCCL_FABRIC=missing.json: cannot read it"),
        ("cut.json", "not a valid fabric file: EOF"),
        ("newer.json", "it has version 2"),
        ("elsewhere.json", "it is for other hosts: it has node0, node1, but not host1"),
        ("faster.json", "ranks differ in the contents of OXCCL_FABRIC"),
        ("", "unset on rank 1"),
    ];
    let job = across(&[1, 1]).file("good.json", &good).file("cut.json", &good[..good.len() - 1]);
    let job = job.file("newer.json", good.replace(r#""version": 1"#, r#""version": 2, "new": 0"#));
    let job = job
        .file("elsewhere.json", good.replace(r#""host0"#, r#""node0"#).replace("host1", "node1"));
    let job = job.file("faster.json", good.replace("400", "800"));
    job.file("renamed.json", good.replace(r#""lo""#, r#""eth7""#)).launch(|worker| {
        let init = |file, words| {
            set("OXCCL_FABRIC", file);
            let (id, mut comm) = (worker.unique_id(), std::ptr::null_mut());
            let code = call!(ncclCommInitRank(&mut comm, 2, id, worker.index as i32));
            assert!([INVALID_USAGE, REMOTE_ERROR].contains(&code), "{file} gave {code}");
            assert_failure(code, code, &[words]);
        };
        cases.iter().for_each(|&(bad, words)| init(["good.json", bad][worker.index], words));
        init("renamed.json", "the ports eth7, but the settings of rank 0 allow only lo");
    });
}
