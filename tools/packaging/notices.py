"""Gathers the notices of the third-party code in the wheel from what it is built of."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

LICENCE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
RULE = "\n\n" + "=" * 100 + "\n"
PREFACE = """Third-party notices

oxccl itself is under MIT OR Apache-2.0. Its binaries also hold code from these sources:

- The Rust crates below. Where a crate offers a choice of licences, all of them are shown.
- Rust's standard library, under MIT OR Apache-2.0. COPYRIGHT-library.html has its notices.
- In a manylinux wheel, LLVM's C++ library, under Apache-2.0 WITH LLVM-exception.
- Inline functions of NVIDIA's cuda_fp16.h and cuda_bf16.h, compiled into the kernels.

The sizes and protocols of the built-in registry are those that Microsoft's msccl-tools chose."""


def output(*command: str) -> str:
    return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()


def linked_crates(packages: Iterable[str]) -> list[dict[str, Any]]:
    """Leaves out the workspace's own, and those that run only in builds or tests."""
    platform = f"--filter-platform={output('rustc', '--print=host-tuple')}"
    options = ["--format-version=1", "--locked", "--features=oxccl-python/module", platform]
    metadata = json.loads(output("cargo", "metadata", *options))
    crates = {crate["id"]: crate for crate in metadata["packages"]}
    needs = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    pending = [key for key, crate in crates.items() if crate["name"] in packages]
    linked = set()
    while pending:
        key = pending.pop()
        if key not in linked and all(
            "proc-macro" not in it["kind"] for it in crates[key]["targets"]
        ):
            linked.add(key)
            pending += [n["pkg"] for n in needs[key] if any(not k["kind"] for k in n["dep_kinds"])]
    return [crates[key] for key in sorted(linked) if crates[key]["source"]]


def write(folder: Path, packages: Iterable[str], nvidia_wheels: Path | None) -> None:
    # Many crates have the same text, which then appears once.
    holders: dict[str, list[str]] = {}
    for crate in linked_crates(packages):
        root = Path(crate["manifest_path"]).parent
        files = [
            it for it in sorted(root.rglob("*")) if LICENCE_FILE.match(it.name) and it.is_file()
        ]
        if not files:
            raise SystemExit(f"error: the crate {crate['name']} comes without its licence")
        for file in files:
            holder = f"{crate['name']} {crate['version']} ({crate['license']})"
            text = file.read_text(encoding="utf-8").strip()
            holders.setdefault(text, []).append(f"{holder}: {file.relative_to(root)}")
    if nvidia_wheels:
        header = (nvidia_wheels / "cuda_runtime/include/cuda_fp16.h").read_text(encoding="utf-8")
        holders[header[: header.index("*/") + 2]] = ["NVIDIA's CUDA headers"]

    sections = ["\n".join(names) + "\n\n" + text for text, names in holders.items()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "THIRD-PARTY.txt").write_text(
        RULE.join([PREFACE, *sections]) + "\n", encoding="utf-8"
    )
    toolchain = Path(output("rustc", "--print=sysroot"))
    for page in toolchain.glob("share/doc/*/COPYRIGHT-library.html"):
        shutil.copy(page, folder)
