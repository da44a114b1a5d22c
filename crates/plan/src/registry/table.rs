//! `<oxccl_plans>`: a table of rules, as `OXCCL_PLANS` names it.

use std::ops::RangeInclusive;

use quick_xml::escape::escape;

use super::{HostCounts, Offer, Recipe, Rule, Scope, entry};
use crate::builtin::Algorithm;
use crate::catalog::Entry;
use crate::verify::Fault;
use crate::xml::markup::{Attribute, Element, Scanner, decode};
use crate::{Collective, MAX_CHANNELS, Protocol};

const VERSION: u32 = 1;
const MAX_ROWS: usize = 1 << 16;
/// The attributes that a row may have whatever its source.
const TERMS: [&str; 8] =
    ["priority", "proto", "machine", "device", "ranks", "hosts", "minBytes", "maxBytes"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The path of a plan file.
    Path(String),
    /// An entry of the built-in registry.
    Registry(String),
    Builtin {
        algorithm: Algorithm,
        collective: Collective,
        instances: u32,
    },
}

/// A `<plan>`. What it leaves out is as its source has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub source: Source,
    pub priority: i32,
    pub protocol: Option<Protocol>,
    pub machine: Option<String>,
    pub on_gpus: Option<bool>,
    pub ranks: Option<u32>,
    pub hosts: Option<HostCounts>,
    pub bytes: Option<RangeInclusive<u64>>,
}

/// The rows of a file in order. A bad one does not spoil the others.
pub fn read_table(file: &[u8]) -> Result<Vec<Result<Row, Fault>>, Fault> {
    let text = decode(file)?;
    let mut scanner = Scanner::new(&text);
    let table = scanner.root("oxccl_plans")?;
    let [version] = table.attributes(["version"])?;
    if version.required(Attribute::number::<u32>)? != VERSION {
        return Err(version.fault(format!("is not {VERSION}, which this release of oxccl reads")));
    }
    let mut rows = Vec::new();
    while let Some(element) = scanner.child_among(&table, &["plan"])? {
        if rows.len() == MAX_ROWS {
            return Err(element.fault(format!("more than the limit of {MAX_ROWS} rows")));
        }
        rows.push(Row::read(&element));
        scanner.skip_children(&element)?;
    }
    scanner.finish()?;
    Ok(rows)
}

pub fn write_table(rows: &[Row]) -> String {
    let lines: String = rows.iter().map(|row| format!("  <plan{}/>\n", row.attributes())).collect();
    format!("<oxccl_plans version=\"{VERSION}\">\n{lines}</oxccl_plans>\n")
}

impl Source {
    fn attribute_names(&self) -> &'static [&'static str] {
        match self {
            Self::Path(_) => &["path"],
            Self::Registry(_) => &["registry"],
            Self::Builtin { .. } => &["builtin", "coll", "instances"],
        }
    }

    fn read(element: &Element) -> Result<Self, Fault> {
        let [path, registry, builtin, coll, instances] =
            element.attributes(["path", "registry", "builtin", "coll", "instances"])?;
        match (path.text(), registry.text(), builtin.text()) {
            (Some(path), None, None) => Ok(Self::Path(path.into())),
            (None, Some(name), None) if entry(name).is_some() => Ok(Self::Registry(name.into())),
            (None, Some(_), None) => Err(registry.fault("is not in `oxccl plans list`")),
            (None, None, Some(_)) => {
                let algorithm: Algorithm = builtin.required(Attribute::parsed)?;
                let collective = coll.required(Attribute::parsed)?;
                if !algorithm.serves(collective, 2) {
                    return Err(builtin.fault(format!("has no {collective}")));
                }
                match instances.number()?.unwrap_or(1) {
                    instances @ 1..=MAX_CHANNELS => {
                        Ok(Self::Builtin { algorithm, collective, instances })
                    }
                    _ => Err(instances.fault(format!("is not from 1 to {MAX_CHANNELS}"))),
                }
            }
            _ => Err(element.fault("a <plan> needs one of path, registry and builtin")),
        }
    }
}

impl Row {
    fn read(element: &Element) -> Result<Self, Fault> {
        let [priority, proto, machine, device, ranks, hosts, min, max] =
            element.attributes(TERMS)?;
        let source = Source::read(element)?;
        // Passing over a misspelt limit would let the row serve calls that it was not meant for.
        element.allow_only(&[source.attribute_names(), &TERMS].concat())?;
        // As in MSCCL's lists, 0 and -1 mean no limit.
        let (least, below) = (min.number::<u64>()?, max.id::<u64>()?.filter(|&bytes| bytes > 0));
        let bytes = least.unwrap_or(0)..=below.map_or(u64::MAX, |below| below - 1);
        if bytes.is_empty() {
            return Err(max.fault("is not above minBytes"));
        }
        let whole = |text: &str| text.parse().map_err(|_| priority.fault("is not a whole number"));
        Ok(Self {
            source,
            priority: priority.text().map_or(Ok(0), whole)?,
            protocol: proto.parsed()?,
            machine: machine.text().map(str::to_lowercase),
            on_gpus: device.choice(&[("host", false), ("cuda", true)])?,
            ranks: ranks.number()?,
            hosts: hosts.parsed()?,
            bytes: min.text().or(max.text()).map(|_| bytes),
        })
    }

    fn attributes(&self) -> String {
        let mut pairs = match &self.source {
            Source::Path(path) => vec![("path", path.clone())],
            Source::Registry(name) => vec![("registry", name.clone())],
            Source::Builtin { algorithm, collective, instances } => vec![
                ("builtin", format!("{algorithm:#}")),
                ("coll", collective.to_string()),
                ("instances", instances.to_string()),
            ],
        };
        let below = self.bytes.as_ref().and_then(|bytes| bytes.end().checked_add(1));
        let optional = [
            ("proto", self.protocol.map(|protocol| protocol.to_string())),
            ("minBytes", self.bytes.as_ref().map(|bytes| bytes.start().to_string())),
            ("maxBytes", below.map(|bytes| bytes.to_string())),
            ("ranks", self.ranks.map(|ranks| ranks.to_string())),
            ("hosts", self.hosts.as_ref().filter(|hosts| !hosts.is_any()).map(ToString::to_string)),
            ("device", self.on_gpus.map(|on_gpus| if on_gpus { "cuda" } else { "host" }.into())),
            ("machine", self.machine.clone()),
            ("priority", Some(self.priority.to_string())),
        ];
        pairs.extend(optional.into_iter().filter_map(|(name, value)| Some((name, value?))));
        pairs.iter().map(|(name, value)| format!(" {name}=\"{}\"", escape(value))).collect()
    }

    /// `load` gives the plan in a file, or nothing if it is not wanted.
    pub fn rule(self, load: impl FnOnce(&str) -> Option<Entry>) -> Option<Rule> {
        let Rule { name, scope, mut offer, .. } = match self.source {
            Source::Registry(name) => entry(&name)?,
            Source::Builtin { algorithm, collective, instances } => {
                let protocol = Protocol::Simple;
                Rule::always(Offer::Builtin(Recipe { algorithm, collective, instances, protocol }))
            }
            Source::Path(path) => {
                let plan = load(&path)?;
                let (machine, bytes) = (plan.machine.clone(), plan.bytes.clone());
                let scope = Scope { machine, bytes, ..Scope::default() };
                let layout = plan.layout.clone().filter(|_| self.hosts.is_none());
                let plan = Entry { bytes: 0..=u64::MAX, machine: None, layout, ..plan };
                Rule { scope, ..Rule::always(Offer::File(plan)) }
            }
        };
        match (&mut offer, self.protocol) {
            (Offer::File(plan), Some(protocol)) => plan.protocol = protocol,
            (Offer::Builtin(recipe), Some(protocol)) => recipe.protocol = protocol,
            (_, None) => {}
        }
        let scope = Scope {
            machine: self.machine.or(scope.machine),
            on_gpus: self.on_gpus,
            ranks: self.ranks,
            hosts: self.hosts.unwrap_or(scope.hosts),
            ranks_per_host: scope.ranks_per_host,
            bytes: self.bytes.unwrap_or(scope.bytes),
        };
        Some(Rule { name, priority: self.priority, scope, offer })
    }
}
