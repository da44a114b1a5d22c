//! What the passes make of particular programs. That it is right is the business of `random`.

use oxccl_plan::compile::{Builder, Hints, Options, Replication, Span};
use oxccl_plan::{Collective, Placement, Plan, Step};

use crate::{builder, sum_of_two};

fn compile(builder: &Builder, options: Options) -> Plan {
    builder.compile(&options).unwrap().plan
}

fn steps(plan: &Plan) -> impl Iterator<Item = &Step> {
    plan.programs.iter().flat_map(|program| program.steps()).map(|(_, step)| step)
}

fn is_fused(step: &&Step) -> bool {
    step.incoming().chain(step.outgoing()).count() == 2
}

/// Sends each rank's `chunk` round the ring that visits the ranks in `order`.
fn circulate(builder: &mut Builder, order: &[u32], chunk: u32) {
    let chunks = builder.shape().chunks_per_segment;
    for first in 0..order.len() {
        let at =
            |hop| Span::output(order[(first + hop) % order.len()], order[first] * chunks + chunk);
        (1..order.len())
            .for_each(|hop| builder.copy(at(hop - 1), at(hop), Hints::default()).unwrap());
    }
}

#[test]
fn many_chunks_on_one_ring_stay_fused_in_two_slots() {
    let mut ring = builder(Collective::AllGather, 5, 7, Placement::InPlace);
    (0..7).for_each(|chunk| circulate(&mut ring, &[0, 1, 2, 3, 4], chunk));
    let plan = compile(&ring, Options::default());
    assert_eq!(steps(&plan).filter(is_fused).count(), 5 * 7 * 3);
    assert!(plan.programs.iter().all(|program| program.blocks.len() == 1));
}

#[test]
fn rings_that_share_a_link_get_a_channel_each() {
    let mut rings = builder(Collective::AllGather, 4, 2, Placement::InPlace);
    circulate(&mut rings, &[0, 1, 2, 3], 0);
    circulate(&mut rings, &[0, 1, 3, 2], 1);
    let plan = compile(&rings, Options::default());
    assert_eq!(steps(&plan).filter(is_fused).count(), 4 * 2 * 2);
    assert_eq!(steps(&plan).flat_map(Step::outgoing).map(|link| link.channel).max(), Some(1));
}

#[test]
fn sends_and_receives_share_blocks_only_when_blocks_run_short() {
    for (ranks, blocks) in [(8, 7 + 7 + 1), (40, 39 + 1)] {
        let mut direct = builder(Collective::AllToAll, ranks, 1, Placement::OutOfPlace);
        for (from, to) in (0..ranks * ranks).map(|pair| (pair / ranks, pair % ranks)) {
            direct.copy(Span::input(from, to), Span::output(to, from), Hints::default()).unwrap();
        }
        assert_eq!(compile(&direct, Options::default()).programs[3].blocks.len(), blocks);
    }
}

#[test]
fn batched_instances_never_wait_for_each_other() {
    let mut mixed = builder(Collective::Broadcast, 3, 2, Placement::InPlace);
    let both = |rank| Span::input(rank, 0).with_count(2);
    mixed.copy(both(0), both(1), Hints::default()).unwrap();
    (0..2).for_each(|at| mixed.copy(both(1).nth(at), both(2).nth(at), Hints::default()).unwrap());
    let waits = |replication| {
        let plan = compile(&mixed, Options { instances: 2, replication, ..Options::default() });
        steps(&plan).map(|step| step.waits.len()).sum::<usize>()
    };
    assert_eq!((waits(Replication::Batched), waits(Replication::Interleaved)), (2, 4));
}

#[test]
fn a_run_of_reductions_can_do_its_waiting_first() {
    let mut sum = builder(Collective::Reduce, 4, 1, Placement::InPlace);
    let shares = sum.scratch("shares");
    for rank in 1..4 {
        let share = Span::new(0, shares, sum.size(0, shares));
        sum.copy(Span::input(rank, 0), share, Hints::default()).unwrap();
        sum.reduce(share, Span::input(0, 0), Hints { send_block: Some(0), ..Hints::default() })
            .unwrap();
    }
    let waits = |hoist_waits| {
        let plan =
            compile(&sum, Options { manual_blocks: true, hoist_waits, ..Options::default() });
        plan.programs[0].blocks[0].steps.iter().map(|step| step.waits.len()).collect::<Vec<_>>()
    };
    assert_eq!((waits(false), waits(true)), (vec![1, 1, 1], vec![3, 0, 0]));
}

#[test]
fn a_long_copy_is_cut_to_the_length_that_msccl_takes() {
    let mut long = builder(Collective::Broadcast, 2, 100, Placement::InPlace);
    let all = |rank| Span::input(rank, 0).with_count(100);
    long.copy(all(0), all(1), Hints::default()).unwrap();
    let plan = compile(&long, Options::default());
    assert_eq!(steps(&plan).map(|step| step.count).collect::<Vec<_>>(), [71, 29, 71, 29]);
}

#[test]
fn named_blocks_that_clash_are_refused() {
    let refusal = |second: (u32, u32), block, channel| {
        let mut program = builder(Collective::Custom, 3, 1, Placement::OutOfPlace);
        for ((from, to), block, channel) in [((0, 1), 0, 0), (second, block, channel)] {
            let hints = Hints {
                send_block: Some(block),
                receive_block: Some(block),
                channel: Some(channel),
            };
            program.copy(Span::input(from, 0), Span::output(to, 0), hints).unwrap();
        }
        assert!(program.compile(&Options::default()).is_ok());
        let error =
            program.compile(&Options { manual_blocks: true, ..Options::default() }).unwrap_err();
        assert_eq!((error.operation, error.conflict), (Some(1), Some(0)));
        error.message
    };
    assert!(refusal((0, 2), 0, 0).contains("it has to send to rank 1 on channel 0"));
    assert!(
        refusal((2, 0), 0, 1).ends_with("receive from rank 2 on channel 1: it is on channel 0")
    );
    assert!(refusal((0, 1), 1, 0).ends_with("thread block 0 does; use another channel"));
}

#[test]
fn limits_are_refused_at_once() {
    let refusal = |program: &Builder, instances| {
        program.compile(&Options { instances, ..Options::default() }).unwrap_err().message
    };
    assert_eq!(refusal(&sum_of_two(), 0), "there can be 1 to 256 instances, but not 0");
    let mut wide = sum_of_two();
    wide.copy(
        Span::input(0, 0),
        Span::output(1, 0),
        Hints { channel: Some(99), ..Hints::default() },
    )
    .unwrap();
    assert_eq!(
        refusal(&wide, 3),
        "3 instances of 100 channels each pass the limit of 256 channels"
    );
    let mut doubling = sum_of_two();
    let total = Span::output(2, 1);
    (0..80).for_each(|_| doubling.reduce(total, total, Hints::default()).unwrap());
    assert!(refusal(&doubling, 1).ends_with("terms in its results"));
}
