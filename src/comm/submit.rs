//! The one way from batches to their executors, with what the trace and the history record of it.

use std::ops::DerefMut;
use std::sync::Arc;

use oxccl_plan::catalog::Entry;
use smallvec::SmallVec;

use super::executor::Executor;
use super::threads::concurrently;
use super::{Communicator, Intent};
use crate::base::batch::Batch;
use crate::base::error::{Result, fail};
use crate::base::log;
use crate::base::process::StandardFloats;
use crate::control::{Meeting, Membership, Peers};
use crate::rma::{self, Rma};
use crate::trace::Trace;
use crate::{cuda, host};

/// What running a communicator's batches takes.
pub struct Submitter {
    pub communicator: Arc<Communicator>,
    /// It is dropped before the executor, whose network its links belong to.
    pub rma: Option<Rma>,
    pub executor: Executor,
    /// It is dropped after the executor, whose last calls it has yet to record.
    pub trace: Option<Trace>,
    /// They come once init is over, and serve what is collective later.
    pub peers: Option<Peers>,
    /// It is dropped last, as the executor may post mail while it is dropped.
    pub membership: Arc<Membership>,
}

/// Runs the batches on the host, and enqueues those on GPUs. Each submitter is let go as soon as its
/// batch is over, so that aborting it need not wait for the others.
///
/// If a GPU refuses its batch, nothing runs and all stay usable. Any other error fails all ranks.
#[inline(always)]
pub fn submit<'a, S: DerefMut<Target = Submitter>>(
    mut group: impl ExactSizeIterator<Item = (S, Batch<'a>)>,
) -> Result<()> {
    let Some((mut first, batch)) = group.next() else { return Ok(()) };
    if group.len() > 0 || !batch.exchange.is_empty() || first.executor.host().is_none() {
        return submit_together([(first, batch)].into_iter().chain(group).collect());
    }
    // Nothing runs beside these calls, so the executor may wait for each in turn.
    let _floats = computes_floats(batch).then(StandardFloats::enter);
    first.begin(batch);
    let outcome = first.host().run(batch);
    first.end(outcome)
}

#[inline(never)]
fn submit_together<S: DerefMut<Target = Submitter>>(
    mut group: SmallVec<[(S, Batch<'_>); 1]>,
) -> Result<()> {
    admit_new_plan(&mut group)?;
    let is_one_sided = !group[0].1.exchange.rma.is_empty();
    for (own, batch) in group.iter().filter(|_| is_one_sided) {
        let reached = own.rma().reach(&batch.exchange.rma, own.executor.network());
        reached.map_err(|error| own.communicator.fail_all_ranks(error))?;
    }
    let on_gpu = |(own, _): &mut (S, Batch<'_>)| own.executor.gpu().is_some();
    let mut on_gpus: SmallVec<[_; 1]> = group.drain_filter(on_gpu).collect();
    let mut outcome = Ok(());

    // The GPUs go first, as that does not wait.
    for (own, _) in &mut on_gpus {
        let checked = own.executor.gpu().map_or(Ok(()), |gpu| gpu.check());
        checked.map_err(|fault| own.communicator.fail_all_ranks(fault))?;
    }
    for (own, batch) in &mut on_gpus {
        own.bound_refusals();
        own.begin(*batch);
    }
    let gpus = on_gpus.iter_mut().filter_map(|(own, batch)| Some((own.executor.gpu()?, *batch)));
    let accepted = cuda::enqueue(&mut gpus.collect::<SmallVec<[_; 1]>>());
    let enqueued = accepted.inspect_err(|refusal| {
        on_gpus.iter_mut().flat_map(|(own, _)| &mut own.trace).for_each(|it| it.end(Some(refusal)));
    })?;
    for (mut own, batch) in on_gpus {
        own.close_refusals(batch);
        own.note_launch(batch);
        outcome = outcome.and(own.end(enqueued.clone()));
    }

    let _floats =
        group.iter().any(|(_, batch)| computes_floats(*batch)).then(StandardFloats::enter);
    group.iter_mut().for_each(|(own, batch)| own.begin(*batch));
    let end = |own: &mut S, ran| outcome = outcome.clone().and(own.end(ran));
    if is_one_sided {
        let calls = group.into_iter().map(|(own, batch)| (own, &batch.exchange.rma[..]));
        rma::run_group(calls, |own| own.rma(), end);
    } else {
        host::run_group(group, |own| own.host(), end);
    }
    outcome
}

#[inline(always)]
fn computes_floats(batch: Batch<'_>) -> bool {
    batch.calls.iter().any(|(_, prepared)| !prepared.arithmetic.data_type.is_integer())
}

impl Submitter {
    #[inline(always)]
    fn host(&mut self) -> &mut host::Executor {
        self.executor.host().expect("the batch is for the host")
    }

    fn rma(&self) -> &Rma {
        self.rma.as_ref().expect("the communicator takes one-sided calls")
    }

    /// The history hears of a host call first, since that may wait for ever. Kernels keep their own.
    #[inline(always)]
    fn begin(&mut self, batch: Batch<'_>) {
        if let Some(trace) = &mut self.trace
            && batch.exchange.rma.is_empty()
        {
            trace.begin(batch.events, batch.streams[0]);
        }
        if self.executor.host().is_some() {
            self.record(batch);
        }
    }

    #[inline(always)]
    fn end(&mut self, outcome: Result<()>) -> Result<()> {
        let outcome = outcome.map_err(|error| self.communicator.fail_all_ranks(error));
        if let Some(trace) = &mut self.trace {
            trace.end(outcome.as_ref().err());
        }
        outcome?;
        if self.executor.host().is_some() && self.communicator.failure().is_none() {
            self.membership.history().finish();
        }
        Ok(())
    }

    #[inline(always)]
    fn record(&self, batch: Batch<'_>) {
        let history = self.membership.history();
        for (call, prepared) in batch.collectives() {
            history.start(&call.signature, prepared.fingerprint);
        }
        for transfer in &batch.exchange.transfers {
            history.start_transfer(transfer.direction, transfer.peer);
        }
        if !batch.exchange.rma.is_empty() {
            history.start_one_sided(batch.exchange.rma.len());
        }
    }

    /// Kernels record a call only as it starts, so this tells what is still queued, and where.
    fn note_launch(&mut self, batch: Batch<'_>) {
        let stream = self.executor.gpu().and_then(|gpu| gpu.last_stream());
        let transfers = batch.exchange.transfers.len() + batch.exchange.rma.len();
        let counts = [batch.collectives().count(), transfers].map(|count| count as u64);
        self.membership.history().callers.note_launch(stream, counts);
    }

    /// A GPU's history lags behind its calls, unless it is idle.
    #[inline]
    fn bound_refusals(&mut self) {
        let refusals = self.membership.refusals();
        if refusals.is_unsettled() && self.executor.gpu().is_some_and(|gpu| gpu.is_idle()) {
            refusals.note_idle();
        }
    }

    #[inline]
    fn close_refusals(&self, batch: Batch<'_>) {
        let refusals = self.membership.refusals();
        if refusals.is_unsettled() {
            refusals.note_enqueued(&self.communicator.series_of(Intent::of_batch(batch)));
        }
    }

    /// Collective on GPUs, where it gives a plan that init did not know its links.
    pub fn admit(&mut self, plan: &Entry) -> Result<()> {
        if !self.executor.gpu().is_some_and(|gpu| gpu.lacks(plan)) {
            return Ok(());
        }
        let admitted = self.with_peers(Meeting::Plan, |executor, peers| {
            executor.gpu().map_or(Ok(()), |gpu| gpu.admit(plan, peers))
        });
        admitted.map_err(|error| self.communicator.fail(error))
    }

    /// Runs collective work after init. If that fails, so does the communicator on all ranks, and
    /// the program has yet to be given the failure.
    pub fn with_peers<T>(
        &mut self,
        meeting: Meeting,
        work: impl FnOnce(&mut Executor, &mut Peers) -> Result<T>,
    ) -> Result<T> {
        let peers = self.peers.as_mut().expect("init has handed over the peers");
        let outcome = log::scoped(|| {
            let gpu = self.executor.gpu().map(|gpu| &*gpu);
            peers.meet(meeting, || gpu.is_none_or(cuda::Executor::is_surely_idle))?;
            work(&mut self.executor, peers)
        });
        outcome
            .inspect_err(|error| peers.report(error))
            .map_err(|error| self.communicator.fail_unseen(error).clone())
    }

    /// Returns once all submitted work has run.
    pub fn drain(&mut self) -> Result<()> {
        self.drain_unseen().map_err(|error| self.communicator.fail(error))
    }

    /// The same for a caller that does not give the failure to the program.
    pub fn drain_unseen(&mut self) -> Result<()> {
        let drained = self.executor.drain().and_then(|()| self.rma.iter().try_for_each(Rma::drain));
        drained.map_err(|error| self.communicator.fail_all_ranks_unseen(error))?;
        self.trace.iter_mut().for_each(Trace::catch_up);
        Ok(())
    }
}

/// Admission waits for all ranks, and a peer could first be waiting for the group's other work. That
/// cannot be enqueued ahead either, since the peer could as well be waiting for the plan's run.
fn admit_new_plan<S: DerefMut<Target = Submitter>>(group: &mut [(S, Batch<'_>)]) -> Result<()> {
    let new_plan = group.iter_mut().find_map(|(own, batch)| {
        let gpu = own.executor.gpu()?;
        let mut loaded = batch.calls.iter().filter_map(|(_, prepared)| prepared.loaded.as_ref());
        Some((loaded.find(|plan| gpu.lacks(plan))?, gpu.token()))
    });
    let Some((plan, token)) = new_plan else { return Ok(()) };
    let only_runs_it = |(own, batch): &mut (S, Batch<'_>)| {
        let mut plans = batch.collectives().map(|(_, prepared)| prepared.loaded.as_ref());
        own.executor.gpu().is_some_and(|gpu| gpu.token() == token)
            && batch.exchange.transfers.is_empty()
            && plans.all(|loaded| loaded.is_some_and(|loaded| loaded.runs_as(plan)))
    };
    if !group.iter_mut().all(only_runs_it) {
        fail!(
            InvalidUsage,
            "no call of the group ran: the first mscclRunAlgo of {} on a communicator waits for \
             all its ranks, so it cannot be grouped with other calls",
            plan.name
        );
    }
    let ranks = group.iter_mut().map(|(own, _)| (own.communicator.clone(), &mut **own));
    concurrently(ranks.collect(), |own| own.admit(plan))
}
