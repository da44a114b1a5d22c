//! A program's own floating-point mode. `tools/arm` runs this too.

use std::arch::asm;
use std::ptr::null_mut;

use oxccl_ffi_tests::*;

/// It flushes subnormals, rounds towards zero, and traps on all but inexact results.
#[cfg(target_arch = "x86_64")]
const MODE: u32 = 0xf040;
/// It flushes subnormals, rounds towards zero, and has halves with no infinity.
#[cfg(target_arch = "aarch64")]
const MODE: u32 = 0x05c0_0000;

/// Gives the mode before, without the status flags.
fn swap_mode(mode: u32) -> u32 {
    let mut before = 0;
    // SAFETY: the test computes with no float while the mode is set.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut before, in(reg) &mode);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {:x}, fpcr", "msr fpcr, {:x}", inout(reg) before, in(reg) u64::from(mode));
    }
    before & !0x3f
}

#[test]
fn the_programs_floating_point_mode_changes_no_result_and_is_kept() {
    let [one, most, infinity] = [1.0, f32::MAX, f32::INFINITY].map(f32::to_bits);
    // Each rank's input, and the sum: of subnormals, rounded up, and overflowing.
    let [first, second, sums] =
        [[1, one, most], [2, (0.75 * f32::EPSILON).to_bits(), most], [3, one + 1, infinity]];
    Job::new(Executor::Host, 2).hosts(&[1, 1]).launch(|worker| {
        let usual = (worker.index == 1).then(|| swap_mode(MODE));
        let (rank, mut values) = (Rank::join(worker), [first, second][worker.index]);
        let at = values.as_mut_ptr().cast();
        ok!(ncclAllReduce(at, at, 3, Type::F32 as i32, Op::Sum as i32, rank.comm, null_mut()));
        rank.destroy();
        assert!(usual.is_none_or(|usual| swap_mode(usual) == MODE));
        assert_eq!(values, sums);
    });
}
