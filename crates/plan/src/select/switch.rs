//! Which calls go through the NVLink switch.

use super::{Origin, Part, Selector, Target};
use crate::builtin::{Algorithm, Builtin};
use crate::{Collective, DataType, Geometry, Protocol, ReduceOp, Signature};

/// A rank's link carries `1 + 1/n` times an all-reduce through the switch, and `2 - 2/n` times without
/// it. But on H100s the switch takes about 310 GB/s where stores reach 370, so four ranks gain nothing.
const LEAST_RANKS: u32 = 5;

impl super::Restrictions {
    /// Whether any call among so many `ranks` might go through the switch, unless a table names it.
    pub fn may_use_switch(&self, ranks: u32, algorithm: Option<Algorithm>) -> bool {
        let wants = |collective| {
            algorithm == Some(Algorithm::Nvls)
                || self.demands_switch(collective)
                || collective == Collective::AllReduce && ranks >= LEAST_RANKS
        };
        let serves = |&collective: &_| {
            Algorithm::Nvls.serves(collective, ranks) && self.allows_switch(collective)
        };
        Collective::ALL.into_iter().filter(serves).any(wants)
    }

    /// The switch picks the order of a sum. Its kernel uses fences and flags, as Simple does.
    fn allows_switch(&self, collective: Collective) -> bool {
        self.allows(collective, Algorithm::Nvls, false)
            && !self.reproducible
            && !self.is_batch_invariant(collective)
            && self.protocols(collective).any(|it| it == Protocol::Simple)
    }
}

impl Selector {
    /// Whether the switch can serve a call. It has vectors only for the sums of these types.
    pub(super) fn can_switch(&self, call: &Signature) -> bool {
        let is_plain_sum = call.op == ReduceOp::Sum
            && matches!(call.data_type, DataType::F32 | DataType::F16 | DataType::Bf16);
        matches!(self.target, Target::Cuda { multicast: true, .. })
            && (is_plain_sum || !call.collective.reduces())
            && self.restrictions.allows_switch(call.collective)
    }

    /// Gives the part for a call that is faster through the switch, or that settings send there. In an
    /// all-gather or a reduce-scatter, a link would carry the rank's own segment besides, for no gain.
    pub(super) fn switched(&self, call: &Signature) -> Option<Part> {
        let gains = call.collective == Collective::AllReduce
            && self.ranks() >= LEAST_RANKS
            && self.protocol(call) != Protocol::LL;
        let is_wanted = match self.algorithm {
            Some(forced) if forced.serves(call.collective, self.ranks()) => {
                forced == Algorithm::Nvls
            }
            _ => gains || self.restrictions.demands_switch(call.collective),
        };
        Some(Part::on_switch(call, is_wanted.then(|| self.instantiate(call, Algorithm::Nvls))??))
    }
}

impl Part {
    /// The kernel takes each segment whole, whatever the count.
    pub(super) fn on_switch(call: &Signature, builtin: Builtin) -> Self {
        let segment_stride = call.segment_bytes();
        let chunk_bytes = segment_stride.div_ceil(builtin.shape().chunks_per_segment as usize);
        let geometry = Geometry { segment_stride, chunk_bytes, slice_bytes: chunk_bytes };
        Self::new(Origin::Builtin(builtin), Protocol::Simple, geometry)
    }
}
