//! How the ranks of a communicator find each other and agree, apart from the data.

mod channel;
mod deadline;
mod handshake;
mod hosts;
mod join;
mod key;
mod mailbox;
pub mod network;
mod peers;
mod unique_id;

pub use handshake::{Handshake, Side};
pub use hosts::Hosts;
pub use key::Key;
pub use mailbox::{Mailbox, Membership};
pub use peers::Peers;
pub use unique_id::UniqueId;
