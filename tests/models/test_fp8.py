"""FP8 against Transformers, whose layers and cache are made to round as FP8 does."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen2 import modeling_qwen2

from baton.cluster.errors import StartError
from tests.models.drive import generate, load, random_prompts
from tests.models.tiny import tiny_model

FP8 = torch.float8_e4m3fn
PROMPTS = random_prompts(1, 16, 33, 90)
FLOATS = {"type": "float", "num_bits": 8}
CONFIGS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    "fbgemm_fp8": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "group_0": {
                "weights": FLOATS | {"strategy": "channel"},
                "input_activations": FLOATS | {"strategy": "token"},
            }
        },
        "kv_cache_scheme": None,
    },
}


def split(x, by_row=True):
    scale = (x.abs().amax(-1, keepdim=True) if by_row else x.abs().max()) / 448
    return (x / scale).to(FP8), scale


def rounded(x, by_row=True):
    values, scale = split(x, by_row)
    return values.float() * scale


def round_layers(model, part="_proj", by_row=True):
    for name, layer in model.named_modules():
        if name.endswith("_proj") and part in name:
            layer.weight.copy_(rounded(layer.weight, by_row))
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


def save_as_fp8(folder, config, part="_proj", by_row=True):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight") and part in name]:
        tensors[name], tensors[f"{name}_scale"] = split(tensors[name], by_row)
        if config.get("activation_scheme") == "static":
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1)
    save_file(tensors, folder / "model.safetensors")
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"quantization_config": config}))


def errors(reference, replies):
    """Of each sampled row's top logprobs. A last bit can tip a rounding to 8 bits, so callers look at the median."""
    rows = []
    for reply in replies:
        logits = reference(torch.tensor([list(reply.sequence.tokens[:-1])])).logits[0]
        for sample, expected in zip(
            reply.samples, logits[reply.sequence.prompt_length - 1 :].log_softmax(-1), strict=True
        ):
            rows.append((torch.tensor(sample.top_logprobs) - expected[list(sample.top_tokens)]).abs().max())
    return torch.stack(rows)


def test_quantising_at_the_start_rounds_every_projection(tmp_path):
    reference = tiny_model("qwen2", tmp_path)
    loaded = load(tmp_path, quantization="fp8")
    replies = generate(loaded, PROMPTS, 8, chunk=13)
    assert errors(reference, replies).median() > 0.05
    assert errors(round_layers(reference), replies).median() < 1e-4
    assert loaded.number_format == "float32, fp8 products"


@pytest.mark.parametrize(
    ("method", "part", "by_row"),
    [("fp8", "_proj", False), ("fbgemm_fp8", "mlp", True), ("compressed-tensors", "_proj", True)],
)
def test_an_fp8_checkpoint_is_served_as_it_is_stored(method, part, by_row, tmp_path):
    reference = round_layers(tiny_model("qwen2", tmp_path), part, by_row)
    save_as_fp8(tmp_path, CONFIGS[method], part, by_row)
    assert errors(reference, generate(load(tmp_path), PROMPTS, 8)).median() < 1e-4


def test_an_fp8_cache_rounds_keys_and_values_and_takes_a_byte_each(tmp_path, monkeypatch):
    reference = tiny_model("qwen2", tmp_path)
    loaded = load(tmp_path, kv_cache_dtype="fp8")
    replies = generate(loaded, PROMPTS, 8, chunk=13)
    assert loaded.pool.itemsize == 1 and errors(reference, replies).median() > 0.01
    attend = modeling_qwen2.eager_attention_forward

    def attend_rounded(module, q, k, v, *rest, **options):
        return attend(module, q, k.to(FP8).float(), v.to(FP8).float(), *rest, **options)

    monkeypatch.setattr(modeling_qwen2, "eager_attention_forward", attend_rounded)
    reference.set_attn_implementation("eager")
    assert errors(reference, replies).median() < 1e-4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 100]}, "weight_block_size"),
        ({"config_groups": {"a": {"weights": FLOATS, "input_activations": None}}}, "input_activations"),
        (
            {"config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}, "input_activations": FLOATS}}},
            "8-bit floats",
        ),
        ({"kv_cache_scheme": FLOATS}, "kv_cache_scheme"),
    ],
)
def test_other_quantisations_are_refused_by_name(change, cause, tmp_path):
    tiny_model("llama", tmp_path)
    save_as_fp8(tmp_path, CONFIGS["compressed-tensors"] | change)
    with pytest.raises(StartError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(("scale", "cause"), [(None, "lack tensor"), (torch.ones(2, 2), "one for each of 64 rows")])
def test_a_missing_or_misshapen_scale_is_named(scale, cause, tmp_path):
    tiny_model("llama", tmp_path)
    save_as_fp8(tmp_path, CONFIGS["fp8"])
    tensors = load_file(tmp_path / "model.safetensors") | {"model.layers.1.mlp.down_proj.weight_scale": scale}
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, tmp_path / "model.safetensors"
    )
    with pytest.raises(StartError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("flag", ["attention_backend", "prefill_attention_backend", "decode_attention_backend"])
def test_a_cpu_refuses_a_gpus_attention_backend(flag, tmp_path):
    tiny_model("llama", tmp_path)
    with pytest.raises(StartError, match=f"--{flag.replace('_', '-')} triton: it needs a GPU"):
        load(tmp_path, **{flag: "triton"})


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}, {"quantization": "fp8", "deterministic": True}],
    ids=str,
)
def test_the_gpu_stays_as_near_transformers_as_the_cpu(settings, tmp_path):
    reference = tiny_model("qwen2", tmp_path)
    prompts = [*PROMPTS, *random_prompts(300)]
    on_cpu = errors(reference, generate(load(tmp_path, **settings), prompts, 12)).mean()
    assert (
        errors(reference, generate(load(tmp_path, device="cuda", **settings), prompts, 12)).mean() < 1.5 * on_cpu + 0.1
    )
