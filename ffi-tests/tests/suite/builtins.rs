//! Each built-in algorithm, asked for by name, under each protocol.

use std::collections::BTreeSet;

use oxccl_ffi_tests::*;

use crate::properties::seeded;

/// Each value of `OXCCL_ALGO`, with a collective that it must then serve.
const ALGORITHMS: [(&str, Collective); 9] = [
    ("oneshot", Collective::AllReduce),
    ("twoshot", Collective::AllReduce),
    ("ring", Collective::AllReduce),
    ("doubletree", Collective::AllReduce),
    ("tree", Collective::AllReduce),
    ("tree:1", Collective::AllReduce),
    ("tree:3", Collective::AllReduce),
    ("doubling", Collective::AllReduce),
    ("pairwise", Collective::AllToAll),
];

/// Asserts from a job's `TRACE` log that all its calls ran under `protocol`. Host links have only
/// one protocol.
pub fn assert_protocol(executor: Executor, outcome: Option<Outcome>, protocol: &str) {
    let Some(Outcome { output, .. }) = outcome else { return };
    let calls = output.lines().filter(|line| line.contains(" bytes runs "));
    let protocols: BTreeSet<_> = calls.filter_map(|line| line.rsplit(' ').next()).collect();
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

fn run_across_hosts(executor: Executor) {
    use Collective::{AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter};
    for (algorithm, served) in [
        ("hierarchical", &[AllReduce, AllGather, ReduceScatter][..]),
        ("ring", &[AllReduce, AllGather, ReduceScatter, Broadcast, Reduce]),
        ("tree", &[AllReduce, Broadcast, Reduce]),
        ("doubletree", &[AllReduce]),
        ("doubling", &[AllReduce]),
        ("twostep", &[AllToAll]),
        ("threestep", &[AllToAll]),
        ("relay", &[AllToAll]),
    ] {
        let job = Job::new(executor, 6).hosts_by_rank(&[0, 1, 0, 2, 1, 0]);
        job.env("OXCCL_ALGO", algorithm).env("NCCL_BUFFSIZE", "16384").run(|rank| {
            let mut rng = seeded(algorithm.len());
            for (&collective, count) in served.iter().flat_map(|c| [(c, 13), (c, 9001)]) {
                let case = Case::random_of(collective, &mut rng, rank.ranks, 1 << 20);
                Case { count, ..case }.run(rank);
                assert_eq!(rank.last_algorithm(), format!("builtin:{algorithm}"));
            }
        });
    }
}

on_both_executors! {
    fn across_unequal_hosts_whose_ranks_are_mixed(executor) {
        run_across_hosts(executor);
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
