//! The graphs that the tests plan for.

use oxccl_planner::{Graph, Node};

/// Hosts of so many GPUs on an NVSwitch. Each GPU but those in `down` has a NIC on one network.
pub fn cluster(hosts: &[u32], nvlink: u32, nic: u32, down: &[Node]) -> Graph {
    let mut graph = Graph::new(hosts.iter().sum());
    let (network, mut ranks) = (graph.add_switch("network"), 0..);
    for &gpus in hosts {
        let nvswitch = graph.add_switch("NVSwitch");
        for rank in ranks.by_ref().take(gpus as usize) {
            graph.add_duplex(rank, nvswitch, nvlink);
            graph.add_duplex(rank, network, if down.contains(&rank) { 0 } else { nic });
        }
    }
    graph
}

pub fn cables(ranks: u32, cables: impl IntoIterator<Item = (Node, Node, u32)>) -> Graph {
    let mut graph = Graph::new(ranks);
    for (a, b, capacity) in cables {
        graph.add_duplex(a, b, capacity);
    }
    graph
}

/// The first `down` links are missing.
pub fn torus(side: u32, capacity: u32, down: usize) -> Graph {
    let links = (0..side * side).flat_map(|rank| {
        let (right, below) =
            (rank - rank % side + (rank + 1) % side, (rank + side) % (side * side));
        [(rank, right, capacity), (rank, below, capacity)]
    });
    cables(side * side, links.skip(down))
}

/// The first `gpus` of a DGX-1, less the first `down` of its double links.
pub fn dgx1(gpus: u32, down: usize) -> Graph {
    let cycle = |ranks: [Node; 8], lanes: u32| {
        (0..8).map(move |i| (ranks[i], ranks[(i + 1) % 8], 25 * lanes))
    };
    let links = cycle([0, 1, 3, 2, 6, 7, 5, 4], 2).chain(cycle([0, 2, 1, 5, 6, 4, 7, 3], 1));
    cables(gpus, links.skip(down).filter(|&(a, b, _)| a.max(b) < gpus))
}

/// Each network is a switch, with the ranks that have a port on it and the port's capacity.
pub fn networks(ranks: u32, networks: &[&[(Node, u32)]]) -> Graph {
    let mut graph = Graph::new(ranks);
    for ports in networks {
        let switch = graph.add_switch("switch");
        for &(rank, capacity) in *ports {
            let nic = graph.add_switch("NIC");
            graph.add_duplex(rank, nic, capacity);
            graph.add_duplex(nic, switch, capacity);
        }
    }
    graph
}

/// Ranks and up to four switches, joined by a random tree and by further cables of mixed speeds.
pub fn random(seed: u64, ranks: u32) -> Graph {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut graph = Graph::new(ranks);
    let nodes = (0..random.u32(0..=4)).fold(ranks, |_, _| graph.add_switch("switch") + 1);
    let mut cable = |random: &mut fastrand::Rng, a, b| {
        graph.add_duplex(a, b, [10, 25, 25, 40, 50, 100][random.u32(0..6) as usize]);
    };
    for rank in 1..ranks {
        let other = random.u32(0..rank);
        cable(&mut random, rank, other);
    }
    for _ in 0..random.u32(1..=3) {
        for rank in 0..ranks {
            let to_switch = nodes > ranks && random.bool();
            let other = if to_switch { random.u32(ranks..nodes) } else { random.u32(0..ranks) };
            cable(&mut random, rank, other);
        }
    }
    graph
}

/// Random cycles through all ranks, so that no single rank is the bottleneck.
pub fn expander(seed: u64, ranks: u32) -> Graph {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut links = Vec::new();
    for _ in 0..random.u32(2..=3) {
        let mut order: Vec<_> = (0..ranks).collect();
        random.shuffle(&mut order);
        let capacity = random.u32(1..=4) * 25;
        links.extend((0..order.len()).map(|i| (order[i], order[(i + 1) % order.len()], capacity)));
    }
    cables(ranks, links)
}

/// Two to four hosts that differ in their GPUs and in which NICs work.
pub fn uneven_cluster(seed: u64) -> Graph {
    let mut random = fastrand::Rng::with_seed(seed);
    let hosts: Vec<_> = (0..random.u32(2..=4)).map(|_| random.u32(2..=8)).collect();
    let firsts: Vec<_> = (0..hosts.len()).map(|host| hosts[..host].iter().sum()).collect();
    let can_fail = (0..hosts.iter().sum()).filter(|rank| !firsts.contains(rank));
    let down: Vec<_> = can_fail.filter(|_| random.u32(0..5) == 0).collect();
    cluster(&hosts, 50 * random.u32(1..=9), 25 * random.u32(1..=2), &down)
}

/// Two boxes of 16 MI250 dies, with 50 for each lane of Infinity Fabric and a NIC of 16 for each die.
pub fn mi250_pair() -> Graph {
    let lanes = [
        (0, 1, 4),
        (0, 4, 2),
        (0, 8, 1),
        (1, 5, 1),
        (1, 9, 1),
        (1, 10, 1),
        (2, 3, 4),
        (2, 6, 1),
        (2, 9, 1),
        (2, 10, 1),
        (3, 7, 2),
        (3, 11, 1),
        (4, 5, 4),
        (4, 6, 1),
        (5, 6, 1),
        (5, 7, 1),
        (6, 7, 4),
        (8, 9, 4),
        (8, 12, 2),
        (9, 13, 1),
        (10, 11, 4),
        (10, 14, 1),
        (11, 15, 2),
        (12, 13, 4),
        (12, 14, 1),
        (13, 14, 1),
        (13, 15, 1),
        (14, 15, 4),
    ];
    let links = [0, 16].into_iter().flat_map(|at| lanes.map(|(a, b, n)| (at + a, at + b, 50 * n)));
    let mut graph = cables(32, links);
    let network = graph.add_switch("network");
    for rank in 0..32 {
        graph.add_duplex(rank, network, 16);
    }
    graph
}

/// Four hosts, each cabled to the next.
pub fn cabled_ring() -> Graph {
    let cables = [0, 1, 2, 3].map(|host| [(host, 400), ((host + 1) % 4, 400)]);
    networks(4, &cables.each_ref().map(|cable| &cable[..]))
}

pub fn unequal_ports() -> Graph {
    networks(2, &[&[(0, 400), (1, 400)], &[(0, 100), (1, 100)]])
}

/// Four hosts with two NICs each, but for the first.
pub fn missing_nic() -> Graph {
    let ports = [0, 1, 2, 3].map(|host| (host, 300));
    networks(4, &[&ports, &ports[1..]])
}
