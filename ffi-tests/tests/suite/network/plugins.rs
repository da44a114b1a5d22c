//! Vendors' net plugins, played by `c/net_plugin.c`.

use std::path::PathBuf;
use std::process::Command;
use std::ptr::null_mut;
use std::time::Duration;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

use super::{across, random_work};
use crate::failures::{process_ids, signal};
use crate::startup::set;
use crate::transfers::Message;

/// A folder of this test's own with `libnccl-net-mock.so` in it.
fn build_mock(version: u32) -> PathBuf {
    let test = std::thread::current().name().unwrap().replace(':', "_");
    let folder = PathBuf::from(format!("{}/{test}-{version}", env!("CARGO_TARGET_TMPDIR")));
    if !Job::is_inside() {
        std::fs::create_dir_all(&folder).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &format!("-DVERSION={version}"), "-o"]);
        cc.arg(folder.join("libnccl-net-mock.so"))
            .arg(repository().join("ffi-tests/c/net_plugin.c"));
        run_to_success(&mut cc, Duration::from_secs(120));
    }
    folder
}

fn with_mock(hosts: &[usize], version: u32) -> Job {
    across(hosts).env("LD_LIBRARY_PATH", build_mock(version)).env("NCCL_NET_PLUGIN", "mock")
}

#[track_caller]
fn assert_logged(outcome: Option<Outcome>, parts: &[&str]) {
    let Some(Outcome { output, .. }) = outcome else { return };
    assert!(output.lines().any(|line| parts.iter().all(|part| line.contains(part))), "{output}");
}

#[test]
fn every_version_carries_the_data() {
    for version in 6..=12 {
        let job = with_mock(&[2, 1], version).env("NCCL_NET", "mock").env("NCCL_DEBUG", "INFO");
        let outcome = job.env("NCCL_BUFFSIZE", "400000").run(|rank| random_work(rank, 20, 1 << 20));
        assert_logged(outcome, &["INFO", &format!("mock version {version}")]);
    }
}

#[test]
fn plugins_that_nccl_would_find_by_itself_are_named() {
    let folder = build_mock(8);
    if !Job::is_inside() {
        let mock = folder.join("libnccl-net-mock.so");
        for usual in ["libnccl-profiler.so", "libnccl-net.so"] {
            std::fs::copy(&mock, folder.join(usual)).unwrap();
        }
    }
    let job = across(&[1, 1]).env("LD_LIBRARY_PATH", folder).env("NCCL_DEBUG", "INFO");
    let has = |outcome: &Outcome, words| outcome.output.contains(words);
    if let Some(outcome) = job.run(|_| {}) {
        assert!(has(&outcome, "WARN not loading the profiler plugin libnccl-profiler.so"));
        assert!(has(&outcome, "INFO not loading the tuner plugin that comes with the net plugin"));
    }
    // Scripts turn the usual net plugin off with an empty value.
    let job = job.env("NCCL_NET_PLUGIN", "").env("NCCL_PROFILER_PLUGIN", "none");
    if let Some(outcome) = job.run(|_| {}) {
        assert!(!has(&outcome, "not loading") && !has(&outcome, "mock"), "{}", outcome.output);
    }
}

/// The mock checks that no receive is posted at the close, although a put's target cannot know what will come.
#[test]
fn puts_cross_a_plugin() {
    with_mock(&[2, 1], 12).env("NCCL_NET", "Mock").run(crate::one_sided::put_to_all);
}

/// The same holds for a receive that waits for a message which is never sent.
#[test]
fn requests_cross_a_plugin() {
    with_mock(&[1, 1], 12).env("NCCL_NET", "Mock").run(crate::requests::exchange_across);
}

/// The mock checks how many listeners are open at once.
#[test]
fn many_links_connect_a_few_at_a_time() {
    let job = with_mock(&[1, 7], 8).env("NCCL_NET", "Mock").env("OXCCL_ALGO", "oneshot");
    job.run(|rank| Case::new(Collective::Gather).run(rank));
}

/// The mock checks that one thread makes all links, however long apart.
#[test]
fn links_that_connect_later_come_from_the_same_thread() {
    with_mock(&[1, 1], 12).env("NCCL_NET", "Mock").run(|rank| {
        for (from, to) in [(0, 1), (1, 0)] {
            let message = Message::new(rank, from, to, 1000, 0);
            message.issue();
            message.check();
            std::thread::sleep(Duration::from_millis(300));
        }
    });
}

/// Ranks 0 and 1 have started the plugin before they meet rank 2, which has not.
#[test]
fn what_a_plugin_sets_as_it_starts_counts_for_the_first_communicator() {
    let job = with_mock(&[1, 1, 1], 12).env("MOCK_NET_SETS", "NCCL_BUFFSIZE=65536");
    job.launch(|worker| {
        let (id, mut pair) = (worker.unique_id(), null_mut());
        if worker.index < 2 {
            ok!(ncclCommInitRank(&mut pair, 2, id, worker.index as i32));
            ok!(ncclCommDestroy(pair));
        }
        let rank = Rank::join(worker);
        Case { count: 100_000, ..Case::new(Collective::AllReduce) }.run(&rank);
        rank.destroy();
    });
}

#[test]
fn configuration_files_reach_the_environment_only_for_a_plugin() {
    let lines = "MOCK_NET_NAME=Renamed\nNCCL_NET=Renamed\nOXCCL_SECRET=sesame\nNCCL_HOSTID=file\n";
    let job = with_mock(&[1, 1], 12).env("NCCL_CONF_FILE", "nccl.conf");
    job.file("nccl.conf", lines).run(|rank| {
        Case::new(Collective::AllReduce).run(rank);
        assert!(std::env::var_os("OXCCL_SECRET").is_none_or(|secret| secret != "sesame"));
        assert_ne!(std::env::var("NCCL_HOSTID").unwrap(), "file");
    });
    let job = across(&[1, 1]).env("NCCL_CONF_FILE", "nccl.conf");
    job.file("nccl.conf", "FI_PROVIDER=efa").run(|_| {
        assert_eq!(std::env::var_os("FI_PROVIDER"), None);
    });
}

/// Another thread may be reading the list of variables, so it is neither changed nor freed.
#[test]
fn exporting_the_files_leaves_the_old_environment_whole() {
    unsafe extern "C" {
        static mut environ: *const usize;
    }
    let job = with_mock(&[1, 1], 12).env("NCCL_CONF_FILE", "nccl.conf");
    job.file("nccl.conf", "FI_PROVIDER=efa").launch(|worker| {
        // From now on the list is the C library's own, which `setenv` would grow.
        set("EARLIER", "1");
        // SAFETY: nothing changes the environment yet.
        let (list, entries) = (unsafe { environ }, std::env::vars_os().count() + 1);
        // SAFETY: the list has so many entries with its last, and is to stay valid.
        let read = || unsafe { std::slice::from_raw_parts(list, entries) }.to_vec();
        let before = read();
        Rank::join(worker).destroy();
        assert_eq!(read(), before);
        set("LATER", "2");
        for (name, value) in [("EARLIER", "1"), ("FI_PROVIDER", "efa"), ("LATER", "2")] {
            assert_eq!(std::env::var(name).unwrap(), value);
        }
    });
}

#[test]
fn each_communicator_gives_a_plugin_its_traffic_class() {
    for version in [10, 12] {
        let job = with_mock(&[1, 1], version).env("NCCL_NET", "Mock").env("NCCL_DEBUG", "INFO");
        let outcome = job.launch(|worker| {
            for class in [Some(106), None, Some(3)] {
                let rank = Rank::join_in_class(worker, class);
                Case::new(Collective::AllReduce).run(&rank);
                rank.destroy();
            }
        });
        let Some(Outcome { output, .. }) = outcome else { continue };
        for class in [106, -1, 3] {
            assert!(output.contains(&format!("mock connects in class {class}\n")), "{output}");
        }
    }
}

#[test]
fn a_plugin_that_fails_gives_way_to_tcp_and_says_why() {
    let job = with_mock(&[1, 1], 8);
    for (fault, reason) in [
        ("init", "mock init refused with 100%"),
        ("listen", "mock listen refused with 100%"),
        ("connect", "mock connect refused with 100%"),
        ("damage", "arrived damaged"),
    ] {
        let job = job.clone().env("MOCK_NET_FAULT", fault);
        let outcome = job.run(|rank| random_work(rank, 5, 100_000));
        assert_logged(outcome, &["WARN", reason, "back to Socket"]);
    }
    let job = across(&[1, 1]).env("NCCL_NET_PLUGIN", "absent");
    let outcome = job.run(|rank| Case::new(Collective::AllReduce).run(rank));
    assert_logged(outcome, &["WARN", "libnccl-net-absent.so", "back to Socket"]);
}

/// Both ends of the second link have their proof posted when it is given up.
#[test]
fn a_link_that_falls_back_leaves_the_others_on_the_plugin() {
    let outcome = with_mock(&[1, 1], 12).env("MOCK_NET_FAULT", "lose").launch(|worker| {
        worker.barrier();
        set("OXCCL_TIMEOUT", ["", "4"][worker.index]);
        let rank = Rank::join(worker);
        for (from, to) in [(1, 0), (0, 1), (1, 0)] {
            let message = Message::new(&rank, from, to, 1000, 0);
            // The receiver's call comes last, so that it does not time out along with the link.
            for turn in [from, to] {
                if rank.index == turn {
                    message.issue();
                }
                worker.barrier();
            }
            message.check();
        }
        rank.destroy();
    });
    assert_logged(outcome, &["WARN", "from rank 0 to rank 1", "no data came", "back to Socket"]);
}

#[test]
fn a_plugin_that_one_rank_lacks_is_used_by_none() {
    let outcome = with_mock(&[1, 1], 8).launch(|worker| {
        if worker.index == 1 {
            // SAFETY: the process has no other thread that reads the environment.
            unsafe { std::env::set_var("NCCL_NET_PLUGIN", "none") };
        }
        let rank = Rank::join(worker);
        Case::new(Collective::AllReduce).run(&rank);
        rank.destroy();
    });
    assert_logged(outcome, &["WARN", "Mock", "rank 1 lacks it", "back to Socket"]);
}

#[test]
fn a_forced_net_has_no_fallback() {
    let job = with_mock(&[1, 1], 8);
    for (net, reason) in [("Mock", "mock init refused"), ("Pigeon", "named Pigeon")] {
        job.clone().env("NCCL_NET", net).env("MOCK_NET_FAULT", "init").launch(|worker| {
            let code = call!(ncclCommInitRank(
                &mut null_mut(),
                2,
                worker.unique_id(),
                worker.index as i32
            ));
            assert_failure(code, INVALID_USAGE, &["NCCL_NET", reason]);
        });
    }
}

/// Rank 2 has no part in the broken link, and hears of it all the same.
#[test]
fn a_link_that_fails_is_named_on_every_rank() {
    let job = with_mock(&[1, 1, 1], 8).env("NCCL_NET", "Mock").env("NCCL_BUFFSIZE", "8192");
    for (fault, reason) in [("connect", "NCCL_NET_PLUGIN"), ("break", "mock test refused")] {
        job.clone().env("MOCK_NET_FAULT", fault).launch(|worker| {
            let rank = Rank::join(worker);
            let buffer = Buffer::new(&rank.device, &[0; 1 << 20]);
            let (at, kind, comm) = (buffer.at(0), Type::U8 as i32, rank.comm);
            let code = match rank.index {
                0 => call!(ncclSend(at, 1 << 20, kind, 1, comm, null_mut())),
                _ => call!(ncclRecv(at, 1 << 20, kind, 0, comm, null_mut())),
            };
            assert!([SYSTEM_ERROR, REMOTE_ERROR].contains(&code), "{code}");
            assert_failure(code, code, &["from rank 0 to rank 1 over Mock", reason]);
            worker.barrier();
            ok!(ncclCommAbort(comm));
        });
    }
}

/// The receiver gives a link less time than its sender stays stopped. A failure to listen leads to TCP.
#[test]
fn a_link_waits_for_a_rank_that_is_stopped_as_it_connects() {
    let job = with_mock(&[1, 1], 8);
    for (fault, net) in [("", "Mock"), ("listen", "")] {
        job.clone().env("MOCK_NET_FAULT", fault).env("NCCL_NET", net).launch(|worker| {
            let sender = process_ids(worker)[0];
            if worker.index == 1 {
                set("OXCCL_TIMEOUT", "3");
                set("MOCK_NET_STOP", &sender.to_string());
            }
            let rank = Rank::join(worker);
            if rank.index == 1 {
                let status = || std::fs::read_to_string(format!("/proc/{sender}/status")).unwrap();
                while !status().contains("(stopped)") {
                    std::thread::sleep(Duration::from_millis(5));
                }
                std::thread::sleep(Duration::from_millis(3500));
                signal(sender, libc::SIGCONT);
            }
            let message = Message::new(&rank, 0, 1, 1000, 0);
            message.issue();
            message.check();
            rank.destroy();
        });
    }
}

#[test]
fn a_link_that_never_connects_is_given_up_although_its_sender_runs() {
    let job = with_mock(&[1, 1], 8).env("NCCL_NET", "Mock").env("MOCK_NET_FAULT", "silence");
    job.launch(|worker| {
        worker.barrier();
        set("OXCCL_TIMEOUT", ["", "3"][worker.index]);
        let rank = Rank::join(worker);
        if rank.index == 0 {
            let code = call!(ncclSend(&mut 0, 1, 0, 1, rank.comm, null_mut()));
            assert_failure(code, REMOTE_ERROR, &["no connection came within 3s"]);
        }
        worker.barrier();
        ok!(ncclCommAbort(rank.comm));
    });
}
