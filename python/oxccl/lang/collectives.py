"""The standard collectives, and the base class for those of your own."""

from __future__ import annotations

from collections.abc import Hashable

from oxccl.lang._chunks import Buffer, Chunk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from oxccl.lang._program import MSCCLProgram

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Broadcast",
    "Collective",
    "Gather",
    "Reduce",
    "ReduceScatter",
    "Scatter",
]

RankBuffers = dict[Buffer, list[Chunk | None]]


class Collective:
    """What a program starts with and must end with. Subclass it for a custom collective."""

    name = "custom"

    def __init__(self, num_ranks: int, chunk_factor: int, inplace: bool) -> None:
        self.num_ranks = num_ranks
        self.chunk_factor = chunk_factor
        self.inplace = inplace

    def init_buffers(self) -> list[RankBuffers]:
        """For each rank, its input and its output: a `Chunk` or `None` in each slot."""
        raise NotImplementedError("a custom collective must define it")

    def check(self, prog: MSCCLProgram) -> bool:
        """Whether `prog.buffers` hold the right result. It may print what is wrong."""
        return prog._is_as_promised()

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        """The one name for a slot that, in place, has two."""
        return buffer, index


class _Standard(Collective):
    """`chunk_factor` counts the chunks of a call's `count` elements."""

    root = 0
    # Whether the buffer holds `count` elements for every rank.
    _wide_input = False
    _wide_output = False

    def init_buffers(self) -> list[RankBuffers]:
        return [self._buffers(rank) for rank in range(self.num_ranks)]

    def _buffers(self, rank: int) -> RankBuffers:
        narrow, wide = self.chunk_factor, self.chunk_factor * self.num_ranks
        inputs: list[Chunk | None] = [
            self._initial(rank, index) if self._has_input(rank) else None
            for index in range(wide if self._wide_input else narrow)
        ]
        outputs: list[Chunk | None] = [None] * (wide if self._wide_output else narrow)
        own = slice(rank * narrow, (rank + 1) * narrow)
        if self.inplace and self._wide_input == self._wide_output:
            outputs = inputs
        elif self.inplace and self._wide_input:
            outputs = inputs[own]
        elif self.inplace:
            outputs[own] = inputs
        return {Buffer.input: inputs, Buffer.output: outputs}

    def _has_input(self, rank: int) -> bool:
        return True

    def _initial(self, rank: int, index: int) -> Chunk:
        dst_rank, within = divmod(index, self.chunk_factor)
        dst_index = rank * self.chunk_factor + within if self._wide_output else within
        return Chunk(rank, index, dst_rank if self._wide_input else self._receiver(), dst_index)

    def _receiver(self) -> int:
        return -1

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        match self.inplace and self.name, buffer:
            case "allreduce", Buffer.output:
                return Buffer.input, index
            case "reduce_scatter", Buffer.output:
                return Buffer.input, rank * self.chunk_factor + index
            case "allgather", Buffer.input:
                return Buffer.output, rank * self.chunk_factor + index
        return buffer, index


class AllReduce(_Standard):
    name = "allreduce"


class AllGather(_Standard):
    name = "allgather"
    _wide_output = True


class ReduceScatter(_Standard):
    name = "reduce_scatter"
    _wide_input = True


class AllToAll(_Standard):
    name = "alltoall"
    _wide_input = _wide_output = True


class _Rooted(_Standard):
    def __init__(self, num_ranks: int, chunk_factor: int, inplace: bool, root: int = 0) -> None:
        super().__init__(num_ranks, chunk_factor, inplace)
        self.root = root


class _FromRoot(_Rooted):
    def _has_input(self, rank: int) -> bool:
        return rank == self.root


class _ToRoot(_Rooted):
    def _receiver(self) -> int:
        return self.root


class Broadcast(_FromRoot):
    name = "broadcast"


class Scatter(_FromRoot):
    name = "scatter"
    _wide_input = True


class Reduce(_ToRoot):
    name = "reduce"


class Gather(_ToRoot):
    name = "gather"
    _wide_output = True
