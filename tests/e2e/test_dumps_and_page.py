"""Dumps, their replay and the status page, on one cluster that the tests take apart in their order."""

import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from click.testing import CliRunner
from selenium.webdriver import Keys

from baton.cli.main import baton
from tests.e2e.browser import open_browser, under_prefix
from tests.e2e.calls import ADMIN_KEY
from tests.models.tiny import tiny_model
from tests.router.text_models import byte_level_backend, write_model
from tests.running import running_cluster, wait_until

KEY = "the-key-of-the-dump-tests"
SALT = "the salt of a tenant"
MARKUP = "<img id=injected src=x>"
MODEL_NAME = f"tiny {MARKUP}"
# Unless a request has a bias of its own, the model answers in markup.
SAMPLED = {"temperature": 1, "ignore_eos": True, "logit_bias": {"0": 0}}
HELLO = [{"role": "user", "content": "the cat"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dumps")


@pytest.fixture(scope="module")
def cluster(folder, tmp_path_factory):
    backend = byte_level_backend()
    backend.add_tokens([MARKUP])
    model = write_model("qwen2", tmp_path_factory.mktemp("model"), backend)
    tiny_model("qwen2", model, vocab_size=backend.get_vocab_size())
    preferred = {"logit_bias": {backend.token_to_id(MARKUP): 100}, "max_new_tokens": 10}
    template = folder / "tools.jinja"
    template.write_text("{% if tools %}<tool_call>{{ tools | length }}{% endif %}{{ messages[-1].content }}")
    flags = [
        *("--deterministic", "--routers=2", "--no-restart", f"--api-key={KEY}", f"--admin-key={ADMIN_KEY}"),
        *(f"--dump-requests-folder={folder}/requests", f"--crash-dump-folder={folder}/crashes"),
        *(f"--served-model-name={MODEL_NAME}", f"--chat-template={template}", "--tool-call-parser=hermes"),
        f"--preferred-sampling-params={json.dumps(preferred)}",
    ]
    with running_cluster(model, *flags) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def call(cluster):
    def call(path, **body):
        return (http.post(path, json=body) if body else http.get(path)).raise_for_status().json()

    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    with httpx.Client(base_url=cluster.url, headers=headers, timeout=120, trust_env=False) as http:
        yield call


@pytest.fixture(scope="module")
def page(cluster):
    with under_prefix(cluster.url, "/llm") as (url, paths), open_browser() as browser:
        browser.get(url)
        yield browser
    assert not any(KEY in path or not path.startswith("/llm") for path in paths)


def text_of(page, selector):
    """What can be seen of the first element that matches."""
    script = "const found = document.querySelector(arguments[0]); return found?.checkVisibility() && found.innerText"
    return page.execute_script(script, selector) or ""


def lines_in(folder):
    return [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]


def records_in(folder):
    return {line["rid"]: line for line in lines_in(folder) if "rid" in line}


def replay(cluster, *arguments):
    return CliRunner().invoke(
        baton, ["replay", f"--url={cluster.url}", f"--api-key={KEY}", "--speed=0", *map(str, arguments)]
    )


def while_generating(call, rid, harm):
    """Calls `harm` in the middle of a sampled reply, and returns the reply."""

    def generated():
        return sum(node["tokens_generated"] for node in call("/status")["nodes"])

    before = generated()
    call("/slow_down", forward_sleep_time=0.05)
    params = SAMPLED | {"max_new_tokens": 200}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(call, "/generate", text="the cat sat", rid=rid, sampling_params=params)
        wait_until(lambda: reply.done() or generated() > before + 3)
        assert not reply.done(), reply.result()
        harm()
        call("/slow_down", forward_sleep_time=0)
        return reply.result()


def test_every_kind_of_request_is_recorded_and_replays_alike(cluster, call, folder):
    sampled = SAMPLED | {"max_new_tokens": 12}
    chat = SAMPLED | {"messages": HELLO, "max_tokens": 12}
    choices = call("/v1/chat/completions", **chat, n=3, rid="chat", cache_salt=SALT)["choices"]
    call("/v1/chat/completions", **chat, tools=[TOOL], rid="tools")
    scores = call("/v1/score", query=[5, 6], items=[[7]], label_token_ids=[8, 9], rid="score")["scores"]
    session = call("/open_session", timeout=60)
    for rid, earlier in (("turn-1", None), ("turn-2", "turn-1")):
        call("/generate", text="a", rid=rid, sampling_params=sampled, session_params={"id": session, "rid": earlier})
    with pytest.raises(httpx.HTTPStatusError):
        call("/generate", input_ids=[10**6], rid="refused")

    wait_until(lambda: len(records_in(folder / "requests")) == 6)
    records = records_in(folder / "requests")
    assert [each["text"] for each in records["chat"]["answers"]] == [each["message"]["content"] for each in choices]
    assert records["score"]["answers"][0]["result"] == pytest.approx(scores[0])
    for path in (folder / "requests").iterdir():
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert not any(secret in path.read_text() for secret in (KEY, ADMIN_KEY, SALT, session))
    lines = lines_in(folder / "requests")

    result = replay(cluster, folder / "requests")
    assert result.exit_code == 0, result.output
    assert "6 requests: 5 same, 0 different, 1 skipped" in result.stdout

    next(line for line in lines if line.get("rid") == "chat")["answers"][2]["output_ids"][7] += 1
    (folder / "edited").write_text("\n".join(map(json.dumps, lines)))
    result = replay(cluster, folder / "edited", "--json")
    [different] = [each for each in json.loads(result.stdout)["results"] if each["verdict"] == "different"]
    [place] = different["differences"]
    assert (result.exit_code, different["rid"], place["choice"], place["position"]) == (1, "chat", 2, 7)


def test_a_request_cannot_choose_where_dumps_go(call):
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        call("/configure_logging", dump_requests_folder="elsewhere")
    assert refusal.value.response.json()["error"]["param"] == "dump_requests_folder"


def test_a_router_with_a_fatal_signal_dumps_and_its_request_replays_once(cluster, call, folder):
    def crash_its_router():
        for target in call("/metrics/targets"):
            metrics = httpx.get(f"http://{target['targets'][0]}/metrics", trust_env=False).text
            if "baton_router_open_requests 1" in metrics:
                assert 'baton_router_dump_records_total{outcome="dropped"} 0' in metrics
                router = next(each for each in call("/cluster")["routers"] if each["id"] == target["labels"]["member"])
                os.kill(router["pid"], signal.SIGSEGV)
                return cluster.wait_until(lambda: "was ended by signal 11" in cluster.log())
        raise AssertionError("no router has the request")

    reply = while_generating(call, "moved", crash_its_router)
    [dump] = (folder / "crashes").iterdir()
    assert "Segmentation fault" in lines_in(folder / "crashes")[0]["crash"]["reason"]
    assert records_in(folder / "crashes")["moved"]["outcome"] == "unfinished"
    [resumed] = wait_until(lambda: [line for line in lines_in(folder / "requests") if line.get("resumed")])
    assert [resumed["answers"][0][name] for name in ("text", "output_ids")] == [reply["text"], reply["output_ids"]]

    report = json.loads(replay(cluster, dump, folder / "requests", "--json").stdout)
    assert [each["verdict"] for each in report["results"] if each["rid"] == "moved"] == ["same"]
    assert report["different"] == report["failed"] == 0
    dump.unlink()


def test_the_page_asks_for_the_key_and_chats_with_markup_as_text(cluster, call, page):
    assert httpx.get(f"{cluster.url}/status", trust_env=False).status_code == 401
    wait_until(lambda: text_of(page, "#login"), 20)
    page.find_element("id", "key").send_keys("wrong", Keys.ENTER)
    wait_until(lambda: "refused" in text_of(page, "#login-error"), 20)
    assert "tiny" not in page.page_source
    page.find_element("id", "key").send_keys(KEY, Keys.ENTER)
    wait_until(lambda: text_of(page, "#model") == MODEL_NAME, 20)

    call("/slow_down", forward_sleep_time=0.1)
    page.find_element("id", "prompt").send_keys(MARKUP, Keys.ENTER)
    seen = set()
    wait_until(lambda: seen.add(text_of(page, ".answer")) or MARKUP * 10 in seen, 20)
    call("/slow_down", forward_sleep_time=0)
    assert len(seen - {""}) > 1, "the answer did not stream"
    assert text_of(page, ".message.user") == MARKUP
    assert not page.find_elements("id", "injected")
    wait_until(lambda: text_of(page, "#figures").count("last minute") == 3, 20)
    wait_until(lambda: text_of(page, "#kv-bytes") != "0 B/s", 20)
    assert [entry for entry in page.get_log("browser") if "401" not in entry["message"]] == []

    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    assert page.execute_script("return document.documentElement.scrollWidth") == 360


def test_a_killed_node_leaves_the_page_and_one_dump_and_a_drained_cluster_none(cluster, call, folder, page):
    [prefill] = [node for node in call("/cluster")["nodes"] if node["role"] == "prefill"]

    def kill():
        os.kill(prefill["pid"], signal.SIGKILL)
        wait_until(lambda: lines_in(folder / "crashes"))

    wait_until(lambda: prefill["id"] in text_of(page, "#prefill"), 20)
    while_generating(call, "open", kill)
    wait_until(lambda: prefill["id"] not in text_of(page, "body"), 20)
    assert "decode-" in text_of(page, "#decode")
    [router] = cluster.wait_until(lambda: len(routers := call("/cluster")["routers"]) == 1 and routers)
    [decode] = call("/cluster")["nodes"]
    os.kill(decode["pid"], signal.SIGTERM)
    wait_until(lambda: text_of(page, "#health") == "Not ready" and not text_of(page, ".node"), 20)
    os.kill(router["pid"], signal.SIGTERM)
    wait_until(lambda: "No router answers" in text_of(page, "#notice"), 20)
    cluster.stop()
    wait_until(lambda: "The gateway does not answer" in text_of(page, "#notice"), 20)

    [_] = (folder / "crashes").iterdir()
    header, records = lines_in(folder / "crashes")[0], records_in(folder / "crashes")
    assert prefill["id"] in header["crash"]["reason"]
    assert header["settings"]["served_model_name"] == MODEL_NAME
    assert [node["fingerprint"]["dtype"] for node in header["nodes"]] == ["float32", "float32"]
    assert (records["open"]["outcome"], records["moved"]["outcome"]) == ("unfinished", "length")
