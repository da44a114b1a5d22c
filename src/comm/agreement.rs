//! Makes sure at init that all ranks will select the same algorithm for every call.

use std::fmt;
use std::sync::Arc;

use oxccl_plan::Collective;
use oxccl_plan::builtin::Algorithm;
use oxccl_plan::catalog::Entry;
use oxccl_plan::registry::{Offer, Rule};
use oxccl_plan::select::{Lists, Restrictions};
use serde::{Deserialize, Serialize};

use crate::base::error::{Result, fail};
use crate::base::fabric::LoadedFabric;
use crate::base::log;
use crate::base::rma::RmaLimits;
use crate::base::settings::Settings;
use crate::control::Peers;
use crate::cuda::Device;
use crate::plans::Loaded;

/// The collectives for which the ranks' settings leave nothing to run, each with the reason.
pub struct Conflicts(Vec<(Collective, String)>);

impl Conflicts {
    pub fn check(&self, collective: Collective) -> Result<()> {
        match self.0.iter().find(|(barred, _)| *barred == collective) {
            Some((_, reason)) => fail!(InvalidUsage, "{reason}, so nothing may run {collective}"),
            None => Ok(()),
        }
    }
}

/// A rank's part in what the ranks need not have alike.
#[derive(Clone, Serialize, Deserialize)]
struct Demands {
    restrictions: Restrictions,
    algorithm: Option<Algorithm>,
    strict_plans: bool,
    shared_memory_disabled: bool,
    buffer_bytes: Option<usize>,
    rma: RmaLimits,
    plans: Summaries,
    rules: Summaries,
}

/// Collective. Fails on every rank if they differ in what must be equal. Otherwise `settings` become
/// those under which every rank's restrictions hold, and `loaded` keeps what all ranks have alike.
pub fn agree(
    peers: &mut Peers,
    device: Option<Device>,
    settings: &mut Settings,
    loaded: &mut Loaded,
) -> Result<Conflicts> {
    fn shown(value: Option<impl fmt::Debug>) -> String {
        value.map_or("unset".into(), |value| format!("{value:?}"))
    }
    let load = |path| LoadedFabric::load(path, &settings.host_name()).map(Arc::new);
    settings.fabric = settings.fabric_file.as_deref().map(load).transpose()?;
    let fabric = settings.fabric.as_ref().map(|it| format!("digest {}", it.file.digest()));
    let terms = [
        ("the version of oxccl", env!("CARGO_PKG_VERSION").to_owned()),
        ("the kind of communicator (OXCCL_DEVICE)", device.map_or("host", |_| "cuda").to_owned()),
        ("OXCCL_MACHINE", shown(settings.machine.as_ref())),
        ("the contents of OXCCL_FABRIC", fabric.unwrap_or("unset".into())),
    ];
    let (names, values): (Vec<_>, Vec<_>) = terms.into_iter().unzip();
    require_equal(&names, &peers.all_gather(&values)?)?;

    let all = peers.all_gather(&Demands {
        restrictions: settings.restrictions(),
        algorithm: settings.algorithm,
        strict_plans: settings.strict_plans,
        shared_memory_disabled: settings.shared_memory_disabled,
        buffer_bytes: settings.buffer_bytes,
        rma: settings.rma,
        plans: summarise(loaded.entries.iter().map(describe_plan)),
        rules: summarise(loaded.rules.iter().map(describe_rule)),
    })?;
    let joint = all.iter().map(|it| it.restrictions).reduce(Restrictions::and);
    settings.restrict(joint.expect("there is a rank"));
    settings.algorithm = all.iter().find_map(|it| it.algorithm);
    settings.strict_plans = all.iter().any(|it| it.strict_plans);
    settings.shared_memory_disabled = all.iter().any(|it| it.shared_memory_disabled);
    settings.buffer_bytes = all.iter().filter_map(|it| it.buffer_bytes).min();
    settings.rma = all.iter().map(|it| it.rma).fold(settings.rma, RmaLimits::and);
    let conflict = |collective| {
        let unshared = drop_unshared(loaded, &all, collective);
        // Only plans may run these.
        let needs_plans = settings.strict_plans || collective == Collective::Custom;
        if let Some(reason) = unshared.as_ref().filter(|_| !needs_plans) {
            log::warn_once(format!("{reason}, so {collective} runs without them"));
        }
        let of = |name, lists: fn(&Demands) -> Lists| {
            list_conflict(name, all.iter().map(lists), collective)
        };
        let reason = of("NCCL_ALGO", |it| it.restrictions.algorithms)
            .or_else(|| of("NCCL_PROTO", |it| it.restrictions.protocols))
            .or_else(|| algorithm_conflict(&all, collective))
            .or(unshared.filter(|_| needs_plans));
        Some((collective, reason?))
    };
    Ok(Conflicts(Collective::ALL.into_iter().filter_map(conflict).collect()))
}

/// `all` has each rank's values. Another version may have other terms, so the version comes first.
fn require_equal(names: &[&str], all: &[Vec<String>]) -> Result<()> {
    for (rank, values) in all.iter().enumerate() {
        for ((name, value), first) in names.iter().zip(values).zip(&all[0]) {
            if value != first {
                fail!(
                    InvalidUsage,
                    "ranks differ in {name}: {first} on rank 0, {value} on rank {rank}"
                );
            }
        }
    }
    Ok(())
}

/// Names the ranks whose lists have nothing in common for `collective`, if there are such.
fn list_conflict(
    name: &str,
    all: impl Iterator<Item = Lists>,
    collective: Collective,
) -> Option<String> {
    let (mut common, mut narrowers) = (None::<Lists>, Vec::new());
    for (rank, lists) in all.enumerate() {
        if lists.bars(collective) {
            return Some(format!("{name} allows none of its choices on rank {rank}"));
        }
        let narrowed = common.map_or(lists, |common| common.and(lists));
        if common.is_none_or(|common| !common.is_alike(&narrowed, collective)) {
            narrowers.push(format!("{} on rank {rank}", lists.list(collective)));
        }
        if narrowed.bars(collective) {
            return Some(format!("ranks differ in {name}: {}", narrowers.join(", ")));
        }
        common = Some(narrowed);
    }
    None
}

fn algorithm_conflict(all: &[Demands], collective: Collective) -> Option<String> {
    let mut named = all.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.algorithm?)));
    let serves = |algorithm: Algorithm| algorithm.serves(collective, all.len() as u32);
    let (first_rank, first) = named.next()?;
    let (rank, other) = named.find(|&(_, other)| other != first && serves(other))?;
    Some(format!(
        "ranks differ in OXCCL_ALGO: {first:#} on rank {first_rank}, {other:#} on rank {rank}"
    ))
}

/// Drops a collective's plans, or its rules, if the ranks differ in them, and says how they do.
fn drop_unshared(loaded: &mut Loaded, all: &[Demands], collective: Collective) -> Option<String> {
    let difference = |name, summaries: fn(&Demands) -> &Summaries| {
        let mut each = all.iter().map(|it| summaries(it)[collective as usize]).enumerate();
        let (_, first) = each.next()?;
        let (rank, other) = each.find(|&(_, other)| other != first)?;
        Some(format!("ranks differ in {name}: {first} on rank 0, {other} on rank {rank}"))
    };
    let plans = difference("the plans loaded", |it| &it.plans)
        .inspect(|_| loaded.entries.retain(|it| it.verified.plan.shape.collective != collective));
    let rules = difference("the rules of OXCCL_PLANS", |it| &it.rules)
        .inspect(|_| loaded.rules.retain(|it| it.offer.collective() != collective));
    plans.or(rules)
}

/// It differs between lists of plans, or of rules, that could select differently.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Summary {
    count: usize,
    digest: [u8; 8],
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (digest {:016x})", self.count, u64::from_be_bytes(self.digest))
    }
}

/// These are in the order of [`Collective::ALL`].
type Summaries = [Summary; Collective::ALL.len()];

fn summarise(descriptions: impl Iterator<Item = (Collective, String)>) -> Summaries {
    let mut all = Collective::ALL.map(|_| (0, blake3::Hasher::new()));
    for (collective, description) in descriptions {
        let (count, hasher) = &mut all[collective as usize];
        *count += 1;
        hasher.update(description.as_bytes());
    }
    all.map(|(count, hasher)| {
        let mut digest = [0; _];
        hasher.finalize_xof().fill(&mut digest);
        Summary { count, digest }
    })
}

/// File names play no part.
fn describe_plan(plan: &Entry) -> (Collective, String) {
    let Entry { verified, protocol, bytes, machine, layout, name: _ } = plan;
    let description = format!("{:?}{protocol}{bytes:?}{machine:?}{layout:?}", verified.digest);
    (verified.plan.shape.collective, description)
}

fn describe_rule(Rule { scope, offer, .. }: &Rule) -> (Collective, String) {
    let offered = match offer {
        Offer::File(plan) => describe_plan(plan).1,
        Offer::Builtin(recipe) => format!("{recipe:?}"),
    };
    (offer.collective(), format!("{scope:?}{offered}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_of_another_version_is_named_whatever_else_it_sends() {
        let all = ["0.1.0 host", "0.1.0 host", "0.2.0 new terms"];
        let all = all.map(|values| values.split(' ').map(String::from).collect());
        let error = require_equal(&["version", "kind"], &all).unwrap_err();
        assert_eq!(error.to_string(), "ranks differ in version: 0.1.0 on rank 0, 0.2.0 on rank 2");
    }
}
