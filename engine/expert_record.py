"""How many tokens chose each expert between two moments.

The layers always count, since a CUDA graph cannot be told to stop. So a record is the difference of two readings.
"""

import json
from collections.abc import Callable

import numpy as np

from baton.cluster.errors import RequestError
from baton.models.decoder import Decoder
from baton.models.experts import ExpertsMlp
from baton.models.registry import Model
from baton.models.shard import Shard

# What rank 0 sends to another stage.
COUNTS_CALL = b"expert counts"

Counts = dict[int, list[int]]


def expert_layers(model: Model) -> list[ExpertsMlp]:
    return [mlp for _, mlp in model.layers if isinstance(mlp, ExpertsMlp)] if isinstance(model, Decoder) else []


def answer_counts(layers: list[ExpertsMlp]) -> bytes:
    return json.dumps([(each.layer, each.mixture.counts.tolist()) for each in layers]).encode()


class ExpertRecord:
    """For rank 0, whose own `layers` these are. A stage's ranks all route every token, so one of them is asked."""

    def __init__(
        self, layers: list[ExpertsMlp], shard: Shard, on_step_thread: Callable[[Callable[[], None]], None]
    ) -> None:
        self.layers = layers
        self._shard = shard
        self._on_step_thread = on_step_thread
        self._started: Counts | None = None
        self._stopped: Counts | None = None

    def start(self) -> dict[str, object]:
        """Forgets any earlier record."""
        self._started, self._stopped = self._read(), None
        return {"recording": True}

    def stop(self) -> dict[str, object]:
        if self._started is None or self._stopped is not None:
            raise RequestError("it is not recording the expert distribution")
        self._stopped = self._read()
        return {"recording": False}

    def dump(self) -> dict[str, object]:
        if self._started is None:
            raise RequestError("it has no record; call start_expert_distribution_record first")
        ended = self._stopped or self._read()
        counts = np.subtract(list(ended.values()), list(self._started.values())).tolist()
        return {"recording": self._stopped is None, "layers": list(ended), "counts": counts}

    def _read(self) -> Counts:
        """By layer, since the node started. It waits for the steps that have been launched."""
        shard, answers = self._shard, list[bytes]()
        self._on_step_thread(lambda: answers.append(answer_counts(self.layers)))
        answers += (shard.peers.call(stage * shard.tp_size, COUNTS_CALL) for stage in range(1, shard.pp_size))
        return dict(sorted(entry for answer in answers for entry in json.loads(answer)))
