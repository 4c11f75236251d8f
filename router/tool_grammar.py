"""The grammar that makes a model call a tool, or keeps its calls to their schemas. It is in llguidance's Lark."""

import json
import re

import msgspec

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.chat import CallRules, ChatPrompt
from baton.router.grammar import json_rule
from baton.router.tools import Json, read_parameters

ANY_TEXT = "/(?s:.*)/"
# A schema with only these keywords lists every argument that its function takes.
PLAIN_KEYWORDS = frozenset(
    {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
)


def tool_grammar(prompt: ChatPrompt, params: pb.SamplingParams) -> str | None:
    """None if the tools constrain nothing. Otherwise it takes the place of the grammar in `params`."""
    rules, answer = prompt.calls, params.WhichOneof("grammar")
    if rules is None or not (rules.required or answer or any(tool.strict for tool in rules.tools)):
        return None
    if answer not in (None, "json_schema"):
        raise RequestError(f"{answer} cannot be combined with tools, unless tool_choice is none", answer)
    before, between, after = (_literal(text, rules) for text in rules.format.frame)
    more = f"({between} call)*" if rules.repeats else ""
    lines = [f"calls: call {more} {after}", "call: " + " | ".join(f"call_{at}" for at in range(len(rules.tools)))]
    schemas = {
        tool.name: _arguments_schema(tool) if rules.required or answer or tool.strict else {"type": "object"}
        for tool in rules.tools
    }
    for index, (name, schema) in enumerate(schemas.items()):
        head, tail = (_literal(text, rules) for text in rules.format.around_arguments(name))
        lines += f"call_{index}: {head} arguments_{index} {tail}", f"arguments_{index}: {json_rule(schema, 'tools')}"
    if rules.required:
        start = [f"start: {before} calls"]
    elif answer and rules.format.name == "llama3":
        either = json_rule(_call_or_answer(schemas, params.json_schema))
        start = [f"start: {_literal(rules.format.opener, rules)} calls | either", f"either: {either}"]
    elif answer:
        start = [f"start: {before} calls | answer", f"answer: {json_rule(params.json_schema)}"]
    else:
        start = _text_or_calls(rules)
    return "\n".join(start + lines)


def _text_or_calls(rules: CallRules) -> list[str]:
    opener = rules.format.opener
    text = f"TEXT: {ANY_TEXT} & ~/(?s:.*){re.escape(opener)}(?s:.*)/"
    token = _literal(opener, rules)
    if rules.format.name == "llama3":
        return [f"start: TEXT | {token}? calls", text + r" & ~/\s*\{(?s:.*)/"]
    rest = _literal(rules.format.frame[0].removeprefix(opener), rules)
    if opener in rules.marker_tokens:
        return [f"start: TEXT | TEXT? {token} {rest} calls", text]
    return [f"start: TEXT | lead {rest} calls", f"lead[lazy]: {ANY_TEXT} {token}", text]


def _call_or_answer(schemas: dict[str, Json], answer_json: str) -> Json:
    """Both open with a brace, and the lexer never turns back, so they must be one schema."""

    def nested(schema: Json, name: object) -> Json:
        return {"$id": f"urn:baton:{name}"} | schema  # its references stay its own

    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "parameters": nested(schema, index)},
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(schemas.items())
    ]
    try:
        return {"anyOf": [*calls, nested(msgspec.json.decode(answer_json, type=Json), "answer")]}
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"json_schema must be a JSON object: {error}", "json_schema") from error


def _literal(text: str, rules: CallRules) -> str:
    """A marker that is a token is named by its id, since no text in a grammar matches such a token."""
    pieces = re.split(f"({'|'.join(map(re.escape, rules.format.markers))})", text)
    tokens = rules.marker_tokens
    return " ".join(
        f"<[{tokens[piece]}]>" if piece in tokens else json.dumps(piece, ensure_ascii=False)
        for piece in pieces
        if piece
    )


def _arguments_schema(tool: pb.Tool) -> Json:
    schema = read_parameters(tool) or {"properties": {}}
    if schema.setdefault("type", "object") != "object":
        raise RequestError(f'the parameters of the tool {tool.name!r} must have the type "object"', "tools")
    # JSON Schema would allow arguments of any other name too, and a weak model goes on inventing them.
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = isinstance(listed, dict) and isinstance(required, list) and PLAIN_KEYWORDS.issuperset(schema)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        schema["additionalProperties"] = False
    return schema
