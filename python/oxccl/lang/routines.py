"""Rings over `gpus` consecutive ranks from `gpu_offset` on, for use inside larger programs."""

from oxccl.lang._chunks import Buffer
from oxccl.lang._program import chunk

__all__ = ["allgather_ring_inplace", "allreduce_ring_inplace"]


def _ring_from(first: int, gpus: int, gpu_offset: int) -> list[int]:
    return [gpu_offset + (first + hop) % gpus for hop in range(gpus)]


def allgather_ring_inplace(
    gpus: int, gpu_offset: int = 0, index_offset: int = 0, ch: int = 0
) -> None:
    """Give the others each rank's first input chunk, in the output from `index_offset` on."""
    for position in range(gpus):
        owner, *others = _ring_from(position, gpus, gpu_offset)
        held = chunk(owner, Buffer.input, 0)
        for rank in others:
            held = held.copy(rank, Buffer.output, index_offset + position, ch=ch)


def allreduce_ring_inplace(
    gpus: int, gpu_offset: int = 0, index_offset: int = 0, ch: int = 0
) -> None:
    """Sum the `gpus` input chunks from `index_offset` on."""
    for position in range(gpus):
        ranks, index = _ring_from(position, gpus, gpu_offset), index_offset + position
        total = chunk(ranks[0], Buffer.input, index)
        for rank in ranks[1:]:
            total = chunk(rank, Buffer.input, index).reduce(total, ch=ch)
        for rank in ranks[:-1]:
            total = total.copy(rank, Buffer.input, index, ch=ch)
