"""The parts of the kit that check the library's results."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from machine import CLIENT, COLLECTIVES, OXCCL, SCENARIOS, SCRIPTS, Machine, preloaded
from plans import ALGORITHMS, PROTOCOLS, Plan
from report import Section
from runs import Result, Setup, judge_table


def client(flags: str, programs: Sequence[str]) -> list[str]:
    """A command that makes and checks each call, and spends no time on timing it."""
    return [CLIENT, *flags.split(), "-w", "0", "-n", "1", *programs]


def check_calls(section: Section, programs: Sequence[str], flags: str, setup: Setup) -> None:
    command = preloaded(*client(flags, programs))
    label = f"{programs[0] if len(programs) == 1 else 'all programs'} {flags} [{setup}]"
    section.attempt(label, 1 / 5, lambda limit: judge_table(setup.run(command, limit)))


def check(section: Section, label: str, share: float, command: list[str], setup: Setup) -> None:
    label = f"{label} [{setup}]"
    section.attempt(label, share, lambda limit: setup.run(command, limit), shows_output=True)


def matrix(section: Section, machine: Machine) -> None:
    """Runs ranks in one process. The plainest runs come first, and protocols take turns."""
    n, one_type, all_types = machine.ranks, machine.sizes.one_type, machine.sizes.all_types
    plans = [Setup(plan=Plan(algorithm, n)) for algorithm in ALGORITHMS]
    for programs, flags, setup in [
        (COLLECTIVES, f"-g {n} -d all -o all {all_types}", Setup()),
        *((["all_reduce"], f"-g {n} -d all -o all {all_types}", plan) for plan in plans),
        (COLLECTIVES, f"-t {n} -u 1 -r 1 -R 1 {one_type}", Setup()),
        (COLLECTIVES, f"-g {n} -m 3 -G 2 -R 2 {one_type}", Setup()),
        *((["all_reduce"], f"-t {n} -G 2 {one_type}", plan) for plan in plans),
        (COLLECTIVES, f"-g {n} {one_type}", Setup(variables={"NCCL_P2P_DISABLE": "1"})),
    ]:
        for protocol in PROTOCOLS:
            check_calls(section, programs, flags, replace(setup, protocol=protocol))


def processes(section: Section, machine: Machine) -> None:
    """Runs a process for each rank, with each way of sharing memory."""
    flags = f"-n {machine.processes} {machine.sizes.processes}"
    for collective, variables in [
        ("allreduce", {}),
        ("sendrecv", {}),
        ("allreduce", {"NCCL_CUMEM_ENABLE": "0"}),
        ("allreduce", {"NCCL_P2P_DISABLE": "1"}),
        # With 1, a switch that has multicast and fails its proof fails the run.
        ("allreduce", {"NCCL_ALGO": "NVLS", "NCCL_NVLS_ENABLE": "1" if machine.gpus > 1 else "2"}),
    ]:
        arguments = f"bench {collective} {flags}"
        check(section, arguments, 1 / 3, [OXCCL, *arguments.split()], Setup(variables=variables))
    command = preloaded(SCENARIOS, "registered", str(machine.processes))
    check(section, "registered buffers", 1 / 3, command, Setup())


def graphs(section: Section, machine: Machine) -> None:
    command = preloaded(SCENARIOS, "graphs", str(machine.ranks), str(machine.sizes.replays))
    for protocol in PROTOCOLS:
        check(section, "capture and replay", 1 / 2, command, Setup(protocol))


def abort(section: Section, machine: Machine) -> None:
    command = preloaded(SCENARIOS, "abort", str(machine.ranks))
    for protocol in PROTOCOLS:
        check(section, "abort a waiting kernel", 1 / 2, command, Setup(protocol))


def check_script(section: Section, module: str, script: str, ranks: int, *flags: str) -> None:
    """Runs a Python client with the built-ins and with the all-pairs plan, if `module` is there."""
    if find_spec(module) is None:
        section.add(f"This Python has no `{module}`. Set `PYTHON` to one that has.")
        return
    command = preloaded(sys.executable, str(SCRIPTS / script), str(ranks), *flags)
    for plan in (None, Plan("allpairs", ranks)):
        check(section, script, 2 / 3, command, Setup(plan=plan))


def training(section: Section, machine: Machine) -> None:
    if machine.is_simulated:
        section.add("gpusim cannot run PyTorch's kernels.")
    else:
        check_script(section, "torch", "train_ddp.py", machine.processes)


def cupy(section: Section, machine: Machine) -> None:
    check_script(section, "cupy", "cupy_client.py", machine.ranks)


def jax(section: Section, machine: Machine) -> None:
    if machine.is_simulated:
        section.add("gpusim cannot run JAX's kernels.")
    else:
        # JAX without a plugin runs only on the CPU.
        gpus = f"--gpus={machine.gpus}"
        check_script(section, "jax_plugins", "jax_client.py", machine.processes, gpus)


def sanitizer(section: Section, machine: Machine) -> None:
    """One thread drives all ranks, so that those on one GPU share a launch."""
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH', '')}:{toolkit}/bin")
    if program is None:
        section.add("There is no `compute-sanitizer` on `PATH` or in `CUDA_HOME`.")
        return
    n = machine.ranks
    plans = [Setup(plan=Plan(algorithm, n)) for algorithm in ALGORITHMS]
    for tool, programs, extra, setup in [
        ("memcheck", COLLECTIVES, "", Setup()),
        *(("memcheck", ["all_reduce"], "", plan) for plan in plans),
        *(("memcheck", ["all_reduce"], " -u 1 -d int8", Setup(name)) for name in PROTOCOLS),
        ("memcheck", ["all_reduce", "alltoall"], " -R 1", Setup()),
        ("synccheck", ["all_reduce", "sendrecv"], "", Setup()),
        ("racecheck", ["all_reduce", "sendrecv"], "", Setup()),
    ]:
        flags = f"-g {n} {machine.sizes.sanitized}{extra}"
        # The library tries optional calls of the driver and handles their errors.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = preloaded(program, *options, *client(flags, programs))
        label = f"{tool} {' '.join(programs)} {flags} [{setup}]"
        result = section.attempt(label, 1 / 4, partial(sanitize, command, setup))
        if result.outcome:
            section.remark = result.outcome
            return


def sanitize(command: list[str], setup: Setup, limit: float) -> Result:
    result = setup.run(command, limit)
    # It says so in a sandbox such as gVisor.
    if "Device not supported" in result.output:
        return Result(result.output, None, "it does not support this device")
    if not re.search(r"(ERROR|RACECHECK) SUMMARY: 0 ", result.output):
        return replace(result, fault=result.fault or "it printed no clean summary")
    return judge_table(result)
