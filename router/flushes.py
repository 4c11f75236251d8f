"""Calls on the nodes to empty their prefix caches, and the wait for their answers."""

import asyncio
import itertools
from collections.abc import Iterable

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import STATE_STARTING
from baton.proto.node_pb2 import Flushed
from baton.router.placement import Fleet


class Flushes:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._ids = itertools.count(1)
        # By flush id and node id: its answer, or None if it was lost first.
        self._answers: dict[int, dict[str, asyncio.Future[Flushed | None]]] = {}

    async def flush(self, timeout_s: float) -> pb.FlushCacheResponse:
        flush_id, loop = next(self._ids), asyncio.get_running_loop()
        nodes = [node for node in self._fleet.nodes.values() if node.member.state != STATE_STARTING]
        answers = self._answers[flush_id] = {node.id: loop.create_future() for node in nodes}
        try:
            for node in nodes:
                node.link.flush(flush_id)
            if answers:
                await asyncio.wait(answers.values(), timeout=timeout_s)
        finally:
            del self._answers[flush_id]
        heard = {each: flushed for each, answer in answers.items() if answer.done() and (flushed := answer.result())}
        if failed := sorted(each for each, flushed in heard.items() if flushed.error):
            message = f"{failed[0]}: {heard[failed[0]].error} ({len(failed)} of {len(answers)} nodes failed)"
            raise RequestError(message, code=pb.ERROR_CODE_INTERNAL)
        if silent := sorted(answers.keys() - heard.keys()):
            message = f"{', '.join(silent[:20])} did not confirm the flush; {len(heard)} other nodes did"
            raise RequestError(message, code=pb.ERROR_CODE_UNAVAILABLE)
        return pb.FlushCacheResponse(nodes=len(heard), pages=sum(flushed.pages for flushed in heard.values()))

    def on_answers(self, node_id: str, answers: Iterable[Flushed]) -> None:
        for answer in answers:
            self._settle(answer.id, node_id, answer)

    def on_node_lost(self, node_id: str) -> None:
        for flush_id in self._answers:
            self._settle(flush_id, node_id, None)

    def _settle(self, flush_id: int, node_id: str, flushed: Flushed | None) -> None:
        if (answer := self._answers.get(flush_id, {}).get(node_id)) and not answer.done():
            answer.set_result(flushed)
