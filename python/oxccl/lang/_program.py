"""`MSCCLProgram`, and the functions that act on the current one."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from contextvars import ContextVar
from enum import Enum
from types import TracebackType

from oxccl._native import Ref
from oxccl.lang._chunks import Buffer
from oxccl.lang._errors import Place, ProgramError, quote, running_line
from oxccl.lang._start import Start
from oxccl.lang.collectives import Collective
from oxccl.lang.topologies import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from oxccl.lang._views import View, Views

PROTOCOLS = ("Simple", "LL", "LL128")
_FAULTS_SHOWN = 5

_current: ContextVar[MSCCLProgram | None] = ContextVar("program", default=None)
# What `python -m oxccl.lang --dialect` has chosen.
default_dialect = "oxccl"


class ThreadblockPolicy(Enum):
    """Under `auto`, `sendtb` and `recvtb` are ignored."""

    auto = "auto"
    manual = "manual"

    def __str__(self) -> str:
        return self.value


class MSCCLProgram:
    """A program under construction. Inside its `with` block, `chunk` refers to it.

    `check_xml` is accepted and ignored: every plan is verified.
    """

    def __init__(
        self,
        name: str,
        topo: Topology,
        collective: Collective,
        instances: int,
        protocol: str = "Simple",
        threadblock_policy: ThreadblockPolicy = ThreadblockPolicy.auto,
        interleaved_replication: bool = True,
        instr_fusion: bool = True,
        check_xml: bool = True,
        dependence_nop: bool = False,
    ) -> None:
        if protocol not in PROTOCOLS:
            raise ProgramError(f"the protocol is {protocol!r}; expected Simple, LL or LL128")
        self.name = name
        self.topo = topo
        self.collective = collective
        self.num_ranks = topo.num_nodes()
        self.instances = instances
        self.protocol = protocol
        self.threadblock_policy = ThreadblockPolicy(threadblock_policy)
        self.interleaved_replication = interleaved_replication
        self.instr_fusion = instr_fusion
        self.dependence_nop = dependence_nop
        self._start = Start(collective, topo)
        self._trace = self._start.trace
        self._lazy_views: Views | None = None
        self._last_empty: tuple[Place | None, int, Hashable, int] | None = None

    def __enter__(self) -> MSCCLProgram:  # noqa: PYI034 (`Self` needs Python 3.11)
        if _current.get() is not None:
            raise ProgramError("another MSCCLProgram is still open")
        _current.set(self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _current.set(None)
        # The program has called a method on the `None` that `chunk` gave it.
        if (
            isinstance(error, AttributeError)
            and self._last_empty
            and error.obj is None
            and hasattr(Ref, error.name or "")
        ):
            place = self._last_empty[0]
            name = self._trace.name(*self._last_empty[1:])
            message = f"{name} holds nothing, but .{error.name} needs a chunk there"
            raise ProgramError(message, place) from error

    @property
    def buffers(self) -> list[dict[Hashable, View]]:
        """For each rank and buffer, what each slot holds: a `Chunk`, a `ReduceChunk` or `None`."""
        return self._views.ranks

    def check(self) -> bool:
        """Whether the result is right. What is wrong goes to standard error."""
        faults = self._faults()
        for fault in faults:
            print(fault, file=sys.stderr)
        return not faults

    def generate_xml(self, dialect: str | None = None) -> str:
        """The verified plan, for `"oxccl"`, `"msccl"` or `"rccl"`. A wrong program raises."""
        if self._has_own_check() and (faults := self._faults()):
            raise faults[0]
        in_place = self._is_in_place()
        if self.collective.inplace and not in_place:
            remark = (
                "warning: in place it would overwrite what it needs, so the plan is out of place"
            )
            print(quote(running_line(), remark), file=sys.stderr)
        return self._trace.xml(
            name=str(self.name),
            protocol=self.protocol,
            dialect=dialect or default_dialect,
            instances=self.instances,
            in_place=in_place,
            interleaved=bool(self.interleaved_replication),
            manual_blocks=self.threadblock_policy is ThreadblockPolicy.manual,
            fuse=bool(self.instr_fusion),
            hoist_waits=bool(self.dependence_nop),
        )

    @property
    def _views(self) -> Views:
        if self._lazy_views is None:
            from oxccl.lang._views import Views

            self._lazy_views = Views(self._start, self.num_ranks)
        return self._lazy_views

    def _has_own_check(self) -> bool:
        return type(self.collective).check is not Collective.check

    def _is_as_promised(self) -> bool:
        return not self._trace.mismatches(1)

    def _faults(self) -> list[ProgramError]:
        faults = self._trace.mismatches(_FAULTS_SHOWN)
        if faults or not self._has_own_check():
            return faults
        faults = self._views.complaints(lambda: self.collective.check(self), _FAULTS_SHOWN)
        return faults or self._lost_results()

    def _is_in_place(self) -> bool:
        if not self.collective.inplace:
            return False
        return self._start.shares_memory or self._trace.works_in_place()

    def _lost_results(self) -> list[ProgramError]:
        """A result that the check has found in an input, but that the plan would not deliver."""
        if self._start.shares_memory or not self._views.changed_inputs:
            return []
        trace, in_place = self._trace, self._is_in_place()
        for rank, index in sorted(self._views.changed_inputs):
            slot, twin = (rank, Buffer.input, index), (rank, Buffer.output, index)
            if not in_place:
                cause = "out of place only the output reaches the caller"
            elif sorted(trace.terms(*twin)) not in ([], sorted(trace.terms(*slot))):
                cause = f"in place that is {trace.name(*twin)}, which holds something else"
            else:
                continue
            message = (
                f"the collective's check looks for a result in {trace.name(*slot)}, but {cause}"
            )
            return [ProgramError(message, trace.last_write(*slot))]
        return []


def _open_program() -> MSCCLProgram:
    program = _current.get()
    if program is None:
        raise ProgramError("this must be inside `with MSCCLProgram(...):`")
    return program


def chunk(rank: int, buffer: Hashable, index: int, size: int = 1) -> Ref | Any:
    """A reference to `size` chunks, or `None` if the first of them is empty."""
    program = _current.get() or _open_program()
    found = program._trace.chunk(rank, buffer, index, size)
    if found is None:
        program._last_empty = running_line(), rank, buffer, index
    return found


def Check() -> bool:
    """Whether the current program's result is right. What is wrong goes to standard error."""
    return _open_program().check()


def XML(dialect: str | None = None) -> None:
    """Print the current program's verified plan."""
    sys.stdout.write(_open_program().generate_xml(dialect))
