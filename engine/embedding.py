"""What every model that generates nothing needs of a node, whether it is an encoder or a decoder."""

from collections.abc import Callable, Collection
from pathlib import Path

from baton.engine.core.plan import Plan, Runner, Sampled
from baton.models.config import Config, read_json_object
from baton.proto.node_pb2 import POOLING_FIRST, POOLING_LAST, POOLING_MEAN

EMBEDDINGS = (POOLING_FIRST, POOLING_LAST, POOLING_MEAN)


class PoolingOnly:
    """Fails any job but these `poolings`. A router with other flags might send one, and would get nonsense back."""

    def __init__(self, runner: Runner, poolings: Collection[int]) -> None:
        self._runner = runner
        self._poolings = poolings

    def forward(self, plan: Plan) -> None:
        self._runner.forward(plan)

    def sample(self, plan: Plan) -> Callable[[], list[Sampled]]:
        wait = self._runner.sample(plan)
        sequences = [span.sequence for span in plan.sampling]
        served = [each.wants_no_token and each.job.readout.pooling in self._poolings for each in sequences]
        refusal = Sampled(0, error="the node cannot do this task; give routers and nodes the same --is-embedding")
        return lambda: [result if is_served else refusal for result, is_served in zip(wait(), served, strict=True)]


def trained_length(folder: Path, max_positions: int) -> int:
    """The longest input that the files of Sentence Transformers allow. Newer ones leave it to the tokenizer's."""
    if not (folder / "modules.json").exists():
        return max_positions
    for name, key in (("sentence_bert_config.json", "max_seq_length"), ("tokenizer_config.json", "model_max_length")):
        config = Config(read_json_object(folder / name) if (folder / name).exists() else {})
        if config.get(key) is not None:
            return max(1, min(int(config.number(key)), max_positions))
    return max_positions
