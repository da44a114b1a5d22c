//! Trees: reduce towards the root, broadcast away from it.
//!
//! A host's ranks form a subtree under one of them, its *leader*, so that only leaders use the network.

use super::{MAX_ARITY, Seat, after, input, output};
use crate::{Block, Collective, Operand, Step};

/// A leader has children on its own host and on others, and one step takes them all.
pub const MAX_LOCAL_ARITY: u32 = MAX_ARITY / 2;
pub const MAX_NETWORK_ARITY: u32 = MAX_ARITY - MAX_LOCAL_ARITY;

/// A rank's neighbours in one tree, which has a chunk and a channel of the same number.
struct Node {
    tree: u32,
    parent: Option<u32>,
    children: Vec<u32>,
}

impl Node {
    /// From (parent, child) pairs that include all of those with `rank` in them.
    fn new(tree: u32, rank: u32, edges: impl IntoIterator<Item = (u32, u32)>) -> Self {
        let mut node = Self { tree, parent: None, children: Vec::new() };
        for (parent, child) in edges {
            if child == rank {
                node.parent = Some(parent);
            } else if parent == rank {
                node.children.push(child);
            }
        }
        node
    }

    fn link(&self, rank: u32) -> Operand {
        Operand::link(rank, self.tree)
    }

    /// This rank's input and its subtrees' sums.
    fn summands(&self) -> impl Iterator<Item = Operand> {
        [input(self.tree)].into_iter().chain(self.children.iter().map(|&child| self.link(child)))
    }

    /// Where a result goes: on to the children, and into this rank's output.
    fn recipients(&self) -> impl Iterator<Item = Operand> {
        self.children.iter().map(|&child| self.link(child)).chain([output(self.tree)])
    }

    fn steps(&self, collective: Collective) -> Block {
        let parent = self.parent.map(|rank| self.link(rank));
        let up = || Step::new(self.summands(), [parent.unwrap_or(output(self.tree))]);
        let down = || Step::new([parent.unwrap_or(input(self.tree))], self.recipients());
        let steps = match (collective, parent) {
            (Collective::Reduce, _) => vec![up()],
            (Collective::Broadcast, _) => vec![down()],
            (_, Some(_)) => vec![up(), down()],
            (_, None) => vec![Step::new(self.summands(), self.recipients())],
        };
        Block { steps }
    }
}

/// The position of every host's leader, as far as the host has one so high.
fn leading_position(collective: Collective, seat: Seat) -> u32 {
    if collective.is_rooted() { seat.cluster.position_of(seat.root) } else { seat.rail() }
}

/// All-reduce, broadcast or reduce over one tree, filled level by level from the root.
pub fn single(collective: Collective, seat: Seat, arity: u32) -> Block {
    let (cluster, position) = (seat.cluster, leading_position(collective, seat));
    let local_arity = if cluster.host_count() > 1 { arity.min(MAX_LOCAL_ARITY) } else { arity };
    let leader = |place| cluster.host(cluster.host_of(seat.root) + place).rank_at(position);
    let between_hosts = (1..cluster.host_count())
        .map(|place| (leader((place - 1) / arity.min(MAX_NETWORK_ARITY)), leader(place)));
    let within = seat.host().tree(seat.instance, position, local_arity);
    Node::new(0, seat.rank, between_hosts.chain(within)).steps(collective)
}

/// Broadcast or reduce with every rank a child of the root.
pub fn star(collective: Collective, seat: Seat) -> Block {
    let edges = (1..seat.ranks).map(|distance| (seat.root, (seat.root + distance) % seat.ranks));
    Node::new(0, seat.rank, edges).steps(collective)
}

/// Broadcast or reduce along one path that goes through all ranks of a host before it leaves.
pub fn chain(collective: Collective, seat: Seat) -> Block {
    let (cluster, position) = (seat.cluster, leading_position(collective, seat));
    let hosts = (0..cluster.host_count()).map(|at| cluster.host(cluster.host_of(seat.root) + at));
    let path: Vec<_> = hosts.flat_map(|host| host.ring(seat.instance, position)).collect();
    Node::new(0, seat.rank, path.windows(2).map(|pair| (pair[0], pair[1]))).steps(collective)
}

/// What the top of a tree joins, and what hangs below: on a flat cluster single ranks, and otherwise
/// whole hosts under the leaders at `position`.
struct Groups<'a> {
    seat: Seat<'a>,
    position: u32,
}

impl Groups<'_> {
    fn count(&self) -> u32 {
        if self.seat.cluster.is_flat() { self.seat.ranks } else { self.seat.cluster.host_count() }
    }

    fn own(&self) -> u32 {
        let Seat { cluster, rank, .. } = self.seat;
        if cluster.is_flat() { rank } else { cluster.host_of(rank) }
    }

    fn leader(&self, group: u32) -> u32 {
        let cluster = self.seat.cluster;
        if cluster.is_flat() { group } else { cluster.host(group).rank_at(self.position) }
    }

    /// The (parent, child) pairs within this rank's group.
    fn within(&self, number: u32, arity: u32) -> Vec<(u32, u32)> {
        match self.seat.cluster.is_flat() {
            true => Vec::new(),
            false => self.seat.host().tree(number, self.position, arity),
        }
    }
}

/// The second tree is the first with every group moved on by one place, which turns its inner nodes
/// (the even places) into leaves.
pub fn double_all_reduce(seat: Seat) -> Vec<Block> {
    let mut blocks = Vec::new();
    for tree in [0, 1] {
        let number = 2 * seat.instance + tree;
        let groups = Groups { seat, position: number };
        let (count, own) = (groups.count(), groups.leader(groups.own()));
        let (parent, children) =
            in_order_neighbours((groups.own() + count - tree) % count + 1, count);
        let leader = |place: u32| groups.leader((place - 1 + tree) % count);
        let above = parent.map(|place| (leader(place), own));
        let below = children.into_iter().flatten().map(|place| (own, leader(place)));
        let edges = above.into_iter().chain(below).chain(groups.within(number, 1));
        let Block { mut steps } = Node::new(tree, seat.rank, edges).steps(Collective::AllReduce);
        // In a block of its own, the way down does not hold up the next pass on its way up.
        let down = (!seat.cluster.is_flat() && steps.len() == 2).then(|| steps.remove(1));
        blocks.push(Block { steps });
        let down = down.map(|step| after(&blocks, vec![step]));
        blocks.extend(down);
    }
    blocks
}

/// In round `r`, the leaders whose numbers differ in bit `r` swap their sums. Those past the last
/// power of two are children of others. Both of a pair add in the same order, for the same bits.
pub fn doubling_all_reduce(seat: Seat) -> Block {
    let groups = Groups { seat, position: seat.rail() };
    let (own, rounds) = (groups.own(), groups.count().ilog2());
    let adopted = (1 << rounds..groups.count())
        .map(|extra| (groups.leader(extra - (1 << rounds)), groups.leader(extra)));
    let edges = adopted.chain(groups.within(seat.instance, MAX_ARITY - 1));
    let node = Node::new(0, seat.rank, edges);
    if node.parent.is_some() {
        return node.steps(Collective::AllReduce);
    }
    let (mut steps, mut summands) = (Vec::new(), node.summands().collect::<Vec<_>>());
    for round in 0..rounds {
        let partner = node.link(groups.leader(own ^ 1 << round));
        steps.push(Step::new(summands, [partner, output(0)]));
        summands = vec![output(0), partner];
        summands.rotate_left((own >> round & 1) as usize);
    }
    steps.push(Step::new(summands, node.recipients()));
    Block { steps }
}

/// The parent and children of `place` in the binary tree whose in-order walk is `1..=places`, where
/// the height of a node is the number of trailing zeros of its place.
fn in_order_neighbours(place: u32, places: u32) -> (Option<u32>, [Option<u32>; 2]) {
    let parent = (place.trailing_zeros() + 1..=places.ilog2())
        .map(|height| (place >> height | 1) << height)
        .find(|&ancestor| ancestor <= places);
    let mut reaches = (0..place.trailing_zeros()).rev().map(|height| 1 << height);
    let left = reaches.clone().next().map(|reach| place - reach);
    let right = reaches.find(|reach| place + reach <= places).map(|reach| place + reach);
    (parent, [left, right])
}
