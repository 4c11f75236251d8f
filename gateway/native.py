"""POST /generate and POST /abort_request, with SGLang's fields."""

from typing import Any, ClassVar

import msgspec

from baton.cluster.errors import RequestError
from baton.gateway.fields import Count, Fields, Int32, Int64, Name, Neutral, Sampling, either, set_prompt
from baton.gateway.reply import FINISH_REASONS, Call, Json, Reply
from baton.proto import inference_pb2 as pb

DEFAULT_MAX_NEW_TOKENS = 128


class NativeSampling(Sampling, kw_only=True):
    max_new_tokens: Int64 | None = None
    sampling_seed: int | None = None

    unsupported: ClassVar[Neutral] = {**Sampling.unsupported, "min_new_tokens": (0,), "structural_tag": ()}


class GenerateRequest(Fields, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: dict[str, Any] = msgspec.field(default_factory=dict)
    stream: bool = False
    rid: Name = ""
    cache_salt: Name = ""
    priority: Int32 = 0
    return_logprob: bool = False
    top_logprobs_num: Count = 0
    return_text_in_logprobs: bool = True

    ignored: ClassVar[frozenset[str]] = frozenset({"log_metrics"})
    unsupported: ClassVar[Neutral] = {
        "lora_path": (),
        "input_embeds": (),
        "image_data": ([],),
        "video_data": ([],),
        "audio_data": ([],),
        "logprob_start_len": (-1,),
        "token_ids_logprob": ([],),
        "return_hidden_states": (False,),
        "return_entropy": (False,),
        "return_routed_experts": (False,),
        "session_params": (),
        "custom_logit_processor": (),
    }


class AbortRequest(Fields):
    rid: Name = ""
    abort_all: bool = False


def translate(body: Any) -> Call:
    fields = GenerateRequest.parse(body)
    sampling = NativeSampling.parse(fields.sampling_params, "sampling_params")
    sampling.seed = either(sampling, "seed", "sampling_seed")
    if "max_new_tokens" not in fields.sampling_params:  # whereas a null lifts the limit
        sampling.max_new_tokens = DEFAULT_MAX_NEW_TOKENS
    if fields.top_logprobs_num and not fields.return_logprob:
        raise RequestError("top_logprobs_num needs return_logprob to be true.", "top_logprobs_num")
    request = pb.GenerateRequest(
        rid=fields.rid,
        sampling_params=sampling.sampling_params(sampling.max_new_tokens),
        return_logprob=fields.return_logprob,
        top_logprobs_num=fields.top_logprobs_num,
        cache_salt=fields.cache_salt,
        priority=fields.priority,
    )
    param, prompt = ("text", fields.text) if fields.input_ids is None else ("input_ids", fields.input_ids)
    if prompt is None or (fields.text is not None and fields.input_ids is not None):
        raise RequestError("Give exactly one of text and input_ids.", "text")
    if param == "input_ids" and any(isinstance(item, str) for item in prompt[:1]):
        raise RequestError("input_ids must hold integers.", param)
    set_prompt(request, prompt, param)
    names = {name: f"sampling_params.{name}" for name in NativeSampling.__struct_fields__} | {"prompt": param}
    return Call(request, GenerateReply(fields), fields.stream, names)


def rid_to_abort(body: Any) -> str | None:
    """None stands for all."""
    fields = AbortRequest.parse(body)
    if not (fields.rid or fields.abort_all):
        raise RequestError("rid is required.", "rid")
    return None if fields.abort_all else fields.rid


class GenerateReply(Reply):
    """Each chunk is the whole reply so far."""

    def __init__(self, fields: GenerateRequest) -> None:
        self._text_in_logprobs = fields.return_text_in_logprobs
        self._text = ""
        self._output_ids: list[int] = []
        self._meta: Json = {"id": "", "finish_reason": None}
        if fields.return_logprob:
            self._meta["output_token_logprobs"] = []
        if fields.top_logprobs_num:
            self._meta["output_top_logprobs"] = []

    def chunks(self, event: pb.GenerateEvent) -> list[Json]:
        reply = self.whole(event)
        return [reply] if event.token_ids or event.text or event.HasField("finish") else []

    def whole(self, event: pb.GenerateEvent) -> Json:
        meta = self._meta
        if event.HasField("accepted"):
            meta.update(id=event.accepted.rid, prompt_tokens=event.accepted.prompt_tokens)
        self._text += event.text
        self._output_ids += event.token_ids
        meta["completion_tokens"] = len(self._output_ids)
        meta["cached_tokens"] = event.cached_tokens or meta.get("cached_tokens", 0)
        for row in event.logprobs:
            meta["output_token_logprobs"].append(self._row(row))
            if "output_top_logprobs" in meta:
                meta["output_top_logprobs"].append([self._row(top) for top in row.top])
        if event.HasField("finish"):
            meta["finish_reason"] = _finish_reason(event.finish)
        return {"text": self._text, "output_ids": self._output_ids, "meta_info": meta}

    def _row(self, row: pb.TokenLogprob) -> tuple[float, int, str | None]:
        return row.logprob, row.token_id, row.text if self._text_in_logprobs else None


def _finish_reason(finish: pb.Finish) -> Json:
    reason: Json = {"type": FINISH_REASONS[finish.reason]}
    if matched := finish.WhichOneof("matched"):
        reason["matched"] = getattr(finish, matched)
    if finish.reason == pb.FINISH_REASON_LENGTH:
        reason["length"] = finish.completion_tokens
    return reason
