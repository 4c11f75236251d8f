"""The form that a request asks its reply to have, as a grammar for llguidance that has passed a trial."""

import json
import re
import threading
from collections import OrderedDict
from hashlib import sha256
from typing import Any

from llguidance import regex_to_lark

from baton.cluster.errors import RequestError
from baton.cluster.matchers import MAX_FORCED_TOKENS, grammar_source
from baton.proto import inference_pb2 as pb
from baton.router.gbnf import gbnf_to_lark, is_gbnf, lark_literal
from baton.router.grammar_trial import Trials
from baton.router.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 2**19
CACHED_VERDICTS = 4096
# All that may stand between two parts of a JSON text: enough to indent, and nothing to loop on.
JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,32}"
# Options of a Lark rule that would need the sampler's help, or tokens taken back.
UNHONOURED_OPTION = re.compile(r"^[ \t]*[\w?!-]+[ \t]*\[[^]\n]*\b(temperature|stop)[ \t]*=", re.MULTILINE)


class UntriedGrammar(Exception):
    """The grammar needs a trial, for which the caller would not wait."""


def json_rule(schema: str | dict[str, Any] | bool, field: str = "json_schema") -> str:
    """A Lark expression for the JSON texts that fit a schema, which may itself be JSON text."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if parsed is not True and not isinstance(parsed, dict):
            raise RequestError(f"{field} must be a JSON object", field)
        # These options are ours to set: others would let keywords go unenforced.
        options = {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}
        whole = options if parsed is True else parsed | options
        return f"%json {json.dumps(whole, allow_nan=False, ensure_ascii=False, separators=(',', ':'))}"
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not valid JSON: {error}", field) from error


class Grammars:
    """For any number of threads. A call may take seconds, so make none on an event loop."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._added_tokens = tokenizer.added_tokens
        self._trials = Trials(tokenizer.backend_json, tokenizer.eos_token_id, vocab_size)
        # By the source's digest, the least recently used first.
        self._faults: OrderedDict[bytes, str] = OrderedDict()
        self._lock = threading.Lock()

    def compile(
        self,
        params: pb.SamplingParams,
        lark: str | None = None,
        after: str = "",
        opener: str = "",
        may_try: bool = True,
    ) -> str | None:
        """A `Grammar.source`, or None if nothing constrains the reply. `lark`, for tools, replaces the params' own.

        Reasoning is free text that ends with `after`. It may begin with `opener`; with no opener, it has begun.
        """
        field = "tools" if lark is not None else params.WhichOneof("grammar")
        if field is None:
            return None
        if lark is not None:
            text = lark
        elif field == "choices":
            text = " | ".join(map(lark_literal, params.choices.texts))
        else:
            text = getattr(params, field)
        if (size := len(text.encode(errors="replace"))) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"{field} has {size} bytes, and may have {MAX_GRAMMAR_BYTES}", field)
        larks = {"reply": _to_lark(field, text)}
        may_force_long = field in ("regex", "ebnf") or _may_force_long(larks["reply"])
        source = grammar_source(larks, may_force_long)
        fault = self._fault(source, may_try)  # alone first, since a trial would not get past the reasoning
        if after and not fault:
            source = grammar_source({"whole": self._reasoning_first(after, opener)} | larks, may_force_long)
            fault = self._fault(source, may_try)
        if fault:
            raise RequestError(f"{field} cannot be enforced: {fault}", field)
        return source

    def _fault(self, source: str, may_try: bool) -> str:
        key = sha256(source.encode()).digest()
        if (fault := self._faults.get(key)) is None:
            if not may_try:
                raise UntriedGrammar
            fault = self._trials.fault(source)
        with self._lock:
            self._faults[key] = fault
            self._faults.move_to_end(key)
            if len(self._faults) > CACHED_VERDICTS:
                self._faults.popitem(last=False)
        return fault

    def _reasoning_first(self, after: str, opener: str) -> str:
        added = self._added_tokens
        if after in added:
            # The reply's parser would take the marker spelled out in other tokens for the end too.
            thought = f"thought: UNMARKED <[{added[after]}]>\nUNMARKED: TEXT & ~(TEXT {lark_literal(after)} TEXT)"
        else:
            thought = f"thought[lazy]: TEXT {lark_literal(after)}"
        reasoning = r"thought /\n{1,2}/?"
        if opener:
            reasoning = f"({f'<[{added[opener]}]>' if opener in added else lark_literal(opener)} {reasoning})?"
        return f"start: {reasoning} @reply\n{thought}\nTEXT: /(?s:.*)/"


def _may_force_long(lark: str) -> bool:
    """For JSON, where whitespace is a choice after every string, or a list. Only a pattern or a long literal can."""
    literals = re.sub(r"\\.", "_", lark).split('"')
    return '"pattern' in lark or max(map(len, literals)) > MAX_FORCED_TOKENS


def _to_lark(field: str, text: str) -> str:
    if field == "json_schema":
        return f"start: {json_rule(text)}"
    if not text:
        raise RequestError(f"{field} must not be empty", field)
    if field == "regex":
        return f"start: /{regex_to_lark(text, 'dw')}/"
    if field == "choices":
        return f"start: CHOICE\nCHOICE: {text}"  # as one terminal, since the parser takes only 2,000 alternatives
    if field == "tools":
        return text
    if not is_gbnf(text):
        if option := UNHONOURED_OPTION.search(text):
            raise RequestError(f"ebnf: the rule option {option[1]!r} is not supported", field)
        return text
    try:
        return gbnf_to_lark(text)
    except ValueError as error:
        raise RequestError(f"ebnf is not valid GBNF: {str(error)[:200]}", field) from error
