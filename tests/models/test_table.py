"""Tries each cell of the table in docs/models.md, and the architecture that the page adds."""

import re
import shutil
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.cluster.errors import StartError
from baton.engine.core.speculator import Speculator
from baton.models.registry import ARCHITECTURES
from tests.engine.media_engine import MediaEngine
from tests.models import tiny, tiny_media
from tests.models.adapters import peft_adapter
from tests.models.deepseeks import tiny_deepseek
from tests.models.drive import load, random_prompts
from tests.models.mixtures import tiny_mixture
from tests.models.narrow import quantised_by_torchao
from tests.models.ranks import load_ranks

PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text()
HEADER, _, *ROWS = (
    line.strip("| ").split(" | ") for line in re.search(r"\| Model \|.*?\n\n", PAGE, re.S)[0].split("\n")[:-2]
)
TABLE = {row[1].strip("`"): dict(zip(HEADER[2:], row[2:], strict=True)) for row in ROWS}
# Every product's inputs are whole groups of int4.
MLP = {"intermediate_size": 128}
LATENT = MLP | {"kv_lora_rank": 64, "q_lora_rank": 64, "moe_intermediate_size": 64, "n_routed_experts": 8}
WIDE = "visual|vision|audio|connector|kv_b_proj"
MAKERS = {
    **{family: partial(tiny.tiny_model, family, **MLP) for family in tiny.FAMILIES},
    **{family: partial(tiny_mixture, family) for family in ("mixtral", "qwen3_moe")},
    **{f"deepseek_{version}": partial(tiny_deepseek, version, **LATENT) for version in ("v2", "v3")},
    **{family: partial(tiny_media.tiny_media_model, family, text=MLP) for family in tiny_media.FAMILIES},
}


def case_of(folder, reference):
    prompts = [tiny_media.Prompt(tokens) for tokens in random_prompts(3, 21)]
    if reference.config.model_type in tiny_media.FAMILIES:
        prompts[1] = tiny_media.media_prompt(reference, 3, (2, 3), 4)
    return SimpleNamespace(folder=folder, reference=reference, prompts=prompts)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @cache
    def made(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return case_of(folder, MAKERS[model_type](folder))

    return made


def assert_serves(case, loaded, reference=None, **fields):
    for reply in MediaEngine(loaded, chunk=13).generate(case.prompts, 3, **fields):
        reply.assert_matches(reference or case.reference, 1e-3)


def on_ranks(case, _, **layout):
    assert_serves(case, load_ranks(case.folder, **layout))


def exact(case, _):
    loaded = load(case.folder, deterministic=True)
    together = MediaEngine(loaded, chunk=5).generate(case.prompts, 3)
    for prompt, reply in zip(case.prompts, together, strict=True):
        reply.assert_matches(case.reference, 1e-3)
        assert reply.samples == MediaEngine(loaded).generate([prompt], 3)[0].samples


def in_fp8(case, _, **flags):
    """It changes the numbers a little. test_fp8.py has the exact ones."""
    replies = MediaEngine(load(case.folder, **flags), chunk=13).generate(case.prompts, 3)
    assert 1e-3 < torch.cat([reply.errors(case.reference) for reply in replies]).abs().median() < 0.5


def in_integers(case, scratch, quantization):
    """Transformers reads the checkpoint, once torchao has rounded its language model's projections."""
    loaded, tensors = load(case.folder, quantization=quantization), load_file(case.folder / "model.safetensors")
    for name, weight in tensors.items():
        if re.search(r"(_proj(_with_mqa)?|\.w\d)\.weight$", name) and not re.search(WIDE, name):
            layer = torch.nn.ModuleDict({"_proj": torch.nn.Linear(*reversed(weight.shape))})
            layer["_proj"].weight.data = weight
            tensors[name] = quantised_by_torchao(layer, quantization)["_proj"].weight.dequantize()
    shutil.copy(case.folder / "config.json", scratch)
    save_file(tensors, scratch / "model.safetensors")
    assert_serves(case, loaded, type(case.reference).from_pretrained(scratch))


def with_adapter(case, scratch):
    targets = r"(?!.*(visual|vision|audio)).*\.(q|q_b|o)_proj"
    adapted, loaded = peft_adapter(case.reference, scratch, target_modules=targets), load(case.folder, enable_lora=True)
    loaded.adapters.add(adapter := loaded.adapters.read(str(scratch)))
    assert_serves(case, loaded, adapted.base_model.model, adapter=adapter.digest)


def updated(case, _):
    loaded = load(case.folder, load_format="dummy")
    loaded.weights.apply(loaded.weights.stage_folder(case.folder))
    assert_serves(case, loaded)


def with_drafts(case, _):
    """The drafts are a plain run's tokens, of which every fourth is spoilt."""
    loaded, prompt = load(case.folder, speculative_algorithm="ngram"), case.prompts[1]
    plain = MediaEngine(loaded).generate([prompt], 12)[0].sequence.tokens
    guesses = [token ^ (position % 4 == 0) for position, token in enumerate(plain)]
    drafter = SimpleNamespace(
        grade=lambda _: 1, draft=lambda orders: [guesses[len(each.tokens) :][:count] for each, count in orders]
    )
    engine = MediaEngine(loaded)
    engine.scheduler.speculator = speculator = Speculator(
        drafter, 4, 8, step_s=lambda work: work.decode, clock=lambda: 0
    )
    engine.generate([prompt], 12)[0].assert_matches(case.reference, 1e-3)
    assert 0 < speculator.accepted < speculator.drafted


def with_media(case, scratch):
    """A model that takes none is given SmolVLM's."""
    maker = case.reference if case.prompts[1].media else MAKERS["idefics3"](scratch)
    assert_serves(SimpleNamespace(prompts=[tiny_media.media_prompt(maker, 2, (3, 3), 1)]), load(case.folder), maker)


# Each with what its refusal says.
FEATURES = {
    "Tensor parallel": (partial(on_ranks, tp_size=2), "--tp-size"),
    "Pipeline": (partial(on_ranks, pp_size=2), "--pp-size"),
    "Expert parallel": (partial(on_ranks, tp_size=2, ep_size=2), "has no experts"),
    "Exact": (exact, "--deterministic"),
    "FP8": (partial(in_fp8, quantization="fp8"), "(?i)fp8"),
    "int8": (partial(in_integers, quantization="int8"), "int8"),
    "int4": (partial(in_integers, quantization="int4"), "int4"),
    "FP8 KV": (partial(in_fp8, kv_cache_dtype="fp8"), "--kv-cache-dtype"),
    "LoRA": (with_adapter, "--enable-lora"),
    "Updates": (updated, "cannot be updated"),
    "Speculation": (with_drafts, "--speculative-algorithm"),
    "Media": (with_media, "takes no images or audio"),
}


def test_the_table_has_every_architecture_and_feature():
    assert list(TABLE) == list(ARCHITECTURES)
    assert HEADER[2:] == list(FEATURES)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("model_type", TABLE)
def test_a_cell_is_true(model_type, feature, cases, tmp_path):
    (attempt, refusal), case = FEATURES[feature], cases(model_type)
    if {"yes": True, "no": False}[TABLE[model_type][feature]]:
        attempt(case, tmp_path)
    else:
        with pytest.raises((StartError, ValueError), match=refusal):
            attempt(case, tmp_path)


@pytest.mark.parametrize("feature", ["Tensor parallel", "Pipeline", "int4", "LoRA", "Updates"])
def test_the_architecture_that_the_page_adds_works(feature, tmp_path_factory, tmp_path, monkeypatch):
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], added := {"__name__": __name__})
    monkeypatch.setitem(ARCHITECTURES, "arcee", ("ArceeForCausalLM", added["arcee"]))
    monkeypatch.setattr(tiny, "FAMILIES", ("arcee",))
    folder = tmp_path_factory.mktemp("arcee")
    FEATURES[feature][0](case_of(folder, tiny.tiny_model("arcee", folder, **MLP)), tmp_path)
