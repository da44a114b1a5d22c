"""PyTorch's collectives in terms of the library's. Each function runs to its end.

Data that is only moved goes as bytes, labelled with its type.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oxccl._arrays import sizes
from oxccl._elements import BYTE, NO_LABEL, label_of
from oxccl._errors import ArgumentError
from oxccl._library import call, together
from oxccl.torch._group import Group
from oxccl.torch._overlaps import apart
from oxccl.torch._tensors import Reduction, dense, write_back, written

Tensors = Sequence[Tensor]


def _call(group: Group, label: int, name: str, *arguments: object) -> None:
    handle = group.work_queue.handle
    handle.set_label(label)
    try:
        call(name, *arguments, handle.address, 0)
    finally:
        handle.set_label(NO_LABEL)


def _move(group: Group, data: Tensor, name: str, *arguments: object) -> None:
    """Makes a call that fails unless the other ranks' data has the same type."""
    _call(group, label_of(str(data.dtype)), name, *arguments)


def _expect_size(name: str, tensor: Tensor, part: Tensor, parts: int = 1) -> None:
    if (tensor.dtype, tensor.numel()) != (part.dtype, part.numel() * parts):
        raise ArgumentError(
            f"{name} has {tensor.numel()} elements of {tensor.dtype}, but needs "
            f"{part.numel() * parts} of {part.dtype}"
        )


def _expect_one_each(group: Group, name: str, values: Sequence[object]) -> None:
    if len(values) != group.size:
        raise ArgumentError(f"{name} has {len(values)} entries, but there are {group.size} ranks")


def coalesced(
    group: Group,
    algorithm: Callable[..., None],
    outputs: Tensors,
    inputs: Tensors,
    *others: Sequence[object],
) -> None:
    """Runs the algorithm for each output, with the entry in its place of every list that has any."""
    with apart(outputs, inputs, in_pairs=bool(inputs)) as targets:
        for arguments in zip(targets, *filter(None, (inputs, *others)), strict=True):
            algorithm(group, *arguments)


def barrier(group: Group) -> None:
    _call(group, NO_LABEL, "oxcclBarrier")


def broadcast(group: Group, tensor: Tensor, root: int) -> None:
    if root == group.rank:
        data = dense(tensor)
        _move(group, data, "ncclBcast", data.data_ptr(), data.nbytes, BYTE, root)
        return
    with written([tensor]) as (data,):
        _move(group, data, "ncclBcast", data.data_ptr(), data.nbytes, BYTE, root)


def broadcast_many(group: Group, tensors: Tensors, root: int, place: int) -> None:
    """Each tensor gets the one in that place of the root's list."""
    broadcast(group, tensors[place], root)
    write_back(tensors, [tensors[place]] * len(tensors))


def all_reduce(group: Group, tensor: Tensor, reduction: Reduction) -> None:
    if tensor.is_sparse:
        _sparse_sum(group, tensor, reduction)
        return
    with written([tensor], reduction.dtype) as (target,):
        source = reduction.operand(target)
        counted = reduction.arguments(source.numel())
        buffers = source.data_ptr(), target.data_ptr()
        _call(group, reduction.label, "ncclAllReduce", *buffers, *counted)


def all_reduce_many(group: Group, tensors: Tensors, reduction: Reduction) -> None:
    """Each tensor of each rank is an operand, and gets the result."""
    for tensor in tensors:
        _expect_size("a tensor of the list", tensor, tensors[0])
    total = reduction.fold(tensors)
    all_reduce(group, total, reduction)
    write_back(tensors, [total] * len(tensors))


def _sparse_sum(group: Group, tensor: Tensor, reduction: Reduction) -> None:
    if not reduction.is_sum:
        raise ArgumentError("sparse tensors can only be summed")
    own = tensor.detach().coalesce()
    indices, values = own.indices(), own.values()
    counts = indices.new_empty(group.size)
    all_gather_single(group, counts, indices.new_tensor([len(values)]))
    all_indices = [indices.new_empty(len(indices), count) for count in counts.tolist()]
    all_values = [values.new_empty(count, *values.shape[1:]) for count in counts.tolist()]
    all_gather(group, all_indices, indices)
    all_gather(group, all_values, values)
    joined = torch.cat(all_indices, 1), torch.cat(all_values)
    with torch.no_grad():
        tensor.copy_(torch.sparse_coo_tensor(*joined, own.shape, check_invariants=True).coalesce())


def reduce(group: Group, tensor: Tensor, reduction: Reduction, root: int) -> None:
    source = reduction.operand(tensor)
    with written([tensor] if root == group.rank else [], reduction.dtype) as targets:
        target = targets[0].data_ptr() if targets else 0
        counted = reduction.arguments(source.numel())
        _call(group, reduction.label, "ncclReduce", source.data_ptr(), target, *counted, root)


def all_gather_single(group: Group, output: Tensor, tensor: Tensor) -> None:
    _expect_size("the output", output, tensor, group.size)
    source = dense(tensor)
    with written([output]) as (target,):
        buffers = source.data_ptr(), target.data_ptr()
        _move(group, source, "ncclAllGather", *buffers, source.nbytes, BYTE)


def all_gather(group: Group, outputs: Tensors, tensor: Tensor) -> None:
    """The ranks' tensors may differ in size."""
    _expect_one_each(group, "the output list", outputs)
    _expect_size("this rank's output", outputs[group.rank], tensor)
    source = dense(tensor)
    with apart(outputs, [tensor]) as parts, written(parts) as targets, together():
        for root, target in enumerate(targets):
            sent = source.data_ptr() if root == group.rank else 0
            buffers = sent, target.data_ptr()
            _move(group, target, "ncclBroadcast", *buffers, target.nbytes, BYTE, root)


def all_gather_many(group: Group, outputs: Sequence[Tensors], tensors: Tensors) -> None:
    """Each output list gets all the tensors of rank 0, then those of rank 1, and so on."""
    first, count = outputs[0], len(tensors)
    by_rank = [first[start : start + count] for start in range(0, len(first), count)]
    all_gather_coalesced(group, by_rank, tensors)
    for parts in outputs[1:]:
        write_back(parts, first)


def all_gather_coalesced(group: Group, outputs: Sequence[Tensors], tensors: Tensors) -> None:
    """`outputs` has a list for each rank."""
    if any(len(parts) != len(tensors) for parts in outputs):
        raise ArgumentError(f"each rank's output list needs {len(tensors)} entries")
    with apart([output for parts in outputs for output in parts], tensors) as targets:
        for place, tensor in enumerate(tensors):
            all_gather(group, targets[place :: len(tensors)], tensor)


def reduce_scatter_single(
    group: Group, output: Tensor, tensor: Tensor, reduction: Reduction
) -> None:
    _expect_size("the input", tensor, output, group.size)
    source = reduction.operand(tensor)
    with written([output], reduction.dtype) as (target,):
        counted = reduction.arguments(target.numel())
        buffers = source.data_ptr(), target.data_ptr()
        _call(group, reduction.label, "ncclReduceScatter", *buffers, *counted)


def reduce_scatter(group: Group, output: Tensor, tensors: Tensors, reduction: Reduction) -> None:
    """The ranks' parts may differ in size."""
    _expect_one_each(group, "the input list", tensors)
    _expect_size("the output", output, tensors[group.rank])
    with apart([output], tensors) as own, written(own, reduction.dtype) as (target,):
        sources = [reduction.operand(tensor) for tensor in tensors]
        with together():
            for root, source in enumerate(sources):
                kept = target.data_ptr() if root == group.rank else 0
                counted = reduction.arguments(source.numel())
                _call(group, reduction.label, "ncclReduce", source.data_ptr(), kept, *counted, root)


def _exchange(group: Group, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
    """The keys of both are peers. The library itself keeps what is sent from being overwritten."""
    with apart(list(receives.values())) as parts, written(parts) as targets:
        sources = [dense(tensor) for tensor in sends.values()]
        with together():
            for peer, source in zip(sends, sources, strict=True):
                _move(group, source, "ncclSend", source.data_ptr(), source.nbytes, BYTE, peer)
            for peer, target in zip(receives, targets, strict=True):
                _move(group, target, "ncclRecv", target.data_ptr(), target.nbytes, BYTE, peer)


def gather(group: Group, outputs: Tensors, tensor: Tensor, root: int) -> None:
    if root == group.rank:
        _expect_one_each(group, "the output list", outputs)
    _exchange(group, {root: tensor}, dict(enumerate(outputs)))


def gather_single(group: Group, output: Tensor, tensor: Tensor, root: int) -> None:
    if root == group.rank:
        _expect_size("the output", output, tensor, group.size)
    source = dense(tensor)
    with written([output]) as (target,):
        buffers = source.data_ptr(), target.data_ptr()
        _move(group, source, "ncclGather", *buffers, source.nbytes, BYTE, root)


def scatter(group: Group, output: Tensor, tensors: Tensors, root: int) -> None:
    if root == group.rank:
        _expect_one_each(group, "the input list", tensors)
    _exchange(group, dict(enumerate(tensors)), {root: output})


def all_to_all(group: Group, outputs: Tensors, tensors: Tensors) -> None:
    _expect_one_each(group, "the output list", outputs)
    _expect_one_each(group, "the input list", tensors)
    _exchange(group, dict(enumerate(tensors)), dict(enumerate(outputs)))


def all_to_all_single(
    group: Group,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
) -> None:
    if output.dtype != tensor.dtype:
        raise ArgumentError(f"the output is {output.dtype}, but the input is {tensor.dtype}")
    with written([output]) as (target,):
        source = dense(tensor)
        sent = _parts(group, "input", source, input_splits)
        received = _parts(group, "output", target, output_splits)
        # Equal parts take the uneven call too, as another rank may have given its splits.
        sides = source.data_ptr(), *sent, target.data_ptr(), *received
        _move(group, source, "ncclAllToAllv", *sides, BYTE)


def _parts(group: Group, name: str, tensor: Tensor, splits: Sequence[int]) -> tuple[object, object]:
    """The lengths and offsets, in bytes, of parts with so many rows. No splits mean equal ones."""
    rows = len(tensor) if tensor.dim() else 1
    splits = splits or [rows // group.size] * group.size
    _expect_one_each(group, f"{name}_split_sizes", splits)
    if sum(splits) != rows or min(splits) < 0:
        raise ArgumentError(f"the {name} has {rows} rows, which cannot be split as {splits}")
    lengths = [split * math.prod(tensor.shape[1:]) * tensor.element_size() for split in splits]
    return sizes(lengths), sizes([0, *itertools.accumulate(lengths[:-1])])
