//! From prepared calls to kernels on the caller's streams.

mod all_pairs;
mod code;
pub mod enqueue;
mod nvls;
mod prepare;
mod queues;
mod quick_shot;
mod rma;
mod shot;
mod views;
mod work;
