#!/usr/bin/env python3
"""Look for cliffs in oxccl's speed on host buffers, and measure what its options cost.

Every figure is the time of a variant over that of its plain neighbour, so below 1 the variant is
faster. The two take turns, the figure is the median over the rounds, and every result is checked.
A `!` marks a figure above its row's limit.

  variants      odd counts, unaligned buffers, other types, in place and back to back, against
                float32, a power of two, out of place, one call at a time; on 2, 3 and 8 ranks
  sizes         each power of two against the one before
  ranks         3 and 8 ranks against 4
  plans         XML plans against the same algorithms built in (needs `make build`)
  bound         a 128 MiB all-reduce against a local c = a + b
  reproducible  OXCCL_REPRODUCIBLE=1 against off
  trace         OXCCL_TRACE=FILE against off
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import median

from compare import (
    KIB,
    MIB,
    OPS,
    BenchError,
    foreign_cpu_seconds,
    format_size,
    number_list,
    run_tool,
)

ROOT = Path(__file__).resolve().parent.parent
FORMAT_VERSION = 1
ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int64": 8}
REDUCTIONS = ("allreduce", "reduce_scatter")
SPLIT = ("allgather", "reduce_scatter", "alltoall")
SIZES = (64, KIB, 32 * KIB, MIB, 16 * MIB)
CLIFF = 1.3
LAUNCH_LIMIT_S = 300


@dataclass(frozen=True)
class Variant:
    """A line of ratios.c's input."""

    op: str
    type: str
    count: int
    offset: int = 0
    in_place: int = 0
    calls: int = 1
    communicator: int = 0


@dataclass(frozen=True)
class Timing:
    algorithm: str
    rounds_us: list[float]


@dataclass(frozen=True)
class Ratio:
    part: str
    ranks: int
    op: str
    label: str
    size: int
    ratio: float
    limit: float | None
    us: float
    plain_us: float
    algorithm: str
    plain_algorithm: str

    @property
    def over(self) -> bool:
        return self.limit is not None and self.ratio > self.limit


def plain(op: str, size: int, ranks: int, element: str = "float32") -> Variant:
    """The count is a power of two, so a split buffer of 3 ranks is three quarters of `size`."""
    parts = 1 << (ranks - 1).bit_length() if op in SPLIT else 1
    return Variant(op, element, max(1, size // ELEMENT_BYTES[element] // parts))


class Bench:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.library = arguments.lib.resolve()
        self.arguments = arguments
        self.folder = folder
        self.part = ""
        self.program = folder / "ratios"
        flags = ["-O3", "-march=native", "-fno-strict-aliasing", "-ldl"]
        run_tool([os.environ.get("CC", "cc"), ROOT / "bench/ratios.c", "-o", self.program, *flags])

    def ranks(self, *usual: int) -> Sequence[int]:
        return self.arguments.ranks or usual

    def ops(self, *usual: str) -> Sequence[str]:
        return self.arguments.ops or usual

    def sizes(self, *usual: int) -> Sequence[int]:
        return self.arguments.sizes or usual

    def run(
        self, ranks: int, groups: Sequence[Sequence[Variant]], *settings: str, share: float = 1
    ) -> list[list[Timing]]:
        """One launch, in which each variant has `share` of the usual time."""
        lines = [[" ".join(map(str, asdict(v).values())) for v in group] for group in groups]
        milliseconds = max(1, round(self.arguments.cell_ms * share))
        buffers = "library" if self.arguments.library_alloc else "heap"
        environment = os.environ | {"OXCCL_DEVICE": "host", "NCCL_SOCKET_IFNAME": "lo"}
        if self.arguments.tcp:
            environment |= {"NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
        done = subprocess.run(
            [self.program, self.library, str(ranks), str(milliseconds), buffers, *settings],
            input="".join("\n".join(group) + "\n\n" for group in lines),
            env=environment,
            capture_output=True,
            text=True,
            check=False,
            timeout=LAUNCH_LIMIT_S,
        )
        if done.returncode != 0:
            raise BenchError(f"{self.part} on {ranks} ranks failed:\n{done.stderr}")
        found = (line.split() for line in done.stdout.splitlines() if line.startswith("variant "))
        timings = (Timing(name, [float(us) for us in times]) for _, name, *times in found)
        return [[next(timings) for _ in group] for group in groups]

    def ratio(
        self, cell: tuple[int, str, int], label: str, of: Timing, to: Timing, limit: float | None
    ) -> Ratio:
        ranks, op, size = cell
        ratio = median(a / b for a, b in zip(of.rounds_us, to.rounds_us, strict=True))
        times = median(of.rounds_us), median(to.rounds_us)
        return Ratio(
            self.part, ranks, op, label, size, ratio, limit, *times, of.algorithm, to.algorithm
        )


# ---- Parts ----


def neighbours(op: str, size: int, ranks: int) -> dict[str, Variant]:
    """The plain call, and then its variants."""
    base = plain(op, size, ranks)
    found = {
        "plain": base,
        "one element fewer": replace(base, count=max(1, base.count - 1)),
        "one element more": replace(base, count=base.count + 1),
        "unaligned": replace(base, offset=1),
        "back to back": replace(base, calls=16 if size < MIB else 4 if size == MIB else 2),
    }
    if op != "alltoall":
        found["in place"] = replace(base, in_place=1)
    if op in REDUCTIONS:
        found |= {name: plain(op, size, ranks, name) for name in ("bfloat16", "float16", "int64")}
    return found


def variants(bench: Bench) -> Iterator[Ratio]:
    for ranks in bench.ranks(2, 3, 8):
        sizes = bench.sizes(*(SIZES if ranks < 8 else SIZES[:-1]))
        cells = [(ranks, op, size) for op in bench.ops(*OPS) for size in sizes]
        groups = [neighbours(op, size, ranks) for _, op, size in cells]
        timed = bench.run(ranks, [list(group.values()) for group in groups])
        for cell, (_, *labels), (base, *others) in zip(cells, groups, timed, strict=True):
            for label, timing in zip(labels, others, strict=True):
                yield bench.ratio(cell, label, timing, base, CLIFF)


def doubled_sizes(bench: Bench) -> Iterator[Ratio]:
    sizes = bench.sizes(*(128 << shift for shift in range(18)))
    for ranks in bench.ranks(2, 4):
        cells = [(ranks, op, size) for op in bench.ops(*OPS) for size in sizes]
        groups = [[plain(op, s, ranks) for s in (size // 2, size)] for _, op, size in cells]
        for cell, (half, whole) in zip(cells, bench.run(ranks, groups, share=0.5), strict=True):
            yield bench.ratio(cell, "over half the size", whole, half, 2 * CLIFF)


def rank_counts(bench: Bench) -> Iterator[Ratio]:
    """Rank counts cannot share a launch, so whole launches take turns."""
    counts, usual = bench.ranks(3, 8), 4
    cells = [(op, size) for op in bench.ops(*OPS) for size in bench.sizes(*SIZES[:-1])]
    launches: dict[int, list[list[list[Timing]]]] = {ranks: [] for ranks in (usual, *counts)}
    for _ in range(5):
        for ranks, done in launches.items():
            done.append(bench.run(ranks, [[plain(*cell, ranks)] for cell in cells], share=0.25))

    def timing(ranks: int, number: int) -> Timing:
        timings = [launch[number][0] for launch in launches[ranks]]
        return Timing(timings[0].algorithm, [median(each.rounds_us) for each in timings])

    for ranks in counts:
        # On a fixed number of cores, the work of an all-reduce grows as ranks - 1.
        limit = CLIFF * max(1, (ranks - 1) / (usual - 1))
        for number, (op, size) in enumerate(cells):
            pair = timing(ranks, number), timing(usual, number)
            yield bench.ratio((ranks, op, size), f"over {usual} ranks", *pair, limit)


def compile_plan(program: str, ranks: int, folder: Path) -> Path:
    source = ROOT / f"examples/programs/{program}_allreduce.py"
    command = [sys.executable, str(source), str(ranks), "--protocol", "Simple"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"{source} failed; has `make build` run?\n{done.stderr}")
    plan = folder / f"{program}.xml"
    plan.write_text(done.stdout)
    return plan


def plans(bench: Bench) -> Iterator[Ratio]:
    sizes = bench.sizes(32 * KIB, 256 * KIB, MIB, 16 * MIB)
    for ranks in bench.ranks(2, 4):
        for program, builtin in (("ring", "ring"), ("allpairs", "twoshot")):
            plan = compile_plan(program, ranks, bench.folder)
            calls = [plain("allreduce", size, ranks) for size in sizes]
            groups = [[replace(call, communicator=n) for n in (1, 2)] for call in calls]
            settings = f"OXCCL_ALGO={builtin}", f"MSCCL_XML_FILES={plan}"
            timed = bench.run(ranks, groups, *settings, share=3)
            for size, (built_in, loaded) in zip(sizes, timed, strict=True):
                ran = built_in.algorithm, loaded.algorithm
                if ran != (f"builtin:{builtin}", plan.name):
                    raise BenchError(f"{' and '.join(ran)} ran for {builtin} and {plan.name}")
                label = f"{plan.name} over {builtin}"
                yield bench.ratio((ranks, "allreduce", size), label, loaded, built_in, 1.15)


def bound(bench: Bench) -> Iterator[Ratio]:
    for ranks in bench.ranks(2):
        sizes = bench.sizes(128 * MIB)
        groups = [[plain(op, s, ranks) for op in ("allreduce", "add", "add_alone")] for s in sizes]
        for size, (ours, everywhere, alone) in zip(sizes, bench.run(ranks, groups), strict=True):
            cell = ranks, "allreduce", size
            yield bench.ratio(cell, "over a + b on every rank", ours, everywhere, 1.25)
            yield bench.ratio(cell, "over a + b on one rank", ours, alone, 1.25)


def cost_of(
    bench: Bench, setting: str, ranks: int, elements: Sequence[str], sizes: Sequence[int]
) -> Iterator[Ratio]:
    cells = [(op, name, s) for op in bench.ops("allreduce") for name in elements for s in sizes]
    calls = [plain(op, size, ranks, name) for op, name, size in cells]
    timed = bench.run(ranks, [[c, replace(c, communicator=1)] for c in calls], setting, share=2)
    for (op, name, size), (off, on) in zip(cells, timed, strict=True):
        yield bench.ratio((ranks, op, size), name, on, off, None)


def reproducible(bench: Bench) -> Iterator[Ratio]:
    name = "OXCCL_REPRODUCIBLE"
    if name.encode() not in bench.library.read_bytes():
        raise BenchError(f"{bench.library} does not know {name}")
    for ranks in bench.ranks(2, 4, 8):
        yield from cost_of(bench, f"{name}=1", ranks, ("float32", "bfloat16"), bench.sizes(*SIZES))


def trace(bench: Bench) -> Iterator[Ratio]:
    for ranks in bench.ranks(2):
        folder = Path(tempfile.mkdtemp(dir=bench.folder))
        setting = f"OXCCL_TRACE={folder}/trace.json"
        found = list(cost_of(bench, setting, ranks, ("float32",), bench.sizes(*SIZES)))
        if not any(file.stat().st_size for file in folder.iterdir()):
            raise BenchError(f"{bench.library} wrote no trace")
        yield from found


PARTS: dict[str, Callable[[Bench], Iterator[Ratio]]] = {
    "variants": variants,
    "sizes": doubled_sizes,
    "ranks": rank_counts,
    "plans": plans,
    "bound": bound,
    "reproducible": reproducible,
    "trace": trace,
}


# ---- Reporting ----


def table(ratios: Sequence[Ratio], show: Callable[[Ratio], str]) -> list[list[str]]:
    """A heading, then a row for each rank count, operation and label, with a column a size."""
    sizes = sorted({ratio.size for ratio in ratios})
    rows: dict[tuple[int, str, str], dict[int, str]] = {}
    for ratio in ratios:
        rows.setdefault((ratio.ranks, ratio.op, ratio.label), {})[ratio.size] = show(ratio)
    body = [[*map(str, key), *(cells.get(s, "") for s in sizes)] for key, cells in rows.items()]
    return [["Ranks", "Collective", "", *map(format_size, sizes)], *body]


def print_part(ratios: Sequence[Ratio]) -> None:
    rows = table(ratios, lambda r: f"{r.ratio:.2f}{'!' if r.over else ' '}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{ratios[0].part}")
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(c.ljust(w) if n < 3 else c.rjust(w) for n, (c, w) in cells), flush=True)


def print_outliers(ratios: Sequence[Ratio]) -> None:
    over = sorted((r for r in ratios if r.over), key=lambda r: (r.part, -r.ratio))
    print(f"\n{len(over)} of {sum(r.limit is not None for r in ratios)} are above their limits")
    for part, group in groupby(over, key=lambda r: r.part):
        for r in group:
            print(
                f"{r.ratio:6.2f}  {part}: {r.ranks} ranks, {r.op}, {format_size(r.size)}, {r.label}:",
                f"{r.us:.2f} us ({r.algorithm}) against {r.plain_us:.2f} ({r.plain_algorithm})",
            )


def names_from(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(known)}")
        return names

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--lib", type=Path, required=True, metavar="PATH", help="liboxccl.so")
    add("--parts", type=names_from(list(PARTS)), default=list(PARTS), metavar="LIST")
    add("--ranks", type=number_list, metavar="LIST", help="in place of each part's own")
    add("--ops", type=names_from(OPS), metavar="LIST", help="likewise; not for plans and bound")
    add("--sizes", type=number_list, metavar="LIST", help="likewise, in bytes")
    add("--library-alloc", action="store_true", help="buffers from ncclMemAlloc")
    add("--tcp", action="store_true", help="loopback TCP instead of shared memory")
    add("--cell-ms", type=int, default=20, metavar="N", help="time for a variant; default 20")
    add("--json", action="store_true", help="print every figure, with its times, as JSON")
    arguments = parser.parse_args()
    if not arguments.lib.is_file():
        parser.error(f"no such file: {arguments.lib}")
    if any(not 2 <= ranks <= 16 for ranks in arguments.ranks or ()):
        parser.error("--ranks must be from 2 to 16")
    if any(not 8 <= size <= 1 << 30 for size in arguments.sizes or ()):
        parser.error("--sizes must be from 8 bytes to 1 GiB")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    cpus = sorted(os.sched_getaffinity(0))
    started, foreign = time.monotonic(), foreign_cpu_seconds(cpus)
    ratios: list[Ratio] = []
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments, Path(folder))
        for bench.part in arguments.parts:
            try:
                found = list(PARTS[bench.part](bench))
            except (BenchError, subprocess.TimeoutExpired) as error:
                failures.append(f"{bench.part}: {error}")
                continue
            ratios += found
            if not arguments.json:
                print_part(found)
    seconds = time.monotonic() - started
    other_load = max(0.0, (foreign_cpu_seconds(cpus) - foreign) / (seconds * len(cpus)))
    if arguments.json:
        rows = [asdict(ratio) for ratio in ratios]
        print(json.dumps({"version": FORMAT_VERSION, "other_load": other_load, "ratios": rows}))
    else:
        print_outliers(ratios)
        busy = " (BUSY: times are unreliable)" if other_load > 0.1 else ""
        print(f"{seconds:.0f} s; other load {other_load:.0%}{busy}")
    if failures:
        raise BenchError("\n".join(failures))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"ratios.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
