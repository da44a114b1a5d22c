//! NCCL's settings for algorithms, protocols and channels, and the estimates of the cost model.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use oxccl_ffi_tests::Collective::{AllGather, AllReduce, AllToAll, Broadcast};
use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

use crate::plans::allreduce;

const UNSET: i32 = i32::MIN;

pub fn served_by(collective: Collective, count: usize, rank: &Rank) -> String {
    Case { count, ..Case::new(collective) }.run(rank);
    rank.last_algorithm()
}

/// The word after `marker` in each of rank 0's lines of a `TRACE` log that end in `ending`.
fn logged<'a>(output: &'a str, marker: &str, ending: &str) -> Vec<&'a str> {
    let lines = output.lines().filter(|line| line.contains("rank 0: ") && line.ends_with(ending));
    lines.filter_map(|line| line.split_once(marker)?.1.split([' ', ',']).next()).collect()
}

/// The layout of NCCL 2.17.
#[repr(C)]
struct Config {
    size: usize,
    magic_and_version: [u32; 2],
    blocking_and_cluster: [i32; 2],
    ctas: [i32; 2],
    net_name: *const c_void,
}

fn init(worker: &Worker, ctas: [i32; 2]) -> (Code, Comm) {
    init_on_net(worker, ctas, null())
}

fn init_on_net(worker: &Worker, ctas: [i32; 2], net_name: *const c_void) -> (Code, Comm) {
    let (size, magic_and_version) = (size_of::<Config>(), [0xcafe_beef, 21700]);
    let config =
        Config { size, magic_and_version, blocking_and_cluster: [UNSET; 2], ctas, net_name };
    let (id, mut comm, config) = (worker.unique_id(), null_mut(), (&raw const config).cast());
    let (rank, ranks) = (worker.index as i32, worker.ranks as i32);
    (call!(ncclCommInitRankConfig(&mut comm, ranks, id, rank, config)), comm)
}

#[repr(C)]
struct SimInfo {
    size: usize,
    magic: u32,
    version: u32,
    microseconds: f32,
}

impl SimInfo {
    fn new() -> Self {
        Self { size: size_of::<Self>(), magic: 0x7468_5283, version: 22200, microseconds: -1.0 }
    }

    fn end_group(&mut self) -> Code {
        call!(ncclGroupSimulateEnd((&raw mut *self).cast()))
    }
}

/// The buffers may be anywhere, since nothing runs.
fn estimate(calls: impl FnOnce(Address, Address)) -> f32 {
    let mut info = SimInfo::new();
    ok!(ncclGroupStart());
    calls((1usize << 40) as Address, (2usize << 40) as Address);
    assert_success(info.end_group(), "simulate");
    info.microseconds
}

/// Of all-reduces of so many bytes.
fn estimate_sums(rank: &Rank, sizes: &[usize]) -> f32 {
    estimate(|send, receive| {
        for &bytes in sizes {
            ok!(ncclAllReduce(send, receive, bytes, 0, 0, rank.comm, null_mut()));
        }
    })
}

on_both_executors! {
    fn nccl_algo_narrows_the_built_ins_of_each_collective(executor) {
        Job::new(executor, 3).env("NCCL_ALGO", "Ring;Broadcast:^ring,nvls,nvlstree,pat,collnet,collnetdirect,collnetchain").run(|rank| {
            assert_eq!(served_by(AllReduce, 100, rank), "builtin:ring");
            assert_eq!(served_by(AllGather, 1, rank), "builtin:ring");
            assert_eq!(served_by(Broadcast, 100, rank), "builtin:tree");
            assert_eq!(served_by(AllToAll, 100, rank), "builtin:pairwise");
        });
    }

    fn nccl_algo_and_proto_rule_plans_out(executor) {
        for (name, value, is_used) in [
            ("NCCL_ALGO", "MSCCL,RING,TREE", true),
            ("NCCL_ALGO", "Ring,Tree", false),
            ("NCCL_PROTO", "LL;allreduce:Simple", true),
            ("NCCL_PROTO", "allreduce:^Simple", false),
        ] {
            let job = Job::new(executor, 2).file("a.xml", allreduce("")).env("MSCCL_XML_FILES", "a.xml");
            let outcome = job.env(name, value).env("NCCL_DEBUG", "INFO").run(|rank| {
                assert_eq!(served_by(AllReduce, 100, rank) == "a.xml", is_used, "{name}={value}");
            });
            let Some(Outcome { output, .. }) = outcome else { continue };
            assert_eq!(output.contains(&format!("passed over a.xml: {name}")), !is_used, "{output}");
        }
    }

    fn a_simulated_group_runs_nothing_and_grows_with_its_calls(executor) {
        Job::new(executor, 3).run(|rank| {
            // Other ranks need not take part.
            if rank.index == 1 {
                let [small, large, both] =
                    [&[64][..], &[1 << 28], &[1 << 28, 1 << 28]].map(|sizes| estimate_sums(rank, sizes));
                assert!(0.0 < small && 100.0 * small < large, "{small} and {large}");
                assert!((1.9..=2.0).contains(&(both / large)), "{large} and {both}");
                let send = |bytes| estimate(|send, _| ok!(ncclSend(send, bytes, 0, 0, rank.comm, null_mut())));
                assert!(0.0 < send(64) && 100.0 * send(64) < send(1 << 30));
                assert_eq!(estimate(|_, _| {}), 0.0);
            }
            Case::new(AllReduce).run(rank);
        });
    }
}

#[test]
fn a_plan_has_an_estimate_near_that_of_the_built_in_that_it_copies() {
    let job = Job::new(Executor::Host, 2).file("a.xml", allreduce(r#"minBytes="1000002""#));
    job.env("MSCCL_XML_FILES", "a.xml").env("OXCCL_ALGO", "ring").run(|rank| {
        let built_in = estimate_sums(rank, &[1_000_000]);
        let plan = estimate_sums(rank, &[1_000_002]);
        assert_eq!(rank.last_algorithm(), "a.xml");
        assert!((0.99..1.01).contains(&(plan / built_in)), "{plan} and {built_in}");
    });
}

#[test]
fn across_hosts_the_estimate_is_that_of_the_network() {
    Job::new(Executor::Host, 4).hosts(&[2, 2]).run(|rank| {
        // Each byte crosses once, and a NIC that gives no speed counts as 10 Gbit/s.
        let ratio = estimate_sums(rank, &[125_000_000]) / 100_000.0;
        assert_eq!(rank.last_algorithm(), "builtin:hierarchical");
        assert!((1.0..8.0).contains(&ratio), "{ratio}");
    });
}

#[test]
fn a_simulation_ends_its_group_whatever_goes_wrong() {
    Job::new(Executor::Host, 2).run(|rank| {
        let call = Case::new(AllGather).prepare(rank);
        ok!(ncclGroupStart());
        call.issue();
        let code = SimInfo { magic: 0, ..SimInfo::new() }.end_group();
        assert_failure(code, INVALID_ARGUMENT, &["NCCL_SIM_INFO_INITIALIZER"]);
        assert_failure(SimInfo::new().end_group(), INVALID_USAGE, &["ncclGroupStart"]);

        // An inner group only closes, and with no struct the calls run.
        let mut inner = SimInfo::new();
        ok!(ncclGroupStart());
        ok!(ncclGroupStart());
        call.issue();
        assert_success(inner.end_group(), "simulate");
        assert_eq!(inner.microseconds, -1.0);
        ok!(ncclGroupSimulateEnd(null_mut()));
        call.check();
    });
}

#[test]
fn nccl_proto_has_entries_for_single_collectives() {
    let job = Job::new(Executor::Cuda, 2).env("NCCL_PROTO", "Simple;allgather:LL128;alltoall:LL");
    let outcome = job.env("NCCL_DEBUG", "TRACE").run(|rank| {
        for collective in [AllReduce, AllGather, AllToAll] {
            served_by(collective, 100, rank);
        }
    });
    let Some(Outcome { output, .. }) = outcome else { return };
    assert_eq!(logged(&output, ", ", ""), ["Simple", "LL128", "LL"], "{output}");
}

#[test]
fn channel_limits_set_the_blocks_of_a_communicator_and_its_children() {
    // The blocks for a small call and a large one.
    for (variable, ctas, expected) in [
        (("NCCL_MAX_NCHANNELS", ""), [UNSET, UNSET], ["1", "32"]),
        (("NCCL_MAX_NCHANNELS", "2"), [UNSET, UNSET], ["1", "2"]),
        (("NCCL_MIN_NCHANNELS", "3"), [UNSET, 4], ["3", "4"]),
        (("NCCL_MAX_CTAS", "8"), [2, 4], ["2", "8"]),
    ] {
        let job =
            Job::new(Executor::Cuda, 2).env(variable.0, variable.1).env("NCCL_DEBUG", "TRACE");
        let outcome = job.launch(|worker| {
            let (parent, mut child) = (Rank::at(worker, init(worker, ctas).1), null_mut());
            ok!(ncclCommSplit(parent.comm, 0, 0, &mut child, null()));
            for rank in [parent, Rank::at(worker, child)] {
                served_by(AllReduce, 384, &rank);
                served_by(AllReduce, 32 << 10, &rank);
                rank.destroy();
            }
        });
        let Some(Outcome { output, .. }) = outcome else { continue };
        assert_eq!(
            logged(&output, " has ", " blocks"),
            expected.repeat(2),
            "{variable:?}: {output}"
        );
    }
}

#[test]
fn limits_must_make_sense() {
    Job::new(Executor::Host, 2).launch(|worker| {
        for bad in [[0, UNSET], [UNSET, -1], [5, 4]] {
            assert_failure(init(worker, bad).0, INVALID_ARGUMENT, &["minCTAs"]);
        }
    });
}

#[test]
fn a_config_names_the_net_unless_a_variable_does() {
    fn join(worker: &Worker, net: &CStr) -> (Code, Comm) {
        init_on_net(worker, [UNSET; 2], net.as_ptr().cast())
    }
    fn works(worker: &Worker, net: &CStr) {
        let (code, comm) = join(worker, net);
        assert_success(code, "init");
        let rank = Rank::at(worker, comm);
        Case::new(Collective::AllReduce).run(&rank);
        rank.destroy();
    }
    let job = Job::new(Executor::Host, 2).hosts(&[1, 1]);
    job.launch(|worker| {
        works(worker, c"socket");
        assert_failure(join(worker, c"Pigeon").0, INVALID_USAGE, &["netName", "named Pigeon"]);
    });
    job.env("NCCL_NET", "Socket").launch(|worker| works(worker, c"Pigeon"));
}
