import pytest
import torch

from baton.kernels import experts_row_triton, experts_triton, norm_triton
from baton.kernels.experts import CpuExperts, Routing, Stack
from baton.kernels.experts_triton import TritonExperts
from baton.kernels.norm import rms_norm
from tests.kernels.expert_cases import DEEPSEEK_V2_LITE, QWEN3_30B, expected_mixture, random_layer, shared_of
from tests.kernels.paths import PATHS, assert_rows_independent, device_of, random
from tests.kernels.sm90 import compile_for_sm90

GROUPED = {"groups": 4, "chosen_groups": 2, "scale": 2.5}
# Sizes that tiles do not divide, with several groups of scales in a row.
CASES = {
    "softmax": (Routing(6, 2, normalise=True), 24, 40, 0),
    "shared, of one rank": (Routing(12, 3, **GROUPED), 24, 40, 80, "wide", range(4, 8)),
    "sigmoid, fp8": (Routing(12, 3, normalise=True, sigmoid=True, **GROUPED), 16, 32, 32, "fp8"),
    "int8": (Routing(3, 2), 16, 32, 0, "int8"),
    "int4": (Routing(3, 2), 192, 64, 0, "int4"),
    "blocks": (Routing(3, 2), 24, 80, 0, "blocks"),
}
DTYPES = {"cpu": torch.float32, "interpreter": torch.float16, "cuda": torch.bfloat16}


def mixture_of(path, case, exact=False):
    weights = random_layer(*case, dtype=DTYPES[path], device=device_of(path))
    mixture = (CpuExperts if path == "cpu" else TritonExperts)(weights, case[0], exact)
    if path == "interpreter" and mixture.row_tiles:  # it takes milliseconds for each program
        mixture.row_tiles = mixture.row_tiles._replace(gate_strip=32, gate_step=16, down_tile=128)
    return weights, mixture


def inputs_of(path, rows, hidden):
    x, residual = (random(rows, hidden, dtype=DTYPES[path], device=device_of(path), seed=seed) for seed in (1, 2))
    return x, residual, torch.arange(rows, dtype=torch.int32, device=x.device)


def assert_mixes(path, case, batches):
    """Each batch is its rows, and how many of them are tokens."""
    weights, mixture = mixture_of(path, case)
    for rows, tokens in batches:
        x, residual, slots = inputs_of(path, rows, case[1])
        slots[tokens:], x[tokens:] = -1, torch.nan
        mixture.counts.zero_()
        out, total = mixture(x, residual, slots, shared_of(weights))
        normed, expected_total = rms_norm(x, residual, weights.norm, weights.eps)
        expected, chosen = expected_mixture(normed[:tokens], weights, case[0])
        assert torch.equal(total[:tokens], expected_total[:tokens])
        assert mixture.counts.tolist() == chosen.sum(0).tolist()
        assert (out[:tokens] - expected).norm() <= expected.norm() * max(2 * torch.finfo(x.dtype).eps, 1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")  # the padding is NaN
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", PATHS)
def test_tokens_get_their_experts_and_padding_chooses_none(path, case):
    long = [(40, 40), (300, 290)] if path != "interpreter" else [(40, 40), (1, 0)] if case == "softmax" else []
    assert_mixes(path, CASES[case], [(1, 1), (5, 3), *long])


@pytest.mark.parametrize("path", PATHS)
def test_exact_rows_ignore_their_batch(path):
    case = Routing(4, 3, normalise=True, sigmoid=True), 64, 32, 0
    (_, mixture), (x, residual, slots) = mixture_of(path, case, exact=True), inputs_of(path, 131, 64)
    assert_rows_independent(lambda rows: mixture(x[rows], residual[rows], slots[rows], None)[0], path)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
def test_a_graph_follows_its_inputs(rows):
    (_, mixture), (x, residual, slots) = mixture_of("cuda", CASES["softmax"]), inputs_of("cuda", rows, 24)
    mixture(x, residual, slots, None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = mixture(x, residual, slots, None)
    for _ in range(2):
        x.neg_()
        graph.replay()
        assert torch.equal(out, mixture(x, residual, slots, None)[0])


def launch_all():
    for module in (experts_row_triton, experts_triton, norm_triton):
        module.launches_early = lambda _: True
    for (routing, *sizes), batches in ((QWEN3_30B, (1, 64, 4096)), (DEEPSEEK_V2_LITE, (1,))):
        one = random_layer(routing, *sizes, held=range(1), dtype=torch.bfloat16)
        gate_up, down = (
            Stack(stack.values[:1].expand(routing.experts * len(stack.values), -1)) for stack in (one.gate_up, one.down)
        )
        weights = one._replace(gate_up=gate_up, down=down, held=range(routing.experts))  # nothing reads them
        for rows in batches:
            x = torch.empty(rows, sizes[0], dtype=torch.bfloat16)
            TritonExperts(weights, routing, False)(x, x, torch.empty(rows, dtype=torch.int32), shared_of(weights))


def test_the_kernels_compile_for_an_h100_and_spill_nothing():
    kernels = compile_for_sm90(launch_all)
    assert {kernel.name: kernel.stack_bytes for kernel in kernels if kernel.stack_bytes} == {}
    products = [kernel.ptx for kernel in kernels if kernel.name == "_expert_products"]
    assert len(products) == 4 and all("wgmma" in ptx and "cp.async" in ptx for ptx in products)
