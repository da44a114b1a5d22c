//! Fuzz targets for what oxccl reads from files and connections.
//! That of the control messages needs private types, and is in the library's `src/control`.
//!
//! `docs/internals/testing.md` says how to run them. Files that are put in `target/fuzz/TARGET/corpus`
//! serve as further seeds. The mail that sets up network links reaches the control target only as
//! opaque bytes.

mod handshake;
mod session;
mod xml;

pub use session::Session;

#[derive(Clone, Copy)]
pub struct Target {
    pub name: &'static str,
    /// Panics on a fault.
    pub run: fn(&[u8]),
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const XML: Target = Target { name: "xml", run: |input| _ = xml::run(input), seeds: xml::seeds };
pub const HANDSHAKE: Target =
    Target { name: "handshake", run: |input| _ = handshake::run(input), seeds: handshake::seeds };

/// Gives the same inputs each time, of up to `longest` bytes.
fn noise(count: usize, longest: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| (0..rng.usize(..=longest)).map(|_| rng.u8(..)).collect())
}
