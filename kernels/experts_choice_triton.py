"""The router's choice, from logits that a program holds in registers."""

import triton
import triton.language as tl

from baton.kernels.experts import Routing

# Below any merit: an expert that has been taken or does not exist, and one outside the chosen groups.
TAKEN = tl.constexpr(-(2**31))
CLOSED = tl.constexpr(1 - 2**31)


def routing_constants(routing: Routing) -> dict[str, object]:
    """What every kernel that calls `choose` and `weigh` takes, by name."""
    return {
        "EXPERTS": routing.experts,
        "EXPERTS_BLOCK": max(16, triton.next_power_of_2(routing.experts)),
        "CHOSEN": routing.chosen,
        "GROUPS": routing.groups,
        "CHOSEN_GROUPS": routing.chosen_groups,
    }


@triton.jit
def _ordered(merits: tl.tensor) -> tl.tensor:
    """Integers in the floats' order. A warp finds their largest in one instruction, and a NaN cannot upset it."""
    bits = merits.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), CLOSED + 1)


@triton.jit
def _best(keys: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """[rows, 1]: the first expert with a row's largest key."""
    return tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, keys.shape[1]), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    merits: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr,
    BEST_TWO: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    group = expert // SIZE
    ranks = tl.full(merits.shape, TAKEN, tl.int32)
    for index in range(GROUPS):
        own = tl.where(group == index, merits, -float("inf"))
        rank = tl.max(own, 1, keep_dims=True)
        if BEST_TWO:
            rank += tl.max(tl.where(expert == _best(_ordered(own), expert), -float("inf"), own), 1, keep_dims=True)
        ranks = tl.where(group == index, _ordered(rank), ranks)
    for _ in range(CHOSEN_GROUPS):
        ranks = tl.where(group == _best(ranks, expert) // SIZE, TAKEN, ranks)
    return ranks == TAKEN


@triton.jit
def choose(
    logits: tl.tensor, bias: tl.tensor | None,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, experts]: each expert's place among a row's choices, or -1. A router with a bias scores by sigmoids."""
    expert = tl.arange(0, logits.shape[1])[None, :]
    merits = logits
    if bias is not None:
        merits = tl.sigmoid(logits) + tl.load(bias + expert, expert < EXPERTS, 0.0)
    keys = _ordered(merits)
    if CHOSEN_GROUPS < GROUPS:
        is_open = _in_best_groups(merits, expert, EXPERTS // GROUPS, GROUPS, CHOSEN_GROUPS, bias is not None)
        keys = tl.where(is_open, keys, CLOSED)
    keys = tl.where(expert < EXPERTS, keys, TAKEN)
    places = tl.full(logits.shape, -1, tl.int32)
    for place in tl.static_range(CHOSEN):
        best = expert == _best(keys, expert)
        places, keys = tl.where(best, place, places), tl.where(best, TAKEN, keys)
    return places


@triton.jit
def weigh(
    logits: tl.tensor, places: tl.tensor, EXPERTS: tl.constexpr, SIGMOID: tl.constexpr, NORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, experts]: the weights of the chosen experts, and 0 for the rest."""
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        logits = tl.where(tl.arange(0, logits.shape[1])[None, :] < EXPERTS, logits, -float("inf"))
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    gates = tl.where(places >= 0, scores, 0.0)
    if NORMALISE:
        gates /= tl.sum(gates, 1, keep_dims=True) + 1e-20
    return gates * SCALE
