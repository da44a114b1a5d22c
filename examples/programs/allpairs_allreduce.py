"""All-reduce in two hops: each rank collects and sums one chunk, then sends it to all others.

It also shows thread blocks chosen by hand: block N talks to rank N.
"""

import argparse
from itertools import permutations

from oxccl.lang import XML, Buffer, MSCCLProgram, ThreadblockPolicy, chunk
from oxccl.lang.collectives import AllReduce
from oxccl.lang.topologies import fully_connected


def allreduce(ranks: int) -> None:
    pairs = list(permutations(range(ranks), 2))
    for owner, peer in pairs:
        share = chunk(peer, Buffer.input, owner).copy(owner, "shares", sendtb=owner, recvtb=peer)
        chunk(owner, Buffer.input, owner).reduce(share, sendtb=owner)
    for owner, peer in pairs:
        chunk(owner, Buffer.input, owner).copy(peer, sendtb=peer, recvtb=owner)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--protocol", default="LL")
    args = parser.parse_args()
    with MSCCLProgram(
        "allpairs",
        fully_connected(args.ranks),
        AllReduce(args.ranks, chunk_factor=args.ranks, inplace=True),
        args.instances,
        args.protocol,
        threadblock_policy=ThreadblockPolicy.manual,
        dependence_nop=True,
    ):
        allreduce(args.ranks)
        XML()
