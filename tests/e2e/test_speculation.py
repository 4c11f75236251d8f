"""Each kind of drafter across the hand-off, an update of the weights and a failover."""

import random

import pytest
import torch

from tests.e2e.calls import assert_matches, body, exact, generate, stream, total
from tests.e2e.rollouts import change, kill, rollout_cluster, slowed
from tests.e2e.test_failover import router_metric
from tests.models.deepseeks import tiny_deepseek
from tests.models.heads import Eagle, Mtp
from tests.models.tiny import tiny_model
from tests.running import http

VOCAB_SIZE = 32
PROMPTS = [random.Random(seed).choices(range(VOCAB_SIZE), k=12) for seed in range(24)]


def target_model(folder):
    """With less weight on attention, so that a head can learn it in seconds."""
    model = tiny_model("llama", folder, vocab_size=VOCAB_SIZE)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= 0.15
    model.save_pretrained(folder)
    return model


def ngram(folder, own):
    return target_model(folder), []


def draft(folder, own):
    """The target drafts for itself, and so is right if the prompt's KV has arrived."""
    tiny_model("llama", own, vocab_size=VOCAB_SIZE)
    return tiny_model("llama", folder, vocab_size=VOCAB_SIZE), [f"--speculative-draft-model-path={own}"]


def eagle(folder, own):
    """The prefill node's two ranks share the KV heads. It drafts too, once it has taken the decode node's place."""
    Eagle(model := target_model(folder)).randomise().fit(steps=300).save(own)
    return model, [f"--speculative-draft-model-path={own}", "--prefill-tp-size=2"]


def mtp(folder, own):
    """The further layer repeats the target's only one, and so agrees with it if it has the prompt's KV."""
    model = tiny_deepseek("v3", folder, vocab_size=VOCAB_SIZE, num_hidden_layers=1, first_k_dense_replace=0)
    embedding, hidden = model.model.embed_tokens.weight, model.config.hidden_size
    embedding /= embedding.square().mean(-1, keepdim=True).sqrt()
    model.save_pretrained(folder)
    head = Mtp(model).requires_grad_(False)
    head.layer.mtp_block.load_state_dict(model.model.layers[0].state_dict())
    head.layer.post_norm.load_state_dict(model.model.norm.state_dict())
    head.layer.eh_proj.weight.copy_(torch.eye(hidden, 2 * hidden))
    head.save(folder)
    return model, ["--tp-size=2"]


def drafts_in(replies):
    counts = ("spec_accept_token_num", "spec_draft_token_num")
    return [sum(reply["meta_info"].get(count, 0) for reply in replies) for count in counts]


@pytest.mark.parametrize("make", [ngram, draft, eagle, mtp])
def test_drafts_are_kept_across_the_hand_off_and_a_failover(make, tmp_path):
    algorithm, folder = make.__name__, tmp_path / "model"
    reference, flags = make(folder, tmp_path / "own")
    flags += [f"--speculative-algorithm={algorithm}", "--speculative-num-draft-tokens=2", "--no-restart"]
    # On a tiny model, a head is too slow to pay.
    flags += ["--speculative-always"] * (algorithm != "ngram")
    with rollout_cluster(folder, tmp_path, *flags, "--kv-tokens=2048", "--chunked-prefill-size=8") as cluster:
        # A reply of three tokens has one draft, which rests on what the prefill node sent and on nothing else.
        first_steps = [generate(cluster, body(prompt, 3)) for prompt in PROMPTS]
        replies = [generate(cluster, body(prompt[::-1], 40)) for prompt in PROMPTS[:6]]
        for prompt, reply in zip(PROMPTS, replies, strict=False):
            assert_matches(reference, prompt[::-1], reply)
        kept, verified = drafts_in(replies + first_steps)
        assert kept > verified / 2 > 20
        assert algorithm == "ngram" or drafts_in(first_steps)[0] > drafts_in(first_steps)[1] / 2
        assert total(cluster, "decode", "prompt_tokens_computed") == 0
        cluster.wait_until(lambda: total(cluster, "decode", "draft_tokens") == verified, 10)
        views = {node["role"]: node for node in http.get(f"{cluster.url}/server_info").json()["nodes"]}
        assert views["decode"]["speculative_algorithm"] == algorithm
        assert (views["decode"]["spec_accept_rate"], views["prefill"]["spec_accept_rate"]) == (kept / verified, None)

        change(cluster, "/update_weights_from_disk", model_path=str(folder))
        call = body(PROMPTS[0], 120, temperature=0.3, seed=1, presence_penalty=0.1)
        whole = generate(cluster, call)
        (slow := tmp_path / "slow").touch()
        events, [prefill], [decode] = stream(cluster, slowed(call, slow)), *map(cluster.nodes, ("prefill", "decode"))
        next(event for event in events if len(event["output_ids"]) > 3)
        kill(decode)
        change(cluster, "/set_role", node=prefill["id"], role="decode")
        slow.unlink()
        assert exact(list(events)[-1]) == exact(whole)
        assert router_metric(cluster, "baton_router_failovers_total") == 1
        cluster.wait_until(lambda: total(cluster, "decode", "draft_tokens_accepted"), 10)
