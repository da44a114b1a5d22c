"""Tensors that share memory, in one call or among the sends and receives under way.

As on Gloo, a call reads all its inputs before it writes, and writes its outputs in order. The
library does so for one input and one output, so only a call with more needs copies.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oxccl.torch._tensors import awaited, write_back


class Span(NamedTuple):
    """From a tensor's first byte to past its last."""

    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)


def span(tensor: Tensor) -> Span:
    tensor = awaited(tensor)
    if tensor.layout is not torch.strided or not tensor.numel():
        return Span(0, 0)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return Span(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def share_memory(first: Tensor, second: Tensor) -> bool:
    """For tensors whose spans overlap. Two columns of a matrix still share no byte."""
    if first.is_contiguous() and second.is_contiguous():
        return True
    ours, theirs = _addresses(first).sort().values, _addresses(second)
    starting_before_its_end = torch.searchsorted(ours, theirs + second.element_size())
    ending_before_its_start = torch.searchsorted(ours, theirs - first.element_size(), right=True)
    return bool((starting_before_its_end > ending_before_its_start).any())


def _addresses(tensor: Tensor) -> Tensor:
    """Where each element starts."""
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, step in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + step * torch.arange(size, device="cpu")
    return awaited(tensor).data_ptr() + tensor.element_size() * offsets.flatten()


@contextlib.contextmanager
def apart(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor] = (), *, in_pairs: bool = False
) -> Iterator[Sequence[Tensor]]:
    """The outputs, with a copy for each that overlaps another tensor. Those are copied back in order.

    `in_pairs` says that each output goes to the library with the input in its place and no other.
    """
    if len(outputs) == 1 and (in_pairs or not inputs):
        yield outputs
        return
    written, read = list(map(span, outputs)), list(map(span, inputs))
    for place, (output, own) in enumerate(zip(written, read, strict=True) if in_pairs else ()):
        if output.overlaps(own):
            written[place] = Span(min(output.start, own.start), max(output.end, own.end))
            read[place] = Span(0, 0)
    shared = _overlapping(written + read)
    stand_ins = [
        awaited(output).detach().clone(memory_format=torch.contiguous_format)
        if place in shared
        else output
        for place, output in enumerate(outputs)
    ]
    yield stand_ins
    write_back(outputs, stand_ins)


def _overlapping(spans: Sequence[Span]) -> set[int]:
    """The places of the spans that overlap another."""
    found: set[int] = set()
    furthest, its_place = Span(0, 0), 0
    for place, each in sorted(enumerate(spans), key=lambda entry: entry[1]):
        if each.overlaps(furthest):
            found |= {place, its_place}
        if each.end > furthest.end:
            furthest, its_place = each, place
    return found
