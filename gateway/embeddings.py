"""OpenAI's /v1/embeddings and SGLang's /encode."""

import base64
import struct
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Raw

from baton.cluster.errors import RequestError
from baton.gateway.fields import Neutral, set_prompt, split_prompts
from baton.gateway.reply import Call, Json, encoded
from baton.gateway.tasks import TaskReply, TaskRequest, meta_info, model_and_usage
from baton.proto import inference_pb2 as pb

Format = Literal["float", "base64"]


class EmbedRequest(TaskRequest, kw_only=True):
    encoding_format: Format = "float"
    dimensions: Annotated[int, Meta(ge=1, le=2**32 - 1)] | None = None

    unsupported: ClassVar[Neutral] = {
        **TaskRequest.unsupported,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "normalize": (),
        "messages": (),
        "image_data": (),
        "is_cross_encoder_request": (False,),
    }

    def embed(self, prompts: list[Any], param: str, reply: TaskReply) -> Call:
        requests = self.batch(pb.GenerateRequest(embed=pb.Embed(dimensions=self.dimensions)), len(prompts), param)
        for request, prompt in zip(requests, prompts, strict=True):
            set_prompt(request, prompt, param)
        return self.call(requests, reply, dict.fromkeys(("text", "input_ids"), param))


class EmbeddingsRequest(EmbedRequest, kw_only=True):
    input: str | list[Any]


class EncodeRequest(EmbedRequest, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None


class EmbeddingsReply(TaskReply):
    def __init__(self, encoding: Format) -> None:
        self._encoding = encoding

    def body(self, events: tuple[pb.GenerateEvent, ...]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": _encoded(event, self._encoding)}
            for index, event in enumerate(events)
        ]
        return {"object": "list", "data": data, **model_and_usage(events)}


class EncodeReply(TaskReply):
    def __init__(self, encoding: Format, is_batch: bool) -> None:
        self._encoding = encoding
        self._is_batch = is_batch

    def body(self, events: tuple[pb.GenerateEvent, ...]) -> Json | list[Json]:
        items = [{"embedding": _encoded(event, self._encoding), "meta_info": meta_info(event)} for event in events]
        return items if self._is_batch else items[0]


def translate(body: Any) -> Call:
    fields = EmbeddingsRequest.parse(body)
    return fields.embed(split_prompts(fields.input), "input", EmbeddingsReply(fields.encoding_format))


def translate_native(body: Any) -> Call:
    fields = EncodeRequest.parse(body)
    given: list[tuple[str, Any]] = [("text", fields.text), ("input_ids", fields.input_ids)]
    given = [(param, value) for param, value in given if value is not None]
    if len(given) != 1:
        raise RequestError("Give either text or input_ids.", "text")
    [(param, value)] = given
    prompts = split_prompts(value)
    return fields.embed(prompts, param, EncodeReply(fields.encoding_format, is_batch=prompts is value))


def _encoded(event: pb.GenerateEvent, encoding: Format) -> Raw | str:
    vector = event.result[:]
    if encoding == "float":
        return encoded(vector)
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
