"""What a source of draft tokens must offer. A wrong draft costs time, and never changes a reply."""

from typing import NamedTuple, Protocol

from baton.engine.core.sequence import Sequence


class Order(NamedTuple):
    """Asks for this many `tokens` after `sequence.tokens`.

    The target's KV is there for all but the last of those tokens. `sequence.pages` covers the drafts' positions too,
    and no other sequence reads the positions from the last token's on.
    """

    sequence: Sequence
    tokens: int


class Drafter(Protocol):
    """What it keeps for a sequence is a cache: a sequence may come from a peer, lose its pages or end at any time."""

    def grade(self, sequence: Sequence) -> int:
        """0 if it has nothing to suggest, else a small number. Acceptance is learnt for each grade by itself.

        It must be quick. It is also asked while a step is sampling the sequence's next token.
        """

    def draft(self, orders: list[Order]) -> list[list[int]]:
        """At most as many as each asks for. The step that will verify them waits for this call."""
