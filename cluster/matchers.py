"""How llguidance is set up. A router checks a grammar just as the nodes will run it."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_ERROR_CHARACTERS = 300
# The matcher tokenises all of a forced run anew for each of its tokens, so a longer one would slow the whole batch.
MAX_FORCED_TOKENS = 4096
# Sets of tokens that a mask takes whole if it can: whitespace, and the insides of JSON strings by length. These are
# finer than llguidance's own, which pays as a string nears its maxLength.
SLICES = (r"[ \n\r\t]+", *(r'[^"\\\x00-\x1F\x7F]' + n for n in ("{1,3}", "{1,6}", "{1,10}", "{1,15}", "{1,30}", "+")))


def matcher_tokenizer(backend_json: str, eos_token: int | None) -> LLTokenizer:
    """Holds the GIL for a second or two if there are 128,000 tokens. Raises ValueError."""
    if eos_token is None:
        raise ValueError("it has no end-of-sequence token")
    # llguidance tokenises the text that a grammar forces, and needs exactly that text back.
    backend = json.loads(backend_json) | {"truncation": None, "padding": None}
    if (backend["normalizer"] or {}).get("type") in ("NFC", "NFKC"):
        backend["normalizer"] = None
    return LLTokenizer(json.dumps(backend), eos_token=eos_token, slices=list(SLICES))


def new_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """Releases the GIL. A bad grammar gives a matcher in its error state."""
    return LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))


def error_line(matcher: LLMatcher) -> str:
    """The cause, without the lines of the grammar that llguidance quotes after it."""
    cause = re.split(r"\n *\d+ \||<non-verbose/>", matcher.get_error(), maxsplit=1)[0]
    line = " ".join(cause.replace("NoExtensionBias", "no text can complete it").split())
    half = MAX_ERROR_CHARACTERS // 2
    return line if len(line) <= MAX_ERROR_CHARACTERS else f"{line[:half]}...{line[-half:]}"
