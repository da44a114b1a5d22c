//! Groups: what a thread asks for between `ncclGroupStart` and the outermost `ncclGroupEnd` starts
//! together, so that no call in it waits for a later one.

use std::cell::{Cell, RefCell};

use super::communicator::State;
use super::engine::Engine;
use super::{Communicator, Init};
use crate::error::{Code, Error, OrSystem, Result, fail};
use crate::launch::{Batch, Direction};

/// The end of a communicator's life, which waits for the work before it.
#[derive(Clone, Copy)]
pub enum Closing {
    Finalize,
    Destroy,
}

#[derive(Default)]
struct Group {
    inits: Vec<Init>,
    batches: Vec<(&'static Communicator, Batch)>,
    closings: Vec<(&'static Communicator, Closing)>,
    /// The first call that failed. As in NCCL, it fails the whole group.
    failure: Option<Error>,
}

thread_local! {
    /// Apart from the group, so that a lone call reads only this.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static GROUP: RefCell<Group> = RefCell::default();
}

#[inline]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

pub fn start() {
    DEPTH.set(DEPTH.get() + 1);
}

/// # Safety
/// The buffers of the group's calls are valid until those have run.
pub unsafe fn end() -> Result<()> {
    let Some(depth) = DEPTH.get().checked_sub(1) else {
        fail!(InvalidUsage, "there is no ncclGroupStart to match");
    };
    DEPTH.set(depth);
    if depth > 0 {
        return Ok(());
    }
    let Group { inits, batches, closings, failure } = GROUP.take();
    let outcome = match failure {
        Some(cause) => {
            let error = Error::new(cause.code(), format!("no call of the group ran: {cause}"));
            inits.iter().for_each(|init| drop(init.communicator.fail(error.clone())));
            Err(error)
        }
        // SAFETY: the caller vouches for the buffers.
        None => run_inits(inits).and_then(|()| unsafe { submit(batches) }),
    };
    closings.into_iter().map(close_now).fold(outcome, Result::and)
}

/// Makes the open group, if any, fail when it ends.
pub fn spoil(error: &Error) {
    if is_open() {
        GROUP.with_borrow_mut(|group| {
            group.failure.get_or_insert_with(|| error.clone());
        });
    }
}

/// Sets up the ranks now, or when the open group ends.
pub fn init(inits: Vec<Init>) -> Result<()> {
    if !is_open() {
        return run_inits(inits);
    }
    GROUP.with_borrow_mut(|group| group.inits.extend(inits));
    Ok(())
}

/// Closes the communicator now, or when the open group ends.
pub fn close(communicator: &'static Communicator, closing: Closing) -> Result<()> {
    if !is_open() {
        return close_now((communicator, closing));
    }
    GROUP.with_borrow_mut(|group| group.closings.push((communicator, closing)));
    Ok(())
}

/// Adds to the communicator's batch in the open group.
pub(super) fn add(
    communicator: &'static Communicator,
    stream: usize,
    add: impl FnOnce(&mut Batch),
) {
    GROUP.with_borrow_mut(|Group { batches, .. }| {
        // Sorted by address, so that all threads lock communicators in one order.
        let address = std::ptr::from_ref(communicator);
        let found = batches.binary_search_by_key(&address, |(known, _)| std::ptr::from_ref(*known));
        let place = found.unwrap_or_else(|place| {
            batches.insert(place, (communicator, Batch::default()));
            place
        });
        let batch = &mut batches[place].1;
        if !batch.streams.contains(&stream) {
            batch.streams.push(stream);
        }
        add(batch);
    });
}

fn close_now((communicator, closing): (&Communicator, Closing)) -> Result<()> {
    match closing {
        Closing::Finalize => communicator.finalize(),
        Closing::Destroy => communicator.destroy(),
    }
}

fn run_inits(inits: Vec<Init>) -> Result<()> {
    side_by_side(inits, Init::run)
}

/// Each on a thread of its own, since they may be ranks that wait for each other.
fn side_by_side<T: Send>(mut ranks: Vec<T>, run: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let Some(last) = ranks.pop() else { return Ok(()) };
    std::thread::scope(|scope| {
        let spawn = |rank: T| {
            let builder = std::thread::Builder::new().name("oxccl-init".into());
            builder.spawn_scoped(scope, || run(rank)).or_cannot("start a thread for init")
        };
        let threads: Vec<_> = ranks.into_iter().map(spawn).collect::<Result<_>>()?;
        let own = run(last);
        let outcomes = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        // The rank that failed first knows the cause; the others only heard of it.
        let errors = outcomes.chain([own]).filter_map(Result::err);
        errors.min_by_key(|error| error.code() == Code::Remote).map_or(Ok(()), Err)
    })
}

unsafe fn submit(mut batches: Vec<(&'static Communicator, Batch)>) -> Result<()> {
    let mut states = Vec::new();
    for (communicator, batch) in &mut batches {
        let mut state = communicator.lock()?;
        pair_own_transfers(communicator.rank, &mut state, batch)?;
        states.push(state);
    }
    let admitting = states.iter_mut().zip(&batches).filter(|(_, own)| !own.1.new_plans.is_empty());
    side_by_side(
        admitting.map(|(state, own)| (&mut state.engine, own)).collect(),
        |(engine, (communicator, batch))| {
            engine.admit(&batch.new_plans).map_err(|error| communicator.fail(error))
        },
    )?;
    let group =
        states.iter_mut().zip(&batches).map(|(state, (_, batch))| (&mut state.engine, batch));
    // SAFETY: `end` was promised valid buffers.
    let outcomes = unsafe { Engine::submit_group(group.collect()) };
    let outcomes = outcomes.into_iter().zip(&batches);
    outcomes
        .map(|(outcome, (communicator, _))| outcome.map_err(|error| communicator.fail(error)))
        .fold(Ok(()), Result::and)
}

/// Turns a rank's sends to itself, and its receives from itself, into copies.
fn pair_own_transfers(rank: u32, state: &mut State, batch: &mut Batch) -> Result<()> {
    let (sends, receives): (Vec<_>, Vec<_>) = (batch.transfers)
        .extract_if(.., |transfer| transfer.peer == rank)
        .partition(|transfer| transfer.direction == Direction::Send);
    if sends.len() != receives.len() {
        fail!(
            InvalidUsage,
            "rank {rank} has {} sends to itself and {} receives from itself; \
             they must pair up within one group",
            sends.len(),
            receives.len()
        );
    }
    for (send, receive) in sends.iter().zip(&receives) {
        let (sent, expected) = (send.bytes, receive.bytes);
        if sent != expected {
            fail!(InvalidUsage, "rank {rank} sends itself {sent} bytes, but receives {expected}");
        }
        if send.address != receive.address {
            batch.launches.extend(state.planner.copy(send.address, receive.address, sent));
        }
    }
    Ok(())
}
