from collections.abc import Callable, Hashable
from typing import TypedDict, final, overload

from oxccl.lang import Buffer, Chunk, ProgramError

VERSION: str

class _Builtin(TypedDict):
    name: str
    machine: str
    collective: str
    hosts: Callable[[int], bool]
    first_size: int
    last_size: int
    protocol: str
    priority: int

def builtin_plans() -> list[_Builtin]: ...
def is_handling_signal() -> bool: ...
def named_links(name: str, ranks: int) -> list[list[int]]: ...
def ranking(priorities: list[int]) -> list[int]: ...
def verified_collective(file: bytes) -> str: ...

@final
class Library:
    """The C functions, typed by their headers. One runs with the GIL released; Ctrl-C ends it."""

    def __new__(cls, find: Callable[[str], int]) -> Library: ...
    def __getattr__(self, name: str) -> Callable[..., int]: ...

@final
class Ref:
    """Consecutive chunks of one rank, whatever they hold at the time."""

    @property
    def rank(self) -> int: ...
    @property
    def buffer(self) -> Hashable: ...
    @property
    def index(self) -> int: ...
    @property
    def size(self) -> int: ...
    def copy(
        self,
        dst: int,
        buffer: Hashable | None = None,
        index: int = -1,
        sendtb: int = -1,
        recvtb: int = -1,
        ch: int = -1,
    ) -> Ref:
        """Copy the chunks to rank `dst`, and return the copy."""
    send = copy
    @overload
    def reduce(self, other_chunkref: Ref, sendtb: int = -1, recvtb: int = -1, ch: int = -1) -> Ref:
        """Add the other chunks to these, and return these."""
    @overload
    def reduce(
        self,
        dst: int,
        buffer: Hashable | None = None,
        index: int = -1,
        sendtb: int = -1,
        recvtb: int = -1,
        ch: int = -1,
    ) -> Ref:
        """The older form: add these chunks to those on rank `dst`, and return those."""
    def split(self, num: int) -> list[Ref]: ...
    def group(self, other: Ref) -> Ref: ...
    def get_origin_rank(self, index: int = 0) -> int: ...
    def get_origin_index(self, index: int = 0) -> int: ...
    def get_dst_rank(self, index: int = 0) -> int: ...
    def get_dst_index(self, index: int = 0) -> int: ...
    def print_chunk_info(self, index: int = 0) -> None: ...

@final
class Trace:
    """`shape` is the collective, its ranks, its chunks in a segment, and its root."""

    def __new__(
        cls,
        shape: tuple[str, int, int, int],
        in_place: bool,
        links: bytes,
        buffers: tuple[Buffer, Buffer],
        resolver: Callable[[int, Hashable, int], tuple[Hashable, int]] | None,
        initial: Callable[[int, int], Chunk],
    ) -> Trace: ...
    @property
    def scratch(self) -> dict[Hashable, int]: ...
    def withhold(self, rank: int, index: int) -> None: ...
    def chunk(self, rank: int, buffer: Hashable, index: int, size: int) -> Ref | None: ...
    def size(self, rank: int, buffer: Hashable) -> int: ...
    def terms(self, rank: int, buffer: Hashable, index: int) -> list[tuple[int, int]]: ...
    def name(self, rank: int, buffer: Hashable, index: int) -> str: ...
    def last_write(self, rank: int, buffer: Hashable, index: int) -> tuple[str, int] | None: ...
    def mismatches(self, limit: int) -> list[ProgramError]: ...
    def works_in_place(self) -> bool: ...
    def xml(
        self,
        *,
        name: str,
        protocol: str,
        dialect: str,
        instances: int,
        in_place: bool,
        interleaved: bool,
        manual_blocks: bool,
        fuse: bool,
        hoist_waits: bool,
    ) -> str: ...
