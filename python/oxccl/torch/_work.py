"""What a call returns."""

import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from oxccl._handle import Unique
from oxccl.torch._dynamo import untraced

# These are values of `c10d::WorkResult`.
_SUCCESS, _ERROR = 0, 2
_SUCCEEDED: "torch.futures.Future[int]" = torch.futures.Future()
_SUCCEEDED.set_result(_SUCCESS)

started: contextvars.ContextVar["list[Work] | None"] = contextvars.ContextVar("works", default=None)
"""Each new work joins this list, since PyTorch's methods return a wrapper with fewer abilities."""


@untraced
class Work(Unique, dist.Work):
    """A call that fills `tensors`. A subclass says when it is over."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self._tensors = list(tensors)
        if (works := started.get()) is not None:
            works.append(self)

    def when_over(self, action: Callable[[], None]) -> None:
        raise NotImplementedError

    def just_before_over(self, action: Callable[[], None]) -> None:
        """Unlike `when_over`, this runs the action before `wait` returns."""
        raise NotImplementedError

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        # C++ would take an exception that is set on a future for its value; one from `then` it raises.
        ended: torch.futures.Future[None] = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self.when_over(lambda: ended.set_result(None))
        return future

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        raise RuntimeError("only a receive has a source rank")

    def _source_rank(self) -> int:
        return self.source_rank()


def timed_out(seconds: float) -> Exception:
    return dist.DistBackendError(f"oxccl: timed out after {seconds:g} s")


@untraced
class Finished(Work):
    """What a blocking call returns. Given no work, PyTorch's flight recorder shows a hang."""

    def when_over(self, action: Callable[[], None]) -> None:
        action()

    just_before_over = when_over

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def get_future_result(self) -> "torch.futures.Future[int]":
        return _SUCCEEDED

    def is_completed(self) -> bool:
        return True

    def exception(self) -> None:
        return None


@untraced
class QueuedWork(Work):
    """Another thread runs the call."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(tensors)
        self._outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._last_actions: list[Callable[[], None]] = []

    def finish(self) -> None:
        self._run_last_actions()
        self._outcome.set_result(None)

    def fail(self, error: BaseException) -> None:
        self._run_last_actions()
        self._outcome.set_exception(error)

    def when_over(self, action: Callable[[], None]) -> None:
        # The outcome keeps its callbacks, and one that kept this work would keep its tensors too.
        pending = [action]
        self._outcome.add_done_callback(lambda _: pending.pop()())

    def just_before_over(self, action: Callable[[], None]) -> None:
        self._last_actions.append(action)
        # The work may be ending already.
        self.when_over(self._run_last_actions)

    def _run_last_actions(self) -> None:
        while self._last_actions:
            with contextlib.suppress(IndexError):
                self._last_actions.pop()()

    def follow(self, job: Callable[[], None]) -> None:
        """Runs the job, and ends as it does."""
        try:
            job()
        except Exception as error:  # noqa: BLE001 (`wait` raises it)
            self.fail(error)
        else:
            self.finish()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To PyTorch, zero means that the caller has set no limit.
        seconds = timeout.total_seconds() if timeout else None
        try:
            self._outcome.result(seconds)
        except concurrent.futures.TimeoutError:
            raise timed_out(seconds or 0) from None
        return True

    def get_future_result(self) -> "torch.futures.Future[int]":
        """PyTorch's flight recorder learns from this how the work ended."""
        future: torch.futures.Future[int] = torch.futures.Future()
        self.when_over(lambda: future.set_result(_ERROR if self.exception() else _SUCCESS))
        return future

    def is_completed(self) -> bool:
        return self._outcome.done()

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self.is_completed() else None
