//! How many links a rank has, how large they are, and where they lie.

use std::collections::BTreeSet;

use bytemuck::Zeroable;
use oxccl_plan::catalog::Entry;
use oxccl_plan::select::Target;
use oxccl_plan::{Capacity, Protocol};

use super::stripes::Striping;
use crate::base::transfer::Direction;
use crate::cuda::abi::{HALF_BYTES, MAX_STAGED_BLOCKS, SLOTS, WARP, WORD_BYTES, recv_mem_bytes};
use crate::cuda::abi::{
    HEAD_BYTES, MAX_BLOCKS, MAX_FAST_RANKS, MAX_SHOT_BLOCKS, MAX_THREADS, Port,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const MAX_BUILTIN_CHANNELS: u32 = 16;
/// The blocks that it takes to fill NVLink; `docs/internals/cuda.md` has the sums.
const MAX_WIDE_BLOCKS: u32 = 32;
/// Built-ins' links into a rank, for each protocol, that the number of channels aims not to pass.
const BUILTIN_LINKS: u32 = 112;
/// Network links are made only where they are used. However many ranks other hosts have, the sizes
/// leave room for as many peers as a full host has.
const PEERS_ON_A_FULL_HOST: u32 = 7;
/// What the Simple buffers of those links share with shots' memory, unless `NCCL_BUFFSIZE` sizes them.
const SIMPLE_BUDGET: usize = 28 * MIB;
/// They get at most this much under `NCCL_BUFFSIZE`, which is often set for NCCL's far fewer links.
const SIMPLE_LIMIT: usize = 4 * SIMPLE_BUDGET;
const MAX_LL_MESSAGE: usize = 16 * KIB;
/// This is a tile for each warp that moves data.
const MAX_LL128_MESSAGE: usize = 15 * 1920;
/// A Simple message to the next rank is a rank's share of this, within [`RING_MESSAGE`]. So 32 blocks take
/// 64 MiB round a ring of 4 or 8 ranks in one pass.
const RING_PASS: usize = 2 * MIB;
const RING_MESSAGE: [usize; 2] = [256 * KIB, 512 * KIB];
/// This is 128 KiB in whole tiles, so 16 blocks take 16 MiB round a ring of 8 ranks in one pass.
const RING_LL128_MESSAGE: usize = 69 * 1920;
const MAX_SCRATCH: usize = 8 * MIB;
/// This holds work that does not fit in a launch's argument.
pub const SPILL_BYTES: usize = 2 * MIB;
/// A plan's code may have to travel with its launch, beside the jobs and a built-in for the tail.
const MAX_CODE_BYTES: usize = SPILL_BYTES - 64 * KIB;
/// Each counter has a line to itself, and slots start on one.
pub const LINE_BYTES: usize = 128;
/// LL and LL128 fill a slot in pairs of rows of this size; see `kernels/protocols.cuh`.
pub const BAND_BYTES: usize = 1024;

/// The payload that one warp moves at a time.
pub fn tile_bytes(protocol: Protocol) -> usize {
    if protocol == Protocol::LL128 { 1920 } else { 2048 }
}

/// Gives a warp to each tile of a message, as far as a block goes.
pub fn threads_for(bytes: usize, protocol: Protocol) -> u32 {
    bytes.div_ceil(tile_bytes(protocol)).clamp(1, (MAX_THREADS / WARP) as usize) as u32 * WARP
}

/// Which of the links from one rank to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Lane {
    /// Protocols share no memory: one's payload could pass for another's flags.
    Channel(u32, Protocol),
    /// Sends and receives use the rest. These two lead to a peer whose memory is mapped.
    LlStripe(u32),
    Stripe(u32),
    /// These cross the network.
    RemoteStripe(u32),
}

impl Lane {
    pub fn protocol(self) -> Protocol {
        match self {
            Self::Channel(_, protocol) => protocol,
            Self::LlStripe(_) => Protocol::LL,
            Self::Stripe(_) | Self::RemoteStripe(_) => Protocol::Simple,
        }
    }
}

/// The numbers and sizes of links and blocks, which are the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Built-ins may use this many channels.
    pub channels: u32,
    /// A zero-copy job may have this many blocks. Under Simple, a rank also has this many channels to the
    /// next, or to every rank if there are several hosts.
    pub wide_blocks: u32,
    /// This is zero if the ranks can run only steps.
    pub shot_blocks: u32,
    /// The area for staged jobs has a part for so many blocks. With none, such jobs run their steps.
    pub staged_blocks: u32,
    pub has_nvls: bool,
    pub striping: Striping,
    /// A collective may have this many. More can be resident, so that transfers always have blocks too.
    pub blocks: u32,
    pub scratch_bytes: usize,
    /// These follow the order of [`Protocol::ALL`].
    message_bytes: [usize; 3],
    /// The same for the channels from a rank to the next, on one host.
    ring_message_bytes: [usize; 3],
    ranks: u32,
    spans_hosts: bool,
}

impl Sizes {
    /// `local_ranks` is the most that any host has.
    pub fn choose(
        ranks: u32,
        local_ranks: u32,
        resident_blocks: u32,
        buffer_bytes: Option<usize>,
    ) -> Self {
        let all_peers = (ranks - 1).max(1);
        let peers = all_peers.min((local_ranks - 1).max(PEERS_ON_A_FULL_HOST));
        let limit = buffer_bytes.map(|wanted| wanted / SLOTS / LINE_BYTES * LINE_BYTES);
        let striping = Striping::choose(ranks, local_ranks, resident_blocks, limit);
        let blocks = (resident_blocks - striping.blocks).min(MAX_BLOCKS);
        let channels = (BUILTIN_LINKS / peers).min(blocks).clamp(2, MAX_BUILTIN_CHANNELS);
        let (mut wide_blocks, mut shot_blocks, mut for_shots) = (channels, 0, 0);
        if ranks == local_ranks && (2..=MAX_FAST_RANKS).contains(&ranks) {
            // Half of a rank's share of the GPU is left for its other communicators.
            wide_blocks = (blocks / 2).clamp(channels, MAX_WIDE_BLOCKS);
            shot_blocks = (BUILTIN_LINKS / peers).min(wide_blocks).min(blocks).min(MAX_SHOT_BLOCKS);
            for_shots = peers as usize * recv_mem_bytes(shot_blocks);
        }
        // Links that only Simple has share the budget on one host. Across hosts they come on top.
        let simple_links = peers * channels + wide_blocks - channels;
        let spans_hosts = ranks > local_ranks;
        if spans_hosts {
            wide_blocks = (blocks / 2).clamp(channels, 2 * channels);
        }
        let share = |total: usize| {
            let each = total / simple_links as usize;
            (each - each % (32 * KIB)).max(64 * KIB)
        };
        let lengthens = buffer_bytes.is_none() && !spans_hosts;
        let buffer_bytes = buffer_bytes
            .map_or(share(SIMPLE_BUDGET - for_shots).min(MIB), |wanted| {
                wanted.min(share(SIMPLE_LIMIT))
            });
        let simple = buffer_bytes / SLOTS / LINE_BYTES * LINE_BYTES;
        let ring = (RING_PASS / ranks.next_power_of_two() as usize)
            .clamp(RING_MESSAGE[0], RING_MESSAGE[1]);
        let ring = if lengthens { ring.max(simple) } else { simple };
        let lengths = |simple: usize, ll128: usize| {
            Protocol::ALL.map(|protocol| match protocol {
                Protocol::Simple => simple,
                Protocol::LL => simple.min(MAX_LL_MESSAGE),
                Protocol::LL128 => simple.min(ll128),
            })
        };
        let ring_ll128 = if lengthens { RING_LL128_MESSAGE } else { MAX_LL128_MESSAGE };
        Self {
            channels,
            wide_blocks,
            shot_blocks,
            staged_blocks: 0,
            has_nvls: false,
            striping,
            blocks,
            scratch_bytes: (64 * buffer_bytes).min(MAX_SCRATCH),
            message_bytes: lengths(simple, MAX_LL128_MESSAGE),
            ring_message_bytes: lengths(ring, ring_ll128),
            ranks,
            spans_hosts,
        }
    }

    /// Adds the area for staged jobs, if the ranks can run those.
    pub fn with_area(self) -> Self {
        let most = if self.shot_blocks > 0 { MAX_STAGED_BLOCKS } else { 0 };
        Self { staged_blocks: self.wide_blocks.min(self.blocks).min(most), ..self }
    }

    pub fn area_bytes(&self) -> usize {
        self.staged_blocks as usize * 2 * HALF_BYTES
    }

    pub fn target(&self) -> Target {
        let capacity = |protocol| Capacity {
            message_bytes: self.message_bytes(protocol),
            scratch_bytes: self.scratch_bytes,
            blocks: self.blocks,
        };
        Target::Cuda {
            capacities: Protocol::ALL.map(capacity),
            channels: self.channels,
            simple_channels: self.wide_blocks,
            ring_message_bytes: self.ring_message_bytes,
            code_words: MAX_CODE_BYTES / WORD_BYTES,
            fast_kernels: self.shot_blocks > 0,
            multicast: self.has_nvls,
        }
    }

    /// The sizes that hold for one link, which has longer messages if a ring may use it.
    pub fn of_link(&self, sender: u32, receiver: u32, lane: Lane) -> Self {
        let is_of_ring = receiver == (sender + 1) % self.ranks
            && matches!(lane, Lane::Channel(channel, protocol) if channel < self.ring_channels(protocol));
        if is_of_ring { Self { message_bytes: self.ring_message_bytes, ..*self } } else { *self }
    }

    /// The same for the link of which `rank` has one end.
    pub fn of_end(&self, rank: u32, direction: Direction, peer: u32, lane: Lane) -> Self {
        match direction {
            Direction::Send => self.of_link(rank, peer, lane),
            Direction::Receive => self.of_link(peer, rank, lane),
        }
    }

    /// A rank has so many channels to the next.
    fn ring_channels(&self, protocol: Protocol) -> u32 {
        if protocol == Protocol::Simple { self.wide_blocks } else { self.channels }
    }

    /// A rank has so many channels to every other.
    fn common_channels(&self, protocol: Protocol) -> u32 {
        if self.spans_hosts { self.ring_channels(protocol) } else { self.channels }
    }

    pub fn message_bytes(&self, protocol: Protocol) -> usize {
        self.message_bytes[protocol as usize]
    }

    fn payload_bytes(&self, lane: Lane) -> usize {
        match lane {
            Lane::Channel(_, protocol) => self.message_bytes(protocol),
            Lane::LlStripe(_) => self.striping.ll.message_bytes,
            Lane::Stripe(_) => self.striping.local.message_bytes,
            Lane::RemoteStripe(_) => self.striping.remote.message_bytes,
        }
    }

    pub fn slot_bytes(&self, lane: Lane) -> usize {
        let (protocol, message_bytes) = (lane.protocol(), self.payload_bytes(lane));
        match protocol {
            Protocol::Simple => message_bytes,
            // A tile is 4 bands under LL and 2 under LL128.
            Protocol::LL => message_bytes.div_ceil(tile_bytes(protocol) / 4) * BAND_BYTES,
            Protocol::LL128 => message_bytes.div_ceil(tile_bytes(protocol) / 2) * BAND_BYTES,
        }
    }

    /// All slots of one link, with their heads.
    pub fn ring_bytes(&self, lane: Lane) -> usize {
        SLOTS * (HEAD_BYTES + self.slot_bytes(lane))
    }

    /// The lanes that every rank has to every other.
    fn common_lanes(&self) -> impl Iterator<Item = Lane> + use<> {
        let counts = Protocol::ALL.map(|protocol| (protocol, self.common_channels(protocol)));
        let channels = counts.into_iter().flat_map(|(protocol, count)| {
            (0..count).map(move |channel| Lane::Channel(channel, protocol))
        });
        // The stripes that a group reaches then lie together, however many it has of each kind.
        let ll = (0..self.striping.ll.count).rev().map(Lane::LlStripe);
        channels.chain(ll).chain((0..self.striping.local.count).map(Lane::Stripe))
    }
}

/// What an end of a link knows of its lane. The rest is left as zeros.
pub fn port(sizes: &Sizes, rank: u32, direction: Direction, peer: u32, lane: Lane) -> Port {
    let sizes = sizes.of_end(rank, direction, peer, lane);
    let (stripe, stripes) = match lane {
        Lane::Channel(..) => (0, 1),
        Lane::LlStripe(stripe) => (stripe, sizes.striping.ll.count),
        Lane::Stripe(stripe) => (stripe, sizes.striping.local.count),
        Lane::RemoteStripe(stripe) => (stripe, sizes.striping.remote.count),
    };
    Port {
        slot_bytes: sizes.slot_bytes(lane) as u32,
        message_bytes: sizes.payload_bytes(lane) as u32,
        peer,
        sends: direction == Direction::Send,
        stripe: stripe as u8,
        stripes: stripes as u8,
        ..Port::zeroed()
    }
}

/// Links that are set up together. They are the same on all ranks.
#[derive(Debug, Default)]
pub struct LinkSet {
    /// Every rank has these lanes to every other.
    pub common: Vec<Lane>,
    /// The other links, each as (sender, receiver, lane).
    pub particular: BTreeSet<(u32, u32, Lane)>,
    /// Whether every rank gets a `RecvMem` for every other.
    pub has_recv_mem: bool,
}

impl LinkSet {
    /// What init sets up: for built-ins, transfers and `entries`.
    pub fn initial(entries: &[Entry], sizes: &Sizes, ranks: u32) -> Self {
        let Self { mut particular, .. } = Self::of_plans(entries, sizes);
        for channel in sizes.common_channels(Protocol::Simple)..sizes.wide_blocks {
            let lane = Lane::Channel(channel, Protocol::Simple);
            particular.extend((0..ranks).map(|rank| (rank, (rank + 1) % ranks, lane)));
        }
        Self {
            common: sizes.common_lanes().collect(),
            particular,
            has_recv_mem: sizes.shot_blocks > 0,
        }
    }

    /// The links that `entries` use beyond the common ones.
    pub fn of_plans<'a>(entries: impl IntoIterator<Item = &'a Entry>, sizes: &Sizes) -> Self {
        let mut particular = BTreeSet::new();
        // Selection passes over the others.
        for entry in entries.into_iter().filter(|e| e.verified.footprint.blocks <= sizes.blocks) {
            for (sender, program) in (0..).zip(&entry.verified.plan.programs) {
                let links = program.steps().flat_map(|(_, step)| step.outgoing());
                let common = sizes.common_channels(entry.protocol);
                particular.extend(
                    links.filter(|link| link.channel >= common).map(|link| {
                        (sender, link.peer, Lane::Channel(link.channel, entry.protocol))
                    }),
                );
            }
        }
        Self { particular, ..Self::default() }
    }

    fn lanes(&self, sender: u32, receiver: u32) -> Vec<Lane> {
        let first = Lane::Channel(0, Protocol::Simple);
        let range = (sender, receiver, first)..(sender, receiver + 1, first);
        self.common.iter().copied().chain(self.particular.range(range).map(|link| link.2)).collect()
    }
}

/// All of a rank's memory that one peer writes. Both work it out alike.
///
/// It starts with a word that proves the mapping. Offsets count from there.
#[derive(Debug)]
pub struct Inbox {
    /// For each link from the peer: its lane, its count of messages sent, and its slots.
    pub incoming: Vec<(Lane, u64, u64)>,
    /// For each link to the peer, in the order of the peer's `incoming`: its count of messages read.
    pub outgoing: Vec<u64>,
    /// The `RecvMem` starts here, if there is one.
    pub recv_mem: u64,
    /// The part that must start as zeros: all but the slots of Simple links.
    pub zeroed_bytes: usize,
    pub bytes: usize,
}

impl Inbox {
    pub fn new(links: &LinkSet, sizes: &Sizes, owner: u32, peer: u32) -> Self {
        let mut lanes = links.lanes(peer, owner);
        // Ports are written in this order, and those of sends and receives must lie together.
        lanes.sort_by_key(|lane| match lane {
            Lane::Channel(_, Protocol::Simple) => 2,
            Lane::Channel(..) => 0,
            _ => 1,
        });
        let credits = links.lanes(owner, peer).len();
        let line = |index: usize| ((1 + index) * LINE_BYTES) as u64;

        let recv_mem = line(credits + lanes.len());
        let mut bytes =
            recv_mem as usize + usize::from(links.has_recv_mem) * recv_mem_bytes(sizes.shot_blocks);
        let mut zeroed_bytes = bytes;
        let mut incoming = Vec::new();
        for (index, lane) in lanes.into_iter().enumerate() {
            incoming.push((lane, line(credits + index), bytes as u64));
            bytes += sizes.of_link(peer, owner, lane).ring_bytes(lane);
            if lane.protocol() != Protocol::Simple {
                zeroed_bytes = bytes;
            }
        }
        Self { incoming, outgoing: (0..credits).map(line).collect(), recv_mem, zeroed_bytes, bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_of_built_ins_take_bounded_memory() {
        for ranks in 2..=64 {
            for (wanted, limit) in [(None, 58), (Some(4 * MIB), 140), (Some(1024 * MIB), 140)] {
                // Sends and receives have a budget, or else a MiB and an LL stripe for each peer.
                let limit = limit + (ranks as usize * 9 / 8).max(26);
                let sizes = Sizes::choose(ranks, ranks, 132, wanted);
                let links = LinkSet::initial(&[], &sizes, ranks);
                let bytes: usize =
                    (1..ranks).map(|peer| Inbox::new(&links, &sizes, 0, peer).bytes).sum();
                assert!(bytes <= limit * MIB, "{ranks} ranks, {wanted:?}: {bytes} bytes");
            }
        }
    }

    #[test]
    fn many_hosts_keep_their_channels_and_a_thread_for_every_transfer() {
        for ranks in [16, 256, 257, 4096] {
            let sizes = Sizes::choose(ranks, 8, 132, None);
            assert_eq!(sizes.channels, MAX_BUILTIN_CHANNELS);
            let Striping { ll, local, remote, .. } = sizes.striping;
            let links = 7 * (ll.count + local.count) + (ranks - 8) * remote.count;
            assert!(2 * links <= (132 - sizes.blocks) * MAX_THREADS);
        }
    }

    #[test]
    fn nothing_in_an_inbox_overlaps_and_all_that_is_polled_is_zeroed() {
        let sizes = Sizes::choose(4, 4, 132, Some(10_000));
        let mut links = LinkSet::initial(&[], &sizes, 4);
        links.particular.extend([
            (1, 0, Lane::Channel(40, Protocol::LL)),
            (1, 0, Lane::Channel(41, Protocol::Simple)),
            (0, 1, Lane::Channel(40, Protocol::LL128)),
            (1, 2, Lane::Channel(42, Protocol::LL)),
        ]);
        let (inbox, theirs) = (Inbox::new(&links, &sizes, 0, 1), Inbox::new(&links, &sizes, 1, 0));
        assert_eq!(inbox.incoming.len(), links.common.len() + 2);
        assert_eq!(inbox.outgoing.len(), theirs.incoming.len());

        // As (start, bytes, whether it is polled).
        let mut parts =
            vec![(0, 8, true), (inbox.recv_mem as usize, recv_mem_bytes(sizes.shot_blocks), true)];
        parts.extend(inbox.outgoing.iter().map(|&count| (count as usize, 8, true)));
        for &(lane, count, slots) in &inbox.incoming {
            parts.push((count as usize, 8, true));
            parts.push((
                slots as usize,
                sizes.of_link(1, 0, lane).ring_bytes(lane),
                lane.protocol() != Protocol::Simple,
            ));
        }
        parts.sort_unstable();
        let mut end = 0;
        for (start, bytes, polled) in parts {
            assert!(start >= end && start % LINE_BYTES == 0);
            end = start + bytes;
            assert!(end <= if polled { inbox.zeroed_bytes } else { inbox.bytes });
        }
    }

    #[test]
    fn slots_hold_the_flags_as_well() {
        let sizes = Sizes::choose(2, 2, 132, Some(8 * KIB));
        assert_eq!(Protocol::ALL.map(|protocol| sizes.message_bytes(protocol)), [4096; 3]);
        assert_eq!(
            Protocol::ALL.map(|it| sizes.slot_bytes(Lane::Channel(0, it))),
            [4096, 8192, 5120]
        );
    }
}
