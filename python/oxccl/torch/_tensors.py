"""Tensors and operators as the library takes them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from oxccl._elements import NO_LABEL, TYPED, element, label_of
from oxccl._errors import ArgumentError

_OPERATORS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
_FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def check_cpu(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_cpu:
            raise ArgumentError(
                f"the oxccl backend takes CPU tensors, and this one is on {tensor.device}; "
                'use a group from new_group(backend="nccl") for it'
            )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its values, in order."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not is_lazy and tensor.is_contiguous()


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """A functional collective's result has no memory itself, and gives the tensor that does."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def dense(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The tensor itself if it is plain and of this type, and else a copy that is."""
    tensor = awaited(tensor)
    if is_plain(tensor) and dtype in (None, tensor.dtype):
        return tensor
    if tensor.layout != torch.strided:
        raise ArgumentError("of the collectives, only all_reduce takes a sparse tensor")
    return tensor.resolve_conj().resolve_neg().contiguous().to(dtype or tensor.dtype)


@contextlib.contextmanager
def written(
    tensors: Sequence[torch.Tensor], dtype: torch.dtype | None = None
) -> Iterator[list[torch.Tensor]]:
    """The tensors in dense form. Those that had to be copied are copied back afterwards."""
    stand_ins = [dense(tensor, dtype) for tensor in tensors]
    yield stand_ins
    write_back(tensors, stand_ins)


def write_back(tensors: Sequence[torch.Tensor], stand_ins: Sequence[torch.Tensor]) -> None:
    for tensor, stand_in in zip(tensors, stand_ins, strict=True):
        if stand_in is not tensor:
            # Only this mode may write every tensor, and a thread does not inherit its caller's.
            with torch.inference_mode():
                tensor.copy_(stand_in)


class Reduction:
    """How the library does an operator on a type."""

    def __init__(self, dtype: torch.dtype, op: Any) -> None:
        kind = getattr(op, "op", op)
        if kind.name not in _OPERATORS:
            raise ArgumentError(f"{kind} is not a reduction")
        self.factor = op.__getstate__()[1] if kind == ReduceOp.PREMUL_SUM else None
        self._name = kind.name
        self.is_sum = kind == ReduceOp.SUM
        self.dtype = torch.int32 if dtype in (torch.int16, torch.uint16) else dtype
        self._element = element(str(self.dtype).removeprefix("torch."))
        self._operator = self._element.operator(_OPERATORS[kind.name])
        # The library compares its own types, and only a label tells apart those that borrow one.
        is_borrowed = self.dtype != dtype or self._element.label() != TYPED
        self.label = label_of(str(dtype)) if is_borrowed else NO_LABEL

    def operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return dense(tensor if self.factor is None else tensor * self.factor, self.dtype)

    def fold(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Reduces several tensors of this rank into a new one."""
        if self._name not in _FOLDS:
            raise ArgumentError(f"{self._name} takes one tensor from each rank")
        return functools.reduce(_FOLDS[self._name], (tensor.detach() for tensor in tensors))

    def arguments(self, count: int) -> tuple[int, int, int]:
        """Gives the count, type and operator for the library."""
        return count * self._element.words, self._element.code, self._operator


@functools.cache
def direct_codes(dtype: torch.dtype, number: int) -> tuple[int, int] | None:
    """Gives type and operator, if a plain tensor needs nothing done to it before it is reduced.

    It takes the operator's number, since hashing the operator costs more than a small collective.
    """
    kind = ReduceOp.RedOpType(number)
    if kind == ReduceOp.PREMUL_SUM:
        return None
    reduction = Reduction(dtype, kind)
    return reduction.arguments(0)[1:] if reduction.label == NO_LABEL else None
