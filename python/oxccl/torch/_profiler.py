"""Shows calls in PyTorch's profiler, named as Gloo's are: `oxccl:all_reduce` and so on."""

import threading
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from oxccl._torch_entry import NAME

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def recorded(
    title: str, tensors: Sequence[torch.Tensor], start: Callable[[], dist.Work]
) -> dist.Work:
    """Starts the call. Its event lasts until its work is over."""
    if not is_profiling():
        return start()
    record = torch.autograd._record_function_with_args_enter(f"{NAME}:{title}", *tensors)
    # The profiler belongs to this thread, and a future takes it to the one that ends the work.
    ended: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
    try:
        work = start()
    except BaseException:
        ended.set_result(None)
        raise
    work.just_before_over(lambda: _end_elsewhere(ended))
    return work


def _end_elsewhere(ended: "torch.futures.Future[None]") -> None:
    """The profiler takes an event for asynchronous, as Gloo's are, only if another thread ends it."""
    thread = threading.Thread(target=ended.set_result, args=(None,), name="oxccl_profiler")
    thread.start()
    thread.join()
