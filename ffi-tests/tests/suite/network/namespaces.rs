//! Hosts that can reach each other only over a cable.

use std::process::Command;
use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::namespaces::{Networks, bytes_carried, ip};
use oxccl_ffi_tests::*;

use super::{across, random_work};
use crate::corpus::sound_plans;
use crate::failures::{process_ids, signal};

#[test]
fn built_ins_on_two_hosts_of_four() {
    across(&[4, 4]).in_namespaces().launch(|worker| {
        let rank = Rank::join(worker);
        random_work(&rank, 100, 2 << 20);

        let bytes = 8 << 20;
        worker.barrier();
        let before = bytes_carried();
        worker.barrier();
        Case { count: bytes / 4, ..Case::new(Collective::AllReduce) }.run(&rank);
        worker.barrier();
        let crossings = (bytes_carried() - before) as f64 / bytes as f64;
        assert!((2.0..2.2).contains(&crossings), "{crossings} by {}", rank.last_algorithm());
        rank.destroy();
    });
}

#[test]
fn third_party_plans_for_two_hosts_of_four() {
    for plan in sound_plans(|plan| plan.name().contains("2x4")) {
        plan.test(Executor::Host, across(&[4, 4]).in_namespaces());
    }
}

/// The fabric file sends the link over a cable that is not plugged in.
#[test]
fn a_link_that_cannot_connect_names_address_cause_and_setting() {
    across(&[1, 1]).on_fabric(&Networks::new(2, 20).and(&[0, 1], 400)).launch(|worker| {
        configure(&format!("route del 10.1.0.0/24 dev cable1 src 10.1.0.{}", worker.index + 1));
        let rank = Rank::join(worker);
        let buffer = Buffer::new(&rank.device, &[0]);
        let (at, kind, comm) = (buffer.at(0), Type::U8 as i32, rank.comm);
        let (code, expected) = match rank.index {
            0 => (call!(ncclSend(at, 1, kind, 1, comm, null_mut())), REMOTE_ERROR),
            _ => (call!(ncclRecv(at, 1, kind, 0, comm, null_mut())), SYSTEM_ERROR),
        };
        let words = ["from rank 0 to rank 1", ".0.1:", "unreachable", "NCCL_SOCKET_IFNAME"];
        assert_failure(code, expected, &words);
        worker.barrier();
        ok!(ncclCommAbort(comm));
    });
}

pub fn configure(arguments: &str) {
    assert!(ip(arguments).status().unwrap().success(), "ip {arguments}");
}

on_both_executors! {
    /// Control connections keep to the first cable, and the links between ranks 1 and 2 take another.
    /// Both ranks have data in flight, so neither sends keep-alives.
    fn a_path_that_vanishes_with_data_in_flight_is_an_error(executor) {
        let job = Job::new(executor, 3).hosts(&[2, 1]).in_namespaces().env("OXCCL_HOST_TIMEOUT", "1");
        job.deadline(Duration::from_secs(60)).launch(|worker| {
            let (index, far_process) = (worker.index, process_ids(worker)[2]);
            let on_both_cables = |takes_part: bool, command: &dyn Fn(u32) -> String| {
                [1, 2].into_iter().filter(|_| takes_part).for_each(|n| configure(&command(n)));
                worker.barrier();
            };
            on_both_cables(index == 0, &|n| format!("link add cable{n} type veth peer name cable{n} netns {far_process}"));
            on_both_cables(index > 0, &|n| format!("address add 10.{n}.0.{index}/24 dev cable{n}"));
            on_both_cables(index > 0, &|n| format!("link set cable{n} up"));
            let (rank, buffer) = (Rank::join(worker), Buffer::new(&worker.device, &[0; 2]));
            let (kind, other, stream) = (Type::U8 as i32, 3 - index as i32, rank.device.stream);
            let swap = || {
                ok!(ncclGroupStart());
                if index > 0 {
                    ok!(ncclSend(buffer.at(0), 1, kind, other, rank.comm, stream));
                    ok!(ncclRecv(buffer.at(1), 1, kind, other, rank.comm, stream));
                }
                call!(ncclGroupEnd())
            };
            assert_success(swap(), "a swap over a sound path");
            rank.device.synchronize();
            worker.barrier();
            on_both_cables(index == 0, &|n| format!("link set cable{n} down"));
            swap();
            let code = rank.await_failure();
            assert!([SYSTEM_ERROR, REMOTE_ERROR].contains(&code));
            assert_failure(code, code, &["lost the connection to 10.", "OXCCL_HOST_TIMEOUT"]);
            worker.barrier();
            ok!(ncclCommAbort(rank.comm));
        });
    }
}

/// A status carries the host's name, which is made longer than a socket is sure to buffer.
#[test]
fn a_host_that_vanishes_under_a_long_control_message_is_lost() {
    let job = across(&[1, 1]).in_namespaces().env("OXCCL_HOST_TIMEOUT", "2");
    job.deadline(Duration::from_secs(60)).launch(|worker| {
        crate::startup::set("NCCL_HOSTID", &worker.index.to_string().repeat(40_000));
        let rank = Rank::join(worker);
        worker.barrier();
        if worker.index == 0 {
            configure("link set cable0 down");
        }
        worker.barrier();
        let own = std::process::id().to_string();
        Command::new(built("oxccl")).args(["status", &own]).output().unwrap();
        assert_failure(rank.await_failure(), REMOTE_ERROR, &["is lost", "OXCCL_HOST_TIMEOUT"]);
        worker.barrier();
    });
}

/// In the end its window is probed less often than the timeout.
#[test]
fn a_stopped_rank_with_a_full_receive_window_is_not_lost() {
    const BYTES: usize = 32 << 20;
    across(&[1, 1]).in_namespaces().env("OXCCL_HOST_TIMEOUT", "1").launch(|worker| {
        let (rank, processes) = (Rank::join(worker), process_ids(worker));
        let buffer = Buffer::new(&rank.device, &vec![7 * rank.index as u8; BYTES]);
        let transfer = |bytes| match rank.index {
            0 => ok!(ncclRecv(buffer.at(0), bytes, Type::U8 as i32, 1, rank.comm, null_mut())),
            _ => ok!(ncclSend(buffer.at(0), bytes, Type::U8 as i32, 0, rank.comm, null_mut())),
        };
        transfer(1);
        worker.barrier();
        if rank.index == 0 {
            signal(processes[0], libc::SIGSTOP);
        } else {
            thread::spawn(move || {
                thread::sleep(Duration::from_secs(7));
                signal(processes[0], libc::SIGCONT);
            });
        }
        transfer(BYTES);
        assert!(buffer.read() == vec![7; BYTES]);
        rank.destroy();
    });
}
