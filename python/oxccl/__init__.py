"""oxccl from Python. `oxccl.lang` writes plans."""

from oxccl._native import VERSION as __version__

__all__ = ["__version__"]
