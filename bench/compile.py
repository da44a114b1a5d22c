#!/usr/bin/env python3
"""Time an MSCCLang program under `python -m oxccl.lang`, and under msccl-tools if it is installed.

Prints the medians of CPU time and peak memory for the whole process, Python's start included.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
from pathlib import Path


def measure(command: list[str], runs: int) -> tuple[float, float]:
    """CPU seconds and megabytes."""
    paths = [str(Path(__file__).resolve().parents[1] / "python"), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    seconds, megabytes = [], []
    for _ in range(runs):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{' '.join(command)} has failed")
        seconds.append(usage.ru_utime + usage.ru_stime)
        megabytes.append(usage.ru_maxrss * 1024 / 1e6)
    return statistics.median(seconds), statistics.median(megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--baseline-runs", type=int, default=3)
    parser.add_argument("program", nargs=argparse.REMAINDER, help="PROGRAM.py ARGS...")
    args = parser.parse_args()
    if not args.program or args.runs < 1:
        parser.error("a program and at least one run are needed")

    ours = measure([sys.executable, "-m", "oxccl.lang", *args.program], args.runs)
    print(f"oxccl        {ours[0]:7.3f} s {ours[1]:6.0f} MB")
    if args.baseline_runs < 1 or importlib.util.find_spec("msccl") is None:
        print("msccl-tools  skipped")
        return
    theirs = measure([sys.executable, *args.program], args.baseline_runs)
    print(f"msccl-tools  {theirs[0]:7.3f} s {theirs[1]:6.0f} MB")
    print(f"ratio        {theirs[0] / ours[0]:7.1f}   {theirs[1] / ours[1]:6.1f}")


if __name__ == "__main__":
    main()
