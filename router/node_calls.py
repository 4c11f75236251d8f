"""Admin and model calls on their way to the nodes, and the wait for their answers."""

import asyncio
import itertools
from collections.abc import Iterable, Mapping

from baton.cluster.admin_results import unanswered, unknown
from baton.cluster.outgoing import BYTES_PER_WEIGHT, Outgoing
from baton.proto.admin_pb2 import AdminRequest, AdminResult
from baton.proto.node_pb2 import ModelCall, NodeAnswer, RouterFrame
from baton.router.node_view import NodeView

Answer = asyncio.Future[AdminResult]
ModelAnswer = asyncio.Future[NodeAnswer]


class NodeCalls:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._streams: dict[str, Outgoing[RouterFrame]] = {}
        # By node id, and then by call id.
        self._awaited: dict[str, dict[int, Answer]] = {}
        self._awaited_of_model: dict[str, dict[int, ModelAnswer]] = {}

    def send(self, node_id: str, request: AdminRequest) -> Answer:
        """Done when the node answers or is lost, however long that takes. Never cancel it; wait with `gather`."""
        answer: Answer = asyncio.get_running_loop().create_future()
        if (stream := self._streams.get(node_id)) is None:
            answer.set_result(unknown(node_id))
            return answer
        call = stream.message().calls.add(id=next(self._ids), request=request)
        call.request.ClearField("ids")
        self._awaited[node_id][call.id] = answer
        return answer

    def send_model_call(self, node: NodeView, call: ModelCall) -> ModelAnswer:
        """Likewise. A node that has come back since `node` was seen counts as lost: it has forgotten the change."""
        answer: ModelAnswer = asyncio.get_running_loop().create_future()
        if node.is_lost or (stream := self._streams.get(node.id)) is None:
            answer.set_result(NodeAnswer(result=unanswered(node.id, "it was lost")))
            return answer
        sent = stream.message(1 + call.ByteSize() // BYTES_PER_WEIGHT).calls.add(id=next(self._ids), model_call=call)
        self._awaited_of_model[node.id][sent.id] = answer
        return answer

    def on_attached(self, node_id: str, stream: Outgoing[RouterFrame]) -> None:
        self._streams[node_id], self._awaited[node_id], self._awaited_of_model[node_id] = stream, {}, {}

    def on_answers(self, node_id: str, answers: Iterable[NodeAnswer]) -> None:
        for answer in answers:
            if awaited := self._awaited[node_id].pop(answer.id, None):
                awaited.set_result(answer.result)
            elif whole := self._awaited_of_model[node_id].pop(answer.id, None):
                whole.set_result(answer)

    def on_node_lost(self, node_id: str) -> None:
        self._streams.pop(node_id, None)
        lost = unanswered(node_id, "it was lost before it answered")
        for answer in self._awaited.pop(node_id, {}).values():
            answer.set_result(lost)
        for whole in self._awaited_of_model.pop(node_id, {}).values():
            whole.set_result(NodeAnswer(result=lost))


async def gather(answers: Mapping[str, Answer], timeout_s: float) -> list[AdminResult]:
    """A result for each id, in their order."""
    if answers:
        await asyncio.wait(answers.values(), timeout=timeout_s)
    late = f"it did not answer within {timeout_s:.3g} s"
    return [answer.result() if answer.done() else unanswered(node_id, late) for node_id, answer in answers.items()]
