//! Each built-in algorithm, asked for by name, under each protocol.

use oxccl_ffi_tests::*;

use crate::properties::seeded;

/// Each value of `OXCCL_ALGO`, with a collective that it must then serve.
const ALGORITHMS: [(&str, Collective); 8] = [
    ("oneshot", Collective::AllReduce),
    ("twoshot", Collective::AllReduce),
    ("ring", Collective::AllReduce),
    ("doubletree", Collective::AllReduce),
    ("tree", Collective::AllReduce),
    ("tree:1", Collective::AllReduce),
    ("tree:3", Collective::AllReduce),
    ("pairwise", Collective::AllToAll),
];

fn run_every_algorithm(executor: Executor, protocol: &str, rank_counts: &[usize]) {
    for (index, (algorithm, served)) in ALGORITHMS.into_iter().enumerate() {
        for &ranks in rank_counts {
            let job =
                Job::new(executor, ranks).env("OXCCL_ALGO", algorithm).env("NCCL_PROTO", protocol);
            job.env("NCCL_BUFFSIZE", executor.choose("65536", "16384")).run(|rank| {
                let mut rng = seeded(index << 8 | ranks);
                let max_bytes = executor.choose(1 << 20, 64 << 10);
                let name = format!("builtin:{}", algorithm.split(':').next().unwrap());
                // A count too small to share out among the ranks may go to another algorithm.
                for count in [2 * ranks, 3 * ranks + 1, max_bytes / 4 / ranks - 1] {
                    let case = Case::random_of(served, &mut rng, ranks, max_bytes);
                    Case { count, data_type: Type::I32, ..case }.run(rank);
                    assert!(rank.last_algorithm().starts_with(&name), "{}", rank.last_algorithm());
                }
                for collective in Collective::STANDARD.repeat(executor.choose(6, 1)) {
                    Case::random_of(collective, &mut rng, ranks, max_bytes).run(rank);
                }
            });
        }
    }
}

on_both_executors! {
    fn under_simple(executor) {
        run_every_algorithm(executor, "Simple", executor.choose(&[2, 3, 4, 7, 8, 11], &[2, 5]));
    }

    fn under_ll(executor) {
        run_every_algorithm(executor, "LL", executor.choose(&[2, 5], &[3]));
    }

    fn under_ll128(executor) {
        run_every_algorithm(executor, "LL128", executor.choose(&[2, 6], &[4]));
    }
}
