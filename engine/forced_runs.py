"""Finds a forced run that is too long before llguidance walks into it.

llguidance follows forced text to its end in one call, with the GIL held. That takes seconds for `x{200000}`, and never
ends for `/x+/ "x"`, where the first terminal takes every x. A matcher that forces nothing can look a token at a time.
"""

from collections.abc import Iterator

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from baton.cluster.matchers import FORCES_TOO_MUCH, MAX_FORCED_BYTES, MAX_FORCED_TOKENS, error_line


class Scout:
    def __init__(self, tokenizer: LLTokenizer, matcher: LLMatcher) -> None:
        """`matcher` has the grammar that `without_forcing` gives."""
        self._tokenizer = tokenizer
        self._matcher = matcher
        # Two tokens that open with different bytes. While both are allowed, nothing is forced and no mask is needed.
        self._rivals: tuple[int, ...] = ()

    def branch(self) -> "Scout":
        branch = Scout(self._tokenizer, self._matcher.deep_copy())
        branch._rivals = self._rivals
        return branch

    def follow(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)

    def fault(self) -> str:
        """Why the text that is forced from here on must not be followed, or nothing."""
        if self._rivals and all(self._matcher.validate_tokens([token]) for token in self._rivals):
            return ""
        ahead, size = self._matcher.deep_copy(), 0
        for _ in range(MAX_FORCED_TOKENS + 1):
            if ahead.is_accepting() or (token := self._longest_forced(ahead)) is None:
                return f"the grammar failed: {error_line(ahead)}" if ahead.is_error() else ""
            if (size := size + len(self._tokenizer.decode_bytes([token]))) > MAX_FORCED_BYTES:
                break
            ahead.consume_token(token)
        return f"the grammar {FORCES_TOO_MUCH}"

    def _longest_forced(self, matcher: LLMatcher) -> int | None:
        """Deep in a forced run, each allowed token is a prefix of the longest. None where that is not so."""
        longest, longest_text = None, b""
        mask = matcher.compute_bitmask()
        for token in () if matcher.is_error() else _allowed(mask):
            text = self._tokenizer.decode_bytes([token])
            if text.startswith(longest_text):
                longest, longest_text = token, text
            elif not longest_text.startswith(text):
                if longest is not None and text[0] != longest_text[0]:
                    self._rivals = longest, token
                return None
        return longest


def _allowed(mask: bytes) -> Iterator[int]:
    words = np.frombuffer(mask, np.uint32)
    for index in np.flatnonzero(words != 0):
        word = words.item(index)
        while word:
            yield 32 * int(index) + (word & -word).bit_length() - 1
            word &= word - 1
