"""How llguidance is set up. A router checks a grammar just as the nodes will run it."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_ERROR_CHARACTERS = 300
# The matcher tokenises all of a forced run anew for each of its tokens, so a longer one would slow the whole batch.
MAX_FORCED_TOKENS = 4096
# Each forced byte may cost the lexer a new state, and a token can have a hundred.
MAX_FORCED_BYTES = 16384
FORCES_TOO_MUCH = f"forces more than {MAX_FORCED_TOKENS} tokens or {MAX_FORCED_BYTES} bytes in a row"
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


def grammar_source(larks: dict[str, str], may_force_long: bool) -> str:
    """Of Lark grammars by name, of which the first is the whole. llguidance ignores the key that it does not know."""
    grammars = [{"name": name, "lark_grammar": lark} for name, lark in larks.items()]
    return json.dumps({"may_force_long": may_force_long, "grammars": grammars})


def without_forcing(source: str) -> str | None:
    """The same grammar, with masks that allow any cut of forced text. None if none of its forced runs can be long."""
    if not source.startswith('{"may_force_long": true'):
        return None
    grammars = json.loads(source)["grammars"]
    grammars[0]["lark_grammar"] += '\n%llguidance {"no_forcing": true}'
    return json.dumps({"grammars": grammars})


def error_line(matcher: LLMatcher) -> str:
    """The cause, without the lines of the grammar that llguidance quotes after it."""
    cause = re.split(r"\n *\d+ \||<non-verbose/>", matcher.get_error(), maxsplit=1)[0]
    line = " ".join(cause.replace("NoExtensionBias", "no text can complete it").split())
    half = MAX_ERROR_CHARACTERS // 2
    return line if len(line) <= MAX_ERROR_CHARACTERS else f"{line[:half]}...{line[-half:]}"
