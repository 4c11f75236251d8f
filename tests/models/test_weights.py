import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.cluster.errors import StartError
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.tiny import SHAPE, tiny_model

NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


def rewrite(folder, changes):
    """Sets tensors of a checkpoint, and removes those that are None."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.fixture
def sharded(tmp_path):
    tiny_model("mistral", tmp_path / "whole").save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    return shards


@pytest.mark.usefixtures("sharded")
def test_shards_load_like_one_file_and_other_files_are_ignored(tmp_path):
    save_file({"tok_embeddings.weight": torch.zeros(3)}, tmp_path / "consolidated.safetensors")
    messages = []
    shards, whole = load(tmp_path, messages.append), load(tmp_path / "whole")
    assert shards.weights_digest == whole.weights_digest
    assert generate(shards, [[4, 5]], 3)[0].samples == generate(whole, [[4, 5]], 3)[0].samples
    assert "loading weights: 100%" in messages


def test_a_truncated_or_missing_shard_is_named(sharded, tmp_path):
    sharded[1].write_bytes(sharded[1].read_bytes()[:-100])
    with pytest.raises(StartError, match=f"{sharded[1].name} is truncated"):
        load(tmp_path)
    sharded[1].unlink()
    with pytest.raises(StartError, match=f"{sharded[1].name} is missing"):
        load(tmp_path)


@pytest.mark.parametrize("index", ["{", "{}", '{"weight_map": {"a": "../model.safetensors"}}'])
@pytest.mark.usefixtures("sharded")
def test_a_broken_index_is_named(index, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(StartError, match=r"model\.safetensors\.index\.json"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lack tensor '{NORM}'$"),
        ({NORM: None, UP: None}, f"lack tensor '{UP}' and 1 more"),
        ({"score.weight": torch.zeros(2)}, "tensor 'score.weight', unexpected"),
        ({NORM: torch.zeros(1)}, rf"'{NORM}' has shape \[1\], but the config needs \[64\]"),
        ({UP: torch.zeros(112, 64, dtype=torch.float8_e5m2)}, f"'{UP}' is F8_E5M2"),
    ],
)
def test_a_wrong_tensor_is_named(changes, message, tmp_path):
    tiny_model("llama", tmp_path)
    rewrite(tmp_path, changes)
    with pytest.raises(StartError, match=message):
        load(tmp_path)


def test_a_tied_checkpoint_may_hold_a_head_and_old_rotary_frequencies(tmp_path):
    reference = tiny_model("llama", tmp_path, tie_word_embeddings=True)
    plain, head = load(tmp_path), reference.lm_head.weight
    rewrite(tmp_path, {"lm_head.weight": head, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert load(tmp_path).weights_digest == plain.weights_digest
    rewrite(tmp_path, {"lm_head.weight": head.flip(0)})
    assert_matches(type(reference).from_pretrained(tmp_path), generate(load(tmp_path), [[4, 5]], 3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_digest_sees_one_changed_weight(dtype, tmp_path):
    weight = tiny_model("llama", tmp_path).get_parameter(UP)
    before = load(tmp_path, dtype=dtype).weights_digest
    weight[37, 11] *= 1.1
    rewrite(tmp_path, {UP: weight})
    assert load(tmp_path, dtype=dtype).weights_digest != before


@pytest.mark.parametrize("tied", [False, True])
def test_weight_bytes_leave_out_an_embedding_that_is_only_looked_up(tied, tmp_path):
    reference = tiny_model("llama", tmp_path, tie_word_embeddings=tied)
    assert load(tmp_path).weight_bytes == 4 * reference.num_parameters(exclude_embeddings=not tied)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dummy_weights_repeat_and_give_a_deep_model_varied_finite_output(device, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"model_type": "qwen2", "num_hidden_layers": 32}))
    with pytest.raises(StartError, match="only safetensors weights"):
        load(tmp_path)
    first, second = (load(tmp_path, load_format="dummy", dtype="bfloat16", device=device) for _ in range(2))
    assert first.weights_digest == second.weights_digest
    (reply,) = generate(first, random_prompts(50), new_tokens=16)
    assert all(math.isfinite(sample.logprob) for sample in reply.samples)
    assert len(set(reply.tokens)) > 8
