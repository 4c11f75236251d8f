"""Runs the scheduler's plans on a model. Neither runner makes its caller wait before it asks for a step's tokens."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.engine.adapters import Adapters, StepAdapters
from baton.engine.core.adapter_slots import BLANK
from baton.engine.core.drafter import Order
from baton.engine.core.plan import Plan, Sampled, Span
from baton.engine.core.sequence import Sequence
from baton.engine.graphs import MOST_MIXED_ROWS, StepGraphs
from baton.engine.media_axes import StepAxes
from baton.engine.readout import Finish, Readouts, indices
from baton.engine.sampler import Sampler
from baton.engine.speculation.shadows import Shadow
from baton.engine.stream_watcher import StreamWatcher
from baton.engine.tensor_dump import TensorDump
from baton.kernels.attention_work import MOST_PADDED_CHUNKS
from baton.kernels.batch import Batch, BatchBuilder
from baton.models.registry import Model
from baton.proto.node_pb2 import Job

WARM_HEAD_ROWS = 256

Stored = Callable[[int], None]


class Forward(NamedTuple):
    """What a forward pass leaves for sampling."""

    logits: Tensor
    finish: Finish | None = None


class Stepper:
    """The parts of a step that are the same on every device."""

    def __init__(
        self,
        model: Model,
        pool: Tensor,
        builder: BatchBuilder,
        sampler: Sampler,
        max_rows: int,
        adapters: Adapters | None = None,
    ) -> None:
        self.model = model
        self.pool = pool
        self.builder = builder
        self.sampler = sampler
        self.max_rows = max_rows
        self.adapters = adapters
        self.dump: TensorDump | None = None
        # For a model with several rotary axes. Set it before graphs are captured.
        self.axes: StepAxes | None = None
        # A drafter that is a model. Likewise.
        self.shadow: Shadow | None = None
        # Whether the last layer computes every row, as it does on the rank that has the drafter.
        self.keeps_rows = False
        self._readouts = Readouts(self.head, sampler)
        # The tokens that the previous step sampled, at an address that graphs can keep.
        self._previous = torch.zeros(max_rows, dtype=torch.int32, device=pool.device)
        pool[:, 0].zero_()  # warming up reads this page

    @property
    def dumping(self) -> bool:
        return self.dump is not None and self.dump.active

    @contextmanager
    def borrowing_first_page(self) -> Iterator[None]:
        """For warming up once requests have used the pool."""
        layers = [*self.pool, *(self.shadow.pool if self.shadow else ())]
        pages = [(layer[0], layer[0].to("cpu", copy=True)) for layer in layers]  # contiguous, so copies need no memory
        try:
            for page, _ in pages:
                page.zero_()
            yield
        finally:
            for page, saved in pages:
                page.copy_(saved)

    def pack(self, plan: Plan) -> Batch:
        """Copies all that the forward pass needs. `extra` holds the token ids, then the rows that sample."""
        return self.builder.build(plan.spans, plan.token_ids + plan.sampling_rows())

    def pack_adapters(self, plan: Plan) -> StepAdapters | None:
        assert self.adapters or not plan.adapted, "a node takes only jobs whose adapter it has"
        return self.adapters.prepare(plan.spans) if self.adapters and plan.adapted else None

    def hidden(
        self,
        batch: Batch,
        rows: Tensor | None = None,
        stored: Stored | None = None,
        given: Iterable[tuple[int, Tensor]] = (),
    ) -> Tensor:
        """`stored` hears how many layers' KV writes have been queued, after each layer."""
        ids = self._resolved(batch.extra[: len(batch.positions)])
        if self.axes:
            batch = replace(batch, axes=self.axes.of_rows(len(batch.positions)))
        if self.dump and self.dump.active:
            self.dump.add("input_ids", ids)
            self.dump.add("positions", batch.positions)
        tap = self._tap if self.dumping or (self.shadow and self.shadow.tap) else None
        after_layer = (lambda layer: stored(layer + 1)) if stored else None
        if batch.lora and rows is not None:  # the tiles name the batch's rows, in the last layer too
            return self.model.forward(ids, batch, self.pool, after_layer, None, given, tap).index_select(0, rows)
        return self.model.forward(ids, batch, self.pool, after_layer, rows, given, tap)

    @torch.inference_mode()
    def forward(
        self, plan: Plan, batch: Batch, stored: Stored | None = None, adapters: StepAdapters | None = None
    ) -> Forward:
        if adapters:
            adapters.page_in()
            batch = replace(batch, lora=adapters.work)
        rows = batch.extra[len(batch.positions) :]
        if self.axes:
            self.axes.write(plan.spans)
        on_host = [(row, _embeddings(span)) for row, span in plan.embedded if span.sequence.input_embeds] + plan.encoded
        given = [(row, embeddings.to(self.pool.device, non_blocking=True)) for row, embeddings in on_host]
        if not (plan.readings or self.dumping or self.shadow or self.keeps_rows):
            return self.conclude(plan, self.hidden(batch, rows, stored, given))
        hidden = self.hidden(batch, None, stored, given)
        if self.shadow:
            self.shadow.follow(plan, self._resolved(batch.extra[: len(hidden)]), hidden)
            if stored:
                stored(len(self.pool))
        if self.dump and self.dump.active:
            self.dump.add("model.norm", hidden)
            self.dump.write(plan)
        if plan.readings:
            self._readouts.read_prompts(plan, hidden)
        return self.conclude(plan, hidden.index_select(0, rows))

    def shadowed(self, plan: Plan, hidden: Tensor) -> Tensor:
        """Lets the drafter follow a step that a graph computed. Of all its rows, returns those that sample."""
        assert self.shadow
        sent = indices(plan.token_ids + plan.sampling_rows(), hidden)
        self.shadow.follow(plan, self._resolved(sent[: len(hidden)]), hidden)
        return hidden.index_select(0, sent[len(hidden) :])

    def conclude(self, plan: Plan, hidden: Tensor) -> Forward:
        """`hidden` has the rows that sample."""
        return Forward(
            self.head(hidden), self._readouts.send(plan, hidden) if plan.readings or plan.hidden_rows else None
        )

    def head(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden) if len(hidden) else hidden.new_empty(0, self.sampler.vocab_size)

    @torch.inference_mode()
    def sample(self, forward: Forward, spans: list[Span]) -> Callable[[], list[Sampled]]:
        step = self.sampler.sample(forward.logits, spans)
        self._previous[: len(spans)].copy_(step.tokens)
        finish = forward.finish
        return step.wait if finish is None else lambda: finish(step.wait())

    def _resolved(self, ids: Tensor) -> Tensor:
        return torch.where(ids < 0, self._previous.index_select(0, ~ids.clamp(max=-1)), ids)

    def _tap(self, name: str, output: Tensor) -> None:
        if self.dump and self.dump.active:
            self.dump.add(name, output)
        if self.shadow and self.shadow.tap:
            self.shadow.tap(name, output)


def _embeddings(span: Span) -> Tensor:
    """Those that the request gave for the span's part of the prompt."""
    sequence = span.sequence
    values = np.frombuffer(sequence.input_embeds, "<f4").reshape(sequence.prompt_length, -1)
    return torch.tensor(values[span.start : span.end])


class GpuRunner:
    """Queues each step on the calling thread's current device and stream."""

    def __init__(self, stepper: Stepper, context_length: int, max_tokens: int) -> None:
        self._stepper = stepper
        self._forward: Forward | None = None
        self._watcher = StreamWatcher(stepper.pool.device)
        self._context_length, self._max_tokens = context_length, max_tokens
        self._graphs: StepGraphs | None = None
        self._capture_and_warm_up()
        self._warm_up_head()

    def drop_graphs(self) -> None:
        """No step may run until `restore_graphs`."""
        self._graphs = self._forward = None
        if self._stepper.shadow:
            self._stepper.shadow.drop_graphs()

    def restore_graphs(self) -> None:
        """For where the weights and the pool are now. It leaves the pool's pages as they were."""
        stepper = self._stepper
        dump, stepper.dump = stepper.dump, None
        try:
            with stepper.borrowing_first_page():
                self._capture_and_warm_up()
        finally:
            stepper.dump = dump

    def _capture_and_warm_up(self) -> None:
        stepper, context_length, max_tokens = self._stepper, self._context_length, self._max_tokens
        with torch.inference_mode():
            if stepper.axes:
                stepper.axes.write([])  # an earlier step's shifts would take the padding's places below 0
            self._graphs = StepGraphs(
                stepper.hidden, stepper.builder, stepper.max_rows, max_tokens, stepper.adapters, layered=True
            )
            if stepper.shadow:
                stepper.shadow.capture_graphs()
        torch.cuda.empty_cache()  # what the capture's stream cached is of no use to this one
        stepper.sampler.warm_up(stepper.builder.dtype)
        for plan in warm_up_plans(context_length, max_tokens, stepper.max_rows, stepper.adapters is not None):
            self.forward(plan)
            self.sample(plan)()
        if max_tokens <= MOST_MIXED_ROWS:  # graphs took those prompts, and a long chunk has other kernels without one
            with torch.inference_mode():
                stepper.hidden(stepper.pack(_blank_plan([(0, min(context_length, max_tokens))])))
        _warm_up_shadow(stepper, _halvings(stepper.max_rows))

    @torch.inference_mode()
    def _warm_up_head(self) -> None:
        """cuBLAS picks its kernel by the number of rows, and stalls the step in which it first loads one."""
        stepper = self._stepper
        hidden = stepper.hidden(stepper.pack(_blank_plan([(0, 1)] * min(stepper.max_rows, WARM_HEAD_ROWS))))
        for rows in range(1, len(hidden) + 1):
            stepper.head(hidden[:rows])

    @torch.inference_mode()
    def forward(self, plan: Plan) -> None:
        stored = partial(self._watcher.call_when_reached, plan.stored) if plan.stored else None
        assert self._graphs, "no step runs while memory is released"
        if self._graphs.covers(plan) and not self._stepper.dumping:
            if self._stepper.axes:
                self._stepper.axes.write(plan.spans)
            if self._stepper.shadow:
                hidden = self._stepper.shadowed(plan, self._graphs.replay(plan, every_row=True))
            else:
                hidden = self._graphs.replay(plan)
            if stored:
                stored(len(self._stepper.pool))
            self._forward = self._stepper.conclude(plan, hidden)
        else:
            stepper = self._stepper
            self._forward = stepper.forward(plan, stepper.pack(plan), stored, stepper.pack_adapters(plan))

    def sample(self, plan: Plan) -> Callable[[], list[Sampled]]:
        forward, self._forward = self._forward, None
        assert forward is not None, "sample follows forward"
        return self._stepper.sample(forward, plan.sampling)

    def on_step_thread(self, work: Callable[[], None]) -> None:
        work()


class CpuRunner:
    """One worker thread stands in for a GPU's stream: it takes the work in order while the caller goes on."""

    def __init__(self, stepper: Stepper, threads: int) -> None:
        self._stepper = stepper
        self._forward: Future[Forward] | None = None
        # The count of compute threads is a setting of the thread that launches the work.
        self._worker = ThreadPoolExecutor(1, "baton-step", initializer=torch.set_num_threads, initargs=(threads,))
        plan = _blank_plan([(0, 1)], adapted=stepper.adapters is not None)
        self.forward(plan)
        self.sample(plan)()
        self.on_step_thread(lambda: _warm_up_shadow(stepper, [1]))

    def forward(self, plan: Plan) -> None:
        batch, adapters = self._stepper.pack(plan), self._stepper.pack_adapters(plan)
        self._forward = self._worker.submit(self._stepper.forward, plan, batch, plan.stored, adapters)

    def sample(self, plan: Plan) -> Callable[[], list[Sampled]]:
        forward, self._forward, spans = self._forward, None, list(plan.sampling)
        assert forward is not None, "sample follows forward"
        return self._worker.submit(lambda: self._stepper.sample(forward.result(), spans)()).result

    def on_step_thread(self, work: Callable[[], None]) -> None:
        """Runs `work` after the steps that have been launched, and waits for it."""
        self._worker.submit(work).result()


def warm_up_plans(context_length: int, max_tokens: int, max_rows: int, adapters: bool = False) -> Iterator[Plan]:
    """Steps of every kind, up to the largest, so that no request compiles a kernel or finds memory short."""
    longest = min(context_length, 4096)
    decode = (longest - 1, longest)
    for tokens in _halvings(max_tokens):
        chunks = [(0, min(longest, tokens - start)) for start in range(0, tokens, longest)][:max_rows]
        yield _blank_plan(chunks)
        if adapters:
            yield _blank_plan(chunks, adapted=True)
    for rows in _halvings(max_rows):
        yield _blank_plan([decode] * rows)
    chunk = (longest - min(longest, max_tokens - 1, 128), longest)
    yield _blank_plan([chunk, decode][:max_rows])
    yield _blank_plan([decode], samples=False)
    if min(max_rows, max_tokens // 2) > MOST_PADDED_CHUNKS:  # small, and yet no graph covers it
        yield _blank_plan([(0, 2)] * (MOST_PADDED_CHUNKS + 1))


def _warm_up_shadow(stepper: Stepper, row_counts: list[int]) -> None:
    if stepper.shadow:
        sequence = Sequence(Job(tokens=[0], prompt_length=1), now=0)
        sequence.pages.append(0)
        for rows in row_counts:
            stepper.shadow.draft([Order(sequence, 1)] * rows, stepper.sampler)


def _halvings(size: int) -> list[int]:
    return [size >> shift for shift in range(size.bit_length())]


def _blank_plan(ranges: list[tuple[int, int]], samples: bool = True, adapted: bool = False) -> Plan:
    """Computes nonsense into page 0, which no request holds yet. Its first owner writes each position before use."""
    sequence = Sequence(Job(tokens=[0], prompt_length=1, adapter=BLANK if adapted else ""), now=0)
    spans = [Span(sequence, start, end, array("i", [0]) * end, samples) for start, end in ranges]
    token_ids = array("i", [0]) * sum(end - start for start, end in ranges)
    return Plan(spans, token_ids, spans if samples else [], adapted=adapted)
