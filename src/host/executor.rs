//! Drives jobs and transfers to their end on the calling thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use oxccl_plan::{Capacity, Schedule};

use super::Progress;
use super::code::Code;
use super::job::Job;
use super::lending::SHORTEST_LOAN;
use super::link::Layout;
use super::links::Links;
use super::loans::{Lendable, heap};
use super::reducer::Reducer;
use super::region::{REQUEST_CHANNEL, Region};
use super::remote::Remote;
use super::requests::{self, Requests};
use super::run::{Cursor, Run};
use super::streaming::Writer;
use super::transfer::Transfers;
use super::views::copy_locally;
use super::wait::Backoff;
use super::watch::Watch;
use crate::base::batch::{Batch, Prepared};
use crate::base::call::Call;
use crate::base::error::{Result, catch, fail};
use crate::base::settings::Settings;
use crate::control::Peers;
use crate::topology::Survey;
use crate::transport::Network;

const SCRATCH_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

/// One rank of a host communicator.
pub struct Executor {
    /// They end first, as their links belong to the network of the others.
    requests: requests::Owner,
    links: Links,
    layout: Layout,
    /// A schedule's number is the index.
    codes: Vec<Option<Code>>,
    scratch: Vec<CacheLine>,
    cursors: Vec<Cursor>,
    /// The input of the job that was started last, if it may be lent.
    lendable: Option<Lendable>,
    watch: Watch,
}

impl Executor {
    /// Collective. Setting `aborted` ends any wait.
    pub fn connect(
        peers: &mut Peers,
        survey: &Survey,
        settings: &Settings,
        aborted: Arc<AtomicBool>,
    ) -> Result<Self> {
        let apart = settings.shared_memory_disabled;
        let (ranks, hosts) = (peers.ranks(), peers.hosts().host_count());
        let (layout, uses_network) =
            (layout(settings, ranks, hosts), regions(settings, ranks, hosts) > 1);
        let region = Region::share(peers, survey, layout, apart)?;
        let remote = uses_network.then(|| Remote::open(peers, settings, layout.message_bytes));
        let watch = Watch {
            crowded: survey.is_crowded,
            uses_network,
            aborted,
            timeout: settings.timeout,
            history: peers.membership().history().clone(),
        };
        let remote = remote.transpose()?;
        let of_requests = remote.as_ref().map(|remote| remote.split_off(REQUEST_CHANNEL));
        let of_requests = Links::new(region.for_requests(), of_requests);
        let links = Links::new(region, remote);
        Ok(Self {
            requests: Requests::open(peers, of_requests, layout, watch.clone()),
            links,
            layout,
            codes: vec![],
            scratch: vec![],
            cursors: vec![],
            lendable: None,
            watch,
        })
    }

    pub fn requests(&self) -> &Arc<Requests> {
        &self.requests.0
    }

    pub fn network(&self) -> Option<&Network> {
        self.links.network()
    }

    pub fn capacity(&self) -> Capacity {
        capacity(self.layout)
    }

    /// Returns once nothing that this rank has sent depends on its host any more.
    pub fn drain(&mut self) -> Result<()> {
        self.watch.until(&mut self.links, |links| {
            Ok(links.network().is_none() || links.remote().lingering_peers().next().is_none())
        })
    }

    /// Runs the calls of a batch that has no exchange, and waits for each in turn. Panics are caught
    /// inside the loops, so that the compiler can drop the outer one for a lone call.
    #[inline(always)]
    pub fn run(&mut self, batch: Batch<'_>) -> Result<()> {
        for &(call, prepared) in batch.calls {
            let jobs = prepared.jobs.get_or_prepare(|| catch(|| self.prepare(prepared)))?;
            if jobs.is_empty() {
                self.links.take_turn(prepared.fingerprint);
            }
            for job in jobs {
                self.run_job(job, call)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn run_job(&mut self, job: &Job, call: &Call) -> Result<()> {
        // Only the general loop lends the input.
        if let (Some(reducer), Some(Code { small: Some(small), .. })) =
            (&job.small, &self.codes[job.code])
            && (job.geometry.chunk_bytes < SHORTEST_LOAN || !heap::was_used())
        {
            let (addresses, links) = (job.addresses(call), &mut self.links);
            // SAFETY: the job was prepared for this call, with this code.
            return catch(|| unsafe { small.run(job, reducer, addresses, links, &self.watch) });
        }
        self.run_lending(job, call)
    }

    #[inline(never)]
    fn run_lending(&mut self, job: &Job, call: &Call) -> Result<()> {
        self.or_recall(|executor| executor.run_generally(job, call))
    }

    fn run_generally(&mut self, job: &Job, call: &Call) -> Result<()> {
        let job = &job.bind(call);
        self.start(job)?;
        let Self { links, codes, scratch, cursors, lendable, watch, .. } = self;
        // SAFETY: the job has just been started.
        let run = unsafe { resume(codes, scratch, lendable, job, links) };
        let mut backoff = watch.backoff();
        loop {
            match run.advance(cursors, links)?.and(links.drive()?) {
                Progress { finished: true, .. } => return Ok(()),
                Progress { moved: true, .. } => backoff = watch.backoff(),
                _ => watch.pause(&mut backoff, links)?,
            }
        }
    }

    /// If `work` fails in any way, the call returns with its loans still out.
    #[inline(always)]
    fn or_recall<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        catch(|| work(self)).inspect_err(|_| self.links.region().recall_loans())
    }

    /// Makes a call's jobs, and compiles the schedules that are new.
    #[cold]
    fn prepare(&mut self, prepared: &Prepared) -> Result<Vec<Job>> {
        let job = |schedule @ &Schedule { ref part, id, .. }| {
            self.codes.resize_with(self.codes.len().max(id + 1), || None);
            let code = match &mut self.codes[id] {
                Some(code) => code,
                place => place.insert(Code::compile(schedule, &mut self.links)?),
            };
            let job = Job {
                code: id,
                geometry: part.geometry,
                chunks_per_segment: schedule.chunks_per_segment(),
                arithmetic: prepared.arithmetic_of(schedule),
                fingerprint: prepared.fingerprint,
                input: part.offset,
                output: part.offset,
                small: None,
            };
            Ok(Job {
                small: code
                    .is_small(&job)
                    .then(|| Reducer::new(job.arithmetic, job.geometry.slice_bytes)),
                ..job
            })
        };
        prepared.schedules.iter().map(job).collect()
    }

    /// Makes room for a bound job's scratch, and puts the job at its start.
    #[inline]
    fn start(&mut self, job: &Job) -> Result<()> {
        let (code, crowded) = (code_of(&self.codes, job), self.watch.crowded);
        self.lendable = code.lending.as_ref().and_then(|lending| lending.locate(job, crowded));
        let choose =
            || self.links.streaming.choose(Writer::Code(job.code), job.geometry.chunk_bytes);
        self.links.result_stores = code.may_stream(job).then(choose);
        self.cursors.clear();
        self.cursors.resize(code.blocks.len(), Cursor::default());
        let lines =
            (code.scratch_chunks * job.geometry.slice_bytes).div_ceil(size_of::<CacheLine>());
        if lines > self.scratch.len() {
            self.grow_scratch(lines)?;
        }
        self.links.take_turn(job.fingerprint);
        Ok(())
    }

    #[cold]
    fn grow_scratch(&mut self, lines: usize) -> Result<()> {
        if self.scratch.try_reserve(lines - self.scratch.len()).is_err() {
            let bytes = lines * size_of::<CacheLine>();
            fail!(System, "cannot allocate {bytes} bytes of scratch memory");
        }
        self.scratch.resize(lines, CacheLine([0; _]));
        Ok(())
    }
}

/// What a communicator of so many `ranks` and `hosts` can run.
pub fn capacity_for(settings: &Settings, ranks: u32, hosts: u32) -> Capacity {
    capacity(layout(settings, ranks, hosts))
}

fn regions(settings: &Settings, ranks: u32, hosts: u32) -> u32 {
    if settings.shared_memory_disabled { ranks } else { hosts }
}

fn layout(settings: &Settings, ranks: u32, hosts: u32) -> Layout {
    Layout::new(settings.buffer_bytes, ranks, regions(settings, ranks, hosts))
}

fn capacity(layout: Layout) -> Capacity {
    Capacity { message_bytes: layout.message_bytes, scratch_bytes: SCRATCH_BYTES, blocks: u32::MAX }
}

#[inline]
fn code_of<'a>(codes: &'a [Option<Code>], job: &Job) -> &'a Code {
    codes[job.code].as_ref().expect("a job's code is compiled")
}

/// # Safety
/// The job is the last that was started.
#[inline]
unsafe fn resume<'a>(
    codes: &'a [Option<Code>],
    scratch: &'a mut [CacheLine],
    lendable: &'a Option<Lendable>,
    job: &'a Job,
    links: &Links,
) -> Run<'a> {
    // SAFETY: starting the job sized the scratch.
    unsafe {
        Run::new(code_of(codes, job), job, scratch.as_mut_ptr().cast(), lendable.as_ref(), links)
    }
}

enum Turn {
    /// The job is bound.
    Job(Job),
    /// An empty call has only its fingerprint.
    Empty(u32),
}

/// What is left of one communicator's batch. While it lives, its executor runs nothing else.
struct Task {
    /// The first is a job that has been started.
    turns: VecDeque<Turn>,
    transfers: Transfers,
}

impl Task {
    fn new(executor: &mut Executor, batch: Batch<'_>) -> Result<Self> {
        batch.exchange.copies.iter().for_each(copy_locally);
        let transfers =
            Transfers::new(&batch.exchange.transfers, &mut executor.links, executor.layout)?;
        let mut turns = VecDeque::new();
        for &(call, prepared) in batch.calls {
            let unbound = prepared.jobs.get_or_prepare(|| executor.prepare(prepared))?;
            turns.extend(unbound.iter().map(|job| Turn::Job(job.bind(call))));
            turns.extend(unbound.is_empty().then_some(Turn::Empty(prepared.fingerprint)));
        }
        let mut task = Self { turns, transfers };
        task.start_next(executor).map(|()| task)
    }

    fn start_next(&mut self, executor: &mut Executor) -> Result<()> {
        while let Some(turn) = self.turns.front() {
            match turn {
                Turn::Job(job) => return executor.start(job),
                Turn::Empty(fingerprint) => executor.links.take_turn(*fingerprint),
            }
            self.turns.pop_front();
        }
        Ok(())
    }

    /// `stalled` is for how long the whole group has made no progress.
    fn advance(&mut self, executor: &mut Executor, stalled: Option<Duration>) -> Result<Progress> {
        executor.watch.check_abort()?;
        let mut progress = self.transfers.advance(&mut executor.links)?;
        while let Some(Turn::Job(job)) = self.turns.front() {
            let Executor { links, codes, scratch, cursors, lendable, .. } = executor;
            // SAFETY: the first job is the last that was started.
            let own =
                unsafe { resume(codes, scratch, lendable, job, links) }.advance(cursors, links)?;
            progress = progress.and(own);
            if !own.finished {
                break;
            }
            self.turns.pop_front();
            self.start_next(executor)?;
        }
        let progress = progress.and(executor.links.drive()?);
        if let Some(stalled) = stalled.filter(|_| !progress.moved && !progress.finished) {
            executor.watch.check(stalled)?;
        }
        Ok(progress)
    }
}

/// Runs the batches of a group side by side. Each comes with the owner of its `executor`, which is
/// dropped as soon as `end` has heard how the batch went.
pub fn run_group<'a, Owner>(
    group: impl IntoIterator<Item = (Owner, Batch<'a>)>,
    executor: impl Fn(&mut Owner) -> &mut Executor,
    mut end: impl FnMut(&mut Owner, Result<()>),
) {
    let (mut tasks, mut crowded, mut uses_network) = (Vec::new(), false, false);
    for (mut owner, batch) in group {
        let own = executor(&mut owner);
        (crowded, uses_network) =
            (crowded | own.watch.crowded, uses_network | own.watch.uses_network);
        match own.or_recall(|own| Task::new(own, batch)) {
            Ok(task) => tasks.push((owner, task)),
            Err(error) => end(&mut owner, Err(error)),
        }
    }
    // Sleeping on one doorbell would miss a network's messages, and another communicator's.
    let must_poll = uses_network || tasks.len() > 1;
    let (mut backoff, mut stalled) = (Backoff::new(crowded, must_poll), None);
    while !tasks.is_empty() {
        let mut moved = false;
        tasks.retain_mut(|(owner, task)| {
            let progress = executor(owner).or_recall(|own| task.advance(own, stalled));
            moved |= progress.as_ref().is_ok_and(|progress| progress.moved);
            let goes_on = progress.as_ref().is_ok_and(|progress| !progress.finished);
            if !goes_on {
                end(owner, progress.map(drop));
            }
            goes_on
        });
        stalled = match tasks.first_mut() {
            Some((owner, _)) if !moved => {
                let region = executor(owner).links.region();
                backoff.pause(|| region.doorbell())
            }
            _ => {
                backoff = Backoff::new(crowded, must_poll);
                None
            }
        };
    }
}
