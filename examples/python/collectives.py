"""Each operation on small arrays, with its result checked.

mpirun -n 4 python collectives.py
torchrun --nproc-per-node 8 collectives.py
"""

import os

import numpy as np

import oxccl

TOP, BOTTOM = 0, 4  # Of the eight directions, which go clockwise.


def show(name: str, result: np.ndarray, expected: object) -> None:
    # One write, so that the ranks' lines do not mix.
    os.write(1, f"rank {comm.rank}: {name} {result.tolist()}\n".encode())
    assert result.tolist() == expected


def towards(direction: int, rank: int) -> list[int]:
    return [rank if place == direction else -1 for place in range(8)]


with oxccl.Communicator.from_env("cpu") as comm:
    rank, size = comm.rank, comm.size
    own = np.array([[rank]], np.float32)
    column = np.arange(size, dtype=np.float32).reshape(size, 1)

    show("all-reduce", comm.all_reduce(own), [[sum(range(size))]])
    show("all-gather", comm.all_gather(own), column.tolist())
    show("reduce-scatter", comm.reduce_scatter(column), [[size * rank]])
    show("broadcast", comm.broadcast(own.astype(np.int32), root=0), [[0]])

    tall = np.full((1, 1, size, 1), rank)
    show("all-to-all", comm.all_to_all(tall, split_dim=-2, concat_dim=-1), [[[[*range(size)]]]])

    # Only the two ranks that are named take part.
    if rank < 2 <= size:
        peer, blocks = 1 - rank, [np.full((3, 3), 1), np.full((2, 2), 2)]
        (theirs,) = comm.neighbor_exchange([blocks[rank]], [peer], [peer], [blocks[peer].shape])
        show("neighbour exchange", theirs, blocks[peer].tolist())

        tile = np.full((1, 1, 2, 2), rank + 1)
        ranks = towards(BOTTOM if rank == 0 else TOP, peer)
        widths = [0, 1, 0, 0] if rank == 0 else [1, 0, 0, 0]
        grown = comm.halo_exchange(tile, ranks, ranks, widths, widths)
        show("halo", grown, [[[[1, 1], [rank + 1, rank + 1], [2, 2]]]])

    comm.barrier()
