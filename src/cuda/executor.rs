//! One rank's executor, from init to its end.

use std::mem::offset_of;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl_plan::catalog::Entry;
use oxccl_plan::cost::Medium;
use oxccl_plan::select::Target;
use oxccl_plan::topology::Cluster;
use rustc_hash::FxHashMap;

use super::abi::{Address, RankState, Words};
use super::abort::{AbortHandle, await_exit};
use super::driver::device::Device;
use super::driver::host_memory::HostMemory;
use super::driver::kernels::Kernels;
use super::driver::stream::{Branch, Event, PrivateStream};
use super::halt_copy::HaltCopy;
use super::history::KernelHistory;
use super::monitor::Monitor;
use super::neighbours::Seat;
use super::nvls::{self, Nvls};
use super::proxy::Remote;
use super::retire::Holdings;
use super::rma::GpuBoard;
use super::sequence::Sequence;
use super::setup::arena::MemoryUse;
use super::setup::gpus::{driver_info, hardware};
use super::setup::layout::{Lane, LinkSet, SPILL_BYTES, Sizes};
use super::setup::links::{Connector, Ports};
use super::setup::stripes::Striping;
use super::signals::{Signals, poll_until};
use super::staging::Staging;
use super::window::exporter::Exporter;
use super::window::importer::Importer;
use super::window::symmetric::Symmetric;
use crate::base::buffer::Buffer;
use crate::base::error::{Result, fail};
use crate::base::interrupt;
use crate::base::log;
use crate::base::settings::Settings;
use crate::base::transfer::Direction;
use crate::control::Peers;
use crate::rma::Rma;
use crate::topology::{Route, Survey, Topology};
use crate::transport::Network;

/// Each rank takes memory in all the others.
const MAX_LOCAL_RANKS: u32 = 256;
/// The store holds compiled programs.
const STORE_BYTES: usize = 1 << 20;
/// How long an aborted executor waits for the messages of finished kernels to leave, which peers may be counting on.
const BACKLOG_TIMEOUT: Duration = Duration::from_millis(200);

/// The target that the ranks of `survey` would find, each on a GPU like `device`.
pub fn preview(device: Device, survey: &Survey, settings: &Settings) -> Result<Target> {
    let mut sizes = sizes(&survey.cluster, Kernels::of(device)?.resident_blocks, settings)?;
    if sizes.shot_blocks > 0
        && (0..survey.cluster.ranks()).any(|rank| survey.routes(rank).contains(&Route::Network))
    {
        sizes.shot_blocks = 0;
    }
    let ranks = survey.cluster.ranks();
    sizes.has_nvls = sizes.shot_blocks > 0
        && (0..ranks).all(|rank| is_alone_on_nvlink(&survey.routes(rank)))
        && nvls::is_wanted(device.gpu, ranks, settings);
    Ok(sizes.target())
}

/// Takes the routes from one rank to all, itself among them.
fn is_alone_on_nvlink(routes: &[Route]) -> bool {
    routes.iter().filter(|&&route| route != Route::NvLink).count() == 1
}

fn sizes(cluster: &Cluster, resident_blocks: u32, settings: &Settings) -> Result<Sizes> {
    let (ranks, local_ranks) = (cluster.ranks(), cluster.largest_host());
    if local_ranks > MAX_LOCAL_RANKS {
        fail!(
            InvalidUsage,
            "{local_ranks} ranks on one host's GPUs are more than {MAX_LOCAL_RANKS}"
        );
    }
    let needed = 1 + Striping::choose(ranks, local_ranks, resident_blocks, None).blocks;
    if resident_blocks < needed {
        fail!(InvalidUsage, "too many ranks share a GPU: each needs {needed} resident blocks");
    }
    Ok(Sizes::choose(ranks, local_ranks, resident_blocks, settings.buffer_bytes))
}

/// The parts of a rank's device memory that belong to no one peer. Peers touch only the area.
#[derive(Clone, Copy)]
pub(super) struct Private {
    pub state: Address,
    pub spill: Address,
    pub scratch: Address,
    pub store_next: Address,
    pub store_end: Address,
    /// Staged jobs use it. It lies equally far into every rank's allocation.
    pub area: Address,
}

impl Private {
    /// The state ends with counts of the sends to each rank, and of the receives from it.
    fn state_bytes(ranks: u32) -> usize {
        size_of::<RankState>() + ranks as usize * size_of::<[u64; 2]>()
    }

    /// Also gives the address past its end.
    fn at(state: Address, ranks: u32, sizes: &Sizes) -> (Self, Address) {
        let spill = state + Self::state_bytes(ranks).next_multiple_of(256) as u64;
        let store_next = spill + SPILL_BYTES as u64;
        let scratch = store_next + STORE_BYTES as u64;
        let area = scratch + sizes.scratch_bytes as u64;
        let private = Self { state, spill, scratch, store_next, store_end: scratch, area };
        (private, area + sizes.area_bytes() as u64)
    }
}

pub struct Executor {
    pub(super) device: Device,
    pub(super) kernels: Arc<Kernels>,
    pub(super) topology: Topology,
    pub(super) sizes: Sizes,
    /// Settings allow a launch so many.
    pub(super) most_blocks: u32,
    pub(super) ports: Ports,
    pub(super) private: Private,
    /// Where each schedule's compiled program is in the store, or zero if it did not fit.
    pub(super) stored: FxHashMap<usize, Address>,
    /// The programs that did not fit, by the same number.
    pub(super) carried: FxHashMap<usize, Words>,
    /// They are kept between launches, so that describing one allocates nothing.
    pub(super) words: Words,
    pub(super) sequence: Sequence,
    pub(super) staging: Staging,
    /// This joins a group's other streams into its first.
    pub(super) junction: Event,
    /// Only a rank that has neighbours has one.
    pub(super) seat: Option<Seat>,
    pub(super) signals: Arc<Signals>,
    /// There is one if peers can reach the rank's buffers at all.
    pub(super) exporter: Option<Arc<Exporter>>,
    /// There is one if the communicator takes one-sided calls.
    pub(super) board: Option<Arc<GpuBoard>>,
    pub symmetric: Arc<Symmetric>,
    pub(super) nvls: Option<Nvls>,
    /// It maps the buffers that peers register, until it is dropped.
    _importer: Importer,
    _monitor: Arc<Monitor>,
    /// Plans whose links are known to exist.
    admitted: Vec<Entry>,
    settings: Settings,
    /// There is one if any link of any rank crosses the network. It is dropped before the holdings,
    /// whose memory it uses.
    pub(super) remote: Option<Remote>,
    pub(super) holdings: Holdings,
}

impl Executor {
    /// Collective. Loads the kernels, makes the survey, and sets up links for built-ins, transfers and `entries`.
    pub fn connect(
        device: Device,
        peers: &mut Peers,
        settings: &Settings,
        entries: &[Entry],
    ) -> Result<(Self, Survey)> {
        let mut sequence = Sequence::new(device, settings.graph_mixing.unwrap_or(true))?;
        let junction = Event::new(device)?;
        // Declared first, so that on failure it is the last to let go of the kernels.
        let mut holdings = Holdings::new(Kernels::of(device)?, sequence.last_launch.clone());
        let kernels = Kernels::of(device)?;
        let gpu = driver_info(device.gpu, kernels.resident_blocks, settings)?;
        let (mut topology, survey) = Topology::discover(gpu, hardware(settings)?, peers, settings)?;
        let ranks = peers.ranks();
        let (page, _) = HostMemory::create(device, Signals::bytes(ranks), topology.numa_node)?;
        let halt_copy = HaltCopy::new(Event::new(device)?);
        holdings.outlast(halt_copy.landed.clone());
        let signals = Arc::new(Signals::new(&page, peers.mailbox(), settings.timeout, halt_copy));
        holdings.0.pinned.push(page);

        let mut sizes = sizes(&survey.cluster, topology.blocks, settings)?;
        if survey.cluster.is_flat() && survey.fabric.local == Medium::NvLink {
            sizes = sizes.with_area();
        }
        let links = LinkSet::initial(entries, &sizes, ranks);
        let (mut ports, private_bytes) =
            (Ports::default(), Private::at(0, ranks, &sizes).1 as usize);
        let arena = Connector {
            device,
            kernels: &kernels,
            topology: &mut topology,
            sizes: &sizes,
            held: &mut holdings,
            ports: &mut ports,
        }
        .connect(peers, links, private_bytes, Private::state_bytes(ranks))?;
        topology.log();
        let symmetric = Symmetric::new(device, &topology, settings, peers)?;
        let seat = Seat::of(device, &topology, settings, &signals, &sequence.last_launch);
        if seat.is_some() {
            // A side branch would take a hardware queue that a neighbour may need.
            sequence.branch = Branch::Main;
        }
        let monitor = Monitor::watch(topology.rank, &signals, &sequence.last_launch)?;

        let mut executor = Self {
            device,
            kernels,
            topology,
            sizes,
            most_blocks: settings.restrictions().blocks.most.unwrap_or(u32::MAX),
            ports,
            private: Private::at(arena, ranks, &sizes).0,
            stored: FxHashMap::default(),
            carried: FxHashMap::default(),
            words: Words::default(),
            sequence,
            staging: Staging::default(),
            junction,
            seat,
            signals,
            exporter: None,
            board: None,
            symmetric,
            nvls: None,
            _importer: Importer::new(device, peers.mailbox()),
            _monitor: monitor,
            admitted: Vec::new(),
            settings: settings.clone(),
            remote: None,
            holdings,
        };
        executor.signals.halt_copy.set_state(Some(executor.private.state));
        executor.open_network(peers)?;
        if executor.remote.is_some() {
            // Some pair of ranks cannot write to each other's memory.
            (executor.ports.peer_mem, executor.sizes.shot_blocks) = (0, 0);
        }
        if sizes.staged_blocks > 0 && !executor.share_areas(peers)? {
            executor.sizes.staged_blocks = 0;
        }
        let Self { topology, kernels, sizes, private, .. } = &executor;
        let area = private.area..private.area + sizes.area_bytes() as u64;
        let area = (sizes.staged_blocks > 0).then_some(area);
        executor.nvls = Nvls::connect(device, topology, kernels, area, peers, settings)?;
        if let Some(nvls) = &executor.nvls {
            executor.holdings.0.bound.push(nvls.binding.clone());
            if nvls.serves_windows {
                executor.symmetric.bind_windows();
            }
        }
        executor.sizes.has_nvls = executor.nvls.is_some();
        let Self { topology, ports, signals, exporter, .. } = &mut executor;
        *exporter =
            Exporter::new(device, topology, &ports.arenas[0], signals, settings, peers.mailbox());
        Ok((executor, survey))
    }

    /// Collective. Tells the kernels where all ranks' areas are. It gives false if some pair has fallen
    /// back to a route that does not reach them.
    fn share_areas(&self, peers: &mut Peers) -> Result<bool> {
        let Self { device, topology, private, ports, .. } = self;
        let area_of = |rank| match rank == topology.rank {
            true => Some(private.area),
            false => Some(ports.arenas[0].address_of(rank)? + (private.area - private.state)),
        };
        let areas: Option<Vec<_>> = (0..peers.ranks()).map(area_of).collect();
        if let Some(areas) = &areas {
            let (_entered, own) = (device.enter()?, PrivateStream::new(*device)?);
            let table = private.state + offset_of!(RankState, areas) as u64;
            // SAFETY: the table has room for the ranks of any communicator that has areas.
            unsafe { own.stream.write(table, bytemuck::cast_slice(areas)) }?;
        }
        Ok(!peers.all_gather(&areas.is_some())?.contains(&false))
    }

    pub fn exporter(&self) -> Option<Weak<Exporter>> {
        self.exporter.as_ref().map(Arc::downgrade)
    }

    /// Collective. Does nothing unless a route has come to need the network.
    fn open_network(&mut self, peers: &mut Peers) -> Result<()> {
        let Self { device, topology, sizes, signals, settings, remote, holdings, .. } = self;
        let is_needed = topology.peers().any(|peer| topology.route(peer) == Route::Network);
        if remote.is_none() && peers.all_gather(&is_needed)?.contains(&true) {
            *remote = Some(Remote::open(
                *device,
                topology,
                peers,
                settings,
                *sizes,
                signals,
                &mut holdings.0,
            )?);
        }
        Ok(())
    }

    /// Sets up this rank's end of a link, if that crosses the network and this is its first use.
    #[inline]
    pub(super) fn reach(&mut self, direction: Direction, peer: u32, lane: Lane) -> Result<()> {
        match &mut self.remote {
            Some(remote) if self.topology.route(peer) == Route::Network => {
                let add =
                    || log::scoped(|| remote.add_end(direction, peer, lane, &mut self.holdings.0));
                self.ports.ensure((direction, peer, lane), add)
            }
            _ => Ok(()),
        }
    }

    /// Has the rank's kernels run its one-sided calls, and land the puts that come for it.
    pub fn serve(&mut self, rma: &Rma) {
        let (kernels, symmetric) = (self.kernels.clone(), self.symmetric.clone());
        let (board, signals) = (rma.board().clone(), self.signals.address);
        self.signals.board.get_or_init(|| board.clone());
        let board = Arc::new(GpuBoard::new(board, self.device, kernels, symmetric, signals));
        rma.land_through(self.board.insert(board).clone());
    }

    pub fn target(&self) -> Target {
        self.sizes.target()
    }

    pub fn network(&self) -> Option<&Network> {
        self.remote.as_ref().map(|remote| &remote.network)
    }

    /// The token is the same for all ranks of a communicator, and for no other.
    pub fn token(&self) -> u64 {
        self.topology.token
    }

    /// Gives words that the host and the kernels can both reach, with their address on the GPU.
    pub fn workspace(&self, words: usize) -> (&[std::sync::atomic::AtomicU64], usize) {
        self.signals.workspace(words)
    }

    /// Gives GPU memory that the next launch may use in place of the program's buffers.
    pub fn staging(&mut self, bytes: usize) -> Result<Buffer> {
        self.staging.reserve(self.device, bytes, &mut self.holdings)
    }

    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle::new(&self.signals, &self.sequence.last_launch)
    }

    /// The GPU address of a word at which the program's own kernels may stop waiting for peers. As with
    /// the library's, that is only once the program knows of the end.
    pub fn abort_word(&self) -> usize {
        self.signals.release_address() as usize
    }

    pub fn history(&self) -> KernelHistory {
        KernelHistory::new(&self.signals)
    }

    /// Fails if the rank has been halted.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.signals.check()
    }

    /// Whether `entry`, which init did not know, has to be admitted before it can run.
    pub fn lacks(&self, entry: &Entry) -> bool {
        !self.admitted.iter().any(|known| known.runs_as(entry))
    }

    /// Collective. Checks that all ranks mean the same by a plan that init did not know, and sets up
    /// the links that it lacks.
    pub fn admit(&mut self, entry: &Entry, peers: &mut Peers) -> Result<()> {
        // Allocating may wait for the GPU. Past here, every earlier call is on it for all ranks.
        let own = (entry.verified.digest, entry.protocol.to_string(), entry.name.clone());
        let all = peers.all_gather(&own)?;
        let (digest, protocol, name) = &all[0];
        if let Some(rank) = all.iter().position(|plan| (&plan.0, &plan.1) != (digest, protocol)) {
            let (_, their_protocol, their_name) = &all[rank];
            fail!(
                InvalidUsage,
                "ranks run different plans: {name} ({protocol}) on rank 0 is not the same as \
                 {their_name} ({their_protocol}) on rank {rank}"
            );
        }
        let mut links = LinkSet::of_plans([entry], &self.sizes);
        links.particular.retain(|link| !self.ports.particular.contains(link));
        if !links.particular.is_empty() {
            Connector {
                device: self.device,
                kernels: &self.kernels,
                topology: &mut self.topology,
                sizes: &self.sizes,
                held: &mut self.holdings,
                ports: &mut self.ports,
            }
            .connect(peers, links, 0, 0)?;
            self.open_network(peers)?;
        }
        self.admitted.push(entry.clone());
        Ok(())
    }

    /// Collective. Suspending waits for all ranks' work, and frees what resuming can bring back.
    pub fn set_suspended(&mut self, is_suspended: bool, peers: &mut Peers) -> Result<()> {
        let device = self.device;
        if is_suspended {
            self.finish(|| false)?;
            peers.all_gather(&())?;
            self.signals.halt_copy.set_state(None);
            // A halt that came before that may be on its way to the memory.
            self.finish(|| false)
                .inspect_err(|_| self.signals.halt_copy.set_state(Some(self.private.state)))?;
            self.nvls.as_ref().map_or(Ok(()), Nvls::suspend)?;
        }
        self.ports.arenas.iter_mut().try_for_each(|arena| {
            if is_suspended { arena.suspend(device) } else { arena.resume(device, peers) }
        })?;
        self.signals.halt_copy.set_state((!is_suspended).then_some(self.private.state));
        if let Some(nvls) = self.nvls.as_ref().filter(|_| !is_suspended) {
            nvls.resume(&self.kernels, peers)?;
        }
        // Memory is only free once every peer has unmapped it, and no rank may start a kernel
        // that waits while another still maps memory.
        peers.all_gather(&()).map(drop)
    }

    pub fn memory_use(&self) -> MemoryUse {
        let owned: usize = self.holdings.0.owned.iter().map(|memory| memory.bytes).sum();
        let arenas = self.ports.arenas.iter().map(|arena| arena.own());
        let suspendable = arenas.filter(|it| it.is_virtual()).map(|it| it.bytes).sum();
        MemoryUse { suspendable, persistent: owned - suspendable + self.symmetric.own_bytes() }
    }

    /// Whether all enqueued work has run.
    pub fn is_idle(&self) -> bool {
        self.sequence.last_launch.is_done().unwrap_or(false)
    }

    /// The same, with the replays that the program has launched. It is false if that cannot be known.
    pub fn is_surely_idle(&self) -> bool {
        !self.sequence.may_miss_replays() && self.is_idle()
    }

    /// Returns once all enqueued work has run and its messages have left, or the rank has halted.
    pub fn drain(&self) -> Result<()> {
        self.finish(|| self.has_backlog())
    }

    /// Waits for the last launch, and then for as long as the rank `is_busy`.
    fn finish(&self, is_busy: impl Fn() -> bool) -> Result<()> {
        let is_done = || Ok(self.sequence.last_launch.is_done()? && !is_busy());
        let started = Instant::now();
        poll_until(|| {
            interrupt::poll(started.elapsed()).inspect_err(|_| self.signals.abort())?;
            if self.signals.is_halted() { Ok(true) } else { is_done() }
        })?;
        if self.signals.is_halted() {
            self.signals.check()?;
            fail!(InvalidUsage, "the communicator was aborted");
        }
        Ok(())
    }

    fn has_backlog(&self) -> bool {
        self.remote.as_ref().is_some_and(|remote| !remote.proxy.backlog.is_empty())
    }
}

impl Drop for Executor {
    /// Ends whatever still waits. The holdings then outlive it for as long as they must.
    fn drop(&mut self) {
        self.signals.abort();
        await_exit(&self.signals, &self.sequence.last_launch);
        self.signals.halt_copy.set_state(None);
        let deadline = Instant::now() + BACKLOG_TIMEOUT;
        let _ = poll_until(|| Ok(!self.has_backlog() || Instant::now() >= deadline));
    }
}
