//! `oxccl tune`: times every way to serve a call, and writes the winners as a table.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use oxccl::inspect::control::LaunchInfo;
use oxccl_plan::DataType;
use oxccl_plan::Signature;
use oxccl_plan::catalog::Entry;
use oxccl_plan::registry::{HostCounts, Offer, Recipe, Row, Source, write_table};
use oxccl_plan::select::{Origin, Selector};
use oxccl_plan::{Collective, Placement};

use super::launch;
use super::library::Communicator;
use super::team::Team;
use super::workload::{Operation, Workload};
use super::{Result, measure, read_plan, sizes, usage_error};
use crate::destination::Destination;
use crate::size::parse_bytes;
use crate::{Outcome, printable};

/// The rounds in which each candidate shows whether it deserves a longer look, and their length.
const HEATS: (usize, Duration) = (3, Duration::from_millis(2));
const FINALS: (usize, Duration) = (5, Duration::from_millis(10));
const FINALISTS: usize = 3;
/// A candidate must beat the one at hand by more than noise does.
const MARGIN: f64 = 1.03;
/// Above the built-in registry and rows that give none.
const PRIORITY: i32 = 1;

/// Time the built-ins and given plans on this machine, and write a table of the fastest
///
/// Tries each algorithm at each size and, on GPUs, each protocol and number of instances, summing
/// floats out of place, and prints the time and the spread of each. Set OXCCL_PLANS to the table to have the library select from it; its rows
/// serve only communicators with the same numbers of ranks and hosts, kind of memory and machine type.
#[derive(clap::Args)]
pub struct Args {
    /// [default: those of the given plans, or else allreduce, allgather, reducescatter and alltoall]
    #[arg(value_name = "COLLECTIVE", value_parser = parse_collective)]
    collectives: Vec<Collective>,
    /// Where to write the table
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Start this many ranks on this host [default: be one rank under mpirun, srun or torchrun]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=1024))]
    ranks: Option<u32>,
    /// Time this plan as well, whatever its size range; may be repeated
    #[arg(long = "plan", value_name = "FILE")]
    plans: Vec<PathBuf>,
    /// Smallest size of the largest buffer, such as 8, 64K or 1M [default: 8]
    #[arg(short = 'b', long, value_name = "MIN", value_parser = parse_bytes)]
    min_bytes: Option<u64>,
    /// Largest size [default: 32M, or MIN if that is more]
    #[arg(short = 'e', long, value_name = "MAX", value_parser = parse_bytes)]
    max_bytes: Option<u64>,
    /// Factor from one size to the next
    #[arg(short = 'f', long, default_value_t = 4, value_parser = clap::value_parser!(u64).range(2..))]
    factor: u64,
    /// How `--ranks` tells the processes that it starts who they are
    #[arg(long, hide = true, requires = "ranks")]
    as_rank: Option<u32>,
}

fn parse_collective(text: &str) -> std::result::Result<Collective, &'static str> {
    match text.parse()? {
        Operation::Collective(Collective::Custom) => Err("it has no built-in to compare with"),
        Operation::Collective(collective) => Ok(collective),
        Operation::SendRecv => Err("sends and receives have no algorithms to choose from"),
    }
}

pub fn run(args: &Args) -> Outcome {
    let sizes = sizes(args.min_bytes, args.max_bytes, args.factor);
    let launch = match (args.ranks, args.as_rank) {
        (Some(ranks), Some(rank)) => launch::launch_info(rank, ranks)?,
        (Some(ranks), None) => {
            // Fail once here, rather than once in every rank.
            args.load_plans(ranks)?;
            args.destination()?;
            return launch::start_ranks(ranks);
        }
        (None, _) => LaunchInfo::from_launcher()?
            .unwrap_or_else(|| usage_error("give -n RANKS, or run under mpirun, srun or torchrun")),
    };
    let plans = args.load_plans(launch.ranks)?;
    let destination = (launch.rank == 0).then(|| args.destination()).transpose()?;
    let mut out: Box<dyn Write> =
        if launch.rank == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) };
    let team = Team::gather(&launch)?;
    let communicator = Communicator::join(&team)?;
    let selector = communicator.state()?.selector()?;
    let mut tuner = Tuner { communicator, team, selector, plans };

    let heading =
        format!("{:<14}{:>12}{:>12}{:>12}", "# collective", "bytes", "usual us", "best us");
    writeln!(out, "{heading}  best")?;
    let mut rows = Vec::new();
    for collective in args.collectives(&tuner.plans) {
        rows.extend(tuner.tune(collective, &sizes, &mut out)?);
    }
    tuner.communicator.destroy()?;
    if let Some(destination) = destination {
        destination.write(&write_table(&rows))?;
        let path = printable(&args.output.to_string_lossy());
        writeln!(out, "# To use the table, set OXCCL_PLANS to {path}")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A plan, with the path by which a table finds it from anywhere.
type Given = (Entry, String);

impl Args {
    fn destination(&self) -> Result<Destination> {
        let inputs: Vec<_> = self.plans.iter().map(PathBuf::as_path).collect();
        Ok(Destination::new(&self.output, &inputs)?)
    }

    fn load_plans(&self, ranks: u32) -> Result<Vec<Given>> {
        let load = |path: &PathBuf| {
            let plan = read_plan(path)?;
            let shape = plan.verified.plan.shape;
            let is_asked_for =
                self.collectives.is_empty() || self.collectives.contains(&shape.collective);
            let obstacle = match path.canonicalize()?.into_os_string().into_string() {
                _ if shape.collective == Collective::Custom => {
                    "has no built-in to compare with".into()
                }
                _ if shape.ranks != ranks => format!("is for {} ranks, not {ranks}", shape.ranks),
                _ if shape.root != 0 => format!("is for root {}, and tuning uses 0", shape.root),
                _ if !is_asked_for => format!("is for {}, which is not tuned", shape.collective),
                Ok(path) if !path.contains(char::is_control) => return Ok((plan, path)),
                _ => "has a path that a table cannot hold".to_owned(),
            };
            Err(format!("{} {obstacle}", plan.name).into())
        };
        self.plans.iter().map(load).collect()
    }

    fn collectives(&self, plans: &[Given]) -> Vec<Collective> {
        use Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
        let mut wanted = self.collectives.clone();
        wanted.extend(plans.iter().map(|(plan, _)| plan.verified.plan.shape.collective));
        if wanted.is_empty() {
            wanted = vec![AllReduce, AllGather, ReduceScatter, AllToAll];
        }
        Collective::ALL.into_iter().filter(|collective| wanted.contains(collective)).collect()
    }
}

/// One rank's part in tuning. All ranks see the same times, and so take the same turns.
struct Tuner {
    communicator: Communicator,
    team: Team,
    /// The selector that the communicator had at first.
    selector: Selector,
    plans: Vec<Given>,
}

impl Tuner {
    fn tune(
        &mut self,
        collective: Collective,
        sizes: &[u64],
        out: &mut dyn Write,
    ) -> Result<Vec<Row>> {
        let (operation, ranks) = (Operation::Collective(collective), self.team.ranks);
        let workload = |&bytes: &u64| Workload::new(operation, DataType::F32, ranks, 0, bytes);
        let mut workloads: Vec<_> = sizes.iter().map(workload).collect();
        workloads.dedup_by_key(|workload| workload.count);
        let mut winners: Vec<(u64, Offer)> = Vec::new();
        for workload in workloads {
            let call = Signature::new(collective, workload.count, DataType::F32);
            let previous = winners.last().map(|(_, offer)| offer);
            let Race { usual, winner, field } = self.race(&workload, &call, previous)?;
            let Timed { microseconds: best, offer, .. } = winner;
            let (bytes, name) = (workload.bytes(), printable(&offer.to_string()));
            let protocol = offer.protocol();
            writeln!(
                out,
                "{collective:<14}{bytes:>12}{usual:>12.2}{best:>12.2}  {name}, {protocol}"
            )?;
            for Timed { microseconds, spread, offer } in field {
                let (name, protocol) = (printable(&offer.to_string()), offer.protocol());
                let spread = format!("spread {:.0}%", 100.0 * spread);
                writeln!(out, "#{spread:>37}{microseconds:>12.2}  {name}, {protocol}")?;
            }
            winners.push((bytes as u64, offer));
        }
        Ok(spans(&winners)
            .into_iter()
            .filter_map(|(bytes, offer)| self.row(offer, bytes))
            .collect())
    }

    fn race(
        &mut self,
        workload: &Workload,
        call: &Signature,
        previous: Option<&Offer>,
    ) -> Result<Race> {
        let usual = self.usual(call)?;
        let plans: Vec<_> = self.plans.iter().map(|(plan, _)| plan.clone()).collect();
        let candidates = self.selector.candidates(call, &plans);
        // The fewer changes of algorithm in a table, the less of it is noise.
        let mut finalists = vec![usual];
        finalists
            .extend(previous.filter(|&it| candidates.contains(it) && *it != finalists[0]).cloned());
        let favoured = finalists.len();
        let mut heats = self.time_each(workload, candidates, HEATS)?;
        let by_time = |a: &Timed, b: &Timed| a.microseconds.total_cmp(&b.microseconds);
        heats.sort_by(by_time);
        for Timed { offer, .. } in heats.iter().take(FINALISTS) {
            if !finalists.contains(offer) {
                finalists.push(offer.clone());
            }
        }
        let finals = self.time_each(workload, finalists, FINALS)?;
        let least = finals.iter().map(|timed| timed.microseconds).fold(f64::MAX, f64::min);
        let winner =
            (finals[..favoured].iter().rfind(|timed| timed.microseconds <= MARGIN * least))
                .or_else(|| finals.iter().find(|timed| timed.microseconds == least));
        let (usual, winner) = (finals[0].microseconds, winner.expect("one is the fastest").clone());
        heats.retain(|heat| finals.iter().all(|timed| timed.offer != heat.offer));
        let mut field = [finals, heats].concat();
        field.sort_by(by_time);
        Ok(Race { usual, winner, field })
    }

    /// What runs with no plan file and no table.
    fn usual(&self, call: &Signature) -> Result<Offer> {
        let mut plain = Selector { entries: Vec::new(), ..self.selector.clone() };
        plain.rules.retain(|rule| rule.name.is_some());
        let part = plain.choose(call)?.remove(0);
        let builtin = match part.origin {
            Origin::Builtin(builtin) => builtin,
            Origin::Plan(planned) => return Ok(Offer::File(planned)),
        };
        let (algorithm, instances) = (builtin.algorithm, builtin.instances);
        let (collective, protocol) = (call.collective, part.protocol);
        Ok(Offer::Builtin(Recipe { algorithm, collective, instances, protocol }))
    }

    fn time_each(
        &mut self,
        workload: &Workload,
        offers: Vec<Offer>,
        rounds: (usize, Duration),
    ) -> Result<Vec<Timed>> {
        let Self { communicator, team, .. } = self;
        let time = |offer: Offer| {
            communicator.state()?.prefer(offer.clone())?;
            let timed =
                measure(workload, Placement::OutOfPlace, false, rounds, communicator, team)?;
            match timed.wrong {
                0 => Ok(Timed { microseconds: timed.seconds * 1e6, spread: timed.spread, offer }),
                wrong => Err(format!("{offer} gave {wrong} wrong elements").into()),
            }
        };
        offers.into_iter().map(time).collect()
    }

    /// What is planned at init needs none, as it serves wherever no row does.
    fn row(&self, offer: &Offer, bytes: std::ops::RangeInclusive<u64>) -> Option<Row> {
        let source = match offer {
            &Offer::Builtin(Recipe { algorithm, collective, instances, .. }) => {
                Source::Builtin { algorithm, collective, instances }
            }
            Offer::File(won) if self.selector.is_planned(won) => return None,
            Offer::File(won) => {
                let given =
                    self.plans.iter().find(|(plan, _)| plan.verified.digest == won.verified.digest);
                Source::Path(given.expect("only given plans are candidates").1.clone())
            }
        };
        Some(Row {
            source,
            priority: PRIORITY,
            protocol: Some(offer.protocol()),
            machine: Some(self.selector.machine.clone()),
            on_gpus: Some(self.selector.target.is_gpu()),
            ranks: Some(self.selector.ranks()),
            hosts: Some(HostCounts::exactly(self.selector.cluster.host_count())),
            bytes: Some(bytes),
        })
    }
}

#[derive(Clone)]
struct Timed {
    microseconds: f64,
    spread: f64,
    offer: Offer,
}

struct Race {
    /// The time of the library's own choice.
    usual: f64,
    winner: Timed,
    /// Every candidate, the fastest first.
    field: Vec<Timed>,
}

/// Turns the winner at each size into the sizes for each run of one winner. Runs meet at the
/// geometric mean of their nearest sizes, and none reaches past what was measured.
fn spans<T: PartialEq>(winners: &[(u64, T)]) -> Vec<(std::ops::RangeInclusive<u64>, &T)> {
    let runs: Vec<_> = winners.chunk_by(|a, b| a.1 == b.1).collect();
    let last = |run: &[(u64, T)]| run[run.len() - 1].0;
    let between =
        |at: usize| (u128::from(last(runs[at])) * u128::from(runs[at + 1][0].0)).isqrt() as u64;
    let span = |at: usize| {
        let from = if at == 0 { runs[0][0].0 } else { between(at - 1) + 1 };
        (from..=if at + 1 == runs.len() { last(runs[at]) } else { between(at) }, &runs[at][0].1)
    };
    (0..runs.len()).map(span).collect()
}

#[cfg(test)]
mod tests {
    use super::spans;

    #[test]
    fn runs_of_one_winner_cover_the_measured_sizes_without_gaps() {
        let winners = [(8, 'a'), (32, 'a'), (128, 'b'), (512, 'a')];
        assert_eq!(spans(&winners), [(8..=64, &'a'), (65..=256, &'b'), (257..=512, &'a')]);
        assert_eq!(spans(&[(4, 'a'), (5, 'b')]), [(4..=4, &'a'), (5..=5, &'b')]);
    }
}
