//! Compares the solver with a search through all schedules of small random problems. A wrong plan
//! is caught by the verifier, but only this catches a wrong "no plan exists".

use fastrand::Rng;
use oxccl_synth::{Goal, Pattern, Problem, Switch, Topology};

use crate::{costs, instance};

const RANKS: usize = 4;
const STEPS: u32 = 3;

/// For each chunk, a bit for each rank that holds it.
type State = usize;

fn random_topology(rng: &mut Rng) -> Topology {
    let table: Vec<_> = (0..RANKS * RANKS).map(|_| [0, 0, 1, 1, 2][rng.usize(..5)]).collect();
    let symmetry = rng.u8(..3);
    let bandwidth = |from: usize, to: usize| match symmetry {
        0 => table[from * RANKS + to],
        1 => table[(to + RANKS - from) % RANKS],
        _ => table[from ^ to],
    };
    let switches = rng.usize(..3);
    let mut side = || (0..RANKS).filter(|_| rng.bool()).collect();
    let switch = |_| Switch { name: String::new(), from: side(), to: side(), bandwidth: 1 };
    Topology::new("random", RANKS, bandwidth, (0..switches).map(switch).collect()).unwrap()
}

/// Origins and sets of targets, with the chunks of each: four chunks in all, or three.
fn random_flows(rng: &mut Rng) -> (Vec<(usize, u8)>, u32) {
    let (count, chunks) = [(4, 1), (4, 1), (2, 2), (1, 3), (1, 4)][rng.usize(..5)];
    let (rotating, shared) = (rng.bool(), rng.u8(1..8));
    let flow = |nth| {
        let (origin, targets) = if rotating {
            (nth * RANKS / count, shared)
        } else {
            (rng.usize(..RANKS), rng.u8(1..8))
        };
        let shifted = (targets << 1) << origin;
        (origin, (shifted | shifted >> RANKS) & 15)
    };
    ((0..count).map(flow).collect(), chunks)
}

fn pattern(flows: &[(usize, u8)]) -> Pattern {
    let entry = |(nth, &(origin, targets)): (usize, &(usize, u8))| {
        let to: Vec<_> =
            (0..RANKS).filter(|rank| targets >> rank & 1 == 1).map(|rank| [rank, nth]).collect();
        format!(r#"{{"from": [{origin}, {nth}], "to": {to:?}}}"#)
    };
    let entries: Vec<_> = flows.iter().enumerate().map(entry).collect();
    let file = format!(r#"{{"version": 1, "segments": [{}]}}"#, entries.join(","));
    Pattern::read(file.as_bytes(), "random", RANKS).unwrap()
}

/// Goes through every way in which each rank may receive each chunk in one step, or not.
struct Steps<'a> {
    topology: &'a Topology,
    before: State,
    loads: [[u32; RANKS]; RANKS],
    /// For each state, the least rounds that lead to it.
    reached: Vec<u32>,
    spent: u32,
}

impl Steps<'_> {
    fn choose(&mut self, bit: usize, bits: usize, after: State, rounds: u32) {
        if bit == bits {
            self.reached[after] = self.reached[after].min(self.spent + rounds);
            return;
        }
        self.choose(bit + 1, bits, after, rounds);
        let (to, holders) = (bit % RANKS, self.before >> (bit - bit % RANKS));
        for from in (0..RANKS).filter(|from| holders >> to & 1 == 0 && holders >> from & 1 == 1) {
            if self.topology.bandwidth(from, to) > 0 {
                self.loads[from][to] += 1;
                self.choose(bit + 1, bits, after | 1 << bit, rounds.max(self.rounds(from, to)));
                self.loads[from][to] -= 1;
            }
        }
    }

    /// Of one link, and of all switches.
    fn rounds(&self, from: usize, to: usize) -> u32 {
        let switches = self.topology.switches().iter().map(|switch| {
            let sent =
                |&from: &usize| switch.to.iter().map(|&to| self.loads[from][to]).sum::<u32>();
            switch.from.iter().map(sent).sum::<u32>().div_ceil(switch.bandwidth)
        });
        switches.fold(self.loads[from][to].div_ceil(self.topology.bandwidth(from, to)), u32::max)
    }
}

/// For 1 to [`STEPS`] steps, the least rounds.
fn least_rounds(topology: &Topology, chunks: &[(usize, u8)]) -> Vec<Option<u32>> {
    let bits = RANKS * chunks.len();
    let start = chunks.iter().fold(0, |state, chunk| state << RANKS | 1 << chunk.0);
    let goal = chunks.iter().fold(0, |state, chunk| state << RANKS | State::from(chunk.1));
    let reached = (0..1 << bits).map(|state| if state == start { 0 } else { u32::MAX }).collect();
    let mut steps = Steps { topology, before: start, loads: Default::default(), reached, spent: 0 };
    let advance = |_| {
        for (state, spent) in steps.reached.clone().into_iter().enumerate() {
            if spent < u32::MAX {
                (steps.before, steps.spent) = (state, spent);
                steps.choose(0, bits, state, 0);
            }
        }
        let done = steps.reached.iter().enumerate().filter(|(state, _)| state & goal == goal);
        done.map(|(_, &rounds)| rounds).min().filter(|&rounds| rounds < u32::MAX)
    };
    (0..STEPS).map(advance).collect()
}

#[test]
fn the_solver_agrees_with_exhaustive_search() {
    let mut compared = 0;
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let (topology, (flows, chunks)) = (random_topology(&mut rng), random_flows(&mut rng));
        let problem = Problem::new(topology.clone(), pattern(&flows));
        if problem.missing_path().is_some() {
            continue;
        }
        for (steps, least) in (1..).zip(least_rounds(&topology, &flows.repeat(chunks as usize))) {
            let found = costs(&problem, Goal::LeastRounds { chunks, steps: Some(steps) });
            assert_eq!(found.first().map(|cost| cost.2), least, "seed {seed}, {steps} steps");
            if let Some(rounds) = least.filter(|&rounds| rounds >= steps) {
                assert_eq!(
                    costs(&problem, instance((chunks, steps, rounds))).len(),
                    1,
                    "seed {seed}"
                );
                compared += 1;
            }
        }
    }
    assert!(compared > 100, "{compared}");
}
