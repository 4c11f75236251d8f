"""The adapters in a node's host memory: those that are wanted, those still in use, and for a while those let go."""

import math
from collections.abc import Collection, Iterable

from baton.node.served_model import ChangeError, ReadAdapter, ServedModel
from baton.proto.cluster_pb2 import Adapter

# Long enough for a request to resume on another router.
GRACE_S = 30.0
MOST_IN_GRACE = 32


class HeldAdapters:
    def __init__(self, model: ServedModel, starting: Iterable[Adapter]) -> None:
        """The model has the `starting` ones already."""
        self.wanted = list(starting)
        # Why the node's flags do not allow what is wanted, as when it joins nodes that have higher limits.
        self.shortage = ""
        self._model = model
        # By digest: the record under which each was last wanted.
        self._records = {adapter.digest: adapter for adapter in self.wanted}
        # By digest, oldest first: when each that nobody needs may go.
        self._grace: dict[str, float] = {}
        self._pinned: set[str] = set()

    def __contains__(self, digest: str) -> bool:
        return digest in self._records

    @property
    def deadline(self) -> float:
        """When a `settle` is due."""
        return next(iter(self._grace.values()), math.inf)

    def listed(self) -> list[Adapter]:
        """As in `Holdings`."""
        return [adapter for adapter in self.wanted if adapter.digest in self] + self.unwanted()

    def unwanted(self) -> list[Adapter]:
        digests = {adapter.digest for adapter in self.wanted}
        return [adapter for digest, adapter in self._records.items() if digest not in digests]

    def check_room(self, name: str, pinned: bool) -> None:
        """Raises `ChangeError` unless this one could be wanted too."""
        others = [adapter for adapter in self.wanted if adapter.name != name]
        if shortage := self._shortage([*others, Adapter(name=name, pinned=pinned)]):
            raise ChangeError(shortage)

    def add(self, record: Adapter, adapter: ReadAdapter) -> None:
        if record.digest not in self:
            self._model.add_adapter(adapter)
            self._records[record.digest] = record

    def want(self, wanted: Iterable[Adapter]) -> None:
        self.wanted = list(wanted)
        self.shortage = self._shortage(self.wanted)
        self._records.update((adapter.digest, adapter) for adapter in self.wanted if adapter.digest in self)

    def settle(self, in_use: Collection[str] | None, now: float) -> list[Adapter]:
        """Pins and drops, and returns the unwanted ones that are still needed. `in_use` is None if nobody knows yet."""
        pinned = {each.digest for each in self.wanted if each.pinned and each.digest in self and not self.shortage}
        if pinned != self._pinned:
            self._model.pin_adapters(pinned)
            self._pinned = pinned
        unwanted = self.unwanted()
        if in_use is None:
            return [adapter for adapter in unwanted if adapter.digest not in self._grace]
        idle = {adapter.digest: self._grace.get(adapter.digest, now + GRACE_S) for adapter in unwanted}
        self._grace = {digest: idle[digest] for digest in sorted(idle, key=idle.__getitem__) if digest not in in_use}
        for digest, until in list(self._grace.items()):
            if until <= now or len(self._grace) > MOST_IN_GRACE:
                self._model.drop_adapter(digest)
                del self._grace[digest], self._records[digest]
        return [adapter for adapter in unwanted if adapter.digest in in_use]

    def _shortage(self, adapters: list[Adapter]) -> str:
        model, pins = self._model, len({adapter.digest for adapter in adapters if adapter.pinned})
        if adapters and not model.max_adapters:
            return "it was started without --enable-lora"
        if len(adapters) > model.max_adapters:
            return f"--max-loaded-loras {model.max_adapters} leaves no room for {len(adapters)} adapters"
        if pins and pins >= model.adapter_slots:
            return f"pinned adapters would fill --max-loras-per-batch {model.adapter_slots}, and leave others no slot"
        return ""
