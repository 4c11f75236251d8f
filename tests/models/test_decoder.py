import copy

import pytest
import torch

from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.tiny import FAMILIES, tiny_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "ungrouped heads": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 1e-2}),
    "odd sizes": ("llama", {"hidden_size": 72, "num_attention_heads": 6, "head_dim": 24, "vocab_size": 517}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "yarn rope": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN}}),
    "window": ("mistral", {"sliding_window": 20}),
    "window on one layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3 tied with biases": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
}
PROMPTS = random_prompts(1, 15, 16, 33, 90)


def variant(name, folder):
    family, config = VARIANTS[name]
    return tiny_model(family, folder, **copy.deepcopy(config))


@pytest.mark.parametrize("name", VARIANTS)
def test_mixed_and_chunked_batches_match_transformers(name, tmp_path):
    reference = variant(name, tmp_path)
    replies = generate(load(tmp_path), PROMPTS, new_tokens=10, chunk=13)
    assert_matches(reference, replies)
    assert len({token for reply in replies for token in reply.tokens}) > 10


@pytest.mark.parametrize("page_size", [1, 256])
def test_page_size_does_not_change_the_answer(page_size, tmp_path):
    reference = variant("window", tmp_path)
    assert_matches(reference, generate(load(tmp_path, page_size=page_size), PROMPTS, new_tokens=4))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.4), ("float16", 0.05)])
def test_half_precision_stays_near_transformers(dtype, tolerance, tmp_path):
    reference = variant("qwen3", tmp_path)
    loaded = load(tmp_path, dtype=dtype)
    assert loaded.pool.dtype == getattr(torch, dtype)
    assert_matches(reference, generate(loaded, PROMPTS, new_tokens=4), tolerance, greedy=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*FAMILIES, "biases", "odd sizes", "yarn rope", "window on one layer"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.4)])
def test_the_gpu_matches_transformers(name, dtype, tolerance, tmp_path):
    reference = variant(name, tmp_path)
    replies = generate(load(tmp_path, device="cuda", dtype=dtype), [*PROMPTS, *random_prompts(300)], 12, chunk=37)
    assert_matches(reference, replies, tolerance, greedy=dtype == "float32")
