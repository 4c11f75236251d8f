import pytest
import torch

from baton.kernels import fp8, fp8_triton
from baton.kernels.activation import silu_and_mul
from baton.kernels.norm import rms_norm
from tests.kernels.paths import PATHS, device_of, module_of, random


def assert_stands_for(values, scales, expected, path):
    """E4M3 keeps three bits after the first. The interpreter's rounding can lose a carry, so it gets only a median."""
    torch.testing.assert_close(
        scales.cpu(), expected.float().abs().amax(1, keepdim=True).cpu() / 448, rtol=0.01, atol=1e-12
    )
    errors = (values.float() * scales - expected).abs() / (expected.abs() + scales / 8)
    assert (errors.median() if path == "interpreter" else errors.max()) < 1 / 14


@pytest.mark.parametrize("path", PATHS)
def test_each_producer_quantises_its_own_result(path):
    dtype, ops = torch.bfloat16 if path == "cuda" else torch.float32, module_of("fp8", path)
    x, residual, weight = (
        random(*shape, dtype=dtype, device=device_of(path), seed=seed)
        for seed, shape in enumerate([(3, 176), (3, 176), (176,)])
    )
    x[1] *= 1000
    x[2] = 0
    assert_stands_for(*ops.quantise(x), x, path)
    assert_stands_for(*ops.silu_and_mul(x), silu_and_mul(x), path)
    expected, expected_total = rms_norm(x, residual, weight, 1e-5)
    *quantised, total = ops.rms_norm(x, residual, weight, 1e-5)
    assert_stands_for(*(quantised if path == "interpreter" else quantised[0]), expected, path)
    assert torch.equal(total, expected_total)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_the_product_is_that_of_the_eight_bit_numbers(path, biased):
    device, dtype = device_of(path), torch.bfloat16 if path == "cuda" else torch.float32
    weight = fp8.quantise(random(80, 1104, device=device, seed=1))
    bias = 30 * random(80, dtype=dtype, device=device, seed=2) if biased else None
    for rows in (1, 20) if path == "interpreter" else (1, 16, 17, 64, 65, 300):
        x = fp8.quantise(random(rows, 1104, device=device))
        if path == "interpreter":
            out = fp8_triton.linear(*x, *weight, bias, dtype)
        else:
            out = fp8.Fp8Linear(weight, bias, dtype)(x)
        expected = (x.values.double() * x.scales) @ (weight.values.double() * weight.scales).T + (bias if biased else 0)
        assert (out - expected).norm() / expected.norm() < (6e-3 if path == "cuda" else 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 14336), (28672, 4096)], ids=str)
def test_exact_rows_ignore_their_batch(shape):
    layer = fp8.Fp8Linear(fp8.quantise(torch.randn(shape, device="cuda")), None, torch.bfloat16, exact=True)
    x = torch.randn(8200, shape[1], device="cuda", dtype=torch.bfloat16)
    together = layer(fp8.quantise(x))
    for rows in (1, 2, 16, 33, 64, 65, 128, 129, 256, 1000, 4096):
        assert torch.equal(layer(fp8.quantise(x[-rows:])), together[-rows:]), rows
