//! Which kernel runs a part of a call, and the facts about verified steps that decide it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use crate::builtin::Builtin;
use crate::catalog::Verified;
use crate::{Placement, Plan};

/// The most ranks that the fast kernels serve, and so that an [`Order`] holds.
pub const MAX_FAST_RANKS: u32 = 16;
/// A process keeps the proofs of at most this many built-ins.
const MAX_CACHED_BUILTINS: usize = 64;

/// The order in which a sum takes the ranks' inputs, one at a time.
///
/// Each rank has four bits, from the lowest on. The first two ranks commute, so the lower comes
/// first. Every position past the last rank holds its own number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order(u64);

impl Order {
    pub const BY_RANK: Self = Self(0xfedc_ba98_7654_3210);

    /// `ranks` has each rank of a communicator once, and there are at most [`MAX_FAST_RANKS`].
    pub fn new(ranks: &[u32]) -> Self {
        let mut all: [u32; MAX_FAST_RANKS as usize] = std::array::from_fn(|at| at as u32);
        all[..ranks.len()].copy_from_slice(ranks);
        all[..2].sort_unstable();
        Self(all.iter().rev().fold(0, |bits, &rank| bits << 4 | u64::from(rank)))
    }

    pub fn bits(self) -> u64 {
        self.0
    }
}

/// For each rank, the order of the sum in each of the equal pieces that its output is cut into.
pub type Orders = Arc<[Vec<Order>]>;

/// The way that a plan's data takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Every input goes straight to the ranks that need it.
    OneHop,
    /// Every chunk of an all-reduce has an owner, which gets the inputs straight from the others and
    /// sends them the sum. The ranks own equal shares.
    TwoHops,
    /// A rank gets each chunk from only one peer, and passes it to only one.
    Ring,
    /// Each rank sums its share of all inputs through a multicast operand, or stores it in all outputs
    /// through one, or both. The shares are equal, and messages are only signals.
    Switch,
}

/// What the verifier finds in the steps of an all-reduce, all-gather, reduce-scatter or all-to-all
/// whose data takes one of the routes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dataflow {
    pub route: Route,
    /// The pieces are as few as can be. There are no orders if some sum adds two partial sums, or if
    /// ranks form the same sum in different orders.
    pub orders: Option<Orders>,
    /// The one order that each rank uses in a shot, if the plan needs no more. Over two hops, rank
    /// `n` stands in for the `n`th owner to appear in the buffer.
    pub shot_orders: Option<Orders>,
}

/// How a part of a call runs. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    /// The executor interprets the steps.
    Steps,
    /// A GPU kernel sends straight between all pairs under LL. It takes each segment whole, whatever
    /// the count, so it stands for the steps with their instances joined.
    Shot {
        two_hops: bool,
        /// Each rank has one piece. It adds in rank order if the steps' orders do not fit that.
        orders: Orders,
        /// Settings or a table ask for this many thread blocks.
        least_blocks: u32,
    },
    /// A GPU kernel works on the peers' own buffers if every rank has registered them. Otherwise the
    /// steps run, which give the same bits.
    ZeroCopy {
        orders: Orders,
        /// The same kernel stands in for the steps too, and moves the data through the library's memory.
        stages: bool,
    },
    /// A GPU kernel has the NVLink switch reduce and broadcast. Like a shot, it takes each segment whole.
    Switch,
}

impl Form {
    /// Whether an executor may have to interpret the steps. Otherwise they are never lowered.
    pub fn needs_steps(&self) -> bool {
        !matches!(self, Self::Shot { .. } | Self::Switch)
    }

    pub fn is_shot(&self) -> bool {
        matches!(self, Self::Shot { .. })
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Steps => "steps",
            Self::Switch => "NVLS kernel",
            Self::Shot { two_hops: false, .. } => "one-shot kernel",
            Self::Shot { two_hops: true, .. } => "two-shot kernel",
            Self::ZeroCopy { stages: false, .. } => "zero-copy kernel if registered, else steps",
            Self::ZeroCopy { stages: true, .. } => "zero-copy kernel if registered, else staged",
        })
    }
}

impl Builtin {
    /// The steps of all ranks.
    pub fn plan(&self) -> Plan {
        let programs = (0..self.cluster.ranks()).map(|rank| self.program(rank)).collect();
        Plan { shape: self.shape(), programs }
    }

    /// Verifies the steps of all ranks as for a plan file, once in a process, if a fast kernel might
    /// run them.
    pub fn verified(&self) -> Option<Arc<Verified>> {
        static KNOWN: LazyLock<Mutex<HashMap<Builtin, Arc<Verified>>>> =
            LazyLock::new(Mutex::default);
        if !self.shape().has_fast_kernels() {
            return None;
        }
        // The lock is held during the proof, so that the ranks of one process share it.
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() == MAX_CACHED_BUILTINS && !known.contains_key(self) {
            known.clear();
        }
        let prove = || {
            Verified::prove(self.plan(), &[Placement::OutOfPlace], None, true)
                .expect("a built-in is sound")
        };
        Some(known.entry(self.clone()).or_insert_with(|| prove().into()).clone())
    }
}

impl crate::Shape {
    /// The fast kernels have no credits, so they serve only the collectives in which every rank hears
    /// from every other.
    pub(crate) fn has_fast_kernels(&self) -> bool {
        use crate::Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
        matches!(self.collective, AllReduce | AllGather | ReduceScatter | AllToAll)
            && (2..=MAX_FAST_RANKS).contains(&self.ranks)
    }
}
