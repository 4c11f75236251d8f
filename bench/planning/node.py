"""A real `Worker` whose device, links and step loop run on the virtual clock."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Literal, Protocol

from baton.bench.planning.clock import Clock
from baton.bench.planning.parking import TOKEN, ParkingScheduler
from baton.bench.planning.profile import Profile
from baton.bench.planning.work import step_work
from baton.bootstrap.landings import Landings
from baton.bootstrap.leases import LEASE_TABLE_BYTES, Leases
from baton.bootstrap.room import Delivery
from baton.cluster.costs import STEP_FIELDS, CostModel, Work
from baton.engine.core.pacing import Pacer
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Plan, Sampled
from baton.engine.core.sequence import Sequence
from baton.engine.core.step_cost import StepCost
from baton.engine.core.step_meter import StepMeter
from baton.engine.engine import Engine
from baton.node.worker import Event, Worker
from baton.proto.bootstrap_pb2 import RoomFrame
from baton.proto.cluster_pb2 import ROLE_DECODE, STATE_READY, Capacity, Fingerprint, Member, Role
from baton.proto.node_pb2 import EngineCommand, EngineReport, Job, NodeFrame, Peer, RouterFrame

ROUTER_ID = "router"
MODEL_DIGEST = "model"
# As on a real node. While streams only decode, a report has little news, and each one costs a turn of the loop.
LOAD_INTERVAL_S = 0.05
QUIET_LOAD_INTERVAL_S = 1.0
SAMPLED = Sampled(TOKEN)


@dataclass(frozen=True)
class NodeFlags:
    """As the flags of the same names."""

    page_size: int
    itl_target_s: float | None = None
    local_prefill: Literal["auto", "fallback", "never"] = "auto"
    # False runs every step of every stream through the scheduler, to the same result.
    fast: bool = True


class Surroundings(Protocol):
    clock: Clock
    nodes: "dict[str, Node]"

    def on_frame(self, node: "Node", frame: NodeFrame) -> None: ...

    def on_tokens(self, job: Job, times_s: "array[float]") -> None:
        """The job got a token at each of these times, which no frame reports."""


class _KnownCost(StepCost):
    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self.weights[:] = [getattr(profile.step, name) for name in STEP_FIELDS]

    def knows(self, work: Work) -> bool:
        return True

    def observe(self, work: Work, duration_s: float) -> None:
        pass


class Node:
    """To its engine it is the runner, and to the dispatcher the link."""

    def __init__(self, node_id: str, role: Role, profile: Profile, flags: NodeFlags, world: Surroundings) -> None:
        self.id = node_id
        self.role = role
        # The time on the node's host, which is ahead of the clock's once it has waited for a step.
        self.now = 0.0
        self._profile, self._flags, self._world, self._clock = profile, flags, world, world.clock
        self._costs = CostModel(profile.costs())
        self._capacity = _capacity(profile, flags)
        pacer = Pacer(flags.itl_target_s, profile.row_multiple, _KnownCost(profile)) if flags.itl_target_s else None
        pool = PagePool(profile.kv_tokens // flags.page_size, flags.page_size)
        self._scheduler = ParkingScheduler(
            pool, profile.chunk_tokens, profile.max_running_requests, pacer, self._on_parked_tokens
        )
        self._scheduler.parks = flags.fast and role == ROLE_DECODE
        self.worker = Worker(
            Engine(self._scheduler, self),
            profile.context_length,
            Leases(memoryview(bytearray(LEASE_TABLE_BYTES)).cast("Q")),
            Landings(),
            self._dial,
            meter=StepMeter(profile.costs()),
        )
        self._links: dict[str, _LinkEnd] = {}
        self._inbox: list[tuple[Event, float]] = []
        self._report = EngineReport()
        # When each step ends, by its number. While the loop sleeps, the last `_skipping` of them lie ahead.
        self._ends_s = array("d")
        self._skipping = 0
        # Only the latest turn that was asked for runs. None while the node is idle.
        self._turn_due: int | None = None
        self._turns = 0
        self._load_sent_at = self._load_due_at = self._wire_free_at = 0.0
        self._has_news = False
        self._reported_role = role
        self._wake()

    def member(self) -> Member:
        return Member(id=self.id, role=self.role, state=STATE_READY, capacity=self._capacity, load=self.worker.load())

    def set_role(self, role: Role) -> None:
        self.role = role
        self.post(EngineCommand())

    def post(self, event: Event) -> None:
        self._inbox.append((event, self._clock.now))
        self._wake()

    def submit(self, job: Job) -> None:
        self._command(RouterFrame(jobs=[job]))

    def cancel(self, attempt: int) -> None:
        self._command(RouterFrame(cancels=[attempt]))

    def want_cache(self) -> None:
        self._command(RouterFrame(wants_cache=True))

    def release(self) -> None:
        raise AssertionError("no simulated node drains")

    def close_session(self, name: str) -> None:
        self._command(RouterFrame(closed_sessions=[name]))

    def flush(self, flush_id: int) -> None:
        self._command(RouterFrame(flushes=[flush_id]))

    def forward(self, plan: Plan) -> None:
        scheduler, profile, ends_s = self._scheduler, self._profile, self._ends_s
        parked = len(scheduler.parked), scheduler.parked_keys(plan.number)
        work = step_work(plan.spans, profile.row_multiple, profile.padded_rows, *parked)
        step_s = self._costs.work_s(work) if work.mixed else self._decode_s(work.rows, [work.stream_keys])[0]
        end_s = max(self.now, ends_s[-1] if ends_s else 0.0) + step_s
        ends_s.extend([end_s] * (plan.number + 1 - len(ends_s)))  # an empty plan has a number too
        self._has_news |= bool(work.mixed)

    def sample(self, plan: Plan) -> Callable[[], list[Sampled]]:
        def wait() -> list[Sampled]:
            self.now = max(self.now, self._ends_s[plan.number])
            return [SAMPLED] * len(plan.sampling)

        return wait

    def send_pages(self, pages: int) -> float:
        """When they have arrived. A node's transfers leave one after the other."""
        transfer_s = pages * self._flags.page_size * self._profile.handoff_token_s
        self._wire_free_at = max(self._wire_free_at, self.now) + transfer_s
        return self._wire_free_at

    def _command(self, frame: RouterFrame) -> None:
        frame.router_id = ROUTER_ID
        self.post(EngineCommand(frame=frame))

    def _dial(self, peer: Peer) -> "_LinkEnd":
        if peer.id not in self._links:
            self._links[peer.id] = _LinkEnd(self._clock, self, self._world.nodes[peer.id])
        return self._links[peer.id]

    def _decode_s(self, streams: int, keys: Iterable[int]) -> list[float]:
        fixed_s, key_s = self._costs.step_s(streams, 0), self._profile.step.stream_key_s
        return [fixed_s + key_s * each for each in keys]

    def _on_parked_tokens(self, sequence: Sequence, steps: range) -> None:
        self._world.on_tokens(sequence.job, self._ends_s[steps.start : steps.stop])

    def _wake(self) -> None:
        if self._skipping:
            self._sleep_until(self._clock.now)
        elif self._turn_due is None:
            self._turn_at(self._clock.now)

    def _turn_at(self, time_s: float) -> None:
        self._turn_due = self._turns = self._turns + 1
        self._clock.at(time_s, partial(self._turn, self._turns))

    def _turn(self, number: int) -> None:
        """Reports on the step that has just been waited for, and goes once round the loop."""
        if number != self._turn_due:
            return
        self.now, worker = self._clock.now, self.worker
        self._scheduler.skip(self._skipping)
        self._skipping = 0
        self._send_report()
        if self._inbox:
            self._has_news = True
            for event, arrived in self._inbox:
                worker.handle(event, arrived)
            self._inbox.clear()
        elif not worker.engine.busy:
            self._turn_due = None
            return
        elif (steps := self._scheduler.skippable_steps()) > 0:
            self._sleep(steps)
            return
        worker.step(self.now)
        self._report = worker.take_report()
        self._has_news |= bool(self._report.records)
        self._turn_at(self.now)

    def _send_report(self) -> None:
        frames, now = self._report.frames, self.now
        if frames:
            self._world.on_frame(self, frames[ROUTER_ID])
            frames.clear()
        if self._reported_role != self.role:
            # The router may move the streams, so it must have all their tokens.
            self._scheduler.put_all_back()
            self._scheduler.parks = self._flags.fast and self.role == ROLE_DECODE
            self._reported_role, self._load_due_at = self.role, now
        if self._has_news:
            self._load_due_at = min(self._load_due_at, self._load_sent_at + LOAD_INTERVAL_S)
        if now >= self._load_due_at or not (self._inbox or self.worker.engine.busy):
            self._load_due_at = now + (LOAD_INTERVAL_S if self._has_news else QUIET_LOAD_INTERVAL_S)
            self._load_sent_at, self._has_news = now, False
            self._world.on_frame(self, NodeFrame(member=self.member()))

    def _sleep(self, steps: int) -> None:
        """Lays out the steps of the parked streams, up to the next load report."""
        scheduler, ends_s = self._scheduler, self._ends_s
        streams, keys = len(scheduler.parked), scheduler.parked_keys(len(ends_s))
        steps = min(steps, 2 + int((self._load_due_at - self.now) / self._costs.step_s(streams, keys)))
        times_s = self._decode_s(streams, range(keys, keys + steps * streams, streams))
        ends_s.extend(accumulate(times_s, initial=ends_s.pop()))
        self._skipping = steps
        if not self._sleep_until(self._load_due_at):
            self._turn_at(ends_s[-2])

    def _sleep_until(self, time_s: float) -> bool:
        """Ends the sleep with the first step that ends then or later. False if it ends by then anyway."""
        ends_s = self._ends_s
        last = len(ends_s) - 2  # the loop is always a step ahead of the device
        cut = last - bisect_left(ends_s, time_s, last + 1 - self._skipping, last)
        if cut:
            del ends_s[-cut:]
            self._skipping -= cut
            self._turn_at(ends_s[-2])
        return cut > 0


class _LinkEnd:
    """Delivers in order. Only pages take time."""

    block_pages = 1 << 30
    early_layer_pages = 1 << 30

    def __init__(self, clock: Clock, node: Node, peer: Node, other: "_LinkEnd | None" = None) -> None:
        self.peer_id = peer.id
        self._clock, self._node, self._peer = clock, node, peer
        self._other: _LinkEnd = other or _LinkEnd(clock, peer, node, self)
        self._last_arrival_s = 0.0

    def send(self, frame: RoomFrame) -> None:
        arrival_s = self._node.send_pages(len(frame.pages.source_pages)) if frame.HasField("pages") else self._node.now
        self._last_arrival_s = max(self._last_arrival_s, arrival_s)
        self._clock.at(self._last_arrival_s, partial(self._peer.post, Delivery(self._other, frame)))


def _capacity(profile: Profile, flags: NodeFlags) -> Capacity:
    return Capacity(
        fingerprint=Fingerprint(model=MODEL_DIGEST, page_size=flags.page_size),
        context_length=profile.context_length,
        kv_tokens=profile.kv_tokens // flags.page_size * flags.page_size,
        max_running_requests=profile.max_running_requests,
        computes_prompts=flags.local_prefill != "never",
        computes_when_faster=flags.local_prefill == "auto",
        chunk_tokens=profile.chunk_tokens,
        itl_target_s=flags.itl_target_s,
        shares_prefixes=True,
    )
