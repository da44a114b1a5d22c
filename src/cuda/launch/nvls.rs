//! Describes a rank's side of a job that goes through the NVLink switch, which `kernels/nvls.cuh` runs.

use oxccl_plan::select::Part;

use crate::base::error::{Result, fail};
use crate::cuda::abi::{COPY_TILE_BYTES, HALF_BYTES, MAX_THREADS, PACK_BYTES, WARP};
use crate::cuda::abi::{Form, Job, Pattern, Place};
use crate::cuda::executor::Executor;

/// A block has a warp for this much of what it copies in a pass, and at least one for each tile to sum.
const BYTES_PER_WARP: usize = 2 * COPY_TILE_BYTES;

/// Completes a job that has its call's arithmetic and pattern. All ranks cut the call alike.
pub fn job(executor: &Executor, part: &Part, job: Job) -> Result<Job> {
    let Some(nvls) = &executor.nvls else { fail!(Internal, "the communicator has no NVLS") };
    let (ranks, bytes) = (executor.topology.routes.len(), part.bytes());
    // A half of the block's part of the area holds a slice in each slot.
    let (share, total, slots) = match job.pattern {
        Pattern::AllReduce => {
            (bytes.div_ceil(ranks).next_multiple_of(WARP as usize * PACK_BYTES), bytes, 2 * ranks)
        }
        _ => (bytes, ranks * bytes, ranks),
    };
    let most_blocks = executor.sizes.staged_blocks.min(executor.most_blocks) as usize;
    let longest = HALF_BYTES / slots / COPY_TILE_BYTES * COPY_TILE_BYTES;
    let slices = share.div_ceil(most_blocks * longest) * most_blocks;
    let slice_bytes = share.div_ceil(slices).next_multiple_of(COPY_TILE_BYTES);
    let warps = (ranks.max(4) * slice_bytes / BYTES_PER_WARP) as u32;
    Ok(Job {
        form: Form::Switch,
        program: nvls.address(),
        segment_stride: share as u64,
        chunk_bytes: total as u64,
        slice_bytes: slice_bytes as u32,
        blocks: share.div_ceil(slice_bytes).min(most_blocks) as u16,
        threads: (warps * WARP).min(MAX_THREADS) as u16,
        ..job
    })
}

/// Tells a bound job where the switch finds its input, if that is whole packs of a window.
pub fn attach(executor: &Executor, job: &mut Job) {
    let input = job.buffers[Place::Input as usize];
    let is_whole = (input | job.segment_stride | job.chunk_bytes).is_multiple_of(PACK_BYTES as u64);
    if job.pattern != Pattern::AllGather
        && is_whole
        && let Some(found) =
            executor.symmetric.locate(input..input + job.chunk_bytes, executor.sequence.capture)
    {
        (job.buffers[Place::Scratch as usize], job.scalar) = (found.address, found.position);
    }
}
