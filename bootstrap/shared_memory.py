"""Memory that other processes on this host can read, and that leaves nothing behind however a process ends.

It is an anonymous file, which a peer opens through /proc.
"""

import math
import mmap
import os
from pathlib import Path

import torch

from baton.bootstrap.cuda_ipc import export_memory
from baton.bootstrap.leases import LEASE_TABLE_BYTES, Leases
from baton.cluster.errors import StartError
from baton.proto.bootstrap_pb2 import SharedPool


def host_identity() -> str:
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"


def map_peer_file(path: str, size_bytes: int) -> mmap.mmap:
    # A private mapping that nobody writes shows the owner's pages, and cannot harm them.
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_COPY)


class NodeMemory:
    """Allocates a node's pool and lease table, in shared memory if `shared`."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        self._pool_path = ""
        self._pool_memory: mmap.mmap | None = None
        table, self._leases_path = self._allocate("baton-leases", LEASE_TABLE_BYTES)
        self.leases = Leases(memoryview(table).cast("Q"))

    def allocate_pool(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.type == "cuda":
            return torch.empty(shape, dtype=dtype, device=device)
        self._pool_memory, self._pool_path = self._allocate("baton-pool", math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(self._pool_memory, dtype=dtype).view(shape)

    def discard_pool(self) -> None:
        """Gives a CPU pool's pages back to the system. It then reads as zeros, and is backed again as it fills."""
        assert self._pool_memory is not None
        self._pool_memory.madvise(mmap.MADV_REMOVE if self._shared else mmap.MADV_DONTNEED)

    def describe(self, pool: torch.Tensor) -> SharedPool | None:
        if not self._shared:
            return None
        description = SharedPool(host=host_identity(), leases_path=self._leases_path, pages=pool.shape[1])
        if pool.is_cuda:
            try:
                description.cuda.CopyFrom(export_memory(pool))
            except OSError as error:
                hint = "unset expandable_segments in PYTORCH_ALLOC_CONF, or pass --transport tcp"
                raise StartError(f"the KV pool cannot be shared over CUDA IPC ({error}): {hint}") from error
        else:
            description.path = self._pool_path
        return description

    def _allocate(self, name: str, size_bytes: int) -> tuple[mmap.mmap, str]:
        if not self._shared:
            return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE), ""
        descriptor = os.memfd_create(name)
        os.ftruncate(descriptor, size_bytes)
        return mmap.mmap(descriptor, size_bytes), f"/proc/{os.getpid()}/fd/{descriptor}"
