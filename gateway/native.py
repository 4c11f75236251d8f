"""The bodies of POST /generate and POST /abort_request, with SGLang's fields."""

from array import array
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from msgspec.structs import asdict

from baton.cluster.errors import RequestError
from baton.gateway.batch import MAX_BATCH_CHOICES, copies
from baton.gateway.fields import (
    MAX_LIST_ITEMS,
    MAX_NAME_CHARS,
    Count,
    Fields,
    Int32,
    Int64,
    Name,
    Neutral,
    Sampling,
    either,
)
from baton.gateway.media import Source, read_source
from baton.gateway.native_reply import GenerateReply
from baton.gateway.reply import Call, Json
from baton.proto import inference_pb2 as pb
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE

DEFAULT_MAX_NEW_TOKENS = 128
# Each kind of prompt, and how many lists deep one prompt is.
PROMPTS = {"text": 0, "input_ids": 1, "input_embeds": 2}
# The same for every field of which a batch may give a list, with one value for each prompt.
PER_ITEM = {
    **dict.fromkeys(("sampling_params", "rid", "cache_salt", "extra_key", "priority", "session_params"), 0),
    **dict.fromkeys(("return_logprob", "logprob_start_len", "top_logprobs_num", "return_entropy"), 0),
    **dict.fromkeys(("return_hidden_states", "custom_logit_processor", "lora_path", "logprobs_after_temperature"), 0),
    "data_parallel_rank": 0,
    "token_ids_logprob": 1,
    **PROMPTS,
}
# A list of these has one prompt's files, or in a batch, each prompt's file or files.
MEDIA = {"image_data": MEDIA_KIND_IMAGE, "audio_data": MEDIA_KIND_AUDIO}

Sources = Source | Annotated[list[Any], Meta(max_length=MAX_LIST_ITEMS)]


class NativeSampling(Sampling, kw_only=True):
    max_new_tokens: Int64 | None = None
    sampling_seed: int | None = None

    ignored: ClassVar[frozenset[str]] = frozenset({"stream_interval"})


SAMPLING_NAMES = {name: f"sampling_params.{name}" for name in NativeSampling.__struct_fields__}


class SessionParams(Fields):
    id: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
    rid: Name = ""
    offset: Int32 = 0
    replace: bool = False
    drop_previous_output: bool = False


class GenerateRequest(Fields, kw_only=True):
    """One prompt's fields, or those that a batch's prompts share."""

    text: str | None = None
    input_ids: list[Int64] | None = None
    input_embeds: list[list[float]] | None = None
    image_data: Sources | None = None
    audio_data: Sources | None = None
    # It only repeats what those two say.
    modalities: (
        Annotated[list[Literal["image", "multi-images", "audio"] | None], Meta(max_length=MAX_BATCH_CHOICES)] | None
    ) = None
    sampling_params: dict[str, Any] | None = None
    stream: bool = False
    rid: Name = ""
    cache_salt: Name | None = None
    extra_key: Name | None = None
    priority: Int32 = 0
    data_parallel_rank: Count | None = None
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1, le=2**32 - 1)] = -1
    top_logprobs_num: Count = 0
    token_ids_logprob: list[Int64] | None = None
    return_text_in_logprobs: bool = True
    return_hidden_states: bool = False
    return_entropy: bool = False
    session_params: dict[str, Any] | None = None
    custom_logit_processor: str = ""
    lora_path: Name = ""
    logprobs_after_temperature: bool = False

    ignored: ClassVar[frozenset[str]] = frozenset({"log_metrics", "no_logs", "conversation_id", "routing_key"})
    unsupported: ClassVar[Neutral] = {
        "video_data": ([],),
        "return_routed_experts": (False,),
    }

    def to_proto(self, names: dict[str, str], with_sampling: bool) -> pb.GenerateRequest:
        """Adds to `names` the caller's names for the sampling fields."""
        request = pb.GenerateRequest(
            rid=self.rid,
            text=self.text,
            sampling_params=_sampling_params(self.sampling_params or {}, names) if with_sampling else None,
            cache_salt=either(self, "cache_salt", "extra_key"),
            priority=self.priority,
            data_parallel_rank=self.data_parallel_rank,
            return_logprob=self.return_logprob,
            logprob_start_len=None if self.logprob_start_len < 0 else self.logprob_start_len,
            top_logprobs_num=self.top_logprobs_num,
            token_ids_logprob=self.token_ids_logprob,
            return_hidden_states=self.return_hidden_states,
            return_entropy=self.return_entropy,
            lora_path=self.lora_path,
            logprobs_after_temperature=self.logprobs_after_temperature,
        )
        if self.input_ids is not None:
            request.input_ids.SetInParent()
            request.input_ids.ids.extend(self.input_ids)
        if self.input_embeds is not None:
            request.input_embeds.CopyFrom(_matrix(self.input_embeds))
        for name, kind in MEDIA.items():
            if (sources := getattr(self, name)) not in (None, []):
                listed = sources if isinstance(sources, list) else [sources]
                request.media.extend(read_source(kind, source, name) for source in listed)
                names["media"] = name
        if self.session_params:
            session = SessionParams.parse(self.session_params, "session_params")
            request.session_params.CopyFrom(pb.SessionParams(**asdict(session)))
        if self.custom_logit_processor:
            request.sampling_params.custom_logit_processor = _processor_name(self.custom_logit_processor)
        return request


class AbortRequest(Fields):
    rid: Name = ""
    abort_all: bool = False


def translate(body: Any) -> Call:
    shared, items = _split(body)
    fields = GenerateRequest.parse(shared)
    prompt = _prompt_name(body)
    names = {"prompt": prompt, "input_ids": prompt, "model": "lora_path"}
    own_sampling = bool(items) and "sampling_params" in items[0]
    requests = copies(fields.to_proto(names, not own_sampling), len(items) or 1, prompt)
    for index, item in enumerate(items):
        if fields.rid and prompt in item:
            requests[index].rid = f"{fields.rid}_{index}"
        try:
            requests[index].MergeFrom(GenerateRequest.parse(item).to_proto(names, own_sampling))
        except RequestError as error:
            raise RequestError(f"Item {index} of the batch: {error.message}", error.param) from None
    _check_batch(requests)
    is_batch = prompt not in shared or requests[0].sampling_params.n > 1
    reply = GenerateReply(requests, is_batch, fields.return_text_in_logprobs)
    return Call.batch(requests, reply, fields.stream, SAMPLING_NAMES | names, fields.rid)


def rid_to_abort(body: Any) -> str | None:
    """None stands for all."""
    fields = AbortRequest.parse(body)
    if not (fields.rid or fields.abort_all):
        raise RequestError("rid is required.", "rid")
    return None if fields.abort_all else fields.rid


def _prompt_name(body: Json) -> str:
    given = [name for name in PROMPTS if body.get(name) is not None]
    if len(given) != 1:
        raise RequestError("Give exactly one of text, input_ids and input_embeds.", "text")
    return given[0]


def _split(body: Any) -> tuple[Any, list[Json]]:
    """The fields that the prompts share, and each prompt's own. There are none of those if no field is a list."""
    if not isinstance(body, dict):
        return body, []
    lists = {name: value for name, value in body.items() if _is_list_of(value, PER_ITEM.get(name))}
    if not lists:
        return body, []
    prompt = _prompt_name(body)
    if prompt in lists:
        lists |= {name: body[name] for name in MEDIA if isinstance(body.get(name), list) and body[name]}
    count = len(lists[prompt]) if prompt in lists else 1
    if not 0 < count <= MAX_BATCH_CHOICES:
        raise RequestError(f"{prompt} must hold 1 to {MAX_BATCH_CHOICES} prompts.", prompt)
    for name, values in lists.items():
        if len(values) != count:
            raise RequestError(f"{name} has {len(values)} items, but there are {count} prompts.", name)
    if None in lists.get(prompt, ()):
        raise RequestError(f"{prompt} holds a null.", prompt)
    shared = {name: value for name, value in body.items() if name not in lists}
    return shared, [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _is_list_of(value: Any, depth: int | None) -> bool:
    """Whether `value` is a list of values that are `depth` lists deep. Its first item decides."""
    if depth is None or not isinstance(value, list):
        return False
    return depth == 0 or (bool(value) and (value[0] is None or _is_list_of(value[0], depth - 1)))


def _check_batch(requests: list[pb.GenerateRequest]) -> None:
    rids = [request.rid for request in requests if request.rid]
    if len(set(rids)) < len(rids):
        raise RequestError("rid holds the same id twice.", "rid")
    any_logprobs = any(request.return_logprob for request in requests)
    for request in requests:
        if request.return_logprob:
            continue
        for name in ("top_logprobs_num", "token_ids_logprob"):
            if getattr(request, name) and not any_logprobs:
                raise RequestError(f"{name} needs return_logprob to be true.", name)
        # These only shape logprobs, and scripts send them to every item of a batch alike.
        for name in ("top_logprobs_num", "token_ids_logprob", "logprob_start_len"):
            request.ClearField(name)
        if any_logprobs and not request.return_entropy:
            request.logprobs_after_temperature = False


def _sampling_params(values: Json, names: dict[str, str]) -> pb.SamplingParams:
    sampling = NativeSampling.parse(values, "sampling_params")
    try:
        sampling.seed = either(sampling, "seed", "sampling_seed")
        params = sampling.sampling_params(sampling.max_new_tokens)
    except RequestError as error:
        raise RequestError(error.message, f"sampling_params.{error.param}") from None
    if "max_new_tokens" not in values:  # whereas a null lifts the limit
        params.default_max_new_tokens = DEFAULT_MAX_NEW_TOKENS
    names.update({ours: f"sampling_params.{theirs}" for ours, theirs in sampling.names().items()})
    return params


def _matrix(rows: list[list[float]]) -> pb.Matrix:
    if not rows or not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise RequestError("input_embeds must hold rows of equal length, one for each position.", "input_embeds")
    return pb.Matrix(columns=len(rows[0]), data=array("f", chain.from_iterable(rows)).tobytes())


def _processor_name(value: str) -> str:
    param = "custom_logit_processor"
    if value.lstrip().startswith("{"):
        raise RequestError(
            f"{param} holds a pickled class, which would run a caller's code on the server. "
            "Give the name of a processor that the operator has installed with --logit-processors.",
            param,
        )
    return value
