"""From a node's settings to its lower tiers."""

from collections.abc import Callable
from pathlib import Path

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
from baton.engine.tiers.host_pages import HostPages
from baton.engine.tiers.page_file import identity_of
from baton.engine.tiers.threads import CopyThreads, StoreThreads
from baton.engine.tiers.tiers import Tiers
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
) -> Tiers | None:
    """None if the settings ask for no tier. Raises `StartError`."""
    check_tier_flags(settings.kv_host_tokens, settings.kv_store, settings.kv_store_size, settings.page_size)
    if not (settings.kv_host_tokens or settings.kv_store):
        return None
    if not model.causal:
        raise StartError(f"an encoder keeps no KV, so it has no use for {_asked(settings)}")
    pool, page_bytes = model.pool, model.pool[:, 0].nbytes
    host_pages, buffer_pages, store = settings.kv_host_tokens // settings.page_size, 0, None
    if settings.kv_store:
        limit_bytes = parse_size(settings.kv_store_size or DEFAULT_STORE_SIZE)
        own, updated = (
            identity_of(each, shard=0, shards=1) for each in (fingerprint, with_weights(fingerprint, UPDATED))
        )
        store = FolderStore(Path(settings.kv_store).expanduser(), limit_bytes, own, page_bytes, updated)
        buffer_bytes = min(BUFFER_BYTES, int(BUFFER_SHARE * host_memory_bytes()))
        buffer_pages = min(max(1, buffer_bytes // page_bytes), MOST_BUFFER_PAGES)
    host = _allocate(settings, model, host_pages + buffer_pages)
    copies = CopyThreads(host, wake)
    # So that no request waits for a kernel to compile, or for a thread to start.
    copies.copy_down([0], [0]).result()
    copies.copy_up([0], [0]).result()
    threads = StoreThreads(store, pool, host, READERS[pool.device.type], wake) if store else None
    judge = None if settings.kv_prefetch == "always" else meter
    on_weights = store.change_weights if store else lambda _: None
    return Tiers(scheduler, judge, copies, host_pages, threads, buffer_pages, on_weights=on_weights)


def _allocate(settings: Settings, model: LoadedModel, slots: int) -> HostPages:
    """A host would grant too much memory, and then kill the process as it filled."""
    pool = model.pool
    size_bytes = slots * pool[:, 0].nbytes
    room_bytes = host_memory_bytes() - (0 if pool.is_cuda else model.weight_bytes + pool.nbytes)
    needs = f"{_asked(settings)} needs {gibibytes(size_bytes)} of host memory"
    if size_bytes > room_bytes:
        raise StartError(f"{needs}, but there is room for {gibibytes(max(0, room_bytes))}")
    try:
        return HostPages(pool, slots)
    except (MemoryError, OSError) as error:
        raise StartError(f"{needs}, which cannot be had: {error}") from error


def _asked(settings: Settings) -> str:
    return f"--kv-host-tokens {settings.kv_host_tokens}" if settings.kv_host_tokens else "--kv-store"
