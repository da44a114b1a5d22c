//! The algorithms that serve a call when no plan does.
//!
//! Each is generated for one rank at a time. All are written out of place, and read an input chunk
//! in the block that later overwrites its alias, so that an in-place call needs no extra copy.

mod direct;
mod ring;
mod tree;

use std::fmt;
use std::str::FromStr;

use crate::{Block, Collective, Footprint, MAX_OPERANDS, Operand, Program, Shape};

/// A tree node reduces its children and itself in one step.
pub const MAX_ARITY: u32 = MAX_OPERANDS as u32 - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Every rank sends straight to all that need its data: one hop.
    OneShot,
    /// A one-shot reduce-scatter, then a one-shot all-gather.
    TwoShot,
    Ring,
    /// Two binary trees, each for half of the data; a rank is an inner node of at most one.
    DoubleTree,
    /// Arity 1 is a chain.
    Tree {
        arity: u32,
    },
    /// Pairs of ranks exchange, round after round.
    Pairwise,
}

impl Algorithm {
    const PLAIN: [Self; 5] =
        [Self::OneShot, Self::TwoShot, Self::Ring, Self::DoubleTree, Self::Pairwise];

    pub fn serves(self, collective: Collective, ranks: u32) -> bool {
        use Collective::*;
        let fits_one_step = ranks as usize <= MAX_OPERANDS;
        match (self, collective) {
            (Self::OneShot, Gather | Scatter) | (Self::Pairwise, AllToAll) => true,
            (Self::OneShot, AllReduce | AllGather | ReduceScatter | Broadcast | Reduce)
            | (Self::TwoShot, AllReduce) => fits_one_step,
            (Self::Ring, AllReduce | AllGather | ReduceScatter | Broadcast | Reduce)
            | (Self::DoubleTree, AllReduce) => ranks > 1,
            (Self::Tree { arity }, AllReduce | Broadcast | Reduce) => {
                (1..=MAX_ARITY).contains(&arity)
            }
            _ => false,
        }
    }

    /// Blocks and channels that one instance takes.
    pub fn width(self) -> u32 {
        if self == Self::DoubleTree { 2 } else { 1 }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OneShot => "oneshot",
            Self::TwoShot => "twoshot",
            Self::Ring => "ring",
            Self::DoubleTree => "doubletree",
            Self::Tree { .. } => "tree",
            Self::Pairwise => "pairwise",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "expected oneshot, twoshot, ring, doubletree, pairwise, tree, \
     or tree:ARITY with an arity from 1 to {MAX_ARITY}"
)]
pub struct UnknownAlgorithm;

impl FromStr for Algorithm {
    type Err = UnknownAlgorithm;

    fn from_str(text: &str) -> Result<Self, UnknownAlgorithm> {
        let text = text.to_ascii_lowercase();
        let (name, arity) = text.split_once(':').map_or((&*text, None), |(a, b)| (a, Some(b)));
        let found = match (name.replace(['_', '-'], "").as_str(), arity) {
            ("tree", arity) => (arity.unwrap_or("2").parse().ok())
                .filter(|arity| (1..=MAX_ARITY).contains(arity))
                .map(|arity| Self::Tree { arity }),
            (name, None) => Self::PLAIN.into_iter().find(|plain| plain.to_string() == name),
            (_, Some(_)) => None,
        };
        found.ok_or(UnknownAlgorithm)
    }
}

/// An algorithm applied to a collective that it [serves](Algorithm::serves).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Builtin {
    pub algorithm: Algorithm,
    pub collective: Collective,
    pub ranks: u32,
    pub root: u32,
    /// Copies that run side by side, each on its own share of the data and its own channels.
    pub instances: u32,
}

impl Builtin {
    pub fn shape(&self) -> Shape {
        let chunks = match (self.algorithm, self.collective) {
            (Algorithm::TwoShot | Algorithm::Ring, Collective::AllReduce) => self.ranks,
            (Algorithm::DoubleTree, _) => 2,
            _ => 1,
        };
        let Self { collective, ranks, root, .. } = *self;
        Shape { collective, ranks, root, chunks_per_segment: chunks * self.instances }
    }

    pub fn footprint(&self) -> Footprint {
        let blocks = self.algorithm.width() * self.instances;
        Footprint { message_chunks: 1, scratch_chunks: 0, blocks }
    }

    pub fn program(&self, rank: u32) -> Program {
        let seat = Seat { rank, ranks: self.ranks, root: self.root };
        let blocks = match (self.algorithm, self.collective) {
            (Algorithm::OneShot, Collective::AllReduce) => vec![direct::all_reduce(seat)],
            (Algorithm::OneShot, Collective::AllGather) => vec![direct::all_gather(seat)],
            (Algorithm::OneShot, Collective::ReduceScatter) => vec![direct::reduce_scatter(seat)],
            (Algorithm::OneShot, Collective::Gather) => vec![direct::gather(seat)],
            (Algorithm::OneShot, Collective::Scatter) => vec![direct::scatter(seat)],
            (Algorithm::TwoShot, _) => vec![direct::two_shot_all_reduce(seat)],
            (Algorithm::Pairwise, _) => vec![direct::all_to_all(seat)],
            (Algorithm::Ring, Collective::AllReduce) => vec![ring::all_reduce(seat)],
            (Algorithm::Ring, Collective::AllGather) => vec![ring::all_gather(seat)],
            (Algorithm::Ring, Collective::ReduceScatter) => vec![ring::reduce_scatter(seat)],
            (Algorithm::DoubleTree, _) => tree::double_all_reduce(seat).into(),
            // With a root, one shot is the flattest tree and a ring is the tallest.
            (Algorithm::OneShot, rooted) => vec![tree::single(rooted, seat, MAX_ARITY)],
            (Algorithm::Ring, rooted) => vec![tree::single(rooted, seat, 1)],
            (Algorithm::Tree { arity }, collective) => vec![tree::single(collective, seat, arity)],
        };
        Program { blocks: replicate(&blocks, self.instances), scratch_chunks: 0 }
    }
}

/// One rank's place among all.
#[derive(Clone, Copy)]
struct Seat {
    rank: u32,
    ranks: u32,
    root: u32,
}

impl Seat {
    /// The rank `distance` places further round the ring; `distance` is at most `ranks`.
    fn ahead(self, distance: u32) -> u32 {
        (self.rank + distance) % self.ranks
    }

    fn behind(self, distance: u32) -> u32 {
        self.ahead(self.ranks - distance)
    }

    /// All other ranks, starting from the next so that no rank is everybody's first.
    fn others(self) -> impl DoubleEndedIterator<Item = u32> + Clone {
        (1..self.ranks).map(move |distance| self.ahead(distance))
    }
}

fn input(index: u32) -> Operand {
    Operand::local(crate::Buffer::Input, index)
}

fn output(index: u32) -> Operand {
    Operand::local(crate::Buffer::Output, index)
}

fn peer(rank: u32) -> Operand {
    Operand::link(rank, 0)
}

/// Splits every chunk between `instances` copies of blocks that have no waits.
fn replicate(blocks: &[Block], instances: u32) -> Vec<Block> {
    let copy = |instance: u32, block: &Block| {
        let mut block = block.clone();
        for step in &mut block.steps {
            for operand in step.sources.iter_mut().chain(&mut step.destinations) {
                let number = match operand {
                    Operand::Local(chunk) => &mut chunk.index,
                    Operand::Link(link) => &mut link.channel,
                };
                *number = *number * instances + instance;
            }
        }
        block
    };
    (0..instances).flat_map(|instance| blocks.iter().map(move |b| copy(instance, b))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn algorithms_parse_by_name() {
        assert_eq!("Two-Shot".parse(), Ok(Algorithm::TwoShot));
        assert_eq!("tree".parse(), Ok(Algorithm::Tree { arity: 2 }));
        assert_eq!("tree:15".parse(), Ok(Algorithm::Tree { arity: 15 }));
        for bad in ["tree:0", "tree:16", "tree:-3", "ring:2", "fastest"] {
            assert_eq!(bad.parse::<Algorithm>(), Err(UnknownAlgorithm), "{bad}");
        }
    }
}
