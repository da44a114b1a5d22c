//! The algorithms that serve a call when no plan does.
//!
//! Each is generated for one rank at a time. All are written out of place. All but the relays read an
//! input chunk before any block may overwrite its alias, so that an in-place call needs no copy.

mod all_pairs;
mod chain;
mod descriptor;
mod fixed_tree;
mod hierarchical;
mod load;
mod nvls;
mod ordered;
mod relay;
mod ring;
mod tree;

use std::fmt;
use std::str::FromStr;

pub(crate) use descriptor::{Chosen, Family};
use descriptor::{Descriptor, Generator, Layout, Peers, Scratch};

use crate::lower::{Forms, Weight};
use crate::topology::{Cluster, Host};
use crate::{
    Block, Buffer, Chunk, Collective, Footprint, MAX_OPERANDS, Operand, Program, Shape, Step,
    StepId, Wait,
};

/// A tree node reduces its children and itself in one step.
pub const MAX_ARITY: u32 = MAX_OPERANDS as u32 - 1;

/// Declares [`Algorithm`] from one list, so that no algorithm can lack a descriptor or a name to parse.
macro_rules! algorithms {
    ($($variant:ident => $descriptor:path,)*) => {
        /// The name of a built-in. Its descriptor says what it does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum Algorithm {
            $($variant,)*
            /// The arity is from 1, which makes a chain, to [`MAX_ARITY`].
            Tree { arity: u32 },
            /// Selection makes this of [`Self::Chain`] where a partial result is `width` times as wide
            /// as the elements.
            WideChain { width: u32 },
            /// Selection makes this of [`Self::Pairwise`]. The steps of all instances are dealt out to
            /// `blocks` by peer.
            PairwiseIn { blocks: u32 },
        }

        impl Algorithm {
            /// All algorithms that have no parameter.
            const PLAIN: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn descriptor(self) -> &'static Descriptor {
                match self {
                    $(Self::$variant => &$descriptor,)*
                    Self::Tree { .. } => &tree::TREE,
                    Self::WideChain { .. } => &chain::CHAIN,
                    Self::PairwiseIn { .. } => &all_pairs::PAIRWISE,
                }
            }
        }
    };
}

// Of two that cost the same, the earlier is chosen.
algorithms! {
    OneShot => all_pairs::ONE_SHOT,
    TwoShot => all_pairs::TWO_SHOT,
    Pairwise => all_pairs::PAIRWISE,
    Hierarchical => hierarchical::HIERARCHICAL,
    TwoStep => hierarchical::TWO_STEP,
    Ring => ring::RING,
    DoubleTree => tree::DOUBLE_TREE,
    Doubling => tree::DOUBLING,
    ThreeStep => relay::THREE_STEP,
    Relay => relay::RELAY,
    Ordered => ordered::ORDERED,
    Star => ordered::STAR,
    Chain => chain::CHAIN,
    FixedTree => fixed_tree::FIXED_TREE,
    SerialTree => fixed_tree::SERIAL_TREE,
    Nvls => nvls::NVLS,
}

impl Algorithm {
    /// The algorithms whose steps any executor runs. The cost model and tuning choose from them.
    pub fn candidates() -> impl Iterator<Item = Self> {
        let interpreted =
            Self::PLAIN.iter().filter(|it| it.descriptor().chosen != Chosen::OnSwitch);
        interpreted.copied().chain([MAX_ARITY, 4, 2, 1].map(|arity| Self::Tree { arity }))
    }

    pub fn serves(self, collective: Collective, ranks: u32) -> bool {
        self.generator(collective, ranks).is_some()
    }

    /// Whether each result takes the inputs one at a time, in rank order. Its scratch then holds nothing
    /// but partial results, with room for them in `f32`. A chain needs its width for that.
    pub fn keeps_rank_order(self, collective: Collective) -> bool {
        self.descriptor().in_rank_order.contains(&collective)
    }

    fn generator(self, collective: Collective, ranks: u32) -> Option<Generator> {
        let mut rows = self.descriptor().serves.iter();
        let row = rows.find(|(served, counts, _)| *served == collective && counts.contains(&ranks));
        row.filter(|_| self.arity().is_none_or(|arity| (1..=MAX_ARITY).contains(&arity)))
            .map(|row| row.2)
    }

    /// The chunks that a partial result takes on a link.
    fn partial_width(self) -> u32 {
        if let Self::WideChain { width } = self { width } else { 1 }
    }

    fn arity(self) -> Option<u32> {
        if let Self::Tree { arity } = self { Some(arity) } else { None }
    }
}

impl fmt::Display for Algorithm {
    /// The alternate form has a tree's arity.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.descriptor().name)?;
        self.arity().filter(|_| f.alternate()).map_or(Ok(()), |arity| write!(f, ":{arity}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "expected {}, tree, or tree:ARITY with an arity from 1 to {MAX_ARITY}",
    Vec::from_iter(Algorithm::PLAIN.iter().map(Algorithm::to_string)).join(", ")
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
            (name, None) => Self::PLAIN.iter().copied().find(|it| it.descriptor().name == name),
            (_, Some(_)) => None,
        };
        found.ok_or(UnknownAlgorithm)
    }
}

/// An algorithm applied to a collective that it [serves](Algorithm::serves).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Builtin {
    pub algorithm: Algorithm,
    pub collective: Collective,
    pub cluster: Cluster,
    pub root: u32,
    /// Copies that run side by side, each on its own share of the data and its own channels.
    pub instances: u32,
}

impl Builtin {
    pub fn shape(&self) -> Shape {
        let (&Self { collective, root, .. }, ranks) = (self, self.cluster.ranks());
        Shape { collective, ranks, root, chunks_per_segment: self.layout().chunks * self.instances }
    }

    pub fn footprint(&self) -> Footprint {
        let Layout { blocks, scratch, .. } = self.layout();
        let (message_chunks, staged) = match scratch {
            Scratch::None | Scratch::Partial => (1, 0),
            Scratch::TravellingPartial => (self.algorithm.partial_width(), 0),
            Scratch::Bundles => (self.cluster.largest_host(), 0),
            Scratch::BundlesAndInput => (self.cluster.largest_host(), self.cluster.ranks()),
        };
        let scratch_chunks = (self.scratch_each() + staged) * self.instances;
        let blocks = match self.algorithm {
            Algorithm::PairwiseIn { blocks } => blocks,
            _ => blocks * self.instances,
        };
        let ring_channels = self.only_sends_onward().then(|| self.channels());
        Footprint { message_chunks, scratch_chunks, blocks, ring_channels }
    }

    /// Whether there is one host, and every link leads from a rank to the one with the next number.
    fn only_sends_onward(&self) -> bool {
        let host = self.cluster.host(0);
        let is_in_order = || host.ring_count() == 1 && host.ring(0, 0).is_sorted();
        self.cluster.host_count() == 1
            && (host.size() == 2
                || self.algorithm.descriptor().peers == Peers::Next && is_in_order())
    }

    /// Its links are numbered below this.
    pub fn channels(&self) -> u32 {
        self.layout().channels * self.instances
    }

    /// About how many ranks of other hosts one rank sends to, at most.
    pub fn network_peers(&self) -> u32 {
        let other_hosts = self.cluster.host_count() - 1;
        match self.algorithm.descriptor().peers {
            Peers::All => self.cluster.ranks() - self.cluster.smallest_host(),
            Peers::Next => other_hosts.min(1),
            Peers::Tree => other_hosts.min(tree::MAX_NETWORK_ARITY),
            Peers::OnePerHost => other_hosts,
        }
    }

    pub fn program(&self, rank: u32) -> Program {
        self.generate(rank, |step| step.weights = None)
    }

    /// The program for a float average.
    pub(crate) fn weighted_program(&self, rank: u32) -> Program {
        let merges = self.algorithm.descriptor().merges.map(|merges| merges(self));
        let forms = Forms::new(self.cluster.ranks(), merges.unwrap_or_default());
        self.generate(rank, |step| {
            let held = match step.weights.take() {
                Some(stated) => stated.iter().map(|weight| weight.ranks).collect(),
                None => vec![1; step.sources.len()],
            };
            step.weights = (held.len() > 1).then(|| forms.row(&held).collect());
        })
    }

    /// `settle` replaces what the generator has said of a step through [`holding`].
    fn generate(&self, rank: u32, settle: impl Fn(&mut Step)) -> Program {
        let Self { algorithm, collective, ref cluster, root, instances } = *self;
        let (ranks, scratch_each) = (cluster.ranks(), self.scratch_each());
        let generate = algorithm.generator(collective, ranks).expect("it serves its collective");
        let mut program = Program::default();
        for instance in 0..instances {
            let view =
                RankView { algorithm, collective, rank, ranks, root, cluster, instance, instances };
            let mut blocks = generate(view);
            for step in blocks.iter_mut().flat_map(|block| &mut block.steps) {
                renumber(step, view, program.blocks.len() as u32, scratch_each);
                settle(step);
            }
            program.blocks.extend(blocks);
        }
        if let Algorithm::PairwiseIn { blocks } = algorithm {
            all_pairs::deal_by_round(&mut program, rank, ranks, blocks);
        }
        program.scratch_chunks = program.scratch_in_use();
        program
    }

    /// Gives the partial results of a lowered program their room. Until then, steps name only the first
    /// chunk of each.
    pub(crate) fn widen_partials(&self, program: &mut Program) {
        program.scratch_chunks = program.scratch_chunks.max(self.partial_chunks() * self.instances);
        if let Algorithm::WideChain { width } = self.algorithm {
            chain::widen(program, width);
        }
    }

    fn partial_chunks(&self) -> u32 {
        let takes_steps = self.cluster.ranks() as usize > MAX_OPERANDS;
        match self.layout().scratch {
            Scratch::Partial if takes_steps => ordered::PARTIAL_CHUNKS,
            Scratch::TravellingPartial => self.algorithm.partial_width(),
            _ => 0,
        }
    }

    /// The scratch chunks that one instance's steps may use.
    fn scratch_each(&self) -> u32 {
        match self.layout().scratch {
            Scratch::None | Scratch::Partial | Scratch::TravellingPartial => self.partial_chunks(),
            Scratch::Bundles | Scratch::BundlesAndInput => 2 * self.cluster.largest_host(),
        }
    }

    fn layout(&self) -> Layout {
        (self.algorithm.descriptor().layout)(self)
    }

    /// The chunks of an algorithm that gives each rank one share to reduce. The other collectives
    /// have a segment for each rank already.
    fn shares(&self) -> u32 {
        if self.collective == Collective::AllReduce { self.cluster.ranks() } else { 1 }
    }
}

/// One instance of a built-in, as one rank sees it.
#[derive(Clone, Copy)]
pub(crate) struct RankView<'a> {
    algorithm: Algorithm,
    collective: Collective,
    rank: u32,
    ranks: u32,
    root: u32,
    cluster: &'a Cluster,
    instance: u32,
    instances: u32,
}

impl<'a> RankView<'a> {
    /// All other ranks, starting from the next so that no rank is everybody's first.
    fn others(self) -> impl DoubleEndedIterator<Item = u32> + Clone {
        (1..self.ranks).map(move |distance| (self.rank + distance) % self.ranks)
    }

    fn host(self) -> &'a Host {
        self.cluster.host(self.cluster.host_of(self.rank))
    }

    fn position(self) -> u32 {
        self.cluster.position_of(self.rank)
    }

    /// The other ranks of this host, starting from the next.
    fn local_peers(self) -> impl DoubleEndedIterator<Item = u32> {
        let host = self.host();
        (1..host.size()).map(move |distance| host.rank_at(self.position() + distance))
    }

    /// The other hosts, starting from the next.
    fn other_hosts(self) -> impl DoubleEndedIterator<Item = &'a Host> {
        let own = self.cluster.host_of(self.rank);
        (1..self.cluster.host_count()).map(move |distance| self.cluster.host(own + distance))
    }

    /// The position at which this instance uses the network, if it does so at only one.
    fn rail(self) -> u32 {
        if self.cluster.has_rails() { self.instance } else { 0 }
    }
}

fn input(index: u32) -> Operand {
    Operand::local(Buffer::Input, index)
}

fn output(index: u32) -> Operand {
    Operand::local(Buffer::Output, index)
}

fn scratch(index: u32) -> Operand {
    Operand::local(Buffer::Scratch, index)
}

fn peer(rank: u32) -> Operand {
    Operand::link(rank, 0)
}

/// A step whose sources each hold so many ranks' inputs. In any other step, each holds one rank's.
fn holding(
    sources: impl IntoIterator<Item = (Operand, u32)>,
    destinations: impl IntoIterator<Item = Operand>,
) -> Step {
    let (sources, held): (Vec<_>, Vec<_>) = sources.into_iter().unzip();
    let weights = Some(held.into_iter().map(Weight::of_sum).collect());
    Step { weights, ..Step::new(sources, destinations) }
}

fn one_block(steps: impl IntoIterator<Item = Step>) -> Vec<Block> {
    vec![steps.into_iter().collect()]
}

/// A block that starts each pass once the last of `earlier` to have any steps has finished it.
fn after(earlier: &[Block], mut steps: Vec<Step>) -> Block {
    let awaited = earlier.iter().rposition(|block| !block.steps.is_empty());
    if let (Some(block), Some(first)) = (awaited, steps.first_mut()) {
        let step = earlier[block].steps.len() as u32 - 1;
        first.waits.push(Wait::this_pass(StepId { block: block as u32, step }));
    }
    Block { steps }
}

/// Moves a step to its instance's blocks, channels and scratch, and its share of every other chunk.
fn renumber(step: &mut Step, view: RankView, first_block: u32, scratch_each: u32) {
    step.waits.iter_mut().for_each(|wait| wait.on.block += first_block);
    for operand in step.sources.iter_mut().chain(&mut step.destinations) {
        match operand {
            Operand::Local(Chunk { buffer: Buffer::Scratch, index })
            | Operand::Window(_, Chunk { buffer: Buffer::Scratch, index }) => {
                *index += view.instance * scratch_each;
            }
            Operand::Local(Chunk { index: number, .. })
            | Operand::Window(_, Chunk { index: number, .. })
            | Operand::Link(crate::Link { channel: number, .. }) => {
                *number = *number * view.instances + view.instance;
            }
        }
    }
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
