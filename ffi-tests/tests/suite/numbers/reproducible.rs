//! `OXCCL_REPRODUCIBLE=1`, against a reference that knows nothing of algorithms.

use std::time::Duration;

use super::*;

/// Inputs repeat after this many elements. It is prime, so each meets every place in a chunk.
const PERIOD: usize = 251;
const ROUNDING: [Op; 5] = [Op::Sum, Op::Prod, Op::Avg, Op::HostPreMulSum, Op::DevicePreMulSum];

fn reproducible(executor: Executor, ranks: usize) -> Job {
    Job::new(executor, ranks).env(REPRODUCIBLE, "1")
}

/// What `docs/reference/c.md` promises for one element, from its bits on each rank.
fn promised(reduction: &Reduction, column: &[u64]) -> u64 {
    let &Reduction { data_type, op, .. } = reduction;
    let ranks = column.len() as f64;
    let to_type = |value: f64| data_type.decode(data_type.encode(value));
    // Doubles have enough bits that rounding twice is harmless.
    let round = |value: f64| if data_type == Type::F64 { value } else { f64::from(value as f32) };
    let terms = column.iter().enumerate().map(|(rank, &bits)| match (op, data_type.decode(bits)) {
        (Op::Sum | Op::Prod | Op::Avg, value) => value,
        (_, value) => to_type(value * data_type.decode(reduction.scalar(rank))),
    });
    let total = terms.reduce(|a, b| round(if op == Op::Prod { a * b } else { a + b })).unwrap();
    data_type.encode(if op == Op::Avg { round(total / ranks) } else { total })
}

fn check(rank: &Rank, reduction: Reduction, elements: usize, rng: &mut Rng) {
    let Reduction { data_type, op, .. } = reduction;
    let column = |_| (0..rank.ranks).map(|_| random_float(data_type, op, rng)).collect();
    let columns: Vec<Vec<_>> = (0..PERIOD.min(elements)).map(column).collect();
    let repeated = |element: &dyn Fn(&[u64]) -> u64| {
        let period = data_type.pack(columns.iter().map(|column| element(column)));
        let mut all = period.repeat(elements.div_ceil(PERIOD));
        all.truncate(elements * data_type.bytes());
        all
    };
    let found = reduction.run(rank, &repeated(&|column| column[rank.index]));
    let expected = repeated(&|column| promised(&reduction, column));
    let start = reduction.share(rank, elements).start * data_type.bytes();
    if found != expected[start..][..found.len()] {
        let pairs =
            unpack(data_type, &found).into_iter().zip(unpack(data_type, &expected[start..]));
        let wrong = pairs.enumerate().find(|(_, (found, expected))| found != expected);
        panic!("{reduction:?} of {elements} by {}: {wrong:x?}", rank.last_algorithm());
    }
}

/// Every type with every operator that rounds, `rounds` times, asked for in each way in turn.
fn check_all(rank: &Rank, rounds: usize, most_bytes: usize) {
    let (mut rng, ranks) = (seeded(160 << 8 | rank.ranks), rank.ranks);
    let pairs = FLOATS.into_iter().flat_map(|data_type| ROUNDING.map(|op| (data_type, op)));
    for (turn, (data_type, op)) in pairs.cycle().take(30 * rounds).enumerate() {
        let most = [3 * ranks, most_bytes / 16, most_bytes][rng.usize(..3)] / data_type.bytes();
        let (mut elements, root) = (rng.usize(1..=most.max(1)), rng.usize(..ranks));
        let way = match turn % 7 {
            0..=1 => Way::AllReduce,
            2..=3 => Way::ReduceScatter,
            4 => Way::Reduce { root },
            5 => Way::Tree { root, arity: rng.usize(1..4) },
            _ => Way::Chunked { budget: (elements / 3 + 1) * data_type.bytes() * ranks },
        };
        if way == Way::ReduceScatter {
            elements = elements.next_multiple_of(ranks);
        }
        // These two may differ between the ranks.
        let mut own = Rng::with_seed(rng.u64(..) ^ rank.index as u64);
        let (skew, in_place) = (own.usize(..3), own.bool());
        check(
            rank,
            Reduction { way, skew, in_place, ..Reduction::new(data_type, op) },
            elements,
            &mut rng,
        );
    }
}

/// What the open TCP sockets of this process have received.
fn bytes_received_over_tcp() -> usize {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
    let received = descriptors.map(|entry| {
        let descriptor = entry.unwrap().file_name().to_str().unwrap().parse().unwrap();
        // Linux's `tcp_info` has `tcpi_bytes_received` in the last of these.
        let mut info = [0u64; 17];
        let (place, mut bytes) = (info.as_mut_ptr().cast(), size_of_val(&info) as u32);
        // SAFETY: the call writes at most `bytes`, and nothing for any other kind of descriptor.
        unsafe {
            libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut bytes)
        };
        info[16] as usize
    });
    received.sum()
}

fn example(name: &str) -> std::path::PathBuf {
    repository().join("examples/plans").join(name)
}

on_both_executors! {
    fn every_reduction_adds_in_rank_order(executor) {
        reproducible(executor, executor.choose(7, 4)).threads(true).run(|rank| {
            check_all(rank, executor.choose(7, 2), executor.choose(1 << 20, 100_000));
            if let Some(pair) = first_ranks(rank, 2) {
                check_all(&pair, 1, 20_000);
                pair.destroy();
            }
        });
    }

    fn protocols_and_short_links_change_no_bit(executor) {
        for protocol in executor.choose(&["LL"][..], &["Simple", "LL", "LL128"]) {
            let job = reproducible(executor, 3).threads(true).env("NCCL_PROTO", protocol);
            job.env("NCCL_BUFFSIZE", "8192").run(|rank| check_all(rank, 1, 40_000));
        }
    }

    fn hosts_change_no_bit(executor) {
        let job = reproducible(executor, 5).hosts_by_rank(&[0, 1, 0, 2, 1]);
        job.env("NCCL_SOCKET_IFNAME", "lo").run(|rank| check_all(rank, executor.choose(3, 1), executor.choose(500_000, 30_000)));
    }

    /// The second job has a host whose ranks come in two runs, and one that takes several steps to add.
    fn partial_results_that_pass_between_hosts_change_no_bit(executor) {
        let long = [&[0, 0][..], &[1; 17], &[0, 2]].concat();
        let short = [0, 0, 1, 1, 1, 1, 1];
        for (hosts, protocols) in [(&short[..], "LL;reducescatter:LL128;reduce:Simple"), (executor.choose(&long[..], &[0, 0, 1, 2, 0]), "Simple")] {
            let job = reproducible(executor, hosts.len()).hosts_by_rank(hosts).env("OXCCL_ALGO", "chain");
            let job = job.env("NCCL_PROTO", protocols).env("NCCL_BUFFSIZE", "8192");
            job.env("NCCL_SOCKET_IFNAME", "lo").run(|rank| {
                check_all(rank, executor.choose(2, 1), executor.choose(200_000, 20_000));
                check(rank, Reduction::new(Type::F8E4M3, Op::Avg), 3001, &mut seeded(164));
                assert_eq!(rank.last_algorithm(), "builtin:chain");
            });
        }
    }

    fn a_partial_sum_crosses_the_network_once_for_each_host(executor) {
        let (hosts, bytes) = (executor.choose(&[4, 4, 4][..], &[4, 4]), executor.choose(6 << 20, 2 << 20));
        reproducible(executor, hosts.iter().sum()).hosts(hosts).env("NCCL_SOCKET_IFNAME", "lo").launch(|worker| {
            let rank = Rank::join(worker);
            let crossed = || {
                worker.barrier();
                let all = worker.exchange(&bytes_received_over_tcp().to_le_bytes());
                all.into_iter().map(|own| usize::from_le_bytes(own.try_into().unwrap())).sum::<usize>()
            };
            for data_type in [Type::F32, Type::Bf16] {
                let elements = bytes / data_type.bytes();
                let sum = || check(&rank, Reduction::new(data_type, Op::Sum), elements, &mut seeded(165));
                // The first also opens the connections.
                sum();
                let before = crossed();
                sum();
                // A partial sum goes up in f32, and the result comes back.
                let (found, least) = (crossed() - before, (hosts.len() - 1) * (4 * elements + bytes));
                assert!((least..least + least / 10).contains(&found), "{found} bytes for {least} by {}", rank.last_algorithm());
            }
            rank.destroy();
        });
    }

    /// A step takes 16 sources, so 17 ranks need two and 33 three.
    fn partial_results_outlast_a_step(executor) {
        let job = reproducible(executor, executor.choose(33, 17)).threads(true).env("NCCL_BUFFSIZE", "8192");
        let job = job.env("NCCL_PROTO", "LL;reducescatter:LL128;reduce:Simple");
        job.gpus(2).run(|rank| check_all(rank, 1, executor.choose(300_000, 8000)));
    }

    fn a_sum_is_the_same_inside_any_buffer(executor) {
        reproducible(executor, 4).threads(true).run(|rank| {
            let sums = super::stable::sums_inside_buffers(rank, executor);
            assert!(sums.iter().all(|sum| *sum == sums[0]));
        });
    }

    fn small_terms_are_not_lost_beside_a_large_one(executor) {
        reproducible(executor, 8).threads(true).run(|rank| {
            for holder in 0..8 {
                let own = Type::Bf16.encode(if rank.index == holder { 256.0 } else { 1.0 });
                let sum = Reduction::new(Type::Bf16, Op::Sum).run_one(rank, own);
                assert_eq!(Type::Bf16.decode(sum), 264.0, "rank {holder} has the large term");
            }
            for data_type in [Type::F16, Type::Bf16, Type::F8E4M3, Type::F8E5M2] {
                for bits in [1, data_type.encode(60_000.0), super::corners::largest(data_type)] {
                    assert_eq!(Reduction::new(data_type, Op::Avg).run_one(rank, bits), bits);
                }
            }
        });
    }

    fn plans_and_algorithms_in_another_order_are_passed_over(executor) {
        let job = reproducible(executor, 4).threads(true).env("MSCCL_XML_FILES", example("allreduce_ring_4.xml"));
        let outcome = job.env("NCCL_ALGO", "Ring,MSCCL").env("NCCL_DEBUG", "INFO").run(|rank| {
            check(rank, Reduction::new(Type::F32, Op::Sum), 1024, &mut seeded(161));
            assert_eq!(rank.last_algorithm(), "builtin:oneshot");
            let way = Way::Tree { root: 1, arity: 1 };
            check(rank, Reduction { way, ..Reduction::new(Type::F16, Op::Sum) }, 100, &mut seeded(162));
            // No order changes these.
            for (data_type, op) in [(Type::I32, Op::Sum), (Type::F32, Op::Max)] {
                Case { count: 1024, data_type, op, ..Case::new(Collective::AllReduce) }.run(rank);
                assert_eq!(rank.last_algorithm(), "allreduce_ring_4.xml");
            }
        });
        let Some(Outcome { output, .. }) = outcome else { return };
        for name in ["allreduce_ring_4.xml", "builtin:tree"] {
            let reason = format!("{name}: it does not reduce in rank order, as OXCCL_REPRODUCIBLE");
            assert!(output.contains(&reason), "{output}");
        }
    }
}

#[test]
fn staged_and_zero_copy_sums_give_the_same_bits() {
    let job = reproducible(Executor::Cuda, 3).threads(true).env("NCCL_DEBUG", "TRACE");
    let outcome = job.run(|rank| {
        let ways = [Way::AllReduce, Way::ReduceScatter].into_iter().cycle();
        let cases = [
            (Type::F32, Op::Sum),
            (Type::Bf16, Op::Sum),
            (Type::F16, Op::Sum),
            (Type::F8E4M3, Op::Avg),
        ];
        for ((data_type, op), way) in cases.into_iter().zip(ways) {
            for registered in [false, true] {
                let reduction = Reduction { way, registered, ..Reduction::new(data_type, op) };
                check(rank, reduction, 480_000 / data_type.bytes(), &mut seeded(166));
            }
        }
    });
    let Some(Outcome { output, .. }) = outcome else { return };
    let choices = Vec::from_iter(output.lines().filter(|line| line.contains("480000 bytes runs")));
    assert!(choices.len() >= 12 && choices.iter().all(|it| it.contains("else staged")), "{output}");
}

#[test]
fn a_plan_in_rank_order_runs_unless_it_would_round_too_often() {
    let job = reproducible(Executor::Host, 3).file("ranked.xml", super::order::plan(|_| [0, 1, 2]));
    job.env("MSCCL_XML_FILES", "ranked.xml").env("OXCCL_STRICT_PLANS", "1").run(|rank| {
        for (data_type, op) in [(Type::F32, Op::Avg), (Type::F64, Op::Sum)] {
            check(rank, Reduction::new(data_type, op), 1001, &mut seeded(163));
            assert_eq!(rank.last_algorithm(), "ranked.xml");
        }
        let (buffer, kind) = (Buffer::new(&rank.device, &[0; 8]), Type::F16 as i32);
        let (at, op) = (buffer.at(0), Op::Avg as i32);
        let code = call!(ncclAllReduce(at, at, 4, kind, op, rank.comm, rank.device.stream));
        assert_failure(
            code,
            INVALID_USAGE,
            &["ranked.xml", "rounds its partial results", REPRODUCIBLE],
        );
    });
}

#[test]
fn explain_says_what_is_passed_over() {
    let mut command = Executor::Host.command(&[], &built("oxccl"));
    command
        .args(["plans", "explain", "allreduce", "-n", "4", "--bytes", "1M"])
        .env(REPRODUCIBLE, "1");
    let deadline = Duration::from_secs(60);
    let output = run_to_success(command.env("NCCL_ALGO", "Ring"), deadline);
    assert!(output.contains("runs: builtin:twoshot"), "{output}");
    assert!(
        output.contains("passed over: builtin:ring: it does not reduce in rank order"),
        "{output}"
    );
    command.env_remove("NCCL_ALGO").env("MSCCL_XML_FILES", example("allreduce_ring_4.xml"));
    let output = run_to_success(&mut command, deadline);
    assert!(output.contains("allreduce_ring_4.xml: it does not reduce in rank order"), "{output}");
}

#[test]
fn one_rank_with_the_setting_is_enough() {
    Job::new(Executor::Host, 3).env("NCCL_ALGO", "Ring").launch(|worker| {
        let rank = join_with(worker, REPRODUCIBLE, if worker.index == 1 { "1" } else { "0" });
        check_all(&rank, 1, 20_000);
        rank.destroy();
    });
}

#[test]
fn older_gpus_give_the_same_bits() {
    // The ranks' processes do not inherit the variable, but they only start if it is unset.
    if std::env::var_os("OXCCL_CUDA_ARCHS").is_some() {
        return skip("OXCCL_CUDA_ARCHS may leave them out");
    }
    if crate::gpu::is_simulated() {
        let job = reproducible(Executor::Cuda, 3).threads(true);
        job.simulator(&["--compute-capability", "7.5"]).run(|rank| {
            check_all(rank, 1, 8000);
            super::corners::check(rank);
        });
    }
}
