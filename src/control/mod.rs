//! How the ranks of a communicator find each other and agree, apart from the data.

mod channel;
mod deadline;
mod join;
mod peers;
mod unique_id;

pub use peers::Peers;
pub use unique_id::UniqueId;
