"""What PyTorch's tools need of a backend, with three ranks."""

import gc
import time
import weakref
from datetime import timedelta

import forked
import torch
import torch._dynamo  # Each forked rank would import it again.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from forked import raises
from torch import nn
from torch.distributed import checkpoint, monitored_barrier
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.two_tensor import TwoTensor

BRIEF = timedelta(seconds=0.2)


def own(rank):
    return torch.full((3,), rank + 1.0)


def check_compiled_ddp_waits_for_a_late_rank(rank):
    model = nn.Linear(3, 1, bias=False)
    compiled = torch.compile(DistributedDataParallel(model), backend="eager")
    for _ in range(3):
        time.sleep(0.2 * (rank == 0))
        model.zero_grad()
        compiled(own(rank)).sum().backward()
    torch.testing.assert_close(model.weight.grad, torch.full((1, 3), 2.0))


def check_collectives_in_compiled_code(rank):
    def in_one_graph(tensor):
        dist.all_reduce(tensor)
        return functional.all_gather_tensor(tensor + rank, 0, dist.group.WORLD)

    def with_graph_breaks(tensor, received):
        works = dist.isend(tensor, (rank + 1) % 3), dist.irecv(received, (rank - 1) % 3)
        for work in works:
            work.wait()
        dist.all_reduce(received, async_op=True).wait()
        return received + 1

    compiled = torch.compile(in_one_graph, backend="aot_eager", fullgraph=True)
    assert compiled(own(rank)).tolist() == [6] * 3 + [7] * 3 + [8] * 3
    time.sleep(0.2 * (rank == 0))
    compiled = torch.compile(with_graph_breaks, backend="eager")
    assert compiled(own(rank), torch.empty(3)).tolist() == [7] * 3
    # Inductor emits this one, which reaches the group from C++ by another way.
    output, operators = torch.empty(9), torch.ops._c10d_functional
    operators.all_gather_into_tensor_out(own(rank), 3, dist.group.WORLD.group_name, out=output)
    assert operators.wait_tensor(output).tolist() == [1] * 3 + [2] * 3 + [3] * 3


def check_checkpoints(rank):
    model = nn.Linear(3, 1, bias=False)
    state = {"weight": torch.full((1, 3), 5.0)} if rank == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    checkpoint.async_save(model.state_dict(), checkpoint_id="like_gloo.checkpoint").result()
    checkpoint.load(state := {"weight": torch.zeros(1, 3)}, checkpoint_id="like_gloo.checkpoint")
    assert state["weight"].tolist() == model.weight.tolist() == [[5] * 3]


def each_kind_of_call(rank):
    dist.all_reduce(tensor := own(rank), dist.ReduceOp.MAX)
    assert tensor.tolist() == [3] * 3
    dist.broadcast(tensor := own(rank), 1, async_op=True).wait()
    assert tensor.tolist() == [2] * 3
    dist.all_gather_into_tensor(tensor := torch.empty(3), own(rank)[:1])
    assert tensor.tolist() == [1, 2, 3]
    dist.gather(own(rank), parts := [own(0) for _ in range(3)] if rank == 2 else None, 2)
    assert rank != 2 or torch.stack(parts)[:, 0].tolist() == [1, 2, 3]
    dist.all_to_all_single(tensor, own(rank), [1] * 3, [1] * 3)
    assert tensor.tolist() == [1, 2, 3]
    sent = dist.isend(own(rank), (rank + 1) % 3, tag=4)
    assert dist.recv(tensor, tag=4) == (rank - 1) % 3
    sent.wait()
    dist.barrier()


def check_the_profiler_sees_calls(rank):
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        each_kind_of_call(rank)
        dist.all_reduce(tensor := own(rank), dist._make_nccl_premul_sum(0.5))
        assert tensor.tolist() == [3] * 3
    shapes = {event.name: event.input_shapes for event in profile.function_events}
    for title in ("all_reduce", "broadcast", "gather", "all_to_all", "send", "recvAnySource"):
        assert shapes[f"oxccl:{title}"] == [[3]], (title, shapes)
    assert {"c10d::allreduce_", "c10d::send", "oxccl:barrier"} <= set(shapes)
    assert all(event.is_async for event in profile.function_events if "oxccl:" in event.name)


def check_modes_and_subclasses_see_calls(rank):
    with CommDebugMode() as mode:
        each_kind_of_call(rank)
    counts = {str(operator): count for operator, count in mode.get_comm_counts().items()}
    names = "allreduce_", "broadcast_", "_allgather_base_", "gather_", "alltoall_base_"
    assert counts == {f"c10d.{name}": 1 for name in names}, counts

    class Intercepting(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, operator, *_):
            raise LookupError(str(operator))

    with raises(LookupError, "c10d.allreduce_"):
        dist.all_reduce(Intercepting(own(rank), own(rank)))


def check_a_finished_call_frees_its_tensor_at_once(rank):
    gc.disable()
    with torch.autograd.profiler.profile():
        dist.all_reduce(tensor := own(rank), async_op=True).wait()
    dist.barrier()
    freed = weakref.ref(tensor)
    del tensor
    deadline = time.monotonic() + 30
    while freed() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    gc.enable()


def check_gloo_works_beside_it(rank):
    gloo = dist.new_group(backend="gloo")
    dist.all_reduce(tensor := own(rank), group=gloo)
    dist.all_gather(parts := [own(0) for _ in range(3)], tensor + rank, gloo, async_op=True).wait()
    assert torch.stack(parts)[:, 0].tolist() == [6, 7, 8]
    sent = dist.isend(tensor, (rank + 1) % 3, gloo)
    assert dist.recv(own(0), group=gloo) == (rank - 1) % 3
    sent.wait()
    dist.monitored_barrier(gloo)
    dist.all_reduce(tensor := own(rank).to_sparse(), group=gloo)
    assert tensor.to_dense().tolist() == [6] * 3
    # Gloo's threads take the GIL to free these tensors, so a call that held it would deadlock.
    alone, _ = dist.new_subgroups(1, backend="gloo")
    for _ in range(3000):
        dist.all_reduce(own(rank), group=alone, async_op=True)
    dist.barrier(alone)


def check_a_group_knows_its_backends_name(rank):
    assert dist.group.WORLD.name() == dist.new_group().name() == "oxccl"


def check_a_work_shows_its_failure(rank):
    work = dist.all_reduce(own(rank), async_op=True)
    assert work.wait() and work.is_success() and work.exception() is None
    doomed = dist.new_group()
    dist.barrier()  # A rank that was still joining would get the failure from `new_group`.
    work = dist.all_reduce(torch.ones(rank + 1), group=doomed, async_op=True)
    with raises((RuntimeError, ValueError)):
        work.wait()
    assert not work.is_success() and isinstance(work.exception(), Exception)


def check_lists_of_several_tensors(rank):
    world, options = dist.group.WORLD, dist.BroadcastOptions()
    world.allreduce(tensors := [own(rank), own(rank + 10)]).wait()
    assert torch.stack(tensors).tolist() == [[42] * 3] * 2
    options.rootRank, options.rootTensor = 2, 1
    world.broadcast(tensors := [own(rank), own(rank + 10)], options).wait()
    assert torch.stack(tensors).tolist() == [[13] * 3] * 2
    outputs = [[own(0) for _ in range(6)] for _ in range(2)]
    world.allgather(outputs, [own(rank), own(rank + 10)]).wait()
    assert [[part[0] for part in parts] for parts in outputs] == [[1, 11, 2, 12, 3, 13]] * 2
    # The shorter forms of the methods.
    world.reduce(tensor := own(rank), 1, dist.ReduceOp.MAX).wait()
    assert rank != 1 or tensor.tolist() == [3] * 3


def check_calls_are_counted(rank):
    before = dist.group.WORLD._get_sequence_number_for_group()
    dist.all_reduce(own(rank))
    dist.broadcast(own(rank), 0)
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 2


def check_splitting_and_merging(rank):
    if torch.__version__ < "2.15":  # There, the function serves only groups with a GPU.
        part = dist.group.WORLD.split_group([1] if rank == 1 else [0, 2])
    else:
        part = dist.split_group(split_ranks=[[0, 2], [1]])
    assert (part.rank(), part.size()) == [(0, 2), (0, 1), (1, 2)][rank]
    part.allreduce([tensor := own(rank)]).wait()
    assert tensor.tolist() == [2 if rank == 1 else 4] * 3
    whole = part.merge_remote_group(dist.FileStore("like_gloo.merged", 3), 3, timedelta(seconds=60))
    whole.allreduce([tensor := own(rank)]).wait()
    assert tensor.tolist() == [6] * 3


def check_a_timeout_can_be_changed_or_given_to_one_call(rank):
    changed, unchanged = dist.new_group(), dist.new_group()
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(BRIEF, changed)
    if rank == 0:
        with raises(RuntimeError, "timed out after 0.2 s"):
            dist.all_reduce(own(rank), group=changed)
        with raises(RuntimeError, "timed out after 0.2 s"):
            unchanged.allreduce(own(rank), timeout=BRIEF).wait()
    dist.barrier()


def check_a_monitored_barrier_names_who_is_absent(rank):
    groups = dist.new_group(), dist.new_group()
    monitored_barrier(groups[0])  # It was imported before the first group was made.
    if rank == 0:
        with raises(RuntimeError, "Ranks 1, 2 failed to pass monitoredBarrier"):
            dist.monitored_barrier(groups[0], BRIEF, wait_all_ranks=True)
    dist.barrier()
    if rank != 1:
        with raises(RuntimeError, "Rank 1 failed to pass"):
            dist.monitored_barrier(groups[1], BRIEF)
    dist.barrier()
    # A rank that comes late hears so too, and the group goes on.
    if rank == 1:
        with raises(RuntimeError, "Rank 1 failed to pass"):
            dist.monitored_barrier(groups[1], BRIEF)
    dist.monitored_barrier(groups[1])


def join(rank):
    store = dist.FileStore("like_gloo.store", 3)
    dist.init_process_group("oxccl", store=store, rank=rank, world_size=3)
    return rank


forked.run(3, join)
