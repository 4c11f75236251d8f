"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from msgspec.json import encode

from baton.cluster.errors import RequestError
from baton.gateway.conversation import (
    MAX_MESSAGES,
    Content,
    Objects,
    conversation_names,
    set_content,
    set_template_kwargs,
    set_tools,
)
from baton.gateway.fields import Count, Fields, Int64, Name, Neutral, either, json_text
from baton.gateway.media import refuse_processor_options
from baton.gateway.openai import OpenAIReply, OpenAIRequest
from baton.gateway.reply import Call, Json
from baton.proto import inference_pb2 as pb

NAMES = conversation_names("messages") | {"return_logprob": "logprobs", "top_logprobs_num": "top_logprobs"}
PLAIN_CHOICE = b'{"index":%d,"delta":{"content":%b,"reasoning_content":null},"logprobs":null,"finish_reason":null}'


class CalledFunction(Fields):
    name: Name
    arguments: str | dict[str, Any] = "{}"

    ignored: ClassVar[frozenset[str]] = frozenset({"parsed_arguments"})


class ToolCall(Fields):
    function: dict[str, Any]
    id: Name = ""
    type: Literal["function"] = "function"

    ignored: ClassVar[frozenset[str]] = frozenset({"index", "provider_specific_fields"})


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: Name = ""
    tool_calls: Objects | None = None
    tool_call_id: Name = ""
    reasoning_content: str | None = None
    reasoning: str | None = None

    # Clients send our reply back as it is, with whatever their own types have added.
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"annotations", "parsed", "cache_control", "provider_specific_fields"}
    )
    unsupported: ClassVar[Neutral] = {"function_call": (), "refusal": ("",), "audio": ()}

    def to_proto(self, path: str) -> pb.ChatMessage:
        for name, role in (("tool_calls", "assistant"), ("tool_call_id", "tool")):
            if self.role != role and getattr(self, name):
                raise RequestError(f"{path}.{name} needs the role {role!r}.", f"{path}.{name}")
        reasoning = either(self, "reasoning_content", "reasoning")
        message = pb.ChatMessage(
            role=self.role, name=self.name, tool_call_id=self.tool_call_id, reasoning_content=reasoning
        )
        if self.content is not None:
            set_content(message, self.content, f"{path}.content", "text", "image_url", "input_audio", "audio_url")
        elif self.role != "assistant":
            raise RequestError(f"{path}.content is required.", f"{path}.content")
        for index, value in enumerate(self.tool_calls or ()):
            call = ToolCall.parse(value, f"{path}.tool_calls[{index}]")
            function = CalledFunction.parse(call.function, f"{path}.tool_calls[{index}].function")
            message.tool_calls.add(index=index, id=call.id, name=function.name, arguments=json_text(function.arguments))
        return message


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: Annotated[list[Any], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    separate_reasoning: bool | None = None

    unsupported: ClassVar[Neutral] = {
        **OpenAIRequest.unsupported,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "prediction": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        "moderation": (),
        "echo": (False,),
        "stream_reasoning": (True,),
        "include_reasoning": (True,),
        "add_special_tokens": (False,),
        "return_token_ids": (False,),
        "chat_template": (),
        "documents": ([],),
    }

    def to_chat(self) -> pb.Chat:
        chat = pb.Chat(
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
            separate_reasoning=self.separate_reasoning,
        )
        for index, message in enumerate(self.messages):
            path = f"messages[{index}]"
            chat.messages.append(Message.parse(message, path).to_proto(path))
        if self.tools or self.tool_choice != "auto":
            set_tools(chat, self.tools or [], self.tool_choice, _unwrap)
        if self.chat_template_kwargs:
            set_template_kwargs(chat, self.chat_template_kwargs)
        refuse_processor_options(chat, self.mm_processor_kwargs)
        return chat


def translate(body: Any) -> Call:
    fields = ChatRequest.parse(body)
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    request = fields.generate_request("chatcmpl-", either(fields, "max_completion_tokens", "max_tokens"))
    request.return_logprob = fields.logprobs
    request.top_logprobs_num = fields.top_logprobs
    request.chat.CopyFrom(fields.to_chat())
    names = NAMES | fields.names()
    names["max_new_tokens"] = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
    return Call(request, ChatReply(request, fields.options(), fields.return_token_steps), fields.stream, names)


class ChatReply(OpenAIReply):
    """`reasoning_content` is there even when null, since programs written for SGLang read it without a check."""

    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, event: pb.GenerateEvent, finish_reason: str) -> Json:
        message: Json = {
            "role": "assistant",
            "content": event.text,
            "refusal": None,
            "reasoning_content": event.reasoning_text or None,
        }
        if event.tool_calls:
            message.update(content=event.text or None, tool_calls=[_tool_call(call) for call in event.tool_calls])
        logprobs = self._logprobs(event)
        return {"index": event.choice, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}

    def chunk_choices(self, event: pb.GenerateEvent, finish_reason: str | None) -> list[Json]:
        deltas: list[Json] = []
        if event.reasoning_text:
            deltas.append({"reasoning_content": event.reasoning_text})
        if event.text:
            deltas.append({"content": event.text})
        # One piece a chunk, since many clients read only the first.
        deltas += [{"tool_calls": [_tool_call_piece(piece)]} for piece in event.tool_calls]
        choices = [_delta(event, delta) for delta in deltas]
        if event.logprobs:
            choices = choices or [_delta(event, {"content": ""})]
            choices[-1]["logprobs"] = self._logprobs(event)
        if event.HasField("accepted"):
            choices.insert(0, _delta(event, {"role": "assistant", "content": ""}))
        if finish_reason:
            choices.append(_delta(event, {}, finish_reason))
        return choices

    def plain_choice(self, event: pb.GenerateEvent) -> bytes | None:
        if event.reasoning_text or event.tool_calls:
            return None
        return PLAIN_CHOICE % (event.choice, encode(text)) if (text := event.text) else b""

    def _logprobs(self, event: pb.GenerateEvent) -> Json | None:
        if not self.with_logprobs:
            return None
        content = [{**_token(row), "top_logprobs": [_token(top) for top in row.top]} for row in event.logprobs]
        return {"content": content, "refusal": None}


def _unwrap(value: Json, path: str) -> tuple[Any, str]:
    kind = value["type"]
    Fields.parse({name: item for name, item in value.items() if name not in ("type", kind, "cache_control")}, path)
    return value.get(kind), f"{path}.{kind}"


def _delta(event: pb.GenerateEvent, delta: Json, finish_reason: str | None = None) -> Json:
    delta.setdefault("reasoning_content", None)
    return {"index": event.choice, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def _tool_call(call: pb.ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _tool_call_piece(piece: pb.ToolCall) -> Json:
    return {"index": piece.index} | (_tool_call(piece) if piece.id else {"function": {"arguments": piece.arguments}})


def _token(row: pb.TokenLogprob) -> Json:
    return {"token": row.text, "logprob": row.logprob, "bytes": list(row.raw)}
