"""A small model for `--load-format dummy`: quick to start, yet slow enough for a fault to land inside a transfer."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
}
# Few pages and short chunks, so that the cache evicts and a prompt's pages travel in several parts.
DEFAULT_FLAGS = {"load_format": "dummy", "kv_tokens": 8192, "chunked_prefill_size": 128}


def write_model(folder: Path) -> None:
    """Each token is one byte, so replies are full of characters that span tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = {"vocab_size": len(alphabet) + 1, "bos_token_id": None, "eos_token_id": len(alphabet)}
    (folder / "config.json").write_text(json.dumps(SHAPE | tokens))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
