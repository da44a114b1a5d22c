//! Living in someone else's process: its signals, its forks, its exit, its floating-point mode and its sandbox.

pub mod exit;
mod float_mode;
pub mod forks;
pub mod signals;
pub mod system;

pub use float_mode::StandardFloats;
