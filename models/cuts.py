"""Which slice of each tensor a rank holds. It goes by the tensor's name, so a layer need not know.

Each half of a layer first widens, with products cut by their outputs, and then narrows, with one cut by its inputs. So
a rank's result is a partial sum, and the decoder adds those up.

That sum rounds differently for each number of ranks. So an exact model cuts the narrowing product by its outputs too,
and its ranks first join their inputs. Experts are cut as ever.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from baton.models.config import ModelError
from baton.models.shard import Shard

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
LAYER = re.compile(r"model\.layers\.(\d+)\.")
EXPERT = re.compile(r"\.experts\.(\d+)\.")
BY_OUTPUTS = ("q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj")
BY_KV_HEADS = ("k_proj", "v_proj")
BY_INPUTS = ("o_proj", "down_proj")


class Cut(NamedTuple):
    """Some rows of a tensor, and some columns of those if it is a matrix."""

    whole: tuple[int, ...]
    rows: range
    # None stands for all of them.
    columns: range | None = None

    @classmethod
    def all_of(cls, shape: tuple[int, ...]) -> "Cut":
        return cls(shape, range(shape[0]))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.whole[1:]) if self.columns is None else (len(self.rows), len(self.columns))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(part.start, part.stop) for part in (self.rows, self.columns) if part is not None)

    @property
    def has_all_rows(self) -> bool:
        return len(self.rows) == self.whole[0]

    def of(self, tensor: Any) -> Tensor:
        """`tensor` is whole, and may be a safetensors slice, of which nothing else is then read."""
        return tensor[self.slices]

    def columns_of(self, rows: Tensor) -> Tensor:
        return rows[(slice(None), *self.slices[1:])]

    def whole_rows(self) -> "Cut":
        return Cut(self.whole, self.rows)


def cut_tensors(
    shapes: Mapping[str, tuple[int, ...]], shard: Shard, layers: int, heads: int, kv_heads: int, exact: bool = False
) -> dict[str, Cut]:
    """Those of a decoder that the rank holds. Refuses a layout that does not divide the model."""
    own_layers, _, own_kv_heads = shard.layers(layers), shard.heads(heads), shard.kv_heads(kv_heads)
    experts = count_experts(shapes)
    if shard.ep_size > 1 and not experts:
        raise ModelError(f"cannot use --ep-size {shard.ep_size}: the model has no experts")
    own_experts = shard.experts(experts)
    cuts = {}
    for name, shape in shapes.items():
        layer, expert = LAYER.match(name), EXPERT.search(name)
        if name == EMBEDDING:
            cut = Cut.all_of(shape) if shard.embeds or (shard.leads and HEAD not in shapes) else None
        elif layer is None or int(layer[1]) >= layers:
            cut = Cut.all_of(shape) if shard.leads or name == FINAL_NORM else None
        elif int(layer[1]) not in own_layers or (expert and int(expert[1]) not in own_experts):
            cut = None
        elif name.split(".")[-2] in BY_KV_HEADS:
            head_dim = shape[0] // kv_heads
            cut = Cut(shape, range(own_kv_heads.start * head_dim, own_kv_heads.stop * head_dim))
        else:
            cut = _cut_in_layer(name, shape, shard, exact)
        if cut:
            cuts[name] = cut
    return cuts


def count_experts(names: Iterable[str]) -> int:
    return max((int(found[1]) + 1 for name in names if (found := EXPERT.search(name))), default=0)


def _cut_in_layer(name: str, shape: tuple[int, ...], shard: Shard, exact: bool) -> Cut | None:
    module, part = name.split(".")[-2], shard.part_of_expert if EXPERT.search(name) else shard.part
    if module in BY_OUTPUTS or (exact and module in BY_INPUTS and "experts." not in name):
        return Cut(shape, part(shape[0], f"outputs of {module}"))
    if module not in BY_INPUTS:
        return Cut.all_of(shape)
    if len(shape) == 1:  # a bias, which the sum must hold once
        return Cut.all_of(shape) if shard.tp_rank == 0 else None
    columns = part(shape[1], f"inputs of {module}")
    return Cut(shape, range(shape[0]), columns if len(columns) < shape[1] else None)
