//! One rank's executor, from init to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_plan::Link;
use oxccl_plan::catalog::Entry;
use oxccl_plan::select::Target;

use super::abi::{self, Address, MAX_THREADS, RANK_STATE_BYTES, Words};
use super::arena::MemoryUse;
use super::code::{Code, Residence};
use super::device::Device;
use super::host_memory::HostMemory;
use super::kernels::Kernels;
use super::layout::{Lane, LinkSet, SPILL_BYTES, Sizes};
use super::links::{Connector, Ports};
use super::neighbours::Claims;
use super::retire::{self, Holdings};
use super::sequence::Sequence;
use super::signals::{AbortHandle, Signals};
use super::stream::{Event, Stream};
use super::topology::Topology;
use crate::config::Settings;
use crate::control::Peers;
use crate::error::{Result, fail};
use crate::launch::Routine;

/// One block must be able to give a thread to the sends to, and the receives from, every peer.
const MAX_RANKS: u32 = MAX_THREADS / 2;
/// For compiled routines.
const STORE_BYTES: usize = 1 << 20;
/// How long an aborted executor waits for its kernel, which may be queued behind one that is stuck.
const ABORT_PATIENCE: Duration = Duration::from_millis(500);

/// The target that `ranks` ranks would find, each on a GPU like `device`.
pub fn preview(device: Device, ranks: u32, settings: &Settings) -> Result<Target> {
    let sizes = sizes(ranks, Kernels::of(device)?.resident_blocks, settings)?;
    Ok(sizes.target())
}

fn sizes(ranks: u32, resident_blocks: u32, settings: &Settings) -> Result<Sizes> {
    if ranks > MAX_RANKS {
        fail!(InvalidUsage, "{ranks} ranks on one host's GPUs are more than {MAX_RANKS}");
    }
    if resident_blocks < 2 {
        fail!(InvalidUsage, "too many ranks share a GPU: each needs two resident blocks");
    }
    Ok(Sizes::choose(ranks, resident_blocks, settings.buffer_bytes))
}

/// The parts of a rank's device memory that no peer touches.
#[derive(Clone, Copy)]
pub(super) struct Private {
    pub state: Address,
    pub spill: Address,
    pub scratch: Address,
    store_next: Address,
    store_end: Address,
}

impl Private {
    /// With the address past its end.
    fn at(state: Address, sizes: &Sizes) -> (Self, Address) {
        let spill = state + RANK_STATE_BYTES.next_multiple_of(256) as u64;
        let store_next = spill + SPILL_BYTES as u64;
        let scratch = store_next + STORE_BYTES as u64;
        let private = Self { state, spill, scratch, store_next, store_end: scratch };
        (private, scratch + sizes.scratch_bytes as u64)
    }
}

pub struct Executor {
    pub(super) device: Device,
    pub(super) kernels: Arc<Kernels>,
    pub(super) topology: Topology,
    pub(super) sizes: Sizes,
    pub(super) ports: Ports,
    pub(super) private: Private,
    /// By routine.
    pub(super) codes: Vec<Option<Code>>,
    /// Kept between launches, so that describing one allocates nothing.
    pub(super) words: Words,
    pub(super) sequence: Sequence,
    /// Joins a group's other streams into its first.
    pub(super) junction: Event,
    /// Only for a rank that has neighbours.
    pub(super) claims: Option<Arc<Claims>>,
    /// Whether the log has said that this communicator takes turns with others.
    pub(super) has_taken_turns: bool,
    pub(super) signals: Arc<Signals>,
    /// Plans whose links are known to exist.
    admitted: Vec<Entry>,
    holdings: Holdings,
}

impl Executor {
    /// Collective. Loads the kernels, and sets up links for built-ins, transfers and `entries`.
    pub fn connect(
        device: Device,
        peers: &mut Peers,
        settings: &Settings,
        entries: &[Entry],
    ) -> Result<Self> {
        let (junction, sequence) = (Event::new(device)?, Sequence::new(device)?);
        // Declared first, so that on failure it is the last to let go of the kernels.
        let mut holdings = Holdings::new(Kernels::of(device)?, sequence.last_launch.clone());
        let kernels = Kernels::of(device)?;
        let (page, _) = HostMemory::create(device, size_of::<abi::Signals>())?;
        let signals = Arc::new(Signals::new(&page, peers.mailbox(), settings.timeout));
        holdings.0.pinned.push(page);

        let mut topology = Topology::discover(device, kernels.resident_blocks, peers, settings)?;
        let sizes = sizes(peers.ranks(), topology.blocks, settings)?;
        let links = LinkSet {
            common: sizes.common_lanes().collect(),
            ..LinkSet::of_plans(entries, &sizes)
        };
        let (mut ports, private_bytes) = (Ports::default(), Private::at(0, &sizes).1 as usize);
        let arena = Connector {
            device,
            kernels: &kernels,
            topology: &mut topology,
            sizes: &sizes,
            held: &mut holdings,
            ports: &mut ports,
        }
        .connect(peers, links, private_bytes, RANK_STATE_BYTES)?;
        topology.log(device);
        let claims = Claims::of(device, &topology, &sequence.last_launch);

        Ok(Self {
            device,
            kernels,
            topology,
            sizes,
            ports,
            private: Private::at(arena, &sizes).0,
            codes: Vec::new(),
            words: Words::default(),
            sequence,
            junction,
            claims,
            has_taken_turns: false,
            signals,
            admitted: Vec::new(),
            holdings,
        })
    }

    pub fn target(&self) -> Target {
        self.sizes.target()
    }

    /// The same for all ranks of a communicator, and for no other.
    pub fn token(&self) -> u64 {
        self.topology.token
    }

    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(&self.signals))
    }

    pub fn has_admitted(&self, entry: &Entry) -> bool {
        self.admitted.iter().any(|known| known.runs_as(entry))
    }

    /// Collective. Checks that all ranks mean the same by a plan that init did not know, and sets up
    /// the links that it lacks.
    pub fn admit(&mut self, peers: &mut Peers, entry: &Entry) -> Result<()> {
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
        }
        self.admitted.push(entry.clone());
        Ok(())
    }

    /// Collective. Waits for all ranks' work, and then frees what [`Self::resume`] can bring back.
    pub fn suspend(&mut self, peers: &mut Peers) -> Result<()> {
        self.drain()?;
        peers.all_gather(&())?;
        self.ports.arenas.iter_mut().try_for_each(|arena| arena.suspend(self.device))?;
        // Memory is only free once every peer has unmapped it.
        peers.all_gather(&()).map(drop)
    }

    /// Collective.
    pub fn resume(&mut self, peers: &mut Peers) -> Result<()> {
        self.ports.arenas.iter_mut().try_for_each(|arena| arena.resume(self.device, peers))?;
        // No rank starts a kernel that waits while another still maps memory.
        peers.all_gather(&()).map(drop)
    }

    pub fn memory_use(&self) -> MemoryUse {
        let owned = || self.holdings.0.owned.iter();
        let bytes = |kind| owned().filter(|m| m.is_virtual() == kind).map(|m| m.bytes).sum();
        MemoryUse { suspendable: bytes(true), persistent: bytes(false) }
    }

    /// Returns once all enqueued work has run, or the executor has been aborted.
    pub fn drain(&self) -> Result<()> {
        self.wait_for_last_launch(|| self.signals.is_halted())?;
        if self.signals.is_halted() {
            self.signals.check()?;
            fail!(InvalidUsage, "the communicator was aborted");
        }
        retire::sweep();
        Ok(())
    }

    /// Polls, since a thread blocked in the driver could not be released.
    fn wait_for_last_launch(&self, give_up: impl Fn() -> bool) -> Result<()> {
        let mut pause = Duration::from_micros(10);
        while !self.sequence.last_launch.is_done()? && !give_up() {
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Compiles a routine at its first use, and enqueues its move to the GPU if there is room.
    /// Otherwise it stays on the host and travels with each launch.
    #[inline]
    pub(super) fn prepare(&mut self, routine: &Routine, stream: Stream) -> Result<&Code> {
        if self.codes.get(routine.id).is_none_or(Option::is_none) {
            self.install(routine, stream)?;
        }
        Ok(self.code(routine))
    }

    #[inline]
    pub(super) fn code(&self, routine: &Routine) -> &Code {
        self.codes[routine.id].as_ref().expect("a routine is prepared before it is used")
    }

    #[cold]
    fn install(&mut self, routine: &Routine, stream: Stream) -> Result<()> {
        let protocol = routine.schedule.protocol;
        let port = |direction, Link { peer, channel }| {
            self.ports.find(direction, peer, Lane::Channel(channel, protocol))
        };
        let mut code = Code::compile(&routine.schedule, port)?;
        if let Residence::Host(Words(words)) = &code.residence {
            let address = self.private.store_next;
            let end = address + size_of_val(words.as_slice()) as u64;
            if end <= self.private.store_end {
                // SAFETY: nothing else has been given this part of the store.
                let store = |stream| unsafe { self.kernels.write(stream, address, words) };
                self.sequence.run_once(stream, store)?;
                (self.private.store_next, code.residence) = (end, Residence::Device(address));
            }
        }
        if self.codes.len() <= routine.id {
            self.codes.resize_with(routine.id + 1, || None);
        }
        self.codes[routine.id] = Some(code);
        Ok(())
    }
}

impl Drop for Executor {
    /// Ends whatever still waits. The holdings then outlive it for as long as they must.
    fn drop(&mut self) {
        self.signals.abort();
        let deadline = Instant::now() + ABORT_PATIENCE;
        // A context that has failed runs nothing any more.
        let _ = self.wait_for_last_launch(|| Instant::now() >= deadline);
    }
}
