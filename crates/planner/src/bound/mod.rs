//! What no plan can beat.

mod flow;
mod prices;
mod transfers;
mod trees;

use oxccl_plan::{Collective, Shape};

use crate::graph::{FAR, ShortestPaths};
use crate::{Error, Graph, Rate};
use flow::Network;
use trees::{broadcast_cut, partition_cut};

/// With more ranks, pricing the trees of a graph with a bus would take seconds.
const MAX_PRICED_RANKS: u32 = 64;

/// The highest rate that any plan could have, and why.
#[derive(Clone, Debug)]
pub struct Bound {
    pub rate: Rate,
    /// The links that set the rate, in words: "the links into ranks 0-7".
    pub cut: String,
    /// Has one chunk to a segment.
    pub(crate) shape: Shape,
    pub(crate) proof: Cut,
}

impl Bound {
    pub fn collective(&self) -> Collective {
        self.shape.collective
    }
}

/// Bounds a collective. `root` counts only if it is rooted.
pub fn bound(graph: &Graph, collective: Collective, root: u32) -> Result<Bound, Error> {
    bound_within(graph, collective, root, 24 << 20)
}

/// The same after looking at about `work` links. With too few, a bound from prices is too high.
pub(crate) fn bound_within(
    graph: &Graph,
    collective: Collective,
    root: u32,
    work: usize,
) -> Result<Bound, Error> {
    let (ranks, root) = (graph.ranks(), if collective.is_rooted() { root } else { 0 });
    let shape = Shape { collective, ranks, chunks_per_segment: 1, root };
    match () {
        _ if collective == Collective::Custom => return Err(Error::Custom),
        _ if ranks < 2 => return Err(Error::NoTraffic),
        _ if root >= ranks => return Err(Error::NoSuchRoot { root, ranks }),
        _ => check_reach(graph, shape)?,
    }
    let mut cutter = Cutter::new(graph);
    let needs_prices = !cutter.forwards.is_exact && ranks <= MAX_PRICED_RANKS;
    let mut cut = |collective| cutter.narrowest(Shape { collective, ..shape }, &graph.capacities);
    let proof = match cut(collective) {
        Some(cut) if needs_prices => narrowed_by_prices(graph, shape, cut, work),
        Some(cut) => cut,
        None => {
            let guesses = [Collective::AllGather, Collective::ReduceScatter];
            prices::cut(
                graph,
                shape,
                &guesses.into_iter().filter_map(cut).collect::<Vec<_>>(),
                work,
            )
        }
    };
    let numerator = proof.capacity(&graph.capacities) * u128::from(shape.widest_segments());
    let rate = Rate { numerator, denominator: proof.demand.into() };
    Ok(Bound { rate, cut: proof.sides.describe(), shape, proof })
}

/// An all-reduce also holds a broadcast and a reduce, which are narrower where links differ by direction.
fn narrowed_by_prices(graph: &Graph, shape: Shape, cut: Cut, work: usize) -> Cut {
    let parts = match shape.collective {
        Collective::AllReduce => &[shape.collective, Collective::Broadcast, Collective::Reduce][..],
        _ => &[shape.collective],
    };
    parts.iter().fold(cut, |cut, &collective| {
        let priced =
            prices::cut(graph, Shape { collective, ..shape }, std::slice::from_ref(&cut), work);
        cut.or_narrower(priced, &graph.capacities)
    })
}

fn check_reach(graph: &Graph, shape: Shape) -> Result<(), Error> {
    let is_needed = |from, to| match shape.collective {
        Collective::Broadcast | Collective::Scatter => from == shape.root,
        Collective::Reduce | Collective::Gather => to == shape.root,
        _ => true,
    };
    let arcs = |node| graph.links_from(node).map(|link| (link, graph.links[link].to, 0));
    // Without a root, it is enough that all ranks reach rank 0 and that it reaches them.
    for from in 0..shape.ranks {
        let goal = (from != shape.root).then_some(shape.root as usize);
        let distances = ShortestPaths::new(graph.nodes(), from as usize, goal, arcs).distances;
        let mut targets = (0..shape.ranks).filter(|&to| from == shape.root || to == shape.root);
        if let Some(to) = targets.find(|&to| is_needed(from, to) && distances[to as usize] == FAR) {
            return Err(Error::Unreachable { from, to });
        }
    }
    Ok(())
}

/// A proof: however one chunk of every segment travels, its loads on these limits, each times its
/// price, add up to at least `demand`.
#[derive(Clone, Debug)]
pub(crate) struct Cut {
    pub prices: Vec<(usize, u64)>,
    pub demand: u64,
    sides: Sides,
}

impl Cut {
    fn capacity(&self, capacities: &[u64]) -> u128 {
        self.prices.iter().map(|&(limit, price)| u128::from(price * capacities[limit])).sum()
    }

    fn is_narrower(&self, other: &Self, capacities: &[u64]) -> bool {
        self.demand > 0
            && self.capacity(capacities) * u128::from(other.demand)
                < other.capacity(capacities) * u128::from(self.demand)
    }

    fn or_narrower(self, other: Self, capacities: &[u64]) -> Self {
        if other.is_narrower(&self, capacities) { other } else { self }
    }

    /// Whether limits that carry `slots` chunks each have room here for `chunks` to a segment.
    pub fn admits(&self, slots: &[u64], chunks: u32) -> bool {
        self.capacity(slots) >= u128::from(self.demand) * u128::from(chunks)
    }
}

/// Finds a collective's narrowest cut by maximum flows, for any capacities.
pub(crate) struct Cutter {
    forwards: Network,
    backwards: Network,
}

impl Cutter {
    pub fn new(graph: &Graph) -> Self {
        Self { forwards: Network::new(graph, false), backwards: Network::new(graph, true) }
    }

    /// Gives `None` for all-to-all, which no cut settles.
    pub fn narrowest(&mut self, shape: Shape, capacities: &[u64]) -> Option<Cut> {
        let Self { forwards, backwards } = self;
        let ranks = shape.ranks as usize;
        let (all, root) = (|_| true, |rank| rank == shape.root as usize);
        let others = |rank| !root(rank);
        Some(match shape.collective {
            Collective::AllGather => broadcast_cut(forwards, capacities, ranks, all, all),
            Collective::Broadcast => broadcast_cut(forwards, capacities, ranks, root, others),
            Collective::Gather => broadcast_cut(forwards, capacities, ranks, all, root),
            Collective::ReduceScatter => {
                turned(broadcast_cut(backwards, capacities, ranks, all, all))
            }
            Collective::Reduce => turned(broadcast_cut(backwards, capacities, ranks, root, others)),
            Collective::Scatter => turned(broadcast_cut(backwards, capacities, ranks, all, root)),
            Collective::AllReduce => {
                let cuts = [
                    broadcast_cut(forwards, capacities, ranks, root, others),
                    turned(broadcast_cut(backwards, capacities, ranks, root, others)),
                    partition_cut(forwards, capacities, ranks),
                ];
                cuts.into_iter().reduce(|a, b| a.or_narrower(b, capacities))?
            }
            Collective::AllToAll | Collective::Custom => return None,
        })
    }

    /// The arcs looked at since the last call.
    pub fn take_work(&mut self) -> u64 {
        std::mem::take(&mut self.forwards.work) + std::mem::take(&mut self.backwards.work)
    }
}

/// Gives a cut of the reversed graph as one of the graph itself.
fn turned(mut cut: Cut) -> Cut {
    if let Sides::Into(beyond) = &mut cut.sides {
        beyond.iter_mut().for_each(|side| *side = !*side);
    }
    cut
}

#[derive(Clone, Debug)]
enum Sides {
    /// Says for each rank whether it is on the receiving side.
    Into(Vec<bool>),
    /// Names for each rank one rank of its group.
    Groups(Vec<usize>),
}

impl Sides {
    fn describe(&self) -> String {
        match self {
            Self::Into(beyond) => describe_cut(beyond),
            Self::Groups(names) => {
                let mut ranks: Vec<_> = (0..names.len()).collect();
                ranks.sort_by_key(|&rank| names[rank]);
                let mut groups: Vec<_> = ranks.chunk_by(|&a, &b| names[a] == names[b]).collect();
                groups.sort_by_key(|group| (group.len(), group[0]));
                match groups[..] {
                    [smaller, _] => format!("the links between {} and the rest", list(smaller)),
                    [.., largest] if largest.len() > 1 => format!(
                        "the links between {} groups, such as {}",
                        groups.len(),
                        list(largest)
                    ),
                    _ => "all links together".to_owned(),
                }
            }
        }
    }
}

/// Names the links into the ranks that are marked.
pub fn describe_cut(receives: &[bool]) -> String {
    let (receivers, senders): (Vec<_>, Vec<_>) = (0..receives.len()).partition(|&r| receives[r]);
    match senders.len() < receivers.len() {
        true => format!("the links out of {}", list(&senders)),
        false => format!("the links into {}", list(&receivers)),
    }
}

fn list(ranks: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
    };
    let runs: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, runs.join(", "))
}
