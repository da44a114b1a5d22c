//! The examples in the table of `docs/reference/c.md`.

use super::*;

on_both_executors! {
    fn collectives_on_four_ranks(executor) {
        Job::new(executor, 4).run(|rank| {
            let (own, comm, stream) = (rank.index as i32, rank.comm, rank.device.stream);
            let (input, one, four) = (Tensor::of(rank, &[own]), Tensor::of(rank, &[-1]), Tensor::of(rank, &[-1; 4]));
            ok!(ncclAllReduce(input.address(), one.address(), 1, I32, SUM, comm, stream));
            assert_eq!(one.values(), [6]);
            ok!(ncclAllGather(input.address(), four.address(), 1, I32, comm, stream));
            assert_eq!(four.values(), [0, 1, 2, 3]);
            ok!(ncclReduceScatter(four.address(), one.address(), 1, I32, SUM, comm, stream));
            assert_eq!(one.values(), [4 * own]);
            ok!(ncclBroadcast(input.address(), one.address(), 1, I32, 0, comm, stream));
            assert_eq!(one.values(), [0]);
        });
    }

    fn neighbours_and_halo_on_two_ranks(executor) {
        Job::new(executor, 2).run(|rank| {
            let (own, other) = (rank.index, 1 - rank.index);
            let tensors = [vec![1; 3 * 3], vec![2; 2 * 2]];
            let (input, output) = (Tensor::of(rank, &tensors[own]), Tensor::blank(rank, 0, 4 * tensors[other].len()));
            let sends = [(other as c_int, input.address(), tensors[own].len())];
            let receives = [(other as c_int, output.address(), tensors[other].len())];
            assert_success(neighbour_exchange(rank, [&sends, &receives], Type::I32), "the exchange");
            assert_eq!(output.values(), tensors[other]);

            let ranks = [[-1, -1, -1, -1, 1, -1, -1, -1], [0, -1, -1, -1, -1, -1, -1, -1]][own];
            let halo = Halo::symmetric([1, 1, 2, 2], ranks, [[0, 1, 0, 0], [1, 0, 0, 0]][own]);
            let (input, output) = (Tensor::of(rank, &[own as i32 + 1; 4]), Tensor::of(rank, &[-1; 6]));
            assert_success(halo.call(rank, input.address(), output.address(), Type::I32), halo);
            assert_eq!(output.values(), [[1, 1, 1, 1, 2, 2], [1, 1, 2, 2, 2, 2]][own]);
            assert_eq!(rank.last_algorithm(), "builtin:halo");
        });
    }

    fn all_to_all_on_eight_ranks(executor) {
        Job::new(executor, 8).run(|rank| {
            let (input, output) = (Tensor::of(rank, &[rank.index as i32; 8]), Tensor::of(rank, &[-1; 8]));
            let buffers = [input.address(), output.address()];
            assert_success(by_dimension(rank, buffers, &[1, 1, 8, 1], [-2, -1], Type::I32), "the all-to-all");
            assert_eq!(output.values(), [0, 1, 2, 3, 4, 5, 6, 7]);
        });
    }
}
