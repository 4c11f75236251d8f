"""What the cluster is to serve, as far as this router has heard, and the names by which a request picks from it."""

from collections.abc import Mapping

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import Adapter, ModelState

LORA_IS_OFF = "LoRA is off: start the nodes with --enable-lora"
MAX_QUOTED_CHARS = 200
# An error must fit a status's metadata.
MAX_LISTED_CHARS = 1000


def is_later(state: ModelState, than: ModelState) -> bool:
    return (state.generation, state.author) > (than.generation, than.author)


class Wanted:
    """Only the event loop changes it. Any thread may read it."""

    def __init__(self, model_name: str = "", is_known: bool = True) -> None:
        self.model_name = model_name
        # False until a change or a started node has been heard of. Till then, any name may be an adapter's.
        self.is_known = is_known
        self.has_lora = False
        self.set(ModelState())

    def set(self, state: ModelState) -> None:
        """`state` must not change afterwards."""
        self.state = state
        self.weights_id = state.weights.id
        self.adapters: Mapping[str, Adapter] = {adapter.name: adapter for adapter in state.adapters}
        self.digests = frozenset(adapter.digest for adapter in state.adapters)
        # Why nothing may run, or empty.
        self.hold = _hold(state)

    def check(self, request: pb.GenerateRequest) -> None:
        if self.is_known:
            self.digest_for(request)

    def check_model(self, model: str) -> None:
        if self.is_known and (name := self._adapter_in(model)):
            self._find(name, "model")

    def digest_for(self, request: pb.GenerateRequest) -> str:
        """Of its adapter, or empty. A resumed request keeps what it began with, whatever has become of the name."""
        if request.HasField("resume"):
            accepted = request.resume.accepted
            if accepted.adapter_digest:
                return accepted.adapter_digest
            self.check_model(accepted.model)
        name = self._adapter_in(request.model)
        if name and request.lora_path not in ("", name):
            self._find(name, "model")
            names = f"model names the adapter {name!r}, but lora_path {request.lora_path[:MAX_QUOTED_CHARS]!r}"
            raise RequestError(f"{names}; give one of them", "lora_path")
        if name:
            return self._find(name, "model").digest
        return self._find(request.lora_path, "lora_path").digest if request.lora_path else ""

    def unknown_adapter(self, name: str, field: str) -> RequestError:
        message = f"the adapter {name[:MAX_QUOTED_CHARS]!r} is not loaded"
        if field == "model":
            message = f"the model {name[:MAX_QUOTED_CHARS]!r} is not served here; "
            message += f"this cluster serves {self.model_name!r}"
        return RequestError(f"{message}; {self._loaded()}", field, pb.ERROR_CODE_MODEL_NOT_FOUND)

    def _adapter_in(self, model: str) -> str:
        if model == self.model_name:
            return ""
        return model.removeprefix(f"{self.model_name}:") or model

    def _find(self, name: str, field: str) -> Adapter:
        if (adapter := self.adapters.get(name)) is None:
            raise self.unknown_adapter(name, field)
        return adapter

    def _loaded(self) -> str:
        if not (adapters := self.adapters):
            return "no adapter is loaded" if self.has_lora else LORA_IS_OFF
        names = ", ".join(map(repr, adapters))
        if len(names) > MAX_LISTED_CHARS:
            names = f"{names[:MAX_LISTED_CHARS]}... (/v1/models lists all {len(adapters)})"
        return f"the loaded adapters are {names}"


def _hold(state: ModelState) -> str:
    reasons = ["generation is paused, until /continue_generation"] * state.HasField("pause")
    if parts := [field.name for field, _ in state.released.ListFields()]:
        reasons.append(f"the memory for {' and '.join(parts)} is released, until /resume_memory_occupation")
    return "; ".join(reasons)
