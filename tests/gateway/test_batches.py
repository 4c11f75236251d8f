import asyncio
import json
import threading

from baton.gateway import completions, generation
from baton.proto import inference_pb2 as pb
from tests.client.scripted_router import until
from tests.gateway.played import GONE, HANG, LENGTH, accepted, play
from tests.gateway.served import CHAT, COMPLETIONS, GENERATE, chunks_of, error_of


def spelled(request):
    """Each choice says its prompt and its number, and the last choice ends first."""
    yield accepted(request, prompt_tokens=len(request.text))
    choices = range(request.sampling_params.n or 1)[::-1]
    for choice in choices:
        yield {"choice": choice, "token_ids": [1], "text": request.text}
    for choice in choices:
        finish = {"reason": LENGTH, "completion_tokens": 2}
        yield {"choice": choice, "token_ids": [2], "text": str(choice), "cached_tokens": 1, "finish": finish}


async def test_choices_count_through_the_prompts_and_a_prompt_counts_once_in_usage(gateway):
    play(gateway, spelled)
    asked = {"prompt": ["a", "bb", "ccc"], "n": 2, "best_of": 2, "rid": "r"}
    texts = ["a0", "a1", "bb0", "bb1", "ccc0", "ccc1"]
    usage = {"prompt_tokens": 6, "completion_tokens": 12, "total_tokens": 18}
    usage["prompt_tokens_details"] = {"cached_tokens": 3}

    whole = (await gateway.post(COMPLETIONS, **asked)).json()
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate(texts))
    assert (whole["id"], whole["usage"]) == ("r", usage)
    assert [start.request.rid for start in gateway.router.starts] == ["r-0", "r-1", "r-2"]
    assert 'baton_gateway_tokens_total{kind="prompt"} 6.0' in (await gateway.http.get("/metrics")).text

    options = {"include_usage": True}
    *chunks, last = chunks_of(await gateway.post(COMPLETIONS, **asked, stream=True, stream_options=options))
    assert (last["choices"], last["usage"]) == ([], usage)
    for index, text in enumerate(texts):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert "".join(choice["text"] for choice in own) == text and own[-1]["finish_reason"] == "length"

    deltas = [chunk["choices"][0] for chunk in chunks_of(await gateway.post(CHAT, n=3, stream=True))]
    assert [(each["index"], each["delta"]["role"]) for each in deltas[:3]] == [(n, "assistant") for n in range(3)]


async def test_one_refusal_or_failure_ends_the_whole_batch(gateway):
    refusal = {"error": {"code": pb.ERROR_CODE_INVALID_REQUEST, "message": "why", "param": "text"}}

    def script(request):
        running = [accepted(request), {"token_ids": [1], "text": "x"}]
        return {"good": [*running, HANG], "bad": [refusal], "fails": [*running, GONE]}[request.text]

    play(gateway, script)
    for stream in (False, True):
        error = error_of(await gateway.post(COMPLETIONS, prompt=["good", "good", "bad"], stream=stream))
        assert (error["param"], error["message"]) == ("prompt", "Item 2 of the batch: why")
        await until(lambda: not gateway.router.open)
    error_of(await gateway.post(COMPLETIONS, prompt=["good", "fails"]), 503)
    *_, last = chunks_of(await gateway.post(COMPLETIONS, prompt=["good", "fails"], stream=True))
    assert last["error"]["message"] == "Item 1 of the batch: gone"
    await until(lambda: not gateway.router.open)


async def test_a_disconnect_cancels_the_whole_batch_in_every_state(gateway):
    play(gateway, lambda request: [HANG] if request.text == "waits" else [accepted(request), {"text": "x"}, HANG])
    for stream in (False, True):
        for prompts in (["waits", "waits"], ["runs", "waits"], ["runs", "runs"]):
            body = json.dumps({"prompt": prompts, "n": 2, "stream": stream}).encode()
            reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
            writer.write(
                b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
            await until(lambda: len(gateway.router.open) == 2)
            status = asyncio.create_task(reader.readline())
            if stream and "waits" not in prompts:
                assert b"200" in await status
            else:
                assert not (await asyncio.wait([status], timeout=0.03))[0]
            writer.close()
            await until(lambda: not gateway.router.open)


async def test_a_large_batch_is_sent_as_one_and_a_larger_one_is_refused(gateway):
    play(gateway, spelled)
    prompts = [str(number) for number in range(300)]
    choices = (await gateway.post(COMPLETIONS, prompt=prompts)).json()["choices"]
    assert [choice["text"] for choice in choices] == [f"{prompt}0" for prompt in prompts]
    [(batch, size)] = {(start.batch, start.batch_size) for start in gateway.router.starts}
    assert batch and size == 300
    assert "4096" in error_of(await gateway.post(COMPLETIONS, prompt=prompts, n=100))["message"]
    assert "64 MiB" in error_of(await gateway.post(COMPLETIONS, prompt=prompts, regex="a" * 2**20))["message"]


async def test_a_batchs_own_id_aborts_its_requests(gateway):
    running = [{"token_ids": [1], "text": "x"}, HANG]
    play(gateway, lambda request: spelled(request) if request.text == "ends" else [accepted(request), *running])

    async def aborted(path, count, **fields):
        reply = asyncio.create_task(gateway.post(path, rid="b", **fields))
        await until(lambda: len(gateway.router.open) == count)
        await asyncio.sleep(0.05)
        assert (await gateway.http.post("/abort_request", json={"rid": "b"})).json() == {"aborted": count}
        await until(lambda: not gateway.router.open)
        return await reply

    whole = (await aborted(COMPLETIONS, 3, prompt=["ends", "runs", "runs", "runs"])).json()
    ends = [(choice["text"], choice["finish_reason"]) for choice in whole["choices"]]
    assert ends == [("ends0", "length"), ("x", "abort"), ("x", "abort"), ("x", "abort")]
    assert (whole["id"], whole["usage"]["completion_tokens"], len(gateway.router.starts)) == ("b", 5, 4)

    chunks = chunks_of(await aborted(COMPLETIONS, 3, prompt=["runs"] * 3, n=2, stream=True))
    assert sum(chunk["choices"][0]["finish_reason"] == "abort" for chunk in chunks) == 6
    (only,) = (await aborted(GENERATE, 1, text=["runs"])).json()
    assert only["meta_info"]["finish_reason"] == {"type": "abort"}
    assert "aborted" in error_of(await aborted("/v1/embeddings", 3, input=["runs"] * 3))["message"]
    assert (await gateway.http.post("/abort_request", json={"rid": "b"})).json() == {"aborted": 0}


async def test_a_large_body_and_a_large_reply_are_worked_on_off_the_loop(gateway, monkeypatch):
    on_loop = []

    def watch(owner, name):
        def watched(*arguments):
            on_loop.append(threading.current_thread() is threading.main_thread())
            return original(*arguments)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    watch(completions, "set_prompt")
    watch(completions.CompletionReply, "whole_choice")
    for prompt in ("a", "a" * generation.INLINE_BYTES):
        play(gateway, [{"prompt": {"text": prompt}, "finish": {"reason": LENGTH}}])
        assert (await gateway.post(COMPLETIONS, prompt=prompt, echo=True)).json()["choices"][0]["text"] == prompt
        (chunk,) = chunks_of(await gateway.post(COMPLETIONS, prompt=prompt, echo=True, stream=True))
        assert chunk["choices"][0]["text"] == prompt
    assert on_loop == [True] * 4 + [False] * 4


async def test_echo_puts_the_prompt_and_its_logprobs_first(gateway):
    def row(raw):
        return {"raw": raw, "logprob": -1}

    prompt = {"token_ids": [8, 9], "text": "ab c", "logprobs": [row(b"ab"), row(b" c")], "text_offsets": [0, 2]}
    first = {"prompt": prompt | {"first_is_unscored": True}, "token_ids": [1], "logprobs": [row(b"\xc3")]}
    last = {"token_ids": [2, 3], "text": "é!", "logprobs": [row(b"\xa9"), row(b"!")], "finish": {"reason": LENGTH}}
    play(gateway, [first, last])
    (whole,) = (await gateway.post(COMPLETIONS, echo=True, logprobs=0)).json()["choices"]
    assert gateway.router.last_request.HasField("logprob_start_len")
    assert (whole["text"], whole["token_ids"]) == ("ab cé!", [8, 9, 1, 2, 3])
    assert whole["logprobs"]["token_logprobs"] == [None, -1, -1, -1, -1]
    assert whole["logprobs"]["top_logprobs"][:2] == [None, {" c": -1}]
    assert whole["logprobs"]["text_offset"] == [0, 2, 4, 4, 5]
    chunks = chunks_of(await gateway.post(COMPLETIONS, echo=True, logprobs=0, stream=True))
    for name, values in whole["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["choices"][0]["logprobs"][name]] == values
    chunks = chunks_of(await gateway.post(COMPLETIONS, echo=True, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "ab cé!"


async def test_a_batchs_header_holds_an_id_that_its_items_have(gateway):
    own = await gateway.post(GENERATE, text=["a", "b"], rid=["job-0", "other"])
    assert own.headers["x-request-id"] == "job-0"
    given = await gateway.post(GENERATE, text=["a", "b"])
    assert [item["meta_info"]["id"] for item in given.json()] == [
        f"{given.headers['x-request-id']}-{n}" for n in (0, 1)
    ]
