"""Runs a group's collectives in the order of their calls."""

import collections
import queue
import threading
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from oxccl._errors import Error
from oxccl._handle import Handle
from oxccl._refusals import Kind, report, take
from oxccl.torch._work import Finished, QueuedWork

Job = Callable[[], None]


class WorkQueue:
    """A host communicator, with a thread for asynchronous calls and one that enforces the timeout.

    A blocking call that has nothing ahead of it runs on the caller's thread.
    """

    def __init__(self, handle: Handle, timeout: float) -> None:
        self.handle, self.timeout = handle, timeout
        # There is an entry for each job that is queued, is running, or whose callbacks are.
        self.backlog: collections.deque[None] = collections.deque()
        # The running job began at this time.
        self.since: float | None = None
        # The running job has this timeout of its own, in place of the group's.
        self._own_timeout: float | None = None
        self._timeout_message: str | None = None
        self._wake_watcher = threading.Event()
        self._jobs: queue.SimpleQueue[tuple[Job, QueuedWork] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._worker = threading.Thread(target=self._serve, name="oxccl_collectives", daemon=True)
        self._worker.start()
        threading.Thread(target=self._watch, name="oxccl-timeout", daemon=True).start()

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout
        self._wake_watcher.set()

    def with_timeout(self, job: Job, timeout: float) -> Job:
        def limited() -> None:
            self._own_timeout = timeout
            self._wake_watcher.set()
            job()

        return limited

    def submit(self, job: Job, results: Sequence[torch.Tensor], is_async: bool) -> dist.Work:
        # A future's callback that starts a collective and waits for it, as PowerSGD's does, runs on
        # the worker, and would wait for itself.
        on_worker = threading.current_thread() is self._worker
        if not is_async and (on_worker or not self.backlog):
            self._run(job)
            return Finished(results)
        work = QueuedWork(results)
        if on_worker or self._closed.is_set():
            work.follow(lambda: self._run(job))
            return work
        self.backlog.append(None)
        self._jobs.put((job, work))
        if not is_async:
            work.wait()
        return work

    def explain(self, error: Error) -> Exception:
        """The library's failure as PyTorch's users expect it."""
        if self._timeout_message:
            return dist.DistBackendError(f"oxccl: {self._timeout_message}")
        return error if isinstance(error, ValueError) else dist.DistBackendError(f"oxccl: {error}")

    def close(self, *, abort: bool) -> None:
        if abort:
            self.handle.abort()
        self._jobs.put(None)
        if threading.current_thread() is not self._worker:
            self._worker.join()
        self._closed.set()
        self._wake_watcher.set()
        if not abort:
            self.handle.finalize()

    def _run(self, job: Job) -> None:
        self.since = time.monotonic()
        try:
            job()
        except Exception as error:
            if take(error):
                report(self.handle.address, error, Kind.ANY)
            if not isinstance(error, Error):
                raise
            explained = self.explain(error)
            take(explained)
            raise explained from None
        finally:
            self.since = self._own_timeout = None

    def _serve(self) -> None:
        while self._serve_one():
            self.backlog.pop()

    def _serve_one(self) -> bool:
        """This is a function of its own, so that a finished job's tensors are not kept."""
        entry = self._jobs.get()
        if entry is not None:
            job, work = entry
            work.follow(lambda: self._run(job))
        return entry is not None

    def _watch(self) -> None:
        while not self._closed.is_set():
            since, own = self.since, self._own_timeout
            timeout = own or self.timeout
            left = timeout if since is None else since + timeout - time.monotonic()
            # The timeout may be that of the next job, unless this one is still running.
            if left < 0 and since == self.since:
                limit = f"the timeout of {'the call' if own else 'its group'}"
                self._timeout_message = f"a collective timed out after {timeout:g} s, {limit}"
                self.handle.abort()
                return
            # A job that begins meanwhile has the group's timeout, or wakes this thread.
            self._wake_watcher.wait(min(max(min(left, self.timeout), 0.01), threading.TIMEOUT_MAX))
            self._wake_watcher.clear()
