//! The step interpreter's loops for whole tiles, and its steps that run in several parts.

use oxccl_ffi_tests::machine_code::{Instruction, basic_blocks, disassemble, loads_in_flight};

use super::ordering::weak;
use super::*;
use crate::properties::seeded;

/// Messages of 40 KiB, each of which moves in two parts, on one link between two ranks.
fn in_parts(job: Job, protocol: &str, seed: u64) -> Job {
    weak(job, protocol, seed).env("NCCL_BUFFSIZE", "81920").env("NCCL_MAX_NCHANNELS", "1")
}

/// The calls reuse slots with messages of unlike lengths, which end in whole tiles or in ragged ones.
fn calls_of_unlike_lengths(rank: &Rank) {
    use Collective::{AllGather, AllReduce, Broadcast, Reduce};
    let calls = [
        (Broadcast, Type::U8, Op::Sum, 150_003, true),
        (AllReduce, Type::F32, Op::Sum, 3 * 46_000, true),
        (AllReduce, Type::Bf16, Op::Sum, 3 * 20_480, true),
        (Reduce, Type::F16, Op::Sum, 60_002, true),
        (AllReduce, Type::I32, Op::Max, 3 * 36_000, true),
        (Reduce, Type::F32, Op::HostPreMulSum, 36_000, true),
        (Reduce, Type::Bf16, Op::Avg, 36_000, true),
        (AllGather, Type::U8, Op::Sum, 36_001, false),
        (AllReduce, Type::Bf16, Op::Sum, 3 * 18_002, false),
        (Reduce, Type::F32, Op::Sum, 18_004, false),
    ];
    let prepare = |(collective, data_type, op, bytes, aligned): (_, Type, _, usize, _)| {
        let count = bytes / data_type.bytes();
        Case { data_type, op, count, aligned, root: 1, ..Case::new(collective) }.prepare(rank)
    };
    let calls = calls.map(prepare);
    calls.iter().for_each(Call::issue);
    calls.into_iter().for_each(Call::check);
}

fn passes_in_parts(job: Job, algorithm: &str, protocol: &str) {
    if is_simulated() {
        let job = in_parts(job, protocol, seeded(33).u64(..));
        job.env("OXCCL_ALGO", algorithm).run(calls_of_unlike_lengths);
    }
}

#[test]
fn a_ring_under_each_protocol() {
    for protocol in PROTOCOLS {
        passes_in_parts(on_gpus(3).threads(true), "ring", protocol);
    }
}

#[test]
fn a_tree_whose_steps_have_many_operands() {
    for (ranks, tree) in [(3, "tree:2"), (4, "tree:3")] {
        passes_in_parts(on_gpus(ranks).threads(true), tree, "Simple");
    }
}

/// A proxy takes whole messages, while the other link of the same step takes parts.
#[test]
fn a_ring_that_crosses_the_network() {
    passes_in_parts(on_gpus(3).hosts(&[2, 1]), "ring", "Simple");
}

#[test]
fn steps_of_several_chunks() {
    if is_simulated() {
        let job = weak(on_gpus(4).hosts(&[2, 2]), "Simple", seeded(34).u64(..));
        job.env("NCCL_BUFFSIZE", "81920").env("OXCCL_ALGO", "twostep").run(|rank| {
            Case { aligned: true, ..all_to_all(11_000) }.run(rank);
            assert_eq!(rank.last_algorithm(), "builtin:twostep");
        });
    }
}

/// Whether a run of code with no branch has 8 plain loads in flight before any store, and then so many
/// additions with these opcodes.
fn adds_eight_loads(block: &[Instruction], opcodes: &[&str], additions: usize) -> bool {
    let first_store = block.iter().position(|it| it.is("STG")).unwrap_or(block.len());
    let mut loads = block.iter().filter(|it| it.is("LDG.128"));
    loads.all(|load| load.guard.is_none() && !load.is("LDG.STRONG"))
        && loads_in_flight(&block[..first_store]) >= 8
        && block.iter().filter(|it| opcodes.contains(&&*it.opcode)).count() == additions
}

/// For each instruction, whether it may run between the barrier of the warps that move a step's data,
/// which is number 1, and the next barrier. That leaves out the loops of the other forms.
fn moves_a_part(code: &[Instruction]) -> Vec<bool> {
    let starts = |at: &usize| code[*at].is("BAR") && code[*at].operands[0] == "0x1";
    let mut pending: Vec<_> = (0..code.len()).filter(starts).map(|at| at + 1).collect();
    let mut reached = vec![false; code.len()];
    while let Some(at) = pending.pop() {
        let Some(it) = code.get(at).filter(|it| !it.is("BAR") && !reached[at]) else { continue };
        reached[at] = true;
        let always_leaves = it.guard.is_none()
            && (it.is("BRA") && it.operands.len() == 1
                || ["BRX", "RET", "EXIT"].map(|name| it.is(name)).contains(&true));
        pending.extend(it.targets.iter().filter(|_| !it.is("BSSY")));
        pending.extend((!always_leaves).then_some(at + 1));
    }
    reached
}

#[test]
fn a_large_reduction_has_eight_loads_in_flight_with_no_branch_between() {
    for architecture in [90, 100] {
        let Some(code) = disassemble("oxccl_run", architecture) else { continue };
        let (moving, mut start) = (moves_a_part(&code), 0);
        let mut blocks = basic_blocks(&code);
        blocks.retain(|block| {
            start += block.len();
            moving[start - 1]
        });
        for (name, opcodes, additions) in [
            ("f32", &["FADD"][..], 16),
            ("f16", &["HADD2", "HFMA2", "HFMA2.MMA"], 16),
            ("bf16", &["HADD2.BF16_V2", "HFMA2.BF16_V2", "HFMA2.MMA.BF16_V2"], 16),
            ("halves in f32", &["FADD"], 64),
        ] {
            let found = blocks.iter().any(|block| adds_eight_loads(block, opcodes, additions));
            assert!(found, "sm_{architecture} has no such loop for {name}");
        }
    }
}
