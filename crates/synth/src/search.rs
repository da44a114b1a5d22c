//! What to ask the solver next: one instance, the least steps or rounds, or the Pareto front.
//!
//! Every search starts from greedy plans and goes over its open instances again and again with
//! rising effort, so that one hard instance does not keep easy gains waiting.

use std::collections::HashSet;
use std::sync::OnceLock;

use oxccl_plan::{Collective, Shape};
use oxccl_planner::Bound;

use crate::route::{Demand, Flow};
use crate::sat::{Effort, Verdict};
use crate::solver::{Phases, Solver};
use crate::topology::FAR;
use crate::{
    Bounds, Cluster, Cost, Event, Invalid, Pattern, Ratio, Schedule, Topology, Watcher, ensure,
    stitch,
};

/// Chunks read or delivered on all ranks. The verifier's limits are not far above.
const MAX_SIZE: u64 = 1 << 19;
/// Limits the same size times the ranks, since greedy plans take time in proportion to that.
const MAX_SOLVED_SIZE: u64 = 1 << 22;
const MAX_ROUNDS: u32 = 1 << 16;
const MAX_STEPS: u32 = 1 << 10;
const MAX_FRONT_CHUNKS: u32 = 256;
/// The front goes at least up to so many times the natural chunk count.
const FRONT_MULTIPLES: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Asks for any plan within this cost.
    Instance(Cost),
    /// The least steps within `rounds`, or with steps of one round each.
    LeastSteps { chunks: u32, rounds: Option<u32> },
    /// The least rounds within `steps`, or within the least steps.
    LeastRounds { chunks: u32, steps: Option<u32> },
    /// Asks, for each number of steps, for the least rounds per chunk. By default the chunk counts
    /// go up to the first that could reach the bound.
    Pareto { max_chunks: Option<u32> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The plans meet the goal.
    Reached,
    /// No plan meets the goal.
    Impossible,
    /// The watcher said so. The plans are the best so far, and may miss the goal.
    Stopped,
    /// The question stays open, since what remains is past the solver's limit on size.
    TooLarge,
}

#[derive(Debug)]
pub struct Outcome {
    pub ending: Ending,
    /// An impossible goal has no plan, a front has several, and any other goal has one.
    pub plans: Vec<Schedule>,
}

pub struct Problem {
    topology: Topology,
    pattern: Pattern,
    optimum: OnceLock<Option<Bound>>,
}

impl Problem {
    pub fn new(topology: Topology, pattern: Pattern) -> Self {
        assert_eq!(topology.ranks(), pattern.ranks, "the collective is for this topology");
        Self { topology, pattern, optimum: OnceLock::new() }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// Two ranks between which data must flow but cannot, if there are any. Then nothing else may
    /// be asked of the problem.
    pub fn missing_path(&self) -> Option<(usize, usize)> {
        self.pattern.terms(1).iter().find_map(|term| {
            let from = term.inputs[0].rank;
            let distances = self.topology.distances_from(from);
            term.outputs.iter().find(|to| distances[to.rank] == FAR).map(|to| (from, to.rank))
        })
    }

    /// The highest bandwidth that a plan could have, for a standard collective.
    pub fn optimum(&self) -> Option<&Bound> {
        let (collective, root) = (self.pattern.collective(), self.pattern.root());
        let find = || oxccl_planner::bound(&self.topology.graph(), collective, root).ok();
        self.optimum.get_or_init(find).as_ref()
    }

    pub fn bounds(&self, chunks: u32) -> Result<Bounds, Invalid> {
        let Self { topology, pattern, .. } = self;
        self.check_size(chunks, MAX_SIZE)?;
        if let Some((from, to)) = self.missing_path() {
            return Err(Invalid(format!("no path leads from rank {from} to rank {to}")));
        }
        let classes = |flows: Option<Vec<Flow>>| Demand::new(&flows.unwrap_or_default()).classes;
        let terms = || classes(Phases::unsummed(pattern, 1).spreading);
        let collective = pattern.collective();
        let Some(optimum) = self.optimum() else {
            return Ok(match pattern.is_scan() {
                true => Bounds::of_scan(topology, &terms(), chunks),
                false => {
                    let flows = classes(Phases::usual(pattern, chunks).spreading);
                    Bounds::of_flows(topology, &flows, chunks)
                }
            });
        };
        let (ranks, root) = (pattern.ranks as u32, pattern.root());
        let segments = Shape { collective, ranks, chunks_per_segment: 1, root }.widest_segments();
        if collective == Collective::AllReduce {
            return Ok(Bounds::of_optimum(topology, &terms(), chunks, optimum, segments));
        }
        // Sums travel as copies would on the reversed links.
        let Phases { summing, spreading, .. } = Phases::usual(pattern, chunks);
        let reversed = summing.is_some().then(|| topology.reversed());
        let (topology, flows) = (reversed.as_ref().unwrap_or(topology), summing.or(spreading));
        let flows = classes(flows);
        let mut bounds = Bounds::of_optimum(topology, &flows, chunks, optimum, segments);
        bounds.add_delays(topology, &flows);
        Ok(bounds)
    }

    /// The rounds per chunk that a plan's busiest link or switch needs, once passes overlap.
    pub fn pace(&self, schedule: &Schedule) -> Ratio {
        let Topology { limits, limits_of_link, .. } = &self.topology;
        let mut loads = vec![0; limits.len()];
        for transfer in &schedule.routing.transfers {
            let link = self.topology.link(transfer.from, transfer.to).expect("it keeps to links");
            limits_of_link[link].iter().for_each(|&limit| loads[limit] += 1);
        }
        let chunks = u64::from(schedule.chunks);
        let paces = limits.iter().zip(loads);
        let paces =
            paces.map(|(limit, load)| Ratio::new(load, u64::from(limit.bandwidth) * chunks));
        paces.max().expect("a topology with a plan has a link")
    }

    /// For an all-reduce, only [`Goal::Instance`] looks beyond composed plans.
    pub fn search(&self, goal: Goal, watcher: &dyn Watcher) -> Result<Outcome, Invalid> {
        let (chunks, steps, rounds) = match goal {
            Goal::Pareto { max_chunks } => return self.front(max_chunks, watcher),
            Goal::Instance(Cost { chunks, steps, rounds }) => (chunks, Some(steps), Some(rounds)),
            Goal::LeastSteps { chunks, rounds } => (chunks, None, rounds),
            Goal::LeastRounds { chunks, steps } => (chunks, steps, None),
        };
        ensure!(
            steps.is_none_or(|n| (1..=MAX_STEPS).contains(&n)),
            "a plan has 1 to {MAX_STEPS} steps"
        );
        ensure!(
            rounds.is_none_or(|n| (1..=MAX_ROUNDS).contains(&n)),
            "a plan has 1 to {MAX_ROUNDS} rounds"
        );
        ensure!(
            steps.zip(rounds).is_none_or(|(s, r)| s <= r),
            "a step takes a round or more, so there cannot be fewer rounds than steps"
        );
        self.check_solvable(chunks)?;
        let least = self.bounds(chunks)?.least;
        if steps.is_some_and(|n| n < least.steps) || rounds.is_some_and(|n| n < least.rounds) {
            return Ok(Outcome { ending: Ending::Impossible, plans: Vec::new() });
        }
        let thorough = matches!(goal, Goal::Instance(_));
        let solver = Solver::new(&self.topology, &self.pattern, chunks, thorough, watcher);
        let cost = |steps, rounds| Cost { chunks, steps, rounds };
        let known: Vec<_> = solver.known().iter().map(Schedule::cost).collect();
        let fewest_steps = known.iter().map(|cost| cost.steps).min();
        let enough = known.iter().map(|cost| cost.rounds).max().expect("there is a greedy plan");
        let (range, instance): (_, &dyn Fn(u32) -> Cost) = match (goal, rounds) {
            (Goal::Instance(instance), _) => (0..=0, &move |_| instance),
            (Goal::LeastSteps { .. }, Some(rounds)) => {
                (least.steps..=rounds, &move |n| cost(n, rounds))
            }
            (Goal::LeastSteps { .. }, None) => (least.rounds..=enough, &|n| cost(n, n)),
            _ => {
                let steps = steps.or(fewest_steps).expect("there is a greedy plan");
                (least.rounds..=enough, &move |n| cost(steps.min(n), n))
            }
        };
        Ok(minimise(&solver, range, instance, watcher))
    }

    /// Solves each phase for one host of `cluster`, whose topology is this problem's.
    pub fn stitch(
        &self,
        cluster: &Cluster,
        chunks: u32,
        watcher: &dyn Watcher,
    ) -> Result<Outcome, Invalid> {
        assert_eq!(cluster.whole.ranks(), self.pattern.ranks, "the collective is for this cluster");
        let terms = if self.pattern.is_scan() { self.pattern.ranks as u64 } else { 1 };
        self.check_size(
            chunks,
            (MAX_SIZE.min(MAX_SOLVED_SIZE * 8 / cluster.host.ranks() as u64)) / terms,
        )?;
        let phases = Phases::usual(&self.pattern, chunks);
        let route = |cluster: &Cluster, flows: &Option<Vec<Flow>>| {
            flows.as_ref().map(|flows| stitch::route(cluster, flows, chunks, watcher)).transpose()
        };
        let summing = route(&cluster.reversed(), &phases.summing)?;
        let spreading = route(cluster, &phases.spreading)?;
        let joined = phases.join(chunks, summing.as_ref(), spreading.as_ref());
        let plans = vec![Schedule { host_size: Some(cluster.host.ranks()), ..joined }];
        Ok(Outcome {
            ending: if watcher.should_stop() { Ending::Stopped } else { Ending::Reached },
            plans,
        })
    }

    fn check_solvable(&self, chunks: u32) -> Result<(), Invalid> {
        let ranks = self.pattern.ranks as u64;
        let terms = if self.pattern.is_scan() { ranks } else { 1 };
        let degree = (self.topology.links.len() as u64 / ranks).max(8);
        self.check_size(chunks, MAX_SIZE.min(MAX_SOLVED_SIZE * 16 / (ranks * degree)) / terms)
    }

    fn check_size(&self, chunks: u32, limit: u64) -> Result<(), Invalid> {
        let (pattern, most) = (&self.pattern, limit / self.pattern.size());
        let ranks = pattern.ranks;
        ensure!(chunks > 0, "a segment has at least 1 chunk");
        ensure!(
            most > 0,
            "{pattern} on {ranks} ranks is too large to solve whole: stitch it with --hosts"
        );
        ensure!(
            u64::from(chunks) <= most,
            "{pattern} on {ranks} ranks can have at most {most} chunks, not {chunks}"
        );
        Ok(())
    }

    fn front(&self, max_chunks: Option<u32>, watcher: &dyn Watcher) -> Result<Outcome, Invalid> {
        let natural = self.pattern.natural_chunks();
        let bounds = self.bounds(natural)?;
        let floor = bounds.rounds_per_chunk;
        let reaching =
            Ratio::new(floor.numerator * u64::from(natural), floor.denominator).denominator;
        // Each of an all-reduce's two phases must come out even.
        let multiples = if natural > 1 && self.pattern.ranks > 2 { 2 * reaching } else { reaching };
        // Where no front could reach the bound, there is no call to go far.
        let multiples = if reaching > MAX_FRONT_CHUNKS.into() { 0 } else { multiples };
        let default =
            (multiples.max(FRONT_MULTIPLES) * u64::from(natural)).min(MAX_FRONT_CHUNKS.into());
        let max_chunks = max_chunks.unwrap_or(default as u32);
        ensure!(
            max_chunks <= MAX_FRONT_CHUNKS,
            "the front goes up to at most {MAX_FRONT_CHUNKS} chunks"
        );
        self.check_solvable(max_chunks)?;

        let unit = natural.min(max_chunks);
        let (mut front, mut solvers) = (Front::default(), Vec::new());
        for chunks in (unit..=max_chunks).step_by(unit as usize) {
            let solver = Solver::new(&self.topology, &self.pattern, chunks, false, watcher);
            solver.known().into_iter().for_each(|plan| front.offer(plan));
            solvers.push((self.bounds(chunks)?.least, solver.only_usual()));
            if watcher.should_stop() {
                break;
            }
        }
        front.0.iter().for_each(|plan| watcher.notice(Event::Greedy(plan.cost())));
        let mut refuted = HashSet::new();
        for effort in Effort::rising() {
            let (mut open, mut too_large) = (false, false);
            for steps in bounds.least.steps..=MAX_STEPS {
                // No plan of this many steps has fewer rounds per chunk.
                let shortest = floor.max(Ratio::new(steps.into(), max_chunks.into()));
                if front.ratio(steps).is_some_and(|best| best <= shortest) {
                    break;
                }
                for (least, solver) in &solvers {
                    while let Some(cost) =
                        front.next_instance(*least, steps).filter(|cost| !refuted.contains(cost))
                    {
                        match solver.decide(cost, effort) {
                            Verdict::Found(plan) => {
                                watcher.notice(Event::Found(plan.cost()));
                                front.offer(plan);
                                continue;
                            }
                            Verdict::Refuted => drop(refuted.insert(cost)),
                            Verdict::Open => open = true,
                            Verdict::TooLarge => too_large = true,
                        }
                        break;
                    }
                }
            }
            let ending = match () {
                () if watcher.should_stop() => Ending::Stopped,
                () if open => continue,
                () if too_large => Ending::TooLarge,
                () => Ending::Reached,
            };
            return Ok(Outcome { ending, plans: front.0 });
        }
        unreachable!("effort rises for ever")
    }
}

/// Plans by rising steps and falling rounds per chunk.
#[derive(Default)]
struct Front(Vec<Schedule>);

impl Front {
    /// The least rounds per chunk within `steps`.
    fn ratio(&self, steps: u32) -> Option<Ratio> {
        let costs = self.0.iter().map(Schedule::cost);
        costs.filter(|cost| cost.steps <= steps).map(Cost::rounds_per_chunk).min()
    }

    fn offer(&mut self, plan: Schedule) {
        let (steps, ratio) = (plan.cost().steps, plan.cost().rounds_per_chunk());
        if self.ratio(steps).is_none_or(|best| ratio < best) {
            self.0.retain(|old| old.cost().steps < steps || old.cost().rounds_per_chunk() < ratio);
            self.0.push(plan);
            self.0.sort_by_key(|plan| plan.cost().steps);
        }
    }

    /// The easiest instance with `steps` and the chunks of `least` that would improve the front.
    fn next_instance(&self, least: Cost, steps: u32) -> Option<Cost> {
        let best = self.ratio(steps)?;
        let rounds = ((best.numerator * u64::from(least.chunks) - 1) / best.denominator) as u32;
        (rounds >= steps.max(least.rounds)).then_some(Cost { steps, rounds, ..least })
    }
}

/// Finds the first number in `range` whose instance has a plan. Later ones are no harder.
fn minimise(
    solver: &Solver,
    range: std::ops::RangeInclusive<u32>,
    instance: &dyn Fn(u32) -> Cost,
    watcher: &dyn Watcher,
) -> Outcome {
    let (mut low, last) = range.into_inner();
    let first_fit = |plan: &Schedule, from| (from..=last).find(|&n| plan.cost().fits(instance(n)));
    let excess = |plan: &Schedule| {
        let (cost, goal) = (plan.cost(), instance(last));
        cost.steps.saturating_sub(goal.steps) + cost.rounds.saturating_sub(goal.rounds)
    };
    let rank = |plan: &Schedule| {
        (excess(plan), first_fit(plan, low), plan.cost().steps, plan.cost().rounds)
    };
    let mut best = solver.known().into_iter().min_by_key(rank).expect("there is a greedy plan");
    watcher.notice(Event::Greedy(best.cost()));
    // The first number known to have a plan.
    let mut high = first_fit(&best, low).unwrap_or(last + 1);
    let mut efforts = Effort::rising();
    while low < high {
        let effort = efforts.next().expect("effort rises for ever");
        // The bound is often reached, so it is tried first. Then comes a binary search.
        let (mut untried, mut next, mut open) = (low, low, false);
        while untried < high && !watcher.should_stop() {
            match solver.decide(instance(next), effort) {
                Verdict::Found(plan) => {
                    watcher.notice(Event::Found(plan.cost()));
                    high = first_fit(&plan, low).expect("it fits the instance");
                    best = plan;
                }
                Verdict::Refuted => {
                    watcher.notice(Event::Refuted(instance(next)));
                    (low, untried) = (next + 1, next + 1);
                }
                verdict => {
                    open |= matches!(verdict, Verdict::Open);
                    untried = next + 1;
                }
            }
            next = untried.midpoint(high.min(2 * untried + 2)).min(high.saturating_sub(1));
        }
        if low < high && (watcher.should_stop() || !open) {
            let ending = if watcher.should_stop() { Ending::Stopped } else { Ending::TooLarge };
            return Outcome { ending, plans: vec![best] };
        }
    }
    match high <= last {
        true => Outcome { ending: Ending::Reached, plans: vec![best] },
        false => Outcome { ending: Ending::Impossible, plans: Vec::new() },
    }
}
