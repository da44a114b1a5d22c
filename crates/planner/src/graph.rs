//! Ranks, switches and the links between them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A rank, by its number, or a switch.
pub type Node = u32;
/// Links are numbered from 0 in the order in which they were added.
pub type LinkId = u32;

/// The distance to a node that cannot be reached.
pub(crate) const FAR: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Link {
    pub from: usize,
    pub to: usize,
    /// Its own limit, and then those that it shares.
    pub limits: Vec<usize>,
}

/// Data may pass through any switch, but through a rank only if that rank relays it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Graph {
    pub(crate) ranks: usize,
    switches: Vec<String>,
    pub(crate) links: Vec<Link>,
    /// A *limit* is a link, or a set of links, that carries at most so much.
    pub(crate) capacities: Vec<u64>,
    /// For each node, the links that leave it.
    links_from: Vec<Vec<usize>>,
}

impl Graph {
    /// Starts a graph whose nodes `0..ranks` are the ranks.
    pub fn new(ranks: u32) -> Self {
        let ranks = ranks as usize;
        let links_from = vec![Vec::new(); ranks];
        Self { ranks, switches: Vec::new(), links: Vec::new(), capacities: Vec::new(), links_from }
    }

    pub fn add_switch(&mut self, name: impl Into<String>) -> Node {
        self.switches.push(name.into());
        self.links_from.push(Vec::new());
        self.nodes() as Node - 1
    }

    /// Adds a one-way link. One with no capacity is never used.
    pub fn add_link(&mut self, from: Node, to: Node, capacity: u32) -> LinkId {
        let (from, to) = (from as usize, to as usize);
        assert!(from.max(to) < self.nodes(), "a link joins nodes of its own graph");
        self.links_from[from].push(self.links.len());
        self.links.push(Link { from, to, limits: vec![self.capacities.len()] });
        self.capacities.push(capacity.into());
        self.links.len() as LinkId - 1
    }

    pub fn add_duplex(&mut self, a: Node, b: Node, capacity: u32) -> [LinkId; 2] {
        [self.add_link(a, b, capacity), self.add_link(b, a, capacity)]
    }

    /// Says that `links` together carry at most `capacity`.
    pub fn share(&mut self, links: impl IntoIterator<Item = LinkId>, capacity: u32) {
        for link in links {
            self.links[link as usize].limits.push(self.capacities.len());
        }
        self.capacities.push(capacity.into());
    }

    pub fn ranks(&self) -> u32 {
        self.ranks as u32
    }

    pub fn ends(&self, link: LinkId) -> (Node, Node) {
        let link = &self.links[link as usize];
        (link.from as Node, link.to as Node)
    }

    pub fn capacity(&self, link: LinkId) -> u32 {
        self.capacities[self.links[link as usize].limits[0]] as u32
    }

    pub fn name(&self, node: Node) -> String {
        match (node as usize).checked_sub(self.ranks) {
            Some(switch) => self.switches[switch].clone(),
            None => format!("rank {node}"),
        }
    }

    pub(crate) fn nodes(&self) -> usize {
        self.links_from.len()
    }

    pub(crate) fn is_usable(&self, link: usize) -> bool {
        let link = &self.links[link];
        link.from != link.to && link.limits.iter().all(|&limit| self.capacities[limit] > 0)
    }

    pub(crate) fn links_from(&self, node: usize) -> impl Iterator<Item = usize> {
        self.links_from[node].iter().copied().filter(|&link| self.is_usable(link))
    }

    /// The limits of a link, less its own if one that it shares is as tight.
    pub(crate) fn binding_limits(&self, link: usize) -> &[usize] {
        let limits = &self.links[link].limits;
        let is_tight = |&shared: &usize| self.capacities[shared] <= self.capacities[limits[0]];
        &limits[usize::from(limits[1..].iter().any(is_tight))..]
    }
}

/// The shortest paths from one node.
pub(crate) struct ShortestPaths {
    pub distances: Vec<u64>,
    /// The nodes that were reached, nearest first and without the origin, each with the arc into it.
    pub arrivals: Vec<(usize, usize)>,
}

impl ShortestPaths {
    /// `arcs` gives the number, end and length of each arc that leaves a node. The search ends at
    /// `goal`, and leaves the distances beyond it unsettled.
    pub fn new<Arcs: Iterator<Item = (usize, usize, u64)>>(
        nodes: usize,
        origin: usize,
        goal: Option<usize>,
        mut arcs: impl FnMut(usize) -> Arcs,
    ) -> Self {
        let (mut distances, mut arrivals) = (vec![FAR; nodes], Vec::with_capacity(nodes));
        distances[origin] = 0;
        // The goal goes before other nodes at its distance.
        let mut queue = BinaryHeap::from([Reverse((0, true, origin, 0))]);
        while let Some(Reverse((distance, goes_on, node, arc))) = queue.pop() {
            if distance > distances[node] {
                continue;
            }
            if node != origin {
                arrivals.push((node, arc));
            }
            if !goes_on {
                break;
            }
            for (arc, to, length) in arcs(node) {
                if distance + length < distances[to] {
                    distances[to] = distance + length;
                    queue.push(Reverse((distance + length, Some(to) != goal, to, arc)));
                }
            }
        }
        Self { distances, arrivals }
    }
}
