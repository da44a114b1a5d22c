"""Hides the backend from `torch.compile`, which would trace any Python that a compiled call runs."""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)

_SKIP = eval_frame._FrameAction.SKIP


def untraced(cls: Class) -> Class:
    """Does for each method what `torch.compiler.disable` does.

    That would import the compiler, which takes seconds, and add a wrapper to every call.
    """
    for method in filter(inspect.isfunction, vars(cls).values()):
        # The mark keeps it out of its caller's graph. The strategy covers it and all that it calls.
        vars(method)["_torchdynamo_disable"] = True
        strategy = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
        eval_frame.set_code_exec_strategy(method.__code__, strategy)
    return cls
