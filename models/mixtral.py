"""Mixtral: Mistral's attention, and experts in every layer."""

from dataclasses import dataclass

from baton.models.config import Config
from baton.models.experts import ExpertsConfig, read_routing
from baton.models.families import mistral

# From a checkpoint's words to those of Transformers' modules, which a trainer sends.
_SPELLINGS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(ExpertsConfig):
    def tensor_name(self, stored: str) -> str | None:
        return super().tensor_name(".".join(_SPELLINGS.get(word, word) for word in stored.split(".")))


def mixtral(config: Config) -> MixtralConfig:
    config = config.with_defaults(
        sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2
    )
    dense, routing = mistral(config), read_routing(config, "num_local_experts", normalise=True)
    return MixtralConfig(**vars(dense), routing=routing, expert_size=dense.intermediate_size)
