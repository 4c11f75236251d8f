"""How long a prompt would take on a node, and whether a decode node had better compute it itself."""

from typing import NamedTuple

from baton.router.cache_map import Prefixes
from baton.router.node_view import NodeView
from baton.router.speeds import Speed

# Until a node has measured it, bringing a token's KV is taken to cost this share of computing it.
UNMEASURED_SHARE = 0.1
# A prompt is short with at most so many new tokens, and mostly cached with at most this share of new ones.
SHORT_TOKENS = 512
NEW_SHARE = 0.25
# A decode node must be expected to take at most this share of the hand-off's time.
LOCAL_TIME_SHARE = 0.8
# With no `--itl-target`, a prompt may make one step of the running streams so many times as long.
MAX_STEP_GROWTH = 2.0
# Like nodes measure unlike costs, on a busy machine above all. Within this factor they count as alike.
ALIKE_FACTOR = 2.0


class Estimate(NamedTuple):
    # What the node is left to compute.
    new_tokens: int
    # To bring the rest from host memory or a peer, and compute these.
    work_s: float


def estimate(node: NodeView, prefixes: Prefixes, peer_tokens: int, speed: Speed) -> Estimate:
    """As a node does, this takes a prefix from host memory and then from a peer, each only if that is faster."""
    start, host_tokens = prefixes.held_tokens(node)
    work_s = 0.0
    for end, is_host in ((host_tokens, True), (peer_tokens, False)):
        if end > start:
            token_s = node.host_token_s if is_host else speed.received_token_s
            bring_s = (end - start) * (token_s or UNMEASURED_SHARE * speed.token_s)
            if bring_s < speed.prompt_s(start, end):
                start, work_s = end, work_s + bring_s
    return Estimate(prefixes.length - start, work_s + speed.prompt_s(start, prefixes.length))


def spares_streams(decode: NodeView, new_tokens: int, length: int) -> bool:
    """Whether the node's streams keep their pace beside these tokens and all those that it has yet to compute."""
    if not (streams := decode.requests):
        return True
    speed, stream_tokens = decode.speed, decode.member.load.stream_tokens
    chunk = min(new_tokens + decode.queued_tokens + decode.presumed_tokens, speed.chunk_tokens)
    # A request that awaits its hand-off has two steps before its second token.
    target_s = decode.capacity.itl_target_s / (1 + (streams > decode.member.load.streams))
    limit_s = target_s or MAX_STEP_GROWTH * speed.model.step_s(streams, stream_tokens)
    start = length - min(new_tokens, chunk)
    return speed.model.step_s(streams, stream_tokens, start, start + chunk) <= limit_s


def is_faster_in_place(decode: NodeView, prefill: NodeView, prefixes: Prefixes, now: float) -> bool:
    """A peer's pages do not count for the decode node: should their fetch fail, its streams would pay."""
    if not decode.is_measured or prefixes.held_tokens(decode)[1] < prefixes.media_end:
        return False
    length, speed = prefixes.length, decode.speed
    local = estimate(decode, prefixes, 0, speed)
    if local.new_tokens > max(SHORT_TOKENS, NEW_SHARE * length) or not spares_streams(decode, local.new_tokens, length):
        return False
    step_s = speed.model.step_s(decode.requests, decode.member.load.stream_tokens)
    queued_tokens = decode.queued_tokens + decode.presumed_tokens
    steps = -(-(queued_tokens + local.new_tokens) // speed.chunk_tokens)
    local_s = queued_tokens * speed.token_s + local.work_s + steps * (step_s - speed.model.step_s(0, 0))

    is_alike = 1 / ALIKE_FACTOR < prefill.speed.token_s / speed.token_s < ALIKE_FACTOR
    speed = speed if is_alike else prefill.speed
    remote = estimate(prefill, prefixes, prefixes.holder_for(prefill, now)[1], speed)
    # The decode node joins the room and adopts the pages between its steps, which costs half a step each time.
    handoff_s = step_s + local.new_tokens * decode.speed.received_token_s
    return local_s <= LOCAL_TIME_SHARE * (prefill.queued_tokens * speed.token_s + remote.work_s + handoff_s)
