"""Reads --chat-template: a built-in name, a Jinja file, or a JSON file in Hugging Face's or SGLang's form."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.cluster.errors import StartError
from baton.cluster.model_files import read_json_object
from baton.router.conversations import SOURCE, STYLES, Conversation, built_in_conversations, styled

Form = TypeVar("Form")


@dataclass(frozen=True)
class Templates:
    # Jinja sources by name: "default", and "tool_use" for chats with tools.
    sources: Mapping[str, str]
    origin: str = "the model's chat template"
    variables: Mapping[str, Any] = field(default_factory=dict)
    stops: tuple[str, ...] = ()


class NamedTemplate(msgspec.Struct):
    name: str
    template: str


class HuggingFaceFile(msgspec.Struct):
    """chat_template.json, or a whole tokenizer_config.json."""

    chat_template: str | list[NamedTemplate] | dict[str, str]


class ConversationFile(msgspec.Struct):
    user: str
    assistant: str
    sep_style: str
    system: str
    stop_str: str | list[str] | None
    system_message: str = ""
    sep: str = "\n"
    sep2: str | None = None


def load_chat_template(choice: str, bos: str) -> Templates:
    """`bos` is what the tokenizer puts before a text. A Jinja template writes its own."""
    built_in, path = built_in_conversations(), Path(choice).expanduser()
    origin = f"the chat template {choice}"
    if choice in built_in:
        return _of_conversation(built_in[choice], bos, origin)
    if not path.is_file():
        raise StartError(f"--chat-template {choice!r} is neither a file nor one of {', '.join(built_in)}")
    if path.suffix.lower() != ".json":
        try:
            # Editors leave blank lines at the end, which would stand between the prompt and the reply.
            sources = {"default": re.sub(r"\n\s*\Z", "", path.read_text(encoding="utf-8-sig"))}
        except (OSError, UnicodeDecodeError) as error:
            raise StartError(f"cannot read {path} as UTF-8 text: {error}") from error
    elif "chat_template" in (content := read_json_object(path)):
        sources = _by_name(read_form(content, HuggingFaceFile, path).chat_template)
    elif "sep_style" in content:
        return _of_conversation(_read_conversation(read_form(content, ConversationFile, path), path), bos, origin)
    else:
        raise StartError(f"{path} has neither chat_template, as Hugging Face's files do, nor sep_style, as SGLang's do")
    if "messages" not in sources.get("default", ""):
        raise StartError(f"{path} holds no default template that reads `messages`")
    return Templates(sources, origin)


def read_form(content: dict[str, Any], form: type[Form], path: Path) -> Form:
    try:
        return msgspec.convert(content, form)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise StartError(f"{path}: {error}") from error


def _by_name(templates: str | list[NamedTemplate] | dict[str, str]) -> dict[str, str]:
    if isinstance(templates, list):
        return {entry.name: entry.template for entry in templates}
    return {"default": templates} if isinstance(templates, str) else templates


def _read_conversation(file: ConversationFile, path: Path) -> Conversation:
    if file.sep_style not in STYLES:
        raise StartError(f"{path}: sep_style must be one of {', '.join(STYLES)}, not {file.sep_style!r}")
    if file.sep2 is None and "{end}" in STYLES[file.sep_style][1]:
        raise StartError(f"{path}: the sep_style {file.sep_style} needs sep2, which ends the assistant's turn")
    form = styled(file.sep_style, (f"{file.system}\n", ""), file.user, file.assistant, file.sep, file.sep2 or "")
    # As in SGLang, only these styles leave an empty system turn out.
    no_system = {"LLAMA2": form.user[0], "LLAMA3": "", "FALCON_CHAT": ""}.get(file.sep_style, "".join(form.system))
    stops = [file.stop_str] if isinstance(file.stop_str, str) else file.stop_str or []
    return replace(form, default_system=file.system_message, no_system=no_system, stops=tuple(filter(None, stops)))


def _of_conversation(form: Conversation, bos: str, origin: str) -> Templates:
    writes_its_own = form.system[0].startswith(bos)
    return Templates(
        {"default": SOURCE}, origin, {"form": replace(form, bos="" if writes_its_own else bos)}, form.stops
    )
