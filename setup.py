"""Puts what Cargo builds into the wheel, laid out as `make install` does it."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent
MODULE = "oxccl._native"
PACKAGES = ("oxccl", "oxccl-cli", "oxccl-net-ib", "oxccl-preload", "oxccl-python")
# Other packages bring some of these, but it takes all to compile the kernels.
COMPILER = (
    "cuda_nvcc/bin/ptxas",
    "cuda_nvrtc/lib/libnvrtc.so.12",
    "nvfatbin/lib/libnvfatbin.so.12",
)
BINARIES = {
    "liboxccl.so": "lib/libnccl.so.2",
    "liboxccl_net_ib.so": "lib/liboxccl_net_ib.so",
    "liboxccl_preload.so": "lib/liboxccl_preload.so",
    "liboxccl_python.so": "_native.abi3.so",
    "oxccl": "bin/oxccl",
}
# The loader looks for the library beside a link to its filter, where that link may have its name.
FILTER_START = r"""#include <stdio.h>
#include <stdlib.h>
static void fail(void) {
  fputs("oxccl: libnccl.so.2 must link to the file of that name, not libnccl.so\n", stderr);
  abort();
}
"""


def nvidia_wheels() -> Path | None:
    """The folder of the wheels that compile the kernels, unless the user has named an nvcc."""
    if named := os.environ.get("OXCCL_NVRTC"):
        return Path(named)
    required = (Path(folder, "nvidia") for folder in sys.path)
    whole = (it for it in required if all((it / name).is_file() for name in COMPILER))
    return None if os.environ.get("NVCC") else next(whole, None)


def build_with_cargo() -> Path:
    """Returns the folder of the results."""
    if not shutil.which("cargo"):
        sys.exit("error: building oxccl needs Rust's `cargo`, which is not on PATH")
    target = ROOT / (os.environ.get("CARGO_TARGET_DIR") or "target")
    environment = {**os.environ, "CARGO_TARGET_DIR": str(target), "PYO3_PYTHON": sys.executable}
    if wheels := nvidia_wheels():
        environment["OXCCL_NVRTC"] = str(wheels)
    command = ["cargo", "build", "--release", "--locked", "--features=oxccl-python/module"]
    command += [f"--package={package}" for package in PACKAGES]
    if subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode:
        sys.exit("error: Cargo could not build oxccl")
    return target / "release"


def write_filter(library: Path, output: Path) -> None:
    """A wheel cannot hold the usual link from `libnccl.so`, so that is an ELF filter.

    It shows the linker the library's symbols, and the loader takes them from the library itself.
    """
    listing = subprocess.check_output(["nm", "-DP", "--defined-only", library], text=True)
    names = (line.split()[0] for line in listing.splitlines())
    source = FILTER_START + "".join(f"void {name}(void) {{ fail(); }}\n" for name in names)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", str(output)]
    command.append(f"-Wl,-soname,{library.name},--filter,$ORIGIN/{library.name}")
    subprocess.run(command, input=source, text=True, check=True)


class BuildWithCargo(build_ext):
    def run(self) -> None:
        # `make wheel` has built everything already.
        built = ROOT / (os.environ.get("OXCCL_BUILT") or build_with_cargo())
        package = Path(self.get_ext_fullpath(MODULE)).parent

        def vacant(name: str) -> Path:
            # In a checkout it may be a link into the build.
            (package / name).unlink(missing_ok=True)
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            return package / name

        for source, name in BINARIES.items():
            copy = shutil.copy(built / source, vacant(name))
            if shutil.which("strip"):
                subprocess.run(["strip", "--strip-debug", copy], check=True)
        for header in ROOT.glob("include/*.h"):
            shutil.copy(header, vacant(f"include/{header.name}"))
        for script in ROOT.glob("tools/packaging/*.cmake"):
            shutil.copy(script, vacant(f"lib/cmake/NCCL/{script.name}"))
        write_filter(package / "lib/libnccl.so.2", vacant("lib/libnccl.so"))
        # A wheel does not know where it will be.
        description = (ROOT / "tools/packaging/nccl.pc.in").read_text()
        vacant("lib/pkgconfig/nccl.pc").write_text("prefix=${pcfiledir}/../..\n" + description)
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "examples", package / "examples", ignore=caches, dirs_exist_ok=True)
        notices = runpy.run_path(str(ROOT / "tools/packaging/notices.py"))
        notices["write"](package / "licenses", PACKAGES, nvidia_wheels())


setup(
    ext_modules=[Extension(MODULE, sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildWithCargo},
)
