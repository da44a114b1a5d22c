//! The graph of ports that follows from what ranks state, and the ports that links take.

use std::collections::BTreeMap;

use oxccl_plan::topology::*;

/// Reads `NAME ADDRESS MEGABITS`, with `routed` after it if that is so. Subnets have 24 bits.
fn nic(text: &str, distance: Distance) -> StatedNic {
    let words: Vec<_> = text.split(' ').collect();
    let attachment = words[1].parse().map_or(Attachment::InfiniBand, |address| {
        Attachment::Subnet { address, prefix_bits: 24, is_routed: words.len() > 3 }
    });
    let (name, megabits) = (words[0].into(), words[2].parse().unwrap());
    StatedNic { name, megabits, attachment, is_optional: false, distance }
}

/// Hosts with these NICs, and one rank on host memory each.
fn hosts(count: u32, routing: Routing, nics: impl Fn(u32) -> Vec<String>) -> PortGraph {
    let nics = |host| nics(host).iter().map(|it| nic(it, Distance::Local)).collect();
    let all: Vec<_> = (0..count).map(|host| Statement { nics: nics(host), paired: None }).collect();
    StatedPorts::new(&Cluster::regular(count, 1), all.iter().collect()).graph(routing, true)
}

/// Two hosts of two GPUs, each of which is near to half of the NICs.
fn gpus(nics: impl Fn(u32) -> Vec<String>) -> PortGraph {
    let state = |rank: u32| {
        let nics = nics(rank / 2);
        let is_near = |number| number * 2 / nics.len() == rank as usize % 2;
        let place = |(number, text): (_, &String)| {
            nic(text, if is_near(number) { Distance::Switch } else { Distance::System })
        };
        let paired = (0..nics.len()).find(|&number| is_near(number));
        Statement { nics: nics.iter().enumerate().map(place).collect(), paired }
    };
    let all: Vec<_> = (0..4).map(state).collect();
    StatedPorts::new(&Cluster::regular(2, 2), all.iter().collect()).graph(Routing::Any, true)
}

/// How many of the channels take each pair of ports.
fn taken(graph: &PortGraph, from: u32, to: u32, channels: impl Iterator<Item = u32>) -> String {
    let mut counts = BTreeMap::<_, u32>::new();
    for pair in channels.map(|channel| graph.pair(from, to, channel).unwrap()) {
        *counts.entry([pair.from, pair.to].map(|port| &graph.port(port).name)).or_default() += 1;
    }
    let shown = counts.iter().map(|([from, to], count)| format!("{count} {from}>{to}"));
    shown.collect::<Vec<_>>().join(", ")
}

#[test]
fn channels_follow_the_speeds_and_spare_a_management_network() {
    let graph = hosts(2, Routing::ByRail, |h| {
        vec![
            format!("m 10.0.0.{h} 20 routed"),
            format!("a 10.1.0.{h} 100"),
            format!("b 10.2.0.{h} 400"),
        ]
    });
    assert_eq!(taken(&graph, 0, 1, 0..2), "2 b>b");
    assert_eq!(taken(&graph, 1, 0, 0..10), "2 a>a, 8 b>b");
    assert!(graph.is_complete() && !graph.is_regular());
}

#[test]
fn a_ring_of_cables_reaches_only_neighbours_directly() {
    let cables =
        |h: u32| vec![format!("east 10.{h}.1.1 400"), format!("west 10.{}.1.2 400", (h + 3) % 4)];
    let bare = hosts(4, Routing::Any, cables);
    assert_eq!(taken(&bare, 3, 0, 0..2), "2 east>west");
    assert!(bare.reach(0, 2) == Reach::None && !bare.is_complete());
    let managed = |h| [vec![format!("m 10.9.0.{h} 20 routed")], cables(h)].concat();
    let managed = hosts(4, Routing::ByRail, managed);
    assert_eq!([managed.reach(0, 1), managed.reach(0, 2)], [Reach::Direct, Reach::Spare]);
    assert_eq!(taken(&managed, 0, 2, 0..1), "1 m>m");
}

#[test]
fn rails_with_a_subnet_for_each_leaf_are_regular_whether_or_not_their_routes_show() {
    for (routing, routed) in
        [(Routing::ByRail, " routed"), (Routing::ByRail, ""), (Routing::Any, " routed")]
    {
        let rail = |h: u32, rail| format!("r{rail} 10.{rail}.{}.{h} 400{routed}", h / 2);
        let graph = hosts(4, routing, |h| vec![rail(h, 0), rail(h, 1)]);
        assert_eq!(taken(&graph, 0, 3, 0..4), "2 r0>r0, 2 r1>r1");
        assert!(graph.is_regular());
    }
}

#[test]
fn a_slow_network_is_not_spared_where_a_host_has_no_other() {
    let nics =
        |h| [format!("m 10.0.0.{h} 20"), format!("d 10.1.0.{h} 400")][..2 - h as usize / 2].into();
    let graph = hosts(3, Routing::ByRail, nics);
    assert!(graph.is_complete());
    assert_eq!([1, 2].map(|to| taken(&graph, 0, to, 0..40)), ["40 d>d", "40 m>m"]);
}

#[test]
fn a_gpu_uses_all_its_near_nics_and_borrows_one_only_to_reach_another_rail() {
    let switched = gpus(|_| (0..4).map(|n| format!("n{n} ib 400")).collect());
    assert_eq!(taken(&switched, 1, 3, 0..2), "1 n2>n2, 1 n3>n3");
    assert_eq!(taken(&switched, 1, 3, [1, 3].into_iter()), "1 n2>n2, 1 n3>n3");
    assert_eq!(taken(&switched, 0, 3, 0..2), "1 n0>n2, 1 n1>n3");
    assert!(switched.is_regular());
    let rails = gpus(|h| (0..2).map(|n| format!("n{n} 10.{n}.0.{h} 400")).collect());
    assert_eq!([rails.reach(0, 2), rails.reach(0, 3)], [Reach::Direct, Reach::Borrowed]);
    assert_eq!(taken(&rails, 0, 3, 0..2), "2 n1>n1");
    let lenders = rails.borrowed(0).into_iter().map(|port| rails.owner(0, port));
    assert!(lenders.eq([Some(1)]) && switched.borrowed(0).is_empty());
    assert!(!rails.is_complete());
}

#[test]
fn no_hop_of_a_ring_changes_rail() {
    for (hosts, size, first) in [(2, 2, 0), (2, 8, 3), (3, 3, 1), (4, 4, 2), (5, 8, 7)] {
        let cluster = Cluster::regular(hosts, size);
        let mut ring = cluster.ring(first, 0, first);
        for (&from, &to) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            let crosses = cluster.host_of(from) != cluster.host_of(to);
            assert!(!crosses || cluster.position_of(from) == cluster.position_of(to), "{ring:?}");
        }
        ring.sort_unstable();
        assert!(ring.into_iter().eq(0..hosts * size));
    }
}

const FILE: &str = r#"{"version": 1, "net": "IB", "hosts": [
  {"name": "a", "ports": [{"name": "p", "network": 7, "megabits": 400}]},
  {"name": "b", "ports": [{"name": "p", "network": 7, "megabits": 400}]},
  {"name": "c", "ranks": 2, "ports": [{"name": "p", "network": 7, "megabits": 100}]}],
  "links": [{"from": ["a", "p"], "to": ["b", "p"], "megabits": 0}]}"#;

#[test]
fn a_file_gives_speeds_and_broken_links() {
    let file =
        FabricFile::read(format!("\u{feff}{}", FILE.replace('\n', "\r\n")).as_bytes()).unwrap();
    assert_eq!(FabricFile::read(file.to_json().as_bytes()).unwrap(), file);
    let graph = file.graph();
    assert_eq!([graph.reach(0, 1), graph.reach(1, 0)], [Reach::None, Reach::Direct]);
    assert_eq!([graph.pairs(1, 0)[0].1, graph.pairs(0, 3)[0].1], [400, 100]);
    assert!(!graph.is_complete());
}

#[test]
fn a_bad_file_is_refused_with_the_cause() {
    for (good, bad, words) in [
        (r#""version": 1,"#, "", "missing field `version`"),
        (r#""name": "b""#, r#""name": "a""#, r#"two hosts named "a""#),
        (r#""megabits": 100"#, r#""megabits": -1"#, "line 4"),
        (r#""megabits": 100"#, r#""megabit": 100"#, "unknown field `megabit`"),
        (r#""ranks": 2"#, r#""ranks": 0"#, "has 0 ranks"),
        (r#"["b", "p"]"#, r#"["b", "q"]"#, r#"port "q" of host "b""#),
        (r#"["b", "p"]"#, r#"["a", "p"]"#, "does not join two hosts"),
    ] {
        let refusal = FabricFile::read(FILE.replace(good, bad).as_bytes()).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}
