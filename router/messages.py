"""A chat's messages in the shape that one template expects. What the template would drop is written as text."""

import json
from itertools import groupby
from typing import Any

import msgspec

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.call_formats import MISTRAL_ID_CHARACTERS, CallFormat
from baton.router.media.inputs import KIND_NAMES
from baton.router.template_habits import Habits
from baton.router.tools import read_tools

Json = dict[str, Any]

RESULT_END = "\n</tool_response>"
TOOLS_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, in this form:
{example}
Its result will come back inside <tool_response></tool_response>. If you need no function, answer in plain text."""


def read_messages(chat: pb.Chat, habits: Habits, calls: CallFormat) -> tuple[list[Json], list[Json] | None]:
    """The template's `messages` and `tools`."""
    tools = read_tools(chat)
    if not chat.messages:
        raise RequestError("the prompt is empty: messages has nothing in it", "messages")
    messages = [_read_message(message, habits, calls) for message in chat.messages]
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        # A template that leaves the tools to us must not show calls in another form than we ask for.
        if habits.shows_calls and (habits.shows_tools or habits.call_format == calls.name or not tools):
            messages = [shaped for message in messages for shaped in _shape_calls(message, habits)]
        else:
            messages = _calls_as_text(messages, calls)
    if tools and not habits.shows_tools:
        _explain_tools(messages, tools, habits, calls)
    if habits.needs_parts:
        for message in messages:
            if message["role"] in habits.needs_parts and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
    return messages, tools if tools and habits.shows_tools else None


def _read_message(message: pb.ChatMessage, habits: Habits, calls: CallFormat) -> Json:
    role = message.role
    like = "system" if role == "developer" else role
    fields: Json = {"role": role if habits.knows_developer else like, "content": message.content}
    if message.parts and message.content:
        raise RequestError("a message has both content and parts", "messages")
    if message.media:
        fields["content"] = _mixed_parts(message)
    elif message.parts:
        parts = [{"type": "text", "text": text} for text in message.parts]
        fields["content"] = parts if like in habits.takes_parts else "".join(message.parts)
    if message.name:
        fields["name"] = message.name
    if message.reasoning_content:
        fields["reasoning_content"] = message.reasoning_content
    if message.tool_call_id:
        fields["tool_call_id"] = _call_id(message.tool_call_id, calls)
    if message.tool_calls:
        if role != "assistant" or not all(call.name for call in message.tool_calls):
            raise RequestError("tool_calls belong in an assistant's message, and each needs a name", "messages")
        fields["tool_calls"] = [
            {
                "id": _call_id(call.id, calls),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments or "{}"},
            }
            for call in message.tool_calls
        ]
    return fields


def _mixed_parts(message: pb.ChatMessage) -> list[Json]:
    """A template gets only the kind of each file. Some look at a part's type, and others at its keys."""
    texts = message.parts or filter(None, [message.content])
    parts: list[Json] = [{"type": "text", "text": text} for text in texts]
    places = [each.after_texts for each in message.media]
    if places != sorted(places) or places[-1] > len(parts):
        raise RequestError("after_texts must not fall, nor pass the number of the message's texts", "messages")
    for each in reversed(message.media):
        kind = KIND_NAMES[each.input.kind]
        parts.insert(each.after_texts, {"type": kind, kind: "", f"{kind}_url": ""})
    return parts


def _call_id(given: str, calls: CallFormat) -> str:
    fits = calls.name != "mistral" or (len(given) == MISTRAL_ID_CHARACTERS and given.isalnum())
    return given if fits else calls.call_id(given)


def _shape_calls(message: Json, habits: Habits) -> list[Json]:
    if "tool_calls" not in message:
        return [message]
    message["content"] = message["content"] or habits.no_content
    if not habits.text_arguments:
        for call in message["tool_calls"]:
            call["function"]["arguments"] = _parsed(call["function"]["arguments"])
    if habits.shows_parallel_calls:
        return [message]
    first, *others = message["tool_calls"]
    rest = [{"role": "assistant", "content": habits.no_content, "tool_calls": [call]} for call in others]
    return [message | {"tool_calls": [first]}, *rest]


def _parsed(arguments: str) -> Any:
    """A model may have written broken JSON, and its conversation must still be able to go on."""
    try:
        return msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):
        return arguments


def _calls_as_text(messages: list[Json], calls: CallFormat) -> list[Json]:
    written: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            pieces = [each for result in run for each in ("\n", "<tool_response>\n", result["content"], RESULT_END)]
            written.append({"role": "user", "content": _joined(*pieces[1:])})
            continue
        for message in run:
            if functions := [call["function"] for call in message.pop("tool_calls", ())]:
                text = calls.write([(function["name"], function["arguments"]) for function in functions])
                said = _joined(message["content"])
                message["content"] = _joined(said, "\n", text) if said else text
            written.append(message)
    return written


def _explain_tools(messages: list[Json], tools: list[Json], habits: Habits, calls: CallFormat) -> None:
    try:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    except RecursionError as error:
        raise RequestError("a tool's parameters are nested too deeply", "tools") from error
    prompt = TOOLS_PROMPT.format(tools=listed, example=calls.write([("function_name", '{"argument": "value"}')]))
    if not habits.takes_system:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = _joined(f"{prompt}\n\n", first["content"])
    elif (first := messages[0])["role"] in ("system", "developer"):
        first["content"] = _joined(first["content"], f"\n\n{prompt}")
    else:
        messages.insert(0, {"role": "system", "content": prompt})


def _joined(*contents: str | list[Json]) -> str | list[Json]:
    """One text, unless there is media among them."""
    lists = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    parts = [part for each in lists for part in each]
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
