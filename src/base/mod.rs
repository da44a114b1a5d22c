//! What every other layer uses. Nothing here imports anything above it.

pub mod arithmetic;
pub mod batch;
pub mod buffer;
pub mod call;
pub mod error;
pub mod event;
pub mod fabric;
pub mod fingerprint;
pub mod interrupt;
pub mod label;
pub mod log;
pub mod mapping;
pub mod parameters;
pub mod process;
pub mod request;
pub mod rma;
pub mod settings;
pub mod shared_file;
pub mod silence;
pub mod transfer;
pub mod view;
pub mod window;
