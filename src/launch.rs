//! The work that a communicator hands to its executor.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use oxccl_plan::catalog::Entry;
use oxccl_plan::{Geometry, Link, Schedule};

use crate::arithmetic::Arithmetic;
use crate::control::Call;
use crate::error::{Code, Error};
use crate::view::{LocalCopy, Strides, View};

/// A schedule with a number, by which an executor finds what it has compiled from it.
#[derive(Debug)]
pub struct Routine {
    /// Small, dense and never reused within a communicator.
    pub id: usize,
    pub schedule: Schedule,
}

impl Routine {
    pub fn uses_links(&self) -> bool {
        self.links().next().is_some()
    }

    /// Once for each message.
    pub fn links(&self) -> impl Iterator<Item = (Direction, Link)> {
        self.schedule.program.steps().flat_map(|(_, step)| {
            let incoming = step.incoming().map(|link| (Direction::Receive, link));
            incoming.chain(step.outgoing().map(|link| (Direction::Send, link)))
        })
    }
}

/// One run of a schedule over the caller's buffers.
///
/// Addresses are aligned to an element and no more. One that the schedule never uses may be null.
#[derive(Clone, Debug)]
pub struct Launch {
    pub routine: Arc<Routine>,
    pub geometry: Geometry,
    pub arithmetic: Arithmetic,
    pub input: usize,
    pub output: usize,
    /// A hash of the arguments that all ranks must agree on.
    pub fingerprint: u32,
}

/// The same for the same `arguments` in every process.
pub fn fingerprint(arguments: impl Hash) -> u32 {
    let hash = rustc_hash::FxBuildHasher.hash_one(arguments);
    (hash ^ hash >> 32) as u32
}

/// For a message from `peer` whose fingerprint is not the call's.
#[cold]
pub fn mismatch(peer: u32) -> Error {
    let message = format!(
        "rank {peer} made a different call: its collective, count, type, operator, root or plan \
         is not this rank's"
    );
    Error::new(Code::InvalidUsage, message)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Direction {
    Send,
    Receive,
}

/// A send to, or a receive from, another rank, over links that no collective uses.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub direction: Direction,
    pub peer: u32,
    pub address: usize,
    /// Never zero.
    pub bytes: usize,
    /// `None` if the bytes lie together. The other end's may differ.
    pub strides: Option<Strides>,
}

impl Transfer {
    pub fn new(direction: Direction, peer: u32, View { address, bytes, strides }: View) -> Self {
        Self { direction, peer, address, bytes, strides }
    }

    pub fn view(&self) -> View {
        View { address: self.address, bytes: self.bytes, strides: self.strides }
    }
}

/// One communicator's share of a group. A lone call is a group of one.
#[derive(Debug, Default)]
pub struct Batch {
    /// Run in order: each sees all that the one before it wrote.
    pub launches: Vec<Launch>,
    /// In order for each peer and direction. Otherwise none may have to wait for another.
    pub transfers: Vec<Transfer>,
    /// Nothing else in the batch reads what they write, or writes what they read.
    pub copies: Vec<LocalCopy>,
    /// The distinct streams that the calls named, the first call's first.
    pub streams: Vec<usize>,
    /// The collective calls that the launches came from.
    pub collectives: Vec<Call>,
    /// For each of those calls whose plan has yet to be admitted, that plan.
    pub new_plans: Vec<Entry>,
}
