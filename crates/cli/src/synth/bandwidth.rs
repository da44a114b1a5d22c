//! `oxccl synth --bandwidth`: the planner's plan for large calls.

use std::error::Error;

use oxccl_plan::catalog::Verified;
use oxccl_plan::xml::{self, Document, Heading};
use oxccl_plan::{Collective, Shape};
use oxccl_planner::{Bound, Limits, Planned};

use super::sizes::Sizes;
use crate::rating::{Share, Target};

pub const MAX_CHUNKS: u32 = 128;
/// With more ranks, an all-to-all takes up to minutes and gigabytes.
pub const MAX_ALL_TO_ALL_RANKS: u32 = 256;
/// Chunks in the largest buffer, times the ranks. The verifier's limits are not far above.
const MAX_SIZE: u32 = 1 << 19;
/// About a second of search.
const WORK: u64 = 250_000_000;
/// An all-reduce's last few percent take so many trees that its passes no longer overlap.
const ALL_REDUCE_TOLERANCE: u32 = 49;
/// With shorter chunks, a call's time is all latency.
const LEAST_CHUNK_BYTES: u64 = 4096;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Plan for large calls: as near the optimal bandwidth as the tolerance asks, in any number of steps
    #[arg(long, conflicts_with_all = ["steps", "rounds", "least_rounds", "pareto", "bounds", "instances"])]
    pub bandwidth: bool,
    /// With --bandwidth, how far below the optimum a plan may stay, to save chunks
    /// [default: 1; for allreduce, 4.9]
    #[arg(long, requires = "bandwidth", value_name = "PERCENT", value_parser = parse_percent)]
    tolerance: Option<u32>,
    /// With --bandwidth, the thread blocks on a rank, unless it has more peers than that [default: 32]
    #[arg(long, requires = "bandwidth", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    blocks: Option<u32>,
}

/// Gives thousandths.
fn parse_percent(text: &str) -> Result<u32, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    let percent = percent.filter(|percent: &f64| (0.0..100.0).contains(percent));
    percent.map(|it| (10.0 * it).round() as u32).ok_or("expected a percentage below 100")
}

impl Args {
    /// Gives the plan with its share, and says whether that is within the tolerance.
    pub fn plan(
        &self,
        target: &Target,
        optimum: &Bound,
        chunks: Option<u32>,
        should_stop: &dyn Fn() -> bool,
    ) -> (Planned, Share, bool) {
        let mut usual = Limits::default();
        if optimum.collective() == Collective::AllReduce {
            usual.tolerance_per_mille = ALL_REDUCE_TOLERANCE;
        }
        let (collective, ranks) = (optimum.collective(), target.graph.ranks());
        let segments =
            Shape { collective, ranks, chunks_per_segment: 1, root: 0 }.widest_segments();
        let limits = Limits {
            chunks: chunks.unwrap_or(MAX_CHUNKS).min(MAX_SIZE / (segments * ranks)),
            blocks: self.blocks.unwrap_or(usual.blocks),
            tolerance_per_mille: self.tolerance.unwrap_or(usual.tolerance_per_mille),
            work: WORK,
            msccl_blocks: true,
            ..usual
        };
        let planned = oxccl_planner::plan_until(&target.graph, optimum, &limits, should_stop);
        let share = planned.rate.per_mille_of(optimum.rate);
        (planned, Share(share), share + u64::from(limits.tolerance_per_mille) >= 1000)
    }
}

pub fn sizes(planned: &Planned) -> Sizes {
    let shape = planned.plan.shape;
    u64::from(shape.widest_segments() * shape.chunks_per_segment) * LEAST_CHUNK_BYTES..=u64::MAX
}

/// The plan's file, which has been read back and verified.
pub fn xml(planned: Planned, heading: &Heading) -> Result<String, String> {
    let write = || -> Result<_, Box<dyn Error>> {
        let placements = planned.placements();
        let text = xml::write(&Verified::new(planned.plan, placements)?, heading)?;
        Document::read(text.as_bytes())?.verify(String::new())?;
        Ok(text)
    };
    write().map_err(|cause| format!("the plan cannot be written: {cause}"))
}
