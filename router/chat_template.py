"""A model's chat template, run in Jinja's sandbox with the names that Transformers gives it."""

import json
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from google.protobuf.struct_pb2 import Struct, Value
from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from baton.router.call_formats import HERMES, CallFormat
from baton.router.messages import read_messages
from baton.router.template_habits import find_habits

# What we pass ourselves, then options of Transformers' own call, which a template would silently ignore.
RESERVED_NAMES = frozenset(
    {"messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now"}
    | {"conversation", "chat_template", "continue_final_message", "tokenize", "padding", "truncation", "max_length"}
)
# Marks where a continued message ends, since only the template knows what it writes after one.
END_OF_TEXT = "BATON0CONTINUES0HERE"

Json = dict[str, Any]


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any], name: str = "the model's chat template") -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            variables, raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format)
        )
        try:
            self._template = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise StartError(f"{name} is invalid at line {error.lineno}: {error.message}") from error
        self.source = source
        self.habits = find_habits(source, self._try)

    def render(self, chat: pb.Chat, calls: CallFormat = HERMES) -> str:
        """`calls` is the form in which tools are explained, if the template does not explain them itself."""
        variables = _read_kwargs(chat)
        messages, tools = read_messages(chat, self.habits, calls)
        if not chat.continue_final_message:
            cue = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
            return self._run(messages, tools, cue, variables)
        if chat.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise RequestError(message, "continue_final_message")
        last = messages[-1]
        if isinstance(last["content"], list) and "text" not in last["content"][-1]:
            last["content"].append({"type": "text", "text": ""})
        holder, key = (last["content"][-1], "text") if isinstance(last["content"], list) else (last, "content")
        holder[key] = f"{holder[key] or ''}{END_OF_TEXT} "
        text, found, rest = self._run(messages, tools, False, variables).rpartition(END_OF_TEXT)
        if not found:
            message = "continue_final_message is set, but the chat template leaves the last message's text out"
            raise RequestError(message, "continue_final_message")
        # A template that took our space away would have trimmed the message's own.
        return text if rest.startswith(" ") else text.rstrip()

    def _run(self, messages: list[Json], tools: list[Json] | None, cue: bool, variables: Json) -> str:
        try:
            return self._template.render(
                variables, messages=messages, tools=tools, documents=None, add_generation_prompt=cue
            )
        except Exception as error:  # a template is a program, and the request is its input
            reason = " ".join(str(error)[:500].split())
            raise RequestError(f"the model's chat template refused the messages: {reason}", "messages") from error

    def _try(self, messages: list[Json], tools: list[Json] | None) -> str:
        try:
            return self._run(messages, tools, True, {})
        except RequestError:
            return ""


def _read_kwargs(chat: pb.Chat) -> dict[str, Any]:
    field = "chat_template_kwargs"
    if reserved := RESERVED_NAMES.intersection(chat.chat_template_kwargs.fields):
        raise RequestError(f"{field} may not set {', '.join(sorted(reserved))}", field)
    return _from_struct(chat.chat_template_kwargs)


def _from_struct(struct: Struct) -> dict[str, Any]:
    # A Struct keeps no order, and every router must render the same prompt.
    return {name: _from_value(struct.fields[name]) for name in sorted(struct.fields)}


def _from_value(value: Value) -> Any:
    match value.WhichOneof("kind"):
        case "struct_value":
            return _from_struct(value.struct_value)
        case "list_value":
            return [_from_value(item) for item in value.list_value.values]
        case "string_value":
            return value.string_value
        case "bool_value":
            return value.bool_value
        case "number_value":
            number = value.number_value
            if not math.isfinite(number):
                raise RequestError(f"chat_template_kwargs holds {number}, which is not JSON", "chat_template_kwargs")
            # A Struct has only doubles, and a template should print 3 as 3.
            return int(number) if number.is_integer() else number
    return None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
