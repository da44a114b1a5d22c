//! Trees: reduce towards the root, broadcast away from it.
//!
//! A host's ranks form a subtree under one of them, its *leader*, so that only leaders use the network.

use std::collections::HashMap;

use super::descriptor::*;
use super::load::Model;
use super::{Algorithm, Builtin, MAX_ARITY, RankView, after, holding, input, one_block, output};
use crate::Collective::{AllReduce, Broadcast, Reduce};
use crate::cost::{Load, Traffic};
use crate::topology::{Cluster, Host};
use crate::{Block, Collective, Operand, Step};

/// A leader has children on its own host and on others, and one step takes them all.
const MAX_LOCAL_ARITY: u32 = MAX_ARITY / 2;
pub const MAX_NETWORK_ARITY: u32 = MAX_ARITY - MAX_LOCAL_ARITY;
/// A GPU of a sparse host has about so many neighbours.
const SPARSE_ARITY: u32 = 4;

/// One tree is filled level by level from the root.
pub static TREE: Descriptor = Descriptor {
    name: "tree",
    serves: &[
        (AllReduce, ANY_RANKS, single),
        (Broadcast, ANY_RANKS, single),
        (Reduce, ANY_RANKS, single),
    ],
    in_rank_order: &[],
    family: Family::Tree,
    chosen: Chosen::Anywhere,
    peers: Peers::Tree,
    layout: |_| Layout { chunks: 1, blocks: 1, channels: 1, scratch: Scratch::None },
    max_instances: None,
    merges: None,
    load,
};

/// Two binary trees each take half of the data. A rank is an inner node of at most one.
pub static DOUBLE_TREE: Descriptor = Descriptor {
    name: "doubletree",
    serves: &[(AllReduce, TWO_OR_MORE, double_all_reduce)],
    in_rank_order: &[],
    family: Family::Tree,
    chosen: Chosen::Anywhere,
    peers: Peers::Tree,
    layout: |it| {
        let blocks = if it.cluster.is_flat() { 2 } else { 4 };
        Layout { chunks: 2, blocks, channels: 2, scratch: Scratch::None }
    },
    max_instances: None,
    merges: None,
    load: double_load,
};

/// In recursive doubling, partners swap whole sums in as many rounds as their numbers have bits.
pub static DOUBLING: Descriptor = Descriptor {
    name: "doubling",
    serves: &[(AllReduce, TWO_OR_MORE, doubling_all_reduce)],
    in_rank_order: &[],
    family: Family::Other,
    chosen: Chosen::Anywhere,
    peers: Peers::Tree,
    layout: |_| Layout { chunks: 1, blocks: 1, channels: 1, scratch: Scratch::None },
    max_instances: None,
    merges: Some(doubling_merges),
    load: doubling_load,
};

fn arity(algorithm: Algorithm) -> u32 {
    algorithm.arity().expect("a tree has an arity")
}

/// The levels below the root in a tree that is filled level by level.
pub fn depth(nodes: u64, arity: u64) -> u64 {
    let parent = |node: &u64| Some(node.checked_sub(1)? / arity);
    std::iter::successors(Some(nodes - 1), parent).count() as u64 - 1
}

fn load(model: &Model) -> Load {
    let &Model { builtin, ranks, hosts, largest, phases, .. } = model;
    let tree = |nodes: u64, arity: u64, edges: u64| {
        let inner = phases - 1 + arity.min(nodes.saturating_sub(arity + 1));
        model.traffic(phases * depth(nodes, arity), arity.min(nodes - 1).max(inner), phases * edges)
    };
    let arity = arity(builtin.algorithm);
    let local_arity = match builtin.cluster.is_sparse() {
        true => arity.min(SPARSE_ARITY),
        false if hosts > 1 => arity.min(MAX_LOCAL_ARITY),
        false => arity,
    };
    let network = tree(hosts, arity.min(MAX_NETWORK_ARITY).into(), hosts - 1);
    let local = tree(largest, local_arity.into(), ranks - hosts);
    model.load(local, network, (network.busiest as u64, 1), builtin.collective != AllReduce)
}

fn double_load(model: &Model) -> Load {
    let &Model { ranks, hosts, largest, .. } = model;
    let trees =
        |nodes: u64| model.traffic(2 * u64::from(nodes.ilog2()), nodes.min(4), 4 * (nodes - 1));
    if model.builtin.cluster.is_flat() {
        return model.load(trees(ranks), Traffic::default(), (0, 1), false);
    }
    let chains = model.traffic(2 * (largest - 1), largest.min(4), 4 * (ranks - hosts));
    // The trees have different leaders, where a host has two ranks.
    let busiest = if largest > 1 { (hosts - 1).min(3) } else { hosts.min(4) };
    let network = Traffic { busiest: busiest as f64, ..trees(hosts) };
    model.load(chains, network, (hosts.min(4), largest.min(2)), true)
}

fn doubling_load(model: &Model) -> Load {
    let &Model { builtin, ranks, hosts, largest, .. } = model;
    let swaps = |nodes: u64| {
        let (rounds, extra) = (u64::from(nodes.ilog2()), nodes - (1 << nodes.ilog2()));
        let adopts = extra.min(1);
        model.traffic(rounds + 2 * adopts, rounds + adopts, (rounds << rounds) + 2 * extra)
    };
    if builtin.cluster.is_flat() {
        return model.load(swaps(ranks), Traffic::default(), (0, 1), false);
    }
    let arity = u64::from(if builtin.cluster.is_sparse() { SPARSE_ARITY } else { MAX_ARITY - 1 });
    let local =
        model.traffic(2 * depth(largest, arity), arity.min(largest - 1), 2 * (ranks - hosts));
    model.load(local, swaps(hosts), (swaps(hosts).busiest as u64, 1), false)
}

/// A rank's neighbours in one tree, which has a chunk and a channel of the same number.
pub struct Node {
    tree: u32,
    parent: Option<u32>,
    /// Each child comes with the number of ranks in its subtree.
    children: Vec<(u32, u32)>,
    /// The rank adds its own input after so many of its children's sums.
    pub input_place: usize,
}

impl Node {
    /// `edges` are (parent, child) pairs, and include all of those with `rank` in them or below it. But
    /// a rank may stand for some whose edges are left out, and `members` counts it with those.
    pub fn new(
        tree: u32,
        rank: u32,
        edges: impl IntoIterator<Item = (u32, u32)>,
        members: impl Fn(u32) -> u32,
    ) -> Self {
        let (mut own_parent, mut below) = (None, HashMap::<_, Vec<_>>::new());
        for (parent, child) in edges {
            if child == rank {
                own_parent = Some(parent);
            }
            below.entry(parent).or_default().push(child);
        }
        let with_size = |&child: &u32| {
            let (mut size, mut pending) = (0, vec![child]);
            while let Some(next) = pending.pop() {
                size += members(next);
                pending.extend(below.get(&next).into_iter().flatten());
            }
            (child, size)
        };
        let children = below.get(&rank).into_iter().flatten().map(with_size).collect();
        Self { tree, parent: own_parent, children, input_place: 0 }
    }

    fn link(&self, rank: u32) -> Operand {
        Operand::link(rank, self.tree)
    }

    /// This rank's input and its subtrees' sums.
    fn summands(&self) -> impl Iterator<Item = (Operand, u32)> {
        let subtrees = self.children.iter().map(|&(child, size)| (self.link(child), size));
        let before = subtrees.clone().take(self.input_place);
        before.chain([(input(self.tree), 1)]).chain(subtrees.skip(self.input_place))
    }

    /// Where a result goes: on to the children, and into this rank's output.
    fn recipients(&self) -> impl Iterator<Item = Operand> {
        self.children.iter().map(|&(child, _)| self.link(child)).chain([output(self.tree)])
    }

    pub fn steps(&self, collective: Collective) -> Vec<Step> {
        let parent = self.parent.map(|rank| self.link(rank));
        let up = || holding(self.summands(), [parent.unwrap_or(output(self.tree))]);
        let down = || Step::new([parent.unwrap_or(input(self.tree))], self.recipients());
        match (collective, parent) {
            (Reduce, _) => vec![up()],
            (Broadcast, _) => vec![down()],
            (_, Some(_)) => vec![up(), down()],
            (_, None) => vec![holding(self.summands(), self.recipients())],
        }
    }

    /// In a block of its own, the way down does not hold up the next pass on its way up.
    pub fn add_blocks(&self, collective: Collective, blocks: &mut Vec<Block>) {
        let mut steps = self.steps(collective);
        let down = steps.split_off(1);
        blocks.push(Block { steps });
        if !down.is_empty() {
            blocks.push(after(blocks, down));
        }
    }
}

/// The position of every host's leader, as far as the host has one so high.
fn leading_position(view: RankView) -> u32 {
    if view.collective.is_rooted() { view.cluster.position_of(view.root) } else { view.rail() }
}

/// The ranks that one stands for, in a tree that has only the leaders of other hosts.
pub fn led_by(view: RankView, rank: u32) -> u32 {
    let host = view.cluster.host_of(rank);
    if host == view.cluster.host_of(view.rank) { 1 } else { view.cluster.host(host).size() }
}

fn single(view: RankView) -> Vec<Block> {
    one_block(steps(view, arity(view.algorithm)))
}

/// A rank's steps in one tree of `arity`.
pub fn steps(view: RankView, arity: u32) -> Vec<Step> {
    let (cluster, position) = (view.cluster, leading_position(view));
    let local_arity = if cluster.host_count() > 1 { arity.min(MAX_LOCAL_ARITY) } else { arity };
    let leader = |place| cluster.host(cluster.host_of(view.root) + place).rank_at(position);
    let between_hosts = (1..cluster.host_count())
        .map(|place| (leader((place - 1) / arity.min(MAX_NETWORK_ARITY)), leader(place)));
    let within = view.host().tree(view.instance, position, local_arity);
    Node::new(0, view.rank, between_hosts.chain(within), |it| led_by(view, it))
        .steps(view.collective)
}

/// Broadcasts or reduces with every rank a child of the root.
pub fn star(view: RankView) -> Vec<Block> {
    let edges = (1..view.ranks).map(|distance| (view.root, (view.root + distance) % view.ranks));
    one_block(Node::new(0, view.rank, edges, |_| 1).steps(view.collective))
}

/// Broadcasts or reduces along one path that goes through all ranks of a host before it leaves.
/// Instances cross the network at different ranks, and so through different NICs, unless the root's
/// host is too sparse for its ranks to come in any order.
pub fn chain(view: RankView) -> Vec<Block> {
    let (cluster, home) = (view.cluster, view.cluster.host_of(view.root));
    let rail = if cluster.is_sparse() { 0 } else { view.rail() };
    let path = cluster.ring(view.instance, home, leading_position(view) + rail);
    let size = cluster.host(home).size() as usize;
    let mut within = path[..size].to_vec();
    within.sort_by_key(|&rank| rank != view.root);
    // Sums move towards the root, and so still go the way of the ring.
    if view.collective == Reduce && cluster.host_count() == 1 {
        within[1..].reverse();
    }
    let edges = within.windows(2).chain(path[size - 1..].windows(2)).map(|pair| (pair[0], pair[1]));
    one_block(Node::new(0, view.rank, edges, |_| 1).steps(view.collective))
}

/// What the top of a tree joins, and what hangs below: on a flat cluster single ranks, and otherwise
/// whole hosts under the leaders at `position`.
struct Groups<'a> {
    view: RankView<'a>,
    position: u32,
}

impl Groups<'_> {
    fn count(&self) -> u32 {
        if self.view.cluster.is_flat() { self.view.ranks } else { self.view.cluster.host_count() }
    }

    fn own(&self) -> u32 {
        let RankView { cluster, rank, .. } = self.view;
        if cluster.is_flat() { rank } else { cluster.host_of(rank) }
    }

    fn leader(&self, group: u32) -> u32 {
        let cluster = self.view.cluster;
        if cluster.is_flat() { group } else { cluster.host(group).rank_at(self.position) }
    }

    /// The (parent, child) pairs within this rank's group.
    fn within(&self, number: u32, arity: u32) -> Vec<(u32, u32)> {
        match self.view.cluster.is_flat() {
            true => Vec::new(),
            false => self.view.host().tree(number, self.position, arity),
        }
    }
}

/// The second tree is the first with every group moved on by one place, which turns its inner nodes
/// (the even places) into leaves.
fn double_all_reduce(view: RankView) -> Vec<Block> {
    let mut blocks = Vec::new();
    for tree in [0, 1] {
        let number = 2 * view.instance + tree;
        let groups = Groups { view, position: number };
        let count = groups.count();
        let leader = |place: u32| groups.leader((place - 1 + tree) % count);
        let between = (1..=count).flat_map(|place| {
            in_order_children(place, count).map(move |child| (leader(place), leader(child)))
        });
        let edges = between.chain(groups.within(number, 1));
        let node = Node::new(tree, view.rank, edges, |it| led_by(view, it));
        match view.cluster.is_flat() {
            true => blocks.push(Block { steps: node.steps(AllReduce) }),
            false => node.add_blocks(AllReduce, &mut blocks),
        }
    }
    blocks
}

/// In round `r`, the leaders whose numbers differ in bit `r` swap their sums. Those past the last
/// power of two are children of others. Both of a pair add in the same order, for the same bits.
fn doubling_all_reduce(view: RankView) -> Vec<Block> {
    let groups = Groups { view, position: view.rail() };
    let (own, rounds) = (groups.own(), groups.count().ilog2());
    let adopted = (1 << rounds..groups.count())
        .map(|extra| (groups.leader(extra - (1 << rounds)), groups.leader(extra)));
    let edges = adopted.chain(groups.within(view.instance, MAX_ARITY - 1));
    let node = Node::new(0, view.rank, edges, |it| led_by(view, it));
    if node.parent.is_some() {
        return one_block(node.steps(AllReduce));
    }
    let (mut steps, mut summands) = (Vec::new(), node.summands().collect::<Vec<_>>());
    for (round, held) in (0..).zip(doubling_rounds(view.cluster)) {
        let partner = node.link(groups.leader(own ^ 1 << round));
        steps.push(holding(summands, [partner, output(0)]));
        let part = own as usize >> round;
        summands = vec![(output(0), held[part]), (partner, held[part ^ 1])];
        summands.rotate_left(part & 1);
    }
    steps.push(holding(summands, node.recipients()));
    one_block(steps)
}

/// For each round, the ranks in each of the different sums that are swapped. Partners lie side by side.
fn doubling_rounds(cluster: &Cluster) -> impl Iterator<Item = Vec<u32>> {
    let mut held = match cluster.is_flat() {
        true => vec![1; cluster.ranks() as usize],
        false => cluster.hosts().iter().map(Host::size).collect(),
    };
    let adopted = held.split_off(1 << held.len().ilog2());
    held.iter_mut().zip(adopted).for_each(|(own, extra)| *own += extra);
    let next = |held: &Vec<u32>| Some(held.chunks(2).map(|pair| pair.iter().sum()).collect());
    std::iter::successors(Some(held), next).take_while(|held| held.len() > 1)
}

fn doubling_merges(builtin: &Builtin) -> Merges {
    doubling_rounds(&builtin.cluster).flat_map(|held| held.as_chunks().0.to_vec()).collect()
}

/// The children of `place` in the binary tree whose in-order walk is `1..=places`, where the height of
/// a node is the number of trailing zeros of its place.
fn in_order_children(place: u32, places: u32) -> impl Iterator<Item = u32> {
    let mut reaches = (0..place.trailing_zeros()).rev().map(|height| 1 << height);
    let left = reaches.clone().next().map(|reach| place - reach);
    let right = reaches.find(|reach| place + reach <= places).map(|reach| place + reach);
    left.into_iter().chain(right)
}
