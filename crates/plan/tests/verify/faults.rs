use oxccl_plan::Collective::{self, *};
use oxccl_plan::Placement::{self, InPlace, OutOfPlace};
use oxccl_plan::catalog::Verified;
use oxccl_plan::verify::{FaultKind, Remark, infer_root, verify};
use oxccl_plan::{Operand, StepId};

use crate::plan;

#[track_caller]
fn fault(collective: Collective, placement: Placement, ranks: &[&str]) -> String {
    verify(&plan(collective, ranks), placement).unwrap_err().to_string()
}

#[track_caller]
fn remarks(collective: Collective, placement: Placement, ranks: &[&str]) -> Vec<Remark> {
    verify(&plan(collective, ranks), placement).unwrap().remarks
}

#[test]
fn every_collective_has_a_sound_plan_that_no_other_accepts() {
    let plans = [
        (AllReduce, ["i0 -> p1; p1 i0 -> o0", "i0 -> p0; p0 i0 -> o0"]),
        (AllGather, ["i0 -> o0 p1; p1 -> o1", "i0 -> o1 p0; p0 -> o0"]),
        (ReduceScatter, ["i1 -> p1; p1 i0 -> o0", "i0 -> p0; p0 i1 -> o0"]),
        (AllToAll, ["i1 -> p1; i0 -> o0; p1 -> o1", "i0 -> p0; i1 -> o1; p0 -> o0"]),
        (Broadcast, ["i0 -> o0 p1", "p0 -> o0"]),
        (Reduce, ["i0 p1 -> o0", "i0 -> p0"]),
        (Gather, ["i0 -> o0; p1 -> o1", "i0 -> p0"]),
        (Scatter, ["i0 -> o0; i1 -> p1", "p0 -> o0"]),
    ];
    // These do what a rooted collective asks, and more.
    let supersets = [(AllReduce, Reduce), (AllGather, Gather)];
    for (written_for, ranks) in plans {
        for placement in [InPlace, OutOfPlace] {
            let report = verify(&plan(written_for, &ranks), placement).unwrap();
            assert!(report.checked && report.remarks.is_empty(), "{written_for}");
        }
        for (other, _) in plans {
            let sound = verify(&plan(other, &ranks), OutOfPlace).is_ok();
            let expected = other == written_for || supersets.contains(&(written_for, other));
            assert_eq!(sound, expected, "{written_for} as {other}");
        }
    }
}

#[test]
fn the_proof_orders_steps_across_blocks() {
    let plan = plan(Broadcast, &["s0 -> o0 @1.0 | i0 -> s0"]);
    let order = [StepId { block: 1, step: 0 }, StepId { block: 0, step: 0 }];
    assert_eq!(verify(&plan, OutOfPlace).unwrap().proof.orders, [order]);
}

#[test]
fn invalid_steps_are_named() {
    let cases = [
        ("i1 -> o0", "uses i[1], but the rank has 1 input chunks"),
        ("s3 -> p1 *2", "uses s[4], but the rank has 4 scratch chunks"),
        ("s4294967295 -> p1 *2", "uses s[4294967295], but the rank has 4 scratch chunks"),
        ("i0 -> o0 *0", "moves 0 chunks; a step moves 1 to 16777216"),
        ("-> o0", "has a destination but no source"),
        ("i0 -> p0", "has its own rank as a peer"),
        ("i0 -> p2", "has rank 2 as a peer, but there are 2 ranks"),
        ("i0 -> p1.256", "uses channel 256; the limit is 256 channels"),
        ("i0 -> p1 p1", "has rank 1, channel 0 twice in its destinations"),
        ("@0.1", "waits for thread block 0, step 1, which does not exist"),
        ("^1.0", "waits for thread block 1, step 0, which does not exist"),
        ("s0 -> s1 *2", "writes 2 chunks from s[1] on, which partly overlap those from s[0] on"),
        ("p1 -> s0 s1 *2", "writes 2 chunks from s[0] on, which partly overlap those from s[1] on"),
        ("s0 -> p1 *2", "sends 2 chunks to rank 1, thread block 0, step 0, which receives 1"),
        (
            "i0 -> p1.1",
            "sends a message that is never received: on channel 1, 1 go to rank 1, which receives 0",
        ),
    ];
    for (step, cause) in cases {
        let expected = format!("invalid at rank 0, thread block 0, step 0: {cause}");
        assert_eq!(fault(AllReduce, OutOfPlace, &[step, "p0 -> o0"]), expected);
    }
    assert_eq!(
        fault(AllReduce, InPlace, &["i0 -> p1 | i0 -> p1", "p0 -> s0; p0 -> s0"]),
        "invalid at rank 0, thread block 1, step 0: sends to rank 1 on channel 0, and so does \
         thread block 0"
    );
    let mut wide = plan(Custom, &["i0 -> o0"]);
    let step = &mut wide.programs[0].blocks[0].steps[0];
    step.sources.extend((0..16).map(|_| Operand::local(oxccl_plan::Buffer::Input, 0)));
    assert_eq!(verify(&wide, InPlace).unwrap_err().cause, "has 17 sources; the limit is 16");
}

#[test]
fn aliases_overlap_only_in_place() {
    let mut shift = plan(Custom, &["i0 -> o1 *2"]);
    shift.shape.chunks_per_segment = 3;
    assert!(!verify(&shift, OutOfPlace).unwrap().checked);
    assert_eq!(verify(&shift, InPlace).unwrap_err().kind, FaultKind::Invalid);
}

#[test]
fn huge_buffers_are_refused_before_they_are_allocated() {
    let limit = "invalid: the plan has more than the limit of 16777216 chunks";
    let mut huge = plan(AllToAll, &["", ""]);
    huge.programs[1].scratch_chunks = u32::MAX;
    assert_eq!(verify(&huge, InPlace).unwrap_err().to_string(), limit);
    let mut huge = plan(AllToAll, &["", ""]);
    huge.shape.chunks_per_segment = u32::MAX;
    assert_eq!(verify(&huge, InPlace).unwrap_err().to_string(), limit);
}

#[test]
fn links_hold_two_messages_and_no_more() {
    let exchange =
        |peer: &str, n| format!("i0 -> {peer};").repeat(n) + &format!("{peer} -> s0;").repeat(n);
    assert_eq!(remarks(Custom, OutOfPlace, &[&exchange("p1", 2), &exchange("p0", 2)]), []);
    assert_eq!(
        fault(Custom, OutOfPlace, &[&exchange("p1", 3), &exchange("p0", 3)]),
        "deadlock at rank 0, thread block 0, step 2: waits for rank 1, thread block 0, step 3 to \
         make room on channel 0, which holds 2 messages; 2 thread blocks wait for each other"
    );
}

#[test]
fn a_deadlock_is_blamed_on_its_cause_and_not_a_victim() {
    assert_eq!(
        fault(Custom, InPlace, &["p1 -> o0", "p2 -> p2 p0", "p1 -> p1"]),
        "deadlock at rank 1, thread block 0, step 0: waits for a message on channel 0 from rank 2, \
         thread block 0, step 0; 2 thread blocks wait for each other"
    );
    assert_eq!(
        fault(Custom, InPlace, &["p1 -> o0", "p2 -> p0", ""]),
        "deadlock at rank 1, thread block 0, step 0: waits for a message on channel 0 that rank 2 \
         never sends"
    );
    assert_eq!(
        fault(Custom, InPlace, &["@0.1; i0 -> s0"]),
        "deadlock at rank 0, thread block 0, step 0: waits for thread block 0, step 1, which \
         cannot run before it"
    );
}

#[test]
fn unordered_accesses_race() {
    let ranks = ["i0 -> p1 | p1 -> o0", "i0 -> p0; p0 -> o0"];
    assert_eq!(remarks(Custom, OutOfPlace, &ranks), []);
    assert_eq!(
        fault(Custom, InPlace, &ranks),
        "race at rank 0, thread block 1, step 0: writes o[0] while thread block 0, step 0 reads \
         i[0], and nothing orders the two"
    );
}

#[test]
fn messages_order_accesses_but_room_on_a_link_does_not() {
    assert_eq!(remarks(Custom, InPlace, &["i0 -> p1 | p1 -> o0", "p0 -> p0"]), []);
    // With exactly two slots, the third send would follow the write through rank 1's receives.
    let ranks = [
        "i0 -> s0 p1.1 | i0 -> p1; i0 -> p1; i0 -> p1; s0 -> o0",
        "p0.1 -> s0; p0 -> s0; p0 -> s0; p0 -> s0",
    ];
    assert!(fault(Custom, OutOfPlace, &ranks).starts_with("race"));
}

#[test]
fn an_order_that_only_messages_give_becomes_a_wait() {
    let ranks = ["i0 -> s0; i0 -> s1 p1 | p1 -> s2; s0 s1 -> o0", "p0 -> p0"];
    let with_wait = ["i0 -> s0; i0 -> s1 p1 | p1 -> s2; s0 s1 -> o0 @0.1", "p0 -> p0"];
    let verified = Verified::new(plan(Custom, &ranks), &[InPlace, OutOfPlace]).unwrap();
    assert_eq!(verified.plan, plan(Custom, &with_wait));
}

#[test]
fn a_copy_onto_its_own_alias_is_no_access() {
    let ranks = ["i0 -> o0 | i0 -> p1; p1 -> o1", "i0 -> o1 p0.0 | o1 -> s0; p0 -> o0"];
    assert_eq!(remarks(AllGather, InPlace, &ranks), []);
    assert!(fault(AllGather, OutOfPlace, &ranks).starts_with("race"));
}

#[test]
fn wrong_results_name_the_last_writer() {
    assert_eq!(
        fault(AllReduce, InPlace, &["i0 -> p1; p1 i0 -> o0", "p0 i0 -> o0 p0"]),
        "wrong at rank 0, thread block 0, step 1: leaves rank 0's i[0] + rank 0's i[0] + rank 1's \
         i[0] in o[0], which should hold the sum of every rank's i[0]"
    );
    assert_eq!(
        fault(Broadcast, InPlace, &["i0 -> p1", "p0 -> s0"]),
        "wrong at rank 1: no step writes o[0], which should hold rank 0's i[0]"
    );
    assert_eq!(
        fault(Broadcast, OutOfPlace, &["i0 -> o0", "i0 -> o0"]),
        "wrong at rank 1, thread block 0, step 0: leaves rank 1's unwritten i[0] in o[0], which \
         should hold rank 0's i[0]"
    );
    assert_eq!(
        fault(Broadcast, OutOfPlace, &["i0 -> o0; i0 i0 -> s0"]),
        "wrong at rank 0, thread block 0, step 1: reduces, but broadcast has no operator to reduce \
         with"
    );
    // The right number of terms is not enough.
    assert!(fault(Reduce, InPlace, &["p1 -> s0; s0 s0 -> o0", "i0 -> p0"]).starts_with("wrong"));
    let doubling = "i0 i0 -> i0;".repeat(100);
    assert!(fault(AllReduce, InPlace, &[&doubling, ""]).contains("+ ... in o[0]"));
}

#[test]
fn junk_matters_only_in_a_result() {
    assert_eq!(remarks(AllReduce, OutOfPlace, &["s0 o0 -> s1; i0 -> o0"]), []);
    assert_eq!(remarks(Custom, OutOfPlace, &["i0 o0 -> o0"]), []);
    assert!(fault(Custom, OutOfPlace, &["i0 s0 -> o0"]).contains("rank 0's unwritten s[0]"));
}

#[test]
fn a_buffer_that_a_rank_lacks_is_temporary_space() {
    let gather = ["i0 -> o0; p1 -> o1", "i0 -> o0; o0 -> p0"];
    assert_eq!(remarks(Gather, OutOfPlace, &gather), []);
    assert_eq!(remarks(Broadcast, OutOfPlace, &["i0 -> o0 p1", "p0 -> i0; i0 -> o0"]), []);
}

#[test]
fn overwritten_input_is_a_remark_out_of_place() {
    let ranks = ["p1 i0 -> i0; i0 -> o0", "i0 -> p0"];
    assert_eq!(remarks(Reduce, OutOfPlace, &ranks), [Remark::OverwritesInput]);
    assert_eq!(remarks(Reduce, InPlace, &ranks), []);
}

#[test]
fn association_is_a_remark_but_commutation_is_not() {
    let one_shot = |sums: [&str; 3]| {
        let sends = ["p1 p2", "p0 p2", "p0 p1"];
        let ranks = [0, 1, 2].map(|rank| format!("i0 -> {}; {} -> o0", sends[rank], sums[rank]));
        remarks(AllReduce, OutOfPlace, &ranks.each_ref().map(String::as_str))
    };
    assert_eq!(one_shot(["i0 p1 p2", "i0 p0 p2", "p1 p0 i0"]), []);
    assert_eq!(one_shot(["i0 p1 p2", "i0 p0 p2", "i0 p0 p1"]), [Remark::RankDependentOrder]);
}

#[test]
fn roots_follow_from_the_flow_of_data() {
    let plans = [
        (Broadcast, ["p1 -> o0", "i0 -> o0 p0"]),
        (Reduce, ["i0 -> p1", "i0 p0 -> o0"]),
        (Gather, ["i0 -> p1", "i0 -> o1; p0 -> o0"]),
        (Scatter, ["p1 -> o0", "i1 -> o0; i0 -> p0"]),
    ];
    for (collective, ranks) in plans {
        for placement in [InPlace, OutOfPlace] {
            assert_eq!(infer_root(&plan(collective, &ranks), placement), Ok(1), "{collective}");
        }
    }
}
