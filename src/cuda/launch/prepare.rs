//! Makes a call's jobs when it first runs, and binds them to its buffers each time.

use bytemuck::Zeroable;
use oxccl_plan::{Collective, Form, Link, Protocol, Schedule, Step};

use super::{all_pairs, code, nvls, shot};
use crate::base::arithmetic::Scale;
use crate::base::batch::Prepared;
use crate::base::call::Call;
use crate::base::error::{Result, fail};
use crate::base::log;
use crate::cuda::abi::{self, Address, Job, Join, MAX_THREADS, PACK_BYTES, Pattern, WARP};
use crate::cuda::driver::stream::Stream;
use crate::cuda::executor::Executor;
use crate::cuda::setup::layout::{Lane, threads_for};
use crate::topology::Route;

/// Gives a job for each schedule, whose buffers are offsets into the call's. One that has nothing to
/// do has no blocks.
#[cold]
pub fn prepare(executor: &mut Executor, prepared: &Prepared, stream: Stream) -> Result<Vec<Job>> {
    let mut jobs = Vec::<Job>::new();
    for (index, schedule) in prepared.schedules.iter().enumerate() {
        let (arithmetic, offset) = (prepared.arithmetic_of(schedule), schedule.part.offset as u64);
        let mut job = Job {
            buffers: [offset, offset, executor.private.scratch],
            fingerprint: prepared.fingerprint,
            type_: arithmetic.data_type.into(),
            op: arithmetic.operator.into(),
            pattern: pattern(schedule),
            partials: arithmetic.partials.into(),
            accumulates_from: arithmetic.accumulates_from(),
            ..Job::zeroed()
        };
        set_scale(&mut job, arithmetic.scale);
        job = match &schedule.part.form {
            Form::Steps => steps(executor, schedule, job, stream)?,
            Form::ZeroCopy { orders, stages: true } if executor.sizes.staged_blocks > 0 => {
                all_pairs::staged_job(executor, &schedule.part, orders, job)
            }
            Form::ZeroCopy { .. } => {
                steps(executor, schedule, Job { form: abi::Form::ZeroCopy, ..job }, stream)?
            }
            Form::Switch => nvls::job(executor, &schedule.part, job)?,
            Form::Shot { orders, least_blocks, .. } => {
                let order = orders[executor.topology.rank as usize][0];
                shot::job(executor, &schedule.part, order, *least_blocks, job)
            }
        };
        // Blocks that do not wait for each other need not all be resident. If the job before has to
        // clear its progress words, this one does so for it.
        if let Some(before) = jobs.last_mut()
            && job.blocks > 0
            && prepared.schedules[index - 1].may_overlap(schedule)
            && std::mem::replace(&mut before.join, Join::Never) == Join::Always
        {
            job.join = Join::Always;
        }
        jobs.push(job);
    }
    let (rank, name) = (executor.topology.rank, prepared.name.to_string_lossy());
    if let Some(main) = jobs.first() {
        log::scoped(|| tracing::debug!("rank {rank}: {name} has {} blocks", main.blocks));
    }
    Ok(jobs)
}

/// Steps ignore this, and so does every collective that has no other form.
fn pattern(Schedule { part, .. }: &Schedule) -> Pattern {
    match (part.shape().collective, &part.form) {
        (_, Form::Shot { two_hops: true, .. }) => Pattern::TwoShotAllReduce,
        (Collective::AllGather, _) => Pattern::AllGather,
        (Collective::ReduceScatter, _) => Pattern::ReduceScatter,
        (Collective::AllToAll, _) => Pattern::AllToAll,
        _ => Pattern::AllReduce,
    }
}

#[inline]
pub fn bind(mut job: Job, call: &Call) -> Job {
    let only_divides = job.scale == abi::Scale::Divide && job.form != abi::Form::Shot;
    let input = if only_divides { call.output } else { call.input };
    for (offset, buffer) in job.buffers.iter_mut().zip([input, call.output]) {
        *offset = offset.wrapping_add(buffer.address() as Address);
    }
    if call.scale != Scale::None {
        set_scale(&mut job, call.scale);
    }
    job
}

fn set_scale(job: &mut Job, scale: Scale) {
    (job.scale, job.scalar) = match scale {
        Scale::None => (abi::Scale::None, 0),
        Scale::Multiply(element) => (abi::Scale::Multiply, element),
        Scale::MultiplyAt(scalar) => (abi::Scale::MultiplyAt, scalar.address() as Address),
        Scale::Divide(divisor) => (abi::Scale::Divide, divisor.into()),
    };
}

/// Completes a job that runs the schedule's steps.
fn steps(executor: &mut Executor, schedule: &Schedule, job: Job, stream: Stream) -> Result<Job> {
    let (program, geometry, sizes) = (&*schedule.program, schedule.part.geometry, executor.sizes);
    let steps = || program.steps().map(|(_, step)| step).filter(|step| !step.sources.is_empty());
    let Some(longest_step) = steps().map(|step| step.count).max() else { return Ok(job) };
    // With no link, the protocol only decides how threads share the work.
    let protocol = if schedule.uses_links() { schedule.part.protocol } else { Protocol::Simple };

    // Selection sees to all of this, but the kernel would hang or overwrite memory if it did not.
    let (blocks, spans) = (program.blocks.len(), |chunks| geometry.slice_bytes * chunks as usize);
    let fits = |step: &Step| {
        step.links().all(|(direction, Link { peer, channel })| {
            let lane = Lane::Channel(channel, protocol);
            let sizes = sizes.of_end(executor.topology.rank, direction, peer, lane);
            spans(step.count) <= sizes.message_bytes(protocol)
        })
    };
    if blocks > sizes.blocks as usize
        || !steps().all(fits)
        || spans(program.scratch_chunks) > sizes.scratch_bytes
    {
        fail!(Internal, "{blocks} blocks with {geometry:?} exceed {sizes:?}");
    }
    let step_bytes = geometry.pass_bytes(0).next_multiple_of(PACK_BYTES) * longest_step as usize;
    let movers = threads_for(step_bytes, protocol);
    // A further warp decodes and signals, unless one warp has only one step to run.
    let has_one_step =
        geometry.passes() == 1 && program.blocks.iter().all(|it| it.steps.len() <= 1);
    let threads =
        if movers == WARP && has_one_step { WARP } else { MAX_THREADS.min(movers + WARP) };
    Ok(Job {
        program: store(executor, schedule, stream)?,
        segment_stride: geometry.segment_stride as u64,
        chunk_bytes: geometry.chunk_bytes as u64,
        slice_bytes: geometry.slice_bytes as u32,
        chunks_per_segment: schedule.chunks_per_segment(),
        blocks: blocks as u16,
        threads: threads as u16,
        join: if program.has_waits() { Join::Always } else { Join::BeforeNextJob },
        protocol: protocol.into(),
        uses_network: (program.links())
            .any(|(_, it)| executor.topology.route(it.peer) == Route::Network),
        ..job
    })
}

/// Compiles a program at its first use, enqueues its move to the GPU, and gives its address there.
/// If there is no room, that is zero, and its words travel with each launch.
fn store(executor: &mut Executor, schedule: &Schedule, stream: Stream) -> Result<Address> {
    let Executor { stored, carried, private, ports, kernels, sequence, .. } = executor;
    if let Some(&address) = stored.get(&schedule.id) {
        return Ok(address);
    }
    let words = code::compile(&schedule.program, |direction, Link { peer, channel }| {
        ports.find(direction, peer, Lane::Channel(channel, schedule.part.protocol))
    })?;
    let (mut address, bytes) = (private.store_next, size_of_val(&*words.0) as u64);
    if address + bytes <= private.store_end {
        // SAFETY: nothing else has been given this part of the store.
        sequence.run_once(stream, |stream| unsafe { kernels.write(stream, address, &words.0) })?;
        private.store_next += bytes;
    } else {
        carried.insert(schedule.id, words);
        address = 0;
    }
    stored.insert(schedule.id, address);
    Ok(address)
}
