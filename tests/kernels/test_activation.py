import pytest
import torch
from torch.nn.functional import silu

from baton.kernels.activation import silu_and_mul
from tests.kernels.paths import DTYPES, PATHS, assert_rounds_like, assert_rows_independent, device_of, module_of, random


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [77, 1536])
def test_activation_matches_torch(path, dtype, width):
    gate_up = 2 * random(3, 2 * width, dtype=dtype, device=device_of(path))
    gate_up[0, :3] = torch.tensor([-200, 0, 200])
    expected = silu(gate_up[:, :width]) * gate_up[:, width:]
    assert_rounds_like(module_of("activation", path).silu_and_mul(gate_up), expected, path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [13, 1001, 1536])
def test_a_rows_activation_ignores_its_batch(path, dtype, width):
    gate_up = 3 * random(131, 2 * width, dtype=dtype, device=device_of(path))
    assert_rows_independent(lambda rows: module_of("activation", path).silu_and_mul(gate_up[rows]), path)


def test_the_cpu_keeps_float32_precision_over_the_whole_range():
    gate = torch.cat([torch.linspace(-86, 100, 100_001), torch.tensor([-1e30, 1e30, torch.inf, torch.nan])])
    result = silu_and_mul(torch.cat([gate, torch.ones_like(gate)])[None])[0]
    torch.testing.assert_close(result.double(), silu(gate.double()), rtol=3e-7, atol=0, equal_nan=True)


def test_an_odd_width_is_refused():
    with pytest.raises(ValueError, match="gate_up"):
        silu_and_mul(torch.ones(2, 7))
