"""Drafts from a sequence's own history: what followed the last time that it ended as it does now."""

from array import array
from itertools import cycle, islice

from baton.engine.core.drafter import Order
from baton.engine.core.sequence import Sequence

SHORTEST_MATCH = 2
LONGEST_MATCH = 16
# The search has no index, so that a long prompt costs nothing on arrival. This bounds what it reads.
WINDOW_TOKENS = 32768


class NgramDrafter:
    def grade(self, sequence: Sequence) -> int:
        """A longer match is a better guess."""
        return longest_match(sequence.tokens)[0].bit_length()

    def draft(self, orders: list[Order]) -> list[list[int]]:
        drafts = []
        for sequence, count in orders:
            _, end = longest_match(sequence.tokens)
            # A match that runs into the present is a loop, which is taken to go on.
            drafts.append(list(islice(cycle(sequence.tokens[end : end + count]), count)))
        return drafts


def longest_match(tokens: "array[int]") -> tuple[int, int]:
    """The length and end of the latest among the longest earlier runs that equal the last tokens. Length 0 if none."""
    first, size = max(0, len(tokens) - WINDOW_TOKENS), tokens.itemsize
    data = tokens[first:].tobytes()
    length, end, limit = 0, len(tokens), len(data) - size
    while length < LONGEST_MATCH:
        wanted = max(length + 1, SHORTEST_MATCH)
        if (at := data.rfind(data[-wanted * size :], 0, limit)) < 0:
            break
        limit = at + wanted * size - 1
        if at % size == 0:  # or else the bytes straddle other tokens
            length, end = wanted, first + at // size + wanted
            while length < min(LONGEST_MATCH, end - first) and tokens[end - length - 1] == tokens[-length - 1]:
                length += 1
    return length, end
