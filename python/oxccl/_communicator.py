"""Collectives on arrays."""

import contextlib
import ctypes
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from oxccl import _cuda
from oxccl._arrays import View, device_name, empty_like, sizes, view
from oxccl._elements import BYTE, Element, Operator
from oxccl._errors import INVALID_USAGE, ArgumentError, Error
from oxccl._handle import DEFAULT_DEVICE, HOST, Handle, Unique, c_int, c_size, is_exiting_on_error
from oxccl._library import call, check, library, together
from oxccl._refusals import Kind, refusable, report

Array = TypeVar("Array")
Shape = Sequence[int]

# What the library tells the other ranks of `Communicator._refuse`.
_REFUSAL = ": the shape cannot have -1 entries"
_NO_MESSAGE = (0, 0, 0, 0)


class Progress(NamedTuple):
    """How far a chunked collective has come."""

    done_elements: int
    total_elements: int
    done_chunks: int
    total_chunks: int


class Communicator(Unique):
    """One rank of a job.

    Calls take contiguous arrays: NumPy's, or any with DLPack or the CUDA array interface. The
    result goes into `out` and is returned. Without `out` it is a new array. `out` may be the
    array, or overlap it. Ranks whose arrays differ in type or shape get an `Error`.

    A call returns once its result is ready. If it is given a CUDA `stream`, it returns once it is
    on that stream, and the arrays must live until it has run.
    """

    def __init__(self, unique_id: bytes, rank: int, size: int, device: str | None = None) -> None:
        """Joins the other ranks that have this id from `oxccl.unique_id()`.

        `device` is "cpu", "cuda:N", or "cuda" for the GPUs in turn by rank. By default it is the
        current GPU, or the CPU if there is no GPU.
        """
        self._adopt(Handle.join(unique_id, rank, size, _ordinal(device, lambda: rank)))

    @classmethod
    def from_env(cls, device: str | None = None) -> "Communicator":
        """Joins the processes of mpirun, torchrun or srun. With none, this is the only rank.

        With `device="cuda"`, the ranks of a host take its GPUs in turn.
        """
        return cls.__new__(cls)._adopt(Handle.from_env(_ordinal(device, _local_rank)))

    def _adopt(self, handle: Handle) -> "Communicator":
        self._handle = handle.wait()
        self._finalizer = weakref.finalize(self, _release, handle)
        self._rank, self._size = handle.query("ncclCommUserRank"), handle.query("ncclCommCount")
        self._device = handle.query("ncclCommCuDevice")
        return self

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return device_name(self._device)

    @property
    def last_algorithm(self) -> str:
        """What ran the last collective: a plan file's name, or "builtin:NAME"."""
        name = library().oxcclLastAlgorithm(self._handle.address) or b""
        return name.decode(errors="replace")

    def __repr__(self) -> str:
        return f"<oxccl.Communicator: rank {self.rank} of {self.size} on {self.device}>"

    @refusable(Kind.CHILD)
    def split(self, color: int, key: int = 0) -> "Communicator":
        """A communicator of the ranks that give this color, ordered by key and then by rank."""
        color = c_int("color", c_size("color", color))
        child = self._handle.split(color, c_int("key", key))
        return Communicator.__new__(Communicator)._adopt(child)

    def close(self) -> None:
        """Waits for the calls made so far, and frees the communicator.

        Raises a failure that no call has raised yet.
        """
        if self._finalizer.detach():
            check(self._handle.destroy())

    def abort(self) -> None:
        """Frees the communicator at once, and ends a call that waits. Any thread may do this."""
        self._finalizer.detach()
        self._handle.abort()

    def __enter__(self) -> "Communicator":  # noqa: PYI034 (Python 3.10 has no `Self`)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def synchronize(self) -> None:
        """Waits for the calls that were given a stream, and raises their failure."""
        call("oxcclCommSynchronize", self._handle.address)

    @refusable(Kind.COLLECTIVE)
    def barrier(self, *, stream: Any = None) -> None:
        """No rank gets past this until all have reached it."""
        self._run("oxcclBarrier", stream)

    @refusable(Kind.COLLECTIVE)
    def all_reduce(
        self, array: Array, op: Operator = "sum", *, out: Array | None = None, stream: Any = None
    ) -> Array:
        """The ranks' arrays, reduced element by element."""
        source = self._view("array", array, stream)
        result, target = self._result(array, source, source.shape, out, stream)
        reduction = source.element.operator(op)
        self._run_on(source, "ncclAllReduce", stream, *_flat(source, target.address), reduction)
        return result

    @refusable(Kind.COLLECTIVE)
    def reduce(
        self,
        array: Array,
        root: int = 0,
        op: Operator = "sum",
        *,
        arity: int | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array | None:
        """As `all_reduce` on the root, and `None` elsewhere. An `arity` asks for such a tree."""
        source, result, address = self._view("array", array, stream), None, 0
        if root == self.rank:
            result, target = self._result(array, source, source.shape, out, stream)
            address = target.address
        arguments = (*_flat(source, address), source.element.operator(op), c_int("root", root))
        if arity is None:
            self._run_on(source, "ncclReduce", stream, *arguments)
        else:
            self._run_on(source, "oxcclTreeReduce", stream, *arguments, c_int("arity", arity))
        return result

    @refusable(Kind.COLLECTIVE)
    def broadcast(
        self,
        array: Array,
        root: int = 0,
        *,
        arity: int | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """The root's array; the others give only shape and type. An `arity` asks for such a tree."""
        source = self._view("array", array, stream)
        result, target = self._result(array, source, source.shape, out, stream)
        arguments = (*_flat(source, target.address), c_int("root", root))
        if arity is None:
            self._run_on(source, "ncclBroadcast", stream, *arguments)
        else:
            self._run_on(source, "oxcclTreeBroadcast", stream, *arguments, c_int("arity", arity))
        return result

    @refusable(Kind.COLLECTIVE)
    def all_gather(self, array: Array, *, out: Array | None = None, stream: Any = None) -> Array:
        """The ranks' arrays, joined along the first dimension."""
        source = self._view("array", array, stream)
        result, target = self._result(array, source, self._joined(source.shape, 0), out, stream)
        self._run_on(source, "ncclAllGather", stream, *_flat(source, target.address))
        return result

    @refusable(Kind.COLLECTIVE)
    def gather(
        self, array: Array, root: int = 0, *, out: Array | None = None, stream: Any = None
    ) -> Array | None:
        """As `all_gather` on the root, and `None` elsewhere."""
        source, result, address = self._view("array", array, stream), None, 0
        if root == self.rank:
            result, target = self._result(array, source, self._joined(source.shape, 0), out, stream)
            address = target.address
        self._run_on(source, "ncclGather", stream, *_flat(source, address), c_int("root", root))
        return result

    @refusable(Kind.COLLECTIVE)
    def reduce_scatter(
        self, array: Array, op: Operator = "sum", *, out: Array | None = None, stream: Any = None
    ) -> Array:
        """This rank's part of the reduced array, which is cut along its first dimension."""
        source = self._view("array", array, stream)
        result, target = self._result(array, source, self._cut(source.shape, 0), out, stream)
        arguments = source.address, target.address, target.words, source.element.code
        self._run_on(source, "ncclReduceScatter", stream, *arguments, source.element.operator(op))
        return result

    @refusable(Kind.COLLECTIVE)
    def scatter(
        self, array: Array, root: int = 0, *, out: Array | None = None, stream: Any = None
    ) -> Array:
        """This rank's part of the root's array, which is cut along its first dimension.

        On the other ranks `array` gives only the whole's shape and type. It may be `None` there if
        `out` is given.
        """
        if array is None and out is not None and root != self.rank:
            result = out
            address, target = 0, self._view("out", out, stream, writes=True)
        else:
            source = self._view("array", array, stream)
            result, target = self._result(array, source, self._cut(source.shape, 0), out, stream)
            address = source.address
        arguments = address, target.address, target.words, target.element.code
        self._run_on(target, "ncclScatter", stream, *arguments, c_int("root", root))
        return result

    @refusable(Kind.ANY)
    def all_to_all(
        self,
        array: Array,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """Cuts the array along `split_dim`, sends each rank a part, and joins the parts received
        along `concat_dim`. Negative dimensions count from the end."""
        source = self._view("array", array, stream)
        split = _dimension("split_dim", split_dim, source.shape)
        concat = _dimension("concat_dim", concat_dim, source.shape)
        joined = self._joined(self._cut(source.shape, split), concat)
        result, target = self._result(array, source, joined, out, stream)
        shape = source.word_shape()
        arguments = source.address, target.address, len(shape), shape, split, concat
        self._run_on(source, "oxcclAlltoAllByDim", stream, *arguments, source.element.code)
        return result

    @refusable(Kind.SEND)
    def send(self, array: Any, rank: int, *, stream: Any = None) -> None:
        """May wait for the matching `recv`. To do both at once, use `neighbor_exchange`."""
        source = self._view("array", array, stream)
        arguments = source.address, source.words, source.element.code
        self._run_on(source, "ncclSend", stream, *arguments, c_int("rank", rank))

    @refusable(Kind.RECEIVE)
    def recv(self, out: Array, rank: int, *, stream: Any = None) -> Array:
        """Fills `out` with what the rank sends."""
        target = self._view("out", out, stream, writes=True)
        arguments = target.address, target.words, target.element.code
        self._run_on(target, "ncclRecv", stream, *arguments, c_int("rank", rank))
        return out

    @refusable(Kind.EXCHANGE)
    def neighbor_exchange(
        self,
        arrays: Sequence[Array],
        send_ranks: Sequence[int],
        recv_ranks: Sequence[int],
        recv_shapes: Sequence[Shape] | None = None,
        *,
        out: Sequence[Array] | None = None,
        stream: Any = None,
    ) -> list[Array]:
        """Sends each array to its rank, and returns one from each of `recv_ranks`, all at once.

        Those go into `out`, or else are new, with `recv_shapes` and the type of the first array.
        """
        if out is None:
            if len(recv_ranks) and (recv_shapes is None or len(arrays) == 0):
                raise ArgumentError("give `out`, or else `recv_shapes` and an array to send")
            out = [empty_like(arrays[0], shape) for shape in recv_shapes or ()]
        sources = [self._view(f"arrays[{i}]", a, stream) for i, a in enumerate(arrays)]
        targets = [self._view(f"out[{i}]", a, stream, writes=True) for i, a in enumerate(out)]
        if recv_shapes is not None and [t.shape for t in targets] != list(map(tuple, recv_shapes)):
            raise ArgumentError("`out` does not have `recv_shapes`")
        sends, receives = _paired("send", send_ranks, sources), _paired("recv", recv_ranks, targets)
        messages = [(data, _message(rank, data) + _NO_MESSAGE) for rank, data in sends]
        messages += [(data, _NO_MESSAGE + _message(rank, data)) for rank, data in receives]
        # A call has one type and one label, so each message is a call.
        with together():
            for data, lists in messages:
                self._handle.set_label(data.label())
                self._start("oxcclNeighborExchange", stream, *lists, data.element.code)
        self._wait(stream)
        return list(out)

    @refusable(Kind.EXCHANGE)
    def halo_exchange(
        self,
        array: Array,
        send_ranks: Sequence[int],
        recv_ranks: Sequence[int],
        send_widths: Sequence[int],
        recv_widths: Sequence[int],
        *,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """An NCHW array with its neighbours' borders and corners attached.

        The 8 ranks go clockwise from the top, and -1 is none. Widths are [top, bottom, left, right].
        A border that has a width but no rank to receive from is filled with zeros.
        """
        source = self._view("array", array, stream)
        batch, channels, height, width = _exactly(4, "the array's shape", source.shape)
        top, bottom, left, right = _widths("recv_widths", recv_widths)
        grown = batch, channels, top + height + bottom, left + width + right
        result, target = self._result(array, source, grown, out, stream)
        words = source.element.words

        def in_words(name: str, widths: Sequence[int]) -> "ctypes.Array[ctypes.c_size_t]":
            top, bottom, left, right = _widths(name, widths)
            return sizes((top, bottom, left * words, right * words))

        # Tiles may differ in shape, and the library compares their borders.
        self._handle.set_label(source.element.label())
        self._run(
            "oxcclHaloExchange",
            stream,
            source.address,
            target.address,
            sizes((batch, channels, height, width * words)),
            source.element.code,
            _ranks("send_ranks", _exactly(8, "send_ranks", send_ranks)),
            _ranks("recv_ranks", _exactly(8, "recv_ranks", recv_ranks)),
            in_words("send_widths", send_widths),
            in_words("recv_widths", recv_widths),
        )
        return result

    def chunked_all_reduce(
        self,
        array: Array,
        budget: int,
        op: Operator = "sum",
        *,
        progress: Callable[[Progress], object] | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """`all_reduce` in chunks of at most `budget / size` bytes. It always waits for the result.

        The ranks first agree on shape, type, operator and budget. `progress` runs at the start and
        after each chunk; an exception from it aborts the communicator.
        """

        def reduction(source: View) -> int:
            return source.element.operator(op)

        name = "oxcclChunkedAllReduce"
        return self._in_chunks(name, array, budget, reduction, progress, out, stream)

    def chunked_broadcast(
        self,
        array: Array,
        budget: int,
        root: int = 0,
        *,
        progress: Callable[[Progress], object] | None = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """`broadcast` in the manner of `chunked_all_reduce`."""
        name = "oxcclChunkedBroadcast"
        return self._in_chunks(
            name, array, budget, lambda _: c_int("root", root), progress, out, stream
        )

    def _in_chunks(
        self,
        name: str,
        array: Array,
        budget: int,
        operator_or_root: Callable[[View], int],
        progress: Callable[[Progress], object] | None,
        out: Array | None,
        stream: Any,
    ) -> Array:
        try:
            source = self._view("array", array, stream)
            result, target = self._result(array, source, source.shape, out, stream)
            terms = operator_or_root(source), self._budget(budget, source.element)
        except Exception:
            self._refuse(name, stream)
            raise

        def report_progress(done: int, total: int, done_chunks: int, total_chunks: int) -> None:
            words = source.element.words
            try:
                if progress:
                    progress(Progress(done // words, total // words, done_chunks, total_chunks))
            except BaseException:
                self.abort()
                raise

        shape = source.word_shape()
        tensor = source.address, target.address, len(shape), shape, source.element.code
        callback = progress is not None, id(report_progress)
        self._handle.set_label(source.element.label())
        try:
            self._run(name, stream, *tensor, *terms, *callback)
        except ArgumentError as error:
            error.args = (str(error).removesuffix(_REFUSAL),)
            raise
        return result

    def _budget(self, budget: int, element: Element) -> int:
        """The library would be content with one word of an element for each rank."""
        budget, least = c_size("budget", budget), element.size * self.size
        if element.words > 1 and budget < least:
            raise ArgumentError(
                f"a budget of {budget} bytes is too small: one {element.name} for each of "
                f"{self.size} ranks takes {least}"
            )
        return budget

    def _refuse(self, name: str, stream: Any) -> None:
        """Joins a chunked call's agreement with an impossible shape, so that no rank waits."""
        with contextlib.suppress(ArgumentError):
            self._run(name, stream, 0, 0, -1, 0, BYTE, 0, 0, False, 0)

    def _report_refusal(self, error: Exception, kind: Kind, peer: int) -> None:
        report(self._handle.address, error, kind, peer)

    def _run_on(self, data: View, name: str, stream: Any, *arguments: Any) -> None:
        """Runs a call whose `data` must have the same type and shape on all its ranks."""
        self._handle.set_label(data.label())
        try:
            self._run(name, stream, *arguments)
        except Error as error:
            if error.code == INVALID_USAGE:
                error.args = (f"{error} (this rank has {data})",)
            raise

    def _run(self, name: str, stream: Any, *arguments: Any) -> None:
        self._start(name, stream, *arguments)
        self._wait(stream)

    def _start(self, name: str, stream: Any, *arguments: Any) -> None:
        call(name, *arguments, self._handle.address, _cuda.stream_handle(stream))

    def _wait(self, stream: Any) -> None:
        if stream is None and self._device != HOST:
            self.synchronize()

    def _view(self, name: str, array: Any, stream: Any, *, writes: bool = False) -> View:
        return view(name, array, self._device, _cuda.stream_handle(stream), writes=writes)

    def _result(
        self, array: Array, source: View, shape: Shape, out: Array | None, stream: Any
    ) -> tuple[Array, View]:
        result = empty_like(array, shape) if out is None else out
        target = self._view("out", result, stream, writes=True)
        if (target.shape, target.element) != (tuple(shape), source.element):
            raise ArgumentError(
                f"out is {target}, but the result is {source.element.name} of shape {tuple(shape)}"
            )
        return result, target

    def _joined(self, shape: Shape, dimension: int) -> Shape:
        joined = list(shape or (1,))
        joined[dimension] *= self.size
        return joined

    def _cut(self, shape: Shape, dimension: int) -> Shape:
        if not shape or shape[dimension] % self.size:
            raise ArgumentError(
                f"dimension {dimension} of the shape {shape} cannot be cut into {self.size} equal parts"
            )
        part = list(shape)
        part[dimension] //= self.size
        return part


def _release(handle: Handle) -> None:
    # The work that is left may wait for a rank that waits for this one.
    if is_exiting_on_error():
        handle.abort()
    else:
        handle.destroy()


def _local_rank() -> int:
    rank = ctypes.c_int()
    call("oxcclGetLaunchInfo", 0, 0, rank)
    return rank.value


def _ordinal(device: str | None, local_rank: Callable[[], int]) -> int:
    if device is None:
        return DEFAULT_DEVICE
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))
    if match is None:
        raise ArgumentError(f"device is {device!r}; give 'cpu', 'cuda' or 'cuda:N'")
    if match[0] == "cpu":
        return HOST
    return c_int("device", int(match[1])) if match[1] else local_rank() % _cuda.device_count()


def _flat(source: View, target: int) -> tuple[int, int, int, int]:
    return source.address, target, source.words, source.element.code


def _dimension(name: str, dimension: int, shape: Shape) -> int:
    if not -len(shape) <= c_int(name, dimension) < len(shape):
        raise ArgumentError(f"{name} is {dimension}, but the array has {len(shape)} dimensions")
    return int(dimension) % len(shape)


def _exactly(length: int, name: str, values: Sequence[int]) -> Sequence[int]:
    if len(values) != length:
        raise ArgumentError(f"{name} has {len(values)} entries, but needs {length}")
    return values


def _widths(name: str, widths: Sequence[int]) -> list[int]:
    return [c_size(f"an entry of {name}", width) for width in _exactly(4, name, widths)]


def _ranks(name: str, ranks: Sequence[int]) -> "ctypes.Array[ctypes.c_int]":
    return (ctypes.c_int * len(ranks))(*(c_int(f"an entry of {name}", rank) for rank in ranks))


def _paired(side: str, ranks: Sequence[int], views: Sequence[View]) -> Iterator[tuple[int, View]]:
    name = f"{side}_ranks"
    return zip(_ranks(name, _exactly(len(views), name, ranks)), views, strict=True)


def _message(rank: int, data: View) -> tuple[Any, ...]:
    """One side of a neighbour exchange, with one message."""
    return 1, ctypes.c_int(rank), sizes([data.address]), sizes([data.words])
