"""Tells routers which pages a node gains and loses."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from baton.cluster.page_keys import short_key
from baton.proto.node_pb2 import CacheEvents

# A whole list goes in pieces of this size, so that it stalls neither the step loop nor a router.
PIECE_KEYS = 4096


class CacheLog:
    """Notes only which keys have moved, and looks up where they are when it reports."""

    def __init__(self) -> None:
        # The keys in host memory. Whoever sets this calls `touch` for each that comes or goes.
        self.host_keys: Collection[bytes] = ()
        # By router id: the number of its last events.
        self._numbers: dict[str, int] = {}
        self._owed_everything: set[str] = set()
        # By router id: the rest of the whole list that it asked for.
        self._unsent: dict[str, Iterator[bytes]] = {}
        self._touched: dict[bytes, None] = {}

    @property
    def has_pieces_left(self) -> bool:
        return bool(self._unsent)

    def subscribe(self, router_id: str) -> None:
        self._numbers.setdefault(router_id, 0)
        self._owed_everything.add(router_id)

    def unsubscribe(self, router_id: str) -> None:
        self._numbers.pop(router_id, None)
        self._owed_everything.discard(router_id)
        self._unsent.pop(router_id, None)

    def touch(self, key: bytes) -> None:
        if self._numbers:
            self._touched[key] = None

    def start_over(self) -> None:
        self._owed_everything.update(self._numbers)

    def take(self, device_keys: Collection[bytes]) -> Iterator[tuple[str, CacheEvents]]:
        """Each router's news. The events are good until the next is yielded."""
        touched, self._touched = self._touched, {}
        owed, self._owed_everything = self._owed_everything, set()
        for router_id in owed:
            self._unsent[router_id] = iter([*device_keys, *self.host_keys])
        if not (touched or self._unsent):
            return
        changes = self._locate(touched, device_keys)
        for router_id in self._numbers:
            if router_id in self._unsent:
                events = self._locate([*touched, *self._next_piece(router_id)], device_keys)
                events.reset = router_id in owed
            elif touched:
                events = changes
            else:
                continue
            events.number = self._numbers[router_id] = self._numbers[router_id] + 1
            yield router_id, events

    def _next_piece(self, router_id: str) -> list[bytes]:
        piece = list(islice(self._unsent[router_id], PIECE_KEYS))
        if len(piece) < PIECE_KEYS:
            del self._unsent[router_id]
        return piece

    def _locate(self, keys: Iterable[bytes], device_keys: Collection[bytes]) -> CacheEvents:
        on_device, on_host, gone = lists = list[int](), list[int](), list[int]()
        for key in keys:
            lists[0 if key in device_keys else 1 if key in self.host_keys else 2].append(short_key(key))
        return CacheEvents(on_device=on_device, on_host=on_host, gone=gone)
