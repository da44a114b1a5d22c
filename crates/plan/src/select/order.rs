//! What the order of a sum rules out: always, under `OXCCL_REPRODUCIBLE`, and for batch invariance.

use super::{Origin, PassedOver, Selector};
use crate::builtin::{Algorithm, Builtin};
use crate::catalog::Verified;
use crate::verify::{Remark, Summation};
use crate::{Collective, PlanChoice, Protocol, ReduceOp, Signature};

/// When a reduction rounds, and so how its bits depend on the algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    /// Any order gives the same bits: integers, minimum and maximum.
    Never,
    EachStep,
    /// Partial results are wider than the elements, so only a chain can send them, and they cannot be
    /// stored in the output. Only where the call must add in rank order.
    Once,
}

/// The order in which a reduction must add.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Demand {
    Any,
    RankOrder,
    /// That of this tree.
    Tree(Algorithm),
}

fn rounds(call: &Signature) -> bool {
    !call.data_type.is_integer() && !matches!(call.op, ReduceOp::Max | ReduceOp::Min)
}

impl Selector {
    pub fn rounding(&self, call: &Signature) -> Rounding {
        let may_widen = self.demand(call) == Demand::RankOrder && call.data_type.bytes() < 4;
        match rounds(call) {
            false => Rounding::Never,
            // Two ranks have only one step.
            true if may_widen && self.ranks() > 2 => Rounding::Once,
            true => Rounding::EachStep,
        }
    }

    /// Gives a chain the width of the call's partial results.
    pub(super) fn with_width(&self, algorithm: Algorithm, call: &Signature) -> Algorithm {
        match algorithm {
            Algorithm::Chain | Algorithm::WideChain { .. } => match self.rounding(call) {
                Rounding::Once => Algorithm::WideChain {
                    width: (size_of::<f32>() / call.data_type.bytes()) as u32,
                },
                Rounding::Never | Rounding::EachStep => Algorithm::Chain,
            },
            _ => algorithm,
        }
    }

    /// It does not depend on the call's count.
    fn demand(&self, call: &Signature) -> Demand {
        // A call that names its plan or its tree has chosen its order.
        let is_invariant = self.restrictions.is_batch_invariant(call.collective)
            && matches!(call.plan, PlanChoice::Automatic | PlanChoice::Builtin);
        if !call.collective.reduces() || !rounds(call) {
            Demand::Any
        } else if self.restrictions.reproducible {
            Demand::RankOrder
        } else if !is_invariant {
            Demand::Any
        } else {
            self.invariant_tree(call.collective).map_or(Demand::RankOrder, Demand::Tree)
        }
    }

    /// Gives none within a small host, where rank order is faster. Elsewhere its links between all pairs
    /// would grow with the job.
    fn invariant_tree(&self, collective: Collective) -> Option<Algorithm> {
        let is_small = self.cluster.host_count() == 1
            && Algorithm::TwoShot.serves(Collective::AllReduce, self.ranks());
        let fits = |algorithm| {
            let cluster = self.cluster.clone();
            let footprint =
                Builtin { algorithm, collective, cluster, root: 0, instances: 1 }.footprint();
            let has_room = |&it: &Protocol| footprint.blocks <= self.target.capacity(it).blocks;
            self.check_limit(&footprint).is_ok() && Protocol::ALL.iter().all(has_room)
        };
        [Algorithm::FixedTree, Algorithm::SerialTree]
            .into_iter()
            .find(|&tree| !is_small && tree.serves(collective, self.ranks()) && fits(tree))
    }

    /// Whether some built-ins would give the call other bits than it must have.
    pub(super) fn needs_order(&self, call: &Signature) -> bool {
        // Two operands give the same bits either way round.
        self.demand(call) != Demand::Any && self.ranks() > 2
    }

    pub(super) fn check_order(
        &self,
        algorithm: Algorithm,
        call: &Signature,
    ) -> Result<(), PassedOver> {
        match self.demand(call) {
            _ if !self.needs_order(call) => Ok(()),
            Demand::RankOrder if algorithm.keeps_rank_order(call.collective) => Ok(()),
            Demand::Tree(tree) if algorithm == tree => Ok(()),
            _ if self.restrictions.reproducible => Err(PassedOver::Order),
            _ => Err(PassedOver::Invariance),
        }
    }

    pub(super) fn check_plan_order(
        &self,
        plan: &Verified,
        call: &Signature,
    ) -> Result<(), PassedOver> {
        match (plan.summation, self.rounding(call)) {
            _ if self.demand(call) == Demand::Any => Ok(()),
            _ if !self.restrictions.reproducible => Err(PassedOver::Invariance),
            (Summation::OutOfOrder, _) => Err(PassedOver::Order),
            (Summation::InRankOrder, Rounding::Once) => Err(PassedOver::Rounds),
            _ => Ok(()),
        }
    }

    pub(super) fn check_ranks_agree(
        &self,
        plan: &Verified,
        call: &Signature,
    ) -> Result<(), PassedOver> {
        let may_differ = plan.remarks.contains(&Remark::RankDependentOrder);
        match may_differ && self.rounding(call) != Rounding::Never {
            true => Err(PassedOver::RanksDiffer),
            false => Ok(()),
        }
    }

    /// The name of the built-in that would have run, if it is passed over for its order. `algorithm`
    /// is one that the call asks for.
    pub fn displaced(
        &self,
        call: &Signature,
        algorithm: Option<Algorithm>,
    ) -> Option<(String, PassedOver)> {
        // The order of a maximum does not matter.
        let free = self.needs_order(call).then_some(Signature { op: ReduceOp::Max, ..*call })?;
        let choice = match algorithm {
            Some(_) => self.choose_builtin(&free, algorithm),
            None => self.choose(&free).ok()?,
        };
        let Origin::Builtin(builtin) = &choice[0].origin else { return None };
        self.check_order(builtin.algorithm, call).err().map(|reason| (choice[0].name(), reason))
    }
}
