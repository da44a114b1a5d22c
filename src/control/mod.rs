//! How the ranks of a communicator find each other and agree, apart from the data.

mod channel;
mod deadline;
mod hosts;
mod join;
mod mailbox;
pub mod network;
mod peers;
mod unique_id;

pub use hosts::Hosts;
pub use mailbox::{Mailbox, Membership};
pub use oxccl_socket::{Handshake, Key, Side};
pub use peers::Peers;
pub use unique_id::UniqueId;
