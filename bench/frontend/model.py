"""A model folder with no weights, and a byte-level tokenizer of a common size."""

import itertools
import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 32_000


def write_model(folder: Path) -> None:
    """Most tokens are a space and four letters. The rest are shorter, down to parts of a character."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = list(itertools.product(string.ascii_lowercase, repeat=2))
    pairs = ["".join(pair) for pair in letters]
    words = itertools.product([f"Ġ{pair}" for pair in pairs], pairs)
    every_merge = itertools.chain(letters, (("Ġ", pair) for pair in pairs), words)
    merges = [(left, right) for left, right in itertools.islice(every_merge, VOCAB_SIZE - len(alphabet))]
    pieces = [*alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": VOCAB_SIZE}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
