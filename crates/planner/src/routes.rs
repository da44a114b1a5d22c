//! The ways from one rank to another that pass only switches.

use std::collections::VecDeque;
use std::ops::Range;

use crate::{Graph, LinkId};

pub const MAX_ROUTES_PER_PAIR: usize = 16;

/// Routes are numbered in the order of their senders, and then of their receivers.
pub struct Routes {
    pub ranks: usize,
    /// The sender and the receiver of each route.
    pub ends: Vec<(usize, usize)>,
    /// For each rank, the routes that end there.
    pub into: Vec<Vec<usize>>,
    /// For each rank, the routes that start there.
    pub out_of: Vec<Vec<usize>>,
    first_of_pair: Vec<usize>,
    links: Lists,
    limits: Lists,
}

impl Routes {
    /// Finds all routes, or for a pair with over `most` those that have the least in common.
    pub fn new(graph: &Graph, most: usize) -> Self {
        let ranks = graph.ranks;
        let mut routes = Self {
            ranks,
            ends: Vec::new(),
            into: vec![Vec::new(); ranks],
            out_of: vec![Vec::new(); ranks],
            first_of_pair: vec![0],
            links: Lists::default(),
            limits: Lists::default(),
        };
        let mut uses = vec![0; graph.links.len()];
        for sender in 0..ranks {
            for (receiver, paths) in paths_from(graph, sender).into_iter().enumerate() {
                for path in most_diverse(graph, paths, most, &mut uses) {
                    routes.out_of[sender].push(routes.ends.len());
                    routes.into[receiver].push(routes.ends.len());
                    routes.ends.push((sender, receiver));
                    routes.limits.push(path.iter().flat_map(|&link| graph.binding_limits(link)));
                    routes.links.push(&path);
                }
                routes.first_of_pair.push(routes.ends.len());
            }
        }
        routes
    }

    pub fn between(&self, sender: usize, receiver: usize) -> Range<usize> {
        let pair = sender * self.ranks + receiver;
        self.first_of_pair[pair]..self.first_of_pair[pair + 1]
    }

    pub fn limits(&self, route: usize) -> &[usize] {
        self.limits.get(route)
    }

    pub fn path(&self, route: usize) -> Vec<LinkId> {
        self.links.get(route).iter().map(|&link| link as LinkId).collect()
    }
}

/// The paths to each rank, shortest first. Only so many pass through each switch.
fn paths_from(graph: &Graph, sender: usize) -> Vec<Vec<Vec<usize>>> {
    let mut found = vec![Vec::new(); graph.ranks];
    let mut visits = vec![0; graph.nodes()];
    let mut queue = VecDeque::from([(sender, Vec::new())]);
    while let Some((node, path)) = queue.pop_front() {
        for link in graph.links_from(node) {
            let to = graph.links[link].to;
            if path.iter().any(|&earlier: &usize| graph.links[earlier].from == to) {
                continue;
            }
            let longer = || [&path[..], &[link]].concat();
            if to < graph.ranks {
                found[to].push(longer());
            } else if visits[to] < MAX_ROUTES_PER_PAIR {
                visits[to] += 1;
                queue.push_back((to, longer()));
            }
        }
    }
    found
}

/// Takes in turn the path whose links the chosen ones use the least. `uses` is zero before and after.
fn most_diverse(
    graph: &Graph,
    mut paths: Vec<Vec<usize>>,
    most: usize,
    uses: &mut [u64],
) -> Vec<Vec<usize>> {
    if paths.len() <= most {
        return paths;
    }
    let mut chosen = Vec::new();
    while chosen.len() < most {
        let crowding = |&link: &usize| {
            ((uses[link] + 1) << 32) / graph.capacities[graph.links[link].limits[0]]
        };
        let best = (0..paths.len()).min_by_key(|&at| paths[at].iter().map(crowding).sum::<u64>());
        let path = paths.swap_remove(best.expect("there are more paths than are chosen"));
        path.iter().for_each(|&link| uses[link] += 1);
        chosen.push(path);
    }
    chosen.iter().flatten().for_each(|&link| uses[link] = 0);
    chosen
}

/// Short lists, kept end to end since the search spends its time reading them.
struct Lists {
    items: Vec<usize>,
    starts: Vec<usize>,
}

impl Default for Lists {
    fn default() -> Self {
        Self { items: Vec::new(), starts: vec![0] }
    }
}

impl Lists {
    fn push<'a>(&mut self, list: impl IntoIterator<Item = &'a usize>) {
        self.items.extend(list);
        self.starts.push(self.items.len());
    }

    fn get(&self, index: usize) -> &[usize] {
        &self.items[self.starts[index]..self.starts[index + 1]]
    }
}
