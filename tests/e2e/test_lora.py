"""Adapters on a real prefill and decode pair, against PEFT."""

import copy
import random
import shutil

import openai
import peft
import pytest
import torch
import transformers

from tests.e2e.calls import body, exact, generate, generate_all, idle_nodes, logprobs, post, total
from tests.e2e.rollouts import (
    TEMPERATURE,
    Underway,
    admin,
    assert_made_by,
    change,
    chat_model,
    in_background,
    kill,
    reference_logprobs,
    rollout,
    rollout_cluster,
    wait_until_replaced,
)
from tests.e2e.test_tiers import cache_metrics
from tests.models.tiny import tiny_model
from tests.running import http

POOL_TOKENS = 1024
KINDS = {
    "plain": {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
    "stabilised": {"r": 64, "lora_alpha": 8, "use_rslora": True, "target_modules": "all-linear"},
    "patterned": {
        "r": 4,
        "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"],
        "rank_pattern": {"o_proj": 12, "layers.1.mlp.up_proj": 1},
        "alpha_pattern": {"down_proj": 3},
    },
}


def write_adapter(base, folder, seed, kind="plain", **options):
    """Saves a random adapter with PEFT, and returns the model with it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**KINDS[kind], **options)).eval()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return model


def prompt_of(seed, length=40):
    return random.Random(seed).choices(range(256), k=length)


def load(cluster, name, folder, **options):
    change(cluster, "/load_lora_adapter", lora_name=name, lora_path=str(folder), **options)


def listed(cluster):
    return {model["id"] for model in http.get(f"{cluster.url}/v1/models").json()["data"]} - {cluster.model}


def paged_in(cluster):
    """Summed over the nodes."""
    families = cluster.metric_families("nodes")
    return sum(each.samples[0].value for each in families if each.name == "baton_node_adapters_paged_in")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def references(model, folder):
    """By `lora_path`."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model).eval()
    return {None: base} | {kind: write_adapter(base, folder / kind, seed, kind) for seed, kind in enumerate(KINDS)}


@pytest.fixture(scope="module")
def cluster(model, folder, references):
    """Two adapters come from its flags. The third is loaded live, and then only the nodes have it."""
    flags = ["--lora-paths", f"plain={folder / 'plain'}", f"stabilised={folder / 'stabilised'}"]
    flags += ["--max-loras-per-batch=3", "--chunked-prefill-size=200", f"--kv-tokens={POOL_TOKENS}"]
    flags += [f"--kv-host-tokens={2 * POOL_TOKENS}", f"--kv-store={folder / 'store'}", "--kv-prefetch=always"]
    with rollout_cluster(model, folder, *flags, "--kv-store-size=1 GiB") as cluster:
        assert listed(cluster) == {"plain", "stabilised"}
        load(cluster, "patterned", folder / "patterned")
        shutil.rmtree(folder / "patterned")
        yield cluster


def test_one_batch_of_the_base_model_and_three_adapters_matches_peft(cluster, references):
    payload, received = rollout(prompt_of(0), 24), total(cluster, "decode", "kv_tokens_received")
    replies = generate(cluster, payload | {"input_ids": [prompt_of(0)] * 4, "lora_path": list(references)})
    for reference, reply in zip(references.values(), replies, strict=True):
        assert_made_by(reference, payload, reply)
    assert len({logprobs(reply)[0] for reply in replies}) == 4
    cluster.wait_until(lambda: total(cluster, "decode", "kv_tokens_received") == received + 4 * 40, 10)
    alone = [generate(cluster, payload | {"lora_path": name, "cache_salt": "alone"}) for name in references]
    assert list(map(exact, alone)) == list(map(exact, replies))


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_a_mixed_batch_outlives_a_node_whose_successor_catches_up(cluster, references, tmp_path, role):
    payloads = [rollout(prompt_of(seed), 150, seed, lora_path=name) for seed, name in enumerate(references)]
    payloads = [payload | {"cache_salt": role} for payload in payloads]
    view, [node] = cluster.cluster(), cluster.nodes(role)
    underway = Underway(cluster, payloads, tmp_path).advance()
    kill(node)
    assert max(underway.lengths()) < 150
    replies = underway.finish()
    for reference, payload, reply in zip(references.values(), payloads, replies, strict=True):
        assert_made_by(reference, payload, reply)
    wait_until_replaced(cluster, view, node)
    computed = total(cluster, "prefill", "prompt_tokens_computed")
    undisturbed = generate_all(cluster, [payload | {"cache_salt": f"after {role}"} for payload in payloads])
    assert list(map(exact, undisturbed)) == list(map(exact, replies))
    cluster.wait_until(lambda: total(cluster, "prefill", "prompt_tokens_computed") >= computed + 4 * 40, 10)


@pytest.mark.parametrize(("tier", "evictions"), [("device", 0), ("host", 1), ("store", 4)])
def test_new_content_under_an_old_name_never_hits_the_old_cache(cluster, references, tmp_path, tier, evictions):
    payload = rollout(prompt_of(tier, 100), 4, lora_path="changing")

    def ask(seed):
        reference = write_adapter(references[None], tmp_path, seed)
        load(cluster, "changing", tmp_path)
        assert_made_by(reference, payload, reply := generate(cluster, payload))
        return reply["meta_info"]["cached_tokens"]

    assert ask(seed=10) == 0
    for index in range(evictions):
        generate(cluster, body(prompt_of(f"{tier} {index}", POOL_TOKENS - 8), 2))
    hits = cache_metrics(cluster)["hit_tokens_total", tier]
    assert ask(seed=11) == 0
    # The old pages were there to be hit.
    assert ask(seed=10) == 96
    cluster.wait_until(lambda: cache_metrics(cluster)["hit_tokens_total", tier] > hits, 10)
    change(cluster, "/unload_lora_adapter", lora_name="changing")


def test_a_running_request_keeps_its_adapter_and_an_unload_waits_for_it(cluster, references, tmp_path):
    # The two share their steps, so the second must be the longer by far.
    short, payload = (rollout(prompt_of(1), length, lora_path="leaving") for length in (200, 500))
    old = write_adapter(references[None], tmp_path / "old", seed=20)
    new = write_adapter(references[None], tmp_path / "new", seed=21)
    load(cluster, "leaving", tmp_path / "old")
    on_old = Underway(cluster, [short], tmp_path / "old").advance()
    load(cluster, "leaving", tmp_path / "new")
    on_new = Underway(cluster, [payload], tmp_path / "new").advance()
    assert_made_by(old, short, *on_old.advance().finish())

    unloading = in_background(change, cluster, "/unload_lora_adapter", lora_name="leaving")
    cluster.wait_until(lambda: "leaving" not in listed(cluster))
    refused = post(cluster, "/generate", payload)
    assert refused.status_code == 404 and all(name in refused.text for name in ["leaving", *KINDS])
    on_new.advance(10)
    assert not unloading.done()
    assert_made_by(new, payload, *on_new.finish())
    unloading.result()
    idle_nodes(cluster)


def test_more_adapters_than_slots_take_turns_beside_a_pinned_one(cluster, references, tmp_path):
    extra = {name: write_adapter(references[None], tmp_path / name, seed) for seed, name in enumerate("xy", 30)}
    for loading in [in_background(load, cluster, name, tmp_path / name, pinned=name == "x") for name in extra]:
        loading.result()
    models, before = [*(references | extra).items()] * 2, paged_in(cluster)
    payloads = [rollout(prompt_of(seed, 20), 12, seed, lora_path=name) for seed, (name, _) in enumerate(models)]
    for (_, reference), payload, reply in zip(models, payloads, generate_all(cluster, payloads), strict=True):
        assert_made_by(reference, payload, reply)
    cluster.wait_until(lambda: paged_in(cluster) >= before + 2 * len(extra), 10)
    for name in extra:
        change(cluster, "/unload_lora_adapter", lora_name=name)


def test_an_adapter_that_cannot_be_served_is_refused_by_its_cause(cluster, references, tmp_path):
    write_adapter(references[None], tmp_path / "dora", 0, use_dora=True)
    write_adapter(tiny_model("qwen2", tmp_path / "wider", hidden_size=96), tmp_path / "foreign", 0)
    for name, cause in [("dora", "use_dora"), ("foreign", "_proj"), ("missing", "missing")]:
        refused = admin(cluster, "/load_lora_adapter", {"lora_name": "plain", "lora_path": str(tmp_path / name)})
        assert refused.status_code == 400 and cause in refused.text, refused.text
    for path, more in [("/load_lora_adapter", {"lora_path": str(tmp_path)}), ("/unload_lora_adapter", {})]:
        assert post(cluster, path, {"lora_name": "plain"} | more).status_code == 403
    assert listed(cluster) == set(KINDS)
    payload = rollout(prompt_of(2), 4, lora_path="plain")
    assert_made_by(references["plain"], payload, generate(cluster, payload))


@pytest.mark.parametrize("after_temperature", [False, True])
@pytest.mark.parametrize("name", [None, "stabilised"])
def test_scoring_returns_a_rollouts_logprobs_bit_for_bit(cluster, references, name, after_temperature):
    prompt, asked = prompt_of(3, 190), {"lora_path": name, "logprobs_after_temperature": after_temperature}
    drawn = {"temperature": TEMPERATURE, "seed": 1, "top_p": 0.8, "repetition_penalty": 1.3, "presence_penalty": 0.5}
    for params in (drawn, drawn | {"regex": "[a-z]{9} and then [0-9]{9}", "ignore_eos": False}):
        reply = generate(cluster, body(prompt, 40, **params) | asked)
        scoring = body(prompt + reply["output_ids"], 0, temperature=TEMPERATURE) | asked | {"logprob_start_len": 190}
        for salt in ("", f"cold {params}"):
            scored = generate(cluster, scoring | {"cache_salt": salt})["meta_info"]
            assert scored["input_token_logprobs"] == reply["meta_info"]["output_token_logprobs"]
            assert scored["weight_version"] == reply["meta_info"]["weight_version"]
        temperature = TEMPERATURE if after_temperature else 1
        expected = reference_logprobs(references[name], prompt, reply["output_ids"], temperature)
        assert logprobs(reply) == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_openai_client_lists_and_picks_adapters(cluster, references):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        assert {model.id for model in client.models.list()} == {cluster.model, *KINDS}
        assert client.models.retrieve("plain").id == "plain"
        payload = body(prompt_of(4), 6)
        asked = {"prompt": prompt_of(4), "max_tokens": 6, "temperature": 0, "logprobs": 0}
        for model, name in [("plain", "plain"), (f"{cluster.model}:patterned", "patterned"), (cluster.model, None)]:
            [choice] = client.completions.create(model=model, **asked, extra_body={"ignore_eos": True}).choices
            assert choice.logprobs.token_logprobs == logprobs(generate(cluster, payload | {"lora_path": name}))

        def chat(model, **extra):
            asked = {"messages": [{"role": "user", "content": "the cat"}], "max_tokens": 2, "temperature": 0}
            [choice] = client.chat.completions.create(model=model, **asked, logprobs=True, extra_body=extra).choices
            return choice.logprobs.content[0].logprob

        assert chat("stabilised") == chat(cluster.model, lora_path="stabilised") != chat(cluster.model)
        with pytest.raises(openai.NotFoundError, match="stabilised"):
            chat("stabilized")
        with pytest.raises(openai.NotFoundError, match="stabilised"):
            client.models.retrieve("stabilized")
