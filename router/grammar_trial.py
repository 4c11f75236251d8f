"""Tries a grammar out before any node gets it. The router runs this file as a child, from its first grammar on.

llguidance recurses on a grammar's rules and cannot be interrupted. A long chain of `$ref`s overflows its stack, and a
short regular expression can keep it busy for minutes. Here either costs only the child.
"""

import json
import random
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from llguidance import LLTokenizer

from baton.cluster.errors import RequestError
from baton.cluster.matchers import (
    FORCES_TOO_MUCH,
    MAX_FORCED_BYTES,
    MAX_FORCED_TOKENS,
    error_line,
    matcher_tokenizer,
    new_matcher,
)
from baton.proto.inference_pb2 import ERROR_CODE_INTERNAL

TRIAL_CPU_S = 2.0
# No thread of a node has less, so what fits here fits there.
STACK_BYTES = 2 * 2**20 - 2**18
TRIAL_STEPS = 8


class Trials:
    """The router's side. For any number of threads, which take turns."""

    def __init__(self, backend_json: str, eos_token: int | None, vocab_size: int) -> None:
        self._setup = backend_json, eos_token, vocab_size
        self._turn = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._close: Callable[[], object] = lambda: None

    def fault(self, source: str) -> str:
        """Why the grammar cannot be enforced, or nothing."""
        with self._turn:
            messages: list[Any] = [source]
            if self._child is None or self._child.poll() is not None:
                self._close()
                # It ends with its input. `spawn` would tie it to the calling thread, and Ctrl-C must let it drain.
                argv = [sys.executable, "-P", "-m", __name__]
                pipe = subprocess.PIPE
                self._child = subprocess.Popen(argv, stdin=pipe, stdout=pipe, start_new_session=True)
                self._close = weakref.finalize(self, self._child.communicate)
                messages.insert(0, self._setup)
            assert self._child.stdin and self._child.stdout
            with suppress(BrokenPipeError):
                self._child.stdin.writelines(f"{json.dumps(message)}\n".encode() for message in messages)
                self._child.stdin.flush()
            if answer := self._child.stdout.readline():
                return str(json.loads(answer))
            self._close()
            status = self._child.returncode
        if status == -signal.SIGPROF:
            return f"it takes more than {TRIAL_CPU_S:g} s to compile and start"
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            return "it is too large, or its rules refer to each other too deeply"
        raise RequestError(f"the check of the grammar ended with status {status}", code=ERROR_CODE_INTERNAL)


def try_grammar(tokenizer: LLTokenizer, vocab_size: int, source: str) -> str:
    """Compiles it, and writes the start of one reply."""
    matcher, rng = new_matcher(tokenizer, source), random.Random(0)
    for step in range(TRIAL_STEPS):
        if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES or len(matcher.compute_ff_tokens()) > MAX_FORCED_TOKENS:
            return f"it {FORCES_TOO_MUCH}"
        allowed = bytearray(matcher.compute_logit_bias().translate(b"\0" + b"\1" * 255))
        if matcher.is_error():
            # Past the start, a dead end may be one that a model would never walk into.
            return error_line(matcher) if step == 0 else ""
        may_end, allowed[tokenizer.eos_token] = allowed[tokenizer.eos_token], 0
        if (first := allowed.find(1, 0, vocab_size)) < 0:
            return "" if may_end or step else "it allows no token of this model"
        matcher.consume_token(max(first, allowed.rfind(1, 0, rng.randrange(vocab_size))))
    return ""


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    backend_json, eos_token, vocab_size = json.loads(sys.stdin.buffer.readline())
    try:
        tokenizer, unusable = matcher_tokenizer(backend_json, eos_token), ""
    except ValueError as error:
        unusable = f"the model's tokenizer does not support grammars: {error}"
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, TRIAL_CPU_S)  # its signal ends the process
            fault = unusable or thread.submit(try_grammar, tokenizer, vocab_size, json.loads(line)).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    main()
