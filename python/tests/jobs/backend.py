"""The torch.distributed backend, with three ranks. PyTorch finds it by the wheel's entry point."""

import contextlib
import copy
import functools
import gc
import itertools
import os
import pickle
import random
import signal
import threading
import time
import weakref
from datetime import timedelta
from unittest import mock

import forked
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from forked import raises
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

RANKS = range(3)
LARGE = 1 << 20  # Elements; more than a link holds.


def data(rank, shape=(6, 5), dtype=torch.float32):
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def each(*arguments):
    return [data(rank, *arguments) for rank in RANKS]


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def strided(tensor):
    return tensor.T.contiguous().T


def blocking(call, *arguments, **options):
    call(*arguments, **options)


def asynchronous(call, *arguments, **options):
    call(*arguments, async_op=True, **options).wait()


def check_all_reduce(rank):
    common = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    bitwise = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    cases = dict.fromkeys([torch.half, torch.bfloat16, torch.float, torch.double], common)
    cases |= dict.fromkeys([torch.bool, torch.uint8, torch.int16, torch.int64], common | bitwise)
    cases[torch.complex64] = {ReduceOp.SUM: torch.add}
    for run in (blocking, asynchronous):
        for dtype, operators in cases.items():
            for op, function in operators.items():
                for tensor in (own := data(rank, dtype=dtype), strided(own)):
                    run(dist.all_reduce, tensor, op)
                    same(tensor, functools.reduce(function, each((6, 5), dtype)))
        for op, factor in ((ReduceOp.AVG, 1 / 3), (dist._make_nccl_premul_sum(0.5), 0.5)):
            run(dist.all_reduce, tensor := data(rank), op)
            torch.testing.assert_close(tensor, sum(each()) * factor)
        run(dist.all_reduce, tensor := data(rank).to_sparse(1))
        same(tensor.to_dense(), sum(each()))
        run(dist.all_reduce, torch.empty(0))
        run(dist.all_reduce, tensor := strided(data(rank)).requires_grad_())
        same(tensor.detach(), sum(each()))
    dist.group.WORLD.allreduce(tensor := data(rank), ReduceOp.MAX).wait()
    same(tensor, torch.stack(each()).amax(0))


def check_the_other_collectives(rank):
    for run, layout in ((blocking, torch.clone), (asynchronous, strided)):

        def blank(*shape, layout=layout):
            return layout(torch.full(shape, -1.0))

        own, total = layout(data(rank)), sum(each())
        run(dist.broadcast, tensor := layout(data(rank)), 1)
        same(tensor, data(1))
        run(dist.reduce, tensor := layout(data(rank)), 2)
        same(tensor, total if rank == 2 else own)
        run(dist.all_gather_into_tensor, tensor := blank(18, 5), own)
        same(tensor, torch.cat(each()))
        run(dist.all_gather, parts := [blank(r, 5) for r in RANKS], own[:rank])
        same(parts, [data(r)[:r] for r in RANKS])
        run(dist.reduce_scatter_tensor, tensor := blank(2, 5), own)
        same(tensor, total.chunk(3)[rank])
        run(dist.reduce_scatter, tensor := blank(rank + 1, 5), list(own.split([1, 2, 3])))
        same(tensor, total.split([1, 2, 3])[rank])
        run(dist.gather, own, parts := [blank(6, 5) for _ in RANKS] if rank == 1 else None, 1)
        same(parts, each() if rank == 1 else None)
        run(dist.scatter, tensor := blank(6, 5), each() if rank == 2 else None, 2)
        same(tensor, data(rank))
        run(dist.all_to_all, parts := [blank(2, 5) for _ in RANKS], list(own.chunk(3)))
        same(parts, [theirs.chunk(3)[rank] for theirs in each()])
        run(dist.all_to_all_single, tensor := blank(6, 5), own)
        same(tensor, torch.cat(parts))
        run(dist.all_to_all_single, tensor := blank(6 * rank, 5), own, [2 * rank] * 3, [0, 2, 4])
        same(tensor, torch.cat([theirs.split([0, 2, 4])[rank] for theirs in each()]))
        if hasattr(dist, "gather_single"):
            run(dist.gather_single, own, tensor := blank(18, 5) if rank == 1 else None, 1)
            same(tensor, torch.cat(each()) if rank == 1 else None)
        run(dist.barrier)
        same(own, data(rank))


def check_any_overlap_gives_what_separate_tensors_would(rank):
    world, draw = dist.group.WORLD, random.Random(rank)
    # Each call has the lengths of its outputs and of its inputs, in parts. With no inputs, it reads
    # its outputs.
    calls = [
        ([1] * 3, [1], lambda to, own: dist.all_gather(to, *own)),
        ([3], [1], lambda to, own: dist.all_gather_into_tensor(*to, *own)),
        ([1], [1] * 3, lambda to, own: dist.reduce_scatter(*to, own)),
        ([1], [3], lambda to, own: dist.reduce_scatter_tensor(*to, *own)),
        ([1] * 3, [1] * 3, dist.all_to_all),
        ([3], [3], lambda to, own: dist.all_to_all_single(*to, *own)),
        ([1] * 3 * (rank == 1), [1], lambda to, own: dist.gather(*own, to or None, 1)),
        ([1], [1] * 3, lambda to, own: dist.scatter(*to, own if rank == 1 else None, 1)),
        ([1] * 3, [], lambda to, _: dist.all_reduce_coalesced(to)),
        ([1] * 6, [1] * 2, lambda to, own: dist.all_gather_coalesced([to[:2], to[2:4], to[4:]], own)),
        ([3] * 2, [1] * 2, lambda *both: world.allgather_into_tensor_coalesced(*both).wait()),
        ([1] * 2, [3] * 2, lambda *both: world.reduce_scatter_tensor_coalesced(*both).wait()),
    ]
    for (outputs, inputs, call), part in itertools.product(calls, [4] * 12 + [LARGE // 4]):
        found, expected = data(rank, (8 * part,)), data(rank, (8 * part,))

        def places(lengths, steps, part=part):
            starts = [0, 0, 1, part, part + 1, 2 * part]
            return [((n * part,), (draw.choice(steps),), draw.choice(starts)) for n in lengths]

        written, read = places(outputs, [1, 1, 2]), places(inputs, [0, 1, 1, 2])
        to, own = ([expected.as_strided(*at).clone() for at in side] for side in (written, read))
        call(to, own)
        for at, result in zip(written, to, strict=True):
            expected.as_strided(*at).copy_(result)
        call(*([found.as_strided(*at) for at in side] for side in (written, read)))
        assert torch.equal(found, expected), (outputs, inputs, written, read)


def check_a_receive_waits_for_earlier_users_of_its_tensor(rank):
    right, left, tensor = (rank + 1) % 3, (rank - 1) % 3, data(rank, (LARGE,))
    if rank == 1:  # Rank 0's message is held up, while rank 2's comes.
        dist.recv(torch.empty(1), 2, tag=7)
    works = [dist.isend(tensor, right), dist.irecv(tensor, left)]
    with raises(ValueError, "overlaps that of an earlier receive"):
        dist.isend(tensor[5:], right)
    if rank == 2:
        works[0].wait()
        dist.send(torch.empty(1), 1, tag=7)
    for work in works:
        work.wait()
    assert torch.equal(tensor, data(left, (LARGE,)))

    # Columns lie within each other's span, but share no memory.
    grid = data(rank)
    works = [dist.irecv(grid[:, 0], left), dist.isend(grid[:, 1], right)]
    with raises(ValueError, "overlaps that of an earlier receive"):
        dist.isend(grid[2], right)
    for work in works:
        work.wait()
    same(grid[:, 0], data(left)[:, 1])


def check_types_that_differ_are_an_error(rank):
    own = torch.ones(2, dtype=torch.int32 if rank else torch.float32)
    for call in (
        lambda group: dist.broadcast(own, 1, group),
        lambda group: dist.all_gather([own, own.clone()], own, group),
        lambda group: dist.all_to_all_single(own, own, group=group),
        lambda group: dist.scatter(own, [own] * 2 if rank else None, 1, group),
        lambda group: dist.all_reduce(own.byte() if rank else own.bool(), ReduceOp.MAX, group),
        lambda group: dist.all_reduce(own if rank else own.short(), group=group),
        # Here it is the sizes that differ, and one of them is zero.
        lambda group: dist.all_to_all_single(
            torch.ones(1 - rank), torch.ones(0), [0, 1 - rank], [0, 0], group
        ),
    ):
        pair = dist.new_group([0, 1])
        if rank == 0:
            with raises(dist.DistBackendError, "differ|disagree|matching receive"):
                call(pair)
        elif rank == 1:
            with contextlib.suppress(dist.DistBackendError):
                call(pair)
        dist.barrier()
        dist.destroy_process_group(pair)
    if rank == 0:
        with raises(ValueError, "rank 1 sent another type"):
            dist.recv(own, 1)
    elif rank == 1:
        dist.send(own, 0)


def check_handles_cannot_be_copied(rank):
    work = dist.barrier(async_op=True)
    work.wait()
    for handle, duplicate in itertools.product((dist.group.WORLD, work), (copy.copy, pickle.dumps)):
        with raises(TypeError, "cannot pickle"):
            duplicate(handle)


def check_a_functional_result_is_an_argument(rank):
    for run in (blocking, asynchronous):
        run(dist.all_reduce, tensor := functional.all_reduce(data(rank), "sum", dist.group.WORLD))
        same(tensor.wait(), 3 * sum(each()))


def check_objects_and_coalesced_and_functional_calls(rank):
    dist.all_gather_object(objects := [None] * 3, "x" * rank)
    assert objects == ["", "x", "xx"]
    with dist._coalescing_manager():
        dist.all_reduce(first := data(rank))
        dist.all_reduce(second := data(rank, (2,)))
    same([first, second], [sum(each()), sum(each((2,)))])
    parts = [[torch.empty(6, 5), torch.empty(2)] for _ in RANKS]
    dist.all_gather_coalesced(parts, [data(rank), data(rank, (2,))])
    same(parts, [[data(r), data(r, (2,))] for r in RANKS])
    own, world = data(rank), dist.group.WORLD
    same(functional.all_reduce(own, "sum", world).wait(), sum(each()))
    same(functional.all_gather_tensor(own, 0, world).wait(), torch.cat(each()))
    same(functional.reduce_scatter_tensor(own, "sum", 0, world).wait(), sum(each()).chunk(3)[rank])


def check_sends_in_any_order(rank):
    right, left = (rank + 1) % 3, (rank - 1) % 3
    tensor = torch.empty(LARGE)
    sent = dist.P2POp(dist.isend, data(rank, (LARGE,)), right)
    for work in dist.batch_isend_irecv([sent, dist.P2POp(dist.irecv, tensor, left)]):
        work.wait()
    same(tensor, data(left, (LARGE,)))

    # A receive that waits holds up neither a collective nor a message with another tag.
    first, second = torch.empty(6, 5), strided(torch.empty(6, 5))
    waiting = dist.irecv(first, left, tag=1)
    dist.barrier()
    dist.send(data(rank + 30), right, tag=3)
    dist.send(data(rank + 20), right, tag=2)
    dist.recv(second, left, tag=2)
    same(second, data(left + 20))
    assert not waiting.is_completed()
    dist.barrier()
    dist.send(data(rank + 10), right, tag=1)
    waiting.wait()
    dist.recv(second, left, tag=3)
    same([first, second], [data(left + 10), data(left + 30)])

    dist.isend(data(5), rank).wait()
    dist.irecv(first, rank).wait()
    same(first, data(5))

    # A receive may be larger than its send, but not smaller.
    for room in (torch.zeros(2, 2), strided(torch.zeros(2, 2))):
        dist.send(torch.ones(3), right)
        dist.recv(room, left)
        same(room, torch.tensor([[1.0, 1.0], [1.0, 0.0]]))
    dist.send(torch.ones(3), right)
    with raises(ValueError, "sent 12 bytes"):
        dist.recv(torch.empty(2), left)

    # A tensor that cannot be written fails its own receive, and no later one.
    for value in (1.0, 2.0):
        dist.send(torch.full((3,), value), right)
    with raises(RuntimeError, "single memory location"):
        dist.recv(torch.empty(1).expand(3), left)
    dist.recv(tensor := torch.empty(3), left)
    same(tensor, torch.full((3,), 2.0))


def check_a_message_moves_with_no_wait(rank):
    right, left = (rank + 1) % 3, (rank - 1) % 3
    dist.isend(data(rank, (LARGE,)), right)
    work = dist.irecv(tensor := torch.full((LARGE,), -1.0), left)
    while tensor[-1] < 0:
        time.sleep(0.001)
    work.wait()
    same(tensor, data(left, (LARGE,)))
    future = dist.irecv(tensor := strided(torch.empty(6, 5)), left).get_future()
    dist.barrier()
    dist.send(data(rank), right)
    same(future.wait(), [data(left)])


def check_a_receive_from_any_rank(rank):
    if rank:
        dist.send(torch.tensor([rank]), 0, tag=9)
    else:
        tensor = torch.tensor([0])
        assert {(dist.recv(tensor, tag=9), tensor.item()) for _ in range(2)} == {(1, 1), (2, 2)}


def check_subgroups(rank):
    ends, middle = dist.new_group([0, 2]), dist.new_group([1])
    dist.all_reduce(tensor := data(rank), group=middle if rank == 1 else ends)
    same(tensor, data(1) if rank == 1 else data(0) + data(2))
    if rank != 1:
        dist.broadcast(tensor := data(rank), 2, ends)
        same(tensor, data(2))
    dist.destroy_process_group(middle if rank == 1 else ends)


def check_asynchronous_calls_return_at_once_and_keep_their_order(rank):
    if rank:
        dist.recv(torch.empty(1), 0)
    tensor = data(rank)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
    if rank == 0:
        assert not works[0].is_completed()
        with raises(dist.DistBackendError, "timed out"):
            works[0].wait(timedelta(milliseconds=10))
        for peer in (1, 2):
            dist.isend(torch.empty(1), peer)
    dist.all_reduce(tensor, ReduceOp.MAX)
    assert all(work.is_completed() for work in works)
    same(works[2].get_future().wait(), [sum(each()) * 9])


def check_ddp_reduces_during_the_backward_pass(rank):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    replica = DistributedDataParallel(model, bucket_cap_mb=0.01, gradient_as_bucket_view=True)
    inputs = data(rank, (4, 64))
    for _ in range(2):  # DDP orders its buckets after the first step.
        model.zero_grad()
        replica(inputs).sum().backward()
    averaged, reached = model[2].weight.grad.clone(), []

    def wait_for_the_last_layers_average(_):
        while not torch.equal(model[2].weight.grad, averaged):
            time.sleep(0.001)
        reached.append(True)

    model[0].weight.register_hook(wait_for_the_last_layers_average)
    model.zero_grad()
    replica(inputs).sum().backward()
    assert reached


def check_a_hook_that_waits_for_collectives_in_a_callback(rank):
    torch.manual_seed(0)
    model = nn.Linear(32, 32, bias=False)
    alone, replica = copy.deepcopy(model), DistributedDataParallel(model)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    replica.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        model.zero_grad()
        replica(data(rank, (4, 32))).sum().backward()
    # This gradient has rank 1, so compressing it loses nothing.
    (alone(torch.cat(each((4, 32)))).sum() / 3).backward()
    torch.testing.assert_close(model.weight.grad, alone.weight.grad, rtol=1e-4, atol=1e-4)


def check_bad_arguments_are_named_and_harmless(rank):
    with raises(ValueError, "has 5 elements .* needs 6"):
        dist.all_gather_into_tensor(torch.empty(5), torch.empty(2))
    with raises(ValueError, "cannot be split"):
        dist.all_to_all_single(torch.empty(4), torch.empty(4))
    with raises(ValueError, "ncclAllReduce"):
        dist.all_reduce(torch.empty(4), ReduceOp.BOR)
    with raises(RuntimeError, "needs 6"):
        dist.all_gather_into_tensor(
            torch.empty(5), torch.empty(2), async_op=True
        ).get_future().wait()
    dist.barrier()


def check_timeouts_and_ctrl_c(rank):
    brief, patient = dist.new_group(timeout=timedelta(seconds=2)), dist.new_group()
    if rank == 0:
        with raises(dist.DistBackendError, "timed out after 2 s"):
            dist.all_reduce(torch.ones(1), group=brief)
    elif rank == 1:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1), group=patient)
    dist.barrier()


def check_a_call_that_one_rank_is_refused_fails_the_others(rank):
    """One group refuses the call as it is made, and the other when its turn comes."""
    groups = dist.new_group(), dist.new_group()
    receive = dist.irecv(torch.empty(1), 1, tag=4) if rank == 0 else None
    if rank == 2:
        dist.send(torch.ones(1), 1, tag=4)
    if rank == 1:
        own = dist.irecv(tensor := torch.empty(1), 2, tag=4)
        with raises(ValueError, "overlaps"):
            dist.isend(tensor, 0, tag=4)
        own.wait()
        with raises(ValueError):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, groups[0])
        with raises(ValueError):
            dist.all_gather_into_tensor(torch.ones(2), torch.ones(1), groups[1])
    else:
        works = (
            dist.all_reduce(torch.ones(1), group=groups[0], async_op=True),
            dist.all_gather_into_tensor(torch.ones(3), torch.ones(1), groups[1], async_op=True),
        )
        for work in works:
            with raises(dist.DistBackendError, "rank 1 did not repeat a refused call"):
                work.wait()
    if receive is not None:
        with raises(dist.DistBackendError, "rank 1 did not repeat a refused send: .* overlaps"):
            receive.wait()
    dist.barrier()


def check_a_first_message_does_not_wait_for_a_rank_that_has_left(rank):
    group, tensor = dist.new_group(), torch.zeros(1)
    if rank == 2:
        dist.isend(torch.ones(LARGE), 1, group)
    elif rank == 1:
        time.sleep(0.2)  # Rank 2 is closing the group by now, which lets its send finish.
        dist.recv(large := torch.empty(LARGE), 2, group)
        same(large, torch.ones(LARGE))
    else:
        for call in (dist.recv, dist.send):
            with raises(dist.DistBackendError, "failed: .*rank 2 has left"):
                call(tensor, 2, group)
        # The other ranks' messages still go through.
        dist.send(tensor, 1, group)
    if rank == 1:
        dist.recv(tensor, 0, group)
    dist.destroy_process_group(group)
    dist.barrier()


def check_signals_and_forks_beside_pending_receives(rank):
    group, tensor = dist.new_group(), torch.zeros(2)
    if rank == 0:
        # Ctrl-C comes just as the library reports success.
        work = dist.irecv(tensor[0], 0, group)
        dist.isend(torch.ones(()), 0, group).wait()
        interrupted = mock.patch("oxccl.torch._requests.check", side_effect=KeyboardInterrupt)
        with interrupted, raises(KeyboardInterrupt):
            work.wait()
        work.wait()
        same(tensor, torch.tensor([1.0, 0.0]))

        # A handler raises just after a post, so the library has the memory.
        room = weakref.ref(posted := torch.zeros(1))
        with mock.patch("oxccl._library.check", side_effect=OSError), raises(OSError):
            dist.irecv(posted, 1, group)
        del posted
        gc.collect()

        future = dist.irecv(tensor[1], 1, group).get_future()
        assert room() is not None
        if not (child := os.fork()):
            dist.destroy_process_group(group)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

        signal.signal(signal.SIGUSR1, lambda *_: group.shutdown())
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with raises(dist.DistBackendError, "aborted"):
            dist.all_reduce(torch.ones(1), group=group)
        assert future.done()
    dist.barrier()


def check_a_second_world_on_the_same_store(rank):
    dist.destroy_process_group()
    deadline = time.monotonic() + 30
    while any(thread.name.startswith("oxccl") for thread in threading.enumerate()):
        assert time.monotonic() < deadline, threading.enumerate()
        time.sleep(0.01)
    join(rank)
    # The process then ends without destroying its group.
    dist.all_reduce(tensor := data(rank))
    same(tensor, sum(each()))


@functools.cache
def store():
    return dist.FileStore("backend.store", len(RANKS))


def join(rank):
    dist.init_process_group("oxccl", store=store(), rank=rank, world_size=len(RANKS))
    return rank


signal.signal(signal.SIGINT, signal.default_int_handler)
forked.run(len(RANKS), join)
