//! Values that NCCL lets pass, ranks whose settings differ, and the calls that read settings.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null, null_mut};
use std::thread;
use std::time::Duration;

use oxccl_ffi_tests::Collective::{AllGather, AllReduce, AllToAll, Broadcast};
use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

use crate::plans;
use crate::selection::served_by;
use crate::startup::set;

const UNSET: i32 = i32::MIN;

/// The layout of NCCL 2.27, up to the name.
#[repr(C)]
pub struct NamedConfig {
    size: usize,
    magic_and_version: [u32; 2],
    blocking: i32,
    cluster_and_ctas: [i32; 3],
    net_name: *const c_char,
    share_and_class: [i32; 2],
    name: *const c_char,
}

impl NamedConfig {
    pub fn new(blocking: i32, name: &CStr) -> Self {
        Self {
            size: size_of::<Self>(),
            magic_and_version: [0xcafe_beef, 22700],
            blocking,
            cluster_and_ctas: [UNSET; 3],
            net_name: null(),
            share_and_class: [UNSET; 2],
            name: name.as_ptr(),
        }
    }
}

fn init(worker: &Worker, blocking: i32, name: &CStr) -> (Code, Rank) {
    let config = NamedConfig::new(blocking, name);
    let (id, mut comm, config) = (worker.unique_id(), null_mut(), (&raw const config).cast());
    let (rank, ranks) = (worker.index as i32, worker.ranks as i32);
    (call!(ncclCommInitRankConfig(&mut comm, ranks, id, rank, config)), Rank::at(worker, comm))
}

fn assert_refused(collective: Collective, rank: &Rank, words: &[&str]) {
    let call = Case::new(collective).prepare(rank);
    assert_failure(call.try_issue(), INVALID_USAGE, words);
}

on_both_executors! {
    fn what_nccl_lets_pass_draws_one_warning(executor) {
        let values = [
            ("NCCL_SOCKET_FAMILY", "ipv6", "ignoring"),
            ("NCCL_P2P_LEVEL", "NODE", "ignoring"),
            ("NCCL_NET_GDR_LEVEL", "2 # near", "as 2"),
            ("NCCL_BUFFSIZE", "64K", "as 65536"),
            ("NCCL_MAX_NCHANNELS", "4.0", "as 4"),
            ("NCCL_MIN_CTAS", "auto", "ignoring"),
            ("NCCL_SOCKET_NTHREADS", "99999999999999999999", "ignoring"),
            ("NCCL_SHM_DISABLE", "true", "ignoring"),
            ("NCCL_COMM_BLOCKING", "2", "from 0 to 1"),
            ("NCCL_DEBUG", "LOUD", "as WARN"),
            ("NCCL_TUNER_PLUGIN", "libnccl-ofi-tuner.so", "not loading the tuner plugin"),
            ("NCCL_PROFILER_PLUGIN", "inspector", "not loading the profiler plugin"),
        ];
        let job = Job::new(executor, 2).threads(true).env("NCCL_ENV_PLUGIN", "None");
        let job = values.iter().fold(job, |job, (name, value, _)| job.env(name, value));
        let outcome = job.launch(|worker| {
            for rank in [(); 2].map(|()| Rank::join(worker)) {
                Case::new(AllReduce).run(&rank);
                rank.destroy();
            }
        });
        let Some(Outcome { output, .. }) = outcome else { return };
        let warnings: Vec<_> = output.lines().filter(|line| line.contains("oxccl WARN")).collect();
        assert_eq!(warnings.len(), values.len(), "{output}");
        for (name, value, words) in values {
            let name = if name.ends_with("PLUGIN") { "plugin" } else { name };
            let tells = |line: &&str| [name, value, words].iter().all(|part| line.contains(part));
            assert!(warnings.iter().any(tells), "{name}: {output}");
        }
    }

    /// Rank 0 is a trainer, and the others are inference engines in their deterministic modes.
    fn ranks_keep_to_each_others_restrictions(executor) {
        let settings: [&[_]; 3] = [
            &[("NCCL_ALGO", "Ring"), ("NCCL_PROTO", "allgather:LL;alltoall:LL")],
            &[("NCCL_ALGO", "ring,tree;allreduce:tree"), ("NCCL_PROTO", "Simple"), ("NCCL_MAX_NCHANNELS", "1")],
            &[("NCCL_ALGO", "allreduce:tree"), ("NCCL_MIN_NCHANNELS", "8"), ("NCCL_MAX_NCHANNELS", "8")],
        ];
        for hosts in [&[3][..], &[1, 2]] {
            Job::new(executor, 3).hosts(hosts).launch(|worker| {
                settings[worker.index].iter().for_each(|(name, value)| set(name, value));
                let rank = Rank::join(worker);
                assert_eq!(served_by(Broadcast, 40_000, &rank), "builtin:ring");
                assert_refused(AllReduce, &rank, &["ranks differ in NCCL_ALGO: Ring on rank 0, Tree on rank 1", "allreduce"]);
                assert_refused(AllGather, &rank, &["ranks differ in NCCL_PROTO: LL on rank 0, Simple on rank 1"]);
                served_by(AllToAll, 10_000, &rank);
                ok!(oxcclBarrier(rank.comm, rank.device.stream));
                rank.device.synchronize();
                rank.destroy();
            });
        }
    }

    fn ranks_may_differ_in_how_they_are_linked(executor) {
        for hosts in [&[3][..], &[2, 1]] {
            Job::new(executor, 3).hosts(hosts).env("NCCL_P2P_DISABLE", "1").launch(|worker| {
                set("NCCL_BUFFSIZE", ["", "8388608", "16384"][worker.index]);
                set("NCCL_SHM_DISABLE", ["", "1", "0"][worker.index]);
                let rank = Rank::join(worker);
                for collective in [AllReduce, AllToAll, Broadcast] {
                    served_by(collective, 100_000, &rank);
                }
                rank.destroy();
            });
        }
    }

    /// On GPUs, `moved.xml` needs links that built-ins do not have.
    fn plans_that_differ_are_not_used(executor) {
        let sum = plans::allreduce("");
        let moved = sum.replace(r#"chan="0""#, r#"chan="31""#).replace(r#"nchannels="1""#, r#"nchannels="32""#);
        let job = Job::new(executor, 2).file("sum.xml", sum).file("moved.xml", moved);
        let outcome = job.file("swap.xml", plans::swap()).launch(|worker| {
            let join = |files: [&str; 2]| {
                set("MSCCL_XML_FILES", files[worker.index]);
                Rank::join(worker)
            };
            for files in [["moved.xml:swap.xml", "swap.xml"], ["swap.xml:sum.xml", "moved.xml:swap.xml"]] {
                let rank = join(files);
                assert!(served_by(AllReduce, 1000, &rank).starts_with("builtin:"));
                plans::prepare_swap(&rank, 8).run();
                rank.destroy();
            }

            set("OXCCL_PLANS", ["none", ""][worker.index]);
            let rank = join(["sum.xml:swap.xml", "sum.xml"]);
            assert_eq!(served_by(AllReduce, 1000, &rank), "sum.xml");
            assert_failure(plans::prepare_swap(&rank, 8).try_issue(), INVALID_USAGE, &["ranks differ"]);
            rank.destroy();

            set("OXCCL_PLANS", "");
            set("OXCCL_STRICT_PLANS", ["", "1"][worker.index]);
            let rank = join(["sum.xml", ""]);
            assert_refused(AllReduce, &rank, &["ranks differ in the plans loaded: 1 ", "on rank 1"]);
            served_by(Broadcast, 1000, &rank);
            rank.destroy();
        });
        let Some(Outcome { output, .. }) = outcome else { return };
        for (subject, collective) in [("the plans loaded", "allreduce"), ("the rules of OXCCL_PLANS", "alltoall")] {
            let ending = format!("{collective} runs without them");
            let tells = |line: &str| line.contains(subject) && line.ends_with(&ending);
            assert!(output.lines().any(tells), "{subject}: {output}");
        }
    }

    fn a_setting_of_one_rank_binds_all(executor) {
        Job::new(executor, 3).launch(|worker| {
            for (name, value, algorithm) in [
                ("NCCL_ALGO", "Ring", "builtin:ring"),
                ("OXCCL_ALGO", "doubling", "builtin:doubling"),
                ("NCCL_MAX_CTAS", "1", "builtin:oneshot"),
                ("NCCL_MIN_NCHANNELS", "4", "builtin:oneshot"),
                ("NCCL_PROTO", "LL128", "builtin:oneshot"),
                ("NCCL_BUFFSIZE", "65536", "builtin:oneshot"),
            ] {
                set(name, if worker.index == 2 { value } else { "" });
                let rank = Rank::join(worker);
                assert_eq!(served_by(AllReduce, 2000, &rank), algorithm);
                served_by(AllReduce, 30_000, &rank);
                rank.destroy();
                set(name, "");
            }
        });
    }
}

#[test]
fn settings_that_leave_a_collective_nothing_fail_only_its_calls() {
    let job = Job::new(Executor::Host, 2).env("NCCL_PROTO", "allgather:^LL,LL128,Simple");
    job.launch(|worker| {
        set("OXCCL_ALGO", ["twoshot", "doubling"][worker.index]);
        let rank = Rank::join(worker);
        assert_refused(AllGather, &rank, &["NCCL_PROTO allows none", "allgather"]);
        assert_refused(AllReduce, &rank, &["OXCCL_ALGO: twoshot on rank 0, doubling on rank 1"]);
        served_by(Broadcast, 10, &rank);
        rank.destroy();
    });
}

#[test]
fn nccl_comm_blocking_overrides_the_config() {
    Job::new(Executor::Host, 2).launch(|worker| {
        for (value, blocking, expected) in
            [("1", 0, SUCCESS), ("0", 1, IN_PROGRESS), ("0", UNSET, IN_PROGRESS), ("", 1, SUCCESS)]
        {
            set("NCCL_COMM_BLOCKING", value);
            let (code, rank) = init(worker, blocking, c"");
            assert_eq!(code, expected, "{value:?} and {blocking}");
            while rank.async_error() == IN_PROGRESS {
                thread::sleep(Duration::from_millis(2));
            }
            Case::new(AllReduce).run(&rank);
            rank.destroy();
        }
        // Python and Rust come this way, and do not poll.
        set("NCCL_COMM_BLOCKING", "0");
        let (id, mut comm, mut child) = (worker.unique_id(), null_mut(), null_mut());
        ok!(oxcclCommInitRank(&mut comm, 2, id, worker.index as i32, DEVICE_HOST, null()));
        ok!(ncclCommSplit(comm, 0, 0, &mut child, null()));
        [child, comm].into_iter().for_each(|comm| Rank::at(worker, comm).destroy());
    });
}

#[test]
fn a_communicators_name_is_in_the_log_and_the_trace() {
    let job = Job::new(Executor::Host, 1).env("NCCL_DEBUG", "INFO").env("OXCCL_TRACE", "trace");
    let outcome = job.launch(|worker| init(worker, UNSET, c"tp\"0").1.destroy());
    let Some(Outcome { output, folder }) = outcome else { return };
    assert!(output.contains(r#"rank 0 of 1 in "tp\"0" is ready"#), "{output}");
    let trace = std::fs::read_to_string(folder.path().join("trace")).unwrap();
    assert!(trace.contains(r#"(tp\"0) of 1 ranks"#), "{trace}");
}

#[test]
fn only_plain_text_can_be_asked_for() {
    Job::new(Executor::Host, 1).launch(|_| {
        let ask = |magic: u64, mode: u64| {
            let config = [32, 23207 << 32 | magic, mode, c"a key".as_ptr() as u64];
            call!(ncclSetEncryption(config.as_ptr().cast()))
        };
        ok!(ncclSetEncryption(null()));
        assert_success(ask(0xcafe_beef, 0), "mode none");
        assert_failure(ask(0xcafe_beef, 1), INVALID_USAGE, &["does not encrypt"]);
        assert_failure(ask(0xcafe_beef, 2), INVALID_ARGUMENT, &["2 is not a mode"]);
        assert_failure(ask(0, 0), INVALID_ARGUMENT, &["NCCL_ENCRYPTION_CONFIG_INITIALIZER"]);
    });
}

#[test]
fn parameters_give_the_variables_as_text_and_numbers() {
    let job = Job::new(Executor::Host, 1).env("NCCL_IB_TC", "0x68").env("NCCL_BUFFSIZE", "65536");
    let outcome = job.env("OXCCL_SECRET", "sesame").env("NCCL_ALGO", "bad").launch(|_| {
        let bind = |key: &CStr| {
            let mut handle = null_mut();
            ok!(ncclParamBind(&mut handle, key.as_ptr()));
            handle
        };
        let (mut keys, mut count) = (null(), 0);
        ok!(ncclParamGetAllParameterKeys(&mut keys, &mut count));
        // SAFETY: the table has so many C strings.
        let keys: Vec<_> = (0..count as usize).map(|at| unsafe { text(*keys.add(at)) }).collect();
        for key in ["NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_TOPO_FILE", "OXCCL_PORT_RANGE"] {
            assert!(keys.iter().any(|found| found == key), "{key}: {keys:?}");
        }

        let (mut small, mut wide, mut raw, mut length) = (0, 0, [9u8; 8], -1);
        for (key, expected) in
            [(c"NCCL_IB_TC", 104), (c"NCCL_IB_SL", -1), (c"NCCL_BUFFSIZE", 65536)]
        {
            ok!(ncclParamGetI32(bind(key), &mut wide));
            assert_eq!(wide, expected);
        }
        let code = call!(ncclParamGetU8(bind(c"NCCL_BUFFSIZE"), &mut small));
        assert_failure(code, INVALID_ARGUMENT, &["NCCL_BUFFSIZE", "65536"]);
        assert_failure(
            call!(ncclParamGetI32(raw.as_mut_ptr().cast(), &mut wide)),
            INVALID_ARGUMENT,
            &["handle"],
        );
        let mut get = |key, room: c_int| {
            let code = call!(ncclParamGet(bind(key), raw.as_mut_ptr(), room, &mut length));
            (code, raw[..length as usize].to_vec())
        };
        assert_eq!(get(c"NCCL_IB_TC", 8), (SUCCESS, vec![104, 0, 0, 0]));
        assert_eq!(get(c"NCCL_ALGO", 4), (SUCCESS, b"bad\0".to_vec()));
        assert_eq!(get(c"NCCL_ALGO", 3), (INVALID_ARGUMENT, vec![]));

        let (mut by_handle, mut by_key) = (null(), null());
        ok!(ncclParamGetStr(bind(c"NCCL_ALGO"), &mut by_handle));
        ok!(ncclParamGetParameter(c"NCCL_IB_TIMEOUT".as_ptr(), &mut by_key, &mut length));
        // SAFETY: each lasts until its own getter is called again.
        let given = unsafe { (text(by_handle), text(by_key), length) };
        assert_eq!(given, ("bad".into(), "20".into(), 2));
        let code = call!(ncclParamGetParameter(c"OXCCL_SECRET".as_ptr(), &mut by_key, &mut length));
        assert_failure(code, INVALID_ARGUMENT, &["not the key"]);
        assert_eq!((by_key, length), (null(), 0));
        call!(ncclParamDumpAll());
    });
    let Some(Outcome { output, .. }) = outcome else { return };
    assert!(output.contains("\nNCCL_BUFFSIZE=65536\n") && !output.contains("sesame"), "{output}");
}
