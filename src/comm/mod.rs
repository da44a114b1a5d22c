//! Communicators: from a checked call to the launches that an executor runs.

mod communicator;
mod engine;
mod estimate;
mod family;
pub mod group;
mod init;
pub mod loaded;
mod logbook;
mod names;
mod operators;
mod planner;
mod registrations;
mod request;
mod routines;
mod selection;
mod site;
mod suspension;

pub use communicator::Communicator;
pub use init::Init;
pub use registrations::Registration;
pub use request::{PlanChoice, Request, buffer_bytes};
pub use site::Site;
