import errno
import os
import random
import shutil
import stat
import struct
from array import array
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest
from xxhash import xxh3_128_digest

from baton.cluster.errors import StartError
from baton.cluster.page_keys import extend_keys
from baton.engine.tiers.folder_store import FolderStore
from baton.engine.tiers.page_file import identity_of
from baton.engine.tiers.store import Miss, Use
from baton.proto.cluster_pb2 import Fingerprint

GOLDEN = Path(__file__).with_name("golden")
PAGE_BYTES, BLOCK_BYTES = 32, 4096


def key_of(number):
    return number.to_bytes(32)


def page_of(number):
    return sha256(key_of(number)).digest()


def open_store(folder, pages=100, identity=bytes(32)):
    return FolderStore(folder, (pages + 1) * BLOCK_BYTES, identity, PAGE_BYTES)


def write(store, *numbers, used_ns=None):
    """A page's number is its time too, unless that is given."""
    return store.write([(Use(key_of(n), used_ns or n), memoryview(page_of(n))) for n in numbers])


def read(store, number):
    """The cause of the miss, or "hit"."""
    page = bytearray(PAGE_BYTES)
    try:
        store.read(key_of(number), memoryview(page))
    except Miss as miss:
        return miss.cause
    assert page == page_of(number)
    return "hit"


def path_of(folder, number):
    return next(folder.glob(f"*/*{key_of(number).hex()}.page"))


def test_a_store_of_the_first_version_opens_and_is_as_documented(tmp_path):
    fingerprint = Fingerprint(
        model="m", overrides="{}", weights="w", dtype="float32", page_size=2, kv_layout="1x2x1x2x2"
    )
    extend_keys(keys := [], array("i", [1, 2, 3, 4]), "salt", 2, 2)
    store = open_store(shutil.copytree(GOLDEN, tmp_path / "store"), identity=identity_of(fingerprint, 0, 1))
    store.read(keys[1], page := memoryview(bytearray(PAGE_BYTES)))
    assert page == bytes(range(32))

    identity = sha256(b"model=m\noverrides={}\nweights=w\ndtype=float32\npage_size=2\nkv_layout=1x2x1x2x2\nshard=0/1\n")
    first_key = sha256(sha256(b"namespace:salt").digest() + struct.pack("<2i", 1, 2)).digest()
    key = sha256(first_key + struct.pack("<2i", 3, 4)).digest()
    fields = b"BATONKV\n" + struct.pack("<IQ", 1, 32) + identity.digest() + key
    path = GOLDEN / "baton-kv-1" / f"{identity.hexdigest()[:32]}-{key.hex()}.page"
    assert path.read_bytes() == fields + xxh3_128_digest(fields + page) + page


def test_any_changed_or_missing_byte_is_a_miss_and_the_next_write_mends_it(tmp_path):
    store = open_store(tmp_path)
    write(store, 1)
    path = path_of(tmp_path, 1)
    whole, causes = path.read_bytes(), []
    flipped = [whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :] for at in range(len(whole))]
    for content in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"x"]:
        path.write_bytes(content)
        causes.append(read(store, 1))
        assert write(store, 1) == [""] and read(store, 1) == "hit"
    assert causes == ["foreign"] * 8 + ["version"] * 4 + ["foreign"] * 72 + ["corrupt"] * 48 + ["torn"] * 133
    assert write(store, 1) == ["present"]


def test_another_page_or_another_kind_of_file_under_a_pages_name_is_a_miss(tmp_path):
    store = open_store(tmp_path)
    write(store, 1, 2, 3, 4, 5)
    paths = [path_of(tmp_path, number) for number in range(1, 6)]
    for path in paths[1:]:
        path.unlink()
    shutil.copy(paths[0], paths[1])
    os.mkfifo(paths[2])
    paths[3].mkdir()
    paths[4].symlink_to(paths[0])
    assert [read(store, number) for number in range(1, 7)] == ["hit", "foreign", "foreign", "foreign", "io", "absent"]
    assert write(store, 2, 4, 6) == ["", "io", ""]


def test_fingerprints_and_shards_share_a_bound_but_no_page_and_no_flush(tmp_path):
    identities = [identity_of(Fingerprint(weights=weights), shard, 2) for weights in "ab" for shard in (0, 1)]
    stores = [open_store(tmp_path, 3, identity) for identity in identities]
    for number, store in enumerate(stores, 1):
        assert write(store, 1, used_ns=number) == [""]
    stores[1].clear()
    assert [read(store, 1) for store in stores] == ["absent", "absent", "hit", "hit"]


def test_stores_of_different_checkpoints_share_an_updates_pages_and_a_flush_drops_both_kinds(tmp_path):
    one, other = (FolderStore(tmp_path, 9 * BLOCK_BYTES, start * 32, PAGE_BYTES, b"u" * 32) for start in (b"a", b"b"))
    write(one, 1)
    for store in one, other:
        store.change_weights(is_updated=True)
    write(one, 2)
    assert [read(one, 1), read(other, 2)] == ["absent", "hit"]
    one.clear()
    assert not list(tmp_path.rglob("*.page"))


@pytest.mark.parametrize("seed", range(5))
def test_stores_that_share_a_folder_keep_the_pages_that_were_used_last(tmp_path, seed):
    rng, recent = random.Random(seed), []
    stores = [open_store(tmp_path, 6) for _ in range(3)]
    for now_ns in range(1, 150):
        store, number, action = rng.choice(stores), rng.randrange(14), rng.random()
        if action < 0.02:
            store.clear()
            recent = []
        elif action < 0.05:
            (tmp_path / "baton-kv-1/usage").write_bytes(rng.randbytes(rng.randrange(20)))
        elif action < 0.3 and number not in recent:
            assert store.touch([Use(key_of(number), now_ns)])
        else:
            assert not store.touch([Use(key_of(number), now_ns)]) or write(store, number, used_ns=now_ns) == [""]
            recent = [*(other for other in recent if other != number), number][-6:]
        assert {number for number in range(14) if read(store, number) == "hit"} == set(recent)


def test_writers_side_by_side_stay_within_the_bound(tmp_path):
    def fill(first):
        store = open_store(tmp_path, 10)
        for number in range(first, 200, 4):
            assert {*write(store, number, number + 1)} <= {"", "present", "full", "io"}
            with store._ledger.locked():
                assert store._ledger.used_bytes == len(list(tmp_path.glob("*/*-*"))) * BLOCK_BYTES <= 10 * BLOCK_BYTES

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(1, 5)))


def test_a_prefix_that_is_larger_than_the_store_keeps_its_start(tmp_path):
    store = open_store(tmp_path, 3)
    assert write(store, 9, 8) + write(store, 7, 6) + write(store, 5) == ["", "", "", "full", "full"]


def test_a_lower_bound_applies_at_the_start_and_only_its_own_files_go(tmp_path):
    write(open_store(tmp_path), 1, 2, 3)
    own = path_of(tmp_path, 1)
    others = [tmp_path / own.name, own.with_name("notes.page"), own.with_suffix(".page.bak")]
    for path in [*others, left_by_a_crash := own.with_suffix(f".{'0' * 16}.part")]:
        path.write_bytes(b"text")
        os.utime(path, ns=(0, 0))
    store = open_store(tmp_path, 1)
    store.write([])
    assert [read(store, n) for n in (1, 2, 3)] == ["absent", "absent", "hit"] and store.held_pages == 1
    store.clear()
    assert all(path.exists() for path in others) and not left_by_a_crash.exists() and not store.held_pages


def test_a_folder_that_vanishes_is_a_miss_and_is_made_again_for_its_user_alone(tmp_path):
    store = open_store(folder := tmp_path / "store")
    write(store, 1)
    shutil.rmtree(folder)
    assert read(store, 1) == "io" and write(store, 1) == [""] and read(store, 1) == "hit"
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o700, 0o600}


@pytest.mark.parametrize("call", ["open", "ftruncate", "writev", "rename"])
def test_a_full_disk_is_a_miss_and_leaves_no_file(tmp_path, monkeypatch, call):
    store, real = open_store(tmp_path), getattr(os, call)
    write(store, 1)

    def fail(*arguments):
        if call == "open" and (not arguments[1] & os.O_EXCL or key_of(2).hex() in arguments[0]):
            return real(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        assert write(store, 1, 2, 3) == ["present", "" if call == "open" else "full", "full"]
    assert not list(tmp_path.glob("*/*.part")) and write(store, 3) == [""]


def test_a_folder_or_a_size_that_cannot_work_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartError, match="cannot use --kv-store"):
        open_store(tmp_path / "file")
    with pytest.raises(StartError, match="one page of this model needs 8192"):
        open_store(tmp_path, pages=0)
