"""All-to-all for many machines, with one network message from each machine to each other.

One GPU gathers all that its machine has for another, one GPU there receives it and deals it out.
The pairs of machines take turns among the GPUs, so that all network cards are used.
"""

import argparse
from itertools import product

from oxccl.lang import XML, Buffer, MSCCLProgram, chunk
from oxccl.lang.collectives import AllToAll
from oxccl.lang.topologies import fully_connected


def alltoall(machines: int, gpus: int) -> None:
    for here, there in product(range(machines), repeat=2):
        sources = range(here * gpus, (here + 1) * gpus)
        parts = [chunk(source, Buffer.input, there * gpus, size=gpus) for source in sources]
        if here != there:
            gateway, bundle = (there - here) % machines % gpus, f"machine {here} to {there}"
            parts = [part.copy(here * gpus + gateway, bundle) for part in parts]
            parts = parts[0].group(parts[-1]).copy(there * gpus + gateway, bundle).split(gpus)
        for part in parts:
            for piece in part.split(gpus):
                piece.copy(piece.get_dst_rank(), Buffer.output, piece.get_dst_index(), ch=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machines", type=int)
    parser.add_argument("gpus", type=int, help="in each machine")
    parser.add_argument("--instances", type=int, default=1)
    parser.add_argument("--protocol", default="Simple")
    args = parser.parse_args()
    ranks = args.machines * args.gpus
    topology = fully_connected(ranks)
    collective = AllToAll(ranks, chunk_factor=1, inplace=False)
    with MSCCLProgram("three-step", topology, collective, args.instances, args.protocol):
        alltoall(args.machines, args.gpus)
        XML()
