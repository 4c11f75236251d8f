"""Admin calls on their way to the nodes, and the wait for their answers."""

import asyncio
import itertools
from collections.abc import Iterable, Mapping

from baton.cluster.admin_results import unanswered, unknown
from baton.cluster.outgoing import Outgoing
from baton.proto.admin_pb2 import AdminRequest, AdminResult
from baton.proto.node_pb2 import NodeAnswer, RouterFrame

Answer = asyncio.Future[AdminResult]


class NodeCalls:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._streams: dict[str, Outgoing[RouterFrame]] = {}
        # By node id, and then by call id.
        self._awaited: dict[str, dict[int, Answer]] = {}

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

    def on_attached(self, node_id: str, stream: Outgoing[RouterFrame]) -> None:
        self._streams[node_id], self._awaited[node_id] = stream, {}

    def on_answers(self, node_id: str, answers: Iterable[NodeAnswer]) -> None:
        for answer in answers:
            if awaited := self._awaited[node_id].pop(answer.id, None):
                awaited.set_result(answer.result)

    def on_node_lost(self, node_id: str) -> None:
        self._streams.pop(node_id, None)
        for answer in self._awaited.pop(node_id, {}).values():
            answer.set_result(unanswered(node_id, "it was lost before it answered"))


async def gather(answers: Mapping[str, Answer], timeout_s: float) -> list[AdminResult]:
    """A result for each id, in their order."""
    if answers:
        await asyncio.wait(answers.values(), timeout=timeout_s)
    late = f"it did not answer within {timeout_s:.3g} s"
    return [answer.result() if answer.done() else unanswered(node_id, late) for node_id, answer in answers.items()]
