"""The torch.distributed backend "oxccl", for CPU tensors.

Where the package is installed, PyTorch finds the backend by itself. Elsewhere, import this module.
"""

from oxccl._torch_entry import register as _register

_register()
