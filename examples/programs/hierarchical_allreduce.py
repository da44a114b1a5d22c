"""All-reduce for several machines: rings within each, and between them a ring for each GPU.

After the first rings, each GPU has its machine's sum of one share of the data. Only that share
crosses the network from it.
"""

import argparse

from oxccl.lang import XML, Buffer, MSCCLProgram, chunk
from oxccl.lang.collectives import AllReduce
from oxccl.lang.topologies import fully_connected


def reduce_scatter(ring: list[int], first: int, size: int) -> None:
    """Leaves the n-th rank of the ring with the sum of the n-th `size` chunks from `first` on."""
    for owner in range(len(ring)):
        route, index = ring[owner + 1 :] + ring[: owner + 1], first + owner * size
        total = chunk(route[0], Buffer.input, index, size)
        for rank in route[1:]:
            total = chunk(rank, Buffer.input, index, size).reduce(total)


def allgather(ring: list[int], first: int, size: int) -> None:
    for owner in range(len(ring)):
        share = chunk(ring[owner], Buffer.input, first + owner * size, size)
        for rank in ring[owner + 1 :] + ring[:owner]:
            share = share.copy(rank)


def allreduce(machines: int, gpus: int) -> None:
    ranks = list(range(machines * gpus))
    local_rings = [ranks[first : first + gpus] for first in ranks[::gpus]]
    for ring in local_rings:
        reduce_scatter(ring, first=0, size=machines)
    for gpu in range(gpus):
        reduce_scatter(ranks[gpu::gpus], first=gpu * machines, size=1)
        allgather(ranks[gpu::gpus], first=gpu * machines, size=1)
    for ring in local_rings:
        allgather(ring, first=0, size=machines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machines", type=int)
    parser.add_argument("gpus", type=int, help="in each machine")
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--protocol", default="Simple")
    args = parser.parse_args()
    ranks = args.machines * args.gpus
    with MSCCLProgram(
        "hierarchical",
        fully_connected(ranks),
        AllReduce(ranks, chunk_factor=ranks, inplace=True),
        args.instances,
        args.protocol,
        interleaved_replication=False,
    ):
        allreduce(args.machines, args.gpus)
        XML()
