"""The reply of /v1/responses: a list of items, of which a stream opens, fills and closes one after another."""

import itertools
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from msgspec.json import encode

from baton.gateway.reply import Json, Reply
from baton.gateway.token_steps import TokenSteps, metadata
from baton.proto import inference_pb2 as pb

STATUSES = {
    pb.FINISH_REASON_STOP: "completed",
    pb.FINISH_REASON_LENGTH: "incomplete",
    pb.FINISH_REASON_ABORT: "cancelled",
}


class OutputItem(ABC):
    """Its methods return stream events, which lack only their sequence numbers."""

    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self._id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self._index = index
        self._status = "in_progress"
        self._pieces: list[str] = []

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "output_index": self._index, "item": self.to_json()}]

    def add(self, piece: str) -> Json:
        self._pieces.append(piece)
        return self._delta(piece)

    def close(self, status: str) -> list[Json]:
        self._status = status
        done = {"type": "response.output_item.done", "output_index": self._index, "item": self.to_json()}
        return [*self._done("".join(self._pieces)), done]

    def to_json(self) -> Json:
        return {"id": self._id, "status": self._status, **self._fields("".join(self._pieces))}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self._index, **fields}

    @abstractmethod
    def _fields(self, text: str) -> Json: ...

    @abstractmethod
    def _delta(self, piece: str) -> Json: ...

    @abstractmethod
    def _done(self, text: str) -> list[Json]: ...


class TextItem(OutputItem):
    """An item with one content part."""

    part_type: ClassVar[str]
    item_fields: ClassVar[Json]
    part_fields: ClassVar[Json] = {}
    event_fields: ClassVar[Json] = {}

    def open(self) -> list[Json]:
        (added,) = super().open()
        added["item"]["content"] = []
        return [added, self._event("content_part.added", content_index=0, part=self._part(""))]

    def _fields(self, text: str) -> Json:
        return {**self.item_fields, "content": [self._part(text)]}

    def _delta(self, piece: str) -> Json:
        return self._event(f"{self.part_type}.delta", content_index=0, delta=piece, **self.event_fields)

    def _done(self, text: str) -> list[Json]:
        return [
            self._event(f"{self.part_type}.done", content_index=0, text=text, **self.event_fields),
            self._event("content_part.done", content_index=0, part=self._part(text)),
        ]

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text, **self.part_fields}


class Message(TextItem):
    id_prefix = "msg"
    part_type = "output_text"
    item_fields: ClassVar[Json] = {"type": "message", "role": "assistant"}
    part_fields: ClassVar[Json] = {"annotations": [], "logprobs": []}
    event_fields: ClassVar[Json] = {"logprobs": []}


class Reasoning(TextItem):
    id_prefix = "rs"
    part_type = "reasoning_text"
    item_fields: ClassVar[Json] = {"type": "reasoning", "summary": []}


class FunctionCall(OutputItem):
    id_prefix = "fc"

    def __init__(self, index: int, call_id: str, name: str) -> None:
        super().__init__(index)
        self._call_id = call_id
        self._name = name

    def _fields(self, text: str) -> Json:
        return {"type": "function_call", "call_id": self._call_id, "name": self._name, "arguments": text}

    def _delta(self, piece: str) -> Json:
        return self._event("function_call_arguments.delta", delta=piece)

    def _done(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._name, arguments=text)]


class ResponsesReply(Reply):
    """`echoed` is what a response repeats of its request."""

    def __init__(self, echoed: Json, with_steps: bool = False) -> None:
        self._response = {"object": "response", "error": None, "incomplete_details": None, **echoed}
        self._items: list[OutputItem] = []
        self._sequence_numbers = itertools.count()
        self._input_tokens = 0
        self._steps = TokenSteps() if with_steps else None

    def before_merge(self, event: pb.GenerateEvent) -> None:
        if event.weight_version:
            self._response["metadata"] = self._response.get("metadata", {}) | metadata(event.weight_version)
        if self._steps:
            self._steps.add(event)

    def whole(self, *events: pb.GenerateEvent) -> Json:
        (event,) = events
        return self._chunks(event)[-1]["response"]

    def chunks(self, event: pb.GenerateEvent) -> list[Json]:
        self.before_merge(event)
        return self._chunks(event)

    def _chunks(self, event: pb.GenerateEvent) -> list[Json]:
        chunks = self._begin(event.accepted) if event.HasField("accepted") else []
        # An event may hold the end of a call, then text, then more calls.
        pieces = list(event.tool_calls)
        while pieces and not pieces[0].id:
            chunks.append(self._items[-1].add(pieces.pop(0).arguments))
        for kind, text in ((Reasoning, event.reasoning_text), (Message, event.text)):
            if text:
                if not (self._items and isinstance(self._items[-1], kind)):
                    chunks += self._open(kind(len(self._items)))
                chunks.append(self._items[-1].add(text))
        for piece in pieces:
            if piece.id:
                chunks += self._open(FunctionCall(len(self._items), piece.id, piece.name))
            if piece.arguments:
                chunks.append(self._items[-1].add(piece.arguments))
        return chunks + self._end(event) if event.HasField("finish") else chunks

    def frames(self, event: pb.GenerateEvent) -> bytes:
        return self._named_frames(self.chunks(event))

    def closing_frames(self, failure: Json | None) -> bytes:
        if failure is None:
            return b""
        error = failure["error"]
        self._response["error"] = {"code": "server_error", "message": error["message"]}
        # The schema has the fields at the top, but OpenAI's clients raise only for an object named `error`.
        return self._named_frames([{**error, "type": "error", "error": error}, self._snapshot("failed", "failed")])

    def _begin(self, accepted: pb.Accepted) -> list[Json]:
        self._response.update(id=accepted.rid, model=accepted.model, created_at=int(time.time()))
        self._input_tokens = accepted.prompt_tokens
        return [self._snapshot("created", "in_progress"), self._snapshot("in_progress", "in_progress")]

    def _open(self, item: OutputItem) -> list[Json]:
        closing = self._items[-1].close("completed") if self._items else []
        self._items.append(item)
        return closing + item.open()

    def _end(self, event: pb.GenerateEvent) -> list[Json]:
        finish, status = event.finish, STATUSES[event.finish.reason]
        ending = "completed" if status == "completed" else "incomplete"
        chunks = [] if self._items else self._open(Message(0))
        chunks += self._items[-1].close(ending)
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        elif status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["usage"] = {
            "input_tokens": self._input_tokens,
            # OpenAI counts the tokens that it bills as writes to its cache.
            "input_tokens_details": {"cached_tokens": event.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finish.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
            "total_tokens": self._input_tokens + finish.completion_tokens,
        }
        if self._steps:
            self._response["token_steps"] = self._steps.take(event.choice)
        return [*chunks, self._snapshot(ending, status)]

    def _snapshot(self, kind: str, status: str) -> Json:
        response = {**self._response, "status": status, "output": [item.to_json() for item in self._items]}
        return {"type": f"response.{kind}", "response": response}

    def _named_frames(self, chunks: list[Json]) -> bytes:
        for chunk in chunks:
            chunk["sequence_number"] = next(self._sequence_numbers)
        return b"".join([b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), encode(chunk)) for chunk in chunks])
