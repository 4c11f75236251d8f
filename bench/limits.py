"""What the hardware can do, measured now, to stand beside a result."""

import time
from collections.abc import Callable

import torch


def copy_bandwidth(device: torch.device | str) -> float:
    """Bytes read plus bytes written each second, by a copy far larger than any cache."""
    device = torch.device(device)
    source = torch.rand(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds_each(lambda: target.copy_(source), device)


def matmul_rate(device: torch.device | str, dtype: torch.dtype) -> float:
    """Floating-point operations each second, sustained by a large square product of random matrices."""
    device = torch.device(device)
    size = 8192 if device.type == "cuda" else 1024
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return 2 * size**3 / _seconds_each(lambda: torch.mm(left, right.T, out=out), device)


def _seconds_each(work: Callable[[], object], device: torch.device, least_s: float = 0.2) -> float:
    """Doubles the number of calls until they last long enough to hide the cost of waiting for the device."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    run(1)
    calls = 1
    while (elapsed_s := run(calls)) < least_s:
        calls *= 2
    return elapsed_s / calls
