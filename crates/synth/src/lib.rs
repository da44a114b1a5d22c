//! Finds plans for a topology with a SAT solver, or proves that there are none.
//!
//! Time passes in *steps*, in each of which a chunk makes at most one hop. A step lasts one *round*
//! or more, and in a round a link of bandwidth `b` carries `b` chunks. So steps measure latency, and
//! rounds per chunk measure the time that a large call takes.
//!
//! A [`Problem`] is searched for a [`Schedule`], which [`Problem::xml`] turns into verified XML.

#![forbid(unsafe_code)]

mod bounds;
pub mod check;
mod emit;
mod json;
mod pattern;
mod route;
mod sat;
mod schedule;
mod search;
mod solver;
mod stitch;
mod summing;
mod topology;
mod watch;

pub use bounds::{Bounds, Ratio};
pub use json::MAX_FILE_BYTES;
pub use pattern::{Kind, Pattern};
pub use schedule::{Cost, Schedule};
pub use search::{Ending, Goal, Outcome, Problem};
pub use topology::{Cluster, Gateway, Network, Switch, Topology};
pub use watch::{Event, Watcher};

/// A problem that cannot be posed, with the reason in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::Invalid(format!($($reason)+)));
        }
    };
}
use ensure;

/// A name without its case and separators.
fn bare(name: &str) -> String {
    name.trim().replace(['_', '-'], "").to_ascii_lowercase()
}
