"""From a node's settings to its lower tiers."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from baton.cluster.errors import StartError
from baton.cluster.fingerprint import with_weights
from baton.cluster.machine import host_memory_bytes
from baton.cluster.settings import Settings
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.step_meter import StepMeter
from baton.engine.loading import LoadedModel
from baton.engine.memory import gibibytes
from baton.engine.tiers.flags import DEFAULT_STORE_SIZE, check_tier_flags, parse_size
from baton.engine.tiers.folder_store import FolderStore
from baton.engine.tiers.host_pages import HostPages, SpreadHostPages, host_pages_for
from baton.engine.tiers.page_file import identity_of
from baton.engine.tiers.threads import CopyThreads, StoreThreads
from baton.engine.tiers.tiers import Tiers
from baton.kernels.pages import SpreadPool
from baton.proto.cluster_pb2 import Fingerprint

# Where pages wait for the store's writer: this much, or this share of the host's memory if that is less.
BUFFER_BYTES = 2 << 30
BUFFER_SHARE = 1 / 16
MOST_BUFFER_PAGES = 1 << 16
READERS = {"cpu": 2, "cuda": 8}
# In a store's identity, in place of any update's id.
UPDATED = "updated"


def open_tiers(
    settings: Settings,
    model: LoadedModel,
    fingerprint: Fingerprint,
    scheduler: Scheduler,
    meter: StepMeter,
    wake: Callable[[], None],
    spread: SpreadPool | None = None,
) -> Tiers | None:
    """None if the settings ask for no tier. A node with several ranks has a `spread` pool. Raises `StartError`."""
    check_tier_flags(settings.kv_host_tokens, settings.kv_store, settings.kv_store_size, settings.page_size)
    if not (settings.kv_host_tokens or settings.kv_store):
        return None
    if not model.causal:
        raise StartError(f"an encoder keeps no KV, so it has no use for {_asked(settings)}")
    pool, page_bytes = spread or model.pool, (spread.layout if spread else model.pool)[:, 0].nbytes
    host_pages, buffer_pages, store = settings.kv_host_tokens // settings.page_size, 0, None
    if settings.kv_store:
        limit_bytes = parse_size(settings.kv_store_size or DEFAULT_STORE_SIZE)
        own, updated = (
            identity_of(each, shard=0, shards=1) for each in (fingerprint, with_weights(fingerprint, UPDATED))
        )
        store = FolderStore(Path(settings.kv_store).expanduser(), limit_bytes, own, page_bytes, updated)
        buffer_bytes = min(BUFFER_BYTES, int(BUFFER_SHARE * host_memory_bytes()))
        buffer_pages = min(max(1, buffer_bytes // page_bytes), MOST_BUFFER_PAGES)
    host = _allocate(settings, model, pool, host_pages + buffer_pages, page_bytes)
    copies = CopyThreads(host, wake)
    # So that no request waits for a kernel to compile, or for a thread to start.
    copies.copy_down([0], [0]).result()
    copies.copy_up([0], [0]).result()
    threads = StoreThreads(store, pool, host, READERS[model.pool.device.type], wake) if store else None
    judge = None if settings.kv_prefetch == "always" else meter
    on_weights = store.change_weights if store else lambda _: None
    return Tiers(scheduler, judge, copies, host_pages, threads, buffer_pages, on_weights=on_weights)


def _allocate(
    settings: Settings, model: LoadedModel, pool: Tensor | SpreadPool, slots: int, page_bytes: int
) -> HostPages | SpreadHostPages:
    """A host would grant too much memory, and then kill the process as it filled."""
    size_bytes = slots * page_bytes
    weight_bytes = model.weight_bytes + sum(each.idle_bytes for each in (model.experts.layers if model.experts else ()))
    room_bytes = host_memory_bytes() - (0 if model.pool.is_cuda else weight_bytes + model.pool.shape[1] * page_bytes)
    needs = f"{_asked(settings)} needs {gibibytes(size_bytes)} of host memory"
    if size_bytes > room_bytes:
        raise StartError(f"{needs}, but there is room for {gibibytes(max(0, room_bytes))}")
    try:
        return host_pages_for(pool, slots)
    except (MemoryError, OSError) as error:
        raise StartError(f"{needs}, which cannot be had: {error}") from error


def _asked(settings: Settings) -> str:
    return f"--kv-host-tokens {settings.kv_host_tokens}" if settings.kv_host_tokens else "--kv-store"
