//! Ranks, the one-way links between them, and the switches that links share.

mod cluster;
mod fabric;
mod file;
mod machine;
mod named;
mod outline;

use std::collections::VecDeque;
use std::sync::OnceLock;

use oxccl_plan::topology::HostLayout;

pub use cluster::{Cluster, Gateway, Network};

use crate::{Invalid, ensure};

pub const MAX_RANKS: usize = 512;
const MAX_BANDWIDTH: u32 = 1 << 16;
/// Pairs of a source and a destination, over all switches.
const MAX_SWITCHED_PAIRS: usize = 1 << 21;
/// The distance to a rank that cannot be reached. Sums of a few do not overflow.
pub const FAR: u32 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    pub from: usize,
    pub to: usize,
    pub bandwidth: u32,
}

/// All links from one of `from` to one of `to` together carry `bandwidth` chunks a round.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Switch {
    #[serde(default)]
    pub name: String,
    pub from: Vec<usize>,
    pub to: Vec<usize>,
    pub bandwidth: u32,
}

/// A link or a switch: links that together carry at most `bandwidth` chunks a round.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Limit {
    pub links: Vec<usize>,
    pub bandwidth: u32,
}

#[derive(Clone, Debug)]
pub struct Topology {
    name: String,
    ranks: usize,
    switches: Vec<Switch>,
    /// The ranks on each host, if that has been said.
    hosts: Option<HostLayout>,
    /// What a bandwidth of 1 stands for in Mbit/s, if that is known.
    megabits: Option<u32>,
    /// The links are in the order of their origins.
    pub(crate) links: Vec<Link>,
    /// There is one limit for each link, with the same index, and then one for each switch.
    pub(crate) limits: Vec<Limit>,
    pub(crate) limits_of_link: Vec<Vec<usize>>,
    pub(crate) links_from: Vec<Vec<usize>>,
    pub(crate) links_to: Vec<Vec<usize>>,
    link_of_pair: Vec<Option<u32>>,
    distances: OnceLock<Vec<u32>>,
}

impl Topology {
    /// `bandwidth(from, to)` is 0 where there is no link.
    pub fn new(
        name: impl Into<String>,
        ranks: usize,
        bandwidth: impl Fn(usize, usize) -> u32,
        mut switches: Vec<Switch>,
    ) -> Result<Self, Invalid> {
        check_ranks(ranks)?;
        let mut links = Vec::new();
        let mut link_of_pair = vec![None; ranks * ranks];
        let (mut links_from, mut links_to) = (vec![Vec::new(); ranks], vec![Vec::new(); ranks]);
        for (from, to) in pairs(ranks) {
            let bandwidth = bandwidth(from, to);
            if bandwidth > 0 {
                check_bandwidth(bandwidth, || format!("the link from rank {from} to rank {to}"))?;
                link_of_pair[from * ranks + to] = Some(links.len() as u32);
                links_from[from].push(links.len());
                links_to[to].push(links.len());
                links.push(Link { from, to, bandwidth });
            }
        }
        tidy_switches(&mut switches, ranks)?;
        let alone =
            |(index, link): (_, &Link)| Limit { links: vec![index], bandwidth: link.bandwidth };
        let shared = |switch: &Switch| {
            let pairs = switch
                .from
                .iter()
                .flat_map(|from| switch.to.iter().map(move |to| from * ranks + to));
            let links = pairs.filter_map(|pair| link_of_pair[pair]).map(|link| link as usize);
            Limit { links: links.collect(), bandwidth: switch.bandwidth }
        };
        let limits: Vec<_> =
            links.iter().enumerate().map(alone).chain(switches.iter().map(shared)).collect();
        let mut limits_of_link = vec![Vec::new(); links.len()];
        for (index, limit) in limits.iter().enumerate() {
            limit.links.iter().for_each(|&link| limits_of_link[link].push(index));
        }
        Ok(Self {
            name: name.into(),
            ranks,
            switches,
            hosts: None,
            megabits: None,
            links,
            limits,
            limits_of_link,
            links_from,
            links_to,
            link_of_pair,
            distances: OnceLock::new(),
        })
    }

    /// Says that all ranks are on one host.
    fn on_one_host(self) -> Self {
        Self { hosts: Some(HostLayout::regular(1, self.ranks as u32)), ..self }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub fn megabits(&self) -> Option<u32> {
        self.megabits
    }

    pub fn switches(&self) -> &[Switch] {
        &self.switches
    }

    /// Chunks a round; 0 where there is no link.
    pub fn bandwidth(&self, from: usize, to: usize) -> u32 {
        self.link(from, to).map_or(0, |link| self.links[link].bandwidth)
    }

    /// The least bandwidth of any link or switch.
    pub fn slowest(&self) -> u32 {
        self.limits.iter().map(|limit| limit.bandwidth).min().unwrap_or(1)
    }

    pub(crate) fn link(&self, from: usize, to: usize) -> Option<usize> {
        self.link_of_pair[from * self.ranks + to].map(|link| link as usize)
    }

    pub(crate) fn shared_limits(&self) -> &[Limit] {
        &self.limits[self.links.len()..]
    }

    /// The fewest hops from `rank` to each rank, or [`FAR`].
    pub(crate) fn distances_from(&self, rank: usize) -> &[u32] {
        let all = || (0..self.ranks).flat_map(|origin| self.explore(origin)).collect();
        &self.distances.get_or_init(all)[rank * self.ranks..][..self.ranks]
    }

    fn explore(&self, origin: usize) -> Vec<u32> {
        let mut distances = vec![FAR; self.ranks];
        distances[origin] = 0;
        let (mut queue, mut unseen) = (VecDeque::from([origin]), self.ranks - 1);
        while let Some(rank) = queue.pop_front().filter(|_| unseen > 0) {
            for to in self.links_from[rank].iter().map(|&link| self.links[link].to) {
                if distances[to] == FAR {
                    distances[to] = distances[rank] + 1;
                    queue.push_back(to);
                    unseen -= 1;
                }
            }
        }
        distances
    }

    /// Gives the topology with every link turned round.
    pub(crate) fn reversed(&self) -> Self {
        let turn = |switch: &Switch| Switch {
            from: switch.to.clone(),
            to: switch.from.clone(),
            ..switch.clone()
        };
        let switches = self.switches.iter().map(turn).collect();
        Self::new(&self.name, self.ranks, |from, to| self.bandwidth(to, from), switches)
            .expect("the limits do not depend on direction")
    }

    /// Whether both allow the same plans, whatever their switches' names and order.
    pub(crate) fn same_as(&self, other: &Self) -> bool {
        let sorted = |topology: &Self| {
            let mut limits = topology.shared_limits().to_vec();
            limits.sort_unstable();
            limits
        };
        self.links == other.links && sorted(self) == sorted(other)
    }
}

/// Every ordered pair of two ranks.
fn pairs(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..ranks).flat_map(move |from| (0..ranks).map(move |to| (from, to))).filter(|(a, b)| a != b)
}

fn check_ranks(ranks: usize) -> Result<(), Invalid> {
    ensure!((2..=MAX_RANKS).contains(&ranks), "a topology has 2 to {MAX_RANKS} ranks, not {ranks}");
    Ok(())
}

fn check_bandwidth(bandwidth: u32, owner: impl Fn() -> String) -> Result<(), Invalid> {
    ensure!(
        (1..=MAX_BANDWIDTH).contains(&bandwidth),
        "{} has bandwidth {bandwidth}; expected 1 to {MAX_BANDWIDTH} chunks a round",
        owner()
    );
    Ok(())
}

fn tidy_switches(switches: &mut [Switch], ranks: usize) -> Result<(), Invalid> {
    let mut pairs = 0;
    for (index, Switch { name, from, to, bandwidth }) in switches.iter_mut().enumerate() {
        if name.is_empty() {
            *name = format!("#{index}");
        }
        check_bandwidth(*bandwidth, || format!("switch {name:?}"))?;
        for side in [&mut *from, &mut *to] {
            side.sort_unstable();
            side.dedup();
            let last = side.last().copied().unwrap_or(0);
            ensure!(last < ranks, "switch {name:?} names rank {last}, but there are {ranks} ranks");
        }
        pairs += (from.len() * to.len()).max(1);
        ensure!(
            pairs <= MAX_SWITCHED_PAIRS,
            "switches join more than {MAX_SWITCHED_PAIRS} pairs of ranks"
        );
    }
    Ok(())
}

impl Switch {
    /// The two directions of a port that joins the ranks `inside` to those `outside`.
    pub fn port(name: &str, inside: Vec<usize>, outside: Vec<usize>, bandwidth: u32) -> [Self; 2] {
        let (from, to) = (inside.clone(), outside.clone());
        [
            Self { name: format!("{name} out"), from, to, bandwidth },
            Self { name: format!("{name} in"), from: outside, to: inside, bandwidth },
        ]
    }
}
