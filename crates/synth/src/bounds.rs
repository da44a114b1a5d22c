//! What no plan can beat. The planner bounds the bandwidth of standard collectives, and counting
//! bounds the rest.

use std::cmp::Ordering;
use std::fmt;

use oxccl_planner::{Bound, describe_cut};

use crate::route::Flow;
use crate::topology::{FAR, Limit, Link};
use crate::{Cost, Topology};

/// Up to so many ranks, every way to cut the ranks in two is tried.
const EXHAUSTIVE_RANKS: usize = 12;
/// Links and targets looked at, over all cuts.
const CUT_WORK: usize = 1 << 25;
const MAX_BOTTLENECKS: usize = 256;

/// A fraction in lowest terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ratio {
    pub(crate) numerator: u64,
    pub(crate) denominator: u64,
}

impl Ratio {
    pub fn new(numerator: u64, denominator: u64) -> Self {
        let common = common_divisor(numerator, denominator);
        Self { numerator: numerator / common, denominator: denominator / common }
    }

    /// Rounds down.
    pub fn per_mille_of(self, other: Self) -> u64 {
        let product = |a: u64, b: u64| u128::from(a) * u128::from(b);
        let whole = product(self.denominator, other.numerator);
        (1000 * product(self.numerator, other.denominator) / whole) as u64
    }

    pub fn to_f64(self) -> f64 {
        self.numerator as f64 / self.denominator as f64
    }
}

pub(crate) fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

impl Ord for Ratio {
    fn cmp(&self, other: &Self) -> Ordering {
        let product = |a: u64, b: u64| u128::from(a) * u128::from(b);
        product(self.numerator, other.denominator).cmp(&product(other.numerator, self.denominator))
    }
}

impl PartialOrd for Ratio {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.denominator {
            1 => write!(f, "{}", self.numerator),
            _ => write!(f, "{}/{}", self.numerator, self.denominator),
        }
    }
}

/// Lower bounds. Plans that reach them need not exist.
#[derive(Clone, Debug)]
pub struct Bounds {
    /// The bounds that hold for one chunk count.
    pub least: Cost,
    /// The bound that holds for any chunk count.
    pub rounds_per_chunk: Ratio,
    /// The links that set `rounds_per_chunk`, in words.
    pub bottleneck: String,
    /// Cuts with no switch on them whose links are all full in a plan with that many rounds.
    pub(crate) full_cuts: Vec<Cut>,
}

/// Says for each rank whether it is on the receiving side.
#[derive(Clone, Debug)]
pub(crate) struct Cut(Vec<bool>);

impl Cut {
    pub fn has(&self, link: &Link) -> bool {
        !self.0[link.from] && self.0[link.to]
    }

    pub fn parts(&self, flow: &Flow) -> bool {
        !self.0[flow.origin] && flow.targets.iter().any(|&target| self.0[target])
    }

    fn reversed(&self) -> Self {
        Self(self.0.iter().map(|side| !side).collect())
    }
}

impl Bounds {
    /// Bounds flows that travel apart, each with the number of its copies. All targets can be reached.
    pub(crate) fn of_flows(topology: &Topology, flows: &[(Flow, u32)], chunks: u32) -> Self {
        let hops = |flow: &Flow| reach(topology, flow).max(flow.targets.len() as u32);
        let volume = flows.iter().map(|(flow, n)| u64::from(hops(flow)) * u64::from(*n)).sum();
        let crossings = |cut: &Cut| {
            flows.iter().filter(|(flow, _)| cut.parts(flow)).map(|(_, n)| u64::from(*n)).sum()
        };
        let mut bounds = Self::count(topology, flows, chunks, volume, crossings);
        bounds.add_delays(topology, flows);
        bounds
    }

    /// Bounds a collective whose largest buffer has so many `segments`, and whose data goes as far as
    /// `flows` do.
    pub(crate) fn of_optimum(
        topology: &Topology,
        flows: &[(Flow, u32)],
        chunks: u32,
        optimum: &Bound,
        segments: u32,
    ) -> Self {
        let (bytes, time) = optimum.rate.fraction();
        let rounds_per_chunk = Ratio::new(time as u64, (bytes / u128::from(segments)) as u64);
        let least = least_cost(topology, flows, chunks, rounds_per_chunk);
        Self { least, rounds_per_chunk, bottleneck: optimum.cut.clone(), full_cuts: Vec::new() }
    }

    /// Counts the rounds that flows which travel apart lose while links fill and drain.
    pub(crate) fn add_delays(&mut self, topology: &Topology, flows: &[(Flow, u32)]) {
        let delayed = late_arrivals(topology, flows).max(slow_growth(topology, flows));
        self.least.rounds = self.least.rounds.max(delayed);
    }

    /// Bounds a scan, whose terms go along `flows`. Its last sum takes a transfer from each other rank.
    pub(crate) fn of_scan(topology: &Topology, flows: &[(Flow, u32)], chunks: u32) -> Self {
        let hops = topology.ranks() - 1;
        let crossings = |cut: &Cut| {
            u64::from(flows.iter().any(|(flow, _)| cut.parts(flow))) * u64::from(chunks)
        };
        Self::count(topology, flows, chunks, hops as u64 * u64::from(chunks), crossings)
    }

    fn count(
        topology: &Topology,
        flows: &[(Flow, u32)],
        chunks: u32,
        volume: u64,
        crossings: impl Fn(&Cut) -> u64,
    ) -> Self {
        let work = flows.iter().map(|(flow, _)| flow.targets.len()).sum::<usize>()
            + 3 * topology.limits.iter().map(|limit| limit.links.len()).sum::<usize>();
        let (mut worst, mut narrowest, mut full_cuts) = (Ratio::new(0, 1), None, Vec::new());
        for cut in cuts(topology).take(CUT_WORK / work.max(1)) {
            let load = crossings(&cut);
            if load == 0 {
                continue;
            }
            let Capacity { chunks: capacity, switched } = capacity(topology, |link| cut.has(link));
            let rounds = Ratio::new(load, capacity);
            if rounds > worst {
                (worst, narrowest, full_cuts) = (rounds, Some(cut.clone()), Vec::new());
            }
            if rounds == worst && !switched && full_cuts.len() < MAX_BOTTLENECKS {
                full_cuts.push(cut);
            }
        }
        let overall = Ratio::new(volume, capacity(topology, |_| true).chunks.max(1));
        if overall > worst {
            (worst, narrowest, full_cuts) = (overall, None, Vec::new());
        }
        let rounds_per_chunk = Ratio::new(worst.numerator, worst.denominator * u64::from(chunks));
        Self {
            least: least_cost(topology, flows, chunks, rounds_per_chunk),
            rounds_per_chunk,
            bottleneck: narrowest
                .map_or_else(|| "all links together".into(), |cut| describe_cut(&cut.0)),
            full_cuts,
        }
    }

    pub(crate) fn rule_out(&self, cost: Cost) -> bool {
        !self.least.fits(cost)
    }
}

fn least_cost(topology: &Topology, flows: &[(Flow, u32)], chunks: u32, pace: Ratio) -> Cost {
    let steps = flows.iter().map(|(flow, _)| reach(topology, flow)).max().unwrap_or(0);
    let rounds = (pace.numerator * u64::from(chunks)).div_ceil(pace.denominator) as u32;
    Cost { chunks, steps, rounds: rounds.max(steps) }
}

/// Hops to the furthest target, or [`FAR`].
fn reach(topology: &Topology, flow: &Flow) -> u32 {
    let distances = topology.distances_from(flow.origin);
    flow.targets.iter().map(|&target| distances[target]).max().unwrap_or(0)
}

/// A chunk from `d` hops away arrives no sooner than in step `d`, and then has to queue.
fn late_arrivals(topology: &Topology, flows: &[(Flow, u32)]) -> u32 {
    let ranks = topology.ranks();
    // For each rank and distance, the chunks that come from there; then those that go that far.
    let mut counts = vec![vec![0u64; ranks]; 2 * ranks];
    for (flow, copies) in flows {
        let distances = topology.distances_from(flow.origin);
        for &target in &flow.targets {
            counts[target][distances[target] as usize] += u64::from(*copies);
        }
        counts[ranks + flow.origin][reach(topology, flow) as usize] += u64::from(*copies);
    }
    let mut least = 0;
    for (counts, links) in counts.iter().zip(topology.links_to.iter().chain(&topology.links_from)) {
        let port = port_capacity(topology, links);
        let mut queue = 0;
        for (distance, &count) in counts.iter().enumerate().skip(1).rev() {
            queue += count;
            if queue > 0 {
                least = least.max(queue.div_ceil(port) as u32 + distance as u32 - 1);
            }
        }
    }
    least
}

/// The last copy of a flow leaves its origin after the others. From then on, each of its holders
/// can make only so many more in a round.
fn slow_growth(topology: &Topology, flows: &[(Flow, u32)]) -> u32 {
    let ports: Vec<_> =
        topology.links_from.iter().map(|links| port_capacity(topology, links)).collect();
    let growth = 1 + ports.iter().max().expect("there are ranks");
    let rounds = |(flow, copies): &(Flow, u32)| {
        let queueing = u64::from(copies - 1) / ports[flow.origin];
        queueing as u32 + (flow.targets.len() as u64).ilog(growth) + 1
    };
    flows.iter().map(rounds).max().unwrap_or(0)
}

/// Gives an upper bound on what `links`, which all meet one rank, carry in a round.
fn port_capacity(topology: &Topology, links: &[usize]) -> u64 {
    let Some(&first) = links.first() else { return 0 };
    let has_all =
        |limit: &&usize| links.iter().all(|&link| topology.limits_of_link[link].contains(limit));
    let shared = topology.limits_of_link[first].iter().filter(has_all);
    let apart = links.iter().map(|&link| u64::from(topology.links[link].bandwidth)).sum();
    shared.map(|&limit| topology.limits[limit].bandwidth.into()).fold(apart, u64::min)
}

struct Capacity {
    chunks: u64,
    /// Whether switches make it less than the sum over the links.
    switched: bool,
}

/// Gives an upper bound on what the chosen links carry in a round: the bandwidth of limits that
/// cover them all.
fn capacity(topology: &Topology, chosen: impl Fn(&Link) -> bool) -> Capacity {
    let own = |link: &Link| if chosen(link) { u64::from(link.bandwidth) } else { 0 };
    let bandwidths: Vec<_> = topology.links.iter().map(own).collect();
    let apart: u64 = bandwidths.iter().sum();
    let load =
        |limit: &Limit, left: &[u64]| limit.links.iter().map(|&link| left[link]).sum::<u64>();
    let mut switches: Vec<_> = topology.shared_limits().iter().collect();
    // The switches that hold back the most come first, and among them those that send.
    switches.sort_by_cached_key(|switch| {
        let links = || switch.links.iter().map(|&link| topology.links[link]);
        let from_one =
            links().all(|link| Some(link.from) == links().next().map(|first| first.from));
        (
            std::cmp::Reverse(Ratio::new(load(switch, &bandwidths), switch.bandwidth.into())),
            !from_one,
        )
    });
    let (mut left, mut chunks) = (bandwidths, apart);
    for switch in switches {
        if let Some(saved @ 1..) = load(switch, &left).checked_sub(switch.bandwidth.into()) {
            chunks -= saved;
            switch.links.iter().for_each(|&link| left[link] = 0);
        }
    }
    Capacity { chunks, switched: chunks < apart }
}

/// The likeliest bottlenecks first: hosts, single ranks, halves, then neighbourhoods.
fn cuts(topology: &Topology) -> Box<dyn Iterator<Item = Cut> + '_> {
    let ranks = topology.ranks();
    let cut = move |receives: &dyn Fn(usize) -> bool| Cut((0..ranks).map(receives).collect());
    if ranks <= EXHAUSTIVE_RANKS {
        return Box::new(
            (1..(1 << ranks) - 1).map(move |set: u32| cut(&|rank| set >> rank & 1 == 1)),
        );
    }
    let prefix = move |size| cut(&|rank| rank < size);
    let hosts = (1..ranks).filter(move |&size| ranks.is_multiple_of(size)).map(prefix);
    let singles = (1..ranks).map(move |single| cut(&|rank| rank == single));
    let balls = (0..ranks).flat_map(move |centre| {
        let distances = topology.distances_from(centre);
        let radius = distances.iter().copied().filter(|&distance| distance < FAR).max();
        (1..radius.unwrap_or(0)).map(move |radius| cut(&|rank| distances[rank] <= radius))
    });
    let both_ways = |cut: Cut| [cut.reversed(), cut];
    Box::new(hosts.chain(singles).chain((2..ranks).map(prefix)).chain(balls).flat_map(both_ways))
}
