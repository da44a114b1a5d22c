#!/usr/bin/env python3
"""Time a large all-reduce over two hosts that a slow link joins, against the bound that it sets.

The hosts are network namespaces, and the link is a virtual cable limited in each direction. Every
byte has to cross it once each way, so no all-reduce can beat plain TCP sending the buffer both
ways at once. That is timed in the same run. Needs `unshare`, `nsenter`, `ip` and `tc`.
"""

import argparse
import ctypes
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.synchronize import Barrier
from pathlib import Path
from statistics import median

ADDRESSES = ("10.0.0.1", "10.0.0.2")
INSIDE = "OXCCL_BENCH_INSIDE"
CLONE_NEWNET = 0x40000000
INT32, SUM = 2, 0
ROUNDS = 7
DEADLINE_S = 120


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def enter(host: int) -> None:
    """Join the network namespace of the process with this id."""
    with open(f"/proc/{host}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


@contextmanager
def two_hosts(rate: str) -> Iterator[list[int]]:
    """The ids of two processes, each holding a namespace until its input closes."""
    with ExitStack() as stack:
        hosts = []
        for _ in ADDRESSES:
            command = ["unshare", "--net", "sh", "-c", "echo; cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            assert holder.stdout is not None
            holder.stdout.readline()
            hosts.append(holder.pid)

        def run(host: int, words: str) -> None:
            subprocess.run(["nsenter", "--net", f"--target={host}", *words.split()], check=True)

        run(hosts[0], f"ip link add cable type veth peer name cable netns {hosts[1]}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            run(host, f"ip address add {address}/24 dev cable")
            run(host, "ip link set cable up")
            run(host, "ip link set lo up")
            run(host, f"tc qdisc add dev cable root tbf rate {rate} burst 256kb latency 20ms")
        yield hosts


def time_rounds(barrier: Barrier, work: Callable[[], None]) -> float:
    """From a common start until the last process is through. The first round only warms up."""
    seconds = []
    for _ in range(1 + ROUNDS):
        barrier.wait()
        started = time.perf_counter()
        work()
        barrier.wait()
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def exchange(side: int, size: int, barrier: Barrier) -> float:
    listener = socket.create_server((ADDRESSES[0], 5000)) if side == 0 else None
    barrier.wait()
    link = listener.accept()[0] if listener else socket.create_connection((ADDRESSES[0], 5000))
    outgoing, incoming = bytes(size), memoryview(bytearray(size))

    def both_ways() -> None:
        sender = threading.Thread(target=link.sendall, args=(outgoing,))
        sender.start()
        received = 0
        while received < size:
            received += link.recv_into(incoming[received:])
        sender.join()

    return time_rounds(barrier, both_ways)


def all_reduce(rank: int, size: int, barrier: Barrier, path: Path, unique_id: UniqueId) -> float:
    library = ctypes.CDLL(str(path))
    library.ncclGetLastError.restype = ctypes.c_char_p

    def check(code: int) -> None:
        if code:
            raise RuntimeError(library.ncclGetLastError(None).decode())

    if rank == 0:
        check(library.ncclGetUniqueId(ctypes.byref(unique_id)))
    barrier.wait()
    comm, ranks, count = ctypes.c_void_p(), barrier.parties, size // 4
    check(library.ncclCommInitRank(ctypes.byref(comm), ranks, unique_id, rank))
    values, sums = (ctypes.c_int32 * count)(), (ctypes.c_int32 * count)()
    ctypes.memset(values, rank, size)
    arguments = values, sums, ctypes.c_size_t(count), INT32, SUM, comm, None
    seconds = time_rounds(barrier, lambda: check(library.ncclAllReduce(*arguments)))
    total = sum(range(ranks)) * 0x01010101 % 2**32
    if bytes(sums) != total.to_bytes(4, sys.byteorder) * count:
        raise RuntimeError(f"rank {rank} got a wrong sum")
    check(library.ncclCommDestroy(comm))
    return seconds


def run_on(hosts: list[int], work: Callable[[int, Barrier], float]) -> float:
    """One process for each entry of `hosts`; gives the time that the first one measured."""
    context = multiprocessing.get_context("fork")
    barrier, result = context.Barrier(len(hosts), timeout=DEADLINE_S), context.Value("d")

    def process(number: int) -> None:
        enter(hosts[number])
        seconds = work(number, barrier)
        if number == 0:
            result.value = seconds

    processes = [context.Process(target=process, args=(n,), daemon=True) for n in range(len(hosts))]
    for each in processes:
        each.start()
    for each in processes:
        each.join(DEADLINE_S)
        if each.exitcode != 0:
            sys.exit("slow_link.py: a process failed")
    return float(result.value)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--lib", type=Path, required=True, metavar="PATH", help="shared library with the NCCL C API")
    add("--ranks", type=int, default=4, metavar="N", help="on each host; default %(default)s")
    add("--mebibytes", type=int, default=64, metavar="N", help="default %(default)s")
    add("--megabits", type=int, default=1000, metavar="N", help="per second; default %(default)s")
    arguments = parser.parse_args()
    if INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {INSIDE: "1"})

    os.environ |= {"OXCCL_DEVICE": "host", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "cable"}
    size, path = arguments.mebibytes << 20, arguments.lib.resolve()
    unique_id = multiprocessing.RawValue(UniqueId)
    with two_hosts(f"{arguments.megabits}mbit") as hosts:
        plain = run_on(hosts, lambda side, barrier: exchange(side, size, barrier))
        seats = [host for host in hosts for _ in range(arguments.ranks)]
        ours = run_on(seats, lambda rank, barrier: all_reduce(rank, size, barrier, path, unique_id))
    line = size * 8 / (arguments.megabits * 1e6)
    print(f"{arguments.mebibytes} MiB, 2 hosts of {arguments.ranks} ranks; median of {ROUNDS}")
    print(f"all-reduce              {ours * 1e3:7.1f} ms")
    print(f"plain TCP, both ways    {plain * 1e3:7.1f} ms   {plain / ours:.1%} of it reached")
    print(f"line rate, no headers   {line * 1e3:7.1f} ms   {line / ours:.1%} of it reached")


if __name__ == "__main__":
    main()
