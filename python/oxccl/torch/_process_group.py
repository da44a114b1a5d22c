"""A whole process group, for the releases of PyTorch that cannot take a backend from Python."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from oxccl._handle import Unique
from oxccl._torch_entry import NAME
from oxccl.torch import _operators as operators
from oxccl.torch._dynamo import untraced
from oxccl.torch._group import Group
from oxccl.torch._methods import Methods
from oxccl.torch._profiler import is_profiling

_CPU = torch.device("cpu")
_count_modes = torch._C._len_torch_dispatch_stack
_registers_works = c10d._allow_inflight_collective_as_graph_input


class _Backend(Methods):
    """What `_get_backend` gives. `_set_pg_timeout` passes over one that is not of Gloo's class."""

    __class__ = property(lambda _: c10d.ProcessGroupGloo)
    name = _get_backend_name = Methods.getBackendName

    def rank(self) -> int:
        return self._group.rank

    def size(self) -> int:
        return self._group.size


def _has_own_dispatch(values: Sequence[Any]) -> bool:
    """Whether there is a meta tensor, or one whose class decides what an operator does."""
    for value in values:
        kind = type(value)
        if kind is list:
            if _has_own_dispatch(value):
                return True
        elif value.is_meta if kind is Tensor else hasattr(kind, "__torch_dispatch__"):
            return True
    return False


def _routed(name: str) -> Callable[..., Any]:
    """A method that spares a call PyTorch's dispatcher, unless something there would act on it."""
    last, direct = operators.OPERATORS[name].last, getattr(Methods, name)

    def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        if len(keywords) == 1 and "opts" in keywords:
            arguments += (keywords.pop("opts"),)
        if not (
            (keywords or not arguments or type(arguments[-1]) is not last)
            or (_count_modes() or is_profiling() or _registers_works())
            or _has_own_dispatch(arguments[:-1])
        ):
            return direct(self._backend, *arguments)
        with operators.dispatching([*arguments, *keywords.values()]) as works:
            result = getattr(dist.ProcessGroup, name)(self, *arguments, **keywords)
        return works[0] if len(works) == 1 else result

    # pybind11 tells a call to the base class from a new one by the name of the calling code.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def _with_operators(cls: type) -> Any:
    for name in operators.OPERATORS:
        setattr(cls, name, _routed(name))
    return cls


@untraced
@_with_operators
class ProcessGroup(Unique, dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        operators.install(ProcessGroup)
        _admit_to_monitored_barrier()
        self._backend = _Backend(Group(store, rank, size, timeout.total_seconds()))
        self._store = store
        self._name = self._description = ""
        self._register_backend(_CPU, dist.ProcessGroup.BackendType.CUSTOM, None)

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend if device.type == "cpu" else super()._get_backend(device)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup | None":
        ranks = sorted(ranks)
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        timeout = timeout or (opts or self._backend.options)._timeout
        store = dist.PrefixStore(f"{name}/", self._store)
        child = ProcessGroup(store, ranks.index(self.rank()), len(ranks), timeout)
        child._name, child._description = name, group_desc or f"{self._description}:split"
        return child

    def merge_remote_group(
        self,
        store: dist.Store,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        merged = ProcessGroup(store, store.add("oxccl/merged", 1) - 1, size, timeout)
        merged._name = group_name or f"{self._name}:merge"
        merged._description = group_desc or f"{self._description}:merge"
        return merged

    # The base class leaves the rest to its backends and its store, and has neither.
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._backend.monitored_barrier(timeout, wait_all_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def shutdown(self) -> None:
        self._backend.shutdown()

    def abort(self) -> None:
        self._backend.abort()

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    _set_group_name, group_name = setGroupName, property(getGroupName)
    _set_group_desc, group_desc = setGroupDesc, property(getGroupDesc)


@functools.cache
def _admit_to_monitored_barrier() -> None:
    """These releases' function refuses every backend that is not called "gloo".

    Its code is replaced, since the program may have imported the function by name already.
    """

    def get_backend(group: Any) -> Any:
        is_ours = isinstance(dist.group.WORLD if group is None else group, ProcessGroup)
        return dist.Backend.GLOO if is_ours else dist.get_backend(group)

    def forward(*arguments: Any, _to: Callable[..., None], **keywords: Any) -> None:
        _to(*arguments, **keywords)

    function = inspect.unwrap(distributed_c10d.monitored_barrier)
    names = function.__globals__ | {"get_backend": get_backend}
    admitting = types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
    vars(function)["__signature__"] = inspect.signature(function)
    function.__code__, function.__kwdefaults__ = forward.__code__, {"_to": admitting}
