import json
import math
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save, save_file

from baton.cli.engine_bench import steps
from baton.cluster.errors import RequestError, StartError
from baton.engine.expert_record import ExpertRecord, expert_layers
from baton.models.config import Config, ModelError
from baton.models.integers import round_to_integers
from baton.models.registry import read_architecture
from tests.engine.test_runner import blas_settings  # noqa: F401
from tests.engine.updates.test_live import answers, apply, assert_same, upload
from tests.models.adapters import peft_adapter
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.mixtures import MIXTURES, choices_of, tiny_mixture
from tests.models.narrow import save_in_blocks
from tests.models.ranks import ThreadRanks, load_ranks
from tests.models.test_fp8 import rounded

PROMPTS = random_prompts(1, 16, 33, 90)
QWEN3_30B = json.loads((Path(__file__).parents[2] / "bench/shapes/qwen3-30b-a3b/config.json").read_text())
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.fixture(scope="module", params=MIXTURES)
def mixture(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, tiny_mixture(request.param, folder)


def test_mixed_and_chunked_batches_match_transformers(mixture):
    replies = generate(load(mixture[0]), PROMPTS, new_tokens=8, chunk=13)
    assert_matches(mixture[1], replies)
    assert len({token for reply in replies for token in reply.tokens}) > 10


def test_some_layers_may_be_dense_and_weights_unnormalised(tmp_path):
    switches = {"decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False, "attention_bias": True}
    reference = tiny_mixture("qwen3_moe", tmp_path, num_hidden_layers=4, **switches)
    loaded = load(tmp_path)
    assert [each.layer for each in loaded.experts.layers] == [1]
    assert_matches(reference, generate(loaded, PROMPTS[1:3], 3))


def test_stacked_checkpoints_give_the_same_model(mixture, tmp_path):
    mixture[1].save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    stacked, published = load(tmp_path), load(mixture[0])
    assert_same(stacked, published)
    assert load_ranks(tmp_path, tp_size=4, ep_size=2).weights_digest == published.weights_digest


@pytest.mark.gpu
def test_the_gpu_matches_transformers(mixture):
    loaded = load(mixture[0], device="cuda", dtype="float32")
    assert_matches(mixture[1], generate(loaded, PROMPTS, 8) + generate(loaded, PROMPTS[:1], 8), 1e-3)


@pytest.mark.usefixtures("blas_settings")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_deterministic_answers_ignore_chunks_and_batches(mixture, device):
    loaded = load(mixture[0], device=device, deterministic=True)
    together = generate(loaded, PROMPTS, 4)
    for prompt, reply in zip(PROMPTS, together, strict=True):
        assert generate(loaded, [prompt], 4, chunk=7)[0].samples == reply.samples


@pytest.mark.parametrize(("tp", "ep", "pp"), [(2, 1, 1), (2, 2, 1), (4, 2, 2)])
def test_ranks_match_transformers_and_count_each_token_once(mixture, tp, ep, pp):
    ranks = ThreadRanks(mixture[0], tp_size=tp, ep_size=ep, pp_size=pp)
    leader = ranks.shares[0]
    record = ExpertRecord(expert_layers(leader.model), leader.weights.shard, ranks.loaded.on_step_thread)
    record.start()
    [reply] = generate(ranks.loaded, PROMPTS[2:3], 4)
    assert_matches(mixture[1], [reply])
    counts = choices_of(mixture[1], reply.sequence.tokens[:-1], len(PROMPTS[2]))
    assert record.dump() == {"recording": True, "layers": [0, 1], "counts": counts}


def test_a_record_holds_what_came_between_its_start_and_stop(mixture):
    loaded = load(mixture[0])
    for call in (loaded.experts.stop, loaded.experts.dump):
        with pytest.raises(RequestError, match="record"):
            call()
    for prompt in PROMPTS[1:3]:
        loaded.experts.start()
        generate(loaded, [prompt], 1)
        loaded.experts.stop()
        generate(loaded, PROMPTS[:1], 2)
        assert loaded.experts.dump()["counts"] == choices_of(mixture[1], prompt, len(prompt))


@pytest.mark.parametrize("quantization", ["int8", "int4", "blocks"])
def test_narrow_experts_match_transformers_with_the_same_numbers(mixture, quantization, tmp_path):
    folder, wide, flags = tmp_path / "narrow", tmp_path / "wide", {}
    mixture[1].save_pretrained(folder)
    if quantization == "blocks":
        save_in_blocks(folder, wide)
    reference = transformers.AutoModelForCausalLM.from_pretrained(wide if quantization == "blocks" else folder)
    if quantization != "blocks":
        flags = {"quantization": quantization}
        for name, tensor in reference.state_dict().items():
            if "_proj" in name:
                tensor.copy_(round_to_integers(tensor.flatten(0, -2), quantization)[:].view_as(tensor))
    loaded = load(folder, **flags)
    assert loaded.experts.layers[0].expert_bytes < 0.3 * load(mixture[0]).experts.layers[0].expert_bytes
    for each in (loaded, load_ranks(folder, tp_size=2, ep_size=2, **flags)):
        assert_matches(reference, generate(each, PROMPTS[1:3], 3), 1e-3)
    read = torch.frombuffer(bytearray(loaded.weights.read(EXPERT, 5).data), dtype=torch.float32)
    up = reference.model.layers[1].mlp.experts.gate_up_proj[3].chunk(2)[1]
    torch.testing.assert_close(read, up[:5].flatten())


def test_stacks_may_be_in_scaled_blocks(tmp_path):
    tiny_mixture("qwen3_moe", tmp_path)
    save_in_blocks(tmp_path, tmp_path / "wide")
    expected, tensors = answers(load(tmp_path)), load_file(tmp_path / "model.safetensors")
    for layer, kind, parts in product((0, 1), ("", "_scale_inv"), (("gate", "up"), ("down",))):
        prefix = f"model.layers.{layer}.mlp.experts"
        own = [tensors.pop(f"{prefix}.{expert}.{part}_proj.weight{kind}") for expert in range(12) for part in parts]
        tensors[f"{prefix}.{'_'.join(parts)}_proj{kind}"] = torch.cat(own).unflatten(0, (12, -1))
    save_file(tensors, tmp_path / "model.safetensors")
    assert answers(load(tmp_path)) == expected


def test_fp8_experts_match_transformers_with_the_same_numbers(mixture, tmp_path):
    """Attention stays wide here, since in FP8 its inputs are rounded too."""
    mixture[1].save_pretrained(tmp_path)
    reference, tensors = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), {}
    for name, tensor in reference.state_dict().items():
        if ".experts." in name:
            tensor.copy_(rounded(tensor))
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if ".experts." in name:
            scale = tensors[f"{name}_scale"] = tensor.abs().amax(1, keepdim=True) / 448
            tensor = (tensor / scale).to(torch.float8_e4m3fn)
        tensors[name] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(reference, generate(load(tmp_path), PROMPTS[1:3], 3), 1e-3)


@pytest.mark.parametrize("flags", [{}, {"quantization": "fp8"}, {"tp_size": 2, "ep_size": 2}], ids=str)
def test_updates_reach_the_experts_from_a_folder_and_from_a_trainers_stacks(mixture, flags):
    start = load_ranks if "tp_size" in flags else load
    started, parameters = start(mixture[0], **flags), save(dict(mixture[1].named_parameters()))
    for stage in (lambda each: each.weights.stage_folder(mixture[0]), lambda each: upload(each, [parameters])):
        updated = start(mixture[0], load_format="dummy", **flags)
        assert answers(updated) != answers(started)
        apply(updated, stage(updated))
        assert_same(updated, started)
    with pytest.raises(ModelError, match=r"a stack is \[experts, outputs, inputs\]"):
        upload(updated, [save({"model.layers.0.mlp.experts.down_proj": torch.zeros(4, 4)})])


def test_adapters_of_attention_match_peft_and_those_of_experts_are_refused(mixture, tmp_path):
    reference = peft_adapter(mixture[1], tmp_path / "a", target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    peft_adapter(mixture[1], tmp_path / "b", target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    loaded = load(mixture[0], enable_lora=True)
    loaded.adapters.add(adapter := loaded.adapters.read(str(tmp_path / "a")))
    adapted, plain = generate(loaded, PROMPTS[1:3], 3, adapters=[adapter.digest, ""])
    assert_matches(reference, [adapted])
    assert_matches(mixture[1], [plain])
    with pytest.raises(ModelError, match="target_parameters"):
        loaded.adapters.read(str(tmp_path / "b"))
    # As PEFT saved them while each expert was a module.
    factors = {f"base_model.model.{EXPERT}".replace("weight", f"lora_{side}.weight"): torch.ones(8, 8) for side in "AB"}
    save_file(factors, tmp_path / "a" / "adapter_model.safetensors")
    with pytest.raises(ModelError, match="adapters of experts"):
        loaded.adapters.read(str(tmp_path / "a"))


def test_the_step_limit_counts_the_experts_that_were_touched(tmp_path, monkeypatch):
    tiny_mixture("qwen3_moe", tmp_path)
    monkeypatch.setattr("baton.bench.steps.DECODE_STEPS", 6)
    for limit in ("copy_bandwidth", "matmul_rate"):  # a byte a millisecond
        monkeypatch.setattr(f"baton.bench.steps.{limit}", lambda *args: 1e3)
    flags = ["--device=cpu", "--threads=1", "--kv-tokens=2048", "--load-format=dummy", "--cases=1x10,32x10"]
    _, one, many = (line.split() for line in CliRunner().invoke(steps, [str(tmp_path), *flags]).stdout.splitlines())
    assert one[-6:-2] == ["3.0", "of", "12", "experts"] and float(many[-6]) > 11
    experts_bytes, kv_bytes = 2 * (float(many[-6]) - 3) * 3 * 64 * 64 * 4, 31 * 16 * 2 * 2 * 2 * 32 * 4
    assert float(many[7]) - float(one[7]) == pytest.approx(experts_bytes + kv_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("config", "parameters"), [(QWEN3_30B, 30_532_122_624), ({"model_type": "mixtral"}, 46_702_792_704)]
)
def test_the_published_shapes_have_the_published_sizes(config, parameters):
    assert sum(map(math.prod, read_architecture(Config(config)).tensor_shapes().values())) == parameters


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_experts", 0), ("num_experts", 10**9), ("num_experts_per_tok", 33), ("mlp_only_layers", "0")],
)
def test_a_bad_config_is_refused(key, value):
    with pytest.raises(ModelError, match=key):
        read_architecture(Config(QWEN3_30B | {key: value}))


def test_groups_of_ranks_must_divide_the_experts(tmp_path):
    tiny_mixture("mixtral", tmp_path, num_local_experts=3)
    with pytest.raises(StartError, match="--ep-size 2 must divide the model's 3 experts"):
        load_ranks(tmp_path, tp_size=2, ep_size=2)
