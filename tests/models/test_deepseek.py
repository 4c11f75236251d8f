import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.attention_choice import attention_libraries
from baton.kernels.attention_work import Geometry
from baton.models.config import Config, ModelError
from baton.models.registry import read_architecture
from tests.engine.test_runner import blas_settings  # noqa: F401
from tests.engine.updates.test_live import answers, apply, assert_same
from tests.models.adapters import peft_adapter
from tests.models.deepseeks import VARIANTS, tiny_deepseek
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.narrow import save_in_blocks
from tests.models.ranks import load_ranks

PROMPTS = random_prompts(1, 16, 33, 90)
V2_LITE = json.loads((Path(__file__).parents[2] / "bench/shapes/deepseek-v2-lite/config.json").read_text())
PUBLISHED_V3 = {
    "rope_theta": 10000,
    "rope_scaling": V2_LITE["rope_scaling"] | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "max_position_embeddings": 163840,
    "num_nextn_predict_layers": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "ep_size": 1,
}


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v3")
    return folder, tiny_deepseek("v3", folder)


def edit(folder, change_tensors, target=None):
    tensors, target = load_file(folder / "model.safetensors"), target or folder
    change_tensors(tensors)
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_text((folder / "config.json").read_text())


def mean_error(replies, expected):
    """Of the first token's best logprob. Rounding may change a token's experts, and later its history."""
    pairs = zip(replies, expected, strict=True)
    return sum(abs(a.samples[0].top_logprobs[0] - b.samples[0].top_logprobs[0]) for a, b in pairs) / len(replies)


@pytest.mark.parametrize("variant", VARIANTS)
def test_mixed_and_chunked_batches_match_transformers(variant, tmp_path):
    reference = tiny_deepseek(variant, tmp_path)
    loaded = load(tmp_path)
    assert loaded.pool.shape[2:] == (1, 1, 16, reference.config.kv_lora_rank + 16)
    replies = generate(loaded, PROMPTS, new_tokens=8, chunk=13)
    assert_matches(reference, replies)
    assert len({token for reply in replies for token in reply.tokens}) > 10


@pytest.mark.gpu
def test_the_gpu_matches_transformers(tmp_path):
    reference = tiny_deepseek("v3", tmp_path)
    loaded = load(tmp_path, device="cuda", dtype="float32", chunked_prefill_size=1024)
    assert_matches(reference, generate(loaded, [*PROMPTS, *random_prompts(900)], 8, chunk=600), 1e-3)


@pytest.mark.usefixtures("blas_settings")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_deterministic_answers_ignore_chunks_and_batches(v3, device):
    loaded = load(v3[0], device=device, deterministic=True)
    together = generate(loaded, PROMPTS, 4)
    for prompt, reply in zip(PROMPTS, together, strict=True):
        assert generate(loaded, [prompt], 4, chunk=7)[0].samples == reply.samples
    # As after a failover, where what was decoded is prefilled.
    assert generate(loaded, [PROMPTS[2] + together[2].tokens[:3]], 1)[0].samples == together[2].samples[3:]
    if device == "cpu":
        assert_matches(v3[1], together)


@pytest.mark.parametrize("variant", ["v2-lite", "v3 with every switch"])
@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"tp_size": 2, "ep_size": 2, "pp_size": 2}], ids=str)
def test_ranks_share_the_heads_and_each_hold_the_whole_latent(variant, layout, tmp_path):
    reference = tiny_deepseek(variant, tmp_path)
    assert_matches(reference, generate(load_ranks(tmp_path, **layout), PROMPTS[1:3], 3))


@pytest.mark.parametrize(
    "flags", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8_e4m3"}, {"quantization": "fp8"}], ids=str
)
def test_narrow_numbers_stay_near(v3, flags):
    prompts = random_prompts(*range(5, 13))
    error = mean_error(generate(load(v3[0], **flags), prompts, 2), generate(load(v3[0]), prompts, 2))
    assert 0 < error < 0.4


@pytest.mark.parametrize("flags", [{}, {"quantization": "fp8"}], ids=str)
def test_an_update_reaches_the_absorbed_weights(v3, flags):
    updated, started = load(v3[0], load_format="dummy", **flags), load(v3[0], **flags)
    assert answers(updated) != answers(started)
    apply(updated, updated.weights.stage_folder(v3[0]))
    assert_same(updated, started)


@pytest.mark.parametrize("variant", ["v2-lite", "v3"])
def test_adapters_match_peft_and_may_not_change_the_expansion(variant, tmp_path):
    base = tiny_deepseek(variant, tmp_path)
    reference = peft_adapter(base, tmp_path / "a", target_modules=r".*attn\.(q|q_a|q_b|kv_a|o)_proj(_with_mqa)?")
    peft_adapter(base, tmp_path / "b", target_modules=["kv_b_proj"])
    loaded = load(tmp_path, enable_lora=True)
    loaded.adapters.add(adapter := loaded.adapters.read(str(tmp_path / "a")))
    adapted, plain = generate(loaded, PROMPTS[1:3], 3, adapters=[adapter.digest, ""])
    assert_matches(reference, [adapted])
    assert_matches(base, [plain])
    with pytest.raises(ModelError, match="kv_b_proj"):
        loaded.adapters.read(str(tmp_path / "b"))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_integer_weights_match_transformers_with_the_same_numbers(quantization, tmp_path):
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size", "q_lora_rank"), 64)
    tiny_deepseek("v3", tmp_path, num_hidden_layers=2, n_routed_experts=8, **sizes)
    loaded, rounded = load(tmp_path, quantization=quantization), set()

    def read_back(tensors):
        for name, tensor in tensors.items():
            held = bytearray(loaded.weights.read(name, len(tensor)).data)
            tensors[name] = torch.frombuffer(held, dtype=tensor.dtype).view(tensor.shape)
            rounded.update([] if torch.equal(tensors[name], tensor) else [name.split(".")[-2]])

    replies = generate(loaded, PROMPTS, 4, chunk=13)
    (wide := tmp_path / "wide").mkdir()
    edit(tmp_path, read_back, wide)
    assert rounded == {"kv_a_proj_with_mqa", *(f"{name}_proj" for name in ("q_a", "q_b", "o", "gate", "up", "down"))}
    assert_matches(transformers.AutoModelForCausalLM.from_pretrained(wide), replies)


def test_v3_is_served_as_it_is_published(tmp_path):
    """In block-scaled FP8, with a prediction layer after the model's own, and with the old spelling of YaRN."""
    folder = tmp_path / "fp8"
    tiny_deepseek("v3", folder, moe_intermediate_size=64, intermediate_size=128)
    config = json.loads((folder / "config.json").read_text())
    for key in ("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim", "num_mtp_layers"):
        config.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config | PUBLISHED_V3))
    edit(folder, lambda tensors: tensors.update({"model.layers.3.eh_proj.weight": torch.ones(64, 128)}))
    save_in_blocks(folder, tmp_path / "wide")
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide")
    loaded = load(folder)
    assert loaded.number_format == "float32, fp8 blocks weights"
    assert_matches(reference, generate(loaded, PROMPTS, 4, chunk=13))
    assert_matches(reference, generate(load_ranks(folder, tp_size=2), PROMPTS[1:2], 2))
    with pytest.raises(StartError, match=r"model\.layers\.3\.eh_proj"):
        load(folder, json_model_override_args='{"num_nextn_predict_layers": 0}')


@pytest.mark.parametrize(
    ("config", "parameters"), [(V2_LITE, 15_706_484_224), ({"model_type": "deepseek_v3"}, 671_026_419_200)]
)
def test_the_published_shapes_have_the_published_sizes(config, parameters):
    architecture = read_architecture(Config(config))
    assert sum(map(math.prod, architecture.tensor_shapes().values())) == parameters
    assert architecture.page_shape(16) == (1, 1, 16, 576)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kv_lora_rank", 1024),
        ("qk_rope_head_dim", 7),
        ("q_lora_rank", 0),
        ("scoring_func", "sigmoid"),
        ("topk_method", "noaux_tc"),
        ("norm_topk_prob", True),
        ("moe_layer_freq", 2),
        ("mlp_bias", True),
    ],
)
def test_a_config_that_would_be_served_wrongly_is_refused(key, value):
    with pytest.raises(ModelError, match=key):
        read_architecture(Config(V2_LITE | {key: value}))


def test_flashinfer_is_refused():
    geometry = Geometry(16, 1, 576, 16, torch.bfloat16, exact=False, latent=True)
    with pytest.raises(StartError, match=r"--attention-backend flashinfer: .* latent attention"):
        attention_libraries(Settings(attention_backend="flashinfer"), geometry, torch.device("cuda"), 4096, None)
