"""All-reduce on a ring: each chunk goes round once to be summed, and once more to be shared."""

import argparse

from oxccl.lang import XML, Buffer, MSCCLProgram, chunk
from oxccl.lang.collectives import AllReduce
from oxccl.lang.topologies import ring


def allreduce(ranks: int, channels: int) -> None:
    for index in range(ranks):
        route = [(index + hop) % ranks for hop in range(ranks)]
        channel = index % channels
        total = chunk(route[0], Buffer.input, index)
        for rank in route[1:]:
            total = chunk(rank, Buffer.input, index).reduce(total, ch=channel)
        for rank in route[:-1]:
            total = total.copy(rank, ch=channel)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--channels", type=int, default=1, help="rings that share the chunks")
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--protocol", default="Simple")
    args = parser.parse_args()
    if args.channels < 1:
        parser.error("there must be at least one channel")
    collective = AllReduce(args.ranks, chunk_factor=args.ranks, inplace=True)
    with MSCCLProgram("ring", ring(args.ranks), collective, args.instances, args.protocol):
        allreduce(args.ranks, args.channels)
        XML()
