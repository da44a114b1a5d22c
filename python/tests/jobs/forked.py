"""Runs a script's `check_` functions on ranks that are forked from it, so imports are paid once."""

import contextlib
import faulthandler
import os
import re
import signal
import sys
import tempfile


def run(ranks, setting):
    """Each check gets what `setting(rank)` gives. The ranks see the variables that srun sets."""
    checks = {n: f for n, f in vars(sys.modules["__main__"]).items() if n.startswith("check_")}
    os.environ.update(SLURM_JOB_ID=str(os.getpid()), SLURM_STEP_ID="0")
    os.environ.update(SLURM_STEP_NUM_TASKS=str(ranks), SLURM_STEP_TASKS_PER_NODE=str(ranks))
    # A store's file from an earlier run would give Gloo the addresses of dead ranks.
    os.chdir(tempfile.mkdtemp(dir=os.getcwd()))
    children = set()
    for rank in range(ranks):
        if child := os.fork():
            children.add(child)
            continue
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        # A job that passes its deadline gets this signal, and its stacks then show where it hung.
        faulthandler.register(signal.SIGTERM, chain=True)
        given = setting(rank)
        for name, check in checks.items():
            check(given)
            if rank == 0:
                # Another rank may be in the middle of a line.
                os.write(1, f"\npassed {name.removeprefix('check_')}\n".encode())
        sys.exit()
    while children:
        child, status = os.wait()
        children.remove(child)
        if status:
            for other in children:
                os.kill(other, signal.SIGKILL)
            sys.exit(f"a rank ended with the wait status {status}")


@contextlib.contextmanager
def raises(kind, pattern=""):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{error!r} lacks {pattern!r}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")
