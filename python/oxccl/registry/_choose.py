"""`init_plans`: picks the plans for a job, and hands those that are not built in to the library."""

import atexit
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from xml.etree import ElementTree

from oxccl._native import ranking, verified_collective
from oxccl.registry._entries import Collective, Entry, entries
from oxccl.registry._sizes import UNLIMITED, Size, SizeRange, format_sizes, parse_sizes


@dataclass(frozen=True)
class Choice:
    """The plan for some sizes. Where `plan` is None, the library picks a built-in algorithm."""

    machine_type: str
    collective: Collective
    sizes: range
    plan: str | None
    protocol: str | None

    def __str__(self) -> str:
        plan = f"{self.plan}, {self.protocol}" if self.plan else "the built-in algorithms"
        return f"on {self.machine_type}, {self.collective} {format_sizes(self.sizes)}: {plan}"


def init_plans(
    machine_type: str,
    num_machines: int,
    *collectives: tuple[Collective | str, Size | SizeRange],
) -> list[Choice]:
    """Choose plans for these collectives and sizes. Call it before creating communicators.

    With `"auto"`, plans are made ready for every machine type that has some, and the library uses
    those for the type that it detects. The choices are returned, and printed to standard error.
    """
    if not isinstance(num_machines, int) or not 0 < num_machines < 2**32:
        raise ValueError(f"num_machines is {num_machines!r}; expected a positive whole number")
    if not (stated := machine_type.strip().lower()):
        raise ValueError("machine_type is blank; expected a name such as 'ndv4', or 'auto'")
    for request in collectives:
        if not isinstance(request, tuple | list) or len(request) != 2:
            raise ValueError(f"{request!r} is not a pair of a collective and its sizes")
    requests = [(Collective(name), parse_sizes(sizes)) for name, sizes in collectives]
    offered = [entry for entry in entries() if entry.machines(num_machines)]
    known = os.environ.get("OXCCL_MACHINE", "").strip().lower() if stated == "auto" else stated

    choices, chosen = [], set()
    for collective, wanted in requests:
        candidates = [entry for entry in offered if entry.collective is collective]
        kinds = [known] if known else sorted({entry.machine_type for entry in candidates})
        for kind in kinds or ["any machine"]:
            rivals = [entry for entry in candidates if entry.machine_type == kind]
            for sizes, entry in _winners(rivals):
                if sizes.start < wanted.stop and wanted.start < sizes.stop:
                    plan = (entry.name, entry.protocol) if entry else (None, None)
                    choices.append(Choice(kind, collective, sizes, *plan))
                    chosen.add(entry)

    if added := [entry for entry in offered if entry in chosen and entry.provide]:
        tables = [os.environ.get("OXCCL_PLANS"), str(_write_table(added, num_machines))]
        os.environ["OXCCL_PLANS"] = ":".join(filter(None, tables))
    if any(chosen) and (algorithms := os.environ.get("NCCL_ALGO", "").strip()):
        os.environ["NCCL_ALGO"] = ";".join(map(_allowing_plans, algorithms.split(";")))
    if stated != "auto":
        os.environ["OXCCL_MACHINE"] = stated
    for choice in choices:
        print(f"oxccl: {choice}", file=sys.stderr)
    return choices


def _allowing_plans(algorithms: str) -> str:
    """One list of `NCCL_ALGO`. A list of what to leave out is the user's last word."""
    names = algorithms.rpartition(":")[2].replace(" ", "").upper()
    stands = not names or names.startswith("^") or "MSCCL" in names.split(",")
    return algorithms if stands else f"{algorithms},MSCCL"


def _winners(rivals: list[Entry]) -> Iterator[tuple[range, Entry | None]]:
    """Cuts all sizes into stretches that each have one winner, or none."""
    ends = {end for entry in rivals for end in (entry.sizes.start, entry.sizes.stop)}
    ranked = [rivals[place] for place in ranking([entry.priority for entry in rivals])]

    def winner(piece: tuple[int, int]) -> Entry | None:
        return next((entry for entry in ranked if piece[0] in entry.sizes), None)

    for entry, group in groupby(pairwise(sorted({0, UNLIMITED, *ends})), key=winner):
        pieces = list(group)
        yield range(pieces[0][0], pieces[-1][1]), entry


def _write_table(added: list[Entry], machines: int) -> Path:
    folder = _temporary_folder()
    table = ElementTree.Element("oxccl_plans", version="1")
    for number, entry in enumerate(added):
        row = {
            "path": _plan_file(entry, machines, folder / str(number)),
            "machine": entry.machine_type,
            "hosts": machines,
            "proto": entry.protocol,
            "priority": entry.priority,
            "minBytes": entry.sizes.start,
            "maxBytes": entry.sizes.stop if entry.sizes.stop < UNLIMITED else 0,
        }
        ElementTree.SubElement(table, "plan", {name: str(value) for name, value in row.items()})
    ElementTree.ElementTree(table).write(folder / "table.xml", encoding="utf-8")
    return folder / "table.xml"


def _plan_file(entry: Entry, machines: int, folder: Path) -> Path:
    """Verifies the plan now, since the library would only warn of a bad plan and pass over it."""
    assert entry.provide
    file = entry.provide(machines)
    if isinstance(file, str):
        text, file = file, folder / (re.sub(r"\W", "_", entry.name) + ".xml")
        folder.mkdir()
        file.write_text(text, encoding="utf-8")
    elif not isinstance(file, Path):
        raise TypeError(f"the plan {entry.name} gives {type(file).__name__}, not the text of XML")
    try:
        collective = Collective(verified_collective(file.read_bytes()))
    except ValueError as fault:
        raise ValueError(f"the plan {entry.name} is refused: {fault}") from None
    if collective is not entry.collective:
        raise ValueError(f"the plan {entry.name} is for {collective}, not {entry.collective}")
    return file


def _temporary_folder() -> Path:
    """The folder lasts until this process ends, whatever its forks do."""
    folder, owner = tempfile.mkdtemp(prefix="oxccl-plans-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
