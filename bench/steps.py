"""Times one engine's steps with no front end, beside the device's limits, and shows where a GPU's time goes."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count, cycle
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from baton.bench.limits import copy_bandwidth, matmul_rate
from baton.bench.speculation import Insistent, Miscounter
from baton.cluster.settings import Settings
from baton.engine.core.outbox import Outbox
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.device import pick_dtype
from baton.engine.engine import Engine
from baton.engine.loading import LoadedModel, load_runner
from baton.engine.planning import architecture_of
from baton.models.cuts import EXPERT
from baton.models.deepseek import DeepseekConfig
from baton.models.experts import ExpertsConfig
from baton.models.weights import is_projection
from baton.proto.node_pb2 import Job, Sampling

DECODE_STEPS = 32
PREFILL_ROUNDS = 3
SHOWN_KERNELS = 12
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 50, "logprobs": True, "top_logprobs": 5}


class Case(NamedTuple):
    """`rows` streams that decode at a context of `tokens`, or with no rows a prompt of `tokens`."""

    rows: int
    tokens: int
    sampled: bool = False
    # That every step verifies for each stream.
    drafts: int = 0

    def __str__(self) -> str:
        kind = f"decode {self.rows} x" if self.rows else "prefill"
        drafts = f", {self.drafts} drafts" if self.drafts else ""
        return f"{kind} {self.tokens}{', sampled' if self.sampled else ''}{drafts}"


class TouchedExperts:
    """Which experts each timed step read, from the layers' own counts. On a GPU, `note` waits for nothing."""

    def __init__(self, model: LoadedModel) -> None:
        self.layers = model.experts.layers if model.experts else []
        self._on_step_thread = model.on_step_thread
        self._counts: list[torch.Tensor] = []

    def begin(self) -> None:
        self._counts = []
        self.note()

    def note(self) -> None:
        if self.layers:
            counts = [layer.mixture.counts for layer in self.layers]
            self._on_step_thread(lambda: self._counts.append(torch.stack(counts)))

    def per_step(self) -> list[float]:
        """The mean for each layer, between the notes since `begin`."""
        return torch.stack(self._counts).diff(dim=0).count_nonzero(2).float().mean(0).tolist() if self.layers else []

    def further_bytes(self) -> float:
        """Beyond one token's experts, which a model's `weight_bytes` holds."""
        touched = zip(self.layers, self.per_step(), strict=True)
        return sum((count - layer.routing.chosen) * layer.expert_bytes for layer, count in touched)

    def __str__(self) -> str:
        return f"{statistics.mean(self.per_step()):.1f} of {self.layers[0].routing.experts} experts a layer"


class Steps:
    def __init__(self, settings: Settings) -> None:
        self.model = load_runner(settings, random_pool, lambda progress: None)
        self._architecture = architecture_of(settings)
        self.touched = TouchedExperts(self.model)
        self._settings = settings
        self._attempts = count(1)
        device = self.model.pool.device
        self.bandwidth, self.rate = copy_bandwidth(device), matmul_rate(device, pick_dtype(settings.dtype, device))

    def fits(self, case: Case) -> bool:
        length = case.tokens + (3 * DECODE_STEPS if case.rows else 1)
        pages = max(case.rows, 1) * (length // self._settings.page_size + 2)
        rows = case.rows * (1 + case.drafts)
        within_limits = length <= self.model.context_length and rows <= self._settings.max_running_requests
        return within_limits and pages <= self.model.pool.shape[1]

    def limit_s(self, case: Case) -> float:
        """With experts, that of the decode round which has just run."""
        if case.rows:
            kv_bytes = (
                case.rows * (case.tokens + DECODE_STEPS) * self.model.pool[:, 0].nbytes / self._settings.page_size
            )
            return (self.model.weight_bytes + self.touched.further_bytes() + kv_bytes) / self.bandwidth
        shape = self._architecture
        chosen = shape.routing.chosen / shape.routing.experts if isinstance(shape, ExpertsConfig) else 1
        sizes = {name: size[0] * size[1] for name, size in shape.tensor_shapes().items() if is_projection(name)}
        weights = sum(size * (chosen if EXPERT.search(name) else 1) for name, size in sizes.items())
        # A prompt's keys and values are cheapest once they are expanded from the latent.
        latent = shape.latent if isinstance(shape, DeepseekConfig) else None
        key_and_value = latent.nope + latent.rope + latent.value_dim if latent else 2 * shape.head_dim
        attention = shape.layers * shape.heads * key_and_value * case.tokens**2
        return (2 * weights * case.tokens + attention) / self.rate

    def rounds(self, case: Case, adapters: Iterable[str] = ("",)) -> Iterator[Callable[[], float]]:
        """Each does some of the case's work, and returns the seconds for one step or one prompt.

        Sequences take the `adapters` in turn.
        """
        settings = self._settings
        pool = PagePool(self.model.pool.shape[1], settings.page_size)
        engine = Engine(Scheduler(pool, self.model.chunk_tokens, settings.max_running_requests), self.model.runner)
        if case.drafts:
            engine.scheduler.speculator = Insistent(Miscounter(), case.drafts, settings.max_running_requests)
        outbox, turns = Outbox(), cycle(adapters)

        def step() -> int:
            plan = engine.launch(0)
            for sequence in plan.reserved:  # its context is whatever the pool holds, as after a hand-off
                engine.scheduler.adopt(sequence, 0)
            tokens = engine.collect(plan).tokens
            for sequence, sampled in tokens:
                outbox.emit(sequence, sampled)
            outbox.take().SerializeToString()
            return len(tokens)

        def decode() -> float:
            self.touched.begin()
            start = time.perf_counter()
            for _ in range(DECODE_STEPS):
                step()
                self.touched.note()
            return (time.perf_counter() - start) / DECODE_STEPS

        def prefill() -> float:
            engine.scheduler.submit(self._sequence(case, 1, next(turns)))
            start = time.perf_counter()
            while not step():
                pass
            return time.perf_counter() - start

        for _ in range(case.rows):
            engine.scheduler.submit(self._sequence(case, 3 * DECODE_STEPS, next(turns)))
        for _ in range(8 if case.rows else 0):
            step()
        yield from [decode] * 2 if case.rows else [prefill] * (PREFILL_ROUNDS + 1)
        while engine.busy:
            step()

    def _sequence(self, case: Case, new_tokens: int, adapter: str) -> Sequence:
        attempt = next(self._attempts)
        tokens = random.Random(attempt).choices(range(self.model.vocab_size), k=case.tokens)
        sampling = Sampling(seed=attempt, **SAMPLED) if case.sampled else Sampling()  # type: ignore[arg-type]
        job = Job(
            attempt=attempt,
            tokens=tokens,
            prompt_length=case.tokens,
            max_length=case.tokens + new_tokens,
            sampling=sampling,
            adapter=adapter,
        )
        return Sequence(job, 0, remote=case.rows > 0)


def report_steps(settings: Settings, cases: list[Case], kernels: bool, show: Callable[[str], None]) -> None:
    steps = Steps(settings)
    show(f"Copy {steps.bandwidth / 1e9:,.0f} GB/s; matrix product {steps.rate / 1e12:.2f} TFLOP/s.")
    for case in cases:
        if not steps.fits(case):
            show(f"{case!s:28} does not fit this node")
            continue
        times_s: list[float] = []
        shares: list[tuple[str, float]] = []
        limit_s, touched, idle = 0.0, "", ""
        for work in steps.rounds(case):
            if len(times_s) < (1 if case.rows else PREFILL_ROUNDS):
                times_s.append(work())
                limit_s = steps.limit_s(case)
                touched = f"   {steps.touched}" if case.rows and steps.touched.layers else ""
            elif steps.model.pool.is_cuda:
                idle_share, shares = _profile(work)
                idle = f"   GPU idle {idle_share:.1%}"
        time_s = statistics.median(times_s)
        beside = f"{limit_s / time_s:4.0%}{touched}{idle}"
        show(f"{case!s:28} {time_s * 1e3:9.2f} ms   limit {limit_s * 1e3:9.2f} ms   {beside}")
        for name, share in shares[: SHOWN_KERNELS if kernels else 0]:
            show(f"    {share:6.1%}  {name[:100]}")


def _profile(work: Callable[[], float]) -> tuple[float, list[tuple[str, float]]]:
    """The share of the time in which the GPU runs nothing, and each kernel's. Overlap counts for the earlier kernel."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    on_gpu = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    on_gpu.sort(key=lambda event: event.time_range.start)
    first = reached = on_gpu[0].time_range.start
    busy: Counter[str] = Counter()
    for event in on_gpu:
        busy[event.name] += max(0, event.time_range.end - max(reached, event.time_range.start))
        reached = max(reached, event.time_range.end)
    shares = [(name, duration / (reached - first)) for name, duration in busy.most_common()]
    return 1 - sum(share for _, share in shares), shares


def random_pool(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros would draw less power, and so run faster, than real keys."""
    pool = torch.empty(shape, dtype=dtype, device=device)
    for part in pool.view(-1).split(1 << 26):
        part.copy_(torch.randn(len(part), device=device))
    return pool
