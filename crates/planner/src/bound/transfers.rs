//! The cheapest transfers that a collective can do with, if each pair of ranks has a price.

use oxccl_plan::{Collective, Shape};

/// A sender and a receiver.
type Transfer = (usize, usize);

/// No plan moves one chunk of every segment for less than these transfers cost.
///
/// `cost` must be that of the cheapest path, so that no relay lowers it.
pub fn cheapest(shape: Shape, cost: impl Fn(usize, usize) -> u64) -> Vec<Transfer> {
    let (ranks, root) = (shape.ranks as usize, shape.root as usize);
    let outwards = |root| arborescence(ranks, root, &cost);
    let inwards = |root| {
        let tree = arborescence(ranks, root, &|parent, child| cost(child, parent));
        tree.into_iter().map(|(parent, child)| (child, parent))
    };
    let from = |sender| (0..ranks).map(move |receiver| (sender, receiver));
    match shape.collective {
        Collective::Broadcast => outwards(root),
        Collective::AllGather => (0..ranks).flat_map(outwards).collect(),
        Collective::Reduce => inwards(root).collect(),
        Collective::ReduceScatter => (0..ranks).flat_map(inwards).collect(),
        Collective::Scatter => from(root).collect(),
        Collective::Gather => (0..ranks).map(|sender| (sender, root)).collect(),
        Collective::AllToAll => (0..ranks).flat_map(from).collect(),
        // If the pairs below some price form p groups, a chunk pays that price 2 (p - 1) times. Over
        // all prices, that adds up to twice a minimum spanning tree.
        Collective::AllReduce => {
            let tree = arborescence(ranks, root, &|a, b| cost(a, b).min(cost(b, a)));
            let cheaper = |(a, b)| if cost(a, b) <= cost(b, a) { (a, b) } else { (b, a) };
            tree.into_iter().flat_map(|edge| [cheaper(edge); 2]).collect()
        }
        Collective::Custom => unreachable!("a custom collective has no bound"),
    }
}

/// The cheapest tree from `root` to all other nodes, by the method of Chu, Liu and Edmonds.
fn arborescence(nodes: usize, root: usize, cost: &dyn Fn(usize, usize) -> u64) -> Vec<Transfer> {
    let parent = |child| {
        let others = (0..nodes).filter(|&other| other != child && child != root);
        others.min_by_key(|&other| (cost(other, child), other != root)).unwrap_or(root)
    };
    let mut parents: Vec<_> = (0..nodes).map(parent).collect();
    let (groups, count) = contract_cycles(&parents);
    if count < nodes {
        // An edge into a cycle costs what it adds to the one that it replaces.
        let mut edges = vec![(u64::MAX, (0, 0)); count * count];
        for to in (0..nodes).filter(|&to| to != root) {
            for from in (0..nodes).filter(|&from| groups[from] != groups[to]) {
                let edge = &mut edges[groups[from] * count + groups[to]];
                *edge = (*edge).min((cost(from, to) - cost(parents[to], to), (from, to)));
            }
        }
        for (from, to) in arborescence(count, groups[root], &|a, b| edges[a * count + b].0) {
            let (from, to) = edges[from * count + to].1;
            parents[to] = from;
        }
    }
    (0..nodes).filter(|&child| child != root).map(|child| (parents[child], child)).collect()
}

/// Numbers the nodes so that those on a cycle of parents share a number, and counts the numbers.
fn contract_cycles(parents: &[usize]) -> (Vec<usize>, usize) {
    let (mut groups, mut count) = (vec![0; parents.len()], 0);
    let mut seen = vec![false; parents.len()];
    for mut node in 0..parents.len() {
        let mut walk = Vec::new();
        while !std::mem::replace(&mut seen[node], true) {
            walk.push(node);
            node = parents[node];
        }
        let cycle = walk.iter().position(|&earlier| earlier == node).unwrap_or(walk.len());
        for (at, &node) in walk.iter().enumerate() {
            count += usize::from(at <= cycle);
            groups[node] = count - 1;
        }
    }
    (groups, count)
}
