"""CPU kernels for PyTorch's `c10d` operators, where its own cannot call a backend in Python.

They stand in for PyTorch's from the first group on, and pass it the calls of other groups.
"""

import contextlib
import contextvars
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from oxccl._errors import ArgumentError
from oxccl.torch._work import Work, started


class Operator(NamedTuple):
    name: str
    # The type of the method's last argument, in the form that `torch.distributed` calls.
    last: type


OPERATORS = {
    "_allgather_base": Operator("_allgather_base_", c10d.AllgatherOptions),
    "_reduce_scatter_base": Operator("_reduce_scatter_base_", c10d.ReduceScatterOptions),
    "allgather": Operator("allgather_", c10d.AllgatherOptions),
    "allgather_coalesced": Operator("allgather_coalesced_", c10d.AllgatherOptions),
    "allgather_into_tensor_coalesced": Operator(
        "allgather_into_tensor_coalesced_", c10d.AllgatherOptions
    ),
    "allreduce": Operator("allreduce_", c10d.AllreduceOptions),
    "allreduce_coalesced": Operator("allreduce_coalesced_", c10d.AllreduceCoalescedOptions),
    "alltoall": Operator("alltoall_", c10d.AllToAllOptions),
    "alltoall_base": Operator("alltoall_base_", c10d.AllToAllOptions),
    "barrier": Operator("barrier", c10d.BarrierOptions),
    "broadcast": Operator("broadcast_", c10d.BroadcastOptions),
    "gather": Operator("gather_", c10d.GatherOptions),
    "recv": Operator("recv_", int),
    "recv_anysource": Operator("recv_any_source_", int),
    "reduce": Operator("reduce_", c10d.ReduceOptions),
    "reduce_scatter": Operator("reduce_scatter_", c10d.ReduceScatterOptions),
    "reduce_scatter_tensor_coalesced": Operator(
        "reduce_scatter_tensor_coalesced_", c10d.ReduceScatterOptions
    ),
    "scatter": Operator("scatter_", c10d.ScatterOptions),
    "send": Operator("send", int),
}
"""By the name of the process group's method."""

# The operators' arguments that the methods take as fields of their options, or not at all.
_FIELDS = {
    "async_op": "asyncOp",
    "reduce_op": "reduceOp",
    "root_rank": "rootRank",
    "root_tensor": "rootTensor",
    "timeout": "timeout",
}
_UNUSED = {"process_group", "sparse_indices", "device_ids", "tensor"}

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_CUDA_KEYS = torch.DispatchKeySet(torch.DispatchKey.CUDA)

_arguments: contextvars.ContextVar[Sequence[object]] = contextvars.ContextVar("call", default=())


@contextlib.contextmanager
def dispatching(arguments: Sequence[object]) -> Iterator[list[Work]]:
    """Surrounds a method's call of its operator, and gives the works that kernels have started."""
    works: list[Work] = []
    outer_arguments, outer_works = _arguments.set(arguments), started.set(works)
    try:
        yield works
    finally:
        _arguments.reset(outer_arguments)
        started.reset(outer_works)


@functools.cache
def install(group_class: type[Any]) -> torch.library.Library:
    """The kernels stay while the library lives, which the cache sees to."""
    library = torch.library.Library("c10d", "IMPL")
    for method, (name, _) in OPERATORS.items():
        kernel = _kernel(group_class, method, getattr(torch.ops.c10d, name).default)
        for key in ("CPU", "SparseCPU") if method == "allreduce" else ("CPU",):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(name, kernel, key, allow_override=True)
    return library


def _kernel(group_class: type[Any], method: str, operator: Any) -> Callable[..., Any]:
    schema = operator._schema
    defaults = {each.name: each.default_value for each in schema.arguments}
    group_place = list(defaults).index("process_group")

    def kernel(*arguments: Any) -> Any:
        group = dist.ProcessGroup.unbox(arguments[group_place])
        if not isinstance(group, group_class):
            before, after = arguments[:group_place], arguments[group_place + 1 :]
            return operator.redispatch(_CUDA_KEYS, *before, _as_cuda(group).boxed(), *after)
        named = defaults | dict(zip(defaults, arguments, strict=False))
        passed = [value for name, value in named.items() if name not in {*_FIELDS, *_UNUSED}]
        if OPERATORS[method].last is not int:
            passed.append(_options(named))
        work = getattr(group._get_backend(_CPU), method)(*passed)
        return _boxed(work) if len(schema.returns) == 1 else (arguments[0], _boxed(work))

    return kernel


def _as_cuda(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A group whose CUDA backend is this one's CPU backend.

    Python can call a kernel that it has replaced only with the GIL held. That deadlocks Gloo, whose
    threads take the GIL under the lock of their queue. An operator's CUDA kernel differs only in
    the backend that it asks the group for, and a redispatch to it releases the GIL.
    """
    backend = dist.ProcessGroup._get_backend(group, _CPU)
    stand_in = dist.ProcessGroup(group.rank(), group.size())
    # Registering a backend binds it to the group's device.
    stand_in.bound_device_id = group.bound_device_id
    stand_in._register_backend(_CUDA, dist.ProcessGroup.BackendType.CUSTOM, backend)
    return stand_in


def _options(named: dict[str, Any]) -> Any:
    fields = {field: named[name] for name, field in _FIELDS.items() if name in named}
    fields["timeout"] = timedelta(milliseconds=fields.get("timeout", -1))
    if "reduceOp" in fields:
        fields["reduceOp"] = _reduce_op(fields["reduceOp"])
    return types.SimpleNamespace(**fields)


def _reduce_op(boxed: Any) -> Any:
    kind = dist.ReduceOp.RedOpType(boxed.op())
    if kind != dist.ReduceOp.PREMUL_SUM:
        return dist.ReduceOp(kind)
    # Python cannot read the factor from the box.
    for argument in _arguments.get():
        if type(op := getattr(argument, "reduceOp", argument)) is dist.ReduceOp:
            return op
    raise ArgumentError("this release of PyTorch cannot pass PREMUL_SUM through a c10d operator")


def _boxed(work: dist.Work) -> Any:
    """C++ would not keep the Python half of a `Work` alive, but it does keep a future."""
    return c10d._create_work_from_future(work.get_future()).boxed()
