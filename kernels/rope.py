"""Rotary embedding, fused with the write of keys and values into their pages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton.kernels.norm import normalise

# `type` is the old name of `rope_type`. `partial_rotary_factor` reaches us as `rotary_dim`.
_COMMON_KEYS = ("rope_type", "type", "partial_rotary_factor")
_REQUIRED_KEYS = {
    "default": ("rope_theta",),
    "linear": ("rope_theta", "factor"),
    "llama3": ("rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("rope_theta", "factor", "original_max_position_embeddings"),
}
_OPTIONAL_KEYS = {"yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")}


class Axes(NamedTuple):
    """M-RoPE: each pair of a head's dimensions turns by the token's place in time, in height or in width."""

    shifts: Tensor  # int32 [tokens, 3]: each of these places, less the token's position
    of_pair: Tensor  # int32 [pairs]


def pair_axes(sections: Sequence[int], interleaved: bool) -> tuple[int, ...]:
    """`sections` counts each axis's pairs. They lie end to end, or take turns until those of space have run out."""
    if interleaved:
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections)))
    return tuple(axis for axis, pairs in enumerate(sections) for _ in range(pairs))


def rope_table(
    rotary_dim: int, max_positions: int, rope_parameters: Mapping[str, Any], device: torch.device | str
) -> Tensor:
    """Float32 [max_positions, rotary_dim]: each pair's cosine, then each pair's sine.

    `rope_parameters` is a Transformers config's. Angles are rounded in float32, as they were when the model was
    trained, and on the CPU, so that every device holds the same table.
    """
    kind = _checked_type(rope_parameters)
    if rotary_dim <= 0 or rotary_dim % 2:
        raise ValueError(f"the rotary dimension must be positive and even, not {rotary_dim}")
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
    positions_per_radian = rope_parameters["rope_theta"] ** exponents
    frequencies, magnitude = 1 / positions_per_radian, 1.0
    if kind == "linear":
        frequencies = frequencies / rope_parameters["factor"]
    elif kind == "llama3":
        frequencies = _llama3_frequencies(frequencies, rope_parameters)
    elif kind == "yarn":
        frequencies = _yarn_frequencies(positions_per_radian, rope_parameters)
        magnitude = _yarn_magnitude(rope_parameters)
    angles = torch.outer(torch.arange(max_positions, dtype=torch.float32, device="cpu"), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(magnitude).to(device)


def _checked_type(parameters: Mapping[str, Any]) -> str:
    kind: str = parameters.get("rope_type", parameters.get("type", "default"))
    if kind not in _REQUIRED_KEYS:
        raise ValueError(f"rope_type {kind!r} is not supported; these are: {', '.join(_REQUIRED_KEYS)}")
    for key, value in parameters.items():
        if value is not None and key not in _COMMON_KEYS + _REQUIRED_KEYS[kind] + _OPTIONAL_KEYS.get(kind, ()):
            raise ValueError(f"rope parameter {key!r} is not supported with rope_type {kind!r}")
    for key in _REQUIRED_KEYS[kind]:
        value = parameters.get(key)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"rope_type {kind!r} needs a positive number for {key!r}, not {value!r}")
    return kind


def _llama3_frequencies(frequencies: Tensor, parameters: Mapping[str, Any]) -> Tensor:
    """Slows the pairs that turn few times in the original context, keeps those that turn often, and blends between."""
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = parameters["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return (1 - kept) * frequencies / parameters["factor"] + kept * frequencies


def _yarn_frequencies(positions_per_radian: Tensor, parameters: Mapping[str, Any]) -> Tensor:
    """Like llama3's, but the blend is linear in the pair's index."""
    pairs = len(positions_per_radian)

    def pair_that_turns(times: float) -> float:
        positions = parameters["original_max_position_embeddings"] / (times * 2 * math.pi)
        return pairs * math.log(positions) / math.log(parameters["rope_theta"])

    first, last = pair_that_turns(parameters.get("beta_fast") or 32), pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs, dtype=torch.float32, device="cpu") - first) / (last - first or 1e-3)).clamp(0, 1)
    return 1 / (parameters["factor"] * positions_per_radian) * (1 - kept) + 1 / positions_per_radian * kept


def _yarn_magnitude(parameters: Mapping[str, Any]) -> float:
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    growth = 0.1 * math.log(max(parameters["factor"], 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return float((1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"]))
    return 1 + growth


def rope_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    slots: Tensor,
    table: Tensor,
    cache: Tensor,
    *,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    axes: Axes | None = None,
) -> None:
    """Rotates q in place, and writes rotated k and plain v to their slots in `cache`. Slot -1 writes nothing.

    q is [tokens, heads, head_dim], k and v are [tokens, kv_heads, head_dim], and all may be views of one projection.
    `cache` is [pages, 2, kv_heads, page_size, head_dim]. Only the first `table.shape[1]` dimensions of a head turn:
    neighbours pair up if `interleaved`, else the two halves do. `q_norm` and `k_norm` are the weights of an RMSNorm
    over each head, which comes first. A float8_e4m3fn cache takes the nearest value that it can hold, with no scale.
    """
    _check_shapes(q, k, v, positions, slots, table, cache)
    if any(weight is not None and weight.shape != q.shape[2:] for weight in (q_norm, k_norm)):
        raise ValueError("q_norm and k_norm must be [head_dim]")
    if axes:
        _check_axes(axes, len(q), table.shape[1] // 2)
    if q.is_cuda:
        from baton.kernels import rope_triton

        tensors = q, k, v, positions, slots, table, cache
        rope_triton.rope_and_store(*tensors, interleaved=interleaved, q_norm=q_norm, k_norm=k_norm, eps=eps, axes=axes)
        return
    if axes:  # each token gets a row of its own
        places = (positions[:, None] + axes.shifts).index_select(1, axes.of_pair.repeat(2))
        table, positions = table.gather(0, places.long()), torch.arange(len(q), dtype=torch.int32)
    if cache.dtype == table.dtype == torch.float32 and positions.dtype == slots.dtype == torch.int32:
        from baton.kernels import rows_cpu

        if q_norm is not None:
            q.copy_(normalise(q, q_norm, eps))
        if k_norm is not None:
            k = normalise(k, k_norm, eps)
        rows_cpu.rope_and_store(*[x.numpy() for x in (q, k, v, positions, slots, table, cache)], interleaved)
        return
    # Queries and keys turn as one tensor, since a decode step's time here goes on the number of calls.
    heads = torch.cat([x if w is None else normalise(x, w, eps) for x, w in ((q, q_norm), (k, k_norm))], dim=1)
    _rotate(heads, table.index_select(0, positions).to(q.dtype), interleaved)
    q.copy_(heads[:, : q.shape[1]])
    kv = torch.stack([heads[:, q.shape[1] :], v], dim=1)
    if cache.dtype == torch.float8_e4m3fn:
        limit = torch.finfo(cache.dtype).max
        kv = kv.clamp_(-limit, limit).to(cache.dtype)
    slot_ids = slots.numpy()
    if (slot_ids < 0).any():
        kv, slot_ids = kv[slots >= 0], slot_ids[slot_ids >= 0]
    pages, offsets = divmod(slot_ids, cache.shape[3])
    cache[torch.from_numpy(pages), :, :, torch.from_numpy(offsets)] = kv


def _rotate(heads: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    """Turns [tokens, heads, head_dim] in place. Each product is rounded to the heads' dtype, as in Transformers."""
    cos, sin = cos_sin[:, None].chunk(2, dim=2)
    turning = heads[..., : cos_sin.shape[1]]
    first, second = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, dim=2)
    first_sin = first * sin
    first.mul_(cos).sub_(second * sin)
    second.mul_(cos).add_(first_sin)


def _check_axes(axes: Axes, tokens: int, pairs: int) -> None:
    if axes.shifts.shape != (tokens, 3) or not axes.shifts.is_contiguous() or axes.of_pair.shape != (pairs,):
        raise ValueError("axes must hold three contiguous shifts for each token, and an axis for each pair")


def _check_shapes(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, slots: Tensor, table: Tensor, cache: Tensor
) -> None:
    if q.ndim != 3 or cache.ndim != 5 or not cache.is_contiguous():
        raise ValueError("q must be [tokens, heads, head_dim], and cache one contiguous layer of the pool")
    tokens, _, head_dim = q.shape
    if not k.shape == v.shape == (tokens, cache.shape[2], head_dim) or cache.shape[4] != head_dim:
        raise ValueError(f"k {list(k.shape)} and v {list(v.shape)} must fit q {list(q.shape)} and the cache's heads")
    if any(x.stride(2) != 1 or x.dtype != q.dtype for x in (q, k, v)):
        raise ValueError("q, k and v must have contiguous heads of one dtype")
    if cache.dtype not in (q.dtype, torch.float8_e4m3fn):
        raise ValueError(f"the cache's dtype must be {q.dtype} or torch.float8_e4m3fn, not {cache.dtype}")
    if any(x.shape != (tokens,) or not x.is_contiguous() for x in (positions, slots)):
        raise ValueError(f"positions and slots must be contiguous vectors of {tokens}")
    if table.ndim != 2 or table.shape[1] % 2 or table.shape[1] > head_dim or not table.is_contiguous():
        raise ValueError(f"table {list(table.shape)} does not fit heads of {head_dim}")
