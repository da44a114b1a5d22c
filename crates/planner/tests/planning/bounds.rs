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
