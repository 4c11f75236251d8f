import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.engine import Engine
from baton.engine.lora_flags import PROJECTIONS
from baton.engine.planning import forecast
from baton.models.config import ModelError
from baton.proto.node_pb2 import POOLING_MEAN, Job
from tests.engine.test_runner import blas_settings  # noqa: F401
from tests.models.adapters import peft_adapter
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The following rank_pattern keys")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OPTIONS = [
    {"r": 64, "lora_alpha": 32, "target_modules": list(PROJECTIONS)},
    {"r": 5, "use_rslora": True, "target_modules": ["v_proj", "up_proj"], "layers_to_transform": 1},
    {
        "target_modules": r".*\.(k|o|gate|down)_proj",
        "exclude_modules": ["layers.1.mlp.gate_proj"],
        # The first that matches counts, and a match starts at a dot.
        "rank_pattern": {"^model.layers.0.mlp.down_proj": 17, "down_proj": 3, "proj": 30},
        "alpha_pattern": {r"1\.self_attn\..*": 3.5, "k_proj": 40},
    },
]
FIRST_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with the model and adapters 0 to 2, and the references: the base model first."""
    folder = tmp_path_factory.mktemp("lora")
    base = tiny_model("qwen2", folder)
    return folder, [base, *(peft_adapter(base, folder / str(i), i, **options) for i, options in enumerate(OPTIONS))]


def with_adapters(folder, **flags):
    loaded = load(folder, enable_lora=True, **flags)
    adapters = [loaded.adapters.read(str(folder / str(index))) for index in range(len(OPTIONS))]
    for adapter in adapters:
        loaded.adapters.add(adapter)
    return loaded, ["", *(adapter.digest for adapter in adapters)]


@pytest.fixture(scope="module")
def adapters(made):
    return load(made[0], enable_lora=True).adapters


def edited(made, folder, config=(), tensors=lambda tensors: tensors):
    """A copy of the first adapter."""
    values = json.loads((made[0] / "0/adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(values | dict(config)))
    save_file(tensors(load_file(made[0] / "0/adapter_model.safetensors")), folder / "adapter_model.safetensors")
    return str(folder)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float16", 0.08)])
def test_a_batch_of_the_base_model_and_three_adapters_matches_peft(made, device, dtype, tolerance):
    loaded, digests = with_adapters(made[0], device=device, dtype=dtype, threads=2)
    replies = generate(loaded, random_prompts(9, 40, 1, 21, 3), 5, chunk=24, adapters=[*digests, digests[1]])
    for reference, reply in zip([*made[1], made[1][1]], replies, strict=True):
        assert_matches(reference, [reply], tolerance, greedy=dtype == "float32")
    for reply in replies[1:]:
        with pytest.raises(AssertionError):
            assert_matches(made[1][0], [reply], tolerance, greedy=False)


@pytest.mark.usefixtures("blas_settings")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantization", ["auto", "fp8"])
def test_deterministic_rows_ignore_batch_chunks_slot_and_other_rows_adapters(made, device, quantization):
    flags = {"device": device, "deterministic": True, "quantization": quantization, "chunked_prefill_size": 2048}
    loaded, (_, a, b, c) = with_adapters(made[0], max_loras_per_batch=3, threads=2, kv_tokens=4096, **flags)
    prompt, short, long = random_prompts(40, 3, 1100)
    (alone,) = generate(loaded, [prompt], 4, adapters=[a])
    (base,) = generate(load(made[0], **flags), [prompt], 4)
    assert base.samples != alone.samples
    for seed, (chunk, other) in enumerate([(1, short), (7, short), (600, long), (2048, long)]):
        for digest in (a, b, c):
            loaded.adapters.slots.forget(digest)
        replies = generate(loaded, [prompt, prompt, other, short, short], 4, chunk, seed, [a, "", c, b, a])
        assert (replies[0].samples, replies[1].samples) == (alone.samples, base.samples)
    assert generate(loaded, [prompt + alone.tokens[:2]], 2, adapters=[a])[0].samples == alone.samples[2:]


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_that_take_turns_in_one_slot_leave_nothing_behind(made, device):
    loaded, digests = with_adapters(made[0], device=device, dtype="float32", max_loras_per_batch=1)
    for index in (1, 2, 3, 1):
        assert_matches(made[1][index], generate(loaded, random_prompts(6), 2, adapters=[digests[index]]), 2e-4)


def test_an_adapter_of_the_bare_stack_serves_embeddings(made, tmp_path):
    reference = peft_adapter(made[1][0].model, tmp_path, rank_pattern={"^layers.0.mlp.up_proj": 2})
    loaded = load(made[0], enable_lora=True, is_embedding=True)
    loaded.adapters.add(adapter := loaded.adapters.read(str(tmp_path)))
    (prompt,) = random_prompts(12)
    job = Job(attempt=1, tokens=prompt, prompt_length=12, max_length=12, adapter=adapter.digest)
    job.readout.pooling = POOLING_MEAN
    engine = Engine(Scheduler(PagePool(8, 16), 8, 1, slots=loaded.adapters.slots), loaded.runner)
    engine.scheduler.submit(Sequence(job, 0))
    ((_, sampled),) = [pair for _ in range(4) for pair in engine.collect(engine.launch(0)).tokens]
    expected = reference(torch.tensor([prompt])).last_hidden_state[0].mean(0)
    torch.testing.assert_close(torch.tensor(sampled.prompt.pooled), expected, atol=1e-4, rtol=0)


def test_a_digest_follows_numbers_and_scales_and_survives_the_way_to_a_peer(made, adapters, tmp_path):
    first = adapters.read(str(made[0] / "0"))
    assert adapters.read(edited(made, tmp_path, {"lora_alpha": 33})).digest != first.digest
    assert adapters.read(edited(made, tmp_path, (), lambda t: t | {FIRST_A: t[FIRST_A].flip(0)})).digest != first.digest
    for adapter in (first, adapters.read(str(made[0] / "1"))):
        assert adapters.read_bytes(adapter.to_bytes()).digest == adapter.digest
    with pytest.raises(ModelError, match="truncated"):
        adapters.read_bytes(first.to_bytes()[:-1])


def test_what_trainers_add_to_a_plain_adapter_changes_nothing(made, adapters, tmp_path):
    extras = {"lora_dropout": 0.1, "init_lora_weights": "gaussian", "modules_to_save": [], "some_new_option": None}
    path = edited(made, tmp_path, extras, lambda t: {k.replace(".weight", ".default.weight"): t[k].double() for k in t})
    assert adapters.read(path).digest == adapters.read(str(made[0] / "0")).digest


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("use_dora", True), ("bias", "all"), ("modules_to_save", ["lm_head"]), ("lora_bias", True)],
        *[("alora_invocation_tokens", [5]), ("layer_replication", [[0, 2]]), ("trainable_token_indices", [0])],
        *[("init_lora_weights", "pissa_niter_4"), ("peft_type", "IA3"), ("some_new_option", 2), ("r", "8"), ("r", 4)],
        *[("lora_alpha", float("nan")), ("rank_pattern", {"(": 2}), ("target_modules", ["q_proj"])],
        *[("layers_to_transform", [0]), ("alpha_pattern", [1])],
    ],
)
def test_an_option_that_we_lack_or_that_contradicts_the_tensors_is_refused_by_name(
    made, adapters, tmp_path, key, value
):
    with pytest.raises(ModelError, match=rf"\b{key}\b"):
        adapters.read(edited(made, tmp_path, {key: value}))


def test_other_models_adapters_and_broken_files_are_refused_with_the_cause(made, adapters, tmp_path):
    def refused(cause):
        with pytest.raises(ModelError, match=cause):
            adapters.read(str(tmp_path))

    refused("no adapter_config.json")
    for shape in ({"hidden_size": 32}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}):
        peft_adapter(tiny_model("qwen2", tmp_path / "other", **shape), tmp_path, target_modules=["q_proj"])
        refused("for another model")
    for cause, options in [
        ("--max-lora-rank 64", {"r": 65}),
        ("lm_head", {"target_modules": ["q_proj", "lm_head"]}),
        ("embed_tokens", {"target_modules": ["embed_tokens"]}),
    ]:
        peft_adapter(made[1][0], tmp_path, **options)
        refused(cause)
    edited(made, tmp_path, (), lambda tensors: tensors | {FIRST_A: tensors[FIRST_A] / 0})
    refused("not finite")
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    refused("truncated")
    weights.rename(tmp_path / "adapter_model.bin")
    refused("pickle")
    with pytest.raises(ModelError, match=r"down_proj, which --lora-target-modules leaves out"):
        load(made[0], enable_lora=True, lora_target_modules="qkv_proj").adapters.read(str(made[0] / "0"))


def test_a_hugging_face_name_is_read_from_the_cache(made, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--team--tuned", "a" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    path = edited(made, repository / "snapshots" / commit)
    assert adapters.read("team/tuned").digest == adapters.read(path).digest
    with pytest.raises(ModelError, match="cannot be downloaded"):
        adapters.read("team/absent")
    (Path(path) / "adapter_model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"its adapter_model\.safetensors cannot be downloaded"):
        adapters.read("team/tuned")


def test_a_forecast_counts_the_slots_that_a_start_allocates(made, adapters):
    settings = Settings(model=str(made[0]), device="cpu", enable_lora=True)
    assert forecast(settings, 1000).weight_bytes == 1000 + adapters.on_device.weights.nbytes
    with pytest.raises(StartError, match="lower --max-loras-per-batch"):
        forecast(replace(settings, max_loras_per_batch=10**9), 1000)
