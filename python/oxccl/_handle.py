"""The life of an `ncclComm_t`."""

import ctypes
import operator
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from oxccl._errors import INVALID_ARGUMENT, ArgumentError
from oxccl._library import IN_PROGRESS, call, check, export, library
from oxccl._native import is_handling_signal

HOST = -1
DEFAULT_DEVICE = -2
ID_BYTES = 128


class _Config(ctypes.Structure):
    """`ncclConfig_t` as NCCL 2.14 had it, which is all that matters here."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
    )


# Init goes on in the background, so that Ctrl-C and deadlines can end the wait for it.
_NON_BLOCKING = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21400, 0)


def unique_id() -> bytes:
    """Names a new communicator. Pass it to every rank, and keep it from others.

    This process must live until the ranks have joined.
    """
    made = (ctypes.c_ubyte * ID_BYTES)()
    call("ncclGetUniqueId", made)
    return bytes(made)


def c_int(name: str, value: int) -> int:
    """Checks that the value fits, since C would truncate it silently."""
    value = operator.index(value)
    if not -(2**31) <= value < 2**31:
        raise ArgumentError(f"{name} is {value}, which is out of range")
    return value


def c_size(name: str, value: int) -> int:
    value = operator.index(value)
    if not 0 <= value < 2**63:
        raise ArgumentError(f"{name} is {value}, which is out of range")
    return value


def wait_until(is_ready: Callable[[], bool]) -> None:
    nap = 0.0002
    while not is_ready():
        time.sleep(nap)
        nap = min(nap * 1.3, 0.05)


def is_exiting_on_error() -> bool:
    """Tells an exit handler whether an uncaught exception ended the program."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


class Unique:
    """Stands for something that only this process has, and that a copy could outlive."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"cannot pickle or copy a {type(self).__name__}: it belongs to the process that made it"
        )


class Handle(Unique):
    """A communicator, which is ready once `wait` has returned."""

    def __init__(self, begin: Callable[[ctypes.c_void_p], Any]) -> None:
        made = ctypes.c_void_p()
        begin(made)
        self.address = made.value or 0

    @classmethod
    def join(cls, name: bytes, rank: int, size: int, device: int) -> "Handle":
        if len(name) != ID_BYTES:
            raise ArgumentError(f"a unique id has {ID_BYTES} bytes, not {len(name)}")
        place = c_int("size", size), bytes(name), c_int("rank", rank)
        return cls(lambda made: call("oxcclCommInitRank", made, *place, device, _NON_BLOCKING))

    @classmethod
    def from_env(cls, device: int) -> "Handle":
        return cls(lambda made: call("oxcclCommInitFromEnv", made, device, _NON_BLOCKING))

    def split(self, color: int, key: int) -> "Handle":
        return Handle(lambda made: call("ncclCommSplit", self.address, color, key, made, 0))

    def wait(self, watch: Callable[[], None] = lambda: None) -> "Handle":
        """Waits for init to end. An exception, also one from `watch`, aborts it."""

        def is_ready() -> bool:
            watch()
            state = self.query("ncclCommGetAsyncError")
            check(state, self.address)
            return state != IN_PROGRESS

        try:
            wait_until(is_ready)
        except BaseException:
            self.abort()
            raise
        return self

    def query(self, name: str) -> int:
        answer = ctypes.c_int()
        call(name, self.address, answer)
        return answer.value

    def set_label(self, label: int) -> None:
        """Later calls match only those of other ranks that have this label."""
        # It fails only for a communicator that has ended, which the next call reports.
        export("oxcclCommSetLabel")(self.address, label)

    def finalize(self) -> None:
        """Tells the other ranks that this one makes no more calls. `destroy` gives any failure."""
        library().ncclCommFinalize(ctypes.c_void_p(self.address))

    def destroy(self) -> int:
        """Waits for the calls made so far, and gives the code of a failure that no call has raised.

        Ending a communicator twice does nothing.
        """
        if is_handling_signal():
            self.abort()
            return 0
        code: int = library().ncclCommDestroy(ctypes.c_void_p(self.address))
        return 0 if code == INVALID_ARGUMENT else code

    def abort(self) -> None:
        """Ends any call that waits. Any thread may do this."""
        abort, address = library().ncclCommAbort, ctypes.c_void_p(self.address)
        if is_handling_signal():
            # Aborting waits for the call to end, and the handler runs inside that call.
            threading.Thread(target=abort, args=(address,), daemon=True).start()
        else:
            abort(address)
