"""The tokenizer that a node's grammars run on."""

import json
import sys
from subprocess import DEVNULL, PIPE

from llguidance import LLTokenizer

from baton.cluster.matchers import matcher_tokenizer
from baton.cluster.process import spawn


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
