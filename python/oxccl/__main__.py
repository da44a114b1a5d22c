"""The `oxccl` command, which is a program in this package's `bin`."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these, and the command and its children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "bin/oxccl")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
