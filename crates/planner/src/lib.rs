//! Plans large calls for any graph of ranks and switches.
//!
//! [`bound`] finds the cut that limits a collective's bandwidth. [`plan`] then sends each chunk along
//! a tree or a path of its own, chosen so that no link is busy for longer than that cut. [`rate`]
//! judges any other plan in the same way. Switches neither copy nor add, and latency is ignored.
//!
//! All arithmetic is in whole numbers and all work is counted, so equal graphs give equal plans on
//! every processor.

#![forbid(unsafe_code)]

mod blocks;
mod bound;
mod graph;
mod machine;
mod messages;
mod pack;
mod rate;
mod routes;
mod search;
mod startup;

pub use bound::{Bound, bound, describe_cut};
pub use graph::{Graph, LinkId, Node};
pub use machine::{Machine, NvLinks};
pub use rate::{Connection, Paths, Rate, rate, spread};
pub use search::{Limits, Planned, plan, plan_until};
pub use startup::{MAX_PLANNED_RANKS, Planning, Verdict};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no path leads from rank {from} to rank {to}")]
    Unreachable { from: u32, to: u32 },
    #[error("it sends from rank {from} to rank {to}, which no link joins")]
    NoPath { from: u32, to: u32 },
    #[error("it is for {plan} ranks, but the topology has {graph}")]
    OtherRanks { plan: u32, graph: u32 },
    #[error("the root is rank {root}, but there are {ranks} ranks")]
    NoSuchRoot { root: u32, ranks: u32 },
    #[error("no data moves between ranks")]
    NoTraffic,
    #[error("a custom collective has no known optimum")]
    Custom,
}
