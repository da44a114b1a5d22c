//! The instances on the DGX-1 whose answers are known from msccl-tools.

use std::cell::{Cell, RefCell};

use oxccl_synth::{Ending, Event, Goal, Problem, Watcher, check};

use crate::{Deadline, costs, instance, problem, topology, written};

fn dgx1(collective: &str) -> Problem {
    problem(topology("dgx1"), collective, &[])
}

#[test]
fn known_instances_are_found() {
    let cases = [
        (
            "allgather",
            &[
                (1, 2, 2),
                (2, 2, 3),
                (2, 3, 3),
                (3, 4, 4),
                (4, 5, 5),
                (5, 6, 6),
                (6, 3, 7),
                (6, 7, 7),
            ][..],
        ),
        ("reducescatter", &[(2, 2, 3), (6, 3, 7)]),
        ("alltoall", &[(1, 2, 3), (1, 3, 3), (3, 2, 8), (3, 8, 8)]),
        ("broadcast", &[(6, 3, 3), (12, 4, 4)]),
        ("allreduce", &[(8, 4, 4), (16, 4, 6), (48, 6, 14)]),
    ];
    for (collective, instances) in cases {
        for &(chunks, steps, rounds) in instances {
            let found = costs(&dgx1(collective), instance((chunks, steps, rounds)));
            let fits = matches!(found[..], [(c, s, r)] if c == chunks && s <= steps && r <= rounds);
            assert!(fits, "{collective} {:?}: {found:?}", (chunks, steps, rounds));
        }
    }
}

#[test]
fn known_instances_are_refuted() {
    for cost in [(1, 1, 1), (2, 2, 2), (3, 2, 4)] {
        assert_eq!(costs(&dgx1("allgather"), instance(cost)), [], "{cost:?}");
    }
}

#[test]
fn the_front_of_all_gather_has_two_points() {
    assert_eq!(
        costs(&dgx1("allgather"), Goal::Pareto { max_chunks: None }),
        [(2, 2, 3), (6, 3, 7)]
    );
}

#[test]
fn least_steps_and_least_rounds() {
    let least = |goal| costs(&dgx1("allgather"), goal)[0];
    assert_eq!(least(Goal::LeastSteps { chunks: 1, rounds: None }), (1, 2, 2));
    assert_eq!(least(Goal::LeastSteps { chunks: 6, rounds: Some(7) }), (6, 3, 7));
    assert_eq!(least(Goal::LeastRounds { chunks: 3, steps: None }), (3, 2, 5));
    assert_eq!(least(Goal::LeastRounds { chunks: 3, steps: Some(3) }).2, 4);
}

#[test]
fn bounds_name_their_bottleneck() {
    let bounds = |collective, chunks| {
        let bounds = dgx1(collective).bounds(chunks).unwrap();
        format!("{}; {}; {}", bounds.least, bounds.rounds_per_chunk, bounds.bottleneck)
    };
    assert_eq!(bounds("allgather", 6), "6 chunks, 2 steps, 7 rounds; 7/6; the links into rank 0");
    assert_eq!(
        bounds("reducescatter", 1),
        "1 chunk, 2 steps, 2 rounds; 7/6; the links out of rank 0"
    );
    assert_eq!(
        bounds("alltoall", 3),
        "3 chunks, 2 steps, 8 rounds; 8/3; the links between ranks 0-3 and the rest"
    );
    assert_eq!(bounds("allreduce", 48), "48 chunks, 2 steps, 14 rounds; 7/24; all links together");
}

/// Stops the search as soon as the solver starts, if `impatient`.
#[derive(Default)]
struct Recorder {
    impatient: bool,
    stop: Cell<bool>,
    symmetries: RefCell<Vec<usize>>,
}

impl Watcher for Recorder {
    fn should_stop(&self) -> bool {
        self.stop.get()
    }

    fn notice(&self, event: Event) {
        if let Event::Solving { symmetries, .. } = event {
            self.symmetries.borrow_mut().push(symmetries);
            self.stop.set(self.impatient);
        }
    }
}

#[test]
fn symmetry_finds_plans_but_only_the_full_problem_refutes() {
    let tried = |cost| {
        let recorder = Recorder::default();
        let ending = dgx1("allgather").search(instance(cost), &recorder).unwrap().ending;
        (ending, recorder.symmetries.take())
    };
    assert_eq!(tried((6, 3, 7)), (Ending::Reached, vec![4]));
    let (ending, symmetries) = tried((3, 2, 4));
    assert_eq!((ending, symmetries[0], symmetries.last()), (Ending::Impossible, 4, Some(&1)));
}

#[test]
fn a_stopped_search_gives_a_sound_plan_and_claims_nothing() {
    let problem = dgx1("allgather");
    for goal in [instance((3, 2, 4)), instance((6, 3, 7)), Goal::Pareto { max_chunks: None }] {
        let outcome =
            problem.search(goal, &Recorder { impatient: true, ..Recorder::default() }).unwrap();
        assert_eq!(outcome.ending, Ending::Stopped, "{goal:?}");
        written(&problem, &outcome.plans[0]);
    }
}

#[test]
fn the_capacity_check_catches_overloads() {
    let problem = dgx1("allgather");
    let schedule = &problem.search(instance((6, 3, 7)), &Deadline::new()).unwrap().plans[0];
    let plan = written(&problem, schedule);
    let fault = |result: Result<(), check::Overload>| result.unwrap_err().to_string();
    assert_eq!(
        fault(check::totals(problem.topology(), &plan, 6)),
        "the link from rank 0 to rank 1 carries 14 chunks, with room for 12"
    );
    assert!(
        fault(check::capacities(&topology("fullyconnected:8"), schedule, &plan, 1))
            .starts_with("in step 0, the link")
    );
    assert!(
        fault(check::totals(&topology("hubandspoke:8"), &plan, 14))
            .starts_with("switch \"rank 0 out\" carries 42")
    );
    assert!(fault(check::totals(&topology("ring:8"), &plan, 99)).ends_with("with room for 0"));
    assert!(
        fault(check::capacities(problem.topology(), schedule, &plan, 2))
            .contains("not send what was scheduled")
    );
}
