"""A job's state inside one engine."""

import math
from array import array
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np

from baton.engine.core.media import SequenceMedia
from baton.proto.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED, FinishReason
from baton.proto.node_pb2 import POOLING_FIRST, POOLING_MEAN, Job

# One level of priority is worth this much waiting, so a request of any priority comes first in the end.
PRIORITY_STEP_S = 10.0


class Status(Enum):
    WAITING = auto()
    FETCHING = auto()  # holds pages that a lower tier or a peer's cache is filling
    RESERVED = auto()  # holds pages that a peer is filling
    RUNNING = auto()
    ENDED = auto()


@dataclass(slots=True)
class Times:
    """As in `JobRecord`."""

    arrived: float
    admitted: float = 0.0
    started: float = 0.0
    first_token: float = 0.0
    transfer_s: float = 0.0


class Guide(Protocol):
    """One sequence's grammar."""

    @property
    def ready(self) -> bool:
        """False while it compiles. Nothing is sampled until then."""

    def forced(self, tokens: "array[int]") -> list[int]:
        """The tokens that must follow this history, since the grammar allows just one at each of their positions."""

    def allows(self, tokens: "array[int]", drafts: list[int]) -> int:
        """How many of the `drafts` may follow this history."""


class Sequence:
    """A list of tokens to continue. `computed` chases the length of the list; when it arrives, a token is sampled."""

    def __init__(self, job: Job, now: float, *, remote: bool = False, for_peer: bool = False) -> None:
        self.job = job
        self.attempt = job.attempt
        self.sampling = job.sampling
        self.adapter = job.adapter
        self.prompt_length = job.prompt_length
        self.tokens = array("i", np.asarray(job.tokens).astype(np.intc).tobytes())  # with no object for each token
        self.stop_token_ids = frozenset(job.stop_token_ids)
        self.max_length = job.max_length
        # Whether a peer takes the KV and continues, and so the length at which this engine lets go.
        self.for_peer = for_peer
        # A job that wants no token still samples one, for what is reported about its position.
        self.wants_no_token = job.max_length == len(self.tokens)
        self.target_length = len(self.tokens) + 1 if for_peer or self.wants_no_token else job.max_length
        # Whether the KV of the given tokens comes from a peer.
        self.remote = remote
        self.rank = (now - job.age_s - job.priority * PRIORITY_STEP_S, job.attempt)
        self.deadline = now + job.timeout_s if job.timeout_s else math.inf
        self.session = (job.router_id, job.session) if job.session else None
        self.guide: Guide | None = None
        self.first_read = _first_read(job)
        self.reports_hidden_states = job.sampling.hidden_states
        # In place of the prompt's tokens. Reading the job's field would copy it each time.
        self.input_embeds = job.input_embeds
        self.has_media = bool(job.media)
        self.media: SequenceMedia | None = None

        self.times = Times(now)
        # Whether it ended with its last token, and was not cancelled or failed.
        self.finished = False
        self.retractions = 0
        self.status = Status.WAITING
        self.pages = array("i")
        # Cache keys of the leading full pages, and how many of those pages the cache has been offered.
        self.page_keys: list[bytes] = []
        self.published_pages = 0
        # Positions whose KV is there, or will be once the steps in flight have run.
        self.computed = 0
        # Prompt tokens found in the cache at first admission.
        self.cached_tokens: int | None = None
        # The row in which the step in flight samples this sequence's next token.
        self.pending_row: int | None = None
        # Guesses at what follows `tokens`, which the step in flight verifies; and how such guesses have fared.
        self.drafts: list[int] = []
        self.draft_tokens = 0
        self.draft_tokens_accepted = 0
        # The number of the latest step that touches this sequence's pages.
        self.last_step = 0

    @property
    def length(self) -> int:
        """Counts the token that the step in flight is sampling."""
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def unread(self) -> bool:
        """Whether this engine has yet to report on the prompt, and so must compute it from `first_read` on."""
        return len(self.tokens) == self.prompt_length > self.first_read and not self.remote

    @property
    def may_jump(self) -> bool:
        """Whether forced tokens can do without the logits of their positions."""
        asked = self.sampling
        return not (self.for_peer or asked.logprobs or asked.entropy or asked.hidden_states or asked.processor)

    def finish_reason(self) -> FinishReason:
        """Whether the token that was just appended ends the request."""
        if self.tokens[-1] in self.stop_token_ids and not self.wants_no_token:
            return FINISH_REASON_STOP
        return FINISH_REASON_LENGTH if len(self.tokens) >= self.max_length else FINISH_REASON_UNSPECIFIED


def _first_read(job: Job) -> int:
    """The first position whose hidden state the job's readout needs, or the prompt's length."""
    readout = job.readout
    if readout.hidden_states or readout.pooling in (POOLING_MEAN, POOLING_FIRST):
        return 0
    if readout.logprobs_from:
        return min(readout.logprobs_from, job.prompt_length) - 1
    return job.prompt_length - bool(readout.pooling)
