"""What adapters cost: one engine's steps with and without them, in turns."""

import statistics
from collections.abc import Callable

import torch

from baton.bench.steps import Case, Steps
from baton.cluster.settings import Settings
from baton.models.lora import AdapterLayout, Factors, HostAdapter

TURNS = 3


def report_lora(settings: Settings, cases: list[Case], count: int, rank: int, show: Callable[[str], None]) -> None:
    steps = Steps(settings)
    adapters, digests = steps.model.adapters, []
    assert adapters
    for seed in range(count):
        adapters.add(adapter := random_adapter(adapters.layout, rank, seed))
        digests.append(adapter.digest)
    show(f"{count} adapters of rank {rank}, {adapter.weights.nbytes / 1e6:,.1f} MB each.")
    for case in cases:
        if not steps.fits(case):
            show(f"{case!s:20} does not fit this node")
            continue
        turns = [[_time_s(steps, case, each) for each in ([""], digests)] for _ in range(TURNS)]
        base_s, adapted_s = map(statistics.median, zip(*turns, strict=True))
        times = f"base {base_s * 1e3:8.2f} ms   adapters {adapted_s * 1e3:8.2f} ms"
        show(f"{case!s:20} {times}   {base_s / adapted_s:6.1%} of the base's throughput")


def _time_s(steps: Steps, case: Case, digests: list[str]) -> float:
    return statistics.median(work() for work in steps.rounds(case, digests))


def random_adapter(layout: AdapterLayout, rank: int, seed: int) -> HostAdapter:
    """It changes every projection that it may, by about a tenth."""
    generator = torch.Generator(layout.device).manual_seed(seed)

    def noise(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, generator=generator, device=layout.device) / columns**0.5

    shapes = {name: shape for name, shape in layout.shapes.items() if name in layout.targets}
    return layout.pack({name: Factors(noise(rank, n), noise(m, rank), 0.1) for name, (m, n) in shapes.items()})
