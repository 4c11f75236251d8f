import pytest
import torch

from baton.kernels import linear_triton, split_linear_triton
from baton.kernels.linear import Linear, prepare_exact
from tests.kernels.paths import device_of, threads
from tests.kernels.sm90 import compile_for_sm90

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def random_layer(outputs, inputs, biased, dtype, device="cpu", rows=300):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, dtype=dtype, device=device) for shape in ((rows, inputs), (outputs, inputs), (outputs,))
    )
    return x, weight * inputs**-0.5, bias if biased else None


def assert_right(result, x, weight, bias):
    expected = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    assert (result.shape, result.dtype) == (expected.shape, x.dtype)
    assert (result.double() - expected).norm() <= TOLERANCE[x.dtype] * expected.norm()


@pytest.fixture
def exact_gpu():
    matmul, library = torch.backends.cuda.matmul, torch.backends.cuda.preferred_blas_library()
    prepare_exact(torch.device("cuda"), torch.bfloat16)
    yield
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = True
    torch.backends.cuda.preferred_blas_library(library)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("inputs", [300, 1096])
def test_a_layer_matches_the_reference(device, dtype, biased, inputs):
    x, weight, bias = random_layer(75, inputs, biased, dtype, device)
    layer = Linear(weight, bias)
    for part in (x[:0], x[:1], x[:32:2], x[:20], x[:50], x):
        assert_right(layer(part), part, weight, bias)


@pytest.mark.parametrize(
    ("outputs", "inputs", "rows", "biased"),
    [(75, 300, 1, True), (64, 1024, 16, False), (75, 300, 17, True), (75, 300, 64, False)],
)
def test_the_triton_kernel_matches_the_reference(outputs, inputs, rows, biased):
    layer = random_layer(outputs, inputs, biased, torch.float16, device_of("interpreter"), rows)
    assert_right(linear_triton.linear(*layer), *layer)


@pytest.mark.parametrize(("outputs", "inputs", "rows", "biased"), [(20, 1096, 1, True), (16, 40, 8, False)])
def test_warps_that_split_the_inputs_match_the_reference(outputs, inputs, rows, biased):
    x, weight, bias = random_layer(outputs, inputs, biased, torch.float16, device_of("interpreter"), rows)
    assert split_linear_triton.is_faster(rows, weight) and not split_linear_triton.is_faster(rows, weight[:, 1:])
    assert_right(split_linear_triton.linear(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize(("outputs", "inputs"), [(960, 576), (576, 1536), (75, 100)])
def test_exact_rows_on_the_cpu_ignore_batch_and_threads(outputs, inputs):
    x, weight, bias = random_layer(outputs, inputs, True, torch.float32, rows=520)
    results = []
    for count in (1, 2):
        with threads(count):
            layer = Linear(weight, bias, exact=True)
            results.append(layer(x))
            for rows in (1, 2, 5, 7, 16, 33, 257):
                assert torch.equal(layer(x[-rows:]), results[0][-rows:])
    assert torch.equal(*results)


def test_weights_that_fit_bfloat16_are_halved_and_change_no_bit():
    x, weight, bias = random_layer(200, 99, True, torch.float32, rows=55)
    fitting = weight.bfloat16().float()
    other = fitting.clone()
    other[-1, -1] = other[-1, -1].nextafter(torch.tensor(9.0))
    narrow, wide = Linear(fitting, bias), Linear(other, bias)
    assert 2 * narrow.weight_bytes == wide.weight_bytes
    for rows in (1, 2, 3, 4, 5, 55):
        assert_right(narrow(x[:rows]), x[:rows], fitting, bias)
        assert torch.equal(narrow(x[:rows])[:, :-1], wide(x[:rows])[:, :-1])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape",
    [
        (6144, 4096, False),
        (4096, 14336, False),
        (28672, 4096, False),
        (4608, 3584, True),
        (576, 1536, False),
        (96, 64, True),
        (1536, 512, True),
    ],
    ids=str,
)
def test_exact_rows_on_the_gpu_ignore_their_batch(exact_gpu, shape, dtype):
    x, weight, bias = random_layer(*shape, dtype, "cuda", rows=8448)
    layer = Linear(weight, bias, exact=True)
    together = layer(x)
    assert_right(together[:64], x[:64], weight, bias)
    counts = [*range(1, 300), *range(300, 8448, 211)]
    assert [rows for rows in counts if not torch.equal(layer(x[-rows:]), together[-rows:])] == []


def test_a_blas_whose_rows_depend_on_the_batch_is_refused(monkeypatch):
    monkeypatch.setattr("baton.kernels.linear_cpu.PackedWeight.multiply", lambda self, x: x + len(x))
    with pytest.raises(ValueError, match="8 x 8 layer rounds differently"):
        Linear(torch.eye(8), exact=True)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.bfloat16), ("cpu", torch.float16), ("cuda", torch.float32)]
)
def test_a_dtype_that_cannot_be_exact_is_refused_by_name(device, dtype):
    with pytest.raises(ValueError, match=str(dtype)):
        prepare_exact(torch.device(device), dtype)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="bias"):
        Linear(torch.eye(8), torch.zeros(7))
    with pytest.raises(ValueError, match="x must"):
        Linear(torch.eye(8))(torch.zeros(2, 7))


def launch_variants():
    linear_triton.launches_early = lambda tensor: True
    for outputs in (4096, 28672):
        weight = torch.empty(outputs, 4096, dtype=torch.bfloat16)
        for rows in (1, 3, 16, 17, 32, 33, 64):
            linear_triton.linear(weight[:rows], weight, None)


def test_the_kernel_compiles_for_sm90_once_for_each_tile():
    assert [kernel.stack_bytes for kernel in compile_for_sm90(launch_variants)] == [0] * 6
