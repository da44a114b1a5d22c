//! Communicators: from a checked call to the launches that an executor runs.

mod communicator;
mod composite;
mod engine;
mod estimate;
mod family;
pub mod group;
mod init;
pub mod loaded;
mod logbook;
mod names;
mod notes;
mod operators;
mod planner;
mod registrations;
mod repeats;
mod request;
mod routines;
mod selection;
mod site;
mod suspension;

pub use communicator::Communicator;
pub use composite::Exchange;
pub use init::{DeviceChoice, Init};
pub use registrations::Registration;
pub use request::{PlanChoice, Request, buffer_bytes, rank, rank_count};
pub use site::Site;
