//! Has large calls planned for the links that are there, where the machine is irregular.

use oxccl_plan::select::Selector;
use oxccl_planner::{MAX_PLANNED_RANKS, Machine, NvLinks, Planning};

use super::executor::Executor;
use crate::base::error::Result;
use crate::control::Peers;
use crate::topology::Survey;

/// Why nothing is planned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unplanned {
    #[error("the machine is regular, so the built-ins stay")]
    Regular,
    #[error("the machine is irregular, but only up to {MAX_PLANNED_RANKS} ranks are planned for")]
    TooLarge,
}

/// `selector` has the built-ins to compare with.
pub fn plan(survey: &Survey, selector: &Selector) -> Result<Planning, Unplanned> {
    let ports = survey.ports.clone().filter(|_| survey.cluster.host_count() > 1);
    let has_regular_ports = ports.as_ref().is_none_or(|ports| ports.is_regular());
    // A regular machine's init spends no more than this.
    if has_regular_ports && survey.cluster.hosts().iter().all(|host| host.is_even()) {
        return Err(Unplanned::Regular);
    }
    let nvlinks = survey.nvlinks();
    if has_regular_ports && !nvlinks.iter().any(NvLinks::are_uneven) {
        return Err(Unplanned::Regular);
    } else if selector.ranks() > MAX_PLANNED_RANKS {
        return Err(Unplanned::TooLarge);
    }
    Ok(Planning::new(&Machine::new(&survey.cluster, ports, &nvlinks), selector))
}

/// Collective. Adds the plans to `selector`, and gives them their links.
pub fn adopt(
    survey: &Survey,
    selector: &mut Selector,
    executor: &mut Executor,
    peers: &mut Peers,
) -> Result<()> {
    let (planning, speaks) = (plan(survey, selector), peers.rank() == 0);
    let planning = match planning {
        Ok(planning) => planning,
        Err(why) => {
            if speaks && why != Unplanned::Regular {
                tracing::info!("{why}");
            }
            return Ok(());
        }
    };
    planning.verdicts.iter().filter(|_| speaks).for_each(|verdict| tracing::info!("{verdict}"));
    if let Some(network) = executor.network() {
        network.pin(
            planning.pins.iter().map(|(it, &pair)| ((it.sender, it.receiver, it.channel), pair)),
        );
    }
    if let Some(gpu) = executor.gpu() {
        planning.plans.iter().try_for_each(|planned| gpu.admit(&planned.entry, peers))?;
    }
    selector.planned = planning.plans;
    Ok(())
}
