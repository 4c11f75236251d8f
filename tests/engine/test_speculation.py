"""Real drafters and real models, in one engine."""

import gc
import json
import math
import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.cli.hub import resolve_model
from baton.cluster.errors import StartError
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.core.speculator import Speculator
from baton.engine.engine import Engine
from baton.engine.speculation.choice import ShadowDrafter
from baton.engine.speculation.lodging import KvLodging, StateLodging
from baton.engine.speculation.ngram import NgramDrafter
from baton.proto.node_pb2 import Grammar, Job, Sampling
from tests.engine.test_grammar import END_OF_TURN
from tests.engine.test_grammar import Model as GrammarModel
from tests.engine.test_runner import blas_settings  # noqa: F401
from tests.models.adapters import peft_adapter
from tests.models.deepseeks import tiny_deepseek
from tests.models.drive import load, random_prompts
from tests.models.heads import Eagle, Eagle3, Mtp, NestedEagle3, Whole, edit_config
from tests.models.tiny import tiny_model

MOST_DRAFTS = 3
ROWS = 12
ON_GPU = {"device": "cuda", "page_size": 8, "chunked_prefill_size": 32}


def run(loaded, jobs, drafter=None, pages=None, new_guide=None):
    """Each job's samples, and its sequence."""
    pool = PagePool(pages or loaded.pool.shape[1], loaded.pool.shape[4])
    engine = Engine(Scheduler(pool, 12, ROWS, slots=loaded.adapters and loaded.adapters.slots), loaded.runner)
    engine.scheduler.speculator = drafter and Speculator(drafter, MOST_DRAFTS, ROWS, len, float, always=True)
    samples = {Sequence(job, now=0): [] for job in jobs}
    for sequence in samples:
        sequence.guide = new_guide(sequence.job) if sequence.sampling.HasField("grammar") else None
        engine.scheduler.submit(sequence)
    while engine.scheduler.sequences or engine.busy:
        for sequence, sampled in engine.collect(engine.launch(0)).tokens:
            samples[sequence] += [*sampled.accepted, sampled._replace(accepted=())]
    return list(samples.values()), list(samples)


def jobs_of(prompts, new_tokens, **sampling):
    return [
        Job(
            attempt=number,
            tokens=prompt,
            prompt_length=len(prompt),
            max_length=len(prompt) + new_tokens,
            sampling=Sampling(seed=number, **sampling),
        )
        for number, prompt in enumerate(prompts)
    ]


class Prompter:
    """Notes what the real drafter says, and then gives the right tokens with a few mistakes, so that many are kept."""

    def __init__(self, real, answers):
        self.real, self.answers, self.said, self.rng = real, answers, [], random.Random(0)

    def grade(self, sequence):
        return 1

    def draft(self, orders):
        for (sequence, _), tokens in zip(orders, self.real.draft(orders), strict=True):
            self.said.append((list(sequence.tokens), tokens))
        right = [self.answers[sequence.attempt][len(sequence.tokens) :][:count] for sequence, count in orders]
        return [[token ^ (self.rng.random() < 0.4) for token in tokens] for tokens in right]


def draft_model(target_shape=None, **shape):
    def make(target, own):
        vocab_size = tiny_model("llama", target, **(target_shape or {})).config.vocab_size
        return Whole(tiny_model("qwen3", own, **shape), vocab_size)

    return "draft", make


def eagle(kind=Eagle, layers=2, tied=False, **shape):
    def make(target, own):
        model = tiny_model("llama", target, num_hidden_layers=layers, tie_word_embeddings=tied)
        return kind(model, **shape).randomise().save(own)

    return "eagle", make


DRAFTERS = {
    "draft": draft_model(head_dim=16, num_hidden_layers=1),
    "draft whose layers share pages": draft_model(
        head_dim=16, num_hidden_layers=3, num_key_value_heads=1, vocab_size=500
    ),
    "draft with spare heads": draft_model(
        {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}, head_dim=16, vocab_size=520
    ),
    "eagle": eagle(),
    "eagle with half a page": eagle(num_key_value_heads=1),
    "eagle with a tied embedding": eagle(tied=True),
    "eagle3": eagle(Eagle3, layers=8),
    "eagle3 with a nested config": eagle(NestedEagle3, layers=4),
    "mtp": ("mtp", lambda target, own: Mtp(tiny_deepseek("v3", target)).randomise().save(target)),
}


def flags_for(name, folder):
    algorithm, _ = DRAFTERS[name]
    path = None if algorithm == "mtp" else str(folder / "own")
    flags = {"speculative_algorithm": algorithm, "speculative_draft_model_path": path}
    return flags | {"speculative_num_draft_tokens": MOST_DRAFTS, "max_running_requests": ROWS}


def load_with(name, folder, **settings):
    reference = DRAFTERS[name][1](folder / "target", folder / "own")
    return load(folder / "target", **flags_for(name, folder), **settings), reference


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        *((name, {"page_size": 8}, 1e-3) for name in DRAFTERS),
        ("eagle", {"page_size": 1}, 1e-3),
        ("eagle", {"page_size": 4, "kv_cache_dtype": "fp8"}, 1.0),
        *(pytest.param(name, ON_GPU, 0.5, marks=pytest.mark.gpu) for name in ("draft", "eagle3")),
    ],
)
@pytest.mark.usefixtures("blas_settings")
def test_drafts_are_those_of_transformers_and_change_no_token(name, settings, tolerance, tmp_path):
    """Through chunks, shared prefixes, kept and rejected drafts and a retraction. On a GPU every step is a graph."""
    if settings is ON_GPU:
        gc.collect()  # an earlier drafter's graphs must not be freed in the middle of a capture
    loaded, reference = load_with(name, tmp_path, deterministic=True, **settings)
    shared, *ends = random_prompts(16, 1, 14, 3)
    jobs = jobs_of([shared + ends[0], shared + ends[1], ends[2]], 24, logprobs=True)
    plain, sequences = run(loaded, jobs)
    prompter = Prompter(ShadowDrafter(loaded), [list(sequence.tokens) for sequence in sequences])
    loaded.pool[:, 1:].view(torch.uint8).fill_(0x7F)  # so that nothing is left of the first run

    drafted, sequences = run(loaded, jobs, prompter, pages=80 // loaded.pool.shape[4])
    assert drafted == plain
    assert sequences[1].cached_tokens == 16 and any(sequence.retractions for sequence in sequences)
    kept = sum(sequence.draft_tokens_accepted for sequence in sequences)
    assert 10 < kept < sum(sequence.draft_tokens for sequence in sequences) - 10
    assert {len(tokens) for _, tokens in prompter.said} >= {1, MOST_DRAFTS}
    for history, tokens in prompter.said:
        logits = reference.draft_logits(history, tokens)
        assert (logits.max(-1).values - logits[range(len(tokens)), tokens]).max() <= tolerance


def test_a_model_that_drafts_for_itself_has_every_sampled_token_kept(tmp_path):
    """The drafter draws with the target's noise."""
    tiny_model("llama", tmp_path)
    loaded = load(
        tmp_path, speculative_algorithm="draft", speculative_draft_model_path=str(tmp_path), max_running_requests=ROWS
    )
    jobs = jobs_of(random_prompts(5, 20), 30, temperature=1.5, top_p=0.9, top_k=40)
    drafted, sequences = run(loaded, jobs, ShadowDrafter(loaded))
    assert drafted == run(loaded, jobs)[0]
    assert all(sequence.draft_tokens_accepted == sequence.draft_tokens > 18 for sequence in sequences)


def test_drafts_change_nothing_that_a_request_can_ask_for(tmp_path):
    grammars = GrammarModel()
    peft_adapter(tiny_model("llama", tmp_path / "model", vocab_size=grammars.vocab_size), tmp_path / "adapter")
    loaded = load(tmp_path / "model", deterministic=True, enable_lora=True, max_running_requests=ROWS)
    loaded.adapters.add(adapter := loaded.adapters.read(str(tmp_path / "adapter")))
    loaded.stepper.sampler.processors = {"avoid": lambda logits, prompt, output, params: logits.roll(sum(output))}
    schema = {"type": "array", "minItems": 3, "items": {"enum": ["one", "two", {"name": "Ada"}]}}
    grammar = Grammar(source=grammars.compile(json_schema=json.dumps(schema)), end_tokens=[END_OF_TURN])
    asked = [
        {"top_k": 3, "repetition_penalty": 1.5, "presence_penalty": -3, "frequency_penalty": 1},
        {"logprobs": True, "top_logprobs": 3, "listed_tokens": [5, 6], "entropy": True, "hidden_states": True},
        {"bias_tokens": [END_OF_TURN], "biases": [9], "min_new_tokens": 11},
        {"processor": "avoid"},
        {"grammar": grammar},
        {"grammar": grammar, "logprobs": True},
        {},
    ]

    def guide_of(job):
        return grammars.sequence(job.sampling.grammar.source).guide

    for number, fields in enumerate(asked):
        [job] = jobs_of([[9, 9]], 40, temperature=1, top_p=1, **fields)
        job.stop_token_ids.append(END_OF_TURN)
        job.sampling.seed, job.adapter = number, "" if fields else adapter.digest
        plain, [sequence] = run(loaded, [job], new_guide=guide_of)
        prompter = Prompter(NgramDrafter(), [list(sequence.tokens)])
        drafted, [again] = run(loaded, [job], prompter, new_guide=guide_of)
        assert again.tokens == sequence.tokens and again.draft_tokens_accepted > 0, fields
        assert drafted == plain or fields == {"grammar": grammar}, "only a jump takes tokens without sampling them"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafters")
    Eagle(target := tiny_model("llama", root / "target")).save(root / "eagle")
    Eagle3(target).save(root / "eagle3")
    tiny_deepseek("v3", root / "deepseek")
    tiny_model("llama", root / "wide", num_key_value_heads=4)
    edit_config(shutil.copytree(root / "eagle", root / "narrow"), hidden_size=32)
    edit_config(shutil.copytree(root / "eagle3", root / "variant"), spec_config={"norm_output": True})
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    edit_config(shutil.copytree(root / "eagle3", root / "deep"), eagle_config=taps)
    early_taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}
    edit_config(shutil.copytree(root / "eagle3", root / "early"), eagle_config=early_taps)
    (shutil.copytree(root / "eagle", root / "pickled") / "model.safetensors").rename(root / "pickled/pytorch_model.bin")
    (root / "target/tokenizer.json").write_text('{"model": {"vocab": {"a": 0, "b": 1}}}')
    (shutil.copytree(root / "target", root / "foreign") / "tokenizer.json").write_text('{"model": {"vocab": {"b": 0}}}')
    return root


@pytest.mark.parametrize(
    ("algorithm", "path", "settings", "message"),
    [
        ("draft", None, {}, "draft needs a --speculative-draft-model-path"),
        ("ngram", "eagle", {}, "ngram takes no --speculative-draft-model-path"),
        ("none", None, {"speculative_num_draft_tokens": 2}, "does nothing without --speculative-algorithm"),
        ("ngram", None, {"is_embedding": True}, "generates nothing"),
        ("ngram", None, {"max_running_requests": 1}, "--max-running-requests 2 or more"),
        ("eagle", "eagle", {"pp_size": 2}, "last stage of --pp-size 2, which lacks the model's embedding"),
        ("eagle", "early", {"pp_size": 2}, "lacks the model's layer 0 and embedding"),
        ("mtp", None, {}, "only DeepSeek V3"),
        ("mtp", None, {"model": "deepseek"}, "lack tensor 'model.layers.3."),
        ("draft", "wide", {}, r"\[2, 4, 16, 16\] do not fit"),
        ("draft", "foreign", {}, "tokenizer numbers the tokens otherwise"),
        ("draft", "eagle", {}, "lack tensor"),
        ("eagle", "target", {}, "an EAGLE head has one layer"),
        ("eagle", "narrow", {}, "hidden_size = 32.*another model"),
        ("eagle", "pickled", {}, "only safetensors"),
        ("eagle", "eagle3", {}, "must be among 2 layers"),
        ("eagle", "deep", {}, r"layer_ids = \[0, 1, 2\].*must be among 2 layers"),
        ("eagle", "variant", {}, "norm_output = true"),
        ("eagle", None, {}, "choose mtp"),
    ],
)
def test_what_cannot_work_is_refused_at_start(folders, algorithm, path, settings, message):
    flags = {"speculative_algorithm": algorithm, "speculative_draft_model_path": path and str(folders / path)}
    flags |= settings
    with pytest.raises(StartError, match=message):
        load(folders / flags.pop("model", "target"), **flags)


def test_pages_are_named_by_the_drafter_that_shares_them(folders, tmp_path):
    Eagle(tiny_model("llama", tmp_path / "target")).randomise().save(tmp_path / "other")
    heads = [(folders / "eagle", 4), (folders / "eagle", 4), (folders / "eagle", 2), (tmp_path / "other", 4)]
    flags = [{"speculative_draft_model_path": str(path), "speculative_num_draft_tokens": most} for path, most in heads]
    first, same, *others = (load(folders / "target", speculative_algorithm="eagle", **each) for each in flags)
    assert first.page_shape[0] == len(first.pool) == 2 + 2
    assert first.stepper.shadow.name == same.stepper.shadow.name not in [each.stepper.shadow.name for each in others]


def test_the_layers_that_published_shapes_add():
    llama_8b, deepseek_v3 = (2, 8, 16, 128), (1, 1, 16, 576)
    assert KvLodging.within(llama_8b, 16, (2, 8, 16, 64)).pool_layers == 8
    assert KvLodging.within((2, 5, 16, 64), 30, (2, 3, 16, 64)) == (30, (2, 5, 16, 64), 1)
    assert StateLodging.within(math.prod(llama_8b), 16, 4096, most_drafts=4).pool_layers == 1
    assert StateLodging.within(math.prod(deepseek_v3), 16, 7168, most_drafts=4).pool_layers == 4


def test_the_real_small_model_drafts_for_the_larger_one():
    larger, smaller = (resolve_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct", None, True) for size in ("360M", "135M"))
    flags = {"speculative_algorithm": "draft", "speculative_draft_model_path": str(smaller), "kv_tokens": 256}
    loaded = load(larger, **flags, max_running_requests=ROWS)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = AutoTokenizer.from_pretrained(larger).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    _, [sequence] = run(loaded, jobs_of([prompt], 24), ShadowDrafter(loaded))
    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(larger, dtype=torch.float32)(
            torch.tensor([sequence.tokens])
        ).logits
    assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == sequence.tokens[len(prompt) :].tolist()
    assert sequence.draft_tokens_accepted >= 12
