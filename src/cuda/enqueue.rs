//! Puts a group's work on the callers' streams, with one launch for each GPU.
//!
//! Separate launches on one stream would run in turn, and the first could wait for ever for a peer
//! that needs the second.

use smallvec::SmallVec;

use super::abi::{INLINE_WORDS, WORD_BYTES};
use super::executor::{Executor, SPILL_BYTES};
use super::stream::Stream;
use super::work::{self, Demand};
use crate::error::{Result, fail};
use crate::launch::{Launch, Transfer};

/// One communicator's part of a group. The fields are a `Batch`'s.
pub struct Share<'a> {
    pub executor: &'a mut Executor,
    pub launches: &'a [Launch],
    pub transfers: &'a [Transfer],
    pub streams: &'a [usize],
}

/// Returns without waiting for the work.
///
/// # Safety
/// The addresses in the shares are valid on their GPUs until the work has run.
pub unsafe fn enqueue(shares: &mut [Share<'_>]) -> Result<()> {
    // Tokens order communicators alike on all ranks, in case they must take turns on a GPU.
    shares.sort_by_key(|share| (share.executor.device, share.executor.topology.token));
    let mut by_device = shares.chunk_by_mut(|a, b| a.executor.device == b.executor.device);
    // SAFETY: the caller vouches for the addresses.
    by_device.try_for_each(|shares| unsafe { enqueue_on_device(shares) })
}

unsafe fn enqueue_on_device(shares: &mut [Share<'_>]) -> Result<()> {
    let _entered = shares[0].executor.device.enter()?;
    let mut streams = SmallVec::<[Stream; 2]>::new();
    for stream in shares.iter().flat_map(|share| share.streams).map(|&handle| Stream(handle)) {
        if !streams.contains(&stream) {
            if stream.is_capturing()? {
                fail!(InvalidUsage, "this version of oxccl cannot be captured in a CUDA graph");
            }
            streams.push(stream);
        }
    }
    let Some((&first, others)) = streams.split_first() else { return Ok(()) };

    for &other in others {
        other.record(&shares[0].executor.junction)?;
        first.wait_for(&shares[0].executor.junction)?;
    }
    for share in shares.iter() {
        first.wait_for(&share.executor.last_launch)?;
    }
    // SAFETY: the caller vouches for the addresses.
    let launched = unsafe { launch_in_waves(shares, first) };
    // Even after a failure, some kernels may be on the stream and need the executors' memory.
    for share in shares.iter() {
        first.record(&share.executor.last_launch)?;
    }
    others.iter().try_for_each(|other| other.wait_for(&shares[0].executor.last_launch))?;
    launched
}

/// Launches as many whole communicators together as can be resident. One always can.
unsafe fn launch_in_waves(shares: &mut [Share<'_>], stream: Stream) -> Result<()> {
    let resident = shares[0].executor.kernels.resident_blocks;
    let mut demands = SmallVec::<[Demand; 1]>::new();
    for share in shares.iter_mut() {
        demands.push(Demand::of(share, stream)?);
    }
    let (mut start, mut blocks) = (0, 0);
    let mut next = 0;
    while next < shares.len() {
        let token = shares[next].executor.topology.token;
        let ranks =
            shares[next..].iter().take_while(|s| s.executor.topology.token == token).count();
        let needed: u32 = demands[next..next + ranks].iter().map(Demand::least_blocks).sum();
        if blocks + needed > resident && next > start {
            // SAFETY: the caller vouches for the addresses.
            unsafe { launch(&mut shares[start..next], &demands[start..next], stream) }?;
            (start, blocks) = (next, 0);
        }
        (next, blocks) = (next + ranks, blocks + needed);
    }
    // SAFETY: as above.
    unsafe { launch(&mut shares[start..], &demands[start..], stream) }
}

unsafe fn launch(shares: &mut [Share<'_>], demands: &[Demand], stream: Stream) -> Result<()> {
    let mut words = std::mem::take(&mut shares[0].executor.words);
    let leader = &*shares[0].executor;
    let spill = leader.private.spill;
    let description = work::describe(shares, demands, spill, &mut words)?;
    if words.0.len() * WORD_BYTES > SPILL_BYTES {
        let calls: usize = shares.iter().map(|s| s.launches.len() + s.transfers.len()).sum();
        fail!(
            InvalidUsage,
            "a group of {calls} operations on one GPU takes over {SPILL_BYTES} bytes to describe"
        );
    }
    if description.grid.blocks > 0 {
        let spills = description.holds_routines || words.0.len() > INLINE_WORDS;
        // SAFETY: the stream has waited for the last launch that used the leader's spill area and
        // the executors' links. The caller vouches for the other addresses.
        unsafe { leader.kernels.run(stream, description.grid, &words.0, spills.then_some(spill)) }?;
    }
    shares[0].executor.words = words;
    Ok(())
}
