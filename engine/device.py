"""The device that a node computes on, and what this process may use of it."""

import importlib.util
import math
import os
import re
from pathlib import Path

import psutil
import torch

from baton.cluster.errors import StartError

_CGROUPS = Path("/sys/fs/cgroup")


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", name):
        raise StartError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        raise StartError(f"cannot use --device {name}: {cause}")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise StartError(f"cannot use --device {name}: the last visible GPU is cuda:{count - 1}")
    if importlib.util.find_spec("triton") is None:
        raise StartError("a GPU needs the package triton, which is not installed; install it or pass --device cpu")
    return torch.device("cuda", index)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]


def usable_cores(membership: Path = Path("/proc/self/cgroup"), root: Path = _CGROUPS) -> int:
    """The cores that this process may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu", membership, root):
        limit = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return cores


def host_memory_bytes(membership: Path = Path("/proc/self/cgroup"), root: Path = _CGROUPS) -> int:
    """The machine's memory, within a container's limit."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory", membership, root):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def _cgroup_folders(controller: str, membership: Path, root: Path) -> list[Path]:
    """This process's control group and those above it, under cgroup v2 and v1. Any of them may set a limit."""
    folders = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [root / controllers / part for part in (group, *group.parents)]
    return folders


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
