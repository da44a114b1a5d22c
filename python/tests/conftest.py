import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python"), **options.pop("env", {})}
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
        env=environment,
        **options,
    )


@pytest.fixture
def lang():
    """Runs `python -m oxccl.lang`."""
    return lambda *words, **options: run(sys.executable, "-m", "oxccl.lang", *words, **options)


@pytest.fixture
def command():
    """Runs `oxccl`."""
    program = ROOT / os.environ.get("OXCCL_TEST_COMMAND", "target/release/oxccl")
    return lambda *words, **options: run(program, *words, **options)


@pytest.fixture
def verify(command, tmp_path):
    """Gives the verdict of `oxccl verify` on the text of a plan."""

    def verdict(xml):
        (tmp_path / "plan.xml").write_text(xml)
        return command("verify", "plan.xml", cwd=tmp_path).stdout.removeprefix("plan.xml: ").strip()

    return verdict


@pytest.fixture
def examples():
    return ROOT / "examples/programs"
