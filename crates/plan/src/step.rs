//! The step form, which every algorithm becomes and both executors run.

use std::fmt;

use smallvec::SmallVec;

use crate::Shape;
use crate::lower::Weight;

/// The most sources, and the most destinations, that one step may have.
pub const MAX_OPERANDS: usize = 16;
/// Links between two ranks are numbered below this.
pub const MAX_CHANNELS: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Buffer {
    Input,
    Output,
    Scratch,
}

/// A chunk of one of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Chunk {
    pub buffer: Buffer,
    pub index: u32,
}

impl Chunk {
    /// The chunk `distance` further into the same buffer.
    #[inline]
    pub fn plus(self, distance: u32) -> Self {
        Self { index: self.index + distance, ..self }
    }
}

impl fmt::Display for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = match self.buffer {
            Buffer::Input => 'i',
            Buffer::Output => 'o',
            Buffer::Scratch => 's',
        };
        write!(f, "{letter}[{}]", self.index)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Direction {
    Send,
    Receive,
}

/// One end of a FIFO of untagged messages: incoming as a source, outgoing as a destination.
///
/// A link holds at least two unreceived messages, and each of its ends belongs to one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Link {
    pub peer: u32,
    pub channel: u32,
}

/// The ranks whose memory an [`Operand::Window`] names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owners {
    /// One other rank. Its number is narrow so that operands stay small.
    Peer(u16),
    /// Every rank, through a multicast address. A store reaches them all, and a load gives their
    /// sum, added in an order that the switch chooses anew each time.
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// The step's `count` chunks from this one on.
    Local(Chunk),
    /// One message of the step's `count` chunks.
    Link(Link),
    /// The step's `count` chunks from this one on, in other ranks' buffers.
    ///
    /// Only messages order such accesses, so a message must release all that precedes it, as under
    /// Simple. The verifier proves these operands, but no executor interprets them: a kernel runs the
    /// steps that take [`Route::Switch`](crate::Route::Switch), and no others run at all.
    Window(Owners, Chunk),
}

impl Operand {
    pub fn local(buffer: Buffer, index: u32) -> Self {
        Self::Local(Chunk { buffer, index })
    }

    pub fn link(peer: u32, channel: u32) -> Self {
        Self::Link(Link { peer, channel })
    }

    pub fn as_local(&self) -> Option<Chunk> {
        match *self {
            Self::Local(chunk) => Some(chunk),
            Self::Link(_) | Self::Window(..) => None,
        }
    }

    pub fn as_link(&self) -> Option<Link> {
        match *self {
            Self::Local(_) | Self::Window(..) => None,
            Self::Link(link) => Some(link),
        }
    }
}

/// Names a step within its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StepId {
    pub block: u32,
    pub step: u32,
}

/// Holds a step back until a step in another block of the same rank has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    pub on: StepId,
    /// Waits for that step's run in the pass before this one; met at once in the first pass.
    pub previous_pass: bool,
}

impl Wait {
    pub fn this_pass(on: StepId) -> Self {
        Self { on, previous_pass: false }
    }
}

/// Reduces its sources, from first to last, and writes the result to every destination.
///
/// It runs once its waits are met, every source link has a message and every destination link has
/// room for one. A local destination is either the very memory of a source or apart from it. A link
/// appears once on a side. A step with no operands only waits, and one with no destination drops
/// what it receives, which makes the message a signal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Step {
    pub sources: SmallVec<[Operand; 2]>,
    pub destinations: SmallVec<[Operand; 2]>,
    /// Consecutive chunks in each operand.
    pub count: u32,
    pub waits: SmallVec<[Wait; 1]>,
    /// In a program for a float average, a step with several sources has the weight of each and then
    /// that of its result. There is such a row for each chunk, or one for all.
    pub weights: Option<Box<[Weight]>>,
}

impl Step {
    /// A step over one chunk that waits for no other block.
    pub fn new(
        sources: impl IntoIterator<Item = Operand>,
        destinations: impl IntoIterator<Item = Operand>,
    ) -> Self {
        Self {
            sources: sources.into_iter().collect(),
            destinations: destinations.into_iter().collect(),
            count: 1,
            waits: SmallVec::new(),
            weights: None,
        }
    }

    /// Every local chunk that the step reads.
    pub fn reads(&self) -> impl Iterator<Item = Chunk> + '_ {
        self.chunks_of(&self.sources)
    }

    /// Every local chunk that the step writes.
    pub fn writes(&self) -> impl Iterator<Item = Chunk> + '_ {
        self.chunks_of(&self.destinations)
    }

    pub fn links(&self) -> impl Iterator<Item = (Direction, Link)> + '_ {
        let incoming = self.incoming().map(|link| (Direction::Receive, link));
        incoming.chain(self.outgoing().map(|link| (Direction::Send, link)))
    }

    pub fn has_links(&self) -> bool {
        self.links().next().is_some()
    }

    pub fn incoming(&self) -> impl Iterator<Item = Link> + '_ {
        self.sources.iter().filter_map(Operand::as_link)
    }

    pub fn outgoing(&self) -> impl Iterator<Item = Link> + '_ {
        self.destinations.iter().filter_map(Operand::as_link)
    }

    /// If the step is a copy, drops each destination whose chunks are all the `same` as the source's.
    pub(crate) fn drop_self_copies(&mut self, same: impl Fn(Chunk, Chunk) -> bool) {
        let [Operand::Local(from)] = self.sources[..] else { return };
        let is_source = |to: Chunk| (0..self.count).all(|at| same(from.plus(at), to.plus(at)));
        self.destinations.retain(|to| !to.as_local().is_some_and(is_source));
        if self.destinations.is_empty() {
            self.sources.clear();
        }
    }

    fn chunks_of<'a>(&'a self, operands: &'a [Operand]) -> impl Iterator<Item = Chunk> + 'a {
        operands.iter().filter_map(Operand::as_local).flat_map(|Chunk { buffer, index }| {
            (index..index + self.count).map(move |index| Chunk { buffer, index })
        })
    }
}

/// Steps that run in order, alongside all other blocks: a thread block on a GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Block {
    pub steps: Vec<Step>,
}

impl FromIterator<Step> for Block {
    fn from_iter<I: IntoIterator<Item = Step>>(steps: I) -> Self {
        Self { steps: steps.into_iter().collect() }
    }
}

/// What one rank does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    pub blocks: Vec<Block>,
    pub scratch_chunks: u32,
}

impl Program {
    pub fn step(&self, id: StepId) -> &Step {
        &self.blocks[id.block as usize].steps[id.step as usize]
    }

    pub fn step_mut(&mut self, id: StepId) -> &mut Step {
        &mut self.blocks[id.block as usize].steps[id.step as usize]
    }

    pub fn touches(&self, buffer: Buffer) -> bool {
        self.accesses().any(|chunk| chunk.buffer == buffer)
    }

    /// Gives the link of each message.
    pub fn links(&self) -> impl Iterator<Item = (Direction, Link)> {
        self.steps().flat_map(|(_, step)| step.links())
    }

    pub fn has_waits(&self) -> bool {
        self.steps().any(|(_, step)| !step.waits.is_empty())
    }

    /// Scratch chunks up to the last that a step touches, however many the program claims.
    pub(crate) fn scratch_in_use(&self) -> u32 {
        let scratch = self.accesses().filter(|chunk| chunk.buffer == Buffer::Scratch);
        scratch.map(|chunk| chunk.index + 1).max().unwrap_or(0)
    }

    fn accesses(&self) -> impl Iterator<Item = Chunk> {
        self.steps().flat_map(|(_, step)| step.reads().chain(step.writes()))
    }

    /// The steps of its own pass that one directly follows: those it waits for, and the one before.
    pub(crate) fn predecessors(&self, id: StepId) -> impl Iterator<Item = StepId> {
        let waits = self.step(id).waits.iter().filter(|wait| !wait.previous_pass);
        waits.map(|wait| wait.on).chain(id.step.checked_sub(1).map(|step| StepId { step, ..id }))
    }

    /// All steps, each after those of this pass that it waits for. The waits form no cycle.
    pub(crate) fn order(&self) -> Vec<StepId> {
        let mut order = Vec::new();
        // For each block, how many of its steps are in the order.
        let mut placed = vec![0; self.blocks.len()];
        let mut wanted: Vec<_> = self.steps().map(|(id, _)| id).collect();
        while let Some(&goal) = wanted.last() {
            let next = StepId { step: placed[goal.block as usize], ..goal };
            if next.step > goal.step {
                wanted.pop();
                continue;
            }
            let awaited = self.step(next).waits.iter().filter(|wait| !wait.previous_pass);
            let known = wanted.len();
            wanted.extend(
                awaited.map(|wait| wait.on).filter(|on| on.step >= placed[on.block as usize]),
            );
            if wanted.len() == known {
                order.push(next);
                placed[next.block as usize] += 1;
            }
        }
        order
    }

    /// All steps, block by block.
    pub fn steps(&self) -> impl Iterator<Item = (StepId, &Step)> {
        (0..).zip(&self.blocks).flat_map(|(block, Block { steps })| {
            (0..).zip(steps).map(move |(step, body)| (StepId { block, step }, body))
        })
    }
}

/// A whole algorithm: one program per rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub shape: Shape,
    pub programs: Vec<Program>,
}

impl Plan {
    /// Whether every step that reduces has so many sources.
    pub(crate) fn reduces_only_by(&self, sources: usize) -> bool {
        let mut steps = self.programs.iter().flat_map(Program::steps);
        steps.all(|(_, step)| step.sources.len() < 2 || step.sources.len() == sources)
    }
}
