import re
import signal

import pytest

WHO_IS_NCCL = "import ctypes; print(hasattr(ctypes.CDLL('libnccl.so.2'), 'oxcclBarrier'))"


@pytest.fixture
def prefix(installed):
    found = installed.run(installed.python, "-c", "import oxccl; print(oxccl.PREFIX)").strip()
    assert found.startswith(str(installed.folder))
    return installed.folder / found


def test_the_package_is_typed(prefix):
    assert (prefix / "py.typed").exists() and (prefix / "_native.pyi").exists()


def test_the_command_verifies_and_runs_a_compiled_plan(installed, examples):
    plan = installed.folder / "ring.xml"
    program = examples / "ring_allreduce.py"
    plan.write_text(installed.run(installed.python, "-m", "oxccl.lang", program, "4"))
    assert "ring.xml: ok" in installed.run("bin/oxccl", "verify", "ring.xml")
    bench = ["bin/oxccl", "bench", "allreduce", "-n", 4, "--plan", plan, "-b", "4K", "-e", "4K"]
    assert "ring.xml" in installed.run(*bench, env={"OXCCL_DEVICE": "host"})


def test_the_command_preloads_the_wheels_library(installed, prefix):
    script = 'echo "$LD_PRELOAD"; grep SigIgn /proc/$$/status'
    preloads, _, ignored = installed.run("bin/oxccl", "run", "--", "sh", "-c", script).split()
    assert preloads == f"{prefix}/lib/liboxccl_preload.so:{prefix}/lib/libnccl.so.2"
    assert ignored == installed.run("sh", "-c", script).split()[-1]


def test_the_command_finds_the_infiniband_plugin(installed, prefix):
    output = installed.run("bin/oxccl", "info", env={"LD_DEBUG": "files"})
    assert re.search(rf"calling init: {re.escape(str(prefix))}/\S*liboxccl_net_ib.so", output)


def test_a_c_program_builds_against_the_wheel(installed, prefix):
    source = "#include <oxccl.h>\nint main(void) { return oxcclGetLaunchInfo(0, 0, 0); }\n"
    (installed.folder / "client.c").write_text(source)
    env = {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig", "LD_LIBRARY_PATH": prefix / "lib"}
    flags = installed.run("pkg-config", "--cflags", "--libs", "nccl", env=env).split()
    installed.run("cc", "client.c", *flags, "-o", "client")
    installed.run("./client", env=env)


def test_the_link_name_loads_as_the_same_library(installed, prefix):
    script = """import ctypes, sys
for name in sys.argv[1:]:
    print(ctypes.cast(ctypes.CDLL(name).oxcclBarrier, ctypes.c_void_p).value)"""
    names = [prefix / "lib/libnccl.so", "libnccl.so.2", prefix / "lib/libnccl.so.2"]
    for order in (names, names[::-1]):
        assert len(set(installed.run(installed.python, "-c", script, *order).split())) == 1


def test_the_link_name_cannot_stand_for_the_library_and_says_so(installed, prefix, tmp_path):
    (tmp_path / "libnccl.so.2").symlink_to(prefix / "lib/libnccl.so")
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ncclGroupStart()"
    command = [installed.python, "-c", script, tmp_path / "libnccl.so.2"]
    assert "must link to the file of that name" in installed.run(*command, status=-signal.SIGABRT)


def test_a_source_build_takes_the_makefiles_compiler(root):
    def pins(name):
        return set(re.findall(r"nvidia-[\w-]+-cu12==[\d.]+", (root / name).read_text()))

    assert pins("pyproject.toml") == pins("Makefile") != set()


def test_preload_takes_nccls_name_and_an_import_does_not(installed):
    twice = f"import oxccl; oxccl.preload(); oxccl.preload(); {WHO_IS_NCCL}"
    assert installed.run(installed.python, "-c", twice) == "True\n"
    imported = "from oxccl import *; print(open('/proc/self/maps').read())"
    assert "libnccl" not in installed.run(installed.python, "-c", imported)


def test_preload_makes_the_symbols_global_even_after_the_librarys_first_use(installed):
    for use in ("pass", "oxccl.unique_id()"):
        script = f"import ctypes, oxccl; {use}; oxccl.preload(); ctypes.CDLL(None).oxcclBarrier"
        installed.run(installed.python, "-c", script)


EVERY_WAY = """import ctypes, subprocess, sys, oxccl
site, mode = sys.argv[1:]
sys.path.append(site)
if mode == "preload":
    oxccl.preload()
wheels_file, renamed = f"{site}/nvidia/nccl/lib/libnccl.so.2", f"{site}/renamed.so"
libc = ctypes.CDLL(None)
libc.dlopen.restype = ctypes.c_void_p
opened = [libc.dlopen(name.encode(), 2) for name in ("libnccl.so", wheels_file)]
libraries = [*(ctypes.CDLL(None, handle=handle) for handle in opened), ctypes.CDLL(renamed)]
libraries.append(ctypes.CDLL(f"{site}/libnccl-net.so"))
print(*(hasattr(it, "oxcclBarrier") for it in libraries), flush=True)
child = f"import ctypes; print(hasattr(ctypes.CDLL({renamed!r}), 'oxcclBarrier'))"
subprocess.run([sys.executable, "-c", child], check=True)"""


def test_preload_takes_other_names_and_paths_and_children(installed, tmp_path):
    (tmp_path / "nvidia/nccl/lib").mkdir(parents=True)
    for name in ("libnccl.so", "nvidia/nccl/lib/libnccl.so.2", "renamed.so", "libnccl-net.so"):
        soname = name if "net" in name else "libnccl.so.2"
        build = ["cc", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{soname}"]
        installed.run(*build, "-o", tmp_path / name)
    for mode, expected in (("plain", [False] * 5), ("preload", [True, True, True, False, True])):
        command = [installed.python, "-c", EVERY_WAY, tmp_path, mode]
        output = installed.run(*command, env={"LD_LIBRARY_PATH": tmp_path})
        assert output.split() == list(map(str, expected))


def test_preload_reaches_children_after_a_parent_replaced_the_preloads(installed, prefix):
    own = f"{prefix}/lib/liboxccl_preload.so:{prefix}/lib/libnccl.so.2"
    script = "import os, oxccl; oxccl.preload(); oxccl.preload(); print(os.environ['LD_PRELOAD'])"
    env = {"OXCCL_PRELOAD": own, "LD_PRELOAD": "libm.so.6"}
    assert installed.run(installed.python, "-c", script, env=env) == f"libm.so.6:{own}\n"


def test_preload_after_torch_says_that_it_is_too_late(installed):
    script = "import torch, oxccl; oxccl.preload()"
    assert "came too late" in installed.run(installed.python, "-c", script, torch=True, status=1)


def test_the_wheel_has_its_licences_and_the_notices_of_what_it_links(prefix):
    (own,) = prefix.parent.glob("oxccl-*.dist-info/licenses")
    assert {it.name for it in own.iterdir()} == {"LICENSE-APACHE", "LICENSE-MIT"}
    notices = (prefix / "licenses/THIRD-PARTY.txt").read_text(encoding="utf-8")
    # Paths in messages of panics show which crates' code is there.
    binaries = [prefix / "bin/oxccl", prefix / "_native.abi3.so", *prefix.glob("lib/*.so*")]
    path = re.compile(rb"registry/src/[^/]+/([\w-]+)-(\d+\.\d+\.\d+)/")
    crates = {b" ".join(it).decode() for file in binaries for it in path.findall(file.read_bytes())}
    assert crates and not [crate for crate in crates if f"\n{crate} (" not in notices]
    assert "Armin Biere" in notices and "WHATWG" in notices


def test_the_libraries_need_no_symbol_that_their_glibc_lacks(installed, prefix):
    """The linker leaves such a symbol without a version, which auditwheel lets pass."""
    for file in (prefix / "_native.abi3.so", *prefix.glob("lib/*.so*")):
        needed = re.findall(r"^(\S+) U", installed.run("nm", "-DP", file), re.MULTILINE)
        assert needed and not [it for it in needed if not re.search("@|^_?Py", it)], file
