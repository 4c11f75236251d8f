"""A node's adapters: all of them in host memory, and those that steps use in slots on the device."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.core.adapter_slots import BLANK, AdapterSlots
from baton.engine.core.plan import Span
from baton.engine.lora_flags import lora_enabled, starting_adapters, target_modules
from baton.kernels.lora import ENTRY_WORDS, LoraWork, Slots, most_tiles, most_words, sort_into_tiles
from baton.models.config import ModelError
from baton.models.cuts import Cut
from baton.models.lora import AdapterLayout, Factors, HostAdapter
from baton.models.lora_folder import read_adapter
from baton.models.registry import Architecture
from baton.models.weights import Rename

__all__ = ["Adapters", "HostAdapter", "StepAdapters", "adapter_layout", "slot_bytes", "starting_adapters"]

ADD, DROP, PIN = b"+", b"-", b"!"


def adapter_layout(
    settings: Settings, architecture: Architecture, dtype: torch.dtype, device: torch.device
) -> AdapterLayout | None:
    if not lora_enabled(settings):
        return None
    layers, shapes = architecture.joined_projections(), architecture.tensor_shapes()
    return AdapterLayout(layers, shapes, target_modules(settings), settings.max_lora_rank, dtype, device)


def slot_bytes(layout: AdapterLayout | None, count: int) -> int:
    return count * layout.slot_numbers * layout.dtype.itemsize if layout else 0


def refuse_adapters(settings: Settings, model: str) -> None:
    if lora_enabled(settings):
        raise StartError(f"cannot use --enable-lora or --lora-paths with {model}")


class StepAdapters(NamedTuple):
    work: LoraWork
    # Each with the slot that it must be in before the step.
    arrivals: list[tuple[int, HostAdapter]]

    def page_in(self) -> None:
        """Call it where the step is launched: the copies then follow the steps that read the slots before."""
        slots = self.work.slots
        for slot, adapter in self.arrivals:
            slots.weights[slot, : len(adapter.weights)].copy_(adapter.weights, non_blocking=True)
            slots.table[slot].copy_(adapter.table, non_blocking=True)


class Adapters:
    """Any thread may read or check. The rest is for the step loop.

    The slots hold a rank's part of each adapter. Rank 0 also keeps the whole of it, for its peers.
    """

    def __init__(
        self, whole: AdapterLayout, cuts: Mapping[str, Cut], rename: Rename, slot_count: int, graph_rows: int
    ) -> None:
        self.layout = layout = whole.part(cuts)
        # Takes each change, for the other ranks to `hear` in order with the steps.
        self.tell: Callable[[bytes], None] | None = None
        self._whole_layout = whole
        self._cuts = cuts
        self.slots = AdapterSlots(slot_count)
        self._rename = rename
        weights = torch.empty(slot_count, layout.slot_numbers, dtype=layout.dtype, device=layout.device)
        table = torch.zeros(slot_count, len(layout.shapes), ENTRY_WORDS, dtype=torch.int32, device=layout.device)
        self.on_device = Slots(weights, table, layout.max_rank, layout.sites)
        self._graph_tiles = torch.empty(most_words(graph_rows, slot_count), dtype=torch.int32, device=layout.device)
        name = min(whole.targets)
        outputs, inputs = whole.shapes[name]
        blank = whole.pack({name: Factors(torch.zeros(1, inputs), torch.zeros(outputs, 1), 0.0)})
        self._wholes: dict[str, HostAdapter] = {}
        self._host = {BLANK: self._part_of(blank)}

    def read(self, path: str) -> HostAdapter:
        """A PEFT folder or a Hugging Face name. Raises ModelError."""
        return read_adapter(path, self._whole_layout, self._rename)

    def read_bytes(self, data: bytes) -> HostAdapter:
        """What `HostAdapter.to_bytes` gave. Raises ModelError."""
        return self._whole_layout.unpack(data)

    def check_pins(self, digests: Collection[str]) -> None:
        if len(set(digests)) >= self.slots.count:
            raise ModelError(
                f"{len(set(digests))} pinned adapters would leave none of the {self.slots.count} slots of "
                "--max-loras-per-batch to the others"
            )

    def __contains__(self, digest: str) -> bool:
        return digest != BLANK and digest in self._host

    def get(self, digest: str) -> HostAdapter:
        return self._wholes[digest]

    def add(self, adapter: HostAdapter) -> None:
        if adapter.digest in self._wholes:
            return
        self._wholes[adapter.digest], self._host[adapter.digest] = adapter, self._part_of(adapter)
        if self.tell:
            self.tell(ADD + adapter.to_bytes())

    def drop(self, digest: str) -> None:
        """No sequence may use it any more, though a step in flight may."""
        self._host.pop(digest, None)
        self._wholes.pop(digest, None)
        self.slots.forget(digest)
        if self.tell:
            self.tell(DROP + digest.encode())

    def set_pinned(self, digests: Collection[str]) -> None:
        """Each keeps a slot from its first use on. Raises ModelError as `check_pins` does."""
        self.check_pins(digests)
        self.slots.pin(digests)
        if self.tell:
            self.tell(PIN + " ".join(digests).encode())

    def hear(self, change: bytes) -> None:
        """What rank 0 told."""
        kind, data = change[:1], change[1:]
        if kind == ADD:
            whole = self.read_bytes(data)
            self._host[whole.digest] = self._part_of(whole)
        elif kind == DROP:
            self.drop(data.decode())
        else:
            self.set_pinned(data.decode().split())

    def prepare(self, spans: Sequence[Span], pad_to: int = 0) -> StepAdapters:
        """With `pad_to`, the work has the address and size that it has for any step of that many rows."""
        rows_by_digest: dict[str, list[int]] = {}
        rows = 0
        for sequence, start, end, _, _ in spans:
            if sequence.adapter:
                rows_by_digest.setdefault(sequence.adapter, []).extend(range(rows, rows + end - start))
            rows += end - start
        slots, missing = self.slots.place(rows_by_digest)
        rows_by_slot = {slots[digest]: own for digest, own in rows_by_digest.items()}
        tiles = torch.from_numpy(sort_into_tiles(rows_by_slot, pad_to or rows, most_tiles(pad_to, self.slots.count)))
        if self.layout.device.type == "cuda":
            place = self._graph_tiles[: tiles.numel()] if pad_to else self._graph_tiles.new_empty(tiles.numel())
            tiles = place.view(tiles.shape).copy_(tiles.pin_memory(), non_blocking=True)
        return StepAdapters(LoraWork(self.on_device, tiles), [(slots[each], self._host[each]) for each in missing])

    def _part_of(self, whole: HostAdapter) -> HostAdapter:
        is_all = self.layout.shapes == self._whole_layout.shapes
        return whole if is_all else self.layout.pack_part(whole, self._cuts)
