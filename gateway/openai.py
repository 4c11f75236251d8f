"""What OpenAI's chat and completions routes have in common."""

import secrets
import time
from abc import abstractmethod
from typing import Any, ClassVar

import msgspec

from baton.gateway.fields import Fields, Int32, Int64, Name, Neutral, Sampling
from baton.gateway.reply import FINISH_REASONS, Json, Reply, frames
from baton.proto import inference_pb2 as pb


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    unsupported: ClassVar[Neutral] = {"include_obfuscation": (False,)}


class OpenAIRequest(Sampling, kw_only=True):
    model: Name = ""
    max_tokens: Int64 | None = None
    stream: bool = False
    stream_options: dict[str, Any] = msgspec.field(default_factory=dict)
    rid: Name = ""
    cache_salt: Name = ""
    priority: Int32 = 0

    ignored: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"}
    )
    unsupported: ClassVar[Neutral] = {
        **Sampling.unsupported,
        "response_format": ({"type": "text"},),
        "store": (False,),
        "echo": (False,),
        "min_tokens": (0,),
        "lora_path": (),
        "return_hidden_states": (False,),
    }

    def generate_request(self, id_prefix: str, max_new_tokens: int | None) -> pb.GenerateRequest:
        # The reply's id is the rid, so that /abort_request takes it.
        return pb.GenerateRequest(
            rid=self.rid or f"{id_prefix}-{secrets.token_hex(16)}",
            model=self.model,
            sampling_params=self.sampling_params(max_new_tokens),
            cache_salt=self.cache_salt,
            priority=self.priority,
        )

    def options(self) -> StreamOptions:
        return StreamOptions.parse(self.stream_options, "stream_options")


class OpenAIReply(Reply):
    """The envelope and the usage. A subclass makes the choices."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, with_logprobs: bool, options: StreamOptions) -> None:
        self.with_logprobs = with_logprobs
        self._options = options
        self._envelope: Json = {}
        self._prompt_tokens = 0
        self._completion_tokens = 0
        # A frame up to its choice, if nothing else in it changes from one token to the next.
        self._frame_head = b""

    @abstractmethod
    def whole_choice(self, event: pb.GenerateEvent, finish_reason: str) -> Json: ...

    @abstractmethod
    def chunk_choices(self, event: pb.GenerateEvent, finish_reason: str | None) -> list[Json]:
        """Each goes out in a chunk of its own."""

    @abstractmethod
    def plain_choice(self, event: pb.GenerateEvent) -> bytes:
        """What `chunk_choices` gives, as JSON, for an event in the middle of a reply with no logprobs. May be empty."""

    def middle_frames(self, event: pb.GenerateEvent) -> bytes:
        if not self._frame_head:
            return frames(self.chunks(event))
        choice = self.plain_choice(event)
        return choice and b"%b%b]}\n\n" % (self._frame_head, choice)

    def whole(self, event: pb.GenerateEvent) -> Json:
        self._open(event.accepted, self.whole_object)
        choice = self.whole_choice(event, FINISH_REASONS[event.finish.reason])
        return {**self._envelope, "choices": [choice], "usage": self._usage(event)}

    def chunks(self, event: pb.GenerateEvent) -> list[Json]:
        if not self._envelope:
            self._open(event.accepted, self.chunk_object)
            if self._options.include_usage:
                self._envelope["usage"] = None
            if not (self.with_logprobs or self._options.continuous_usage_stats):
                self._frame_head = frames([{**self._envelope, "choices": []}]).removesuffix(b"]}\n\n")
        self._completion_tokens += len(event.token_ids)
        if self._options.continuous_usage_stats:
            self._envelope["usage"] = self._usage(event)
        finish_reason = FINISH_REASONS[event.finish.reason] if event.HasField("finish") else None
        chunks = [{**self._envelope, "choices": [choice]} for choice in self.chunk_choices(event, finish_reason)]
        if finish_reason and self._options.include_usage:
            chunks.append({**self._envelope, "choices": [], "usage": self._usage(event)})
        return chunks

    def _open(self, accepted: pb.Accepted, kind: str) -> None:
        self._envelope = {"id": accepted.rid, "object": kind, "created": int(time.time()), "model": accepted.model}
        self._prompt_tokens = accepted.prompt_tokens

    def _usage(self, event: pb.GenerateEvent) -> Json:
        completion_tokens = event.finish.completion_tokens or self._completion_tokens
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": event.cached_tokens},
        }
