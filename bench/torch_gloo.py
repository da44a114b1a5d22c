"""Times PyTorch's collectives on CPU tensors over oxccl and over Gloo, in one run.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 bench/torch_gloo.py

The backends take turns. A round is a batch of calls, timed on the slowest rank, and the median
round is shown. Every result is checked first. The method is in docs/reference/performance.md.
Use PyTorch 2.16: under 2.11, a group of oxccl's slows Gloo's calls in the same process.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import oxccl.torch  # noqa: F401 (registers the backend in a checkout)

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, KIB, 32 * KIB, MIB, 16 * MIB, 128 * MIB)
Call = Callable[[], object]


def seconds_per_call(call: Call, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / calls


def compare(name: str, contenders: list[Call], options: argparse.Namespace) -> None:
    """Prints a row. The contenders are oxccl and Gloo."""
    for call in contenders:
        seconds_per_call(call, 3)
    batches = [max(1, int(options.round_ms / 1e3 / seconds_per_call(c, 3))) for c in contenders]
    rounds = [list(map(seconds_per_call, contenders, batches)) for _ in range(options.rounds)]
    ours, gloo = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    if dist.get_rank() == 0:
        print(f"| {name} | {ours:,.1f} | {gloo:,.1f} | {gloo / ours:.1f} |", flush=True)


def all_reduce(size: int, group: dist.ProcessGroup) -> Call:
    ranks = dist.get_world_size()
    tensor = torch.full((size // 4,), dist.get_rank() + 1.0)
    dist.all_reduce(tensor, group=group)
    assert (tensor == ranks * (ranks + 1) // 2).all()
    tensor.zero_()  # Repeated sums of anything else would overflow.
    return lambda: dist.all_reduce(tensor, group=group)


def ddp_step(width: int, group: dist.ProcessGroup) -> Call:
    layers = [layer for _ in range(8) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(16, width)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="*", default=SIZES, help="bytes to all-reduce")
    parser.add_argument("--widths", type=int, nargs="*", default=(128, 1024), help="of DDP's model")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--round-ms", type=float, default=60)
    options = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("oxccl")
    groups = [dist.new_group(backend=backend) for backend in ("oxccl", "gloo")]
    if dist.get_rank() == 0:
        print(f"torch {torch.__version__}, {dist.get_world_size()} ranks\n")
        print("| Call | oxccl, µs | Gloo, µs | Times as fast |\n|---|---|---|---|")
    for size in options.sizes:
        compare(f"`all_reduce`, {size:,} B", [all_reduce(size, g) for g in groups], options)
    for width in options.widths:
        compare(f"DDP step, 8 layers of {width}", [ddp_step(width, g) for g in groups], options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
