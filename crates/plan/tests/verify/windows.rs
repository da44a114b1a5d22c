//! Operands in a peer's window and multicast operands.

use oxccl_plan::Collective::{self, *};
use oxccl_plan::Placement::{InPlace, OutOfPlace};
use oxccl_plan::catalog::Verified;
use oxccl_plan::verify::{Remark, Summation, verify, verify_lowered};
use oxccl_plan::{Plan, Route, Shape};

use crate::plan;

/// A rank for each of `bodies`. A `#` is a barrier of all ranks, made of signals.
fn with_barriers(collective: Collective, bodies: &[&str]) -> Plan {
    let expand = |(rank, body): (usize, &&str)| {
        let peers = (0..bodies.len()).filter(|&peer| peer != rank);
        let sends: String = peers.clone().map(|peer| format!(" p{peer}")).collect();
        let receives: String = peers.map(|peer| format!("p{peer} ->;")).collect();
        body.replace('#', &format!("; s3 ->{sends}; {receives}"))
    };
    let ranks: Vec<_> = bodies.iter().enumerate().map(expand).collect();
    plan(collective, &ranks.iter().map(String::as_str).collect::<Vec<_>>())
}

fn verdict(collective: Collective, bodies: &[&str]) -> String {
    let report = verify(&with_barriers(collective, bodies), OutOfPlace);
    report.map_or_else(|fault| fault.to_string(), |_| "ok".to_owned())
}

/// Each of three ranks reduces one chunk in the switch, and stores it everywhere.
fn switch_all_reduce() -> Plan {
    let bodies = ["# all:i0 -> all:o0 #", "# all:i1 -> all:o1 #", "# all:i2 -> all:o2 #"];
    let Plan { shape, programs } = with_barriers(AllReduce, &bodies);
    Plan { shape: Shape { chunks_per_segment: 3, ..shape }, programs }
}

#[test]
fn loads_and_stores_between_two_barriers_are_sound() {
    let plans = [
        (AllGather, ["# i0 -> o0 1:o0 #", "# i0 -> o1 0:o1 #"]),
        (AllGather, ["# i0 -> all:o0 #", "# i0 -> all:o1 #"]),
        (ReduceScatter, ["# i0 1:i0 -> o0 #", "# 0:i1 i1 -> o0 #"]),
        (ReduceScatter, ["# all:i0 -> o0 #", "# all:i1 -> o0 #"]),
    ];
    let plans = plans.map(|(collective, bodies)| with_barriers(collective, &bodies));
    for plan in plans.into_iter().chain([switch_all_reduce()]) {
        for placement in [InPlace, OutOfPlace] {
            let report = verify(&plan, placement).unwrap();
            assert!(report.uses_windows && report.remarks.is_empty(), "{plan:?}");
            assert_eq!(report.implied_waits, []);
        }
        let mixed = &[InPlace, OutOfPlace, InPlace][..plan.programs.len()];
        assert_eq!(verify_lowered(&plan, mixed, 3, false), Ok(vec![]));
    }
}

#[test]
fn only_equal_shares_that_pass_nothing_but_the_switch_take_its_route() {
    let route = |plan: Plan| verify(&plan, OutOfPlace).unwrap().dataflow.map(|it| it.route);
    assert_eq!(route(switch_all_reduce()), Some(Route::Switch));
    for (collective, bodies, is_switched) in [
        (AllGather, ["# i0 -> all:o0 #", "# i0 -> all:o1 #"], true),
        (ReduceScatter, ["# all:i0 -> o0 #", "# all:i1 -> o0 #"], true),
        (AllGather, ["# i0 -> all:o0 #", "# i0 -> o1 0:o1 #"], false),
        (ReduceScatter, ["# all:i0 -> o0 #", "# 0:i1 i1 -> o0 #"], false),
        (AllReduce, ["# all:i0 -> o0 #"; 2], false),
        (AllReduce, ["# all:i0 -> all:o0 #", "# #"], false),
    ] {
        let expected = is_switched.then_some(Route::Switch);
        assert_eq!(route(with_barriers(collective, &bodies)), expected, "{bodies:?}");
    }
}

#[test]
fn a_window_is_used_only_while_its_owner_is_in_the_call() {
    assert_eq!(verdict(Broadcast, &["p1 ->; i0 -> o0 1:o0; s3 -> p1", "s3 -> p0; p0 ->"]), "ok");
    assert_eq!(
        verdict(Broadcast, &["i0 -> o0 1:o0; s3 -> p1", "p0 ->"]),
        "race at rank 0, thread block 0, step 0: uses the window of rank 1, which may not have \
         started the call"
    );
    assert_eq!(
        verdict(Broadcast, &["i0 -> o0; s3 -> p1", "p0 ->; 0:i0 -> o0"]),
        "race at rank 1, thread block 0, step 1: uses the window of rank 0, which may have \
         finished the call"
    );
    // Signals order through a third rank too, but a multicast store needs every rank.
    let root = "p2 ->; i0 -> all:o0; s3 -> p1";
    assert_eq!(verdict(Broadcast, &[root, "s3 -> p2; p0 -> p2", "p1 -> p0; p1 ->"]), "ok");
    let early = verdict(Broadcast, &[root, "s3 -> p2; p0 ->", "p1 -> p0"]);
    assert!(early.ends_with("rank 2, which may have finished the call"), "{early}");
    // A link may hold any number of messages, so room on it says nothing about the receiver.
    let sends = "s3 -> p1; s3 -> p1; s3 -> p1; i0 -> o0 1:o0; s3 -> p1";
    let blind = verdict(Broadcast, &[sends, "p0 ->; p0 ->; p0 ->; p0 ->"]);
    assert!(blind.ends_with("may not have started the call"), "{blind}");
}

#[test]
fn races_between_ranks_are_found() {
    assert_eq!(verdict(Broadcast, &["# i0 -> o0 1:s0 #", "# # s0 -> o0"]), "ok");
    assert_eq!(
        verdict(Broadcast, &["# i0 -> o0 1:s0 #", "# s0 -> o0 #"]),
        "race at rank 0, thread block 0, step 2: writes rank 1's s[0] while rank 1, thread block \
         0, step 2 reads s[0], and nothing orders the two"
    );
    // Two peers write a third rank's chunk.
    let both = verdict(Broadcast, &["# i0 -> all:o0 #", "# 0:i0 -> 2:o0 #", "# #"]);
    assert!(
        both.starts_with("race") && both.matches("writes rank 2's o[0]").count() == 2,
        "{both}"
    );
    // In place, each rank overwrites what the other is loading.
    for body in [["# i0 1:i0 -> o0 #", "# 0:i0 i0 -> o0 #"], ["# all:i0 -> o0 #"; 2]] {
        let plan = with_barriers(AllReduce, &body);
        assert!(verify(&plan, OutOfPlace).is_ok());
        assert!(verify(&plan, InPlace).unwrap_err().cause.ends_with("nothing orders the two"));
    }
}

#[test]
fn a_peers_scratch_must_be_free_before_the_next_pass_writes_it() {
    let passes = |bodies: &[&str]| {
        verify_lowered(&with_barriers(Broadcast, bodies), &[OutOfPlace; 2], 3, false)
    };
    assert_eq!(passes(&["# i0 -> o0 1:s0 #", "# # s0 -> o0"]), Ok(vec![]));
    // The receiver signals that it is ready from a block that does not wait for the one that reads.
    let hasty = ["p1 ->; i0 -> o0 1:s0 p1", "s3 -> p0 | p0 ->; s0 -> o0"];
    assert_eq!(verdict(Broadcast, &hasty), "ok");
    assert!(passes(&hasty).unwrap_err().cause.ends_with("nothing orders the two"));
}

#[test]
fn wrong_results_are_found() {
    assert_eq!(
        verdict(AllGather, &["# i0 -> o0; o0 -> 1:o0 #", "# i0 -> o1; s0 -> 0:o1 #"]),
        "wrong at rank 1, thread block 0, step 3: leaves rank 1's unwritten s[0] in rank 0's o[1], \
         which should hold rank 1's i[0]"
    );
    // A multicast load already has the rank's own term.
    let twice = verdict(ReduceScatter, &["# i0 all:i0 -> o0 #", "# all:i1 -> o0 #"]);
    assert!(twice.contains("leaves rank 0's i[0] + rank 0's i[0] + rank 1's i[0] in"), "{twice}");
    let reducing = verdict(Broadcast, &["# all:s0 -> o0 #", "# #"]);
    assert!(reducing.ends_with("broadcast has no operator to reduce with"), "{reducing}");
    let unscaled = verify_lowered(&switch_all_reduce(), &[OutOfPlace; 3], 1, true).unwrap_err();
    assert!(unscaled.cause.contains("rank 0's unscaled i[0]"), "{unscaled}");
}

#[test]
fn a_multicast_sum_has_no_known_order() {
    let report = |bodies: &[&str]| verify(&with_barriers(AllReduce, bodies), OutOfPlace).unwrap();
    let each = report(&["# all:i0 -> o0 #"; 3]);
    assert_eq!(each.summation, Summation::OutOfOrder);
    assert_eq!(each.remarks, [Remark::RankDependentOrder]);
    let pulled = report(&["# i0 1:i0 2:i0 -> all:o0 #", "# #", "# #"]);
    assert_eq!((pulled.summation, pulled.remarks), (Summation::InRankOrder, vec![]));
}

#[test]
fn a_window_operand_names_memory_that_exists() {
    for (step, cause) in [
        ("i0 -> 0:o0", "has its own rank as a peer"),
        ("i0 -> 2:o0", "has rank 2 as a peer, but there are 2 ranks"),
        ("i0 -> 1:s4", "uses s[4], but rank 1 has 4 scratch chunks"),
        ("1:i0 -> o0", "uses i[0], but rank 1 has 0 input chunks"),
        ("o0 -> all:i0", "uses i[0], but rank 1 has 0 input chunks"),
        (
            "s0 -> all:s1 *2",
            "writes 2 chunks from s[1] on, which partly overlap those from s[0] on",
        ),
    ] {
        let expected = format!("invalid at rank 0, thread block 0, step 0: {cause}");
        assert_eq!(verdict(Broadcast, &[step, ""]), expected);
    }
    assert_eq!(verdict(Broadcast, &["i0 -> o0 # s0 -> 1:s1 *2 #", "# 0:i0 -> o0 #"]), "ok");
}

/// Selection, lowering and the XML writer all take a `Verified`.
#[test]
fn a_sound_plan_is_refused_since_no_executor_interprets_it() {
    assert_eq!(
        Verified::new(switch_all_reduce(), &[OutOfPlace]).unwrap_err().to_string(),
        "invalid: the plan is sound, but no executor interprets steps that use a peer's window or multicast"
    );
}
