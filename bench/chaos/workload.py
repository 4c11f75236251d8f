"""Seeded requests of every kind that a failover must carry on, as bodies for /v1/completions."""

import random
import string
from typing import Any

MODEL_NAME = "chaos"
PROMPT_LENGTHS = (1, 7, 16, 40, 129, 300, 600)
REPLY_LENGTHS = (1, 2, 24, 48, 64, 96, 128)
PREFIX_LENGTH = 100
SAMPLING: tuple[dict[str, float], ...] = (
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 40},
    {"temperature": 0.9, "min_p": 0.05},
)
PENALTIES: tuple[dict[str, float], ...] = (
    {},
    {"frequency_penalty": 0.6},
    {"presence_penalty": 0.8},
    {"repetition_penalty": 1.3},
)
STOP_CHARACTERS = 4

Body = dict[str, Any]


def draw_requests(rng: random.Random, count: int, vocab_size: int, context_length: int, with_text: bool) -> list[Body]:
    prefixes = [rng.choices(range(vocab_size), k=PREFIX_LENGTH) for _ in range(2)]
    bodies = []
    for index in range(count):
        # A tokenizer may add a few tokens to a text.
        length = min(rng.choice(PROMPT_LENGTHS), context_length // 2 - 4)
        tokens = rng.choices(range(vocab_size), k=max(1, length))
        prompts = [tokens, (rng.choice(prefixes) + tokens)[: len(tokens)]]
        text = "".join(rng.choices(string.ascii_lowercase + " " * 5, k=len(tokens)))
        body = {
            "model": MODEL_NAME,
            "prompt": text if with_text and index % 3 == 2 else prompts[index % 2],
            "max_tokens": min(rng.choice(REPLY_LENGTHS), context_length // 2),
            "seed": rng.getrandbits(32),
            "ignore_eos": rng.random() < 0.7,
            "logprobs": rng.choice((None, 0, 0, 2)),
            "stream": index % 4 != 3,
        }
        bodies.append(body | rng.choice(SAMPLING) | rng.choice(PENALTIES))
    return bodies


def stop_strings(rng: random.Random, text: str) -> list[str]:
    """For a reply known to be `text`: one that ends it late, and one that almost matches, so that text is held back."""
    if len(text) < 4 * STOP_CHARACTERS:
        return []
    early, late = rng.randrange(len(text) // 4), rng.randrange(len(text) // 2, len(text) - STOP_CHARACTERS)
    return [text[late : late + STOP_CHARACTERS], text[early : early + 2 * STOP_CHARACTERS] + "\N{SNOWMAN}"]
