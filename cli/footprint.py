"""What a model takes of memory, with no node started. Each function raises one of `UNKNOWN_SHAPE` if it cannot tell."""

import json
from pathlib import Path
from typing import Any

from baton.cluster.model_files import language_config, read_json_object
from baton.cluster.settings import Settings
from baton.engine.lora_flags import lora_enabled, target_modules

UNKNOWN_SHAPE = (KeyError, TypeError, ValueError, ArithmeticError, RecursionError)
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def rank_parameters(settings: Settings) -> float:
    """An overestimate for the fullest rank, with the adapters' slots. Slight, unless it has an encoder or a drafter."""
    config = _config(settings)
    hidden, layers = int(config["hidden_size"]), _rank_layers(config, settings)
    layer = _attention_parameters(config, settings.tp_size) + _mlp_parameters(config, settings.tp_size)
    # Tied embeddings count twice too, since a CPU keeps a packed copy for the output layer.
    parameters = layers * layer + 2 * hidden * int(config["vocab_size"])
    if lora_enabled(settings):
        q, kv = _widths(config, tp_size=1)
        widths = {"q_proj": q, "k_proj": kv, "v_proj": kv, "o_proj": q}
        per_rank = sum(hidden + widths.get(name, int(config["intermediate_size"])) for name in target_modules(settings))
        parameters += settings.max_loras_per_batch * settings.max_lora_rank * layers * per_rank
    if {"vision_config", "audio_config"} & config.keys() or settings.speculative_algorithm == "mtp":
        parameters += _most_parameters_in(settings.model)
    if settings.speculative_draft_model_path:
        parameters += 2 * _most_parameters_in(settings.speculative_draft_model_path)  # with packed copies
    return 1.02 * parameters


def rank_token_numbers(settings: Settings) -> int:
    """The numbers of one token's KV in the fullest rank's pool."""
    config = _config(settings)
    per_layer = _latent_width(config) if config.get("kv_lora_rank") else 2 * _widths(config, settings.tp_size)[1]
    return _rank_layers(config, settings) * per_layer


def context_tokens(settings: Settings) -> int:
    return settings.context_length or int(_config(settings)["max_position_embeddings"])


def _config(settings: Settings) -> dict[str, Any]:
    stored = read_json_object(Path(settings.model, "config.json"))
    return language_config(stored | json.loads(settings.json_model_override_args))


def _most_parameters_in(folder: str) -> float:
    """For parts whose shapes only a node knows. They are stored in at least 16 bits."""
    if not (sizes := [file.stat().st_size for file in Path(folder).glob("*.safetensors") if file.is_file()]):
        raise ValueError(f"{folder} has no weights")
    return sum(sizes) / 2


def _rank_layers(config: dict[str, Any], settings: Settings) -> int:
    return -(-int(config["num_hidden_layers"]) // settings.pp_size)


def _widths(config: dict[str, Any], tp_size: int) -> tuple[int, int]:
    """Of a rank's queries, and of its keys."""
    heads = int(config["num_attention_heads"])
    head_dim = int(config.get("head_dim") or int(config["hidden_size"]) // heads)
    kv_heads = int(config.get("num_key_value_heads") or heads)
    return -(-heads // tp_size) * head_dim, -(-kv_heads // tp_size) * head_dim


def _latent_width(config: dict[str, Any]) -> int:
    return int(config["kv_lora_rank"]) + int(config["qk_rope_head_dim"])


def _attention_parameters(config: dict[str, Any], tp_size: int) -> float:
    hidden = int(config["hidden_size"])
    if not config.get("kv_lora_rank"):
        return 2 * hidden * sum(_widths(config, tp_size))
    plain, rotated, value = (int(config[f"{part}_head_dim"]) for part in ("qk_nope", "qk_rope", "v"))
    query_rank = int(config.get("q_lora_rank") or 0)
    head = (query_rank or hidden) * (plain + rotated) + int(config["kv_lora_rank"]) * (plain + value) + value * hidden
    return hidden * (query_rank + _latent_width(config)) + head * int(config["num_attention_heads"]) / tp_size


def _mlp_parameters(config: dict[str, Any], tp_size: int) -> float:
    """Where only some layers have experts, each counts as the larger kind."""
    dense, experts = int(config["intermediate_size"]), max(int(config.get(key) or 0) for key in EXPERT_COUNTS)
    routed = (experts + int(config.get("n_shared_experts") or 0)) * int(config.get("moe_intermediate_size") or dense)
    return int(config["hidden_size"]) * (3 * max(dense, routed) / tp_size + experts)
