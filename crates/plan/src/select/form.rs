//! Gives each part of a call the fastest kernel that its steps' dataflow allows.

use super::{Origin, Part, Rounding, Selector, Target};
use crate::builtin::Algorithm;
use crate::catalog::Entry;
use crate::{Collective, Dataflow, Form, Order, Orders, Protocol, Route, Signature};

/// A launch may carry the order of every piece, so their number is bounded.
const MAX_ZERO_COPY_PIECES: usize = 512;
/// A call of at most this size is a shot, unless a setting or a file asks for steps under some protocol.
const MAX_UNSTAGED_BYTES: u64 = 256 << 10;

impl Selector {
    /// A call that suits LL is small enough for a shot. Any other may go zero-copy, but for its tail.
    pub(super) fn form(&self, part: &Part, call: &Signature) -> Form {
        let Some(dataflow) = self.dataflow(&part.origin) else { return Form::Steps };
        // Selection has fitted a built-in's protocol to the call, but a file names one for all sizes.
        let (protocol, least_blocks) = match &part.origin {
            Origin::Plan(entry) => {
                let sends_too_much = dataflow.route == Route::OneHop
                    && call.collective == Collective::AllReduce
                    && !self.suits_one_shot(call);
                let protocol = match self.protocol(call) {
                    // LL would double that traffic, so only the file may ask for it.
                    Protocol::LL if sends_too_much => entry.protocol,
                    protocol => protocol,
                };
                (protocol, self.restrictions.blocks.least.unwrap_or(1))
            }
            Origin::Builtin(builtin) => (part.protocol, builtin.footprint().blocks),
        };
        match dataflow.route {
            Route::Switch => Form::Switch,
            Route::OneHop | Route::TwoHops if protocol == Protocol::LL => {
                let orders = dataflow.shot_orders.unwrap_or_else(|| self.rank_order());
                Form::Shot { two_hops: dataflow.route == Route::TwoHops, orders, least_blocks }
            }
            _ if protocol == Protocol::LL || part.offset > 0 || !self.is_nvlink_mesh() => {
                Form::Steps
            }
            // The kernel must give the bits of the steps, since registration decides which runs.
            _ => (dataflow.orders)
                .filter(|orders| orders.iter().all(|it| it.len() <= MAX_ZERO_COPY_PIECES))
                .or_else(|| (self.rounding(call) == Rounding::Never).then(|| self.rank_order()))
                .map_or(Form::Steps, |orders| {
                    // All ranks cut a staged call into the same slices, and none spans two pieces.
                    let is_cut_alike = orders.iter().all(|it| it.len() == orders[0].len());
                    let stages = dataflow.route != Route::Ring && is_cut_alike && self.stages(call);
                    Form::ZeroCopy { orders, stages }
                }),
        }
    }

    /// Whether steps between all pairs would be staged. That uses fences and flags, as Simple does.
    pub(super) fn stages(&self, call: &Signature) -> bool {
        matches!(self.target, Target::Cuda { fast_kernels: true, .. })
            && self.is_nvlink_mesh()
            && call.bytes(self.ranks()) > MAX_UNSTAGED_BYTES
            && self.restrictions.protocols(call.collective).any(|it| it == Protocol::Simple)
    }

    /// If only its order of addition keeps an all-pairs plan from going zero-copy, gives it steps that
    /// send the same and add in rank order. They use links that every rank has.
    pub(super) fn reordered(&self, entry: &Entry, part: &Part, call: &Signature) -> Option<Entry> {
        let algorithm = match self.dataflow(&part.origin)?.route {
            _ if part.form != Form::Steps || !self.is_nvlink_mesh() => return None,
            Route::OneHop => Algorithm::OneShot,
            Route::TwoHops => Algorithm::TwoShot,
            Route::Ring | Route::Switch => return None,
        };
        let part = self.choose_builtin(call, Some(algorithm)).remove(0);
        let Origin::Builtin(builtin) = part.origin else { return None };
        Some(Entry { verified: builtin.verified()?, protocol: part.protocol, ..entry.clone() })
    }

    /// It is `None` where no fast kernel could run a call, whatever its steps.
    fn dataflow(&self, origin: &Origin) -> Option<Dataflow> {
        if !matches!(self.target, Target::Cuda { fast_kernels: true, .. }) {
            return None;
        }
        match origin {
            Origin::Plan(entry) => entry.verified.dataflow.clone(),
            Origin::Builtin(builtin) => builtin.verified()?.dataflow.clone(),
        }
    }

    fn rank_order(&self) -> Orders {
        (0..self.ranks()).map(|_| vec![Order::BY_RANK]).collect()
    }
}
