"""The tokenizer that a node's grammars run on."""

import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

from llguidance import LLTokenizer

from baton.cluster.matchers import matcher_tokenizer
from baton.cluster.model_files import has_tokenizer, read_json_object
from baton.cluster.process import spawn
from baton.cluster.settings import Settings
from baton.engine.device import pick_device

# On a CPU, indexing this many tokens holds the GIL no longer than one prompt chunk's step takes.
MOST_LAZY_TOKENS = 2**16


@contextmanager
def grammar_tokenizer(settings: Settings) -> Iterator[Callable[[], LLTokenizer]]:
    """Gives a function that returns the tokenizer, or raises why there is none. Load the model inside the block.

    Building the tokenizer pauses every stream, so that is done during the block wherever they would notice.
    """
    load = partial(load_grammar_tokenizer, settings.model)
    with ThreadPoolExecutor(1, "baton-tokenizer") as thread:
        yield thread.submit(load).result if _is_built_at_start(settings) else load


def _is_built_at_start(settings: Settings) -> bool:
    if settings.is_embedding or not has_tokenizer(settings.model):
        return False
    config = read_json_object(Path(settings.model, "config.json"))
    is_large = not isinstance(size := config.get("vocab_size"), int) or size > MOST_LAZY_TOKENS
    generates = "ForCausalLM" in str(config.get("architectures"))
    return generates and (is_large or pick_device(settings.device).type == "cuda")


def load_grammar_tokenizer(folder: str) -> LLTokenizer:
    """Runs the child that a router runs, so that both read the folder alike and Transformers stays out of here."""
    argv = [sys.executable, "-P", "-m", "baton.router.tokenizer_export", folder]
    with spawn(argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as child:
        printed, log = child.communicate()
    if child.returncode:
        last_line = log.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"cannot load the tokenizer (exit status {child.returncode}): {last_line}")
    export = json.loads(printed)
    return matcher_tokenizer(export["backend"], export["eos_token_id"])
