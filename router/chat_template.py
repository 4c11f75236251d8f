"""A model's chat template, run in Jinja's sandbox with the names that Transformers gives it."""

import json
import math
import re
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

# What we pass ourselves, then options of Transformers' own call, which a template would silently ignore.
RESERVED_NAMES = frozenset(
    {"messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now"}
    | {"conversation", "chat_template", "continue_final_message", "tokenize", "padding", "truncation", "max_length"}
)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            special_tokens, raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format)
        )
        try:
            self._template = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise StartError(f"the model's chat template is invalid at line {error.lineno}: {error.message}") from error
        self._role_aliases = {} if re.search("""["']developer["']""", source) else {"developer": "system"}

    def render(self, chat: pb.Chat) -> str:
        variables = _read_kwargs(chat)
        messages = [self._read_message(message) for message in chat.messages]
        try:
            return self._template.render(
                variables, messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and the request is its input
            reason = " ".join(str(error)[:500].split())
            raise RequestError(f"the model's chat template refused the messages: {reason}", "messages") from error

    def _read_message(self, message: pb.ChatMessage) -> dict[str, str]:
        fields = {"role": self._role_aliases.get(message.role, message.role), "content": message.content}
        return fields | {"name": message.name} if message.name else fields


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
