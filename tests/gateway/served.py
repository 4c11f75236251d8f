"""A real gateway on a socket, in front of a scripted router."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx

from baton.client.client import Client
from baton.cluster.addresses import listen
from baton.cluster.keys import Keys
from baton.gateway.app import Gateway
from baton.gateway.server import HttpServer
from tests.client.scripted_router import scripted_router, until

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
RESPONSES = "/v1/responses"
ADMIN_KEY = "admin"
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}]},
    COMPLETIONS: {"prompt": "hi"},
    GENERATE: {"text": "hi"},
}


@asynccontextmanager
async def served_gateway():
    members = []
    async with scripted_router() as router, Client([router.address], router_wait_s=0.2) as client:
        await until(client._routers.connected)
        listener = listen("127.0.0.1", 0)
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        server = HttpServer(Gateway(client, lambda: members, Keys(admin_key=ADMIN_KEY)).app())
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=30) as http:

            async def post(path, **fields):
                return await http.post(path, json=BODIES.get(path, {"input": "hi"}) | fields)

            try:
                yield SimpleNamespace(router=router, members=members, url=url, port=port, http=http, post=post)
            finally:
                server.should_exit = True
        await serving


def chunks_of(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
