//! Puts a group's work on the callers' streams, with one launch for each GPU and capture.
//!
//! Separate launches on one stream would run in turn, and the first could wait for ever for a peer
//! that needs the second.

use smallvec::SmallVec;

use super::prepare::prepare;
use super::views::enqueue_copies;
use super::work::{self, Writer};
use super::{queues, rma, shot};
use crate::base::batch::Batch;
use crate::base::error::{Result, fail};
use crate::cuda::abi::{Form, INLINE_WORDS, Track, WARP, WORD_BYTES};
use crate::cuda::driver::device::{Device, Entered};
use crate::cuda::driver::kernels::Grid;
use crate::cuda::driver::stream::{Capture, Stream};
use crate::cuda::executor::Executor;
use crate::cuda::neighbours::{Launch, Meeting};
use crate::cuda::retire;
use crate::cuda::setup::layout::SPILL_BYTES;

type Rank<'a> = (&'a mut Executor, Batch<'a>);

/// The context of a group's first rank. It is entered once, which spares a lone call driver calls.
struct Home {
    device: Device,
    _entered: Entered,
}

impl Home {
    #[inline]
    fn enter(device: Device) -> Result<Self> {
        Ok(Self { device, _entered: device.enter_to_launch()? })
    }

    /// Enters the context of `device`, unless that is the home's.
    #[inline]
    fn visit(&self, device: Device) -> Result<Option<Entered>> {
        (device != self.device).then(|| device.enter_to_launch()).transpose()
    }
}

/// Returns without waiting for the work.
///
/// The outer error refuses the group's streams: it enqueues nothing, and leaves the executors usable.
/// After the inner one, some of the work may be on the streams.
pub fn enqueue(ranks: &mut [Rank<'_>]) -> Result<Result<()>> {
    let Some((first, _)) = ranks.first() else { return Ok(Ok(())) };
    let home = Home::enter(first.device)?;
    for (executor, batch) in ranks.iter_mut() {
        let _entered = home.visit(executor.device)?;
        check_streams(executor, batch.streams)?;
    }
    ranks.sort_by_key(|rank| (destination(rank), rank.0.token()));
    let mut meeting = Meeting::default();
    ranks.chunk_by(go_together).try_for_each(|together| attend(&mut meeting, together))?;
    // This may allocate, which must not have to wait for a kernel of the same group.
    let reached =
        ranks.iter_mut().try_for_each(|(executor, batch)| work::reach_peers(executor, *batch));
    let met = reached.and_then(|()| meeting.open());
    let _no_freeing = retire::postpone();
    Ok(met.and_then(|()| {
        ranks.chunk_by_mut(go_together).try_for_each(|together| {
            let _entered = home.visit(together[0].0.device)?;
            enqueue_together(together, &mut meeting)
        })
    }))
}

impl Executor {
    /// Gives the id of the stream that [`enqueue`] last used, unless a graph is involved.
    pub fn last_stream(&self) -> Option<u64> {
        self.sequence.last_stream()
    }
}

fn destination((executor, _): &Rank<'_>) -> (Device, Option<Capture>) {
    (executor.device, executor.sequence.capture)
}

fn go_together(a: &Rank<'_>, b: &Rank<'_>) -> bool {
    destination(a) == destination(b)
}

/// Gives each stream once.
fn streams_of(ranks: &[Rank<'_>]) -> SmallVec<[Stream; 2]> {
    let mut streams = SmallVec::new();
    for stream in ranks.iter().flat_map(|(_, batch)| batch.streams).map(|&handle| Stream(handle)) {
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }
    streams
}

/// Also notes which capture they are part of.
fn check_streams(executor: &mut Executor, streams: &[usize]) -> Result<()> {
    for (index, &handle) in streams.iter().enumerate() {
        let stream = Stream(handle);
        let capture = stream.capture()?;
        if index > 0 && capture != executor.sequence.capture {
            fail!(
                InvalidUsage,
                "the streams of one communicator in a group must all be captured in the same \
                 graph, or none of them captured"
            );
        }
        executor.sequence.capture = capture;
        executor.kernels.check_stream(stream, &executor.junction)?;
    }
    Ok(())
}

/// Adds the ranks of one launch that have neighbours.
#[inline]
fn attend(meeting: &mut Meeting, together: &[Rank<'_>]) -> Result<()> {
    let seated = together.iter().filter_map(|(it, batch)| Some((it, it.seat.as_ref()?, *batch)));
    for (index, (executor, seat, batch)) in seated.enumerate() {
        let is_along = |peer| {
            together
                .iter()
                .any(|(it, _)| (it.token(), it.topology.rank) == (executor.token(), peer))
        };
        let neighbours = executor.topology.neighbours.iter().copied();
        let apart: SmallVec<[_; 16]> = neighbours.filter(|&peer| !is_along(peer)).collect();
        let (streams, capture) = (&streams_of(together), executor.sequence.capture);
        meeting.add(seat, Launch { batch, streams, capture, apart: &apart, leads: index == 0 })?;
    }
    Ok(())
}

fn enqueue_together(ranks: &mut [Rank<'_>], meeting: &mut Meeting) -> Result<()> {
    let streams = streams_of(ranks);
    let Some((&first, others)) = streams.split_first() else { return Ok(()) };

    for &other in others {
        other.record(&ranks[0].0.junction)?;
        first.wait_for(&ranks[0].0.junction)?;
    }
    ranks.iter_mut().try_for_each(|(executor, _)| executor.sequence.precede(first))?;
    let launched = get_all_ready(ranks, first).and_then(|()| launch(ranks, first));
    let met = meeting.close(ranks[0].0.device);
    // Even after a failure, some kernels may be on the stream and need the executors' memory.
    ranks.iter_mut().try_for_each(|(executor, _)| executor.sequence.advance(first))?;
    others.iter().try_for_each(|other| ranks[0].0.sequence.precede(*other))?;
    launched.and(met)
}

/// Snapshots come first, since another communicator's copies may overwrite their sources.
fn get_all_ready(ranks: &mut [Rank<'_>], stream: Stream) -> Result<()> {
    for (executor, batch) in ranks.iter_mut() {
        enqueue_copies(executor, &batch.exchange.snapshots, stream)?;
    }
    ranks.iter_mut().try_for_each(|(executor, batch)| get_ready(executor, *batch, stream))
}

/// Enqueues the rest of what comes before a batch's kernel.
fn get_ready(executor: &mut Executor, batch: Batch<'_>, stream: Stream) -> Result<()> {
    if let Some(capture) = executor.sequence.capture {
        executor.holdings.0.graphs.add(capture)?;
        executor.signals.halt_copy.expect_late_starts();
    }
    enqueue_copies(executor, &batch.exchange.copies, stream)?;
    if let Executor { remote: Some(remote), kernels, sequence, .. } = executor {
        remote.write_ports(kernels, sequence, stream)?;
    }
    for (_, prepared) in batch.calls {
        prepared.jobs.get_or_prepare(|| prepare(executor, prepared, stream))?;
    }
    Ok(())
}

fn launch(ranks: &mut [Rank<'_>], stream: Stream) -> Result<()> {
    if !ranks[0].1.exchange.rma.is_empty() {
        return rma::launch(ranks, stream);
    }
    let mut words = std::mem::take(&mut ranks[0].0.words);
    let spill = ranks[0].0.private.spill;
    let tracks_of = |(executor, batch): &Rank<'_>| {
        usize::from(work::has_calls(executor, *batch))
            + usize::from(!batch.exchange.transfers.is_empty())
    };
    words.0.clear();
    words.reserve::<Track>(ranks.iter().map(tracks_of).sum());
    let mut writer = Writer { words: &mut words, spill, threads: WARP, holds_programs: false };
    let mut tracks = SmallVec::<[_; 1]>::new();
    for (executor, batch) in ranks.iter() {
        tracks.push(writer.tracks(executor, *batch)?);
    }
    let (most_threads, spare) = fit(ranks, &mut tracks)?;
    let (mut blocks, mut written) = (0, 0);
    for ((executor, _), own) in ranks.iter().zip(&mut tracks) {
        let watchers = queues::place(executor, writer.words, own, spare, most_threads);
        writer.threads = writer.threads.max(watchers);
        for &track in own.iter().filter(|track| track.blocks > 0) {
            writer.words.set(0, written, track);
            (blocks, written) = (blocks + track.blocks, written + 1);
        }
    }
    let grid = Grid { blocks, threads: writer.threads.min(most_threads) };
    let holds_programs = writer.holds_programs;
    if words.0.len() * WORD_BYTES > SPILL_BYTES {
        let calls: usize =
            ranks.iter().map(|(_, it)| it.calls.len() + it.exchange.transfers.len()).sum();
        fail!(
            InvalidUsage,
            "a group of {calls} operations on one GPU takes over {SPILL_BYTES} bytes to describe"
        );
    }
    for ((executor, _), own) in ranks.iter().zip(&tracks) {
        for _ in own.iter().filter(|track| track.uses_network) {
            executor.sequence.announce(&executor.signals, stream)?;
        }
    }
    let (leader, batch) = &ranks[0];
    let is_one_job =
        matches!(*tracks, [[Track { items: 1, numbered: 1, .. }, Track { items: 0, .. }]]);
    if is_one_job && work::jobs(*batch).all(|job| job.form == Form::Shot) {
        // SAFETY: the stream has waited for the last launch that used the executor's memory, and the
        // other addresses are in the call's buffers.
        unsafe { shot::launch(leader, stream, grid, &words.0) }?;
    } else if blocks > 0 {
        let spills = holds_programs || words.0.len() > INLINE_WORDS;
        // SAFETY: the stream has waited for the last launch that used the leader's spill area and
        // the executors' links, and the other addresses are in the calls' buffers.
        unsafe { leader.kernels.run(stream, grid, &words.0, spills.then_some(spill)) }?;
    }
    ranks[0].0.words = words;
    Ok(())
}

/// Makes all tracks resident at once, since their peers may come to them in any order. The ranks have
/// agreed on a job's blocks but not on its warps, so blocks are narrowed until they fit. Gives the most
/// threads that one may have, and how many blocks each rank has to spare.
#[inline]
fn fit(ranks: &[Rank<'_>], tracks: &mut [[Track; 2]]) -> Result<(u32, u32)> {
    let (leader, mut least) = (&ranks[0].0, 0);
    for &Grid { blocks, threads } in &leader.kernels.resident_grids {
        tracks.iter_mut().for_each(|[_, queues]| queues.blocks = queues.items.div_ceil(threads));
        least = tracks.iter().flatten().map(|track| track.blocks).sum();
        // Ranks on this GPU that are launched apart need their share of it too.
        let share_of = |own: &[Rank<'_>]| blocks * own.len() as u32 / own[0].0.topology.sharers;
        let by_communicator = ranks.chunk_by(|a, b| a.0.token() == b.0.token());
        let share = by_communicator.map(share_of).fold(blocks, u32::min);
        if least <= share {
            return Ok((threads, (share - least) / ranks.len() as u32));
        }
    }
    fail!(
        InvalidUsage,
        "a group of {} communicators needs {least} thread blocks at once, which is more than GPU {} \
         holds for them; split the group, or lower NCCL_MAX_CTAS",
        ranks.len(),
        leader.device.ordinal()
    )
}
