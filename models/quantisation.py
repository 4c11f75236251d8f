"""Which of a config's `quantization_config`s are FP8 checkpoints that Baton can serve."""

from typing import Any

from baton.models.config import Config

KEY = "quantization_config"
# The narrowest product that tensor cores take.
LEAST_BLOCK = 16


def declares_fp8(config: Config) -> bool:
    """Refuses any other quantisation. Which layers are in FP8 is left to the tensors' own dtypes."""
    settings = config.get(KEY)
    if settings is None:
        return False
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in ("fp8", "fbgemm_fp8", "compressed-tensors"):
        raise config.refusal(KEY, "its quant_method must be fp8, fbgemm_fp8 or compressed-tensors")
    block = settings.get("weight_block_size")
    if block and not (isinstance(block, list) and len(block) == 2 and all(map(_is_block_side, block))):
        raise config.refusal(KEY, f"weight_block_size must be two powers of two, each at least {LEAST_BLOCK}")
    if method == "compressed-tensors":
        groups = settings.get("config_groups")
        if not (isinstance(groups, dict) and groups and all(map(_is_fp8_group, groups.values()))):
            raise config.refusal(
                KEY, "config_groups must give weights and input_activations 8-bit floats, with no blocks"
            )
        for key in ("kv_cache_scheme", "transform_config"):
            if settings.get(key):
                raise config.refusal(KEY, f"its {key} must be null")
    return True


def block_inputs(config: Config) -> int:
    """How many inputs share a scale in a config that `declares_fp8` with blocks, or else 0."""
    settings = config.get(KEY) or {}
    return int((settings.get("weight_block_size") or (0, 0))[1])


def _is_block_side(side: Any) -> bool:
    return type(side) is int and side >= LEAST_BLOCK and side.bit_count() == 1


def _is_fp8_group(group: Any) -> bool:
    parts = [group.get(key) for key in ("weights", "input_activations")] if isinstance(group, dict) else [None]
    return all(
        isinstance(part, dict)
        and (part.get("type"), part.get("num_bits")) == ("float", 8)
        and part.get("strategy") in (None, "tensor", "channel", "token")
        for part in parts
    )
