//! Bitwise operators, trees and the barrier.

use std::ptr::null_mut;
use std::time::Duration;

use super::*;
use crate::properties::seeded;

type OnBytes = fn(u8, u8) -> u8;

/// From here on, adding 1 to an `f32` is a tie. So a sum shows how the ones were grouped.
const LARGE: f32 = 16_777_216.0;

/// The sum over the subtree at `place`, in a tree of `ranks` that is filled level by level.
fn subtree_sum(place: usize, ranks: usize, arity: usize) -> f32 {
    let children = (place * arity + 1..ranks).take(arity);
    children.fold(if place == 0 { LARGE } else { 1.0 }, |sum, child| {
        sum + subtree_sum(child, ranks, arity)
    })
}

/// Reduces [`LARGE`] on the root and ones elsewhere.
fn assert_tree_sum(rank: &Rank, root: usize, arity: usize, count: usize, expected: f32) {
    let (is_root, stream) = (rank.index == root, rank.device.stream);
    let input =
        Tensor::new(rank, 0, &(if is_root { LARGE } else { 1.0 }).to_ne_bytes().repeat(count));
    let output = Tensor::blank(rank, 0, 4 * count);
    let (to, f32) = (if is_root { output.address() } else { null_mut() }, Type::F32 as c_int);
    ok!(oxcclTreeReduce(
        input.address(),
        to,
        count,
        f32,
        SUM,
        root as c_int,
        arity as c_int,
        rank.comm,
        stream
    ));
    rank.device.synchronize();
    if is_root {
        output.check(&expected.to_ne_bytes().repeat(count), &(root, arity, count));
    }
}

on_both_executors! {
    fn bitwise_operators_serve_every_integer_type(executor) {
        Job::new(executor, 3).run(|rank| {
            let (mut rng, comm, stream) = (seeded(63), rank.comm, rank.device.stream);
            let operators: [(_, OnBytes); 3] =
                [(BIT_AND, |a, b| a & b), (BIT_OR, |a, b| a | b), (BIT_XOR, |a, b| a ^ b)];
            for data_type in Type::ALL.into_iter().filter(|data_type| !data_type.is_float()) {
                for (op, apply) in operators {
                    let (most, element) = ([20, executor.choose(300_000, 20_000)][rng.usize(..2)], data_type.bytes());
                    let (count, kind) = (rng.usize(1..most), data_type as c_int);
                    let all = [0; 3].map(|_| random_bytes(&mut rng, 3 * count * element));
                    let expected: Vec<_> = (0..all[0].len()).map(|at| apply(apply(all[0][at], all[1][at]), all[2][at])).collect();
                    let (input, part) = (Tensor::new(rank, element, &all[rank.index]), Tensor::blank(rank, 0, count * element));
                    ok!(ncclReduceScatter(input.address(), part.address(), count, kind, op, comm, stream));
                    part.check(expected.chunks(count * element).nth(rank.index).unwrap(), &(data_type, op, count));
                    ok!(ncclAllReduce(input.address(), input.address(), 3 * count, kind, op, comm, stream));
                    input.check(&expected, &(data_type, op, count));
                }
            }
        });
    }

    fn trees_have_the_chosen_arity(executor) {
        assert_eq!([1, 2, 3, 15].map(|arity| subtree_sum(0, 7, arity) - LARGE), [6.0, 8.0, 4.0, 0.0]);
        Job::new(executor, 7).run(|rank| {
            // On a GPU the longer count is cut into chunks, and leaves a tail.
            for (root, arity, count) in [(0, 1, 5), (3, 2, 4099), (6, 3, 1), (2, 15, 4099), (5, 1, 4099)] {
                assert_tree_sum(rank, root, arity, count, subtree_sum(0, 7, arity));
                assert_eq!(rank.last_algorithm(), "builtin:tree");

                let contents = random_bytes(&mut seeded(64 + root), 4 * count);
                let (input, output) = (Tensor::new(rank, 4, &contents), Tensor::blank(rank, 8, contents.len()));
                let from = if rank.index == root { input.address() } else { null_mut() };
                let (root, arity) = (root as c_int, arity as c_int);
                ok!(oxcclTreeBroadcast(from, output.address(), count, I32, root, arity, rank.comm, rank.device.stream));
                output.check(&contents, &(root, arity, count));
            }
        });
    }

    fn trees_keep_the_ranks_of_a_host_together(executor) {
        let job = Job::new(executor, 6).hosts_by_rank(&[0, 1, 0, 1, 0, 1]).env("NCCL_SOCKET_IFNAME", "lo");
        // The other host's three ones arrive as one 3, which rounds up. Single ones would all be lost.
        job.env("NCCL_BUFFSIZE", "8192").run(|rank| (0..2).for_each(|root| assert_tree_sum(rank, root, 15, 9, LARGE + 4.0)));
    }

    fn the_librarys_own_collectives_pass_over_plans(executor) {
        let plans = repository().join("examples/plans");
        Job::new(executor, 4).env("MSCCL_XML_FILES", plans.join("reduce_tree_4.xml")).env("OXCCL_STRICT_PLANS", "1").run(|rank| {
            let (tensor, stream) = (Tensor::of(rank, &[1; 1024]), rank.device.stream);
            ok!(ncclReduce(tensor.address(), tensor.address(), 1024, I32, SUM, 0, rank.comm, stream));
            assert_eq!(rank.last_algorithm(), "reduce_tree_4.xml");
            assert_tree_sum(rank, 0, 3, 1024, LARGE);
            assert_eq!(rank.last_algorithm(), "builtin:tree");
        });
    }

    fn nobody_passes_a_barrier_before_the_last_has_come(executor) {
        Job::new(executor, 3).run(|rank| {
            for last in 0..3 {
                let mark = format!("arrived {last}");
                if rank.index == last {
                    std::thread::sleep(Duration::from_millis(60));
                    std::fs::write(&mark, "").unwrap();
                }
                ok!(oxcclBarrier(rank.comm, rank.device.stream));
                ok!(oxcclCommSynchronize(rank.comm));
                assert!(std::fs::exists(mark).unwrap());
            }
        });
    }
}
