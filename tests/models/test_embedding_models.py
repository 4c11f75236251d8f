"""Encoders, and decoders with --is-embedding, in a real engine against Transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton.cluster.errors import StartError
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.engine import Engine
from baton.models.registry import ENCODERS
from baton.proto.node_pb2 import POOLING_CLASSIFIER, POOLING_FIRST, POOLING_LAST, POOLING_MEAN, Job, Readout
from baton.router.pooling import ENCODER_TYPES
from tests.models.drive import load, random_prompts
from tests.models.tiny import tiny_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# The longest fills the context. Id 1 is RoBERTa's padding, which takes no position.
PROMPTS = [*random_prompts(1, 17, 100, 64), [0, 9, 1, 1, 30, 2]]
POOLINGS = {POOLING_FIRST: lambda h: h[0], POOLING_LAST: lambda h: h[-1], POOLING_MEAN: lambda h: h.mean(0)}


def tiny_encoder(class_name, folder, **overrides):
    kind = getattr(transformers, class_name)
    shape = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2}
    is_bert = class_name.startswith("Bert")
    shape |= {"max_position_embeddings": 100 if is_bert else 102, "type_vocab_size": 2 if is_bert else 1}
    model = kind(kind.config_class(num_attention_heads=2, **shape, **overrides)).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        scaled = 0.2 * noise + name.endswith("Norm.weight") if noise.ndim == 1 else noise / noise.shape[1] ** 0.5
        parameter.requires_grad_(False).copy_(scaled)
    model.save_pretrained(folder)
    return model


def rewrite_tensors(folder, rename):
    tensors = load_file(folder / "model.safetensors")
    save_file({rename(name): t.clone() for name, t in tensors.items() if rename(name)}, folder / "model.safetensors")


def job(prompt, pooling, new_tokens=0, **fields):
    lengths = {"prompt_length": len(prompt), "max_length": len(prompt) + new_tokens}
    return Job(tokens=prompt, readout=Readout(pooling=pooling), **lengths, **fields)


def run(loaded, jobs):
    scheduler = Scheduler(PagePool(loaded.pool.shape[1], 16), loaded.chunk_tokens, 8, causal=loaded.causal)
    engine, results = Engine(scheduler, loaded.runner), {}
    for attempt, each in enumerate(jobs):
        each.attempt = attempt
        scheduler.submit(Sequence(each, 0))
    while scheduler.sequences or engine.busy:
        results |= {sequence.attempt: sampled for sequence, sampled in engine.collect(engine.launch(0)).tokens}
    return [results[attempt] for attempt in range(len(jobs))]


def assert_close(loaded, sampled, expected):
    tolerance = 0.15 if loaded.pool.is_cuda else 1e-4
    torch.testing.assert_close(torch.tensor(sampled.prompt.pooled[:]), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("class_name", ["BertModel", "BertForPreTraining", "RobertaForMaskedLM", "XLMRobertaModel"])
def test_an_encoders_poolings_match_transformers_and_ignore_their_batch(tmp_path, class_name, device):
    reference = tiny_encoder(class_name, tmp_path).base_model
    loaded = load(tmp_path, device=device, deterministic=True, threads=2)
    assert loaded.context_length == 100
    cases = [(prompt, pooling) for pooling in POOLINGS for prompt in PROMPTS]
    for (prompt, pooling), sampled in zip(cases, run(loaded, [job(*case) for case in cases]), strict=True):
        assert_close(loaded, sampled, POOLINGS[pooling](reference(torch.tensor([prompt])).last_hidden_state[0]))
        assert run(loaded, [job(prompt, pooling)]) == [sampled]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "labels"), [("Bert", 1), ("XLMRoberta", 3)])
def test_a_cross_encoders_logits_match_transformers_and_ignore_their_batch(tmp_path, family, labels, device):
    reference = tiny_encoder(f"{family}ForSequenceClassification", tmp_path, num_labels=labels)
    loaded = load(tmp_path, device=device, deterministic=True)
    jobs = [job(prompt, POOLING_CLASSIFIER, second_segment=len(prompt) // 2) for prompt in PROMPTS]
    for each, sampled in zip(jobs, run(loaded, jobs), strict=True):
        ids = torch.tensor([each.tokens[:]])
        assert_close(loaded, sampled, reference(ids, token_type_ids=segments(each, family)).logits[0])
        assert run(loaded, [each]) == [sampled]
    assert "cannot do this task" in run(loaded, [job(PROMPTS[1], POOLING_MEAN)])[0].error


def segments(each, family):
    first = each.second_segment if each.second_segment and family == "Bert" else len(each.tokens)
    return torch.tensor([[0] * first + [1] * (len(each.tokens) - first)])


def test_the_first_checkpoints_names_for_a_norm_are_understood(tmp_path):
    tiny_encoder("BertForMaskedLM", tmp_path)
    digest = load(tmp_path).weights_digest
    rewrite_tensors(tmp_path, lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"))
    assert load(tmp_path).weights_digest == digest != load(tmp_path, load_format="dummy").weights_digest


def test_the_context_is_the_length_that_the_model_was_trained_for_unless_a_flag_says(tmp_path):
    tiny_encoder("BertModel", tmp_path)
    (tmp_path / "modules.json").write_text("[]")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 10**30}))
    assert load(tmp_path).context_length == 100
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 80}))
    assert load(tmp_path).context_length == 80
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 40}))
    assert load(tmp_path, json_model_override_args='{"is_matryoshka": true}').context_length == 40
    assert load(tmp_path, context_length=90).context_length == 90


def test_an_encoder_refuses_by_name_what_it_cannot_honour(tmp_path):
    tiny_encoder("BertModel", tmp_path)
    flags = {"quantization": "fp8", "kv_cache_dtype": "fp8", "attention_backend": "flashinfer", "itl_target": 50}
    for name, value in (flags | {"chunked_prefill_size": 99, "logit_processors": "a=b:c"}).items():
        with pytest.raises(StartError, match=f"--{name.replace('_', '-')}.* with an encoder"):
            load(tmp_path, **{name: value})
    keys = {"position_embedding_type": "relative_key", "hidden_act": "relu", "is_decoder": True, "rope_theta": 5}
    for key, value in (keys | {"architectures": ["BertForTokenClassification"]}).items():
        with pytest.raises(StartError, match=key):
            load(tmp_path, json_model_override_args=json.dumps({key: value}))


def test_routers_and_nodes_agree_on_what_is_an_encoder():
    assert set(ENCODER_TYPES) == set(ENCODERS)


@pytest.mark.parametrize("saved_as", ["whole", "no head", "bare stack"])
def test_a_decoder_gives_embeddings_however_it_was_saved_and_generates_nothing(tmp_path, saved_as):
    reference = tiny_model("qwen3", tmp_path).model
    if saved_as == "no head":
        rewrite_tensors(tmp_path, lambda name: None if name.startswith("lm_head") else name)
    elif saved_as == "bare stack":
        reference.save_pretrained(tmp_path)
        with pytest.raises(StartError, match="needs --is-embedding"):
            load(tmp_path)
    loaded = load(tmp_path, is_embedding=True)
    embedded, generated = run(loaded, [job(PROMPTS[2], POOLING_LAST), job(PROMPTS[1], 0, new_tokens=3)])
    assert_close(loaded, embedded, reference(torch.tensor([PROMPTS[2]])).last_hidden_state[0, -1])
    assert "same --is-embedding" in generated.error
