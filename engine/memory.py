"""How large a node's KV pool is. Integers only."""

from dataclasses import dataclass, replace

from baton.cluster.errors import StartError

GPU_FRACTION = 0.85
CPU_FRACTION = 0.25
# The kernels address a position in the pool with 32 bits.
MAX_POOL_TOKENS = 2**31 - 1


@dataclass(frozen=True)
class Memory:
    """A device's memory once the weights are on it."""

    on_gpu: bool
    total_bytes: int
    # What no process holds. On a CPU, whose pool is backed only as it fills, it is what the weights leave.
    free_bytes: int
    # With the adapters' slots. This node's own, so another on the same GPU does not change this one's share.
    weight_bytes: int
    # What steps will need besides.
    working_bytes: int
    # The node's ranks that share it, and so its default share.
    ranks: int = 1

    def after(self, more_bytes: int) -> "Memory":
        """Once further weights are on the device."""
        return replace(self, free_bytes=self.free_bytes - more_bytes, weight_bytes=self.weight_bytes + more_bytes)


@dataclass(frozen=True)
class PoolSizer:
    page_size: int
    page_bytes: int
    context_length: int
    max_running_requests: int

    def pages(self, memory: Memory, kv_tokens: int | None, fraction: float | None) -> int:
        if kv_tokens is not None:
            pages, asked = kv_tokens // self.page_size, f"--kv-tokens {kv_tokens}"
        elif fraction is not None:
            pages, asked = self._share(memory, fraction), f"--mem-fraction-static {fraction}"
        else:
            pages, asked = self._default(memory), "the default pool"
        if pages * self.page_bytes > memory.free_bytes:
            raise StartError(
                f"{asked} needs {gibibytes(pages * self.page_bytes)} for the KV pool, but the weights leave "
                f"{gibibytes(memory.free_bytes)} free, which is {memory.free_bytes // self.page_bytes * self.page_size}"
                " tokens"
            )
        if pages * self.page_size > MAX_POOL_TOKENS:
            raise StartError(f"{asked} is above the limit of {MAX_POOL_TOKENS} tokens in a pool")
        return pages

    def _share(self, memory: Memory, fraction: float) -> int:
        share_bytes = int(fraction * memory.total_bytes)
        if share_bytes < memory.weight_bytes + self.page_bytes:
            raise StartError(
                f"--mem-fraction-static {fraction} gives {gibibytes(share_bytes)}, which leaves no KV pool "
                f"beside {gibibytes(memory.weight_bytes)} of weights"
            )
        return self._useful(share_bytes - memory.weight_bytes)

    def _default(self, memory: Memory) -> int:
        fraction = (GPU_FRACTION if memory.on_gpu else CPU_FRACTION) / memory.ranks
        share_bytes = int(fraction * memory.total_bytes) - memory.weight_bytes
        spare_bytes = memory.free_bytes - memory.working_bytes
        # Where the weights take most of the share, go beyond it for one full context, with at most half of the rest.
        least_bytes = min(self._context_pages * self.page_bytes, spare_bytes // 2)
        pages = self._useful(min(max(share_bytes, least_bytes), spare_bytes))
        if pages < 1:
            raise StartError(
                f"out of memory: the weights leave {gibibytes(memory.free_bytes)} free and steps need about "
                f"{gibibytes(memory.working_bytes)}, so no KV pool fits; lower --chunked-prefill-size or "
                "--max-running-requests, or for a model of images --context-length"
            )
        return pages

    def _useful(self, pool_bytes: int) -> int:
        most_pages = min(self.max_running_requests * self._context_pages, MAX_POOL_TOKENS // self.page_size)
        return min(pool_bytes // self.page_bytes, most_pages)

    @property
    def _context_pages(self) -> int:
        return -(-self.context_length // self.page_size)


def gibibytes(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.2f} GiB"
