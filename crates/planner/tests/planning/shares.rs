//! How close plans come to their bounds.

use oxccl_plan::Collective::{self, *};
use oxccl_planner::{Graph, Limits, bound, plan};

use crate::checked;
use crate::graphs::*;

fn roomy() -> Limits {
    Limits { chunks: 128, ..Limits::default() }
}

/// The least share, in thousandths.
fn goal(collective: Collective) -> u64 {
    if matches!(collective, AllReduce | AllToAll) { 950 } else { 990 }
}

/// The optima of all-gather, all-reduce and all-to-all in GB/s are those of linear programs.
#[test]
fn known_machines_reach_their_known_optima() {
    let machines = [
        ("a100-2", cluster(&[8; 2], 300, 25, &[]), [346.667, 173.333, 50.0]),
        ("a100-4", cluster(&[8; 4], 300, 25, &[]), [266.667, 133.333, 33.333]),
        ("a100-8", cluster(&[8; 8], 300, 25, &[]), [228.571, 114.286, 28.571]),
        ("h100-2", cluster(&[8; 2], 450, 50, &[]), [533.333, 266.667, 100.0]),
        ("h100-4", cluster(&[8; 4], 450, 50, &[]), [516.129, 258.065, 66.667]),
        ("h100-8", cluster(&[8; 8], 450, 50, &[]), [457.143, 228.571, 57.143]),
        ("a100-4-nic-down", cluster(&[8; 4], 300, 25, &[3]), [233.333, 129.167, 29.167]),
        ("h100-8+3", cluster(&[8, 3], 450, 50, &[]), [206.25, 150.0, 68.75]),
        ("mi250-2", mi250_pair(), [354.133, 177.067, 32.0]),
        ("torus-8x8", torus(8, 50, 0), [203.175, 101.587, 50.0]),
        ("torus-8x8-link-down", torus(8, 50, 1), [152.381, 100.794, 46.875]),
        ("dgx1-link-down", dgx1(8, 1), [114.286, 78.571, 75.0]),
        ("dgx1-5-gpus", dgx1(5, 0), [62.5, 50.0, 62.5]),
    ];
    for (name, graph, optima) in machines {
        for (collective, optimum) in [AllGather, AllReduce, AllToAll].into_iter().zip(optima) {
            let rate = bound(&graph, collective, 0).unwrap().rate.to_f64();
            assert!((rate - optimum).abs() < 0.001, "{name} {collective}: {rate}");
            let (_, share) = checked(&graph, collective, 0, &roomy());
            assert!(share >= goal(collective), "{name} {collective}: {share}");
        }
    }
}

#[test]
fn random_graphs_reach_their_bounds() {
    let mut misses = Vec::new();
    for seed in 0..10 {
        let ranks = [3, 5, 8, 12, 20][seed as usize % 5];
        let graphs = [random(seed, ranks), expander(seed, ranks), uneven_cluster(seed)];
        for (family, graph) in graphs.iter().enumerate() {
            for collective in Collective::ALL.into_iter().filter(|&it| it != Custom) {
                let (_, share) = checked(graph, collective, seed as u32 % graph.ranks(), &roomy());
                if share < goal(collective) {
                    misses.push((seed, family, collective, share));
                }
            }
        }
    }
    assert_eq!(misses, []);
}

#[test]
fn one_way_links_are_used_one_way() {
    let mut ring = Graph::new(5);
    for rank in 0..5 {
        ring.add_link(rank, (rank + 1) % 5, 8);
    }
    for collective in Collective::ALL.into_iter().filter(|&it| it != Custom) {
        assert_eq!(checked(&ring, collective, 2, &roomy()).1, 1000, "{collective}");
    }
}

#[test]
fn plans_have_few_chunks_and_hops_where_few_will_do() {
    let size = |graph: &Graph, collective, tolerance_per_mille| {
        let (planned, _) =
            checked(graph, collective, 0, &Limits { tolerance_per_mille, ..roomy() });
        (planned.plan.shape.chunks_per_segment, planned.depth)
    };
    assert_eq!(size(&cluster(&[8; 4], 300, 25, &[]), AllGather, 10), (1, 2));
    assert_eq!(size(&cabled_ring(), AllReduce, 10), (4, 4));
    assert_eq!(size(&unequal_ports(), AllReduce, 0), (5, 2));
    assert_eq!(size(&unequal_ports(), AllReduce, 200), (1, 2));
    assert_eq!(size(&dgx1(8, 1), AllReduce, 50).0, 3);
}

#[test]
fn tight_limits_still_give_a_sound_plan() {
    let (graph, usual) = (random(3, 9), Limits::default());
    for collective in [AllGather, ReduceScatter, AllReduce, AllToAll] {
        checked(&graph, collective, 0, &Limits { chunks: 1, blocks: 1, channels: 1, ..usual });
        checked(&graph, collective, 0, &Limits { blocks: 3, tolerance_per_mille: 0, ..usual });
        checked(&graph, collective, 0, &Limits { blocks: 4, msccl_blocks: true, ..usual });
        checked(&graph, collective, 0, &Limits { work: 0, ..usual });
    }
    // Two chunks cannot be split as 4 to 1, so both take the fast port.
    assert_eq!(checked(&unequal_ports(), AllReduce, 0, &Limits { chunks: 2, ..usual }).1, 800);
}

#[test]
fn equal_graphs_give_equal_plans() {
    for collective in [AllReduce, AllToAll] {
        let planned = || {
            let graph = expander(7, 10);
            plan(&graph, &bound(&graph, collective, 0).unwrap(), &Limits::default())
        };
        assert_eq!(planned(), planned());
    }
}
