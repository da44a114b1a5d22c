import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEADLINE = 240
# The corpus cannot be installed, so this is the one reason for a skip that is never a failure.
NO_CORPUS = "OXCCL_TEST_CORPUS is none"


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Fails the run for a skip where `crates/testing` would, however the skip came about."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skips = [s for s in reporter.stats.get("skipped", []) if NO_CORPUS not in s.longrepr[2]]
    if skips and os.environ.get("OXCCL_TEST_NO_SKIP") == "1":
        names = ", ".join(skip.nodeid for skip in skips)
        reporter.write_line(f"\nOXCCL_TEST_NO_SKIP forbids skipping {names}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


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


def tool(variable):
    """A folder that `make test` has filled."""
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture
def corpus() -> Path:
    """The folder of third-party plans and programs."""
    if os.environ.get("OXCCL_TEST_CORPUS") == "none":
        pytest.skip(NO_CORPUS)
    return tool("OXCCL_TEST_CORPUS")


class Installation:
    """The wheel in a new environment. Its programs run in its folder and cannot see the checkout."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin/python"
        self.built = (ROOT / os.environ.get("OXCCL_TEST_COMMAND", "target/release/oxccl")).parent
        wheels = list(self.built.glob("wheels/*.whl"))
        assert len(wheels) == 1, "run `make wheel` first"
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", self.python, "--disable-pip-version-check"]
        self.run(*pip, "install", "--no-index", *wheels)
        for scripts in (ROOT / "examples/python", ROOT / "python/tests/jobs"):
            shutil.copytree(scripts, folder, dirs_exist_ok=True)

    def run(self, *command, numpy=False, torch=False, env=(), status=0):
        """Returns all that the command printed. `torch` may be the variable of another release."""
        release = torch if isinstance(torch, str) else "OXCCL_TEST_TORCH"
        wanted = {"OXCCL_TEST_NUMPY": numpy, release: torch}
        environment = {
            **os.environ,
            "PYTHONPATH": ":".join(str(tool(name)) for name in wanted if wanted[name]),
            "PYTHONDONTWRITEBYTECODE": "",
            "OMP_NUM_THREADS": "1",
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            **dict(env),
        }
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        options = {"cwd": self.folder, "env": environment, "text": True, "start_new_session": True}
        with subprocess.Popen(list(map(str, command)), **streams, **options) as process:
            try:
                output = process.communicate(timeout=DEADLINE)[0]
            except subprocess.TimeoutExpired:
                # A launcher ends its ranks, which have left its group, only if it is asked to.
                os.killpg(process.pid, signal.SIGTERM)
                pytest.fail(f"timed out:\n{process.communicate(timeout=DEADLINE)[0]}")
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == status, output
        return output

    def launch(self, launcher, ranks, *script, **options):
        """Runs a script under a real launcher, on loopback."""
        if launcher == "torchrun":
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port = listener.getsockname()[1]
            words = [self.python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            words += ["--master-addr=127.0.0.1", f"--master-port={port}"]
            return self.run(*words, *script, torch=True, **options)
        if launcher == "open_mpi":
            # It listens on loopback only if there is no other interface.
            words = ["unshare", "--map-root-user", "--net"]
            if run(*words, "true").returncode:
                pytest.skip("this user cannot make a network namespace")
            words += [self.python, "on_loopback.py", tool("OXCCL_TEST_OPEN_MPI") / "bin/mpirun"]
            words += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        else:
            words = [tool("OXCCL_TEST_MPICH") / "bin/mpirun", "-launcher", "fork"]
            words += ["-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
        return self.run(*words, "-n", ranks, self.python, *script, **options)

    def check(self, job, gpus=0, **options):
        """Runs a script of `jobs`, and requires each check in it to pass."""
        simulator = [self.built / "gpusim", "--gpus", gpus, "--"] if gpus else []
        output = self.run(*simulator, self.python, job, **options)
        checks = re.findall(r"^def check_(\w+)", (self.folder / job).read_text(), re.MULTILINE)
        assert checks
        assert re.findall(r"^passed (\w+)", output, re.MULTILINE) == checks, output


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("installed"))


@pytest.fixture
def root():
    return ROOT
