"""Models of images and audio in an engine, against Transformers."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
import safetensors.torch
import torch

from baton.bench.speculation import Insistent
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine import media
from baton.engine.core.speculator import Speculator
from baton.engine.lending import tensors_in
from baton.engine.planning import architecture_of, check_architecture, check_checkpoint, step_bytes
from baton.engine.speculation.choice import ShadowDrafter
from baton.models.config import ModelError
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO
from tests.engine.media_engine import MediaEngine
from tests.models.adapters import peft_adapter
from tests.models.drive import load
from tests.models.heads import Eagle
from tests.models.narrow import save_in_blocks
from tests.models.ranks import load_ranks
from tests.models.tiny import tiny_model
from tests.models.tiny_media import FAMILIES, media_prompt, tiny_media_model

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A family's folder, its model in Transformers, and that in Baton."""

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, tiny_media_model(family, folder), load(folder)

    return make


def mixed_prompts(reference):
    """Items of several shapes, two in one prompt, one at a prompt's start, and text beside them."""
    shapes = [(5, (3, 7), 4, (6, 2), 9), (30,), ((5, 5), 2), (19, (1, 2), 1)]
    return [media_prompt(reference, *parts, seed=seed) for seed, parts in enumerate(shapes)]


def assert_serves(loaded, reference, chunk=11, tolerance=2e-4, **fields):
    engine = MediaEngine(loaded, chunk)
    for reply in engine.generate(mixed_prompts(reference), 4, **fields):
        reply.assert_matches(reference, tolerance)
    assert any(plan.encoded and len(plan.spans) > len(plan.embedded) for plan in engine.plans)


@each_family
@pytest.mark.parametrize("chunk", [256, 7])
def test_mixed_batches_equal_transformers_wherever_chunks_cut_the_media(made, family, chunk):
    _, reference, loaded = made(family)
    assert_serves(loaded, reference, chunk)


@each_family
def test_a_second_question_skips_the_encoder_and_another_item_misses(made, family):
    _, reference, loaded = made(family)
    engine, first = MediaEngine(loaded), media_prompt(reference, 5, (6, 5), 4)
    second = replace(first, tokens=[*first.tokens[:-4], 7, 8, 9])
    other = replace(media_prompt(reference, 5, (6, 5), 4, seed=1), tokens=first.tokens)
    runs = list(range(len(first.media[0].runs)))
    for prompt, fields, cached_tokens, encoded in [
        (first, {}, 0, runs),
        (second, {}, 32, []),  # though its last page begins inside the item
        (other, {}, 0, runs),
        (first, {"cache_namespace": "another tenant"}, 0, runs),
    ]:
        engine.encoded.clear()
        (reply,) = engine.generate([prompt], 3, **fields)
        reply.assert_matches(reference)
        assert (reply.sequence.cached_tokens, engine.encoded) == (cached_tokens, encoded)
    engine.encoders.forget()
    engine.encoded.clear()
    engine.generate([replace(first, tokens=[*first.tokens[:-4], 9])], 3)[0].assert_matches(reference)
    assert engine.encoded == runs[-1:]


def test_requests_share_an_encoding_and_little_outlives_them(made, monkeypatch):
    _, reference, loaded = made("qwen2_5_vl")
    monkeypatch.setattr(media, "MAX_TAILS_BYTES", 2 * 16 * 64 * 4)
    engine, first = MediaEngine(loaded), media_prompt(reference, 5, (6, 5), 4)
    for reply in engine.generate([first, replace(first, tokens=[9, *first.tokens[1:]])], 3):
        reply.assert_matches(reference)
    assert engine.encoded == [0]
    engine.generate([media_prompt(reference, (4, 5), 1, seed=seed) for seed in range(3)], 3)
    assert not engine.encoders._shared and len(engine.encoders._tails) == 2


@each_family
def test_a_retracted_request_is_computed_again_with_its_media(made, family):
    _, reference, loaded = made(family)
    prompts = [media_prompt(reference, 2, (4, 8), 8, seed=seed) for seed in range(2)]
    engine = MediaEngine(loaded, pages=7)
    replies = engine.generate(prompts, 60)
    younger = replies[1].sequence
    assert younger.retractions and sum(span.sequence is younger for p in engine.plans for _, span in p.embedded) == 2
    for reply in replies:
        reply.assert_matches(reference)


def test_text_goes_on_while_the_encoder_works_and_a_cancelled_item_is_skipped(made):
    _, reference, loaded = made("qwen3_vl")
    engine = MediaEngine(loaded)
    engine.may_encode.clear()
    waiting, cancelled = (engine.submit(media_prompt(reference, 3, (2, 3), 3, seed=seed), 3) for seed in range(2))
    text = engine.submit(media_prompt(reference, 20), 5)
    for _ in range(7):
        engine.step()
    text.assert_matches(reference)
    assert engine.encoders.busy and not engine.engine.busy
    assert loaded.stepper.axes.of_rows(1) is None and not any(plan.embedded for plan in engine.plans)
    engine.scheduler.end(cancelled.sequence.attempt)
    del engine._replies[cancelled.sequence.attempt], cancelled
    engine.may_encode.set()
    engine.finish()
    waiting.assert_matches(reference)
    engine.encoders._latest.result()
    assert engine.encoded == [0]


def spoiled(prompt, change):
    (item,) = prompt.media
    tensors = change(safetensors.torch.load(item.tensors))
    item.tensors = tensors if isinstance(tensors, bytes) else safetensors.torch.save(tensors)
    return prompt


@each_family
def test_bad_tensors_fail_only_their_request(made, family):
    _, reference, loaded = made(family)
    main, scale = ("features", "features") if family == "qwen2_audio" else ("pixels", "mean")
    changes = {
        "SafetensorError": lambda _: b"not a safetensors file",
        f"no tensor '{main}'": lambda tensors: {name: value for name, value in tensors.items() if name != main},
        "the model takes": lambda tensors: tensors | {main: tensors[main][:, 1:].clone()},
        "not finite": lambda tensors: tensors | {scale: tensors[scale] * torch.nan},
    }
    engine = MediaEngine(loaded)
    good = engine.submit(media_prompt(reference, 3, (4, 4), 3, seed=9), 3)
    prompts = [spoiled(media_prompt(reference, 20, (4, 4), 3, seed=n), each) for n, each in enumerate(changes.values())]
    for cause, reply in zip(changes, engine.generate(prompts, 3), strict=True):
        assert reply.error.startswith("media item 0 cannot be encoded") and cause in reply.error
    good.assert_matches(reference)
    assert engine.scheduler.pool.counts().in_use == 0
    # The same digest with sound tensors finds nothing of the failure.
    engine.generate([media_prompt(reference, 20, (4, 4), 3, seed=3)], 3)[0].assert_matches(reference)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda item: setattr(item, "kind", MEDIA_KIND_AUDIO), "which alone this model takes"),
        (lambda item: setattr(item.runs[0], "start", 9), "must lie in the prompt"),
        (lambda item: item.grid.append(1), "do not fill its grid"),
        (lambda item: item.ClearField("runs"), "do not fill its grid"),
    ],
)
def test_media_that_does_not_fit_its_prompt_is_refused_on_arrival(made, spoil, cause):
    _, reference, loaded = made("qwen2_5_vl")
    prompt = media_prompt(reference, 3, (2, 3), 3)
    spoil(prompt.media[0])
    with pytest.raises(ValueError, match=cause):
        MediaEngine(loaded).submit(prompt, 1)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_deterministic_results_ignore_batch_chunks_and_hits(made, family):
    folder, reference, _ = made(family)
    loaded, prompts = load(folder, deterministic=True), mixed_prompts(reference)
    engine = MediaEngine(loaded)
    alone, again = (engine.generate(prompts[:1], 4)[0] for _ in range(2))
    assert again.sequence.cached_tokens
    assert alone.samples == again.samples == MediaEngine(loaded, chunk=5).generate(prompts, 4)[0].samples


def test_deepstack_features_reach_every_rank(made):
    folder, reference, _ = made("qwen3_vl")
    assert_serves(load_ranks(folder, tp_size=2, pp_size=2), reference)


def test_a_first_stage_too_short_for_the_deepstack_is_refused(made):
    with pytest.raises(StartError, match="--pp-size must leave 2 layers"):
        load_ranks(made("qwen3_vl")[0], pp_size=4)


class Oracle:
    """Drafts the right reply, but for each fourth position."""

    def __init__(self, tokens):
        self.tokens = [token ^ (position % 4 == 0) for position, token in enumerate(tokens)]

    def grade(self, sequence):
        return 1

    def draft(self, orders):
        return [self.tokens[len(sequence.tokens) :][:count] for sequence, count in orders]


def test_drafts_are_verified_at_the_position_offset(made):
    _, reference, loaded = made("qwen2_5_vl")
    prompt, engine = media_prompt(reference, 3, (4, 5), 3), MediaEngine(loaded)
    (plain,) = engine.generate([prompt], 16)
    speculator = Speculator(Oracle(plain.sequence.tokens), 4, 8, lambda work: work[0], lambda: 0.0)
    engine.scheduler.speculator = speculator
    engine.generate([prompt], 16)[0].assert_matches(reference)
    assert 0 < speculator.accepted < speculator.drafted


@pytest.mark.parametrize(("family", "algorithm"), [("idefics3", "draft"), ("qwen3_vl", "draft"), ("qwen3_vl", "eagle")])
def test_a_drafter_that_reads_only_text_changes_no_token(made, family, algorithm, tmp_path):
    folder, reference, _ = made(family)
    text_model = tiny_model("qwen3", tmp_path / "draft", head_dim=reference.config.text_config.head_dim)
    Eagle(text_model, head_dim=text_model.config.head_dim).randomise().save(tmp_path / "eagle")
    loaded = load(folder, speculative_algorithm=algorithm, speculative_draft_model_path=str(tmp_path / algorithm))
    engine = MediaEngine(loaded, chunk=11)
    engine.scheduler.speculator = Insistent(ShadowDrafter(loaded), 2, 8)
    for reply in (replies := engine.generate(mixed_prompts(reference)[:2], 8)):
        reply.assert_matches(reference)
    assert replies[0].sequence.draft_tokens


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_an_adapter_of_the_language_model_equals_peft_and_one_of_the_encoder_is_refused(made, family, tmp_path):
    folder, reference, _ = made(family)
    loaded = load(folder, enable_lora=True)
    adapted = peft_adapter(reference, tmp_path / "text", target_modules=r".*(language|text)_model.*_proj")
    loaded.adapters.add(adapter := loaded.adapters.read(str(tmp_path / "text")))
    assert_serves(loaded, adapted.base_model.model, adapter=adapter.digest)
    peft_adapter(reference, tmp_path / "all", target_modules=["q_proj", "qkv"])
    with pytest.raises(ModelError, match=r"visual|vision_model|audio_tower"):
        loaded.adapters.read(str(tmp_path / "all"))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_audio"])
def test_an_update_changes_the_encoder_too(made, family, tmp_path):
    loaded, trained = load(made(family)[0]), tiny_media_model(family, tmp_path, seed=1)
    loaded.weights.apply(loaded.weights.stage_folder(tmp_path))
    assert_serves(loaded, trained)
    assert loaded.weights.digest() == load(tmp_path).weights.digest()
    activation = "activation_function" if family == "qwen2_audio" else "hidden_act"
    tiny_media_model(family, tmp_path, encoder={activation: "relu"})
    with pytest.raises(ModelError, match=r"holds another model.*relu"):
        loaded.weights.stage_folder(tmp_path)


@each_family
def test_bfloat16_stays_near_transformers(made, family):
    (folder, reference, _), most = made(family), 0.15
    replies = MediaEngine(load(folder, dtype="bfloat16"), chunk=11).generate(mixed_prompts(reference), 4)
    assert all(reply.errors(reference).abs().mean() < most for reply in replies)
    other_media = replace(media_prompt(reference, 5, (3, 7), 4, (6, 2), 9, seed=1), tokens=replies[0].prompt.tokens)
    assert replace(replies[0], prompt=other_media).errors(reference).abs().mean() > most


def test_a_checkpoint_in_fp8_blocks_equals_transformers(tmp_path):
    """With a tied head, like the smaller published ones."""
    model_class = type(tiny_media_model("qwen3_vl", tmp_path, tie_word_embeddings=True))
    save_in_blocks(tmp_path, tmp_path / "wide")
    assert_serves(load(tmp_path), model_class.from_pretrained(tmp_path / "wide"), tolerance=2e-3)


@pytest.mark.gpu
@each_family
def test_graphs_keep_each_requests_axes(family, tmp_path):
    reference = tiny_media_model(family, tmp_path)
    loaded = load(tmp_path, device="cuda", dtype="float32", max_running_requests=4, chunked_prefill_size=64)
    engine = MediaEngine(loaded, chunk=11, max_running=4)
    with torch.backends.cudnn.flags(allow_tf32=False, enabled=True):
        replies = engine.generate(mixed_prompts(reference), 4)
        loaded.loan.release(kv_cache=False, weights=True)
        loaded.loan.resume(kv_cache=False, weights=True)
        for parts in [(40,), (3, (2, 9), 30)]:
            replies += engine.generate([media_prompt(reference, *parts, seed=9)], 4)
    for reply in replies:
        reply.assert_matches(reference, tolerance=5e-3)
    replayed = [plan for plan in engine.plans if plan.spans and not plan.embedded]
    assert all(map(loaded.runner._graphs.covers, replayed)) and {plan.mixed for plan in replayed} == {False, True}


def test_memory_is_planned_for_the_encoder_and_lent_with_it(made):
    folder, reference, loaded = made("qwen3_vl")
    settings = Settings(model=str(folder), device="cpu")
    assert check_checkpoint(settings) == sum(parameter.nbytes for parameter in reference.parameters())
    architecture, on_cpu = architecture_of(settings), (torch.float32, torch.device("cpu"))
    settings = replace(settings, max_running_requests=1, chunked_prefill_size=16)
    small, large = (step_bytes(settings, architecture, context, *on_cpu) for context in (1024, 2048))
    assert large - small > 1024 * 4 * 48 * 4  # the further patches' widest activation
    held = {tensor.data_ptr() for tensor in tensors_in(loaded.stepper.model)}
    modules = loaded.stepper.model.encoder.modules
    assert {tensor.data_ptr() for tensor in (*modules.parameters(), *modules.buffers())} <= held


def test_qwen2_5_vl_is_read_in_its_first_spelling(made, tmp_path):
    folder, reference, _ = made("qwen2_5_vl")
    config = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in config.pop("text_config").items() if key != "rope_parameters"}
    rope = {"rope_theta": 30.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    config["vision_config"]["in_chans"] = config["vision_config"].pop("in_channels")
    (tmp_path / "config.json").write_text(json.dumps(text | config | rope))
    shutil.copy(folder / "model.safetensors", tmp_path)
    loaded = load(tmp_path)
    assert_serves(loaded, reference)
    loaded.weights.stage_folder(folder).close()


def test_overrides_reach_the_language_model(made, tmp_path):
    folder = made("qwen3_vl")[0]
    rope = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 64, "mrope_section": [6, 5, 5]}
    reference = tiny_media_model("qwen3_vl", tmp_path, text={"rope_parameters": rope | {"rope_theta": 30.0}})
    assert_serves(load(folder, json_model_override_args=json.dumps({"rope_scaling": rope})), reference)
    for overrides, cause in [
        ({"rope_scaling": {"mrope_section": [1, 2, 3]}}, "add up to 16"),
        ({"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved"),
        ({"vision_config": {"depth": "deep"}}, "config of the model's encoder"),
        ({"depth": 2}, "would change nothing"),
    ]:
        with pytest.raises(StartError, match=cause):
            check_architecture(Settings(model=str(folder), json_model_override_args=json.dumps(overrides)))
