"""A decoder whose layers feed forward through a mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.experts import CpuExperts, ExpertWeights, Mixture, Routing, Stack
from baton.models.config import Config, ModelError
from baton.models.decoder import DecoderConfig, linear_shapes
from baton.models.mlp import FeedForward
from baton.models.projection import load_projection
from baton.models.stacked import MAX_EXPERTS
from baton.models.weights import Shapes, Weights

MAX_CHOSEN = 32
BIAS = "mlp.gate.e_score_correction_bias"


def read_routing(
    config: Config, key: str, normalise: bool = False, scale: float = 1.0, sigmoid: bool = False, grouped: bool = False
) -> Routing:
    """`key` is the one that counts the experts."""
    experts = config.integer(key, most=MAX_EXPERTS)
    groups = config.integer("n_group", 1, most=experts) if grouped else 1
    chosen_groups = config.integer("topk_group", 1, most=groups) if grouped else 1
    if experts % groups or (sigmoid and chosen_groups < groups == experts):
        raise config.refusal("n_group", f"it must divide the {experts} experts into groups of two or more")
    chosen = config.integer("num_experts_per_tok", most=min(experts // groups * chosen_groups, MAX_CHOSEN))
    return Routing(experts, chosen, normalise, scale, sigmoid, groups, chosen_groups)


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(DecoderConfig):
    routing: Routing
    expert_size: int
    # The width of the MLP that every token passes through besides.
    shared_size: int = 0
    # These have one plain MLP.
    dense_layers: tuple[int, ...] = ()

    def mlp_shapes(self, layer: int) -> Shapes:
        if layer in self.dense_layers:
            return super().mlp_shapes(layer)
        experts, hidden = self.routing.experts, self.hidden_size
        widths = {f"mlp.experts.{expert}": self.expert_size for expert in range(experts)}
        widths |= {"mlp.shared_experts": self.shared_size} if self.shared_size else {}
        shapes = {**linear_shapes("mlp.gate", experts, hidden), **({BIAS: (experts,)} if self.routing.sigmoid else {})}
        for name, width in widths.items():
            shapes[f"{name}.gate_proj.weight"] = shapes[f"{name}.up_proj.weight"] = (width, hidden)
            shapes[f"{name}.down_proj.weight"] = (hidden, width)
        return shapes

    def new_mlp(self, weights: Weights, layer: int, exact: bool) -> FeedForward:
        if layer in self.dense_layers:
            return super().new_mlp(weights, layer, exact)
        return ExpertsMlp(weights, layer, self.routing, self.norm_eps, exact)

    def joined_projections(self) -> list[tuple[str, ...]]:
        """Adapters change attention and the plain MLPs, and no expert."""
        shapes = self.tensor_shapes()
        return [names for names in super().joined_projections() if f"{names[0]}.weight" in shapes]

    def activations_per_token(self) -> int:
        pairs = self.routing.chosen * (self.expert_size + self.hidden_size)
        return super().activations_per_token() + pairs + 3 * self.shared_size + 2 * self.routing.experts


class SharedExperts:
    def __init__(self, weights: Weights, prefix: str, exact: bool) -> None:
        self.gate_up = load_projection(weights, prefix, ("gate_proj", "up_proj"), exact)
        self.down = load_projection(weights, prefix, ("down_proj",), exact)
        gate_up, down = (weights.places[f"{prefix}.{name}.weight"].homes[0] for name in ("gate_proj", "down_proj"))
        self.matrices = (gate_up, down) if isinstance(gate_up, Tensor) and isinstance(down, Tensor) else None

    def __call__(self, normed: Tensor) -> Tensor:
        return self.down.of_gate(self.gate_up(normed))


class ExpertsMlp:
    """Every rank routes every token, and computes its own part of its own experts."""

    def __init__(self, weights: Weights, layer: int, routing: Routing, eps: float, exact: bool) -> None:
        prefix, held = f"model.layers.{layer}", weights.shard.experts(routing.experts)
        shared = f"{prefix}.mlp.shared_experts"
        self.shared = SharedExperts(weights, shared, exact) if f"{shared}.down_proj.weight" in weights else None
        loaded = ExpertWeights(
            norm=weights.load(f"{prefix}.post_attention_layernorm.weight"),
            eps=eps,
            router=weights.load(f"{prefix}.mlp.gate.weight"),
            # In 16 bits, neighbouring biases would be equal.
            bias=weights.load(f"{prefix}.{BIAS}", dtype=torch.float32) if routing.sigmoid else None,
            gate_up=_load_stack(weights, f"{prefix}.mlp.experts", held, ("gate_proj", "up_proj")),
            down=_load_stack(weights, f"{prefix}.mlp.experts", held, ("down_proj",)),
            held=held,
            shared=self.shared.matrices if self.shared else None,
        )
        try:
            self.mixture = _new_mixture(weights, loaded, routing, exact)
        except ValueError as error:
            raise ModelError(f"cannot serve the experts of {prefix}: {error}") from error
        self.layer = layer
        self.routing = routing
        self.expert_bytes = self.mixture.weight_bytes // len(held)
        # The least that a step reads is one token's experts. These are the rest.
        self.idle_bytes = self.mixture.weight_bytes * (routing.experts - routing.chosen) // routing.experts
        saved_by_packing = weights.counted_bytes(f"{prefix}.mlp.experts.") - self.mixture.weight_bytes
        weights.spared_bytes += saved_by_packing + self.idle_bytes

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        # Only a batch with no padding ever drops rows, so the slots that are left still tell which rows are tokens.
        return self.mixture(x, residual, batch.slots, self.shared)


def _load_stack(weights: Weights, prefix: str, held: range, parts: tuple[str, ...]) -> Stack:
    names = [f"{prefix}.{expert}.{part}.weight" for expert in held for part in parts]
    if not weights.narrow.isdisjoint(names):
        narrow = weights.load_narrow(*names)
        weights.moved(narrow, stack := Stack.of(narrow))
        return stack
    if weights.fp8.isdisjoint(names):
        return Stack(weights.load(*names))
    return Stack(*weights.load_fp8(*names))


def _new_mixture(weights: Weights, loaded: ExpertWeights, routing: Routing, exact: bool) -> Mixture:
    if weights.device.type == "cuda":
        from baton.kernels.experts_triton import TritonExperts

        return TritonExperts(loaded, routing, exact)
    mixture = CpuExperts(loaded, routing, exact)
    weights.moved(loaded.router, mixture.router.weight)
    for stack, home in ((loaded.gate_up, mixture.gate_up), (loaded.down, mixture.down)):
        weights.moved(stack if stack.group else stack.values, home)
    return mixture
