"""A custom collective: a reduce-scatter within each group of ranks, then an all-gather of all.

With groups of g ranks, an input has g chunks. On every rank, output chunk k ends up as the sum of
input chunk k mod g over the group of rank k.
"""

import argparse

from oxccl.lang import XML, Buffer, Chunk, MSCCLProgram, ReduceChunk, chunk
from oxccl.lang.collectives import Collective, RankBuffers
from oxccl.lang.topologies import fully_connected


class ReduceGather(Collective):
    def __init__(self, ranks: int, groups: int) -> None:
        super().__init__(ranks, chunk_factor=1, inplace=False)
        self.group_size = ranks // groups

    def group_of(self, rank: int) -> range:
        first = rank - rank % self.group_size
        return range(first, first + self.group_size)

    def init_buffers(self) -> list[RankBuffers]:
        return [
            {
                Buffer.input: [Chunk(rank, index) for index in range(self.group_size)],
                Buffer.output: [None] * self.num_ranks,
            }
            for rank in range(self.num_ranks)
        ]

    def check(self, prog: MSCCLProgram) -> bool:
        for owner in range(self.num_ranks):
            total = ReduceChunk(Chunk(r, owner % self.group_size) for r in self.group_of(owner))
            for buffers in prog.buffers:
                if buffers[Buffer.output][owner] != total:
                    print(f"expected {total}")
                    return False
        return True


def reduce_gather(collective: ReduceGather) -> None:
    ranks = collective.num_ranks
    for owner in range(ranks):
        group, index = collective.group_of(owner), owner % collective.group_size
        first, *others = [*group[index + 1 :], *group[: index + 1]]
        total = chunk(first, Buffer.input, index).copy(first, Buffer.output, owner)
        for rank in others:
            own = chunk(rank, Buffer.input, index).copy(rank, Buffer.output, owner)
            total = own.reduce(total)
        for hop in range(1, ranks):
            total = total.copy((owner + hop) % ranks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("groups", type=int)
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--protocol", default="Simple")
    args = parser.parse_args()
    if args.groups < 1 or args.ranks % args.groups:
        parser.error("the ranks must divide into groups of one size")
    collective = ReduceGather(args.ranks, args.groups)
    topology = fully_connected(args.ranks)
    with MSCCLProgram("reduce-gather", topology, collective, args.instances, args.protocol):
        reduce_gather(collective)
        XML()
