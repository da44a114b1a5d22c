//! The harness must notice each kind of fault that the other tests rely on it for.

use std::time::Duration;

use oxccl_ffi_tests::api::Address;
use oxccl_ffi_tests::*;

/// Makes a right call of 1024 floats, after which the last rank changes one byte.
fn damage(byte: fn(&Call) -> Address) {
    Job::new(Executor::Host, 2).run(|rank| {
        let call = Case::new(Collective::AllReduce).prepare(rank);
        call.issue();
        if rank.index == 1 {
            // SAFETY: the byte lies in the call's allocations, which are host memory.
            unsafe { *byte(&call) ^= 1 };
        }
        call.check();
    });
}

#[test]
#[should_panic(expected = "rank 1 of 2: output element 1023 ")]
fn a_wrong_result() {
    damage(|call| call.recv.wrapping_add(4092));
}

#[test]
#[should_panic(expected = "rank 1 of 2: input element 0 ")]
fn a_changed_input() {
    damage(|call| call.send);
}

#[test]
#[should_panic(expected = "rank 1 of 2: the guard")]
fn a_write_past_the_end() {
    damage(|call| call.recv.wrapping_add(4096));
}

#[test]
#[should_panic(expected = "did not end within")]
fn a_hang() {
    Job::new(Executor::Host, 2).deadline(Duration::from_secs(1)).run(|rank| {
        Case { root: 1 - rank.index, ..Case::new(Collective::Broadcast) }.run(rank);
    });
}
