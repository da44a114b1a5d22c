"""Finds, loads and calls the shared library."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from oxccl._errors import INVALID_ARGUMENT, ArgumentError, Error
from oxccl._native import Library

PREFIX = Path(__file__).parent
"""The folder with `bin`, `include` and `lib`, laid out as `make install` does it."""

SONAME = "libnccl.so.2"
FILE = PREFIX / "lib" / SONAME
IN_PROGRESS = 7


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the library on first use, since it takes NCCL's name and `import oxccl` must not."""
    loaded = ctypes.CDLL(str(FILE))
    for function in (loaded.ncclGetLastError, loaded.oxcclLastAlgorithm):
        function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_char_p
    return loaded


@functools.cache
def _functions() -> Library:
    return Library(lambda name: ctypes.cast(library()[name], ctypes.c_void_p).value or 0)


@functools.cache
def export(name: str) -> Callable[..., int]:
    """The C function, which checks its arguments against its declaration and gives its code."""
    function: Callable[..., int] = getattr(_functions(), name)
    return function


def call(name: str, *arguments: Any) -> None:
    """A pointer is an address, or a ctypes object, which is passed by reference."""
    check(export(name)(*arguments))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes a group of the calls within."""
    call("ncclGroupStart")
    try:
        yield
    finally:
        call("ncclGroupEnd")


def check(code: int, communicator: int = 0) -> None:
    """Raises the communicator's failure or this thread's last, unless the code is a good one."""
    if code not in (0, IN_PROGRESS):
        message = library().ncclGetLastError(communicator).decode(errors="replace")
        error = (ArgumentError if code == INVALID_ARGUMENT else Error)(message, code)
        # The library has told the other ranks what they need to know.
        vars(error)["is_reported"] = True
        raise error
