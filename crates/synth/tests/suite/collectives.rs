//! Every collective on every topology, and instances whose answers follow from theory.

use oxccl_plan::Collective;
use oxccl_plan::xml::Heading;
use oxccl_synth::{Ending, Goal, Kind, Topology, Watcher};

use crate::{Deadline, costs, instance, problem, topology, written};

pub fn roots(kind: Kind) -> &'static [usize] {
    match kind {
        Kind::Standard(collective) if collective.is_rooted() => &[2],
        Kind::Standard(_) | Kind::Scan => &[],
        _ => &[3, 0],
    }
}

struct AtOnce;

impl Watcher for AtOnce {
    fn should_stop(&self) -> bool {
        true
    }
}

#[test]
fn greedy_plans_are_sound_everywhere() {
    for name in Topology::NAMES {
        let topology = Topology::named(name, None).or_else(|_| Topology::named(name, Some(5)));
        for kind in Kind::ALL {
            let problem = problem(topology.clone().unwrap().unwrap(), kind.name(), roots(kind));
            let outcome =
                problem.search(Goal::LeastRounds { chunks: 3, steps: None }, &AtOnce).unwrap();
            let shape = written(&problem, &outcome.plans[0]).shape;
            assert_eq!(shape.root, if shape.collective.is_rooted() { 2 } else { 0 });
            assert_eq!(shape.collective == Collective::Custom, !matches!(kind, Kind::Standard(_)));
        }
    }
}

#[test]
fn solved_plans_are_sound_and_no_better_than_their_bounds() {
    let one_way = Topology::new("one-way", 4, |from, to| (to == (from + 1) % 4).into(), Vec::new());
    let shapes = ["amd4", "line:4", "star:4", "hubandspoke:4"].map(topology);
    for topology in shapes.into_iter().chain(one_way) {
        for kind in Kind::ALL {
            let problem = problem(topology.clone(), kind.name(), roots(kind));
            let (_, steps, rounds) =
                costs(&problem, Goal::LeastSteps { chunks: 2, rounds: None })[0];
            let least = problem.bounds(2).unwrap().least;
            assert!(
                steps >= least.steps && rounds >= least.rounds,
                "{kind:?} on {}",
                topology.name()
            );
        }
    }
}

#[test]
fn least_steps_match_theory() {
    let cases = [
        ("hubandspoke:8", "broadcast", 1, 3), // Holders double.
        ("hubandspoke:9", "reduce", 1, 4),
        ("hubandspoke:8", "broadcast", 3, 5),
        ("line:2", "broadcast", 70_000, 70_000),
        ("dgx2", "alltoall", 1, 15), // One port.
        ("ring:7", "allgather", 1, 3),
        ("ring:8", "alltoall", 2, 16), // 32 chunks cross 2 links.
        ("line:5", "broadcast", 3, 6), // A pipeline.
        ("star:5", "gather", 2, 2),
        ("line:4", "scan", 1, 3),
    ];
    for (name, collective, chunks, expected) in cases {
        let found = costs(
            &problem(topology(name), collective, &[]),
            Goal::LeastSteps { chunks, rounds: None },
        );
        assert_eq!(found[0].2, expected, "{collective} on {name}");
    }
}

#[test]
fn an_all_reduce_is_refuted_only_if_no_exchange_of_sums_does_it() {
    let square = problem(topology("hubandspoke:4"), "allreduce", &[]);
    // Recursive doubling, which no composition matches.
    assert_eq!(costs(&square, instance((1, 2, 2))), [(1, 2, 2)]);
    assert_eq!(costs(&square, instance((1, 1, 2))), []);
    // One-shot.
    assert_eq!(costs(&square, instance((1, 1, 3))), [(1, 1, 3)]);
}

#[test]
fn a_scan_sums_on_the_way_where_that_is_faster() {
    assert_eq!(
        costs(&problem(topology("hubandspoke:8"), "scan", &[]), instance((1, 3, 3))),
        [(1, 3, 3)]
    );
}

#[test]
fn instances_multiply_the_chunks() {
    for kind in Kind::ALL {
        let problem = problem(topology("ring:4"), kind.name(), roots(kind));
        let outcome =
            problem.search(Goal::LeastSteps { chunks: 2, rounds: None }, &Deadline::new()).unwrap();
        let text = problem.xml(&outcome.plans[0], 3, &Heading::new("three")).unwrap();
        let chunks = |text: &str| {
            oxccl_plan::xml::Document::read(text.as_bytes()).unwrap().plan.shape.chunks_per_segment
        };
        assert_eq!(
            chunks(&text),
            3 * written(&problem, &outcome.plans[0]).shape.chunks_per_segment
        );
    }
}

#[test]
fn a_one_way_line_has_a_broadcast_but_no_reduce() {
    let line = Topology::new("line", 3, |from, to| (to == from + 1).into(), Vec::new()).unwrap();
    assert_eq!(problem(line.clone(), "reduce", &[0]).missing_path(), Some((1, 0)));
    for (collective, roots) in [("broadcast", &[0][..]), ("reduce", &[2]), ("scan", &[])] {
        let problem = problem(line.clone(), collective, roots);
        assert_eq!(costs(&problem, Goal::LeastSteps { chunks: 1, rounds: None }), [(1, 2, 2)]);
    }
}

#[test]
fn problems_past_the_limits_are_refused() {
    let search = |name, cost| {
        problem(topology(name), "alltoall", &[]).search(instance(cost), &AtOnce).map(|o| o.ending)
    };
    let refusal = |name, cost| search(name, cost).unwrap_err().to_string();
    assert!(refusal("dgx1", (u32::MAX, 2, 2)).contains("at most"));
    assert!(refusal("dgx1", (0, 2, 2)).contains("at least 1 chunk"));
    assert!(refusal("dgx1", (1, 3, 2)).contains("fewer rounds than steps"));
    assert!(refusal("dgx1", (1, 2, u32::MAX)).contains("rounds"));
    assert!(refusal("fullyconnected:256", (1, 1, 1)).contains("--hosts"));
    assert_eq!(search("dgx1", (1, 1, 9)), Ok(Ending::Impossible));
}
