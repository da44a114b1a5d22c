//! Rules that say which algorithm serves which calls on which machines: the built-in registry, and
//! the tables that users and `oxccl tune` write.

mod entries;
mod hosts;
mod table;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use entries::{default_entries, entries, entry};
pub use hosts::HostCounts;
pub use table::{Row, Source, read_table, write_table};

use crate::builtin::Algorithm;
use crate::catalog::Entry;
use crate::{Collective, Protocol};

/// A built-in with its settings. Each rank generates its own part when a call first needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    pub algorithm: Algorithm,
    pub collective: Collective,
    /// Fewer run where the executor has no room for so many, or the call no data.
    pub instances: u32,
    pub protocol: Protocol,
}

#[derive(Clone, Debug)]
pub enum Offer {
    File(Entry),
    Builtin(Recipe),
}

impl Offer {
    /// A plan for any size, machine and hosts, whatever its file says.
    pub fn file(plan: &Entry, protocol: Option<Protocol>) -> Self {
        let protocol = protocol.unwrap_or(plan.protocol);
        Self::File(Entry {
            bytes: 0..=u64::MAX,
            machine: None,
            layout: None,
            protocol,
            ..plan.clone()
        })
    }

    pub fn collective(&self) -> Collective {
        match self {
            Self::File(entry) => entry.verified.plan.shape.collective,
            Self::Builtin(recipe) => recipe.collective,
        }
    }

    pub fn protocol(&self) -> Protocol {
        match self {
            Self::File(entry) => entry.protocol,
            Self::Builtin(recipe) => recipe.protocol,
        }
    }
}

impl PartialEq for Offer {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(ours), Self::File(theirs)) => ours.runs_as(theirs),
            (Self::Builtin(ours), Self::Builtin(theirs)) => ours == theirs,
            _ => false,
        }
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(entry) => f.write_str(&entry.name),
            Self::Builtin(Recipe { algorithm, instances: 1, .. }) => write!(f, "{algorithm:#}"),
            Self::Builtin(Recipe { algorithm, instances, .. }) => {
                write!(f, "{algorithm:#} x{instances}")
            }
        }
    }
}

/// The communicators and sizes that a rule is for. What is `None` does not matter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub machine: Option<String>,
    pub on_gpus: Option<bool>,
    pub ranks: Option<u32>,
    pub hosts: HostCounts,
    pub ranks_per_host: Option<u32>,
    /// The sizes of the call's largest buffer.
    pub bytes: RangeInclusive<u64>,
}

impl Default for Scope {
    fn default() -> Self {
        let (hosts, bytes) = (HostCounts::default(), 0..=u64::MAX);
        Self { machine: None, on_gpus: None, ranks: None, hosts, ranks_per_host: None, bytes }
    }
}

#[derive(Clone, Debug)]
pub struct Rule {
    /// Only the entries of the built-in registry have a name.
    pub name: Option<Arc<str>>,
    /// Of the rules that fit a call the highest wins, and of those the last registered.
    pub priority: i32,
    pub scope: Scope,
    pub offer: Offer,
}

impl Rule {
    pub fn always(offer: Offer) -> Self {
        Self { name: None, priority: 0, scope: Scope::default(), offer }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => f.write_str(name),
            None => self.offer.fmt(f),
        }
    }
}

/// Sorts rules from the order of their registration into that in which selection tries them.
pub fn rank(rules: &mut [Rule]) {
    rank_by(rules, |rule| rule.priority);
}

/// The same for whatever stands for rules.
pub fn rank_by<T>(rules: &mut [T], priority: impl FnMut(&T) -> i32) {
    rules.sort_by_key(priority);
    rules.reverse();
}
