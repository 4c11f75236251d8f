"""The three ways in which a test runs an op: its CPU path, its Triton kernel in the interpreter, and on a GPU."""

import importlib
from contextlib import contextmanager

import pytest
import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
PATHS = ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def device_of(path):
    """Where there is a GPU the interpreter is off, and Triton's launchers take CUDA tensors."""
    return "cuda" if path == "cuda" or (path == "interpreter" and torch.cuda.is_available()) else "cpu"


def module_of(op, path):
    return importlib.import_module(f"baton.kernels.{op}_triton" if path == "interpreter" else f"baton.kernels.{op}")


def random(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_rounds_like(actual, expected, path):
    """Close everywhere. In 16 bits nearly every element is equal, which holds only if both round at the same points."""
    actual, expected = actual.cpu(), expected.cpu()
    tolerance = max(8 * torch.finfo(expected.dtype).eps, 1e-5)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    # The interpreter truncates to bfloat16, where hardware rounds.
    if expected.dtype == torch.float16 or (expected.dtype == torch.bfloat16 and path != "interpreter"):
        assert (actual == expected).float().mean() > 0.98


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_rows_independent(run, path):
    """`run(rows)` gives the results for a slice of 131 rows, which is enough for torch to share out among threads."""
    total = 5 if path == "interpreter" else 131
    with threads(1):
        alone = torch.cat([run(slice(row, row + 1)) for row in range(total)])
    for count in (1, 2) if path == "cpu" else (1,):
        with threads(count):
            for rows in (slice(0, total), slice(1, 4), slice(2, total - 1)):
                assert torch.equal(run(rows), alone[rows])
