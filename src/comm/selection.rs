//! Makes a communicator's selector.

use oxccl_plan::Protocol;
use oxccl_plan::catalog::Entry;
use oxccl_plan::select::Selector;

use super::Site;
use crate::config::Settings;

impl Site {
    pub fn selector(self, settings: &Settings, entries: Vec<Entry>) -> Selector {
        Selector {
            fabric: self.fabric,
            cluster: self.cluster,
            target: self.target,
            machine: settings.machine.clone().unwrap_or(self.machine),
            entries,
            algorithm: settings.algorithm,
            strict: settings.strict_plans,
            protocols: settings.protocols.clone().unwrap_or(Protocol::ALL.into()),
        }
    }
}
