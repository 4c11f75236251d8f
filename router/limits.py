"""What the nodes can serve, and the refusals of what goes beyond a limit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb

# Up to here, a loop is quicker than a call into numpy.
FEW_TOKENS = 64


@dataclass(frozen=True)
class Limits:
    """What the nodes can serve."""

    vocab_size: int
    context_length: int
    kv_tokens: int
    # What even the smallest node holds. A reply with no limit of its own stops there, so that any node can serve it.
    common_length: int = 0
    hidden_size: int = 0
    processors: frozenset[str] = frozenset()

    @property
    def max_length(self) -> int:
        return min(self.context_length, self.kv_tokens)


def check_size(field: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise RequestError(f"{field} has {size} {unit}; the limit is {limit}", field)


def check_token_ids(field: str, tokens: Sequence[int], vocab_size: int) -> None:
    if not tokens:
        return
    for token in _extremes(tokens):
        if not 0 <= token < vocab_size:
            message = f"token id {token} from {field} is outside the model's vocabulary, 0 to {vocab_size - 1}"
            raise RequestError(message, field)


def too_long(size: str, total_tokens: int, limits: Limits, field: str) -> RequestError:
    if total_tokens > limits.context_length:
        bound = f"the model's maximum context length is {limits.context_length} tokens"
    else:
        bound = f"the KV pool holds {limits.kv_tokens} tokens"
    return RequestError(f"{size}, but {bound}", field, pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED)


def _extremes(tokens: Sequence[int]) -> tuple[int, int]:
    if len(tokens) <= FEW_TOKENS:
        return min(tokens), max(tokens)
    ids = np.asarray(tokens)  # protobuf fills it in one copy, with no object for each id
    return int(ids.min()), int(ids.max())
