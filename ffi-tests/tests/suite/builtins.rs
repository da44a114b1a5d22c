//! Each built-in algorithm, asked for by name, under each protocol.

use std::collections::BTreeSet;
use std::ptr::{null, null_mut};

use oxccl_ffi_tests::Collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter,
};
use oxccl_ffi_tests::api::{INVALID_USAGE, last_error};
use oxccl_ffi_tests::*;

use crate::properties::seeded;

/// The values of `OXCCL_ALGO` that run on one host, each with a collective that it must then serve.
const ALGORITHMS: [(&str, Collective); 13] = [
    ("oneshot", AllReduce),
    ("twoshot", AllReduce),
    ("ring", AllReduce),
    ("doubletree", AllReduce),
    ("tree", AllReduce),
    ("tree:1", AllReduce),
    ("tree:3", AllReduce),
    ("doubling", AllReduce),
    ("pairwise", AllToAll),
    ("ordered", AllReduce),
    ("star", Reduce),
    ("fixedtree", AllReduce),
    ("serialtree", AllReduce),
];

/// The algorithms that are made for several hosts, each with the collectives that it serves.
const FOR_HOSTS: [(&str, &[Collective]); 4] = [
    ("hierarchical", &[AllReduce, AllGather, ReduceScatter]),
    ("twostep", &[AllToAll]),
    ("threestep", &[AllToAll]),
    ("relay", &[AllToAll]),
];

/// The library lists its algorithms when it rejects a name.
#[test]
fn the_tables_name_every_algorithm() {
    Job::new(Executor::Host, 1).env("OXCCL_ALGO", "fastest").launch(|_| {
        assert_eq!(call!(ncclCommInitAll(&mut null_mut(), 1, null())), INVALID_USAGE);
        let error = last_error();
        let listed = error.split_once("expected ").unwrap().1.split_once(", or ").unwrap().0;
        let tested = ALGORITHMS.iter().map(|row| row.0).chain(FOR_HOSTS.map(|row| row.0));
        // These need a setting or a switch, and have tests of their own.
        let tested = tested.chain(["chain", "nvls"]);
        let tested: BTreeSet<_> = tested.filter(|name| !name.contains(':')).collect();
        assert_eq!(tested, listed.split(", ").collect());
    });
}

/// Asserts from a job's `TRACE` log that all its calls ran under `protocol`. Host links have only
/// one protocol.
pub fn assert_protocol(executor: Executor, outcome: Option<Outcome>, protocol: &str) {
    let Some(Outcome { output, .. }) = outcome else { return };
    let calls = output.lines().filter(|line| line.contains(" bytes runs "));
    let protocols: BTreeSet<_> =
        calls.filter_map(|line| line.rsplit_once(" runs ")?.1.split(", ").nth(1)).collect();
    assert!(executor == Executor::Host || protocols == [protocol].into(), "{output}");
}

fn run_every_algorithm(executor: Executor, protocol: &str, rank_counts: &[usize]) {
    for (index, (algorithm, served)) in ALGORITHMS.into_iter().enumerate() {
        for &ranks in rank_counts {
            let job =
                Job::new(executor, ranks).env("OXCCL_ALGO", algorithm).env("NCCL_PROTO", protocol);
            let outcome =
                job.env("NCCL_BUFFSIZE", "65536").env("NCCL_DEBUG", "TRACE").run(|rank| {
                    let mut rng = seeded(index << 8 | ranks);
                    let max_bytes = 1 << 20;
                    let name = format!("builtin:{}", algorithm.split(':').next().unwrap());
                    // A count too small to share out among the ranks may go to another algorithm.
                    for count in [2 * ranks, 3 * ranks + 1, max_bytes / 4 / ranks - 1] {
                        let case = Case::random_of(served, &mut rng, ranks, max_bytes);
                        Case { count, data_type: Type::I32, ..case }.run(rank);
                        assert!(
                            rank.last_algorithm().starts_with(&name),
                            "{}",
                            rank.last_algorithm()
                        );
                    }
                    for collective in Collective::STANDARD.repeat(executor.choose(6, 2)) {
                        Case::random_of(collective, &mut rng, ranks, max_bytes).run(rank);
                    }
                });
            assert_protocol(executor, outcome, protocol);
        }
    }
}

fn run_across_hosts(
    executor: Executor,
    protocol: &str,
    algorithms: &[(&str, &[Collective])],
    hosts: &[usize],
) {
    for &(algorithm, served) in algorithms {
        let job = Job::new(executor, hosts.len()).hosts_by_rank(hosts).env("NCCL_PROTO", protocol);
        let job = job.env("OXCCL_ALGO", algorithm).env("NCCL_DEBUG", "TRACE");
        let outcome = job.env("NCCL_BUFFSIZE", "16384").run(|rank| {
            let mut rng = seeded(algorithm.len());
            for (&collective, count) in served.iter().flat_map(|c| [(c, 13), (c, 9001)]) {
                let case = Case::random_of(collective, &mut rng, rank.ranks, 1 << 20);
                Case { count, ..case }.run(rank);
                assert_eq!(rank.last_algorithm(), format!("builtin:{algorithm}"));
            }
        });
        assert_protocol(executor, outcome, protocol);
    }
}

on_both_executors! {
    fn across_unequal_hosts_whose_ranks_are_mixed(executor) {
        let others = [
            ("ring", &[AllReduce, AllGather, ReduceScatter, Broadcast, Reduce][..]),
            ("tree", &[AllReduce, Broadcast, Reduce]),
            ("doubletree", &[AllReduce]),
            ("doubling", &[AllReduce]),
        ];
        run_across_hosts(executor, "Simple", &[others, FOR_HOSTS].concat(), &[0, 1, 0, 2, 1, 0]);
    }

    fn for_hosts_under_ll_and_ll128(executor) {
        for protocol in ["LL", "LL128"] {
            run_across_hosts(executor, protocol, &FOR_HOSTS, &[0, 1, 0]);
        }
    }

    fn under_simple(executor) {
        run_every_algorithm(executor, "Simple", executor.choose(&[2, 3, 4, 7, 8, 11], &[2, 4, 7]));
    }

    fn under_ll(executor) {
        run_every_algorithm(executor, "LL", &[2, 5]);
    }

    fn under_ll128(executor) {
        run_every_algorithm(executor, "LL128", &[3, 6]);
    }
}
