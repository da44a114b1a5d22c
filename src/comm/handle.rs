//! What an `ncclComm_t` stands for, and the lock that its calls take.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;

use oxccl_plan::Protocol;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::cache::Cache;
use super::family::Lineage;
use super::operators::Operators;
use super::registrations::Registrations;
use super::submit::Submitter;
use super::windows::OnGpu;
use super::{Intent, table};
use crate::base::error::{Code, Error, Result};
use crate::base::label::Label;
use crate::base::process::forks;
use crate::base::rma::RmaLimits;
use crate::base::settings::Preferences;
use crate::base::window::Windows;
use crate::control::History;
use crate::cuda::{AbortHandle, Device};
use crate::host::Requests;
use crate::rma::Exposure;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Active,
    Suspended,
    Finalized,
}

/// What a call needs, and destruction frees.
pub(super) struct State {
    pub cache: Cache,
    pub operators: Operators,
    pub phase: Phase,
    pub rma_limits: RmaLimits,
    pub last_protocol: Option<Protocol>,
    pub submitter: Submitter,
}

/// It outlives its state for as long as a call or a thread's cache holds it.
pub struct Communicator {
    pub(super) handle: usize,
    is_destroyed: AtomicBool,
    /// These two change only in a split, before the communicator is ready.
    rank: AtomicU32,
    ranks: AtomicU32,
    pub device: Option<Device>,
    /// It is set once the communicator is ready.
    pub(super) lineage: OnceLock<Lineage>,
    /// It is kept apart from the membership, whose last holder waits for the control thread.
    pub(super) history: OnceLock<Weak<History>>,
    pub(super) revoked: AtomicBool,
    is_blocking: AtomicBool,
    /// What its config asked for, which children without a config inherit.
    pub(super) preferences: OnceLock<Preferences>,
    /// The communicators that are being made from this one, and some that were.
    pub(super) children: Mutex<Vec<Arc<Self>>>,
    /// The last call that was refused before there were other ranks to tell.
    pub(super) early_refusal: Mutex<Option<(Box<[Intent]>, Error)>>,
    /// The thread that finalizes it, if it does not block.
    pub(super) finalizer: Mutex<Option<JoinHandle<()>>>,
    /// The process that made it. A fork's copy shares its links and kernels, and must leave them be.
    pub(super) owner: u32,
    /// This tells a fork's copy too, cheaply enough for every call.
    fork_depth: u32,
    pub(super) aborted: Arc<AtomicBool>,
    /// Kernels watch a word of their own.
    pub(super) kernel_abort: OnceLock<AbortHandle>,
    /// Once set, the links may be out of step, and every later call fails.
    failure: OnceLock<Error>,
    /// Whether the program has been given the failure, or has caused it.
    is_told: AtomicBool,
    last_algorithm: AtomicPtr<c_char>,
    label: AtomicU32,
    /// They are kept apart from the state, since allocators register at any moment and from any thread.
    pub registrations: Registrations,
    pub windows: Arc<Windows>,
    /// Whether a thread is registering windows in the background. It holds the state's lock, and this
    /// one while it writes a result to the program's memory.
    pub(super) registering: Mutex<bool>,
    pub(super) on_gpu: OnceLock<OnGpu>,
    /// There is one if the communicator takes one-sided calls.
    pub(super) exposure: OnceLock<Exposure>,
    /// Only a communicator on host memory has them.
    pub(super) requests: OnceLock<Arc<Requests>>,
    pub(super) state: Mutex<Option<Box<State>>>,
}

impl Communicator {
    pub(super) fn allocate(rank: u32, ranks: u32, device: Option<Device>) -> Arc<Self> {
        Arc::new(Self {
            handle: table::new_handle(),
            is_destroyed: false.into(),
            rank: rank.into(),
            ranks: ranks.into(),
            device,
            lineage: OnceLock::new(),
            history: OnceLock::new(),
            revoked: false.into(),
            is_blocking: true.into(),
            preferences: OnceLock::new(),
            children: Mutex::default(),
            early_refusal: Mutex::default(),
            finalizer: Mutex::default(),
            owner: std::process::id(),
            fork_depth: forks::depth(),
            aborted: Arc::default(),
            kernel_abort: OnceLock::new(),
            failure: OnceLock::new(),
            is_told: false.into(),
            last_algorithm: AtomicPtr::new(c"".as_ptr().cast_mut()),
            label: Label::NONE.0.into(),
            registrations: Registrations::default(),
            windows: Arc::default(),
            registering: false.into(),
            on_gpu: OnceLock::new(),
            exposure: OnceLock::new(),
            requests: OnceLock::new(),
            state: Mutex::new(None),
        })
    }

    #[inline]
    pub(super) fn is_destroyed(&self) -> bool {
        // Relaxed: the state has a lock of its own.
        self.is_destroyed.load(Ordering::Relaxed)
    }

    pub(super) fn mark_destroyed(&self) {
        table::remove(self.handle);
        // Relaxed: as above.
        self.is_destroyed.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn rank(&self) -> u32 {
        // Relaxed: whatever tells a thread that the communicator is ready orders it.
        self.rank.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn ranks(&self) -> u32 {
        // Relaxed: as above.
        self.ranks.load(Ordering::Relaxed)
    }

    pub(super) fn renumber(&self, rank: u32, ranks: u32) {
        // Relaxed: `start` publishes both.
        self.rank.store(rank, Ordering::Relaxed);
        self.ranks.store(ranks, Ordering::Relaxed);
    }

    /// Fails unless the communicator has been ready, whatever has befallen it since.
    pub fn lineage(&self) -> Result<&Lineage> {
        self.lineage.get().ok_or_else(|| self.failure().cloned().unwrap_or(self.refusal(None)))
    }

    pub(super) fn is_blocking(&self) -> bool {
        // Relaxed: the flag is the whole message.
        self.is_blocking.load(Ordering::Relaxed)
    }

    pub fn set_blocking(&self, is_blocking: bool) {
        // Relaxed: as above.
        self.is_blocking.store(is_blocking, Ordering::Relaxed);
    }

    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Gives the first failure, which may be `error`, for the caller to return to the program.
    #[cold]
    pub(super) fn fail(&self, error: Error) -> Error {
        let failure = self.fail_unseen(error).clone();
        // Once it knows, the program may give up its places for windows' handles.
        drop(self.registering.lock());
        // Relaxed: the flag is the whole message.
        self.is_told.store(true, Ordering::Relaxed);
        self.kernels().inspect(|kernels| kernels.release());
        failure
    }

    /// The same for a failure that the program has yet to ask for.
    pub(super) fn fail_unseen(&self, error: Error) -> &Error {
        self.failure.get_or_init(|| error)
    }

    pub(super) fn unseen_failure(&self) -> Option<&Error> {
        // Relaxed: as above.
        self.failure().filter(|_| !self.is_told.load(Ordering::Relaxed))
    }

    /// What the program has said of its next calls.
    #[inline]
    pub fn label(&self) -> Label {
        // Relaxed: calls come from one thread at a time.
        Label(self.label.load(Ordering::Relaxed))
    }

    pub fn set_label(&self, label: Label) {
        // Relaxed: as above.
        self.label.store(label.0, Ordering::Relaxed);
    }

    /// The name is empty before the first collective.
    pub fn last_algorithm(&self) -> *const c_char {
        // Acquire: pairs with the store below, for the string's bytes.
        self.last_algorithm.load(Ordering::Acquire)
    }

    #[inline]
    pub(super) fn set_last_algorithm(&self, name: &'static CStr) {
        // Release: the string's bytes precede the pointer to them.
        self.last_algorithm.store(name.as_ptr().cast_mut(), Ordering::Release);
    }

    /// Gives the state, if the communicator takes calls.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<MappedMutexGuard<'_, State>> {
        self.lock_if(|phase| phase == Phase::Active)
    }

    #[inline(always)]
    pub(super) fn lock_if(
        &self,
        suits: impl Fn(Phase) -> bool,
    ) -> Result<MappedMutexGuard<'_, State>> {
        self.check_not_inherited()?;
        let state = self.state.lock();
        if let Some(failure) = self.failure.get() {
            return Err(self.fail(failure.clone()));
        }
        MutexGuard::try_map(state, |state| state.as_deref_mut().filter(|state| suits(state.phase)))
            .map_err(|state| self.refusal(state.as_ref().map(|state| state.phase)))
    }

    #[inline(always)]
    pub(super) fn check_not_inherited(&self) -> Result<()> {
        if self.fork_depth == forks::depth() { Ok(()) } else { Err(inherited()) }
    }

    #[cold]
    pub(super) fn refusal(&self, phase: Option<Phase>) -> Error {
        let message = match phase {
            _ if self.is_destroyed() => return destroyed(),
            Some(Phase::Active) => "the communicator is not suspended",
            Some(Phase::Suspended) => "the communicator is suspended; call ncclCommResume first",
            Some(Phase::Finalized) => "the communicator has been finalized",
            None => {
                "the communicator is not ready: its group has not ended, or its non-blocking init is in progress"
            }
        };
        Error::new(Code::InvalidUsage, message)
    }
}

#[cold]
fn inherited() -> Error {
    Error::new(Code::InvalidUsage, "the communicator belongs to the process that forked this one")
}

pub(super) fn destroyed() -> Error {
    Error::new(Code::InvalidArgument, "the communicator has been destroyed or aborted")
}
