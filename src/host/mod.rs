//! The host executor.

pub mod reduce;
