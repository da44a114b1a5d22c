#!/usr/bin/env python3
"""fabric.py CASE -- COMMAND...: runs the command as one rank on each host of a small, irregular network.

Hosts are network namespaces inside a private one, so no packet can leave. Each has a slow `mgmt`
interface that reaches all the others, and `data*` ports whose rates are limited. The command gets
torchrun's variables, NCCL_COMM_ID, a secret, and NCCL_SOCKET_IFNAME=mgmt,data. Rank 0's output is shown.
CASE is a name below or a JSON file of the same form. Needs root, `ip` and `tc`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

MANAGEMENT_MBIT = 20
# A network is a cable or a switch: {host: its port's Mbit/s}. `optimum` is the all-reduce's algorithm
# bandwidth in Mbit/s, at line rate and without the management network.
CASES: dict[str, dict[str, Any]] = {
    "ring": {"optimum": 533, "networks": [{h: 400, (h + 1) % 4: 400} for h in range(4)]},
    "unequal-ports": {"optimum": 500, "networks": [{0: 400, 1: 400}, {0: 100, 1: 100}]},
    "nic-down": {
        "optimum": 300,
        "networks": [dict.fromkeys((0, 1, 2, 3), 300), dict.fromkeys((1, 2, 3), 300)],
    },
    "triangle": {
        "optimum": 400,
        "networks": [{0: 400, 1: 400}, {1: 200, 2: 200}, {0: 200, 2: 200}],
    },
    "two-switches": {
        "optimum": 300,
        "networks": [dict.fromkeys((0, 1, 2), 400), dict.fromkeys((2, 3, 4), 400)],
    },
}


def sh(words: str) -> None:
    subprocess.run(words.split(), check=True)


def wire(number: int, name: str, ports: dict[int, int]) -> None:
    sh(f"ip link add switch{number} up type bridge")
    for host, rate in ports.items():
        port, inside = f"port{number}-{host}", f"ip netns exec host{host}"
        sh(f"ip link add {port} up master switch{number} type veth peer name {name} netns host{host}")
        sh(f"{inside} ip address add 10.77.{number}.{int(host) + 1}/24 dev {name}")
        sh(f"{inside} ip link set {name} up")
        limit = f"root tbf rate {rate}mbit burst 128kb latency 20ms"
        sh(f"{inside} tc qdisc add dev {name} {limit}")
        sh(f"tc qdisc add dev {port} {limit}")


def main() -> int:
    if not os.environ.get("FABRIC_INSIDE"):
        private = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        os.execvpe("unshare", [*private, sys.executable, *sys.argv], os.environ | {"FABRIC_INSIDE": "1"})
    case = CASES.get(sys.argv[1]) or json.loads(Path(sys.argv[1]).read_text())
    hosts = 1 + max(int(host) for network in case["networks"] for host in network)
    os.makedirs("/run/netns", exist_ok=True)
    sh("mount -t tmpfs netns /run/netns")
    for host in range(hosts):
        sh(f"ip netns add host{host}")
        sh(f"ip -n host{host} link set lo up")
    wire(0, "mgmt", dict.fromkeys(range(hosts), MANAGEMENT_MBIT))
    for number, ports in enumerate(case["networks"], 1):
        wire(number, f"data{number}", ports)
    print(f"# optimum {case['optimum']} Mbit/s", flush=True)
    env = {"NCCL_SOCKET_IFNAME": os.environ.get("FABRIC_IFNAME", "mgmt,data"), "NCCL_IB_DISABLE": "1"}
    env |= {"NCCL_COMM_ID": "10.77.0.1:29600", "OXCCL_SECRET": os.urandom(24).hex()}
    env |= {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": str(hosts)}
    env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", f"host{host}", *sys.argv[3:]],
            env=os.environ | env | {"RANK": str(host), "NCCL_HOSTID": f"host{host}"},
            stdout=subprocess.DEVNULL if host else None,
        )
        for host in range(hosts)
    ]
    return max(abs(rank.wait()) for rank in ranks)


if __name__ == "__main__":
    sys.exit(main())
