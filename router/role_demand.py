"""How many nodes of each role the present traffic needs, from the nodes' load reports alone.

The reports cover every router's requests. Work is counted by its kind and not by the node that did it, so a prompt that
a decode node computes is demand for prefill.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from baton.cluster.costs import CostModel
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, Member, Role

# The time constant of the averages.
MEMORY_S = 3.0
# The share of a node's time, slots and pages that is planned for. The rest is for bursts.
USABLE_SHARE = 0.9
# One prompt in this many may wait for longer than the target allows.
ONE_LATE_IN = 10
# A queue counts as the work that would clear it in this time.
CATCH_UP_S = 20.0
# Where a stream alone misses the target, its batch may be this much slower than it.
LEAST_SLOWDOWN = 1.1
# Costs differ little between nodes, so only this many are asked for theirs.
SAMPLED_NODES = 8


class Demand(NamedTuple):
    """In nodes, with fractions."""

    prefill: float = 0.0
    decode: float = 0.0


class _Counters(NamedTuple):
    prompts: int
    prompt_tokens: int
    tokens_generated: int
    busy_s: float
    queued_tokens: int
    role: Role


class _Traffic(NamedTuple):
    """Sums over the nodes."""

    prompts_per_s: float = 0.0
    prompt_tokens_per_s: float = 0.0
    queue_growth_per_s: float = 0.0
    # How many prefill nodes were busy, and the tokens that they computed.
    timed_nodes: float = 0.0
    timed_tokens_per_s: float = 0.0
    reply_tokens_per_s: float = 0.0
    queued_tokens: float = 0.0
    streams: float = 0.0
    stream_tokens: float = 0.0
    # Requests that decode nodes have admitted, and those that they have no room for.
    admitted: float = 0.0
    held_back: float = 0.0


class DemandMeter:
    def __init__(self, ttft_target_s: float, itl_target_s: float) -> None:
        self._ttft_target_s = ttft_target_s
        self._itl_target_s = itl_target_s
        self._counters: dict[str, _Counters] = {}
        self._traffic = _Traffic()

    def measure(self, nodes: Sequence[Member], elapsed_s: float) -> Demand:
        """`elapsed_s` is the time since the last call."""
        before, self._counters = self._counters, {node.id: _counters_of(node) for node in nodes}
        if not nodes:
            return Demand()
        if elapsed_s > 0:
            rows = (_traffic_of(node, before.get(node.id), self._counters[node.id], elapsed_s) for node in nodes)
            latest, weight = map(sum, zip(*rows, strict=True)), 1 - math.exp(-elapsed_s / MEMORY_S)
            self._traffic = _Traffic(*(a + weight * (b - a) for a, b in zip(self._traffic, latest, strict=True)))
        prefills = [node for node in nodes if node.role == ROLE_PREFILL] or nodes
        decodes = [node for node in nodes if node.role == ROLE_DECODE] or nodes
        prefill = fmean(self._prefill_nodes(node, len(prefills)) for node in prefills[:SAMPLED_NODES])
        decode = fmean(map(self._decode_nodes, decodes[:SAMPLED_NODES]))
        # The prompts that decode nodes hold back have reached no prefill node's queue yet.
        traffic = self._traffic
        growth = 1 + traffic.held_back / max(1.0, traffic.admitted, traffic.prompts_per_s * CATCH_UP_S)
        return Demand(prefill * growth, decode)

    def _prompt_length(self) -> int:
        traffic = self._traffic
        # Less than one prompt in the averages' memory: as far as is known, it is all one prompt.
        return max(1, round(traffic.prompt_tokens_per_s / max(traffic.prompts_per_s, 0.1 / MEMORY_S)))

    def _prefill_nodes(self, like: Member, working: int) -> float:
        traffic, length = self._traffic, self._prompt_length()
        costs = CostModel(like.load.costs)
        prompt_s = costs.prompt_s(0, length, like.capacity.chunk_tokens or length)
        # Elsewhere prompts ride along in steps that run anyway, so they are priced without a step's fixed cost.
        token_s = max(0.0, prompt_s - like.load.costs.mixed_step_s) / length
        offered_tokens_per_s = traffic.prompt_tokens_per_s + traffic.queue_growth_per_s
        busy = max(0.0, traffic.timed_nodes + (offered_tokens_per_s - traffic.timed_tokens_per_s) * token_s)
        slack_s = max(self._ttft_target_s - prompt_s, prompt_s, 1e-3)
        # With c nodes, a wait beyond t has a chance of about exp(-(c - busy) t / prompt_s), and of busy / c at most.
        spare = math.log(ONE_LATE_IN) * prompt_s / slack_s
        overdue_s = max(0.0, traffic.queued_tokens * token_s - working * slack_s)
        return min(busy / USABLE_SHARE + spare, busy * ONE_LATE_IN) + overdue_s / CATCH_UP_S

    def _decode_nodes(self, like: Member) -> float:
        traffic, capacity, costs = self._traffic, like.capacity, CostModel(like.load.costs)
        length = round(traffic.stream_tokens / traffic.streams) if traffic.streams > 0.01 else self._prompt_length()

        def step_s(streams: int) -> float:
            return costs.step_s(streams, streams * length)

        limit_s = max(self._itl_target_s, LEAST_SLOWDOWN * step_s(1))
        sizes = range(1, min(capacity.max_running_requests, capacity.kv_tokens // max(1, length)) + 1)
        batch = max(1, bisect_right(sizes, limit_s, key=step_s))
        # A node that is full of requests which await their prompts is not short of room for streams.
        streams = traffic.streams * (1 + traffic.held_back / max(1.0, traffic.admitted))
        # Streams that run faster than the target would be more at that pace. Slower ones are all there already.
        return max(traffic.reply_tokens_per_s * step_s(batch), streams) / batch / USABLE_SHARE


def _counters_of(node: Member) -> _Counters:
    load = node.load
    return _Counters(
        load.prompts_computed,
        load.prompt_tokens_computed,
        load.tokens_generated,
        load.busy_s,
        load.queued_tokens,
        node.role,
    )


def _traffic_of(node: Member, before: _Counters | None, after: _Counters, elapsed_s: float) -> _Traffic:
    load, before = node.load, before or after
    prompts, tokens = after.prompts - before.prompts, after.prompt_tokens - before.prompt_tokens
    timed, decodes = before.role == after.role == ROLE_PREFILL, node.role == ROLE_DECODE
    return _Traffic(
        prompts / elapsed_s,
        tokens / elapsed_s,
        (after.queued_tokens - before.queued_tokens) / elapsed_s,
        timed * (after.busy_s - before.busy_s) / elapsed_s,
        timed * tokens / elapsed_s,
        (not timed) * max(0, after.tokens_generated - before.tokens_generated - prompts) / elapsed_s,
        load.queued_tokens,
        decodes * load.streams,
        decodes * load.stream_tokens,
        decodes * load.running,
        decodes * load.waiting,
    )
