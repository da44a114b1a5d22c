"""The methods through which PyTorch calls a process group or a backend."""

import functools
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp

from oxccl._errors import Error
from oxccl._handle import Unique
from oxccl._library import check, export
from oxccl._refusals import Kind, refusable, report
from oxccl._torch_entry import NAME
from oxccl.torch import _algorithms as algorithms
from oxccl.torch._dynamo import untraced
from oxccl.torch._group import Group
from oxccl.torch._profiler import is_profiling, recorded
from oxccl.torch._tensors import Reduction, check_cpu, direct_codes, is_plain
from oxccl.torch._work import Finished
from oxccl.torch._work_queue import Job

Tensors = Sequence[Tensor]
Lists = Sequence[Sequence[Tensor]]

_SUM, _SUM_NUMBER = ReduceOp.SUM, ReduceOp.SUM.value
_NO_TIMEOUT = timedelta(milliseconds=-1)


def _listed(tensors: Tensor | Tensors) -> Tensors:
    """PyTorch's own groups also take a bare tensor, and an operator or a root for the options."""
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _reduction(tensor: Tensor, opts: Any) -> Reduction:
    op = getattr(opts, "reduceOp", opts)
    return Reduction(tensor.dtype, _SUM if op is None else op)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


@untraced
class Methods(Unique):
    supports_coalescing = False
    supports_splitting = True

    def __init__(self, group: Group) -> None:
        self._group, self._work_queue = group, group.work_queue
        self._all_reduce = export("ncclAllReduce")
        self._calls = 0

    def _submit(
        self,
        title: str,
        opts: Any,
        outputs: Tensors,
        inputs: Tensors,
        algorithm: Callable[..., None],
        arguments: Sequence[Any],
    ) -> dist.Work:
        """Runs the algorithm with the group and these arguments."""
        check_cpu([*outputs, *inputs])
        self._calls += 1
        job: Job = functools.partial(algorithm, self._group, *arguments)
        if (seconds := getattr(opts, "timeout", _NO_TIMEOUT).total_seconds()) > 0:
            job = self._work_queue.with_timeout(job, seconds)
        is_async = getattr(opts, "asyncOp", True)
        start = functools.partial(self._work_queue.submit, job, outputs, is_async)
        return recorded(title, inputs or outputs, start)

    def _report_refusal(self, error: Exception, kind: Kind, peer: int) -> None:
        """The refused call has its place behind those that are queued."""
        work_queue = self._work_queue
        job = functools.partial(report, work_queue.handle.address, error, kind, peer)
        work_queue.submit(job, (), is_async=bool(work_queue.backlog))

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Any:
        return c10d.Backend.Options(NAME, timedelta(seconds=self._work_queue.timeout))

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """The ranks agree on the number already, since each counts its calls from zero."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout.total_seconds())

    def shutdown(self) -> None:
        self._group.close(abort=False)

    def abort(self) -> None:
        self._group.close(abort=True)

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        # A small blocking call costs less in the library than in Python, so it is spelled out here.
        work_queue = self._work_queue
        if (
            (getattr(opts, "asyncOp", True) or opts.timeout != _NO_TIMEOUT)
            or (work_queue.backlog or is_profiling())
            or (type(tensors) is not list or len(tensors) != 1)
        ):
            return self._allreduce(_listed(tensors), opts)
        (tensor,), op = tensors, opts.reduceOp
        codes = direct_codes(tensor.dtype, _SUM_NUMBER if op == _SUM else op.op.value)
        if not (codes and type(tensor) is Tensor and tensor.is_cpu and is_plain(tensor)):
            return self._allreduce(tensors, opts)
        self._calls += 1
        data, (kind, op), comm = tensor.data_ptr(), codes, work_queue.handle.address
        work_queue.since = time.monotonic()
        try:
            if code := self._all_reduce(data, data, tensor.numel(), kind, op, comm, 0):
                check(code)
        except Error as error:
            raise work_queue.explain(error) from None
        finally:
            work_queue.since = None
        return Finished(tensors)

    @refusable(Kind.ANY)
    def _allreduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        if len(tensors) == 1:
            return self.allreduce_coalesced(tensors, opts)
        arguments = list(tensors), _reduction(tensors[0], opts)
        return self._submit("all_reduce", opts, tensors, (), algorithms.all_reduce_many, arguments)

    @refusable(Kind.ANY)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        reductions = [_reduction(tensor, opts) for tensor in tensors]
        arguments = algorithms.all_reduce, list(tensors), (), reductions
        return self._submit("all_reduce", opts, tensors, (), algorithms.coalesced, arguments)

    @refusable(Kind.ANY)
    def barrier(self, opts: Any = None) -> dist.Work:
        return self._submit("barrier", opts, (), (), algorithms.barrier, ())

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """C++ passes options for the timeout. Without one, the group's holds."""
        timeout = getattr(timeout, "timeout", timeout)
        is_given = timeout not in (None, _NO_TIMEOUT)
        seconds = timeout.total_seconds() if is_given else self._work_queue.timeout
        self._group.monitored_barrier.wait(seconds, names_all=wait_all_ranks)

    @refusable(Kind.ANY)
    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> dist.Work:
        listed = list(_listed(tensors))
        arguments = listed, _root(opts), getattr(opts, "rootTensor", 0)
        return self._submit("broadcast", opts, listed, (), algorithms.broadcast_many, arguments)

    @refusable(Kind.ANY)
    def reduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        (tensor,) = tensors
        arguments = tensor, _reduction(tensor, opts), _root(opts)
        return self._submit("reduce", opts, tensors, (), algorithms.reduce, arguments)

    @refusable(Kind.ANY)
    def allgather(self, outputs: Any, tensors: Tensor | Tensors, opts: Any = None) -> dist.Work:
        if isinstance(tensors, Tensor):
            outputs, tensors = [outputs], [tensors]
        flat = [output for parts in outputs for output in parts]
        if len(outputs) == len(tensors) == 1:
            arguments = flat, tensors[0]
            return self._submit("all_gather", opts, flat, tensors, algorithms.all_gather, arguments)
        lists = list(map(list, outputs)), list(tensors)
        return self._submit("all_gather", opts, flat, tensors, algorithms.all_gather_many, lists)

    @refusable(Kind.ANY)
    def allgather_coalesced(self, outputs: Lists, tensors: Tensors, opts: Any = None) -> dist.Work:
        """`outputs` has a list for each rank."""
        flat = [output for parts in outputs for output in parts]
        arguments = list(map(list, outputs)), list(tensors)
        return self._submit(
            "all_gather", opts, flat, tensors, algorithms.all_gather_coalesced, arguments
        )

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @refusable(Kind.ANY)
    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> dist.Work:
        arguments = algorithms.all_gather_single, list(outputs), list(tensors)
        return self._submit("all_gather", opts, outputs, tensors, algorithms.coalesced, arguments)

    @refusable(Kind.ANY)
    def reduce_scatter(self, outputs: Tensors, tensors: Lists, opts: Any = None) -> dist.Work:
        (output,), (parts,) = outputs, tensors
        arguments = output, parts, _reduction(output, opts)
        return self._submit(
            "reduce_scatter", opts, outputs, parts, algorithms.reduce_scatter, arguments
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @refusable(Kind.ANY)
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> dist.Work:
        reductions = [_reduction(output, opts) for output in outputs]
        arguments = algorithms.reduce_scatter_single, list(outputs), list(tensors), reductions
        return self._submit(
            "reduce_scatter", opts, outputs, tensors, algorithms.coalesced, arguments
        )

    @refusable(Kind.ANY)
    def gather(self, outputs: Lists, tensors: Tensors, opts: Any = None) -> dist.Work:
        parts, (tensor,) = outputs[0] if outputs else (), tensors
        return self._submit(
            "gather", opts, parts, tensors, algorithms.gather, (parts, tensor, _root(opts))
        )

    @refusable(Kind.ANY)
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        arguments = output, tensor, _root(opts)
        return self._submit("gather", opts, [output], [tensor], algorithms.gather_single, arguments)

    @refusable(Kind.ANY)
    def scatter(self, outputs: Tensors, tensors: Lists, opts: Any = None) -> dist.Work:
        parts, (output,) = tensors[0] if tensors else (), outputs
        return self._submit(
            "scatter", opts, outputs, parts, algorithms.scatter, (output, parts, _root(opts))
        )

    @refusable(Kind.ANY)
    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._submit(
            "all_to_all", opts, outputs, tensors, algorithms.all_to_all, (outputs, tensors)
        )

    @refusable(Kind.ANY)
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        arguments = output, tensor, list(output_splits), list(input_splits)
        return self._submit(
            "all_to_all", opts, [output], [tensor], algorithms.all_to_all_single, arguments
        )

    def send(self, tensors: Tensors, rank: int, tag: int) -> dist.Work:
        (tensor,) = tensors
        self._calls += 1
        return recorded("send", tensors, lambda: self._group.messages.send(tensor, rank, tag))

    def recv(self, tensors: Tensors, rank: int | None, tag: int) -> dist.Work:
        (tensor,) = tensors
        self._calls += 1
        title = "recvAnySource" if rank is None else "recv"
        return recorded(title, tensors, lambda: self._group.messages.receive(tensor, rank, tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    allreduce_sparse = allreduce
    _set_default_timeout = set_timeout

    # PyTorch used these names before 2.15.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
