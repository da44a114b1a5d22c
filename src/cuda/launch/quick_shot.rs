//! Finds whether `kernels/quick_shot.cuh` can run a lone shot, and describes the shot to it.

use bytemuck::Zeroable;

use crate::cuda::abi::{self, DataType, LoneShot, MAX_QUICK_RANKS, MAX_SHOT_BLOCKS, ORDER_BITS};
use crate::cuda::abi::{MAX_FAST_RANKS, Scale, recv_mem_bytes};
use crate::cuda::abi::{Operator, PACK_BYTES, Pattern, PeerMem, Piece, QuickArgs, QuickPlace};
use crate::cuda::driver::kernels::{Grid, QuickKernel};
use crate::cuda::executor::Executor;
use crate::cuda::setup::layout::SPILL_BYTES;

// A rank sends to itself through the spill area, which a lone shot has no other use for.
const _: () = assert!(recv_mem_bytes(MAX_SHOT_BLOCKS) <= SPILL_BYTES);

#[inline]
fn kernel(job: &abi::Job, ranks: u8) -> Option<QuickKernel> {
    use QuickKernel::*;
    let is_one_shot = match job.pattern {
        Pattern::AllGather | Pattern::AllToAll => return Some(Copies),
        pattern => pattern == Pattern::AllReduce,
    };
    // The kernels round only the result.
    let rounds_once = ranks == 2 || ranks >= job.accumulates_from;
    let [one_shot, scattered] = match job.type_ {
        _ if job.op != Operator::Sum || job.scale != Scale::None => return None,
        DataType::F32 => [OneShotF32, ScatteredF32],
        DataType::Bf16 if rounds_once => [OneShotBf16, ScatteredBf16],
        DataType::F16 if rounds_once => [OneShotF16, ScatteredF16],
        _ => return None,
    };
    Some(if is_one_shot { one_shot } else { scattered })
}

#[inline]
pub fn describe(
    executor: &Executor,
    lone: &LoneShot,
    grid: Grid,
) -> Option<(QuickKernel, QuickArgs)> {
    let LoneShot { track, job, call } = *lone;
    let (own_rank, ranks) = (u32::from(track.rank), usize::from(track.ranks));
    let [input, output, _] = job.buffers;
    let (stride, chunk) = (job.segment_stride, job.chunk_bytes);
    let is_one_round = job.slice_bytes == grid.threads * PACK_BYTES as u32
        && stride.min(chunk) <= u64::from(grid.blocks * job.slice_bytes);
    if !is_one_round || ranks > MAX_QUICK_RANKS || stride * ranks as u64 > u32::MAX.into() {
        return None;
    }
    let kernel = kernel(&job, track.ranks)?;

    let piece = |rank: u32, offset: u64| {
        let bytes = match job.pattern {
            Pattern::TwoShotAllReduce => stride.min(chunk.saturating_sub(u64::from(rank) * stride)),
            _ => chunk,
        };
        let is_aligned = (input | output | offset).is_multiple_of(PACK_BYTES as u64);
        let whole_bytes = if is_aligned { bytes - bytes % PACK_BYTES as u64 } else { 0 };
        Piece { offset: offset as u32, bytes: bytes as u32, whole_bytes: whole_bytes as u32 }
    };
    let own_memory = PeerMem { ours: executor.private.spill, theirs: executor.private.spill };
    let vacant = QuickPlace { memory: own_memory, rank: own_rank, ..Zeroable::zeroed() };
    let mut args = QuickArgs {
        track,
        call,
        input,
        output,
        own: piece(own_rank, 0),
        irregular_from: u32::MAX,
        fingerprint: job.fingerprint,
        pattern: job.pattern,
        places: [vacant; _],
        ..Zeroable::zeroed()
    };
    for (index, place) in args.places[..ranks].iter_mut().enumerate() {
        place.rank = match ranks {
            // The order of two terms does not show in their sum.
            2 => own_rank ^ 1 ^ index as u32,
            _ => (job.program >> (index as u32 * ORDER_BITS)) as u32 % MAX_FAST_RANKS,
        };
        place.piece = piece(place.rank, u64::from(place.rank) * stride);
        if place.rank != own_rank {
            place.memory = executor.ports.peers[place.rank as usize];
            args.peers |= 1 << index;
        }
        if place.piece.whole_bytes < place.piece.bytes {
            args.irregular_from = args.irregular_from.min(place.piece.whole_bytes);
            args.irregular_to = args.irregular_to.max(place.piece.bytes);
        }
    }
    Some((kernel, args))
}
