import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton.bench.load import open_session
from baton.bench.stream import run_stream
from baton.proto import inference_pb2 as pb
from tests.cli.commands import baton
from tests.gateway.served import served_gateway

SMALL = ("--concurrency=1,3", "--input-len=5", "--output-len=9", "--waves=2")


async def test_bench_measures_a_model_that_gives_no_text():
    async with served_gateway() as gateway:
        gateway.router.has_text, gateway.router.token_delay_s = False, 0.005
        result = await baton("bench", "--url", gateway.url, *SMALL, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [(row["requests"], row["failures"]) for row in report["measurements"]] == [(2, {}), (6, {})]
    assert [round(row["output_tokens_per_s"] * row["duration_s"]) for row in report["measurements"]] == [18, 54]
    assert report["limit"] is None and "decode node" in report["why_no_limit"]
    prompts = {tuple(start.request.input_ids.ids) for start in gateway.router.starts}
    assert len(prompts) == 9 and all(len(prompt) == 5 and max(prompt) < 300 for prompt in prompts)
    assert gateway.router.last_request.sampling_params.ignore_eos


async def test_bench_reports_failures_and_exits_with_1():
    async with served_gateway() as gateway:
        gateway.router.error, gateway.router.error_at = pb.Error(code=pb.ERROR_CODE_INTERNAL, message="broke"), 6
        result = await baton("bench", "--url", gateway.url, *SMALL)
    assert result.returncode == 1 and "6/6" in result.stdout and "broke" in result.stdout


@pytest.mark.parametrize(
    ("tokens", "end", "error"),
    [(6, "data: [DONE]\r\n\r\n", ""), (6, "", "[DONE]"), (5, "data: [DONE]\n\n", "5 tokens")],
)
async def test_without_token_ids_the_count_comes_from_usage(tokens, end, error):
    chunks = [{"choices": [{"text": "ab"}]}] * 3 + [{"choices": [], "usage": {"completion_tokens": tokens}}]

    async def completions(request):
        return web.Response(text="".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + end)

    app = web.Application()
    app.router.add_post("/", completions)
    async with TestServer(app) as server, open_session() as session:
        stream = await run_stream(session, str(server.make_url("/")), {"max_tokens": 6, "ignore_eos": True}, 1)
    assert error in stream.error if error else (stream.error, stream.totals[-1]) == ("", 6)
