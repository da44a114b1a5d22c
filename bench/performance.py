#!/usr/bin/env python3
"""Measure the host executor, and rewrite the tables and the plot of its page in the manual.

Runs compare.py in each of four setups, and ratios.py, three times each, and takes medians. The
JSON of every run is kept. A later call repeats only the runs that are missing, were made with
another library, lack a cell, or shared the machine with other work.

A table goes between the lines `<!-- begin NAME -->` and `<!-- end NAME -->` of the page.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import plot
import ratios
from compare import OPS, SIZES, BenchError, format_size
from ratios import ROOT, Ratio

FORMAT_VERSION = 1
BUSY = 0.1
# Cores share a cache if a line goes there and back in less than this.
NEAR_NS = 200


@dataclass(frozen=True)
class Setup:
    title: str
    flags: tuple[str, ...]


SETUPS = {
    "heap": Setup("2 ranks, heap buffers", ()),
    "library-alloc": Setup("2 ranks, library's buffers", ("--library-alloc",)),
    "four-ranks": Setup("4 ranks", ("--ranks", "4")),
    "tcp": Setup("2 ranks, TCP", ("--tcp",)),
}
JOBS = (*SETUPS, "ratios")


@dataclass(frozen=True)
class Run:
    """What is kept of one run of either script."""

    version: int
    library_sha256: str
    hardware: str
    quick: bool
    report: dict[str, Any]

    def flaws(self) -> Iterator[str]:
        if self.quick:
            yield "it was a quick run"
        if self.report["other_load"] > BUSY:
            yield f"other work took {self.report['other_load']:.0%} of the machine"
        if gaps := sum(bool(row["missing"]) for row in self.report.get("rows", ())):
            yield f"{gaps} of its cells lack a contender"


# ---- Measuring ----


def hardware() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    flags = fields.get("flags", "").split()
    details = [f"{name} {fields[name]}" for name in ("cpu family", "model") if name in fields]
    details += ["AVX-512"] if "avx512f" in flags else ["AVX2"] if "avx2" in flags else []
    processor = fields.get("model name", platform.machine())
    processor += f" ({', '.join(details).removeprefix('cpu ')})" if details else ""
    kind = "a virtual machine" if "hypervisor" in flags else "a machine"
    system = f"Linux {platform.release().partition('-')[0]}"
    return f"{kind} with {len(os.sched_getaffinity(0))} cores of {processor}, {system}"


def load(path: Path) -> Run | None:
    if not path.exists():
        return None
    try:
        run = Run(**json.loads(path.read_text()))
    except (ValueError, TypeError) as error:
        raise BenchError(f"{path} is not a run of this script: {error}") from error
    return run if run.version == FORMAT_VERSION else None


def measure(job: str, path: Path, arguments: argparse.Namespace) -> None:
    digest, machine = hashlib.sha256(arguments.lib.read_bytes()).hexdigest(), hardware()
    kept = None if arguments.again else load(path)
    if kept and (kept.library_sha256, kept.hardware) == (digest, machine) and not any(kept.flaws()):
        return
    if job in SETUPS:
        script, flags = "compare.py", [*SETUPS[job].flags, *["--quick"] * arguments.quick]
    else:
        script, flags = "ratios.py", ["--cell-ms", "2"] * arguments.quick
    print(f"{path.stem}: {' '.join([script, *flags])}", flush=True)
    command = [sys.executable, f"{ROOT}/bench/{script}", f"--lib={arguments.lib}", "--json", *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        raise BenchError(f"{script} failed; the runs before it are kept")
    run = Run(FORMAT_VERSION, digest, machine, arguments.quick, json.loads(done.stdout))
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(run)))
    partial.replace(path)
    mean = [f"geometric mean {run.report['geometric_mean']:.2f}"] if job in SETUPS else []
    print(f"{path.stem}: {'; '.join([*mean, *run.flaws()]) or 'done'}", flush=True)


# ---- Tables ----


def markdown(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    heading, *body = (f"|{'|'.join(row)}|" for row in rows)
    rule = "|" + "---|" * text_columns + "--:|" * (len(rows[0]) - text_columns)
    return "\n".join([heading, rule, *body])


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def cell_medians(runs: Sequence[Run], near: bool | None = None) -> dict[str, list[float | None]]:
    def cell(op: str, size: int) -> float | None:
        rows = (row for run in runs for row in run.report["rows"] if row["ratio"])
        rows = (row for row in rows if near in (None, row["round_trip_ns"] < NEAR_NS))
        found = [row["ratio"] for row in rows if (row["op"], row["size"]) == (op, size)]
        return median(found) if found else None

    return {op: [cell(op, size) for size in SIZES] for op in OPS}


def by_size(runs: Sequence[Run]) -> list[float | None]:
    columns = (
        [r for r in column if r] for column in zip(*cell_medians(runs).values(), strict=True)
    )
    return [geometric_mean(column) if column else None for column in columns]


def overall(runs: Sequence[Run]) -> list[float]:
    return sorted(run.report["geometric_mean"] for run in runs)


def setup_table(runs: Sequence[Run]) -> str:
    lines = cell_medians(runs) | {"geometric mean": by_size(runs)}
    body = [[name, *map(number, values)] for name, values in lines.items()]
    return markdown([["Best peer's time ÷ ours", *map(format_size, SIZES)], *body], 1)


def placed(runs: Sequence[Run], near: bool) -> str:
    """The mean of the cells that were measured with the cores so placed, and their number."""
    cells = [r for line in cell_medians(runs, near).values() for r in line if r]
    return f"{geometric_mean(cells):.2f} in {len(cells)} cells" if cells else "-"


def summary(kept: dict[str, list[Run]]) -> str:
    rows = [["Setup", "Best peer's time ÷ ours", "Each run", "Near", "Distant", "Lowest cell"]]
    for name, setup in SETUPS.items():
        if runs := kept.get(name):
            means, lines = overall(runs), cell_medians(runs).items()
            lowest, op, size = min(
                (r, op, size) for op, line in lines for r, size in zip(line, SIZES, strict=True) if r
            )
            rows.append([setup.title, f"**{median(means):.2f}**", ", ".join(map(number, means))])
            rows[-1] += [placed(runs, near=True), placed(runs, near=False)]
            rows[-1] += [f"{lowest:.2f}, {op} of {format_size(size)}"]
    return markdown(rows, 1)


def conditions(kept: dict[str, list[Run]]) -> str:
    runs = [run for each in kept.values() for run in each]
    lines = [f"Measured on {' and on '.join(sorted({run.hardware for run in runs}))}."]
    if len({run.library_sha256 for run in runs}) > 1:
        lines.append("The runs are not all of the same build.")
    for job, each in kept.items():
        for index, run in enumerate(each, 1):
            if flaws := "; ".join(run.flaws()):
                lines.append(f"Run {index} of `{job}` is flawed: {flaws}.")
    return "\n".join(lines)


def ratio_medians(runs: Sequence[Run]) -> list[Ratio]:
    same: dict[tuple[object, ...], list[Ratio]] = {}
    for r in (Ratio(**row) for run in runs for row in run.report["ratios"]):
        same.setdefault((r.part, r.ranks, r.op, r.label, r.size), []).append(r)
    return [replace(each[0], ratio=median(r.ratio for r in each)) for each in same.values()]


def variant(ratio: Ratio) -> str:
    names = {
        "ranks": f"{ratio.ranks} ranks over 4",
        "plans": "a plan",
        "reproducible": "`OXCCL_REPRODUCIBLE=1`",
        "trace": "`OXCCL_TRACE`",
    }
    return names.get(ratio.part, ratio.label)


def condensed(found: Iterable[Ratio]) -> str:
    """A row for each variant. ratios.py itself prints every figure."""
    groups: dict[str, list[Ratio]] = {}
    for ratio in found:
        groups.setdefault(variant(ratio), []).append(ratio)
    rows = [["Variant", "Highest at", "Highest", "Geometric mean"]]
    for name, each in groups.items():
        worst = max(each, key=lambda r: r.ratio)
        place = f"{worst.op}, {format_size(worst.size)}, {worst.ranks} ranks"
        mean = geometric_mean(r.ratio for r in each)
        rows.append([name, place, number(worst.ratio), number(mean)])
    return markdown(rows, 2)


def blocks(kept: dict[str, list[Run]]) -> Iterator[tuple[str, str]]:
    yield "conditions", conditions(kept)
    if kept.keys() & SETUPS:
        yield "summary", summary(kept)
    if "heap" in kept:
        yield "heap", setup_table(kept["heap"])
    if "ratios" in kept:
        yield "cliffs", condensed(ratio_medians(kept["ratios"]))


def render(kept: dict[str, list[Run]], page: Path) -> None:
    text = page.read_text()
    for name, block in blocks(kept):
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        if place := re.search(f"{begin}(.*?){end}", text, re.DOTALL):
            text = f"{text[: place.start(1)]}\n\n{block}\n\n{text[place.end(1) :]}"
        else:
            print(f"{page} has no {begin} and {end} for:\n{block}\n", file=sys.stderr)
    page.write_text(text)
    panels = {
        f"{setup.title}: {median(overall(kept[name])):.2f}": cell_medians(kept[name])
        for name, setup in SETUPS.items()
        if name in kept
    }
    if panels:
        heading = "The best MPI's time ÷ oxccl's, on host memory. Above 1, oxccl is faster."
        figure = plot.figure(heading, panels, [format_size(size) for size in SIZES])
        page.with_suffix(".svg").write_text(figure)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--lib", type=Path, metavar="PATH", help="liboxccl.so; without it, only rewrite the page")
    jobs = ratios.names_from(JOBS)
    add("--only", type=jobs, default=JOBS, metavar="LIST", help=f"measure some of {','.join(JOBS)}")
    add("--runs", type=int, default=3, metavar="N", help="of each; default %(default)s")
    add("--again", action="store_true", help="repeat the sound runs too")
    add("--quick", action="store_true", help="to try the script out; the page will say so")
    folder, page = ROOT / "target/performance", ROOT / "docs/reference/performance.md"
    add("--folder", type=Path, default=folder, help="of the runs; default target/performance")
    add(
        "--page",
        type=Path,
        default=page,
        help="default docs/reference/performance.md; the plot goes beside it",
    )
    arguments = parser.parse_args()
    for path in filter(None, (arguments.lib, arguments.page)):
        if not path.is_file():
            parser.error(f"no such file: {path}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    numbers = range(1, arguments.runs + 1)
    paths = {job: [arguments.folder / f"{job}-{n}.json" for n in numbers] for job in JOBS}
    if arguments.lib:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        # Setups take turns, so that a slow spell of the machine does not hit every run of one.
        for index in range(arguments.runs):
            for job in arguments.only:
                measure(job, paths[job][index], arguments)
    kept = {job: runs for job in JOBS if (runs := list(filter(None, map(load, paths[job]))))}
    if not kept:
        raise BenchError(f"{arguments.folder} holds no runs; give --lib to make them")
    render(kept, arguments.page)


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"performance.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
