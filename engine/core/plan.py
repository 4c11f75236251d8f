"""What the scheduler asks of a runner, and what comes back. Integers only."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from baton.engine.core.sequence import Sequence
from baton.proto.node_pb2 import PromptOutput


class Span(NamedTuple):
    """One sequence's share of a step: positions `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int
    # The sequence's page table. It covers `end`, perhaps more, and may grow once `forward` has returned.
    pages: "array[int]"
    # Whether the token at position `end` is sampled.
    samples: bool

    @property
    def drafts(self) -> list[int]:
        """The draft tokens that come before the sampled position."""
        sequence = self.sequence
        return sequence.drafts and sequence.drafts[: self.end - len(sequence.tokens)]


class Draft(NamedTuple):
    """A sequence's `drafts` are spans of one token each, from this row of `Plan.sampling` on."""

    row: int
    grade: int


@dataclass(slots=True)
class Plan:
    spans: list[Span] = field(default_factory=list)
    # The spans' tokens, end to end. A negative value `~row` stands for the token that the previous step
    # samples in that row, which the host has not seen yet.
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    # The spans that sample, in row order.
    sampling: list[Span] = field(default_factory=list)
    # With their first rows: the spans whose hidden states a readout needs, and those whose embeddings are given.
    readings: list[tuple[int, Span]] = field(default_factory=list)
    embedded: list[tuple[int, Span]] = field(default_factory=list)
    # For those of `embedded` that hold media: the encoder's outputs, with their first rows.
    encoded: list[tuple[int, Any]] = field(default_factory=list)
    # Where in `sampling` the spans are that report their hidden state.
    hidden_rows: list[int] = field(default_factory=list)
    # Whether any span's sequence has an adapter.
    adapted: bool = False

    # These are not for the runner.
    number: int = 0
    # Sequences that now hold pages for a peer to fill, and one whose hand-off had to give its pages up.
    reserved: list[Sequence] = field(default_factory=list)
    revoked: Sequence | None = None
    # Their spans come after all the others. The drafter took `drafting_s` over them.
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    drafting_s: float = 0.0

    # For the runner to call, from any one thread, with a growing count of leading layers whose KV this step has
    # written. It may skip counts, but not the last.
    stored: Callable[[int], None] | None = None

    @property
    def mixed(self) -> bool:
        """False for a pure decode step, in which every token samples."""
        return len(self.token_ids) > len(self.sampling)

    def sampling_rows(self) -> "array[int]":
        """Where in `token_ids` each span of `sampling` ends."""
        ends = accumulate(span.end - span.start for span in self.spans)
        return array("i", [end - 1 for span, end in zip(self.spans, ends, strict=True) if span.samples])


class Sampled(NamedTuple):
    token: int
    logprob: float = 0.0
    top_tokens: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    listed_logprobs: tuple[float, ...] = ()
    entropy: float = 0.0
    hidden_state: bytes = b""
    prompt: PromptOutput | None = None
    # Why the request's own grammar or processor failed. There is no token then.
    error: str = ""
    # From the scheduler: the tokens that a grammar forced after this one.
    forced: tuple[int, ...] = ()
    # And those before this one, which equalled their drafts.
    accepted: "tuple[Sampled, ...]" = ()


class Runner(Protocol):
    """Calls come from one thread as forward(n+1), wait for n, sample(n+1), and steps run in that order."""

    def forward(self, plan: Plan) -> None:
        """Starts the forward pass and returns at once."""

    def sample(self, plan: Plan) -> Callable[[], list[Sampled]]:
        """Starts sampling, now that each sequence's `tokens` and `drafts` reach its spans' ends, and returns at once.

        A row's result is dropped if its sequence has ended, or if forced tokens have taken it past the span's end.
        One that ended with an `error` in the step before is a token short of its span's end.
        The result waits until the whole step has run, and gives one entry for each of `plan.sampling`.
        """
