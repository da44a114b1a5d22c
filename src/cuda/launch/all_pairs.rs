//! Describes a rank's side of a zero-copy or staged job, which `kernels/all_pairs.cuh` runs.
//!
//! Only a rank knows whether its buffers are registered, so the kernels agree among themselves
//! whether to use them.

use oxccl_plan::select::Part;
use oxccl_plan::{Form, Orders};

use crate::cuda::abi::{self, Buffers, Job, Pattern, Tiling, Words};
use crate::cuda::abi::{COPY_TILE_BYTES, HALF_BYTES, MAX_THREADS, WARP};
use crate::cuda::driver::kernels::Grid;
use crate::cuda::executor::Executor;

/// A warp takes time to start and end, so a block has one for this much of what it reads in a pass.
const BYTES_PER_WARP: usize = 2 * COPY_TILE_BYTES;
/// Where a call does little but wait for loads from peers, its warps count and not its blocks. So
/// each block gathers at least this much, and the rest of the multiprocessors are left to the program.
const LEAST_GATHERED_BYTES: usize = 64 << 10;

/// Completes a job that has its call's arithmetic and pattern. It needs no steps.
pub fn staged_job(executor: &Executor, part: &Part, orders: &Orders, job: Job) -> Job {
    let job =
        Job { form: abi::Form::Staged, segment_stride: part.geometry.segment_stride as u64, ..job };
    let (_, Grid { blocks, threads }) = cut(executor, part, orders, &job);
    Job { blocks: blocks as u16, threads: threads as u16, ..job }
}

/// Adds what the kernel needs to know of a bound job, with the pointers for its peers if every one can
/// reach the buffers that it would read. Gives the grid that this takes, unless the steps will run.
#[inline]
pub fn attach(executor: &Executor, part: &Part, job: &mut Job, words: &mut Words) -> Option<Grid> {
    let Form::ZeroCopy { orders, .. } = &part.form else { return None };
    job.has_pointers = push_pointers(executor, part, job, words).is_some();
    if !job.has_pointers && job.form != abi::Form::Staged {
        return None;
    }
    let (tiling, grid) = cut(executor, part, orders, job);
    job.tiling = words.end();
    words.push(tiling);
    // No share reaches into more pieces than this.
    let pieces = tiling.share.div_ceil(tiling.piece_slices) as usize + 1;
    let own = orders[executor.topology.rank as usize].iter().skip(tiling.first_piece as usize);
    own.take(pieces).for_each(|order| words.push(order.bits()));
    // Should a peer decline, the steps need all of their blocks, but can do with any number of warps.
    Some(Grid { blocks: grid.blocks.max(job.blocks.into()), ..grid })
}

#[inline]
fn push_pointers(executor: &Executor, part: &Part, job: &Job, words: &mut Words) -> Option<()> {
    let ([input, output, _], bytes) = (job.buffers, part.bytes());
    let exposed = match job.pattern {
        Pattern::AllReduce | Pattern::TwoShotAllReduce | Pattern::AllGather => bytes,
        // The rank would overwrite what its peers have yet to read.
        Pattern::AllToAll if input == output => return None,
        Pattern::ReduceScatter | Pattern::AllToAll => {
            (executor.topology.routes.len() - 1) * job.segment_stride as usize + bytes
        }
    };
    let result = (job.pattern == Pattern::AllReduce).then_some(output);
    let [inputs, outputs] =
        executor.exporter.as_ref()?.find(input, result, exposed, executor.sequence.capture)?;
    for (input, output) in inputs.into_iter().zip(outputs) {
        words.push(Buffers { input, output });
    }
    Some(())
}

/// Cuts a segment into slices for as many blocks and as few passes as can be. For a staged job, all
/// ranks get the same.
#[inline]
fn cut(executor: &Executor, part: &Part, orders: &Orders, job: &Job) -> (Tiling, Grid) {
    let (rank, ranks, sizes) = (executor.topology.rank as usize, orders.len(), &executor.sizes);
    let most_blocks = match job.form {
        abi::Form::Staged => sizes.staged_blocks,
        _ => sizes.wide_blocks.min(sizes.blocks),
    };
    let most_blocks = most_blocks.min(executor.most_blocks) as usize;
    // A half of the block's part of the area holds a slice in each slot.
    let (shares, slots) = match job.pattern {
        Pattern::AllReduce | Pattern::TwoShotAllReduce => (ranks, ranks),
        Pattern::ReduceScatter | Pattern::AllToAll => (1, ranks - 1),
        Pattern::AllGather => (1, 1),
    };
    let longest = HALF_BYTES / slots / COPY_TILE_BYTES * COPY_TILE_BYTES;
    let (bytes, pieces) = (part.bytes(), orders[rank].len());
    let (piece_bytes, in_a_pass) = (bytes / pieces, shares * most_blocks);
    let wanted = bytes.div_ceil(in_a_pass * longest) * in_a_pass / pieces;
    let is_mostly_remote = job.pattern == Pattern::AllGather && ranks > 2;
    let shortest = if is_mostly_remote { LEAST_GATHERED_BYTES / ranks } else { 0 };
    let slice_bytes = piece_bytes
        .div_ceil(wanted.max(1))
        .max(shortest)
        .next_multiple_of(COPY_TILE_BYTES)
        .min(longest);
    let piece_slices = piece_bytes.div_ceil(slice_bytes);
    let share = (pieces * piece_slices).div_ceil(shares);
    let tiling = Tiling {
        piece_bytes: piece_bytes as u64,
        slice_bytes: slice_bytes as u32,
        piece_slices: piece_slices as u32,
        slices: (pieces * piece_slices) as u32,
        share: share as u32,
        first_piece: (rank % shares * share / piece_slices) as u64,
    };
    let warps = (ranks * slice_bytes / BYTES_PER_WARP) as u32;
    (
        tiling,
        Grid { blocks: share.min(most_blocks) as u32, threads: (warps * WARP).min(MAX_THREADS) },
    )
}
