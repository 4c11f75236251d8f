import json
import random
from pathlib import Path

import pytest
import torch
import transformers

from baton.models.config import Config, ModelError
from baton.models.registry import read_architecture
from tests.models.tiny import FAMILIES

YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
CONFIGS = [{"model_type": family} for family in FAMILIES] + [
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}, "head_dim": None},
    {"model_type": "llama", "rope_theta": 7.0, "rope_parameters": {"rope_type": "default", "rope_theta": 9.0}},
    {"model_type": "llama", "rope_scaling": None, "num_key_value_heads": None, "tie_word_embeddings": True},
    {"model_type": "mistral", "sliding_window": None, "head_dim": 64},
    {"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False},
    {"model_type": "qwen2", "use_sliding_window": True},
    {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": {"type": "yarn", "rope_type": "yarn", **YARN}},
    {"model_type": "qwen3", "hidden_size": 1024, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    {"model_type": "qwen3", "num_key_value_heads": None, "num_attention_heads": 16, "attention_bias": True},
]


def read(folder, values, **overrides):
    (folder / "config.json").write_text(json.dumps(values))
    return read_architecture(Config.read(folder, overrides))


@pytest.mark.parametrize("values", CONFIGS, ids=json.dumps)
def test_defaults_and_both_spellings_are_read_as_transformers_reads_them(values, tmp_path):
    ours = read(tmp_path, values)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    assert ours.tensor_shapes() == {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    assert ours.rope == {key: value for key, value in theirs.rope_parameters.items() if key != "type"}
    window = getattr(theirs, "sliding_window", None)
    assert ours.windows == tuple(getattr(layer.self_attn, "sliding_window", window) for layer in model.model.layers)
    assert (ours.norm_eps, ours.heads) == (theirs.rms_norm_eps, theirs.num_attention_heads)
    assert ours.max_positions == theirs.max_position_embeddings * theirs.rope_parameters.get("factor", 1) ** (
        ours.rope["rope_type"] == "yarn"
    )
    theirs.save_pretrained(tmp_path)
    assert read_architecture(Config.read(tmp_path, {})) == ours


def test_an_override_in_one_spelling_replaces_the_other(tmp_path):
    new = {"model_type": "qwen2", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    old = {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}}
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, **YARN}
    assert read(tmp_path, new, rope_scaling={"type": "yarn", **YARN}).rope == yarn
    assert read(tmp_path, old, rope_parameters={"rope_type": "yarn", **YARN}).rope == yarn
    assert read(tmp_path, new, rope_theta=5).rope["rope_theta"] == 5
    assert read(tmp_path, old, rope_scaling=None).rope["rope_type"] == "default"


@pytest.mark.parametrize("key", ["max_positon_embeddings", "eos_token_id"])
def test_an_override_that_would_change_nothing_is_refused(tmp_path, key):
    with pytest.raises(ModelError, match=key):
        read(tmp_path, {"model_type": "llama"}, **{key: 5})


def test_yarn_does_not_stretch_a_context_that_is_already_stretched(tmp_path):
    values = {"model_type": "qwen2", "max_position_embeddings": 131072, "rope_scaling": {"type": "yarn", **YARN}}
    assert read(tmp_path, values).max_positions == 131072


def test_mistral_honours_layer_types(tmp_path):
    values = {"model_type": "mistral", "num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    assert read(tmp_path, values).windows == (None, 4096)


def test_the_benchmark_shape_has_the_parameters_of_llama_8b():
    architecture = read_architecture(Config.read(Path(__file__).parents[2] / "bench/shapes/llama-3.1-8b", {}))
    assert sum(torch.Size(shape).numel() for shape in architecture.tensor_shapes().values()) == 8_030_261_248


def test_any_json_value_is_read_or_refused_in_one_line(tmp_path):
    rng = random.Random(0)
    keys = {key for family in FAMILIES for key in transformers.AutoConfig.for_model(family).to_dict()}
    keys = sorted(keys | {"rope_scaling", "rope_theta"})
    values = [None, True, 0, -1, 2, 10**400, 0.5, float("nan"), "", "a\nb", [], [[]], {}, {"type": []}]
    values += [{"type": "yarn", "factor": value} for value in values]
    refusals = 0
    for _ in range(2000):
        overrides = {rng.choice(keys): rng.choice(values) for _ in range(2)}
        try:
            read(tmp_path, {"model_type": rng.choice(FAMILIES)} | overrides)
        except ModelError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert 200 < refusals < 1800
