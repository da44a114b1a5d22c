//! Selection among what the registry and plan tables offer.

use super::{Choice, Part, PassedOver, Selector, Target};
use crate::builtin::Builtin;
use crate::catalog::Entry;
use crate::registry::{Offer, Recipe, Rule, Scope};
use crate::{Collective, Form, Protocol, Signature};

impl Selector {
    /// How `rule` would serve the call, whatever its priority.
    pub fn consider_rule(&self, rule: &Rule, call: &Signature) -> Result<Choice, PassedOver> {
        if rule.offer.collective() != call.collective {
            return Err(PassedOver::Collective(rule.offer.collective()));
        }
        self.check_scope(&rule.scope, call)?;
        let recipe = match &rule.offer {
            Offer::File(entry) => return self.consider(entry, call),
            Offer::Builtin(recipe) => recipe,
        };
        let (&Recipe { algorithm, collective, protocol, .. }, call) =
            (recipe, &call.as_all_ranks_see_it());
        let is_allowed = self.restrictions.allows(collective, algorithm, true);
        self.check_settings(collective, is_allowed, protocol)?;
        self.check_order(algorithm, call)?;
        let single = self.instantiate(call, algorithm).ok_or(PassedOver::Unserved(algorithm))?;
        let instances = recipe.instances.min(self.most_instances(call, &single, protocol));
        let part = self.part(call, Builtin { instances, ..single }, protocol)?;
        Ok(self.complete(Part { label: rule.name.clone(), ..part }, call))
    }

    /// Whether settings let something replace the usual built-in. `NCCL_ALGO` decides if it `is_allowed`.
    pub(super) fn check_settings(
        &self,
        collective: Collective,
        is_allowed: bool,
        protocol: Protocol,
    ) -> Result<(), PassedOver> {
        if self.algorithm.is_some_and(|forced| forced.serves(collective, self.ranks())) {
            Err(PassedOver::Setting("OXCCL_ALGO"))
        } else if !is_allowed {
            Err(PassedOver::Setting("NCCL_ALGO"))
        } else if self.target.is_gpu()
            && !self.restrictions.allows_plans_under(collective, protocol)
        {
            Err(PassedOver::Setting("NCCL_PROTO"))
        } else {
            Ok(())
        }
    }

    fn check_scope(&self, scope: &Scope, call: &Signature) -> Result<(), PassedOver> {
        let (cluster, bytes) = (&self.cluster, call.bytes(self.ranks()));
        let is_regular = |size| cluster.hosts().iter().all(|host| host.size() == size);
        if let Some(wanted) = scope.machine.clone().filter(|wanted| *wanted != self.machine) {
            Err(PassedOver::Machine { wanted, actual: self.machine.clone() })
        } else if scope.on_gpus.is_some_and(|on_gpus| on_gpus != self.target.is_gpu()) {
            Err(PassedOver::Device)
        } else if let Some(ranks) = scope.ranks.filter(|&ranks| ranks != self.ranks()) {
            Err(PassedOver::Ranks(ranks))
        } else if !scope.hosts.contains(cluster.host_count()) {
            Err(PassedOver::Hosts(scope.hosts.clone()))
        } else if let Some(size) = scope.ranks_per_host.filter(|&size| !is_regular(size)) {
            Err(PassedOver::RanksPerHost(size))
        } else if !scope.bytes.contains(&bytes) {
            Err(PassedOver::Size { range: scope.bytes.clone(), bytes })
        } else {
            Ok(())
        }
    }

    /// Lists all different ways to serve a call, with built-ins and with `plans`, for tuning to time.
    pub fn candidates(&self, call: &Signature, plans: &[Entry]) -> Vec<Offer> {
        let (call, collective) = (&call.as_all_ranks_see_it(), call.collective);
        let mut offers = Vec::new();
        for protocol in self.protocols(collective) {
            for single in self.algorithms(call).filter_map(|it| self.instantiate(call, it)) {
                let most = match self.target {
                    Target::Host { .. } => 1,
                    Target::Cuda { .. } => self.most_instances(call, &single, protocol),
                };
                offers.extend((0..=most.ilog2()).map(|doublings| {
                    let (algorithm, instances) = (single.algorithm, 1 << doublings);
                    Offer::Builtin(Recipe { algorithm, collective, instances, protocol })
                }));
            }
            let under = |plan: &Entry| if self.target.is_gpu() { protocol } else { plan.protocol };
            offers.extend(plans.iter().map(|plan| Offer::file(plan, Some(under(plan)))));
        }
        offers.retain(|offer| {
            let Ok(choice) = self.consider_rule(&Rule::always(offer.clone()), call) else {
                return false;
            };
            // A plan is the same shot whatever protocol it is offered under, and the switch has only one.
            match offer {
                Offer::File(entry) => entry.protocol == choice[0].protocol,
                Offer::Builtin(it) => {
                    choice[0].form != Form::Switch || it.protocol == Protocol::Simple
                }
            }
        });
        offers
    }

    /// The protocols that are worth telling apart. The host executor has one link layout for all.
    pub(super) fn protocols(&self, collective: Collective) -> Vec<Protocol> {
        match self.target {
            Target::Host { .. } => vec![Protocol::Simple],
            Target::Cuda { .. } => self.restrictions.protocols(collective).collect(),
        }
    }
}
