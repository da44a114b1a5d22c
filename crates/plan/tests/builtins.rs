//! Assembles every built-in from its ranks, and proves it as written and as lowered.

use oxccl_plan::builtin::{Algorithm, Builtin};
use oxccl_plan::lower::Usage;
use oxccl_plan::verify::{verify, verify_lowered};
use oxccl_plan::{Buffer, Collective, Placement, Plan};

const ALGORITHMS: [Algorithm; 9] = [
    Algorithm::OneShot,
    Algorithm::TwoShot,
    Algorithm::Ring,
    Algorithm::DoubleTree,
    Algorithm::Pairwise,
    Algorithm::Tree { arity: 1 },
    Algorithm::Tree { arity: 2 },
    Algorithm::Tree { arity: 3 },
    Algorithm::Tree { arity: 15 },
];

fn builtins() -> Vec<Builtin> {
    let mut all = Vec::new();
    for ranks in (1..=9).chain([15, 16, 17, 33]) {
        for (algorithm, collective) in
            ALGORITHMS.iter().flat_map(|&a| Collective::ALL.map(|c| (a, c)))
        {
            if algorithm.serves(collective, ranks) {
                let last_root = if collective.is_rooted() { ranks - 1 } else { 0 };
                for (root, instances) in [(0, 1), (last_root / 2, 3), (last_root, 2)] {
                    all.push(Builtin { algorithm, collective, ranks, root, instances });
                }
            }
        }
    }
    all
}

#[test]
fn every_builtin_is_right_with_the_same_bits_on_all_ranks() {
    for builtin in builtins() {
        let programs = (0..builtin.ranks).map(|rank| builtin.program(rank)).collect();
        let report = verify(&Plan { shape: builtin.shape(), programs }, Placement::OutOfPlace);
        let report = report.unwrap_or_else(|fault| panic!("{builtin:?}: {fault}"));
        assert!(report.checked && report.remarks.is_empty(), "{builtin:?}: {:?}", report.remarks);
    }
}

#[test]
fn lowered_builtins_hold_over_three_passes_without_scratch() {
    let both = [Placement::InPlace, Placement::OutOfPlace];
    for builtin in builtins() {
        for (phase, scaled) in [(0, false), (1, false), (0, true), (1, true)] {
            if scaled && !builtin.collective.reduces() {
                continue;
            }
            let placements: Vec<_> =
                both.into_iter().cycle().skip(phase).take(builtin.ranks as usize).collect();
            let lower = |(rank, &placement)| builtin.lower(rank, Usage { placement, scaled });
            let programs: Vec<_> = (0..).zip(&placements).map(lower).collect();
            for program in &programs {
                assert!(!program.touches(Buffer::Scratch), "{builtin:?}");
                assert!(program.blocks.len() as u32 <= builtin.footprint().blocks, "{builtin:?}");
            }
            let plan = Plan { shape: builtin.shape(), programs };
            let remarks = verify_lowered(&plan, &placements, 3, scaled);
            assert_eq!(remarks.map_err(|fault| fault.to_string()), Ok(vec![]), "{builtin:?}");
        }
    }
}

#[test]
fn a_rank_is_an_inner_node_of_at_most_one_of_the_two_trees() {
    for ranks in 2..200 {
        let (algorithm, collective) = (Algorithm::DoubleTree, Collective::AllReduce);
        let builtin = Builtin { algorithm, collective, ranks, root: 0, instances: 1 };
        for rank in 0..ranks {
            let blocks = builtin.program(rank).blocks;
            let inner = blocks.iter().filter(|block| block.steps[0].incoming().count() > 0);
            assert!(inner.count() <= 1, "rank {rank} of {ranks}");
        }
    }
}
