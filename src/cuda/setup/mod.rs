//! What init does for a rank on a GPU: it sizes the links, and maps them into the peers.

pub mod arena;
pub mod gpus;
pub mod layout;
pub mod links;
pub mod stripes;
