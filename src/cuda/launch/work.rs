//! Describes one launch to the kernel: a track for each rank's jobs, and one for its transfers.
//!
//! The two run side by side, so a peer may take part in them in either order.

use bytemuck::Zeroable;

use super::prepare::bind;
use super::{all_pairs, nvls, queues};
use crate::base::batch::{Batch, Prepared};
use crate::base::error::Result;
use crate::base::fingerprint::is_of_collective;
use crate::control::history::pack;
use crate::cuda::abi::{self, Address, Form, Job, Track, TrackKind};
use crate::cuda::abi::{WORD_BYTES, Words};
use crate::cuda::driver::kernels::Grid;
use crate::cuda::executor::Executor;
use crate::cuda::setup::layout::Lane;

/// Sets up the network links, or the memory for one-sided calls, that a batch is the first to use.
#[inline]
pub fn reach_peers(executor: &mut Executor, batch: Batch<'_>) -> Result<()> {
    if !batch.exchange.rma.is_empty() {
        return super::rma::prepare(executor);
    }
    if executor.remote.is_none() {
        return Ok(());
    }
    for schedule in batch.calls.iter().flat_map(|(_, prepared)| &prepared.schedules) {
        if !executor.stored.contains_key(&schedule.id) {
            for (direction, link) in schedule.program.links() {
                executor.reach(
                    direction,
                    link.peer,
                    Lane::Channel(link.channel, schedule.part.protocol),
                )?;
            }
        }
    }
    batch.exchange.transfers.iter().try_for_each(|transfer| queues::reach(executor, transfer))
}

/// Gives the jobs that have something to do. The batch's calls have been prepared.
#[inline]
pub fn jobs<'a>(batch: Batch<'a>) -> impl Iterator<Item = &'a Job> {
    batch.calls.iter().flat_map(|(_, prepared)| jobs_of(prepared)).filter(|job| job.blocks > 0)
}

#[inline]
fn jobs_of(prepared: &Prepared) -> &[Job] {
    prepared.jobs.get().expect("a call is prepared before it is launched")
}

/// Whether the batch needs a track of jobs. Collectives that leave a rank nothing to do still take their
/// numbers there, unless there is no other rank to compare them with.
#[inline]
pub fn has_calls(executor: &Executor, batch: Batch<'_>) -> bool {
    jobs(batch).next().is_some() || !batch.calls.is_empty() && executor.topology.routes.len() > 1
}

/// Gives what all of a rank's tracks have in common.
#[inline]
pub fn track_of(executor: &Executor) -> Track {
    Track {
        state: executor.private.state,
        signals: executor.signals.address,
        timeout: executor.signals.timeout_ticks(),
        ..Track::zeroed()
    }
}

/// Writes what the tracks of a launch point to.
pub struct Writer<'a> {
    pub words: &'a mut Words,
    /// The words will lie here if they do not travel with the launch.
    pub spill: Address,
    /// Each block needs so many.
    pub threads: u32,
    /// Whether the words include programs, and so are only right at the spill address.
    pub holds_programs: bool,
}

impl Writer<'_> {
    /// Gives the rank's track of jobs and its track of queues. One that is not needed has no blocks, and
    /// the second has none as yet.
    pub fn tracks(&mut self, executor: &Executor, batch: Batch<'_>) -> Result<[Track; 2]> {
        let track = track_of(executor);
        let mut tracks = [self.jobs(executor, batch, track), track];
        let threads =
            queues::describe(executor, &batch.exchange.transfers, self.words, &mut tracks)?;
        self.threads = self.threads.max(threads);
        Ok(tracks)
    }

    fn jobs(&mut self, executor: &Executor, batch: Batch<'_>, mut track: Track) -> Track {
        (track.kind, track.peer_mem) = (TrackKind::Jobs, executor.ports.peer_mem);
        if !has_calls(executor, batch) {
            return track;
        }
        (track.offset, track.blocks) = (self.words.reserve::<Job>(jobs(batch).count()), 1);
        let calls = self.words.reserve::<abi::Call>(batch.collectives().count());
        if track.peer_mem != 0 {
            (track.rank, track.ranks) =
                (executor.topology.rank as u8, executor.topology.routes.len() as u8);
        }
        // These programs travel along, each with where it will be.
        let mut carried: Vec<(usize, Address)> = Vec::new();
        for &(call, prepared) in batch.calls {
            if is_of_collective(prepared.fingerprint) {
                let (signature, fingerprint) = (pack(&call.signature), prepared.fingerprint.into());
                self.words.set(
                    calls,
                    track.numbered as usize,
                    abi::Call { signature, fingerprint },
                );
                track.numbered += 1;
            }
            let all = prepared.schedules.iter().zip(jobs_of(prepared));
            for (schedule, &job) in all.filter(|(_, job)| job.blocks > 0) {
                let mut job = bind(job, call);
                job.fingerprint = job.fingerprint.wrapping_add(track.numbered);
                track.uses_network |= job.uses_network;
                if job.form == Form::Switch {
                    nvls::attach(executor, &mut job);
                }
                let own = Grid { blocks: job.blocks.into(), threads: job.threads.into() };
                let grid = all_pairs::attach(executor, &schedule.part, &mut job, self.words)
                    .unwrap_or(own);
                track.blocks = track.blocks.max(grid.blocks);
                self.threads = self.threads.max(grid.threads);
                if matches!(job.form, Form::Steps | Form::ZeroCopy) && job.program == 0 {
                    job.program = self.carry(executor, schedule.id, &mut carried);
                }
                self.words.set(track.offset, track.items as usize, job);
                track.items += 1;
            }
        }
        if track.numbered == 0 {
            // An abort knows that a track runs by its numbers.
            (track.kind, track.numbered) = (TrackKind::Local, 1);
        }
        track
    }

    #[cold]
    fn carry(
        &mut self,
        executor: &Executor,
        id: usize,
        carried: &mut Vec<(usize, Address)>,
    ) -> Address {
        carried.iter().find(|known| known.0 == id).map(|known| known.1).unwrap_or_else(|| {
            let address = self.spill + u64::from(self.words.end()) * WORD_BYTES as u64;
            self.words.0.extend(&executor.carried[&id].0);
            self.holds_programs = true;
            carried.push((id, address));
            address
        })
    }
}
