"""The Python client and `baton.serve`, as a script uses them."""

import json
import math
import os
import signal
import subprocess
import sys

import psutil
import pytest

import baton
from tests.e2e.calls import body, exact, generate, http
from tests.running import is_gone, wait_until

PROCESSOR = """
def only(logits, prompt, output, params):
    logits[params["token"]] += 1000
    return logits
"""


def test_importing_baton_imports_nothing_else():
    check = "import sys, baton; assert not {'grpc', 'click', 'baton.cluster'} & set(sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", check], check=True)


async def test_both_clients_say_what_http_says(tiny_cluster):
    prompt, options = [11, 12, 13], {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True, "return_logprob": True}
    expected = generate(tiny_cluster, body(prompt, 6) | {"top_logprobs_num": 2})
    async with baton.AsyncBaton(tiny_cluster.grpc_address) as client:
        assert await client.detokenize(await client.tokenize("xyz")) == "xyz"
        reply = await client.generate(prompt, **options)
        assert (tuple(reply.token_ids), tuple(reply.logprobs)) == exact(expected)
        assert (reply.text, reply.finish_reason, reply.prompt_tokens) == (expected["text"], "length", 3)
    with baton.Baton(tiny_cluster.grpc_address) as client:
        assert "".join(piece.text for piece in client.stream(prompt, **options)) == reply.text
        top = expected["meta_info"]["output_top_logprobs"][0]
        assert client.score([prompt], [row[1] for row in top]) == [pytest.approx([math.exp(row[0]) for row in top])]
        with client.session() as session:
            first = client.generate(prompt, session=session, **options)
            assert client.generate([5], session=session, after=first.rid, **options).prompt_tokens == 10
        with pytest.raises(baton.RequestError, match="closed"):
            client.generate(prompt, session=session)
        with pytest.raises(baton.RequestError, match="--is-embedding"):
            client.embed(["xyz"])


def test_a_served_cluster_takes_the_users_files_survives_its_routers_and_leaves_nothing(
    tiny_text_model, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PROCESSOR)
    (tmp_path / "mine.jinja").write_text("x{{ messages[0].content }}")
    (tmp_path / "flags.yaml").write_text("api-key: secret\npreferred-sampling-params:\n  logit_bias: {70: 100}\n")
    files = {"config": "flags.yaml", "chat_template": "mine.jinja", "logit_processors": "only=mine:only"}
    markers = {"fim_begin_token": "x", "fim_end_token": "y", "fim_middle_token": "z", "fim_position": "END"}
    (tmp_path / "mine.json").write_text(json.dumps(markers))
    files["completion_template"] = "mine.json"
    others = set(psutil.Process().children(recursive=True))
    with baton.serve(tiny_text_model, prefill=0, routers=2, deterministic=True, **files) as server:
        client = server.client
        assert client.tokenize([{"role": "user", "content": "y"}]) == client.tokenize("xy")
        chatted, continued = (
            client.chat("y", max_new_tokens=2, return_logprob=True),
            client.generate("xy", max_new_tokens=2, return_logprob=True),
        )
        assert chatted.logprobs == continued.logprobs
        assert client.generate("a", max_new_tokens=2).token_ids == [70, 70]
        processed = client.generate("a", max_new_tokens=2, custom_logit_processor="only", custom_params={"token": 9})
        assert processed.token_ids == [9, 9]

        key, asked = {"authorization": "Bearer secret"}, {"max_tokens": 2, "logprobs": 0, "temperature": 0}
        filled, spelled = (
            http.post(server.url + "/v1/completions", json=asked | prompt, headers=key).json()["choices"]
            for prompt in ({"prompt": "a", "suffix": "b"}, {"prompt": "xaybz"})
        )
        assert filled == spelled

        routers = http.get(server.url + "/cluster", headers=key).json()["routers"]
        options = {"max_new_tokens": 250, "seed": 1, "temperature": 1, "ignore_eos": True, "logit_bias": {70: 0}}
        with client.session() as session:
            rest = client.stream("a", n=2, **options)
            first = next(rest)
            for router in routers:
                os.kill(router["pid"], signal.SIGKILL)
            wait_until(lambda: "with 1 requests open" in caplog.text)
            with pytest.raises(baton.RequestError, match="lost with its router"):
                client.generate("a", session=session)
        pieces = [first, *rest]
        for choice, whole in enumerate(client.generate_batch(["a"], n=2, **options)):
            assert [token for piece in pieces if piece.choice == choice for token in piece.token_ids] == whole.token_ids
        with baton.Baton(server.grpc_addresses[1], api_key="secret") as second:
            assert second.generate("a", max_new_tokens=1).token_ids == [70]
        started = set(psutil.Process().children(recursive=True)) - others
    assert len(started) >= 5
    wait_until(lambda: all(map(is_gone, started)), 5)


def test_a_cluster_that_cannot_start_says_why(tmp_path):
    for flags, cause in (
        ({}, "has no config.json"),
        ({"prefil": 1}, "no flag 'prefil'"),
        ({"routers": 0}, "--routers"),
    ):
        with pytest.raises(baton.StartError, match=cause), baton.serve(tmp_path, **flags):
            pass


def test_a_killed_script_takes_its_cluster_along(tiny_text_model):
    code = "import baton, sys, time\nwith baton.serve(sys.argv[1], prefill=0): time.sleep(300)"
    with subprocess.Popen([sys.executable, "-P", "-c", code, tiny_text_model]) as script:
        try:
            wait_until(lambda: len(psutil.Process(script.pid).children(recursive=True)) >= 5)
            started = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.kill()
    wait_until(lambda: all(map(is_gone, started)), 30)
