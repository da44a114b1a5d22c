//! Makes a communicator's selector, and lets `oxccl tune` steer it.

use oxccl_plan::registry::{Offer, Rule};
use oxccl_plan::select::{Selector, Target};

use super::Communicator;
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::plans::Loaded;
use crate::topology::Survey;

pub fn selector(survey: &Survey, target: Target, settings: &Settings, loaded: &Loaded) -> Selector {
    Selector {
        fabric: survey.fabric,
        cluster: survey.cluster.clone(),
        target,
        machine: settings.machine.clone().unwrap_or_else(|| survey.machine.clone()),
        entries: loaded.entries.clone(),
        rules: loaded.rules.clone(),
        planned: Vec::new(),
        algorithm: settings.algorithm,
        restrictions: settings.restrictions(),
        strict: settings.strict_plans,
    }
}

impl Communicator {
    pub fn selector(&self) -> Result<Selector> {
        Ok(self.lock()?.cache.planner.selector.clone())
    }

    /// Collective. From now on `offer` serves the calls that it can, in place of all plans and rules.
    pub fn prefer(&self, offer: Offer) -> Result<()> {
        let mut state = self.lock()?;
        let rules = match &offer {
            // It serves where no rule does, and a rule would run it with other slices.
            Offer::File(plan) if state.cache.planner.selector.is_planned(plan) => Vec::new(),
            Offer::File(plan) => {
                state.submitter.admit(plan)?;
                vec![Rule::always(offer)]
            }
            Offer::Builtin(_) => vec![Rule::always(offer)],
        };
        let entries = Vec::new();
        let selector = Selector { entries, rules, ..state.cache.planner.selector.clone() };
        state.cache.select_with(selector);
        Ok(())
    }
}
