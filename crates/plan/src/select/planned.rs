//! Selection among the plans that were made at init for the links that are there.

use std::sync::Arc;

use super::{Choice, PassedOver, Selector};
use crate::catalog::Entry;
use crate::{DataType, Geometry, Protocol, Signature};

/// A pipeline takes about one pass for each hop to fill, so a call gets this many times as many passes.
const PASSES_PER_HOP: usize = 32;
/// A shorter message would cost more in overhead than it saves in filling.
const SHORTEST_SLICE_BYTES: usize = 32 << 10;
/// A tail and the start of a launch cost more than a plan could save on a smaller call.
const LEAST_BYTES: u64 = 64 << 10;
/// A plan that loses at this size is of no use.
const MOST_BYTES: u64 = 4 << 30;

/// A plan that moves more bytes in a second than the built-in does, in more hops.
#[derive(Clone, Debug)]
pub struct Planned {
    pub entry: Entry,
    /// The hops of its longest chain.
    pub depth: u32,
}

impl Planned {
    /// The longest slice that keeps the pipeline full for most of a call.
    fn slice_bytes(&self, chunk_bytes: usize) -> usize {
        let share = chunk_bytes / (PASSES_PER_HOP * self.depth.max(1) as usize);
        share.next_power_of_two().max(SHORTEST_SLICE_BYTES)
    }
}

impl Selector {
    /// How `planned` would serve the call, if no plan file or rule does.
    pub fn consider_planned(
        &self,
        planned: &Planned,
        call: &Signature,
    ) -> Result<Choice, PassedOver> {
        let (entry, collective) = (&planned.entry, call.collective);
        let mut choice = self.consider_named(entry, call)?;
        let is_allowed = self.restrictions.allows_planned(collective);
        self.check_settings(collective, is_allowed, entry.protocol)?;
        self.check_ranks_agree(&entry.verified, call)?;
        self.check_limit(&entry.verified.footprint)?;
        let Geometry { chunk_bytes, slice_bytes, .. } = &mut choice[0].geometry;
        *slice_bytes = planned.slice_bytes(*chunk_bytes).min(*slice_bytes);
        Ok(choice)
    }

    pub(super) fn planned_choice(&self, call: &Signature) -> Option<Choice> {
        self.planned.iter().find_map(|planned| self.consider_planned(planned, call).ok())
    }

    /// Whether `entry` was made at init.
    pub fn is_planned(&self, entry: &Entry) -> bool {
        self.planned.iter().any(|planned| Arc::ptr_eq(&planned.entry.verified, &entry.verified))
    }

    /// The size from which a plan beats the built-in, if there is one. Both rates are algorithm
    /// bandwidths, in bytes for each microsecond.
    pub fn break_even(&self, planned: &Planned, rate: f64, builtin_rate: f64) -> Option<u64> {
        let (fabric, shape) = (&self.fabric, planned.entry.verified.plan.shape);
        let medium = if self.cluster.host_count() > 1 { fabric.network } else { fabric.local };
        let (hops, chunks) =
            (f64::from(planned.depth), shape.widest_segments() * shape.chunks_per_segment);
        let longest = self.target.capacity(Protocol::Simple).message_bytes;
        let time = |bytes: u64| {
            let chunk_bytes = bytes as usize / chunks as usize;
            let passes = chunk_bytes.div_ceil(planned.slice_bytes(chunk_bytes).min(longest)).max(1);
            let filling = (hops - 1.0) / passes as f64;
            hops * fabric.transfer_time(medium, 1, 0) + bytes as f64 / rate * (1.0 + filling)
        };
        // The cost model knows the built-in's hops, but not which of its links are slow.
        let builtin_time = |bytes: u64| {
            let count = bytes as usize / shape.widest_segments() as usize;
            let call = Signature {
                root: shape.root,
                ..Signature::new(shape.collective, count, DataType::U8)
            };
            self.time(&self.builtin(&call)).max(bytes as f64 / builtin_rate)
        };
        let sizes = std::iter::successors(Some(LEAST_BYTES), |bytes| bytes.checked_mul(2));
        let sizes: Vec<_> = sizes.take_while(|&bytes| bytes <= MOST_BYTES).collect();
        let wins = |&bytes: &u64| rate > builtin_rate && time(bytes) < builtin_time(bytes);
        sizes.into_iter().rev().take_while(wins).last()
    }
}
