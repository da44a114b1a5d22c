//! The dataflow that the verifier finds in steps, and the form that selection makes of it.

use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
use oxccl_plan::builtin::Builtin;
use oxccl_plan::catalog::{Entry, Verified};
use oxccl_plan::cost::{Fabric, Medium};
use oxccl_plan::lower::Usage;
use oxccl_plan::registry::Offer;
use oxccl_plan::select::{BlockLimits, Choice, Lists, Restrictions, Selector, Target};
use oxccl_plan::topology::{Cluster, Machine};
use oxccl_plan::{
    Capacity, Collective, DataType, Dataflow, Form, Order, Placement, Protocol, Route, Scheduler,
    Signature,
};

const RANKS: u32 = 8;

fn builtin(algorithm: &str, collective: Collective, instances: u32) -> Builtin {
    let (algorithm, cluster) = (algorithm.parse().unwrap(), Cluster::one_host(RANKS));
    Builtin { algorithm, collective, cluster, root: 0, instances }
}

fn dataflow(builtin: Builtin) -> Option<Dataflow> {
    builtin.verified()?.dataflow.clone()
}

/// Gives a selector whose one plan file has the steps of a built-in.
fn with_plan(builtin: &Builtin, protocol: Protocol) -> Selector {
    let verified = Verified::new(builtin.plan(), &[Placement::OutOfPlace]).unwrap().into();
    let (name, bytes) = ("plan.xml".into(), 0..=u64::MAX);
    let capacity = Capacity { message_bytes: 96 << 10, scratch_bytes: 8 << 20, blocks: 32 };
    Selector {
        cluster: Cluster::one_host(RANKS),
        fabric: Fabric::new(Medium::NvLink),
        target: Target::Cuda {
            capacities: [capacity; 3],
            channels: 16,
            simple_channels: 32,
            ring_message_bytes: [capacity.message_bytes; 3],
            code_words: 1 << 20,
            fast_kernels: true,
            multicast: false,
        },
        machine: "generic".into(),
        entries: vec![Entry { name, verified, protocol, bytes, machine: None, layout: None }],
        rules: Vec::new(),
        planned: Vec::new(),
        algorithm: None,
        restrictions: Restrictions::default(),
        strict: false,
    }
}

fn choose(selector: &Selector, count: usize, data_type: DataType) -> Choice {
    let collective = selector.entries[0].verified.plan.shape.collective;
    let call = Signature::new(collective, count, data_type);
    let choice = selector.coarsen(selector.choose(&call).unwrap(), &call);
    assert_eq!(choice.iter().map(|part| part.bytes()).sum::<usize>(), call.segment_bytes());
    choice
}

fn forms(selector: &Selector, count: usize, data_type: DataType) -> Vec<String> {
    let choice = choose(selector, count, data_type);
    assert_eq!(choice[0].name(), "plan.xml");
    choice.iter().map(|part| part.form.to_string().split(' ').next().unwrap().into()).collect()
}

#[test]
fn the_route_follows_from_the_steps() {
    use Route::{OneHop, Ring, TwoHops};
    for (algorithm, collective, expected) in [
        ("oneshot", AllReduce, Some(OneHop)),
        ("oneshot", AllGather, Some(OneHop)),
        ("oneshot", ReduceScatter, Some(OneHop)),
        ("pairwise", AllToAll, Some(OneHop)),
        ("twoshot", AllReduce, Some(TwoHops)),
        ("ordered", AllReduce, Some(TwoHops)),
        ("ring", AllReduce, Some(Ring)),
        ("ring", AllGather, Some(Ring)),
        ("ring", ReduceScatter, Some(Ring)),
        // One rank owns everything.
        ("star", AllReduce, None),
        ("tree:1", AllReduce, None),
        ("doubletree", AllReduce, None),
        ("doubling", AllReduce, None),
        ("oneshot", Broadcast, None),
    ] {
        let found = dataflow(builtin(algorithm, collective, 3)).map(|it| it.route);
        assert_eq!(found, expected, "{algorithm} {collective}");
    }
    let on = |cluster, it| dataflow(Builtin { cluster, ..it });
    assert_eq!(on(Cluster::regular(2, 4), builtin("twostep", AllToAll, 1)), None);
    assert_eq!(on(Cluster::one_host(17), builtin("pairwise", AllToAll, 1)), None);
    assert!(on(Cluster::one_host(16), builtin("twoshot", AllReduce, 1)).is_some());
}

#[test]
fn orders_are_kept_for_as_few_pieces_as_can_be() {
    let orders = |builtin: Builtin| dataflow(builtin).unwrap().orders.unwrap();
    assert_eq!(orders(builtin("twoshot", AllReduce, 4))[5], [Order::BY_RANK]);
    // A ring's sum ends at its owner.
    let ending_at = |owner| Order::new(&Vec::from_iter((1..=RANKS).map(|at| (owner + at) % RANKS)));
    assert_eq!(orders(builtin("ring", AllReduce, 4))[5], Vec::from_iter((0..RANKS).map(ending_at)));
    assert_eq!(orders(builtin("ring", ReduceScatter, 4))[5], [ending_at(5)]);
    assert_eq!(ending_at(6).bits(), 0xfedc_ba98_6543_2170);
    let cluster = Cluster::one_host(RANKS).wired(|_| Machine::reference("ndv2").unwrap().paths());
    assert_eq!(orders(Builtin { cluster, ..builtin("ring", AllReduce, 6) })[5].len(), 48);
}

#[test]
fn a_plans_size_decides_its_kernel_and_not_its_protocol() {
    for protocol in Protocol::ALL {
        let mut selector = with_plan(&builtin("twoshot", AllReduce, 4), protocol);
        // A shot has no tail, even where the chunks outnumber the elements.
        for count in [1, 8191, 192 << 10] {
            assert_eq!(forms(&selector, count, DataType::F32), ["two-shot"]);
            assert_eq!(choose(&selector, count, DataType::F32)[0].protocol, Protocol::LL);
        }
        assert_eq!(forms(&selector, (1 << 20) + 1, DataType::F32), ["zero-copy", "one-shot"]);
        assert_eq!(choose(&selector, 1 << 20, DataType::F32)[0].protocol, protocol);

        let Target::Cuda { fast_kernels, .. } = &mut selector.target else { unreachable!() };
        *fast_kernels = false;
        assert_eq!(forms(&selector, 8191, DataType::F32), ["steps", "steps"]);
    }
}

#[test]
fn a_one_hop_all_reduce_that_sends_much_is_a_shot_only_under_its_own_ll() {
    for (protocol, larger) in [(Protocol::LL, "one-shot"), (Protocol::Simple, "zero-copy")] {
        let selector = with_plan(&builtin("oneshot", AllReduce, 1), protocol);
        assert_eq!(forms(&selector, 4 << 10, DataType::F32), ["one-shot"]);
        assert_eq!(forms(&selector, 8 << 10, DataType::F32), [larger]);
    }
}

#[test]
fn zero_copy_needs_nvlink_between_all_pairs() {
    let mesh = with_plan(&builtin("twoshot", AllReduce, 4), Protocol::Simple);
    let cluster = Cluster::one_host(RANKS).wired(|_| Machine::reference("ndv2").unwrap().paths());
    let pcie = Selector { fabric: Fabric::new(Medium::Pcie), ..mesh.clone() };
    for selector in [pcie, Selector { cluster, ..mesh }] {
        assert_eq!(forms(&selector, 1 << 20, DataType::F32), ["steps"]);
    }
}

#[test]
fn only_large_calls_between_all_pairs_are_staged_and_only_if_simple_is_allowed() {
    let stages = |algorithm, protocols, count| {
        let mut selector = with_plan(&builtin(algorithm, AllReduce, 4), Protocol::LL128);
        selector.restrictions.protocols = Lists::of_protocols(protocols).unwrap();
        matches!(
            choose(&selector, count, DataType::F32)[0].form,
            Form::ZeroCopy { stages: true, .. }
        )
    };
    assert!(stages("twoshot", "LL,LL128,Simple", 1 << 18) && stages("oneshot", "^LL", 1 << 24));
    assert!(!stages("ring", "^LL", 1 << 20) && !stages("twoshot", "^Simple", 1 << 20));
    assert!(!stages("twoshot", "^LL", 1 << 16));
}

#[test]
fn tuning_times_a_plans_shot_once() {
    let selector = with_plan(&builtin("twoshot", AllReduce, 4), Protocol::Simple);
    let files = |count| {
        let call = Signature::new(AllReduce, count, DataType::F32);
        let offers = selector.candidates(&call, &selector.entries);
        offers.iter().filter(|offer| matches!(offer, Offer::File(_))).count()
    };
    assert_eq!([8 << 10, 1 << 20].map(files), [1, 3]);
}

#[test]
fn settings_rule_out_kernels() {
    let plain = with_plan(&builtin("twoshot", AllReduce, 4), Protocol::Simple);
    let under = |restrictions| Selector { restrictions, ..plain.clone() };
    let protocols = Lists::of_protocols("^LL").unwrap();
    let without_ll = under(Restrictions { protocols, ..Restrictions::default() });
    assert_eq!(forms(&without_ll, 8191, DataType::F32), ["zero-copy", "steps"]);

    let reproducible = under(Restrictions { reproducible: true, ..Restrictions::default() });
    let Form::Shot { orders, .. } = &choose(&reproducible, 8191, DataType::F32)[0].form else {
        panic!("a sum of f32 in rank order is a shot");
    };
    assert!(orders.iter().all(|pieces| pieces == &[Order::BY_RANK]));
    // The plan is passed over, but a built-in's shot keeps its partial results in f32.
    let narrow = &choose(&reproducible, 8191, DataType::Bf16)[0];
    assert!(narrow.name() == "builtin:oneshot" && narrow.form.is_shot());
}

#[test]
fn reproducible_sums_run_on_the_fast_kernels_at_every_size() {
    let restrictions = Restrictions { reproducible: true, ..Restrictions::default() };
    let plain = with_plan(&builtin("ring", AllReduce, 1), Protocol::Simple);
    for ranks in [2, 3, 8, 16] {
        let cluster = Cluster::one_host(ranks);
        let selector = Selector { cluster, restrictions, entries: Vec::new(), ..plain.clone() };
        for (collective, data_type) in [
            (AllReduce, DataType::F32),
            (AllReduce, DataType::Bf16),
            (ReduceScatter, DataType::Bf16),
        ] {
            for count in (0..30).flat_map(|power| [1 << power, (3 << power) + 1]) {
                for part in selector.choose(&Signature::new(collective, count, data_type)).unwrap()
                {
                    let (Form::Shot { orders, .. } | Form::ZeroCopy { orders, stages: true }) =
                        &part.form
                    else {
                        panic!("{collective} of {count} on {ranks} ranks runs {part:?}");
                    };
                    assert!(orders.iter().flatten().all(|&order| order == Order::BY_RANK));
                }
            }
        }
    }
}

#[test]
fn a_gpu_joins_instances_only_where_one_block_will_do() {
    let mut selector = with_plan(&builtin("ring", AllReduce, 16), Protocol::LL);
    let chunks = |selector: &Selector, count| {
        choose(selector, count, DataType::F32)[0].shape().chunks_per_segment / RANKS
    };
    assert_eq!([8 << 10, 16 << 10, 1 << 20].map(|count| chunks(&selector, count)), [1, 16, 16]);
    selector.restrictions.blocks = BlockLimits { least: Some(2), most: None };
    assert_eq!(chunks(&selector, 8 << 10), 16);
}

#[test]
fn a_tail_overlaps_its_main_part_unless_a_link_would_change_blocks() {
    let overlaps = |protocols| {
        let mut selector = with_plan(&builtin("ring", AllReduce, 2), Protocol::Simple);
        selector.restrictions.protocols = Lists::of_protocols(protocols).unwrap();
        // The second instance takes the first's channel, which is also the tail's.
        let mut plan = selector.entries[0].verified.plan.clone();
        plan.programs[3].blocks.reverse();
        selector.entries[0].verified =
            Verified::new(plan, &[Placement::OutOfPlace]).unwrap().into();
        let call = Signature::new(AllReduce, (4 << 20) + 1, DataType::F32);
        let usage = Usage { placement: Placement::OutOfPlace, scaled: false };
        [2, 3].map(|rank| {
            let parts = selector.choose(&call).unwrap();
            let schedules = Scheduler::default().schedule(&call, parts, rank, usage);
            assert!(!schedules[1].may_overlap(&schedules[0]));
            schedules[0].may_overlap(&schedules[1])
        })
    };
    assert_eq!(overlaps("Simple"), [true, false]);
    assert_eq!(overlaps("Simple,LL128"), [true, true]);
    assert_eq!(overlaps("Simple,LL"), [true, true]);
}
