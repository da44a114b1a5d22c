//! Fabric files, which `oxccl check` writes and `OXCCL_FABRIC` names.
//! `docs/reference/formats.md` has the format.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::stated::{StatedPorts, numbered};
use super::{Attachment, Cluster, Distance, Port, PortGraph, PortPair, StatedNic, Statement};
use crate::text;

const VERSION: u32 = 1;
const MAX_RANKS: u32 = 1024;
/// The Mbit/s in a graph of a port that the file does not offer.
const LEFT_OUT: u32 = 1;
/// An error lists at most so many names.
const MAX_LISTED: usize = 8;

/// A sentence that names what is wrong with a fabric file.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct FabricError(String);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FabricFile {
    version: u32,
    /// The net that the ports belong to, as `NCCL_NET` calls it.
    pub net: String,
    pub hosts: Vec<FabricHost>,
    /// The links that carry less than both of their ports.
    #[serde(default)]
    pub links: Vec<FabricLink>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FabricHost {
    pub name: String,
    /// How many ranks it had when it was measured. Only the planner's command uses it.
    #[serde(default = "one")]
    pub ranks: u32,
    pub ports: Vec<FabricPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FabricPort {
    pub name: String,
    /// Ports with the same number are on one switch or cable.
    pub network: u32,
    /// A port with 0 is broken, or leads nowhere.
    pub megabits: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FabricLink {
    /// A host and one of its ports.
    pub from: (String, String),
    pub to: (String, String),
    /// A link with 0 is broken.
    pub megabits: u32,
}

fn one() -> u32 {
    1
}

macro_rules! refuse {
    ($($words:tt)*) => { return Err(FabricError(format!($($words)*))) };
}

impl FabricFile {
    pub fn new(net: String, hosts: Vec<FabricHost>, links: Vec<FabricLink>) -> Self {
        Self { version: VERSION, net, hosts, links }
    }

    pub fn read(bytes: &[u8]) -> Result<Self, FabricError> {
        #[derive(Deserialize)]
        #[serde(expecting = "a fabric file, as `oxccl check -o` writes it")]
        struct Versioned {
            version: u32,
        }
        let text =
            text::decode(bytes).map_err(|it| FabricError(format!("line {}: {it}", it.line)))?;
        let malformed = |cause| FabricError(format!("it is not a valid fabric file: {cause}"));
        let Versioned { version } = serde_json::from_str(&text).map_err(malformed)?;
        if version != VERSION {
            refuse!("it has version {version}, and this oxccl reads version {VERSION}");
        }
        let file: Self = serde_json::from_str(&text).map_err(malformed)?;
        file.check().map(|()| file)
    }

    fn check(&self) -> Result<(), FabricError> {
        let (mut hosts, mut networks) = (HashSet::new(), HashMap::new());
        for FabricHost { name: host, ranks, ports } in &self.hosts {
            if !hosts.insert(host) {
                refuse!("it has two hosts named {host:?}");
            } else if ports.is_empty() {
                refuse!("host {host:?} has no port");
            } else if !(1..=MAX_RANKS).contains(ranks) {
                refuse!("host {host:?} has {ranks} ranks, where 1 to {MAX_RANKS} are possible");
            }
            for FabricPort { name, network, .. } in ports {
                if networks.insert((host, name), network).is_some() {
                    refuse!("host {host:?} has two ports named {name:?}");
                }
            }
        }
        if hosts.is_empty() {
            refuse!("it has no host");
        }
        let mut links = HashSet::new();
        for FabricLink { from, to, .. } in &self.links {
            let network = |(host, port): &(String, String)| match networks.get(&(host, port)) {
                Some(&&network) => Ok(network),
                None => refuse!("a link names port {port:?} of host {host:?}, which is not listed"),
            };
            if network(from)? != network(to)? || from.0 == to.0 {
                refuse!("the link from {from:?} to {to:?} does not join two hosts of one network");
            } else if !links.insert((from, to)) {
                refuse!("it has the link from {from:?} to {to:?} twice");
            }
        }
        Ok(())
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has only names and numbers") + "\n"
    }

    /// Equal for files that say the same.
    pub fn digest(&self) -> String {
        blake3::hash(self.to_json().as_bytes()).to_hex()[..16].into()
    }

    /// Fails unless it has a host of this name, with or without an address.
    pub fn check_host(&self, name: &str) -> Result<(), FabricError> {
        let bare = |host: &FabricHost| host.name.rsplit_once('@').is_some_and(|it| it.0 == name);
        match self.hosts.iter().any(|host| host.name == name || bare(host)) {
            true => Ok(()),
            false => Err(self.lacks(name)),
        }
    }

    fn lacks(&self, name: &str) -> FabricError {
        FabricError(format!(
            "it is for other hosts: it has {}, but not {name}; run `oxccl check -o FILE` on these",
            listed(self.hosts.iter().map(|host| &host.name))
        ))
    }

    /// The graph of all its hosts, with their ranks on host memory.
    pub fn graph(&self) -> PortGraph {
        let nic = |port: &FabricPort| StatedNic {
            name: port.name.clone(),
            megabits: port.megabits,
            attachment: Attachment::Unknown,
            is_optional: false,
            distance: Distance::Local,
        };
        let state = |host: &FabricHost| Statement {
            nics: host.ports.iter().map(nic).collect(),
            paired: None,
        };
        let statements: Vec<_> = self.hosts.iter().map(state).collect();
        let hosts = self.hosts.iter().enumerate();
        let of_rank =
            hosts.flat_map(|(number, host)| std::iter::repeat_n(number, host.ranks as usize));
        let cluster = Cluster::new(of_rank.clone());
        let stated = StatedPorts::new(&cluster, of_rank.map(|host| &statements[host]).collect());
        let names: Vec<_> = self.hosts.iter().map(|host| host.name.as_str()).collect();
        stated.graph_of(self, &names).expect("a file has its own hosts and ports")
    }

    /// Gives each stated port what the file says of it, and the limits between them.
    pub(super) fn apply(
        &self,
        stated: &StatedPorts,
        names: &[&str],
    ) -> Result<(Vec<Port>, BTreeMap<PortPair, u32>), FabricError> {
        let by_name: HashMap<_, _> = self.hosts.iter().map(|it| (it.name.as_str(), it)).collect();
        let find = |(name, qualified): (&&str, String)| {
            by_name.get(&*qualified).or(by_name.get(name)).copied().ok_or_else(|| self.lacks(name))
        };
        let hosts = names.iter().zip(stated.qualified(names)).map(find);
        let hosts = hosts.collect::<Result<Vec<_>, _>>()?;
        let port_names = stated.names();
        let found = stated.ports.iter().zip(&port_names).map(|(&(host, _), name)| {
            hosts[host as usize].ports.iter().find(|port| port.name == *name)
        });
        let found: Vec<_> = found.collect();
        for (rank, nics) in (0..).zip(&stated.nics) {
            if nics.iter().all(|&port| found[port as usize].is_none()) {
                let host = hosts[stated.cluster.host_of(rank) as usize];
                refuse!(
                    "it gives host {} the ports {}, but the settings of rank {rank} allow only {}",
                    host.name,
                    listed(host.ports.iter().map(|port| &port.name)),
                    listed(nics.iter().map(|&port| &port_names[port as usize]))
                );
            }
        }
        // A port that is broken or not in the file gets a network of its own.
        let working = found.iter().map(|port| port.filter(|port| port.megabits > 0));
        let networks =
            working.clone().enumerate().map(|(at, it)| it.map(|it| it.network).ok_or(at));
        let ports = stated.ports.iter().zip(port_names).zip(working.zip(numbered(networks)));
        let ports = ports.map(|((&(host, _), name), (found, network))| Port {
            host,
            name,
            megabits: found.map_or(LEFT_OUT, |port| port.megabits),
            network,
        });
        let ports: Vec<_> = ports.collect();
        let indexes: HashMap<_, _> = (ports.iter().zip(0..))
            .map(|(port, index)| ((&hosts[port.host as usize].name, &port.name), index))
            .collect();
        let limit = |FabricLink { from, to, megabits }: &FabricLink| {
            let [from, to] = [from, to].map(|(host, port)| indexes.get(&(host, port)).copied());
            Some((PortPair { from: from?, to: to? }, *megabits))
        };
        let limits = self.links.iter().filter_map(limit).collect();
        Ok((ports, limits))
    }
}

impl PortGraph {
    /// Whether a fabric file lacks this port, or says that it is broken.
    pub fn is_left_out(&self, port: u32) -> bool {
        self.is_measured() && !self.leads_out(port) && self.port(port).megabits == LEFT_OUT
    }
}

impl StatedPorts<'_> {
    /// Each host's name with the address of its first port, which tells containers apart.
    pub fn qualified(&self, names: &[&str]) -> Vec<String> {
        let qualify = |(host, name): (&super::Host, &&str)| {
            let first = self.nic(self.nics[host.rank_at(0) as usize][0]);
            first.attachment.address().map_or_else(|| (*name).into(), |it| format!("{name}@{it}"))
        };
        self.cluster.hosts().iter().zip(names).map(qualify).collect()
    }
}

fn listed<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let more = names.len().saturating_sub(MAX_LISTED);
    let shown = names.take(MAX_LISTED).map(String::as_str).collect::<Vec<_>>().join(", ");
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}
