import pytest
import torch

from baton.kernels import narrow_triton, split_linear_triton
from baton.kernels.linear import prepare_exact
from baton.kernels.narrow import INT4_GROUP, Narrow, NarrowLinear
from tests.kernels.paths import PATHS, assert_rows_independent, device_of, random
from tests.kernels.sm90 import compile_for_sm90

KINDS = ["int4", "int8", "fp8"]


def narrow(kind, outputs, inputs, device="cpu"):
    """Its scales are whole in 16 bits, as those of a 16-bit model are."""
    generator = torch.Generator(device).manual_seed(0)

    def integers(bound, width):
        return torch.randint(-bound, bound, (outputs, width), generator=generator, dtype=torch.int8, device=device)

    group = {"int4": INT4_GROUP, "int8": inputs, "fp8": 128}[kind]
    groups = -(-inputs // group)
    scales = (integers(60, groups).float() + 128) / 2 ** (12 if kind == "int4" else 16)
    if kind == "int4":
        return Narrow(integers(8, inputs), scales, group, integers(8, groups))
    values = integers(128, inputs)
    return Narrow(values if kind == "int8" else values.float().to(torch.float8_e4m3fn), scales, group)


def assert_right(out, x, wide, bias):
    expected = x.double() @ wide.double().T + bias
    assert (out - expected).norm() <= expected.norm() * max(torch.finfo(x.dtype).eps, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("path", PATHS)
def test_the_product_is_that_of_the_widened_weights(path, kind):
    device = device_of(path)
    dtype = {"cpu": torch.float32, "interpreter": torch.float16, "cuda": torch.bfloat16}[path]
    weight, bias = narrow(kind, 40, 1344, device), random(40, dtype=dtype, device=device, seed=2)
    wide = weight[:].to(dtype)
    layer, packed = NarrowLinear(weight, bias, dtype), path == "interpreter" and narrow_triton.pack(weight, dtype)
    assert torch.equal(narrow_triton.widen(packed, dtype) if packed else layer[:], wide)
    for rows in (3, 20) if packed else (0, 1, 8, 9, 16, 17, 33, 64, 65):
        x = random(rows, 1344, dtype=dtype, device=device)
        assert_right(narrow_triton.linear(x, packed, bias, exact=False) if packed else layer(x), x, wide, bias)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [3, 11])
def test_warps_that_split_the_inputs_give_that_product_too(kind, rows):
    device = device_of("interpreter")
    weight, bias = narrow(kind, 20, 2368, device), random(20, dtype=torch.float16, device=device, seed=2)
    x = random(rows, 2368, dtype=torch.float16, device=device)
    assert_right(split_linear_triton.linear(x, narrow_triton.pack(weight, x.dtype), bias), x, weight[:].half(), bias)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(9000, 1024), (5000, 2368), (72, 200)], ids=str)
def test_on_a_gpu_every_tile_gives_that_product(kind, shape):
    weight, bias = narrow(kind, *shape, "cuda"), random(shape[0], dtype=torch.bfloat16, device="cuda", seed=2)
    layer = NarrowLinear(weight, bias, torch.bfloat16)
    for rows in (1, 9, 17, 64):
        x = random(rows, shape[1], dtype=torch.bfloat16, device="cuda")
        assert_right(layer(x), x, weight[:].bfloat16(), bias)


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_cpu_the_weights_stay_narrow_and_rows_ignore_their_batch(kind):
    layer, x = NarrowLinear(narrow(kind, 48, 256), None, torch.float32), random(131, 256)
    assert layer.weight_bytes < 48 * 256 * (0.6 if kind == "int4" else 1.05)
    assert_rows_independent(lambda rows: layer(x[rows]), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(4096, 14336), (28672, 4096)], ids=str)
def test_on_a_gpu_exact_rows_ignore_their_batch(kind, shape):
    prepare_exact(torch.device("cuda"), torch.bfloat16)
    layer = NarrowLinear(narrow(kind, *shape, "cuda"), None, torch.bfloat16, exact=True)
    x = random(2000, shape[1], dtype=torch.bfloat16, device="cuda")
    together = layer(x)
    for rows in (1, 8, 9, 64, 65, 1000):
        assert torch.equal(layer(x[-rows:]), together[-rows:]), rows


def launch_all():
    x = torch.empty(64, 4096, dtype=torch.bfloat16)
    packed = {kind: narrow_triton.pack(narrow(kind, 64, 4096), x.dtype) for kind in KINDS}
    narrow_triton.linear(x[:1], packed["int8"], None, exact=True)
    for weight in (packed["int4"], packed["fp8"], x):
        split_linear_triton.linear(x[:1], weight, None)
    narrow_triton.linear(x, packed["int4"], None, exact=False)
    narrow_triton.widen(packed["fp8"], x.dtype)


def test_the_kernels_compile_for_an_h100_and_spill_nothing():
    kernels = compile_for_sm90(launch_all)
    assert [kernel.stack_bytes for kernel in kernels] == [0] * 7
    assert "wgmma" in kernels[0].ptx  # only that instruction takes bytes in the order in which cuBLAS sums them
    for split in kernels[1:4]:
        before_the_sum, _ = split.ptx.rsplit("mma.sync", 1)
        assert "st.shared" not in before_the_sum and "shfl" not in before_the_sum, "its operands change threads"
