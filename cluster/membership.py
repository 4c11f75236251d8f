"""Who is in the cluster. One interface over two stores: etcd, and a run directory on one machine.

A thread of its own talks to the store, so a busy event loop cannot let a lease run out, and a slow store cannot stall
the event loop. Nothing waits for the store: readers get the last known view.
"""

import asyncio
import logging
import os
import random
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol, Self

from baton.cluster.errors import StartError
from baton.cluster.records import RecordReader, encode_record
from baton.cluster.run_directory import RunDirectoryStore
from baton.cluster.settings import Settings
from baton.proto.cluster_pb2 import STATE_STARTING, Member, Role

DEFAULT_CLUSTER = "default"
FIRST_VIEW_WAIT_S = 1.0
WITHDRAW_WAIT_S = 2.0
# Every reader parses every write, so a change of load waits one more period for each so many bytes of its record.
BYTES_PER_PERIOD = 4096

log = logging.getLogger(__name__)


class Store(Protocol):
    """Records by member id. Only the membership thread calls a store."""

    period_s: float
    # How long a change of load alone may wait, on average, so that a large cluster does not swamp the store.
    load_period_s: float

    def sync(self, own: tuple[str, bytes] | None, on_view: Callable[[dict[str, bytes]], None]) -> None:
        """Keeps this process's id and record stored and leased, and views coming. ConnectionError if it cannot."""

    def close(self) -> None:
        """Withdraws this process's record."""


class Membership:
    """An async context manager. `members` is replaced on the event loop, never changed in place."""

    def __init__(self, store: Store) -> None:
        self.members: Mapping[str, Member] = {}
        self._store = store
        self._reader = RecordReader()
        self._callbacks: list[Callable[[], None]] = []
        self._own: Member | None = None
        self._unread: deque[dict[str, bytes]] = deque(maxlen=1)
        self._first_view = asyncio.Event()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._keep_in_sync, name="membership", daemon=True)

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._thread.start()
        first_view = asyncio.ensure_future(self._first_view.wait())
        await asyncio.wait([first_view], timeout=FIRST_VIEW_WAIT_S)
        first_view.cancel()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._closing = True
        self._wake.set()
        await asyncio.to_thread(self._thread.join, WITHDRAW_WAIT_S)

    def announce(self, member: Member) -> None:
        """Publishes a copy of `member`: at once if its state, role or planning changed, else with a lease's renewal.

        A load that routers get on their streams waits longer in a large cluster, and in a large record.
        """
        previous, latest = self._own, Member()
        latest.CopyFrom(member)
        self._own = latest
        if previous is None or _standing(previous) != _standing(latest):
            self._wake.set()

    def subscribe(self, callback: Callable[[], None]) -> None:
        """Calls `callback` on the event loop after each change of `members`."""
        self._callbacks.append(callback)

    def _keep_in_sync(self) -> None:
        encoded, own, failing, load_due = Member(), None, False, 0.0
        while not self._closing:
            load_is_due = (now := time.monotonic()) >= load_due
            if (member := self._own) is not None and member != encoded and (load_is_due or _is_news(member, encoded)):
                encoded, own = member, (member.id, encode_record(member))
            if load_is_due:
                load_due = now + self._load_wait_s(len(own[1]) if own else 0)
            try:
                self._store.sync(own, self._on_view)
                if failing:
                    log.info("membership works again")
                failing = False
            except ConnectionError as error:
                log.log(logging.DEBUG if failing else logging.WARNING, "%s; trying again until it works", error)
                failing = True
            self._wake.wait(self._store.period_s)
            self._wake.clear()
        self._store.close()

    def _load_wait_s(self, record_bytes: int) -> float:
        store = self._store
        wait_s = store.load_period_s + record_bytes // BYTES_PER_PERIOD * max(store.load_period_s, store.period_s)
        return wait_s * random.uniform(0.5, 1.5)  # or all would write together

    def _on_view(self, records: dict[str, bytes]) -> None:
        if not self._closing:
            self._unread.append(records)
            self._loop.call_soon_threadsafe(self._apply)

    def _apply(self) -> None:
        """Reads only the latest of a burst of views."""
        if not self._unread:
            return
        self._first_view.set()
        members = self._reader.read(self._unread.pop())
        if members != self.members and not self._closing:
            self.members = members
            for callback in self._callbacks:
                callback()


def _standing(member: Member) -> tuple[object, ...]:
    return member.state, member.role, member.HasField("planning"), member.planning


def _is_news(member: Member, stored: Member) -> bool:
    """Whether `member` says more than routers hear from it directly. With no router, the store is the only source."""
    return not member.routers or _without_load(member) != _without_load(stored)


def _without_load(member: Member) -> dict[str, object]:
    return {field.name: value for field, value in member.ListFields() if field.name not in ("load", "routers")}


def new_member(role: Role, host: str, address: str, metrics_address: str) -> Member:
    return Member(
        id=f"{role_name(role)}-{secrets.token_hex(4)}",
        role=role,
        state=STATE_STARTING,
        host=host,
        pid=os.getpid(),
        started_ms=time.time_ns() // 1_000_000,
        address=address,
        metrics_address=metrics_address,
    )


def role_name(role: Role) -> str:
    return Role.Name(role).removeprefix("ROLE_").lower()


def cluster_name(settings: Settings) -> str:
    name = DEFAULT_CLUSTER if settings.cluster is None else settings.cluster
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,128}", name):
        raise StartError(f"--cluster {name!r} must be 1 to 128 letters, digits, '.', '_' or '-'")
    return name


def check_membership(settings: Settings) -> None:
    """Raises StartError for flags that `open_membership` would refuse. It contacts nothing."""
    cluster_name(settings)
    if settings.etcd:
        from baton.cluster.etcd import etcd_access

        etcd_access(settings)
        return
    for name, value in vars(settings).items():
        if name.startswith("etcd_") and value:
            raise StartError(f"--{name.replace('_', '-')} needs --etcd")


def open_membership(settings: Settings, sees_others: bool = True) -> Membership:
    """Without `sees_others`, `members` need not list them, which spares etcd a copy of every write."""
    if not settings.etcd:
        return Membership(RunDirectoryStore(cluster_name(settings)))
    from baton.cluster.etcd import EtcdStore, etcd_access  # its stubs are slow to import

    return Membership(EtcdStore(etcd_access(settings), cluster_name(settings), sees_others=sees_others))
