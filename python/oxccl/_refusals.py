"""Tells the other ranks of a call that this package refused before it reached the library."""

import ctypes
import enum
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from oxccl._library import export

Method = TypeVar("Method", bound=Callable[..., Any])

_NO_PEER = -1


class Kind(enum.IntEnum):
    """`oxcclCallKind_t`."""

    COLLECTIVE = 0
    SEND = 1
    RECEIVE = 2
    EXCHANGE = 3
    ANY = 4
    CHILD = 5


def take(error: Exception) -> bool:
    """Whether the caller is the one to report it. The library reports its own errors."""
    is_first = not getattr(error, "is_reported", False)
    vars(error)["is_reported"] = True
    return is_first


def describe(error: Exception) -> "ctypes.Array[ctypes.c_char]":
    """The reason of a refusal, as the library takes it."""
    return ctypes.create_string_buffer(f"{type(error).__name__}: {error}".encode(errors="replace"))


def report(communicator: int, error: Exception, kind: Kind, peer: int = _NO_PEER) -> None:
    # It fails only for a communicator that has ended, which the other ranks know of.
    export("oxcclReportRefusal")(communicator, int(kind), peer, describe(error))


def refusable(kind: Kind) -> Callable[[Method], Method]:
    """Passes a method's exceptions to its object's `_report_refusal`.

    The peer of a send or a receive is its second argument, `rank`.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def reporting(self: Any, *arguments: Any, **keywords: Any) -> Any:
            try:
                return method(self, *arguments, **keywords)
            except Exception as error:
                if take(error):
                    peer = arguments[1] if len(arguments) > 1 else keywords.get("rank")
                    is_transfer = kind in (Kind.SEND, Kind.RECEIVE)
                    self._report_refusal(error, kind, _as_rank(peer) if is_transfer else _NO_PEER)
                raise

        return cast(Method, reporting)

    return decorate


def _as_rank(peer: Any) -> int:
    try:
        rank = operator.index(peer)
    except TypeError:
        return _NO_PEER
    return rank if 0 <= rank < 2**31 else _NO_PEER
