//! `oxccl bench`: times and checks a collective through the library's C API.

mod launch;
mod library;
mod stated;
mod table;
mod team;
pub mod tune;
mod workload;

use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use oxccl::inspect::control::LaunchInfo;
use oxccl_plan::DataType;
use oxccl_plan::catalog::Entry;
use oxccl_plan::{Collective, Placement};

use crate::size::parse_bytes;
use crate::{Outcome, printable};
use library::{Buffer, Communicator};
use stated::Stated;
use table::{Measurement, Row};
use team::Team;
pub use workload::Operation;
use workload::Workload;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// How long each size is timed for, in each placement.
const TIMING_WINDOW: Duration = Duration::from_millis(50);
const POISON: u8 = 0xff;

/// Time and check a collective over a range of sizes
///
/// Prints the columns of nccl-tests, then the algorithm and protocol that ran. Buffers are on GPUs
/// if there are any, unless OXCCL_DEVICE=host. Exits with 1 on a wrong element, or if the plan of
/// --plan did not run.
#[derive(clap::Args)]
pub struct Args {
    /// allreduce, allgather, reducescatter, alltoall, broadcast, reduce, gather, scatter, sendrecv,
    /// or custom for a plan that states its result
    collective: Operation,
    /// Start this many ranks on this host [default: be one rank under mpirun, srun or torchrun]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=1024))]
    ranks: Option<u32>,
    /// Run this plan, whatever its size range, at every size that fills its chunks
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// Smallest size of the largest buffer, such as 8, 64K or 1M [default: 8]
    #[arg(short = 'b', long, value_name = "MIN", value_parser = parse_bytes)]
    min_bytes: Option<u64>,
    /// Largest size [default: 32M, or MIN if that is more]
    #[arg(short = 'e', long, value_name = "MAX", value_parser = parse_bytes)]
    max_bytes: Option<u64>,
    /// Factor from one size to the next
    #[arg(short = 'f', long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(2..))]
    factor: u64,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3 or f8e5m2
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = table::parse_type)]
    data_type: DataType,
    /// How `--ranks` tells the processes that it starts who they are
    #[arg(long, hide = true, requires = "ranks")]
    as_rank: Option<u32>,
}

pub fn run(args: &Args) -> Outcome {
    let sizes = sizes(args.min_bytes, args.max_bytes, args.factor);
    let launch = match (args.ranks, args.as_rank) {
        (Some(ranks), Some(rank)) => launch::launch_info(rank, ranks)?,
        (Some(ranks), None) => {
            // Fail once here, rather than once in every rank.
            args.stated(args.load_plan(ranks)?.as_ref())?;
            return launch::start_ranks(ranks);
        }
        (None, _) => LaunchInfo::from_launcher()?
            .unwrap_or_else(|| usage_error("give -n RANKS, or run under mpirun, srun or torchrun")),
    };
    let plan = args.load_plan(launch.ranks)?;
    let stated = args.stated(plan.as_ref())?;
    let mut team = Team::gather(&launch)?;
    let mut communicator = Communicator::join(&team)?;
    if let Some(path) = &args.plan {
        communicator.load_plan(path)?;
    }
    let mut out: Box<dyn Write> =
        if launch.rank == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) };
    table::write_heading(&mut out, args.collective, launch.ranks, communicator.is_on_gpu())?;

    let shape = plan.as_ref().map(|entry| entry.verified.plan.shape);
    let (mut wrong, mut plan_ran, mut last_count) = (0, false, 0);
    for bytes in sizes {
        let root = shape.map_or(0, |shape| shape.root);
        let mut workload =
            Workload::new(args.collective, args.data_type, launch.ranks, root, bytes);
        if let Some(stated) = &stated {
            workload.expect(stated);
        }
        if std::mem::replace(&mut last_count, workload.count) == workload.count {
            continue;
        }
        let by_plan =
            shape.is_some_and(|shape| workload.count >= shape.chunks_per_segment as usize);
        let mut measure = |placement| {
            measure(&workload, placement, by_plan, (1, TIMING_WINDOW), &communicator, &mut team)
        };
        let measurements = [measure(Placement::OutOfPlace)?, measure(Placement::InPlace)?];
        let (algorithm, protocol) = communicator.last_algorithm();
        wrong += measurements.iter().map(|measurement| measurement.wrong).sum::<u64>();
        plan_ran |= by_plan && plan.as_ref().is_some_and(|entry| entry.name == algorithm);
        let algorithm = printable(&algorithm);
        writeln!(out, "{}", Row { workload: &workload, measurements, algorithm, protocol })?;
    }
    writeln!(out, "# Wrong elements: {wrong}")?;
    communicator.destroy()?;

    match plan {
        // All ranks know the outcome, but a launcher ends the others as soon as one fails.
        _ if launch.rank != 0 => Ok(ExitCode::SUCCESS),
        _ if wrong > 0 => Err(format!("{wrong} elements were wrong").into()),
        Some(entry) if !plan_ran => {
            Err(format!("{} did not run: no size has an element for each chunk", entry.name).into())
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn usage_error(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{message}\n")).exit()
}

fn sizes(min_bytes: Option<u64>, max_bytes: Option<u64>, factor: u64) -> Vec<u64> {
    let min = min_bytes.unwrap_or(max_bytes.unwrap_or(u64::MAX).min(8));
    let max = max_bytes.unwrap_or(min.max(32 << 20));
    if min > max {
        usage_error(&format!("the smallest size, {min}, is above the largest, {max}"));
    }
    let next = |bytes: &u64| bytes.max(&1).checked_mul(factor);
    std::iter::successors(Some(min), next).take_while(|&bytes| bytes <= max).collect()
}

fn read_plan(path: &Path) -> Result<Entry> {
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        let path = path.display();
        return Err(format!("{path} is not a regular file, and each rank must read it").into());
    }
    Ok(oxccl::inspect::plans::load_file(path)?)
}

impl Args {
    fn load_plan(&self, ranks: u32) -> Result<Option<Entry>> {
        let Some(path) = &self.plan else { return Ok(None) };
        let entry = read_plan(path)?;
        let shape = entry.verified.plan.shape;
        if (Operation::Collective(shape.collective), shape.ranks) != (self.collective, ranks) {
            let (theirs, ours) = ((shape.collective, shape.ranks), (self.collective, ranks));
            let message = format!(
                "{} is for {} over {} ranks, not {} over {}",
                entry.name, theirs.0, theirs.1, ours.0, ours.1
            );
            return Err(message.into());
        }
        Ok(Some(entry))
    }

    /// Only a custom collective has a stated result.
    fn stated(&self, plan: Option<&Entry>) -> Result<Option<Stated>> {
        if self.collective != Operation::Collective(Collective::Custom) {
            return Ok(None);
        }
        let plan = plan.unwrap_or_else(|| usage_error("a custom collective needs --plan"));
        Stated::of(plan, self.data_type).map(Some)
    }
}

/// Checks one call, then times so many rounds of calls that each fill the window, and takes the median.
fn measure(
    workload: &Workload,
    placement: Placement,
    by_plan: bool,
    (rounds, window): (usize, Duration),
    communicator: &Communicator,
    team: &mut Team,
) -> Result<Measurement> {
    let rank = team.rank;
    let (input_bytes, output_bytes) = workload.buffer_bytes();
    // Sends and receives have no in-place form, so both their runs use separate buffers.
    let (allocation, input_at, output_at) = match (placement, workload.in_place_offsets(rank)) {
        (Placement::InPlace, Some((input, output))) => {
            (input_bytes.max(output_bytes), input, output)
        }
        _ => {
            let output_at = input_bytes.next_multiple_of(4096);
            (output_at.saturating_add(output_bytes), 0, output_at)
        }
    };
    let buffer = Buffer::new(communicator, allocation)?;
    let mut image = vec![POISON; allocation];
    workload.fill_input(rank, &mut image[input_at..][..input_bytes]);
    buffer.write(&image)?;

    let run = |calls: u64| -> Result<Duration> {
        let started = Instant::now();
        for _ in 0..calls {
            // SAFETY: both buffers are as large as the workload says, and outlive the wait below.
            unsafe {
                communicator.call(workload, buffer.at(input_at), buffer.at(output_at), by_plan)
            }?;
        }
        communicator.synchronize()?;
        Ok(started.elapsed())
    };
    run(1)?;
    buffer.read(&mut image)?;
    let wrong = team.sum(workload.count_wrong(rank, &image[output_at..][..output_bytes]))?;

    // Each round aims at the window, from the mean time of the round before. Taking the mean is
    // also the barrier before the next round.
    let (mut calls, mut times) = (1, Vec::new());
    while times.len() < rounds {
        let total = team.sum(run(calls)?.as_nanos() as u64)?;
        let elapsed = Duration::from_nanos(total / u64::from(workload.ranks));
        if elapsed >= window / 2 {
            times.push(elapsed.as_secs_f64() / calls as f64);
        } else {
            calls = (calls as f64 * window.div_duration_f64(elapsed).min(30.0)) as u64;
        }
    }
    times.sort_by(f64::total_cmp);
    let seconds = times[rounds / 2];
    Ok(Measurement { seconds, spread: (times[rounds - 1] - times[0]) / seconds, wrong })
}
