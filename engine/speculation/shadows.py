"""Drafters that are models. Each shadows every step of its target, so that a page which is computed holds its KV too.

Their calls belong to the thread that queues the steps.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.engine.core.drafter import Order
from baton.engine.core.plan import Plan, Span
from baton.engine.graphs import StepGraphs
from baton.engine.readout import indices
from baton.engine.sampler import Sampler
from baton.engine.speculation.lodging import KvLodging, StateLodging, States
from baton.kernels.batch import Batch, BatchBuilder
from baton.models.draft_head import Head
from baton.models.registry import Model


class Quarters(NamedTuple):
    """What a node gives any shadow."""

    lodging: KvLodging
    # The layers after the target's, with all their heads.
    pool: Tensor
    builder: BatchBuilder
    # In a step.
    max_rows: int
    max_tokens: int


class Shadow(ABC):
    # For those that read some of the target's layers: it takes each layer's name and output.
    tap: Callable[[str, Tensor], None] | None = None
    # What holds its weights.
    model: object

    def __init__(self, name: str, quarters: Quarters) -> None:
        # As in `Fingerprint.drafter`.
        self.name = name
        self._lodging, self.pool, self._builder, self._max_rows, self._max_tokens = quarters
        self.pool[:, 0].zero_()  # warming up reads this page
        self._caches = self._lodging.caches(self.pool)
        self._graphs: StepGraphs | None = None
        # At an address that graphs can keep.
        self._token_ids = torch.zeros(self._max_tokens, dtype=torch.int32, device=self.pool.device)

    @abstractmethod
    def follow(self, plan: Plan, token_ids: Tensor, hidden: Tensor) -> None:
        """The target has just computed this plan. `hidden` has all its rows."""

    @abstractmethod
    def _forward(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _logits(self, spans: list[Span], is_first: bool) -> Tensor:
        """A round of drafting. Its spans follow on from the first spans of the round before."""

    def capture_graphs(self) -> None:
        self._graphs = StepGraphs(self._forward, self._builder, self._max_rows, self._max_tokens)

    def drop_graphs(self) -> None:
        self._graphs = None

    @torch.inference_mode()
    def draft(self, orders: list[Order], sampler: Sampler) -> list[list[int]]:
        """The host waits once, for the last round."""
        ranked = sorted(orders, key=lambda order: -order.tokens)  # so that a round's rows are the first of the last's
        tokens, rounds = indices([sequence.tokens[-1] for sequence, _ in ranked], self._token_ids), []
        for depth in range(ranked[0].tokens):
            ends = [(sequence, len(sequence.tokens) + depth) for sequence, count in ranked if count > depth]
            spans = [Span(sequence, end - 1, end, sequence.pages, True) for sequence, end in ends]
            self._token_ids[: len(spans)] = tokens[: len(spans)]
            rounds.append(tokens := sampler.guess(self._logits(spans, is_first=depth == 0), spans))
        drafts: dict[Order, list[int]] = {order: [] for order in ranked}
        drafted = iter(torch.cat(rounds).tolist())
        for tokens in rounds:
            for order in ranked[: len(tokens)]:
                drafts[order].append(next(drafted))
        return [drafts[order] for order in orders]

    def _run(self, spans: list[Span]) -> Tensor:
        """Of spans of one token."""
        spans = self._lodging.spans(spans)
        if self._graphs:
            return self._graphs.replay(Plan(spans, array("i", [0]) * len(spans), spans))
        return self._forward(self._builder.build(spans))


class ModelShadow(Shadow):
    """A small model with the target's tokenizer. Either may have more unused rows in its embedding."""

    model: Model

    def __init__(self, name: str, quarters: Quarters, model: Model, vocab_size: int, target_vocab_size: int) -> None:
        super().__init__(name, quarters)
        self.model, self._vocab_size, self._target_vocab_size = model, vocab_size, target_vocab_size

    def follow(self, plan: Plan, token_ids: Tensor, hidden: Tensor) -> None:
        self._token_ids[: len(token_ids)] = token_ids
        own = replace(plan, spans=self._lodging.spans(plan.spans), readings=[], embedded=[], adapted=False)
        if self._graphs and self._graphs.covers(own):
            self._graphs.replay(own)
        else:
            self._forward(self._builder.build(own.spans), rows=token_ids[:0])

    def _forward(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        token_ids = self._token_ids[: len(batch.positions)].clamp(max=self._vocab_size - 1)
        return self.model.forward(token_ids, batch, self._caches, rows=rows)

    def _logits(self, spans: list[Span], is_first: bool) -> Tensor:
        logits, missing = self.model.logits(self._run(spans)), self._target_vocab_size - self._vocab_size
        return pad(logits, (0, missing), value=-torch.inf) if missing else logits


class HeadShadow(Shadow):
    """Its KV at a position comes from that token and the state before it, so a page depends on no later token."""

    model: Head

    def __init__(
        self, name: str, quarters: Quarters, head: Head, states: StateLodging, tapped_layers: tuple[int, ...]
    ) -> None:
        super().__init__(name, quarters)
        self.model, width = head, states.width
        self._states = States(states, quarters.pool[self._lodging.pool_layers :], self._builder.dtype)
        self._tapped_names = [f"model.layers.{layer}" for layer in tapped_layers]
        # Both at addresses that graphs can keep.
        self._before = self._token_ids.new_zeros((self._max_rows, width), dtype=self._builder.dtype)
        self._tapped = self._before.new_zeros((self._max_tokens, len(tapped_layers), width))
        self.tap = self._keep if tapped_layers else None

    def follow(self, plan: Plan, token_ids: Tensor, hidden: Tensor) -> None:
        states = self.model.state_of(hidden, self._tapped[: len(hidden)].flatten(1))
        batch = self._builder.build(self._lodging.spans(plan.spans))
        self.model.store(token_ids, self._states.advance(plan.spans, states), batch, self._caches[0])

    def _keep(self, name: str, output: Tensor) -> None:
        for index, wanted in enumerate(self._tapped_names):
            if name == wanted:
                self._tapped[: len(output), index] = output

    def _forward(self, batch: Batch) -> Tensor:
        rows = len(batch.positions)
        return self.model.forward(self._token_ids[:rows], self._before[:rows], batch, self._caches[0])

    def _logits(self, spans: list[Span], is_first: bool) -> Tensor:
        if is_first:
            self._before[: len(spans)] = self._states.before(spans)
        self._before[: len(spans)] = states = self._run(spans)
        return self.model.logits(states)
