import json
import socket

import pytest

from baton.proto import cluster_pb2
from tests.cli.commands import baton
from tests.gateway.served import served_gateway


async def test_status_shows_each_member_as_a_table_or_as_json(tmp_path):
    async with served_gateway() as gateway:
        node = gateway.router.cluster.nodes.add(id="decode-1", host="h", pid=4, state=cluster_pb2.STATE_READY)
        node.load.running, node.load.kv_pages.total = 2, 64
        node.holdings.weights.version, node.holdings.trouble = "v1", "no peer holds v2"
        state = {"weights": {"version": "v2"}, "adapters": [{"name": "a"}], "pause": {"mode": "MODE_IN_PLACE"}}
        gateway.router.cluster.model_state.CopyFrom(cluster_pb2.ModelState(**state))
        gateway.router.cluster.routers.add(id="router-1", host="h", pid=5)
        table = await baton("status", env={"BATON_URL": f"{gateway.url}/v1/"})
        (tmp_path / "baton.yaml").write_text(f"port: {gateway.port}\njson: true\ndecode: 2")
        as_json = await baton("status", "--config", tmp_path / "baton.yaml")
        assert json.loads(as_json.stdout) == (await gateway.http.get("/cluster")).json()
    rows = [" ".join(line.split()) for line in table.stdout.splitlines()[1:]]
    assert rows == [
        *("decode-1 ready h 4 2 0 64 0 0 0 0 v1", "router-1 h 5", "Weight version: v2", "Adapters: a"),
        *("Generation is paused (in_place) until /continue_generation.", "decode-1: no peer holds v2"),
    ]


@pytest.mark.parametrize("command", ["status", "chat", "bench"])
async def test_one_line_says_that_nothing_answers(command):
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        port = bound.getsockname()[1]
        result = await baton(command, "--port", port, input="hi")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"nothing answers at http://127.0.0.1:{port}" in line
