//! Describes puts, signals and waits to the kernel `oxccl_rma`, with a track for each rank.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytemuck::Zeroable;
use oxccl_plan::Protocol;

use crate::base::batch::Batch;
use crate::base::error::{Result, fail};
use crate::base::rma::{Action, RmaCall};
use crate::cuda::abi::{INLINE_WORDS, RMA_PIECE_BYTES, WARP, WORD_BYTES, Words};
use crate::cuda::abi::{RmaKind, RmaOp, RmaTrack, Track, TrackKind};
use crate::cuda::driver::api;
use crate::cuda::driver::kernels::Grid;
use crate::cuda::driver::stream::Stream;
use crate::cuda::executor::Executor;
use crate::cuda::rma::GpuBoard;
use crate::cuda::setup::layout::{SPILL_BYTES, threads_for};
use crate::rma::Board;
use crate::rma::board::{MARKS, Path};
use crate::rma::queue::MESSAGE_BYTES;

fn board_of(executor: &Executor) -> &GpuBoard {
    executor.board.as_ref().expect("the communicator takes one-sided calls")
}

/// Allocates what the rank's first one-sided call needs.
pub fn prepare(executor: &Executor) -> Result<()> {
    board_of(executor).pinned().map(drop)
}

/// The batches have only one-sided calls.
pub fn launch(ranks: &[(&mut Executor, Batch<'_>)], stream: Stream) -> Result<()> {
    let (leader, mut words, mut grid) =
        (&ranks[0].0, Words::default(), Grid { blocks: 0, threads: WARP });
    words.reserve::<RmaTrack>(ranks.len());
    // All tracks are resident at once, as one may wait for another.
    let sharers = ranks.iter().map(|(it, _)| it.topology.sharers).max().unwrap_or(1);
    let share = leader.kernels.resident_blocks / sharers / ranks.len() as u32;
    for (index, (executor, batch)) in ranks.iter().enumerate() {
        let (calls, own) = (&batch.exchange.rma, board_of(executor));
        let (pinned, sections) = (own.pinned()?, own.board.sections()?);
        let (offset, ops) = (words.end(), describe(&own.board, calls)?);
        ops.iter().for_each(|&op| words.push(op));
        let longest = |kind| ops.iter().filter(|op| op.kind == kind).map(|op| op.count).max();
        let stored = longest(RmaKind::Store).unwrap_or(0) as usize;
        let most = share.min(executor.most_blocks).min(MARKS as u32).max(1);
        let blocks = stored.div_ceil(RMA_PIECE_BYTES).clamp(1, most as usize) as u32;
        // A rank with an inbox may land messages of any length.
        let copied = if pinned.inbox == 0 { stored } else { MESSAGE_BYTES };
        let threads = threads_for(copied.min(RMA_PIECE_BYTES), Protocol::Simple);
        grid = Grid { blocks: grid.blocks + blocks, threads: grid.threads.max(threads) };
        let track = Track {
            kind: TrackKind::Queues,
            blocks,
            offset,
            items: ops.len() as u32,
            numbered: calls.len() as u32,
            ..super::work::track_of(executor)
        };
        let marks = pinned.sections + sections.offset_of(&sections.own().marks[0]);
        let (board, outbox, inbox) = (pinned.sections, pinned.outbox, pinned.inbox);
        words.set(0, index, RmaTrack { track, board, outbox, inbox, marks });
    }
    let resident = leader.kernels.resident_rma_grids.iter().find(|it| it.blocks >= grid.blocks);
    let Some(resident) = resident.filter(|_| words.0.len() * WORD_BYTES <= SPILL_BYTES) else {
        let calls: usize = ranks.iter().map(|(_, batch)| batch.exchange.rma.len()).sum();
        fail!(
            InvalidUsage,
            "a group of {calls} one-sided calls on {} ranks is too large for one GPU; split it",
            ranks.len()
        );
    };
    grid.threads = grid.threads.min(resident.threads);
    ranks
        .iter()
        .try_for_each(|(executor, batch)| announce(executor, &batch.exchange.rma, stream))?;
    let spill = (words.0.len() > INLINE_WORDS).then_some(leader.private.spill);
    // SAFETY: the stream has waited for the last launch that used the ranks' memory, and the other
    // addresses are in windows.
    unsafe { leader.kernels.rma(stream, grid, &words.0, spill) }
}

fn describe(board: &Board, calls: &[RmaCall]) -> Result<Vec<RmaOp>> {
    let (sections, mut ops) = (board.sections()?, Vec::new());
    let counter = |owner, sender, call: &RmaCall| {
        sections.offset_of(&sections.counters(owner, sender)[call.counter as usize].arrived)
    };
    let describe_one = |call: &RmaCall| {
        let (peer, is_direct) = (call.peer, board.path(call.peer) == Path::Direct);
        let (kind, signal, count) = match call.action {
            Action::Wait(count) => (RmaKind::Expect, counter(board.rank, peer, call), count.into()),
            _ if is_direct => (RmaKind::Store, counter(peer, board.rank, call), 0),
            _ => (RmaKind::Post, u64::from(call.counter) + 1, 0),
        };
        let op = RmaOp { kind, peer, signal, count, ..RmaOp::zeroed() };
        let Some(put) = call.put() else { return op };
        let (source, count, window) =
            (put.source.address() as u64, put.bytes as u64, put.window.id);
        if !is_direct {
            return RmaOp { source, count, window, target: put.offset as u64, ..op };
        }
        // A window that the peer has closed is no longer listed.
        sections.find_listing(peer, window, window).map_or(op, |listing| {
            let start = put.window.address_of(peer).expect("the team's windows are mapped");
            let (target, listing) = ((start + put.offset) as u64, sections.offset_of(listing));
            RmaOp { source, count, window, target, listing, ..op }
        })
    };
    for run in RmaCall::runs(calls) {
        let first = ops.len();
        ops.extend(run.iter().map(describe_one));
        // All waits of a run count at once, so that a peer that has gone is missed at once.
        if run[0].is_wait() {
            ops.extend_from_within(first..);
            ops[first + run.len()..].iter_mut().for_each(|op| op.kind = RmaKind::Wait);
        }
    }
    // The program may end as soon as the kernel has.
    let last_post = ops.iter().rfind(|op| op.kind == RmaKind::Post).copied();
    ops.extend(last_post.map(|op| RmaOp { kind: RmaKind::Flush, ..op }));
    Ok(ops)
}

/// So many messages are about to enter a rank's outbox.
struct Announcement(Weak<Board>, u64);

impl Announcement {
    fn make(&self) {
        let board = self.0.upgrade();
        if let Some(header) = board.as_ref().and_then(|it| it.mapped()).map(|it| it.own()) {
            // Relaxed: see the word.
            header.announced.fetch_add(self.1, Relaxed);
            header.doorbell.ring();
        }
    }
}

/// Has the proxy awake for the calls' messages, and a graph keep what they use.
fn announce(executor: &Executor, calls: &[RmaCall], stream: Stream) -> Result<()> {
    /// Runs on a thread of the driver's, where it may not call the driver.
    unsafe extern "C" fn make(announcement: *mut c_void) {
        // SAFETY: the graph keeps it until its last replay has ended.
        unsafe { &*announcement.cast::<Announcement>() }.make();
    }

    let own = board_of(executor);
    let is_posted = |call: &&RmaCall| !call.is_wait() && own.board.path(call.peer) != Path::Direct;
    let messages_of = |call: &RmaCall| call.put().map_or(1, |it| it.bytes.div_ceil(MESSAGE_BYTES));
    let messages = calls.iter().filter(is_posted).map(messages_of).sum::<usize>() as u64;
    let announcement = Announcement(Arc::downgrade(&own.board), messages);
    let Some(capture) = executor.sequence.capture else {
        if messages > 0 {
            announcement.make();
        }
        return Ok(());
    };
    own.pinned()?.holdings.0.graphs.add(capture)?;
    for put in calls.iter().filter_map(RmaCall::put) {
        executor.symmetric.keep(&put.window, capture)?;
    }
    if messages == 0 {
        return Ok(());
    }
    let kept = Arc::new(announcement);
    let announcement = Arc::as_ptr(&kept).cast_mut().cast();
    capture.keep(kept)?;
    // SAFETY: the stream is being captured into the graph that keeps the announcement.
    unsafe { (api().cuLaunchHostFunc)(stream.handle(), make, announcement) }
        .or_cannot("make the graph wake the thread that carries puts")
}
