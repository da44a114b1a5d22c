"""What an asynchronous call returns."""

import concurrent.futures
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist


class Work(dist.Work):
    """Another thread fills `tensors`, and then finishes or fails this."""

    def __init__(self, tensors: Sequence[torch.Tensor], timeout: float | None = None) -> None:
        super().__init__()
        self._tensors, self._timeout = list(tensors), timeout
        # The sender of what a receive has got.
        self._outcome: concurrent.futures.Future[int | None] = concurrent.futures.Future()

    def finish(self, sender: int | None = None) -> None:
        self._outcome.set_result(sender)

    def fail(self, error: BaseException) -> None:
        self._outcome.set_exception(error)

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
        seconds = timeout.total_seconds() if timeout else self._timeout
        try:
            self._outcome.result(seconds)
        except concurrent.futures.TimeoutError:
            raise dist.DistBackendError(f"oxccl: timed out after {seconds:g} s") from None
        return True

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        # C++ would take an exception that is set on a future for its value; one from `then` it raises.
        ended: torch.futures.Future[None] = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return future

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self._outcome.done() and self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        self.wait()
        sender = self._outcome.result()
        if sender is None:
            raise RuntimeError("only a receive has a source rank")
        return sender

    _source_rank = source_rank
