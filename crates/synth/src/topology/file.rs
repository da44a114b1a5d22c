//! Topology files: ours, fabric files, those that msccl-tools saves, and NCCL's.

use std::collections::HashMap;

use oxccl_plan::topology::{Description, FabricFile, HostLayout};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Switch, Topology, check_bandwidth, check_ranks};
use crate::{Invalid, ensure, json};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: IgnoredAny,
    name: Option<String>,
    ranks: usize,
    /// The ranks on each host.
    hosts: Option<Vec<u32>>,
    links: Vec<Link>,
    #[serde(default)]
    switches: Vec<Switch>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Link {
    between: Option<Vec<usize>>,
    from: Option<usize>,
    to: Option<usize>,
    bandwidth: Option<u32>,
}

#[derive(Deserialize)]
struct Tag {
    msccl_type: Option<String>,
    /// Only a fabric file has it.
    net: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct MscclFile {
    name: String,
    /// Indexed by destination, then source.
    links: Vec<Vec<u32>>,
    #[serde(default)]
    switches: Vec<(Vec<usize>, Vec<usize>, u32, String)>,
}

impl Topology {
    /// `name` serves if the file has none.
    pub fn read(file: &[u8], name: &str) -> Result<Self, Invalid> {
        let text = json::decode(file)?;
        if text.trim_start().starts_with('<') {
            let trays = Description::read(file).map_err(|fault| Invalid(fault.to_string()))?;
            let trays: Vec<_> = trays.into_iter().map(|tray| tray.machine.gpus).collect();
            ensure!(
                trays.iter().any(|gpus| !gpus.is_empty()),
                "the file lists no GPU; `oxccl topo --xml` saves one that does"
            );
            return Self::of_trays(name, trays);
        }
        let Tag { msccl_type, net } = json::parse(&text)?;
        match msccl_type.as_deref() {
            None if net.is_some() => {
                let file = FabricFile::read(file).map_err(|fault| Invalid(fault.to_string()))?;
                Self::of_fabric(name, &file)
            }
            None => json::parse_versioned::<File>(&text)?.into_topology(name),
            Some("topology") => json::parse::<MscclFile>(&text)?.into_topology(),
            Some(other) => Err(Invalid(format!("msccl_type is {other:?}, not \"topology\""))),
        }
    }
}

impl File {
    fn into_topology(self, name: &str) -> Result<Topology, Invalid> {
        let ranks = self.ranks;
        check_ranks(ranks)?;
        let mut bandwidths = HashMap::new();
        for (index, link) in self.links.iter().enumerate() {
            let entry = format!("links[{index}]");
            let bandwidth = link.bandwidth.unwrap_or(1);
            check_bandwidth(bandwidth, || entry.clone())?;
            let (sources, destinations) = match link {
                Link { between: Some(ends), from: None, to: None, .. } if ends.len() >= 2 => {
                    (&ends[..], &ends[..])
                }
                Link { between: None, from: Some(from), to: Some(to), .. } => {
                    ensure!(from != to, "{entry} joins rank {from} to itself");
                    (std::slice::from_ref(from), std::slice::from_ref(to))
                }
                _ => {
                    let forms = "\"between\" with two ranks or more, or \"from\" and \"to\"";
                    return Err(Invalid(format!("{entry} needs either {forms}")));
                }
            };
            for (position, rank) in sources.iter().enumerate() {
                ensure!(!sources[..position].contains(rank), "{entry} names rank {rank} twice");
                let last = rank.max(&destinations[position]);
                ensure!(*last < ranks, "{entry} names rank {last}, but there are {ranks} ranks");
            }
            for &from in sources {
                for &to in destinations.iter().filter(|&&to| to != from) {
                    let new = bandwidths.insert((from, to), bandwidth).is_none();
                    ensure!(new, "{entry} repeats the link from rank {from} to rank {to}");
                }
            }
        }
        let bandwidth = |from, to| bandwidths.get(&(from, to)).copied().unwrap_or(0);
        let is_whole = |sizes: &Vec<u32>| {
            !sizes.contains(&0) && sizes.iter().copied().map(u64::from).sum::<u64>() == ranks as u64
        };
        ensure!(
            self.hosts.as_ref().is_none_or(is_whole),
            "\"hosts\" must list the ranks on each host, {ranks} in all"
        );
        let hosts = self.hosts.map(|sizes| HostLayout { sizes, whole_hosts: true });
        let name = self.name.as_deref().unwrap_or(name);
        Ok(Topology { hosts, ..Topology::new(name, ranks, bandwidth, self.switches)? })
    }
}

impl MscclFile {
    fn into_topology(self) -> Result<Topology, Invalid> {
        let ranks = self.links.len();
        for (index, row) in self.links.iter().enumerate() {
            ensure!(row.len() == ranks, "links[{index}] has {} entries, not {ranks}", row.len());
        }
        let switch = |(from, to, bandwidth, name)| Switch { name, from, to, bandwidth };
        let switches = self.switches.into_iter().map(switch).collect();
        Topology::new(self.name, ranks, |from, to| self.links[to][from], switches)
    }
}
