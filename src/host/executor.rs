//! Drives launches and transfers to their end on the calling thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxccl_plan::Capacity;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Progress;
use super::code::Code;
use super::link::Layout;
use super::links::Links;
use super::region::Region;
use super::run::{Cursor, Run};
use super::transfer::Transfers;
use super::wait::Backoff;
use crate::config::Settings;
use crate::control::Peers;
use crate::error::{Result, fail};
use crate::launch::{Batch, Launch};

const SCRATCH_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

/// One rank of a host communicator.
pub struct Executor {
    links: Links,
    layout: Layout,
    /// By routine number.
    codes: Vec<Option<Code>>,
    scratch: Vec<CacheLine>,
    cursors: Vec<Cursor>,
    watch: Watch,
}

/// How a rank waits, and what ends a wait.
struct Watch {
    /// Whether there are more ranks than cores for them.
    crowded: bool,
    aborted: Arc<AtomicBool>,
    timeout: Option<Duration>,
}

impl Watch {
    #[cold]
    fn check(&self, region: &Region, stalled: Duration) -> Result<()> {
        // Relaxed: the flag is the whole message.
        if self.aborted.load(Ordering::Relaxed) {
            fail!(InvalidUsage, "the communicator was aborted during the call");
        }
        if let Some(rank) = region.failed_rank() {
            fail!(Remote, "a call failed on rank {rank}, so this one cannot finish");
        }
        if let Some(timeout) = self.timeout.filter(|&timeout| stalled >= timeout) {
            fail!(Timeout, "the call made no progress for {timeout:?} (OXCCL_TIMEOUT)");
        }
        Ok(())
    }
}

impl Executor {
    /// Collective. Setting `aborted` ends any wait.
    pub fn connect(
        peers: &mut Peers,
        settings: &Settings,
        aborted: Arc<AtomicBool>,
    ) -> Result<Self> {
        let layout = Layout::new(settings.buffer_bytes);
        let links = Links::new(Region::share(peers, layout)?);
        let mut cores = peers.all_gather(&own_cores())?.concat();
        cores.sort_unstable();
        cores.dedup();
        let crowded = cores.len() < peers.ranks() as usize;
        let watch = Watch { crowded, aborted, timeout: settings.timeout };
        Ok(Self { links, layout, codes: vec![], scratch: vec![], cursors: vec![], watch })
    }

    pub fn capacity(&self) -> Capacity {
        capacity(self.layout)
    }

    /// Runs a lone call.
    ///
    /// # Safety
    /// Each launch's addresses are valid for the chunks that its schedule names.
    #[inline]
    pub unsafe fn run(&mut self, launches: &[Launch]) -> Result<()> {
        for launch in launches {
            self.prepare(launch)?;
            let Self { links, codes, scratch, cursors, watch, .. } = self;
            // SAFETY: the launch is prepared, and the caller vouches for its addresses.
            let run = unsafe { resume(codes, scratch, launch) };
            let mut backoff = Backoff::new(watch.crowded, 1);
            loop {
                let progress = run.advance(cursors, links)?;
                if progress.finished {
                    break;
                } else if progress.moved {
                    backoff = Backoff::new(watch.crowded, 1);
                } else if let Some(stalled) = backoff.pause(links.region().doorbell()) {
                    watch.check(links.region(), stalled)?;
                }
            }
        }
        Ok(())
    }

    /// Ends the other ranks' waits after a call has failed here, leaving the links out of step.
    pub fn abandon(&self) {
        self.links.region().record_failure();
    }

    /// Compiles the launch if it is new, makes room for its scratch and puts it at its start.
    #[inline]
    fn prepare(&mut self, launch: &Launch) -> Result<()> {
        let code = match self.codes.get(launch.routine.id) {
            Some(Some(code)) => code,
            _ => self.compile(launch)?,
        };
        let (blocks, scratch_bytes) =
            (code.blocks.len(), code.scratch_chunks * launch.geometry.slice_bytes);
        let lines = scratch_bytes.div_ceil(size_of::<CacheLine>());
        if lines > self.scratch.len() {
            self.scratch.resize(lines, CacheLine([0; _]));
        }
        self.cursors.clear();
        self.cursors.resize(blocks, Cursor::default());
        Ok(())
    }

    #[cold]
    fn compile(&mut self, launch: &Launch) -> Result<&Code> {
        let code = Code::compile(&launch.routine.schedule, &mut self.links)?;
        self.codes.resize_with(self.codes.len().max(launch.routine.id + 1), || None);
        Ok(self.codes[launch.routine.id].insert(code))
    }
}

/// What a communicator with `NCCL_BUFFSIZE` set to `buffer_bytes` can run.
pub fn capacity_for(buffer_bytes: Option<usize>) -> Capacity {
    capacity(Layout::new(buffer_bytes))
}

fn capacity(layout: Layout) -> Capacity {
    Capacity { message_bytes: layout.message_bytes, scratch_bytes: SCRATCH_BYTES, blocks: u32::MAX }
}

fn own_cores() -> Vec<u32> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU as u32).filter(|&core| allowed.is_set(core as usize)).collect()
}

/// # Safety
/// The launch was the last to be prepared, and its addresses are valid.
#[inline]
unsafe fn resume<'a>(
    codes: &'a [Option<Code>],
    scratch: &'a mut [CacheLine],
    launch: &'a Launch,
) -> Run<'a> {
    let code = codes[launch.routine.id].as_ref().expect("the launch was prepared");
    // SAFETY: preparing sized the scratch, and the caller vouches for the rest.
    unsafe { Run::new(code, launch, scratch.as_mut_ptr().cast()) }
}

/// One communicator's unfinished share of a group.
struct Task<'a> {
    executor: &'a mut Executor,
    /// The first is prepared.
    launches: &'a [Launch],
    transfers: Transfers,
}

impl<'a> Task<'a> {
    /// # Safety
    /// While the task lives, the addresses in the batch are valid.
    unsafe fn new(executor: &'a mut Executor, batch: &'a Batch) -> Result<Self> {
        let message_bytes = executor.layout.message_bytes;
        // SAFETY: the caller vouches for the addresses.
        let transfers =
            unsafe { Transfers::new(&batch.transfers, &mut executor.links, message_bytes)? };
        batch.launches.first().map_or(Ok(()), |launch| executor.prepare(launch))?;
        Ok(Self { executor, launches: &batch.launches, transfers })
    }

    fn advance(&mut self) -> Result<Progress> {
        let mut progress = self.transfers.advance(&mut self.executor.links)?;
        while let [launch, later @ ..] = self.launches {
            let Executor { links, codes, scratch, cursors, .. } = self.executor;
            // SAFETY: the first launch is prepared, and `new` was promised valid addresses.
            let own = unsafe { resume(codes, scratch, launch) }.advance(cursors, links)?;
            progress = progress.and(own);
            if !own.finished {
                break;
            }
            later.first().map_or(Ok(()), |launch| self.executor.prepare(launch))?;
            self.launches = later;
        }
        Ok(progress)
    }
}

/// Runs the batches of a group side by side, and gives the outcome of each.
///
/// # Safety
/// The addresses in the batches are valid.
pub unsafe fn run_group(group: Vec<(&mut Executor, &Batch)>) -> Vec<Result<()>> {
    let mut outcomes = vec![Ok(()); group.len()];
    let crowded = group.iter().any(|(executor, _)| executor.watch.crowded);
    let mut tasks = Vec::new();
    for (number, (executor, batch)) in group.into_iter().enumerate() {
        // SAFETY: the caller vouches for the addresses.
        match unsafe { Task::new(executor, batch) } {
            Ok(task) => tasks.push((number, task)),
            Err(error) => outcomes[number] = Err(error),
        }
    }
    let mut backoff = Backoff::new(crowded, tasks.len());
    let mut stalled = None;
    while !tasks.is_empty() {
        let mut moved = false;
        tasks.retain_mut(|(number, task)| {
            let progress = task.advance().and_then(|progress| {
                let Executor { watch, links, .. } = &task.executor;
                match stalled.filter(|_| !progress.moved && !progress.finished) {
                    Some(stalled) => watch.check(links.region(), stalled).map(|()| progress),
                    None => Ok(progress),
                }
            });
            let progress = progress.unwrap_or_else(|error| {
                task.executor.abandon();
                outcomes[*number] = Err(error);
                Progress::FINISHED
            });
            moved |= progress.moved;
            !progress.finished
        });
        stalled = match tasks.first() {
            Some((_, task)) if !moved => backoff.pause(task.executor.links.region().doorbell()),
            _ => {
                backoff = Backoff::new(crowded, tasks.len());
                None
            }
        };
    }
    outcomes
}
