//! Assembles every built-in from its ranks, and proves it as written and as lowered.

use std::collections::HashMap;

use oxccl_plan::builtin::{Algorithm, Builtin};
use oxccl_plan::catalog::Verified;
use oxccl_plan::cost::Load;
use oxccl_plan::lower::{Usage, Weight};
use oxccl_plan::topology::{Cluster, Distance, Path};
use oxccl_plan::verify::{Summation, verify, verify_lowered};
use oxccl_plan::{Buffer, Collective, Operand, Placement, Plan, Program, Step};

fn algorithms() -> impl Iterator<Item = Algorithm> {
    Algorithm::candidates()
        .chain([Algorithm::Tree { arity: 3 }, Algorithm::PairwiseIn { blocks: 6 }])
}

/// Two links round a ring, and one across it.
fn sparse_links(size: u32) -> Vec<Vec<u32>> {
    let links = |a: u32, b: u32| match a.abs_diff(b) {
        gap if gap == 1 || gap == size - 1 => 2,
        gap => u32::from(gap == size / 2),
    };
    // Renumbered, so that the order of ranks does not follow the links.
    (0..size).map(|a| (0..size).map(|b| links(a * 5 % size, b * 5 % size)).collect()).collect()
}

fn sparse(hosts: u32, size: u32) -> Cluster {
    let path = |nvlinks| Path { nvlinks, distance: Distance::System };
    let row = |row: Vec<u32>| row.into_iter().map(path).collect();
    Cluster::regular(hosts, size).wired(|_| sparse_links(size).into_iter().map(row).collect())
}

fn clusters() -> Vec<Cluster> {
    let flat = (1..=9).chain([15, 16, 17, 33]).map(Cluster::one_host);
    let regular = [(2, 1), (2, 4), (3, 2), (5, 3), (18, 1), (2, 17)];
    let irregular = ["ababab", "aaaab", "abbbbbcc", "abcacbaacdc"];
    flat.chain(regular.map(|(hosts, size)| Cluster::regular(hosts, size)))
        .chain(irregular.map(|hosts| Cluster::new(hosts.chars())))
        .chain([sparse(1, 8), sparse(2, 6)])
        .chain([Cluster::regular(2, 4).without_rails().with_sockets(|rank| Some(rank % 2))])
        .collect()
}

fn builtins(cluster: &Cluster) -> Vec<Builtin> {
    let mut all = Vec::new();
    for (algorithm, collective) in algorithms().flat_map(|a| Collective::ALL.map(|c| (a, c))) {
        if algorithm.serves(collective, cluster.ranks()) {
            let last_root = if collective.is_rooted() { cluster.ranks() - 1 } else { 0 };
            for (root, instances) in [(0, 1), (last_root / 2, 3), (last_root, 2)] {
                let cluster = cluster.clone();
                all.push(Builtin { algorithm, collective, cluster, root, instances });
            }
        }
    }
    all
}

fn assemble(builtin: &Builtin) -> Plan {
    let programs = (0..builtin.cluster.ranks()).map(|rank| builtin.program(rank)).collect();
    Plan { shape: builtin.shape(), programs }
}

#[test]
fn every_builtin_is_right_with_the_same_bits_on_all_ranks() {
    for builtin in clusters().iter().flat_map(builtins) {
        let report = verify(&assemble(&builtin), Placement::OutOfPlace);
        let report = report.unwrap_or_else(|fault| panic!("{builtin:?}: {fault}"));
        assert!(report.checked && report.remarks.is_empty(), "{builtin:?}: {:?}", report.remarks);
        if builtin.algorithm.keeps_rank_order(builtin.collective) {
            assert_ne!(report.summation, Summation::OutOfOrder, "{builtin:?}");
        }
    }
}

#[test]
fn lowered_builtins_hold_over_three_passes_within_their_footprints() {
    let both = [Placement::InPlace, Placement::OutOfPlace];
    for builtin in clusters().iter().flat_map(builtins) {
        let (ranks, footprint) = (builtin.cluster.ranks(), builtin.footprint());
        for (phase, scaled) in [(0, false), (1, false), (0, true), (1, true)] {
            if scaled && !builtin.collective.reduces() {
                continue;
            }
            let placements: Vec<_> =
                both.into_iter().cycle().skip(phase).take(ranks as usize).collect();
            let lower = |(rank, &placement)| builtin.lower(rank, Usage { placement, scaled });
            let programs: Vec<_> = (0..).zip(&placements).map(lower).collect();
            for program in &programs {
                assert!(program.scratch_chunks <= footprint.scratch_chunks, "{builtin:?}");
                assert!(program.blocks.len() as u32 <= footprint.blocks, "{builtin:?}");
                for (_, step) in program.steps() {
                    for link in step.outgoing() {
                        assert!(link.channel < builtin.channels(), "{builtin:?}");
                        assert!(step.count <= footprint.message_chunks, "{builtin:?}");
                    }
                }
            }
            let plan = Plan { shape: builtin.shape(), programs };
            let remarks = verify_lowered(&plan, &placements, 3, scaled);
            assert_eq!(remarks.map_err(|fault| fault.to_string()), Ok(vec![]), "{builtin:?}");
        }
    }
}

/// A generator states what its rank's operands hold, and a plan's steps are followed to find out.
#[test]
fn the_weights_of_an_average_are_what_the_steps_of_all_ranks_make_them() {
    let usage = Usage { placement: Placement::OutOfPlace, scaled: false };
    let rows = |program: Program| {
        Vec::from_iter(program.steps().filter_map(|(_, step)| step.weights.clone()))
    };
    let mut builtins: Vec<_> = clusters().iter().flat_map(builtins).collect();
    builtins.retain(|it| it.collective.reduces() && it.instances < 3);
    for builtin in builtins {
        let (ranks, mut forms) = (builtin.cluster.ranks(), HashMap::from([(1, true)]));
        forms.insert(ranks, true);
        let verified = Verified::new(assemble(&builtin), &[usage.placement]).unwrap();
        for rank in 0..ranks {
            let stated = rows(builtin.lower_weighted(rank, usage));
            let found = rows(verified.lower_weighted(rank, usage));
            let held =
                |rows: &[Box<[Weight]>]| Vec::from_iter(rows.concat().iter().map(|it| it.ranks));
            assert_eq!(held(&stated), held(&found), "{builtin:?}");
            assert!(
                stated.iter().chain(&found).all(|row| row[0].is_mean || row[1].is_mean),
                "{builtin:?}"
            );
            for Weight { ranks, is_mean } in stated.concat() {
                assert_eq!(*forms.entry(ranks).or_insert(is_mean), is_mean, "{builtin:?}");
            }
        }
    }
}

/// What lets an executor keep partial results wider than the elements.
#[test]
fn in_rank_order_only_scratch_holds_partial_results_and_it_holds_nothing_else() {
    let is_scratch =
        |operand: &Operand| operand.as_local().is_some_and(|chunk| chunk.buffer == Buffer::Scratch);
    let mut builtins: Vec<_> = clusters().iter().flat_map(builtins).collect();
    builtins.retain(|it| it.collective.reduces() && it.algorithm.keeps_rank_order(it.collective));
    builtins.retain(|it| it.algorithm != Algorithm::Chain);
    let usages = [Placement::InPlace, Placement::OutOfPlace]
        .map(|placement| [false, true].map(|scaled| Usage { placement, scaled }));
    for (builtin, usage) in
        builtins.iter().flat_map(|it| usages.concat().into_iter().map(move |usage| (it, usage)))
    {
        let ranks = builtin.cluster.ranks();
        for program in (0..ranks).map(|rank| builtin.lower(rank, usage)) {
            let mut terms = 0;
            for (_, step) in program.steps() {
                let (resumes, pauses) =
                    (is_scratch(&step.sources[0]), is_scratch(&step.destinations[0]));
                let others = step.sources[1..].iter().chain(&step.destinations[1..]);
                assert!(!others.into_iter().any(is_scratch), "{builtin:?}");
                if step.sources.len() == 1 {
                    assert!(!resumes && !pauses, "{builtin:?}");
                    continue;
                }
                assert!(step.count == 1 && resumes == (terms > 0), "{builtin:?}");
                terms += step.sources.len() as u32 - u32::from(resumes);
                if pauses {
                    let room = step.writes().next().unwrap().index..program.scratch_chunks;
                    assert!(step.destinations.len() == 1 && room.start % 4 == 0 && room.len() >= 4);
                } else {
                    assert_eq!(std::mem::take(&mut terms), ranks, "{builtin:?}");
                }
            }
        }
    }
}

fn chain(cluster: &Cluster, collective: Collective, width: u32) -> Builtin {
    let algorithm = if width == 1 { Algorithm::Chain } else { Algorithm::WideChain { width } };
    Builtin { algorithm, collective, cluster: cluster.clone(), root: 0, instances: 2 }
}

/// So no partial result is rounded, or taken for elements.
#[test]
fn a_wide_chain_moves_partial_results_whole_and_only_through_scratch() {
    use Collective::{AllReduce, Reduce, ReduceScatter};
    let is_scratch = |it: &Operand| it.as_local().is_some_and(|it| it.buffer == Buffer::Scratch);
    let usage = Usage { placement: Placement::InPlace, scaled: true };
    for cluster in clusters() {
        for (collective, width) in [(AllReduce, 2), (ReduceScatter, 4), (Reduce, 2)] {
            let builtin = chain(&cluster, collective, width);
            let report = verify(&assemble(&builtin), Placement::OutOfPlace).unwrap();
            assert!(report.checked && report.summation != Summation::OutOfOrder, "{builtin:?}");
            for program in (0..cluster.ranks()).map(|rank| builtin.lower_weighted(rank, usage)) {
                assert!(program.scratch_chunks <= builtin.footprint().scratch_chunks);
                for (_, step) in program.steps() {
                    let [resumes, pauses] =
                        [&step.sources, &step.destinations].map(|it| is_scratch(&it[0]));
                    let Some(weights) = &step.weights else {
                        assert_eq!(step.count, if resumes || pauses { width } else { 1 });
                        continue;
                    };
                    assert_eq!(resumes, weights[0].ranks > 1, "{builtin:?}");
                    assert_eq!(pauses, weights[step.sources.len()].ranks < cluster.ranks());
                }
            }
        }
    }
}

/// It is held against every way to choose the host on which each rank's input is added.
#[test]
fn a_chain_sends_the_fewest_bytes_that_rank_order_allows() {
    for hosts in
        ["aaabbbccc", "abababab", "aabbaabb", "aaaaabbbbba", "abbbbbcc", "abcacbaac", "abc"]
    {
        let cluster = Cluster::new(hosts.chars());
        let (ranks, hosts) = (cluster.ranks(), cluster.host_count());
        for width in [1, 2, 4] {
            let cost = |choice: u32| {
                let place = |rank| choice / hosts.pow(rank) % hosts;
                let inputs = (0..ranks).filter(|&rank| place(rank) != cluster.host_of(rank));
                let moves = (1..ranks).filter(|&rank| place(rank) != place(rank - 1));
                inputs.count() as u32 + width * moves.count() as u32
            };
            let least = (0..hosts.pow(ranks)).map(cost).min().unwrap() + hosts - 1;
            let builtin = chain(&cluster, Collective::AllReduce, width);
            let usage = Usage { placement: Placement::OutOfPlace, scaled: false };
            let programs = (0..ranks).map(|rank| builtin.lower(rank, usage)).collect();
            let mut crossing = messages_of(Plan { shape: builtin.shape(), programs });
            crossing.retain(|&(from, to, _)| cluster.host_of(from) != cluster.host_of(to));
            let sent: u32 = crossing.iter().map(|message| message.2).sum();
            assert_eq!(sent, least * builtin.shape().chunks_per_segment, "{builtin:?}");
        }
    }
}

#[test]
fn the_result_of_a_chain_reaches_the_root_through_every_rank_of_its_host() {
    let builtin = chain(&Cluster::regular(3, 8), Collective::Reduce, 1);
    let entering = messages(&builtin).into_iter().filter(|&(from, to, _)| from >= 8 && to < 8);
    let mut received = [0; 8];
    entering.for_each(|(_, to, chunks)| received[to as usize] += chunks);
    assert_eq!(received, [builtin.instances; 8]);
}

#[test]
fn a_rank_is_an_inner_node_of_at_most_one_of_the_two_trees() {
    for ranks in 2..200 {
        let (algorithm, collective) = (Algorithm::DoubleTree, Collective::AllReduce);
        let cluster = Cluster::one_host(ranks);
        let builtin = Builtin { algorithm, collective, cluster, root: 0, instances: 1 };
        for rank in 0..ranks {
            let blocks = builtin.program(rank).blocks;
            let inner = blocks.iter().filter(|block| block.steps[0].incoming().count() > 0);
            assert!(inner.count() <= 1, "rank {rank} of {ranks}");
        }
    }
}

/// Writes out what `rank` sends up in `instance`, with brackets round each step's sum.
fn sum_at(plan: &Plan, instance: u32, rank: u32) -> String {
    let is_own = |step: &&Step| step.sources.contains(&Operand::local(Buffer::Input, instance));
    let step = plan.programs[rank as usize].steps().map(|(_, step)| step).find(is_own).unwrap();
    let term = |source: &Operand| match source {
        Operand::Link(link) => sum_at(plan, instance, link.peer),
        _ => rank.to_string(),
    };
    let terms: Vec<_> = step.sources.iter().map(term).collect();
    if terms.len() == 1 { terms.concat() } else { format!("({})", terms.join(" ")) }
}

#[test]
fn every_instance_of_the_fixed_tree_has_the_same_sum_and_its_own_leaders() {
    let (algorithm, instances) = (Algorithm::FixedTree, 8);
    for cluster in clusters().into_iter().chain([Cluster::regular(3, 60)]) {
        let last = cluster.ranks() - 1;
        for (collective, root) in [(Collective::AllReduce, 0), (Collective::Reduce, last)] {
            let builtin =
                Builtin { algorithm, collective, cluster: cluster.clone(), root, instances };
            let plan = assemble(&builtin);
            let whole = |instance| {
                let sums = (0..=last).map(|rank| sum_at(&plan, instance, rank));
                sums.max_by_key(String::len).unwrap()
            };
            assert_eq!(whole(0).split(' ').count() as u32, cluster.ranks(), "{builtin:?}");
            assert!((1..instances).all(|instance| whole(instance) == whole(0)), "{builtin:?}");
        }
    }
    let (collective, cluster) = (Collective::AllReduce, Cluster::regular(2, 8));
    let mut crossing = messages(&Builtin { algorithm, collective, cluster, root: 0, instances });
    crossing.retain(|(from, to, _)| from / 8 != to / 8);
    assert_eq!(crossing, Vec::from_iter((0..16).map(|rank| (rank, rank ^ 8, 1))));
}

/// Every message of a built-in, as (sender, receiver, chunks).
fn messages(builtin: &Builtin) -> Vec<(u32, u32, u32)> {
    messages_of(assemble(builtin))
}

fn messages_of(plan: Plan) -> Vec<(u32, u32, u32)> {
    let mut all = Vec::new();
    for (rank, program) in (0..).zip(plan.programs) {
        for (_, step) in program.steps() {
            all.extend(step.outgoing().map(|link| (rank, link.peer, step.count)));
        }
    }
    all
}

#[test]
fn data_enters_each_host_once() {
    use Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
    for builtin in clusters().iter().flat_map(builtins) {
        let (cluster, shape) = (&builtin.cluster, builtin.shape());
        let segments = match (builtin.algorithm, builtin.collective) {
            (Algorithm::Hierarchical, AllGather | ReduceScatter) => cluster.ranks(),
            (
                Algorithm::Hierarchical
                | Algorithm::Tree { .. }
                | Algorithm::DoubleTree
                | Algorithm::FixedTree
                | Algorithm::SerialTree,
                AllReduce,
            ) => 2,
            (Algorithm::Tree { .. } | Algorithm::Ring, Broadcast | Reduce) => 1,
            _ => continue,
        };
        let crossing = messages(&builtin).into_iter();
        let crossing = crossing.filter(|&(a, b, _)| cluster.host_of(a) != cluster.host_of(b));
        let least = segments * shape.chunks_per_segment * (cluster.host_count() - 1);
        assert_eq!(crossing.map(|message| message.2).sum::<u32>(), least, "{builtin:?}");
    }
}

#[test]
fn rings_and_trees_keep_to_the_links() {
    use Algorithm::{FixedTree, OneShot, Ordered, Pairwise, SerialTree, Star, TwoShot, TwoStep};
    for cluster in [sparse(1, 8), sparse(2, 8)] {
        let links = sparse_links(8);
        let all_pairs = |b: &Builtin| {
            matches!(b.algorithm, Algorithm::Chain | Algorithm::PairwiseIn { .. })
                || matches!(
                    b.algorithm,
                    OneShot
                        | TwoShot
                        | Pairwise
                        | TwoStep
                        | Ordered
                        | Star
                        | FixedTree
                        | SerialTree
                )
        };
        for builtin in builtins(&cluster).iter().filter(|builtin| !all_pairs(builtin)) {
            for (from, to, _) in messages(builtin) {
                let joined = links[from as usize % 8][to as usize % 8] > 0;
                assert!(joined || from / 8 != to / 8, "{from} to {to} in {builtin:?}");
            }
        }
    }
}

#[test]
fn the_formulas_for_loads_agree_with_counting() {
    let regular = [(1, 2), (1, 7), (1, 16), (2, 1), (2, 4), (3, 2), (4, 4), (9, 3)];
    for cluster in regular.map(|(hosts, size)| Cluster::regular(hosts, size)) {
        for builtin in builtins(&cluster).into_iter().filter(|builtin| builtin.instances == 1) {
            let (formula, counted) = (builtin.load(), Load::of(&assemble(&builtin), &cluster));
            let near = |what, formula: f64, counted: f64, slack: f64| {
                let agree = formula.max(counted) <= slack * formula.min(counted) + 1e-9;
                assert!(agree, "{what}: {formula} against {counted} counted, for {builtin:?}");
            };
            let copies = f64::from(counted.instances);
            near("crossing", formula.crossing_chunks, counted.crossing_chunks * copies, 1.0);
            // The model never chooses these, and only roughly knows their work within a host.
            if matches!(builtin.algorithm, Algorithm::ThreeStep | Algorithm::Relay) {
                continue;
            }
            for (ours, theirs) in
                [(formula.local, counted.local), (formula.network, counted.network)]
            {
                near("mean", ours.mean * ours.length, theirs.mean * theirs.length * copies, 1.0);
                near("busiest", ours.busiest, theirs.busiest * copies, 1.5);
            }
            let hops = |load: Load| load.local.hops + load.network.hops;
            near("hops", hops(formula), hops(counted), 2.0);
        }
    }
}
