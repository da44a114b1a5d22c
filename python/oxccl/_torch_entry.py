"""Tells PyTorch of the backend. `import torch` runs this wherever oxccl is installed."""

from typing import Any

NAME = "oxccl"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _backend_options: Any) -> Any:
    from torch._C import _distributed_c10d as c10d

    arguments = options.store, options.group_rank, options.group_size, options.timeout
    # Python can subclass `Backend` in the releases that have this method.
    if hasattr(c10d.Backend, "all_gather_single"):
        from oxccl.torch import _backend

        backend, begun = _backend.Backend(*arguments), options.process_group
        # The group is named after the GPU's backend, if it is to have one too.
        return _backend.ProcessGroup(begun, backend) if begun.name() == "custom" else backend
    from oxccl.torch._process_group import ProcessGroup

    return ProcessGroup(*arguments)
