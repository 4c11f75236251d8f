"""Tells routers which pages a node gains and loses."""

from collections.abc import Collection, Iterable, Iterator

from baton.cluster.page_keys import short_key
from baton.proto.node_pb2 import CacheEvents


class CacheLog:
    """Notes only which keys have moved, and looks up where they are when it reports."""

    def __init__(self) -> None:
        # The keys in host memory. Whoever sets this calls `touch` for each that comes or goes.
        self.host_keys: Collection[bytes] = ()
        # By router id: the number of its last events.
        self._numbers: dict[str, int] = {}
        self._owed_everything: set[str] = set()
        self._touched: dict[bytes, None] = {}

    def subscribe(self, router_id: str) -> None:
        self._numbers.setdefault(router_id, 0)
        self._owed_everything.add(router_id)

    def unsubscribe(self, router_id: str) -> None:
        self._numbers.pop(router_id, None)
        self._owed_everything.discard(router_id)

    def touch(self, key: bytes) -> None:
        if self._numbers:
            self._touched[key] = None

    def start_over(self) -> None:
        self._owed_everything.update(self._numbers)

    def take(self, device_keys: Collection[bytes]) -> Iterator[tuple[str, CacheEvents]]:
        """Each router's news. The events are good until the next is yielded."""
        touched, self._touched = self._touched, {}
        owed, self._owed_everything = self._owed_everything, set()
        if not (touched or owed):
            return
        changes = self._locate(touched, device_keys)
        everything = self._locate({*device_keys, *self.host_keys} if owed else (), device_keys)
        everything.reset = True
        for router_id in self._numbers:
            if touched or router_id in owed:
                events = everything if router_id in owed else changes
                events.number = self._numbers[router_id] = self._numbers[router_id] + 1
                yield router_id, events

    def _locate(self, keys: Iterable[bytes], device_keys: Collection[bytes]) -> CacheEvents:
        on_device, on_host, gone = lists = list[int](), list[int](), list[int]()
        for key in keys:
            lists[0 if key in device_keys else 1 if key in self.host_keys else 2].append(short_key(key))
        return CacheEvents(on_device=on_device, on_host=on_host, gone=gone)
