"""What OpenAI's generating routes have in common."""

import secrets
import time
from abc import abstractmethod
from typing import Any, ClassVar, Literal

import msgspec

from baton.cluster.errors import RequestError
from baton.gateway.fields import ANY_OBJECT, Count, Fields, Form, Int32, Int64, Name, Neutral, Sampling, either
from baton.gateway.reply import DONE, FINISH_REASONS, Json, Reply, encoded, frames
from baton.gateway.token_steps import TokenSteps, metadata
from baton.proto import inference_pb2 as pb


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    unsupported: ClassVar[Neutral] = {"include_obfuscation": (False,)}


class NamedSchema(Fields, kw_only=True):
    schema: dict[str, Any]

    # They label the schema, and it is enforced whether strict or not.
    ignored: ClassVar[frozenset[str]] = frozenset({"name", "description", "strict"})


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    def forms(self, path: str, schema_path: str) -> list[Form]:
        if self.type == "json_schema":
            return [Form(path, "json_schema", NamedSchema.parse(self.json_schema, schema_path).schema)]
        if self.json_schema:
            raise RequestError(f"{path}.type must be 'json_schema' to take a schema.", f"{path}.type")
        return [Form(path, "json_schema", ANY_OBJECT)] if self.type == "json_object" else []


class ModelRequest(Sampling, kw_only=True):
    model: Name = ""
    stream: bool = False
    stream_options: dict[str, Any] = msgspec.field(default_factory=dict)
    rid: Name | None = None
    request_id: Name | None = None
    cache_salt: Name | None = None
    extra_key: Name | None = None
    priority: Int32 = 0
    data_parallel_rank: Count | None = None
    custom_logit_processor: Name = ""
    lora_path: Name = ""
    return_token_steps: bool = False
    mm_processor_kwargs: Any = None

    ignored: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    unsupported: ClassVar[Neutral] = {
        **Sampling.unsupported,
        "store": (False,),
        "return_hidden_states": (False,),
        "return_tokens_as_token_ids": (False,),
        "prompt_logprobs": (),
        "truncate_prompt_tokens": (),
    }

    def generate_request(self, id_prefix: str, max_new_tokens: int | None) -> pb.GenerateRequest:
        # The reply's id is the rid, so that /abort_request takes it.
        request = pb.GenerateRequest(
            rid=either(self, "rid", "request_id") or id_prefix + secrets.token_hex(16),
            model=self.model,
            lora_path=self.lora_path,
            sampling_params=self.sampling_params(max_new_tokens),
            cache_salt=either(self, "cache_salt", "extra_key"),
            priority=self.priority,
            data_parallel_rank=self.data_parallel_rank,
        )
        request.sampling_params.custom_logit_processor = self.custom_logit_processor
        return request

    def options(self) -> StreamOptions:
        return StreamOptions.parse(self.stream_options, "stream_options") if self.stream_options else StreamOptions()


class OpenAIRequest(ModelRequest, kw_only=True):
    """Chat and completions."""

    max_tokens: Int64 | None = None
    response_format: dict[str, Any] | None = None
    best_of: int = 1
    logprobs_after_temperature: bool = False

    def forms(self) -> list[Form]:
        if self.response_format is None:
            return super().forms()
        path = "response_format"
        return ResponseFormat.parse(self.response_format, path).forms(path, f"{path}.json_schema") + super().forms()

    def generate_request(self, id_prefix: str, max_new_tokens: int | None) -> pb.GenerateRequest:
        if self.best_of not in (1, self.n):  # clients send the default, 1, with any n
            raise RequestError("best_of is not supported, except as 1 or equal to n.", "best_of")
        request = super().generate_request(id_prefix, max_new_tokens)
        request.logprobs_after_temperature = self.logprobs_after_temperature
        return request


class Usage:
    """Sums over a batch in which each prompt has `n` choices. A prompt counts once, with its first choice."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = self._reasoning_tokens = 0
        self._counted: dict[int, tuple[int, int]] = {}

    def add(self, event: pb.GenerateEvent) -> None:
        """Events in a choice's middle may be left out, since its finish has the total."""
        completion_before, cached_before = self._counted.get(event.choice, (0, 0))
        completion = event.finish.completion_tokens or completion_before + len(event.token_ids)
        cached = event.cached_tokens or cached_before
        self._counted[event.choice] = completion, cached
        self._completion_tokens += completion - completion_before
        self._reasoning_tokens += event.finish.reasoning_tokens
        if event.choice % self._n == 0:
            self._prompt_tokens += event.accepted.prompt_tokens
            self._cached_tokens += cached - cached_before

    def to_json(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        if self._reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoning_tokens}
        return usage


class OpenAIReply(Reply):
    """The envelope and the usage. A subclass makes the choices. For a batch, `request` is what its items share."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: pb.GenerateRequest, options: StreamOptions, with_steps: bool = False) -> None:
        self.with_logprobs = request.return_logprob
        self._rid = request.rid
        self._options = options
        self._is_plain = not (request.return_logprob or request.echo or options.continuous_usage_stats or with_steps)
        self._steps = TokenSteps() if with_steps else None
        self._version = ""
        self._usage = Usage(request.sampling_params.n or 1)
        self._envelope: Json = {}
        # A frame up to its choice, if nothing else in it changes while the weights stay.
        self._frame_head = b""

    @abstractmethod
    def whole_choice(self, event: pb.GenerateEvent, finish_reason: str) -> Json: ...

    @abstractmethod
    def chunk_choices(self, event: pb.GenerateEvent, finish_reason: str | None) -> list[Json]:
        """Each goes out in a chunk of its own."""

    @abstractmethod
    def plain_choice(self, event: pb.GenerateEvent) -> bytes | None:
        """What `chunk_choices` gives, as JSON, for a middle event with no logprobs. None if it holds more than text."""

    def middle_frames(self, event: pb.GenerateEvent) -> bytes:
        is_same_head = self._frame_head and event.weight_version == self._version
        if not is_same_head or (choice := self.plain_choice(event)) is None:
            return self.frames(event)
        return choice and b"%b%b]}\n\n" % (self._frame_head, choice)

    def before_merge(self, event: pb.GenerateEvent) -> None:
        self._version = event.weight_version or self._version
        if self._steps:
            self._steps.add(event)

    def whole(self, *events: pb.GenerateEvent) -> Json:
        self._open(events[0].accepted, self.whole_object)
        for event in events:
            self._usage.add(event)
        choices = [
            encoded(self.whole_choice(event, _finish_reason(event.finish)) | self._new_steps(event)) for event in events
        ]
        return {
            **self._envelope,
            "choices": choices,
            "usage": self._usage.to_json(),
            "metadata": metadata(self._version),
        }

    def chunks(self, event: pb.GenerateEvent) -> list[Json]:
        if not self._envelope:
            self._open(event.accepted, self.chunk_object)
            if self._options.include_usage:
                self._envelope["usage"] = None
        self.before_merge(event)
        self._envelope["metadata"] = metadata(self._version)
        if self._is_plain:
            self._frame_head = frames([{**self._envelope, "choices": []}]).removesuffix(b"]}\n\n")
        self._usage.add(event)
        if self._options.continuous_usage_stats:
            self._envelope["usage"] = self._usage.to_json()
        finish_reason = _finish_reason(event.finish) if event.HasField("finish") else None
        choices = self.chunk_choices(event, finish_reason)
        if self._steps:
            # They go with the chunk that has the tokens' logprobs, or else with the event's last.
            for choice in [each for each in choices if each["logprobs"]] or choices[-1:]:
                choice.update(self._new_steps(event))
        return [{**self._envelope, "choices": [choice]} for choice in choices]

    def closing_frames(self, failure: Json | None) -> bytes:
        if failure or not self._options.include_usage:
            return super().closing_frames(failure)
        return frames([{**self._envelope, "choices": [], "usage": self._usage.to_json()}]) + DONE

    def _open(self, accepted: pb.Accepted, kind: str) -> None:
        self._envelope = {"id": self._rid, "object": kind, "created": int(time.time()), "model": accepted.model}

    def _new_steps(self, event: pb.GenerateEvent) -> Json:
        return {"token_steps": self._steps.take(event.choice)} if self._steps else {}


def _finish_reason(finish: pb.Finish) -> str:
    # A call that was cut short must not look complete.
    is_call = finish.called_tools and finish.reason == pb.FINISH_REASON_STOP
    return "tool_calls" if is_call else FINISH_REASONS[finish.reason]
