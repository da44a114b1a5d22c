//! What a small call costs beside its data: accesses to host memory, and machine instructions.

use std::collections::HashMap;

use oxccl_ffi_tests::machine_code::{Instruction, disassemble};

use super::*;
use crate::transfers::Message;

/// The bytes that each rank loads from host memory and stores there when `issue` is repeated.
fn host_traffic(ranks: &[Rank], issue: impl Fn()) -> (usize, usize) {
    let run = || {
        group(&issue);
        ranks.iter().for_each(|rank| rank.device.synchronize());
    };
    run();
    let report = Report::of(run);
    let on_host = || report.lines("memory").filter(|memory| memory.text("home") == "host");
    let most = |field| on_host().map(|memory| memory.number(field)).max().unwrap();
    (most("loaded"), most("stored"))
}

#[test]
fn a_repeated_call_loads_nothing_from_host_memory() {
    with_ranks(4, &[], |ranks| {
        report::slow_the_clock();
        let others = [Case { op: Op::Max, ..floats(4096) }, floats(60_000), floats(300_000)];
        for case in Collective::STANDARD.map(Case::new).into_iter().chain(others) {
            let calls: Vec<_> = ranks.iter().map(|rank| case.prepare(rank)).collect();
            let found = host_traffic(ranks, || calls.iter().for_each(Call::issue));
            // The history's entry, and then the count of finished calls.
            assert_eq!(found, (0, 32 + 8), "{case:?}");
            calls.into_iter().for_each(Call::check);
        }
        for distance in [1, 0] {
            let ring = |rank| (0..4).map(move |from| (rank, from, (from + distance) % 4));
            let messages = ranks.iter().flat_map(ring);
            let messages: Vec<_> =
                messages.map(|(rank, from, to)| Message::new(rank, from, to, 60_000, 0)).collect();
            let (loaded, stored) = host_traffic(ranks, || messages.iter().for_each(Message::issue));
            println!("counted: sends at distance {distance} store {stored} bytes in host memory");
            assert_eq!(loaded, 0);
            messages.iter().for_each(Message::check);
        }
    });
}

#[test]
fn each_block_reads_the_hosts_halt_word_after_a_pause_of_five_seconds() {
    with_ranks(2, &[], |ranks| {
        let case = Case { op: Op::Max, ..floats(16) };
        let calls: Vec<_> = ranks.iter().map(|rank| case.prepare(rank)).collect();
        let loaded = [0.0, 600.0].map(|rate| {
            let pause_and_issue = || {
                report::set_clock_rate(rate);
                thread::sleep(Duration::from_millis(10));
                report::set_clock_rate(0.0);
                calls.iter().for_each(Call::issue);
            };
            host_traffic(ranks, pause_and_issue).0
        });
        assert_eq!(loaded, [0, 8]);
        calls.into_iter().for_each(Call::check);
    });
}

/// What the first thread of a lone block does in a one-shot of 8 ranks that succeeds at its first poll.
const DEEDS: [(Deed, u8); 9] = [
    // The input, and two lines from each rank.
    (|it| it.is("LDG.128"), 1 + 16),
    // Two lines to each rank, the two halves of the history's entry, and the output.
    (|it| it.is("STG.128"), 16 + 2 + 1),
    (|it| it.is("FADD"), 7 * 4),
    // The stamp, and the count of finished calls.
    (|it| it.is("STG.64.STRONG.SYS"), 2),
    // The halt word's copy, and the stamp.
    (|it| it.is("LDG.STRONG.SYS") && !it.is("LDG.128"), 2),
    // Once at each end.
    (|it| it.operands.iter().any(|operand| operand.starts_with("SR_GLOBALTIMER")), 2),
    (|it| it.is("BAR"), 2),
    // A second one would mean that the poll was in vain.
    (|it| it.is("VOTE"), 1),
    (|it| ["CALL", "MEMBAR", "ATOMG", "WARPSYNC.COLLECTIVE"].iter().any(|name| it.is(name)), 0),
];

type Deed = fn(&Instruction) -> bool;
type Deeds = [u8; DEEDS.len()];

/// The lengths of the shortest and the longest path from `at` to an exit that does exactly what is
/// `left`, and takes no loop. An instruction counts even if its guard is false.
fn lengths(
    code: &[Instruction],
    at: usize,
    mut left: Deeds,
    known: &mut HashMap<(usize, Deeds), Option<(usize, usize)>>,
) -> Option<(usize, usize)> {
    let (instruction, key) = (&code[at], (at, left));
    if let Some(&found) = known.get(&key) {
        return found;
    }
    known.insert(key, None);
    for (count, (is_deed, _)) in left.iter_mut().zip(DEEDS) {
        *count = count.checked_sub(is_deed(instruction).into())?;
    }
    let (exits, branches) = (instruction.is("EXIT"), instruction.is("BRA"));
    let is_certain = instruction.guard.is_none() && instruction.operands.len() <= 1;
    let goes_on = !((exits || branches || instruction.is("BPT")) && is_certain);
    let jumps = instruction.targets.iter().copied().filter(|&target| branches && target > at);
    let onward = jumps.chain(goes_on.then_some(at + 1));
    let rests = onward.filter_map(|next| lengths(code, next, left, known));
    let end = (exits && left == Deeds::default()).then_some((0, 0));
    let rest = rests.chain(end).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    let found = rest.map(|(shortest, longest)| (shortest + 1, longest + 1));
    known.insert(key, found);
    found
}

/// The real path is one of those that do all the deeds, so the longest of them bounds it.
#[test]
fn a_one_shot_of_floats_on_eight_ranks_takes_at_most_400_machine_instructions() {
    let Some(code) = disassemble("oxccl_oneshot_f32_8", 90) else { return };
    let found = lengths(&code, 0, DEEDS.map(|(_, count)| count), &mut HashMap::new());
    let (shortest, longest) = found.expect("no path does all that the call must");
    println!("counted: a one-shot takes {shortest} to {longest} machine instructions");
    assert!(longest <= 400, "{shortest} to {longest}");
}
