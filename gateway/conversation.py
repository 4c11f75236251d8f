"""What chat and responses have in common: contents, tools and the template's variables."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from baton.cluster.errors import RequestError
from baton.gateway.fields import MAX_LIST_ITEMS, Fields, Name, Neutral, json_text
from baton.gateway.media import PART_READERS
from baton.gateway.reply import Json
from baton.proto import inference_pb2 as pb

MAX_MESSAGES = 10_000
# Protobuf parses at most 100 nested messages, and spends three on each level of a JSON object.
MAX_KWARGS_DEPTH = 16
MAX_KWARGS_VALUES = 10_000
TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}

Objects = Annotated[list[dict[str, Any]], Meta(max_length=MAX_LIST_ITEMS)]
Content = str | Objects
# Takes an object that has a `type`, and its path. Returns its other fields and theirs, which chat nests under the type.
Unwrap = Callable[[Json, str], tuple[Any, str]]


class TextPart(Fields):
    type: str
    text: str

    # Clients send our reply back as it is, with whatever their own types have added.
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"cache_control", "prompt_cache_breakpoint", "annotations", "logprobs", "parsed"}
    )


class FunctionName(Fields):
    name: Name


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    unsupported: ClassVar[Neutral] = {"defer_loading": (False,), "allowed_callers": (["direct"],), "output_schema": ()}

    def to_proto(self) -> pb.Tool:
        parameters = "" if self.parameters is None else json_text(self.parameters)
        return pb.Tool(name=self.name, description=self.description, parameters_json=parameters, strict=self.strict)


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Objects


def require_type(value: Json, path: str, *supported: str) -> str:
    if (kind := value.get("type")) in supported:
        return str(kind)
    found = f"is {kind[:100]!r}" if isinstance(kind, str) else "must be a string"
    raise RequestError(f"{path}.type {found}; supported: {', '.join(map(repr, supported))}.", f"{path}.type")


def texts_of(content: Content, path: str, *types: str) -> list[str]:
    """`types` are the route's names for a text part."""
    if isinstance(content, str):
        return [content]
    texts = []
    for index, part in enumerate(content):
        require_type(part, f"{path}[{index}]", *types)
        texts.append(TextPart.parse(part, f"{path}[{index}]").text)
    return texts


def set_content(message: pb.ChatMessage, content: Content, path: str, *types: str) -> None:
    """`types` are the route's names for the parts that it takes, text or media."""
    if isinstance(content, str):
        message.content = content
        return
    texts: list[str] = []
    for index, part in enumerate(content):
        part_path = f"{path}[{index}]"
        if read := PART_READERS.get(require_type(part, part_path, *types)):
            message.media.add(input=read(part, part_path), after_texts=len(texts))
        else:
            texts.append(TextPart.parse(part, part_path).text)
    if len(texts) == 1:
        message.content = texts[0]
    else:
        message.parts.extend(texts)


def set_tools(chat: pb.Chat, tools: list[Json], choice: str | Json, unwrap: Unwrap) -> None:
    def function(value: Json, path: str) -> tuple[Any, str]:
        require_type(value, path, "function")
        return unwrap(value, path)

    functions = [Function.parse(*function(tool, f"tools[{index}]")) for index, tool in enumerate(tools)]
    if isinstance(choice, str):
        if choice not in TOOL_CHOICES:
            raise RequestError("tool_choice must be 'auto', 'none', 'required' or an object.", "tool_choice")
        chat.tool_choice = TOOL_CHOICES[choice]
    elif require_type(choice, "tool_choice", "function", "allowed_tools") == "function":
        chat.tool_choice, chat.tool_name = pb.TOOL_CHOICE_NAMED, FunctionName.parse(*unwrap(choice, "tool_choice")).name
    else:
        fields, path = unwrap(choice, "tool_choice")
        allowed = AllowedTools.parse(fields, path)
        names = {Function.parse(*function(each, f"{path}.tools[{n}]")).name for n, each in enumerate(allowed.tools)}
        if unknown := names - {each.name for each in functions}:
            raise RequestError(f"tool_choice allows {min(unknown)[:100]!r}, which is not in tools.", "tool_choice")
        functions = [each for each in functions if each.name in names]
        chat.tool_choice = TOOL_CHOICES[allowed.mode]
    chat.tools.extend(each.to_proto() for each in functions)


def set_template_kwargs(chat: pb.Chat, kwargs: Json) -> None:
    check_template_kwargs(kwargs)
    chat.chat_template_kwargs.update(kwargs)


def check_template_kwargs(kwargs: Any) -> None:
    """They travel as a protobuf Struct, whose numbers are doubles."""
    param = "chat_template_kwargs"
    level, values = [kwargs], 0
    for _ in range(MAX_KWARGS_DEPTH + 1):
        values += len(level)
        if values > MAX_KWARGS_VALUES:
            raise RequestError(f"{param} has more than {MAX_KWARGS_VALUES} values.", param)
        if any(isinstance(value, int) and abs(value) > 2**53 for value in level):
            raise RequestError(f"{param} has an integer beyond 2^53.", param)
        level = children(level)
    if level:
        raise RequestError(f"{param} is nested more than {MAX_KWARGS_DEPTH} levels deep.", param)


def children(values: list[Any]) -> list[Any]:
    """The JSON values that lie one level below these."""
    containers = (value for value in values if isinstance(value, (dict, list)))
    return [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]


def conversation_names(param: str) -> dict[str, str]:
    """For `Call.names`, where the caller has the messages in `param`."""
    in_messages = ("chat", "messages", "input_ids", "prompt", "role")
    return dict.fromkeys(in_messages, param) | {"tool_name": "tool_choice", "parameters_json": "parameters"}
