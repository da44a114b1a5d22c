"""The API, in this process."""

import inspect
import re
from xml.etree import ElementTree

import pytest

from oxccl.lang import (
    XML,
    Buffer,
    Check,
    Chunk,
    MSCCLProgram,
    ProgramError,
    ReduceChunk,
    ThreadblockPolicy,
    chunk,
    topologies,
)
from oxccl.lang.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Gather,
    Reduce,
    ReduceScatter,
    Scatter,
)
from oxccl.lang.routines import allgather_ring_inplace, allreduce_ring_inplace

IN, OUT = Buffer.input, Buffer.output
PAIR, SUM = topologies.line(2), AllReduce(2, 1, True)


def program(collective, instances=1, **options):
    topology = options.pop("topology", topologies.fully_connected(collective.num_ranks))
    return MSCCLProgram("test", topology, collective, instances, **options)


def here():
    return __file__, inspect.currentframe().f_back.f_lineno


def types(xml, rank):
    gpu = ElementTree.fromstring(xml).findall("gpu")[rank]
    return [" ".join(step.get("type") for step in block) for block in gpu]


class Shift(Collective):
    """Every rank but the first gets the input of the one before."""

    def init_buffers(self):
        return [{IN: [Chunk(r, 0, r + 1, 0)], OUT: [None]} for r in range(self.num_ranks)]

    def check(self, prog):
        wrong = 0
        for rank in range(1, self.num_ranks):
            if prog.buffers[rank][OUT][0] != Chunk(rank - 1, 0):
                print("rank", rank, "wants its neighbour's")
                wrong += 1
        return not wrong


def test_both_apis_give_the_same_plan():
    with program(AllReduce(2, 1, True)) as new:
        chunk(1, IN, 0).reduce(chunk(0, IN, 0), ch=1).copy(0, ch=1)
    with program(AllReduce(2, 1, True)) as old:
        chunk(0, IN, 0).reduce(1, IN, 0, ch=1).send(0, IN, 0, ch=1)
    with program(AllReduce(2, 1, True)) as named:
        chunk(0, IN, 0).reduce(dst=1, buffer=IN, index=0, ch=1).send(dst=0, ch=1)
    assert new.generate_xml() == old.generate_xml() == named.generate_xml()
    assert types(new.generate_xml(), 1) == ["rrcs"]


def test_a_ring_is_fused_unless_told_not_to():
    for fusion, expected in [(True, ["s rrs rrcs rcs r"]), (False, ["r r rrc rrc", "s s s s"])]:
        with program(AllReduce(3, 3, True), instr_fusion=fusion) as ring:
            allreduce_ring_inplace(3)
        blocks = types(ring.generate_xml(), 0)
        assert (
            blocks if fusion else sorted(" ".join(sorted(b.split())) for b in blocks)
        ) == expected


def test_references_split_group_and_know_their_chunks():
    with program(AllToAll(2, 2, False)):
        whole = chunk(1, IN, 0, 4)
        low, high = whole.split(2)
        assert (high.rank, high.buffer, high.index, high.size) == (1, IN, 2, 2)
        assert high.group(low) == whole
        assert (low.copy(0, "pile").index, high.copy(0, "pile").index) == (0, 2)
        piled = chunk(0, "pile", 1, 2)
        assert (piled.get_origin_rank(), piled.get_origin_index()) == (1, 1)
        assert [piled.get_dst_rank(at) for at in (0, 1)] == [0, 1]
        assert [piled.get_dst_index(at) for at in (0, 1)] == [3, 2]
        assert chunk(0, OUT, 0) is None
        assert chunk(0, "pile", 4) is None


def test_in_place_a_destination_is_named_as_the_sender_names_it(verify):
    with program(AllGather(2, 1, True)) as gather:
        assert chunk(1, IN, 0) == chunk(1, OUT, 1)
        assert chunk(1, IN, 0).copy(0, IN, 0) == chunk(0, OUT, 1)
        chunk(0, IN, 0).copy(1)
    assert verify(gather.generate_xml()) == "ok (allgather, 2 ranks, in place, Simple)"


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", [Broadcast, Scatter, Gather, Reduce])
def test_rooted_collectives(verify, kind, inplace):
    with program(kind(3, 1, inplace, root=1), instances=2) as rooted:
        for rank in (1, 0, 2):
            if kind in (Broadcast, Scatter):
                chunk(1, IN, rank if kind is Scatter else 0).copy(rank, OUT, 0)
            elif kind is Gather or rank == 1:
                chunk(rank, IN, 0).copy(1, OUT, chunk(rank, IN, 0).get_dst_index())
            else:
                chunk(1, OUT, 0).reduce(chunk(rank, IN, 0))
    assert verify(rooted.generate_xml()).startswith(f"ok ({kind.name}, 3 ranks, root 1")


def test_a_subclass_of_a_standard_collective_stays_standard(verify):
    class Mine(ReduceScatter):
        def init_buffers(self):
            return super().init_buffers()

    with program(Mine(2, 1, True)) as scatter:
        for rank in range(2):
            chunk(rank, OUT, 0).reduce(chunk(1 - rank, IN, rank))
    assert verify(scatter.generate_xml()) == "ok (reducescatter, 2 ranks, in place, Simple)"


def test_a_wrong_result_is_blamed_on_its_line(capsys):
    with program(AllReduce(3, 1, True)) as short:
        total, line = chunk(0, IN, 0).reduce(chunk(1, IN, 0)), here()
        total.copy(1).copy(2)
        assert not Check()
        with pytest.raises(ProgramError) as refused:
            XML()
    assert refused.value.place == line
    assert refused.value.message == (
        "rank 0's output[0] ends up holding rank 0's input[0] + rank 1's input[0], but should hold "
        "the sum of every rank's input[0]: rank 2's input[0] is missing"
    )
    assert "total, line = chunk(0, IN, 0)" in str(refused.value)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("should hold")) == ("", 3)
    assert short.buffers[2][IN][0] == ReduceChunk([Chunk(1, 0), Chunk(0, 0)])


def test_a_custom_check_is_blamed_on_the_line_that_wrote_what_it_read():
    with program(Shift(3, 1, False)) as shift:
        chunk(0, IN, 0).copy(1, OUT, 0)
        _, line = chunk(0, IN, 0).copy(2, OUT, 0), here()
    with pytest.raises(ProgramError) as refused:
        shift.generate_xml()
    assert refused.value.place == line
    assert refused.value.message == (
        "the collective's check fails: rank 2 wants its neighbour's "
        "(rank 2's output[0] holds Chunk(0, 0))"
    )


def test_a_result_in_the_input_counts_only_in_place(verify):
    class IntoInput(Shift):
        def check(self, prog):
            return prog.buffers[1][IN][0] == Chunk(0, 0)

    def xml(inplace):
        with program(IntoInput(2, 1, inplace)) as into:
            chunk(0, IN, 0).copy(1)
        return into.generate_xml()

    assert verify(xml(inplace=True)) == "ok (custom, 2 ranks, in place, Simple)"
    with pytest.raises(ProgramError, match="only the output reaches the caller"):
        xml(inplace=False)


@pytest.mark.parametrize(
    ("output_first", "cause"),
    [
        (True, "only the output reaches"),
        (False, "rank 1's output\\[0\\], which holds something else"),
    ],
)
def test_a_result_in_the_input_is_not_lost_to_the_output(output_first, cause):
    class Both(Shift):
        def check(self, prog):
            return prog.buffers[1][IN][0] == Chunk(0, 0) and prog.buffers[1][OUT][0] == Chunk(2, 0)

    with program(Both(3, 1, True)) as both:
        moves = [(0, IN), (2, OUT)]
        for sender, buffer in reversed(moves) if output_first else moves:
            chunk(sender, IN, 0).copy(1, buffer, 0)
    with pytest.raises(ProgramError, match=cause):
        both.generate_xml()


def test_a_custom_result_travels_with_the_plan(verify):
    with program(Shift(3, 1, False), instances=2) as shift:
        for rank in range(2):
            chunk(rank, IN, 0).copy(rank + 1, OUT, 0)
    xml = shift.generate_xml()
    assert verify(xml) == "ok (custom, 3 ranks, out of place, Simple)"
    edited = xml.replace('type="s" srcbuf="i" srcoff="1"', 'type="s" srcbuf="i" srcoff="0"', 1)
    assert re.match(
        r"wrong .* leaves rank 0's i\[0\] in o\[1\], .* rank 0's i\[1\]", verify(edited)
    )


def test_a_custom_plan_is_in_place_only_if_that_keeps_its_meaning(verify, capsys):
    for senders, placement in [([1, 0], "in place"), ([0, 1], "out of place")]:
        with program(Shift(3, 1, True)) as shift:
            for rank in senders:
                chunk(rank, IN, 0).copy(rank + 1, OUT, 0)
        assert verify(shift.generate_xml()) == f"ok (custom, 3 ranks, {placement}, Simple)"
        assert ("warning" in capsys.readouterr().err) == (placement == "out of place")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: chunk(3, IN, 0), "there is no rank 3: the program has 3 ranks"),
        (lambda: chunk(-1, IN, 0), "the rank is -1, which is negative"),
        (
            lambda: chunk(0, IN, 1, 2),
            "rank 0's input[1:3] is out of bounds: the input has 2 chunks",
        ),
        (lambda: chunk(0, IN, 0, 0), "rank 0's input[0:0] has no chunks"),
        (lambda: chunk(0, IN, 0).copy(2), "the topology has no link from rank 0 to rank 2"),
        (lambda: chunk(0, IN, 0).copy(1, OUT), "a destination in Buffer.output needs an index"),
        (lambda: chunk(0, IN, 0).copy(1, "far", 1 << 30), "passes the limit of 16777216 chunks"),
        (lambda: chunk(0, IN, 0).copy(1, ch=256), "there is no channel 256"),
        (lambda: chunk(0, IN, 0).reduce(1, OUT, 0), "rank 1's output[0] holds nothing, but what"),
        (lambda: chunk(0, IN, 0).reduce(chunk(1, OUT, 0)), "with None, which chunk() gives"),
        (lambda: chunk(0, IN, 0).reduce(chunk(1, IN, 0, 2)), "differ in size"),
        (lambda: chunk(0, OUT, 1).copy(1), "rank 0's output[1] holds nothing, but .copy needs"),
        (lambda: chunk(0, IN, 0, 2).split(3), "does not split into 3 equal parts"),
        (lambda: chunk(0, IN, 0, 2).split(0), "does not split into 0 equal parts"),
        (lambda: chunk(0, IN, 0).group(chunk(1, IN, 1)), "are not in one buffer"),
        (lambda: chunk(0, IN, 0, 2).copy(0, "s").copy(0, "s", 1), "partly overlap"),
        (lambda: chunk(0, IN, 0).reduce(1).get_dst_rank(), "so it has no one origin"),
        (lambda: MSCCLProgram("", PAIR, SUM, 1, "ll"), "expected Simple, LL or LL128"),
        (lambda: MSCCLProgram("", topologies.dgx1(), SUM, 1), "the topology has 8"),
        (lambda: MSCCLProgram("", PAIR, Collective(2, 1, True), 1), "must define it"),
    ],
)
def test_a_mistake_is_refused_on_its_line(mistake, message):
    line = topologies.line(3)
    with pytest.raises(ProgramError) as refused, program(AllReduce(3, 2, False), topology=line):
        mistake()
    assert message in refused.value.message
    assert refused.value.place == (__file__, mistake.__code__.co_firstlineno)


def test_clashing_thread_blocks_name_both_lines():
    with program(Broadcast(3, 1, True), threadblock_policy=ThreadblockPolicy.manual) as clash:
        _, first = chunk(0, IN, 0).copy(1, sendtb=4), here()
        _, second = chunk(0, IN, 0).copy(2, sendtb=4), here()
    with pytest.raises(ProgramError, match="block 4 of rank 0 cannot send to rank 2") as refused:
        clash.generate_xml()
    assert (refused.value.place, refused.value.conflict) == (second, first)


def test_routines_keep_to_their_ranks():
    with program(AllGather(6, 1, True)) as halves:
        allgather_ring_inplace(3, gpu_offset=3, index_offset=3)
    assert halves.buffers[4][OUT] == [None] * 3 + [Chunk(rank, 0) for rank in (3, 4, 5)]


@pytest.mark.parametrize("shape", ["fully_connected", "hub_and_spoke", "ring", "line", "star"])
def test_a_topology_past_the_limit_is_refused_before_it_is_built(shape):
    build = getattr(topologies, shape)
    with pytest.raises(ProgramError, match="4097 ranks passes the limit of 4096"):
        build(4097)
    with pytest.raises(ProgramError, match="4100 ranks passes the limit of 4096"):
        topologies.distributed_hub_and_spoke(build(4), 1025, 1)


def test_topologies():
    machines = topologies.distributed_hub_and_spoke(topologies.dgx1(), 2, remote_bw=3)
    assert machines.links[9] == [3] * 8 + [2, 0, 1, 2, 0, 1, 0, 0]
    assert [sum(row) for row in topologies.dgx1().links] == [6] * 8
    assert [sum(row) for row in topologies.amd8().links] == [38] * 8
    assert len(machines.switches) == 4
    assert list(topologies.ring(5).sources(0)) == [1, 4]
    assert list(topologies.star(4).destinations(2)) == [0]
    one_way = topologies.Topology("one way", [[0, 0], [2, 0]])
    assert topologies.reverse_topology(one_way).links == [[0, 2], [0, 0]]
    table = (
        "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\x1b[0m\r\n"
        "GPU0\t X \tNV2\tSYS\tPIX\t0-7\r\nGPU1\tNV2\t X \tNV12\tSYS\t0-7\r\n"
        "GPU2\tSYS\tNV12\t X \tSYS\t0-7\r\nNIC0\tPIX\tSYS\tSYS\t X \r\n\r\nLegend:\r\n  X = Self\r\n"
    )
    assert topologies.nvlink_only(table).links == [[0, 2, 0], [2, 0, 12], [0, 12, 0]]
