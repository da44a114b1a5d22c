"""Which ranks can send to which. A program may use only the links of its topology."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oxccl._native import named_links
from oxccl.lang._errors import ProgramError

__all__ = [
    "Topology",
    "amd4",
    "amd8",
    "binarize_topology",
    "dgx1",
    "dgx_a100",
    "distributed_fully_connected",
    "distributed_hub_and_spoke",
    "fully_connected",
    "hub_and_spoke",
    "line",
    "nvlink_only",
    "reverse_topology",
    "ring",
    "star",
]

# Senders, receivers, the bandwidth that all their links share, and a name.
Switch = tuple[list[int], list[int], int, str]

_MAX_RANKS = 4096


class Topology:
    """`links[dst][src]` is the bandwidth from `src` to `dst`; 0 means no link."""

    def __init__(self, name: str, links: list[list[int]], switches: Sequence[Switch] = ()) -> None:
        for _, _, bandwidth, switch in switches:
            if bandwidth <= 0:
                raise ValueError(f"switch {switch} has bandwidth {bandwidth}; it must be positive")
        self.name = name
        self.links = links
        self.switches = list(switches)

    def num_nodes(self) -> int:
        return len(self.links)

    def nodes(self) -> range:
        return range(len(self.links))

    def link(self, src: int, dst: int) -> int:
        return self.links[dst][src]

    def sources(self, dst: int) -> Iterator[int]:
        return (src for src in self.nodes() if self.link(src, dst))

    def destinations(self, src: int) -> Iterator[int]:
        return (dst for dst in self.nodes() if self.link(src, dst))

    def bandwidth_constraints(self) -> Iterator[Switch]:
        """Every link as a switch of its own, then the switches."""
        for dst in self.nodes():
            for src in self.sources(dst):
                yield [src], [dst], self.link(src, dst), f"{src}→{dst}"
        yield from self.switches


def _check_size(nodes: int) -> None:
    """The compiler would refuse it too, but only after the matrix has taken all memory."""
    if nodes > _MAX_RANKS:
        raise ProgramError(f"a topology of {nodes} ranks passes the limit of {_MAX_RANKS}")


def _uniform(nodes: int, bandwidth: int) -> list[list[int]]:
    _check_size(nodes)
    return [[bandwidth] * dst + [0] + [bandwidth] * (nodes - dst - 1) for dst in range(nodes)]


def _named(name: str, nodes: int) -> list[list[int]]:
    _check_size(nodes)
    return named_links(name, max(nodes, 0))


def _uplinks(inside: list[int], nodes: int, bandwidth: int, name: str) -> list[Switch]:
    outside = [node for node in range(nodes) if node not in inside]
    return [(inside, outside, bandwidth, f"{name}_out"), (outside, inside, bandwidth, f"{name}_in")]


def fully_connected(num_nodes: int) -> Topology:
    return Topology(f"FullyConnected(n={num_nodes})", _uniform(num_nodes, 1))


def hub_and_spoke(num_nodes: int) -> Topology:
    """All pairs are linked, but a node sends one chunk at a time and receives one."""
    links = _uniform(num_nodes, 1)
    ports = [_uplinks([node], num_nodes, 1, f"node_{node}") for node in range(num_nodes)]
    switches = [switch for port in ports for switch in port]
    return Topology(f"HubAndSpoke(n={num_nodes})", links, switches)


def ring(num_nodes: int) -> Topology:
    return Topology(f"Ring(n={num_nodes})", _named("ring", num_nodes))


def line(num_nodes: int) -> Topology:
    return Topology(f"Line(n={num_nodes})", _named("line", num_nodes))


def star(num_nodes: int, non_blocking: bool = True) -> Topology:
    """Node 0 is the centre."""
    links = _named("star", num_nodes)
    switches = [] if non_blocking else _uplinks([0], num_nodes, 1, "centre")
    return Topology(f"Star(n={num_nodes})", links, switches)


def dgx1() -> Topology:
    return Topology("DGX1", _named("dgx1", 8))


def dgx_a100() -> Topology:
    return Topology("DGX_A100", _uniform(8, 12))


def amd4() -> Topology:
    return Topology("AMD4", _named("amd4", 4))


def amd8() -> Topology:
    return Topology("AMD8", _named("amd8", 8))


def nvlink_only(nvidia_smi_topo: str | None = None) -> Topology:
    """The NVLinks in the output of `nvidia-smi topo -m`, which is run if none is given."""
    import re
    import subprocess

    if nvidia_smi_topo is None:
        nvidia_smi_topo = subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True)
    table = [row.split() for row in re.sub(r"\x1b\[\d*m", "", nvidia_smi_topo).splitlines()]
    rows = [row[1:] for row in table if row and re.fullmatch(r"GPU\d+", row[0]) and "X" in row]
    if not rows or any(len(row) < len(rows) for row in rows):
        raise ValueError("this is not the table of `nvidia-smi topo -m`")

    def nvlinks(src: int, dst: int) -> int:
        cell = rows[dst][src]
        return int(cell[2:]) if cell.startswith("NV") else 0

    gpus = range(len(rows))
    return Topology("NVLinkOnly", [[nvlinks(src, dst) for src in gpus] for dst in gpus])


def distributed_fully_connected(
    local_topology: Topology, num_copies: int, remote_bw: int
) -> Topology:
    """Machines of one kind, with a link between any two ranks on different machines."""
    local = local_topology.num_nodes()
    _check_size(local * num_copies)
    remote = [remote_bw] * local
    links = [
        remote * copy + row + remote * (num_copies - copy - 1)
        for copy in range(num_copies)
        for row in local_topology.links
    ]
    switches = [
        ([first + src for src in srcs], [first + dst for dst in dsts], width, f"{name}_at_{first}")
        for first in range(0, local * num_copies, local)
        for srcs, dsts, width, name in local_topology.switches
    ]
    parameters = f"local={local_topology.name},copies={num_copies},bw={remote_bw}"
    return Topology(f"DistributedFullyConnected({parameters})", links, switches)


def distributed_hub_and_spoke(
    local_topology: Topology, num_copies: int, remote_bw: int
) -> Topology:
    """As `distributed_fully_connected`, but each machine's remote links share `remote_bw`."""
    topology = distributed_fully_connected(local_topology, num_copies, remote_bw)
    topology.name = topology.name.replace("FullyConnected", "HubAndSpoke", 1)
    local = local_topology.num_nodes()
    for copy in range(num_copies):
        ranks = list(range(copy * local, (copy + 1) * local))
        topology.switches += _uplinks(ranks, local * num_copies, remote_bw, f"machine_{copy}")
    return topology


def reverse_topology(topology: Topology) -> Topology:
    links = [list(column) for column in zip(*topology.links, strict=True)]
    switches = [(dsts, srcs, width, name) for srcs, dsts, width, name in topology.switches]
    return Topology(f"Reverse{topology.name}", links, switches)


def binarize_topology(topology: Topology) -> Topology:
    """The same links, each of bandwidth 1, and no switches."""
    links = [[int(width > 0) for width in row] for row in topology.links]
    return Topology(f"Binarized{topology.name}", links)
