//! From chunks to bytes.

use crate::{Buffer, Chunk, Plan, Program};

/// Slices are a multiple of this, so that passes keep the alignment of their chunks.
pub(crate) const MIN_SLICE_BYTES: usize = 16;
/// Slices long enough for it are whole lines of the widest protocol.
const LINE_BYTES: usize = 128;

/// What an executor can run under one protocol. All ranks agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The payload that one message of a link holds.
    pub message_bytes: usize,
    pub scratch_bytes: usize,
    /// Blocks of one rank that can run at once.
    pub blocks: u32,
}

/// The most that any rank asks of its executor for an algorithm, however its buffers are placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Chunks in the longest message.
    pub message_chunks: u32,
    pub scratch_chunks: u32,
    pub blocks: u32,
    /// The channels that its links reach up to, if each leads to the rank with the next number.
    pub ring_channels: Option<u32>,
}

impl Footprint {
    pub fn of(plan: &Plan) -> Self {
        let steps = plan.programs.iter().flat_map(|program| program.steps());
        let messages = steps.filter(|(_, step)| step.has_links()).map(|(_, step)| step.count);
        let scratch = plan.programs.iter().map(Program::scratch_in_use);
        let blocks = plan.programs.iter().map(|program| program.blocks.len() as u32);
        // Lowering may move both of the caller's buffers into scratch.
        let staging = 2 * plan.shape.widest_segments() * plan.shape.chunks_per_segment;
        let mut links = (1..).zip(&plan.programs).flat_map(|(next, program)| {
            let outgoing = program.steps().flat_map(|(_, step)| step.outgoing());
            outgoing.map(move |link| (link, next % plan.shape.ranks))
        });
        Self {
            ring_channels: links.try_fold(0, |channels, (link, next)| {
                (link.peer == next).then_some(channels.max(link.channel + 1))
            }),
            message_chunks: messages.max().unwrap_or(1),
            scratch_chunks: scratch.max().unwrap_or(0) + staging,
            blocks: blocks.max().unwrap_or(0).max(1),
        }
    }

    /// The longest slice with which a step is still one message and scratch still fits.
    pub fn slice_bytes(&self, capacity: &Capacity) -> Result<usize, Shortage> {
        let by_message = capacity.message_bytes / self.message_chunks.max(1) as usize;
        let by_scratch = capacity.scratch_bytes / self.scratch_chunks.max(1) as usize;
        match by_message.min(by_scratch) {
            bytes @ LINE_BYTES.. => Ok(bytes - bytes % LINE_BYTES),
            bytes @ MIN_SLICE_BYTES.. => Ok(bytes - bytes % MIN_SLICE_BYTES),
            _ if by_scratch < MIN_SLICE_BYTES => Err(Shortage::Scratch(self.scratch_chunks)),
            _ => Err(Shortage::Message(self.message_chunks)),
        }
    }
}

/// What has no room for even the shortest slice of so many chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    #[error("a message of its {0} chunks does not fit a link; a larger NCCL_BUFFSIZE may help")]
    Message(u32),
    #[error("it may need {0} chunks of scratch, which is more than the executor has")]
    Scratch(u32),
}

/// Where a schedule's chunks lie in one launch.
///
/// Each *pass* covers one *slice* of every chunk. A message is the slices of its step's chunks,
/// one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The bytes from one segment to the next. They are more than its chunks cover if another
    /// launch does the rest.
    pub segment_stride: usize,
    /// A chunk is never empty.
    pub chunk_bytes: usize,
    /// This is a multiple of 16, and the distance between scratch chunks. The last pass may cover less.
    pub slice_bytes: usize,
}

impl Geometry {
    #[inline]
    pub fn passes(&self) -> usize {
        // Here and below, a small call has no time for a division.
        if self.chunk_bytes <= self.slice_bytes {
            1
        } else {
            self.chunk_bytes.div_ceil(self.slice_bytes)
        }
    }

    /// Bytes of each chunk that `pass` covers.
    #[inline]
    pub fn pass_bytes(&self, pass: usize) -> usize {
        self.slice_bytes.min(self.chunk_bytes - pass * self.slice_bytes)
    }

    /// Where the slice of `chunk` for `pass` starts in its buffer. Passes reuse the same scratch.
    #[inline]
    pub fn offset(&self, chunk: Chunk, chunks_per_segment: u32, pass: usize) -> usize {
        if chunk.buffer == Buffer::Scratch {
            return chunk.index as usize * self.slice_bytes;
        }
        let (segment, within) = match chunks_per_segment {
            ..=1 => (chunk.index, 0),
            chunks => (chunk.index / chunks, chunk.index % chunks),
        };
        segment as usize * self.segment_stride
            + within as usize * self.chunk_bytes
            + pass * self.slice_bytes
    }
}
