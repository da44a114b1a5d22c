"""Trains a model on CPUs under DDP and under FSDP2, and compares both with one process's training.

torchrun --nproc-per-node 2 train.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS, SAMPLES_PER_RANK = 10, 8


def new_model(seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 65), nn.Tanh(), nn.Linear(65, 65), nn.Linear(65, 3))


def train(model: nn.Module, share: slice) -> None:
    """On this share of each batch."""
    random = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        batch = torch.randn(SAMPLES_PER_RANK * dist.get_world_size(), 19, generator=random)
        inputs, targets = batch[share].split([16, 3], dim=1)
        nn.functional.mse_loss(model(inputs), targets).backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 0.1 * weights.grad
        model.zero_grad()


def compare(name: str, found: list[torch.Tensor], alone: nn.Module) -> None:
    pairs = zip(found, alone.parameters(), strict=True)
    difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
    assert difference < 1e-6, f"{name} is off by {difference}"
    if dist.get_rank() == 0:
        print(f"{name} matches one process to {difference:.1e}", flush=True)


def main() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    share = slice(rank, None, size)
    alone = new_model()
    train(alone, slice(None))

    # DDP hands rank 0's weights to the others.
    replica = DistributedDataParallel(new_model(seed=rank), bucket_cap_mb=0.005)
    train(replica, share)
    compare("DDP", list(replica.parameters()), alone)

    shard, mesh = new_model(), init_device_mesh("cpu", (size,))
    for module in (shard[0], shard[2], shard):
        fully_shard(module, mesh=mesh)
    train(shard, share)
    compare("FSDP2", [weights.full_tensor() for weights in shard.parameters()], alone)


if __name__ == "__main__":
    dist.init_process_group("oxccl")
    main()
    dist.destroy_process_group()
