"""`init_plans`, and what the library then picks."""

import os
import sys

import pytest

import oxccl
from oxccl import Collective, init_plans, registry
from oxccl.lang import Buffer, chunk
from oxccl.lang.topologies import fully_connected
from oxccl.registry import _entries
from oxccl.registry._sizes import parse_size


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(_entries, "_registered", [])
    monkeypatch.setattr(os, "environ", {**os.environ, "OXCCL_DEVICE": "host"})
    for name in ("OXCCL_MACHINE", "OXCCL_PLANS", "NCCL_ALGO"):
        os.environ.pop(name, None)
    _entries._load_packages.cache_clear()


@pytest.fixture
def ring_file(examples):
    return examples.parent / "plans/allreduce_ring_4.xml"


@pytest.fixture
def runs(command):
    """What the library would run on four ranks of one host."""

    def explain(collective, size, **variables):
        words = ("plans", "explain", collective, "-n", "4", "--bytes", str(size))
        output = command(*words, env=variables).stdout
        return next(line for line in output.splitlines() if line.startswith("runs: "))[6:]

    return explain


def plans(choices):
    return [(choice.plan, choice.sizes.start) for choice in choices]


def test_built_in_plans_need_only_the_machine_type(capsys):
    assert plans(init_plans("ndv2", 2, (Collective.alltoall, "1MB"))) == [
        ("ndv2-alltoall-relay", 10**6)
    ]
    assert capsys.readouterr().err == (
        "oxccl: on ndv2, alltoall from 1 MB: ndv2-alltoall-relay, Simple\n"
    )
    assert (os.environ["OXCCL_MACHINE"], os.environ.get("OXCCL_PLANS")) == ("ndv2", None)
    assert plans(init_plans("NDv4", 64, ("all_to_all", ("1KB", None)))) == [
        (None, 0),
        ("ndv4-alltoall-twostep-ll128", 10**6),
        ("ndv4-alltoall-threestep", 32 * 10**6),
    ]
    assert plans(init_plans("ndv2", 1, ("alltoall", "1MB"))) == [(None, 0)]


def test_the_library_follows_priorities_and_then_the_order_of_registration(runs, ring_file):
    def offer(name, sizes, priority, protocol="Simple"):
        def generate(machines):
            return ring_file.read_text()

        generate.__name__ = name
        options = {"sizes": sizes, "priority": priority, "protocol": protocol}
        registry.register_synthesis_plan("allreduce", "mine", **options)(generate)

    offer("high", ("1KiB", "2KiB"), 5, "LL")
    offer("early", (0, "8KiB"), 0)
    offer("late", ("4KiB", "16KiB"), 0)
    registry.register_ef_file(ring_file, "allreduce", ["mine"], 1, ("1MiB", None), priority=-3)
    expected = [("early", 0), ("high", 1024), ("early", 2048), ("late", 4096), (None, 16384)]
    choices = init_plans("mine", 1, ("allreduce", (0, None)))
    assert plans(choices) == [*expected, (ring_file.name, 2**20)]
    assert [runs("allreduce", size) for size in (512, 1024, 2048, 4096, 2**20)] == [
        "early.xml, Simple",
        "high.xml, LL",
        "early.xml, Simple",
        "late.xml, Simple",
        f"{ring_file.name}, Simple",
    ]
    assert runs("allreduce", 16384).startswith("builtin:")


def test_auto_leaves_the_type_to_the_library_and_makes_only_what_is_asked_for(runs):
    @registry.register_msccl_program(fully_connected(4), "allgather", "ndv5", inplace=True)
    def direct(program, machines):
        for rank in range(program.num_ranks):
            for peer in range(program.num_ranks):
                chunk(rank, Buffer.output, rank).copy(peer)

    @registry.register_synthesis_plan("allgather", "ndv5", sizes=("1GB", None))
    @registry.register_synthesis_plan("allgather", "ndv5", machines=lambda count: count > 1)
    @registry.register_synthesis_plan("reduce_scatter", "ndv5")
    def unwanted(machines):
        raise AssertionError

    assert plans(init_plans("auto", 1, ("allgather", 4096))) == [("direct", 0)]
    assert "OXCCL_MACHINE" not in os.environ
    assert runs("allgather", 4096, OXCCL_MACHINE="ndv5") == "direct.xml, Simple"
    assert runs("allgather", 4096).startswith("builtin:")
    os.environ["OXCCL_MACHINE"] = "ndv2"
    assert plans(init_plans("auto", 1, ("allgather", 4096))) == [(None, 0)]


def test_a_list_of_algorithms_is_made_to_allow_plans(runs, ring_file):
    registry.register_ef_file(ring_file, "allreduce", "mine", 1)
    os.environ["NCCL_ALGO"] = "^Tree;allreduce:Ring;reduce:msccl"
    init_plans("mine", 1, ("allreduce", 4096))
    assert os.environ["NCCL_ALGO"] == "^Tree;allreduce:Ring,MSCCL;reduce:msccl"
    assert runs("allreduce", 4096) == f"{ring_file.name}, Simple"


def test_a_bad_plan_is_refused_and_changes_nothing(ring_file):
    registry.register_ef_file(ring_file, "alltoall", "mine", 1)
    with pytest.raises(ValueError, match="is for allreduce, not alltoall"):
        init_plans("mine", 1, ("alltoall", 64))

    @registry.register_synthesis_plan("allreduce", "mine")
    def broken(machines):
        return ring_file.read_text().replace('"rrs"', '"rcs"')

    with pytest.raises(ValueError, match="the plan broken is refused: "):
        init_plans("mine", 1, ("allreduce", 64))
    assert not {"OXCCL_MACHINE", "OXCCL_PLANS"} & set(os.environ)


def test_another_package_registers_through_an_entry_point(tmp_path, monkeypatch, ring_file):
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text("[oxccl.plans]\na = theirs:offer")
    (tmp_path / "theirs.py").write_text(
        "from oxccl.registry import register_ef_file\n"
        "def offer(): register_ef_file('theirs.xml', 'allreduce', 'mine', 1, ('1KB', None))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry.register_ef_file(ring_file, "allreduce", "mine", 1)
    assert plans(init_plans("mine", 1, ("allreduce", "1MB"))) == [(ring_file.name, 0)]
    del sys.modules["theirs"]
    table = " ".join(registry.tabulate_plans().split())
    assert "| mine | allreduce | 1 | from 1 KB | Simple | 0 | theirs.xml |" in table
    assert "| ndv2 | alltoall | 2- | from 1 MB | Simple | 0 | ndv2-alltoall-relay |" in table
    assert "| 8,16,32,64 | from 1 MB to below 32 MB | LL128 |" in table


def test_it_answers_to_msccls_names_and_cleans_up(lang, tmp_path, ring_file):
    (tmp_path / "job.py").write_text(
        "import os, msccl\n"
        "from msccl.autosynth.registry import register_ef_file\n"
        f"register_ef_file({str(ring_file)!r}, 'allreduce', 'ndv2', 2)\n"
        "msccl.init('ndv2', 2, (msccl.Collective.alltoall, ('1MB')), ('allreduce', 8))\n"
        "if os.fork() == 0: raise SystemExit\n"
        "os.wait()\n"
        "assert os.path.exists(os.environ['OXCCL_PLANS'])\n"
        "print(os.environ['OXCCL_PLANS'])\n"
    )
    result = lang(tmp_path / "job.py")
    assert result.returncode == 0, result.stderr
    assert "ndv2-alltoall-relay" in result.stderr
    assert not os.path.exists(result.stdout.strip())


def test_sizes_and_arguments():
    sizes = ["512B", "1KB", " 1.5 mb", "2MiB", "1G", "3 bytes", 7, 1e6]
    assert [parse_size(size) for size in sizes] == [512, 1000, 1500000, 2**21, 10**9, 3, 7, 10**6]
    for machines, request, cause in [
        (0, ("allreduce", 1), "num_machines is 0"),
        (1, "allreduce", "'allreduce' is not a pair"),
        (1, ("allsum", 1), "unknown collective 'allsum'"),
        (1, ("allreduce", "big"), "'big' is not a size"),
        (1, ("allreduce", -1), "-1 is not a size"),
        (1, ("allreduce", ("2MB", "1MB")), "there is no size from '2MB'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            init_plans("ndv4", machines, request)
    with pytest.raises(ValueError, match="machine_type is blank"):
        init_plans(" ", 1)
    assert not hasattr(oxccl, "init")
