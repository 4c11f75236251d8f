"""An adapter in host memory, checked against one model and packed as a slot on the device holds it."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from baton.kernels.lora import ALIGN, ENTRY_WORDS, Site
from baton.models.config import ModelError
from baton.models.cuts import Cut
from baton.models.weights import Shapes


class Factors(NamedTuple):
    """One projection's change: `scale * b @ a`."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class HostAdapter:
    # Of its numbers and scales.
    digest: str
    weights: Tensor
    table: Tensor  # int32 [projections, ENTRY_WORDS]
    # By projection: views of `weights`.
    factors: Mapping[str, Factors]

    def to_bytes(self) -> bytes:
        """A safetensors file for `AdapterLayout.unpack`."""
        tensors: dict[str, Tensor] = {}
        for name, (a, b, scale) in self.factors.items():
            tensors |= {f"{name}.a": a.clone(), f"{name}.b": b.contiguous(), f"{name}.scale": torch.tensor(scale)}
        return safetensors.torch.save(tensors)


class AdapterLayout:
    """What adapters may change in one model. `layers` names the projections that each product joins."""

    def __init__(
        self,
        layers: Iterable[Sequence[str]],
        shapes: Shapes,
        targets: Collection[str],
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._layers = list(layers)
        self._target_modules = targets
        self.max_rank = max_rank
        self.dtype = dtype
        self.device = device
        # Each projection's outputs and inputs, in the order of a table's entries.
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.sites: dict[str, Site] = {}
        self.targets: set[str] = set()
        for names in self._layers:
            own = {name: shapes[f"{name}.weight"] for name in names}
            if targeted := [name for name in names if name.rpartition(".")[2] in targets]:
                self.sites[names[0]] = Site(len(self.shapes), tuple(shape[0] for shape in own.values()))
                self.targets.update(targeted)
            self.shapes |= own
        self.slot_numbers = sum(self._numbers(name, max_rank) for name in self.targets)

    def part(self, cuts: Mapping[str, Cut]) -> "AdapterLayout":
        """The same for a rank that holds these parts of the model's tensors."""
        layers = [names for names in self._layers if f"{names[0]}.weight" in cuts]
        shapes = {name: cut.shape for name, cut in cuts.items()}
        return AdapterLayout(layers, shapes, self._target_modules, self.max_rank, self.dtype, self.device)

    def pack_part(self, whole: HostAdapter, cuts: Mapping[str, Cut]) -> HostAdapter:
        """For the `part` with these cuts: B has the weight's rows, and A its columns. It may be left with nothing."""
        factors = {}
        for name, (a, b, scale) in whole.factors.items():
            if cut := cuts.get(f"{name}.weight"):
                factors[name] = Factors(cut.columns_of(a), cut.whole_rows().of(b), scale)
        return replace(self._pack(factors), digest=whole.digest)

    def check(self, name: str, a: Sequence[int], b: Sequence[int]) -> None:
        """Refuses factors of these shapes for that projection."""
        if name not in self.shapes and {"experts", "shared_experts", "gate"}.intersection(name.split(".")):
            raise ModelError(f"it changes {name}; adapters of experts and their routers are not served, so merge it")
        if name not in self.shapes:
            raise ModelError(f"it is for another model: this one has no projection {name}")
        outputs, inputs = self.shapes[name]
        if len(a) != 2 or not a[0] or [*a, *b] != [a[0], inputs, outputs, a[0]]:
            raise ModelError(
                f"it is for another model: {name} has factors of the shapes {list(a)} and {list(b)}, "
                f"where this one needs [rank, {inputs}] and [{outputs}, rank]"
            )
        if name not in self.targets:
            raise ModelError(f"it changes {name}, which --lora-target-modules leaves out")
        if a[0] > self.max_rank:
            raise ModelError(f"{name} has rank {a[0]}, above --max-lora-rank {self.max_rank}")

    def pack(self, factors: Mapping[str, Factors]) -> HostAdapter:
        if not factors:
            raise ModelError("it holds no LoRA tensors")
        for name, (a, b, _) in factors.items():
            self.check(name, a.shape, b.shape)
        return self._pack(factors)

    def _pack(self, factors: Mapping[str, Factors]) -> HostAdapter:
        weights = self._host_zeros(sum(self._numbers(name, len(a)) for name, (a, _, _) in factors.items()), self.dtype)
        table = self._host_zeros(len(self.shapes) * ENTRY_WORDS, torch.int32).view(-1, ENTRY_WORDS)
        packed, start = {}, 0
        for entry, name in zip(table, self.shapes, strict=True):
            if name not in factors:
                continue
            a, b, scale = factors[name]
            own_a = weights[start:][: a.numel()].view(a.shape).copy_(a)
            own_b = weights[start + a.numel() :][: b.numel()].view(b.T.shape).copy_(b.T)
            entry[0], entry[1] = start // ALIGN, len(a)
            scale = entry[2].view(torch.float32).copy_(torch.tensor(scale, dtype=torch.float64)).item()
            if not (math.isfinite(scale) and own_a.isfinite().all() and own_b.isfinite().all()):
                raise ModelError(f"{name} has a number or a scale that is not finite in {self.dtype}")
            packed[name] = Factors(own_a, own_b.T, scale)
            start += self._numbers(name, len(a))
        digest = hashlib.sha256(table.numpy().data)
        digest.update(weights.view(torch.uint8).numpy().data)
        return HostAdapter(digest.hexdigest()[:32], weights, table, packed)

    def unpack(self, data: bytes) -> HostAdapter:
        try:
            tensors = safetensors.torch.load(data)
            names = {key.rpartition(".")[0] for key in tensors}
            factors = {n: Factors(tensors[f"{n}.a"], tensors[f"{n}.b"], float(tensors[f"{n}.scale"])) for n in names}
        except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise ModelError(f"a peer's adapter is truncated or malformed: {error}") from error
        return self.pack(factors)

    def _numbers(self, name: str, rank: int) -> int:
        return -(-rank * sum(self.shapes[name]) // ALIGN) * ALIGN

    def _host_zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        """Pinned for a GPU, so that the host need not wait for a copy from them."""
        if self.device.type == "cpu":
            return torch.zeros(count, dtype=dtype)
        with torch.cuda.device(self.device):  # or a new thread would open the first GPU
            return torch.zeros(count, dtype=dtype, pin_memory=True)
