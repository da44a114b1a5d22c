//! The bandwidth that a plan's busiest link allows.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use oxccl_plan::{Plan, Shape};

use crate::routes::{MAX_ROUTES_PER_PAIR, Routes};
use crate::{Error, Graph, LinkId};

/// nccl-tests' algorithm bandwidth, as an exact fraction in the unit of a graph's capacities.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub(crate) numerator: u128,
    pub(crate) denominator: u128,
}

impl Rate {
    /// The rate at which a link of `capacity` serves `shape`, if it carries `load` of its chunks.
    pub(crate) fn of_load(shape: Shape, capacity: u64, load: u64) -> Self {
        let chunks = u128::from(shape.widest_segments()) * u128::from(shape.chunks_per_segment);
        Self { numerator: chunks * u128::from(capacity), denominator: load.into() }
    }

    /// The rate that the busiest limit allows, if any has a load.
    pub(crate) fn of_loads(shape: Shape, capacities: &[u64], loads: &[u64]) -> Option<Self> {
        let loaded = capacities.iter().zip(loads).filter(|(_, load)| **load > 0);
        loaded.map(|(&capacity, &load)| Self::of_load(shape, capacity, load)).min()
    }

    /// Rounds down.
    pub fn per_mille_of(self, other: Self) -> u64 {
        (1000 * self.numerator * other.denominator / (self.denominator * other.numerator)) as u64
    }

    /// The numerator and the denominator, which may have common factors.
    pub fn fraction(self) -> (u128, u128) {
        (self.numerator, self.denominator)
    }

    pub fn to_f64(self) -> f64 {
        self.numerator as f64 / self.denominator as f64
    }
}

impl Ord for Rate {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.numerator * other.denominator).cmp(&(other.numerator * self.denominator))
    }
}

impl PartialOrd for Rate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Rate {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Rate {}

/// A link of a plan, as opposed to one of the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Connection {
    pub sender: u32,
    pub receiver: u32,
    pub channel: u32,
}

/// The links of the graph that each connection takes, from its sender through switches to its receiver.
pub type Paths = BTreeMap<Connection, Vec<LinkId>>;

/// The rate of a plan whose connections take `paths`, if its passes overlap perfectly.
pub fn rate(graph: &Graph, plan: &Plan, paths: &Paths) -> Result<Rate, Error> {
    let mut loads = vec![0; graph.capacities.len()];
    for (connection, chunks) in traffic(graph, plan)? {
        let path = paths.get(&connection);
        let path = path.filter(|path| path.iter().all(|&link| graph.is_usable(link as usize)));
        for &link in path.ok_or_else(|| no_path(connection))? {
            graph.links[link as usize].limits.iter().for_each(|&limit| loads[limit] += chunks);
        }
    }
    Rate::of_loads(plan.shape, &graph.capacities, &loads).ok_or(Error::NoTraffic)
}

/// Gives each connection of a plan, the busiest first, the path that it will keep busy the least.
pub fn spread(graph: &Graph, plan: &Plan) -> Result<Paths, Error> {
    let mut traffic: Vec<_> = traffic(graph, plan)?.into_iter().collect();
    traffic.sort_by_key(|&(_, chunks)| Reverse(chunks));
    let routes = Routes::new(graph, MAX_ROUTES_PER_PAIR);
    let mut loads = vec![0; graph.capacities.len()];
    let mut paths = Paths::new();
    for (connection, chunks) in traffic {
        let rate = |&limit: &usize| {
            Rate::of_load(plan.shape, graph.capacities[limit], loads[limit] + chunks)
        };
        // Of two paths with the same bottleneck, the next busiest link decides.
        let rates = |&route: &usize| {
            let mut rates: Vec<_> = routes.limits(route).iter().map(rate).map(Reverse).collect();
            rates.sort_by(|a, b| b.cmp(a));
            rates
        };
        let choices = routes.between(connection.sender as usize, connection.receiver as usize);
        let route = choices.min_by_key(rates).ok_or_else(|| no_path(connection))?;
        routes.limits(route).iter().for_each(|&limit| loads[limit] += chunks);
        paths.insert(connection, routes.path(route));
    }
    Ok(paths)
}

/// The chunks on each connection.
fn traffic(graph: &Graph, plan: &Plan) -> Result<BTreeMap<Connection, u64>, Error> {
    if plan.shape.ranks != graph.ranks() {
        return Err(Error::OtherRanks { plan: plan.shape.ranks, graph: graph.ranks() });
    }
    let mut traffic = BTreeMap::new();
    for (sender, program) in (0..).zip(&plan.programs) {
        for (_, step) in program.steps() {
            for link in step.outgoing() {
                let connection = Connection { sender, receiver: link.peer, channel: link.channel };
                *traffic.entry(connection).or_default() += u64::from(step.count);
            }
        }
    }
    Ok(traffic)
}

fn no_path(connection: Connection) -> Error {
    Error::NoPath { from: connection.sender, to: connection.receiver }
}
