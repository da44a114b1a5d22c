//! Everything that selection, the cost model and lowering know about one built-in.

use std::ops::RangeInclusive;

use super::load::Model;
use super::{Builtin, RankView};
use crate::cost::Load;
use crate::{Block, Collective, MAX_OPERANDS};

pub const ANY_RANKS: RangeInclusive<u32> = 1..=u32::MAX;
pub const TWO_OR_MORE: RangeInclusive<u32> = 2..=u32::MAX;
/// One step can take an operand from each of so many ranks.
pub const ONE_STEP: RangeInclusive<u32> = 1..=MAX_OPERANDS as u32;

/// Gives one rank's blocks of one instance, numbered as if that instance were the only one.
pub type Generator = fn(RankView) -> Vec<Block>;

/// For each step that begins by adding two partial results, the ranks that those hold.
pub type Merges = Vec<[u32; 2]>;

/// No field has a default, so a new algorithm must state each property.
pub struct Descriptor {
    pub name: &'static str,
    /// The collectives that it serves, each with its rank counts and its generator.
    pub serves: &'static [(Collective, RangeInclusive<u32>, Generator)],
    /// The collectives for which it [keeps rank order](super::Algorithm::keeps_rank_order).
    pub in_rank_order: &'static [Collective],
    pub family: Family,
    pub chosen: Chosen,
    pub peers: Peers,
    pub layout: fn(&Builtin) -> Layout,
    /// The most instances that keep its code small, if it needs such a limit.
    pub max_instances: Option<fn(&Builtin) -> u32>,
    /// It has these if the first two sources of some step may both be partial results.
    pub merges: Option<fn(&Builtin) -> Merges>,
    pub load: fn(&Model) -> Load,
}

/// The names in `NCCL_ALGO` that allow an algorithm.
#[derive(Clone, Copy)]
pub enum Family {
    Ring,
    Tree,
    Switch,
    /// It stands in for NCCL's algorithms that oxccl lacks.
    Other,
}

/// Where the cost model may choose an algorithm.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Chosen {
    Anywhere,
    AcrossHosts,
    /// It sends between all pairs, so every pair of a host should have a link.
    OnFullMesh,
    /// It has no merit but its order of summation.
    ForItsOrder,
    /// It trades speed for few connections, which the model does not count. Rules and settings name it.
    Never,
    /// Its steps have multicast operands, so only a kernel runs them. `select/switch.rs` chooses it.
    OnSwitch,
}

/// The ranks that one rank sends to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peers {
    All,
    /// It sends only to the next rank of a ring or chain.
    Next,
    /// It sends to its parent and children in a tree, or about as many.
    Tree,
    /// It sends to the ranks of its host, and to one of every other host.
    OnePerHost,
}

/// What one instance takes.
pub struct Layout {
    /// The chunks into which it cuts a segment.
    pub chunks: u32,
    pub blocks: u32,
    pub channels: u32,
    pub scratch: Scratch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scratch {
    None,
    /// It holds a partial result, if one step cannot add all ranks.
    Partial,
    /// It holds a partial result that may also be sent.
    TravellingPartial,
    /// It holds a host's chunks that leave as one message, and as many that arrive.
    Bundles,
    /// It holds bundles, and a copy of the input if the call is in place.
    BundlesAndInput,
}
