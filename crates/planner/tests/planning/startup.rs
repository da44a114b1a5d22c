//! Planning at init, on machines that are odd in every way that a fabric file or a GPU allows.

use std::sync::Arc;

use oxccl_plan::cost::{Fabric, Medium};
use oxccl_plan::lower::Usage;
use oxccl_plan::select::{Restrictions, Selector, Target};
use oxccl_plan::topology::{Cluster, FabricFile, FabricHost, FabricLink, FabricPort};
use oxccl_plan::{Capacity, DataType, Placement, Scheduler, Signature};
use oxccl_planner::{Machine, NvLinks, Planning};

/// Ports may be broken or lead nowhere, and links may be slow or broken in one direction.
fn odd_fabric(random: &mut fastrand::Rng) -> FabricFile {
    let host = |number| {
        let port = |port| FabricPort {
            name: format!("port{port}"),
            network: random.u32(0..3),
            megabits: [0, 1, 100, 400, 400, 400, 800_000][random.usize(0..7)],
        };
        let ports = (0..1 + number % 3).map(port).collect();
        FabricHost { name: format!("host{number}"), ranks: random.u32(1..3), ports }
    };
    let hosts: Vec<_> = (1..5).map(host).collect();
    let ends = hosts.iter().flat_map(|host| host.ports.iter().map(move |port| (host, port)));
    let mut links = Vec::new();
    for (from, to) in ends.clone().flat_map(|from| ends.clone().map(move |to| (from, to))) {
        if from.0 != to.0 && from.1.network == to.1.network && random.u32(0..8) == 0 {
            let [from, to] = [from, to].map(|(host, port)| (host.name.clone(), port.name.clone()));
            links.push(FabricLink { from, to, megabits: 50 * random.u32(0..2) });
        }
    }
    FabricFile::new("Socket".into(), hosts, links)
}

fn odd_nvlinks(gpus: u32, random: &mut fastrand::Rng) -> NvLinks {
    let mut row = |own| (0..gpus).map(|to| if to == own { 0 } else { random.u32(0..3) }).collect();
    NvLinks { direct: (0..gpus).map(&mut row).collect(), switched: row(gpus) }
}

/// The ranks are on GPUs if these have a number of `blocks`.
fn selector(cluster: &Cluster, blocks: Option<u32>) -> Selector {
    let capacity = |blocks| Capacity { message_bytes: 96 << 10, scratch_bytes: 8 << 20, blocks };
    let on_gpus = |blocks| Target::Cuda {
        capacities: [capacity(blocks); 3],
        channels: 2,
        simple_channels: 2,
        ring_message_bytes: [96 << 10; 3],
        code_words: 1 << 20,
        fast_kernels: false,
        multicast: false,
    };
    Selector {
        cluster: cluster.clone(),
        fabric: Fabric::new(Medium::NvLink),
        target: blocks.map_or(Target::Host { capacity: capacity(u32::MAX) }, on_gpus),
        machine: "generic".into(),
        entries: Vec::new(),
        rules: Vec::new(),
        planned: Vec::new(),
        algorithm: None,
        restrictions: Restrictions::default(),
        strict: false,
    }
}

/// Checks that each plan serves a large call and takes only ports that work, and counts the plans.
fn plans_for(seed: u64) -> usize {
    let random = &mut fastrand::Rng::with_seed(seed);
    let ports = (!seed.is_multiple_of(3)).then(|| Arc::new(odd_fabric(random).graph()));
    let cluster = ports.as_ref().map_or(Cluster::one_host(4), |ports| ports.cluster().clone());
    let blocks = (seed % 3 < 2).then(|| [2, 3, 32][random.usize(0..3)]);
    let hosts = cluster.hosts().iter().filter(|_| blocks.is_some());
    let nvlinks: Vec<_> = hosts.map(|host| odd_nvlinks(host.size(), random)).collect();
    let mut selector = selector(&cluster, blocks);
    let Planning { plans, pins, .. } =
        Planning::new(&Machine::new(&cluster, ports.clone(), &nvlinks), &selector);
    assert!(pins.values().all(|&pair| ports.as_ref().unwrap().megabits(pair) > 0), "seed {seed}");
    selector.planned = plans;
    for planned in &selector.planned {
        let shape = planned.entry.verified.plan.shape;
        let call = Signature::new(shape.collective, (1 << 30) + 3, DataType::F32);
        let call = Signature { root: shape.root, ..call };
        let choice = selector.consider_planned(planned, &call);
        let choice = choice.unwrap_or_else(|why| panic!("seed {seed}, {shape:?}: {why}"));
        let usage = Usage { placement: Placement::InPlace, scaled: shape.collective.reduces() };
        Scheduler::default().schedule(&call, choice, 0, usage);
    }
    selector.planned.len()
}

#[test]
fn odd_machines_get_plans_that_serve() {
    assert!((0..48).map(plans_for).sum::<usize>() > 150);
}
