"""How well a model, as a node's flags make it compute, predicts a text."""

import math
from array import array
from collections.abc import Sequence

import torch

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.core.plan import Plan, Span
from baton.engine.core.sequence import Sequence as EngineSequence
from baton.engine.loading import load_runner
from baton.proto.node_pb2 import Job

HEAD_ROWS = 256


@torch.inference_mode()
def perplexity(settings: Settings, tokens: Sequence[int], window: int) -> float:
    """The text is cut into windows, in each of which every token but the first is predicted from those before it."""
    loaded = load_runner(
        settings, lambda shape, dtype, device: torch.empty(shape, dtype=dtype, device=device), lambda _: None
    )
    stepper, pages = loaded.stepper, array("i", range(loaded.pool.shape[1]))
    if stepper is None:
        raise StartError("an encoder predicts no next token, so it has no perplexity")
    sequence = EngineSequence(Job(), now=0)
    total, predicted = 0.0, 0
    for first in range(0, len(tokens) - 1, window):
        ids = array("i", tokens[first : first + window])
        if len(ids) < 2:
            break
        hidden = stepper.hidden(stepper.pack(Plan([Span(sequence, 0, len(ids) - 1, pages, False)], ids[:-1])))
        targets = torch.tensor(ids[1:], dtype=torch.int64, device=hidden.device)
        for rows, expected in zip(hidden.split(HEAD_ROWS), targets.split(HEAD_ROWS), strict=True):
            total += torch.nn.functional.cross_entropy(stepper.head(rows).float(), expected, reduction="sum").item()
        predicted += len(targets)
    return math.exp(total / predicted)
