//! Which built-in, protocol and number of instances suit a size.
//!
//! The cost model decides, except on one host whose ranks all share memory. There, thresholds do.
//! They follow from hop counts and published figures for similar algorithms, and have not been tuned on
//! GPUs, or on hosts with a core for each of many ranks.

use super::{Call, Origin, Part, Selector, Target};
use crate::builtin::{Algorithm, Builtin, MAX_ARITY};
use crate::cost::Medium;
use crate::{Collective, Protocol};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A one-shot all-reduce saves a hop but sends everything to everyone; this bounds what it sends.
const HOST_ONE_SHOT_TRAFFIC: usize = 16 * KIB;
const GPU_ONE_SHOT_TRAFFIC: usize = 128 * KIB;
/// Below this a tree is as flat as it can be, since hops cost more than bytes.
const FLAT_TREE_BYTES: usize = 64 * KIB;
/// A ring or chain takes a hop per rank, which pays once each rank's share is this large.
const RING_SHARE_BYTES: usize = MIB;
const LL_BYTES: usize = 256 * KIB;
const LL128_BYTES: usize = 4 * MIB;

/// The trees that the cost model weighs.
const ARITIES: [u32; 4] = [MAX_ARITY, 4, 2, 1];

impl Selector {
    pub(super) fn builtin(&self, call: &Call) -> Part {
        let by_size = |algorithm| self.spread(call, algorithm, self.protocol(call));
        let picked = self.algorithm.and_then(by_size).or_else(|| match self.follows_thresholds() {
            true => by_size(self.algorithm_for_size(call)),
            false => {
                self.cheapest(call, |algorithm, protocol| self.spread(call, algorithm, protocol))
            }
        });
        picked.unwrap_or_else(|| self.undivided_builtin(call))
    }

    /// A built-in with one chunk per segment, which serves any count whole.
    pub(super) fn undivided_builtin(&self, call: &Call) -> Part {
        let whole = |algorithm, protocol| {
            let part = self.part(call, self.instantiate(call, algorithm, 1)?, protocol)?;
            (part.shape().chunks_per_segment == 1).then_some(part)
        };
        (!self.follows_thresholds())
            .then(|| self.cheapest(call, whole))
            .flatten()
            .or_else(|| whole(self.fewest_hops(call.collective), self.protocol(call)))
            .expect("every executor runs one block with one-chunk messages")
    }

    fn follows_thresholds(&self) -> bool {
        self.cluster.is_flat() && self.fabric.local != Medium::Loopback
    }

    /// Of what `make` gives for each algorithm and protocol, the part that takes least time.
    fn cheapest(
        &self,
        call: &Call,
        make: impl Fn(Algorithm, Protocol) -> Option<Part>,
    ) -> Option<Part> {
        let protocols = match self.target {
            Target::Host { .. } => &[Protocol::Simple][..],
            Target::Cuda { .. } => &self.protocols,
        };
        let all =
            Algorithm::PLAIN.into_iter().chain(ARITIES.map(|arity| Algorithm::Tree { arity }));
        let parts = all.filter(|&algorithm| self.suits(algorithm, call.collective));
        let parts = parts.flat_map(|algorithm| protocols.iter().map(move |&p| (algorithm, p)));
        let far =
            if self.cluster.host_count() > 1 { self.fabric.network } else { self.fabric.local };
        let second_launch = self.fabric.transfer_time(far, 2, 0);
        let timed = parts.filter_map(|(algorithm, protocol)| {
            let part = make(algorithm, protocol)?;
            // What the chunks leave over takes a second launch.
            let launches = if part.bytes() < call.segment_bytes() { 1.0 } else { 0.0 };
            Some((self.part_time(&part) + launches * second_launch, part))
        });
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, part)| part)
    }

    /// Whether an algorithm is made for this kind of cluster.
    fn suits(&self, algorithm: Algorithm, collective: Collective) -> bool {
        match algorithm {
            Algorithm::Hierarchical | Algorithm::TwoStep => self.cluster.host_count() > 1,
            // They send between all pairs, joined or not. A gather or scatter has no other way.
            Algorithm::OneShot | Algorithm::TwoShot => {
                !self.cluster.is_sparse()
                    || matches!(collective, Collective::Gather | Collective::Scatter)
            }
            _ => true,
        }
    }

    fn instantiate(&self, call: &Call, algorithm: Algorithm, instances: u32) -> Option<Builtin> {
        let Call { collective, root, .. } = *call;
        let cluster = algorithm.serves(collective, self.ranks()).then(|| self.cluster.clone())?;
        Some(Builtin { algorithm, collective, cluster, root, instances })
    }

    /// An algorithm in as many instances as the call is worth.
    fn spread(&self, call: &Call, algorithm: Algorithm, protocol: Protocol) -> Option<Part> {
        let single = self.instantiate(call, algorithm, 1)?;
        let instances = self.instances(call, &single, protocol);
        self.part(call, Builtin { instances, ..single }, protocol)
    }

    fn part(&self, call: &Call, builtin: Builtin, protocol: Protocol) -> Option<Part> {
        let chunks = builtin.shape().chunks_per_segment;
        let geometry = self.fit(call, chunks, &builtin.footprint(), protocol).ok()?;
        Some(Part { origin: Origin::Builtin(builtin), protocol, offset: 0, geometry })
    }

    fn fewest_hops(&self, collective: Collective) -> Algorithm {
        let flat_tree = Algorithm::Tree { arity: MAX_ARITY };
        [Algorithm::OneShot, Algorithm::Pairwise, flat_tree, Algorithm::Ring]
            .into_iter()
            .find(|algorithm| algorithm.serves(collective, self.ranks()))
            .expect("every standard collective has a built-in")
    }

    fn algorithm_for_size(&self, call: &Call) -> Algorithm {
        let (bytes, ranks) = (call.bytes(self.ranks()) as usize, self.ranks() as usize);
        let on_gpu = matches!(self.target, Target::Cuda { .. });
        let one_shot_traffic = if on_gpu { GPU_ONE_SHOT_TRAFFIC } else { HOST_ONE_SHOT_TRAFFIC };
        let all_pairs = Algorithm::TwoShot.serves(Collective::AllReduce, self.ranks());
        let fills_a_ring = bytes / ranks >= RING_SHARE_BYTES;
        match call.collective {
            // Between two ranks, every algorithm sends the same bytes.
            _ if ranks <= 2 => self.fewest_hops(call.collective),
            Collective::AllReduce if all_pairs && bytes <= one_shot_traffic / (ranks - 1) => {
                Algorithm::OneShot
            }
            Collective::AllReduce if all_pairs && !(on_gpu && fills_a_ring) => Algorithm::TwoShot,
            Collective::AllReduce | Collective::Broadcast | Collective::Reduce
                if bytes > FLAT_TREE_BYTES =>
            {
                match call.collective {
                    _ if fills_a_ring => Algorithm::Ring,
                    Collective::AllReduce => Algorithm::DoubleTree,
                    _ => Algorithm::Tree { arity: 2 },
                }
            }
            Collective::AllGather | Collective::ReduceScatter if on_gpu && fills_a_ring => {
                Algorithm::Ring
            }
            collective => self.fewest_hops(collective),
        }
    }

    fn protocol(&self, call: &Call) -> Protocol {
        use Protocol::{LL, LL128, Simple};
        let preference = match (self.target, call.bytes(self.ranks()) as usize) {
            (Target::Host { .. }, _) => return Simple,
            (_, ..=LL_BYTES) => [LL, LL128, Simple],
            (_, ..=LL128_BYTES) => [LL128, Simple, LL],
            _ => [Simple, LL128, LL],
        };
        preference.into_iter().find(|protocol| self.protocols.contains(protocol)).unwrap_or(Simple)
    }

    /// As many as have a worthwhile chunk each. A power of two, so that few schedules are built.
    fn instances(&self, call: &Call, single: &Builtin, protocol: Protocol) -> u32 {
        let Target::Cuda { channels, .. } = self.target else { return 1 };
        let chunk_bytes = call.segment_bytes() / single.shape().chunks_per_segment as usize;
        let worthwhile_bytes = match protocol {
            Protocol::LL => 4 * KIB,
            Protocol::LL128 => 16 * KIB,
            Protocol::Simple => 64 * KIB,
        };
        let blocks = self.target.capacity(protocol).blocks;
        let most = (channels / single.channels()).min(blocks / single.footprint().blocks);
        1 << (chunk_bytes / worthwhile_bytes).min(most as usize).max(1).ilog2()
    }
}
