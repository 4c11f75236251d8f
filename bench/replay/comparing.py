"""Whether an answer is the one that was recorded, and if not, where it parts from it."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import msgspec

from baton.bench.replay.cases import WHOLE
from baton.cluster.dump_format import Answer

# For embeddings and scores, whose last bits depend on the batch.
TOLERANCE = 1e-4
EXCERPT_CHARACTERS = 40


class Difference(msgspec.Struct):
    choice: int
    # "output_ids", "text", "result" or "finish_reason".
    field: str
    position: int | None
    recorded: Any
    replayed: Any
    # The two texts, from a little before they part.
    recorded_text: str = ""
    replayed_text: str = ""


def can_compare(answer: Answer) -> bool:
    return answer.finish_reason in WHOLE or bool(answer.output_ids)


def compare(recorded: Answer, replayed: Answer) -> Difference | None:
    """An answer that did not finish is compared as far as it got."""
    is_whole, index = recorded.finish_reason in WHOLE, recorded.index
    ids = replayed.output_ids if is_whole else replayed.output_ids[: len(recorded.output_ids)]
    character = _first_unequal(recorded.text, replayed.text)
    start = max(0, (character or 0) - EXCERPT_CHARACTERS // 4)
    texts = [text[start : start + EXCERPT_CHARACTERS] for text in (recorded.text, replayed.text)]
    if (at := _first_unequal(recorded.output_ids, ids)) is not None:
        return Difference(index, "output_ids", at, _item(recorded.output_ids, at), _item(ids, at), *texts)
    if not is_whole:
        return None
    if (at := character) is not None:
        return Difference(index, "text", at, _item(recorded.text, at), _item(replayed.text, at), *texts)
    for at, (then, now) in enumerate(zip_longest(recorded.result, replayed.result)):
        if not _are_close(then, now):
            return Difference(index, "result", at, then, now)
    if recorded.finish_reason != replayed.finish_reason:
        return Difference(index, "finish_reason", None, recorded.finish_reason, replayed.finish_reason)
    return None


def _are_close(one: float | None, other: float | None) -> bool:
    if one is None or other is None:
        return one is other
    return math.isclose(one, other, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _first_unequal(first: Sequence[Any], second: Sequence[Any]) -> int | None:
    return next((at for at, (one, other) in enumerate(zip_longest(first, second)) if one != other), None)


def _item(items: Sequence[Any], at: int) -> Any:
    return items[at] if at < len(items) else None
