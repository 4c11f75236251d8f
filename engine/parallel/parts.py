"""Cuts a step's prompt chunks into parts that follow each other through a pipeline's stages.

The engine keeps only two steps in flight, and the second may need the first one's tokens. The parts before a step's
last sample nothing and need no such token, so they fill the stages, however many there are.
"""

from array import array
from dataclasses import replace

from baton.engine.core.plan import Plan


def cut_plan(plan: Plan, stages: int, least_rows: int, page_size: int) -> list[Plan]:
    """Parts of about equal size. The last has every span's end, and so samples the rows that `plan` does."""
    parts = min(stages, len(plan.token_ids) // least_rows)
    if parts < 2 or not plan.mixed or plan.readings or plan.embedded:
        return [plan]
    rows, early = -(-len(plan.token_ids) // parts), []
    for _ in range(parts - 1):
        part, plan = _take_rows(plan, rows, page_size)
        early += [part] if part.spans else []
    return [*early, plan]


def _take_rows(plan: Plan, rows: int, page_size: int) -> tuple[Plan, Plan]:
    """Up to `rows` that can run ahead, and the rest."""
    ahead, rest = Plan(), replace(plan, spans=[], token_ids=array("i"))
    # A span may start from cached pages that an earlier span of the same step has yet to fill.
    unfilled: set[int] = set()
    row = 0
    for span in plan.spans:
        length = span.end - span.start
        count = min(length - 1, rows - len(ahead.token_ids))
        if count and not unfilled.isdisjoint(span.pages[: span.start // page_size]):
            count = 0
        if count:
            ahead.spans.append(span._replace(end=span.start + count, samples=False))
            ahead.token_ids += plan.token_ids[row : row + count]
            ahead.adapted |= bool(span.sequence.adapter)
        rest.spans.append(span._replace(start=span.start + count))
        rest.token_ids += plan.token_ids[row + count : row + length]
        unfilled.update(span.pages[(span.start + count) // page_size : -(-span.end // page_size)])
        row += length
    rest.sampling = [span for span in rest.spans if span.samples]
    return ahead, rest
