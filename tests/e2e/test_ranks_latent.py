"""A DeepSeek on two ranks in both roles, with all that such a model is served with."""

import psutil

from tests.e2e.calls import ADMIN_KEY, assert_matches, body, exact, generate, generate_all, stream, total
from tests.e2e.rollouts import change
from tests.e2e.test_failover import router_metric
from tests.e2e.test_lora import prompt_of
from tests.models.deepseeks import tiny_deepseek
from tests.models.heads import Mtp
from tests.router.text_models import write_model
from tests.running import running_cluster

FLAGS = [
    *("--device=cpu", "--tp-size=2", "--ep-size=2", "--deterministic", "--speculative-algorithm=mtp"),
    *("--kv-tokens=1024", "--chunked-prefill-size=64", "--no-restart", f"--admin-key={ADMIN_KEY}"),
]


def test_latents_experts_and_an_mtp_head_on_two_ranks_are_exact_across_the_hand_off_and_a_failover(tmp_path):
    reference = tiny_deepseek("v3", write_model("qwen2", tmp_path), vocab_size=256)
    Mtp(reference).randomise().save(tmp_path)
    prompts = [prompt_of(length, length) for length in (9, 150, 61)]
    with running_cluster(tmp_path, *FLAGS) as cluster:
        together = generate_all(cluster, [body(prompt, 16) for prompt in prompts])
        alone = [generate(cluster, body(prompt, 16)) for prompt in prompts]
        assert total(cluster, "decode", "prompt_tokens_computed") == 0

        [prefill], [decode] = cluster.nodes("prefill"), cluster.nodes("decode")
        change(cluster, "/slow_down", node=decode["id"], forward_sleep_time=0.5)
        events = stream(cluster, body(prompts[1], 16))
        next(event for event in events if len(event["output_ids"]) > 1)
        psutil.Process(decode["pid"]).kill()
        change(cluster, "/set_role", node=prefill["id"], role="decode")
        assert exact([*events][-1]) == exact(alone[1])
        assert router_metric(cluster, "baton_router_failovers_total") >= 1
    for prompt, reply, again in zip(prompts, together, alone, strict=True):
        assert_matches(reference, prompt, reply)
        assert exact(reply) == exact(again)
    assert any(reply["meta_info"].get("spec_draft_token_num") for reply in together + alone)
