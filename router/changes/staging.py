"""One change's calls on the nodes, up to its commit. None of them alters what a node serves."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from typing import Any

from baton.cluster.errors import RequestError
from baton.proto.admin_pb2 import AdminResult
from baton.proto.inference_pb2 import ERROR_CODE_UNAVAILABLE
from baton.proto.model_pb2 import JoinGroup, LeaveGroup, LoadAdapter, UpdateWeights
from baton.proto.node_pb2 import ModelCall, NodeAnswer, Peer
from baton.router.changes.states import agreed_digest
from baton.router.node_calls import ModelAnswer, NodeCalls
from baton.router.node_view import NodeView

# An upload goes as fast as its slowest node, with so many pieces under way to each.
PIECE_BYTES = 1 << 20
PIECES_IN_FLIGHT = 16
# A caller that stalls would hold up every other change.
UPLOAD_IDLE_S = 60.0
# How many peers a node tries, if it cannot reach the source itself.
MAX_SOURCES = 3

Answers = dict[NodeView, NodeAnswer]


class Staging:
    """A node that is lost meanwhile is left out, and catches up later."""

    def __init__(self, calls: NodeCalls, nodes: Iterable[NodeView], deciders: Collection[NodeView]) -> None:
        """A refusal by one of `deciders` refuses the change. Any other node is behind, and is only left out."""
        self.id = secrets.token_hex(16)
        self._all = sorted(nodes, key=lambda node: node.id)
        # Those that still take part.
        self.nodes = list(self._all)
        self._calls = calls
        self._deciders = deciders

    async def claim(self) -> str:
        """Says why not, if a node is busy. All routers ask the same node first, so that one of them wins."""
        for count in (1, len(self.nodes)):
            for node, answer in (await self._ask(self.nodes[:count] if count == 1 else self.nodes, claim=True)).items():
                if answer.result.error:
                    return f"{node.id}: {answer.result.error}"
        return ""

    def discard(self) -> None:
        """After a commit, this only ends the claims."""
        self._send(self._all, discard=True)

    def end_loan(self) -> None:
        """The call is over, perhaps before the update was applied, so the trainer may write to its tensors."""
        self._send(self._all, end_loan=True)

    async def stage_adapter(self, load: LoadAdapter) -> str:
        return await self._agree(await self._ask(self.nodes, stage_adapter=load))

    async def stage_weights(self, update: UpdateWeights, data: AsyncIterator[bytes]) -> str:
        answers = await self._ask(self.nodes, stage_weights=update)
        if update.HasField("safetensors"):
            self._keep_willing(answers)
            await self._upload(data)
            answers = await self._ask(self.nodes, end_of_data=True)
        return await self._agree(answers)

    async def join_group(self, group: JoinGroup) -> None:
        ranks = range(group.rank_offset, group.world_size)
        if len(ranks) > len(self.nodes):
            message = f"world_size leaves {len(ranks)} ranks from rank_offset up, but there are {len(self.nodes)} nodes"
            raise RequestError(message, "world_size")
        self.nodes = sorted(self.nodes, key=lambda node: (node not in self._deciders, node.draining))[: len(ranks)]
        sent: dict[NodeView, ModelAnswer] = {}
        for node, rank in zip(self.nodes, ranks, strict=True):
            own = JoinGroup()
            own.CopyFrom(group)
            own.rank_offset = rank
            sent |= self._send([node], join_group=own)
        answers = {node: await asyncio.shield(answer) for node, answer in sent.items()}
        if failed := [node for node, answer in answers.items() if answer.result.error]:
            joined = [node for node in answers if node not in failed]
            await self._ask(joined, leave_group=LeaveGroup(group_name=group.group_name))
            raise _refusal(failed[0], answers[failed[0]])

    async def leave_group(self, group: LeaveGroup) -> None:
        answers = await self._ask(self.nodes, leave_group=group)
        self.nodes = [node for node, answer in answers.items() if not answer.result.error]
        if answers and not self.nodes:
            raise _refusal(*next(iter(answers.items())))

    def require_nodes(self) -> None:
        if not self.nodes:
            raise RequestError("every node was lost, so nothing was changed", code=ERROR_CODE_UNAVAILABLE)

    async def _upload(self, data: AsyncIterator[bytes]) -> None:
        in_flight: deque[dict[NodeView, ModelAnswer]] = deque()
        while (chunk := await _next_chunk(data)) is not None:
            for start in range(0, len(chunk), PIECE_BYTES):
                in_flight.append(self._send(self.nodes, data=chunk[start : start + PIECE_BYTES]))
                if len(in_flight) >= PIECES_IN_FLIGHT:
                    self._keep_willing(await self._collect(in_flight.popleft()))
        for sent in in_flight:
            self._keep_willing(await self._collect(sent))

    async def _agree(self, answers: Answers) -> str:
        """The digest of what all have staged, once those that cannot reach the source have it from the others."""
        distant = {node: answer for node, answer in answers.items() if answer.out_of_reach}
        near = {node: answer for node, answer in answers.items() if node not in distant}
        if distant and not near:
            raise _refusal(*next(iter(distant.items())))
        self._keep_willing(near)
        staged = {node: near[node].digest for node in self.nodes if node in near}
        if not staged:
            raise _refusal(*next(iter(near.items())))
        deciding = {node.id: digest for node, digest in staged.items() if node in self._deciders}
        digest = agreed_digest(deciding or {node.id: digest for node, digest in staged.items()})
        sources = [node for node in staged if staged[node] == digest]
        copies = await asyncio.gather(*(self._copy(node, sources, turn) for turn, node in enumerate(distant)))
        if any(answer.result.error for copy in copies for answer in copy.values()):
            await self._require_sources(sources)
        for copy in copies:
            self._keep_willing(copy)
            staged |= {node: answer.digest for node, answer in copy.items()}
        self.nodes = [node for node in self.nodes if node in self._deciders or staged[node] == digest]
        self.require_nodes()
        return agreed_digest({node.id: staged[node] for node in (*sources, *self.nodes)})

    async def _copy(self, node: NodeView, sources: list[NodeView], turn: int) -> Answers:
        for tries in range(min(MAX_SOURCES, len(sources))):
            source = sources[(turn + tries) % len(sources)]
            peer = Peer(id=source.id, bootstrap_address=source.capacity.bootstrap_address)
            answers = await self._ask([node], stage_from=peer)
            if not any(answer.result.error for answer in answers.values()):
                break
        return answers

    async def _require_sources(self, sources: list[NodeView]) -> None:
        """Asks them, since a peer may see their death before this router does. A second claim changes nothing."""
        if not await self._ask(sources, claim=True):
            lost = ", ".join(source.id for source in sources)
            message = f"the nodes that had the update ({lost}) were lost before they passed it on"
            raise RequestError(f"{message}, so nothing was changed", code=ERROR_CODE_UNAVAILABLE)

    def _keep_willing(self, answers: Answers) -> None:
        for node, answer in answers.items():
            if answer.result.error and node in self.nodes:
                self.nodes.remove(node)
                if node in self._deciders or not self.nodes:
                    raise _refusal(node, answer)
        self.require_nodes()

    async def _ask(self, nodes: Iterable[NodeView], **call: Any) -> Answers:
        return await self._collect(self._send(nodes, **call))

    def _send(self, nodes: Iterable[NodeView], **call: Any) -> dict[NodeView, ModelAnswer]:
        message = ModelCall(change_id=self.id, **call)
        return {node: self._calls.send_model_call(node, message) for node in nodes}

    async def _collect(self, sent: Mapping[NodeView, ModelAnswer]) -> Answers:
        """Of those that were not lost."""
        answers = {node: await asyncio.shield(answer) for node, answer in sent.items()}
        lost = {node for node, answer in answers.items() if answer.result.cause == AdminResult.CAUSE_UNANSWERED}
        self.nodes = [node for node in self.nodes if node not in lost]
        return {node: answer for node, answer in answers.items() if node not in lost}


async def _next_chunk(data: AsyncIterator[bytes]) -> bytes | None:
    try:
        async with asyncio.timeout(UPLOAD_IDLE_S):
            return await anext(data, None)
    except TimeoutError:
        raise RequestError(f"the upload sent nothing for {UPLOAD_IDLE_S:g} s, so nothing was changed") from None


def _refusal(node: NodeView, answer: NodeAnswer) -> RequestError:
    return RequestError(f"{answer.result.error} (on {node.id})")
