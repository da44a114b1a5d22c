"""The guides' commands, run as they are written, from the installed wheel.

A page's `sh` blocks run in order in one shell, and each `text` block must match what the block
before it has printed. `...` stands for anything. A block whose introduction ends in "as `NAME`:"
is saved under that name. A comment before a block may say:

- `not run: REASON`
- `needs: MODULE`, to run it only if a folder of OXCCL_TEST_EXTRAS has that module
- `numbers vary`, so that any number or time matches any other
"""

import os
import re
import shlex
from pathlib import Path

import pytest
from conftest import ROOT, run

GUIDES = ROOT / "docs/guide"
BLOCK = re.compile(
    r"(?:as\s`(?P<file>\S+)`:\n\n|<!-- (?P<note>[^\n]*) -->\n)?"
    r"```(?P<kind>\w+)\n(?P<body>.*?)```",
    re.DOTALL,
)
EXTRAS = [folder for folder in os.environ.get("OXCCL_TEST_EXTRAS", "").split(":") if folder]
NUMBER = re.compile(r"\b\d+(?:\.\d+)?(?: \w?s\b)?")
END = "--- end of block ---"


def blocks(page):
    return [it.groupdict("") for it in BLOCK.finditer((GUIDES / page).read_text())]


def save_files(page, folder):
    for block in blocks(page):
        if block["file"]:
            (folder / block["file"]).write_text(block["body"])


def is_run(block):
    word, _, module = block["note"].partition(": ")
    return any(Path(it, module).exists() for it in EXTRAS) if word == "needs" else word != "not run"


def steps(page):
    """Each block of commands that runs, with the blocks that show its output."""
    found = []
    for block in blocks(page):
        if block["kind"] == "sh":
            found.append((block, []))
        elif block["kind"] == "text" and is_run(block):
            found[-1][1].append(block)
    return [(commands["body"], shown) for commands, shown in found if is_run(commands)]


def script(page):
    return "".join(f"{commands}echo {END}\n" for commands, _ in steps(page))


def pattern(line, numbers_vary):
    line = " ".join(line.split())
    literals = NUMBER.split(line) if numbers_vary else [line]
    return NUMBER.pattern.join(".*".join(map(re.escape, it.split("..."))) for it in literals)


@pytest.fixture
def follow(installed, tmp_path):
    """Follows a page in a network of its own, since torchrun listens on every interface."""
    isolated = ["unshare", "--map-root-user", "--net"]
    if run(*isolated, "true").returncode:
        pytest.skip("this user cannot make a network namespace")
    torchrun = tmp_path / "bin/torchrun"
    torchrun.parent.mkdir()
    torchrun.write_text('#!/bin/sh\nexec python -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
    path = f"{torchrun.parent}:{installed.folder}/bin:{os.environ['PATH']}"

    def follow(page, around="{}", under=(), **options):
        save_files(page, tmp_path)
        text = f"cd {shlex.quote(str(tmp_path))}\n" + around.replace("{}", script(page))
        shell = [*isolated, installed.python, "on_loopback.py", "/usr/bin/env", *under, "bash"]
        env = {"PATH": ":".join([path, *(f"{it}/bin" for it in EXTRAS)])}
        *outputs, _ = installed.run(*shell, "-ec", text, env=env, **options).split(END)
        assert outputs
        for (commands, shown), output in zip(steps(page), outputs, strict=True):
            printed = "\n".join(" ".join(line.split()) for line in output.splitlines())
            for block in shown:
                for line in block["body"].splitlines():
                    wanted = pattern(line, block["note"] == "numbers vary")
                    assert re.search(wanted, printed), f"{commands}printed no {line!r}:\n{output}"

    return follow


def test_the_guide_to_a_first_run(follow, installed):
    follow("first-run.md", under=[installed.built / "gpusim", "--gpus", 2, "--"], torch=True)


def test_the_guide_to_cpu_training(follow):
    extras = "".join(f":{shlex.quote(folder)}" for folder in EXTRAS)
    follow("cpu-training.md", f"PYTHONPATH+={extras}\n{{}}", torch=True, numpy=True)


TWO_HOSTS = """export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=2
export OXCCL_SECRET=$(head -c 24 /dev/urandom | base64)
host() {
export RANK=$1 NCCL_HOSTID=node$1
{}
}
host 1 > second.log &
host 0
wait $!
"""


def test_the_guide_to_several_hosts(follow, tmp_path):
    save_files("cpu-training.md", tmp_path)
    follow("several-hosts.md", TWO_HOSTS, torch=True)


def test_the_guide_to_plans(follow):
    follow("plans.md")


# A busy machine may need longer than the page allows for the ranks to get stuck.
PATIENT = """sleep() { until oxccl status | grep -qi deadlock; do /bin/sleep 0.2; done; }
{}"""


def test_the_guide_to_hangs(follow):
    follow("hangs.md", PATIENT, numpy=True)
