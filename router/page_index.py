"""Which nodes hold which pages, in bounded memory.

Each node has a slot of two bits, "holds it" and "holds it on the device", and each page's key maps to the bits of its
holders. So a prompt is matched against the whole fleet in one walk.

Past its limit the index keeps only the keys that are multiples of a stride. Keys are digests, so these are spread
evenly over every prefix: a large fleet loses the last few pages of each match, and no match of any length.

A node is forgotten at once, by leaving its slot. A sweep clears the slot's bits later, a little at a time.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from math import isqrt

import numpy as np

from baton.proto.node_pb2 import CacheEvents

MAX_KEYS = 1 << 20
# By a key's first byte, so that no dictionary takes long to grow or to sweep.
SHARDS, SHARD_SHIFT = 256, 56
SWEEP_KEYS = 8192
# Of a prompt with more keys in the index, about three times their square root are looked up.
EXACT_KEYS = 1024
HELD, ON_DEVICE = 1, 2


@dataclass
class _Holder:
    slot: int
    # The index lacks this node's keys between multiples of this.
    stride: int
    last_number: int = 0
    is_blank: bool = True


class Match:
    """How many of one prompt's leading pages each node holds. It is good until the index changes."""

    def __init__(self, steps: list[tuple[int, int]], holders: dict[str, _Holder], ids: dict[int, str]) -> None:
        # A count of pages and the bits of the nodes that hold at least so many, longest first.
        self._steps = steps
        self._holders = holders
        self._ids = ids

    def pages(self, node_id: str) -> tuple[int, int]:
        """On the device, and there or in host memory."""
        if not self._steps or (holder := self._holders.get(node_id)) is None:
            return 0, 0
        held = HELD << 2 * holder.slot
        if not self._steps[-1][1] & held:
            return 0, 0
        return self._longest(ON_DEVICE << 2 * holder.slot), self._longest(held)

    def holders(self, turn: int = 0) -> Iterator[str]:
        """Longest prefix first. Equals come in an order that changes with `turn`."""
        seen, split = 0, 2 * (turn % (len(self._ids) or 1))
        for _, step in self._steps:
            fresh = step & ~seen
            for bits in (fresh >> split << split, fresh & ((1 << split) - 1)):
                while bits:
                    slot = (bits.bit_length() - 1) // 2
                    both = (HELD | ON_DEVICE) << 2 * slot
                    bits &= ~both
                    seen |= both
                    yield self._ids[slot]

    def _longest(self, bit: int) -> int:
        if self._steps[0][1] & bit:
            return self._steps[0][0]
        index = bisect_left(self._steps, bit, key=lambda step: step[1] & bit)
        return self._steps[index][0] if index < len(self._steps) else 0


class PageIndex:
    def __init__(self, max_keys: int = MAX_KEYS) -> None:
        self.stride = 1
        self._max_keys = max_keys
        self._shards: list[dict[int, int]] = [{} for _ in range(SHARDS)]
        self._key_count = 0
        self._holders: dict[str, _Holder] = {}
        self._ids: dict[int, str] = {}
        self._live_bits = 0
        # The largest stride of any holder.
        self._read_stride = 1
        self._slot_count = 0
        self._free_slots: list[int] = []
        # Slots that wait for a sweep, those that this sweep clears, and the shards that it has yet to visit.
        self._left_slots: list[int] = []
        self._swept_slots: list[int] = []
        self._unswept = 0

    def __len__(self) -> int:
        return self._key_count

    def __contains__(self, node_id: str) -> bool:
        return node_id in self._holders

    @property
    def is_sweeping(self) -> bool:
        return bool(self._unswept or self._left_slots)

    def add(self, node_id: str) -> None:
        if self._free_slots:
            slot = heappop(self._free_slots)
        else:
            slot, self._slot_count = self._slot_count, self._slot_count + 1
        self._holders[node_id], self._ids[slot] = _Holder(slot, self.stride), node_id
        self._live_bits |= (HELD | ON_DEVICE) << 2 * slot

    def remove(self, node_id: str) -> None:
        if holder := self._holders.pop(node_id, None):
            del self._ids[holder.slot]
            self._live_bits &= ~((HELD | ON_DEVICE) << 2 * holder.slot)
            if holder.is_blank:
                heappush(self._free_slots, holder.slot)
            else:
                self._left_slots.append(holder.slot)

    def apply(self, node_id: str, events: CacheEvents) -> bool:
        """False if events before these were lost, so that the node must be asked for all that it holds."""
        if events.reset:
            self.remove(node_id)
            self.add(node_id)
        holder = self._holders[node_id]
        if not events.reset and events.number <= holder.last_number:
            return True
        is_next = events.reset or events.number == holder.last_number + 1
        holder.last_number = events.number
        self._write(holder, events.gone, 0)
        self._write(holder, events.on_host, HELD)
        self._write(holder, events.on_device, HELD | ON_DEVICE)
        while self._key_count > self._max_keys:
            self._make_room()
        return is_next

    def match(self, keys: Sequence[int]) -> Match:
        steps, bits, pages = [], self._live_bits, 0
        shards, last = self._shards, None
        for place in self._places(keys):
            key = keys[place]
            if (found := shards[key >> SHARD_SHIFT].get(key, 0)) is not last:
                last, fewer = found, bits & found
                if pages and fewer != bits:
                    steps.append((pages, bits))
                if not (bits := fewer):
                    break
            pages = place + 1
        if pages and bits:
            steps.append((pages, bits))
        return Match(steps[::-1], self._holders, self._ids)

    def tidy(self) -> bool:
        """Call a few times a second. True if the stride has become finer, so that every node must be asked again."""
        if self.is_sweeping:
            self._sweep()
        elif self._read_stride > self.stride:
            self._read_stride = max([self.stride, *(holder.stride for holder in self._holders.values())])
        elif self.stride > 1 and self._key_count < self._max_keys // 8:
            self.stride //= 2
            return True
        return False

    def _places(self, keys: Sequence[int]) -> Iterable[int]:
        """Which of a prompt's pages to look up."""
        places: Sequence[int] = range(len(keys))
        if self._read_stride > 1:
            places = (np.asarray(keys, np.uint64) & (self._read_stride - 1) == 0).nonzero()[0].tolist()
        return places if len(places) <= EXACT_KEYS else self._skip_runs(keys, places)

    def _skip_runs(self, keys: Sequence[int], places: Sequence[int]) -> Iterator[int]:
        """Caches lose a prefix from its end. So a run is whole if it ends with the holders that it began with."""
        run_length, before = isqrt(len(places)), None
        for start in range(0, len(places), run_length):
            run = places[start : start + run_length]
            key = keys[run[-1]]
            found = self._shards[key >> SHARD_SHIFT].get(key, 0)
            yield from run[-1:] if found == before else run
            before = found

    def _write(self, holder: _Holder, keys: Sequence[int], state: int) -> None:
        if not keys:
            return
        others, own = ~((HELD | ON_DEVICE) << 2 * holder.slot), state << 2 * holder.slot
        shards, named = self._shards, np.asarray(keys, np.uint64)
        # Neighbours have the same holders, and so can share one number, which in a large fleet is long.
        last, new = 0, own
        for key in named[named % self.stride == 0].tolist():
            shard = shards[key >> SHARD_SHIFT]
            if (old := shard.get(key, 0)) != last:
                last, new = old, old & others | own
            if new:
                shard[key] = new
                self._key_count += not old
                holder.is_blank = False
            elif old:
                del shard[key]
                self._key_count -= 1

    def _make_room(self) -> None:
        if not self.is_sweeping:
            self.stride *= 2
            self._read_stride = max(self._read_stride, self.stride)
            for holder in self._holders.values():
                holder.stride = max(holder.stride, self.stride)
            self._unswept = SHARDS
        self._sweep()

    def _sweep(self) -> None:
        if not self._unswept:
            self._swept_slots, self._left_slots, self._unswept = self._left_slots, [], SHARDS
        stale = sum((HELD | ON_DEVICE) << 2 * slot for slot in self._swept_slots)
        budget, skipped = SWEEP_KEYS, self.stride - 1
        while self._unswept and budget > 0:
            self._unswept -= 1
            shard = self._shards[self._unswept]
            kept = {
                key: rest
                for key, bits in shard.items()
                if not key & skipped and (rest := bits & ~stale if bits & stale else bits)
            }
            self._shards[self._unswept] = kept
            self._key_count -= len(shard) - len(kept)
            budget -= len(shard)
        while self._swept_slots and not self._unswept:
            heappush(self._free_slots, self._swept_slots.pop())
