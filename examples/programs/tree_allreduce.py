"""All-reduce on two binary trees, one the mirror image of the other, each with half of the data."""

import argparse

from oxccl.lang import XML, Buffer, MSCCLProgram, chunk
from oxccl.lang.collectives import AllReduce
from oxccl.lang.topologies import fully_connected


def allreduce(heap: list[int], index: int) -> None:
    """The rank at `heap[n]` is the parent of those at `2n + 1` and `2n + 2`."""
    edges = [(heap[(at - 1) // 2], heap[at]) for at in range(1, len(heap))]
    for parent, child in reversed(edges):
        chunk(parent, Buffer.input, index).reduce(chunk(child, Buffer.input, index), ch=index)
    for parent, child in edges:
        chunk(parent, Buffer.input, index).copy(child, ch=index)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--protocol", default="Simple")
    args = parser.parse_args()
    topology = fully_connected(args.ranks)
    collective = AllReduce(args.ranks, chunk_factor=2, inplace=True)
    with MSCCLProgram("tree", topology, collective, args.instances, args.protocol):
        allreduce(list(range(args.ranks)), index=0)
        allreduce(list(reversed(range(args.ranks))), index=1)
        XML()
