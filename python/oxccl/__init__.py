"""oxccl from Python. `oxccl.lang` writes plans, and `oxccl.registry` offers them to the library."""

from oxccl._native import VERSION as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from oxccl.registry import Collective, init_plans

__all__ = ["Collective", "__version__", "init_plans"]


def __getattr__(name: str) -> object:
    """Imports on first use, so that `python -m oxccl.lang` starts quickly."""
    if name in ("Collective", "init_plans"):
        import oxccl.registry

        return getattr(oxccl.registry, name)
    raise AttributeError(f"module 'oxccl' has no attribute {name!r}")
