"""What the Python client returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from baton.client.merge import token_steps
from baton.proto import inference_pb2 as pb

FinishReason = Literal["stop", "length", "abort"]
FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_ABORT: "abort",
}


@dataclass(frozen=True)
class Reply:
    """One choice: all of it, or in a stream, what is new."""

    rid: str
    choice: int
    text: str
    token_ids: list[int]
    # One for each token, with `return_logprob`.
    logprobs: list[float]
    reasoning: str
    tool_calls: list[pb.ToolCall]
    # None until a stream's last piece.
    finish_reason: FinishReason | None
    prompt_tokens: int
    cached_tokens: int
    # All the rest, such as alternatives, the prompt's logprobs and hidden states.
    event: pb.GenerateEvent = field(repr=False)
    # The version of the weights that made the last token, and of those that made each.
    weight_version: str = ""
    token_steps: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, accepted: pb.Accepted, event: pb.GenerateEvent, steps: list[str] | None = None) -> Self:
        """`steps` are for an event that was merged from several."""
        return cls(
            rid=accepted.rid,
            choice=event.choice,
            text=event.text,
            token_ids=event.token_ids[:],
            logprobs=[row.logprob for row in event.logprobs],
            reasoning=event.reasoning_text,
            tool_calls=event.tool_calls[:],
            finish_reason=FINISH_REASONS.get(event.finish.reason),
            prompt_tokens=accepted.prompt_tokens,
            cached_tokens=event.cached_tokens,
            event=event,
            weight_version=event.weight_version,
            token_steps=token_steps(event) if steps is None else steps,
        )

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to a conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


class Ranked(NamedTuple):
    # The document's place in the list that was given.
    position: int
    document: str
    score: float
