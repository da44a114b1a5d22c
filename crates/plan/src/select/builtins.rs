//! Which built-in, protocol and number of instances suit a size.
//!
//! The thresholds follow from hop counts and published figures for similar algorithms. They have
//! not been tuned on GPUs, or on hosts with a core for each of many ranks.

use super::{Call, Origin, Part, Selector, Target};
use crate::builtin::{Algorithm, Builtin, MAX_ARITY};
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

impl Selector {
    pub(super) fn builtin(&self, call: &Call) -> Part {
        let wanted = self.algorithm.into_iter().chain([self.algorithm_for_size(call)]);
        let mut usable = wanted.filter(|algorithm| algorithm.serves(call.collective, self.ranks));
        let protocol = self.protocol(call);
        usable
            .find_map(|algorithm| {
                self.part(call, algorithm, protocol, self.instances(call, algorithm, protocol))
            })
            .unwrap_or_else(|| self.undivided_builtin(call))
    }

    /// A built-in with one chunk per segment, which serves any count whole.
    pub(super) fn undivided_builtin(&self, call: &Call) -> Part {
        self.part(call, self.fewest_hops(call.collective), self.protocol(call), 1)
            .expect("every executor runs one block with one-chunk messages")
    }

    fn part(
        &self,
        call: &Call,
        algorithm: Algorithm,
        protocol: Protocol,
        instances: u32,
    ) -> Option<Part> {
        let Call { collective, root, .. } = *call;
        let builtin = Builtin { algorithm, collective, ranks: self.ranks, root, instances };
        let chunks = builtin.shape().chunks_per_segment;
        let geometry = self.fit(call, chunks, &builtin.footprint(), protocol).ok()?;
        Some(Part { origin: Origin::Builtin(builtin), protocol, offset: 0, geometry })
    }

    fn fewest_hops(&self, collective: Collective) -> Algorithm {
        let flat_tree = Algorithm::Tree { arity: MAX_ARITY };
        [Algorithm::OneShot, Algorithm::Pairwise, flat_tree, Algorithm::Ring]
            .into_iter()
            .find(|algorithm| algorithm.serves(collective, self.ranks))
            .expect("every standard collective has a built-in")
    }

    fn algorithm_for_size(&self, call: &Call) -> Algorithm {
        let (bytes, ranks) = (call.bytes(self.ranks) as usize, self.ranks as usize);
        let on_gpu = matches!(self.target, Target::Cuda { .. });
        let one_shot_traffic = if on_gpu { GPU_ONE_SHOT_TRAFFIC } else { HOST_ONE_SHOT_TRAFFIC };
        let all_pairs = Algorithm::TwoShot.serves(Collective::AllReduce, self.ranks);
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
        let preference = match (self.target, call.bytes(self.ranks) as usize) {
            (Target::Host { .. }, _) => return Simple,
            (_, ..=LL_BYTES) => [LL, LL128, Simple],
            (_, ..=LL128_BYTES) => [LL128, Simple, LL],
            _ => [Simple, LL128, LL],
        };
        preference.into_iter().find(|protocol| self.protocols.contains(protocol)).unwrap_or(Simple)
    }

    /// As many as have a worthwhile chunk each. A power of two, so that few schedules are built.
    fn instances(&self, call: &Call, algorithm: Algorithm, protocol: Protocol) -> u32 {
        let Target::Cuda { channels, .. } = self.target else { return 1 };
        let Call { collective, root, .. } = *call;
        let single = Builtin { algorithm, collective, ranks: self.ranks, root, instances: 1 };
        let chunk_bytes = call.segment_bytes() / single.shape().chunks_per_segment as usize;
        let worthwhile_bytes = match protocol {
            Protocol::LL => 4 * KIB,
            Protocol::LL128 => 16 * KIB,
            Protocol::Simple => 64 * KIB,
        };
        let most = channels.min(self.target.capacity(protocol).blocks) / algorithm.width();
        1 << (chunk_bytes / worthwhile_bytes).min(most as usize).max(1).ilog2()
    }
}
