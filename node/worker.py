"""All that a node decides: the engine and both halves of the hand-off, with no socket or tensor."""

from collections.abc import Callable
from functools import partial

from baton.bootstrap.landings import Landings
from baton.bootstrap.leases import Leases
from baton.bootstrap.room import Delivery, Link, LinkDown, Room, close_frame
from baton.decode.borrower import Borrower
from baton.decode.receiver import Receiver
from baton.engine.core.media import Encoders, NoEncoders
from baton.engine.core.outbox import Outbox
from baton.engine.core.plan import Plan
from baton.engine.core.sequence import Guide, Sequence
from baton.engine.core.step_meter import StepMeter
from baton.engine.engine import Engine
from baton.engine.tiers.tiers import NoTiers, Tiers
from baton.prefill.lender import Lender
from baton.prefill.sender import Sender
from baton.proto.cluster_pb2 import Load
from baton.proto.node_pb2 import EngineCommand, EngineReport, Failure, Job, NodeAnswer, Peer

Event = EngineCommand | Delivery | LinkDown

EXPIRY_INTERVAL_S = 0.25
# This check walks every room, and their timeouts are a minute or more.
ROOM_EXPIRY_INTERVAL_S = 5.0
CACHE_NEWS_INTERVAL_S = 0.05


class Worker:
    def __init__(
        self,
        engine: Engine,
        context_length: int,
        leases: Leases,
        landings: Landings,
        dial: Callable[[Peer], Link],
        layers: int = 0,
        new_guide: Callable[[Job], Guide] | None = None,
        meter: StepMeter | None = None,
        always_fetch: bool = False,
        clock: Callable[[], float] | None = None,
        tiers: Tiers | None = None,
    ) -> None:
        """With the pool's count of `layers`, pages travel layer by layer. Without, they wait for their step's end.

        `new_guide` starts to compile a job's grammar, and must cause another `step` once it has.
        `clock` tells the time after the wait inside a `step`, for the jobs' records.
        """
        self._new_guide = new_guide
        self._clock = clock
        self.tiers = tiers or NoTiers()
        # Why a job must be returned, or empty.
        self.lacks: Callable[[Job], str] = lambda _: ""
        self.encoders: Encoders = NoEncoders()
        self._weights = ""
        self.engine = engine
        self._scheduler = engine.scheduler
        self._context_length = context_length
        self._outbox = Outbox()
        self.sender = Sender(self._scheduler, leases, self._check_in, layers)
        self.receiver = Receiver(self._scheduler, self._outbox, landings, dial, layers)
        self.meter = meter or StepMeter()
        self.lender = Lender(self._scheduler.pool, leases)
        self.borrower = Borrower(self._scheduler, self.meter, landings, dial, always_fetch)
        self._scheduler.fetches.sources.append(self.borrower)
        self._ended: list[Sequence] = []
        self._scheduler.on_end = self._ended.append
        self._draining = False
        self._next_expiry = self._next_room_expiry = self._next_cache_news = 0.0

    def handle(self, event: Event, now: float) -> None:
        if isinstance(event, EngineCommand):
            self._obey(event, now)
        elif isinstance(event, Delivery):
            self._deliver(event, now)
        else:
            self._close_rooms(lambda room: room.link is event.link, event.cause, event.message)
            self.borrower.forget(event.link.peer_id)

    def step(self, now: float) -> None:
        self.borrower.tick(now)
        self.tiers.before_step(now)
        if now >= self._next_expiry:
            self._expire(now)
        plan = self.engine.launch(now, self._prepare)
        finished = self.engine.collect(plan)
        now = self._clock() if self._clock else now
        self.tiers.after_step(now, step_in_flight=bool(plan.spans))
        self.lender.send_waiting()
        for span in finished.spans if self.sender.rooms else ():
            if self.sender.serves(span.sequence):
                self.sender.send_pages(span, now)
        for sequence, sampled in finished.tokens:
            if sampled.error:
                self._fail(sequence, sampled.error)
                continue
            sequence.times.first_token = sequence.times.first_token or now
            output = self._outbox.emit(sequence, sampled)
            if self.sender.serves(sequence):
                self.sender.commit(sequence, output, now)
        for sequence, why in self.encoders.take_failed():
            self._fail(sequence, why)
        if not self.engine.busy:
            self.meter.on_idle()
        # A router must know a reply's pages by the time that the next turn comes.
        if self._ended or now >= self._next_cache_news or not self.engine.busy:
            self._tell_cache(now)
        for sequence in self._ended:
            self._outbox.record(sequence, now)
        self._ended.clear()

    def take_report(self) -> EngineReport:
        report = self._outbox.take()
        has_work = self._scheduler.sequences or self.sender.rooms or self.lender.rooms or self.engine.busy
        report.drained = self._draining and not (has_work or self.tiers.owes_writes)
        return report

    def load(self) -> Load:
        load = self._scheduler.load()
        load.costs.CopyFrom(self.meter.costs())
        load.busy_s = self.meter.busy_s
        load.costs.received_token_s = load.tiers["peer"].token_s = self.borrower.token_s
        load.tiers["peer"].misses.update(self.borrower.misses)
        self.tiers.report(load)
        return load

    @property
    def is_still(self) -> bool:
        """Whether no job, room or step has a page, and no encoder runs."""
        return not (self.engine.busy or self.encoders.busy or self._scheduler.pool.counts().in_use)

    def answer(self, router_id: str, answer: NodeAnswer) -> None:
        self._outbox.answer(router_id, answer)

    def pair_on(self, weights: str) -> None:
        """From now on, pages go only to and from nodes that have this `Fingerprint.weights`."""
        self._weights = self.receiver.weights = self.borrower.weights = weights

    def return_jobs(self, why: str) -> None:
        """Gives every job back to its router, and closes every room."""
        self._close_rooms(lambda _: True, Failure.CAUSE_RETURNED, why)
        for sequence in list(self._scheduler.sequences.values()):
            self._outbox.fail(sequence.job, Failure.CAUSE_RETURNED, why)
            self._scheduler.end(sequence.attempt)

    def empty_caches(self, now: float, is_updated: bool) -> None:
        """After a change of weights, to those of an update or back to those of the start."""
        self._scheduler.pool.flush()
        self.encoders.forget()
        self.tiers.change_weights(is_updated)
        self._tell_cache(now)

    def _tell_cache(self, now: float) -> None:
        self._next_cache_news, pool = now + CACHE_NEWS_INTERVAL_S, self._scheduler.pool
        for router_id, events in pool.log.take(pool.cache.keys):
            self._outbox.tell_cache(router_id, events)

    def _prepare(self, plan: Plan, now: float) -> None:
        """Comes before the launch, which for a long step takes a while, and during which layers get done."""
        self.meter.on_plan(plan, now)
        if plan.revoked:
            for half in (self.sender, self.receiver):
                half.close(plan.revoked.attempt, Failure.CAUSE_RETURNED, "its pages were needed")
        for sequence in plan.reserved:
            self.receiver.join(sequence, now)
        plan.stored = self.sender.offer_layers(plan.spans, now)

    def _obey(self, command: EngineCommand, now: float) -> None:
        for job in command.frame.jobs:
            self._submit(job, now)
        for attempt in command.frame.cancels:
            self._cancel(attempt)
        if closed := {(command.frame.router_id, name) for name in command.frame.closed_sessions}:
            self._scheduler.close_sessions(closed.__contains__)
        for flush_id in command.frame.flushes:
            self._flush(command.frame.router_id, flush_id)
        if command.frame.wants_cache:
            self._scheduler.pool.log.subscribe(command.frame.router_id)
        if command.detach:
            self._scheduler.pool.log.unsubscribe(command.detach)
            self._scheduler.close_sessions(lambda session: session[0] == command.detach)
            for sequence in list(self._scheduler.sequences.values()):
                if sequence.job.router_id == command.detach:
                    self._cancel(sequence.attempt)
        self._draining |= command.drain

    def _flush(self, router_id: str, flush_id: int) -> None:
        self.encoders.forget()
        self.tiers.flush(partial(self._outbox.confirm_flush, router_id, flush_id, self._scheduler.pool.flush()))

    def _submit(self, job: Job, now: float) -> None:
        sequence = Sequence(job, now, remote=job.HasField("prefill"))
        if (refusal := self._check_in(sequence)) is not None:
            self._outbox.fail(job, refusal.cause, refusal.message)
        elif job.attempt not in self._scheduler.sequences:
            self._scheduler.submit(sequence)

    def _check_in(self, sequence: Sequence) -> Failure | None:
        """Says why a new sequence cannot run here, or else gives it its grammar."""
        if lack := self.lacks(sequence.job):
            return Failure(cause=Failure.CAUSE_RETURNED, message=lack)
        pool = self._scheduler.pool
        limit = min(self._context_length, pool.total_pages * pool.page_size)
        # The last token is sampled but never computed, so it needs no position.
        if not 0 < len(sequence.tokens) < sequence.target_length <= limit + 1:
            message = (
                f"{len(sequence.tokens)} tokens cannot grow to {sequence.target_length} on a node that holds {limit}"
            )
            return Failure(cause=Failure.CAUSE_REFUSED, message=message)
        if sequence.wants_no_token and (sequence.remote or sequence.for_peer):
            return Failure(cause=Failure.CAUSE_REFUSED, message="a job that wants no token has nothing to hand off")
        try:
            sequence.media = self.encoders.new(sequence) if sequence.has_media else None
        except ValueError as error:
            return Failure(cause=Failure.CAUSE_INVALID, message=str(error))
        if sequence.sampling.HasField("grammar"):
            if self._new_guide is None:
                return Failure(cause=Failure.CAUSE_REFUSED, message="this node serves no grammars")
            sequence.guide = self._new_guide(sequence.job)
        return None

    def _fail(self, sequence: Sequence, why: str) -> None:
        self._outbox.fail(sequence.job, Failure.CAUSE_INVALID, why)
        self.sender.close(sequence.attempt, Failure.CAUSE_INVALID, why)
        self._scheduler.end(sequence.attempt)

    def _cancel(self, attempt: int) -> None:
        self.sender.close(attempt, Failure.CAUSE_HANDOFF, "the prefill node gave the job up")
        self.receiver.close(attempt)
        self._scheduler.end(attempt)

    def _deliver(self, delivery: Delivery, now: float) -> None:
        link, frame = delivery
        body = frame.WhichOneof("body")
        if body in ("join", "fetch") and frame.weights != self._weights:
            # Not a refusal, since either node's weights may change. The link serves whatever they then share.
            link.send(close_frame(frame.attempt, Failure.CAUSE_RETURNED, "it holds other weights"))
        elif body == "join":
            self.sender.admit(link, frame.join, now)
        elif body == "fetch":
            self.lender.admit(link, frame.attempt, frame.fetch, now)
        elif body == "close":
            self.sender.close(frame.attempt)
            self.lender.close(frame.attempt)
            self.borrower.close(frame.attempt)
            self.receiver.close(frame.attempt, frame.close.cause, f"{link.peer_id}: {frame.close.message}")
        elif frame.attempt in self.receiver.rooms:
            self.receiver.receive(frame, now)
        elif frame.attempt in self.borrower.rooms:
            self.borrower.receive(frame, now)

    def _expire(self, now: float) -> None:
        self._next_expiry = now + EXPIRY_INTERVAL_S
        for sequence in self._scheduler.expired(now):
            self._outbox.fail(sequence.job, Failure.CAUSE_EXPIRED, "the request's deadline has passed")
            self._cancel(sequence.attempt)
        if now >= self._next_room_expiry:
            self._next_room_expiry = now + ROOM_EXPIRY_INTERVAL_S
            self.sender.renew_queued(now)
            self._close_rooms(lambda room: room.deadline < now, Failure.CAUSE_HANDOFF, "the hand-off timed out")

    def _close_rooms(self, chosen: Callable[[Room], bool], cause: Failure.Cause, message: str) -> None:
        for half in (self.sender, self.receiver, self.lender, self.borrower):
            for attempt in [attempt for attempt, room in half.rooms.items() if chosen(room)]:
                half.close(attempt, cause, message)
