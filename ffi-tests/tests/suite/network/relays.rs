//! Ranks that have no direct path, in a ring of hosts whose management network is far slower.

use std::ptr::null_mut;
use std::thread::sleep;
use std::time::Duration;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::namespaces::{Networks, traffic_of};
use oxccl_ffi_tests::*;

use super::{across, await_exit, random_work};
use crate::startup::set;
use crate::transfers::Message;

const BYTES: usize = 1 << 20;

/// Rank 0 sends to `receiver`, and the others do nothing.
fn send_to(receiver: usize, rank: &Rank) {
    if [0, receiver].contains(&rank.index) {
        let message = Message::new(rank, 0, receiver, BYTES, 1);
        message.issue();
        message.check();
    }
}

on_both_executors! {
    fn a_send_passes_through_ranks_that_make_no_call(executor) {
        Job::new(executor, 6).hosts(&[1; 6]).on_fabric(&Networks::ring(6)).launch(|worker| {
            let rank = Rank::join(worker);
            let traffic = traffic_of(worker, || send_to(3, &rank));
            assert!(traffic[&0].sent < BYTES as u64 / 8, "{traffic:?}");
            let sent: u64 = traffic.values().map(|port| port.sent).sum();
            if rank.index == 0 {
                assert!(sent >= BYTES as u64 / 2, "{traffic:?}");
            }
            rank.destroy();
        });
    }

    /// The relays destroy their communicators long before the message is sent.
    fn a_relay_stays_until_the_others_have_ended(executor) {
        Job::new(executor, 4).hosts(&[1; 4]).on_fabric(&Networks::ring(4)).launch(|worker| {
            let rank = Rank::join(worker);
            sleep(Duration::from_secs(if rank.index.is_multiple_of(2) { 2 } else { 0 }));
            send_to(2, &rank);
            rank.destroy();
        });
    }

    /// The relays are on their way out of their processes by the time that the message is sent.
    fn a_relays_destroy_returns_though_the_others_wait_for_that(executor) {
        Job::new(executor, 4).hosts(&[1; 4]).on_fabric(&Networks::ring(4)).launch(|worker| {
            let rank = Rank::join(worker);
            if rank.index % 2 == 1 {
                rank.destroy();
                return worker.barrier();
            }
            worker.barrier();
            sleep(Duration::from_secs(2));
            send_to(2, &rank);
            rank.destroy();
        });
    }
}

#[test]
fn any_work_is_exact_on_hosts_in_a_ring() {
    across(&[2, 1, 2, 1]).on_fabric(&Networks::ring(4)).launch(|worker| {
        let rank = Rank::join(worker);
        random_work(&rank, 30, 1 << 20);
        rank.destroy();
    });
}

#[test]
fn requests_pass_through_relays() {
    across(&[1; 4]).on_fabric(&Networks::ring(4)).run(crate::requests::exchange_across);
}

#[test]
fn a_relays_process_ends_though_the_others_wait_for_that() {
    across(&[1; 3]).on_fabric(&Networks::new(3, 20).and(&[0, 1], 400).and(&[1, 2], 400)).launch(
        |worker| {
            let processes = worker.exchange(std::process::id().to_string().as_bytes());
            if worker.index == 1 {
                set("OXCCL_TIMEOUT", "5");
            }
            let rank = Rank::join(worker);
            if worker.index != 1 {
                await_exit(&processes[1]);
            }
            rank.destroy();
        },
    );
}

#[test]
fn a_relay_that_aborts_is_named() {
    across(&[1; 4]).on_fabric(&Networks::ring(4)).launch(|worker| {
        let rank = Rank::join(worker);
        let (buffer, comm) = (Buffer::new(&rank.device, &[0]), rank.comm);
        if rank.index % 2 == 1 {
            ok!(ncclCommAbort(comm));
        }
        worker.barrier();
        let (at, kind) = (buffer.at(0), Type::U8 as i32);
        let code = match rank.index {
            0 => call!(ncclSend(at, 1, kind, 2, comm, null_mut())),
            2 => call!(ncclRecv(at, 1, kind, 0, comm, null_mut())),
            _ => return,
        };
        assert_failure(code, REMOTE_ERROR, &["has left, and it relays from rank 0 to rank 2"]);
        ok!(ncclCommAbort(comm));
    });
}

/// Ranks 1 and 3 have their part of the broadcast before the one that they relay for has begun.
#[test]
fn a_relay_that_aborts_after_a_collective_first_passes_it_on() {
    across(&[1; 4]).on_fabric(&Networks::ring(4)).env("OXCCL_ALGO", "oneshot").launch(|worker| {
        let rank = Rank::join(worker);
        let case = Case { count: BYTES / 4, ..Case::new(Collective::Broadcast) };
        (0..3).for_each(|_| case.run(&rank));
        ok!(ncclCommAbort(rank.comm));
    });
}
