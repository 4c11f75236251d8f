"""SGLang's routes across the hand-off, against Transformers."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.calls import ADMIN_KEY, SMOLLM, body, exact, generate, http, idle_nodes, post, stream, total

LISTED = [9, 200, 31]


@pytest.fixture(scope="module")
def reference(tiny_text_model):
    return AutoModelForCausalLM.from_pretrained(tiny_text_model, dtype=torch.float32).requires_grad_(False)


def prompt_of(seed, length=150):
    """By default it spans several chunks and pages."""
    return random.Random(f"native {seed}").choices(range(3, 256), k=length)


def assert_close(values, expected):
    torch.testing.assert_close(torch.tensor(values), expected, atol=1e-3, rtol=0)


def column(positions, index):
    return [[row[index] for row in rows] for rows in positions]


def get(cluster, path):
    return http.get(cluster.url + path).raise_for_status().json()


def test_every_readout_matches_transformers_and_is_the_same_on_a_cache_hit(tiny_cluster, reference):
    prompt = prompt_of(0)
    asked = body(prompt, 6) | {"top_logprobs_num": 3, "token_ids_logprob": LISTED, "return_entropy": True}
    received = total(tiny_cluster, "decode", "kv_tokens_received")
    cold = generate(tiny_cluster, asked | {"logprob_start_len": 0, "return_hidden_states": True})
    assert total(tiny_cluster, "decode", "kv_tokens_received") == received + len(prompt)
    meta, tokens = cold["meta_info"], prompt + cold["output_ids"]
    expected = reference(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    logprobs = expected.logits[0].log_softmax(-1)

    first, *rows = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert first[:2] == [None, prompt[0]] and [row[1] for row in rows] == tokens[1:]
    assert_close([row[0] for row in rows], logprobs[range(len(rows)), tokens[1:]])
    first, *tops = meta["input_top_logprobs"] + meta["output_top_logprobs"]
    assert first is None and column(tops, 1) == logprobs.topk(3).indices.tolist()
    assert_close(column(tops, 0), logprobs.topk(3).values)
    first, *listed = meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]
    assert first is None and column(listed, 1) == [LISTED] * len(rows)
    assert_close(column(listed, 0), logprobs[:, LISTED])
    assert_close(meta["output_token_entropy"], -(logprobs.exp() * logprobs).sum(-1)[-6:])
    prompt_states, *step_states = meta["hidden_states"]
    assert len(prompt_states) == len(prompt)
    assert_close(prompt_states + step_states, expected.hidden_states[-1][0])
    assert (meta["cached_tokens"], meta["total_retractions"]) == (0, 0)

    for start in (0, 100):
        *_, warm = stream(tiny_cluster, asked | {"logprob_start_len": start})
        assert exact(warm) == exact(cold) and warm["meta_info"]["output_token_entropy"] == meta["output_token_entropy"]
        for name in ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs"):
            assert warm["meta_info"][name] == meta[name][start:]
    assert warm["meta_info"]["cached_tokens"] == 96

    scored = generate(tiny_cluster, body(prompt, 0) | {"logprob_start_len": 0})
    assert (scored["output_ids"], scored["meta_info"]["finish_reason"]) == ([], {"type": "length", "length": 0})
    assert scored["meta_info"]["input_token_logprobs"] == meta["input_token_logprobs"]


def test_input_embeds_continue_as_in_transformers_and_never_share_anothers_pages(tiny_cluster, reference):
    batch = torch.randn(2, 70, 64, generator=torch.Generator().manual_seed(0)) * 0.4
    for _ in range(2):
        replies = generate(tiny_cluster, body([], 5) | {"input_ids": None, "input_embeds": batch.tolist()})
        for embeds, reply in zip(batch, replies, strict=True):
            inputs = torch.cat([embeds, reference.model.embed_tokens(torch.tensor(reply["output_ids"][:-1]))])
            best = reference(inputs_embeds=inputs[None]).logits[0, -5:].log_softmax(-1).max(-1)
            assert reply["output_ids"] == best.indices.tolist()
            assert_close(exact(reply)[1], best.values)
    for bad in ([[0.0] * 63], [[1e300] * 64]):
        assert post(tiny_cluster, "/generate", {"input_embeds": bad}).json()["error"]["param"] == "input_embeds"


def test_a_batch_with_choices_equals_its_items_sent_alone(tiny_cluster):
    items = [body(prompt_of(seed, 20), 8, n=2, temperature=1, seed=seed) for seed in (1, 2)]
    batch = {name: [item[name] for item in items] for name in items[0]}
    expected = [exact(reply) for item in items for reply in generate(tiny_cluster, item)]
    assert len(set(expected)) == 4
    assert [exact(reply) for reply in generate(tiny_cluster, batch)] == expected
    assert {chunk["index"]: exact(chunk) for chunk in stream(tiny_cluster, batch)} == dict(enumerate(expected))


def test_biases_least_lengths_and_grammars_shape_the_reply(tiny_cluster):
    ends = {"logit_bias": {"77": 100}, "stop_token_ids": [77], "min_new_tokens": 3, "temperature": 0}
    params = [ends, {"regex": "[xz]{2}"}]
    ended, formed = generate(tiny_cluster, {"text": ["x", "y"], "sampling_params": params})
    assert ended["output_ids"].index(77) == 3 and ended["meta_info"]["finish_reason"] == {"type": "stop", "matched": 77}
    assert formed["text"] in ("xx", "xz", "zx", "zz")


def test_a_session_branches_as_if_each_whole_history_were_sent(tiny_cluster):
    session_id = post(tiny_cluster, "/open_session", {"capacity_of_str_len": 1000}).json()
    assert post(tiny_cluster, "/open_session", {"session_id": session_id}).status_code == 400
    opening = prompt_of(3, 40)
    first = generate(tiny_cluster, body(opening, 9) | {"session_params": {"id": session_id}})
    for turn in ([5, 6], [7]):
        follow_up = body(turn, 4) | {"session_params": {"id": session_id, "rid": first["meta_info"]["id"]}}
        reply = generate(tiny_cluster, follow_up)
        assert reply["meta_info"]["cached_tokens"] == 48  # the reply's page too
        assert exact(reply) == exact(generate(tiny_cluster, body(opening + first["output_ids"] + turn, 4)))
    assert post(tiny_cluster, "/close_session", {"session_id": session_id}).status_code == 200
    for path, payload in (("/generate", follow_up), ("/close_session", {"session_id": session_id})):
        response = post(tiny_cluster, path, payload)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "session_not_found")
    idle_nodes(tiny_cluster)


def test_a_flush_needs_the_admin_key_and_empties_every_cache(tiny_cluster):
    asked = body(prompt_of(4), 2)
    generate(tiny_cluster, asked)
    assert http.get(tiny_cluster.url + "/flush_cache").status_code == 403
    assert generate(tiny_cluster, asked)["meta_info"]["cached_tokens"] > 0
    idle_nodes(tiny_cluster)
    flushed = http.get(tiny_cluster.url + "/flush_cache", headers={"authorization": f"Bearer {ADMIN_KEY}"}).json()
    assert flushed["nodes"] == 2 and flushed["pages"] >= 18
    assert generate(tiny_cluster, asked)["meta_info"]["cached_tokens"] == 0


def test_tokenize_and_detokenize_agree_with_transformers(smol_cluster):
    tokenizer, texts = AutoTokenizer.from_pretrained(SMOLLM), ["the cat<|im_end|>", "é 日本"]
    ids = tokenizer(texts).input_ids
    counted = post(smol_cluster, "/tokenize", {"prompt": texts}).json()
    assert counted == {"tokens": ids, "count": [len(each) for each in ids], "max_model_len": 8192}
    assert post(smol_cluster, "/v1/detokenize", {"tokens": ids[0]}).json() == {"text": "the cat", "prompt": texts[0]}
    assert post(smol_cluster, "/detokenize", {"tokens": ids, "skip_special_tokens": False}).json()["text"] == texts
    messages = [{"role": "user", "content": "the cat"}]
    for opened in (True, False):
        chat = post(smol_cluster, "/v1/tokenize", {"messages": messages, "add_generation_prompt": opened}).json()
        assert chat["tokens"] == tokenizer.apply_chat_template(messages, add_generation_prompt=opened).input_ids
    assert (
        post(smol_cluster, "/tokenize", {"prompt": "a", "model": "other"}).json()["error"]["code"] == "model_not_found"
    )
    assert post(smol_cluster, "/detokenize", {"tokens": [-1]}).json()["error"]["param"] == "tokens"


def test_the_probe_crosses_the_hand_off_and_the_cluster_describes_itself(tiny_cluster):
    received = total(tiny_cluster, "decode", "kv_tokens_received")
    assert get(tiny_cluster, "/health_generate") == {"status": "ok"}
    tiny_cluster.wait_until(lambda: total(tiny_cluster, "decode", "kv_tokens_received") == received + 1, 10)
    info = get(tiny_cluster, "/get_model_info")
    assert (info["model_type"], info["is_generation"], info["hidden_size"]) == ("qwen2", True, 64)
    assert info.items() < get(tiny_cluster, "/get_server_info").items()
    loads = [(load["role"], load["num_reqs"], load["num_tokens"]) for load in get(tiny_cluster, "/get_load")]
    assert loads == [("prefill", 0, 0), ("decode", 0, 0)]
