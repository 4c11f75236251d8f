"""What a chat template does with parts, tools and calls. It is found by running the template on small chats."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
# Messages and tools to text, which is empty if the template refuses them.
Render = Callable[[list[Json], list[Json] | None], str]

ROLES = ("system", "user", "assistant", "tool")
ARGUMENT = {"type": "string", "description": "Where."}
SCHEMA = {"type": "object", "properties": {"probekey": ARGUMENT}, "required": ["probekey"]}
TOOLS = [{"type": "function", "function": {"name": "probetool", "description": "Looks.", "parameters": SCHEMA}}]
CALL_ID = "probe0001"
# How each format writes the call below. The template has been run, so this is what its model was trained on.
WRITTEN_CALLS = {
    "hermes": r'<tool_call>\s*\{[^<]*"name":\s*"probecall"',
    "mistral": r'\[TOOL_CALLS\]\s*(probecall\[|\[\{"name":\s*"probecall")',
    "llama3": r'"name":\s*"probecall",\s*"parameters":',
}


@dataclass(frozen=True)
class Habits:
    knows_developer: bool
    takes_system: bool
    # The roles whose content may be a list of parts, and those whose content must be.
    takes_parts: frozenset[str]
    needs_parts: frozenset[str]
    shows_tools: bool
    # Whether it shows an earlier call and its result, and several calls in one message.
    shows_calls: bool
    shows_parallel_calls: bool
    # How it wants a call: with its arguments as JSON text, and with this as the content of a message that has none.
    text_arguments: bool
    no_content: str | None
    # The format that it writes calls in, if that is one of ours.
    call_format: str | None


def find_habits(source: str, render: Render) -> Habits:
    wrap = _parts if "probetext" not in render([{"role": "user", "content": "probetext"}], None) else str
    question = {"role": "user", "content": wrap("Hello")}

    def with_calls(arguments: Any, content: Any, count: int = 1, result: Any = None) -> str:
        call = {"id": CALL_ID, "type": "function", "function": {"name": "probecall", "arguments": arguments}}
        answer = {"role": "tool", "content": result or wrap("proberesult"), "tool_call_id": CALL_ID}
        calling = {"role": "assistant", "content": content, "tool_calls": [call] * count}
        return render([question, calling, *[answer] * count], TOOLS)

    forms = [(value, content) for content in ("", None) for value in ({"probekey": "x0"}, '{"probekey": "x0"}')]
    arguments, no_content = next((form for form in forms if _shows_call(with_calls(*form))), forms[0])
    called = with_calls(arguments, no_content)

    def saying(role: str, content: Any) -> str:
        if role == "tool":
            return with_calls(arguments, no_content, result=content)
        message = {"role": role, "content": content}
        chats = {"system": [message, question], "user": [message], "assistant": [question, message, question]}
        return render(chats[role], None)

    takes_text = {role for role in ROLES if "probetext" in saying(role, "probetext")}
    takes_parts = {role for role in ROLES if _shows_parts(saying(role, _parts("probeone", "probetwo")))}
    needs_parts = {role for role in set(ROLES) - takes_text if "probetext" in saying(role, _parts("probetext"))}
    return Habits(
        knows_developer=bool(re.search("""["']developer["']""", source)),
        takes_system="system" in takes_text | needs_parts,
        takes_parts=frozenset(takes_parts),
        needs_parts=frozenset(needs_parts),
        shows_tools="probetool" in render([question], TOOLS),
        shows_calls=_shows_call(called),
        shows_parallel_calls=with_calls(arguments, no_content, count=2).count("x0") > called.count("x0"),
        text_arguments=isinstance(arguments, str),
        no_content=no_content,
        call_format=next((name for name, pattern in WRITTEN_CALLS.items() if re.search(pattern, called)), None),
    )


def _parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def _shows_parts(text: str) -> bool:
    """A template that prints the list itself does not know about parts."""
    return "probeone" in text and "probetwo" in text and not re.search("""text["']: ["']probeone""", text)


def _shows_call(text: str) -> bool:
    """Arguments that were printed as a Python dict should have been text."""
    return all(word in text for word in ("probecall", "x0", "proberesult")) and "{'probekey': 'x0'}" not in text
