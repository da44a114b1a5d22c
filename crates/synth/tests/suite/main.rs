mod collectives;
mod dgx1;
mod exhaustive;
mod files;
mod stitching;

use std::time::{Duration, Instant};

use oxccl_plan::Plan;
use oxccl_plan::xml::{Document, Heading};
use oxccl_synth::{
    Cost, Ending, Goal, Outcome, Pattern, Problem, Schedule, Topology, Watcher, check,
};

/// Turns a search that has gone astray into a failure rather than a hang.
struct Deadline(Instant);

impl Deadline {
    fn new() -> Self {
        Self(Instant::now() + Duration::from_secs(60))
    }
}

impl Watcher for Deadline {
    fn should_stop(&self) -> bool {
        Instant::now() > self.0
    }
}

/// Such as `dgx1` or `ring:4`.
fn topology(name: &str) -> Topology {
    let (name, ranks) =
        name.split_once(':').map_or((name, None), |(name, n)| (name, n.parse().ok()));
    Topology::named(name, ranks).unwrap().unwrap()
}

fn problem(topology: Topology, collective: &str, roots: &[usize]) -> Problem {
    let pattern = Pattern::new(collective.parse().unwrap(), topology.ranks(), roots).unwrap();
    Problem::new(topology, pattern)
}

fn instance((chunks, steps, rounds): (u32, u32, u32)) -> Goal {
    Goal::Instance(Cost { chunks, steps, rounds })
}

/// The plan as a reader of its file gets it, proved right and within its links.
fn written(problem: &Problem, schedule: &Schedule) -> Plan {
    let text = problem.xml(schedule, 1, &Heading::new("test")).unwrap();
    let entry = Document::read(text.as_bytes()).unwrap().verify(String::new()).unwrap();
    assert!(entry.verified.checked);
    check::totals(problem.topology(), &entry.verified.plan, schedule.cost().rounds).unwrap();
    entry.verified.plan.clone()
}

/// The chunks, steps and rounds of each plan found; none if the goal is refuted.
fn costs(problem: &Problem, goal: Goal) -> Vec<(u32, u32, u32)> {
    let Outcome { ending, plans } = problem.search(goal, &Deadline::new()).unwrap();
    let expected = if plans.is_empty() { Ending::Impossible } else { Ending::Reached };
    assert_eq!(
        ending,
        expected,
        "{} on {}: {goal:?}",
        problem.pattern(),
        problem.topology().name()
    );
    let cost = |plan| {
        written(problem, plan);
        let Cost { chunks, steps, rounds } = plan.cost();
        (chunks, steps, rounds)
    };
    plans.iter().map(cost).collect()
}
