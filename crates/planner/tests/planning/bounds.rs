//! Bounds against exhaustive search, their words and their errors, and the rates of given plans.

use oxccl_plan::Collective::*;
use oxccl_planner::{Error, Graph, Limits, bound, rate, spread};

use crate::checked;
use crate::graphs::*;

/// Every way to give each of so many ranks a group, numbered from 0 without gaps.
fn partitions(ranks: usize) -> Vec<Vec<usize>> {
    (1..ranks).fold(vec![vec![0]], |partitions, _| {
        let longer = |groups: Vec<usize>| {
            let count = groups.iter().max().unwrap() + 1;
            (0..=count).map(move |group| [&groups[..], &[group]].concat())
        };
        partitions.into_iter().flat_map(longer).collect()
    })
}

#[test]
fn bounds_are_the_least_over_all_cuts_and_partitions() {
    for seed in 0..60 {
        let (mut random, ranks) = (fastrand::Rng::with_seed(seed), 6);
        let mut links: Vec<_> = (1..6).map(|a| (a, random.u32(0..a), random.u32(1..9))).collect();
        links.extend((0..6).map(|_| (random.u32(0..6), random.u32(0..6), random.u32(1..9))));
        let (mut gather, mut reduce, mut exchange) = (f64::MAX, f64::MAX, f64::MAX);
        for groups in partitions(ranks).into_iter().skip(1) {
            let cut =
                links.iter().filter(|link| groups[link.0 as usize] != groups[link.1 as usize]);
            let capacity = cut.map(|link| f64::from(link.2)).sum::<f64>();
            let (last, size) = (*groups.iter().max().unwrap(), groups.iter().sum::<usize>() as f64);
            reduce = reduce.min(capacity / last as f64);
            if last == 1 {
                gather = gather.min(6.0 * capacity / size.max(6.0 - size));
                exchange = exchange.min(6.0 * capacity / (size * (6.0 - size)));
            }
        }
        let graph = cables(6, links);
        let found = |collective| bound(&graph, collective, 0).unwrap().rate.to_f64();
        assert_eq!([found(AllGather), found(ReduceScatter)], [gather; 2], "seed {seed}");
        assert_eq!(found(AllReduce), reduce, "seed {seed}");
        assert!(found(AllToAll) <= 1.01 * exchange, "seed {seed}");
    }
}

#[test]
fn a_bound_names_its_cut() {
    let cut = |graph: &Graph, collective| bound(graph, collective, 0).unwrap().cut;
    let hosts = cluster(&[8; 4], 300, 25, &[11]);
    assert_eq!(cut(&hosts, AllGather), "the links into ranks 8-15");
    assert_eq!(cut(&hosts, ReduceScatter), "the links out of ranks 8-15");
    assert_eq!(cut(&hosts, AllReduce), "the links between 4 groups, such as ranks 24-31");
    assert_eq!(cut(&hosts, AllToAll), "the links between ranks 8-15 and the rest");
    assert_eq!(cut(&cabled_ring(), AllReduce), "all links together");
}

#[test]
fn links_that_share_a_limit_count_once() {
    let mut graph = Graph::new(4);
    let links: Vec<_> = (1..4).map(|rank| graph.add_duplex(0, rank, 10)).collect();
    graph.share(links.iter().map(|&[out, _]| out), 12);
    assert_eq!(bound(&graph, Scatter, 0).unwrap().rate.to_f64(), 16.0);
    assert_eq!(bound(&graph, Gather, 0).unwrap().rate.to_f64(), 40.0);
    assert_eq!(checked(&graph, Scatter, 0, &Limits::default()).1, 1000);
}

#[test]
fn a_bus_counts_every_transfer_on_it() {
    let mut graph = Graph::new(4);
    let pairs = (0..4).flat_map(|a| (0..a).map(move |b| (a, b)));
    let links: Vec<_> = pairs.flat_map(|(a, b)| graph.add_duplex(a, b, 100)).collect();
    graph.share(links, 12);
    let optima = [
        (AllGather, 4.0),
        (ReduceScatter, 4.0),
        (AllReduce, 2.0),
        (AllToAll, 4.0),
        (Broadcast, 4.0),
        (Reduce, 4.0),
        (Gather, 16.0),
        (Scatter, 16.0),
    ];
    for (collective, optimum) in optima {
        assert_eq!(bound(&graph, collective, 1).unwrap().rate.to_f64(), optimum, "{collective}");
        assert_eq!(checked(&graph, collective, 1, &Limits::default()).1, 1000, "{collective}");
    }
}

/// No plan may beat its bound, and one that comes near shows that the bound is tight.
#[test]
fn most_plans_come_near_the_bounds_of_graphs_with_buses() {
    let mut shares = Vec::new();
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut links: Vec<_> = (1..6).map(|a| (a, random.u32(0..a), random.u32(1..9))).collect();
        links.extend((0..6).map(|_| (random.u32(0..6), random.u32(0..6), random.u32(1..9))));
        let mut graph = cables(6, links);
        for _ in 0..2 {
            let capacity = random.u32(1..9);
            graph.share((0..22).filter(|_| random.bool()), capacity);
        }
        for collective in [AllGather, ReduceScatter, Broadcast, Reduce, Gather, Scatter] {
            shares.push(checked(&graph, collective, 2, &Limits::default()).1);
        }
        checked(&graph, AllReduce, 0, &Limits { work: 1 << 20, ..Limits::default() });
    }
    shares.sort_unstable();
    assert!(shares[shares.len() / 10] >= 950, "{shares:?}");
}

/// It has too many ranks for prices, so the flows alone must find the cut.
#[test]
fn a_port_within_a_port_is_not_bypassed() {
    let mut graph = Graph::new(70);
    let links: Vec<_> = (1..70).map(|rank| graph.add_duplex(0, rank, 1000)).collect();
    for way in 0..2 {
        graph.share(links.iter().map(|pair| pair[way]), 1000);
        graph.share(links[..2].iter().map(|pair| pair[way]), 2);
    }
    for collective in [Scatter, Gather] {
        assert_eq!(bound(&graph, collective, 0).unwrap().rate.to_f64(), 70.0);
    }
}

#[test]
fn what_has_no_bound_says_why() {
    let mut graph = cables(3, [(0, 1, 1), (1, 2, 0)]);
    let error = |graph: &Graph, collective, root| bound(graph, collective, root).err();
    assert_eq!(error(&graph, AllGather, 0), Some(Error::Unreachable { from: 0, to: 2 }));
    graph.add_link(1, 2, 1);
    assert_eq!(error(&graph, AllToAll, 0), Some(Error::Unreachable { from: 2, to: 0 }));
    assert_eq!(error(&graph, Broadcast, 0), None);
    assert_eq!(error(&graph, Reduce, 2), None);
    assert_eq!(error(&graph, Reduce, 3), Some(Error::NoSuchRoot { root: 3, ranks: 3 }));
    assert_eq!(error(&graph, Custom, 0), Some(Error::Custom));
    assert_eq!(error(&Graph::new(1), AllReduce, 0), Some(Error::NoTraffic));
}

#[test]
fn a_plan_for_one_graph_is_judged_on_another() {
    let ring = checked(&cabled_ring(), AllReduce, 0, &Limits::default()).0.plan;
    let on = |graph: &Graph| Ok(rate(graph, &ring, &spread(graph, &ring)?)?.to_f64());
    assert_eq!(on(&missing_nic()), Ok(200.0));
    let ports = [0, 1, 2, 3].map(|host| (host, 300));
    assert_eq!(on(&networks(4, &[&ports, &ports])), Ok(400.0));
    let line = cables(4, [(0, 1, 1), (1, 2, 1), (2, 3, 1)]);
    assert_eq!(on(&line), Err(Error::NoPath { from: 0, to: 3 }));
    assert_eq!(on(&unequal_ports()), Err(Error::OtherRanks { plan: 4, graph: 2 }));
}
