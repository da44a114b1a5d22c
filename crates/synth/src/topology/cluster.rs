//! Several equal hosts on a network.

use oxccl_plan::topology::HostLayout;

use super::{Switch, Topology, check_ranks};
use crate::{Invalid, ensure};

/// A network card: the rank of each host that sends through it, and the one that receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gateway {
    pub sender: usize,
    pub receiver: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Network {
    /// Each gateway reaches its counterpart on every other host, through a port of its own.
    Relay(Vec<Gateway>),
    /// Every rank has a link of its own to every remote rank.
    FullyConnected,
    /// Every rank reaches every remote rank, through the one port of its host.
    HubAndSpoke,
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub(crate) host: Topology,
    /// The gateways that stitching uses.
    pub(crate) gateways: Vec<Gateway>,
    pub(crate) whole: Topology,
}

impl Cluster {
    /// Host `h` has the ranks from `h * host.ranks()` on. `bandwidth` is that of a network link
    /// or port.
    pub fn new(
        host: Topology,
        hosts: usize,
        network: &Network,
        bandwidth: u32,
    ) -> Result<Self, Invalid> {
        let size = host.ranks();
        let ranks = size.saturating_mul(hosts);
        ensure!(hosts >= 2, "a cluster has at least 2 hosts");
        check_ranks(ranks)?;
        let gateways = match network {
            Network::Relay(gateways) => gateways.clone(),
            _ => (0..size).map(|rank| Gateway { sender: rank, receiver: rank }).collect(),
        };
        ensure!(!gateways.is_empty(), "a relay network needs a gateway");
        for (index, gateway @ Gateway { sender, receiver }) in gateways.iter().enumerate() {
            let last = sender.max(receiver);
            ensure!(*last < size, "a gateway names rank {last}, but a host has {size} ranks");
            ensure!(
                !gateways[..index].contains(gateway),
                "gateway {sender}:{receiver} is given twice"
            );
        }

        let mut switches = Vec::new();
        for index in 0..hosts {
            let here = |rank: &usize| index * size + rank;
            let name = |part: &str| format!("host {index} {part}");
            switches.extend(host.switches().iter().map(|switch| Switch {
                name: name(&switch.name),
                from: switch.from.iter().map(here).collect(),
                to: switch.to.iter().map(here).collect(),
                bandwidth: switch.bandwidth,
            }));
            let (local, remote): (Vec<_>, Vec<_>) =
                (0..ranks).partition(|rank| rank / size == index);
            match network {
                Network::FullyConnected => {}
                Network::HubAndSpoke => {
                    switches.extend(Switch::port(&name("port"), local, remote, bandwidth))
                }
                Network::Relay(_) => {
                    let like = |rank| remote.iter().copied().filter(|r| r % size == rank).collect();
                    for (card, Gateway { sender, receiver }) in gateways.iter().enumerate() {
                        let sides = [
                            ("out", vec![here(sender)], like(*receiver)),
                            ("in", like(*sender), vec![here(receiver)]),
                        ];
                        switches.extend(sides.map(|(side, from, to)| Switch {
                            name: name(&format!("gateway {card} {side}")),
                            from,
                            to,
                            bandwidth,
                        }));
                    }
                }
            }
        }
        let link = |from: usize, to: usize| {
            let (sender, receiver) = (from % size, to % size);
            match network {
                _ if from / size == to / size => host.bandwidth(sender, receiver),
                Network::Relay(_) if !gateways.contains(&Gateway { sender, receiver }) => 0,
                _ => bandwidth,
            }
        };
        let whole = Topology::new(format!("{hosts}x{}", host.name()), ranks, link, switches)?;
        let hosts = Some(HostLayout::regular(hosts as u32, size as u32));
        Ok(Self { host, gateways, whole: Topology { hosts, ..whole } })
    }

    /// Joins hosts as such machines usually are: through a NIC for each GPU if they have that many,
    /// and otherwise through one, as an NDv2 is. A `bandwidth` is in the unit of the host's links.
    pub fn usual(host: Topology, hosts: usize, bandwidth: Option<u32>) -> Result<Self, Invalid> {
        let Some(ratio) = host.nvlink_to_nic().filter(|_| host.hosts.is_some()) else {
            let network = Network::Relay(vec![Gateway { sender: 0, receiver: 1 }]);
            return Self::new(host, hosts, &network, bandwidth.unwrap_or(1));
        };
        let scale = if bandwidth.is_some() { 1 } else { ratio };
        let faster = |it: &Switch| Switch { bandwidth: it.bandwidth * scale, ..it.clone() };
        let (link, switches) = (|a, b| host.bandwidth(a, b) * scale, host.switches.iter());
        let host = Topology::new(host.name(), host.ranks, link, switches.map(faster).collect())?;
        let gateways = (0..host.ranks).map(|rank| Gateway { sender: rank, receiver: rank });
        Self::new(host, hosts, &Network::Relay(gateways.collect()), bandwidth.unwrap_or(1))
    }

    pub fn topology(&self) -> &Topology {
        &self.whole
    }

    pub(crate) fn reversed(&self) -> Self {
        let turn = |g: &Gateway| Gateway { sender: g.receiver, receiver: g.sender };
        let gateways = self.gateways.iter().map(turn).collect();
        Self { host: self.host.reversed(), gateways, whole: self.whole.reversed() }
    }
}
