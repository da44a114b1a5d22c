"""A barrier that names the ranks which do not reach it. The group outlives its failure."""

import itertools
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from oxccl.torch._messages import Messages
from oxccl.torch._work import Work

_MONITOR = 0
# To PyTorch, a timeout of zero is none.
_SHORTEST_WAIT = 0.001


class MonitoredBarrier:
    """Each rank reports to rank 0, which answers all of them with the ranks that were absent."""

    def __init__(self, messages: Messages, rank: int, size: int) -> None:
        self._messages, self._rank, self._size = messages, rank, size
        # Programs use no negative tags, and a late report must not count for the next barrier.
        self._tags = itertools.count(-1, -1)

    def wait(self, timeout: float, *, names_all: bool) -> None:
        """As on Gloo, only rank 0 is held to this timeout, and the others to the group's."""
        tag = next(self._tags)
        is_absent = torch.zeros(self._size, dtype=torch.bool, device="cpu")
        if self._rank == _MONITOR:
            self._call_roll(is_absent, tag, timeout)
        else:
            report = self._messages.send(is_absent[:0], _MONITOR, tag)
            try:
                self._messages.receive(is_absent, _MONITOR, tag).wait()
                report.wait()
            except dist.DistBackendError as error:
                raise _failure([_MONITOR], timeout) from error
        if absent := is_absent.nonzero().flatten().tolist():
            raise _failure(absent if names_all else absent[:1], timeout)

    def _call_roll(self, is_absent: torch.Tensor, tag: int, timeout: float) -> None:
        deadline, peers = time.monotonic() + timeout, range(1, self._size)
        reports = [self._messages.receive(is_absent.new_empty(0), peer, tag) for peer in peers]
        present = [
            peer
            for peer, report in zip(peers, reports, strict=True)
            if _succeeds(report, deadline - time.monotonic())
        ]
        is_absent[1:] = True
        is_absent[present] = False
        answers = {peer: self._messages.send(is_absent, peer, tag) for peer in peers}
        # The program may end at once, and these ranks wait for their answer.
        for peer in present:
            _succeeds(answers[peer], self._messages.timeout)


def _succeeds(work: Work, seconds: float) -> bool:
    try:
        return work.wait(timedelta(seconds=max(seconds, _SHORTEST_WAIT)))
    except dist.DistBackendError:
        return False


def _failure(absent: list[int], timeout: float) -> Exception:
    ranks = f"{'Ranks' if len(absent) > 1 else 'Rank'} {', '.join(map(str, absent))}"
    return dist.DistBackendError(f"oxccl: {ranks} failed to pass monitoredBarrier in {timeout:g} s")
