"""Checks a chat's tools, and puts them in the shape that templates take."""

import re
from typing import Any

import msgspec

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb

MAX_TOOLS = 1024
MAX_NAME_CHARACTERS = 256
# Models write a name in JSON, or bare between markers, and it must need no escape in either.
NAME = re.compile(rf'[^\x00-\x1f"\\<>\[\]{{}}]{{1,{MAX_NAME_CHARACTERS}}}')

Json = dict[str, Any]


def read_tools(chat: pb.Chat) -> list[Json]:
    """The tools that the model is told of, which with TOOL_CHOICE_NONE is none of them."""
    if not (chat.tools or chat.tool_choice or chat.tool_name):
        return []
    if len(chat.tools) > MAX_TOOLS:
        raise RequestError(f"tools has {len(chat.tools)} items; the limit is {MAX_TOOLS}", "tools")
    tools: dict[str, Json] = {}
    for index, tool in enumerate(chat.tools):
        if not NAME.fullmatch(tool.name) or tool.name != tool.name.strip():
            rule = f"from 1 to {MAX_NAME_CHARACTERS} characters, with no quote, bracket, backslash or outer space"
            raise RequestError(f"the name of tools[{index}] must have {rule}", "tools")
        if tool.name in tools:
            raise RequestError(f"tools has two functions named {tool.name!r}", "tools")
        tools[tool.name] = {"type": "function", "function": _function(tool)}
    _check_choice(chat, tools)
    return [] if chat.tool_choice == pb.TOOL_CHOICE_NONE else list(tools.values())


def read_parameters(tool: pb.Tool) -> Json:
    try:
        return msgspec.json.decode(tool.parameters_json or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"the parameters of the tool {tool.name!r} are no JSON object: {error}", "tools") from error


def _function(tool: pb.Tool) -> Json:
    function: Json = {"name": tool.name}
    if tool.HasField("description"):
        function["description"] = tool.description
    if tool.parameters_json:
        function["parameters"] = read_parameters(tool)
    if tool.HasField("strict"):
        function["strict"] = tool.strict
    return function


def _check_choice(chat: pb.Chat, tools: dict[str, Json]) -> None:
    if chat.tool_choice not in pb.ToolChoice.values():
        raise RequestError(f"tool_choice is {chat.tool_choice}, which is no ToolChoice", "tool_choice")
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and not tools:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
    if chat.tool_choice == pb.TOOL_CHOICE_NAMED:
        if chat.tool_name not in tools:
            name = chat.tool_name[:MAX_NAME_CHARACTERS]
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
    elif chat.tool_name:
        raise RequestError("tool_name needs a tool_choice of TOOL_CHOICE_NAMED", "tool_name")
