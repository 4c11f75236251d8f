"""Turns a chat into a prompt, and says how its reply is to be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from baton.router.call_formats import HERMES, LLAMA3, MISTRAL, CallFormat, named_format
from baton.router.chat_template import ChatTemplate
from baton.router.reasoning import THINK_END, THINK_START
from baton.router.template_files import Templates

# By SGLang's and vLLM's names: whether the model is reasoning from its first token, whatever the prompt says.
REASONING_PARSERS = {"qwen3": False, "glm45": False, "qwen3-thinking": True, "deepseek-r1": True, "deepseek_r1": True}


@dataclass(frozen=True)
class CallRules:
    """The calls that a reply may make."""

    format: CallFormat
    tools: Sequence[pb.Tool]
    required: bool
    parallel: bool
    # Whether a grammar offers another call. A model that never learnt to call tools takes every offer, without end.
    repeats: bool
    # The format's markers that are tokens of their own.
    marker_tokens: Mapping[str, int]


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    # What ends a turn in this template, besides the model's own end tokens.
    stops: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    # The marker that ends the reasoning, or "" if the reply can have none. And the marker that the reply must open
    # with to have any, or "" if it starts inside its reasoning.
    reasoning_end: str = ""
    reasoning_start: str = ""
    calls: CallRules | None = None


class ChatReader:
    def __init__(
        self,
        templates: Templates,
        special_tokens: Mapping[str, str],
        added_tokens: Mapping[str, int],
        tool_call_parser: str,
        reasoning_parser: str,
    ) -> None:
        compiled = {
            name: ChatTemplate(source, {**special_tokens, **templates.variables}, templates.origin)
            for name, source in templates.sources.items()
            if name in ("default", "tool_use")
        }
        self._default = compiled.get("default")
        self._for_tools = compiled.get("tool_use", self._default)
        self._stops = templates.stops
        self._stop_token_ids = tuple(added_tokens[stop] for stop in templates.stops if stop in added_tokens)

        self.tool_call_parser, self._format = "", HERMES
        if name := _detect_calls(self._for_tools) if tool_call_parser == "auto" else tool_call_parser:
            self._format = named_format(name, self._for_tools.source if self._for_tools else "")
            self.tool_call_parser = self._format.name
        self._marker_tokens = {mark: added_tokens[mark] for mark in self._format.markers if mark in added_tokens}

        if reasoning_parser == "auto":
            sources = "".join(templates.sources.values())
            reasoning_parser = "qwen3" if THINK_START in sources or THINK_END in sources else "none"
        if reasoning_parser not in ("none", *REASONING_PARSERS):
            names = ", ".join(REASONING_PARSERS)
            raise StartError(f"--reasoning-parser must be one of auto, none, {names}, not {reasoning_parser!r}")
        self.reasoning_parser = "" if reasoning_parser == "none" else reasoning_parser

    def render(self, chat: pb.Chat) -> str:
        template = self._for_tools if _offers_tools(chat) else self._default
        if template is None:
            advice = "start the cluster with --chat-template, or send text or token ids in place of messages"
            raise RequestError(f"this model has no chat template; {advice}", "messages")
        text = template.render(chat, self._format)
        # Some templates keep only the last system message, or show tools only beside a user's.
        if _offers_tools(chat) and chat.tools[-1].name not in text:
            raise RequestError("the model's chat template leaves the tools out of a chat with these messages", "tools")
        return text

    def read(self, chat: pb.Chat) -> ChatPrompt:
        text = self.render(chat)
        end, start = self._reasoning_markers(chat, text) if self.reasoning_parser else ("", "")
        calls = self._call_rules(chat) if _offers_tools(chat) else None
        return ChatPrompt(text, self._stops, self._stop_token_ids, end, start, calls)

    def _call_rules(self, chat: pb.Chat) -> CallRules:
        if not self.tool_call_parser:
            message = "this model's chat template writes tool calls in a form that is not hermes, llama3 or mistral"
            raise RequestError(f"{message}; choose one with --tool-call-parser or --chat-template", "tools")
        named = chat.tool_choice == pb.TOOL_CHOICE_NAMED
        parallel = not named and (chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"))
        is_trained = self._for_tools is not None and self._for_tools.habits.shows_tools
        return CallRules(
            self._format,
            tools=[tool for tool in chat.tools if not named or tool.name == chat.tool_name],
            required=chat.tool_choice != pb.TOOL_CHOICE_AUTO,
            parallel=parallel,
            repeats=parallel and (is_trained or chat.parallel_tool_calls),
            marker_tokens=self._marker_tokens,
        )

    def _reasoning_markers(self, chat: pb.Chat, text: str) -> tuple[str, str]:
        """Only the turn that the reply goes on with counts: an earlier message may mention the markers."""
        last = chat.messages[-1]
        begun = (last.content or "".join(last.parts)).strip() if chat.continue_final_message else ""
        if begun:
            return (THINK_END, "") if begun.rfind(THINK_START) > begun.rfind(THINK_END) else ("", "")
        text = text.rstrip()
        if text.endswith(THINK_END):
            return "", ""
        is_open = text.endswith(THINK_START) or REASONING_PARSERS[self.reasoning_parser]
        return THINK_END, "" if is_open else THINK_START


def _offers_tools(chat: pb.Chat) -> bool:
    return bool(chat.tools) and chat.tool_choice != pb.TOOL_CHOICE_NONE


def _detect_calls(template: ChatTemplate | None) -> str:
    """The name of the template's format, or "" if its model will call tools in some other way."""
    if template is None:
        return ""
    habits = template.habits
    if habits.call_format or not habits.shows_tools:
        return habits.call_format or HERMES.name
    if habits.shows_calls:
        return ""
    return next((each.name for each in (HERMES, MISTRAL, LLAMA3) if each.opener in template.source), HERMES.name)
