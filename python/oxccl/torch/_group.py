"""A process group's ranks: joining them, and leaving."""

import atexit
import os
import time

import torch.distributed as dist

from oxccl._handle import HOST, Handle, is_exiting_on_error, unique_id
from oxccl.torch._messages import Messages
from oxccl.torch._monitored_barrier import MonitoredBarrier
from oxccl.torch._work_queue import WorkQueue

# Ranks that have all come in time get so many more seconds to connect, however short the timeout.
_CONNECTING = 30.0
_open: list["Group"] = []
# A forked child has no groups to close, and would wait for locks that its parent's threads held.
os.register_at_fork(after_in_child=_open.clear)


class Group:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        deadline = time.monotonic() + timeout

        def watch() -> None:
            late = time.monotonic() - deadline
            if late > _CONNECTING or (late > 0 and store.add("arrived", 0) < size):
                raise dist.DistBackendError(f"oxccl: not all ranks joined within {timeout:g} s")

        # The store may outlive a group, and PyTorch then gives the next one the same prefix.
        store = dist.PrefixStore(f"oxccl/{store.add(f'oxccl/groups/{rank}', 1)}", store)
        store.add("arrived", 1)
        if rank == 0:
            store.set("id", unique_id())
        handle = Handle.join(store.get("id"), rank, size, HOST).wait(watch)
        self.work_queue = WorkQueue(handle, timeout)
        self.messages = Messages(handle, size, timeout)
        self.monitored_barrier = MonitoredBarrier(self.messages, rank, size)
        _open.append(self)

    def set_timeout(self, timeout: float) -> None:
        self.work_queue.set_timeout(timeout)
        self.messages.timeout = timeout

    def close(self, *, abort: bool) -> None:
        if self in _open:
            _open.remove(self)
            self.messages.close(abort=abort)
            self.work_queue.close(abort=abort)
            self.work_queue.handle.destroy()
            self.messages.join()


@atexit.register
def _close_all() -> None:
    """A thread that is inside PyTorch when the interpreter ends would crash the process."""
    for group in _open[::-1]:
        group.close(abort=is_exiting_on_error())
