//! Links between hosts, on host memory. The hosts are told apart by `NCCL_HOSTID`.

mod check;
mod namespaces;
mod planned;
mod plugins;
mod ports;
mod relays;

use std::io::Write;
use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::time::Duration;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

use crate::properties::seeded;
use crate::transfers::{Message, random_exchange};

fn across(hosts: &[usize]) -> Job {
    Job::new(Executor::Host, hosts.iter().sum()).hosts(hosts)
}

/// Collectives, some queued behind each other, and sends and receives.
fn random_work(rank: &Rank, calls: usize, max_bytes: usize) {
    let mut rng = seeded(40 << 8 | rank.ranks);
    for _ in 0..calls {
        Case::random(&mut rng, rank.ranks, max_bytes).run(rank);
    }
    let cases = (0..20).map(|_| Case::random(&mut rng, rank.ranks, max_bytes / 8));
    let queued: Vec<_> = cases.map(|case| case.prepare(rank)).collect();
    group(|| queued.iter().for_each(Call::issue));
    queued.into_iter().for_each(Call::check);
    (0..3).for_each(|_| random_exchange(rank, &mut rng, max_bytes));
}

#[test]
fn hosts_of_any_shape() {
    for hosts in [&[0, 1][..], &[0, 0, 1, 1], &[0, 1, 1, 1], &[0, 1, 0, 2, 1]] {
        let job = Job::new(Executor::Host, hosts.len()).hosts_by_rank(hosts);
        job.run(|rank| random_work(rank, 150, 2 << 20));
    }
}

#[test]
fn threads_without_shared_memory() {
    let job = Job::new(Executor::Host, 3).threads(true).env("NCCL_SHM_DISABLE", "1");
    let job = job.env("NCCL_BUFFSIZE", "12345").env("NCCL_DEBUG", "INFO");
    let outcome = job.run(|rank| random_work(rank, 100, 200_000));
    assert!(outcome.unwrap().output.contains("through Socket (lo)"));
}

/// Takes a process's number, as text.
pub fn await_exit(process: &[u8]) {
    while std::fs::exists(format!("/proc/{}", str::from_utf8(process).unwrap())).unwrap() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn sockets() -> usize {
    let files = std::fs::read_dir("/proc/self/fd").unwrap();
    let targets = files.filter_map(|file| file.unwrap().path().read_link().ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

#[test]
fn long_messages_take_several_streams_which_both_directions_share() {
    let job = across(&[1, 1]).env("NCCL_SOCKET_NTHREADS", "2").env("NCCL_NSOCKS_PERTHREAD", "3");
    job.env("NCCL_BUFFSIZE", "8000000").launch(|worker| {
        let rank = Rank::join(worker);
        worker.barrier();
        let before = sockets();
        worker.barrier();
        for (from, to) in [(0, 1), (1, 0)] {
            let message = Message::new(&rank, from, to, 30 << 20, 1);
            message.issue();
            message.check();
        }
        assert_eq!(sockets() - before, 6);
        worker.barrier();
        random_work(&rank, 60, 4 << 20);
        rank.destroy();
    });
}

#[test]
fn over_ipv6() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return skip("loopback has no IPv6 address");
    }
    across(&[1, 2])
        .env("NCCL_SOCKET_FAMILY", "AF_INET6")
        .run(|rank| random_work(rank, 20, 1 << 20));
}

/// More than the kernel buffers, so the sender has to keep what it cannot get rid of.
#[test]
fn a_late_receiver_gets_all_even_from_a_sender_that_has_left() {
    across(&[1, 1]).launch(|worker| {
        let rank = Rank::join(worker);
        let [long, short] = [40 << 20, 1000].map(|bytes| Message::new(&rank, 0, 1, bytes, 1));
        if rank.index == 1 {
            std::thread::sleep(Duration::from_millis(200));
        }
        long.issue();
        if rank.index == 0 {
            short.issue();
            ok!(ncclCommDestroy(rank.comm));
            return worker.barrier();
        }
        worker.barrier();
        short.issue();
        [long, short].iter().for_each(Message::check);
        rank.destroy();
    });
}

/// The message fits the sender's socket but not the receiver's, and a container takes its sockets
/// with it.
#[test]
fn destroy_waits_for_what_the_kernel_has_yet_to_send() {
    across(&[1, 1]).launch(|worker| {
        let rank = Rank::join(worker);
        let message = Message::new(&rank, 0, 1, 1 << 20, 1);
        if rank.index == 1 {
            std::thread::sleep(Duration::from_millis(500));
            std::fs::write("receiving", "").unwrap();
        }
        message.issue();
        message.check();
        rank.destroy();
        assert!(std::fs::exists("receiving").unwrap());
    });
}

#[test]
fn a_different_call_is_an_error_on_every_host() {
    for (odd_count, odd_op) in [(999, Op::Sum), (1000, Op::Max), (100_000, Op::Sum)] {
        across(&[1, 1, 1]).launch(|worker| {
            let rank = Rank::join(worker);
            let (count, op) = if rank.index == 1 { (odd_count, odd_op) } else { (1000, Op::Sum) };
            let code =
                Case { count, op, ..Case::new(Collective::AllReduce) }.prepare(&rank).try_issue();
            assert!([INVALID_USAGE, REMOTE_ERROR].contains(&code), "{code}");
            worker.barrier();
            ok!(ncclCommAbort(rank.comm));
        });
    }
}

#[test]
fn a_wait_for_a_rank_that_has_left_names_it() {
    across(&[1, 1]).launch(|worker| {
        let rank = Rank::join(worker);
        let case = Case::new(Collective::AllReduce);
        case.run(&rank);
        if rank.index == 0 {
            assert_failure(case.prepare(&rank).try_issue(), REMOTE_ERROR, &["rank 1"]);
        }
        ok!(ncclCommAbort(rank.comm));
    });
}

/// The ports on which this process listens.
fn listening_ports() -> Vec<u16> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
    let numbers = descriptors.map(|file| file.unwrap().file_name().to_str().unwrap().parse());
    let port = |number| {
        // SAFETY: only queries the descriptor, and never closes it.
        let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(number) });
        Some(socket.local_addr().ok().filter(|_| socket.peer_addr().is_err())?.port())
    };
    numbers.filter_map(|number| port(number.unwrap())).collect()
}

#[test]
fn strangers_at_a_listener_delay_no_link() {
    across(&[1, 1]).env("OXCCL_TIMEOUT", "30").run(|rank| {
        let ports = listening_ports();
        assert!(!ports.is_empty());
        let calls = ports.iter().cycle().take(200 * ports.len());
        let mut strangers: Vec<_> =
            calls.map(|&port| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
        for stranger in strangers.iter_mut().step_by(7) {
            let _ = stranger.write_all(b"GET / HTTP/1.0\r\n\r\n");
        }
        random_work(rank, 5, 100_000);
    });
}

#[test]
fn listeners_keep_to_the_port_range() {
    across(&[2, 1]).in_namespaces().env("OXCCL_PORT_RANGE", "5000-5015").run(|rank| {
        random_work(rank, 5, 100_000);
        let ports = listening_ports();
        assert!(
            !ports.is_empty() && ports.iter().all(|port| (5000..=5015).contains(port)),
            "{ports:?}"
        );
    });
}
