//! `oxccl plans list`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::process::ExitCode;

use oxccl::inspect::Settings;
use oxccl::inspect::plans;
use oxccl_plan::registry::{self, HostCounts, Offer, Rule, Scope};

use crate::columns::{align, heading};
use crate::info::rank_counts;
use crate::{Outcome, printable};

/// List the built-in registry, and the plans and tables that the environment names
///
/// Of the rows that fit a call, the one with the highest priority runs. One that is off runs only if
/// OXCCL_PLANS names it. Sizes are in bytes, of the call's largest buffer, and MB is a million. Exits
/// with 1 if a file cannot be used.
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> Outcome {
    let sources = Settings::from_env()?.plan_sources;
    let (mut rules, mut rejected) = (Vec::new(), BTreeSet::new());
    for ranks in rank_counts(&sources) {
        let loaded = plans::load(&sources, ranks);
        rules.extend(loaded.entries.iter().map(|plan| {
            let (machine, bytes) = (plan.machine.clone(), plan.bytes.clone());
            let layout = plan.layout.as_ref().filter(|layout| layout.whole_hosts);
            let hosts = layout.map(|it| HostCounts::exactly(it.sizes.len() as u32));
            let scope =
                Scope { machine, bytes, hosts: hosts.unwrap_or_default(), ..Scope::default() };
            (Rule { scope, ..Rule::always(Offer::file(plan, None)) }, "first".to_owned())
        }));
        // Built-ins come with every count.
        let is_new = |rule: &Rule| ranks == 1 || matches!(rule.offer, Offer::File(_));
        rules.extend(loaded.rules.into_iter().filter(is_new).map(|rule| match rule.priority {
            i32::MAX => (rule, "chosen".to_owned()),
            priority => (rule, priority.to_string()),
        }));
        rejected.extend(loaded.rejected.iter().map(ToString::to_string));
    }
    let is_off = |entry: &Rule| rules.iter().all(|(rule, _)| rule.name != entry.name);
    let off: Vec<_> = registry::entries().into_iter().filter(is_off).collect();
    rules.extend(off.into_iter().map(|entry| (entry, "off".to_owned())));
    rules.sort_by_key(|(Rule { scope, offer, .. }, _)| {
        (scope.machine.clone(), offer.collective().name(), *scope.bytes.start())
    });
    let names = [
        "Machine",
        "Collective",
        "Hosts",
        "Ranks",
        "From",
        "Below",
        "Protocol",
        "Priority",
        "Name",
    ];
    let mut rows = vec![heading(&names)];
    rows.extend(rules.into_iter().map(|(rule, priority)| row(&rule, priority)));
    io::stdout().write_all(align(&rows).as_bytes())?;
    rejected.iter().for_each(|file| eprintln!("oxccl: skipped {}", printable(file)));
    Ok(if rejected.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn row(rule: &Rule, priority: String) -> Vec<String> {
    let Rule { scope, offer, .. } = rule;
    let ranks = match (offer, scope.ranks, scope.ranks_per_host) {
        (Offer::File(plan), ..) => plan.verified.plan.shape.ranks.to_string(),
        (_, Some(ranks), _) => ranks.to_string(),
        (_, None, Some(each)) => format!("{each} each"),
        (_, None, None) => "any".into(),
    };
    vec![
        scope.machine.clone().unwrap_or("any".into()),
        offer.collective().to_string(),
        scope.hosts.to_string(),
        ranks,
        size(*scope.bytes.start()),
        scope.bytes.end().checked_add(1).map_or("-".into(), size),
        offer.protocol().to_string(),
        priority,
        rule.to_string(),
    ]
}

fn size(bytes: u64) -> String {
    let whole = |&(unit, _): &(u64, _)| bytes > 0 && bytes.is_multiple_of(unit);
    match [(1_000_000, "MB"), (1000, "KB")].into_iter().find(whole) {
        Some((unit, name)) => format!("{} {name}", bytes / unit),
        None => bytes.to_string(),
    }
}
