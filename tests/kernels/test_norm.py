import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from baton.kernels.norm import rms_norm
from tests.kernels.paths import DTYPES, PATHS, assert_rounds_like, assert_rows_independent, device_of, module_of, random


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [100, 4096])
@pytest.mark.parametrize("with_residual", [False, True])
def test_norm_matches_transformers(path, dtype, hidden, with_residual):
    x, residual = random(2, 3, hidden, dtype=dtype, device=device_of(path))
    reference = LlamaRMSNorm(hidden, eps=0.1).requires_grad_(False)
    reference.weight.data = random(hidden, dtype=dtype, device=x.device, seed=1)
    expected_total = x + residual if with_residual else x.clone()
    normed, total = module_of("norm", path).rms_norm(x, residual if with_residual else None, reference.weight, 0.1)
    assert_rounds_like(total, expected_total, path)
    assert_rounds_like(normed, reference(expected_total), path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [576, 1001])
def test_a_rows_norm_ignores_its_batch(path, dtype, hidden):
    x, residual, weights = random(3, 131, hidden, dtype=dtype, device=device_of(path))
    norm = module_of("norm", path).rms_norm
    assert_rows_independent(lambda rows: norm(x[rows].clone(), residual[rows].clone(), weights[0], 1e-5)[0], path)


def test_a_weight_or_residual_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="weight"):
        rms_norm(torch.ones(2, 8), None, torch.ones(4), 1e-5)
    with pytest.raises(ValueError, match="residual"):
        rms_norm(torch.ones(2, 8), torch.ones(1, 8), torch.ones(8), 1e-5)
