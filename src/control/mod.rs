//! How the ranks of a communicator find each other, agree and hear of failures, apart from the data.
//!
//! [`logic`] decides everything, with neither sockets nor a clock. [`thread`] runs it for the whole
//! process. The rest is what other threads hold. `docs/internals/control.md` describes the protocol.

mod address;
mod callers;
mod children;
mod diagnosis;
mod frame;
pub mod history;
mod hosts;
mod identity;
mod launcher;
mod logic;
mod mailbox;
mod membership;
mod peers;
mod rank_list;
mod refusals;
mod status;
mod thread;
mod unique_id;

pub use callers::RequestWait;
pub use children::Children;
pub use diagnosis::{Cause, CauseKind, Diagnosis, Wait};
pub use history::History;
pub use identity::{Identity, Proposal, Title};
pub use launcher::LaunchInfo;
#[cfg(fuzzing)]
pub use logic::fuzz;
pub use logic::{Manner, Meeting, SplitKey};
pub use mailbox::{Mailbox, Topic};
pub use membership::Membership;
pub use oxccl_socket::Key;
pub use peers::{JoinRequest, Peers};
pub use rank_list::RankList;
pub use refusals::{Refusals, Series};
pub use status::{RankStatus, Status};
pub(crate) use thread::spawn;
pub use thread::status::statuses;
pub use unique_id::UniqueId;
