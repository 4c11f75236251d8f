"""The bodies of the routes that change the model, with SGLang's fields."""

from typing import Annotated, Any, ClassVar

from google.protobuf.json_format import ParseDict, ParseError
from msgspec import Meta
from msgspec.structs import asdict

from baton.client import model_calls
from baton.client.model_calls import DEFAULT_GROUP
from baton.cluster.errors import RequestError
from baton.gateway.fields import MAX_NAME_CHARS, Count, Fields, Int64, Name, Neutral
from baton.proto import model_pb2 as pb

MAX_PATH_CHARS = 4096
# A reply repeats it for each token.
MAX_VERSION_CHARS = 256

Given = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
Path = Annotated[str, Meta(min_length=1, max_length=MAX_PATH_CHARS)]
Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Change(Fields):
    # The caller's names for the message's fields.
    callers_names: ClassVar[dict[str, str]] = {"running": "running_requests"}

    def to_proto(self) -> pb.ChangeModelRequest:
        raise NotImplementedError


class LoadAdapter(Change):
    lora_name: Given
    lora_path: Path
    pinned: bool = False

    callers_names: ClassVar[dict[str, str]] = {"name": "lora_name", "path": "lora_path"}
    unsupported: ClassVar[Neutral] = {"lora_id": ()}

    def to_proto(self) -> pb.ChangeModelRequest:
        call = pb.LoadAdapter(name=self.lora_name, path=self.lora_path, pinned=self.pinned)
        return pb.ChangeModelRequest(load_adapter=call)


class UnloadAdapter(Change):
    lora_name: Given

    callers_names: ClassVar[dict[str, str]] = {"name": "lora_name"}
    unsupported: ClassVar[Neutral] = {"lora_id": ()}

    def to_proto(self) -> pb.ChangeModelRequest:
        return pb.ChangeModelRequest(unload_adapter=pb.UnloadAdapter(name=self.lora_name))


class Update(Change, kw_only=True):
    weight_version: Annotated[str, Meta(max_length=MAX_VERSION_CHARS)] | Int64 = ""
    # The trainer's step, as the version.
    token_step: Int64 = 0
    running_requests: Name | None = None
    abort_all_requests: bool = False
    is_async: bool = False
    keep_pause: bool = False
    # Pages of other weights are of no use, so they go either way, and the reply says so.
    flush_cache: bool = True

    # An update leaves nothing in torch's cache, graphs stay valid, and there is no draft model.
    ignored: ClassVar[frozenset[str]] = frozenset({"torch_empty_cache", "recapture_cuda_graph", "disable_draft_model"})
    unsupported: ClassVar[Neutral] = {"load_format": ("auto", "safetensors"), "manifest": ()}

    def of(self, **source: Any) -> pb.ChangeModelRequest:
        version = str(self.weight_version)
        if self.token_step and version not in ("", str(self.token_step)):
            raise RequestError("token_step and weight_version differ; give only one.", "token_step")
        return model_calls.update(version or str(self.token_step or ""), self._running(), **source)

    def _running(self) -> str | None:
        # In SGLang the abort comes first, and leaves `is_async` nothing to spare.
        param, implied = ("abort_all_requests", "abort") if self.abort_all_requests else ("is_async", "continue")
        if not getattr(self, param):
            return self.running_requests
        if self.running_requests not in (None, implied):
            raise RequestError(f"{param} means running_requests {implied!r}; give only one.", param)
        return implied


class UpdateFromDisk(Update, kw_only=True):
    model_path: Path

    def to_proto(self) -> pb.ChangeModelRequest:
        return self.of(model_path=self.model_path)


class UpdateFromUpload(Update):
    def to_proto(self) -> pb.ChangeModelRequest:
        return self.of(safetensors=pb.Upload())


class UpdateFromTensor(UpdateFromUpload, kw_only=True):
    serialized_named_tensors: str | Annotated[list[str], Meta(min_length=1)] | None = None
    # `CudaTensors`, in protobuf's JSON form.
    cuda_ipc: dict[str, Any] | None = None

    def to_proto(self) -> pb.ChangeModelRequest:
        if (self.serialized_named_tensors is None) == (self.cuda_ipc is None):
            message = "Give one of serialized_named_tensors and cuda_ipc, or send a safetensors file as the body."
            raise RequestError(message, "serialized_named_tensors")
        if self.cuda_ipc is None:
            return super().to_proto()
        try:
            return self.of(cuda_ipc=ParseDict(self.cuda_ipc, pb.CudaTensors()))
        except (ParseError, TypeError, ValueError) as error:
            raise RequestError(f"Invalid cuda_ipc: {' '.join(str(error)[:300].split())}", "cuda_ipc") from None


class UpdateFromBroadcast(Update, kw_only=True):
    names: Annotated[list[Given], Meta(min_length=1)]
    dtypes: list[Given]
    shapes: list[list[Size]]
    group_name: Given = DEFAULT_GROUP

    def to_proto(self) -> pb.ChangeModelRequest:
        return self.of(broadcast=model_calls.broadcast(self.group_name, self.names, self.dtypes, self.shapes))


class JoinGroup(Change):
    master_address: Given
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Count
    world_size: Count
    group_name: Given = DEFAULT_GROUP
    backend: Name = ""

    def to_proto(self) -> pb.ChangeModelRequest:
        return pb.ChangeModelRequest(join_group=pb.JoinGroup(**asdict(self)))


class LeaveGroup(Change):
    group_name: Given = DEFAULT_GROUP

    def to_proto(self) -> pb.ChangeModelRequest:
        return pb.ChangeModelRequest(leave_group=pb.LeaveGroup(group_name=self.group_name))


class Pause(Change):
    mode: Name = "abort"

    def to_proto(self) -> pb.ChangeModelRequest:
        return model_calls.pause(self.mode)


class Continue(Change):
    ignored: ClassVar[frozenset[str]] = frozenset({"torch_empty_cache"})

    def to_proto(self) -> pb.ChangeModelRequest:
        return pb.ChangeModelRequest(continue_generation=pb.ContinueGeneration())


class ReleaseMemory(Change):
    tags: tuple[Name, ...] = ()

    def to_proto(self) -> pb.ChangeModelRequest:
        return pb.ChangeModelRequest(release_memory=model_calls.memory(self.tags))


class ResumeMemory(ReleaseMemory):
    def to_proto(self) -> pb.ChangeModelRequest:
        return pb.ChangeModelRequest(resume_memory=model_calls.memory(self.tags))


class GetWeights(Fields):
    name: Given
    truncate_size: Annotated[int, Meta(ge=1, le=2**63 - 1)] = 100
