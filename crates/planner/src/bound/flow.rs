//! Maximum flows and minimum cuts on a graph's limits.

use std::collections::{BTreeSet, VecDeque};

use crate::graph::{Graph, Link};

/// More than any flow, and small enough to add to.
pub const UNLIMITED: i64 = i64::MAX / 4;

/// A graph as a flow network, with an arc from a source to each rank and from each to a sink.
///
/// A shared limit becomes one arc that all its links pass. Flow may leave it by any of them, which
/// is exact for a port, and for any other limit can only overstate the flow.
pub struct Network {
    /// Whether the only shared limits are ports, of which a link has at most one at each end.
    pub is_exact: bool,
    ranks: usize,
    /// Arc `a ^ 1` is the reverse of arc `a`. The first four for each rank are its terminals'.
    heads: Vec<usize>,
    limits: Vec<Option<usize>>,
    arcs_from: Vec<Vec<usize>>,
    room: Vec<i64>,
    /// Hops to the sink, along arcs with room.
    levels: Vec<u32>,
    next_arc: Vec<usize>,
    pub work: u64,
}

const UNSEEN: u32 = u32::MAX;

impl Network {
    pub fn new(graph: &Graph, reversed: bool) -> Self {
        let mut members = vec![Vec::new(); graph.capacities.len()];
        let links = || (0..graph.links.len()).filter(|&link| graph.is_usable(link));
        for link in links() {
            graph.links[link].limits[1..].iter().for_each(|&limit| members[limit].push(link));
        }
        let (mut nodes, mut arcs) = (graph.nodes(), BTreeSet::new());
        // For each shared limit, its first node and its place on a link: ports of few senders come
        // first, and those of few receivers last. Of two at one rank, the wider is nearer to it.
        let (mut shared, mut is_exact) = (vec![(0, 0); members.len()], true);
        for (limit, members) in members.iter().enumerate().filter(|(_, links)| !links.is_empty()) {
            let ends = |end: fn(&Link) -> usize| {
                members.iter().map(|&link| end(&graph.links[link])).collect::<BTreeSet<_>>().len()
            };
            let (senders, receivers) = (ends(|link| link.from), ends(|link| link.to));
            let place = match senders <= receivers {
                true => i64::MIN + ((senders as i64) << 32) - members.len() as i64,
                false => i64::MAX - ((receivers as i64) << 32) + members.len() as i64,
            };
            is_exact &= senders.min(receivers) == 1;
            shared[limit] = (nodes, place);
            arcs.insert((nodes, nodes + 1, Some(limit)));
            nodes += 2;
        }
        for link in links() {
            let Link { from, to, limits } = &graph.links[link];
            let mut own = graph.binding_limits(link).first().copied().filter(|&l| l == limits[0]);
            let mut passed: Vec<_> = limits[1..].iter().map(|&limit| shared[limit]).collect();
            passed.sort_by_key(|&(_, place)| place);
            is_exact &= passed.windows(2).all(|pair| pair[0].1 < 0 && pair[1].1 > 0);
            let mut at = *from;
            for (node, place) in passed {
                arcs.insert((at, node, own.take_if(|_| place > 0)));
                at = node + 1;
            }
            arcs.insert((at, *to, own));
        }
        let (source, sink) = (nodes, nodes + 1);
        let terminals = (0..graph.ranks).flat_map(|r| [(source, r, None), (r, sink, None)]);
        let turn = |(from, to, limit)| if reversed { (to, from, limit) } else { (from, to, limit) };
        let (mut heads, mut limits) = (Vec::new(), Vec::new());
        let mut arcs_from = vec![Vec::new(); nodes + 2];
        for (from, to, limit) in terminals.chain(arcs.into_iter().map(turn)) {
            arcs_from[from].push(heads.len());
            arcs_from[to].push(heads.len() + 1);
            heads.extend([to, from]);
            limits.push(limit);
        }
        let (room, levels, next_arc) = (vec![0; heads.len()], Vec::new(), Vec::new());
        let ranks = graph.ranks;
        Self { is_exact, ranks, heads, limits, arcs_from, room, levels, next_arc, work: 0 }
    }

    /// The maximum flow if each limit has `scale` times its capacity, and each rank takes
    /// `terminals(rank).0` from the source and gives `terminals(rank).1` to the sink.
    pub fn flow(
        &mut self,
        capacities: &[u64],
        scale: u64,
        terminals: impl Fn(usize) -> (i64, i64),
    ) -> i64 {
        for (pair, limit) in self.room.chunks_exact_mut(2).zip(&self.limits) {
            pair[0] = limit.map_or(UNLIMITED, |limit| (capacities[limit] * scale) as i64);
            pair[1] = 0;
        }
        for rank in 0..self.ranks {
            (self.room[4 * rank], self.room[4 * rank + 2]) = terminals(rank);
        }
        let (source, mut flow) = (self.arcs_from.len() - 2, 0);
        while self.find_levels(source) {
            self.next_arc.clear();
            self.next_arc.resize(self.arcs_from.len(), 0);
            flow += self.push(source, UNLIMITED);
        }
        flow
    }

    /// After a flow, whether a rank is on the sink's side of the minimum cut nearest the sink.
    pub fn is_beyond_cut(&self, rank: usize) -> bool {
        self.levels[rank] != UNSEEN
    }

    /// The limits on that cut.
    pub fn cut_limits(&self) -> impl Iterator<Item = usize> {
        let crosses = |ends: &[usize]| self.is_beyond_cut(ends[0]) && !self.is_beyond_cut(ends[1]);
        let arcs = self.heads.chunks_exact(2).zip(&self.limits);
        arcs.filter_map(move |(ends, limit)| limit.filter(|_| crosses(ends)))
    }

    /// Searches back from the sink, and says whether it met the source.
    fn find_levels(&mut self, source: usize) -> bool {
        self.levels.clear();
        self.levels.resize(self.arcs_from.len(), UNSEEN);
        self.levels[source + 1] = 0;
        let mut queue = VecDeque::from([source + 1]);
        while let Some(node) = queue.pop_front().filter(|_| self.levels[source] == UNSEEN) {
            self.work += self.arcs_from[node].len() as u64;
            for &arc in &self.arcs_from[node] {
                let tail = self.heads[arc];
                if self.room[arc ^ 1] > 0 && self.levels[tail] == UNSEEN {
                    self.levels[tail] = self.levels[node] + 1;
                    queue.push_back(tail);
                }
            }
        }
        self.levels[source] != UNSEEN
    }

    /// Dinic's blocking flow.
    fn push(&mut self, node: usize, offered: i64) -> i64 {
        let Some(nearer) = self.levels[node].checked_sub(1) else { return offered };
        let mut left = offered;
        while let Some(&arc) = self.arcs_from[node].get(self.next_arc[node]) {
            if self.room[arc] > 0 && self.levels[self.heads[arc]] == nearer {
                let taken = self.push(self.heads[arc], left.min(self.room[arc]));
                self.room[arc] -= taken;
                self.room[arc ^ 1] += taken;
                left -= taken;
                if left == 0 {
                    break;
                }
            }
            self.next_arc[node] += 1;
        }
        offered - left
    }
}
