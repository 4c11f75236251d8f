"""Adds draft tokens to decode steps, as far as they are expected to pay.

A draft is one more span of one token, which samples like any other. It is kept if it equals the token that was sampled
for its position, and then the token sampled after it counts too. `Sequence.computed` covers a draft only once it is
kept, so no page with a rejected token is ever published, and the next step writes over that token's KV.

Drafts continue a history that is known to its end. So a step with drafts is planned only once the step before has been
read, and the step after it likewise; the others keep their overlap.
"""

from collections import deque
from collections.abc import Callable
from itertools import takewhile
from statistics import median_low
from typing import NamedTuple

from baton.cluster.costs import LIGHT_ROWS, Work
from baton.engine.core.acceptance import Acceptance
from baton.engine.core.drafter import Drafter, Order
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Draft, Plan, Sampled, Span
from baton.engine.core.sequence import Sequence, Status

# The device idles while the host reads one step and plans the next: about this long, or this share of a short step.
GAP_S = 0.0005
GAP_SHARE = 0.1
# While drafts do not pay, it looks at this many sequences for each step on average.
LOOKS_PER_STEP = 8
TIMED_CALLS = 5
# The drafter's times are forgotten after this many steps, or a few slow calls would put an end to it.
TIMED_STEPS = 512


class Prospect(NamedTuple):
    sequence: Sequence
    grade: int
    rate: float
    most: int


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        most_tokens: int,
        most_rows: int,
        step_s: Callable[[Work], float],
        clock: Callable[[], float],
        always: bool = False,
    ) -> None:
        """A sequence gets at most `most_tokens` drafts in a step of at most `most_rows`. `clock` times the drafter."""
        self.drafted = 0
        self.accepted = 0
        self._drafter = drafter
        self._most_tokens = most_tokens
        self._most_rows = most_rows
        self._step_s = step_s
        self._clock = clock
        self._always = always
        self._acceptance = Acceptance()
        # The drafter's latest times for one token of every order.
        self._rounds_s: deque[float] = deque(maxlen=TIMED_CALLS)
        self._drafted_at = 0
        self._looks_at = 0

    def awaits(self, in_flight: Plan) -> bool:
        """Whether the next plan should wait for this step's tokens."""
        if in_flight.drafts:
            return True
        if in_flight.mixed or in_flight.number < self._looks_at:
            return False
        self._looks_at = in_flight.number + len(in_flight.spans) // LOOKS_PER_STEP
        return bool(self.choose(in_flight))

    def extend(self, plan: Plan, pool: PagePool, spare_pages: int) -> None:
        """Drafts take no page of the pool's last `spare_pages`."""
        if not plan.spans or plan.mixed or min(plan.token_ids) < 0:
            return
        orders, grades = [], []
        for prospect, count in self.choose(plan):
            sequence = prospect.sequence
            length, pages = len(sequence.tokens), sequence.pages
            while len(pages) * pool.page_size < length + count and pool.available > spare_pages:
                pages.append(pool.allocate())
            if count := min(count, len(pages) * pool.page_size - length):
                orders.append(Order(sequence, count))
                grades.append(prospect.grade)
        if not orders:
            return
        started = self._clock()
        drafts = self._drafter.draft(orders)
        plan.drafting_s = self._clock() - started
        if rounds := max(map(len, drafts)):
            self._rounds_s.append(plan.drafting_s / rounds)
            self._drafted_at = plan.number
        for (sequence, _), grade, tokens in zip(orders, grades, drafts, strict=True):
            if usable := _usable(sequence, tokens):
                _add_spans(plan, sequence, usable, grade)

    def verify(self, plan: Plan, sequence: Sequence, first: Sampled, results: list[Sampled]) -> list[Sampled]:
        """The samples that stand: `first`, which is that of the sequence's own row, and one for each draft kept."""
        row, grade = plan.drafts[sequence]
        drafts, samples = sequence.drafts, [first]
        for token, following in zip(drafts, results[row : row + len(drafts)], strict=True):
            # An error is left for the next step to meet, once the tokens before it have been delivered.
            if samples[-1].token != token or samples[-1].error or following.error:
                break
            samples.append(following)
        kept = len(samples) - 1
        self._acceptance.observe(sequence, grade, plan.number, len(drafts), kept)
        self.drafted += len(drafts)
        self.accepted += kept
        sequence.draft_tokens += len(drafts)
        sequence.draft_tokens_accepted += kept
        sequence.drafts = []
        return samples

    def _prospects(self, plan: Plan) -> list[Prospect]:
        """Best first."""
        prospects = []
        for span in plan.spans:
            sequence = span.sequence
            most = sequence.target_length - 1 - span.end
            is_replying = sequence.status is Status.RUNNING and span.start >= sequence.prompt_length
            if most > 0 and is_replying and (grade := self._drafter.grade(sequence)):
                prospects.append(Prospect(sequence, grade, self._acceptance.rate(sequence, grade, plan.number), most))
        return sorted(prospects, key=lambda prospect: -prospect.rate)

    def choose(self, plan: Plan) -> list[tuple[Prospect, int]]:
        return self._as_many_as_fit(plan) if self._always else self._as_many_as_pay(plan)

    def _as_many_as_fit(self, plan: Plan) -> list[tuple[Prospect, int]]:
        prospects = self._prospects(plan)
        room = min(self._most_tokens, (self._most_rows - len(plan.spans)) // max(len(prospects), 1))
        return [(prospect, min(room, prospect.most)) for prospect in prospects if room > 0]

    def _as_many_as_pay(self, plan: Plan) -> list[tuple[Prospect, int]]:
        """The counts of drafts that give a step like this the most tokens a second. Empty if that is with none."""
        rows = len(plan.spans)
        if rows >= self._most_rows or not (prospects := self._prospects(plan)):
            return []
        if plan.number > self._drafted_at + TIMED_STEPS:
            self._rounds_s.clear()
        round_s = median_low(self._rounds_s) if len(self._rounds_s) == TIMED_CALLS else 0.0
        plain_s = self._step_s(Work(1, 0, rows, max(0, rows - LIGHT_ROWS), sum(s.end for s in plan.spans), 0, 0))
        row_s, dense_s = self._step_s(Work(0, 0, 1, 0, 0, 0, 0)), self._step_s(Work(0, 0, 0, 1, 0, 0, 0))
        key_s = self._step_s(Work(0, 0, 0, 0, 1, 0, 0))
        tokens, duration_s = float(rows), plain_s + min(GAP_S, GAP_SHARE * plain_s)
        counts, best, best_token_s = [0] * len(prospects), [], plain_s / rows
        for depth in range(1, self._most_tokens + 1):
            duration_s += round_s
            for index, (sequence, _, rate, most) in enumerate(prospects):
                if counts[index] < depth - 1 or depth > most or rows >= self._most_rows:
                    continue
                cost_s = row_s + dense_s * (rows >= LIGHT_ROWS) + key_s * len(sequence.tokens)
                if cost_s * tokens < (gain := rate**depth) * duration_s:
                    counts[index], rows, tokens, duration_s = depth, rows + 1, tokens + gain, duration_s + cost_s
            if duration_s / tokens < best_token_s:
                best, best_token_s = counts.copy(), duration_s / tokens
        return [(prospect, count) for prospect, count in zip(prospects, best, strict=False) if count]


def _usable(sequence: Sequence, tokens: list[int]) -> list[int]:
    """Nothing follows a stop token, or one that the grammar forbids."""
    tokens = list(takewhile(lambda token: token not in sequence.stop_token_ids, tokens))
    return tokens[: sequence.guide.allows(sequence.tokens, tokens)] if sequence.guide else tokens


def _add_spans(plan: Plan, sequence: Sequence, tokens: list[int], grade: int) -> None:
    row, length = len(plan.sampling), len(sequence.tokens)
    spans = [Span(sequence, start, start + 1, sequence.pages, True) for start in range(length, length + len(tokens))]
    plan.drafts[sequence] = Draft(row, grade)
    plan.spans += spans
    plan.sampling += spans
    plan.token_ids.extend(tokens)
    if sequence.reports_hidden_states:
        plan.hidden_rows += range(row, row + len(tokens))
    sequence.drafts = tokens
