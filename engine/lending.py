"""Gives a node's GPU memory to another process, such as a trainer, and takes it back.

Tensors come back at new addresses, so the graphs are captured again. That also frees their private pool meanwhile.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from baton.cluster.machine import free_host_bytes
from baton.engine.memory import gibibytes


class LendingError(Exception):
    """Memory cannot be given up or taken back now. Nothing has changed."""


class Graphs(Protocol):
    def drop_graphs(self) -> None: ...

    def restore_graphs(self) -> None: ...


class GpuLoan:
    """For the step loop's thread, while no other uses the pool. Make it once the node is warm."""

    def __init__(self, pool: Tensor, weight_holders: tuple[object, ...], graphs: Graphs | None) -> None:
        self._pool = pool
        self._weight_holders = weight_holders
        self.graphs = graphs
        self._serving_bytes = torch.cuda.memory_reserved(pool.device)
        self._weights_on_host: list[Tensor] = []

    def release(self, kv_cache: bool, weights: bool) -> None:
        """Name only parts that the node holds."""
        torch.cuda.synchronize(self._pool.device)
        if weights:
            tensors = [tensor for tensor in tensors_in(self._weight_holders) if tensor.is_cuda]
            _require("host memory", _storage_bytes(tensors), free_host_bytes())
            move_in_place(tensors, torch.device("cpu"))
            self._weights_on_host = tensors
        if kv_cache:
            self._pool.untyped_storage().resize_(0)  # every view of the pool shares this storage
        self._free_working_memory()

    def resume(self, kv_cache: bool, weights: bool) -> None:
        """Name only parts that are released. With the last of them, the node takes all that its steps need too."""
        device, pool = self._pool.device, self._pool.untyped_storage()
        is_last = (kv_cache or pool.nbytes() > 0) and (weights or not self._weights_on_host)
        torch.cuda.empty_cache()  # peers map the pool's whole allocation, so it must have one of its own
        needed_bytes = kv_cache * self._pool.nbytes + weights * _storage_bytes(self._weights_on_host)
        if is_last:
            needed_bytes = max(needed_bytes, self._serving_bytes - torch.cuda.memory_reserved(device))
        _require(f"memory on {device}", needed_bytes, torch.cuda.mem_get_info(device)[0])
        try:
            self._take(kv_cache, weights, is_last)
            return
        except RuntimeError as error:  # another process was quicker; cuBLAS has no error type for that
            cause = str(error).partition("\n")[0][:200]
        # Out here, since the error's frames held tensors.
        self.release(kv_cache, weights and not self._weights_on_host)
        raise LendingError(f"cannot take back {gibibytes(needed_bytes)} of memory on {device}: {cause}")

    def _take(self, kv_cache: bool, weights: bool, is_last: bool) -> None:
        if kv_cache:
            self._pool.untyped_storage().resize_(self._pool.nbytes)
        if weights:
            move_in_place(self._weights_on_host, self._pool.device)
            self._weights_on_host = []
        if is_last and self.graphs:
            self.graphs.restore_graphs()

    def _free_working_memory(self) -> None:
        if self.graphs:
            self.graphs.drop_graphs()
        torch._C._cuda_clearCublasWorkspaces()  # each capture's stream would leave one behind
        torch.cuda.empty_cache()


def tensors_in(root: object) -> Iterator[Tensor]:
    """Each tensor that `root` holds through containers and Baton's own objects, once, and what those are views of."""
    pending, seen = [root], set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            pending.append(item._base)
            yield item
        elif isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif type(item).__module__.startswith("baton."):
            pending += getattr(item, "__dict__", {}).values()


def move_in_place(tensors: list[Tensor], device: torch.device) -> None:
    """Whoever holds one of `tensors` then finds it on `device`, and views still share their memory. All or nothing."""
    copies = [(group, _copy_storage(group[0], device)) for group in _by_storage(tensors)]
    for group, storage in copies:
        for tensor in group:
            with torch.inference_mode(tensor.is_inference()):
                moved = torch.empty(0, dtype=tensor.dtype, device=device)
                tensor.data = moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _copy_storage(tensor: Tensor, device: torch.device) -> torch.UntypedStorage:
    source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    # Zeroing touches fresh host pages on all cores, where the copy would fault them in on one.
    return torch.zeros_like(source, device=device).copy_(source).untyped_storage()


def _by_storage(tensors: list[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.untyped_storage().data_ptr()].append(tensor)
    return list(groups.values())


def _storage_bytes(tensors: list[Tensor]) -> int:
    return sum(group[0].untyped_storage().nbytes() for group in _by_storage(tensors))


def _require(what: str, needed_bytes: int, free_bytes: int) -> None:
    if needed_bytes > free_bytes:
        raise LendingError(
            f"too little {what}: the node needs {gibibytes(needed_bytes)}, and {gibibytes(free_bytes)} is free"
        )
