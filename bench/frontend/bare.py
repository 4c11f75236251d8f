"""The gateway's limit: Starlette on the same HTTP server, sending one ready-made event over and over.

As on the stand-in node, the first event goes out at once and the seed says how many steps to take in a second.
"""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator
from functools import partial

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.routing import Route

from baton.bench.frontend.pace import IDLE_STEPS_PER_S, Pace
from baton.cluster.process import follow_parent, run_service
from baton.gateway.server import HttpServer

CHOICE = {"index": 0, "text": " word", "token_ids": [12345], "logprobs": None, "finish_reason": None}
CHUNK = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 1 << 30, "model": "m", "choices": [CHOICE]}


class Bare:
    def __init__(self) -> None:
        self._event = b"data: %b\n\n" % msgspec.json.encode(CHUNK)
        self._step = asyncio.Event()
        self._steps_per_s = IDLE_STEPS_PER_S

    async def completions(self, request: Request) -> StreamingResponse:
        body = msgspec.json.decode(await request.body())
        self._steps_per_s = body["seed"]
        return StreamingResponse(self._events(body["max_tokens"]), media_type="text/event-stream")

    async def step_forever(self) -> None:
        pace = Pace()
        while True:
            await pace.wait(self._steps_per_s)
            step, self._step = self._step, asyncio.Event()
            step.set()

    async def _events(self, count: int) -> AsyncIterator[bytes]:
        yield self._event
        for _ in range(count - 1):
            await self._step.wait()
            yield self._event
        yield b"data: [DONE]\n\n"


async def _serve(listener: socket.socket, stop: asyncio.Event) -> None:
    bare = Bare()
    server = HttpServer(Starlette(routes=[Route("/v1/completions", bare.completions, methods=["POST"])]))
    tasks = [asyncio.create_task(work) for work in (server.serve([listener]), bare.step_forever())]
    await stop.wait()
    for task in tasks:
        task.cancel()


if __name__ == "__main__":
    follow_parent()
    run_service(partial(_serve, socket.socket(fileno=int(sys.argv[1]))))
