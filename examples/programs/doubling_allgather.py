"""All-gather by recursive doubling: in each round, partners swap all that they have so far."""

import argparse

from oxccl.lang import XML, Buffer, MSCCLProgram, chunk
from oxccl.lang.collectives import AllGather
from oxccl.lang.topologies import fully_connected


def allgather(ranks: int) -> None:
    held = 1
    while held < ranks:
        for rank in range(ranks):
            chunk(rank, Buffer.output, rank - rank % held, size=held).copy(rank ^ held)
        held *= 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, help="a power of two")
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--protocol", default="Simple")
    args = parser.parse_args()
    if args.ranks.bit_count() != 1:
        parser.error("the number of ranks must be a power of two")
    topology = fully_connected(args.ranks)
    collective = AllGather(args.ranks, chunk_factor=1, inplace=True)
    with MSCCLProgram("doubling", topology, collective, args.instances, args.protocol):
        allgather(args.ranks)
        XML()
