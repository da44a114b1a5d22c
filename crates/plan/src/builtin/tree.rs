//! Trees: reduce towards the root, broadcast away from it.

use super::{Seat, input, output};
use crate::{Block, Collective, Operand, Step};

/// A rank's neighbours in one tree, which has a chunk and a channel of the same number.
struct Node {
    tree: u32,
    parent: Option<u32>,
    children: Vec<u32>,
}

impl Node {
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

/// All-reduce, broadcast or reduce over one tree, filled level by level from the root.
pub fn single(collective: Collective, seat: Seat, arity: u32) -> Block {
    let position = seat.behind(seat.root);
    let rank_at = |position: u32| (position + seat.root) % seat.ranks;
    let first_child = position * arity + 1;
    let node = Node {
        tree: 0,
        parent: position.checked_sub(1).map(|earlier| rank_at(earlier / arity)),
        children: (first_child..seat.ranks.min(first_child + arity)).map(rank_at).collect(),
    };
    node.steps(collective)
}

/// The second tree is the first with every rank moved on by one place, which turns its inner nodes
/// (the even places) into leaves.
pub fn double_all_reduce(seat: Seat) -> [Block; 2] {
    [0, 1].map(|tree| {
        let (parent, children) = in_order_neighbours(seat.behind(tree) + 1, seat.ranks);
        let rank_at = |place: u32| (place - 1 + tree) % seat.ranks;
        let children = children.into_iter().flatten().map(rank_at).collect();
        Node { tree, parent: parent.map(rank_at), children }.steps(Collective::AllReduce)
    })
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
