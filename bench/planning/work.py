"""The terms of a planned step's time, for fitting costs and for charging them."""

from collections.abc import Iterable

from baton.cluster.costs import LIGHT_ROWS, Work, chunk_pairs
from baton.engine.core.plan import Span


def step_work(
    spans: Iterable[Span], row_multiple: int, padded_rows: int, streams: int = 0, stream_keys: int = 0
) -> Work:
    """Of the spans, and of `streams` more that decode over `stream_keys` tokens."""
    rows, pairs, keys = streams, 0, 0
    for _, start, end, _, _ in spans:
        rows += end - start
        if end - start > 1:
            pairs += chunk_pairs(start, end)
            keys += end
        else:
            stream_keys += end
    if pairs and rows <= padded_rows:
        rows += -rows % row_multiple
    return Work(not pairs, bool(pairs), rows, max(0, rows - LIGHT_ROWS), stream_keys, pairs, keys)
