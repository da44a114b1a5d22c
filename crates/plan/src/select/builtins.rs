//! Which built-in, protocol and number of instances suit a size.
//!
//! The cost model decides, except on one host whose ranks all share memory. There, thresholds do.
//! Those for GPUs weigh crossings and fences against link bytes, by the cost model's fit to published
//! timings. None has been tuned on GPUs, or on hosts with a core for each of many ranks.

use super::{GPU_ALIGNMENT, Origin, Part, PassedOver, Selector, Target};
use crate::Signature;
use crate::builtin::{Algorithm, Builtin, Chosen, MAX_ARITY};
use crate::cost::{CROSSING_BYTES, FENCE_BYTES, Medium};
use crate::{Collective, MAX_CHANNELS, Protocol};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A one-shot all-reduce saves a hop but sends everything to everyone; this bounds what it sends.
const HOST_ONE_SHOT_TRAFFIC: usize = 16 * KIB;
/// This is 128 KiB, which with LL's flags takes as long as the crossing that it saves.
const GPU_ONE_SHOT_TRAFFIC: usize = (CROSSING_BYTES / 2).next_power_of_two();
/// Below this a tree is as flat as it can be, since hops cost more than bytes.
const FLAT_TREE_BYTES: usize = 64 * KIB;
/// A ring or chain takes a hop per rank, which pays once each rank's share is this large. It is
/// 1 MiB, which takes as long as the hop's fence.
const RING_SHARE_BYTES: usize = FENCE_BYTES.next_power_of_two();
/// From here, two more hops cost a few hundredths of a call, and spare the links between sockets.
const BY_SOCKET_BYTES: usize = 256 * KIB;
const LL_BYTES: usize = 256 * KIB;
/// Over NVLink, LL's shots go further: as far as one round takes between all pairs of 8 ranks.
const SHOT_SHARE_BYTES: usize = 128 * KIB;
/// By the fit, LL's flags take as long as the fences of a staged call at about 1.1 MiB. It leaves out
/// the work of polling them, so shots stop sooner.
const MAX_SHOT_BYTES: usize = 768 * KIB;
/// NCCL's tuning for 4 H100s still takes LL128 at this size, and Simple at 16 MiB.
const LL128_BYTES: usize = 4 * MIB;

/// A block with less than this to do is not worth having, even if a setting asks for more blocks.
const LEAST_CHUNK_BYTES: usize = 256;
/// Past so many connections from one rank to other hosts, more instances are not worth their buffers.
const MAX_CONNECTIONS: u32 = 128;
/// More blocks would add nothing to a PCIe link, and take multiprocessors from the program. NCCL finds
/// one or two rings there, and gives each two channels.
const MAX_PCIE_BLOCKS: u32 = 4;
/// Once a host's NICs carry more bytes in a microsecond than this, a rank has about as much to move as on
/// one host. Built-ins then take the channels that only Simple has, as far as this many blocks go.
const FAST_NETWORK_RATE: f64 = 150_000.0;
const MAX_NETWORK_BLOCKS: u32 = 48;
/// Past this, a tree's messages would have to wait for room in their links, and a chain has longer ones.
const NVLINK_CHAIN_BYTES: usize = 512 * KIB;

/// The least chunk that is worth an instance of its own.
pub(super) fn worthwhile_bytes(protocol: Protocol) -> usize {
    match protocol {
        Protocol::LL => 4 * KIB,
        Protocol::LL128 => 16 * KIB,
        Protocol::Simple => 64 * KIB,
    }
}

impl Selector {
    pub(super) fn builtin(&self, call: &Signature) -> Part {
        let replicate = |algorithm, protocol| self.replicate(call, algorithm, protocol);
        let usual = || match self.follows_thresholds() {
            true => {
                let algorithm = self.algorithm_for_size(call);
                match self.check_order(algorithm, call) {
                    Ok(()) => replicate(algorithm, self.protocol(call)),
                    Err(_) => self.cheapest(call, replicate),
                }
            }
            false => self.cheapest(call, replicate),
        };
        (self.switched(call))
            .or_else(|| replicate(self.algorithm?, self.protocol(call)))
            .or_else(|| self.within_restrictions(call, usual(), replicate))
            .unwrap_or_else(|| self.undivided_builtin(call))
    }

    /// A built-in with one chunk per segment, which serves any count whole.
    pub(super) fn undivided_builtin(&self, call: &Signature) -> Part {
        let whole = |algorithm: Algorithm, protocol| {
            // The switch's kernel serves only whole segments, and this may be a tail.
            (algorithm.descriptor().chosen != Chosen::OnSwitch).then_some(())?;
            let part = self.part(call, self.instantiate(call, algorithm)?, protocol).ok()?;
            (part.geometry.chunk_bytes == call.segment_bytes()).then_some(part)
        };
        let usual = (!self.follows_thresholds())
            .then(|| self.cheapest(call, whole))
            .flatten()
            .or_else(|| whole(self.fewest_hops(call.collective), self.protocol(call)))
            .or_else(|| self.cheapest(call, whole));
        (self.algorithm.and_then(|forced| whole(forced, self.protocol(call))))
            .or_else(|| self.within_restrictions(call, usual, whole))
            .expect("every executor runs one block with one-chunk messages")
    }

    /// Gives `usual`, unless settings bar it and `make` gives something that they allow.
    fn within_restrictions(
        &self,
        call: &Signature,
        usual: Option<Part>,
        make: impl Fn(Algorithm, Protocol) -> Option<Part>,
    ) -> Option<Part> {
        let allows = |algorithm| self.restrictions.allows(call.collective, algorithm, false);
        let is_allowed =
            |part: &Part| matches!(&part.origin, Origin::Builtin(it) if allows(it.algorithm));
        if !self.restrictions.narrows(call.collective) || usual.as_ref().is_some_and(is_allowed) {
            return usual;
        }
        self.cheapest(call, |algorithm, protocol| make(algorithm, protocol).filter(is_allowed))
            .or(usual)
    }

    pub(super) fn follows_thresholds(&self) -> bool {
        self.cluster.is_flat() && self.fabric.local != Medium::Loopback
    }

    /// Whether NVLink or a shared GPU joins every pair of ranks, as zero-copy needs.
    pub(super) fn is_nvlink_mesh(&self) -> bool {
        self.cluster.is_flat() && self.fabric.local == Medium::NvLink
    }

    /// Finds the part that takes least time, among what `make` gives for each algorithm and protocol.
    fn cheapest(
        &self,
        call: &Signature,
        make: impl Fn(Algorithm, Protocol) -> Option<Part>,
    ) -> Option<Part> {
        let protocols = self.protocols(call.collective);
        let parts =
            self.algorithms(call).filter(|&algorithm| self.suits(algorithm, call.collective));
        let parts = parts.flat_map(|algorithm| protocols.iter().map(move |&p| (algorithm, p)));
        let far =
            if self.cluster.host_count() > 1 { self.fabric.network } else { self.fabric.local };
        let second_launch = self.fabric.transfer_time(far, 2, 0);
        let timed = parts.filter_map(|(algorithm, protocol)| {
            let part = make(algorithm, protocol)?;
            // What the chunks leave over takes a second launch.
            let launches = if part.bytes() < call.segment_bytes() { 1.0 } else { 0.0 };
            Some((self.link_time(&part) + launches * second_launch, part))
        });
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, part)| part)
    }

    /// The algorithms that are worth a look for this call.
    pub(super) fn algorithms(&self, call: &Signature) -> impl Iterator<Item = Algorithm> + use<> {
        let needs_order = self.needs_order(call);
        Algorithm::candidates()
            .chain([Algorithm::Nvls])
            .filter(move |it| needs_order || it.descriptor().chosen != Chosen::ForItsOrder)
    }

    /// Whether an algorithm is made for this kind of cluster.
    fn suits(&self, algorithm: Algorithm, collective: Collective) -> bool {
        match algorithm.descriptor().chosen {
            Chosen::Anywhere => true,
            Chosen::ForItsOrder => algorithm != Algorithm::Chain || self.cluster.host_count() > 1,
            Chosen::AcrossHosts => self.cluster.host_count() > 1,
            // A gather or scatter has no other way.
            Chosen::OnFullMesh => {
                !self.cluster.is_sparse()
                    || matches!(collective, Collective::Gather | Collective::Scatter)
            }
            Chosen::Never | Chosen::OnSwitch => false,
        }
    }

    /// Makes one instance, if the algorithm serves the call.
    pub(super) fn instantiate(&self, call: &Signature, algorithm: Algorithm) -> Option<Builtin> {
        let Signature { collective, root, .. } = *call;
        self.check_order(algorithm, call).ok()?;
        if algorithm.descriptor().chosen == Chosen::OnSwitch && !self.can_switch(call) {
            return None;
        }
        algorithm.serves(collective, self.ranks()).then_some(())?;
        // What spares the network among hosts spares the links among the sockets of one.
        let has_levels = matches!(
            algorithm,
            Algorithm::Hierarchical | Algorithm::Tree { .. } | Algorithm::DoubleTree
        );
        let cluster =
            self.cluster.by_socket().filter(|_| has_levels).unwrap_or(&self.cluster).clone();
        let algorithm = self.with_width(algorithm, call);
        Some(Builtin { algorithm, collective, cluster, root, instances: 1 })
    }

    /// Runs an algorithm in as many instances as the call is worth.
    fn replicate(
        &self,
        call: &Signature,
        algorithm: Algorithm,
        protocol: Protocol,
    ) -> Option<Part> {
        let single = self.instantiate(call, algorithm)?;
        let instances = self.instances(call, &single, protocol);
        let builtin = self.with_blocks_by_peer(Builtin { instances, ..single }, protocol);
        self.part(call, builtin, protocol).ok()
    }

    /// Gives each peer of a GPU's all-to-all blocks of its own, as far as they go. Otherwise every block
    /// would wait for the latest peer, and pay for all peers' fences in turn.
    fn with_blocks_by_peer(&self, builtin: Builtin, protocol: Protocol) -> Builtin {
        let (ranks, limits) = (self.ranks(), self.restrictions.blocks);
        let Target::Cuda { simple_channels, fast_kernels, .. } = self.target else {
            return builtin;
        };
        let is_shot = fast_kernels && protocol == Protocol::LL;
        let mut most = simple_channels.min(self.target.capacity(protocol).blocks);
        most = most.min(limits.most.unwrap_or(u32::MAX));
        if self.fabric.local == Medium::Pcie {
            most = most.min(MAX_PCIE_BLOCKS.max(builtin.instances));
        }
        let blocks = match most / ranks {
            0 => most,
            each => ranks * builtin.instances.div_ceil(builtin.instances.div_ceil(each)),
        };
        let suits = ranks > 2 && !is_shot && blocks >= limits.least.unwrap_or(0).min(most).max(2);
        match builtin.algorithm {
            Algorithm::Pairwise if suits => {
                Builtin { algorithm: Algorithm::PairwiseIn { blocks }, ..builtin }
            }
            _ => builtin,
        }
    }

    pub(super) fn part(
        &self,
        call: &Signature,
        builtin: Builtin,
        protocol: Protocol,
    ) -> Result<Part, PassedOver> {
        if builtin.algorithm.descriptor().chosen == Chosen::OnSwitch {
            return Ok(Part::on_switch(call, builtin));
        }
        let (chunks, footprint) = (builtin.shape().chunks_per_segment, builtin.footprint());
        self.check_limit(&footprint)?;
        let mut geometry = self.fit(call, chunks, &footprint, protocol)?;
        // A GPU spreads the partial results of a pack over whole packs, which a ragged copy would cut.
        if self.target.is_gpu() && matches!(builtin.algorithm, Algorithm::WideChain { .. }) {
            geometry.chunk_bytes -= geometry.chunk_bytes % GPU_ALIGNMENT;
            if geometry.chunk_bytes == 0 {
                return Err(PassedOver::TooFewElements { chunks });
            }
        }
        Ok(Part::new(Origin::Builtin(builtin), protocol, geometry))
    }

    fn fewest_hops(&self, collective: Collective) -> Algorithm {
        let flat_tree = Algorithm::Tree { arity: MAX_ARITY };
        [Algorithm::OneShot, Algorithm::Pairwise, flat_tree, Algorithm::Ring]
            .into_iter()
            .find(|algorithm| algorithm.serves(collective, self.ranks()))
            .expect("every standard collective has a built-in")
    }

    /// Whether an all-reduce is small enough for every rank to send all of it to every other.
    pub(super) fn suits_one_shot(&self, call: &Signature) -> bool {
        let traffic =
            if self.target.is_gpu() { GPU_ONE_SHOT_TRAFFIC } else { HOST_ONE_SHOT_TRAFFIC };
        self.ranks() <= 2 || call.segment_bytes() <= traffic / (self.ranks() as usize - 1)
    }

    fn algorithm_for_size(&self, call: &Signature) -> Algorithm {
        let (bytes, ranks) = (call.bytes(self.ranks()) as usize, self.ranks() as usize);
        let on_gpu = self.target.is_gpu();
        let all_pairs = Algorithm::TwoShot.serves(Collective::AllReduce, self.ranks());
        // Over PCIe, the traffic of all pairs would share a few upstream links, which a ring crosses once.
        let prefers_ring = match self.fabric.local {
            Medium::Pcie => bytes > LL_BYTES,
            // Staging sends as few bytes as a ring, and waits less often.
            _ if !call.collective.is_rooted() && self.stages(call) => false,
            Medium::NvLink if call.collective.is_rooted() => bytes > NVLINK_CHAIN_BYTES,
            _ => bytes / ranks >= RING_SHARE_BYTES,
        };
        let by_socket = self.cluster.by_socket().is_some_and(|it| it.smallest_host() > 1)
            && Algorithm::Hierarchical.serves(call.collective, self.ranks());
        match call.collective {
            _ if by_socket && bytes >= BY_SOCKET_BYTES => Algorithm::Hierarchical,
            // Between two ranks, every algorithm sends the same bytes.
            _ if ranks <= 2 => self.fewest_hops(call.collective),
            Collective::AllReduce if all_pairs && self.suits_one_shot(call) => Algorithm::OneShot,
            Collective::AllReduce if all_pairs && !(on_gpu && prefers_ring) => Algorithm::TwoShot,
            Collective::AllReduce | Collective::Broadcast | Collective::Reduce
                if bytes > FLAT_TREE_BYTES =>
            {
                match call.collective {
                    _ if prefers_ring => Algorithm::Ring,
                    Collective::AllReduce => Algorithm::DoubleTree,
                    _ => Algorithm::Tree { arity: 2 },
                }
            }
            Collective::AllGather | Collective::ReduceScatter if on_gpu && prefers_ring => {
                Algorithm::Ring
            }
            collective => self.fewest_hops(collective),
        }
    }

    pub(super) fn protocol(&self, call: &Signature) -> Protocol {
        use Protocol::{LL, LL128, Simple};
        let preference = match (self.target, call.bytes(self.ranks()) as usize) {
            (Target::Host { .. }, _) => return Simple,
            (_, bytes) if bytes <= self.ll_bytes(call.collective) => [LL, LL128, Simple],
            // Only NVLink delivers LL128's lines whole. Over PCIe it would pay Simple's fences too.
            (_, bytes)
                if bytes <= self.ll128_bytes(call.collective)
                    && self.fabric.local != Medium::Pcie =>
            {
                [LL128, Simple, LL]
            }
            _ => [Simple, LL128, LL],
        };
        let allowed = self.protocols(call.collective);
        preference.into_iter().find(|protocol| allowed.contains(protocol)).unwrap_or(Simple)
    }

    /// LL128 saves a fence on each hop, and a short chain has few of those.
    fn ll128_bytes(&self, collective: Collective) -> usize {
        let hops = self.ranks().saturating_sub(1) as usize;
        if collective.is_rooted() { LL128_BYTES.min(hops * MIB) } else { LL128_BYTES }
    }

    fn ll_bytes(&self, collective: Collective) -> usize {
        let has_shots = self.is_nvlink_mesh()
            && Algorithm::TwoShot.serves(Collective::AllReduce, self.ranks())
            && !collective.is_rooted();
        let shares = if has_shots { self.ranks().min(8) as usize } else { 0 };
        (shares * SHOT_SHARE_BYTES).clamp(LL_BYTES, MAX_SHOT_BYTES)
    }

    /// Gives as many instances as have a worthwhile chunk each. The number goes by doubling, so
    /// that few schedules are built.
    fn instances(&self, call: &Signature, single: &Builtin, protocol: Protocol) -> u32 {
        if !self.target.is_gpu() && (self.fabric.nics == 1 || self.cluster.host_count() == 1) {
            return 1;
        }
        let chunk_bytes = call.segment_bytes() / single.shape().chunks_per_segment as usize;
        let most = self.most_instances(call, single, protocol) as usize;
        let mut affordable = MAX_CONNECTIONS / (single.network_peers() * single.channels()).max(1);
        if self.fabric.local == Medium::Pcie {
            affordable = affordable.min(MAX_PCIE_BLOCKS / single.footprint().blocks);
        }
        if let Target::Cuda { channels, .. } = self.target
            && self.cluster.host_count() > 1
        {
            let is_fast = f64::from(self.fabric.nics) * self.fabric.nic_rate > FAST_NETWORK_RATE;
            let widened = if is_fast { MAX_NETWORK_BLOCKS / single.footprint().blocks } else { 0 };
            affordable = affordable.min(widened.max(channels / single.channels()));
        }
        let useful =
            (chunk_bytes / worthwhile_bytes(protocol)).min(affordable as usize).clamp(1, most);
        if !self.target.is_gpu() {
            // A link takes one NIC, so each needs an instance.
            return self.fabric.nics.min(useful as u32);
        }
        // Rings fill a sparse host's links only if all have equal shares.
        let rings = if self.cluster.is_sparse() { self.cluster.host(0).ring_count() } else { 1 };
        let unit = Some(rings as usize).filter(|&rings| rings <= useful).unwrap_or(1);
        let worthwhile = unit << (useful / unit).ilog2();
        let asked_for =
            self.restrictions.blocks.least.unwrap_or(0).div_ceil(single.footprint().blocks);
        (asked_for as usize).min(chunk_bytes / LEAST_CHUNK_BYTES).clamp(worthwhile, most) as u32
    }

    /// Gives as many instances as the executor and the settings have room for and the call has
    /// elements, but at least 1.
    pub(super) fn most_instances(
        &self,
        call: &Signature,
        single: &Builtin,
        protocol: Protocol,
    ) -> u32 {
        let (channels, limit) = match self.target {
            Target::Host { .. } => (MAX_CHANNELS, None),
            Target::Cuda { simple_channels, .. }
                if protocol == Protocol::Simple
                    && (self.cluster.host_count() > 1
                        || single.footprint().ring_channels.is_some()) =>
            {
                (simple_channels, self.restrictions.blocks.most)
            }
            Target::Cuda { channels, .. } => (channels, self.restrictions.blocks.most),
        };
        let blocks = self.target.capacity(protocol).blocks.min(limit.unwrap_or(u32::MAX));
        let mut most = (channels / single.channels()).min(blocks / single.footprint().blocks);
        if let Some(limit) = single.algorithm.descriptor().max_instances {
            most = most.min(limit(single));
        }
        (call.count / single.shape().chunks_per_segment as usize).min(most as usize).max(1) as u32
    }
}
