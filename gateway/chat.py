"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from msgspec.json import encode

from baton.cluster.errors import RequestError
from baton.gateway.fields import MAX_LIST_ITEMS, Count, Fields, Int64, Name, Neutral, either
from baton.gateway.openai import OpenAIReply, OpenAIRequest
from baton.gateway.reply import Call, Json
from baton.proto import inference_pb2 as pb

MAX_MESSAGES = 10_000
# Protobuf parses at most 100 nested messages, and spends three on each level of a JSON object.
MAX_KWARGS_DEPTH = 16
MAX_KWARGS_VALUES = 10_000
PLAIN_CHOICE = b'{"index":0,"delta":{"content":%b},"logprobs":null,"finish_reason":null}'


class TextPart(Fields):
    type: Literal["text"]
    text: str

    ignored: ClassVar[frozenset[str]] = frozenset({"cache_control", "prompt_cache_breakpoint"})


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_LIST_ITEMS)] | None = None
    name: Name = ""

    # Clients send our reply back as it is, with whatever their own types have added.
    ignored: ClassVar[frozenset[str]] = frozenset({"annotations", "parsed"})
    unsupported: ClassVar[Neutral] = {
        "tool_calls": ([],),
        "tool_call_id": (),
        "function_call": (),
        "refusal": ("",),
        "reasoning_content": ("",),
        "audio": (),
    }

    def to_proto(self, path: str) -> pb.ChatMessage:
        content = self.content
        if content is None and self.role != "assistant":
            raise RequestError(f"{path}.content is required.", f"{path}.content")
        if isinstance(content, list):
            content = "".join(_part_text(part, f"{path}.content[{index}]") for index, part in enumerate(content))
        return pb.ChatMessage(role=self.role, content=content, name=self.name)


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: Annotated[list[Any], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    chat_template_kwargs: dict[str, Any] | None = None

    # With no tools, parallel_tool_calls decides nothing.
    ignored: ClassVar[frozenset[str]] = OpenAIRequest.ignored | {"parallel_tool_calls", "prompt_cache_options"}
    unsupported: ClassVar[Neutral] = {
        **OpenAIRequest.unsupported,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "prediction": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        "moderation": (),
        "continue_final_message": (False,),
        "add_generation_prompt": (True,),
    }


def translate(body: Any) -> Call:
    fields = ChatRequest.parse(body)
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    request = fields.generate_request("chatcmpl", either(fields, "max_completion_tokens", "max_tokens"))
    request.return_logprob = fields.logprobs
    request.top_logprobs_num = fields.top_logprobs
    for index, message in enumerate(fields.messages):
        path = f"messages[{index}]"
        request.chat.messages.append(Message.parse(message, path).to_proto(path))
    if fields.chat_template_kwargs:
        _check_kwargs(fields.chat_template_kwargs)
        request.chat.chat_template_kwargs.update(fields.chat_template_kwargs)
    names = {
        "max_new_tokens": "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens",
        "chat": "messages",
        "input_ids": "messages",
        "prompt": "messages",
        "return_logprob": "logprobs",
        "top_logprobs_num": "top_logprobs",
    }
    return Call(request, ChatReply(fields.logprobs, fields.options()), fields.stream, names)


class ChatReply(OpenAIReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, event: pb.GenerateEvent, finish_reason: str) -> Json:
        message = {"role": "assistant", "content": event.text, "refusal": None}
        return {"index": 0, "message": message, "logprobs": self._logprobs(event), "finish_reason": finish_reason}

    def chunk_choices(self, event: pb.GenerateEvent, finish_reason: str | None) -> list[Json]:
        choices = []
        if event.HasField("accepted"):
            choices.append(_delta({"role": "assistant", "content": ""}))
        if (text := event.text) or event.logprobs:
            choices.append(_delta({"content": text}, self._logprobs(event)))
        if finish_reason:
            choices.append(_delta({}, finish_reason=finish_reason))
        return choices

    def plain_choice(self, event: pb.GenerateEvent) -> bytes:
        return PLAIN_CHOICE % encode(text) if (text := event.text) else b""

    def _logprobs(self, event: pb.GenerateEvent) -> Json | None:
        if not self.with_logprobs:
            return None
        content = [{**_token(row), "top_logprobs": [_token(top) for top in row.top]} for row in event.logprobs]
        return {"content": content, "refusal": None}


def _delta(delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _token(row: pb.TokenLogprob) -> Json:
    return {"token": row.text, "logprob": row.logprob, "bytes": list(row.raw)}


def _part_text(part: Json, path: str) -> str:
    if isinstance(kind := part.get("type"), str) and kind != "text":
        raise RequestError(f"{path}.type is {kind[:100]!r}; only 'text' is supported.", f"{path}.type")
    return TextPart.parse(part, path).text


def _check_kwargs(kwargs: Json) -> None:
    """They travel as a protobuf Struct, whose numbers are doubles."""
    param = "chat_template_kwargs"
    level: list[Any] = [kwargs]
    values = 0
    for _ in range(MAX_KWARGS_DEPTH + 1):
        values += len(level)
        if values > MAX_KWARGS_VALUES:
            raise RequestError(f"{param} has more than {MAX_KWARGS_VALUES} values.", param)
        if any(isinstance(value, int) and abs(value) > 2**53 for value in level):
            raise RequestError(f"{param} has an integer beyond 2^53.", param)
        containers = (value for value in level if isinstance(value, dict | list))
        level = [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise RequestError(f"{param} is nested more than {MAX_KWARGS_DEPTH} levels deep.", param)
