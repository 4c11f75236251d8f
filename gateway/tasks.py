"""What the routes have in common whose work ends with the prompt."""

import secrets
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from baton.cluster.errors import RequestError
from baton.gateway.batch import MAX_BATCH_CHOICES, copies
from baton.gateway.fields import Count, Fields, Int32, Name, Neutral
from baton.gateway.reply import Call, Json, Reply
from baton.gateway.token_steps import metadata
from baton.proto import inference_pb2 as pb


class TaskRequest(Fields, kw_only=True):
    model: Name = ""
    lora_path: Name = ""
    rid: Name | list[Name] = ""
    cache_salt: Name = ""
    priority: Int32 = 0
    data_parallel_rank: Count | None = None

    ignored: ClassVar[frozenset[str]] = frozenset({"user", "log_metrics"})
    unsupported: ClassVar[Neutral] = {"truncate_prompt_tokens": (), "add_special_tokens": (True,)}

    def batch(self, shared: pb.GenerateRequest, count: int, param: str) -> list[pb.GenerateRequest]:
        """A copy of `shared` for each item of the field `param`."""
        if not 1 <= count <= MAX_BATCH_CHOICES:
            raise RequestError(f"{param} must have from 1 to {MAX_BATCH_CHOICES} items, not {count}.", param)
        shared.model, shared.cache_salt, shared.priority = self.model, self.cache_salt, self.priority
        shared.lora_path = self.lora_path
        if self.data_parallel_rank is not None:
            shared.data_parallel_rank = self.data_parallel_rank
        if isinstance(self.rid, str):
            shared.rid = self.rid or secrets.token_hex(16)
            return copies(shared, count, param)
        if len(self.rid) != count:
            raise RequestError(f"rid has {len(self.rid)} items, but {param} has {count}.", "rid")
        requests = copies(shared, count, param)
        for request, rid in zip(requests, self.rid, strict=True):
            request.rid = rid
        return requests

    def call(self, requests: list[pb.GenerateRequest], reply: Reply, names: Mapping[str, str]) -> Call:
        return Call.batch(requests, reply, False, names, self.rid if isinstance(self.rid, str) else "")


class TaskReply(Reply):
    def whole(self, *events: pb.GenerateEvent) -> Any:
        for event in events:
            if event.finish.reason == pb.FINISH_REASON_ABORT:
                raise RequestError(f"The request {event.accepted.rid!r} was aborted before it had a result.")
        return self.body(events)

    @abstractmethod
    def body(self, events: tuple[pb.GenerateEvent, ...]) -> Any:
        """Each event has its `result`."""


def model_and_usage(events: tuple[pb.GenerateEvent, ...]) -> Json:
    tokens = sum(event.accepted.prompt_tokens for event in events)
    return {
        "model": events[0].accepted.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "metadata": metadata(events[0].weight_version),
    }


def meta_info(event: pb.GenerateEvent) -> Json:
    return {
        "id": event.accepted.rid,
        "finish_reason": {"type": "length", "length": 0},
        "prompt_tokens": event.accepted.prompt_tokens,
        "cached_tokens": event.cached_tokens,
        "weight_version": event.weight_version or None,
    }
