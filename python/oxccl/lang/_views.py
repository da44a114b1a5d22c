"""What a program's buffers hold, for a collective's `check` to read."""

from __future__ import annotations

import io
from collections.abc import Hashable, Iterator
from contextlib import redirect_stdout

from oxccl.lang._chunks import Buffer, ReduceChunk, Value
from oxccl.lang._errors import ProgramError
from oxccl.lang._start import Start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import overload

Slot = tuple[int, Hashable, int]


class Views:
    """The buffers of all ranks. They note which slot is read, so that a complaint has a place."""

    def __init__(self, start: Start, ranks: int) -> None:
        self.start = start
        self.last_read: Slot | None = None
        # The slots of inputs that have been read, and no longer hold what they were given.
        self.changed_inputs: set[tuple[int, int]] = set()
        self._ranks: list[dict[Hashable, View]] = [{} for _ in range(ranks)]

    @property
    def ranks(self) -> list[dict[Hashable, View]]:
        keys = [Buffer.input, Buffer.output, *self.start.trace.scratch]
        for key in keys[len(self._ranks[0]) :]:
            for rank, buffers in enumerate(self._ranks):
                buffers[key] = View(self, rank, key)
        return self._ranks

    def read(self, slot: Slot) -> Value | None:
        self.last_read = slot
        terms = self.start.trace.terms(*slot)
        if slot[1] is Buffer.input and terms not in ([], [(slot[0], slot[2])]):
            self.changed_inputs.add((slot[0], slot[2]))
        chunks = [self.start.initial(*term) for term in terms]
        return ReduceChunk(slot[0], chunks) if len(chunks) > 1 else next(iter(chunks), None)

    def complaints(self, check: Callable[[], bool | None], limit: int) -> list[ProgramError]:
        """Run a check, and blame each line that it prints on the slot that it read last."""
        self.last_read, self.changed_inputs = None, set()
        transcript = _Transcript(self)
        with redirect_stdout(transcript):
            verdict = check()
        # A check that returns nothing has used `assert`.
        if verdict or verdict is None:
            return []
        remarks = transcript.remarks or [(None, "")]
        return [self._blame(slot, text.strip()) for slot, text in remarks[:limit]]

    def _blame(self, slot: Slot | None, text: str) -> ProgramError:
        message = "the collective's check fails" + (f": {text}" if text else "")
        if slot is None:
            return ProgramError(message)
        trace = self.start.trace
        held = self.read(slot) or "nothing"
        return ProgramError(
            f"{message} ({trace.name(*slot)} holds {held})", trace.last_write(*slot)
        )


class View:
    """One buffer of one rank: like a list that follows the program."""

    def __init__(self, views: Views, rank: int, buffer: Hashable) -> None:
        self._views, self._rank, self._buffer = views, rank, buffer

    def __len__(self) -> int:
        start = self._views.start
        size = start.trace.size(self._rank, self._buffer)
        if start.declared and isinstance(self._buffer, Buffer):
            return min(size, len(start.declared[self._rank].get(self._buffer, range(size))))
        return size

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, index: int) -> Value | None: ...
        @overload
        def __getitem__(self, index: slice) -> list[Value | None]: ...

    def __getitem__(self, index: int | slice) -> Value | None | list[Value | None]:
        indices = range(len(self))[index]
        if isinstance(indices, range):
            return [self[at] for at in indices]
        return self._views.read((self._rank, self._buffer, indices))

    def __iter__(self) -> Iterator[Value | None]:
        return (self[at] for at in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | View) else NotImplemented

    def __repr__(self) -> str:
        return repr(list(self))


class _Transcript(io.StringIO):
    """Printed lines, each with the slot that had been read last."""

    def __init__(self, views: Views) -> None:
        super().__init__()
        self._views = views
        self.remarks: list[tuple[Slot | None, str]] = []

    def write(self, text: str) -> int:
        if self.remarks and not self.remarks[-1][1].endswith("\n"):
            slot, begun = self.remarks.pop()
            self.remarks.append((slot, begun + text))
        else:
            self.remarks.append((self._views.last_read, text))
        return len(text)
