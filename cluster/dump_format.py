"""The lines of a dump. Every later release must read these, so a field may be added but never changed."""

from typing import Annotated, Any

import msgspec
from google.protobuf import json_format

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb

FORMAT = "baton-dump"
VERSION = 1
UNFINISHED = "unfinished"

Json = dict[str, Any]


class Crash(msgspec.Struct):
    reason: str
    # The requests that were on the node, if it was a node that crashed.
    rids: list[str] = []
    # Requests of the last minutes that did not fit in memory.
    left_out: int = 0


class Header(msgspec.Struct, omit_defaults=True):
    """A file's first line."""

    format: str
    version: int
    baton: str = ""
    router: str = ""
    written_at: float = 0.0
    crash: Crash | None = None
    settings: Json = {}
    nodes: list[Json] = []


class Answer(msgspec.Struct):
    """One choice, as far as it got."""

    index: int = 0
    # "stop", "length" or "abort"; None if it did not finish.
    finish_reason: str | None = None
    text: str = ""
    output_ids: list[int] = []
    # An embedding or scores. JSON has null for what is not a number.
    result: list[float | None] = []


class Record(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One request on one router."""

    rid: str
    router: str = ""
    traceparent: str = ""
    # Unix seconds.
    arrived_at: float
    first_token_s: float | None = None
    duration_s: float | None = None
    outcome: str
    error: str = ""
    # Whether it began on another router.
    resumed: bool = False
    # What the router chose, once it had accepted the request.
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_new_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)] | None = None
    # The weights that its attempts ran on, in order, and its adapter's content.
    weight_versions: list[str] = []
    adapter_digest: str = ""
    request: Json
    answers: list[Answer] = []


def finish_name(finish: pb.Finish) -> str:
    return pb.FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_").lower()


def request_to_json(request: pb.GenerateRequest) -> Json:
    """Takes the token ids out of `request`, since protobuf would quote each one, and slowly."""
    ids = request.input_ids.ids[:]
    if ids:
        request.ClearField("input_ids")
    fields = json_format.MessageToDict(request, preserving_proto_field_name=True)
    return fields | {"input_ids": {"ids": ids}} if ids else fields


def split_token_ids(fields: Json) -> tuple[Json, list[int]]:
    """What is left for protobuf to read, and the prompt's ids if they are plain integers."""
    prompt = fields.get("input_ids")
    ids = prompt.get("ids") if isinstance(prompt, dict) and len(prompt) == 1 else None
    if isinstance(ids, list) and set(map(type, ids)) == {int}:
        return fields | {"input_ids": {}}, ids
    return fields, []


def request_from_json(fields: Any) -> pb.GenerateRequest:
    if not isinstance(fields, dict):
        raise RequestError("the request must be a JSON object")
    rest, ids = split_token_ids(fields)
    try:
        request = json_format.ParseDict(rest, pb.GenerateRequest())
        if ids:
            request.input_ids.ids.extend(ids)
    except (json_format.Error, ValueError, TypeError, OverflowError) as error:
        raise RequestError(f"the request is not valid: {str(error).splitlines()[0][:300]}") from None
    return request
