"""One run of a cluster on the virtual clock: a real dispatcher, and nodes that are real but for their devices."""

import random
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Literal

from baton.bench.measure import Targets
from baton.bench.planning.clock import Clock
from baton.bench.planning.node import MODEL_DIGEST, ROUTER_ID, Node, NodeFlags
from baton.bench.planning.outcome import Outcome, Tally
from baton.bench.planning.parking import TOKEN
from baton.bench.planning.profile import Profile
from baton.bench.planning.prompts import job_of
from baton.bench.workload import Request
from baton.cluster.errors import RequestError, StartError
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, Member, Role
from baton.proto.node_pb2 import Job, NodeFrame, Output
from baton.router.dispatcher import Dispatcher
from baton.router.journal import Journal
from baton.router.placement import Fleet

TICK_S = 0.25
NODE_WAIT_S = 60.0

RoutingPolicy = Literal["cache_aware", "round_robin", "least_load"]


@dataclass(frozen=True)
class Layout:
    prefill: int
    decode: int
    flags: NodeFlags
    routing_policy: RoutingPolicy = "cache_aware"


class _Reply:
    """A journal's listener."""

    def __init__(self, request: Request, job: Job, clock: Clock, on_end: Callable[["_Reply"], None]) -> None:
        self.request = request
        self.journal: Journal | None = Journal(job, self, clock.now)
        self.rid = job.rid
        self.times_s = array("d")
        self.cached_tokens = 0
        self.counted_late = False
        self._clock = clock
        self._on_end = on_end

    def on_placed(self) -> None:
        pass

    def on_output(self, output: Output) -> None:
        if not self.times_s:
            self.cached_tokens = output.cached_tokens
        self.times_s.append(self._clock.now)
        if output.finish:
            self.journal = None  # or the two would wait for the garbage collector
            self._on_end(self)

    def on_error(self, error: RequestError) -> None:
        raise StartError(f"request {int(self.rid) + 1} failed in the simulation: {error}")


class Simulation:
    """Good for one `run`."""

    def __init__(self, profile: Profile, layout: Layout, targets: Targets, requests: Sequence[Request]) -> None:
        """The requests are in order of time, and each fits a node's context and pool."""
        self.clock = Clock()
        self.tally = Tally(targets, len(requests))
        fleet = Fleet(MODEL_DIGEST, layout.routing_policy, random.Random(0))
        self.dispatcher = Dispatcher(ROUTER_ID, fleet, NODE_WAIT_S, count(1).__next__)
        self.nodes: dict[str, Node] = {}
        for index, role in enumerate([ROLE_PREFILL] * layout.prefill + [ROLE_DECODE] * layout.decode):
            node = self.nodes[f"node-{index}"] = Node(f"node-{index}", role, profile, layout.flags, self)
            self.on_frame(node, NodeFrame(member=node.member()))
        self._profile = profile
        self._requests = requests
        self._open: dict[str, _Reply] = {}
        self._recent: deque[_Reply] = deque()

    def every(self, interval_s: float, hook: Callable[[float], object]) -> None:
        """`hook` gets the time."""
        self.clock.every(interval_s, hook)

    def members(self) -> list[Member]:
        """The nodes' records, as the router last heard them."""
        return [node.member for node in self.dispatcher.fleet.nodes.values()]

    def set_role(self, node_id: str, role: Role) -> None:
        """The node reports its new role once its step has ended."""
        self.nodes[node_id].set_role(role)

    def run(self, stop_once_missed: bool = False) -> Outcome:
        self.every(TICK_S, self._tick)
        self.clock.at(self._requests[0].at_s, partial(self._arrive, 0))
        tally, advance, total = self.tally, self.clock.advance, len(self._requests)
        while len(tally.served) < total and not (stop_once_missed and tally.has_missed):
            advance()
        return tally.outcome()

    def on_frame(self, node: Node, frame: NodeFrame) -> None:
        self.dispatcher.on_frame(node.id, node, frame, self.clock.now)

    def on_tokens(self, job: Job, times_s: "array[float]") -> None:
        journal = reply.journal if (reply := self._open.get(job.rid)) else None
        if reply and journal and journal.attempt and journal.attempt.id == job.attempt:
            journal.job.tokens.extend([TOKEN] * len(times_s))
            reply.times_s += times_s

    def _arrive(self, index: int) -> None:
        frontend_s = self._profile.frontend_s + self._requests[index].input_len * self._profile.frontend_token_s
        self.clock.at(self.clock.now + frontend_s, partial(self._submit, index))
        if index + 1 < len(self._requests):
            self.clock.at(self._requests[index + 1].at_s, partial(self._arrive, index + 1))

    def _submit(self, index: int) -> None:
        reply = _Reply(self._requests[index], job_of(self._requests[index], index), self.clock, self._on_end)
        assert reply.journal
        self._open[reply.rid] = reply
        self._recent.append(reply)
        self.dispatcher.submit(reply.journal, self.clock.now)

    def _on_end(self, reply: _Reply) -> None:
        del self._open[reply.rid]
        self.tally.add(reply.request, reply.times_s, reply.cached_tokens, reply.counted_late)

    def _tick(self, now: float) -> None:
        self.dispatcher.tick(now)
        # A queue that grows shows here long before its requests end.
        recent = self._recent
        while recent and (recent[0].times_s or now - recent[0].request.at_s > self.tally.first_token_target_s):
            if not (reply := recent.popleft()).times_s:
                reply.counted_late = True
                self.tally.add_late()
