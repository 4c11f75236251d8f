"""Which of the tensors that a trainer sends are the model's, and whether they fit."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from baton.kernels.fp8 import FP8
from baton.models.config import ModelError
from baton.models.places import Place, scale_of
from baton.models.stacked import unstacked
from baton.models.weights import Rename, listed

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
MAX_NAME_LENGTH = 256
MAX_DIMENSIONS = 8
# What DDP, FSDP, torch.compile, activation checkpointing and PEFT add to a parameter's name.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_model\.model|base_layer)\."
)


class Spec(NamedTuple):
    """A tensor as its sender describes it."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def parts(self) -> list["Spec"]:
        """Itself, or the matrices of a stack of experts, in the order of their bytes."""
        return [Spec(name, self.dtype, shape) for name, shape in unstacked(self.name, self.shape).items()]


def read_spec(name: str, dtype: str, shape: Iterable[int]) -> Spec:
    """`dtype` is as torch spells it."""
    if len(name) > MAX_NAME_LENGTH:
        raise ModelError(f"the name of tensor {name[:80]!r}... is longer than {MAX_NAME_LENGTH} characters")
    known = vars(torch).get(dtype.removeprefix("torch."))
    if not isinstance(known, torch.dtype):
        raise ModelError(f"tensor {name!r} has the unknown dtype {dtype[:40]!r}")
    spec = Spec(name, known, tuple(shape))
    if len(spec.shape) > MAX_DIMENSIONS:
        raise ModelError(f"tensor {name!r} has more than {MAX_DIMENSIONS} dimensions")
    return spec


class Layout:
    """A model's places, under all the names that they go by."""

    def __init__(self, places: Mapping[str, Place], tied: Mapping[str, str], rename: Rename) -> None:
        self.places = places
        self.tied = tied
        self._rename = rename
        # From the name of each FP8 tensor's scales to its own.
        self.scaled = {scale_of(name): name for name, place in places.items() if place.dtype == FP8}

    def own_name(self, sent: str) -> str | None:
        """A key of `places` or of `tied`, or None for what a checkpoint may hold and the model has no use for."""
        name = self._rename(_WRAPPERS.sub("", sent))
        if name is None or name.endswith(("rotary_emb.inv_freq", "rotary_emb.original_inv_freq")):
            return None
        if name in self.places or name in self.tied:
            return name
        if name.endswith(".input_scale") and name.removesuffix("input_scale") + "weight_scale" in self.scaled:
            return None
        if name.endswith(("_scale", "_scale_inv")) and not self.scaled:
            raise ModelError(f"tensor {sent!r} is of a quantised checkpoint, and the nodes did not start in FP8")
        if ".lora_" in name:
            raise ModelError(f"tensor {sent!r} is an adapter's; merge it, or load it with /load_lora_adapter")
        nearest = difflib.get_close_matches(name[:MAX_NAME_LENGTH], self.places, n=1, cutoff=0)
        raise ModelError(f"the model has no tensor {sent[:MAX_NAME_LENGTH]!r}; the nearest name is {nearest[0]!r}")

    def place(self, name: str) -> Place:
        return self.places[self.tied.get(name, name)]

    def match(self, specs: Iterable[Spec]) -> dict[str, Spec]:
        """Those that the model takes, by its own names. Refuses any that do not fit."""
        matched: dict[str, Spec] = {}
        for spec in specs:
            if (name := self.own_name(spec.name)) is None:
                continue
            if name in matched:
                raise ModelError(f"tensor {name!r} is given twice")
            self._check(name, spec)
            matched[name] = spec
        if not matched:
            raise ModelError("the update holds none of the model's tensors")
        scales = {scale_of(name) for name, spec in matched.items() if spec.dtype == FP8}
        if missing := scales - matched.keys():
            raise ModelError(f"the update lacks {listed(missing)}: a tensor in FP8 comes with its scales")
        if stray := (matched.keys() & self.scaled.keys()) - scales:
            raise ModelError(f"the update holds {listed(stray)}, but not the FP8 tensor that it scales")
        return matched

    def _check(self, name: str, spec: Spec) -> None:
        place = self.place(name)
        if spec.dtype == FP8 != place.dtype:
            raise ModelError(f"tensor {spec.name!r} is in FP8, and the nodes did not start with it in FP8")
        if spec.dtype not in (*FLOATS, FP8):
            raise ModelError(f"tensor {spec.name!r} is {spec.dtype}; it must be float32, bfloat16 or float16")
        one_for_all = ((), (1,), (1, 1), place.shape[:1]) if name in self.scaled else ()
        if spec.shape not in (place.shape, *one_for_all):
            raise ModelError(f"tensor {spec.name!r} has shape {list(spec.shape)}, but the model's is {[*place.shape]}")
