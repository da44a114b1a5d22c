"""The CPU's part of a process group, for the releases of PyTorch that let Python define one."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from oxccl.torch._dynamo import untraced
from oxccl.torch._group import Group
from oxccl.torch._methods import Methods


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
