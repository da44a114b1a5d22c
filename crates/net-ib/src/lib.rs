//! InfiniBand and RoCE as an NCCL net plugin. `docs/internals/network.md` gives the design.
//!
//! | Word | Meaning |
//! |---|---|
//! | NIC | What the caller sees as a device: one port, or several that are merged |
//! | rail | One port of a NIC |
//! | link | A one-way connection: some lanes, and a TCP channel for set-up and closing |
//! | lane | One of a link's reliable queue pairs, on one rail |
//! | advert | The receiver's word that a buffer awaits the next message |
//!
//! Dependencies point one way: `table → plugin → setup → link → nic → verbs`. There is no thread: all
//! progress is made inside the caller's calls.

mod config;
mod error;
mod link;
mod log;
mod nic;
mod plugin;
mod setup;
mod table;
mod verbs;
