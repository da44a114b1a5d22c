//! Which plan or built-in a call gets, and how its bytes are divided.

use oxccl_plan::builtin::{Algorithm, Builtin};
use oxccl_plan::catalog::{Entry, Verified};
use oxccl_plan::cost::{Fabric, Medium};
use oxccl_plan::registry::{Offer, Recipe, Rule};
use oxccl_plan::select::{
    BlockLimits, Lists, Origin, Part, PassedOver, Restrictions, Selector, Target,
};
use oxccl_plan::topology::{Cluster, Machine};
use oxccl_plan::{Capacity, Collective, Operand, Placement, Plan, Protocol, ReduceOp};
use oxccl_plan::{DataType, Signature};

const RANKS: u32 = 4;
const CAPACITY: Capacity = Capacity { message_bytes: 4096, scratch_bytes: 1 << 20, blocks: 8 };
const HOST: Target = Target::Host { capacity: CAPACITY };
const GPU: Target = gpu(CAPACITY, 4, 4);

const fn gpu(capacity: Capacity, channels: u32, simple_channels: u32) -> Target {
    let capacities = [capacity; 3];
    Target::Cuda {
        capacities,
        channels,
        simple_channels,
        ring_message_bytes: [capacity.message_bytes; 3],
        code_words: 1 << 20,
        fast_kernels: false,
        multicast: false,
    }
}

fn entry(name: &str, collective: Collective, root: u32, instances: u32) -> Entry {
    entry_of(Algorithm::Ring, name, collective, root, instances)
}

fn entry_of(
    algorithm: Algorithm,
    name: &str,
    collective: Collective,
    root: u32,
    instances: u32,
) -> Entry {
    let cluster = Cluster::one_host(RANKS);
    let builtin = Builtin { algorithm, collective, cluster, root, instances };
    let programs = (0..RANKS).map(|rank| builtin.program(rank)).collect();
    let verified =
        Verified::new(Plan { shape: builtin.shape(), programs }, &[Placement::OutOfPlace]);
    let verified = verified.unwrap().into();
    Entry {
        name: name.into(),
        verified,
        protocol: Protocol::LL,
        bytes: 0..=u64::MAX,
        machine: None,
        layout: None,
    }
}

fn selector(ranks: u32, target: Target, entries: Vec<Entry>) -> Selector {
    let (machine, rules, restrictions) = ("ndv4".into(), vec![], Restrictions::default());
    let local =
        if matches!(target, Target::Host { .. }) { Medium::SharedMemory } else { Medium::NvLink };
    let (cluster, fabric) = (Cluster::one_host(ranks), Fabric::new(local));
    Selector {
        cluster,
        fabric,
        target,
        machine,
        entries,
        rules,
        planned: Vec::new(),
        algorithm: None,
        restrictions,
        strict: false,
    }
}

fn floats(collective: Collective, count: usize) -> Signature {
    Signature::new(collective, count, DataType::F32)
}

#[test]
fn each_reason_passes_a_plan_over() {
    let selector = selector(RANKS, GPU, vec![]);
    let ring = entry("ring", Collective::AllReduce, 0, 1);
    let call = floats(Collective::AllReduce, 100);
    let reason = |entry: &Entry, call: &Signature| selector.consider(entry, call).err();
    assert_eq!(reason(&ring, &call), None);
    assert_eq!(
        reason(&ring, &floats(Collective::AllGather, 100)),
        Some(PassedOver::Collective(Collective::AllReduce))
    );
    assert_eq!(
        reason(&entry("chain", Collective::Reduce, 2, 1), &floats(Collective::Reduce, 100)),
        Some(PassedOver::Root(2))
    );
    assert_eq!(reason(&Entry { machine: Some("ndv4".into()), ..ring.clone() }, &call), None);
    assert_eq!(
        reason(&Entry { machine: Some("ndv2".into()), ..ring.clone() }, &call),
        Some(PassedOver::Machine { wanted: "ndv2".into(), actual: "ndv4".into() })
    );
    assert_eq!(reason(&Entry { bytes: 400..=400, ..ring.clone() }, &call), None);
    assert_eq!(
        reason(&Entry { bytes: 0..=399, ..ring.clone() }, &call),
        Some(PassedOver::Size { range: 0..=399, bytes: 400 })
    );
    assert_eq!(
        reason(&ring, &floats(Collective::AllReduce, 3)),
        Some(PassedOver::TooFewElements { chunks: 4 })
    );
    assert_eq!(
        reason(&entry("wide", Collective::AllReduce, 0, 9), &call),
        Some(PassedOver::Blocks { wanted: 9, resident: 8 })
    );
}

#[test]
fn the_first_fitting_plan_wins_and_a_builtin_does_the_rest() {
    let small = Entry { bytes: 0..=64, ..entry("small", Collective::AllGather, 0, 1) };
    let any = |name| entry(name, Collective::AllGather, 0, 3);
    let parts = |choice: &[Part]| {
        Vec::from_iter(choice.iter().map(|part| (part.name(), part.offset, part.bytes())))
    };
    for target in [HOST, GPU] {
        let selector = selector(RANKS, target, vec![small.clone(), any("first"), any("second")]);
        let call = floats(Collective::AllGather, 11);
        let choice = selector.choose(&call).unwrap();
        assert_eq!(parts(&choice), [("first".into(), 0, 42), ("builtin:oneshot".into(), 42, 2)]);
        // Joining the three instances leaves one chunk, which divides any count.
        assert_eq!(parts(&selector.coarsen(choice, &call)), [("first".into(), 0, 44)]);
    }
}

#[test]
fn the_same_bytes_are_cut_alike_whatever_their_type() {
    for target in [HOST, GPU] {
        let selector = selector(RANKS, target, vec![entry("ring", Collective::AllGather, 0, 6)]);
        let [as_floats, as_bytes] =
            [(1001, DataType::F32), (4004, DataType::U8)].map(|(count, data_type)| {
                let call = Signature::new(Collective::AllGather, count, data_type);
                selector.choose(&call).unwrap().iter().map(|part| part.geometry).collect::<Vec<_>>()
            });
        assert_eq!(as_floats, as_bytes);
    }
}

#[test]
fn builtins_cover_every_count_exactly_once() {
    let preferences = [None, Some(Algorithm::Ring), Some(Algorithm::DoubleTree)];
    let flat = [1, 2, 3, 8, 17, 300].map(Cluster::one_host);
    let spread = [Cluster::regular(2, 4), Cluster::regular(40, 8), Cluster::new("abbbcb".chars())];
    for (cluster, target) in flat.iter().chain(&spread).flat_map(|c| [(c, HOST), (c, GPU)]) {
        let ranks = cluster.ranks();
        for (collective, algorithm) in
            Collective::ALL.iter().flat_map(|&c| preferences.map(|a| (c, a)))
        {
            let selector =
                Selector { algorithm, cluster: cluster.clone(), ..selector(ranks, target, vec![]) };
            for count in [1, 2, 7, 255, 4099, 70_001, 1 << 20, (1 << 31) + 5] {
                let Ok(choice) = selector.choose(&floats(collective, count)) else {
                    assert_eq!(collective, Collective::Custom);
                    continue;
                };
                let mut covered = 0;
                for part in &choice {
                    assert_eq!((part.offset, part.geometry.segment_stride), (covered, count * 4));
                    assert!(part.geometry.slice_bytes <= CAPACITY.message_bytes);
                    covered += part.bytes();
                }
                assert_eq!(covered, count * 4, "{collective}, {ranks} ranks, {target:?}");
            }
        }
    }
}

/// With the host executor's own capacity.
fn on_hosts(cluster: Cluster, fabric: Fabric) -> Selector {
    let capacity = Capacity { message_bytes: 32 << 10, scratch_bytes: 16 << 20, blocks: u32::MAX };
    Selector { cluster, fabric, ..selector(1, Target::Host { capacity }, vec![]) }
}

fn picked(selector: &Selector, collective: Collective, bytes: usize) -> String {
    let segments = floats(collective, 1).bytes(selector.ranks()) as usize;
    let name = selector.choose(&floats(collective, bytes / segments)).unwrap()[0].name();
    name.trim_start_matches("builtin:").to_owned()
}

#[test]
fn across_hosts_large_calls_spare_the_network_and_small_ones_its_messages() {
    use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
    for (gigabits, crowding) in [(1.0, 1.0), (1.0, 4.0), (10.0, 1.0), (10.0, 2.0), (100.0, 1.0)] {
        let fabric =
            Fabric { nic_rate: gigabits * 125.0, crowding, ..Fabric::new(Medium::SharedMemory) };
        let selector = on_hosts(Cluster::regular(2, 4), fabric);
        for (collective, bytes, expected) in [
            (AllReduce, 64 << 20, &["hierarchical"][..]),
            (AllGather, 64 << 20, &["hierarchical"]),
            (ReduceScatter, 64 << 20, &["hierarchical"]),
            (Broadcast, 64 << 20, &["ring", "tree"]),
            (AllReduce, 8, &["doubling"]),
            (AllToAll, 32, &["twostep"]),
        ] {
            let name = picked(&selector, collective, bytes);
            assert!(expected.contains(&&*name), "{name} for {collective} of {bytes}, {fabric:?}");
        }
    }
}

#[test]
fn large_calls_cross_between_sockets_as_little_as_they_can() {
    use Collective::{AllGather, AllReduce, Broadcast, ReduceScatter};
    let fabric = Fabric::new(Medium::SharedMemory);
    let alternating =
        |cluster: Cluster| cluster.without_rails().with_sockets(|rank| Some(rank % 2));
    let selector = on_hosts(alternating(Cluster::one_host(6)), fabric);
    let unbound = on_hosts(Cluster::one_host(6), fabric);
    // What crosses, both ways together, as a multiple of the call's size.
    let crossing = |selector: &Selector, collective, bytes: usize| {
        let call = floats(collective, bytes / floats(collective, 1).bytes(6) as usize);
        let part = &selector.choose(&call).unwrap()[0];
        let Origin::Builtin(builtin) = &part.origin else { panic!("there is no plan") };
        let mut chunks = 0;
        for rank in 0..6 {
            for step in builtin.program(rank).blocks.iter().flat_map(|block| &block.steps) {
                let crosses = |to: &&_| matches!(to, Operand::Link(it) if it.peer % 2 != rank % 2);
                chunks += step.destinations.iter().filter(crosses).count();
            }
        }
        (chunks * part.geometry.chunk_bytes) as f64 / bytes as f64
    };
    for (collective, bytes, before, after) in [
        (AllReduce, 3 << 20, 6.0, 2.0),
        (AllGather, 3 << 20, 3.0, 1.0),
        (ReduceScatter, 3 << 20, 3.0, 1.0),
        (Broadcast, 3 << 20, 3.0, 1.0),
        (Broadcast, 12 << 20, 5.0, 1.0),
    ] {
        let found = [&unbound, &selector].map(|it| crossing(it, collective, bytes));
        assert_eq!(found, [before, after], "{collective} of {bytes}");
    }
    assert_eq!(picked(&selector, AllReduce, 96 << 10), "twoshot");
    let estimate = |it: &Selector| it.time(&it.choose(&floats(AllReduce, 3 << 18)).unwrap()[0]);
    assert!(estimate(&selector) < 1.5 * estimate(&unbound));

    // Across hosts the network is the level that counts, and rings still follow the sockets.
    let cluster = alternating(Cluster::regular(2, 4));
    assert_eq!((cluster.by_socket(), cluster.ring(0, 0, 0)), (None, vec![0, 2, 1, 3, 4, 6, 5, 7]));
}

#[test]
fn where_every_link_is_a_socket_small_calls_take_few_messages() {
    let sockets = |ranks, crowding| {
        on_hosts(Cluster::one_host(ranks), Fabric { crowding, ..Fabric::new(Medium::Loopback) })
    };
    assert_eq!(picked(&sockets(2, 1.0), Collective::AllReduce, 8), "oneshot");
    assert_eq!(picked(&sockets(2, 1.0), Collective::AllReduce, 4096), "oneshot");
    assert_eq!(picked(&sockets(8, 1.0), Collective::AllReduce, 64), "doubling");
    // With few cores, it is the messages of all ranks together that count.
    assert_eq!(picked(&sockets(8, 4.0), Collective::AllReduce, 64), "tree");
    assert_eq!(picked(&sockets(8, 1.0), Collective::AllReduce, 64 << 20), "twoshot");
}

#[test]
fn nccl_algo_keeps_to_its_families_wherever_they_have_a_member() {
    use Collective::{AllGather, AllReduce, AllToAll, Broadcast};
    for (setting, collective, bytes, expected) in [
        ("Ring", AllReduce, 4096, "ring"),
        ("Tree,MSCCL", AllReduce, 64, "tree"),
        ("Tree", AllGather, 4096, "oneshot"),
        ("Ring", AllToAll, 4096, "pairwise"),
        ("^NVLS,PAT", AllReduce, 64, "oneshot"),
        ("NVLS", AllReduce, 64, "oneshot"),
        ("^Ring", Broadcast, 64 << 20, "tree"),
        ("tree;allreduce:ring", AllReduce, 4096, "ring"),
        ("allgather:ring", AllReduce, 64, "oneshot"),
    ] {
        let algorithms = Lists::of_algorithms(setting).unwrap();
        let restrictions = Restrictions { algorithms, ..Restrictions::default() };
        let selector = Selector { restrictions, ..selector(8, GPU, vec![]) };
        assert_eq!(picked(&selector, collective, bytes), expected, "{setting}, {collective}");
    }
}

#[test]
fn limits_on_blocks_hold_for_every_part_of_a_call() {
    let blocks = |cluster: &Cluster, least, most, call: &Signature| {
        let restrictions =
            Restrictions { blocks: BlockLimits { least, most }, ..Default::default() };
        let selector =
            Selector { cluster: cluster.clone(), restrictions, ..selector(1, GPU, vec![]) };
        let parts = selector.choose(call).unwrap().into_iter().map(|part| match part.origin {
            Origin::Builtin(builtin) => builtin.footprint().blocks,
            Origin::Plan(_) => unreachable!(),
        });
        parts.max().unwrap()
    };
    for cluster in [Cluster::one_host(4), Cluster::one_host(20), Cluster::regular(2, 4)] {
        for collective in &Collective::ALL[..8] {
            for (most, count) in [1, 2, 3].into_iter().flat_map(|m| [(m, 70_001), (m, 1 << 24)]) {
                assert!(blocks(&cluster, None, Some(most), &floats(*collective, count)) <= most);
            }
        }
    }
    let (cluster, small) = (Cluster::one_host(4), floats(Collective::AllReduce, 1000));
    assert_eq!(
        [None, Some(3), Some(99)].map(|least| blocks(&cluster, least, None, &small)),
        [1, 3, 4]
    );
}

#[test]
fn over_pcie_a_ring_of_few_blocks_takes_over_from_ll() {
    use Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
    let capacity = Capacity { message_bytes: 96 << 10, scratch_bytes: 8 << 20, blocks: 100 };
    let target = gpu(capacity, 16, 32);
    let nvlink = selector(8, target, vec![]);
    let pcie = Selector { fabric: Fabric::new(Medium::Pcie), ..nvlink.clone() };
    let main = |selector: &Selector, collective, bytes: u64| {
        let count = bytes / floats(collective, 1).bytes(selector.ranks());
        let part = selector.choose(&floats(collective, count as usize)).unwrap().remove(0);
        let Origin::Builtin(builtin) = part.origin else { unreachable!() };
        (builtin.algorithm, part.protocol, builtin.footprint().blocks)
    };
    for collective in [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce] {
        let (algorithm, protocol, _) = main(&pcie, collective, 256 << 10);
        assert!(algorithm != Algorithm::Ring && protocol == Protocol::LL, "{collective}");
        let (algorithm, protocol, _) = main(&pcie, collective, 257 << 10);
        assert_eq!((algorithm, protocol), (Algorithm::Ring, Protocol::Simple), "{collective}");
        assert_ne!(main(&nvlink, collective, 257 << 10).0, Algorithm::Ring, "{collective}");
    }
    for cluster in [Cluster::one_host(2), Cluster::one_host(8), Cluster::regular(2, 4)] {
        let pcie = Selector { cluster, ..pcie.clone() };
        for (&collective, bytes) in
            Collective::ALL[..8].iter().flat_map(|c| [(c, 1 << 18), (c, 1 << 30)])
        {
            assert!(main(&pcie, collective, bytes).2 <= 4, "{collective} of {bytes}");
        }
    }
    let blocks = |selector: &Selector, least| {
        let restrictions =
            Restrictions { blocks: BlockLimits { least, most: None }, ..Default::default() };
        main(&Selector { restrictions, ..selector.clone() }, AllReduce, 1 << 30).2
    };
    assert_eq!([None, Some(2), Some(12)].map(|least| blocks(&pcie, least)), [4, 4, 12]);
    assert_eq!(blocks(&nvlink, None), 32);
}

#[test]
fn eight_fast_nics_get_as_many_blocks_as_nvlink() {
    use Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
    let capacity = Capacity { message_bytes: 144 << 10, scratch_bytes: 8 << 20, blocks: 131 };
    let blocks = |hosts, nics, collective| {
        // Each NIC carries 400 Gbit/s.
        let fabric = Fabric {
            network: Medium::Rdma,
            nics,
            nic_rate: 50_000.0,
            ..Fabric::new(Medium::NvLink)
        };
        let cluster = Cluster::regular(hosts, 8);
        let selector = Selector { cluster, fabric, ..selector(1, gpu(capacity, 16, 32), vec![]) };
        let count = (4 << 30) / floats(collective, 1).bytes(selector.ranks());
        let part = selector.choose(&floats(collective, count as usize)).unwrap().remove(0);
        let Origin::Builtin(builtin) = part.origin else { unreachable!() };
        let host = builtin.cluster.host(0).ranks();
        let leaves = |rank: &&u32| {
            builtin.program(**rank).links().any(|(_, link)| !host.contains(&link.peer))
        };
        (builtin.footprint().blocks, builtin.algorithm, host.iter().filter(leaves).count())
    };
    for collective in [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce] {
        for hosts in [2, 4, 16] {
            let (taken, algorithm, ranks_with_links) = blocks(hosts, 8, collective);
            assert_eq!(ranks_with_links, 8, "{collective} on {hosts} hosts: {algorithm}");
            assert!(
                (32..=48).contains(&taken),
                "{collective} on {hosts} hosts: {algorithm}, {taken}"
            );
        }
    }
    // One NIC is not worth more channels than the other protocols have.
    assert!(blocks(2, 1, AllReduce).0 <= 24);
}

#[test]
fn only_what_sends_to_the_next_rank_alone_gets_longer_messages() {
    let mut target = gpu(CAPACITY, 4, 8);
    let Target::Cuda { ring_message_bytes, .. } = &mut target else { unreachable!() };
    *ring_message_bytes = [4 * CAPACITY.message_bytes; 3];
    let slices = |selector: Selector, collective| {
        let part = selector.choose(&floats(collective, 1 << 24)).unwrap().remove(0);
        part.geometry.slice_bytes / CAPACITY.message_bytes
    };
    for (algorithm, collective, expected) in [
        (Algorithm::Ring, Collective::AllReduce, 4),
        (Algorithm::Ring, Collective::Broadcast, 4),
        (Algorithm::Ring, Collective::Reduce, 4),
        (Algorithm::TwoShot, Collective::AllReduce, 1),
        (Algorithm::Tree { arity: 2 }, Collective::Broadcast, 1),
    ] {
        let built_in = Selector { algorithm: Some(algorithm), ..selector(RANKS, target, vec![]) };
        assert_eq!(slices(built_in, collective), expected, "{algorithm} for {collective}");
        // A plan is judged by its steps, and its channels past the built-ins' are of the usual size.
        for (instances, expected) in [(4, expected), (5, 1)] {
            let plans = vec![entry_of(algorithm, "plan", collective, 0, instances)];
            let found = slices(selector(RANKS, target, plans), collective);
            assert_eq!(found, expected, "{instances} of {algorithm} for {collective}");
        }
    }
}

#[test]
fn instances_fill_a_dgx1s_six_rings_evenly_and_keep_connections_few() {
    let capacity = Capacity { message_bytes: 128 << 10, scratch_bytes: 8 << 20, blocks: 100 };
    let target = gpu(capacity, 16, 16);
    let instances = |cluster, algorithm| {
        let selector = Selector { cluster, algorithm, ..selector(1, target, vec![]) };
        match selector.choose(&floats(Collective::AllReduce, 1 << 28)).unwrap().remove(0).origin {
            Origin::Builtin(builtin) => (builtin.algorithm, builtin.instances),
            Origin::Plan(_) => unreachable!(),
        }
    };
    let dgx1 = Cluster::one_host(8).wired(|_| Machine::reference("ndv2").unwrap().paths());
    assert_eq!(instances(dgx1, None), (Algorithm::Ring, 12));
    let on = |hosts| instances(Cluster::regular(hosts, 8), Some(Algorithm::Hierarchical)).1;
    assert_eq!([2, 16, 64].map(on), [8, 4, 1]);
}

#[test]
fn under_reproducible_every_part_keeps_rank_order() {
    use Collective::{AllReduce, Reduce, ReduceScatter};
    let algorithms = Lists::of_algorithms("Ring").unwrap();
    let restrictions = Restrictions { algorithms, reproducible: true, ..Restrictions::default() };
    for (hosts, size) in [(1, 3), (1, 4), (1, 17), (2, 4), (64, 8)] {
        for (target, algorithm) in [(HOST, None), (GPU, None), (GPU, Some(Algorithm::Doubling))] {
            let (cluster, plans) =
                (Cluster::regular(hosts, size), vec![entry("ring", AllReduce, 0, 1)]);
            let selector =
                Selector { cluster, algorithm, restrictions, ..selector(1, target, plans) };
            for collective in [AllReduce, ReduceScatter, Reduce] {
                for count in [1, 1001, 100_003, 1 << 28] {
                    let call = Signature::new(collective, count, DataType::Bf16);
                    let call = Signature { op: ReduceOp::Avg, ..call };
                    for part in selector.choose(&call).unwrap() {
                        let Origin::Builtin(builtin) = part.origin else { panic!("a plan runs") };
                        assert!(builtin.algorithm.keeps_rank_order(collective), "{builtin:?}");
                    }
                }
            }
        }
    }
}

#[test]
fn large_reproducible_sums_across_hosts_take_a_chain_as_wide_as_their_partial_results() {
    use Collective::{AllReduce, Reduce, ReduceScatter};
    let restrictions = Restrictions { reproducible: true, ..Restrictions::default() };
    let capacity = Capacity { message_bytes: 96 << 10, scratch_bytes: 8 << 20, blocks: 128 };
    let widths =
        [(DataType::F32, Algorithm::Chain), (DataType::Bf16, Algorithm::WideChain { width: 2 })];
    for (hosts, target) in
        [(2, HOST), (8, HOST), (2, gpu(capacity, 16, 16)), (32, gpu(capacity, 16, 16))]
    {
        let plain = selector(1, target, vec![]);
        let mut selector = Selector { cluster: Cluster::regular(hosts, 8), restrictions, ..plain };
        if target.is_gpu() {
            selector.fabric =
                Fabric { network: Medium::Rdma, nics: 8, nic_rate: 50_000.0, ..selector.fabric };
        }
        for (collective, count) in
            [(AllReduce, 1 << 28), (Reduce, 1 << 28), (ReduceScatter, 1 << 22)]
        {
            for (data_type, algorithm) in widths {
                let choice =
                    selector.choose(&Signature::new(collective, count, data_type)).unwrap();
                let Origin::Builtin(builtin) = &choice[0].origin else { panic!("a plan runs") };
                assert_eq!(
                    builtin.algorithm, algorithm,
                    "{collective} of {data_type} on {hosts} hosts"
                );
            }
        }
    }
}

#[test]
fn the_steps_of_an_all_to_all_give_each_peer_its_own_blocks() {
    let target = gpu(Capacity { message_bytes: 96 << 10, blocks: 128, ..CAPACITY }, 16, 32);
    for (hosts, size, blocks) in [(1, 3, 24), (1, 8, 32), (2, 8, 32), (1, 32, 32)] {
        let (cluster, algorithm) = (Cluster::regular(hosts, size), Some(Algorithm::Pairwise));
        let selector = Selector { cluster, algorithm, ..selector(1, target, vec![]) };
        let choice = selector.choose(&floats(Collective::AllToAll, 1 << 22)).unwrap();
        let Origin::Builtin(builtin) = &choice[0].origin else { panic!("a plan runs") };
        let program = builtin.program(1);
        assert_eq!((&*choice[0].name(), program.blocks.len()), ("builtin:pairwise", blocks));
        for block in program.blocks {
            let peers =
                Vec::from_iter(block.steps.iter().flat_map(|it| it.links()).map(|it| it.1.peer));
            assert!(peers.iter().all(|&peer| peer == peers[0]), "{block:?}");
        }
    }
}

#[test]
fn under_tree_every_size_has_one_order() {
    use Collective::{AllReduce, Reduce, ReduceScatter};
    let algorithms = Lists::of_algorithms("allreduce:tree").unwrap();
    let one_block = gpu(Capacity { blocks: 1, ..CAPACITY }, 4, 4);
    for (hosts, size) in [(1, 3), (1, 4), (1, 16), (1, 17), (2, 8), (64, 8)] {
        for (target, channels) in [(HOST, 1), (GPU, 1), (GPU, 8), (one_block, 8)] {
            let blocks = BlockLimits { least: Some(channels), most: Some(channels) };
            let selector = Selector {
                cluster: Cluster::regular(hosts, size),
                algorithm: Some(Algorithm::Doubling),
                restrictions: Restrictions { algorithms, blocks, ..Restrictions::default() },
                ..selector(1, target, vec![entry("ring", Reduce, 0, 1)])
            };
            for collective in [AllReduce, ReduceScatter, Reduce] {
                let calls = [1, 1001, 100_003, 1 << 28].map(|count| floats(collective, count));
                let parts = calls.iter().flat_map(|call| selector.choose(call).unwrap());
                let used = Vec::from_iter(parts.map(|part| match part.origin {
                    Origin::Builtin(builtin) => builtin.algorithm,
                    Origin::Plan(_) => panic!("a plan runs"),
                }));
                let trees = [Algorithm::FixedTree, Algorithm::SerialTree];
                let is_tree = trees.iter().any(|tree| used.iter().all(|it| it == tree));
                assert!(
                    is_tree || used.iter().all(|it| it.keeps_rank_order(collective)),
                    "{used:?}"
                );
                // Only a reduce-scatter may take links between all pairs of many hosts.
                assert!(is_tree || hosts == 1 || collective == ReduceScatter, "{used:?}");
            }
        }
    }
}

#[test]
fn the_verifier_tells_which_plans_keep_rank_order() {
    let restrictions = Restrictions { reproducible: true, ..Restrictions::default() };
    let selector = Selector { restrictions, ..selector(RANKS, GPU, vec![]) };
    // A one-shot reduce starts with the root's input.
    for (algorithm, root, data_type, expected) in [
        (Algorithm::Star, 2, DataType::F32, None),
        (Algorithm::Star, 2, DataType::Bf16, Some(PassedOver::Rounds)),
        (Algorithm::OneShot, 0, DataType::F32, None),
        (Algorithm::OneShot, 1, DataType::F32, Some(PassedOver::Order)),
        (Algorithm::Ring, 1, DataType::F32, Some(PassedOver::Order)),
        (Algorithm::Ring, 1, DataType::I32, None),
    ] {
        let plan = entry_of(algorithm, "plan", Collective::Reduce, root, 1);
        let call = Signature { root, data_type, ..floats(Collective::Reduce, 100) };
        assert_eq!(selector.consider(&plan, &call).err(), expected, "{algorithm} to {root}");
    }
}

/// The timings are of NCCL 2.29.2, from NVIDIA's aiconfigurator. The protocols are those that NCCL takes
/// on gpusim, and it has 24 channels there.
#[test]
fn the_cost_model_is_within_30_percent_of_published_rings_on_h100s() {
    use Collective::{AllGather, AllReduce, ReduceScatter};
    use Protocol::{LL, Simple};
    for (collective, ranks, bytes, protocol, published) in [
        (AllReduce, 2, 512, LL, 6.18),
        (AllReduce, 8, 512, LL, 15.59),
        (AllGather, 4, 512, LL, 7.07),
        (AllReduce, 2, 1 << 20, LL, 14.74),
        (AllReduce, 4, 1 << 20, LL, 18.12),
        (ReduceScatter, 8, 1 << 20, LL, 14.64),
        (AllGather, 4, 16 << 20, Simple, 66.21),
        (AllReduce, 4, 64 << 20, Simple, 330.44),
        (AllGather, 8, 512 << 20, Simple, 1401.5_f64),
    ] {
        let instances = if bytes == 512 { 1 } else { 24 };
        let recipe = Recipe { algorithm: Algorithm::Ring, collective, instances, protocol };
        let capacity = Capacity { message_bytes: 2 << 20, scratch_bytes: 1 << 30, blocks: 132 };
        let rules = vec![Rule::always(Offer::Builtin(recipe))];
        let selector = Selector { rules, ..selector(ranks, gpu(capacity, 24, 24), vec![]) };
        let element_bytes = floats(collective, 1).bytes(ranks) as usize;
        let part = &selector.choose(&floats(collective, bytes / element_bytes)).unwrap()[0];
        let time = selector.fabric.start_up() + selector.time(part);
        let error = time / published - 1.0;
        assert!(error.abs() <= 0.3, "{collective} of {bytes} on {ranks}: {time} for {published}");
    }
}
