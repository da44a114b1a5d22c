"""torch_suite.py RESULTS [FILTER]: runs `distributed_test` from PyTorch's wheel, on three ranks.

Each test that Gloo passes must pass on oxccl. Gloo's outcomes are kept in the file RESULTS.
"""

import collections
import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import unittest
from pathlib import Path

RANKS = 3
DEADLINE = 120

# The suite chooses its tests and their steps by the backend's name, and ours are to be Gloo's.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), INIT_METHOD="file://")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

import torch._dynamo  # Each forked rank would import it again.
import torch.distributed as dist
from torch.testing._internal import common_distributed
from torch.testing._internal.distributed import distributed_test as suite

import oxccl.torch  # noqa: F401 (registers the backend in a checkout)

SKIP_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}

# The tests would silently leave out their checks of the profiler's events.
suite.PROFILING_SUPPORTED_BACKENDS.append("oxccl")
suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("oxccl")


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def expect_our_name():
    """It expects the name "gloo"."""
    suite.BACKEND = "oxccl"


def accept_other_words():
    """It expects an error in Gloo's words."""
    expect = Case.assertRaisesRegex
    Case.assertRaisesRegex = lambda self, kind, _: expect(self, kind, "Rank 1 failed to pass")


# These tests still run to their end, with that one expectation changed.
ADAPTED = {
    "test_get_backend": expect_our_name,
    "test_monitored_barrier_gloo": accept_other_words,
    "test_monitored_barrier_gloo_rank_0_timeout": accept_other_words,
}


def in_place_of_gloo(make_group, backend):
    def make(*arguments, **options):
        if options.get("backend") == "gloo":
            options["backend"] = backend
        group = make_group(*arguments, **options)
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            assert dist.distributed_c10d.get_backend(group) == backend
        return group

    return make


def rank_main(backend, test, rank, folder):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    suite.INIT_METHOD = os.environ["INIT_METHOD"]
    dist.init_process_group = in_place_of_gloo(dist.init_process_group, backend)
    dist.new_group = in_place_of_gloo(dist.new_group, backend)
    if backend == "oxccl" and test in ADAPTED:
        ADAPTED[test]()
    ends = multiprocessing.Pipe()
    Case._run(rank, test, str(folder / "store"), ends[0])


def outcome(backend, test):
    """Gives "passed", "skipped" or "failed", and what the ranks printed."""
    if getattr(getattr(Case, test), "__unittest_skip__", False):
        return "skipped", ""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        common_distributed.initialize_temp_directories()
        stack.callback(common_distributed.cleanup_temp_dir)
        ranks = [
            fork.Process(target=rank_main, args=(backend, test, r, folder)) for r in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
            stack.callback(rank.join)
            stack.callback(rank.kill)
        codes = exit_codes(ranks)
        printed = f"{(folder / 'log').read_text(errors='replace')}exit codes: {codes}"
    if codes == [0] * RANKS:
        return "passed", printed
    return "skipped" if SKIP_CODES.intersection(codes) else "failed", printed


def exit_codes(ranks):
    """Waits until all ranks have ended, one has skipped or failed, or the deadline has come."""
    deadline = time.monotonic() + DEADLINE
    while True:
        codes = [rank.exitcode for rank in ranks]
        running = [rank.sentinel for rank, code in zip(ranks, codes, strict=True) if code is None]
        if any(codes) or not running or time.monotonic() > deadline:
            return codes
        multiprocessing.connection.wait(running, deadline - time.monotonic())


def main(results, wanted=""):
    results = Path(results)
    gloo = json.loads(results.read_text()) if results.exists() else {}
    tests = [test for test in unittest.defaultTestLoader.getTestCaseNames(Case) if wanted in test]
    ours = {}
    for test in tests:
        # A failure may be chance, and must not excuse oxccl for good.
        if gloo.get(test, "failed") == "failed":
            gloo[test], _ = outcome("gloo", test)
            results.write_text(json.dumps(gloo, indent=0))
        if gloo[test] == "failed":
            print(f"Gloo failed {test}", flush=True)
        elif gloo[test] == "passed":
            ours[test], printed = outcome("oxccl", test)
            if ours[test] != "passed":
                print(printed)
            elif test in ADAPTED:
                ours[test] = "passed once adapted"
            reason = f": {ADAPTED[test].__doc__}" if test in ADAPTED else ""
            print(f"{ours[test]} {test}{reason}", flush=True)
    print(f"PyTorch {torch.__version__}, {RANKS} ranks")
    for backend, outcomes in (("Gloo", [gloo[test] for test in tests]), ("oxccl", [*ours.values()])):
        counts = sorted(collections.Counter(outcomes).items())
        print(f"{backend}, of {len(outcomes)}:", ", ".join(f"{n} {kind}" for kind, n in counts))
    return not ours or not all(kind.startswith("passed") for kind in ours.values())


sys.exit(main(*sys.argv[1:]))
