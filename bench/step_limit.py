"""The least time that a decode step can take: what it must read, at the device's copy bandwidth."""

from dataclasses import dataclass
from typing import Any

import psutil

from baton.cluster.addresses import is_loopback


class LimitUnavailable(Exception):
    """The message says why."""


@dataclass(frozen=True)
class StepLimit:
    device: str
    weight_bytes: int
    kv_bytes_per_token: int
    copy_bytes_per_s: float

    def step_s(self, context_tokens: float) -> float:
        return (self.weight_bytes + self.kv_bytes_per_token * context_tokens) / self.copy_bytes_per_s


def measure_step_limit(server_info: Any) -> StepLimit:
    """`server_info` is the answer of /get_server_info, or None."""
    if not isinstance(server_info, dict) or "nodes" not in server_info:
        raise LimitUnavailable("the server does not report its model's sizes")
    nodes = [node for node in server_info["nodes"] if node["role"] == "decode"]
    if len(nodes) != 1:
        raise LimitUnavailable(f"it is defined for one decode node, and there are {len(nodes)}")
    node = nodes[0]
    if not _runs_here(node["host"], node["pid"]):
        raise LimitUnavailable(f"{node['id']} does not run on this machine")
    return StepLimit(node["device"], node["weight_bytes"], node["kv_bytes_per_token"], _bandwidth(node["device"]))


def _runs_here(host: str, pid: int) -> bool:
    """The address alone proves nothing, since a tunnel makes any server's loopback look like ours."""
    addresses = (each.address for entries in psutil.net_if_addrs().values() for each in entries)
    local = is_loopback(host) or host in addresses
    try:
        return local and any("baton" in word for word in psutil.Process(pid).cmdline())
    except psutil.Error:
        return False


def _bandwidth(description: str) -> float:
    import torch  # slow to import, and needed for nothing else

    from baton.bench.limits import copy_bandwidth

    device = torch.device(description.split()[0])
    if device.type == "cuda" and (
        (device.index or 0) >= torch.cuda.device_count() or torch.cuda.get_device_name(device) not in description
    ):
        raise LimitUnavailable(f"this process cannot see the node's device, {description}")
    try:
        return copy_bandwidth(device)
    except RuntimeError as error:  # most likely, the nodes have left no memory for the copy
        raise LimitUnavailable(f"the copy on {description} failed: {str(error).splitlines()[0]}") from error
