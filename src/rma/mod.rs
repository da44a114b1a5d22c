//! One-sided calls, for both executors: what carries a put to a target that makes no call.
//!
//! `docs/internals/network.md` gives the design. The kernels' half is `kernels/rma.cuh`.

pub mod board;
mod host;
mod incoming;
mod landing;
mod outgoing;
mod proxy;
pub mod queue;

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use oxccl_plan::Link;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::board::Board;
use self::board::{LISTINGS, Path};
pub use self::host::run_group;
use self::proxy::{Event, Proxy, ProxyThread};
use crate::base::error::{Result, fail};
use crate::base::interrupt;
use crate::base::process::system::fence_for_devices;
use crate::base::rma::RmaCall;
use crate::base::settings::Settings;
use crate::base::window::{Window, Windows};
use crate::control::{Mailbox, Peers, Topic};
use crate::transport::Network;

/// No executor's link has this channel.
const CHANNEL: u32 = u32::MAX;
/// Neither a kernel nor a net can wake a thread. So one polls for this long after the last message, and
/// then naps for a small part of the time that has passed.
const POLLING: Duration = Duration::from_micros(200);
const WAIT_PER_NAP: u32 = 32;
const NAPS: Range<Duration> = Duration::from_micros(50)..Duration::from_millis(4);
/// A window that closes waits this long for a kernel that is writing to it, which may have faulted.
const WRITER_TIMEOUT: Duration = Duration::from_secs(4);

/// A window stays mapped on its GPU until this is dropped.
pub type Lease = Box<dyn Send>;

/// What the proxy needs of a rank's GPU.
pub trait Gpu: Send + Sync {
    /// Gives the calling thread the rank's context, which a net may expect.
    fn select(&self) -> Result<()>;
    /// Gives none if the program has freed the window's memory.
    fn lease(&self, window: &Window) -> Option<Lease>;
    /// Launches a kernel that empties the inbox, unless the last has yet to end. It may block.
    fn land(&self) -> Result<()>;
}

/// Tells a peer on this host to watch the sender's outbox from now on.
#[derive(Serialize, Deserialize)]
struct FirstPut;

impl Topic for FirstPut {
    const NAME: &'static str = "first put";
}

/// What a rank's calls and threads share.
struct Rank {
    proxy: Mutex<Proxy>,
    thread: Mutex<ProxyThread>,
    board: Arc<Board>,
    windows: Arc<Windows>,
    gpu: OnceLock<Arc<dyn Gpu>>,
    mailbox: Mailbox,
    aborted: Arc<AtomicBool>,
    timeout: Option<Duration>,
}

impl Rank {
    fn is_aborted(&self) -> bool {
        // Relaxed: the flag is the whole message.
        self.aborted.load(Relaxed)
    }

    fn check_abort(&self) -> Result<()> {
        if self.is_aborted() {
            fail!(InvalidUsage, "the communicator was aborted during the call");
        }
        Ok(())
    }

    fn check_stall(&self, stalled: Duration) -> Result<()> {
        interrupt::poll(stalled)?;
        if let Some(timeout) = self.timeout.filter(|&timeout| stalled >= timeout) {
            fail!(Timeout, "the call made no progress for {timeout:?} (OXCCL_TIMEOUT)");
        }
        Ok(())
    }

    /// Returns once the team's kernels have left the windows that had these listings.
    fn unlist(&self, listings: &[&AtomicU64]) {
        let Some(sections) = self.board.mapped().filter(|_| !listings.is_empty()) else { return };
        // Relaxed: the fence orders it.
        listings.iter().for_each(|listing| listing.store(0, Relaxed));
        // Either a kernel finds the listing gone, or this finds the kernel's mark.
        fence_for_devices();
        let offsets: Vec<_> = listings.iter().map(|listing| sections.offset_of(listing)).collect();
        let started = Instant::now();
        for peer in self.board.team.clone() {
            for mark in &sections.header(peer).marks {
                // Acquire: the block's stores precede the clearing of its mark.
                let is_writing = || offsets.contains(&mark.load(Acquire));
                await_writer(started, || is_writing() && !self.mailbox.has_gone(peer));
            }
        }
    }
}

/// One rank's part in one-sided calls. Once it is dropped, no put reaches the rank's windows.
pub struct Rma(Arc<Rank>);

impl Rma {
    /// Collective. Kernels reach the windows of the `team` directly, which on host memory is the rank alone.
    pub fn connect(
        peers: &mut Peers,
        settings: &Settings,
        team: Range<u32>,
        network: Option<&Network>,
        windows: Arc<Windows>,
        aborted: Arc<AtomicBool>,
    ) -> Result<Self> {
        let keeps_apart = settings.shared_memory_disabled && network.is_some();
        let board = Arc::new(Board::share(peers, settings.rma.counters(), team, keeps_apart)?);
        peers.membership().history().follow_signals(board.clone());
        let ((proxy, thread, gpu), timeout) = (Default::default(), settings.timeout);
        let mailbox = peers.mailbox();
        let rank = Arc::new(Rank { proxy, thread, board, windows, gpu, mailbox, aborted, timeout });

        let weak = Arc::downgrade(&rank);
        let notify = move |event| weak.upgrade().map_or(Ok(()), |rank| rank.notify(Some(event)));
        if let Some(network) = network {
            let notify = notify.clone();
            network.divert(CHANNEL, move |connected| notify(Event::Connected(connected)));
        }
        let mailbox = peers.mailbox();
        rank.mailbox.subscribe(move |peer, FirstPut| {
            notify(Event::FirstPut(peer)).unwrap_or_else(|error| mailbox.fail(error));
        });
        Ok(Self(rank))
    }

    pub fn board(&self) -> &Arc<Board> {
        &self.0.board
    }

    /// Says that the windows are on this GPU. It comes before the end of init.
    pub fn land_through(&self, gpu: Arc<dyn Gpu>) {
        self.0.gpu.get_or_init(|| gpu);
    }

    pub fn exposure(&self) -> Exposure {
        Exposure(Arc::downgrade(&self.0))
    }

    /// Sets up what these calls are the first to use. It waits for no peer.
    pub fn reach(&self, calls: &[RmaCall], network: Option<&Network>) -> Result<()> {
        let (rank, mut has_messages) = (&self.0, false);
        for &RmaCall { peer, .. } in calls.iter().filter(|call| !call.is_wait()) {
            let path = rank.board.path(peer);
            has_messages |= path != Path::Direct;
            if path == Path::Network {
                network
                    .expect("the ranks span hosts")
                    .connect(Link { peer, channel: CHANNEL }, queue::SLOT_BYTES);
            }
        }
        if has_messages && rank.gpu.get().is_some() { rank.notify(None) } else { Ok(()) }
    }

    /// Returns once nothing that the rank has put depends on its host any more.
    pub fn drain(&self) -> Result<()> {
        let (rank, started) = (&self.0, Instant::now());
        while rank.proxy.lock().outgoing.lingers(rank) {
            rank.check_abort().and_then(|()| rank.check_stall(started.elapsed()))?;
            pause(started.elapsed());
        }
        Ok(())
    }
}

impl Drop for Rma {
    fn drop(&mut self) {
        self.0.stop_proxy();
        if let Some(sections) = self.0.board.mapped() {
            // Relaxed: only this rank writes them.
            let open = sections.own().listings.iter().filter(|it| it.load(Relaxed) != 0);
            self.0.unlist(&open.collect::<Vec<_>>());
        }
    }
}

/// Exposes windows to puts, and ends that, from any thread.
pub struct Exposure(Weak<Rank>);

impl Exposure {
    /// Comes before any peer has the window. The caller holds the communicator's lock.
    pub fn open(&self, window: u64) -> Result<()> {
        let Some(rank) = self.0.upgrade().filter(|it| it.gpu.get().is_some()) else {
            return Ok(());
        };
        let Some(free) = rank.board.sections()?.find_listing(rank.board.rank, window, 0) else {
            fail!(
                InvalidUsage,
                "a communicator on GPUs can have at most {LISTINGS} windows at once"
            );
        };
        // Relaxed: registration ends with a barrier.
        free.store(window, Relaxed);
        Ok(())
    }

    pub fn has_memory(&self, window: &Window) -> bool {
        self.0
            .upgrade()
            .is_none_or(|rank| rank.gpu.get().is_none_or(|gpu| gpu.lease(window).is_some()))
    }

    /// Comes after the window has left the rank's table. Returns once no put writes to it.
    pub fn close(&self, window: u64) {
        let Some(rank) = self.0.upgrade() else { return };
        rank.proxy.lock().incoming.landing.revoke(&rank, window);
        if let Some(landing) = rank.board.used_inbox().map(|inbox| &inbox.counts().landing) {
            // Acquire: a kernel's stores precede the clearing of its mark.
            let message = landing.load(Acquire);
            await_writer(Instant::now(), || message != 0 && landing.load(Acquire) == message);
        }
        let listing =
            rank.board.mapped().and_then(|it| it.find_listing(rank.board.rank, window, window));
        rank.unlist(listing.as_slice());
    }
}

fn await_writer(since: Instant, is_writing: impl Fn() -> bool) {
    while is_writing() && since.elapsed() < WRITER_TIMEOUT {
        pause(since.elapsed());
    }
}

fn nap(waited: Duration) -> Duration {
    (waited / WAIT_PER_NAP).clamp(NAPS.start, NAPS.end)
}

fn pause(waited: Duration) {
    if waited < POLLING { std::thread::yield_now() } else { std::thread::sleep(nap(waited)) }
}
