//! What a rank's kernels and its host tell each other. None of it calls the driver, which can block
//! for as long as a kernel waits.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use super::abi::{self, Address, Halt, SOME_PEER, WORKSPACE_WORDS};
use super::driver::host_memory::{HostMemory, Pages};
use super::halt_copy::HaltCopy;
use crate::base::error::{Code, Error, Result};
use crate::base::fingerprint::mismatch;
use crate::control::Mailbox;
use crate::rma::Board;

pub struct Signals {
    pub pages: Arc<Pages>,
    /// Of the pages, on the GPU.
    pub address: Address,
    pub timeout: Option<Duration>,
    /// One-sided calls keep their counts there.
    pub board: OnceLock<Arc<Board>>,
    /// Tracks that use the network, and have been enqueued or are being replayed.
    announced: AtomicU64,
    proxy: OnceLock<Thread>,
    mailbox: Mailbox,
    fault: OnceLock<Error>,
    pub halt_copy: HaltCopy,
}

impl Signals {
    /// The host memory that a rank among so many `ranks` needs.
    pub fn bytes(ranks: u32) -> usize {
        size_of::<abi::Signals>() + ranks as usize * size_of::<[abi::Progress; 2]>()
    }

    pub fn new(
        memory: &HostMemory,
        mailbox: Mailbox,
        timeout: Option<Duration>,
        halt_copy: HaltCopy,
    ) -> Self {
        let (pages, address) = (memory.pages.clone(), memory.address);
        let (board, announced, proxy, fault) = Default::default();
        Self { pages, address, timeout, board, announced, proxy, mailbox, fault, halt_copy }
    }

    /// The timeout as `Track` holds it.
    pub fn timeout_ticks(&self) -> u32 {
        let ticks = |timeout: Duration| timeout.as_nanos().div_ceil(1 << 20).min(i32::MAX as u128);
        self.timeout.map_or(0, ticks) as u32
    }

    /// Gives words for the library's own collectives, with their address on the GPU.
    pub fn workspace(&self, words: usize) -> (&[AtomicU64], usize) {
        let offset = offset_of!(abi::Signals, workspace);
        (&self.pages.words(offset, WORKSPACE_WORDS)[..words], self.address as usize + offset)
    }

    pub fn halt_word(&self) -> &AtomicU64 {
        self.pages.word(offset_of!(abi::Signals, halt))
    }

    /// Halts the rank by the program's own act, so no stream is held.
    pub fn abort(&self) {
        self.release();
        self.halt();
    }

    /// Lets streams pass failed calls, now and later.
    pub fn release(&self) {
        // Relaxed: the word is the whole message.
        self.pages.word(offset_of!(abi::Signals, is_released)).store(1, Ordering::Relaxed);
    }

    /// Where the GPU finds the word that [`Self::release`] sets.
    pub fn release_address(&self) -> Address {
        self.address + offset_of!(abi::Signals, is_released) as u64
    }

    fn is_set(&self, offset: usize) -> bool {
        // Relaxed: each such word is a whole message.
        self.pages.word(offset).load(Ordering::Relaxed) != 0
    }

    pub fn has_held_a_stream(&self) -> bool {
        self.is_set(offset_of!(abi::Signals, is_held))
    }

    pub fn holds_a_stream(&self) -> bool {
        self.has_held_a_stream() && !self.is_set(offset_of!(abi::Signals, is_released))
    }

    /// Whether the kernel that lands puts is running.
    pub fn is_landing(&self) -> bool {
        self.is_set(offset_of!(abi::Signals, is_landing))
    }

    /// Halts the rank for a `cause` that the other ranks need not be told.
    pub fn halt_for(&self, cause: Error) {
        self.fault.get_or_init(|| cause);
        self.halt();
    }

    /// Ends the work of the rank's kernels, and makes later ones do none.
    fn halt(&self) {
        // Release: a fault is recorded before the halt shows.
        let aborted = Halt::Aborted as u64;
        let _ = self.halt_word().compare_exchange(0, aborted, Ordering::Release, Ordering::Relaxed);
        self.halt_copy.wake_sender();
    }

    #[inline]
    pub fn is_halted(&self) -> bool {
        // Acquire: pairs with the above.
        self.halt_word().load(Ordering::Acquire) != 0
    }

    /// Fails if the rank was halted for a cause. The first to find a kernel's tells the other ranks.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_halted() { self.explain() } else { Ok(()) }
    }

    pub fn spread_fault(&self) {
        let _ = self.check();
    }

    #[cold]
    fn explain(&self) -> Result<()> {
        if let Some(fault) = self.fault.get() {
            return Err(fault.clone());
        }
        // Relaxed: the word is the whole message.
        let word = self.halt_word().load(Ordering::Relaxed);
        let rank = (word >> 32) as u32;
        let peer = match rank {
            SOME_PEER => "another rank".into(),
            _ => format!("rank {rank}"),
        };
        let stall = |what| {
            let timeout = self.timeout.unwrap_or_default();
            let message =
                format!("a kernel waited {timeout:?} for {peer} to {what} (OXCCL_TIMEOUT)");
            Error::new(Code::Timeout, message)
        };
        let error = match word as u32 {
            cause if cause == Halt::Mismatch as u32 => {
                // Relaxed: the kernel stored it before the halt, which `is_halted` has acquired.
                let both =
                    self.pages.word(offset_of!(abi::Signals, mismatch)).load(Ordering::Relaxed);
                mismatch(rank, (both >> 32) as u32, both as u32)
            }
            cause if cause == Halt::NoMessage as u32 => stall("send"),
            cause if cause == Halt::NoRoom as u32 => stall("receive"),
            _ => return Ok(()),
        };
        self.fail(error.clone());
        Err(error)
    }

    /// Ends the rank's kernels, and fails the communicator on all ranks.
    pub fn fail(&self, error: Error) {
        if self.fault.set(error.clone()).is_ok() {
            self.mailbox.fail(error);
        }
        self.halt();
    }

    /// Comes before the tracks can run.
    #[inline]
    pub fn announce(&self, tracks: u64) {
        // Relaxed: a proxy that must not miss it is woken afterwards.
        self.announced.fetch_add(tracks, Ordering::Relaxed);
    }

    pub fn announced(&self) -> u64 {
        // Relaxed: as above.
        self.announced.load(Ordering::Relaxed)
    }

    /// How many of the announced tracks have finished.
    pub fn finished(&self) -> u64 {
        let tallies = self.pages.words(offset_of!(abi::Signals, tallies), 3);
        // Acquire: pairs with the kernel's fence in `depart`, for what it has told the proxy.
        tallies.iter().map(|tally| tally.load(Ordering::Acquire)).sum()
    }

    pub fn set_proxy(&self, thread: Thread) {
        self.proxy.get_or_init(|| thread);
    }

    pub fn wake_proxy(&self) {
        self.proxy.get().inspect(|thread| thread.unpark());
    }
}

/// Polls, since a thread blocked in the driver could not be released.
pub fn poll_until(mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut pause = Duration::from_micros(10);
    while !is_over()? {
        std::thread::sleep(pause);
        pause = (2 * pause).min(Duration::from_millis(2));
    }
    Ok(())
}
