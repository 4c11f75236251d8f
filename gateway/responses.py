"""POST /v1/responses, with no stored state: a request holds its whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from baton.cluster.errors import RequestError
from baton.gateway.conversation import (
    MAX_MESSAGES,
    Content,
    Objects,
    conversation_names,
    require_type,
    set_content,
    set_template_kwargs,
    set_tools,
    texts_of,
)
from baton.gateway.fields import Fields, Form, Int64, Name, Neutral
from baton.gateway.media import refuse_processor_options
from baton.gateway.openai import ModelRequest, ResponseFormat
from baton.gateway.reply import Call, Json
from baton.gateway.responses_reply import ResponsesReply
from baton.proto import inference_pb2 as pb

NAMES = conversation_names("input") | {"max_new_tokens": "max_output_tokens"}
TEXT_PARTS = ("input_text", "output_text")
INPUT_PARTS = (*TEXT_PARTS, "input_image", "input_audio")


class Item(Fields):
    """One of `input`, which may be an earlier reply's item as it was returned."""

    ignored: ClassVar[frozenset[str]] = frozenset({"type", "id", "status", "phase", "parsed_arguments"})
    unsupported: ClassVar[Neutral] = {"namespace": (), "caller": ({"type": "direct"},), "encrypted_content": ("",)}

    def add_to(self, chat: pb.Chat, path: str) -> None:
        raise NotImplementedError


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, chat: pb.Chat, path: str) -> None:
        if self.role != "assistant":
            return set_content(chat.messages.add(role=self.role), self.content, f"{path}.content", *INPUT_PARTS)
        texts = texts_of(self.content, f"{path}.content", *TEXT_PARTS)
        return _assistant_turn(chat, joins_text=False).parts.extend(texts)


class FunctionCallItem(Item):
    call_id: Name
    name: Name
    arguments: str

    def add_to(self, chat: pb.Chat, path: str) -> None:
        calls = _assistant_turn(chat, joins_text=True).tool_calls
        calls.add(index=len(calls), id=self.call_id, name=self.name, arguments=self.arguments)


class FunctionOutputItem(Item):
    call_id: Name
    output: Content
    name: Name = ""

    def add_to(self, chat: pb.Chat, path: str) -> None:
        message = chat.messages.add(role="tool", tool_call_id=self.call_id, name=self.name)
        set_content(message, self.output, f"{path}.output", *INPUT_PARTS)


class ReasoningItem(Item):
    content: Objects | None = None
    summary: Objects | None = None

    def add_to(self, chat: pb.Chat, path: str) -> None:
        texts = texts_of(self.content or [], f"{path}.content", "reasoning_text")
        texts = texts or texts_of(self.summary or [], f"{path}.summary", "summary_text")
        if texts:
            turn = _assistant_turn(chat, joins_text=False)
            if turn.reasoning_content and not turn.tool_calls:
                turn = chat.messages.add(role="assistant")
            turn.reasoning_content += "".join(texts)


ITEMS: dict[str, type[Item]] = {
    "message": MessageItem,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionOutputItem,
    "reasoning": ReasoningItem,
}


class TextOptions(Fields):
    format: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "text"})

    unsupported: ClassVar[Neutral] = {"verbosity": ("medium",)}


class ReasoningOptions(Fields):
    # The reasoning comes whole, and never as a summary.
    unsupported: ClassVar[Neutral] = {
        "effort": (),
        "mode": (),
        "summary": ("auto",),
        "generate_summary": ("auto",),
        "context": ("auto",),
    }


class ResponsesRequest(ModelRequest, kw_only=True):
    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Int64 | None = None
    text: dict[str, Any] = msgspec.field(default_factory=dict)
    tools: Objects = msgspec.field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: dict[str, Any] = msgspec.field(default_factory=dict)
    include: list[str] = msgspec.field(default_factory=list)
    metadata: dict[str, Any] = msgspec.field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] | None = None

    # It counts calls of OpenAI's built-in tools, which are refused.
    ignored: ClassVar[frozenset[str]] = ModelRequest.ignored | {"max_tool_calls"}
    unsupported: ClassVar[Neutral] = {
        **ModelRequest.unsupported,
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "moderation": (),
        "top_logprobs": (0,),
    }

    def forms(self) -> list[Form]:
        path, asked = "text.format", TextOptions.parse(self.text, "text").format
        nested = {"type": asked.get("type"), "json_schema": _unwrap(asked, path)[0]}
        return ResponseFormat.parse(nested, path).forms(path, path) + super().forms()

    def to_chat(self) -> pb.Chat:
        chat = pb.Chat(parallel_tool_calls=self.parallel_tool_calls)
        if self.instructions:
            chat.messages.add(role="system", content=self.instructions)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            path = f"input[{index}]"
            kind = "message" if item.get("type") is None else require_type(item, path, *ITEMS)
            ITEMS[kind].parse(item, path).add_to(chat, path)
        for message in chat.messages:
            if message.role == "assistant":
                message.content = "".join(message.parts)
                message.ClearField("parts")
        set_tools(chat, self.tools, self.tool_choice, _unwrap)
        if self.chat_template_kwargs:
            set_template_kwargs(chat, self.chat_template_kwargs)
        refuse_processor_options(chat, self.mm_processor_kwargs)
        return chat

    def echoed(self) -> Json:
        """The part of the request that a response repeats."""
        names = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata", "tool_choice")
        return {
            **{name: getattr(self, name) for name in names},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tools": [{"parameters": None, "strict": None} | tool for tool in self.tools],
            "text": {"format": TextOptions.parse(self.text, "text").format},
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }


def translate(body: Any) -> Call:
    fields = ResponsesRequest.parse(body)
    fields.options()
    ReasoningOptions.parse(fields.reasoning, "reasoning")
    if fields.n > 1:
        raise RequestError("n is not supported, except as 1.", "n")
    # All else that it can name belongs to items that are never made, or is the reasoning, which comes in the clear.
    if "message.output_text.logprobs" in fields.include:
        raise RequestError("include asks for logprobs, which only chat and completions return.", "include")
    request = fields.generate_request("resp_", fields.max_output_tokens)
    request.chat.CopyFrom(fields.to_chat())
    return Call(
        request, ResponsesReply(fields.echoed(), fields.return_token_steps), fields.stream, NAMES | fields.names()
    )


def _unwrap(value: Json, path: str) -> tuple[Json, str]:
    return {name: item for name, item in value.items() if name != "type"}, path


def _assistant_turn(chat: pb.Chat, joins_text: bool) -> pb.ChatMessage:
    """A reply's reasoning, text and calls are items apart, and one message to a chat template."""
    last = chat.messages[-1] if chat.messages else None
    if last and last.role == "assistant" and (joins_text or last.tool_calls or not last.parts):
        return last
    return chat.messages.add(role="assistant")
