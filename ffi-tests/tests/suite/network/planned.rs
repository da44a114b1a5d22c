//! Schedules that are planned at init for irregular networks.

use std::process::Command;

use oxccl_ffi_tests::namespaces::{Networks, traffic_of};
use oxccl_ffi_tests::*;

use super::across;
use super::check::run_as_rank;

const BYTES: usize = 4 << 20;
const PLANNED: &str = "builtin:planned";

fn all_reduce() -> Case {
    Case { count: BYTES / 4, ..Case::new(Collective::AllReduce) }
}

/// No port may send for longer than an all-reduce at 90% of the `optimum` takes. `speeds` has each
/// network's, and both are in Mbit/s.
fn loads_the_ports_evenly(
    executor: Executor,
    hosts: usize,
    networks: Networks,
    speeds: &[u32],
    optimum: u32,
) {
    Job::new(executor, hosts).hosts(&vec![1; hosts]).on_fabric(&networks).launch(|worker| {
        let rank = Rank::join(worker);
        // The first call also carries the proof of each link.
        all_reduce().run(&rank);
        let traffic = traffic_of(worker, || all_reduce().run(&rank));
        for (&network, port) in &traffic {
            let most = BYTES as u64 * u64::from(speeds[network]) * 10 / (u64::from(optimum) * 9);
            assert!(port.sent <= most, "network {network} may carry {most}: {traffic:?}");
        }
        rank.destroy();
    });
}

on_both_executors! {
    fn a_ring_of_cables_is_used_both_ways(executor) {
        loads_the_ports_evenly(executor, 4, Networks::ring(4), &[20, 400, 400, 400, 400], 533);
    }

    fn unequal_ports_share_by_their_speeds(executor) {
        let networks = Networks::new(2, 20).and(&[0, 1], 400).and(&[0, 1], 100);
        loads_the_ports_evenly(executor, 2, networks, &[20, 400, 100], 500);
    }

    fn a_host_that_lacks_a_nic_is_spared(executor) {
        let networks = Networks::new(4, 20).and(&[0, 1, 2, 3], 300).and(&[1, 2, 3], 300);
        loads_the_ports_evenly(executor, 4, networks, &[20, 300, 300], 300);
    }

    fn operators_and_an_exchange_in_place_are_exact_on_a_plan(executor) {
        use Collective::{AllReduce, AllToAll, Reduce, ReduceScatter};
        let networks = Networks::new(3, 20).and(&[0, 1], 400).and(&[1, 2], 400).and(&[0, 2], 100);
        Job::new(executor, 3).hosts(&[1; 3]).on_fabric(&networks).launch(|worker| {
            let rank = Rank::join(worker);
            for (collective, data_type, op) in [
                (AllReduce, Type::Bf16, Op::Avg),
                (AllReduce, Type::F64, Op::DevicePreMulSum),
                (ReduceScatter, Type::I64, Op::Avg),
                (ReduceScatter, Type::F16, Op::HostPreMulSum),
                (Reduce, Type::F32, Op::Avg),
                (AllToAll, Type::I32, Op::Sum),
            ] {
                let (count, placement) = ((1 << 20) / data_type.bytes() + 3, Placement::InPlace);
                let case = Case { count, data_type, op, placement, ..Case::new(collective) };
                case.run(&rank);
                assert_eq!(rank.last_algorithm(), PLANNED, "{case:?}");
            }
            rank.destroy();
        });
    }
}

#[test]
fn every_planned_collective_is_exact_on_unequal_hosts() {
    use Collective::{AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter};
    let job = across(&[2, 1, 1, 1]).on_fabric(&Networks::ring(4)).env("NCCL_DEBUG", "INFO");
    let outcome = job.launch(|worker| {
        let rank = Rank::join(worker);
        for collective in [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce] {
            for placement in [Placement::OutOfPlace, Placement::InPlace] {
                let root = if matches!(collective, Broadcast | Reduce) { 3 } else { 0 };
                Case { count: 400_003, root, placement, ..Case::new(collective) }.run(&rank);
                assert!(
                    collective == AllToAll || rank.last_algorithm() == PLANNED,
                    "{collective:?}"
                );
            }
        }
        Case::new(AllReduce).run(&rank);
        assert_ne!(rank.last_algorithm(), PLANNED);
        rank.destroy();
    });
    let Some(Outcome { output, .. }) = outcome else { return };
    assert!(output.contains("is limited to 533 Mbit/s by"), "{output}");
}

#[test]
fn settings_and_regular_networks_keep_the_built_ins() {
    let regular = Networks::new(3, 20).and(&[0, 1, 2], 400).and(&[0, 1, 2], 400);
    let on_ring = || across(&[1; 4]).on_fabric(&Networks::ring(4));
    for job in [
        across(&[1; 3]).on_fabric(&regular),
        on_ring().env("OXCCL_ALGO", "ring"),
        on_ring().env("NCCL_ALGO", "Tree"),
        on_ring().env("OXCCL_REPRODUCIBLE", "1"),
    ] {
        job.launch(|worker| {
            let rank = Rank::join(worker);
            Case { count: 1 << 18, ..all_reduce() }.run(&rank);
            assert_ne!(rank.last_algorithm(), PLANNED);
            rank.destroy();
        });
    }
}

#[test]
fn tuning_times_the_planned_schedule_too() {
    let networks = Networks::new(2, 20).and(&[0, 1], 400).and(&[0, 1], 100);
    across(&[1, 1]).on_fabric(&networks).launch(|worker| {
        let mut command = Command::new(built("oxccl"));
        command.args("tune allreduce -b 1M -e 1M -o tuned.xml".split(' '));
        let (code, output) = run_as_rank(command, worker);
        assert!(code == 0 && (worker.index > 0 || output.contains(PLANNED)), "{output}");
    });
}
