"""Decides what each step computes.

A sequence waits, in order of rank, until the pool can hold all its tokens. Then it runs: each step computes some of
its missing positions, and samples once none is missing. In between it fetches what pages it can from lower tiers
and peers, and a remote sequence is then reserved, while a peer computes the rest. When a running sequence cannot get a
page, the lowest in rank gives its own up and waits again.

Step n+1 is planned before step n's tokens are known, so `computed` counts work that is only on its way.
"""

import math
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from baton.cluster.page_keys import extend_keys, media_marks, model_of
from baton.engine.core.adapter_slots import AdapterSlots
from baton.engine.core.fetch import Fetches
from baton.engine.core.pacing import Budget, Pacer
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Plan, Sampled, Span
from baton.engine.core.prefix_cache import SessionKey
from baton.engine.core.sequence import Guide, Sequence, Status
from baton.engine.core.speculator import Speculator
from baton.proto.cluster_pb2 import Load, TierLoad

_rank = attrgetter("rank")


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        chunk_tokens: int,
        max_running: int,
        pacer: Pacer | None = None,
        causal: bool = True,
        slots: AdapterSlots | None = None,
    ) -> None:
        """Unless the model is `causal`, each token depends on all the others, so no prompt is cut or cached."""
        self._causal = causal
        self.pool = pool
        self.sequences: dict[int, Sequence] = {}
        self.fetches = Fetches(pool)
        self.on_end: Callable[[Sequence], None] = lambda _: None
        self.chunk_tokens = chunk_tokens
        self.max_running = max_running
        self.pacer = pacer
        self.speculator: Speculator | None = None
        # While it is set, plans compute nothing and admit nobody. Sequences keep their pages.
        self.paused = False
        self._slots = slots or AdapterSlots(max_running)
        self._waiting: list[Sequence] = []
        self._admitted: list[Sequence] = []
        # The deadline and attempt of each sequence that has one, soonest first.
        self._deadlines: list[tuple[float, int]] = []
        # Pages that their sequence has let go, with the last step that touches them.
        self._retired: list[tuple[int, array[int]]] = []
        self._planned_at = 0.0
        self._planned_step = 0
        self._committed_step = 0
        self._settled_step = 0
        self._waiting_tokens = 0
        self._prompt_tokens_computed = 0
        self._prompts_computed = 0
        self._kv_tokens_received = 0
        self._tokens_generated = 0
        self._retractions = 0

    @property
    def has_retired_pages(self) -> bool:
        """If so, another `plan` is due even though nothing has arrived."""
        return bool(self._retired or self.fetches.ended)

    def submit(self, sequence: Sequence) -> None:
        self.sequences[sequence.attempt] = sequence
        if sequence.deadline < math.inf:
            insort(self._deadlines, (sequence.deadline, sequence.attempt))
        self._enqueue(sequence)

    def end(self, attempt: int) -> None:
        """Forgets a sequence in any state. Safe to call twice."""
        if sequence := self.sequences.pop(attempt, None):
            self._withdraw(sequence)
            sequence.status = Status.ENDED
            self.on_end(sequence)
            if sequence.session:
                self.pool.cache.keep(sequence.session, self.pool.cache.match(sequence.page_keys))
            if sequence.deadline < math.inf:
                del self._deadlines[bisect_left(self._deadlines, (sequence.deadline, attempt))]

    def close_sessions(self, closed: Callable[[SessionKey], bool]) -> None:
        for sequence in self.sequences.values():
            if sequence.session and closed(sequence.session):
                sequence.session = None
        for session in list(filter(closed, self.pool.cache.kept)):
            self.pool.cache.stop_keeping(session)

    def expired(self, now: float) -> list[Sequence]:
        """Those whose deadline has passed. The caller ends them."""
        return [self.sequences[attempt] for _, attempt in self._deadlines[: bisect_left(self._deadlines, (now,))]]

    def adopt(self, sequence: Sequence, first_token: int) -> None:
        """A peer has filled a reserved sequence's pages, and sampled its next token."""
        assert sequence.status is Status.RESERVED
        self._kv_tokens_received += len(sequence.tokens) - sequence.computed
        sequence.computed = len(sequence.tokens)
        sequence.status = Status.RUNNING
        sequence.remote = False
        self._publish(sequence)  # other choices of the same prompt may be admitted before this one steps
        self._append(sequence, first_token)

    def awaits(self, in_flight: Plan) -> bool:
        """Whether this step must `settle` before the next is planned."""
        return self.speculator is not None and self.speculator.awaits(in_flight)

    def plan(self, now: float) -> Plan:
        """Must be followed by the `commit` of the step before, if there is one and it has not settled."""
        self._release_retired()
        self._committed_step = max(self._committed_step, self._settled_step)
        self._planned_step += 1
        self._planned_at = now
        plan = Plan(number=self._planned_step)
        fetched = self.fetches.take_ended()
        for fetch, page_count in fetched:
            fetch.sequence.computed += page_count * self.pool.page_size
            self._publish(fetch.sequence)
        short_of_pages = not (self.paused or self._grow_running())
        # Pages that are about to come back may be enough, so displace nobody before they have.
        returning = self._retired or self.pool.returning or self.fetches.returning
        victim = None if returning or self.paused else self._victim(short_of_pages)
        if victim and self._displace(victim):  # one for each step at most, since the pages come back only at the next
            plan.revoked = victim
        for fetch, _ in fetched:
            if fetch.sequence is not victim:
                self._fetch_or_start(fetch.sequence, plan, first_source=fetch.source_index + 1)
        for sequence in self.fetches.take_followers() + self._slots.take_waiting():
            insort(self._waiting, sequence, key=_rank)
        if self.paused:
            return plan

        # The chunk budget goes by rank, to running and waiting sequences alike.
        tokens, waiting = self.chunk_tokens, self._waiting
        budget = self.pacer.budget(now, self._stream_lengths(), tokens) if self.pacer else Budget(tokens)
        admitting = not (short_of_pages or victim)
        for sequence in list(self._admitted):
            if admitting and waiting and waiting[0].rank < sequence.rank:
                self._admit_waiting(plan, budget, before=sequence)
                admitting = not (waiting and waiting[0].rank < sequence.rank)
            if sequence.status is Status.RUNNING:
                self._add_span(sequence, plan, budget)
        if admitting and waiting:
            self._admit_waiting(plan, budget)
        if self.speculator:
            self.speculator.extend(plan, self.pool, spare_pages=len(self._admitted) - 1)
        return plan

    def commit(self, plan: Plan, results: list[Sampled]) -> list[tuple[Sequence, Sampled]]:
        """Applies a finished step, and returns its tokens. The step's pages stay valid until the next `plan`."""
        self._committed_step = plan.number
        return self.settle(plan, results)

    def settle(self, plan: Plan, results: list[Sampled]) -> list[tuple[Sequence, Sampled]]:
        """A `commit` that comes before the next `plan`, and whose pages outlast it."""
        self._settled_step = plan.number
        emitted = []
        own_rows = next(iter(plan.drafts.values())).row if plan.drafts else len(results)
        for span, sampled in zip(plan.sampling[:own_rows], results[:own_rows], strict=True):
            sequence = span.sequence
            if sequence.last_step == plan.number:
                sequence.pending_row = None
            if sequence.status is Status.ENDED or len(sequence.tokens) > span.end:
                continue
            if sequence.drafts and self.speculator:
                sampled = self._accept(sequence, self.speculator.verify(plan, sequence, sampled, results))
            if sampled.error:
                self.end(sequence.attempt)
            else:
                self._append(sequence, sampled.token)
                if sequence.guide and sequence.may_jump:
                    sampled = sampled._replace(forced=self._jump(sequence, sequence.guide))
                self._tokens_generated += len(sampled.accepted) + 1 + len(sampled.forced)
            emitted.append((sequence, sampled))
        return emitted

    def load(self) -> Load:
        uncomputed = sum(max(0, len(s.tokens) - 1 - s.computed) for s in self._admitted if not s.remote)
        running = (s for s in self._admitted if s.status is Status.RUNNING and not s.for_peer)
        streams = [len(s.tokens) for s in running if s.prompt_length <= s.computed and s.prompt_length < len(s.tokens)]
        return Load(
            streams=len(streams),
            stream_tokens=sum(streams),
            tiers={name: TierLoad(hit_tokens=tokens) for name, tokens in self.fetches.hit_tokens.items()},
            running=len(self._admitted),
            waiting=len(self._waiting) + len(self.fetches.followers) + len(self._slots.waiting),
            queued_tokens=self._waiting_tokens + uncomputed,
            kv_pages=self.pool.counts(),
            prompt_tokens_computed=self._prompt_tokens_computed,
            kv_tokens_received=self._kv_tokens_received + self.fetches.hit_tokens["peer"],
            prompts_computed=self._prompts_computed,
            tokens_generated=self._tokens_generated,
            retractions=self._retractions,
            draft_tokens=self.speculator.drafted if self.speculator else 0,
            draft_tokens_accepted=self.speculator.accepted if self.speculator else 0,
            adapters_paged_in=self._slots.paged_in,
        )

    def held_pages(self) -> Iterator[int]:
        for sequence in self._admitted:
            yield from sequence.pages
        for _, pages in self._retired:
            yield from pages
        yield from self.fetches.held_pages()

    def _stream_lengths(self) -> list[int]:
        """Of the sequences that have begun their reply, and whose next token this step samples."""
        return [s.length for s in self._admitted if s.prompt_length < s.computed + 1 == s.length < s.target_length]

    def _grow_running(self) -> bool:
        """Gives a page to each sequence whose next token needs one, best rank first. False if some got none."""
        page_size = self.pool.page_size
        for sequence in self._admitted:
            while len(sequence.pages) * page_size < sequence.length < sequence.target_length:
                if not self.pool.available:
                    return False
                sequence.pages.append(self.pool.allocate())
        return True

    def _victim(self, short_of_pages: bool) -> Sequence | None:
        """Who must give way, to a running sequence that needs a page or to a waiting one of higher priority."""
        if short_of_pages:
            reserved = (sequence for sequence in reversed(self._admitted) if sequence.status is not Status.RUNNING)
            return next(reserved, self._admitted[-1])
        if not self._waiting or not self._admitted:
            return None
        first, last = self._waiting[0], self._admitted[-1]
        outranks = first.job.priority > last.job.priority and first.rank < last.rank
        return last if outranks and self._room_for(first, self._spare_pages()) is None else None

    def _displace(self, sequence: Sequence) -> bool:
        """Whether it has ended. A room holds pages too, so a sequence that has one must end rather than wait."""
        if sequence.status is Status.RESERVED or sequence.for_peer:
            self.end(sequence.attempt)
            return True
        self._retractions += sequence.status is Status.RUNNING
        sequence.retractions += sequence.status is Status.RUNNING
        self._withdraw(sequence)
        self._enqueue(sequence)
        return False

    def _admit_waiting(self, plan: Plan, budget: Budget, before: Sequence | None = None) -> None:
        """Stops at the first that does not fit, so that none is overtaken for ever."""
        spare_pages = self._spare_pages()
        while self._waiting and (before is None or self._waiting[0].rank < before.rank):
            sequence = self._waiting[0]
            if sequence.adapter and self._slots.defer(sequence):
                del self._waiting[0]
                continue
            least_tokens = 0 if sequence.remote else 1 if self._causal else len(sequence.tokens)
            if budget.tokens < least_tokens or (hits := self._room_for(sequence, spare_pages)) is None:
                break
            if self.fetches.follow(sequence, len(hits)):  # it will find those pages in the cache
                del self._waiting[0]
                continue
            self._withdraw(sequence)
            insort(self._admitted, sequence, key=_rank)
            if sequence.adapter:
                self._slots.hold(sequence.adapter)
            self.pool.retain(hits)
            # In order, so that a hand-off can copy neighbouring pages as one run.
            fresh = sorted(self.pool.allocate() for _ in range(self._pages_to_start(sequence) - len(hits)))
            sequence.pages = array("i", hits + fresh)
            sequence.published_pages = len(hits)
            sequence.computed = len(hits) * self.pool.page_size
            self.fetches.hit_tokens["device"] += sequence.computed if sequence.cached_tokens is None else 0
            spare_pages += self._will_grow(sequence)
            sequence.times.admitted = sequence.times.admitted or self._planned_at
            self._fetch_or_start(sequence, plan)
            if sequence.status is Status.RUNNING:
                self._add_span(sequence, plan, budget)

    def _fetch_or_start(self, sequence: Sequence, plan: Plan, first_source: int = 0) -> None:
        if self._causal and self.fetches.begin(sequence, self._reusable_pages(sequence), first_source):
            sequence.status = Status.FETCHING
            return
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            sequence.times.started = self._planned_at
        sequence.status = Status.RESERVED if sequence.remote else Status.RUNNING
        if sequence.remote:
            plan.reserved.append(sequence)

    def _room_for(self, sequence: Sequence, spare_pages: int) -> list[int] | None:
        """The sequence's cached pages if it can be admitted now, else None."""
        if len(self._admitted) >= self.max_running:
            return None
        reusable_pages = self._reusable_pages(sequence)
        hits = self.pool.cache.match(self._keys(sequence, reusable_pages)[:reusable_pages])
        fits = self._pages_to_start(sequence) - len(hits) + spare_pages <= self.pool.available_beside(hits)
        return hits if fits else None

    def _reusable_pages(self, sequence: Sequence) -> int:
        """The last token is always computed, since sampling needs its logits."""
        return (sequence.first_read if sequence.unread else len(sequence.tokens) - 1) // self.pool.page_size

    def _pages_to_start(self, sequence: Sequence) -> int:
        return self.pool.pages_for(min(len(sequence.tokens) + 1, sequence.target_length - 1))

    def _spare_pages(self) -> int:
        """Admission leaves a page for each sequence that will need one, so that a newcomer is not displaced at once."""
        return sum(map(self._will_grow, self._admitted))

    def _will_grow(self, sequence: Sequence) -> bool:
        return len(sequence.pages) * self.pool.page_size < sequence.target_length - 1

    def _add_span(self, sequence: Sequence, plan: Plan, budget: Budget) -> None:
        """One missing token is free, so long prompts never hold up running streams."""
        start, length = sequence.computed, sequence.length
        if length >= sequence.target_length or length > len(sequence.pages) * self.pool.page_size:
            return
        if sequence.media and not sequence.media.ready(start):
            return
        if sequence.guide and not sequence.guide.ready:
            end = start + budget.take(start, length - 1 - start)
        else:
            end = length if length - start == 1 else start + budget.take(start, length - start)
        if end == start:
            return

        span = Span(sequence, start, end, sequence.pages, end == length)
        if start < sequence.prompt_length:
            self._add_prompt_work(span, plan)
        if sequence.pending_row is None:
            plan.token_ids += sequence.tokens[start:end]
        else:
            plan.token_ids.append(~sequence.pending_row)
        plan.spans.append(span)
        if sequence.adapter:
            plan.adapted = True
        if span.samples:
            if sequence.reports_hidden_states:
                plan.hidden_rows.append(len(plan.sampling))
            sequence.pending_row = len(plan.sampling)
            plan.sampling.append(span)
        sequence.computed = end
        sequence.last_step = plan.number
        self._publish(sequence)

    def _add_prompt_work(self, span: Span, plan: Plan) -> None:
        sequence = span.sequence
        self._prompt_tokens_computed += min(span.end, sequence.prompt_length) - span.start
        self._prompts_computed += span.end >= sequence.prompt_length
        if sequence.unread and span.end > sequence.first_read:
            plan.readings.append((len(plan.token_ids), span))
        encoded = sequence.media.take(span.start, span.end, len(plan.token_ids)) if sequence.media else []
        if sequence.input_embeds or encoded:
            plan.encoded += encoded
            plan.embedded.append((len(plan.token_ids), span))

    def _accept(self, sequence: Sequence, samples: list[Sampled]) -> Sampled:
        """All but the last equal their drafts, so their KV is there, and none of them ends the sequence."""
        *accepted, last = samples
        sequence.tokens.extend(sampled.token for sampled in accepted)
        sequence.computed += len(accepted)
        return last._replace(accepted=tuple(accepted))

    def _jump(self, sequence: Sequence, guide: Guide) -> tuple[int, ...]:
        """Appends the tokens that must follow. The step in flight is sampling the first, so one alone gains nothing."""
        length = len(sequence.tokens)
        forced = guide.forced(sequence.tokens) if sequence.status is Status.RUNNING else []
        for token in forced if len(forced) > 1 else ():
            sequence.pending_row = None
            self._append(sequence, token)
            if sequence.status is Status.ENDED:
                break
        return tuple(sequence.tokens[length:])

    def _publish(self, sequence: Sequence) -> None:
        """Offers full pages to the cache as soon as they are planned: whoever reads them runs no earlier."""
        full_pages = min(sequence.computed, len(sequence.tokens)) // self.pool.page_size
        if full_pages > sequence.published_pages and self._causal:
            keys = self._keys(sequence, full_pages)
            for index in range(sequence.published_pages, full_pages):
                self.pool.cache.insert(keys[index], sequence.pages[index])
            sequence.published_pages = full_pages

    def _keys(self, sequence: Sequence, page_count: int) -> list[bytes]:
        job, keys = sequence.job, sequence.page_keys
        page_size = self.pool.page_size
        marks = media_marks(job, page_size)
        extend_keys(keys, sequence.tokens, job.cache_namespace, page_size, page_count, model_of(job), marks)
        return sequence.page_keys

    def _append(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        self._waiting_tokens += sequence.status is Status.WAITING
        if token in sequence.stop_token_ids or len(sequence.tokens) >= sequence.target_length:
            sequence.finished = True
            self.end(sequence.attempt)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.status = Status.WAITING
        insort(self._waiting, sequence, key=_rank)
        self._waiting_tokens += 0 if sequence.remote else len(sequence.tokens)

    def _withdraw(self, sequence: Sequence) -> None:
        """Takes a sequence out of its queue, and retires its pages."""
        queue = self._waiting if sequence.status is Status.WAITING else self._admitted
        if not (self.fetches.followers.pop(sequence.attempt, None) or self._slots.withdraw(sequence)):
            del queue[bisect_left(queue, sequence.rank, key=_rank)]
        if sequence.status is Status.WAITING:
            self._waiting_tokens -= 0 if sequence.remote else len(sequence.tokens)
            return
        self.fetches.abandon(sequence)
        if sequence.adapter:
            self._slots.let_go(sequence.adapter)
        # Offer every page again: a twin that kept one out of the cache may have been evicted since.
        sequence.published_pages = 0
        self._publish(sequence)
        self._retired.append((sequence.last_step, sequence.pages))
        sequence.pages = array("i")
        sequence.computed = 0

    def _release_retired(self) -> None:
        retired, self._retired = self._retired, []
        for step, pages in retired:
            if step <= self._committed_step:
                self.pool.retire(pages)
            else:
                self._retired.append((step, pages))
