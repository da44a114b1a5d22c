#!/usr/bin/env python3
"""Times an all-reduce on each of fabric.py's irregular networks, over oxccl and over Gloo.

`oxccl check` measures the network first. Gloo gets the fastest network that joins all hosts. Prints
a table and draws it. Needs root, `ip`, `tc`, and PyTorch and oxccl on Python's path.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from fabric import CASES
from plot import COLOURS, text

BYTES = 32 << 20
BACKENDS = ("oxccl", "gloo")
ROUNDS = 5
# Over a management network, one call takes longer than this.
SECONDS_FOR_A_BACKEND = 10
DEADLINE_S = 600


def time_ranks() -> None:
    """Runs on every rank. The first prints each backend's median seconds."""
    import torch
    import torch.distributed as dist

    import oxccl.torch  # noqa: F401 (registers the backend in a checkout)

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, ranks, medians = dist.get_rank(), dist.get_world_size(), {}
    for backend in BACKENDS:
        group, seconds = dist.new_group(backend=backend), list[float]()
        # The first round makes the connections, and does not count.
        while len(seconds) < 2 or (len(seconds) <= ROUNDS and sum(seconds) < SECONDS_FOR_A_BACKEND):
            tensor = torch.full((BYTES // 4,), rank + 1.0)
            dist.barrier()
            start = time.perf_counter()
            dist.all_reduce(tensor, group=group)
            elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
            if not (tensor == ranks * (ranks + 1) // 2).all():
                sys.exit(f"rank {rank} got a wrong sum from {backend}")
            seconds.append(float(elapsed))
        medians[backend] = median(seconds[1:])
    dist.destroy_process_group()
    print(json.dumps(medians))


def gloo_interface(case: str) -> str:
    networks = CASES[case]["networks"]
    hosts = {host for network in networks for host in network}
    whole = [(min(it.values()), n) for n, it in enumerate(networks, 1) if it.keys() == hosts]
    return f"data{max(whole)[1]}" if whole else "mgmt"


def shares(case: str, command: Path, congestion: str | None) -> list[float]:
    """Each backend's share of the case's optimum."""
    inside = [sys.executable, str(Path(__file__).with_name("fabric.py")), case, "--"]
    if congestion:
        # Each host is a namespace, and so has a setting of its own.
        script = 'sysctl -qw net.ipv4.tcp_congestion_control="$0" && exec "$@"'
        inside += ["sh", "-c", script, congestion]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "fabric.json")
        # A shaped port is far below its stated speed, so the check exits with 1.
        check = [*inside, str(command), "check", "-o", str(file)]
        subprocess.run(check, stdout=subprocess.DEVNULL, timeout=DEADLINE_S, check=False)
        settings = {"OXCCL_FABRIC": str(file), "GLOO_SOCKET_IFNAME": gloo_interface(case)}
        printed = subprocess.check_output(
            [*inside, sys.executable, __file__, "--rank"],
            env=os.environ | settings,
            timeout=DEADLINE_S,
        )
    seconds = json.loads(printed.splitlines()[-1])
    return [BYTES * 8e-6 / seconds[backend] / CASES[case]["optimum"] for backend in BACKENDS]


def figure(results: dict[str, list[float]]) -> str:
    left, full, top, row = 120, 480, 64, 44
    width, height = left + full + 60, top + row * len(results) + 10
    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            'font-family="sans-serif" font-size="13" fill="#222">'
        ),
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(10, 24, f"An all-reduce of {BYTES >> 20} MiB, as a share of the network's optimum"),
        f'<path d="M{left + full} {top - 6}V{height - 10}" stroke="#222"/>',
    ]
    for index, name in enumerate(("oxccl", "Gloo")):
        x = left + 100 * index
        parts.append(f'<rect x="{x}" y="36" width="14" height="14" fill="{COLOURS[index]}"/>')
        parts.append(text(x + 20, 48, name))
    for number, (case, values) in enumerate(results.items()):
        parts.append(text(left - 8, top + row * number + 21, case, 'text-anchor="end"'))
        for index, share in enumerate(values):
            y, length = top + row * number + 17 * index, share * full
            bar = f'x="{left}" y="{y}" width="{length:.0f}" height="15" fill="{COLOURS[index]}"'
            parts += [f"<rect {bar}/>", text(left + length + 4, y + 12, f"{share:.0%}")]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="default: all")
    parser.add_argument("--command", type=Path, default=Path("target/release/oxccl"))
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where to draw the figure")
    parser.add_argument("--congestion", metavar="NAME", help="TCP's; default: the machine's")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        return time_ranks()
    results = {}
    print("| Network | Optimum, Mbit/s | oxccl | Gloo | Times as fast |\n|---|---|---|---|---|")
    for case in options.cases:
        ours, gloo = results[case] = shares(case, options.command.resolve(), options.congestion)
        optimum = CASES[case]["optimum"]
        print(f"| `{case}` | {optimum} | {ours:.0%} | {gloo:.0%} | {ours / gloo:.1f} |", flush=True)
    if options.plot:
        options.plot.write_text(figure(results))


if __name__ == "__main__":
    main()
