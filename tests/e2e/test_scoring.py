"""A trainer scores the rollouts that it has sampled."""

import random

import pytest
import torch
import transformers

import baton
from examples import reinforce
from tests.e2e.calls import total

TEMPERATURE = 0.7


@pytest.mark.parametrize("after_temperature", [False, True])
def test_a_score_is_the_rollouts_logprobs_bit_for_bit(tiny_cluster, tiny_text_model, after_temperature):
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_text_model).requires_grad_(False)
    prompt = random.Random(f"scoring {after_temperature}").choices(range(256), k=70)
    asked = {"temperature": TEMPERATURE, "return_logprob": True, "logprobs_after_temperature": after_temperature}
    received = total(tiny_cluster, "decode", "kv_tokens_received")
    with baton.Baton(tiny_cluster.grpc_address) as client:
        # No logprob may reflect the cut or the penalty, which the scoring call knows nothing of.
        shaped = {"top_p": 0.9, "repetition_penalty": 1.3, "ignore_eos": True}
        for reply in client.generate_batch([prompt], n=3, max_new_tokens=60, seed=1, **shaped, **asked):
            tokens = prompt + reply.token_ids
            scored = client.generate(tokens, max_new_tokens=0, logprob_start_len=len(prompt), **asked)
            assert [row.logprob for row in scored.event.prompt.logprobs] == reply.logprobs
            assert scored.weight_version == reply.weight_version == "default"
            logits = reference(torch.tensor([tokens[:-1]])).logits[0, -60:] / (TEMPERATURE if after_temperature else 1)
            expected = logits.log_softmax(-1)[range(60), reply.token_ids]
            torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=1e-3, rtol=0)
    tiny_cluster.wait_until(lambda: total(tiny_cluster, "decode", "kv_tokens_received") > received)


def test_the_examples_trainer_finds_the_logprobs_that_the_rollouts_report(tiny_cluster, tiny_text_model):
    policy = transformers.AutoModelForCausalLM.from_pretrained(tiny_text_model)
    prompt = random.Random("example").choices(range(256), k=20)
    asked = {"temperature": reinforce.TEMPERATURE, "return_logprob": True, "logprobs_after_temperature": True}
    with baton.Baton(tiny_cluster.grpc_address) as client:
        replies = [client.generate(prompt, max_new_tokens=count, seed=count, **asked) for count in (5, 1, 9)]
    reported = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
    torch.testing.assert_close(reinforce.logprobs_of(policy, prompt, replies), reported, atol=1e-3, rtol=0)
