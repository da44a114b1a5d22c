"""The values with which a collective describes its buffers."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum


class Buffer(Enum):
    """The caller's buffers. Any other hashable value, such as a string, names a scratch area."""

    input = "i"
    output = "o"
    scratch = "s"


class Chunk:
    """An input chunk. Its destination is only advice to the program; -1 stands for many."""

    def __init__(
        self, origin_rank: int, origin_index: int, dst_rank: int = -1, dst_index: int = -1
    ) -> None:
        self.origin_rank = origin_rank
        self.origin_index = origin_index
        self.dst_rank = dst_rank
        self.dst_index = dst_index

    def reduce(self, dst: int | Value, chunk: Value | None = None) -> ReduceChunk:
        """The sum of this and the last argument. A rank before that is ignored."""
        return ReduceChunk([self]).reduce(dst, chunk)

    def __eq__(self, other: object) -> bool:
        return _terms(self) == _terms(other) if isinstance(other, Value) else NotImplemented

    def __lt__(self, other: Chunk) -> bool:
        return _terms(self) < _terms(other)

    def __hash__(self) -> int:
        return hash(_terms(self))

    def __repr__(self) -> str:
        return f"Chunk({self.origin_rank}, {self.origin_index})"


class ReduceChunk:
    """A sum of chunks, in any order: `ReduceChunk(chunks)` or `ReduceChunk(rank, chunks)`."""

    def __init__(
        self, creation_rank: int | Iterable[Chunk] = -1, chunks: Iterable[Chunk] = ()
    ) -> None:
        if isinstance(creation_rank, Iterable):
            self.creation_rank, self.chunks = -1, list(creation_rank)
        else:
            self.creation_rank, self.chunks = creation_rank, list(chunks)

    def reduce(self, dst: int | Value, chunk: Value | None = None) -> ReduceChunk:
        """The sum of this and the last argument. A rank before that is ignored."""
        other = dst if chunk is None else chunk
        if not isinstance(other, Value):
            raise TypeError(f"cannot reduce {self!r} with {chunk!r}")
        added = other.chunks if isinstance(other, ReduceChunk) else [other]
        return ReduceChunk(self.creation_rank, self.chunks + added)

    def sort(self) -> None:
        self.chunks.sort()

    def __eq__(self, other: object) -> bool:
        return _terms(self) == _terms(other) if isinstance(other, Value) else NotImplemented

    def __hash__(self) -> int:
        return hash(_terms(self))

    def __repr__(self) -> str:
        return " + ".join(map(repr, sorted(self.chunks))) or "ReduceChunk([])"


Value = Chunk | ReduceChunk


def _terms(value: Value) -> tuple[tuple[int, int], ...]:
    chunks = value.chunks if isinstance(value, ReduceChunk) else [value]
    return tuple(sorted((chunk.origin_rank, chunk.origin_index) for chunk in chunks))
