//! `oxccl synth`: from a topology to a verified plan.

mod bandwidth;
pub mod input;
mod progress;
mod sizes;

use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::PathBufValueParser;
use oxccl_plan::xml::{Dialect, Heading};
use oxccl_plan::{Collective, Protocol, Shape};
use oxccl_synth::{Bounds, Cost, Ending, Goal, Kind, Problem, Schedule, Topology, Watcher};

use crate::completions::offering;
use crate::destination::Destination;
use crate::rating::{Share, Target};
use crate::{Outcome, printable};
use input::ClusterArgs;
use progress::Progress;
use sizes::{Sizes, Time};

const NO_PLAN: u8 = 1;
const BAD_USAGE: u8 = 2;
const UNFINISHED: u8 = 3;
/// Another plan counts as better from so many thousandths of the optimum more.
const BETTER: u64 = 10;
/// With more ranks, planning only to compare would take seconds.
const MAX_COMPARED_RANKS: u32 = 128;

/// Find the best plan for a topology, or prove that there is none
///
/// In a step, a chunk makes one hop. A step lasts one round or more, and in a round a link carries
/// as many chunks as its bandwidth. So steps measure latency, and rounds per chunk the time of a
/// large call. With --steps it solves that instance, and otherwise finds the least steps.
/// With --bandwidth it packs trees instead, which is fast and suits large calls.
///
/// Exits with 0 on success, 1 if no such plan exists, 2 on bad usage, and 3 if it was stopped; it
/// then writes the best plan so far.
#[derive(clap::Args)]
pub struct Args {
    /// A machine, a shape (with -n), `local` for this machine's GPUs, or a file
    #[arg(value_parser = offering(Topology::NAMES.into_iter().chain([input::LOCAL]), PathBufValueParser::new()))]
    topology: PathBuf,
    /// A name, or a JSON file
    #[arg(value_parser = offering(Kind::ALL.map(Kind::name), PathBufValueParser::new()))]
    collective: PathBuf,
    /// Ranks of a shape, or of each host
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// The root, or with commas those of a multi-root collective [default: 0]
    #[arg(long, visible_alias = "roots", value_name = "RANK", value_delimiter = ',')]
    root: Vec<usize>,
    /// The file to write, or with --pareto a directory [default: only report]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Stop after so long, as on Ctrl-C
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    goal: GoalArgs,
    #[command(flatten, next_help_heading = "Large calls")]
    large: bandwidth::Args,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    file: FileArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What to look for")]
struct GoalArgs {
    /// Chunks of each rank's data, or for alltoall of each peer's; with --pareto or --bandwidth,
    /// the most [default: 1; for allreduce, the ranks; with --bandwidth, 128]
    #[arg(short, long, value_name = "C")]
    chunks: Option<u32>,
    /// The most steps [default: the least that are possible]
    #[arg(short, long, value_name = "S")]
    steps: Option<u32>,
    /// The most rounds [default: one for each step]
    #[arg(short, long, value_name = "R")]
    rounds: Option<u32>,
    /// Let steps be long, and find the least rounds
    #[arg(long, conflicts_with = "rounds")]
    least_rounds: bool,
    /// Find every plan that none beats in both steps and rounds per chunk
    #[arg(long, conflicts_with_all = ["steps", "rounds", "least_rounds"])]
    pareto: bool,
    /// Only print the lower bounds
    #[arg(long, conflicts_with_all = ["steps", "rounds", "least_rounds", "pareto", "output"])]
    bounds: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The file")]
struct FileArgs {
    /// Copies of the plan that run side by side, each on its share of the data
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    instances: u32,
    /// How links carry the plan's messages
    #[arg(long, default_value = "Simple", value_parser = offering(Protocol::ALL.map(Protocol::name), Protocol::from_str))]
    protocol: Protocol,
    /// The runtime that is to load it
    #[arg(long, default_value = "oxccl", value_parser = offering(["oxccl", "msccl", "rccl"], Dialect::from_str))]
    dialect: Dialect,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().and_then(|n| Duration::try_from_secs_f64(n).ok());
    seconds.ok_or("expected a number of seconds")
}

/// Here exit code 1 is a proof, so no error may have it.
pub fn run(args: &Args) -> Outcome {
    let mut report = String::new();
    let code = synthesise(args, &mut report).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "oxccl: {}", printable(&error.to_string()));
        BAD_USAGE
    });
    // The files and the exit code hold, whether or not anyone reads this.
    let _ = io::stdout().write_all(report.as_bytes());
    Ok(code.into())
}

fn synthesise(args: &Args, report: &mut String) -> Result<u8, Box<dyn Error>> {
    let mut say = |line: String| report.extend([&printable(&line), "\n"]);
    let host = input::topology(&args.topology, args.ranks)?;
    let cluster = args.cluster.around(&host)?;
    let topology = cluster.as_ref().map_or(host, |cluster| cluster.topology().clone());
    let pattern = input::pattern(&args.collective, topology.ranks(), &args.root)?;
    let chunks = args.goal.chunks.unwrap_or(pattern.natural_chunks());
    let title = format!("{pattern} on {}", topology.name());
    let problem = Problem::new(topology, pattern);
    if let Some((from, to)) = problem.missing_path() {
        say(format!("no plan exists: no path leads from rank {from} to rank {to}"));
        return Ok(NO_PLAN);
    }
    if args.large.bandwidth {
        return plan_for_bandwidth(args, &problem, &mut say);
    }
    let bounds = problem.bounds(chunks)?;
    if args.goal.bounds {
        say(format!("{title} {}", describe_bounds(&bounds)));
        return Ok(0);
    }

    // Fail now, rather than after a long search.
    args.file.dialect.spelling(problem.pattern().collective())?;
    let output = Output::prepare(args)?;
    let goal = args.goal.goal(chunks);
    let progress = Progress::start("making greedy plans", args.timeout, args.quiet)?;
    let stitched = cluster.as_ref().filter(|_| goal == Goal::LeastSteps { chunks, rounds: None });
    let outcome = match stitched {
        Some(cluster) => problem.stitch(cluster, chunks, &progress)?,
        None => problem.search(goal, &progress)?,
    };
    let cause = progress.finish();

    say(format!("{title} {}", describe_bounds(&bounds)));
    let composed = problem.pattern().collective() == Collective::AllReduce
        && !matches!(goal, Goal::Instance(_));
    let among = if composed { " among composed plans" } else { "" };
    let (verdict, code) = match (outcome.ending, goal) {
        (Ending::Reached, _) if stitched.is_some() => ("stitched from local solutions".into(), 0),
        (Ending::Reached, Goal::Instance(cost)) => (format!("found a plan within {cost}"), 0),
        (Ending::Reached, Goal::LeastSteps { rounds: None, .. }) => {
            (format!("found the least steps of one round each{among}"), 0)
        }
        (Ending::Reached, Goal::LeastSteps { .. }) => (format!("found the least steps{among}"), 0),
        (Ending::Reached, Goal::LeastRounds { .. }) => {
            (format!("found the least rounds{among}"), 0)
        }
        (Ending::Reached, Goal::Pareto { .. }) => (format!("found the Pareto front{among}"), 0),
        (Ending::Impossible, Goal::Instance(cost)) => {
            (format!("no plan exists with {cost}"), NO_PLAN)
        }
        (Ending::Impossible, _) => {
            (format!("no plan exists within the given limit{among}"), NO_PLAN)
        }
        (Ending::Stopped, _) => {
            (format!("{cause}; the best so far, which may miss the goal:"), UNFINISHED)
        }
        (Ending::TooLarge, _) => (
            "too large for the solver; the best so far, which may miss the goal:".into(),
            UNFINISHED,
        ),
    };
    say(verdict);
    if !outcome.plans.is_empty() {
        write_found(args, &problem, &bounds, &outcome.plans, &output, &mut say)?;
    }
    Ok(code)
}

/// Writes what the solver found, each plan for the sizes at which it is the fastest.
fn write_found(
    args: &Args,
    problem: &Problem,
    bounds: &Bounds,
    plans: &[Schedule],
    output: &Output,
    say: &mut impl FnMut(String),
) -> Result<(), Box<dyn Error>> {
    let (target, pattern) = (Target::of(problem.topology()), problem.pattern());
    let share = |plan| Share(bounds.rounds_per_chunk.per_mille_of(problem.pace(plan)));
    let best = plans.iter().map(share).max().expect("there is a plan");
    // Rivals are worth a look only if they could be better.
    let optimum = problem.optimum().filter(|_| best.0 + BETTER <= 1000);
    let (collective, ranks, root) = (pattern.collective(), target.graph.ranks(), pattern.root());
    let segments = Shape { collective, ranks, chunks_per_segment: 1, root }.widest_segments();
    let unit = f64::from(problem.topology().slowest()) / f64::from(segments);
    let time = |steps, rounds_per_chunk: f64| Time { steps, per_byte: unit * rounds_per_chunk };
    let times = plans.iter().map(Schedule::cost);
    let times = times.map(|cost| time(cost.steps, cost.rounds_per_chunk().to_f64()));
    let mut sizes = sizes::share_out(&times.collect::<Vec<_>>());
    let builtin = optimum.and_then(|optimum| target.best_builtin(collective, root, optimum));
    if let Some((builtin, theirs)) = builtin.filter(|(_, theirs)| theirs.0 >= best.0 + BETTER) {
        let at = |steps, share: Share| {
            time(steps, bounds.rounds_per_chunk.to_f64() * 1000.0 / share.0.max(1) as f64)
        };
        let (last, load) = (plans.len() - 1, builtin.load());
        let theirs = at((load.local.hops + load.network.hops) as u32, theirs);
        sizes[last] = sizes::yielding(&sizes[last], at(plans[last].cost().steps, best), theirs);
    }
    for (plan, sizes) in plans.iter().zip(sizes) {
        let cost @ Cost { chunks, steps, rounds } = plan.cost();
        let heading =
            heading(args, problem, &target, &format!("c{chunks}_s{steps}_r{rounds}"), sizes);
        let name =
            output.write(&heading.name, &problem.xml(plan, args.file.instances, &heading)?)?;
        say(format!("{name}{}", describe_plan(cost, bounds, args.goal.pareto)));
        describe_use(problem, share(plan), &bounds.bottleneck, &heading)
            .into_iter()
            .for_each(&mut *say);
    }
    match optimum {
        Some(_) if ranks > MAX_COMPARED_RANKS => {
            say("for large calls, --bandwidth may do better".into());
        }
        Some(optimum) => {
            let (_, share, _) = args.large.plan(&target, optimum, None, &|| false);
            if share.0 >= best.0 + BETTER {
                say(format!("for large calls, --bandwidth would reach {share}"));
            }
        }
        None => {}
    }
    Ok(())
}

fn plan_for_bandwidth(
    args: &Args,
    problem: &Problem,
    say: &mut impl FnMut(String),
) -> Result<u8, Box<dyn Error>> {
    let (target, pattern) = (Target::of(problem.topology()), problem.pattern());
    if args.goal.chunks == Some(0) {
        return Err("a segment has at least 1 chunk".into());
    }
    let most = bandwidth::MAX_ALL_TO_ALL_RANKS;
    if pattern.collective() == Collective::AllToAll && target.graph.ranks() > most {
        return Err(format!("--bandwidth plans an alltoall for at most {most} ranks").into());
    }
    args.file.dialect.spelling(pattern.collective())?;
    let progress = Progress::start("packing trees", args.timeout, args.quiet)?;
    let optimum = problem.optimum();
    let optimum = optimum.ok_or(format!("--bandwidth plans NCCL's collectives, not {pattern}"))?;
    let output = Output::prepare(args)?;
    let should_stop = || progress.should_stop();
    let (planned, share, is_near) =
        args.large.plan(&target, optimum, args.goal.chunks, &should_stop);
    let (was_stopped, cause) = (should_stop(), progress.finish());
    let (chunks, depth) = (planned.plan.shape.chunks_per_segment, planned.depth);
    let blocks = planned.plan.programs.iter().map(|program| program.blocks.len()).max();
    let sizes = bandwidth::sizes(&planned);
    let heading = heading(args, problem, &target, &format!("c{chunks}"), sizes);
    let name = output.write(&heading.name, &bandwidth::xml(planned, &heading)?)?;
    let rate = optimum.rate.to_f64();
    let rate = match problem.topology().megabits() {
        Some(unit) => format!("{:.0} Mbit/s", rate * f64::from(unit)),
        None => format!("{rate:.3}"),
    };
    say(format!("{pattern} on {} has a bandwidth of at most {rate}", target.name));
    let blocks = count(blocks.unwrap_or(0), "thread block");
    say(format!("{name}{}, {}, {blocks}", count(chunks, "chunk"), count(depth, "hop")));
    describe_use(problem, share, &optimum.cut, &heading).into_iter().for_each(&mut *say);
    if !is_near && was_stopped {
        say(format!("{cause}; that is the best plan so far"));
        return Ok(UNFINISHED);
    } else if !is_near {
        // A search that stayed far below the limit on chunks was ended by something else.
        let is_limited = 2 * chunks > args.goal.chunks.unwrap_or(bandwidth::MAX_CHUNKS);
        let advice = if is_limited { "; more --chunks may help" } else { "" };
        say(format!("no plan within the tolerance was found{advice}"));
    }
    Ok(0)
}

fn heading(args: &Args, problem: &Problem, target: &Target, suffix: &str, bytes: Sizes) -> Heading {
    // Names come from files, and end up in a path.
    let plain = |name: &str| {
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
        name.chars().take(24).map(plain).collect::<String>()
    };
    let name =
        format!("{}_{}_{suffix}", plain(&problem.pattern().to_string()), plain(&target.name));
    let FileArgs { protocol, dialect, .. } = args.file;
    let layout = target.layout.clone().map(Arc::new);
    Heading { protocol, dialect, bytes, layout, ..Heading::new(name) }
}

fn describe_use(problem: &Problem, share: Share, cut: &str, heading: &Heading) -> [String; 2] {
    // A custom collective's bound comes from counting, and may lie far above any plan.
    let whole = if problem.optimum().is_some() { "optimum" } else { "bound" };
    let hosts = heading.layout.as_ref().map_or(String::new(), |layout| format!(", for {layout}"));
    let sizes = sizes::describe(&heading.bytes);
    [format!("  {share} of the {whole}, set by {cut}"), format!("  serves {sizes}{hosts}")]
}

fn describe_bounds(bounds: &Bounds) -> String {
    let Cost { chunks, steps, rounds } = bounds.least;
    format!(
        "needs at least {} and {} per chunk ({}); with {}, {}",
        count(steps, "step"),
        count(bounds.rounds_per_chunk, "round"),
        bounds.bottleneck,
        count(chunks, "chunk"),
        count(rounds, "round")
    )
}

/// The plans of a front differ in their chunks, so only rounds per chunk compare.
fn describe_plan(cost: Cost, bounds: &Bounds, is_front: bool) -> String {
    let excess = cost.rounds_per_chunk().to_f64() / bounds.rounds_per_chunk.to_f64() - 1.0;
    let rounds = match is_front {
        true => format!("{:.0}% in rounds per chunk", 100.0 * excess),
        false => count(cost.rounds - bounds.least.rounds, "round"),
    };
    format!(
        "{cost}; above the bounds by {} and {rounds}",
        count(cost.steps - bounds.least.steps, "step")
    )
}

fn count(number: impl ToString, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

impl GoalArgs {
    fn goal(&self, chunks: u32) -> Goal {
        let Self { steps, rounds, .. } = *self;
        match steps {
            _ if self.pareto => Goal::Pareto { max_chunks: self.chunks },
            _ if self.least_rounds => Goal::LeastRounds { chunks, steps },
            Some(steps) => Goal::Instance(Cost { chunks, steps, rounds: rounds.unwrap_or(steps) }),
            None => Goal::LeastSteps { chunks, rounds },
        }
    }
}

enum Output<'a> {
    Nowhere,
    File(Destination),
    Directory(&'a Path),
}

impl<'a> Output<'a> {
    fn prepare(args: &'a Args) -> Result<Self, String> {
        let Some(path) = &args.output else { return Ok(Self::Nowhere) };
        if !args.goal.pareto {
            return Destination::new(path, &[&args.topology, &args.collective]).map(Self::File);
        }
        std::fs::create_dir_all(path)
            .map_err(|error| format!("cannot make the directory {}: {error}", path.display()))?;
        Destination::new(&path.join(".probe"), &[]).map(|_| Self::Directory(path))
    }

    /// Gives the start of the plan's line in the report.
    fn write(&self, name: &str, text: &str) -> Result<String, Box<dyn Error>> {
        let destination = match self {
            Self::Nowhere => return Ok(String::new()),
            Self::File(destination) => destination,
            Self::Directory(folder) => &Destination::new(&folder.join(format!("{name}.xml")), &[])?,
        };
        destination.write(text)?;
        Ok(format!("{}: ", destination.path().display()))
    }
}
