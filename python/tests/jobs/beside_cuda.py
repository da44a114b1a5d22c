"""One process with the CPU backend, PyTorch's NCCL backend on oxccl, and a CUDA `Communicator`."""

import ctypes

import forked
from forked import raises

import oxccl

oxccl.preload()

import torch
import torch.distributed as dist


def check_preload_replaces_torchs_nccl(rank):
    # The loader gives PyTorch's library the first of this name, and looks there for this symbol.
    assert hasattr(ctypes.CDLL("libtorch_cuda.so"), "oxcclBarrier")
    oxccl.preload()


def check_cpu_and_cuda_groups_work_at_once(rank):
    gpus = dist.new_group(backend="nccl")
    on_host, on_device = torch.tensor([rank + 1.0]), torch.tensor([rank + 10.0]).cuda()
    work = dist.all_reduce(on_host, async_op=True)
    dist.all_reduce(on_device, group=gpus)
    work.wait()
    assert (on_host.item(), on_device.item()) == (3, 21)
    with raises(RuntimeError, "No backend type associated with device type cuda"):
        dist.group.WORLD.allreduce([on_device])


def check_a_communicator_takes_tensors_by_dlpack(rank):
    for device in ("cpu", f"cuda:{rank}"):
        with oxccl.Communicator.from_env(device) as comm:
            own = torch.tensor([[rank + 1]], dtype=torch.bfloat16).to(device)
            gathered = comm.all_gather(own)
            assert (gathered.device, gathered.tolist()) == (own.device, [[1], [2]])
            assert comm.all_reduce(own, out=own).item() == 3


def check_one_group_with_both_backends(rank):
    both = dist.new_group(backend="cpu:oxccl,cuda:nccl")
    on_host, on_device = torch.tensor([rank + 1.0]), torch.tensor([rank + 10.0]).cuda()
    dist.all_reduce(on_host, group=both)
    assert on_host.item() == 3
    if torch.__version__ < "2.15":
        with raises(ValueError, "new_group"):
            dist.all_reduce(on_device, group=both)
    else:
        dist.all_reduce(on_device, group=both)
        assert on_device.item() == 21
    dist.destroy_process_group()


def join(rank):
    torch.cuda.set_device(rank)
    store = dist.FileStore("beside_cuda.store", 2)
    dist.init_process_group("oxccl", store=store, rank=rank, world_size=2)
    return rank


forked.run(2, join)
