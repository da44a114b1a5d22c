//! The result that a custom plan is meant to have.

use std::ops::Range;

/// What every output chunk ends up holding. One that no sum names keeps what it had.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub sums: Vec<Sum>,
}

/// Each of `outputs` holds the sum of all `inputs`, and so on for `count` consecutive chunks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sum {
    pub count: u32,
    pub inputs: Vec<Run>,
    pub outputs: Vec<Run>,
}

/// The same chunk on consecutive ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub ranks: Range<u32>,
    pub index: u32,
}

impl Run {
    /// The rank and index of each chunk of `runs`, `offset` chunks further on.
    pub fn chunks(runs: &[Self], offset: u32) -> impl Iterator<Item = (u32, u32)> {
        runs.iter()
            .flat_map(move |run| run.ranks.clone().map(move |rank| (rank, run.index + offset)))
    }
}
