"""Errors that point at a line of the user's program."""

from __future__ import annotations

import os
import sys
from types import FrameType

Place = tuple[str, int]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_ours(file: str) -> bool:
    return file.startswith((_PACKAGE, "<frozen "))


def running_line() -> Place | None:
    """The innermost line that is running outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def quote(place: Place | None, remark: str) -> str:
    """`FILE:LINE: REMARK`, and below it that line."""
    import linecache

    if place is None:
        return remark
    source = linecache.getline(*place).strip()
    return f"{place[0]}:{place[1]}: {remark}" + (f"\n    {source}" if source else "")


def failure_in(method: str, error: Exception) -> ProgramError:
    """An exception from a method of the user's, blamed on the last of their lines that it left."""
    import traceback

    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    place = next((place for place in reversed(lines) if not is_ours(place[0])), None)
    detail = traceback.format_exception_only(error)[-1].strip()
    return ProgramError(f"{method} fails with {detail}", place)


class ProgramError(Exception):
    """A program is refused.

    `place` is the file and line to blame, and `conflict` one that it cannot be reconciled with.
    """

    def __init__(
        self, message: str, place: Place | None = None, conflict: Place | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.place = place if place and not is_ours(place[0]) else running_line()
        self.conflict = conflict if conflict != self.place else None

    def __str__(self) -> str:
        text = quote(self.place, self.message)
        return (
            f"{text}\n{quote(self.conflict, 'it conflicts with this')}" if self.conflict else text
        )
