//! Shapes the job of a shot, which `kernels/shot.cuh` runs, and launches one that is alone.
//!
//! An event follows each direct call. Whether a real driver starts a shot early across that is not
//! known.

use oxccl_plan::Order;
use oxccl_plan::select::Part;

use super::quick_shot;
use crate::base::error::Result;
use crate::cuda::abi::{Form, Job, LoneShot, MAX_FAST_RANKS, ORDER_BITS, PACK_BYTES, Pattern};
use crate::cuda::abi::{SHOT_BYTES, WARP};
use crate::cuda::driver::kernels::Grid;
use crate::cuda::driver::stream::Stream;
use crate::cuda::executor::Executor;

/// A warp moves a pack in each lane.
const WARP_BYTES: usize = WARP as usize * PACK_BYTES;
/// A shot spreads over more blocks before it gives one more than this for each peer.
const LEAST_SLICE_BYTES: usize = 4 * WARP_BYTES;

const _: () = assert!(MAX_FAST_RANKS == oxccl_plan::MAX_FAST_RANKS);

/// Completes a job that has its call's arithmetic and pattern.
pub fn job(executor: &Executor, part: &Part, order: Order, least_blocks: u32, job: Job) -> Job {
    let (rank, ranks, bytes) = (executor.topology.rank, part.shape().ranks, part.bytes());
    let stride = match job.pattern {
        // The last ranks' pieces may be shorter, or empty.
        Pattern::TwoShotAllReduce => bytes.div_ceil(ranks as usize).next_multiple_of(PACK_BYTES),
        _ => part.geometry.segment_stride,
    };
    let longest = stride.min(bytes);
    let wanted = (longest / LEAST_SLICE_BYTES).max(least_blocks as usize);
    let most = wanted.min(executor.sizes.shot_blocks.min(executor.most_blocks) as usize).max(1);
    let slice_bytes = longest.div_ceil(most).next_multiple_of(WARP_BYTES).min(SHOT_BYTES);
    // The kernel waits for all but its own rank, so that fills the positions past the last.
    let with_own = |bits: u64, position: u32| {
        let shift = position * ORDER_BITS;
        bits & !(u64::from(MAX_FAST_RANKS - 1) << shift) | u64::from(rank) << shift
    };
    Job {
        program: (ranks..MAX_FAST_RANKS).fold(order.bits(), with_own),
        segment_stride: stride as u64,
        chunk_bytes: bytes as u64,
        slice_bytes: slice_bytes as u32,
        blocks: longest.div_ceil(slice_bytes).min(most) as u16,
        threads: (slice_bytes / PACK_BYTES) as u16,
        form: Form::Shot,
        ..job
    }
}

/// # Safety
/// The words are one track of `grid` with one shot and its call, and name memory that is the kernel's
/// to use when it runs.
#[inline]
pub unsafe fn launch(executor: &Executor, stream: Stream, grid: Grid, words: &[u64]) -> Result<()> {
    assert_eq!(size_of_val(words), size_of::<LoneShot>());
    // SAFETY: the words were written as these records, and the caller vouches for what they hold.
    unsafe {
        let lone = &*words.as_ptr().cast::<LoneShot>();
        match quick_shot::describe(executor, lone, grid) {
            Some((kernel, args)) => executor.kernels.shoot_quickly(stream, grid, kernel, &args),
            None => executor.kernels.shoot(stream, grid, lone),
        }
    }
}
