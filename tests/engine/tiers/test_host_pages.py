"""Bytes between a real pool, host memory and a real folder."""

import random
import threading

import pytest
import torch

from baton.engine.tiers import host_pages
from baton.engine.tiers.folder_store import FolderStore
from baton.engine.tiers.host_pages import HostPages, host_pages_for
from baton.engine.tiers.store import Use
from baton.engine.tiers.store_read import StoreRead
from baton.engine.tiers.threads import CopyThreads, StoreThreads
from tests.engine.pieces import Ranks
from tests.running import wait_until

PAGES = 200
KEYS = [page.to_bytes(32) for page in range(PAGES)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_pool(device, dtype=torch.bfloat16):
    """Any bits, NaNs too."""
    return torch.randint(256, (3, PAGES, 2, 2, 4, 16), dtype=torch.uint8, device=device).view(dtype)


def bits(pool):
    """A copy, made once all that is queued has run, since the copy threads have streams of their own."""
    return pool.view(torch.uint8).cpu().clone()


def stored(pool, store, readers=3):
    host = host_pages_for(pool, PAGES)
    CopyThreads(host, lambda: None).copy_down(range(PAGES), range(PAGES)).result()
    threads = StoreThreads(store, pool, host, readers, lambda: None)
    assert threads.write([(Use(key, 1), slot) for slot, key in enumerate(KEYS)]).result() == [""] * PAGES
    return threads


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_pages_come_back_bit_for_bit_and_no_other_changes(device, dtype, monkeypatch):
    rng, pool = random.Random(0), random_pool(device, dtype)
    monkeypatch.setattr(host_pages, "BLOCK_BYTES", 7 * pool[:, 0].nbytes)
    expected, copies = bits(pool), CopyThreads(HostPages(pool, 60), lambda: None)
    sources, targets, slots = rng.sample(range(PAGES), 50), rng.sample(range(PAGES), 50), rng.sample(range(60), 50)
    copies.copy_down(sources, slots).result()
    copies.copy_up(slots, targets).result()
    expected[:, targets] = expected[:, sources]
    assert torch.equal(bits(pool), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_read_fills_the_pages_before_the_first_that_the_store_lacks(device, tmp_path):
    pool = random_pool(device)
    original = bits(pool)
    threads = stored(pool, FolderStore(tmp_path, 10**9, bytes(32), pool[:, 0].nbytes))
    for index in (3, 150):
        next(tmp_path.glob(f"*/*{KEYS[index].hex()}.page")).unlink()
    read = StoreRead(KEYS, range(PAGES)[::-1], {3: 3}, threads.batch_pages)  # as if one still awaited the writer
    threads.read(read)
    wait_until(lambda: read.complete and read.stop())
    assert (read.filled, read.cause) == (150, "absent")
    assert torch.equal(bits(pool).flip(1)[:, :150], original[:, :150])


def test_a_read_that_hangs_can_be_stopped_and_never_writes_the_pool_afterwards(tmp_path):
    pool, hung, freed = random_pool("cpu"), threading.Event(), threading.Event()

    class Hanging(FolderStore):
        hangs = False

        def read(self, key, into):
            if self.hangs and key == KEYS[-1]:
                hung.set()
                freed.wait(60)
            super().read(key, into)

    store = Hanging(tmp_path, 10**9, bytes(32), pool[:, 0].nbytes)
    threads, store.hangs = stored(pool, store, readers=1), True
    pool.zero_()
    read = StoreRead(KEYS, range(PAGES), {}, threads.batch_pages)
    threads.read(read)
    assert hung.wait(60) and read.stop()
    freed.set()
    wait_until(lambda: not read.taken)
    assert read.filled == 192 and bits(pool)[:, 191].any() and not bits(pool)[:, 192:].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("page_shape", [(2, 2, 4, 16), (1, 1, 4, 576)])
@pytest.mark.parametrize(("writer", "reader"), [((2, 1), (1, 1)), ((1, 1), (4, 2)), ((4, 1), (1, 3))])
def test_pages_that_one_layout_stored_fill_the_ranks_of_another(device, page_shape, writer, reader, tmp_path):
    original = torch.randint(256, (3, PAGES, *page_shape), dtype=torch.uint8, device=device).view(torch.bfloat16)
    source, target = Ranks(original, *writer), Ranks(torch.zeros_like(original), *reader)
    expected = bits(original).flip(1)
    store = FolderStore(tmp_path, 10**9, bytes(32), original[:, 0].nbytes)
    stored(source.pools[0] if writer == (1, 1) else source.spread, store)
    pool = target.pools[0] if reader == (1, 1) else target.spread
    threads = StoreThreads(store, pool, host_pages_for(pool, 1), 3, lambda: None)
    read = StoreRead(KEYS, range(PAGES)[::-1], {}, threads.batch_pages)
    threads.read(read)
    wait_until(lambda: read.complete and read.stop())
    assert read.filled == PAGES and target.hold(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_a_spread_pools_pages_come_back_from_scattered_slots(dtype, monkeypatch):
    rng, pool = random.Random(0), random_pool("cpu", dtype)
    monkeypatch.setattr(host_pages, "BLOCK_BYTES", 7 * pool[:, 0].nbytes)
    expected, ranks = bits(pool), Ranks(pool, 4, 2)
    copies = CopyThreads(host_pages_for(ranks.spread, 60), lambda: None)
    sources, targets, slots = rng.sample(range(PAGES), 50), rng.sample(range(PAGES), 50), rng.sample(range(60), 50)
    copies.copy_down(sources, slots).result()
    copies.copy_up(slots, targets).result()
    expected[:, targets] = expected[:, sources]
    assert ranks.hold(expected)
