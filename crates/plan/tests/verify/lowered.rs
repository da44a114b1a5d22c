use oxccl_plan::Collective::{self, *};
use oxccl_plan::Placement::{self, InPlace, OutOfPlace};
use oxccl_plan::verify::verify_lowered;

use crate::plan;

fn verdict(collective: Collective, placement: Placement, scaled: bool, ranks: &[&str]) -> String {
    match verify_lowered(&plan(collective, ranks), &vec![placement; ranks.len()], 3, scaled) {
        Ok(_) => "ok".to_owned(),
        Err(fault) => fault.to_string(),
    }
}

#[test]
fn reuse_of_scratch_must_be_ordered_across_passes() {
    assert_eq!(
        verdict(AllReduce, OutOfPlace, false, &["i0 -> s0 | s0 -> o0 @0.0"]),
        "race at rank 0, thread block 0, step 0: in pass 2, writes s[0] while thread block 1, step 0 \
         in pass 0 reads s[0], and nothing orders the two"
    );
    assert_eq!(verdict(AllReduce, OutOfPlace, false, &["i0 -> s0 ^1.0 | s0 -> o0 @0.0"]), "ok");
    assert_eq!(verdict(AllReduce, OutOfPlace, false, &["i0 -> o0 | o0 -> s0 @0.0"]), "ok");
}

#[test]
fn a_value_from_another_pass_is_wrong() {
    let stale = verdict(AllReduce, OutOfPlace, false, &["s0 -> o0; i0 -> s0"]);
    assert!(stale.starts_with("wrong"), "{stale}");
}

#[test]
fn the_input_is_never_written_and_missing_buffers_never_touched() {
    assert!(
        verdict(AllReduce, OutOfPlace, false, &["i0 -> o0; o0 -> i0"])
            .ends_with("writes i[0], though a schedule never writes its input")
    );
    assert!(
        verdict(Reduce, InPlace, false, &["i0 p1 -> o0", "i0 -> o0 p0"])
            .ends_with("uses o[0], but the rank has 0 output chunks")
    );
    assert!(
        verdict(Broadcast, InPlace, false, &["i0 -> p1", "p0 -> o0; i0 -> s0"])
            .ends_with("uses i[0], but the rank has 0 input chunks")
    );
}

#[test]
fn the_input_is_read_only_for_the_callers_value() {
    let ranks = ["p1 i0 -> o0; i0 -> p1", "i0 -> p0; p0 -> o0"];
    assert!(
        verdict(AllReduce, InPlace, false, &ranks)
            .ends_with("reads i[0], which no longer holds the caller's value")
    );
}

#[test]
fn scaled_results_come_through_the_input_exactly_once() {
    let through_alias = ["p1 o0 -> o0 p1", "i0 -> p0; p0 -> o0"];
    assert_eq!(verdict(AllReduce, InPlace, false, &through_alias), "ok");
    assert!(verdict(AllReduce, InPlace, true, &through_alias).contains("rank 0's unscaled i[0]"));
    assert!(verdict(AllReduce, InPlace, true, &[""]).starts_with("wrong"));
    assert_eq!(verdict(AllReduce, InPlace, true, &["i0 -> o0"]), "ok");
    assert_eq!(verdict(AllReduce, InPlace, false, &["i0 -> o0; i0 -> o0"]), "ok");
    assert!(verdict(AllReduce, InPlace, true, &["i0 -> o0; i0 -> o0"]).starts_with("wrong"));
    assert_eq!(verdict(AllReduce, InPlace, false, &["i0 -> o0 | i0 -> s0"]), "ok");
    assert!(verdict(AllReduce, InPlace, true, &["i0 -> o0 | i0 -> s0"]).starts_with("race"));
}

#[test]
fn each_rank_has_its_own_placement() {
    let plan = plan(Broadcast, &["i0 -> p1", "p0 -> o0"]);
    assert!(verify_lowered(&plan, &[InPlace, OutOfPlace], 3, false).is_ok());
    assert!(verify_lowered(&plan, &[OutOfPlace, InPlace], 3, false).is_err());
}
