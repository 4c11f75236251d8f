import asyncio
from types import SimpleNamespace

import pytest

from baton.cluster.admin_results import refused, unanswered
from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.model_pb2 import UpdateWeights
from baton.proto.node_pb2 import NodeAnswer
from baton.router.changes.staging import Staging


class Node:
    """One that `dies` stages the update and answers nothing more."""

    capacity = SimpleNamespace(bootstrap_address="")

    def __init__(self, name, in_group=False, dies=False, copy_error=""):
        self.id, self.in_group, self.dies, self.copy_error = name, in_group, dies, copy_error

    def answer(self, call, nodes):
        if call.HasField("stage_weights"):
            if self.in_group:
                return NodeAnswer(digest="d")
            return NodeAnswer(result=refused(self.id, "it is in no group"), out_of_reach=True)
        if self.dies:
            return NodeAnswer(result=unanswered(self.id, "it was lost"))
        if not call.HasField("stage_from"):
            return NodeAnswer()
        error = "the peer closed the connection" if nodes[call.stage_from.id].dies else self.copy_error
        return NodeAnswer(result=refused(self.id, error)) if error else NodeAnswer(digest="d")


async def broadcast_to(*nodes):
    def send_model_call(node, call):
        (answer := asyncio.Future()).set_result(node.answer(call, {node.id: node for node in nodes}))
        return answer

    staging = Staging(SimpleNamespace(send_model_call=send_model_call), nodes, nodes)
    return await staging.stage_weights(UpdateWeights(broadcast={"group_name": "g"}), None)


async def test_a_node_copies_from_another_source_if_the_first_dies():
    assert await broadcast_to(Node("a", in_group=True, dies=True), Node("b", in_group=True), Node("c")) == "d"


async def test_the_loss_of_the_only_source_is_named_and_not_blamed_on_the_caller():
    with pytest.raises(RequestError, match=r"had the update \(a\).*nothing was changed") as raised:
        await broadcast_to(Node("a", in_group=True, dies=True), Node("b"))
    assert raised.value.code == pb.ERROR_CODE_UNAVAILABLE


async def test_a_copy_that_fails_from_a_live_source_keeps_its_own_cause():
    with pytest.raises(RequestError, match=r"too little host memory \(on b\)") as raised:
        await broadcast_to(Node("a", in_group=True), Node("b", copy_error="too little host memory"))
    assert raised.value.code == pb.ERROR_CODE_INVALID_REQUEST
