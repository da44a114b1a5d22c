//! The host executor: schedules over plain memory, on the calling thread.
//!
//! Nothing here blocks except the outermost loop, so one thread can serve all of a plan's blocks
//! and all the communicators of a group.

mod alarm;
mod code;
mod copy;
mod executor;
mod instruction;
mod job;
mod lending;
mod link;
mod links;
mod loans;
mod mappings;
mod plane;
pub mod reduce;
mod reducer;
mod region;
mod remote;
mod requests;
mod run;
mod small;
mod streaming;
mod transfer;
mod views;
mod wait;
mod watch;

pub use executor::{Executor, capacity_for, run_group};
pub(crate) use loans::heap;
pub use requests::Requests;
pub use views::copy_locally;

/// What came of one attempt to advance some work.
#[derive(Clone, Copy)]
struct Progress {
    moved: bool,
    finished: bool,
}

impl Progress {
    const FINISHED: Self = Self { moved: false, finished: true };

    fn and(self, other: Self) -> Self {
        Self { moved: self.moved || other.moved, finished: self.finished && other.finished }
    }
}
