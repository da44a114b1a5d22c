"""A tensor's send or receive in the library. A tensor that is not plain goes through a copy."""

import abc
import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from oxccl._elements import label_of
from oxccl._errors import TIMEOUT, ArgumentError, Error
from oxccl._handle import Handle
from oxccl._library import IN_PROGRESS, call, check, export
from oxccl.torch._overlaps import share_memory, span
from oxccl.torch._tensors import dense, is_plain, written

_ANY_RANK = -1
# The library runs signal handlers only in longer waits, and there they could not use the group.
_LONGEST_WAIT = 0.04


class Request(abc.ABC):
    """It is over once some thread has waited for it, or has tested it, after the library is done."""

    def __init__(self, handle: Handle, tensor: Tensor, peer: int | None, tag: int) -> None:
        self._handle, self._tensor, self._peer, self._tag = handle, tensor, peer, tag
        self._span = span(tensor)
        self._id, self._other_rank = ctypes.c_ulonglong(), ctypes.c_int(_ANY_RANK)
        self._length = ctypes.c_size_t()
        # The library has this memory until the request is over.
        self._buffer: Tensor | None = None
        # These use the same memory, and have to end first.
        self.earlier: Sequence[Request] = ()
        self._last_actions: list[Callable[[], None]] = []
        self._watchers: list[threading.Thread] = []
        self._lock = threading.RLock()
        self.is_over = False
        self.error: Exception | None = None

    @property
    def other_rank(self) -> int:
        return self._other_rank.value

    @abc.abstractmethod
    def post(self) -> None: ...

    def conflicts_with(self, other: "Request") -> bool:
        writes = isinstance(self, Receive) or isinstance(other, Receive)
        may_conflict = writes and self._span.overlaps(other._span)
        return may_conflict and share_memory(self._tensor, other._tensor)

    def wait(self, seconds: float) -> bool:
        """Says whether it is over. Several threads may wait at once."""
        deadline = time.monotonic() + seconds
        while not self.is_over:
            turn = min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT)
            if self._lock.acquire(timeout=turn):
                try:
                    self._collect(turn)
                finally:
                    self._lock.release()
            if not turn:
                break
        return self.is_over

    def just_before_over(self, action: Callable[[], None]) -> None:
        with self._lock:
            if self.is_over:
                action()
            else:
                self._last_actions.append(action)

    def when_over(self, action: Callable[[], None]) -> None:
        """Has a thread wait for it, unless it is over."""

        def watch() -> None:
            self.wait(math.inf)
            action()

        if self.wait(0):
            action()
        else:
            watcher = threading.Thread(target=watch, name="oxccl_future", daemon=True)
            watcher.start()
            self._watchers.append(watcher)

    def is_watched(self) -> bool:
        return any(watcher.is_alive() for watcher in self._watchers)

    def join(self) -> None:
        """Waits for it and its threads, which must not be inside PyTorch when Python ends."""
        self.wait(math.inf)
        for watcher in self._watchers:
            if watcher is not threading.current_thread():
                watcher.join()

    def _post(self, name: str, buffer: Tensor) -> None:
        self._buffer = buffer
        data = buffer.data_ptr(), buffer.nbytes, label_of(str(buffer.dtype))
        peer = _ANY_RANK if self._peer is None else self._peer
        try:
            call(name, *data, peer, self._tag, self._handle.address, self._id)
        except Exception as error:
            # A signal handler may have raised it after the library has taken the buffer.
            self.is_over = not self._id.value
            if isinstance(error, Error):
                raise self._failure(error) from None
            raise

    def _collect(self, seconds: float) -> None:
        if self.is_over or not all(earlier.wait(seconds) for earlier in self.earlier):
            return
        code = 0
        # The library reports success once, and Ctrl-C may have ended the wait that it told.
        if self.other_rank == _ANY_RANK:
            results = self._other_rank, self._length
            code = export("oxcclRequestWait")(self._handle.address, self._id, seconds, *results)
        if code in (IN_PROGRESS, TIMEOUT) and self._id.value:
            return
        try:
            check(code)
            if isinstance(self, Receive):
                self._copy_back()
        except Error as error:
            # Otherwise it is the communicator that is refused.
            is_mismatch = isinstance(error, ArgumentError) and not self._id.value
            self.error = error if is_mismatch else self._failure(error)
        except RuntimeError as error:
            self.error = error
        self._buffer, self.earlier = None, ()
        while self._last_actions:
            self._last_actions.pop(0)()
        self.is_over = True

    def _failure(self, cause: Error) -> Exception:
        activity = "receiving from" if isinstance(self, Receive) else "sending to"
        peer = "any rank" if self._peer is None else f"rank {self._peer}"
        return dist.DistBackendError(f"oxccl: {activity} {peer} failed: {cause}")


class Send(Request):
    def post(self) -> None:
        self._post("oxcclPostSend", dense(self._tensor))


class Receive(Request):
    def post(self) -> None:
        tensor = self._tensor
        if self.earlier or not is_plain(tensor):
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._post("oxcclPostRecv", tensor)

    def _copy_back(self) -> None:
        if self._buffer is not None and self._buffer is not self._tensor:
            with written([self._tensor]) as (data,):
                ctypes.memmove(data.data_ptr(), self._buffer.data_ptr(), self._length.value)
