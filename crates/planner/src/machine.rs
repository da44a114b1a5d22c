//! The graph of a communicator's hosts, NVLinks and ports.

use std::collections::BTreeMap;
use std::sync::Arc;

use oxccl_plan::topology::{Cluster, Host, PortGraph, PortPair, Relays};

use crate::{Connection, Graph, LinkId, Node};

/// Mbit/s each way. An NVLink has carried 25 GB/s from Volta to Hopper.
const NVLINK: u32 = 200_000;
/// A GPU's PCIe link, as the cost model has it.
const PCIE: u32 = 96_000;
/// Memory is taken to be this many times faster than its host's NICs, so that it never sets the bound.
const MEMORY_OVER_NICS: u32 = 16;

/// The NVLinks between the GPUs of one host, by their ranks' positions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NvLinks {
    /// The links from each GPU straight to each other.
    pub direct: Vec<Vec<u32>>,
    /// Each GPU's links to the NVSwitches.
    pub switched: Vec<u32>,
}

impl NvLinks {
    fn join(&self, a: usize, b: usize) -> bool {
        self.direct[a][b] > 0 || self.switched[a].min(self.switched[b]) > 0
    }

    /// Whether they lead from any GPU to any other, if need be through a third.
    pub fn reach_all(&self) -> bool {
        let (mut reached, mut next) = (vec![0], 0);
        while let Some(&from) = reached.get(next) {
            let is_new = |&to: &usize| self.join(from, to) && !reached.contains(&to);
            let found: Vec<_> = (0..self.switched.len()).filter(is_new).collect();
            reached.extend(found);
            next += 1;
        }
        reached.len() == self.switched.len()
    }

    /// Whether some pairs of GPUs are better joined than others.
    pub fn are_uneven(&self) -> bool {
        let pairs = (0..self.switched.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        let mut links =
            pairs.map(|(a, b)| (self.direct[a][b], self.switched[a].min(self.switched[b])));
        links.next().is_some_and(|first| links.any(|other| other != first))
    }
}

/// What joins the ranks of a communicator. Capacities are in Mbit/s.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    /// The links that a plan should use.
    pub graph: Graph,
    /// The same links, and those that a built-in may fall back on: PCIe beside NVLinks, the NICs of
    /// other GPUs, and a management network.
    pub(crate) whole: Graph,
    cluster: Cluster,
    ports: Option<Arc<PortGraph>>,
    relays: Option<Relays>,
    links: BTreeMap<(Node, Node), LinkId>,
    /// For each host, its NVSwitch and then its memory or PCIe.
    switches: Vec<[Node; 2]>,
    /// For each port, the node that sends and the one that receives.
    port_nodes: Vec<[Node; 2]>,
    /// A port that has a slow or broken link sends past its network's node, on a link to each other port.
    networks: BTreeMap<u32, Node>,
}

impl Machine {
    /// `nvlinks` has an entry for each host, or is empty for ranks on host memory. `ports` is there if
    /// there are several hosts.
    pub fn new(cluster: &Cluster, ports: Option<Arc<PortGraph>>, nvlinks: &[NvLinks]) -> Self {
        let graph = Graph::new(cluster.ranks());
        let (links, switches, port_nodes, networks) = Default::default();
        let mut machine = Self {
            whole: graph.clone(),
            graph,
            cluster: cluster.clone(),
            relays: ports.as_deref().and_then(Relays::new),
            ports: ports.clone(),
            links,
            switches,
            port_nodes,
            networks,
        };
        let all_ports = ports.iter().flat_map(|graph| graph.ports());
        let fastest = all_ports.map(|port| port.megabits).max().unwrap_or(PCIE);
        let most =
            (0..cluster.ranks()).filter_map(|rank| Some(ports.as_ref()?.nics_of(rank).len()));
        let memory = fastest.saturating_mul(MEMORY_OVER_NICS * most.max().unwrap_or(1) as u32);
        for (number, host) in cluster.hosts().iter().enumerate() {
            machine.add_host(number, host, nvlinks.get(number), memory);
        }
        if let Some(ports) = &ports {
            machine.add_ports(ports);
        }
        machine
    }

    fn add_switch(&mut self, name: String) -> Node {
        self.whole.add_switch(name.clone());
        self.graph.add_switch(name)
    }

    fn add_link(&mut self, from: Node, to: Node, capacity: u32, is_spare: bool) {
        if capacity > 0 {
            self.whole.add_link(from, to, capacity);
            let link = self.graph.add_link(from, to, if is_spare { 0 } else { capacity });
            self.links.insert((from, to), link);
        }
    }

    fn add_host(&mut self, number: usize, host: &Host, nvlinks: Option<&NvLinks>, memory: u32) {
        let (shared, capacity) =
            if nvlinks.is_some() { ("PCIe", PCIE) } else { ("memory", memory) };
        let switches =
            ["NVSwitch", shared].map(|it| self.add_switch(format!("host {number}'s {it}")));
        self.switches.push(switches);
        let is_spare = host.size() == 1 || nvlinks.is_some_and(NvLinks::reach_all);
        for (position, &rank) in host.ranks().iter().enumerate() {
            let switched = nvlinks.map_or(0, |it| it.switched[position] * NVLINK);
            for (switch, capacity, is_spare) in
                [(switches[0], switched, false), (switches[1], capacity, is_spare)]
            {
                self.add_link(rank, switch, capacity, is_spare);
                self.add_link(switch, rank, capacity, is_spare);
            }
            let direct = nvlinks.iter().flat_map(|it| &it.direct[position]);
            for (&peer, &links) in host.ranks().iter().zip(direct) {
                self.add_link(rank, peer, links * NVLINK, false);
            }
        }
    }

    fn add_ports(&mut self, graph: &PortGraph) {
        let mut members = BTreeMap::<u32, Vec<u32>>::new();
        for (number, port) in (0..).zip(graph.ports()) {
            // Two nodes for each way hold the port's own limit between them, and let nothing turn round in it.
            let name = format!("host {}'s {}", port.host, port.name);
            let [inner_out, out, into, inner_in] = [(); 4].map(|()| self.add_switch(name.clone()));
            self.add_link(inner_out, out, port.megabits, false);
            self.add_link(into, inner_in, port.megabits, false);
            self.port_nodes.push([out, into]);
            members.entry(port.network).or_default().push(number);
            let ranks = graph.cluster().host(port.host).ranks().iter();
            for &rank in ranks.filter(|&&rank| graph.nics_of(rank).contains(&number)) {
                let is_spare = !graph.ports_of(rank).contains(&number);
                self.add_link(rank, inner_out, port.megabits, is_spare);
                self.add_link(inner_in, rank, port.megabits, is_spare);
            }
        }
        for (network, ports) in members {
            let node = self.add_switch(format!("network {network}"));
            self.networks.insert(network, node);
            let speed = |port| graph.port(port).megabits;
            for &from in &ports {
                let [out, into] = self.port_nodes[from as usize];
                self.add_link(node, into, speed(from), false);
                let others =
                    ports.iter().filter(|&&to| graph.port(to).host != graph.port(from).host);
                let pairs = others.map(|&to| PortPair { from, to });
                if pairs.clone().all(|pair| graph.megabits(pair) == speed(from).min(speed(pair.to)))
                {
                    self.add_link(out, node, speed(from), false);
                    continue;
                }
                for pair in pairs {
                    let [_, into] = self.port_nodes[pair.to as usize];
                    self.add_link(out, into, graph.megabits(pair), false);
                }
            }
        }
    }

    /// The links that a connection takes unless it is given ports of its own.
    pub(crate) fn usual_path(&self, connection: Connection) -> Option<Vec<LinkId>> {
        let Connection { sender, receiver, channel } = connection;
        let relays = self.relays.iter().flat_map(|it| it.between(sender, receiver, channel));
        let ranks: Vec<_> = [sender].into_iter().chain(relays).chain([receiver]).collect();
        let hops = ranks.windows(2).map(|hop| self.hop(hop[0], hop[1], channel));
        Some(hops.collect::<Option<Vec<_>>>()?.concat())
    }

    fn hop(&self, from: u32, to: u32, channel: u32) -> Option<Vec<LinkId>> {
        let along = |nodes: &[Node]| {
            nodes.windows(2).map(|ends| self.links.get(&(ends[0], ends[1])).copied()).collect()
        };
        let host = self.cluster.host_of(from);
        if host == self.cluster.host_of(to) {
            let switches = self.switches[host as usize].into_iter();
            let direct: Option<Vec<_>> = along(&[from, to]);
            return direct.or_else(|| switches.filter_map(|it| along(&[from, it, to])).next());
        }
        let graph = self.ports.as_ref()?;
        let pair = graph.pair(from, to, channel)?;
        let (out, into) =
            (self.port_nodes[pair.from as usize][0], self.port_nodes[pair.to as usize][1]);
        let network = self.networks[&graph.port(pair.from).network];
        let network = self.links.contains_key(&(out, network)).then_some(network);
        let nodes = [from, out - 1, out].into_iter().chain(network).chain([into, into + 1, to]);
        along(&Vec::from_iter(nodes))
    }

    /// The ports of a connection that takes `path`, if it leaves its host.
    pub(crate) fn ports_on(&self, connection: Connection, path: &[LinkId]) -> Option<PortPair> {
        let find = |side: usize| {
            let mut nodes = path.iter().map(|&link| self.graph.ends(link).1);
            nodes.find_map(|node| self.port_nodes.binary_search_by_key(&node, |it| it[side]).ok())
        };
        let leaves =
            self.cluster.host_of(connection.sender) != self.cluster.host_of(connection.receiver);
        leaves.then_some(PortPair { from: find(0)? as u32, to: find(1)? as u32 })
    }
}
