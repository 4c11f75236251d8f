from types import SimpleNamespace

from baton.node.engine_admin import EngineAdmin
from baton.proto.node_pb2 import EngineCommand
from tests.node.test_peer_fetch import PROMPT, Node, job


def test_a_node_that_was_slowed_down_still_drains():
    node, idle = Node(), SimpleNamespace(active=False)
    admin = EngineAdmin("node", {}, node.worker, None, idle, None, lambda _: None, lambda: None)

    def obey(**command):
        node.worker.handle(admin.take_calls(EngineCommand(**command)), 0)
        for _ in range(3):
            admin.step(0)

    node.command(jobs=[job(1, PROMPT)])
    obey(frame={"calls": [{"request": {"slow_down": {"forward_sleep_time": 3600}}}]})
    assert node.worker.engine.steps == 1
    obey(frame={"cancels": [1]})
    obey(drain=True)
    assert node.worker.take_report().drained
