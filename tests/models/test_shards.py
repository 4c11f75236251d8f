"""A model that is spread over ranks, against Transformers, PEFT and the same model on one rank."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save, save_file

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine import planning
from baton.engine.lending import move_in_place, tensors_in
from baton.engine.updates import spread
from tests.engine.test_runner import blas_settings  # noqa: F401
from tests.engine.updates.test_live import apply, upload
from tests.models.adapters import peft_adapter
from tests.models.drive import SMALL, assert_matches, generate, load, random_prompts
from tests.models.mixtures import tiny_mixture
from tests.models.narrow import quantised_by_torchao, save_in_blocks
from tests.models.ranks import ThreadRanks, load_ranks
from tests.models.test_fp8 import CONFIGS, errors, round_layers, save_as_fp8
from tests.models.tiny import tiny_model

PROMPTS = random_prompts(1, 17, 30)
# With two KV heads, four ranks outnumber them. Three layers do not split evenly.
LAYOUTS = [{"tp_size": 2}, {"tp_size": 4}, {"pp_size": 3}, {"tp_size": 2, "pp_size": 2}]
BOTH = LAYOUTS[-1]
BIASED = {"num_hidden_layers": 3, "attention_bias": True, "mlp_bias": True}
# A rank's inputs are whole groups of int4.
WIDE = {"hidden_size": 128, "intermediate_size": 256}
DOWN = "model.layers.0.mlp.down_proj.weight"


def replies(loaded, **options):
    return generate(loaded, PROMPTS, 3, chunk=13, **options)


def samples(loaded, **options):
    return [reply.samples for reply in replies(loaded, **options)]


def identity(loaded):
    """What two nodes must share to pair, and to agree after an update."""
    return loaded.weights_digest, loaded.number_format, loaded.page_shape, loaded.weights.digest()


def named(layout):
    return "-".join(f"{flag[:2]}{size}" for flag, size in layout.items())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_model("llama", folder, **BIASED)


@pytest.mark.parametrize("layout", LAYOUTS, ids=named)
def test_every_layout_matches_transformers_and_pairs_with_one_rank(llama, layout):
    folder, reference = llama
    loaded = load_ranks(folder, **layout)
    assert_matches(reference, replies(loaded))
    assert identity(loaded) == identity(load(folder))


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen2", {"tie_word_embeddings": True}), ("qwen3", {}), ("mistral", {"sliding_window": 8})],
    ids=["qwen2", "qwen3", "mistral"],
)
def test_each_dense_family_is_split_both_ways(family, config, tmp_path):
    reference = tiny_model(family, tmp_path, **config)
    loaded = load_ranks(tmp_path, **BOTH)
    assert_matches(reference, replies(loaded))
    assert identity(loaded) == identity(load(tmp_path))


@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"pp_size": 2}], ids=named)
def test_a_head_that_was_trained_apart_is_used_though_the_config_ties_it(layout, tmp_path):
    reference = tiny_model("llama", tmp_path)
    loaded = load_ranks(tmp_path, json_model_override_args='{"tie_word_embeddings": true}', **layout)
    assert_matches(reference, replies(loaded))
    assert identity(loaded) == identity(load(tmp_path))


def test_a_rank_holds_only_its_share(llama):
    shares, whole = ThreadRanks(llama[0], **BOTH).shares, load_file(llama[0] / "model.safetensors")
    for name, tensor in whole.items():
        held = sum(share.weights.places[name].size_bytes for share in shares if name in share.weights.places)
        assert held == tensor.nbytes or name.endswith("norm.weight"), name
    assert [share.pool.shape[:4] for share in shares] == [(layers, 128, 2, 1) for layers in (1, 1, 2, 2)]
    settings = Settings(model=str(llama[0]), **SMALL, **BOTH)
    assert planning.check_checkpoint(settings) == max(share.weights.size_bytes for share in shares)
    assert planning.forecast(settings, 0).pool_bytes == max(share.pool.nbytes for share in shares)


def test_ranks_share_a_hosts_memory_and_all_take_the_fullest_ones_pages(llama, monkeypatch):
    monkeypatch.setattr(planning, "host_memory_bytes", lambda: 2**25)
    flags = BOTH | {"kv_tokens": None, "max_running_requests": 64, "chunked_prefill_size": 16}
    shares = ThreadRanks(llama[0], **flags).shares
    assert len({share.pool.shape[1] for share in shares}) == 1
    assert 2**22 < sum(share.pool.nbytes + share.weights.size_bytes for share in shares) <= 2**23
    settings = Settings(model=str(llama[0]), **(SMALL | BOTH))
    with pytest.raises(StartError, match="free for each rank"):
        planning.forecast(settings, 2**23 + 1)
    assert planning.forecast(replace(settings, nnodes=2), 2**23 + 1).kv_tokens == SMALL["kv_tokens"]


def test_random_weights_do_not_depend_on_the_layout(llama):
    flags = {"load_format": "dummy", "dtype": "bfloat16"}
    assert identity(load_ranks(llama[0], **flags, **BOTH)) == identity(load(llama[0], **flags))


@pytest.mark.parametrize(
    ("model", "name"), [("llama", DOWN), ("mixture", "model.layers.0.block_sparse_moe.experts.3.w1.weight")]
)
def test_the_digest_sees_a_number_that_only_the_last_rank_holds(model, name, request, tmp_path):
    folder, _ = request.getfixturevalue(model)
    (tmp_path / "config.json").symlink_to(folder / "config.json")
    tensors = load_file(folder / "model.safetensors")
    tensors[name][-1, -1] += 1e-3
    save_file(tensors, tmp_path / "model.safetensors")
    assert load(tmp_path).weights_digest == load_ranks(tmp_path, **BOTH).weights_digest != load(folder).weights_digest


@pytest.mark.usefixtures("blas_settings")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("quantization", ["auto", "fp8", "int4"])
def test_deterministic_bits_do_not_depend_on_the_layout(device, quantization, tmp_path):
    peft_adapter(tiny_model("llama", tmp_path, **WIDE, **BIASED), tmp_path / "adapter")
    flags = {"device": device, "deterministic": True, "quantization": quantization, "enable_lora": True}
    results = []
    for layout in ({}, {"tp_size": 4}, BOTH):
        loaded = load_ranks(tmp_path, **flags, **layout)
        loaded.adapters.add(adapter := loaded.adapters.read(str(tmp_path / "adapter")))
        results.append((samples(loaded, adapters=["", adapter.digest, ""]), identity(loaded)))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_integer_weights_are_torchaos_on_any_rank(quantization, tmp_path):
    reference = tiny_model("qwen2", tmp_path, **WIDE)
    loaded = load_ranks(tmp_path, quantization=quantization, **BOTH)
    assert_matches(quantised_by_torchao(reference, quantization), replies(loaded))
    assert identity(loaded) == identity(load(tmp_path, quantization=quantization))


def test_block_scales_are_cut_with_their_weights(tmp_path):
    """A rank's one KV head is half a block."""
    tiny_model("qwen2", tmp_path, intermediate_size=128)
    save_in_blocks(tmp_path, tmp_path / "wide")
    loaded = load_ranks(tmp_path, **BOTH)
    assert_matches(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide"), replies(loaded))
    assert identity(loaded) == identity(load(tmp_path))
    with pytest.raises(StartError, match=r"o_proj.* among 4 ranks: its inputs share scales in groups of 32"):
        load_ranks(tmp_path, tp_size=4)


@pytest.mark.parametrize("stored", [False, True])
def test_fp8_weights_are_the_same_on_any_rank_which_scales_its_own_inputs(stored, tmp_path):
    reference = tiny_model("qwen2", tmp_path)
    if stored:
        save_as_fp8(tmp_path, CONFIGS["fp8"], by_row=False)
    for name, layer in reference.named_modules():
        if name.endswith(("o_proj", "down_proj")):  # each half of a row is rounded as if it were a row
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].unflatten(-1, (2, -1)))
    for name, layer in round_layers(reference, by_row=not stored).named_modules():
        if name.endswith(("o_proj", "down_proj")):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(-2))
    loaded = load_ranks(tmp_path, quantization="fp8", **BOTH)
    assert errors(reference, replies(loaded)).median() < 1e-4
    assert identity(loaded) == identity(load(tmp_path, quantization="fp8"))


@pytest.mark.parametrize("layout", [{"tp_size": 4}, BOTH], ids=named)
def test_adapters_match_peft_even_one_that_leaves_a_stage_alone(llama, layout, tmp_path):
    folder, base = llama
    options = [{}, {"r": 3, "target_modules": ["v_proj", "down_proj"], "layers_to_transform": 0}]
    references = [base, *(peft_adapter(base, tmp_path / str(i), i, **own) for i, own in enumerate(options))]
    ranks = ThreadRanks(folder, enable_lora=True, max_loras_per_batch=2, **layout)
    adapters, alone = ranks.loaded.adapters, load(folder, enable_lora=True).adapters
    for index in "01":
        adapters.add(adapters.read(str(tmp_path / index)))
    digests = [alone.read(str(tmp_path / index)).digest for index in "01"]
    adapters.set_pinned(digests[:1])
    for reference, reply in zip(references, replies(ranks.loaded, adapters=["", *digests]), strict=True):
        assert_matches(reference, [reply], 2e-4)
    assert alone.read_bytes(adapters.get(digests[0]).to_bytes()).digest == digests[0]
    adapters.drop(digests[1])
    assert all(digests[0] in share.adapters and digests[1] not in share.adapters for share in ranks.shares)


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        (BOTH, {"tie_word_embeddings": True}),
        ({"tp_size": 4, "quantization": "fp8"}, {}),
        ({"tp_size": 2, "deterministic": True}, BIASED),
    ],
    ids=["tied", "fp8", "deterministic"],
)
def test_an_update_reaches_every_rank_and_equals_a_start(flags, config, tmp_path, monkeypatch):
    monkeypatch.setattr(spread, "CALL_BYTES", 3000)
    tiny_model("llama", tmp_path, **config)
    updated, started = load_ranks(tmp_path, load_format="dummy", **flags), load_ranks(tmp_path, **flags)
    alone = load(tmp_path, load_format="dummy", **(flags | {"tp_size": 1, "pp_size": 1}))
    assert samples(updated) != samples(started)
    apply(updated, updated.weights.stage_folder(tmp_path))
    assert samples(updated) == samples(started)
    apply(alone, upload(alone, updated.weights.export(None)))
    assert alone.weights.digest() == started.weights.digest() == updated.weights.digest()
    for loaded in (updated, alone):
        apply(loaded, upload(loaded, [save({DOWN: -load_file(tmp_path / "model.safetensors")[DOWN]})]))
    assert updated.weights.read(DOWN, 9) == alone.weights.read(DOWN, 9) != started.weights.read(DOWN, 9)


def test_each_rank_answers_and_is_updated_without_the_memory_that_it_was_moved_from(llama):
    ranks = ThreadRanks(llama[0], dtype="bfloat16", **BOTH)
    expected, row = samples(ranks.loaded), ranks.loaded.weights.read(DOWN, 1)
    for share in ranks.shares:
        tensors = list(tensors_in(share.weight_holders))
        old_storages = [tensor.untyped_storage() for tensor in tensors]
        assert sum(storage.nbytes() for storage in old_storages) >= share.weights.size_bytes
        move_in_place(tensors, torch.device("cpu"))
        for storage in old_storages:
            storage.fill_(255)
    assert (samples(ranks.loaded), ranks.loaded.weights.read(DOWN, 1)) == (expected, row)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return folder, tiny_mixture("mixtral", folder)


@pytest.mark.parametrize("layout", [{"tp_size": 4}, {"tp_size": 4, "ep_size": 2}, BOTH | {"ep_size": 2}], ids=named)
def test_experts_are_updated_on_the_ranks_that_hold_them(mixture, layout):
    folder, reference = mixture
    assert identity(load_ranks(folder, **layout)) == identity(load(folder))
    loaded = load_ranks(folder, load_format="dummy", **layout)
    apply(loaded, loaded.weights.stage_folder(folder))
    assert_matches(reference, replies(loaded))


def test_deterministic_experts_pair_only_with_those_that_round_alike(mixture):
    folder, reference = mixture
    layouts = {}, {"pp_size": 2}, {"tp_size": 2}, {"tp_size": 2, "ep_size": 2}
    alone, staged, cut, spread_out = (load_ranks(folder, deterministic=True, **layout) for layout in layouts)
    assert (samples(staged), identity(staged)) == (samples(alone), identity(alone))
    assert len({loaded.number_format for loaded in (alone, cut, spread_out)}) == 3
    assert_matches(reference, replies(cut))
    with pytest.raises(StartError, match="--prefill-tp-size and --decode-tp-size must be equal"):
        planning.check_architecture(Settings(model=str(folder), deterministic=True, prefill_tp_size=2))


@pytest.mark.parametrize(
    ("flags", "overrides", "cause"),
    [
        ({"tp_size": 3}, {}, "--tp-size 3 must divide the model's 4 attention heads"),
        ({"tp_size": 6}, {"num_attention_heads": 12, "num_key_value_heads": 4}, "4 KV heads, or be a multiple"),
        ({"tp_size": 4}, {"intermediate_size": 110}, "--tp-size 4 must divide the model's 110 outputs of gate_proj"),
        ({"pp_size": 3}, {}, "--pp-size 3 is more than the model's 2 layers"),
        ({"tp_size": 2, "ep_size": 4}, {}, "--ep-size 4 must divide --tp-size 2"),
        ({"tp_size": 2, "ep_size": 2}, {"num_local_experts": 3}, "--ep-size 2 must divide the model's 3 experts"),
    ],
)
def test_a_count_that_does_not_divide_is_refused_from_the_config_alone(mixture, flags, overrides, cause, tmp_path):
    config = json.loads((mixture[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 16} | overrides))
    with pytest.raises(StartError, match=cause):
        planning.check_architecture(Settings(model=str(tmp_path), **flags))


def test_a_rank_refuses_an_encoder_by_the_flag(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(StartError, match="cannot use --pp-size 2 with an encoder"):
        load_ranks(tmp_path, pp_size=2, is_embedding=True)


def test_hosts_with_different_weights_are_refused(llama, tmp_path, monkeypatch):
    tensors = load_file(llama[0] / "model.safetensors")
    tensors["model.norm.weight"][3] += 1e-3
    save_file(tensors, tmp_path / "model.safetensors")
    folders = iter([llama[0], tmp_path])
    monkeypatch.setattr(planning, "_source", lambda _: next(folders))
    with pytest.raises(StartError, match=r"ranks 0 and 1 differ in 'model\.norm\.weight'"):
        load_ranks(llama[0], pp_size=2)


def test_expert_parallelism_is_refused_without_experts(llama):
    with pytest.raises(StartError, match="--ep-size 2: the model has no experts"):
        load_ranks(llama[0], tp_size=2, ep_size=2)
