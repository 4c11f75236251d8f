"""Pages that come from somewhere else in place of being computed: a lower tier of the cache, or a peer."""

from array import array
from dataclasses import dataclass
from typing import Protocol

from baton.engine.core.sequence import Sequence


@dataclass(eq=False)
class Fetch:
    """The full pages that a sequence lacks. It holds a reference to each until `Scheduler.end_fetch`."""

    sequence: Sequence
    # The index, within the sequence, of the first page here.
    first_page: int
    keys: list[bytes]
    # Where they go in the pool. No step touches these meanwhile.
    pages: "array[int]"
    # Which of the scheduler's sources has it.
    source_index: int = 0
    # The sequence has ended or given its pages up, so the source may stop early.
    abandoned: bool = False


class Source(Protocol):
    # The key of its `TierLoad`.
    name: str

    def begin(self, fetch: Fetch) -> bool:
        """Starts to fill the leading pages, and returns at once. False if it has none, or computing is faster.

        After True, it owes the scheduler one `end_fetch`: later, on the step loop's thread, when it writes no more.
        """
