"""All-to-all for several machines, with one network message from a machine to each remote GPU.

GPU n of a machine collects all that its machine has for GPU n of another, and sends it in one piece.
"""

import argparse
from itertools import product

from oxccl.lang import XML, Buffer, MSCCLProgram, chunk
from oxccl.lang.collectives import AllToAll
from oxccl.lang.topologies import fully_connected


def alltoall(machines: int, gpus: int) -> None:
    for machine, target in product(range(machines), range(machines * gpus)):
        first = machine * gpus
        relay = first + target % gpus
        if relay == target:
            for source in range(first, first + gpus):
                chunk(source, Buffer.input, target).copy(target, Buffer.output, source)
            continue
        outbox = f"to rank {target}"
        for source in range(first, first + gpus):
            chunk(source, Buffer.input, target).copy(relay, outbox)
        chunk(relay, outbox, 0, size=gpus).copy(target, Buffer.output, first)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machines", type=int)
    parser.add_argument("gpus", type=int, help="in each machine")
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--protocol", default="Simple")
    args = parser.parse_args()
    ranks = args.machines * args.gpus
    collective = AllToAll(ranks, chunk_factor=1, inplace=False)
    with MSCCLProgram(
        "two-step", fully_connected(ranks), collective, args.instances, args.protocol
    ):
        alltoall(args.machines, args.gpus)
        XML()
