//! What ranks state of their NICs, and the graph that follows from that.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::ports::{RankPorts, SPARE_RATIO};
use super::{Cluster, Distance, FabricError, FabricFile, Port, PortGraph};

/// A port that states no speed is taken to have this one, as in NCCL.
const USUAL_MEGABITS: u32 = 10_000;

/// What is known of where a NIC leads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attachment {
    /// It is taken to reach all such NICs, and those that are routed.
    #[default]
    Unknown,
    InfiniBand,
    Subnet {
        address: IpAddr,
        prefix_bits: u8,
        /// Whether it has routes to other subnets.
        is_routed: bool,
    },
}

impl Attachment {
    pub fn address(self) -> Option<IpAddr> {
        if let Self::Subnet { address, .. } = self { Some(address) } else { None }
    }

    pub fn shares_subnet(self, other: Self) -> bool {
        self.subnet().is_some_and(|subnet| other.subnet() == Some(subnet))
    }

    fn subnet(self) -> Option<Network> {
        let Self::Subnet { address, prefix_bits, .. } = self else { return None };
        let (bits, width) = match address {
            IpAddr::V4(address) => (address.to_bits().into(), 32_u8),
            IpAddr::V6(address) => (address.to_bits(), 128),
        };
        let prefix = bits.checked_shr(width.saturating_sub(prefix_bits).into()).unwrap_or(0);
        Some(Network::Subnet { is_ipv4: address.is_ipv4(), prefix, prefix_bits })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatedNic {
    pub name: String,
    /// It is 0 if it is unknown.
    pub megabits: u32,
    pub attachment: Attachment,
    /// One that the user has not asked for counts only on a subnet that it plainly shares.
    pub is_optional: bool,
    /// How far it is from the rank's GPU.
    pub distance: Distance,
}

/// What one rank states of one net.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statement {
    /// There is at least one, and the first is not optional.
    pub nics: Vec<StatedNic>,
    /// The NIC that the rank's GPU is paired with. Ranks on host memory have none.
    pub paired: Option<usize>,
}

/// What routed ports reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Only the port at the same place on other hosts, since clouds give each interface a network.
    ByRail,
    Any,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Network {
    Subnet {
        is_ipv4: bool,
        prefix: u128,
        prefix_bits: u8,
    },
    Routed {
        rail: u32,
    },
    InfiniBand,
    /// The port with this index leads nowhere.
    Alone(usize),
}

/// The NICs of all ranks, as ports of their hosts.
pub struct StatedPorts<'a> {
    pub(super) cluster: &'a Cluster,
    statements: Vec<&'a Statement>,
    /// Each port's host and facts.
    pub(super) ports: Vec<(u32, &'a StatedNic)>,
    /// The port of each NIC of each rank.
    pub(super) nics: Vec<Vec<u32>>,
}

impl<'a> StatedPorts<'a> {
    /// Takes each rank's statement.
    pub fn new(cluster: &'a Cluster, statements: Vec<&'a Statement>) -> Self {
        let (mut ports, mut indexes) = (Vec::new(), HashMap::new());
        let nics = (0..).zip(&statements).map(|(rank, statement)| {
            let (host, all) = (cluster.host_of(rank), &statement.nics);
            let port = |(number, nic): (usize, &'a StatedNic)| {
                // The ports of one device may have one name.
                let namesakes = all[..number].iter().filter(|it| it.name == nic.name).count();
                *indexes.entry((host, &nic.name, namesakes)).or_insert_with(|| {
                    ports.push((host, nic));
                    ports.len() as u32 - 1
                })
            };
            all.iter().enumerate().map(port).collect()
        });
        let nics = nics.collect();
        Self { cluster, statements, ports, nics }
    }

    /// The facts of the port with this index in the graph.
    pub fn nic(&self, port: u32) -> &StatedNic {
        self.ports[port as usize].1
    }

    /// The port's name, followed by a number if an earlier one of its host has that name too.
    pub(super) fn names(&self) -> Vec<String> {
        let mut counts = HashMap::<_, u32>::new();
        let name = |&(host, nic): &(u32, &'a StatedNic)| match *counts
            .entry((host, &nic.name))
            .and_modify(|it| *it += 1)
            .or_insert(1)
        {
            1 => nic.name.clone(),
            number => format!("{}#{number}", nic.name),
        };
        self.ports.iter().map(name).collect()
    }

    /// The graph by addresses and routes. Optional ports are in it only `with_optional`.
    pub fn graph(&self, routing: Routing, with_optional: bool) -> PortGraph {
        let ports = |routes_all| {
            let networks = numbered(self.networks(routing, with_optional, routes_all));
            let port = |((&(host, nic), name), network): ((&(_, &StatedNic), _), _)| {
                let megabits = if nic.megabits == 0 { USUAL_MEGABITS } else { nic.megabits };
                Port { host, name, megabits, network }
            };
            self.ports.iter().zip(self.names()).zip(networks).map(port).collect::<Vec<_>>()
        };
        // Hosts that seem to be apart are joined by means that their tables do not show.
        let stated = Some(ports(false)).filter(|ports| joins_all(self.cluster, ports.iter()));
        self.assign(stated.unwrap_or_else(|| ports(true)))
    }

    /// The graph by a fabric file, in which the hosts have these `names`.
    pub fn graph_of(&self, file: &FabricFile, names: &[&str]) -> Result<PortGraph, FabricError> {
        let (ports, limits) = file.apply(self, names)?;
        Ok(PortGraph { limits, is_measured: true, ..self.assign(ports) })
    }

    fn networks(&self, routing: Routing, with_optional: bool, routes_all: bool) -> Vec<Network> {
        let hosts_by = |key: &dyn Fn(Attachment) -> Option<(Network, Option<IpAddr>)>| {
            let mut hosts = HashMap::<_, BTreeSet<u32>>::new();
            for (host, nic) in &self.ports {
                hosts.entry(key(nic.attachment)).or_default().insert(*host);
            }
            hosts
        };
        let on_subnet = hosts_by(&|it| Some((it.subnet()?, None)));
        // Bridges for containers and virtual machines have one address on every host.
        let at_address = hosts_by(&|it| Some((it.subnet()?, it.address())));
        let private: Vec<_> =
            at_address.iter().filter(|it| it.1.len() > 1).flat_map(|it| it.0).collect();
        let mut rails = vec![0; self.cluster.host_count() as usize];
        let network = |(index, &(host, nic)): (usize, &(u32, &StatedNic))| {
            let subnet = nic.attachment.subnet();
            let spans_all = |it| on_subnet[&Some((it, None))].len() == rails.len();
            match (nic.attachment, subnet) {
                (_, Some(subnet)) if nic.is_optional && with_optional => {
                    let is_private = private.iter().any(|it| it.0 == subnet);
                    if is_private { Network::Alone(index) } else { subnet }
                }
                _ if nic.is_optional => Network::Alone(index),
                (Attachment::InfiniBand, _) => Network::InfiniBand,
                (Attachment::Subnet { is_routed: false, .. }, Some(subnet)) if !routes_all => {
                    subnet
                }
                _ if routing == Routing::Any => Network::Routed { rail: 0 },
                (_, Some(subnet)) if spans_all(subnet) => subnet,
                _ => {
                    rails[host as usize] += 1;
                    Network::Routed { rail: rails[host as usize] }
                }
            }
        };
        let mut networks: Vec<_> = self.ports.iter().enumerate().map(network).collect();
        // A port without routes still reaches those of its subnet that have some.
        let subnets = self.ports.iter().map(|(_, nic)| nic.attachment.subnet());
        let unrouted: Vec<_> = subnets
            .clone()
            .zip(&networks)
            .filter(|it| it.0 == Some(*it.1))
            .map(|it| *it.1)
            .collect();
        let unrouted = std::collections::HashSet::<_>::from_iter(unrouted);
        for (network, subnet) in networks.iter_mut().zip(subnets) {
            if let (Network::Routed { .. }, Some(subnet)) = (*network, subnet)
                && unrouted.contains(&subnet)
            {
                *network = subnet;
            }
        }
        networks
    }

    /// Finds the spare ports, and deals the others out to the ranks.
    fn assign(&self, ports: Vec<Port>) -> PortGraph {
        let mut hosts = HashMap::<u32, BTreeSet<u32>>::new();
        ports.iter().for_each(|port| _ = hosts.entry(port.network).or_default().insert(port.host));
        let leads_out = |port: &Port| hosts[&port.network].len() > 1;
        let mut fastest = vec![0; self.cluster.host_count() as usize];
        for port in ports.iter().filter(|port| leads_out(port)) {
            fastest[port.host as usize] = fastest[port.host as usize].max(port.megabits.into());
        }
        let is_slow =
            |port: &Port| u64::from(port.megabits) * SPARE_RATIO <= fastest[port.host as usize];
        let can_spare = joins_all(self.cluster, ports.iter().filter(|port| !is_slow(port)));
        let is_spare: Vec<_> = ports.iter().map(|port| can_spare && is_slow(port)).collect();

        let is_useful = |port: u32| leads_out(&ports[port as usize]) && !is_spare[port as usize];
        let mut ranks: Vec<_> = (self.nics.iter().zip(&self.statements))
            .map(|(nics, statement)| RankPorts {
                nics: nics.clone(),
                own: nearest(nics, statement, is_useful),
            })
            .collect();
        for host in self.cluster.hosts() {
            let mut sharers = BTreeMap::<_, Vec<_>>::new();
            for &rank in host.ranks() {
                let (rank, ports) = (rank as usize, &ranks[rank as usize]);
                if let Some(paired) = self.statements[rank].paired {
                    sharers.entry(ports.own.clone()).or_default().push((rank, ports.nics[paired]));
                }
            }
            for (near, sharers) in sharers {
                deal(&near, &sharers).for_each(|(rank, own)| ranks[rank].own = own);
            }
        }
        let (cluster, limits) = (self.cluster.clone(), BTreeMap::new());
        let joins_gpus = self.statements[0].paired.is_some();
        let leads_out = ports.iter().map(leads_out).collect();
        PortGraph {
            cluster,
            ports,
            leads_out,
            is_spare,
            ranks,
            limits,
            is_measured: false,
            joins_gpus,
        }
    }
}

/// The nearest of a rank's useful ports or, if it has none, of those that the user asked for.
fn nearest(ports: &[u32], statement: &Statement, is_useful: impl Fn(u32) -> bool) -> Vec<u32> {
    let demerits = |(&port, nic): (&u32, &StatedNic)| {
        (!is_useful(port), !is_useful(port) && nic.is_optional, nic.distance)
    };
    let all = ports.iter().zip(&statement.nics);
    let least = all.clone().map(demerits).min();
    all.filter(|&it| Some(demerits(it)) == least).map(|(&port, _)| port).collect()
}

/// Deals the ports that are `near` to some GPUs out to their ranks, each of which comes with the port
/// that it is paired with. A rank gets that one first, and no port is left over.
fn deal(near: &[u32], sharers: &[(usize, u32)]) -> impl Iterator<Item = (usize, Vec<u32>)> {
    let is_paired = sharers.iter().all(|(_, paired)| near.contains(paired));
    let first = |turn: usize| if is_paired { sharers[turn].1 } else { near[turn % near.len()] };
    let mut hands: Vec<_> = (0..sharers.len()).map(|turn| vec![first(turn)]).collect();
    let rest: Vec<_> = near.iter().filter(|&port| hands.iter().all(|it| it[0] != *port)).collect();
    for (turn, &port) in rest.into_iter().enumerate() {
        hands[turn % sharers.len()].push(port);
    }
    sharers.iter().map(|&(rank, _)| rank).zip(hands)
}

/// Whether data can get from any host to any other over these ports, if need be through third hosts.
fn joins_all<'a>(cluster: &Cluster, ports: impl Iterator<Item = &'a Port>) -> bool {
    let (mut networks_of, mut hosts_on) =
        (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
    for port in ports {
        networks_of.entry(port.host).or_default().push(port.network);
        hosts_on.entry(port.network).or_default().push(port.host);
    }
    let (mut reached, mut open) = (BTreeSet::from([0]), vec![0]);
    while let Some(host) = open.pop() {
        for network in networks_of.remove(&host).unwrap_or_default() {
            let hosts = hosts_on.remove(&network).unwrap_or_default();
            open.extend(hosts.into_iter().filter(|&host| reached.insert(host)));
        }
    }
    reached.len() == cluster.host_count() as usize
}

/// Numbers the keys in the order in which they first come.
pub(super) fn numbered<Key: Eq + Hash>(keys: impl IntoIterator<Item = Key>) -> Vec<u32> {
    let mut numbers = HashMap::new();
    let number = |key| {
        let next = numbers.len() as u32;
        *numbers.entry(key).or_insert(next)
    };
    keys.into_iter().map(number).collect()
}
