"""The files that were prepared last, since a conversation sends its images again with every turn."""

from collections import OrderedDict
from collections.abc import Hashable

from baton.router.media.worker import Encoded


class Recent:
    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._kept: OrderedDict[Hashable, Encoded] = OrderedDict()

    def get(self, key: Hashable) -> Encoded | None:
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    def add(self, key: Hashable, encoded: Encoded) -> None:
        if key not in self._kept:
            self._kept[key] = encoded
            self._room -= len(encoded.tensors)
        while self._room < 0:
            self._room += len(self._kept.popitem(last=False)[1].tensors)
