"""The CPU's part of a process group, for the releases of PyTorch that let Python define one."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from oxccl._handle import Unique
from oxccl._torch_entry import NAME
from oxccl.torch._dynamo import untraced
from oxccl.torch._group import Group
from oxccl.torch._methods import Methods
from oxccl.torch._work import Work, started

_WITH_WORKS = (
    "all_gather_single",
    "all_gather_single_coalesced",
    "all_to_all_single",
    "allgather",
    "allgather_coalesced",
    "allreduce",
    "allreduce_coalesced",
    "alltoall",
    "barrier",
    "broadcast",
    "gather",
    "gather_single",
    "recv",
    "recv_anysource",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "scatter",
    "send",
)
_registers_works = c10d._allow_inflight_collective_as_graph_input


@untraced
class Backend(Methods, c10d.Backend):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        c10d.Backend.__init__(self, rank, size)
        Methods.__init__(self, Group(store, rank, size, timeout.total_seconds()))

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        return Backend(store, ranks.index(self.rank()), len(ranks), opts._timeout)

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> "Backend":
        return Backend(store, rank, size, opts._timeout)


def _unwrapping(name: str) -> Callable[..., Any]:
    """A method that returns the backend's work, since PyTorch's wrapper always reports success."""
    inherited = getattr(dist.ProcessGroup, name)

    def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        works: list[Work] = []
        outer = started.set(works)
        try:
            wrapper = inherited(self, *arguments, **keywords)
        finally:
            started.reset(outer)
        # Only the wrapper's `wait` takes it out of PyTorch's registry.
        return works[0] if len(works) == 1 and not _registers_works() else wrapper

    # pybind11 tells a call to the base class from a new one by the name of the calling code.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def _with_own_works(cls: type) -> Any:
    for name in _WITH_WORKS:
        setattr(cls, name, _unwrapping(name))
    return cls


@untraced
@_with_own_works
class ProcessGroup(Unique, dist.ProcessGroup):
    """Takes the place of the group that PyTorch has begun, which would call itself "custom"."""

    def __init__(self, begun: dist.ProcessGroup, backend: Backend) -> None:
        dist.ProcessGroup.__init__(self, begun.get_group_store(), backend.rank(), backend.size())
        self.bound_device_id = begun.bound_device_id
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, backend)
        self._set_default_backend(self.BackendType.CUSTOM)

    def getBackendName(self) -> str:
        return NAME
