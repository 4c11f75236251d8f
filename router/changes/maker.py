"""Makes one change at a time: claims every node, stages, commits a new wanted state, and waits until it holds.

The commit is one step on the event loop. Before it, a refusal, a caller that hangs up and this router's death all leave
the cluster as it was. After it, the change stands, and any process that has heard of it passes it on.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from random import Random

from baton.cluster.errors import RequestError
from baton.proto.admin_pb2 import AdminResult
from baton.proto.cluster_pb2 import ModelState
from baton.proto.inference_pb2 import ERROR_CODE_UNAVAILABLE
from baton.proto.model_pb2 import ChangeModelRequest, ChangeModelResponse, GetWeightsRequest, GetWeightsResponse
from baton.proto.node_pb2 import ModelCall
from baton.router.changes.staging import Staging
from baton.router.changes.states import check_change, check_fits, check_text, has_lost, has_made, next_state
from baton.router.dispatcher import Dispatcher
from baton.router.node_calls import NodeCalls
from baton.router.node_view import NodeView

# How long a change waits for those of other routers.
CLAIM_WAIT_S = 600.0
CLAIM_RETRY_S = 0.1
# A node's trouble may be left from before the change, or end when a peer has made it.
TROUBLE_GRACE_S = 3.0
RECHECK_S = 0.25
MEMORY_CHANGES = ("release_memory", "resume_memory")


class ChangeMaker:
    def __init__(
        self,
        router_id: str,
        dispatcher: Dispatcher,
        calls: NodeCalls,
        rng: Random,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        # By the change's name and "made" or "failed".
        # The series start at zero, so that a rate sees the first call.
        kinds = (field for field in ChangeModelRequest.DESCRIPTOR.oneofs_by_name["change"].fields if field.message_type)
        self.counts = {(kind.name, outcome): 0 for kind in kinds for outcome in ("made", "failed")}
        self._router_id = router_id
        self._dispatcher = dispatcher
        self._fleet = dispatcher.fleet
        self._wanted = dispatcher.fleet.wanted
        self._calls = calls
        self._rng = rng
        self._clock = clock
        self._lock = asyncio.Lock()
        self._news = asyncio.Event()
        dispatcher.follower.listeners.append(self._on_news)

    async def change(
        self, messages: AsyncIterator[ChangeModelRequest], tell_peers: Callable[[int], Awaitable[None]]
    ) -> ChangeModelResponse:
        """`tell_peers` returns once the other routers know of a generation."""
        change = await anext(messages, ChangeModelRequest())
        check_change(change, self._wanted.model_name)
        outcome = "failed"
        try:
            state, nodes = await self._make(change, _data(messages), tell_peers)
            outcome = "made"
        finally:
            self.counts[str(change.WhichOneof("change")), outcome] += 1
        return ChangeModelResponse(state=state, nodes=[node.id for node in nodes])

    async def get_weights(self, request: GetWeightsRequest) -> GetWeightsResponse:
        check_text("name", request.name)
        for node in self._fleet.holders() or self._started():
            answer = await asyncio.shield(self._calls.send_model_call(node, ModelCall(get_weights=request)))
            if not answer.result.error:
                return answer.weights
            if answer.result.cause != AdminResult.CAUSE_UNANSWERED:
                raise RequestError(answer.result.error, "name")
        raise RequestError("every node was lost before it answered", code=ERROR_CODE_UNAVAILABLE)

    async def _make(
        self, change: ChangeModelRequest, data: AsyncIterator[bytes], tell_peers: Callable[[int], Awaitable[None]]
    ) -> tuple[ModelState, list[NodeView]]:
        """The state is the one that this change led to, though a later one may be wanted by now."""
        kind, digest = change.WhichOneof("change"), ""
        async with self._claimed(needs_weights=kind == "update_weights") as staging:
            check_fits(change, self._wanted, {node.id: node.capacity for node in staging.nodes})
            if kind == "join_group":
                await staging.join_group(change.join_group)
                return self._wanted.state, staging.nodes
            if kind == "leave_group":
                await staging.leave_group(change.leave_group)
                return self._wanted.state, staging.nodes
            if kind == "update_weights":
                digest = await staging.stage_weights(change.update_weights, data)
            elif kind == "load_adapter":
                digest = await staging.stage_adapter(change.load_adapter)
            staging.nodes = _live(staging.nodes)
            staging.require_nodes()
            before, state = self._wanted.state, next_state(self._wanted, change, self._router_id, staging.id, digest)
            # One that is behind takes no work, and makes the change as it catches up.
            nodes = staging.nodes if kind == "update_weights" else self._keeping_up(staging.nodes, kind)
            self._dispatcher.learn(state, self._clock())
        try:
            await self._until_made(change, state, nodes)
        except RequestError:
            if kind in MEMORY_CHANGES:
                await self._put_memory_back(before, state)
            raise
        finally:
            if change.update_weights.HasField("cuda_ipc"):
                staging.end_loan()
        await tell_peers(state.generation)
        return state, _live(nodes)

    @asynccontextmanager
    async def _claimed(self, needs_weights: bool = False) -> AsyncIterator[Staging]:
        """Every started node, for this change alone. Their answers also bring the latest wanted state."""
        give_up_at = None
        while True:
            # Not under the lock: an update may wait behind a long request, while a pause must get through.
            while needs_weights and self._fleet.awaits_weights():
                await self._next_news()
            async with self._lock:
                started = self._started()
                staging = Staging(self._calls, started, self._fleet.holders() or started)
                try:
                    busy = await staging.claim()
                    if staging.nodes and not busy and not (needs_weights and self._fleet.awaits_weights()):
                        yield staging
                        return
                finally:
                    staging.discard()
            give_up_at = give_up_at or self._clock() + CLAIM_WAIT_S
            if busy and self._clock() > give_up_at:
                raise RequestError(f"gave up after {CLAIM_WAIT_S:g} s; {busy}", code=ERROR_CODE_UNAVAILABLE)
            await asyncio.sleep(self._rng.uniform(0, CLAIM_RETRY_S))

    async def _until_made(self, change: ChangeModelRequest, state: ModelState, nodes: list[NodeView]) -> None:
        troubled_since: dict[NodeView, float] = {}
        while True:
            wanted, now = self._wanted, self._clock()
            if has_lost(change, state, wanted.state):
                message = f"{wanted.state.author} made another change at the same moment, which won; call again"
                raise RequestError(message, code=ERROR_CODE_UNAVAILABLE)
            # If all are lost, only the nodes that come after them can tell whether the change has survived.
            live = _live(nodes) or (self._fleet.started() if nodes else [])
            if nodes and not live:
                message = "every node was lost during the change; the next nodes will try to make it"
                raise RequestError(message, code=ERROR_CODE_UNAVAILABLE)
            if not (late := [node for node in live if not has_made(node.member, change, state, wanted)]):
                return
            troubled_since = {node: troubled_since.get(node, now) for node in late if node.member.holdings.trouble}
            if len(troubled_since) == len(late) and now - max(troubled_since.values()) > TROUBLE_GRACE_S:
                message = f"{late[0].id} cannot make the change: {late[0].member.holdings.trouble}"
                raise RequestError(message, code=ERROR_CODE_UNAVAILABLE)
            await self._next_news()

    async def _put_memory_back(self, before: ModelState, failed: ModelState) -> None:
        """Else a node would take the memory whenever the trainer next leaves it free."""
        async with self._claimed():
            if (latest := self._wanted.state).released == failed.released:
                state = ModelState()
                state.CopyFrom(latest)
                state.generation, state.author = latest.generation + 1, self._router_id
                state.released.CopyFrom(before.released)
                self._dispatcher.learn(state, self._clock())

    def _keeping_up(self, nodes: list[NodeView], kind: str | None) -> list[NodeView]:
        if kind in MEMORY_CHANGES:  # the trainer needs every node's
            return nodes
        holders = self._fleet.holders()
        return [n for n in nodes if (n in holders or self._fleet.is_settling) and not n.member.holdings.trouble]

    def _started(self) -> list[NodeView]:
        if not (nodes := self._fleet.started()):
            raise RequestError("this router reaches no node that has started", code=ERROR_CODE_UNAVAILABLE)
        return nodes

    def _on_news(self) -> None:
        self._news.set()
        self._news.clear()

    async def _next_news(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RECHECK_S):
                await self._news.wait()


def _live(nodes: list[NodeView]) -> list[NodeView]:
    return [node for node in nodes if not node.is_lost]


async def _data(messages: AsyncIterator[ChangeModelRequest]) -> AsyncIterator[bytes]:
    async for message in messages:
        if not message.HasField("data"):
            raise RequestError("after its first message, an upload takes only data", "data")
        yield message.data
