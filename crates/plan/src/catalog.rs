//! Verified plans, with the calls that each is meant for.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::{Footprint, Placement, Plan, Protocol, StepId};

/// That the verifier passed a plan for one placement.
#[derive(Clone, Debug)]
pub struct Proof {
    pub placement: Placement,
    /// For each rank, all of its steps in an order in which they can run.
    pub orders: Vec<Vec<StepId>>,
}

/// A plan that is safe to run.
#[derive(Debug)]
pub struct Verified {
    pub plan: Plan,
    /// One for each placement that the plan was written for; never empty.
    pub proofs: Vec<Proof>,
    pub footprint: Footprint,
    /// Equal for equal plans, in every process.
    pub digest: [u8; 32],
}

/// A plan on offer to selection.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The base name of its file.
    pub name: String,
    pub verified: Arc<Verified>,
    pub protocol: Protocol,
    /// Sizes of the call's largest buffer that it serves.
    pub bytes: RangeInclusive<u64>,
    /// The only machine type that it serves, if it names one.
    pub machine: Option<String>,
}
