"""An OpenAI-compatible server that is not Baton, and `baton bench` run against it in this process."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from baton.cli.bench import bench


class ScriptedServer:
    def __init__(self):
        self.url = ""
        self.bodies = []
        self.model = {"id": "m", "max_model_len": 4096, "vocab_size": 50_000}
        self.running = self.most_running = 0
        self.usage = None

    async def hold(self, index):
        """Awaited before a request's first token. A test replaces it."""

    @property
    def prompts(self):
        """Without the warm-up's."""
        return [body["prompt"] for body in self.bodies[1:]]

    async def bench(self, *args):
        return await asyncio.to_thread(run_bench, "--url", self.url, *args)

    async def report(self, *args):
        result = await self.bench(*args, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    async def models(self, request):
        return web.json_response({"data": [self.model]})

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        chat, index = "messages" in body, len(self.bodies) - 1
        assert chat == ("chat" in request.path)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self.hold(index)
        finally:
            self.running -= 1
        tokens = body["max_tokens"] if body.get("ignore_eos") else 2
        choices = [{"delta": {"content": "a"}} if chat else {"text": "a"}] * tokens + [{"finish_reason": "length"}]
        if chat:
            choices.insert(0, {"delta": {"role": "assistant", "content": ""}})
        chunks = [{"choices": [choice], "usage": self.usage} for choice in choices]
        return web.Response(text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")


def run_bench(*args):
    return CliRunner().invoke(bench, list(map(str, args)), catch_exceptions=False)


@asynccontextmanager
async def scripted_server():
    script, app = ScriptedServer(), web.Application()
    app.router.add_get("/v1/models", script.models)
    app.router.add_post("/v1/completions", script.complete)
    app.router.add_post("/v1/chat/completions", script.complete)
    async with TestServer(app) as server:
        script.url = str(server.make_url("/v1"))
        yield script
