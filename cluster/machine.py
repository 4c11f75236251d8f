"""What this process may use of its machine, found without torch."""

import ctypes
import os
from pathlib import Path

import psutil

OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS_ROOT = Path("/sys/fs/cgroup")


def usable_cores(membership: Path = OWN_GROUPS, root: Path = GROUPS_ROOT) -> int:
    """The cores that this process may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders("cpu", membership, root):
        limit = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, max(1, int(limit[0]) // int(limit[1])))
    return cores


def host_memory_bytes(membership: Path = OWN_GROUPS, root: Path = GROUPS_ROOT) -> int:
    """The machine's memory, within a container's limit."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory", membership, root):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def free_host_bytes(membership: Path = OWN_GROUPS, root: Path = GROUPS_ROOT) -> int:
    """What this process could still take, within a container's limit. Cached files count as free."""
    rooms = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory", membership, root):
        limit = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") + _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            cached = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
            rooms.append(int(limit[0]) - int(used[0]) + cached)
    return min(rooms)


def gpu_count() -> int:
    """Asks the driver, which applies CUDA_VISIBLE_DEVICES. This makes no context, so it takes no GPU memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def gpu_pci_address(index: int) -> str | None:
    """As sysfs spells it. None if there is no such GPU."""
    if index >= gpu_count():
        return None
    driver, device, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(32)
    if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetPCIBusId(address, len(address), device):
        return None
    return address.value.decode().lower()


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
