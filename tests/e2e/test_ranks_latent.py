"""A DeepSeek on two ranks in both roles, with all that such a model is served with."""

from tests.e2e.calls import assert_matches, body, exact, generate, generate_all, total
from tests.e2e.test_lora import prompt_of
from tests.models.deepseeks import tiny_deepseek
from tests.models.heads import Mtp
from tests.router.text_models import write_model
from tests.running import running_cluster

FLAGS = ["--device=cpu", "--tp-size=2", "--ep-size=2", "--deterministic", "--speculative-algorithm=mtp"]


def test_latents_experts_and_an_mtp_head_on_two_ranks_are_exact_across_the_hand_off(tmp_path):
    reference = tiny_deepseek("v3", write_model("qwen2", tmp_path), vocab_size=256)
    Mtp(reference).randomise().save(tmp_path)
    prompts = [prompt_of(length, length) for length in (9, 150, 61)]
    with running_cluster(tmp_path, *FLAGS, "--kv-tokens=1024", "--chunked-prefill-size=64") as cluster:
        together = generate_all(cluster, [body(prompt, 16) for prompt in prompts])
        alone = [generate(cluster, body(prompt, 16)) for prompt in prompts]
        assert total(cluster, "decode", "prompt_tokens_computed") == 0
    for prompt, reply, again in zip(prompts, together, alone, strict=True):
        assert_matches(reference, prompt, reply)
        assert exact(reply) == exact(again)
    assert any(reply["meta_info"].get("spec_draft_token_num") for reply in together + alone)
