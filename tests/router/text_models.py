"""Model folders with each kind of tokenizer, and Transformers' reading of them."""

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from baton.cli.hub import resolve_model
from baton.router.intake import Intake, Limits
from baton.router.tokenizer import Tokenizer
from baton.router.tokenizer_export import export_tokenizer

KINDS = ["smollm", "llama2", "mistral", "qwen2"]
LIMITS = Limits(vocab_size=50_000, context_length=4096, kv_tokens=8192)
WORDS = ["the", " the", " cat", "sat", "a", "b", "ab", " ", "  ", "\n", "\t", ".", " ,", " n't", "2026", "é", "e\u0301"]
RARE = ["日本", "😀", "👩‍🔬", "\ufffd", "\x00", "▁", "<s>", "</s>", "<|im_end|>", "<think>", "<0x41>", "<é ü>"]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
{{ raise_exception('Unknown role ' + message.role) }}
    {% endif %}
    {% if not message.content %}{% continue %}{% endif %}
    {% if message.role == 'assistant' %}
{% generation %}{{ message.content + eos_token }}{% endgeneration %}
    {% else %}
[{{ message.name | default(message.role) }}] {{ message.content | trim }}
    {% endif %}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if extra is defined %}{{ extra | tojson }} {{ extra | tojson(indent=1) }}{% endif %}
{% if add_generation_prompt %}[reply {{ strftime_now('%Y') }}]{% endif %}"""


@dataclass
class TextModel:
    intake: Intake
    reference: PreTrainedTokenizerBase


def random_text(rng: random.Random, most_words: int = 12) -> str:
    return "".join(rng.choices(WORDS * 2 + RARE, k=rng.randint(1, most_words)))


def smollm_folder() -> Path:
    return resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, with_weights=False)


def write_json(folder: Path, name: str, **content) -> None:
    (folder / f"{name}.json").write_text(json.dumps(content))


def sentencepiece_backend() -> tokenizers.Tokenizer:
    """Laid out as Llama 2's tokenizer.json is."""
    merges = [("▁", "▁"), ("t", "h"), ("th", "e"), ("▁", "the"), ("a", "t"), ("c", "at"), ("▁", "cat"), ("a", "b")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcehnst.,'é日"]
    vocab = {piece: token for token, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def byte_level_backend() -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(WORDS + RARE[:4], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(["<s>", "</s>", "<|im_end|>"])
    return backend


def write_model(kind: str, folder: Path, backend=None, **tokenizer_config) -> Path:
    """For llama2 and qwen2 Transformers rebuilds the tokenizer from its class; for mistral it takes the file."""
    backend = backend or (byte_level_backend() if kind == "qwen2" else sentencepiece_backend())
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("<think>", "<é ü>")])
    backend.enable_truncation(4)  # as some published files have it
    backend.save(str(folder / "tokenizer.json"))
    write_json(folder, "config", model_type=kind.replace("llama2", "llama"))
    tokenizer_class = {"llama2": "LlamaTokenizer", "mistral": "PreTrainedTokenizerFast", "qwen2": "Qwen2Tokenizer"}
    config = {"tokenizer_class": tokenizer_class[kind], "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder, "tokenizer_config", **config | {"chat_template": TEMPLATE} | tokenizer_config)
    return folder


def quick_intake(folder: Path) -> Intake:
    """Asks Transformers in this process, which saves starting a child for each test."""
    with patch("baton.router.intake.load_tokenizer", lambda folder, *rest: Tokenizer(export_tokenizer(folder), *rest)):
        return Intake(folder, "served")


@cache
def text_model(kind: str) -> TextModel:
    with TemporaryDirectory() as scratch:
        folder = smollm_folder() if kind == "smollm" else write_model(kind, Path(scratch))
        return TextModel(quick_intake(folder), AutoTokenizer.from_pretrained(folder))
