"""Sends and receives, with tags and receives from any rank, on the library's requests."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
from torch import Tensor

from oxccl._errors import ArgumentError
from oxccl._handle import Handle
from oxccl._library import export
from oxccl._native import is_handling_signal
from oxccl._refusals import Kind, describe, take
from oxccl.torch._dynamo import untraced
from oxccl.torch._requests import Receive, Request, Send
from oxccl.torch._tensors import awaited, check_cpu
from oxccl.torch._work import Work, timed_out


def _outside_handler(action: Callable[[], None]) -> None:
    """A signal handler that runs inside a collective cannot call the library on its own thread."""
    if is_handling_signal():
        thread = threading.Thread(target=action, name="oxccl-closing")
        thread.start()
        thread.join()
    else:
        action()


@untraced
class MessageWork(Work):
    """What a send or a receive returns. The request goes on if the program drops this."""

    def __init__(self, request: Request, tensor: Tensor, timeout: float) -> None:
        super().__init__([tensor])
        self._request, self._timeout = request, timeout
        # Whether the program has learnt that the request is over, or has asked to be told.
        self.is_seen = False

    def just_before_over(self, action: Callable[[], None]) -> None:
        self._request.just_before_over(action)

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To PyTorch, zero means that the caller has set no limit.
        seconds = timeout.total_seconds() if timeout else self._timeout
        if not self._request.wait(seconds):
            raise timed_out(seconds)
        self.is_seen = True
        if self._request.error is not None:
            raise self._request.error
        return True

    def when_over(self, action: Callable[[], None]) -> None:
        self.is_seen = True
        self._request.when_over(action)

    def is_completed(self) -> bool:
        is_over = self._request.wait(0)
        self.is_seen |= is_over
        return is_over

    def exception(self) -> BaseException | None:
        return self._request.error if self.is_completed() else None

    def source_rank(self) -> int:
        if not isinstance(self._request, Receive):
            return super().source_rank()
        self.wait()
        return self._request.other_rank


class Messages:
    def __init__(self, handle: Handle, size: int, timeout: float) -> None:
        self._handle, self._size, self.timeout = handle, size, timeout
        self._lock = threading.RLock()
        # It keeps the memory of the sends until they end, and of the receives until the program knows.
        self._in_flight: dict[Request, weakref.ref[MessageWork]] = {}

    def send(self, tensor: Tensor, receiver: int, tag: int) -> MessageWork:
        with self._posting(Kind.SEND, tensor, receiver, tag):
            send = Send(self._handle, awaited(tensor), receiver, tag)
            # Such a receive may have written the tensor by now, or not.
            if self._conflicts(send):
                raise ArgumentError(
                    "the tensor overlaps that of an earlier receive; wait for that receive first, "
                    "or post the send before it"
                )
            return self._start(send, tensor)

    def receive(self, tensor: Tensor, sender: int | None, tag: int) -> MessageWork:
        """Receives from any rank if `sender` is `None`."""
        with self._posting(Kind.RECEIVE, tensor, sender, tag):
            receive = Receive(self._handle, awaited(tensor), sender, tag)
            receive.earlier = self._conflicts(receive)
            return self._start(receive, tensor)

    def close(self, *, abort: bool) -> None:
        """Unless it aborts, this lets the sends finish. It comes before the handle ends."""
        deadline = time.monotonic() + (0 if abort else self.timeout)
        requests = list(self._in_flight)
        sends = [request for request in requests if isinstance(request, Send)]

        def collect() -> None:
            for send in sends:
                send.wait(deadline - time.monotonic())
            for request in requests:
                request.wait(0)

        _outside_handler(collect)
        if abort or not all(send.is_over for send in sends):
            self._handle.abort()

    def join(self) -> None:
        """Comes once the handle is ending. Each request's memory is kept until that is over."""
        while self._in_flight:
            _outside_handler(self._in_flight.popitem()[0].join)

    @contextlib.contextmanager
    def _posting(self, kind: Kind, tensor: Tensor, peer: int | None, tag: int) -> Iterator[None]:
        """Checks the arguments, and tells the peer if the post is refused."""
        is_rank = peer is not None and 0 <= peer < self._size
        try:
            check_cpu([tensor])
            if tensor.layout is not torch.strided:
                raise ArgumentError("a sparse tensor cannot be sent or received")
            if peer is not None and not is_rank:
                raise ArgumentError(f"there is no rank {peer} in a group of {self._size}")
            with self._lock:
                yield
        except Exception as error:
            if take(error) and is_rank and -(2**63) <= tag < 2**63:
                report = export("oxcclReportRefusedPost")
                report(self._handle.address, int(kind), peer, tag, describe(error))
            raise

    def _start(self, request: Request, tensor: Tensor) -> MessageWork:
        work = MessageWork(request, tensor, self.timeout)
        self._in_flight[request] = weakref.ref(work)
        # It is kept first, so that not even Ctrl-C can free memory that the library has.
        request.post()
        return work

    def _conflicts(self, own: Request) -> list[Request]:
        """The earlier requests whose memory `own` cannot use yet. It forgets those that are done with."""
        found = []
        for request, reference in list(self._in_flight.items()):
            work = reference()
            is_over = request.wait(0) if work is None else request.is_over
            if is_over and (work is None or work.is_seen or isinstance(request, Send)):
                if not request.is_watched():
                    del self._in_flight[request]
            elif own.conflicts_with(request):
                found.append(request)
        return found
