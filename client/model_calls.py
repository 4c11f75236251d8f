"""From plain values to the messages that change the model, and back. The HTTP routes use the same words."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

from baton.cluster.errors import RequestError
from baton.proto import cluster_pb2
from baton.proto import model_pb2 as pb
from baton.proto.cluster_pb2 import Memory, Pause

T = TypeVar("T")

RunningRequests = Literal["finish", "abort", "continue"]
PauseMode = Literal["abort", "in_place", "retract"]

DEFAULT_GROUP = "weight_update_group"
RUNNING = {
    "finish": cluster_pb2.RUNNING_FINISH,
    "abort": cluster_pb2.RUNNING_ABORT,
    "continue": cluster_pb2.RUNNING_CONTINUE,
}
PAUSE_MODES = {"abort": Pause.MODE_ABORT, "in_place": Pause.MODE_IN_PLACE, "retract": Pause.MODE_RETRACT}
MEMORY_TAGS = ("kv_cache", "weights")


class Changed(NamedTuple):
    """What the cluster serves after a change."""

    weight_version: str
    # Each name's path.
    adapters: dict[str, str]
    # Those that took part; for a group, in the order of their ranks.
    nodes: list[str]

    @classmethod
    def of(cls, response: pb.ChangeModelResponse) -> Self:
        state = response.state
        return cls(state.weights.version, {each.name: each.path for each in state.adapters}, response.nodes[:])


def update(weight_version: str, running_requests: str | None, **source: Any) -> pb.ChangeModelRequest:
    """`source` is one of `UpdateWeights.source`."""
    running = None if running_requests is None else _one_of(RUNNING, running_requests, "running_requests")
    return pb.ChangeModelRequest(
        update_weights=pb.UpdateWeights(weight_version=weight_version, running=running, **source)
    )


def broadcast(
    group_name: str, names: Sequence[str], dtypes: Sequence[object], shapes: Sequence[Sequence[int]]
) -> pb.Broadcast:
    """A dtype is torch's own, or its name with or without "torch."."""
    for param, values in (("dtypes", dtypes), ("shapes", shapes)):
        if len(values) != len(names):
            raise RequestError(f"{param} has {len(values)} items, but names has {len(names)}.", param)
    tensors = [
        pb.TensorSpec(name=name, dtype=str(dtype).removeprefix("torch."), shape=shape)
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True)
    ]
    return pb.Broadcast(group_name=group_name, tensors=tensors)


def pause(mode: str) -> pb.ChangeModelRequest:
    return pb.ChangeModelRequest(pause_generation=pb.PauseGeneration(mode=_one_of(PAUSE_MODES, mode, "mode")))


def memory(tags: Iterable[str]) -> Memory:
    """No tag means both."""
    tags = {tags} if isinstance(tags, str) else set(tags)
    if other := tags.difference(MEMORY_TAGS):
        raise RequestError(f"tags holds {min(other)[:100]!r}; it takes {' and '.join(MEMORY_TAGS)}.", "tags")
    return Memory(**dict.fromkeys(tags or MEMORY_TAGS, True))


def nested_values(tensor: pb.GetWeightsResponse) -> list[Any]:
    values: list[Any] = array("f", tensor.data).tolist()
    for size in reversed(tensor.shape[1:]):
        values = [values[start : start + size] for start in range(0, len(values), size or 1)]
    return values


def _one_of(choices: Mapping[str, T], name: str, param: str) -> T:
    if name not in choices:
        raise RequestError(f"{param} must be one of {', '.join(choices)}.", param)
    return choices[name]
