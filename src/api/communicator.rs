//! The life of a communicator, and what all its calls have in common.

use std::ffi::CStr;
use std::fmt;
use std::marker::PhantomData;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::OnceLock;

use super::memory::sealed::Span;
use super::{Host, Memory, UniqueId};
use crate::base::buffer::Buffer;
use crate::base::call::{self, rank_count};
use crate::base::error::{Code, Error, OrSystem, Result, catch, fail};
use crate::base::label::Label;
use crate::base::settings::Settings;
use crate::comm::group::{self, Closing};
use crate::comm::{self, Init, Intent};
use crate::control::{self, SplitKey};
use crate::cuda::PrivateStream;

/// One rank's end of a set of ranks that call collectives together.
///
/// Every call returns once its result is there, on GPUs too. All ranks make the same collective
/// calls in the same order, and with the same element type.
///
/// A bad argument is an error with the code [`InvalidArgument`](Code::InvalidArgument), and
/// leaves the communicator usable. If other ranks make the call, this one has 3 s to repeat it, and
/// then all fail with that error's sentence. A failure while a call runs, such as a mismatched call or a dead
/// rank, is final: every later call gives the same error.
pub struct Communicator<M: Memory = Host> {
    pub(super) inner: Arc<comm::Communicator>,
    /// A rank on a GPU has one. Ranks that share a GPU could wait for each other for ever on the default stream.
    stream: Option<PrivateStream>,
    memory: PhantomData<M>,
}

impl Communicator {
    /// Joins, on host memory, the processes that mpirun, torchrun or srun started. With no launcher,
    /// the process is the only rank.
    ///
    /// A job may make several communicators so, in the same order on all ranks.
    ///
    /// ```
    /// let mut comm = oxccl::Communicator::from_env()?;
    /// let mut count = [1_u32];
    /// comm.all_reduce_in_place(&mut count, oxccl::Op::Sum)?;
    /// assert_eq!(count[0] as usize, comm.size());
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn from_env() -> Result<Self> {
        Self::from_env_on(Host)
    }
}

impl<M: Memory> Communicator<M> {
    /// [`Communicator::from_env`] on any memory. [`DeviceBuffer`](crate::DeviceBuffer) has an example.
    pub fn from_env_on(memory: M) -> Result<Self> {
        Self::start(|| Init::from_launcher(memory.choice()))
    }

    /// Joins the communicator that `id` names, and returns once all `size` ranks have.
    ///
    /// ```
    /// use oxccl::{Communicator, Host, UniqueId};
    ///
    /// let id = UniqueId::new()?;
    /// let other = std::thread::spawn(move || Communicator::join(Host, &id, 1, 2)?.barrier());
    /// Communicator::join(Host, &id, 0, 2)?.barrier()?;
    /// other.join().unwrap()?;
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn join(memory: M, id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        let init = || {
            let ranks = rank_count(size)?;
            Ok(Init::on_device(id.0, call::rank("rank", rank, ranks)?, ranks, memory.choice()))
        };
        let report = |reason: &_| id.0.report_refusal(rank.try_into().unwrap_or(u32::MAX), reason);
        Self::start(|| init().inspect_err(report))
    }

    /// Runs `body` as a rank on each of `memories`, in threads of this process, and gives what they
    /// return in rank order. If one fails or panics, the others' calls fail, and its failure is passed on.
    ///
    /// ```
    /// use oxccl::{Communicator, Host};
    ///
    /// let ranks = Communicator::in_threads([Host; 3], |comm| Ok(comm.rank()))?;
    /// assert_eq!(ranks, [0, 1, 2]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn in_threads<R: Send>(
        memories: impl IntoIterator<Item = M>,
        body: impl Fn(&mut Self) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let mut all = Self::start_all(memories.into_iter().collect())?;
        let handles: Vec<_> = all.iter().map(Self::abort_handle).collect();
        let first_to_fail = OnceLock::new();
        let give_up = |rank: usize| {
            first_to_fail.get_or_init(|| rank);
            handles.iter().for_each(AbortHandle::abort);
        };
        let run = |communicator: &mut Self| {
            let rank = communicator.rank();
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(communicator)));
            if !matches!(outcome, Ok(Ok(_))) {
                give_up(rank);
            }
            outcome
        };
        let mut outcomes: Vec<_> = std::thread::scope(|scope| {
            let spawn = |(rank, communicator)| {
                let thread = std::thread::Builder::new().name(format!("rank {rank}"));
                let started = thread.spawn_scoped(scope, move || run(communicator));
                started.or_cannot("start a thread for a rank").inspect_err(|_| give_up(rank))
            };
            let threads: Vec<_> = all.iter_mut().enumerate().map(spawn).collect();
            let outcomes = threads.into_iter().map(|thread| match thread {
                Ok(thread) => thread.join().and_then(|outcome| outcome),
                Err(error) => Ok(Err(error)),
            });
            outcomes.collect()
        });
        // The other failures only follow from that one.
        outcomes.rotate_left(first_to_fail.get().copied().unwrap_or(0));
        outcomes
            .into_iter()
            .map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    }

    /// Collective. Makes a communicator of the ranks that give the same `color`, ordered by `key` and
    /// then by their rank here.
    ///
    /// ```
    /// # oxccl::Communicator::in_threads([oxccl::Host; 4], |comm| {
    /// let row = comm.split(comm.rank() as u16 / 2, 0)?;
    /// assert_eq!((row.rank(), row.size()), (comm.rank() % 2, 2));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn split(&mut self, color: u16, key: i32) -> Result<Self> {
        self.reported(Intent::Child, outside_any_group())?;
        Self::start(|| self.inner.split(SplitKey { color: Some(color.into()), key }))
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.inner.rank() as usize
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.inner.ranks() as usize
    }

    /// What ran the last call: the base name of a plan file, or `builtin:NAME`.
    pub fn last_algorithm(&self) -> String {
        // SAFETY: it is a C string that lives as long as the process.
        unsafe { CStr::from_ptr(self.inner.last_algorithm()) }.to_string_lossy().into_owned()
    }

    /// Lets another thread end a call that waits.
    ///
    /// ```
    /// use oxccl::{Communicator, Host};
    ///
    /// Communicator::in_threads([Host; 2], |comm| {
    ///     let (handle, other) = (comm.abort_handle(), 1 - comm.rank());
    ///     std::thread::spawn(move || handle.abort());
    ///     // Nobody sends.
    ///     assert!(comm.recv(&mut [0_u8], other).is_err());
    ///     Ok(())
    /// })?;
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.inner.clone())
    }

    fn start(init: impl FnOnce() -> Result<Init>) -> Result<Self> {
        Ok(Self::run_inits(|| Ok(vec![init()?]))?.remove(0))
    }

    fn start_all(memories: Vec<M>) -> Result<Vec<Self>> {
        Self::run_inits(|| {
            let ranks = rank_count(memories.len())?;
            let id = control::UniqueId::rooted_here(&Settings::for_joining()?)?;
            let init = |(rank, memory): (u32, M)| Init::on_device(id, rank, ranks, memory.choice());
            Ok((0..).zip(memories).map(init).collect())
        })
    }

    fn run_inits(inits: impl FnOnce() -> Result<Vec<Init>>) -> Result<Vec<Self>> {
        outside_any_group()?;
        let inits = inits()?;
        let own = |init: &Init| Self {
            inner: init.communicator.clone(),
            stream: None,
            memory: PhantomData,
        };
        let mut all: Vec<_> = inits.iter().map(own).collect();
        catch(|| group::init(inits))?;
        for own in &mut all {
            own.inner.set_label(Label::TYPED);
            own.stream = own.inner.device.map(PrivateStream::new).transpose()?;
        }
        Ok(all)
    }

    /// Has `call` make calls on the stream that it is given, and waits until they have run.
    pub(super) fn complete<R>(
        &mut self,
        call: impl FnOnce(&Arc<comm::Communicator>, usize) -> Result<R>,
    ) -> Result<R> {
        outside_any_group()?;
        let Some(own) = &self.stream else { return call(&self.inner, 0) };
        let result = call(&self.inner, own.stream.0)?;
        self.inner.synchronize().map(|()| result)
    }

    /// Has the other ranks told if the `outcome` of a call, or of a step of it, is a refusal.
    pub(super) fn reported<R>(&self, intent: Intent, outcome: Result<R>) -> Result<R> {
        outcome.inspect_err(|reason| self.inner.report_refusal(&[intent], reason))
    }

    /// Gives the buffer of a span, if it has that many `elements` and is where the communicator is.
    pub(super) fn buffer(&self, name: &str, span: Span, elements: usize) -> Result<Buffer> {
        if span.elements != elements {
            fail!(InvalidArgument, "{name} has {} elements, and needs {elements}", span.elements);
        }
        match span.device.zip(self.inner.device) {
            Some((theirs, ours)) if theirs != ours => fail!(
                InvalidArgument,
                "{name} is on GPU {}, and the communicator on GPU {}",
                theirs.ordinal(),
                ours.ordinal()
            ),
            // SAFETY: it has the elements that the call uses, and every method keeps its buffers
            // borrowed until `complete` has waited for the call.
            _ => Ok(unsafe { Buffer::new(span.address) }),
        }
    }

    pub(super) fn checked_rank(&self, role: &str, rank: usize) -> Result<u32> {
        call::rank(role, rank, self.inner.ranks())
    }
}

/// A group would run a call after its buffers' borrows have ended.
fn outside_any_group() -> Result<()> {
    if group::is_open() {
        fail!(
            InvalidUsage,
            "the Rust interface cannot be used between ncclGroupStart and ncclGroupEnd"
        );
    }
    Ok(())
}

impl<M: Memory> Drop for Communicator<M> {
    fn drop(&mut self) {
        if self.inner.is_forked_copy() {
            // Freeing it would close the parent's links, and wait for threads that the child lacks.
            return std::mem::forget(self.inner.clone());
        }
        let _ = match std::thread::panicking() {
            true => self.inner.abort(),
            false => group::close(&self.inner, Closing::Destroy),
        };
    }
}

impl<M: Memory> fmt::Debug for Communicator<M> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}

/// Ends the calls of one [`Communicator`], from any thread and at any moment.
#[derive(Clone)]
pub struct AbortHandle(Arc<comm::Communicator>);

impl AbortHandle {
    /// Makes the call under way, and all later ones, fail. Does nothing once the communicator is dropped.
    pub fn abort(&self) {
        self.0.stop(Error::new(Code::InvalidUsage, "the communicator was aborted"));
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "AbortHandle(rank {})", self.0.rank())
    }
}
