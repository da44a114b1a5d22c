//! Dartagnan's tests of the PTX memory model, in `$OXCCL_TEST_CORPUS/gpu/litmus`.
//!
//! Those that need proxies or other forms of barrier, or that deadlock by design, are left out.

use std::fs::read_to_string;

use super::format::{Litmus, Quantifier};
use super::trials::Trials;
use super::{TRIALS_TO_RULE_OUT, TRIALS_TO_SHOW};

#[test]
fn no_forbidden_outcome_shows_and_most_allowed_ones_do() {
    let Some(corpus) = oxccl_testing::corpus() else { return };
    let folder = corpus.join("gpu/litmus");
    let (mut ruled_out, mut wrong, mut shown, mut missed) = (vec![], vec![], vec![], vec![]);
    let verdicts = read_to_string(folder.join("expected.csv")).unwrap();
    for (name, claim_holds) in verdicts.lines().map(|line| line.split_once(',').unwrap()) {
        let Some(test) = Litmus::parse(&read_to_string(folder.join(name)).unwrap()) else {
            continue;
        };
        let Some(mut trials) = Trials::new(&test) else { continue };
        let is_allowed = (claim_holds == "1") == (test.quantifier == Quantifier::Exists);
        let count = if is_allowed { TRIALS_TO_SHOW } else { TRIALS_TO_RULE_OUT };
        let Some(shows) = trials.show_outcome(count) else {
            assert!(test.has_barrier(), "no trial of {name} ends");
            println!("{name} deadlocks");
            continue;
        };
        let list = match (is_allowed, shows) {
            (false, false) => &mut ruled_out,
            (false, true) => &mut wrong,
            (true, true) => &mut shown,
            (true, false) => &mut missed,
        };
        list.push((name, test.has_barrier()));
    }

    // The tests without barriers, and those with them.
    let count = |list: &[(&str, bool)]| {
        [false, true]
            .map(|kind| list.iter().filter(|(_, has_barrier)| *has_barrier == kind).count())
    };
    let [ruled_out, shown, not_shown] = [&ruled_out, &shown, &missed].map(|list| count(list));
    println!("ruled out {ruled_out:?}, shown {shown:?}, missed {not_shown:?}: {missed:?}");
    assert!(wrong.is_empty(), "PTX forbids what these showed: {wrong:?}");
    assert_eq!((ruled_out[0], shown[0] + not_shown[0]), (45, 51), "other tests were run");
    assert!(shown[0] >= 35, "only {} allowed outcomes showed, and not {missed:?}", shown[0]);
}
