"""Random layers of experts, and what they compute, written as plainly as it can be."""

import torch
from torch.nn.functional import silu

from baton.kernels.experts import ExpertWeights, Routing, Stack
from baton.kernels.fp8 import quantise
from baton.kernels.narrow import INT4_GROUP, Narrow

# Each is a routing, the hidden size, an expert's width, and the shared experts' width.
QWEN3_30B = Routing(128, 8, normalise=True), 2048, 768, 0
DEEPSEEK_V2_LITE = Routing(64, 6), 2048, 1408, 2816


def random_stack(kind, rows, inputs, dtype, generator):
    shape, options = (rows, inputs), {"generator": generator, "device": generator.device}
    if kind in ("wide", "fp8"):
        wide = torch.randn(shape, dtype=dtype, **options).mul_(inputs**-0.5)
        return Stack(wide) if kind == "wide" else Stack(*quantise(wide))
    block = 128 if inputs > 128 else 16
    group, bound = {"int8": (inputs, 128), "int4": (INT4_GROUP, 8), "blocks": (block, 128)}[kind]
    values, groups = torch.randint(-bound, bound, shape, dtype=torch.int8, **options), -(-inputs // group)
    scales = (1 + torch.rand(rows, groups, **options)) / bound / inputs**0.5
    zeros = torch.randint(-2, 2, (rows, groups), dtype=torch.int8, **options) if kind == "int4" else None
    return Stack.of(Narrow(values.to(torch.float8_e4m3fn) if kind == "blocks" else values, scales, group, zeros))


def random_layer(routing, hidden, width, shared_width, kind="wide", held=None, dtype=torch.float32, device="cpu"):
    generator, held = torch.Generator(device).manual_seed(0), held or range(routing.experts)

    def matrix(rows, inputs):
        return random_stack("wide", rows, inputs, dtype, generator).values

    return ExpertWeights(
        norm=1 + matrix(1, hidden)[0],
        eps=1e-6,
        router=matrix(routing.experts, hidden),
        bias=0.5 * matrix(1, routing.experts)[0].float() if routing.sigmoid else None,
        gate_up=random_stack(kind, len(held) * 2 * width, hidden, dtype, generator),
        down=random_stack(kind, len(held) * hidden, width, dtype, generator),
        held=held,
        shared=(matrix(2 * shared_width, hidden), matrix(hidden, shared_width)) if shared_width else None,
    )


def gated_mlp(x, gate_up, down):
    gate, up = (x @ gate_up.to(x.dtype).T).chunk(2, dim=1)
    return (silu(gate) * up) @ down.to(x.dtype).T


def shared_of(weights):
    return weights.shared and (lambda normed: gated_mlp(normed, *weights.shared))


def expected_mixture(normed, weights, routing):
    """In float32. Also returns which experts each row chose."""
    x = normed.float()
    logits = x @ weights.router.float().T
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    merits = (scores + weights.bias if routing.sigmoid else scores).unflatten(1, (routing.groups, -1))
    ranks = merits.topk(2 if routing.sigmoid else 1).values.sum(-1, keepdim=True)
    merits = merits.where(ranks >= ranks.topk(routing.chosen_groups, dim=1).values[:, -1:], -torch.inf).flatten(1)
    chosen = merits >= merits.topk(routing.chosen).values[:, -1:]
    gates = scores * chosen
    gates = routing.scale * gates / (gates.sum(1, keepdim=True) if routing.normalise else 1)
    out = gated_mlp(x, *weights.shared) if weights.shared else torch.zeros_like(x)
    for index, expert in enumerate(weights.held):
        matrices = (_widened(stack, index, len(weights.held)) for stack in (weights.gate_up, weights.down))
        out += gates[:, expert, None] * gated_mlp(x, *matrices)
    return out, chosen


def _widened(stack, index, experts):
    rows = slice(len(stack.values) // experts * index, len(stack.values) // experts * (index + 1))
    if stack.group:
        return stack[rows]
    return stack.values[rows].float() * (1 if stack.scales is None else stack.scales[rows])
