"""int8, int4 and block-scaled FP8 weights, against torchao and Transformers."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from baton.cluster.errors import StartError
from baton.models.config import ModelError
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.heads import edit_config
from tests.models.narrow import quantised_by_torchao, save_in_blocks
from tests.models.tiny import tiny_model

PROMPTS = random_prompts(1, 16, 33, 90)
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_integer_weights_are_torchaos(quantization, tmp_path):
    reference = tiny_model("qwen2", tmp_path, intermediate_size=192)
    loaded = load(tmp_path, quantization=quantization)
    replies = generate(loaded, PROMPTS, 8, chunk=13)
    with pytest.raises(AssertionError):
        assert_matches(reference, replies, 1e-2, greedy=False)
    assert_matches(quantised_by_torchao(reference, quantization), replies)
    assert loaded.number_format == f"float32, {quantization} weights"
    assert loaded.weight_bytes < load(tmp_path).weight_bytes / 2
    assert loaded.weights.read(DOWN, 0).data == reference.get_parameter(DOWN).dequantize().numpy().tobytes()
    with pytest.raises(ModelError, match=f"weights in {quantization} cannot be updated"):
        loaded.weights.stage_folder(tmp_path)


@pytest.fixture
def blocks(tmp_path):
    """Its MLP ends in half a block."""
    tiny_model("qwen2", tmp_path)
    save_in_blocks(tmp_path, tmp_path / "wide")
    return tmp_path


def test_a_block_scaled_checkpoint_is_served_as_it_is_stored(blocks):
    loaded = load(blocks)
    assert_matches(transformers.AutoModelForCausalLM.from_pretrained(blocks / "wide"), generate(loaded, PROMPTS, 8, 13))
    assert loaded.number_format == "float32, fp8 blocks weights"


@pytest.mark.parametrize("method", [{"weight_block_size": None, "activation_scheme": "static"}, {"scale_fmt": "ue8m0"}])
def test_the_other_scales_that_transformers_saves_are_served(method, tmp_path):
    """One number for a whole tensor, beside one for its inputs; or powers of two in a byte each."""
    reference = tiny_model("llama", tmp_path)
    config = transformers.FineGrainedFP8Config(**{"weight_block_size": (16, 16)} | method)
    quantise = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= quantise({name: tensors[name]})
        values, scales = tensors[name].float(), tensors[f"{name}_scale_inv"]
        spread = torch.ones(len(values) // len(scales), values.shape[1] // scales.shape[1])
        reference.get_parameter(name).copy_(values * scales.float().kron(spread))
        if config.weight_block_size is None:  # as its layers hold them
            tensors[f"{name}_scale_inv"] = scales.squeeze()
            tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=config.to_dict())
    assert_matches(reference, generate(load(tmp_path), PROMPTS[:2], 2))


def test_random_weights_for_a_config_with_blocks_take_the_same_kernels_and_bytes(blocks):
    stored, random = load(blocks), load(blocks, load_format="dummy")
    assert random.number_format == stored.number_format and random.weights_digest != stored.weights_digest
    assert random.stepper.model.layers[0][1].down._linear.weight_bytes == (
        stored.stepper.model.layers[0][1].down._linear.weight_bytes
    )


def test_nodes_whose_block_scales_differ_do_not_pair(blocks):
    digest, tensors = load(blocks).weights_digest, load_file(blocks / "model.safetensors")
    tensors[f"{DOWN}_scale_inv"][1, 2] *= 1.5
    save_file(tensors, blocks / "model.safetensors")
    assert load(blocks).weights_digest != digest


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        (None, "lack tensor '.*down_proj.weight_scale_inv'"),
        (torch.ones(2, 3), "a float for each block of"),
        (torch.ones(8), "a float for each block of"),
    ],
)
def test_missing_or_misshapen_block_scales_are_refused(scales, cause, blocks):
    tensors = load_file(blocks / "model.safetensors") | {f"{DOWN}_scale_inv": scales}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, blocks / "model.safetensors")
    with pytest.raises(StartError, match=cause):
        load(blocks)


def test_what_cannot_be_rounded_to_integers_is_refused(blocks):
    with pytest.raises(StartError, match="int8: the checkpoint is in FP8 already"):
        load(blocks, quantization="int8")
    with pytest.raises(StartError, match=r"int4 needs a multiple of 64 inputs, and .*down_proj.* has 112"):
        load(blocks / "wide", quantization="int4")
