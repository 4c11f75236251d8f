"""Sorts a chat reply's text into reasoning, content and tool calls."""

from baton.proto import inference_pb2 as pb
from baton.router.call_parser import CallParser
from baton.router.chat import ChatPrompt
from baton.router.reasoning import THINK_END, THINK_START, ReasoningParser
from baton.router.tokenizer import Tokenizer


class ChatParser:
    def __init__(
        self, prompt: ChatPrompt, tokenizer: Tokenizer, separate_reasoning: bool, skip_special_tokens: bool, key: str
    ) -> None:
        """`key` names the choice, for its calls' ids."""
        self._separate, self._key = separate_reasoning, key
        self._reasoning = self._calls = None
        self._only_calls = bool(prompt.calls and prompt.calls.required)
        markers: list[str] = []
        if prompt.reasoning_end:
            self._reasoning = ReasoningParser(is_open=not prompt.reasoning_start, verbatim=not separate_reasoning)
            markers += THINK_START, THINK_END
        if rules := prompt.calls:
            self._calls = CallParser(rules.format, {tool.name for tool in rules.tools}, rules.parallel)
            self._call_id = rules.format.call_id
            markers += rules.format.markers
        # We must see a marker that is a special token, though the caller asked not to.
        special_ids = tokenizer.vocabulary.special_ids if skip_special_tokens else frozenset()
        self._hidden = [marker for marker in markers if tokenizer.added_tokens.get(marker) in special_ids]
        self.marker_ids = [tokenizer.added_tokens[marker] for marker in self._hidden]
        self._tokens_before_answer = 0

    @property
    def done(self) -> bool:
        """The reply has made the one call that it may."""
        return self._calls is not None and self._calls.done

    def count_token(self) -> None:
        """Call this before adding each token's text."""
        if self._reasoning and not self._reasoning.answering:
            self._tokens_before_answer += 1

    def add(self, text: str, event: pb.GenerateEvent, last: bool) -> str:
        """Returns the content, and appends the rest to `event`."""
        kept = ""
        if self._reasoning:
            reasoning, text = self._reasoning.add(text, last)
            if not self._separate:
                kept = reasoning
            elif reasoning:
                event.reasoning_text += reasoning
        if self._calls:
            text, pieces = self._calls.add(text, last)
            for piece in pieces:
                if piece.name:
                    event.tool_calls.add(
                        index=piece.index, name=piece.name, id=self._call_id(f"{self._key} {piece.index}")
                    )
                elif not event.tool_calls:
                    event.tool_calls.add(index=piece.index)
                event.tool_calls[-1].arguments += "".join(piece.arguments)
        if self._only_calls:
            return kept  # any content is the start of a call that was cut short
        for marker in self._hidden:
            text = text.replace(marker, "")
        return kept + text

    def describe(self, finish: pb.Finish) -> None:
        if self._reasoning and self._reasoning.began:
            finish.reasoning_tokens = self._tokens_before_answer
        finish.called_tools = self._calls is not None and self._calls.count > 0
